package concurrency

import (
	"context"
	"sync/atomic"
	"time"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Waiter is a call that waits for a permit.
type Waiter struct {
	// Permit must have its Holder. It is Held once the call has been given it.
	Permit Permit
	// OtherKeys names the other enforced permits and buckets that the call needs.
	OtherKeys []Key
	Priority  grpclimitv1.Priority
	// Since is when it began to wait for anything. Arrival orders the waiters that have the same Since.
	Since   time.Time
	Arrival uint64
	// MaxWait is how much longer it may wait, which an adaptive limit may change. Timeout is
	// the time until its deadline, and RetryIn the time until its quota changes.
	MaxWait, Timeout, RetryIn time.Duration
	// HasWaited is set if the call has been in a queue before, so that this one's length does not refuse it.
	HasWaited bool
	// Gauge counts the waiter while it is in the queue.
	Gauge *atomic.Int64

	heapIndex
	class class
	// dequeued is closed when it is given its permit, or is to try again.
	dequeued chan struct{}
	// After a change of quota the waiters of a queue try again in its order. retried is closed when
	// this one has, and previousRetried is that of the one before, or nil.
	retried, previousRetried chan struct{}
}

// FinishRetry follows the attempt after Wait, or the end of the call if there is none.
func (w *Waiter) FinishRetry() {
	if w.retried != nil {
		close(w.retried)
	}
}

func (w *Waiter) count(change int) {
	w.Gauge.Add(int64(change))
	if a := w.Permit.Adaptive; a != nil {
		a.classes[w.class].waiterCount += change
	}
}

// Enqueue adds w to the queue for its permit. It fails if the call is not to wait.
func (all *Permits) Enqueue(w *Waiter, now time.Duration) bool {
	s := &all.shards[w.Permit.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := w.Permit.Adaptive; a != nil && !a.admitWaiter(w, now) {
		return false
	}
	if w.MaxWait <= 0 {
		return false
	}
	w.dequeued = make(chan struct{})
	s.queueOf(w.Permit.Key).add(w)
	s.serveWaiters(w.Permit.Key) // one may have been released meanwhile
	return true
}

// Wait follows Enqueue. It reports whether the call should try again: it has been given
// its permit, or the limit may have changed. Otherwise MaxWait or ctx has ended.
func (all *Permits) Wait(ctx context.Context, w *Waiter, now func() time.Duration) (retries bool) {
	deadline := time.Now().Add(w.MaxWait)
	timer := time.NewTimer(max(min(w.MaxWait, w.RetryIn), 1))
	defer timer.Stop()
	select {
	case <-w.dequeued:
	case <-timer.C:
	case <-ctx.Done():
	}
	if retries = all.endWait(ctx, w, now); retries && w.previousRetried != nil {
		timer.Reset(max(time.Until(deadline), time.Millisecond)) // also if MaxWait ends as the quota changes
		select {
		case <-w.previousRetried:
		case <-timer.C:
		case <-ctx.Done():
		}
	}
	return retries
}

// endWait takes w out of its queue, if it is still there.
func (all *Permits) endWait(ctx context.Context, w *Waiter, now func() time.Duration) (retries bool) {
	s := &all.shards[w.Permit.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.isInHeap && w.RetryIn <= w.MaxWait && ctx.Err() == nil { // the key's quota changes, for all its waiters
		s.wakeQueue(w.Permit.Key)
	}
	if !w.isInHeap {
		return true
	}
	s.queues[w.Permit.Key].remove(w)
	s.serveWaiters(w.Permit.Key)
	if a := w.Permit.Adaptive; a != nil && ctx.Err() == nil {
		a.recordShed(w, now())
	}
	return false
}

// WakeAll makes every waiter try again, after a reload.
func (all *Permits) WakeAll() {
	for i := range all.shards {
		s := &all.shards[i]
		s.mu.Lock()
		for key := range s.queues {
			s.wakeQueue(key)
		}
		s.mu.Unlock()
	}
}

// wakeQueue makes the waiters of a key try again, one after the other.
func (s *shard) wakeQueue(key Key) {
	var previousRetried chan struct{}
	q := s.queues[key]
	for w := q.head(); w != nil; w = q.head() {
		q.remove(w)
		w.previousRetried, w.retried = previousRetried, make(chan struct{})
		previousRetried = w.retried
		close(w.dequeued)
	}
	s.serveWaiters(key)
}

// wakeHeadBelow makes the first waiter of p's key try again if its MaxInFlight is lower than p's, since
// the key's tier or dynamic quota may have risen. If it has, that attempt wakes the next waiter.
func (s *shard) wakeHeadBelow(p *Permit) {
	if q := s.queues[p.Key]; q != nil {
		if head := q.head(); head != nil && head.Permit.MaxInFlight < p.MaxInFlight {
			q.remove(head)
			close(head.dequeued)
			s.serveWaiters(p.Key)
		}
	}
}

// Earmark keeps a free permit of Key from its waiters, for an earlier one that now
// waits for the permits or the bucket WaitsFor. A call that arrives can still acquire it.
type Earmark struct {
	Key, WaitsFor Key
	Priority      grpclimitv1.Priority
}

// AddEarmark adds e if change is 1, and removes it if change is -1.
func (all *Permits) AddEarmark(e Earmark, change int) {
	s := &all.shards[e.Key.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	addCount(&s.queueOf(e.Key).earmarks, e, change)
	s.serveWaiters(e.Key)
}

// IsNeededByAll reports whether every waiter for a permit of key needs other too, so that earmarks for other count.
func (all *Permits) IsNeededByAll(key, other Key) bool {
	s := &all.shards[key.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	q := s.queues[key]
	return q == nil || q.needCounts[other] == q.waiterCount
}

func (s *shard) queueOf(key Key) *permitQueue {
	if s.queues == nil {
		s.queues = map[Key]*permitQueue{}
	}
	if s.queues[key] == nil {
		s.queues[key] = &permitQueue{holders: map[uint64]*holder{}}
	}
	return s.queues[key]
}

// serveWaiters gives the available permits to the first waiters, and drops a queue that is unused.
func (s *shard) serveWaiters(key Key) {
	if len(s.queues) == 0 || s.queues[key] == nil {
		return
	}
	q := s.queues[key]
	for head := q.head(); head != nil; head = q.head() {
		heldCount := s.countHeld(&head.Permit) + q.countEarmarked()
		w := q.findAbove(heldCount)
		if w == nil || heldCount >= w.Permit.currentLimit() {
			break
		}
		q.remove(w)
		s.hold(&w.Permit)
		close(w.dequeued)
	}
	if len(q.holders) == 0 && len(q.earmarks) == 0 {
		delete(s.queues, key)
	}
}
