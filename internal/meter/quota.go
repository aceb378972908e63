package meter

import (
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"
)

const (
	// maxBurst keeps whole tokens exact in a float64, here and in Redis's Lua.
	maxBurst = 1e15
	// maxRefillTime keeps every wait well inside a time.Duration.
	maxRefillTime = 100 * 365 * 24 * time.Hour
)

// Kind is how what was spent comes back. The Redis script knows these by number.
type Kind uint8

// The kinds.
const (
	TokenBucket Kind = iota
	CalendarWindow
	SlidingWindow
	// Permits come back only when they are refunded.
	Permits
)

// Quota is a bucket's numbers. A window's Burst is its count, and its Rate that
// count over its Period. Permits have only a Burst.
type Quota struct {
	Rate  rate.Limit
	Burst int
	Kind  Kind
	// Period is a window's. Under a Calendar it is the usual length.
	Period   time.Duration
	Calendar *Calendar
}

// IsWindow reports whether q is a calendar or a sliding window.
func (q *Quota) IsWindow() bool { return q.Period != 0 }

// Equal forgives the rounding of a rate that was stored in another unit.
func (q Quota) Equal(other Quota) bool {
	return q.Burst == other.Burst && math.Abs(float64(q.Rate-other.Rate)) <= float64(q.Rate)*1e-12
}

// TimeToGain returns how long that many tokens take to refill, rounded up. Only
// a token bucket can tell without its state; for the others it is zero.
func (q Quota) TimeToGain(tokens float64) time.Duration {
	if tokens <= 0 || q.Kind != TokenBucket {
		return 0
	}
	return time.Duration(min(math.Ceil(tokens/(float64(q.Rate)/1e9)), float64(2*maxRefillTime)))
}

// Normalize returns q with its default burst filled in, or the reason why q
// cannot be enforced.
func (q Quota) Normalize() (Quota, error) {
	perSecond := float64(q.Rate)
	switch {
	case q.Burst < 0:
		return Quota{}, fmt.Errorf("burst %d is negative", q.Burst)
	case math.IsNaN(perSecond) || perSecond < 0:
		return Quota{}, fmt.Errorf("rate %v is not a positive number", perSecond)
	case perSecond == 0:
		return Quota{}, errors.New("the quota has no rate: set Rate to the tokens it gains each second")
	case q.Rate >= rate.Inf:
		return Quota{Rate: rate.Inf}, nil
	}
	burst := float64(q.Burst)
	if burst == 0 {
		burst = math.Ceil(perSecond)
	}
	if max(burst, perSecond) > min(maxBurst, math.MaxInt) {
		return Quota{}, fmt.Errorf("rate and burst must be at most %g; for no limit, make the rate unlimited", maxBurst)
	}
	if burst/perSecond > maxRefillTime.Seconds() {
		return Quota{}, errors.New("the bucket would take over 100 years to refill: raise the rate or lower the burst")
	}
	q.Burst = int(burst)
	return q, nil
}
