// Package queue orders the calls and messages that wait for tokens. It knows buckets
// only as numbers.
//
// A waiter holds no tokens. It is in the queue of one bucket, and when it is due it asks
// the store for all that it needs, like a call that has just arrived. So limits bound
// the moments at which calls start, and a waiter that leaves has nothing to refund.
package queue

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// maxLag keeps one long pause from blurring the limits after it.
const maxLag = 125 * time.Millisecond

// Queues has a queue for each bucket that has waiters. Its zero value is ready.
type Queues struct {
	// lag is how long it has lately taken from a waiter's being due to its
	// having the store's reply: a late timer, and a round trip.
	lag atomic.Int64
	// OwnsBuckets is set, before any use, if no other process takes from the buckets.
	OwnsBuckets bool

	mu           sync.Mutex
	byBucket     map[uint64]*bucketQueue
	arrivalCount uint64
	// queueCount is the length of byBucket, for readers that have no lock.
	queueCount atomic.Int64
}

// HasWaiters reports whether any bucket has a queue.
func (all *Queues) HasWaiters() bool { return all.queueCount.Load() > 0 }

// Demand is tokens of one bucket.
type Demand struct {
	Bucket uint64
	Tokens float64
}

// WaitRequest is what a waiter waits for.
type WaitRequest struct {
	// Demand is what it will take, and Need what must be in the bucket first.
	Demand
	Need float64
	// Others is what it will take from other buckets.
	Others []Demand
	Quota  meter.Quota
	// QuotaChangesAt is when an override of the key next begins or ends, or zero.
	QuotaChangesAt time.Time
	// Wait is the store's estimate, given TokensAhead for earlier waiters.
	Wait        time.Duration
	TokensAhead float64
	// IsEstimate is set if Wait is only a poll interval.
	IsEstimate bool
	// Priority counts before age.
	Priority grpclimitv1.Priority
	// MaxWait is the longest that it may yet wait.
	MaxWait time.Duration
	// Gauge counts the waiter while it is in the queue.
	Gauge *atomic.Int64
}

// computeOrder puts the priority in the top bits, so that it counts before the arrival.
// An arrival of zero is later than all others.
func computeOrder(priority grpclimitv1.Priority, arrival uint64) uint64 {
	const arrivalBits = 60
	if arrival == 0 {
		arrival = math.MaxUint64 >> (64 - arrivalBits)
	}
	return uint64(grpclimitv1.Priority_HIGH-priority)<<arrivalBits | arrival
}

// CountTokensAhead returns the tokens that other waiters are to take from a bucket
// before w does. w is nil for an operation that has not waited.
func (all *Queues) CountTokensAhead(bucket uint64, w *Waiter, priority grpclimitv1.Priority) float64 {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.countTokensAhead(bucket, w, priority)
}

func (all *Queues) countTokensAhead(bucket uint64, w *Waiter, priority grpclimitv1.Priority) float64 {
	switch q := all.byBucket[bucket]; {
	case q == nil:
		return 0
	case w == nil || w.arrival == 0:
		tokens := q.waiters.sumBelow(computeOrder(priority, 0))
		if all.OwnsBuckets {
			return tokens
		}
		return tokens * q.share.computeSlowdown(q.head().tokens)
	case w.queue == q && q.isActive(w): // those ahead of it may have taken theirs already
		return 0
	default:
		return q.waiters.sumBelow(computeOrder(priority, w.arrival))
	}
}

// MayHaveCountedTwice reports whether some of tokensAhead, which CountTokensAhead gave w before
// it asked the store, may have been taken by then. The store has then counted those too.
func (all *Queues) MayHaveCountedTwice(bucket uint64, w *Waiter, priority grpclimitv1.Priority, tokensAhead float64) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.countTokensAhead(bucket, w, priority) < tokensAhead {
		return true
	}
	q := all.byBucket[bucket]
	if q == nil {
		return false
	}
	if w.queue == q && w.isTrying {
		return q.tryingCount > 1
	}
	return q.tryingCount > 0
}

// CountPending returns what the waiters for queueBucket will take from otherBucket.
func (all *Queues) CountPending(queueBucket, otherBucket uint64) float64 {
	all.mu.Lock()
	defer all.mu.Unlock()
	if q := all.byBucket[queueBucket]; q != nil {
		return q.pending[otherBucket].tokens
	}
	return 0
}

