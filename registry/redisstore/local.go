package redisstore

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
)

// maxShares bounds the divided limits kept. Making one again loses nothing.
const maxShares = 4096

// local has this replica's share of each bucket, and decides when Redis does not.
// It follows every answer from Redis, so an outage starts with what was really left.
type local struct {
	*memory.Store
	replicas atomic.Int64

	mu     sync.RWMutex
	shares map[store.Spec]*store.Limit

	// Answers are followed in any order, and an earlier one must not undo a later.
	latest [1024]struct {
		sync.Mutex
		bucket uint64
		order  int64
	}
}

func newLocal() *local {
	l := &local{Store: memory.New(memory.Config{}), shares: map[store.Spec]*store.Limit{}}
	l.replicas.Store(1)
	return l
}

// share returns this replica's part of a limit, and into how many it is divided.
// A per-key limit is enforced whole, since a client's connection sticks to one replica.
func (l *local) share(limit *store.Limit) (part *store.Limit, parts float64) {
	replicas := int(l.replicas.Load())
	if !limit.Global || replicas == 1 {
		return limit, 1
	}
	spec := limit.Spec
	spec.Quota.Rate, spec.Quota.Burst = spec.Quota.Rate/rate.Limit(replicas), (spec.Quota.Burst+replicas-1)/replicas
	l.mu.RLock()
	part = l.shares[spec]
	l.mu.RUnlock()
	if part == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if len(l.shares) == maxShares {
			clear(l.shares)
		}
		part = cmp.Or(l.shares[spec], store.NewLimit(spec))
		l.shares[spec] = part
	}
	return part, float64(limit.Burst) / float64(part.Burst)
}

// apply does an operation that cannot be refused to one share, and returns what
// it has spent. The BucketRequest has the whole limit.
func (l *local) apply(op store.Op, c store.BucketRequest) (spent float64) {
	if c.Limit.Spec.OnError != store.Local {
		return 0
	}
	c.Limit, _ = l.share(c.Limit)
	bucketRequests := [1]store.BucketRequest{c}
	_, _ = l.Apply(context.Background(), op, bucketRequests[:]) // memory never fails
	return float64(c.Limit.Burst) - bucketRequests[0].Balance
}

// follow sets or raises a share's spending to its part of what Redis has. Taken
// is what that includes for this operation, and the share does not yet.
func (l *local) follow(op store.Op, o *operation, balance, taken float64, networkPrefix uint64) {
	_, parts := l.share(o.limit)
	bucket := o.limit.Hash(o.key)
	latest := &l.latest[bucket%uint64(len(l.latest))]
	latest.Lock()
	defer latest.Unlock()
	bucketRequest := store.BucketRequest{Limit: o.limit, Key: o.key, NetworkPrefix: networkPrefix, Result: store.Result{TakenAt: o.result.TakenAt}}
	stale := latest.bucket == bucket && o.order < latest.order && latest.order-o.order < int64(time.Minute) // or else Redis's clock went back
	// A log needs to know when tokens went. The sum alone may not have changed, as older ones came back.
	if o.limit.Kind == meter.SlidingWindow && taken > 0 {
		bucketRequest.Cost = taken / parts
		if charged := l.apply(store.Charge, bucketRequest); stale { // the later answer counted them
			bucketRequest.Cost = charged - bucketRequest.Cost
			l.apply(store.Set, bucketRequest)
		}
	}
	if !stale {
		latest.bucket, latest.order, bucketRequest.Cost = bucket, o.order, max(float64(o.limit.Burst)-balance, 0)/parts
		l.apply(op, bucketRequest)
	}
}

// spent returns what a share has spent, and how many there are.
func (l *local) spent(limit *store.Limit, key store.Key) (spent, parts float64) {
	_, parts = l.share(limit)
	return l.apply(store.Move, store.BucketRequest{Limit: limit, Key: key}), parts
}
