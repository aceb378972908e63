package model

import (
	"cmp"
	"slices"
	"time"
)

// The documented tolerances of a wait.
const (
	// roundingDelay bounds how late float64 arithmetic makes a timer.
	roundingDelay = time.Microsecond
	// timeoutGrace lets a waiter start that was due at the very end of its max_wait.
	timeoutGrace = time.Millisecond + roundingDelay
	// pollInterval is how often the head of a queue under across_replicas looks for a permit.
	pollInterval = 20 * time.Millisecond
	// requeueDelay is how late a waiter may start after the one before it has moved to another queue.
	requeueDelay = time.Second
)

// waitState is what the runner knows of an operation that waits.
type waitState struct {
	// rivals has every operation that was pending at the same time.
	rivals []*pending
	// maxCosts is the most that it has asked of each bucket.
	maxCosts map[*Bucket]Amount
	// shortUntil is the last time, past or predicted, at which each bucket may be short for it.
	shortUntil map[*Bucket]time.Duration
	// firstBlocker is the demand that it certainly began to wait for, or nil.
	firstBlocker *Demand
	// isPaced is set while it may wait with no max_wait. pacedUntil is when it last did, from which any max_wait counts.
	isPaced    bool
	pacedUntil time.Duration
	// timeoutAt is when it must have ended.
	timeoutAt time.Duration
	// hasStalePlan is set if its tier or Quota has changed, which it sees only when it next retries.
	hasStalePlan         bool
	sawReload, sawExpiry bool
}

// findDemand returns nil unless p reads or writes b.
func (p *pending) findDemand(b *Bucket) *Demand {
	for i := range p.demands {
		if d := &p.demands[i]; d.Bucket == b && d.UsesBucket() {
			return d
		}
	}
	return nil
}

func (r *runner) recordRivals(p *pending) {
	if p.maxCosts == nil {
		p.maxCosts, p.shortUntil = map[*Bucket]Amount{}, map[*Bucket]time.Duration{}
	}
	for _, d := range p.demands {
		if need, _ := d.ComputeNeed(d.Quota); d.UsesBucket() {
			p.maxCosts[d.Bucket] = max(p.maxCosts[d.Bucket], d.Cost, need)
		}
	}
	for _, other := range r.pending {
		if other != p && !slices.Contains(p.rivals, other) {
			p.rivals = append(p.rivals, other)
		}
	}
}

func sumRivalCosts(p *pending, d Demand, rivals []*pending) (sum Amount) {
	for _, other := range rivals {
		if other != p {
			sum += other.maxCosts[d.Bucket]
		}
	}
	return sum
}

// hasPlanConflict reports whether a rival may be held to another quota on the bucket of d.
func (r *runner) hasPlanConflict(p *pending, d Demand, rivals []*pending) bool {
	return slices.ContainsFunc(rivals, func(other *pending) bool {
		if _, usesBucket := other.maxCosts[d.Bucket]; other == p || !usesBucket && other.findDemand(d.Bucket) == nil {
			return false
		}
		isPersonal := d.Limit.Key != Global && (len(d.Limit.Tiers) > 0 || r.model.HasQuota)
		own := other.findDemand(d.Bucket)
		return isPersonal && (other.hasStalePlan || own == nil || getBaseQuota(own.Limit, own.plan) != getBaseQuota(d.Limit, d.plan))
	})
}

// computeMaxDelay bounds the wait of p for d, if all of rivals go first.
func (r *runner) computeMaxDelay(p *pending, d Demand, rivals []*pending) time.Duration {
	if d.UsesBucket() && r.hasPlanConflict(p, d, rivals) {
		return Never
	}
	return r.model.ComputeDelay(d, sumRivalCosts(p, d, rivals), Upper)
}

// listQueueRivals returns the operations that may keep p from the bucket of d at this
// instant. A waiter holds nothing, so it counts only where it may be in the queue.
func (r *runner) listQueueRivals(p *pending, d Demand) []*pending {
	if !p.isNew {
		return p.rivals
	}
	return slices.DeleteFunc(slices.Clone(p.rivals), func(other *pending) bool {
		_, mayBeQueued := other.shortUntil[d.Bucket]
		return other.result == nil && p.outer == nil && (!mayBeQueued && !other.hasStalePlan || d.Limit.Kind == InFlight)
	})
}

