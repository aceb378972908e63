package concurrency

import (
	"cmp"
	"context"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/overload"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	low, normal, high = grpclimitv1.Priority_LOW, grpclimitv1.Priority_NORMAL, grpclimitv1.Priority_HIGH
	forever           = time.Duration(math.MaxInt64)
	ms                = time.Millisecond
)

// The first two keys are in one shard.
var ownKey, sameShardKey, otherKey = Key{1, 2}, Key{2, 1}, Key{1, 3}

func assertEqual[T comparable](t *testing.T, what string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Fatalf("%s: got %v, expected %v", what, got, expected)
	}
}

func assertNoEntries(t *testing.T, all *Permits) {
	t.Helper()
	for i := range all.shards {
		assertEqual(t, "entries in counts", len(all.shards[i].counts), 0)
		assertEqual(t, "entries in queues", len(all.shards[i].queues), 0)
	}
}

func acquire(t *testing.T, all *Permits, p Permit, now time.Duration) *Permit {
	t.Helper()
	permits := []Permit{p}
	assertEqual(t, "result of Acquire", all.Acquire(permits, now), true)
	return &permits[0]
}

func newWaiter(p Permit, arrival uint64) *Waiter {
	p.Holder = cmp.Or(p.Holder, 1)
	return &Waiter{
		Permit: p, Priority: normal, Since: time.Now(), Arrival: arrival,
		MaxWait: time.Minute, Timeout: forever, RetryIn: forever, Gauge: new(atomic.Int64),
	}
}

