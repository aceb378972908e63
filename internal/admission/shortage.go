package admission

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Never is the delay of a refusal that no wait can help.
const Never = resolver.Forever

// These are estimates: it is unknown when another call will end, or what it will leave.
const (
	permitRetryDelay      = 100 * time.Millisecond
	reservationRetryDelay = time.Second
	// overloadJitter keeps the many callers of an overloaded server from returning together.
	overloadJitter = 400 * time.Millisecond
)

// maxForecastPeriods bounds the work of a refusal whose key has many overrides.
const maxForecastPeriods = 16

// ErrRefused is the error that comes with a [Refusal].
var ErrRefused = errors.New("refused")

// Refusal says which limit refused an operation. Of several, it is the one with the
// longest delay. With a fifth field it would be returned in memory, which slows every call.
type Refusal struct {
	Quota *resolver.Quota
	// Delay is the time until the operation could pass, or Never.
	Delay time.Duration
	// Cost is the tokens that were requested of a limit on calls or messages.
	Cost       int64
	CostSource CostSource
}

// CostSource is what set the cost of an operation.
type CostSource uint8

// The sources. A handler sets a cost with Reserve, and so has begun.
const (
	FromPolicy CostSource = iota
	FromCostFunction
	FromHandler
)

// shortage is why one limit did not admit an attempt. The zero shortage is of one that did.
type shortage struct {
	// delay is the time until it would.
	delay   time.Duration
	isShort bool
	// isEstimate is set if another call can cut the delay short.
	isEstimate bool
	// fitsWait is set if the operation may wait that long, so that this limit does not refuse it.
	fitsWait bool
}

func (s *shortage) refuses() bool { return s.isShort && !s.fitsWait }

// measureShortages follows an attempt that was not admitted. A waiter whose own queue's bucket is still
// short has only polled, so it ignores the permits and the shortages that may be over by its turn.
func (x *execution) measureShortages(a *attempt) {
	var queued *limitCheck
	for i := range a.checks {
		if c := &a.checks[i]; !c.rule.Shadow && a.isShort(c) {
			c.shortage = x.measureShortage(a, c)
			if r := a.requestOf(c); x.waiting != nil && r != nil && r.Hash() == x.waiting.bucket && !c.shortage.isEstimate {
				queued = c
			}
		}
	}
	for i := 0; i < len(a.checks) && queued != nil && a.rejection == notRejected; i++ {
		if c := &a.checks[i]; c != queued && (c.rule.Measure == plan.Permits || c.shortage.delay < queued.shortage.delay) {
			c.shortage = shortage{}
		}
	}
}

// measureShortage needs a check that is short.
func (x *execution) measureShortage(a *attempt, c *limitCheck) shortage {
	s, r := shortage{isShort: true}, a.requestOf(c)
	switch {
	case c.rejection != notRejected:
		s.delay = Never
	case r != nil:
		s.delay, s.isEstimate = r.Wait, c.rule.Measure == plan.Permits
	case c.rule.Adaptive != nil:
		s.delay = permitRetryDelay + rand.N(overloadJitter)
	default:
		s.delay = permitRetryDelay
	}
	s.delay = a.forecastDelay(c, s.delay, 0)
	// A waiter must not be refused for tokens that the one before it has just taken.
	if x.waiting != nil && c.tokensAhead > 0 && x.limiter.queues.MayHaveCountedTwice(r.Hash(), &x.waiting.Waiter, x.priorityUnder(a, c), c.tokensAhead) {
		s.isEstimate = true
	}
	if c.rule.Measure == plan.Custom && c.rejection == notRejected {
		// Without this, a busy moment would send a client away until next month.
		// Other replicas' calls have reserved an unknown amount more.
		_, reservedByCall := x.findReservation(c)
		reservedByOthers := x.limiter.store.Reserved(r.Hash()) - reservedByCall
		if reservedByOthers > 0 && (x.limiter.memory == nil || r.Balance+reservedByOthers >= r.Need-c.tokensAhead) {
			s.delay, s.isEstimate = min(s.delay, reservationRetryDelay), true
		}
	}
	return s
}