// computeRemainingWait returns how much longer p is certainly allowed to wait for d.
func (r *runner) computeRemainingWait(p *pending, d Demand) time.Duration {
	maxWait := d.MaxWait
	if p.firstBlocker != nil && !p.sawReload && p.firstBlocker.MaxWait != Never {
		maxWait = max(maxWait, p.firstBlocker.MaxWait)
	}
	return capByDeadline(p, d, maxWait) - (r.model.Now - p.since)
}

func capByDeadline(p *pending, d Demand, maxWait time.Duration) time.Duration {
	timeout := p.op.Call.Deadline - p.since
	switch {
	case p.op.Call.Deadline == Never || maxWait == Never:
		return maxWait
	case d.Limit.Kind.CountsPermits():
		return min(maxWait, timeout/2)
	}
	return min(maxWait, timeout)
}

// hasTimedOut allows for a timeout at the instant at which capacity comes.
func (r *runner) hasTimedOut(p *pending, d Demand) bool {
	until, wasShort := p.shortUntil[d.Bucket]
	return wasShort && r.computeRemainingWait(p, d) <= 0 && (p.hasStalePlan || until+r.computeLateness(p) >= r.model.Now)
}

// mayExceedMaxWaiters reports whether the queued calls may have left no capacity for p.
func (r *runner) mayExceedMaxWaiters(p *pending) bool {
	total, sameClient := r.countWaitingCalls(p)
	maxWaiters := r.scenario.Config.MaxWaiters
	return maxWaiters > 0 && p.isNew && p.op.Kind.StartsCall() && sameClient/3 >= maxWaiters-total
}

func (r *runner) countWaitingCalls(p *pending) (total, sameClient int) {
	client, _ := r.model.FindLabel(p.op.Call, ByClient)
	for _, other := range r.pending {
		if other == p || !other.op.Kind.StartsCall() {
			continue
		}
		total++
		if label, _ := r.model.FindLabel(other.op.Call, ByClient); label == client {
			sameClient++
		}
	}
	return total, sameClient
}

// computeLateness returns how long after it has capacity p may start.
func (r *runner) computeLateness(p *pending) time.Duration {
	lateness := roundingDelay
	for b := range p.shortUntil {
		if b.ID.Limit.Kind == AcrossReplicas {
			lateness += pollInterval
		}
	}
	for _, other := range p.rivals {
		if len(other.shortUntil) > 1 || len(p.shortUntil) > 1 || other.hasStalePlan {
			lateness += requeueDelay
		}
	}
	return lateness
}

// listWaitersAhead returns the waiters that may go before p under d.
func (r *runner) listWaitersAhead(p *pending, d Demand) []*pending {
	index := slices.Index(r.pending, p)
	return slices.DeleteFunc(slices.Clone(r.pending), func(other *pending) bool {
		isLater := slices.Index(r.pending, other) >= index
		switch {
		case r.hasPlanConflict(p, d, []*pending{other}), other != p && other.mayOvertake(d):
			return false
		case d.Limit.Kind == InFlight: // a free permit is handed over at once
			return true
		case d.Limit.Kind == AcrossReplicas:
			order := cmp.Compare(r.model.FindPriority(other.op.Call), r.model.FindPriority(p.op.Call))
			return order < 0 || order == 0 && isLater
		}
		return isLater || !p.isNew && !r.mayBeQueued(other, d.Bucket)
	})
}

// mayBeQueued reports whether b has been short for p so lately that p may still be in its queue.
func (r *runner) mayBeQueued(p *pending, b *Bucket) bool {
	until, wasShort := p.shortUntil[b]
	return p.hasStalePlan || wasShort && until+r.computeLateness(p) >= r.model.Now
}

