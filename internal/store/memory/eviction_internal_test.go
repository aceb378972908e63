package memory

import (
	"slices"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

func getOverflowName(m *Store, request store.BucketRequest) uint64 {
	l := m.locationOf(&request)
	return m.overflowName(request.Limit, l.name, l.network)
}

// findOverflowKeys returns count keys that have the same overflow bucket under limit.
func findOverflowKeys(m *Store, limit *store.Limit, count int) (keys []uint64) {
	for key := uint64(0); len(keys) < count; key++ {
		if getOverflowName(m, newRequest(limit, key, 0)) == getOverflowName(m, newRequest(limit, 0, 0)) {
			keys = append(keys, key)
		}
	}
	return keys
}

func displaceKey(m *Store, limit *store.Limit, key uint64) bool {
	t, i := findSlot(m, limit, key)
	s := &m.shards[0]
	s.lock(m.clock.now())
	defer s.mu.Unlock()
	return m.displace(s, t, i)
}

func TestDisplace_OverflowBucketExists_KeepsHigherUsage(t *testing.T) {
	template := newLimitFrom(store.Spec{IsTemplate: true})
	for name, limit := range map[string]*store.Limit{
		"token bucket":   newLimit(negligibleRate, 10),
		"sliding window": store.NewLimit(newSlidingSpec(time.Hour)),
		"dynamic quota":  template.WithQuota(meter.Quota{Rate: negligibleRate, Burst: 20}),
	} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			keys := findOverflowKeys(m, limit, 3)
			for i, step := range []struct{ cost, expectedUsage float64 }{{5, 5}, {1, 5}, {8, 8}} {
				applyRequest(m, store.Charge, newRequest(limit, keys[i], 1))
				applyRequest(m, store.Set, newRequest(limit, keys[i], step.cost))
				assertEqual(t, name+": displaced", displaceKey(m, limit, keys[i]), true)
				assertEqual(t, name+": keys", m.Stats().Keys, 0)
				assertEqual(t, name+": usage", float64(limit.Burst)-checkBalance(m, limit, keys[i]), step.expectedUsage)
			}
		})
	}
}

func TestDisplace_OverflowBucketIsIdle_RefillsItFirst(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		keys := findOverflowKeys(m, limit, 2)
		chargeKey(m, limit, keys[0], 9)
		chargeKey(m, limit, keys[1], 6)
		displaceKey(m, limit, keys[0])
		advanceClock(2 * time.Second)
		replacement := limit.Replace(newSpec(0.5, 10))
		advanceClock(2 * time.Second)
		displaceKey(m, limit, keys[1])
		assertEqual(t, "balance", checkBalance(m, replacement, keys[0]), 1+2+1)
	})
}

func TestDisplace_DebtOrCarryover_KeepsKey(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit, lowered := newLimit(1, 10), newLimit(1, 2)
		chargeKey(m, limit, 1, 11)
		chargeKey(m, limit, 2, 3)
		checkBalance(m, lowered, 2)
		chargeKey(m, limit, 3, 10.5)
		assertEqual(t, "displaced with debt", displaceKey(m, limit, 1), false)
		assertEqual(t, "displaced with carryover", displaceKey(m, limit, 2), false)
		assertEqual(t, "displaced with less than a token of debt", displaceKey(m, limit, 3), true)
		assertEqual(t, "balance with debt", checkBalance(m, limit, 1), -1)
		assertEqual(t, "balance with carryover", checkBalance(m, limit, 2), 7)
	})
}

func TestOverflowBucket_AtMaxKeys_IsSharedAndHasNoDebt(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		keys := findOverflowKeys(m, limit, 3)
		assertEqual(t, "own bucket", chargeKey(m, limit, keys[0], 30), -20)
		assertEqual(t, "first overflowing key", chargeKey(m, limit, keys[1], 4), 6)
		assertEqual(t, "second overflowing key", chargeKey(m, limit, keys[2], 30), 0)
		assertEqual(t, "check", checkBalance(m, limit, keys[1]), 0)
		assertEqual(t, "global bucket", chargeKey(m, newLimitFrom(store.Spec{ID: "global", Global: true}), 0, 30), -20)
		assertEqual(t, "stats", m.Stats(), store.Stats{Keys: 1, Overflowed: 2})
		advanceClock(3 * time.Second)
		assertEqual(t, "after a lowered rate", checkBalance(m, newLimit(0.5, 10), keys[1]), 3)
	})
}

