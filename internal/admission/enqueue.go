package admission

import (
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/queue"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// This file puts an operation that may wait into the queue of a bucket or of a permit.

// startWaiting fails if MaxWaiters calls are waiting. A message is not counted, as its
// wait holds nothing that its open stream does not.
func (x *execution) startWaiting(a *attempt, since time.Time) bool {
	if x.waiting != nil {
		return true
	}
	state := &waitState{arrivedAt: since, since: since}
	if x.op.kind.startsCall() {
		state.client = x.findClient(a)
		if !x.limiter.capacity.Acquire(state.client) {
			return false
		}
	}
	x.waiting = state
	return true
}

func (x *execution) stopWaiting() {
	x.releaseWaitResources()
	x.limiter.queues.Dequeue(&x.waiting.Waiter)
	if x.waiting.client != 0 {
		x.limiter.capacity.Release(x.waiting.client)
	}
	x.waiting = nil
}

// moveFromQueue takes a waiter out of the queue that it is in, to wait for something else. permit is nil
// unless it is to wait for that permit. The next waiter follows at once only if earmarks will keep the moved waiters from coming back.
func (x *execution) moveFromQueue(a *attempt, permit *concurrency.Permit) {
	for i := range a.checks {
		c := &a.checks[i]
		r := a.requestOf(c)
		if r != nil && r.Hash() == x.waiting.bucket && (permit == nil || !x.limiter.permits.IsNeededByAll(permit.Key, a.resourceOf(c))) {
			x.limiter.queues.DequeueMoved(&x.waiting.Waiter, r.Balance, r.Limit.Quota)
			return
		}
	}
	x.limiter.queues.Dequeue(&x.waiting.Waiter)
}

func (x *execution) waitForTokens(a *attempt, slowest *limitCheck, since time.Time) (retries bool, err error) {
	r, queues := a.requestOf(slowest), &x.limiter.queues
	request := queue.WaitRequest{
		Bucket: r.Hash(), Tokens: r.Cost, Need: r.Need - slowest.tokensAhead, TokensAhead: slowest.tokensAhead,
		Quota: r.Limit.Quota, Priority: x.priorityUnder(a, slowest), Gauge: &slowest.rule.State.WaiterCount,
		MaxWait: x.computeRemainingWait(a, slowest, since), IsEstimate: slowest.shortage.isEstimate,
	}
	if slowest.override != nil && slowest.override.Next != nil {
		request.QuotaChangesAt = slowest.override.Next.Start
	}
	request.Wait, _ = slowest.shortage.scheduleRetry(request.MaxWait)
	for i := range a.requests {
		if other := &a.requests[i]; other != r && !other.Limit.Shadow && other.Cost > 0 {
			request.Others = append(request.Others, queue.Demand{Bucket: other.Hash(), Tokens: other.Cost})
		}
	}
	if request.Wait == Never || !x.startWaiting(a, since) {
		return false, nil
	}
	if x.waiting.bucket != request.Bucket && request.Wait <= request.MaxWait { // one that is refused uses no turn
		x.moveFromQueue(a, nil)
	}
	if _, slowest.shortage.fitsWait = queues.Enqueue(&x.waiting.Waiter, request); !slowest.shortage.fitsWait {
		return false, nil
	}
	x.waiting.bucket = request.Bucket
	for i := range a.checks {
		if c := &a.checks[i]; c.shortage.fitsWait {
			x.waiting.recordDelay(c)
		}
	}
	if x.limiter.plan.Load() != a.plan { // it may have missed the reload's wake-up
		return true, nil
	}
	start := time.Now()
	err = queues.Wait(x.ctx, &x.waiting.Waiter)
	if x.waitsAsMessage(slowest) && slowest.rule.ForMessage.WithoutDeadline == resolver.Forever {
		x.waiting.since = x.waiting.since.Add(time.Since(start)) // being paced uses up no other limit's max_wait
	}
	return true, err
}

// waitForPermit waits for the first concurrency limit that is reached, if it may wait for all that are.
func (x *execution) waitForPermit(a *attempt, since time.Time) (retries bool, err error) {
	for i := range a.checks {
		if c := &a.checks[i]; c.shortage.isShort && c.permitNumber != 0 && c.rule.Adaptive == nil && x.computeRemainingWait(a, c, since) <= 0 {
			return false, nil
		}
	}
	first := a.findShortPermit()
	waiter := &concurrency.Waiter{
		Permit: *a.permitOf(first), Priority: x.findPriority(a), Since: x.waiting.findArrival(since), HasWaited: x.waiting != nil,
		MaxWait: x.computeRemainingWait(a, first, since), Timeout: resolver.Forever, RetryIn: resolver.Forever,
		Gauge: &first.rule.State.WaiterCount,
	}
	waiter.Permit.Holder = x.findClient(a)
	for i := range a.checks {
		if c := &a.checks[i]; c != first && !c.rule.Shadow && (c.permitNumber != 0 || c.requestNumber != 0) {
			waiter.OtherKeys = append(waiter.OtherKeys, a.resourceOf(c))
		}
	}
	if deadline, ok := x.ctx.Deadline(); ok {
		waiter.Timeout = time.Until(deadline)
	}
	if first.override != nil && first.override.Next != nil {
		waiter.RetryIn = time.Until(first.override.Next.Start)
	}
	l := x.limiter
	if !x.startWaiting(a, since) {
		return false, nil
	}
	x.moveFromQueue(a, &waiter.Permit)
	x.waiting.bucket = 0
	waiter.Arrival = l.queues.RecordArrival(&x.waiting.Waiter)
	if !l.permits.Enqueue(waiter, l.Now()) {
		return false, nil
	}
	x.waiting.recordDelay(first)
	x.waiting.permitWaiter = waiter
	if l.plan.Load() != a.plan { // it may have missed the reload's wake-up
		l.permits.WakeAll()
	}
	retries = l.permits.Wait(x.ctx, waiter, l.Now)
	if waiter.Permit.Held {
		if x.carried == nil {
			x.carried = new(carried)
		}
		x.carried.permits = append(x.carried.permits, waiter.Permit)
	}
	// After a timeout it makes one more attempt, so that the retry delay is true of its buckets as they are now.
	return retries || first.rule.Adaptive == nil, x.ctx.Err()
}
