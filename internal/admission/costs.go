package admission

import (
	"cmp"
	"slices"

	"github.com/grpclimit/grpclimit/internal/message"
	"github.com/grpclimit/grpclimit/internal/plan"
)

// computeCosts gives the attempt a check for each limit that counts the operation, and
// the requests and permits that those need. It fails if a message cannot be measured.
//
// Each step is one pass over the checks, and is left out if the method has no use for it.
func (x *execution) computeCosts(a *attempt) error {
	method := a.method
	a.needsReport = method.NeedsReport
	if x.op.kind.startsCall() {
		x.needsRecord = x.needsRecord || method.NeedsCall
		if method.Streaming {
			x.isStream, x.op = true, cmp.Or(x.op.ifStreaming, x.op)
		}
	}
	if err := x.addChecks(a); err != nil {
		return err
	}
	if method.Measures&^x.op.measures != 0 && x.op.kind == admission {
		x.findKeysForLater(a)
	}
	if x.within != nil {
		x.dropChecksCountedOutside(a)
	}
	if method.Varies {
		x.selectQuotas(a)
	}
	if method.Counts(plan.NewMeasures(plan.Custom)) {
		x.findReservations(a)
	}
	if x.op == bodyIn || x.op == refusedMessage {
		x.deductEarlierReads(a)
	}
	x.addRequests(a)
	if method.AdjustsRequests || x.waiting != nil || x.limiter.queues.HasWaiters() {
		x.adjustRequests(a)
	}
	if x.op.kind == charge {
		x.addNetworkPrefixes(a) // the user's functions must not run once reservations are drawn on
		x.deductFromCharge(a)
	}
	return nil
}

// addChecks gives each check its key, its amount, and the limit's own quota.
func (x *execution) addChecks(a *attempt) error {
	rules := a.method.Rules
	for i := range rules {
		rule := &rules[i]
		cost := x.op.costs[rule.Measure]
		if cost == notCounted || x.rules != allRules && !x.rules.includes(rule) || cost == givenAmount && rule.Name != x.limitName || slices.Contains(x.skippedLimits, rule.Identity) {
			continue
		}
		count := len(a.checks)
		a.checks = a.checks[:count+1]
		c := &a.checks[count]
		c.rule, c.cost, c.amount, c.quota = rule, cost, a.method.CallCost, rule.Own
		if rule.Source != nil {
			c.key, c.isKeyMissing = x.findKey(rule.Source, a.checks[:count])
			if c.affectsMissingKeyCount() {
				a.needsReport = true
			}
		}
		if cost != callCost || x.limiter.config.Cost != nil {
			var err error
			if c.amount, err = x.measure(a, cost); err != nil && !rule.Shadow {
				return err
			}
		}
	}
	return nil
}

// measure returns the tokens that a cost stands for.
func (x *execution) measure(a *attempt, cost cost) (float64, error) {
	switch cost {
	case callCost:
		return x.findCallCost(a), nil
	case messageSize:
		size, err := message.Size(x.message)
		return float64(size), err
	case givenAmount:
		return x.amount, nil
	case preflightCost:
		return 1.0 / 8, nil
	case noDebt, unreadBody:
		return 0, nil
	}
	return 1, nil
}