func TestOverflowBucket_AdministrativeOperation_NeedsNetworkPrefix(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		chargeKey(m, limit, 1, 1)
		chargeKey(m, limit, 2, 4)
		assertEqual(t, "peek with no prefix", applyForBalance(m, store.Peek, newRequest(limit, 2, 0)), 10)
	})
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		request := newRequest(limit, 1, 4)
		request.NetworkPrefix = 7
		applyRequest(m, store.Charge, request)
		request.Key.Number = 2
		taken := applyRequest(m, store.Take, request)
		request.Limit = newLimit(1, 20)
		assertEqual(t, "peek under the last quota", applyForBalance(m, store.Peek, request), 6)
		applyRequest(m, store.Check, request)
		applyRequest(m, store.Refund, taken)
		peeked := applyRequest(m, store.Peek, taken)
		assertEqual(t, "balance after a refund under an earlier quota", peeked.Balance, 20)
	})
}

func TestOverflowName_OtherNetworkOrVariant_Differs(t *testing.T) {
	m, limit, tier := New(Config{}), newLimitFrom(store.Spec{}), newLimitFrom(store.Spec{Variant: "tier pro"})
	names := map[uint64]bool{}
	for i := range uint64(overflowBuckets) {
		names[m.overflowName(limit, i<<24, 1)], names[m.overflowName(limit, i<<24, 2)], names[m.overflowName(tier, i<<24, 1)] = true, true, true
	}
	assertEqual(t, "overflow buckets in one of 128 shards", len(names), 3*overflowBuckets/128)

	m.shardMask = 2*overflowBuckets - 1
	assertEqual(t, "name with more shards than overflow buckets", m.overflowName(limit, 1<<24, 1), m.overflowName(limit, 0, 1))
}

func TestLocationOf_TwoPrefixes_ShareNetworkInFewShards(t *testing.T) {
	m, limit := New(Config{}), newLimit(1, 1)
	networksByShard := map[int][16]uint8{}
	for key := uint64(0); len(networksByShard) < 128; key++ {
		request, networks := newRequest(limit, key, 0), [16]uint8{}
		for prefix := range networks {
			request.NetworkPrefix = uint64(prefix)
			networks[prefix] = m.locationOf(&request).network
		}
		networksByShard[m.locationOf(&request).shard] = networks
	}
	// Two prefixes are the same line with a probability of 1/251², and parallel with 1/251.
	separatedCount, differences := 0, map[int]bool{}
	for prefix := 1; prefix < 16; prefix++ {
		collisionCount := 0
		for _, networks := range networksByShard {
			differences[int(networks[prefix])-int(networks[0])] = true
			if networks[prefix] == networks[0] {
				collisionCount++
			}
		}
		if collisionCount <= 1 {
			separatedCount++
		}
	}
	assertEqual(t, "most prefixes collide in at most one shard", separatedCount >= 12, true)
	assertEqual(t, "networks depend on the shard", len(differences) > 100, true)
}

func TestEvict_ShadowLimit_IsDisplacedAndNeverDisplaces(t *testing.T) {
	shadow, otherShadow := newLimitFrom(store.Spec{ID: "shadow", Shadow: true}), newLimitFrom(store.Spec{ID: "other", Shadow: true})
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		enforced := newLimit(1, 10)
		chargeKey(m, shadow, 1, 4)
		chargeKey(m, otherShadow, 1, 1)
		assertEqual(t, "second shadow limit has a bucket", hasOwnBucket(m, otherShadow, 1), false)
		chargeKey(m, enforced, 1, 1)
		assertEqual(t, "enforced limit has a bucket", hasOwnBucket(m, enforced, 1), true)
		assertEqual(t, "displaced balance", checkBalance(m, shadow, 1), 6)
		assertEqual(t, "stats", m.Stats(), store.Stats{Keys: 1, Overflowed: 1})
	})
}

func TestEvict_FullBucket_IsKeptWhileInUse(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		limit, other := newLimit(1, 10), newLimitFrom(store.Spec{ID: "other"})
		chargeKey(m, limit, 1, 1)
		advanceClock(2 * time.Second)
		requests := []store.BucketRequest{newRequest(limit, 1, 1), newRequest(other, 1, 1)}
		m.applyWithShardLocks(store.Take, requests)
		assertEqual(t, "balance of the bucket in use", checkBalance(m, limit, 1), 9)
		assertEqual(t, "overflowed", m.Stats().Overflowed, 1)

		advanceClock(2 * time.Second)
		checkBalance(m, other, 2)
		assertEqual(t, "kept after a check", hasOwnBucket(m, limit, 1), true)
		chargeKey(m, other, 2, 1)
		assertEqual(t, "kept after a charge", hasOwnBucket(m, limit, 1), false)
	})
}

