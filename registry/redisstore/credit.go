package redisstore

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// creditTTL is how long tokens are kept for a call that may never come.
const creditTTL = 500 * time.Millisecond

// credits holds tokens that Redis granted too late for the call that asked. A
// later call that Redis is late for spends them. So a replica gets what Redis
// would have given it, though that is more than its even share.
type credits struct {
	count    atomic.Int64 // of buckets, so that most calls need no lock
	mu       sync.Mutex
	byBucket map[uint64]*credit
}

type credit struct {
	like   operation
	tokens float64
	used   time.Duration
}

func (all *credits) covers(bucket uint64, need float64) bool {
	if all.count.Load() == 0 {
		return false
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	c := all.byBucket[bucket]
	return c != nil && c.tokens >= need
}

func (all *credits) spend(o *operation) bool {
	if all.count.Load() == 0 || o.cost == 0 {
		return false
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	c := all.byBucket[o.limit.Hash(o.key)]
	if c == nil || c.tokens < o.cost || c.tokens < o.need && !o.limit.Spec.Fair {
		return false
	}
	c.tokens -= o.cost
	return true
}

// addCredit keeps the cost of an operation, which Redis has taken.
func (s *backend) addCredit(o *operation) {
	// A key's own share is all of it, and a window's tokens cannot be spent later.
	if o.limit.Spec.OnError != store.Local || !o.limit.Global || o.limit.Kind != meter.TokenBucket {
		s.send(o.then(store.Refund, o.cost))
		return
	}
	all, bucket := &s.credits, o.limit.Hash(o.key)
	all.mu.Lock()
	defer all.mu.Unlock()
	c := all.byBucket[bucket]
	if c == nil {
		c = &credit{like: operation{kind: kind{limit: o.limit}, name: o.name, pending: pending{key: o.key}}}
		all.byBucket[bucket] = c
		all.count.Add(1)
	}
	c.tokens, c.used = c.tokens+o.cost, s.now()
}

// returnIdleCredit gives back what has not been added to for a while.
func (s *backend) returnIdleCredit() {
	all, now := &s.credits, s.now()
	all.mu.Lock()
	defer all.mu.Unlock()
	for bucket, c := range all.byBucket {
		if now-c.used < creditTTL {
			continue
		}
		if c.tokens > 0 {
			s.send(c.like.then(store.Refund, c.tokens))
		}
		delete(all.byBucket, bucket)
		all.count.Add(-1)
	}
}
