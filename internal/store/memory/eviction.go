package memory

import (
	"iter"
	"slices"

	"github.com/grpclimit/grpclimit/internal/store"
)

// overflowBuckets is how many one eviction group shares, over all shards.
const overflowBuckets = 512

// These bound the slots that are searched at MaxKeys: for a bucket that is full, and
// then for one of a group that is flooding.
const fullSearchLength, floodSearchLength = 24, 128

func (m *Store) overflowName(l *store.Limit, name uint64, network uint8) uint64 {
	perShard := max(overflowBuckets/(m.shardMask+1), 1)
	return nameOf(l.Hash(store.Key{Space: l.VariantSalt, Number: (name>>24)&(perShard-1)<<8 | uint64(network)})) | keyless
}

// acquireCapacity reports whether the shard may add a key within MaxKeys.
func (m *Store) acquireCapacity(s *shard) bool {
	for s.allowance == 0 {
		capacity := m.capacity.Load()
		if capacity == 0 {
			return false
		}
		if step := min(capacity, m.capacityStep); m.capacity.CompareAndSwap(capacity, capacity-step) {
			s.allowance = int(step)
		}
	}
	return true
}

// evict frees one of the slots near l, for a key of limit. It drops a full bucket if it
// finds one. Otherwise it displaces a key of a shadow limit, or of a group that has found
// the shard full more often than the new key's has. So a flood neither pushes others
// into overflow buckets nor takes their own.
func (m *Store) evict(s *shard, l location, limit *store.Limit, inUse []location) bool {
	t := s.table.Load()
	if t == nil {
		return false
	}
	for i := range t.evictable(l.name, fullSearchLength, inUse) {
		b := s.load(t, i)
		if m.catchUp(s, &b) && b.isFull(s.now) {
			s.drop(t, i, &b)
			return true
		}
		s.save(t, i, &b)
	}
	if limit.Shadow {
		return false
	}
	own := s.evictions.add(evictionGroup{limit.Salt, l.network})
	for i := range t.evictable(l.name, floodSearchLength, inUse) {
		other := s.limitOf(t.slots[i].id)
		yields := other.Shadow || s.evictions.exceeds(evictionGroup{other.Salt, t.networks[i]}, own)
		if yields && m.displace(s, t, i) {
			return true
		}
	}
	return false
}

// evictable yields the slots of keys that are not in use, among length slots from name's first.
func (t *table) evictable(name uint64, length int, inUse []location) iter.Seq[int] {
	return func(yield func(int) bool) {
		i := t.home(name) * groupSize
		for range min(length, len(t.slots)) {
			id := t.slots[i].id
			isInUse := slices.ContainsFunc(inUse, func(l location) bool { return l.name == id&nameMask })
			if id != 0 && id&keyless == 0 && !isInUse && !yield(i) {
				return
			}
			i = (i + 1) % len(t.slots)
		}
	}
}

// displace moves a key's usage to its overflow bucket, and drops its own. It leaves
// a key that has debt or carryover, which an overflow bucket cannot hold.
func (m *Store) displace(s *shard, t *table, i int) bool {
	b, network := s.load(t, i), t.networks[i]
	limit, spent := b.limit, b.spentBy(s.now)
	if b.meter.Balance(spent) <= -1 || b.Carryover.Tokens > 0 {
		s.save(t, i, &b)
		return false
	}
	if limit.Spec.IsTemplate {
		limit = limit.WithQuota(b.meter.Quota)
	}
	name := m.overflowName(limit, b.name(), network)
	s.drop(t, i, &b)
	t, i = s.find(name)
	if t == nil {
		s.add(name, network, limit, spent)
		return true
	}
	m.bringUpToDate(s, t, i, &store.BucketRequest{Limit: limit.Current()})
	overflow := s.load(t, i)
	overflow.setSpent(s.now, max(spent, overflow.Spent))
	s.save(t, i, &overflow)
	return true
}
