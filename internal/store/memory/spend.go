package memory

import (
	"context"
	"slices"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Apply implements [store.Store]. It never fails.
func (m *Store) Apply(_ context.Context, op store.Op, requests []store.BucketRequest) (bool, error) {
	granted, found := m.ApplyToExisting(op, requests)
	switch {
	case found:
		return granted, nil
	case op.Refuses() || op.Spends():
		granted = m.applyWithShardLocks(op, requests)
	default:
		granted = true
		for i := range requests {
			m.update(op, &requests[i])
		}
	}
	if granted {
		m.RecordReservations(op, requests)
	}
	return granted, nil
}

// ApplyToExisting is the first step of Apply, which needs no shard's lock and no
// NetworkPrefix. It performs a Take, Check or Charge if every bucket exists
// and is up to date. Otherwise found is false, and it has done nothing.
func (m *Store) ApplyToExisting(op store.Op, requests []store.BucketRequest) (granted, found bool) {
	if op != store.Take && op != store.Check && op != store.Charge {
		return false, false
	}
	buckets := make([]lockedBucket, 0, 6)
	if len(requests) > cap(buckets) {
		buckets = make([]lockedBucket, len(requests))
	}
	if len(requests) > 1 && int64(m.maxKeys)-m.capacity.Load() > minKeysToPrefetch {
		m.prefetch(requests)
	}
	return m.spend(op, requests, buckets[:len(requests)], m.clock.now())
}

// minKeysToPrefetch is about how many buckets fit in a processor's own caches.
const minKeysToPrefetch = 50_000

// prefetch reads the slot that each request is likely to lock. These cache misses overlap,
// while those of locking one slot after another would add up.
func (m *Store) prefetch(requests []store.BucketRequest) {
	for i := range requests {
		shardIndex, name := m.locate(requests[i].Limit, requests[i].Hash())
		if t := m.shards[shardIndex].table.Load(); t != nil && !requests[i].Limit.Global {
			group := t.home(name)
			matches, _ := t.candidates(group, name)
			t.slots[firstIn(group, matches|1<<63)].at.Load()
		}
	}
}

// lockedBucket is a slot that is locked, and under the quota of its request.
type lockedBucket struct {
	slot *slot
	at   int64      // the slot's time, which its lock has replaced
	log  *meter.Log // nil unless it is a sliding window
	// isOverflow is set for a bucket that keys share at MaxKeys.
	isOverflow bool
}

// lockExisting locks the request's bucket if it exists, has no change of quota to
// catch up on, and can be locked without waiting.
func (m *Store) lockExisting(b *lockedBucket, r *store.BucketRequest) bool {
	shardIndex, name := m.locate(r.Limit, r.Hash())
	s := &m.shards[shardIndex]
	t := s.table.Load()
	if t == nil {
		return false
	}
	for i := range t.search(name) {
		candidate := &t.slots[i]
		at, locked := candidate.tryLock()
		if !locked {
			return false
		}
		if candidate.id&^tagMask == name && t.isUnder(i, s.limitOf(candidate.id), r.Limit) && (r.Override == nil || m.hasSeen(r.Override, at)) {
			b.slot, b.at, b.log = candidate, at, t.logOf(i, r.Limit)
			return true
		}
		candidate.unlock(at)
	}
	return false
}

// hasSeen reports whether a bucket was used in the current period of its overrides.
func (m *Store) hasSeen(override *store.OverridePeriod, usedAt int64) bool {
	return override == nil || m.clock.at(override.Start) < usedAt
}

// spend decides the requests all or none, and unlocks their buckets. It first locks those that
// have no slot yet. If it cannot, found is false, and it has spent nothing.
func (m *Store) spend(op store.Op, requests []store.BucketRequest, buckets []lockedBucket, now meter.Time) (granted, found bool) {
	buckets, granted = buckets[:len(requests)], true
	for i := range requests {
		r, b := &requests[i], &buckets[i]
		if b.slot == nil && !m.lockExisting(b, r) {
			for _, b := range buckets[:i] {
				b.slot.unlock(b.at)
			}
			return false, false
		}
		// A caller that read the clock before the bucket's last user must not set its time back.
		t, limit, spent := meter.Time{Now: max(now.Now, b.at), Skew: now.Skew}, r.Limit, b.slot.spent
		if limit.Kind == meter.TokenBucket { // this spares the usual kind a call
			spent = limit.Refill(spent, t.Now-b.at)
		} else {
			spent = limit.SpentBy(t, b.at, spent, b.log)
		}
		b.slot.spent, b.at = spent, t.Now
		r.Wait, r.Refused = 0, false
		if r.Need > limit.Balance(spent) && op != store.Charge {
			r.Wait = limit.WaitFrom(t, spent, r.Need, b.log)
			r.Refused = r.Wait > r.MaxWait
			granted = granted && (!r.Refused || limit.Shadow)
		}
	}
	spends, lastReset := granted && op != store.Check, m.resets.latest.Load()
	for i := range requests {
		r, b := &requests[i], &buckets[i]
		cost := r.Cost
		if !spends || r.Refused {
			cost = 0
		} else if b.isOverflow { // the debts of a flood would add up, and outlast it by far
			cost = min(cost, r.Limit.Balance(b.slot.spent))
		}
		b.slot.spent += cost
		r.Balance, r.TakenAt = r.Limit.Balance(b.slot.spent), max(b.at+now.Skew, lastReset)
		if r.Limit.IsWindow() {
			if b.log != nil {
				r.Limit.Record(b.log, b.at, cost)
			}
			r.FullIn = r.Limit.FullIn(meter.Time{Now: b.at, Skew: now.Skew}, b.slot.spent, b.log)
		}
		b.slot.unlock(b.at)
	}
	return granted, true
}

// applyWithShardLocks is for buckets that must first be added, updated or
// waited for. Shards are locked in ascending order.
func (m *Store) applyWithShardLocks(op store.Op, requests []store.BucketRequest) bool {
	now := m.clock.now()
	locations, shardIndexes := make([]location, 0, 8), make([]int, 0, 8)
	for i := range requests {
		locations = append(locations, m.locationOf(&requests[i]))
		shardIndexes = append(shardIndexes, locations[i].shard)
	}
	slices.Sort(shardIndexes)
	shardIndexes = slices.Compact(shardIndexes)
	for _, i := range shardIndexes {
		m.shards[i].lock(now)
	}
	for i := range requests {
		if r := &requests[i]; r.Limit.Kind != meter.Permits {
			locations[i].name = m.prepare(locations[i], op, r, locations)
		}
	}

	// No table changes from here on, so slots stay where they are. A request that has
	// no slot in a table is decided on a temporary one.
	buckets := make([]lockedBucket, 0, 8)
	for i, l := range locations {
		s, limit := &m.shards[l.shard], requests[i].Limit
		b := lockedBucket{at: now.Now}
		switch {
		case limit.Kind == meter.Permits:
			b.slot = &slot{spent: s.permits[l.name].held}
		case l.name == outOfTags: // what cannot be recorded is not granted
			b.slot = &slot{spent: float64(limit.Burst)}
		case l.name == untracked || slices.ContainsFunc(locations[:i], l.isSameBucket): // hashes can collide
			b.slot = new(slot)
		default:
			t, index := s.find(l.name)
			b = lockedBucket{&t.slots[index], t.slots[index].lock(), t.logOf(index, limit), l.name&keyless != 0 && !limit.Global}
			if op == store.Reserve && limit.Kind == meter.TokenBucket {
				b.slot.id |= hasSideState
			}
		}
		buckets = append(buckets, b)
	}
	granted, _ := m.spend(op, requests, buckets, now)
	for i, l := range locations {
		s, r := &m.shards[l.shard], &requests[i]
		if r.Limit.Kind == meter.Permits {
			s.setPermits(l.name, buckets[i].slot.spent, r.Limit)
		} else if carryover := s.carryovers[l.name]; carryover.Tokens > 0 {
			r.Carryover = meter.Carryover{Tokens: carryover.Tokens, Until: carryover.Until - now.Now}
		}
		if granted && op.Spends() && !r.Refused && r.Cost > 0 && r.Limit.Kind == meter.TokenBucket {
			s.limitOwed(l.name, float64(r.Limit.Burst)-r.Balance-r.Cost, r.Carryover.Tokens)
			if op == store.Reserve && l.name > outOfTags {
				r.PermitID = s.addReservation(l.name, r.Cost, r.Carryover.Tokens)
			}
		}
	}
	for _, i := range shardIndexes {
		m.shards[i].mu.Unlock()
	}
	return granted
}