func isClosed(channel chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

func getZeroTime() time.Duration { return 0 }

// referenceQueue is the permits and waiters of one key, in unordered lists.
type referenceQueue struct {
	held     []*Permit
	waiters  []*Waiter
	earmarks []Earmark
}

func (q *referenceQueue) countHeldBy(holder uint64) (count int) {
	for _, p := range q.held {
		if p.Holder == holder {
			count++
		}
	}
	return count
}

// serve moves waiters to held while there are permits that are not earmarked, and returns them.
func (q *referenceQueue) serve(maxInFlight int) (served []*Waiter) {
	for len(q.waiters) > 0 {
		unavailableCount := len(q.held)
		for _, e := range q.earmarks {
			if !slices.ContainsFunc(q.waiters, func(w *Waiter) bool { return !slices.Contains(w.OtherKeys, e.WaitsFor) || w.Priority > e.Priority }) {
				unavailableCount++
			}
		}
		if unavailableCount >= maxInFlight {
			break
		}
		slices.SortFunc(q.waiters, func(a, b *Waiter) int {
			return cmp.Or(cmp.Compare(b.Priority, a.Priority), q.countHeldBy(a.Permit.Holder)-q.countHeldBy(b.Permit.Holder),
				a.Since.Compare(b.Since), cmp.Compare(a.Arrival, b.Arrival))
		})
		served, q.held, q.waiters = append(served, q.waiters[0]), append(q.held, &q.waiters[0].Permit), q.waiters[1:]
	}
	return served
}

func removeRandom[T any](random *rand.Rand, list *[]T) T {
	i := random.IntN(len(*list))
	element := (*list)[i]
	*list = slices.Delete(*list, i, i+1)
	return element
}

func TestPermits_RandomOperations_MatchReferenceAndLeaveNoEntries(t *testing.T) {
	const maxInFlight, stepCount = 4, 4000
	random := rand.New(rand.NewPCG(1, 2))
	var all Permits
	var reference referenceQueue
	var gauge atomic.Int64
	for step := uint64(0); step < stepCount || len(reference.held)+len(reference.earmarks) > 0; step++ {
		permit := Permit{Key: ownKey, MaxInFlight: maxInFlight, Holder: 1 + random.Uint64N(5)}
		action := random.IntN(10)
		if step >= stepCount || step%200 >= 130 { // the queue drains
			action = 5 + random.IntN(5)
		}
		switch {
		case action < 3:
			w := newWaiter(permit, step)
			w.Priority, w.Since, w.Gauge = low+grpclimitv1.Priority(random.IntN(3)), time.Unix(random.Int64N(3), 0), &gauge
			w.OtherKeys = []Key{otherKey, sameShardKey}[:min(random.IntN(9), 2)]
			assertEqual(t, "result of Enqueue", all.Enqueue(w, 0), true)
			reference.waiters = append(reference.waiters, w)
		case action == 3:
			permits := []Permit{permit}
			assertEqual(t, "result of Acquire", all.Acquire(permits, 0), len(reference.held) < maxInFlight)
			if permits[0].Held {
				reference.held = append(reference.held, &permits[0])
			}
		case action == 4 && len(reference.earmarks) < 3:
			earmark := Earmark{ownKey, []Key{otherKey, sameShardKey}[random.IntN(2)], low + grpclimitv1.Priority(random.IntN(3))}
			all.AddEarmark(earmark, 1)
			reference.earmarks = append(reference.earmarks, earmark)
		case action == 5 && len(reference.earmarks) > 0:
			all.AddEarmark(removeRandom(random, &reference.earmarks), -1)
		case action == 6 && len(reference.waiters) > 0:
			assertEqual(t, "result of endWait", all.endWait(t.Context(), removeRandom(random, &reference.waiters), getZeroTime), false)
		case action == 7 && len(reference.held) > 0:
			from := removeRandom(random, &reference.held)
			all.Transfer(from, &permit, 0)
			all.Release(from, 0, overload.Untimed) // it is no longer held
			reference.held = append(reference.held, &permit)
		case action > 7 && len(reference.held) > 0:
			p := removeRandom(random, &reference.held)
			all.Release(p, 0, overload.Succeeded)
			all.Release(p, 0, overload.Succeeded)
		}
		for _, w := range reference.serve(maxInFlight) {
			assertEqual(t, "the next waiter is served", w.Permit.Held && isClosed(w.dequeued), true)
		}
		held, _ := all.Count(ownKey)
		assertEqual(t, "permits held", held, len(reference.held))
		assertEqual(t, "gauge", int(gauge.Load()), len(reference.waiters))
	}
	assertNoEntries(t, &all)
}

func TestAcquire_SeveralPermits_AcquiresAllOrNone(t *testing.T) {
	var all Permits
	first := acquire(t, &all, Permit{Key: otherKey, MaxInFlight: 1}, 0)
	permits := []Permit{{Key: ownKey, MaxInFlight: 1}, {Key: otherKey, MaxInFlight: 1}, {Key: sameShardKey, MaxInFlight: 1}}
	assertCounts := func(what string, expected map[uint64]int) {
		t.Helper()
		if counts := all.CountByLimit(); !maps.Equal(counts, expected) {
			t.Fatalf("CountByLimit %s: got %v, expected %v", what, counts, expected)
		}
	}
	assertEqual(t, "Check with one limit reached", all.Check(permits, 0), false)
	assertEqual(t, "Acquire with one limit reached", all.Acquire(permits, 0), false)
	assertEqual(t, "Unavailable", [3]bool{permits[0].Unavailable, permits[1].Unavailable, permits[2].Unavailable}, [3]bool{1: true})
	permits[1].Shadow = true
	assertEqual(t, "Check with that limit in shadow", all.Check(permits, 0), true)
	assertCounts("after Check", map[uint64]int{1: 1})
	for range 2 { // the second time they are held already
		assertEqual(t, "Acquire with that limit in shadow", all.Acquire(permits, 0), true)
		assertCounts("after Acquire", map[uint64]int{1: 2, 2: 1})
	}
	for _, p := range []*Permit{first, &permits[0], &permits[1], &permits[2]} {
		all.Release(p, 0, overload.Succeeded)
	}
	assertNoEntries(t, &all)
}

func TestCount_MaxInFlightChanges_ReturnsThatOfLastAcquisition(t *testing.T) {
	var all Permits
	first := acquire(t, &all, Permit{Key: ownKey, MaxInFlight: 3}, 0)
	acquire(t, &all, Permit{Key: ownKey, MaxInFlight: 7}, 0)
	all.Release(first, 0, overload.Succeeded)
	held, maxInFlight := all.Count(ownKey)
	assertEqual(t, "held and maxInFlight", [2]int{held, maxInFlight}, [2]int{1, 7})
}

func TestRelease_LastKeyOfShard_FreesMapOnlyIfItHasGrown(t *testing.T) {
	var all Permits
	for _, keyCount := range []uint64{100, 2} {
		var held []*Permit
		for i := range keyCount {
			held = append(held, acquire(t, &all, Permit{Key: Key{Client: i << 8}, MaxInFlight: 1}, 0))
		}
		for i, p := range held[1:] {
			all.Release(p, 0, overload.Succeeded)
			assertEqual(t, "keys", len(all.shards[0].counts), len(held)-i-1)
		}
		last := acquire(t, &all, Permit{Key: Key{}, MaxInFlight: 2}, 0)
		all.Release(held[0], 0, overload.Succeeded)
		all.Release(last, 0, overload.Succeeded)
		assertEqual(t, "the map is freed", all.shards[0].counts == nil, keyCount == 100)
	}
}

func TestIndexedHeap_Pop_KeepsNoReference(t *testing.T) {
	var waiters indexedHeap[*Waiter]
	waiters.Push(new(Waiter))
	waiters.Pop()
	assertEqual(t, "element in the backing array", waiters[:1][0], nil)
}

func TestEnqueue_NoTimeLeft_Fails(t *testing.T) {
	var all Permits
	w := newWaiter(Permit{Key: ownKey, MaxInFlight: 1}, 1)
	w.MaxWait = 0
	assertEqual(t, "result of Enqueue", all.Enqueue(w, 0), false)
	assertNoEntries(t, &all)
}

func TestWait_EachCauseOfItsEnd_ReturnsAtThatTime(t *testing.T) {
	for name, test := range map[string]struct {
		retryIn, releaseIn, timeout, expectedWait time.Duration
		expectedRetries                           bool
		expectedNextGauge                         int64
	}{
		"MaxWait":                    {forever, time.Hour, time.Hour, time.Minute, false, 1},
		"release":                    {forever, time.Second, time.Hour, time.Second, true, 1},
		"context":                    {2 * time.Second, time.Hour, time.Second, time.Second, false, 1},
		"quota change":               {time.Second, time.Hour, time.Hour, time.Second, true, 0},
		"quota change at MaxWait":    {time.Minute, time.Hour, time.Hour, time.Minute, true, 0},
		"release, then quota change": {2 * time.Second, time.Second, time.Hour, time.Second, true, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var all Permits
				permit := Permit{Key: ownKey, MaxInFlight: 1}
				held, w, next := acquire(t, &all, permit, 0), newWaiter(permit, 1), newWaiter(permit, 2)
				w.RetryIn = test.retryIn
				all.Enqueue(w, 0)
				all.Enqueue(next, 0)
				defer time.AfterFunc(test.releaseIn, func() { all.Release(held, 0, overload.Succeeded) }).Stop()
				ctx, cancel := context.WithTimeout(t.Context(), test.timeout)
				defer cancel()
				assertEqual(t, "retries", all.Wait(ctx, w, getZeroTime), test.expectedRetries)
				w.FinishRetry()
				assertEqual(t, "wait", time.Since(w.Since), test.expectedWait)
				assertEqual(t, "gauge", w.Gauge.Load(), 0)
				assertEqual(t, "gauge of the next waiter", next.Gauge.Load(), test.expectedNextGauge)
			})
		})
	}
}