// forecastDelay corrects delay, which assumes the quota in force, for the overrides that end before it does.
// The result is the first time from notBefore on at which the check could pass.
func (a *attempt) forecastDelay(c *limitCheck, delay, notBefore time.Duration) time.Duration {
	if c.override == nil || c.override.Next == nil {
		return max(delay, notBefore)
	}
	var forecast meter.Forecast // with no request, the bucket is taken to be full
	if r := a.requestOf(c); r != nil {
		forecast = r.Forecast()
	}
	tokensAhead := c.tokensAhead
	if c.rule.Kind == resolver.TokenBucket { // the waiters take what refills meanwhile, so the burst does not cap that
		forecast.Spend(tokensAhead)
		tokensAhead = 0
	}
	now, periodCount := time.Now(), 0
	for period := c.override.Next; period != nil && period.Start.Sub(now) <= max(delay, notBefore); period = period.Next {
		start, quota := max(period.Start.Sub(now), 1), c.quotaIn(period)
		if periodCount++; periodCount > maxForecastPeriods {
			return max(start, notBefore) // the operation cannot pass before then
		}
		if stored := c.storedIn(period); stored != nil {
			forecast.ChangeQuota(start, stored.Quota)
		}
		switch {
		case c.isRejectedBy(quota):
			delay = Never
		case quota.Stored == nil || c.isFree():
			delay = start
		default:
			delay = forecast.AvailableAt(min(c.amount, float64(quota.Stored.Burst)) + tokensAhead)
		}
	}
	return max(delay, notBefore)
}

// extendPastOverrides returns the first time from delay on at which all enforced checks could pass. An override
// may end during the delay, and leave its limit short for longer. If that is for ever, blocked is its check.
func (x *execution) extendPastOverrides(a *attempt, delay time.Duration) (_ time.Duration, blocked *limitCheck) {
	for round, previous := 0, time.Duration(0); round < 2*maxForecastPeriods && delay != previous && delay != Never; round++ {
		previous = delay
		for i := range a.checks {
			if c := &a.checks[i]; c.override != nil && !c.rule.Shadow && c.shortage.delay < delay {
				x.readUnusedBucket(a, c, delay)
				if delay = a.forecastDelay(c, 0, delay); delay == Never {
					return Never, c
				}
			}
		}
	}
	return delay, nil
}

// measureDelayAgain lengthens the delay of a refusal, after a charge to the buckets of a.
func (x *execution) measureDelayAgain(a *attempt, delay time.Duration) time.Duration {
	if delay == Never {
		return Never
	}
	if x.op == bodyIn {
		x.requestWholeBody(a)
	}
	if _, err := x.applyToStore(a, store.Check); err != nil {
		return delay
	}
	for i := range a.checks {
		if c := &a.checks[i]; !c.rule.Shadow && a.isShort(c) {
			c.shortage = x.measureShortage(a, c)
			delay = max(delay, c.shortage.delay)
		}
	}
	delay, _ = x.extendPastOverrides(a, delay)
	return delay
}

// readUnusedBucket is for a check that has no request because its override has no bucket, if that ends within delay.
func (x *execution) readUnusedBucket(a *attempt, c *limitCheck, delay time.Duration) {
	if c.requestNumber != 0 || c.quota.Stored != nil || c.override.Next == nil || time.Until(c.override.Next.Start) > delay {
		return
	}
	if r := x.addReadRequest(a, c); r != nil {
		requests := []store.BucketRequest{*r}
		_, _ = x.limiter.store.Apply(x.ctx, store.Check, requests) // without a reply, the delay is an estimate in any case
		r.Result, r.Refused, r.Wait = requests[0].Result, false, 0
	}
}

// findFinalQuota returns the quota of the check's key once all its overrides have ended.
func (c *limitCheck) findFinalQuota() *plan.Quota {
	period := c.override
	for period != nil && period.Next != nil {
		period = period.Next
	}
	return c.quotaIn(period)
}

// newRefusal needs an attempt that an enforced limit refuses.
func (x *execution) newRefusal(a *attempt) Refusal {
	var longest *limitCheck
	for i := range a.checks {
		if c := &a.checks[i]; c.shortage.refuses() && (longest == nil || c.shortage.delay > longest.shortage.delay) {
			longest = c
		}
	}
	refusal := Refusal{Quota: longest.quota.Quota, Delay: longest.shortage.delay}
	for i := range a.checks { // a limit that it could have waited for is short too
		refusal.Delay = max(refusal.Delay, a.checks[i].shortage.delay)
	}
	var blocked *limitCheck
	if refusal.Delay, blocked = x.extendPastOverrides(a, refusal.Delay); blocked != nil {
		longest = blocked
	}
	if blocked != nil || refusal.Delay == Never && longest.override != nil && longest.rejection == notRejected {
		refusal.Quota = longest.findFinalQuota().Quota
	}
	if longest.shortage.isEstimate {
		refusal.Delay = max(refusal.Delay, permitRetryDelay)
	}
	measure := longest.rule.Measure
	if (measure == plan.Calls || measure == plan.Messages) && longest.rejection == notRejected {
		refusal.Cost = int64(longest.amount)
	}
	enforcesCost := func(c limitCheck) bool { return c.cost == callCost && !c.rule.Shadow }
	switch {
	case x.op.kind == reservation:
		refusal.CostSource = FromHandler
	case x.caller.cost > 0 && (measure == plan.Calls || measure == plan.Permits) && slices.ContainsFunc(a.checks, enforcesCost):
		refusal.CostSource = FromCostFunction
	}
	return refusal
}
