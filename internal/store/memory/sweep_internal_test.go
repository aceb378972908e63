package memory

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

func TestSweep_IdleBucket_IsDroppedWhenExpiredAndFull(t *testing.T) {
	for name, c := range map[string]struct {
		cost             float64
		minTTL, expected time.Duration
	}{
		"TTL":            {1, 0, time.Minute},
		"shorter MinTTL": {1, time.Second, time.Minute},
		"longer MinTTL":  {1, 2 * time.Minute, 2 * time.Minute},
		"debt":           {70, 0, 90 * time.Second},
	} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			spec := newSpec(1, 10)
			spec.MinTTL, spec.KeyedChanges = c.minTTL, new(atomic.Pointer[store.KeyedChanges])
			chargeKey(m, store.NewLimit(spec), 1, c.cost)
			advanceClock(c.expected - 1)
			assertEqual(t, name+": keys before expiry", m.Stats().Keys, 1)
			advanceClock(1)
			assertEqual(t, name+": keys at expiry", m.Stats().Keys, 0)
		})
	}
}

func TestSweep_LimitWasReplaced_CountsIdleTimeFromLastUse(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		chargeKey(m, limit, 1, 1)
		advanceClock(50 * time.Second)
		limit.Replace(newSpec(2, 10))
		advanceClock(10 * time.Second)
		assertEqual(t, "keys", m.Stats().Keys, 0)
	})
}

func TestSweep_BucketWithCarryover_IsKeptUntilThatIsRepaid(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 100)
		chargeKey(m, limit, 1, 100)
		checkBalance(m, newLimit(1, 1), 1)
		advanceClock(90 * time.Second)
		assertEqual(t, "keys with carryover", m.Stats().Keys, 1)
		advanceClock(30 * time.Second)
		assertEqual(t, "keys afterwards", m.Stats().Keys, 0)
		assertEqual(t, "carryovers are freed", m.shards[0].carryovers == nil, true)
	})
}

func TestSweep_KeysExpire_ReleasesCapacityAndShrinksTable(t *testing.T) {
	runWithStore(t, 200, func(t *testing.T, m *Store) {
		s, limit := &m.shards[0], newLimit(1, 10)
		chargeKey(m, limit, 0, 100)
		for key := range uint64(201) {
			chargeKey(m, limit, key, 1)
		}
		advanceClock(30 * time.Second)
		s.mu.Lock()
		assertEqual(t, "eviction groups of a full shard", len(s.evictions.byGroup), 1)
		s.mu.Unlock()
		advanceClock(30 * time.Second)
		s.mu.Lock()
		assertEqual(t, "capacity", m.capacity.Load(), 199)
		assertEqual(t, "allowance", s.allowance, 0)
		assertEqual(t, "eviction groups", len(s.evictions.byGroup), 0)
		assertEqual(t, "slots", len(s.table.Load().slots), groupSize)
		s.mu.Unlock()

		advanceClock(time.Minute)
		s.mu.Lock()
		assertEqual(t, "capacity of the empty store", m.capacity.Load(), 200)
		assertEqual(t, "table and tags are freed", s.table.Load() == nil && s.limits.Load() == nil && s.bucketsByTag == nil, true)
		assertEqual(t, "sweep is due", m.sweepDue.Load(), false)
		s.mu.Unlock()

		chargeKey(m, limit, 0, 1)
		advanceClock(time.Minute)
		assertEqual(t, "keys after the next sweep", m.Stats().Keys, 0)
	})
}

func TestSweep_OnlyGlobalBucket_IsDropped(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		spec := newSpec(1, 10)
		spec.Global = true
		limit := store.NewLimit(spec)
		checkBalance(m, limit, 0)
		assertEqual(t, "stored after a check", hasOwnBucket(m, limit, 0), false)
		chargeKey(m, limit, 0, 1)
		assertEqual(t, "stored after a charge", hasOwnBucket(m, limit, 0), true)
		shardIndexes := map[int]bool{}
		for hash := range uint64(2 * globalShards) {
			shardIndex, _ := m.locate(limit, hash)
			shardIndexes[shardIndex] = true
		}
		assertEqual(t, "shards of global buckets", len(shardIndexes), globalShards)
		assertEqual(t, "the shard for keys is among them", shardIndexes[0], false)
		advanceClock(time.Minute)
		assertEqual(t, "stored after the TTL", hasOwnBucket(m, limit, 0), false)
	})
}

func TestClose_BeforeOrAfterFirstKey_StopsSweeps(t *testing.T) {
	for _, closesFirst := range []bool{true, false} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			if closesFirst {
				m.Close()
			}
			chargeKey(m, newLimit(1, 10), 1, 1)
			advanceClock(45 * time.Second)
			m.Close()
			advanceClock(time.Hour)
			assertEqual(t, "keys", m.Stats().Keys, 1)
		})
	}
}

