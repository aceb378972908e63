package admission

import (
	"cmp"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// This file turns checks into requests to the store, and into permits.

// addRequests gives each check its request to the store, or its permit, if it needs either.
func (x *execution) addRequests(a *attempt) {
	checks := a.checks
	for i := range checks {
		c := &checks[i]
		stored, need := c.quota.Stored, c.amount
		fitsBucket := stored != nil && need > 0 && need <= float64(stored.Burst)
		if !fitsBucket || x.carried != nil || c.reservation != notReserved {
			if !x.needsBucket(a, c) {
				continue
			}
			stored = x.storedOf(c)
			paidAsBody := need - c.amount
			need = min(need, float64(stored.Burst)) - paidAsBody
			if c.cost == unreadBody && x.carried != nil { // the debt of its own body has been admitted
				need -= x.sumBytes(x.carried.body, c)
			}
			// A reservation that this quota could have granted needs only that the bucket is not in debt.
			if c.reservation != notReserved && (stored.IsWindow() || c.reserved <= float64(stored.Burst)) {
				need = 0
			}
		}
		r := a.addRequest(c, stored, x.storeKeyOf(c))
		if r.Need = need; c.cost != oneRemaining {
			r.Cost = c.amount
		}
	}
}

// isRejectedBy reports whether the check could never pass under quota.
func (c *limitCheck) isRejectedBy(quota *plan.Quota) bool {
	if quota.Stored == nil {
		return quota.Blocks() && c.cost != noDebt
	}
	return c.amount > float64(quota.Stored.Burst) && !c.rule.AdmitsAboveBurst && c.cost != wholeBody
}

// needsBucket deals with a check that is rejected, unlimited, free or paid for, or that takes a
// permit in this process. For any other it returns true.
func (x *execution) needsBucket(a *attempt, c *limitCheck) bool {
	switch {
	case x.op.kind != charge && c.isRejectedBy(c.quota):
		x.reject(a, c)
		return false
	case x.storedOf(c) == nil:
		if c.rule.Measure == plan.Permits && !c.quota.Unlimited() {
			x.addPermit(a, c)
		}
		return false
	case x.carried != nil && c.cost == messageSize:
		x.deductBody(c)
	}
	return !c.isFree() && c.reservation != reservedUnderSameQuota && (x.carried == nil || !x.reuseAcquisition(c))
}

// storedOf returns the limit whose bucket the check uses, or nil. A charge is for work that is
// done, so under a quota that blocks it counts under the one that the bucket refills under.
func (x *execution) storedOf(c *limitCheck) *store.Limit {
	switch {
	case x.op.kind != charge || !c.quota.Blocks():
		return c.quota.Stored
	case c.override != nil && c.override.Limit != nil:
		return c.override.Limit
	}
	return cmp.Or(cmp.Or(c.baseQuota, c.rule.Own).LastStored(), x.findAdmittedUnder(c), c.rule.Own.LastStored(), c.rule.AnyStored())
}

// isFree reports whether the check passes whatever its bucket holds, as an empty message does.
func (c *limitCheck) isFree() bool { return c.amount == 0 && !c.cost.isDebtCheck() }

// reject reads the bucket if the rejection may end, since the retry delay then depends on its balance.
func (x *execution) reject(a *attempt, c *limitCheck) {
	c.rejection = rejectedForever
	if c.override != nil && c.override.Next != nil {
		c.rejection = rejectedForNow
		x.addReadRequest(a, c)
	}
	if !c.rule.Shadow {
		a.rejection = max(a.rejection, c.rejection)
	}
}

// addReadRequest is for a check whose override ends. It returns nil if the key has no bucket.
func (x *execution) addReadRequest(a *attempt, c *limitCheck) *store.BucketRequest {
	if stored := cmp.Or(c.storedIn(c.override), c.override.Next.Limit); stored != nil {
		return a.addRequest(c, stored, x.storeKeyOf(c))
	}
	return nil
}

// storedIn returns the limit that the key's bucket is under in a period, or nil.
func (c *limitCheck) storedIn(period *plan.Override) *store.Limit {
	if period.Limit != nil {
		return period.Limit
	}
	return c.baseQuota.Stored
}

func (x *execution) storeKeyOf(c *limitCheck) store.Key {
	k := key.Stored(c.key)
	k.Space ^= c.rule.Space ^ x.op.space
	return k
}

func (a *attempt) addRequest(c *limitCheck, limit *store.Limit, k store.Key) *store.BucketRequest {
	a.requests = a.requests[:len(a.requests)+1]
	r := &a.requests[len(a.requests)-1]
	c.requestNumber, r.Limit, r.Key = int16(len(a.requests)), limit, k
	r.KeepsBaseLimit = c.baseQuota != nil && c.baseQuota.Stored == nil
	if c.override != nil {
		r.Override, r.BaseLimit = &c.override.OverridePeriod, c.baseQuota.LastStored()
	}
	return r
}

func (x *execution) addPermit(a *attempt, c *limitCheck) {
	a.permits = a.permits[:len(a.permits)+1]
	c.permitNumber = int16(len(a.permits))
	p, rule := &a.permits[c.permitNumber-1], c.rule
	p.Key, p.MaxInFlight, p.Shadow = rule.PermitKey(x.storeKeyOf(c)), c.quota.MaxInFlight, rule.Shadow
	if rule.Adaptive != nil {
		p.Adaptive, p.Method, a.hasAdaptive = rule.Adaptive, rule.Latency, true
		x.findPriority(a) // a refusal is counted by it
	}
	// Where clients wait for the same permits, it matters how many each holds.
	mayQueue := rule.MaxWait != nil || rule.Adaptive != nil && rule.Adaptive.IsLimiting()
	if mayQueue && rule.Source != x.limiter.keys.Client && !rule.Shadow {
		p.Holder = x.findClient(a)
	}
	if x.carried != nil {
		x.reusePermit(p)
	}
}

func (x *execution) adjustRequests(a *attempt) {
	for i := range a.checks {
		c := &a.checks[i]
		mayWait := c.rule.AdjustsRequests || x.waiting != nil || c.rule.State.WaiterCount.Load() > 0
		if mayWait && c.requestNumber != 0 && c.rejection == notRejected {
			x.adjustRequest(a, c, a.requestOf(c))
		}
	}
}

// adjustRequest makes a request leave enough for other clients and for the waiters ahead
// of it, and sets how far ahead it may take its own tokens.
func (x *execution) adjustRequest(a *attempt, c *limitCheck, r *store.BucketRequest) {
	if c.rule.Shares != nil {
		r.Need += c.rule.Shares.ComputeHeadroom(x.findClient(a), x.findPriority(a), r.Cost, r.Limit.Quota, x.limiter.Now())
	}
	if x.op.kind == charge || x.op.kind == preflight {
		return
	}
	queues := &x.limiter.queues
	if c.rule.Shadow {
		if limit := x.waitLimitOf(c); limit.WithDeadline > 0 && c.rule.Kind == resolver.TokenBucket { // its debt stands for the queue that it would have
			r.MaxWait = limit.From(x.ctx, time.Now())
		}
		return
	}
	if c.rule.State.WaiterCount.Load() > 0 && !x.overtakesWaiters(a, c) {
		c.tokensAhead = queues.CountTokensAhead(r.Hash(), x.waiting.waiter(), x.priorityUnder(a, c))
		r.Need += c.tokensAhead
	}
	switch {
	case !c.rule.TakesAhead:
	case x.waiting != nil:
		r.MaxWait, a.takesAhead = queues.LookaheadOf(x.waiting.waiter()), true
	case queues.Lookahead() > 0:
		limit := x.waitLimitOf(c)
		r.MaxWait = min(queues.Lookahead(), limit.WithDeadline, limit.WithoutDeadline)
		a.takesAhead = a.takesAhead || r.MaxWait > 0
	}
}

// priorityUnder returns the priority in the queue of the check's bucket. Only waiters for permits have their call's.
func (x *execution) priorityUnder(a *attempt, c *limitCheck) grpclimitv1.Priority {
	if c.rule.Measure == plan.Permits {
		return x.findPriority(a)
	}
	if x.overtakesWaiters(a, c) {
		return grpclimitv1.Priority_HIGH
	}
	return grpclimitv1.Priority_NORMAL
}

// overtakesWaiters is true of a check that a reservation covers, and of any further reservation by a call
// that holds one in a window, as the waiters may be waiting for that call to end.
func (x *execution) overtakesWaiters(a *attempt, c *limitCheck) bool {
	if c.rule.Measure != plan.Custom || !a.requestOf(c).Limit.IsWindow() {
		return c.reservation != notReserved
	}
	state, _ := x.findReservation(c)
	return state != notReserved
}
