package memory

import (
	"hash/maphash"

	"github.com/grpclimit/grpclimit/internal/store"
)

// What prepare returns instead of a bucket's name.
const (
	untracked = iota // the request stores nothing, and sees a full bucket
	outOfTags
)

// location is where one bucket is, or would be added.
type location struct {
	shard int
	name  uint64
	// network is the request's NetworkPrefix as the shard knows it.
	network uint8
}

func (l location) isSameBucket(other location) bool {
	return l.shard == other.shard && l.name == other.name
}

func (m *Store) locate(l *store.Limit, hash uint64) (shard int, name uint64) {
	if l.Global {
		return int(m.shardMask + 1 + hash%globalShards), nameOf(hash) | keyless
	}
	return int(hash & m.shardMask), nameOf(hash)
}

var networkSeed = maphash.MakeSeed()

// locationOf hashes the NetworkPrefix to a byte. Over the shards, each prefix is a
// line modulo a prime, and two lines cross once. So another prefix has the byte of a
// flood's in at most one shard of 251.
func (m *Store) locationOf(r *store.BucketRequest) location {
	shard, name := m.locate(r.Limit, r.Hash())
	hash := maphash.Comparable(networkSeed, r.NetworkPrefix)
	return location{shard, name, uint8((hash>>32*uint64(shard) + hash&(1<<32-1)) % 251)}
}

// prepare returns the name of the bucket that decides a request: the key's own if
// there is capacity for it, or else an overflow bucket. That is up to date and under the
// request's limit, but for a Peek, a Refund or a Reset. It evicts no bucket that is in use by
// the same operation. The shard must be locked.
func (m *Store) prepare(l location, op store.Op, r *store.BucketRequest, inUse []location) uint64 {
	s := &m.shards[l.shard]
	keepsQuota := op == store.Peek || op == store.Refund || op == store.Reset
	if t, i := s.find(l.name); t != nil {
		if keepsQuota {
			return l.name
		}
		if op == store.Charge && r.KeepsBaseLimit {
			b := s.load(t, i)
			*r = *withLastBase(*r, &b)
			s.save(t, i, &b)
		}
		_, ok := m.bringUpToDate(s, t, i, r)
		return nameIf(ok, l.name)
	}
	stores := (op.Spends() || op == store.Set || op == store.Raise) && r.Cost > 0
	if stores {
		m.scheduleSweep()
	}
	switch {
	case r.Limit.Global && stores:
		return nameIf(s.add(l.name, 0, r.Limit, 0), l.name)
	case r.Limit.Global, r.NetworkPrefix == 0 && !stores && !op.Refuses(): // a label does not say where its calls come from
		return untracked
	}
	hasCapacity := stores && (m.acquireCapacity(s) || m.evict(s, l, r.Limit, inUse))
	if stores && !hasCapacity {
		s.overflowed++
	}
	overflowName := m.overflowName(r.Limit, l.name, l.network)
	var overflowSpent float64
	overflowExists, ok := false, true
	if s.buckets > s.keys {
		t, i := s.find(overflowName)
		if overflowExists = t != nil; overflowExists && !keepsQuota {
			overflowSpent, ok = m.bringUpToDate(s, t, i, r)
		}
	}
	switch {
	case hasCapacity:
		return nameIf(s.add(l.name, l.network, r.Limit, overflowSpent), l.name)
	case overflowExists:
		return nameIf(ok, overflowName)
	case stores:
		return nameIf(s.add(overflowName, l.network, r.Limit, 0), overflowName)
	}
	return untracked
}

func nameIf(hasTag bool, name uint64) uint64 {
	if !hasTag {
		return outOfTags
	}
	return name
}
