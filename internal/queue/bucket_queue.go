package queue

import (
	"cmp"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// bucketQueue is one bucket's waiters, by priority and then age. It is never empty.
//
// The first few are active: they try again when they are due. The rest sleep until they
// are activated. More than one is active so that their round trips to a store overlap.
type bucketQueue struct {
	waiters *node
	// activeBelow is the order below which waiters are active. The head always is.
	activeBelow uint64
	// pending is what the waiters will take from other buckets, by bucket.
	pending map[uint64]pendingDemand
	// Of waiterCount, tryingCount are in an attempt.
	waiterCount, tryingCount int
	// movedTokens is what waiters that have lately moved to other queues will take from this bucket.
	movedTokens float64
	share       refillShare
	// lastWoken is the waiter that wakeAll has got to, until it has tried again.
	lastWoken *Waiter
}

// pendingDemand is what some of a queue's waiters will take from one other bucket.
type pendingDemand struct {
	tokens      float64
	waiterCount int
}

func (q *bucketQueue) head() *node { return q.waiters.findFirst(0) }

func (q *bucketQueue) isActive(w *Waiter) bool { return w.order < q.activeBelow }

func (q *bucketQueue) insert(w *Waiter) {
	q.waiters = q.waiters.insert(newNode(w, w.order, w.request.Tokens))
	q.count(w, 1)
	w.queue = q
	q.deactivateFrom(w) // those behind it were activated for tokens that it is now to have first
}

// deactivateFrom makes w and the waiters behind it sleep until they are activated, except for the head.
func (q *bucketQueue) deactivateFrom(w *Waiter) {
	q.activeBelow = max(min(q.activeBelow, w.order), q.head().order+1)
}

func (q *bucketQueue) remove(w *Waiter) {
	q.waiters = q.waiters.remove(w.order)
	q.count(w, -1)
	q.setTrying(w, false)
	q.wakeAfter(w)
	w.queue = nil
}

func (q *bucketQueue) setTrying(w *Waiter, isTrying bool) {
	switch {
	case isTrying == w.isTrying:
	case isTrying:
		q.tryingCount++
	default:
		q.tryingCount--
	}
	w.isTrying = isTrying
}

// count adds w to the sums, or with a sign of -1 subtracts it.
func (q *bucketQueue) count(w *Waiter, sign int) {
	w.request.Gauge.Add(int64(sign))
	q.waiterCount += sign
	for _, other := range w.request.Others {
		if q.pending == nil {
			q.pending = map[uint64]pendingDemand{}
		}
		sum := q.pending[other.Bucket]
		sum.tokens += float64(sign) * other.Tokens
		sum.waiterCount += sign
		q.pending[other.Bucket] = sum
		if sum.waiterCount == 0 {
			delete(q.pending, other.Bucket)
		}
	}
}

// activate follows a waiter that has left the bucket in that state. It activates the head,
// and each further waiter whose tokens will be there within lookahead.
//
// A waiter that has moved to another queue counts as served. Otherwise all would follow
// it there for tokens that only one of them can have, and then all come back.
func (q *bucketQueue) activate(state bucketState, now time.Time, lookahead time.Duration) {
	previous := q.head()
	for next := q.waiters.findFirst(q.activeBelow); next != nil; previous, next = next, q.waiters.findFirst(q.activeBelow) {
		if previous.tokens == 0 && next.tokens > 0 { // it could take the token that an earlier waiter needs to be left
			return
		}
		shortfall := q.movedTokens + q.waiters.sumBelow(next.order) + next.waiter.request.Need - state.balance
		// Its tier may have changed since it last tried, or be another than that of the waiter that has left.
		quota := next.waiter.request.Quota
		wait := min(quota.TimeToGain(shortfall), state.quota.TimeToGain(shortfall))
		isUnknown := shortfall > 0 && quota.Kind != meter.TokenBucket // only the store knows such a wait
		if next != q.head() && (wait > lookahead || isUnknown) {
			return
		}
		if shortfall > 0 && q.movedTokens > 0 {
			q.movedTokens = 0 // this wait makes up for them
			if isUnknown {
				wait = min(cmp.Or(quota.Period, pollInterval), pollInterval)
			}
			q.activateThrough(next, now.Add(wait))
			return // those behind it must not start before that wait has passed
		}
		q.activateThrough(next, now.Add(wait))
	}
}

func (q *bucketQueue) activateThrough(n *node, due time.Time) {
	q.activeBelow, n.waiter.due = n.order+1, due
	n.waiter.signal()
}

// wakeAll discards all that was computed under the old quota. The waiters try again one after
// the other, so that none counts the tokens of an earlier one that is about to be refused.
func (q *bucketQueue) wakeAll() {
	q.activeBelow, q.movedTokens, q.share = q.head().order+1, 0, refillShare{}
	q.waiters.forEach(func(w *Waiter) { w.missCount = 0 })
	q.lastWoken = q.head().waiter
	q.lastWoken.wake()
}

// wakeAfter goes on with wakeAll once w has tried again, or has left.
func (q *bucketQueue) wakeAfter(w *Waiter) {
	if q.lastWoken != w {
		return
	}
	q.lastWoken = nil
	if next := q.waiters.findFirst(w.order + 1); next != nil {
		q.lastWoken = next.waiter
		q.lastWoken.wake()
	}
}
