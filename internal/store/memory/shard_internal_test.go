package memory

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// expectedBucket is what a shard must return for one name.
type expectedBucket struct {
	name      uint64
	network   uint8
	limit     *store.Limit
	at        int64
	spent     float64
	carryover meter.Carryover
}

func verifyShard(t *testing.T, s *shard, buckets []expectedBucket) {
	t.Helper()
	keyCount, carryoverCount, countByLimit := 0, 0, map[*store.Limit]int{}
	for _, expected := range buckets {
		table, i := s.find(expected.name)
		if table == nil {
			t.Fatalf("bucket %x is missing", expected.name)
		}
		b := s.load(table, i)
		s.save(table, i, &b)
		assertEqual(t, "bucket", expectedBucket{b.name(), table.networks[i], expected.limit, b.At, b.spentBy(meter.Time{Now: b.At}), b.Carryover}, expected)
		assertEqual(t, "limit", b.limit, taggedLimit(expected.limit))
		assertEqual(t, "quota", b.meter.Quota, expected.limit.Quota)
		countByLimit[b.limit]++
		if expected.name&keyless == 0 {
			keyCount++
		}
		if expected.carryover.Tokens > 0 {
			carryoverCount++
		}
	}
	assertEqual(t, "buckets, keys, allowance and carryovers", [4]int{s.buckets, s.keys, s.allowance, len(s.carryovers)}, [4]int{len(buckets), keyCount, -keyCount, carryoverCount})
	for tag, count := range s.bucketsByTag {
		limit := s.limitOf(uint64(tag))
		assertEqual(t, "buckets with the tag", count, countByLimit[limit])
		assertEqual(t, "tag has a limit", limit != nil, count > 0)
	}
	table, touchedCount := s.table.Load(), 0
	for i := range table.slots {
		mark, isUsed := table.marks[i/groupSize]>>(i%groupSize*8)&0xff, table.slots[i].id != 0
		if mark != free {
			touchedCount++
		}
		if isUsed != (mark&0x80 != 0) || !isUsed && table.logs != nil && table.logs[i] != nil {
			t.Fatalf("slot %d with mark %x and id %x has a wrong mark or a stale log", i, mark, table.slots[i].id)
		}
	}
	assertEqual(t, "touched", s.touched, touchedCount)
	assertEqual(t, "load factor is at most 85%", touchedCount*100 <= len(table.slots)*85, true)
}

func TestShard_RandomInsertionsAndDeletions_MatchesList(t *testing.T) {
	template := newLimitFrom(store.Spec{IsTemplate: true})
	limits := []*store.Limit{
		newLimit(1, 10), newLimit(2, 10), newLimit(3, 10), store.NewLimit(newSlidingSpec(time.Hour)),
		template.WithQuota(meter.Quota{Rate: 1, Burst: 5}), template.WithQuota(meter.Quota{Rate: 1, Burst: 6}),
	}
	// The masks give names a random home group, the last group, and the last group and one mark.
	for seed, mask := range []uint64{0, 0xffff << 48, 0xffff<<48 | 0x7f<<16} {
		random, s := rand.New(rand.NewPCG(uint64(seed), 1)), new(shard)
		var buckets []expectedBucket
		for step := 0; step < 1500 && !t.Failed(); step++ {
			s.now.Now++
			insertionPercent := []int{70, 30}[step/250%2]
			if len(buckets) == 0 || random.IntN(100) < insertionPercent {
				added := expectedBucket{
					name: nameOf(random.Uint64()|mask) | keyless*random.Uint64N(2), network: uint8(step),
					limit: limits[random.IntN(len(limits))], at: s.now.Now, spent: float64(step),
				}
				assertEqual(t, "added", s.add(added.name, added.network, added.limit, added.spent), true)
				buckets = append(buckets, added)
			} else {
				index := random.IntN(len(buckets))
				table, i := s.find(buckets[index].name)
				b := s.load(table, i)
				if random.IntN(3) == 0 {
					b.Carryover = meter.Carryover{Tokens: float64(random.IntN(2))}
					buckets[index].carryover = b.Carryover
					s.save(table, i, &b)
					assertEqual(t, "hasSideState", table.slots[i].id&hasSideState != 0, b.Carryover.Tokens > 0)
				} else {
					s.drop(table, i, &b)
					buckets = slices.Delete(buckets, index, index+1)
					table, _ = s.find(b.name())
					assertEqual(t, "table of a dropped bucket", table, nil)
				}
			}
			if step%10 == 0 {
				verifyShard(t, s, buckets)
			}
		}
		assertEqual(t, "tags are reused", len(s.bucketsByTag) <= 7, true)
	}
}

func TestVacate_GroupWithFreeSlot_FreesSlot(t *testing.T) {
	table := newTable(groupSize)
	for i := range groupSize + 1 {
		table.mark(i, markOf(0))
	}
	assertEqual(t, "slot of a full group is free", table.vacate(0), false)
	assertEqual(t, "slot of another group is free", table.vacate(groupSize), true)
}