func TestSweep_OverrideMayHaveApplied_AssumesSlowestRate(t *testing.T) {
	for name, c := range map[string]struct {
		changedAt, expected time.Duration
		loweredBurst        int
	}{
		"change before the last use": {-time.Second, time.Minute, 50},
		"change at the last use":     {0, 420 * time.Second, 50},
		"change during the refill":   {20 * time.Second, 240 * time.Second, 50},
		"change with carryover":      {20 * time.Second, 240 * time.Second, 1},
		"change after the refill":    {50 * time.Second, time.Minute, 50},
		"change in the future":       {time.Hour, time.Minute, 50},
	} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			spec := newSpec(1, 100)
			spec.KeyedChanges = new(atomic.Pointer[store.KeyedChanges])
			spec.KeyedChanges.Store(&store.KeyedChanges{Times: []time.Time{time.Now().Add(c.changedAt)}, Slowest: newLimit(0.1, 100).Bucket})
			chargeKey(m, store.NewLimit(spec), 1, 40)
			spec.Quota.Burst = c.loweredBurst
			checkBalance(m, store.NewLimit(spec), 1)
			advanceClock(c.expected - 1)
			assertEqual(t, name+": keys before expiry", m.Stats().Keys, 1)
			advanceClock(1)
			assertEqual(t, name+": keys at expiry", m.Stats().Keys, 0)
		})
	}
}

func TestEvict_ReloadBeforeKeyedChange_UsesReloadedRate(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		m.Close() // so that no sweep applies the reload first
		spec := newSpec(10, 100)
		spec.KeyedChanges = new(atomic.Pointer[store.KeyedChanges])
		limit := store.NewLimit(spec)
		chargeKey(m, limit, 1, 40)
		advanceClock(time.Second)
		spec.Quota = meter.Quota{Rate: 1, Burst: 100}
		limit = limit.Replace(spec)
		spec.KeyedChanges.Store(&store.KeyedChanges{Times: []time.Time{time.Now().Add(10 * time.Second)}, Slowest: newLimit(0.1, 100).Bucket})
		advanceClock(200 * time.Second) // 20 tokens were spent at the keyed change, and take until 211 s
		chargeKey(m, limit, 2, 1)
		assertEqual(t, "kept before the refill", hasOwnBucket(m, limit, 1), true)
		advanceClock(11 * time.Second)
		chargeKey(m, limit, 3, 1)
		assertEqual(t, "kept after the refill", hasOwnBucket(m, limit, 1), false)
	})
}

func TestResets_EachQuota_ExpireAfterRefillTime(t *testing.T) {
	for expected, limit := range map[time.Duration]*store.Limit{
		time.Hour:        newLimit(1, 10),
		2 * time.Hour:    newLimit(1e9, int(2*time.Hour)),
		6 * time.Hour:    store.NewLimit(newSlidingSpec(3 * time.Hour)),
		1000 * meter.Day: newLimit(negligibleRate, 10),
	} {
		const resetAt = 1000
		all, request := new(resets), newRequest(limit, 1, 0)
		all.record(&request, resetAt)
		all.sweep(resetAt + int64(expected))
		assertEqual(t, "earlier take is void", all.isVoid(request.Hash(), resetAt), true)
		assertEqual(t, "later take is void", all.isVoid(request.Hash(), resetAt+1), false)
		assertEqual(t, "take at an unknown time is void", all.isVoid(request.Hash(), 0), false)
		assertEqual(t, "take from another bucket is void", all.isVoid(request.Hash()+1, resetAt), false)
		all.sweep(resetAt + int64(expected) + 1)
		assertEqual(t, "records are freed", all.byBucket == nil, true)
	}
}

func TestSweep_ExpiredReset_IsDeleted(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		applyRequest(m, store.Reset, newRequest(newLimit(1, 10), 1, 0))
		advanceClock(minResetTTL)
		chargeKey(m, newLimit(1, 10), 2, 1)
		advanceClock(time.Minute)
		assertEqual(t, "reset records", len(m.resets.byBucket), 0)
	})
}

func TestSweep_ShortTTL_RunsOncePerMillisecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := New(Config{MaxKeys: 10, TTL: time.Microsecond})
		defer m.Close()
		chargeKey(m, newLimit(1e9, 10), 1, 1)
		timer := m.sweeper
		chargeKey(m, newLimit(1e9, 10), 2, 1)
		assertEqual(t, "timer after a second key", m.sweeper, timer)
		advanceClock(time.Millisecond - 1)
		assertEqual(t, "keys before the sweep", m.Stats().Keys, 2)
		advanceClock(1)
		assertEqual(t, "keys after the sweep", m.Stats().Keys, 0)
	})
}

func TestSweep_KeyedChangeInFuture_FollowsReplacements(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		spec := newSpec(0.01, 100)
		spec.KeyedChanges = new(atomic.Pointer[store.KeyedChanges])
		limit := store.NewLimit(spec)
		spec.KeyedChanges.Store(&store.KeyedChanges{Times: []time.Time{time.Now().Add(time.Hour)}, Slowest: limit.Bucket})
		chargeKey(m, limit, 1, 100)
		spec.Quota.Rate = 0.02
		replacement := limit.Replace(spec)
		advanceClock(30 * time.Second)
		table, i := findSlot(m, limit, 1)
		assertEqual(t, "limit of the bucket", m.shards[0].limitOf(table.slots[i].id), replacement)
		assertEqual(t, "tag of the replaced limit", m.shards[0].limitOf(0), nil)
	})
}