func TestWakeAll_SeveralWaiters_EachRetriesAfterPreviousOrAtItsOwnDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all Permits
		permit := Permit{Key: ownKey, MaxInFlight: 1}
		held := acquire(t, &all, permit, 0)
		var waits [5]time.Duration
		for i := range waits {
			w, timeout := newWaiter(permit, uint64(i)), time.Hour
			switch i {
			case 3:
				w.MaxWait = 2500 * ms
			case 4:
				timeout = 1500 * ms
			}
			all.Enqueue(w, 0)
			go func() {
				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				all.Wait(ctx, w, getZeroTime)
				waits[i] = time.Since(w.Since)
				time.Sleep(time.Second)
				w.FinishRetry()
			}()
		}
		time.Sleep(time.Second)
		all.WakeAll()
		time.Sleep(time.Hour)
		synctest.Wait()
		assertEqual(t, "waits", waits, [...]time.Duration{1000 * ms, 2000 * ms, 3000 * ms, 2500 * ms, 1500 * ms})
		assertEqual(t, "queues", len(all.shards[ownKey.shardIndex()].queues), 0)
		all.Release(held, 0, overload.Succeeded)
		assertNoEntries(t, &all)
	})
}

func TestRelease_WaitersHaveDifferentMaxInFlight_ServesFirstThatFits(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		var all Permits
		var held []*Permit
		var waiters []*Waiter
		for range 4 {
			held = append(held, acquire(t, &all, Permit{Key: ownKey, MaxInFlight: 4}, 0))
		}
		for arrival := range uint64(8) {
			waiters = append(waiters, newWaiter(Permit{Key: ownKey, MaxInFlight: 1 + random.IntN(4)}, arrival))
			all.Enqueue(waiters[arrival], 0)
		}
		for len(held) > 0 {
			all.Release(removeRandom(random, &held), 0, overload.Succeeded)
			if i := slices.IndexFunc(waiters, func(w *Waiter) bool { return w.Permit.MaxInFlight > len(held) }); i >= 0 {
				assertEqual(t, "the first waiter that fits is served", waiters[i].Permit.Held, true)
				held = append(held, &waiters[i].Permit)
				waiters = slices.Delete(waiters, i, i+1)
			}
			count, _ := all.Count(ownKey)
			assertEqual(t, "permits held", count, len(held))
		}
		assertNoEntries(t, &all)
	}
}

func TestWait_QuotaChangesAtOwnTimer_StillRetriesAfterPreviousWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all Permits
		permit := Permit{Key: ownKey, MaxInFlight: 1}
		acquire(t, &all, permit, 0)
		w := newWaiter(permit, 2)
		w.RetryIn = time.Second
		all.Enqueue(newWaiter(permit, 1), 0) // it never finishes its retry
		all.Enqueue(w, 0)
		assertEqual(t, "retries", all.Wait(t.Context(), w, getZeroTime), true)
		assertEqual(t, "wait", time.Since(w.Since), w.MaxWait)
	})
}
