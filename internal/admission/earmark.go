package admission

import (
	"cmp"
	"slices"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/plan"
)

// finishRetry follows a waiter's attempt, before that is rolled back. If something else was
// short, it earmarks the permits that it has been given. Otherwise each would pass through its whole
// queue, and every waiter there would move to the queue of the other limit and back.
func (x *execution) finishRetry(a *attempt) {
	var earmarks []concurrency.Earmark
	short := cmp.Or(a.findSlowestBucket(), a.findShortPermit())
	for i := 0; i < len(a.checks) && short != nil; i++ {
		c := &a.checks[i]
		if c.permitNumber == 0 || c.rule.Adaptive != nil || short.permitNumber != 0 && !mayEarmark(c.rule, short.rule) {
			continue
		}
		p := a.permitOf(c)
		if p.Held || slices.ContainsFunc(x.waiting.earmarks, func(e concurrency.Earmark) bool { return e.Key == p.Key }) {
			earmark := concurrency.Earmark{Key: p.Key, WaitsFor: a.resourceOf(short), Priority: x.findPriority(a)}
			earmarks = append(earmarks, earmark)
			x.limiter.permits.AddEarmark(earmark, 1)
		}
	}
	x.releaseWaitResources()
	x.waiting.earmarks = earmarks
}

// resourceOf names the permits or the bucket of a check, for earmarks.
func (a *attempt) resourceOf(c *limitCheck) concurrency.Key {
	if r := a.requestOf(c); r != nil {
		return concurrency.Key{Client: r.Hash()}
	}
	return a.permitOf(c).Key
}

// mayEarmark orders limits in the same way for every method, so that earmarks
// cannot form a cycle. A client's own limits come before the global ones.
func mayEarmark(held, waitsFor *plan.Rule) bool {
	if held.IsGlobal() != waitsFor.IsGlobal() {
		return waitsFor.IsGlobal()
	}
	return held.Identity < waitsFor.Identity
}

// releaseWaitResources lets the waiters go on that the operation's last wait has kept behind it.
func (x *execution) releaseWaitResources() {
	for _, earmark := range x.waiting.earmarks {
		x.limiter.permits.AddEarmark(earmark, -1)
	}
	if w := x.waiting.permitWaiter; w != nil {
		w.FinishRetry()
	}
	x.waiting.earmarks, x.waiting.permitWaiter = nil, nil
}