func TestNameOf_HashWithZeroHighBits_IsNotReserved(t *testing.T) {
	assertEqual(t, "name", nameOf(0xffff), 1<<16)
}

func TestRebuild_OldTable_StaysLocked(t *testing.T) {
	runWithStore(t, 100, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		chargeKey(m, limit, 1, 1)
		old, i := findSlot(m, limit, 1)
		m.shards[0].rebuild()
		_, isLocked := old.slots[i].tryLock()
		assertEqual(t, "locked a slot of the old table", isLocked, false)
	})
}

// fillTags leaves shard 0 with one unused tag, which is the highest.
func fillTags(m *Store) {
	s, filler, limits := &m.shards[0], newLimit(1, 1), make([]atomic.Pointer[store.Limit], tagMask+1)
	s.bucketsByTag = make([]int, len(limits))
	for tag := range tagMask {
		s.bucketsByTag[tag] = 1
		limits[tag].Store(filler)
	}
	s.limits.Store(&limits)
}

func TestTake_ShardIsOutOfTags_RefusesOnlyOtherLimits(t *testing.T) {
	runWithStore(t, 100, func(t *testing.T, m *Store) {
		fillTags(m)
		tagged, untagged := newLimit(1, 10), newLimit(1, 10)
		assertEqual(t, "balance under the last tag", chargeKey(m, tagged, 1, 3), 7)
		assertEqual(t, "existing key refused", applyRequest(m, store.Take, newRequest(untagged, 1, 1)).Refused, true)
		assertEqual(t, "new key refused", applyRequest(m, store.Take, newRequest(untagged, 2, 1)).Refused, true)
		assertEqual(t, "balance afterwards", checkBalance(m, tagged, 1), 7)
		assertEqual(t, "keys", m.Stats().Keys, 1)
	})
}

func TestNew_EachMaxKeys_SizesShards(t *testing.T) {
	for maxKeys, expected := range map[int][2]int{
		1: {1, 1}, 255: {1, 1}, 256: {2, 1}, 1000: {4, 1}, 100_000: {128, 6}, 0: {128, 64}, 1 << 22: {512, 64}, 1 << 30: {1 << 16, 64},
	} {
		m := New(Config{MaxKeys: maxKeys})
		assertEqual(t, "shard count and capacityStep", [2]int{len(m.shards) - globalShards, int(m.capacityStep)}, expected)
	}
}

func TestAcquireCapacity_LessThanOneStepLeft_AcquiresRemainder(t *testing.T) {
	m := New(Config{})
	m.capacity.Store(m.capacityStep + 5)
	for i, expected := range []int{int(m.capacityStep), 5, 0} {
		assertEqual(t, "has capacity", m.acquireCapacity(&m.shards[i]), expected > 0)
		assertEqual(t, "allowance", m.shards[i].allowance, expected)
	}
	assertEqual(t, "has capacity from its allowance", m.acquireCapacity(&m.shards[0]), true)
}

func TestLock_EarlierTime_KeepsShardTime(t *testing.T) {
	s := &shard{now: meter.Time{Now: 10}}
	s.lock(meter.Time{Now: 5, Skew: 3})
	assertEqual(t, "time", s.now, meter.Time{Now: 10, Skew: 3})
}

func TestClock_WallClockIsSet_ReportsSkewWithinInterval(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		assertEqual(t, "initial time", m.clock.now(), meter.Time{Now: time.Now().UnixNano()})
		m.clock.unix -= int64(minSkew)
		advanceClock(2 * skewInterval)
		assertEqual(t, "skew of minSkew", m.clock.now().Skew, 0)

		m.clock.unix--
		advanceClock(skewInterval)
		assertEqual(t, "skew before the interval ends", m.clock.now().Skew, 0)
		advanceClock(1)
		assertEqual(t, "wall clock set forward", m.clock.now().Wall(), time.Now().UnixNano())

		m.clock.unix += int64(minSkew) + 1
		advanceClock(skewInterval)
		assertEqual(t, "wall clock set back", m.clock.now().Skew, 0)
	})
}

func TestStats_ShardsExceedMaxKeys_ReportsMaxKeys(t *testing.T) {
	m := New(Config{MaxKeys: 1000})
	m.shards[0].keys, m.shards[1].keys = 600, 600
	assertEqual(t, "keys", m.Stats().Keys, 1000)
}

func TestIsSameBucket_OneNameInTwoShards_IsFalse(t *testing.T) {
	assertEqual(t, "same bucket", location{shard: 0, name: keyless}.isSameBucket(location{shard: 1, name: keyless}), false)
}

func TestSetSpent_EarlierOrLaterTime_KeepsLaterOne(t *testing.T) {
	for now, expected := range map[int64]int64{5: 10, 15: 15} {
		b := bucket{At: 10, meter: newLimit(1, 10).Bucket}
		b.setSpent(meter.Time{Now: now}, 3)
		assertEqual(t, "level", b.Level, meter.Level{At: expected, Spent: 3})
	}
}