// Enqueue puts w in the queue of r's bucket, or keeps it there, by its first arrival.
// It fails if the wait, which it returns, is past r.MaxWait.
func (all *Queues) Enqueue(w *Waiter, r WaitRequest) (wait time.Duration, ok bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	now := time.Now()
	all.recordLag(w, now)
	// Others may have joined while the store was being asked. Or they have been
	// served, and the store may have counted them twice.
	added := all.countTokensAhead(r.Bucket, w, r.Priority) - r.TokensAhead
	wait = max(r.Wait+r.Quota.TimeToGain(added)-r.Quota.TimeToGain(-added), 0)
	if added < 0 && r.Quota.IsWindow() { // only the store can tell what is left of the wait
		wait = 0
	}
	if wait > r.MaxWait {
		return wait, false
	}
	all.recordArrival(w)
	if r.IsEstimate { // a poll that finds nothing has lost no race
		w.missCount = 0
	}
	w.due, w.deadline = now.Add(wait), now.Add(r.MaxWait)
	if w.queue != nil && w.request.Demand == r.Demand && w.request.Priority == r.Priority {
		if w.request.Quota != r.Quota { // what was measured under the old rate says nothing of other replicas
			w.queue.share = refillShare{}
		}
		w.queue.setTrying(w, false)
		w.queue.count(w, -1)
		w.request.Others, w.request.Gauge = r.Others, r.Gauge
		w.queue.count(w, 1)
		w.request.Need, w.request.Quota, w.request.QuotaChangesAt = r.Need, r.Quota, r.QuotaChangesAt
		if wait > pollInterval { // it was activated for tokens that others took, and only the head need poll
			w.queue.deactivateFrom(w)
		}
		if !w.isWoken { // otherwise its attempt began before it was woken
			w.queue.wakeAfter(w)
		}
		return wait, true
	}
	if w.queue != nil {
		all.remove(w, nil, now)
	}
	if all.byBucket == nil {
		all.byBucket = map[uint64]*bucketQueue{}
	}
	if all.byBucket[r.Bucket] == nil {
		all.byBucket[r.Bucket] = new(bucketQueue)
		all.queueCount.Add(1)
	}
	w.request, w.order, w.missCount = r, computeOrder(r.Priority, w.arrival), 0
	all.byBucket[r.Bucket].insert(w)
	return wait, true
}

// RecordArrival returns the number that orders w by age. It is for a waiter that joins
// another kind of queue first, and is to keep its age in these.
func (all *Queues) RecordArrival(w *Waiter) uint64 {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.recordArrival(w)
	return w.arrival
}

func (all *Queues) recordArrival(w *Waiter) {
	if w.arrival == 0 {
		all.arrivalCount++
		w.arrival, w.signals = all.arrivalCount, make(chan struct{}, 1)
	}
}

// bucketState is what a waiter's last attempt found in the bucket of its queue.
type bucketState struct {
	balance float64
	quota   meter.Quota
}

// DequeueServed removes w, which has taken its tokens and left its queue's bucket with balance under quota.
func (all *Queues) DequeueServed(w *Waiter, balance float64, quota meter.Quota) {
	all.dequeue(w, &bucketState{balance, quota}, 0)
}

// DequeueMoved removes w, which is to wait for something else while its queue's bucket has balance under quota.
func (all *Queues) DequeueMoved(w *Waiter, balance float64, quota meter.Quota) {
	all.dequeue(w, &bucketState{balance, quota}, w.request.Tokens)
}

// Dequeue removes w, which has taken nothing, if it is in a queue.
func (all *Queues) Dequeue(w *Waiter) { all.dequeue(w, nil, 0) }

func (all *Queues) dequeue(w *Waiter, state *bucketState, movedTokens float64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if w.queue != nil {
		now := time.Now()
		all.recordLag(w, now)
		w.queue.movedTokens += movedTokens
		all.remove(w, state, now)
	}
}

// remove activates those behind w. state is nil if w will take nothing from the bucket.
func (all *Queues) remove(w *Waiter, state *bucketState, now time.Time) {
	q := w.queue
	q.remove(w)
	switch head := q.head(); {
	case head == nil:
		delete(all.byBucket, w.request.Bucket)
		all.queueCount.Add(-1)
	case state != nil:
		q.share.record(w.request.Tokens, state.quota, now)
		if w.request.Quota.IsWindow() {
			q.movedTokens = max(q.movedTokens, all.countMovedAhead(q))
		}
		q.activate(*state, now, all.Lookahead()*3/2)
	case !q.isActive(head.waiter):
		q.activateThrough(head, now)
	}
}

// countMovedAhead returns the tokens of q's bucket that waiters in other queues are to take first.
// It counts only the queues of buckets that every waiter in q needs, since none could overtake those.
//
// A window needs this. It gains no tokens while its queue waits, so no wait makes up for moved waiters.
func (all *Queues) countMovedAhead(q *bucketQueue) (tokens float64) {
	head := &q.head().waiter.request
	for _, other := range head.Others {
		isNeededByAll := q.pending[other.Bucket].waiterCount == q.waiterCount
		if otherQueue := all.byBucket[other.Bucket]; otherQueue != nil && isNeededByAll {
			tokens += otherQueue.pending[head.Bucket].tokens
		}
	}
	return tokens
}

// Wake makes the head of a bucket's queue try again, after a refund to that bucket.
func (all *Queues) Wake(bucket uint64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if q := all.byBucket[bucket]; q != nil {
		q.head().waiter.wake()
	}
}

// WakeAll makes every waiter try again, after a reload or a reset.
func (all *Queues) WakeAll() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, q := range all.byBucket {
		q.wakeAll()
	}
}

// Lookahead is how far ahead of its start a call may take its tokens. With none,
// every late timer and round trip would be time in which a queue stands still,
// and it would fall short of the rate. On a fake clock it is zero.
func (all *Queues) Lookahead() time.Duration { return 2 * time.Duration(all.lag.Load()) }

func (all *Queues) recordLag(w *Waiter, now time.Time) {
	if !w.scheduledAt.IsZero() {
		all.lag.Store(max(int64(min(now.Sub(w.scheduledAt), maxLag)), all.lag.Load()*7/8))
		w.scheduledAt = time.Time{}
	}
}
