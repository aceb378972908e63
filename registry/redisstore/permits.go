package redisstore

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/internal/store"
)

// A permit expires permitTTL after it was last renewed, so it survives three missed renewals.
const permitTTL, permitRenewalInterval = 8 * time.Second, 2 * time.Second

// distributedPermits has the permits that this process's calls hold, or have requested, under
// concurrency limits across replicas. Each has its own ID, so sending one to Redis twice is idempotent.
type distributedPermits struct {
	mu   sync.Mutex
	byID map[int64]*distributedPermit
}

type distributedPermit struct {
	renewal operation
	due     time.Duration
}

// register assigns o.permitID, which is exact as a Lua number, before o is sent.
func (all *distributedPermits) register(o *operation, now time.Duration) {
	o.permitID = 1 + rand.Int64N(1<<53-1)
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byID == nil {
		all.byID = map[int64]*distributedPermit{}
	}
	all.byID[o.permitID] = &distributedPermit{o.then(store.Charge, 1), now + permitRenewalInterval}
}

func (all *distributedPermits) unregister(permitID int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if delete(all.byID, permitID); len(all.byID) == 0 {
		all.byID = nil // a map never shrinks
	}
}

// expediteRenewal reports whether a permit is still held. If due is set, it makes its renewal due now.
func (all *distributedPermits) expediteRenewal(permitID int64, due bool) (held bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	s := all.byID[permitID]
	if s != nil && due {
		s.due = 0
	}
	return s != nil
}

// renewPermits sends the renewals that are due to the nodes for which listens is true.
func (s *backend) renewPermits(listens func(*node) bool) (more bool) {
	var due []operation
	s.permits.mu.Lock()
	now := s.now()
	for _, permit := range s.permits.byID {
		if permit.due <= now && len(due) < maxFlushSize && listens(s.nodeFor(permit.renewal.name)) {
			due, permit.due = append(due, permit.renewal), now+permitRenewalInterval
		}
	}
	s.permits.mu.Unlock()
	for _, o := range due {
		s.send(o)
	}
	return len(due) == maxFlushSize
}

// reconcilePermit follows an answer that no call waited for. A release may have overtaken it.
func (s *backend) reconcilePermit(o *operation, inRedis bool) {
	if o.op.Spends() && !s.permits.expediteRenewal(o.permitID, !inRedis) && inRedis {
		s.send(o.then(store.Refund, 1))
	}
}