// updateWaiter predicts when p has capacity, and checks that it may still wait. isAlone is
// set if no operation has ended at this instant, so that p has decided on the state as it is now.
func (r *runner) updateWaiter(p *pending, isReload, isAlone bool) {
	now := r.model.Now
	for b, until := range p.shortUntil {
		p.shortUntil[b] = min(until, now)
	}
	var short []Demand
	var maxWait, maxPermitWait time.Duration
	waitsOnlyForPermits := true
	for _, d := range p.demands {
		r.model.ApplyPlan(d, false)
	}
	for _, d := range p.listEnforced() {
		if delay := r.computeMaxDelay(p, d, r.listWaitersAhead(p, d)); delay > 0 {
			p.shortUntil[d.Bucket], short = now+delay, append(short, d)
		}
		if _, wasShort := p.shortUntil[d.Bucket]; wasShort || p.hasStalePlan || p.wasShortUnder(d.Limit.ID()) {
			maxWait = max(maxWait, d.MaxWait)
			maxPermitWait = capByDeadline(p, d, maxWait)
			waitsOnlyForPermits = waitsOnlyForPermits && d.Limit.Kind.CountsPermits()
		}
	}
	if p.isPaced {
		p.pacedUntil = now
	}
	p.isPaced = maxWait == Never
	start := max(p.since, p.pacedUntil)
	if waitsOnlyForPermits {
		maxWait = maxPermitWait
	}
	p.timeoutAt = min(max(start+maxWait, now), p.op.Call.Deadline)
	if !p.isNew && !isReload {
		p.timeoutAt = min(start+maxWait, p.op.Call.Deadline)
	}
	if p.isNew {
		r.logf("call %d: -> waits", p.call.id)
	}
	if p.isNew && isAlone {
		r.checkNewWaiter(p, short)
	}
	if isReload && isAlone {
		r.checkWaiterAfterReload(p, maxWait)
	}
	p.isNew = false
}

func (p *pending) wasShortUnder(limit LimitID) bool {
	for b := range p.shortUntil {
		if b.ID.Limit == limit {
			return true
		}
	}
	return false
}

// checkNewWaiter checks an operation that has just begun to wait. short has the demands that may be short.
func (r *runner) checkNewWaiter(p *pending, short []Demand) {
	const check = "a call that cannot start in time is refused at once"
	if len(short) == 0 {
		r.failf("no call waits while there is capacity", "call %d waits", p.call.id)
	}
	if len(short) == 1 && r.model.ComputeDelay(short[0], 0, Lower) > 0 {
		p.firstBlocker = &short[0]
	}
	for _, d := range short {
		// A permit and a debt are looked at last, when the call has waited for the rest.
		isDeferred := len(short) > 1 && (d.Check.IsForDebt() || d.Limit.Kind == InFlight)
		delay := r.computeRetryDelay(p, d).Min
		cannotWait := delay > capByDeadline(p, d, d.MaxWait) && r.sumOtherReservations(p, d) == 0 || d.MaxWait == 0 && r.model.ComputeDelay(d, 0, Lower) > 0
		if d.IsBlocked() || cannotWait && !isDeferred {
			r.failf(check, "call %d waits %v for %v, with a max_wait of %v", p.call.id, delay, d.Bucket.ID, d.MaxWait)
		}
	}
	r.checkQueueShare(p)
	if total, _ := r.countWaitingCalls(p); p.op.Kind.StartsCall() && total == r.scenario.Config.MaxWaiters && total > 0 {
		r.failf("at most MaxWaiters calls wait", "call %d waits behind %d", p.call.id, total)
	}
}

// checkQueueShare checks that p, which has joined a queue, can also pass its other token
// buckets once the waiters before it have. So a client's own limit bounds its share of a queue.
func (r *runner) checkQueueShare(p *pending) {
	demands := p.listEnforced()
	isShort := func(d Demand) bool { return r.computeMaxDelay(p, d, r.listQueueRivals(p, d)) > 0 }
	short := slices.DeleteFunc(slices.Clone(demands), func(d Demand) bool { return !isShort(d) })
	if len(short) != 1 || short[0].Limit.Kind != TokenBucket || short[0].Check.IsForDebt() || r.model.Policy.FindNextExpiry(r.model.Now) != Never {
		return
	}
	queueDelay := r.computeMaxDelay(p, short[0], r.pending)
	for _, d := range demands {
		var ahead Amount
		for _, other := range r.pending {
			if own := other.findDemand(d.Bucket); own != nil && other.isQueuedOnlyFor(short[0].Bucket) && !r.hasPlanConflict(p, d, r.pending) {
				ahead += own.Cost
			}
		}
		if d.Bucket == short[0].Bucket || d.Limit.Kind != TokenBucket || d.Check.IsForDebt() || !d.UsesBucket() {
			continue
		}
		if delay := r.model.ComputeDelay(d, ahead, Lower); delay > max(queueDelay, d.MaxWait) {
			r.failf("a call that cannot start in time is refused at once", "call %d waits %v for %v, behind the others in its queue", p.call.id, delay, d.Bucket.ID)
		}
	}
}

