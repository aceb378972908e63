package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/notation"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

var errMixed = errors.New("rate and burst do not mix with max_in_flight: make them two limits")

func (l *Limit) compileVariants(kind string, from QuotaSource, messages map[string]*grpclimitv1.Quota, redactName func(string) string) (map[string]*Quota, error) {
	if len(messages) == 0 {
		return nil, nil
	}
	quotas := make(map[string]*Quota, len(messages))
	for _, name := range slices.Sorted(maps.Keys(messages)) {
		quotas[name] = new(Quota)
		if err := cmp.Or(rejectUnknownFields(messages[name]), l.Compile(quotas[name], messages[name], from)); err != nil {
			return nil, fmt.Errorf("%s %.80q: %w", kind, redactName(name), err)
		}
		if from == FromTier {
			quotas[name].Tier = name
		}
	}
	return quotas, nil
}

// Compile makes q the numbers of msg under l.
func (l *Limit) Compile(q *Quota, msg *grpclimitv1.Quota, from QuotaSource) (err error) {
	*q = Quota{Limit: l.ID, From: from, Serial: rand.Uint64(), Kind: l.Kind, Unit: l.Unit}
	switch countsPermits := l.Kind.CountsPermits(); {
	case l.Kind == Adaptive && msg.MaxInFlight == nil:
		q.MaxInFlight = NoCeiling
		return nil
	case countsPermits && !isEmpty(msg) && msg.GetRate() == "" && msg.Burst == nil:
		if msg.GetMaxInFlight() < 0 {
			return errors.New("max_in_flight is negative")
		}
		if q.MaxInFlight = int(min(msg.GetMaxInFlight(), math.MaxInt32)); l.Kind == AcrossReplicas {
			q.Bucket = meter.Quota{Kind: meter.Permits, Burst: q.MaxInFlight}
		}
		return nil
	}
	var written notation.Rate
	q.Bucket, written, err = l.readRate(msg)
	q.Rate = l.spell(written)
	return err
}

// Placeholder returns a quota of l's kind that has a bucket, if the kind does: its
// own, unless that blocks or is unlimited.
func (l *Limit) Placeholder() *Quota {
	if l.Quota.Bucket.Burst > 0 || l.Kind == InFlight {
		return l.Quota
	}
	q, msg := new(Quota), &grpclimitv1.Quota{Rate: "1/m"}
	if l.Kind.CountsPermits() {
		msg = &grpclimitv1.Quota{MaxInFlight: new(int64(1))}
	}
	_ = l.Compile(q, msg, FromApplication) // every kind takes these
	return q
}

// DescribeStored describes numbers that a store has, and that the policy does not.
func (l *Limit) DescribeStored(numbers meter.Quota, from QuotaSource) *Quota {
	q := &Quota{Limit: l.ID, From: from, Kind: l.Kind, Unit: l.Unit, Bucket: numbers}
	switch period := time.Duration(float64(numbers.Burst) / float64(numbers.Rate) * float64(time.Second)).Round(time.Millisecond); {
	case l.Kind.CountsPermits():
		q.MaxInFlight = numbers.Burst
	case l.Kind.isWindow():
		q.Rate = l.spell(notation.Per(float64(numbers.Burst), period))
	default:
		q.Rate = notation.Spell(numbers.Rate)
	}
	return q
}

func (l *Limit) spell(written notation.Rate) string {
	if l.Kind == Calendar && written.Period() == meter.Week {
		return strings.Replace(written.String(), "/7d", "/week", 1)
	}
	return written.String()
}

func isEmpty(msg *grpclimitv1.Quota) bool {
	return msg == nil || msg.GetRate() == "" && msg.Burst == nil && msg.MaxInFlight == nil
}

func (l *Limit) readRate(msg *grpclimitv1.Quota) (numbers meter.Quota, written notation.Rate, err error) {
	switch countsPermits := l.Kind.CountsPermits(); {
	case isEmpty(msg):
		return numbers, written, errors.New("it is empty: give it a rate, a burst or max_in_flight")
	case countsPermits && !strings.EqualFold(msg.GetRate(), notation.Unlimited), !countsPermits && msg.MaxInFlight != nil:
		return numbers, written, errMixed
	case msg.Burst != nil && l.Kind.isWindow():
		return numbers, written, errors.New("a window has no burst, as its whole count can be spent at once: remove burst, or add a second limit to slow that down")
	}
	text := msg.GetRate()
	if text == "" {
		text = l.Quota.Rate
	}
	written, err = notation.ParseRate(text)
	numbers.Rate = written.PerSecond()
	switch {
	case err != nil:
	case written.InBytes() && l.Unit != grpclimitv1.Limit_BYTES && l.Unit != grpclimitv1.Limit_RESPONSE_BYTES && l.Unit != grpclimitv1.Limit_CUSTOM:
		err = fmt.Errorf("rate %s is in bytes, but the limit counts %v: add unit: BYTES, or RESPONSE_BYTES for what is sent", written, l.Unit)
	case numbers.Rate == 0:
		return numbers, written, nil
	case msg.Burst != nil && msg.GetBurst() < 1:
		err = fmt.Errorf(`burst %d would admit nothing: use 1 for evenly spaced calls, or rate "0/s" to block`, msg.GetBurst())
	case l.Kind.isWindow() && written.Period() != 0:
		err = l.setWindow(&numbers, written)
	default:
		numbers.Burst = int(min(cmp.Or(float64(msg.GetBurst()), l.side.defaultBurst, math.Ceil(written.Count())), math.MaxInt/2))
	}
	if err == nil {
		numbers, err = numbers.Normalize()
	}
	return numbers, written, err
}

func (l *Limit) setWindow(numbers *meter.Quota, written notation.Rate) error {
	count := math.Round(written.Count())
	numbers.Kind, numbers.Burst, numbers.Period = meter.SlidingWindow, int(min(count, math.MaxInt/2)), written.Period()
	if l.Kind == Calendar {
		numbers.Kind, numbers.Calendar = meter.CalendarWindow, l.zone.Calendar(numbers.Period)
	}
	switch {
	case math.Abs(written.Count()-count) > count*1e-12:
		return fmt.Errorf("rate %s: a window's count is a whole number: round it, or choose a longer period", written)
	case l.Kind == Calendar && (numbers.Calendar == nil || numbers.Period == meter.Month && !written.IsMonthly()):
		return fmt.Errorf("rate %s has no calendar meaning: write a count per minute, hour, day, week or month, or use window: SLIDING", written)
	case numbers.Period%time.Millisecond != 0:
		return fmt.Errorf("rate %s: a window is a whole number of milliseconds: round its period", written)
	}
	return nil
}
