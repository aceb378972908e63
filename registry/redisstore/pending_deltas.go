package redisstore

import (
	"slices"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	// maxPendingDeltas bounds the buckets remembered through an outage, and what is postponed.
	maxPendingDeltas = 1 << 17
	// maxFlushSize leaves a node that has just come back room for calls.
	maxFlushSize = 4096
)

// pendingDeltas holds the changes that Redis may not have received.
type pendingDeltas struct {
	mu      sync.Mutex
	buckets map[bucketName]pendingDelta
	// postponed are windows' refunds, and charges that no share has counted, which were never sent.
	postponed []operation
}

type pendingDelta struct {
	limit *store.Limit
	key   store.Key
	// unsent is the tokens that Redis is to be charged.
	unsent float64
}

// recordPendingDeltas records a request that was not sent, or whose reply was lost.
func (s *backend) recordPendingDeltas(r *request, unsent bool) {
	deltas := &s.pendingDeltas
	deltas.mu.Lock()
	defer deltas.mu.Unlock()
	for i := range r.operations {
		o := &r.operations[i]
		b, known := deltas.buckets[o.name]
		switch {
		case o.limit.Kind == meter.Permits:
			s.permits.expediteRenewal(o.permitID, true)
		case o.op == store.Refund || o.op == store.Charge && o.limit.Spec.OnError == store.Deny:
			if o.limit.IsWindow() && unsent && len(deltas.postponed) < maxPendingDeltas {
				deltas.postponed = append(deltas.postponed, o.then(o.op, o.cost))
			}
		case o.paid == byShare && (known || len(deltas.buckets) < maxPendingDeltas || o.limit.Global):
			// A sliding window's level cannot make up for a lost call, as the two logs let go of older ones at different times.
			if b.limit, b.key = o.limit, o.key; (unsent || o.limit.Kind == meter.SlidingWindow) && o.op.Spends() {
				b.unsent += o.cost
			}
			if deltas.buckets == nil {
				deltas.buckets = map[bucketName]pendingDelta{}
			}
			deltas.buckets[o.name] = b
		}
	}
}

// subtract reports whether a bucket has a pending delta, and if so reduces it by tokens.
func (deltas *pendingDeltas) subtract(name bucketName, tokens float64) bool {
	deltas.mu.Lock()
	defer deltas.mu.Unlock()
	b, known := deltas.buckets[name]
	if known {
		b.unsent = max(b.unsent-tokens, 0)
		deltas.buckets[name] = b
	}
	return known
}

// flushPendingDeltas sends the deltas of the nodes for which listens is true.
func (s *backend) flushPendingDeltas(listens func(*node) bool) (more bool) {
	var due []operation
	deltas := &s.pendingDeltas
	deltas.mu.Lock()
	deltas.postponed = slices.DeleteFunc(deltas.postponed, func(o operation) bool {
		sends := len(due) < maxFlushSize && listens(s.nodeFor(o.name))
		if sends {
			due = append(due, o)
		}
		return sends
	})
	for name, b := range deltas.buckets {
		if len(due) == maxFlushSize {
			break
		}
		if listens(s.nodeFor(name)) {
			due = append(due, operation{kind: kind{limit: b.limit.Current(), op: store.Take, cost: b.unsent}, name: name, pending: pending{key: b.key}})
			delete(deltas.buckets, name)
		}
	}
	if len(deltas.buckets)+len(deltas.postponed) == 0 {
		deltas.buckets, deltas.postponed = nil, nil
	}
	deltas.mu.Unlock()
	for i := range due {
		if o := &due[i]; o.op != store.Take {
			s.send(*o)
		} else {
			s.flushSpent(o)
		}
	}
	return len(due) == maxFlushSize || s.renewPermits(listens)
}

// flushSpent raises a bucket in Redis to what it has spent here. A token bucket is
// sent the level, not the calls: it stopped refilling once it was full, and a level
// does no harm if Redis has heard of the calls after all. A window loses nothing
// meanwhile, so what each replica spent is added to it too.
func (s *backend) flushSpent(o *operation) {
	spent, parts := s.local.spent(o.limit, o.key)
	switch o.takenAt = time.Now().UnixNano(); {
	case spent == 0:
	case o.limit.IsWindow():
		s.send(o.then(store.Charge, min(o.cost, spent)), o.then(store.Raise, spent))
	default:
		s.send(o.then(store.Raise, spent*parts))
	}
}
