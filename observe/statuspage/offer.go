package statuspage

import (
	"fmt"
	"math"
	"time"

	"github.com/grpclimit/grpclimit/internal/notation"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// offerer writes the text that gives a client more.
type offerer struct {
	replicas float64
	until    string
}

func newOfferer(state *observation.Snapshot) *offerer {
	// A full hour, so that the text holds still while it is read.
	until := time.Now().UTC().Round(time.Hour).Add(24 * time.Hour)
	return &offerer{float64(max(state.Store.Replicas, 1)), until.Format(time.RFC3339)}
}

// more returns a further document for a policy file, which fits after one of any
// style. Its first line is empty, in case the file's last has no end.
func (o *offerer) more(l *resolver.Limit, c *observation.Client) string {
	q := c.Quota
	if q.Unlimited() {
		return ""
	}
	scope := ""
	if l.HasNamesake {
		scope = fmt.Sprintf(" scope: %q,", l.Scope)
	}
	return fmt.Sprintf("\n---\noverrides:\n  - {limit: %q,%s client: %q, %s, until: %s}\n", l.Name, scope, c.Label, o.raised(l, c), o.until)
}

// raised is at least twice the quota, and more than the client may be asking of the fleet.
func (o *offerer) raised(l *resolver.Limit, c *observation.Client) string {
	q, perSecond := c.Quota, c.Tokens*o.replicas
	if l.Kind.CountsPermits() { // the permits that it has serve the calls that were admitted
		demand := float64(q.MaxInFlight) * min(c.Sent/max(c.Sent-c.Refused, 0.1), 50)
		return fmt.Sprintf("max_in_flight: %.0f", roundUp(max(2*float64(q.MaxInFlight), 2*demand, float64(l.Quota.MaxInFlight))))
	}
	basis := q
	if q.Blocks() {
		basis = l.Placeholder()
	}
	written, _ := notation.ParseRate(basis.Rate) // it was read once already
	count := 2 * written.Count()
	if !basis.Bucket.IsWindow() || written.Period() <= time.Hour { // nobody means a flood to last a month
		count = max(count, 1.25*perSecond*written.Period().Seconds())
	}
	count = min(roundUp(count), 1e15)
	fields := "rate: " + notation.Per(count, written.Period()).String()
	if burst := min(2*float64(basis.Bucket.Burst), 1e15); burst > count {
		fields += fmt.Sprintf(", burst: %.0f", burst)
	}
	return fields
}

// roundUp returns 1, 2 or 5 times a power of ten.
func roundUp(count float64) float64 {
	power := math.Pow(10, math.Floor(math.Log10(max(count, 1))))
	for _, step := range []float64{1, 2, 5} {
		if step*power >= count {
			return step * power
		}
	}
	return 10 * power
}

// fieldsOf writes a quota as an override would.
func fieldsOf(q *resolver.Quota) string {
	switch {
	case q.Rate == "":
		return fmt.Sprint("max_in_flight: ", q.MaxInFlight)
	case q.Bucket.Burst == 0 || q.Bucket.IsWindow():
		return "rate: " + q.Rate
	}
	return fmt.Sprintf("rate: %s, burst: %d", q.Rate, q.Bucket.Burst)
}
