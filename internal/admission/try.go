package admission

import (
	"context"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/store"
)

// try is one attempt: it computes the costs, and acquires all that the operation needs to
// go on now. If that is not admitted, the attempt must be rolled back.
func (x *execution) try(a *attempt) (admitted bool, err error) {
	if err := x.computeCosts(a); err != nil {
		return false, err
	}
	if x.carried != nil {
		x.undoCarried()
	}
	// If it cannot pass, the buckets are only checked, so that the refusal's delay is true of them too.
	op, mayPass := x.op.storeOp, a.rejection == notRejected
	if !mayPass || len(a.permits) > 0 {
		if mayPass, err = x.checkPermits(a); err != nil || a.rejection == rejectedForever {
			return false, err
		}
		if !mayPass {
			op = store.Check
		}
	}
	if len(a.requests) > 0 {
		var granted, isApplied bool
		if memory := x.limiter.memory; memory != nil {
			granted, isApplied = memory.ApplyToExisting(op, a.requests)
		}
		if !isApplied {
			granted, err = x.applyToStore(a, op)
		}
		if !granted || !mayPass || err != nil {
			return false, err
		}
		a.holdsTokens = op != store.Charge
		if a.takesAhead || x.waiting != nil {
			if err := x.awaitStart(a); err != nil {
				return false, err
			}
		}
	}
	if !mayPass || len(a.permits) == 0 {
		return mayPass, nil
	}
	return x.acquirePermits(a)
}

// checkPermits reports whether the operation may pass if it gets its tokens. Permits are
// only checked until those are taken, so that a refused call never holds one.
func (x *execution) checkPermits(a *attempt) (mayPass bool, err error) {
	l := x.limiter
	switch {
	case a.rejection == rejectedForever:
		return false, nil
	case a.hasAdaptive:
		a.startedAt = l.Now()
		if err := l.findExpiry(x.ctx, a.startedAt); err != nil && a.method.Sheds {
			return false, err
		}
	}
	if a.rejection == notRejected && len(a.requests) == 0 { // acquiring them checks them
		return true, nil
	}
	return l.permits.Check(a.permits, a.startedAt) && a.rejection == notRejected, nil
}

// applyToStore is for a shared store, and for buckets that the memory store must add or update.
func (x *execution) applyToStore(a *attempt, op store.Op) (granted bool, err error) {
	x.addNetworkPrefixes(a)
	l := x.limiter
	if l.memory != nil {
		return l.memory.Apply(x.ctx, op, a.requests)
	}
	// What is passed through an interface must be on the heap.
	start, requests := l.Now(), slices.Clone(a.requests)
	granted, err = l.store.Apply(x.ctx, op, requests)
	for i := range requests {
		a.requests[i].Result = requests[i].Result
	}
	a.storeLatency = max(l.Now()-start, 1)
	return granted, err
}

// awaitStart lets the next waiter go, and sleeps for as long as tokens were taken ahead.
func (x *execution) awaitStart(a *attempt) error {
	var wait time.Duration
	for i := range a.requests {
		r := &a.requests[i]
		if !r.Limit.Shadow {
			wait = max(wait, r.Wait)
		}
		if x.waiting != nil && r.Hash() == x.waiting.bucket {
			x.limiter.queues.DequeueServed(&x.waiting.Waiter, r.Balance, r.Limit.Quota)
		}
	}
	if wait == 0 {
		return nil
	}
	select {
	case <-time.After(wait):
		return nil
	case <-x.ctx.Done():
		return x.ctx.Err()
	}
}

func (x *execution) acquirePermits(a *attempt) (acquired bool, err error) {
	l := x.limiter
	if a.hasAdaptive && len(a.requests) > 0 { // the store has taken time
		a.startedAt = l.Now()
	}
	if !l.permits.Acquire(a.permits, a.startedAt) {
		return false, nil
	}
	switch {
	case !a.hasAdaptive:
		return true, nil
	case x.isStream:
		l.releaseAdaptivePermits(a.permits)
		return true, nil
	}
	now := a.startedAt
	for i := 0; i < len(a.permits) && now == a.startedAt; i++ {
		if adaptive := a.permits[i].Adaptive; adaptive != nil {
			now = adaptive.Yield(now, l.epoch)
		}
	}
	if err := l.findExpiry(x.ctx, now); err != nil && a.method.Sheds {
		l.releasePermits(x.ctx, a.permits, overload.Expired)
		return false, err
	}
	return true, nil
}

// findExpiry is ctx.Err at the time now. It does not wait for the context's timer, which
// is late on a busy processor.
func (l *Limiter) findExpiry(ctx context.Context, now time.Duration) error {
	if deadline, ok := ctx.Deadline(); ok && deadline.Sub(l.epoch) <= now {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}