// isQueuedOnlyFor reports whether p has been in the queue of b, with the same costs, since it arrived.
func (p *pending) isQueuedOnlyFor(b *Bucket) bool {
	return !p.isNew && p.firstBlocker != nil && p.firstBlocker.Bucket == b && len(p.shortUntil) == 1 && !p.sawReload && !p.sawExpiry && !p.hasStalePlan
}

func (r *runner) checkWaiterAfterReload(p *pending, maxWait time.Duration) {
	for _, d := range p.listEnforced() {
		isEstimate := d.Limit.Kind.CountsPermits() || d.Check.IsForDebt() || r.sumOtherReservations(p, d) > 0
		if delay := r.model.ComputeDelay(d, 0, Lower); d.IsBlocked() || !isEstimate && maxWait != Never && r.model.Now+delay > max(p.since, p.pacedUntil)+maxWait+timeoutGrace {
			r.failf("a reload refuses the waiters that can no longer start in time", "call %d waits %v for %v", p.call.id, delay, d.Bucket.ID)
		}
	}
}

// checkWaitersAt checks that each waiter could still be waiting just before now.
func (r *runner) checkWaitersAt(now time.Duration) {
	for _, p := range r.pending {
		if p.isNew || now == r.model.Now {
			continue
		}
		if now > p.timeoutAt+timeoutGrace {
			r.failf("no waiter waits past max_wait", "call %d still waits at %v, expected it to end by %v", p.call.id, now, p.timeoutAt)
		}
		r.checkPacedMessage(p, now)
		due := p.since
		for _, until := range p.shortUntil {
			due = max(due, until)
		}
		if now > due+r.computeLateness(p) && !p.hasStalePlan {
			r.failf("no call waits while there is capacity", "call %d still waits at %v, expected it to start at %v", p.call.id, now, due)
		}
	}
}

// checkPacedMessage checks that a message does not wait for a limit that allows no wait,
// once the limits that pace it without a bound have its tokens.
func (r *runner) checkPacedMessage(p *pending, now time.Duration) {
	if p.op.Kind.StartsCall() || p.hasStalePlan || p.sawReload || len(p.rivals) > 0 {
		return
	}
	pacedUntil := p.since
	for _, d := range p.listEnforced() {
		if until, wasShort := p.shortUntil[d.Bucket]; wasShort && d.MaxWait > 0 {
			if d.MaxWait != Never { // it may wait that long for any limit
				until = max(until, p.since+d.MaxWait)
			}
			pacedUntil = max(pacedUntil, until)
		}
	}
	if now > pacedUntil+r.computeLateness(p)+timeoutGrace {
		r.failf("a paced message does not wait out another limit", "call %d still waits at %v, expected it to end by %v", p.call.id, now, pacedUntil)
	}
}

// isCertainlyQueued reports whether p waits in the queue of b, because no other bucket has lately been short for it.
func (r *runner) isCertainlyQueued(p *pending, b *Bucket) bool {
	if _, wasShort := p.shortUntil[b]; !wasShort || p.isNew || p.hasStalePlan || b.Uncertainty > 0 {
		return false
	}
	for other := range p.shortUntil {
		if other != b && r.mayBeQueued(p, other) {
			return false
		}
	}
	for _, d := range p.listEnforced() {
		if d.Bucket != b && r.computeMaxDelay(p, d, r.listWaitersAhead(p, d)) > 0 {
			return false
		}
	}
	own := p.findDemand(b)
	return own != nil && !own.Shadow && r.model.ComputeDelay(*own, 0, Lower) > 0
}

