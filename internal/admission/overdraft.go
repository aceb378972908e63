package admission

import (
	"slices"

	"github.com/grpclimit/grpclimit/internal/plan"
)

// An overdraft is a charge to a CUSTOM budget that was already spent. It ends a stream at a later Send.

// shareCharge follows a charge. A call may be charged through a job within it, so every
// call in the context that has the same bucket is told of the balance, and of any overdraft.
func (x *execution) shareCharge(a *attempt) {
	for i := range a.checks {
		c := &a.checks[i]
		r := a.requestOf(c)
		// What a charge has drawn from a reservation was not spent before it.
		isOverdraft := c.amount > 0 && (c.quota.Blocks() || r != nil && r.Balance+max(r.Cost, x.amount) < 1)
		for call := range callsIn(x.call) {
			if call.isReplacedIn(x.call) {
				continue
			}
			if call = call.findLatest(); call != x.call && (call.limiter != x.limiter || !call.hasBucketOf(a, c)) {
				continue
			}
			if isOverdraft {
				call.markOverdrawn(c.rule.Identity)
			}
			if call != x.call && r != nil {
				call.copyRemaining(x.call, x.usageKeyOf(c))
			}
		}
	}
}

// hasBucketOf reports whether a charge to c would reach the bucket of check. It assumes so if
// the limit covers c, and c has yet to find its key.
func (c *Call) hasBucketOf(a *attempt, check *limitCheck) bool {
	isSameRule := func(rule plan.Rule) bool {
		return rule.Identity == check.rule.Identity && rule.Space == check.rule.Space
	}
	isOtherKey := func(found foundKey) bool { return found.source == check.rule.Source && found.key != check.key }
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(a.plan.FindMethod(c.method).Rules, isSameRule) && !slices.ContainsFunc(c.keys, isOtherKey)
}

func (c *Call) markOverdrawn(identity uint64) {
	for {
		old, marked := c.overdrawn.Load(), []uint64{identity}
		if old != nil {
			marked = append(marked, *old...)
		}
		if slices.Contains(marked[1:], identity) || c.overdrawn.CompareAndSwap(old, &marked) {
			return
		}
	}
}

// checkBudgets needs a token left under the limits that have those identities.
func (c *Call) checkBudgets(identities []uint64) (Refusal, error) {
	var x execution
	x.begin(c, budgetCheck)
	for _, rule := range c.limiter.FindMethod(c.method).Rules {
		if !slices.Contains(identities, rule.Identity) {
			x.skippedLimits = append(x.skippedLimits, rule.Identity)
		}
	}
	return x.run()
}