func TestEvict_RateWasLowered_KeepsBucketThatHasNotRefilled(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		chargeKey(m, limit, 1, 5)
		advanceClock(time.Second)
		limit = limit.Replace(newSpec(0.1, 10))
		advanceClock(10 * time.Second)
		chargeKey(m, limit, 2, 1)
		assertEqual(t, "balance", checkBalance(m, limit, 1), 7)
	})
}

func TestEvict_ShardWithNoTable_UsesOverflowBucket(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		m.capacity.Store(0)
		assertEqual(t, "balance", chargeKey(m, newLimit(1, 10), 1, 4), 6)
		assertEqual(t, "stats", m.Stats(), store.Stats{Overflowed: 1})
	})
}

func TestEvictable_SearchLength_WrapsAndSkipsKeylessBuckets(t *testing.T) {
	table := &table{marks: make([]uint64, 2), slots: make([]slot, 2*groupSize)}
	for _, i := range []int{0, 1, 2, 3, 9, 15} {
		table.slots[i].id = uint64(i+1)<<16 | hasSideState | 5
	}
	table.slots[0].id |= keyless
	inUse := []location{{name: 2 << 16}}
	for length, expected := range map[int][]int{11: {9, 15, 2}, 100: {9, 15, 2, 3}} {
		if got := slices.Collect(table.evictable(1<<63, length, inUse)); !slices.Equal(got, expected) {
			t.Errorf("length %d: got slots %v, expected %v", length, got, expected)
		}
	}
}

func TestExceeds_EachPairOfGroups_ComparesCounts(t *testing.T) {
	var counts evictionCounts
	for group, count := range map[evictionGroup]int{{1, 1}: 4, {1, 2}: 5, {2, 1}: 8, {3, 1}: 9} {
		for range count {
			counts.add(group)
		}
	}
	counts.add(evictionGroup{4, 1})
	assertEqual(t, "counts", counts.add(evictionGroup{4, 2}), groupCounts{evictionGroup{4, 2}, 1, 2})
	for name, c := range map[string]struct {
		group    evictionGroup
		other    groupCounts
		expected bool
	}{
		"same group":                {evictionGroup{1, 2}, groupCounts{evictionGroup{1, 2}, 1, 1}, false},
		"twice the count":           {evictionGroup{1, 1}, groupCounts{evictionGroup{1, 3}, 2, 11}, false},
		"more than twice the count": {evictionGroup{1, 2}, groupCounts{evictionGroup{1, 3}, 2, 11}, true},
		"limit with a higher count": {evictionGroup{1, 1}, groupCounts{evictionGroup{2, 1}, 8, 8}, true},
		"limit with the same count": {evictionGroup{1, 1}, groupCounts{evictionGroup{3, 1}, 1, 9}, false},
		"group with no count":       {evictionGroup{1, 3}, groupCounts{evictionGroup{2, 1}, 8, 8}, false},
	} {
		assertEqual(t, name, counts.exceeds(c.group, c.other), c.expected)
	}
}

func TestDisplace_DynamicQuota_OverflowBucketRefillsAtItsRate(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimitFrom(store.Spec{IsTemplate: true}).WithQuota(meter.Quota{Rate: 1, Burst: 20})
		chargeKey(m, limit, 1, 15)
		displaceKey(m, limit, 1)
		advanceClock(3 * time.Second)
		assertEqual(t, "balance", checkBalance(m, limit, 1), 8)
	})
}

func TestEvict_OtherLimitHasHigherCount_DisplacesItsKeyUnlessInDebt(t *testing.T) {
	for cost, isDisplaced := range map[float64]bool{5: true, 15: false} {
		runWithStore(t, 1, func(t *testing.T, m *Store) {
			busy, quiet := newLimitFrom(store.Spec{ID: "busy"}), newLimitFrom(store.Spec{ID: "quiet"})
			for key := range uint64(3) {
				chargeKey(m, busy, key, cost)
			}
			chargeKey(m, quiet, 0, 1)
			assertEqual(t, "the quiet limit has a bucket", hasOwnBucket(m, quiet, 0), isDisplaced)
			assertEqual(t, "the busy limit has a bucket", hasOwnBucket(m, busy, 0), !isDisplaced)
		})
	}
}