// checkOrder checks that p, if it was admitted, took nothing that a waiter before it needs.
func (r *runner) checkOrder(p *pending, isAlone bool) {
	if !p.hasOutcome(admitted) {
		return
	}
	for _, d := range p.listEnforced() {
		for _, waiter := range r.pending {
			if waiter.result != nil || p.mayOvertake(d) || d.Cost == 0 || !d.UsesBucket() || !r.isCertainlyQueued(waiter, d.Bucket) || r.hasPlanConflict(p, d, r.pending) {
				continue
			}
			if r.goesBefore(waiter, p, d, isAlone) {
				r.failf("waiters keep their order", "call %d went before call %d under %v", p.call.id, waiter.call.id, d.Bucket.ID)
			}
		}
	}
}

// goesBefore reports whether waiter should have had the bucket of d before p, which was admitted.
func (r *runner) goesBefore(waiter, p *pending, d Demand, isAlone bool) bool {
	isOlder := slices.Index(r.pending, waiter) < slices.Index(r.pending, p)
	if !d.Limit.Kind.CountsPermits() {
		return isOlder && waiter.findDemand(d.Bucket).Cost > 0
	}
	if p.outer != nil && p.isNew {
		return false
	}
	// After a reload that changes priorities, waiters retry in the order that they had.
	if p.firstPriority != r.model.FindPriority(p.op.Call) || waiter.firstPriority != r.model.FindPriority(waiter.op.Call) {
		return false
	}
	// A waiter that comes from another queue finds a free permit like a new call.
	if !p.isNew && len(p.shortUntil) > 1 && !isAlone {
		return false
	}
	// A waiter that is given this permit passes it on if another call has its other one at that instant.
	needsOtherPermit := slices.ContainsFunc(waiter.listEnforced(), func(other Demand) bool { return other.Limit.Kind == InFlight && other.Bucket != d.Bucket })
	if !isAlone && needsOtherPermit {
		return false
	}
	if order := cmp.Compare(r.model.FindPriority(waiter.op.Call), r.model.FindPriority(p.op.Call)); order != 0 {
		return order > 0
	}
	client, _ := r.model.FindLabel(p.op.Call, ByClient)
	waitingClient, _ := r.model.FindLabel(waiter.op.Call, ByClient)
	if d.Limit.Kind == AcrossReplicas || client == waitingClient {
		return isOlder
	}
	// The limiter counts each client's permits under a global limit that had a max_wait when they were taken.
	if d.Limit.Key != Global || !isAlone || d.Limit.MaxWait <= 0 || len(r.scenario.listPolicies()) > 1 {
		return false
	}
	// An older call may have that other permit earmarked, which keeps the waiter in its queue.
	if needsOtherPermit && !isOlder {
		return false
	}
	order := cmp.Compare(d.Bucket.CountPermits(waitingClient), d.Bucket.CountPermits(client)-1)
	return order < 0 || order == 0 && isOlder
}

// checkRaisedConcurrencyLimit checks that a new call which is admitted under a concurrency limit alone
// leaves no permit unused while the same user waits, whatever the quota was as that wait began.
func (r *runner) checkRaisedConcurrencyLimit(p *pending) {
	demands := p.listEnforced()
	if !p.isNew || !p.hasOutcome(admitted) || len(demands) != 1 || demands[0].Limit.Kind != InFlight || !demands[0].UsesBucket() {
		return
	}
	waiters := slices.DeleteFunc(slices.Clone(r.pending), func(other *pending) bool { return other.result != nil })
	isDifferent := func(other *pending) bool {
		own := other.listEnforced()
		return len(own) != 1 || own[0].Bucket != demands[0].Bucket || own[0].plan != demands[0].plan
	}
	if len(waiters) > 0 && !slices.ContainsFunc(r.pending, isDifferent) && r.model.ComputeDelay(demands[0], 0, Upper) == 0 {
		r.failf("no call waits while there is capacity", "call %d still waits after call %d has shown a higher limit", waiters[0].call.id, p.call.id)
	}
}
