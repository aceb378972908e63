package admission

import (
	"time"

	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// Remaining is what an admitted call has left of one limit. Its Quota is nil if there is none.
type Remaining struct {
	Quota  *resolver.Quota
	Tokens float64
	// tokensPerCall is what another call like this one would take.
	tokensPerCall float64
	windowFullIn  time.Duration
	isGlobal      bool
}

// newRemaining returns the zero Remaining for a limit that callers are not told of.
func newRemaining(c *limitCheck, balance float64, fullIn time.Duration) Remaining {
	if c.rule.Shadow || c.rule.Measure == plan.Permits || c.cost.isDebtCheck() {
		return Remaining{}
	}
	remaining := Remaining{c.quota.Quota, balance, c.amount, fullIn, c.rule.Source == nil}
	if c.rule.Measure == plan.Custom {
		remaining.tokensPerCall = 1
	}
	return remaining
}

// FullIn returns the time until nothing is spent.
func (r Remaining) FullIn() time.Duration {
	if r.Quota.Bucket.IsWindow() {
		return r.windowFullIn
	}
	return r.Quota.Bucket.TimeToGain(float64(r.Quota.Bucket.Burst) - r.Tokens)
}

func (r Remaining) add(tokens float64) Remaining {
	r.Tokens += tokens
	return r
}

func (r *Remaining) countCalls() float64 { return r.Tokens / r.tokensPerCall }

// Min returns the one that is the caller's own or else, of the two, the one with fewer calls left.
func (r Remaining) Min(other Remaining) Remaining {
	r.lower(&other)
	return r
}

func (r *Remaining) lower(to *Remaining) {
	switch {
	case to.Quota == nil:
	case r.Quota == nil, r.isGlobal && !to.isGlobal, r.isGlobal == to.isGlobal && to.countCalls() < r.countCalls():
		*r = *to
	}
}

// minRemaining has the minimum among the caller's own limits, and among the global ones.
type minRemaining struct{ own, global Remaining }

func (m *minRemaining) lower(to Remaining) {
	if to.isGlobal {
		m.global.lower(&to)
	} else {
		m.own.lower(&to)
	}
}

// copyRemaining gives c what a job within it has left of one bucket.
func (c *Call) copyRemaining(job *Call, key usageKey) {
	job.mu.Lock()
	remaining := job.usageOf(key).remaining
	job.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setRemaining(key, remaining)
}

// FindLatestRemaining is the first result of FindRemaining for the call that has taken c over, if one has.
func (c *Call) FindLatestRemaining() Remaining {
	first, _ := c.findLatest().FindRemaining()
	return first
}

// FindRemaining returns the caller's own limit that has the fewest calls left, and
// then such a global limit if it has fewer still. What was charged counts, and
// what is only reserved does not. A call that has been replaced has none.
func (c *Call) FindRemaining() (first, second Remaining) {
	c.mu.Lock()
	defer c.mu.Unlock()
	minimum := c.remaining
	for _, usage := range c.usage {
		minimum.lower(usage.remaining)
	}
	switch {
	case c.IsReplaced():
		return first, second
	case minimum.own.Quota == nil:
		return minimum.global, second
	case minimum.global.Quota != nil && minimum.global.countCalls() < minimum.own.countCalls():
		return minimum.own, minimum.global
	}
	return minimum.own, second
}
