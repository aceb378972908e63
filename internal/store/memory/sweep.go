package memory

import (
	"sort"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// scheduleSweep makes sure that a sweep is due. An empty store has no timer
// and no goroutine.
func (m *Store) scheduleSweep() {
	if m.sweepDue.Load() || m.sweepDue.Swap(true) {
		return
	}
	m.sweepMu.Lock()
	defer m.sweepMu.Unlock()
	if !m.closed {
		m.sweeper = time.AfterFunc(max(m.ttl/2, time.Millisecond), m.sweep)
	}
}

// sweep locks one shard at a time, which holds up only the new keys in that shard.
func (m *Store) sweep() {
	m.sweepDue.Store(false)
	m.resets.sweep(m.clock.now().Wall())
	remaining := 0
	for i := range m.shards {
		s := &m.shards[i]
		s.lock(m.clock.now())
		m.sweepShard(s)
		remaining += s.buckets
		s.mu.Unlock()
	}
	if remaining > 0 {
		m.scheduleSweep()
	}
}

func (m *Store) sweepShard(s *shard) {
	t := s.table.Load()
	if t == nil {
		return
	}
	for i := range t.slots {
		if t.slots[i].id == 0 {
			continue
		}
		if b := s.load(t, i); m.isExpired(s, &b) {
			s.drop(t, i, &b)
		} else {
			s.save(t, i, &b)
		}
	}
	switch {
	case s.buckets == 0:
		s.table.Store(nil)
		s.touched, s.bucketsByTag = 0, nil
		s.limits.Store(nil)
	case (s.buckets+groupSize)*2 < len(t.slots):
		s.rebuild()
	}
	if s.allowance > 0 {
		m.capacity.Add(int64(s.allowance))
		s.allowance, s.evictions = 0, evictionCounts{}
	}
	if len(s.carryovers) == 0 {
		s.carryovers = nil
	}
	if len(s.refundables) == 0 {
		s.refundables = nil
	}
}

func (m *Store) isExpired(s *shard, b *bucket) bool {
	idle := time.Duration(s.now.Now - b.At) // before catchUp, which advances b.At
	return m.catchUp(s, b) && idle >= max(m.ttl, b.limit.Spec.MinTTL) && b.isFull(s.now)
}

// catchUp applies to b the replacements of its limit, so that those can be freed. It
// returns false if b's usage depends on whether an override is for its key, which only
// a request can tell. It then stops before that override's start or end.
func (m *Store) catchUp(s *shard, b *bucket) bool {
	if shared := b.limit.Spec.KeyedChanges; shared != nil && shared.Load() != nil {
		changes := shared.Load()
		first := sort.Search(len(changes.Times), func(i int) bool { return m.clock.at(changes.Times[i]) >= b.At })
		if first < len(changes.Times) && m.clock.at(changes.Times[first]) <= s.now.Now {
			changedAt := m.clock.at(changes.Times[first])
			m.followReplacements(s, b, changedAt)
			level := b.meter.Advance(b.Level, changedAt)
			if findSlowest(b, changes).Refill(level.Spent+level.Carryover.Tokens, s.now.Now-changedAt) > 0 {
				return false
			}
		}
	}
	m.followReplacements(s, b, s.now.Now+1) // a later one may come with changes that it has not seen
	return true
}

// findSlowest returns the slowest quota that b can be under after changes. Under an override, its dynamic quota is unknown.
func findSlowest(b *bucket, changes *store.KeyedChanges) *meter.Bucket {
	dynamic := &b.meter
	if b.limit.Spec.IsOverride && changes.SlowestDynamic != nil {
		dynamic = changes.SlowestDynamic.Load()
	}
	if dynamic != nil && dynamic.Rate < changes.Slowest.Rate {
		return dynamic
	}
	return &changes.Slowest
}
