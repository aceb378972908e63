package memory_test

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
)

func TestIdleKeysAreRemovedAndTheirMemoryComesBack(t *testing.T) {
	onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
		l, empty := limit("a", 1, 1), LiveHeap()
		for key := range 100_000 {
			s.passes(l, key, 1)
		}
		if perKey := (LiveHeap() - empty) / 100_000; perKey >= 40 {
			t.Errorf("%d bytes a key, expected under 40", perKey)
		}
		time.Sleep(59 * time.Second)
		Equal(t, "keys before the TTL", s.Stats().Keys, 100_000)
		time.Sleep(61 * time.Second)
		Equal(t, "keys after it", s.Stats().Keys, 0)
		if kept := LiveHeap() - empty; kept > 100_000 {
			t.Errorf("%d bytes are still held", kept)
		}
	})
}

func TestCleanupKeepsEveryKeyThatIsInDebt(t *testing.T) {
	onFakeClock(t, memory.Config{MaxKeys: 20_000}, func(t *testing.T, s tested) {
		slow, fast, random := limit("slow", perHour, 1), limit("fast", 1, 1), rand.New(rand.NewPCG(1, 1))
		var spent []int
		for round := range 5 {
			for i := range 5000 {
				if key := round*5000 + i; random.IntN(4) == 0 {
					s.passes(slow, key, 1)
					spent = append(spent, key)
				} else {
					s.passes(fast, key, 1)
				}
			}
			time.Sleep(100 * time.Second)
			Equal(t, "keys", s.Stats().Keys, len(spent))
		}
		for _, key := range spent {
			Equal(t, "passed", s.passes(slow, key, 1), 0)
		}
	})
}

func TestNewKeysDoNotPushOutALimitedOne(t *testing.T) {
	onFakeClock(t, memory.Config{MaxKeys: 1000}, func(t *testing.T, s tested) {
		l, passed := limit("a", perHour, 1), 0
		s.passes(l, -1, 1)
		for key := range 100_000 {
			passed += s.passes(l, key, 1)
		}
		Equal(t, "the limited key passed", s.passes(l, -1, 1), 0)
		Equal(t, "keys", s.Stats().Keys, 1000)
		Equal(t, "newcomers passed, by own and overflow buckets", passed, 999+512)
		Equal(t, "overflowed", s.Stats().Overflowed, 100_000-999)
	})
}

func TestRefilledBucketsMakeRoomAtMaxKeys(t *testing.T) {
	onFakeClock(t, memory.Config{MaxKeys: 1000}, func(t *testing.T, s tested) {
		l := limit("a", 1000, 1)
		for key := range 20_000 {
			s.passes(l, key, 1)
			time.Sleep(time.Millisecond)
		}
		Equal(t, "stats", s.Stats(), store.Stats{Keys: 1000})
	})
}

func TestAKeysOwnBucketStartsFromItsOverflowBucket(t *testing.T) {
	onFakeClock(t, memory.Config{MaxKeys: 1}, func(t *testing.T, s tested) {
		l := limit("a", perHour, 5)
		s.passes(l, 1, 1)
		Equal(t, "in overflow", s.passes(l, 2, 6), 5)
		time.Sleep(62 * time.Minute)
		Equal(t, "keys", s.Stats().Keys, 0)
		Equal(t, "in its own bucket", s.passes(l, 2, 5), 1)
		Equal(t, "keys", s.Stats().Keys, 1)
	})
}

func TestAFloodOnOneLimitRefusesNothingOnAnother(t *testing.T) {
	for name, shadow := range map[string]bool{"enforced": false, "shadow": true} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, memory.Config{MaxKeys: 10_000}, func(t *testing.T, s tested) {
				floodSpec := spec("flooded", perHour, 1)
				floodSpec.Shadow = shadow
				flooded, calm, passed := store.NewLimit(floodSpec), limit("calm", perHour, 1), 0
				for key := range 50_000 {
					s.passes(flooded, key, 1)
				}
				for key := range 2000 {
					passed += s.passes(calm, key, 2)
				}
				Equal(t, "passed on the other limit", passed, 2000)
				Equal(t, "keys", s.Stats().Keys <= 10_000, true)
				for key := range 50_000 {
					requests := []store.BucketRequest{newRequest(flooded, key, 1)}
					if s.take(requests...); !requests[0].Refused {
						t.Fatalf("the debt of key %d was forgiven", key)
					}
				}
			})
		})
	}
}

func TestAFloodTakesNoBucketFromAnotherLimit(t *testing.T) {
	onFakeClock(t, memory.Config{MaxKeys: 10_000}, func(t *testing.T, s tested) {
		flooded, calm, passed := limit("flooded", perHour, 1), limit("calm", perHour, 2), 0
		for key := range 9000 {
			s.passes(calm, key, 1+key%2)
		}
		for key := range 50_000 {
			s.passes(flooded, key, 1)
		}
		for key := range 9000 {
			passed += s.passes(calm, key, 2)
		}
		Equal(t, "passed", passed, 4500)
	})
}

func TestLookupRacesWithExpiry(t *testing.T) {
	onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
		l := limit("a", perHour, 10)
		for key := range 20 {
			s.passes(l, key, 1)
			time.Sleep(time.Hour) // the callers wake with the sweep that is due to drop it
			var passed atomic.Int64
			var callers sync.WaitGroup
			for range 200 {
				callers.Go(func() { passed.Add(int64(s.passes(l, key, 1))) })
			}
			callers.Wait()
			synctest.Wait()
			Equal(t, "passed", passed.Load(), 10)
			Equal(t, "passed after the sweep", s.passes(l, key, 1), 0)
		}
	})
}

func TestTheSweeperNeverDeletesALiveKey(t *testing.T) {
	s, l := newStore(t, memory.Config{TTL: time.Nanosecond}), limit("a", perHour, 1)
	keys := 0
	for start := time.Now(); time.Since(start) < 200*time.Millisecond; keys++ {
		s.passes(l, keys, 1)
	}
	for key := range keys {
		if s.passes(l, key, 1) != 0 {
			t.Fatalf("key %d passed twice", key)
		}
	}
}
