package queue

// When each waiter is due, and what the queues count, after each operation on them.

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	ownBucket, otherBucket, thirdBucket = 1, 2, 3
	normal                              = grpclimitv1.Priority_NORMAL
	// maxWait is that of each request, and so the sleep of a waiter that is not active.
	maxWait = time.Hour
	ms      = time.Millisecond
)

var (
	tenPerSecond  = meter.Quota{Rate: 10, Burst: 10}
	slidingWindow = meter.Quota{Rate: 1, Burst: 60, Kind: meter.SlidingWindow, Period: time.Minute}
)

type fixture struct {
	Queues
	t     *testing.T
	gauge atomic.Int64
}

func runWithQueues(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) { test(&fixture{t: t}) })
}

func assertEqual[T comparable](f *fixture, what string, got, expected T) {
	f.t.Helper()
	if got != expected {
		f.t.Errorf("%s: got %v, expected %v", what, got, expected)
	}
}

// newRequest returns a request for one token of ownBucket.
func (f *fixture) newRequest(quota meter.Quota, wait time.Duration, others ...Demand) WaitRequest {
	return WaitRequest{
		Bucket: ownBucket, Tokens: 1, Need: 1, Quota: quota, Wait: wait, Others: others,
		Priority: normal, MaxWait: maxWait, Gauge: &f.gauge,
	}
}

// enqueue is for a request whose Wait includes the waiters ahead.
func (f *fixture) enqueue(w *Waiter, r WaitRequest) *Waiter {
	f.t.Helper()
	r.TokensAhead = f.CountTokensAhead(r.Bucket, w, r.Priority)
	if wait, ok := f.Enqueue(w, r); !ok || wait != r.Wait {
		f.t.Fatalf("Enqueue returned %v and %v, expected %v and true", wait, ok, r.Wait)
	}
	return w
}

func (f *fixture) enqueueMany(count int, r WaitRequest) (waiters []*Waiter) {
	f.t.Helper()
	for range count {
		waiters = append(waiters, f.enqueue(new(Waiter), r))
	}
	return waiters
}

// assertSleeps compares the time until each waiter's next attempt.
func (f *fixture) assertSleeps(waiters []*Waiter, expected ...time.Duration) {
	f.t.Helper()
	var sleeps []time.Duration
	for _, w := range waiters {
		sleeps = append(sleeps, time.Until(f.scheduleAttempt(w)).Round(time.Microsecond))
	}
	if !slices.Equal(sleeps, expected) {
		f.t.Errorf("the waiters sleep for %v, expected %v", sleeps, expected)
	}
}

func (f *fixture) measureWait(w *Waiter) time.Duration {
	f.t.Helper()
	start := time.Now()
	assertEqual(f, "error of Wait", f.Wait(f.t.Context(), w), nil)
	return time.Since(start).Round(time.Microsecond)
}

func TestCapacity_EachClient_LeavesQuarterAndIsFreedOnRelease(t *testing.T) {
	capacity := NewCapacity(100)
	for range 2 {
		counts := map[uint64]int{}
		for client := range uint64(6) {
			for counts[client] <= 100 && capacity.Acquire(client) {
				counts[client]++
			}
		}
		if expected := map[uint64]int{0: 75, 1: 19, 2: 5, 3: 1}; !maps.Equal(counts, expected) {
			t.Fatalf("the clients acquired %v, expected %v", counts, expected)
		}
		for client, count := range counts {
			for range count {
				capacity.Release(client)
			}
		}
		if len(capacity.byClient) != 0 {
			t.Errorf("byClient is %v after all releases, expected no entries", capacity.byClient)
		}
	}
}

func TestEnqueue_WaitersJoinedDuringStoreCall_AddsTheirTokensAndChecksMaxWait(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		request := f.newRequest(tenPerSecond, 100*ms)
		f.enqueueMany(2, request)
		for _, request.MaxWait = range []time.Duration{300*ms - 1, 300 * ms} {
			wait, ok := f.Enqueue(new(Waiter), request)
			assertEqual(f, "wait", wait, 300*ms)
			assertEqual(f, "ok", ok, request.MaxWait == 300*ms)
		}
		assertEqual(f, "gauge", f.gauge.Load(), 3)
	})
}

func TestEnqueue_WaitersLeftDuringStoreCall_ShortensWait(t *testing.T) {
	for _, test := range []struct {
		quota       meter.Quota
		tokensAhead float64
		expected    time.Duration
	}{{tenPerSecond, 2, 300 * ms}, {tenPerSecond, 9, 0}, {slidingWindow, 1, 0}, {slidingWindow, 0, 500 * ms}} {
		runWithQueues(t, func(f *fixture) {
			request := f.newRequest(test.quota, 500*ms)
			request.TokensAhead = test.tokensAhead
			wait, _ := f.Enqueue(new(Waiter), request)
			assertEqual(f, "wait", wait, test.expected)
		})
	}
}

func TestEnqueue_SameDemandAgain_UpdatesNeedQuotaAndTimeOfChange(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(2, f.newRequest(tenPerSecond, 0))
		request := f.newRequest(meter.Quota{Rate: 5, Burst: 10}, 0)
		request.Need = 3
		f.enqueue(waiters[1], request)
		f.DequeueServed(waiters[0], 0, request.Quota)
		f.assertSleeps(waiters[1:], 600*ms)
		request.Wait, request.QuotaChangesAt = 600*ms, time.Now().Add(50*ms)
		f.enqueue(waiters[1], request)
		f.assertSleeps(waiters[1:], 50*ms)
		time.Sleep(60 * ms)
		f.assertSleeps(waiters[1:], 0)
	})
}

func TestEnqueue_OtherDemandOrPriority_MovesWaiterAndKeepsArrival(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		request := f.newRequest(tenPerSecond, 100*ms, Demand{thirdBucket, 2})
		waiters := f.enqueueMany(3, request)
		assertEqual(f, "pending", f.CountPending(ownBucket, thirdBucket), 6)

		request.Tokens = 5
		f.enqueue(waiters[1], request)
		assertEqual(f, "tokens ahead of the last waiter", f.CountTokensAhead(ownBucket, waiters[2], normal), 6)
		assertEqual(f, "tokens ahead of a new call", f.CountTokensAhead(ownBucket, nil, normal), 7)
		assertEqual(f, "tokens ahead of a HIGH call", f.CountTokensAhead(ownBucket, nil, grpclimitv1.Priority_HIGH), 0)

		request.Priority = grpclimitv1.Priority_HIGH
		f.enqueue(waiters[1], request)
		assertEqual(f, "tokens ahead of a HIGH call", f.CountTokensAhead(ownBucket, nil, grpclimitv1.Priority_HIGH), 5)
		f.assertSleeps(waiters, maxWait, 100*ms, maxWait)

		request.Bucket = otherBucket
		f.enqueue(waiters[1], request)
		f.assertSleeps(waiters, 0, 100*ms, maxWait)
		assertEqual(f, "tokens ahead in the queue that it has left", f.CountTokensAhead(ownBucket, waiters[1], normal), 1)
		assertEqual(f, "pending after the move", f.CountPending(ownBucket, thirdBucket), 4)
		assertEqual(f, "gauge", f.gauge.Load(), 3)
		assertEqual(f, "arrival", f.RecordArrival(waiters[1]), 2)
		assertEqual(f, "next arrival", f.RecordArrival(new(Waiter)), 4)

		for _, w := range slices.Concat(waiters, waiters) {
			f.Dequeue(w)
		}
		assertEqual(f, "gauge at the end", f.gauge.Load(), 0)
		assertEqual(f, "queues at the end", len(f.byBucket), 0)
		assertEqual(f, "pending at the end", f.CountPending(ownBucket, thirdBucket), 0)
	})
}

func TestDequeue_LastWaiterThatNeedsOtherBucket_FreesPendingEntry(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		head := f.enqueue(new(Waiter), f.newRequest(tenPerSecond, 100*ms))
		f.Dequeue(f.enqueue(new(Waiter), f.newRequest(tenPerSecond, 200*ms, Demand{otherBucket, 1})))
		assertEqual(f, "pending entries", len(head.queue.pending), 0)
		f.assertSleeps([]*Waiter{head}, 100*ms)
	})
}

func TestDequeueServed_BalanceAndLookahead_ActivateWaitersThatAreDueSoon(t *testing.T) {
	for _, test := range []struct {
		quota    meter.Quota
		balance  float64
		lag      time.Duration
		expected []time.Duration
	}{
		{tenPerSecond, 0, 0, []time.Duration{100 * ms, maxWait, maxWait, maxWait}},
		{tenPerSecond, 2, 0, []time.Duration{0, 0, maxWait, maxWait}},
		{tenPerSecond, -50, 0, []time.Duration{pollInterval, maxWait, maxWait, maxWait}},
		{tenPerSecond, 0, 70 * ms, []time.Duration{0, 60 * ms, maxWait, maxWait}},
		{tenPerSecond, 0, 110 * ms, []time.Duration{0, 0, 80 * ms, maxWait}},
		{slidingWindow, 0, 0, []time.Duration{0, maxWait, maxWait, maxWait}},
		{slidingWindow, 3, 0, []time.Duration{0, 0, 0, maxWait}},
	} {
		runWithQueues(t, func(f *fixture) {
			waiters := f.enqueueMany(5, f.newRequest(test.quota, time.Minute))
			f.lag.Store(int64(test.lag))
			f.DequeueServed(waiters[0], test.balance, waiters[0].request.Quota)
			f.assertSleeps(waiters[1:], test.expected...)
		})
	}
}

func TestEnqueue_ActiveWaiterMissesItsTokens_PollsOnlyIfWaitIsShort(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(4, f.newRequest(tenPerSecond, 0))
		f.DequeueServed(waiters[0], 3, waiters[0].request.Quota)
		assertEqual(f, "tokens ahead of an active waiter", f.CountTokensAhead(ownBucket, waiters[2], normal), 0)
		f.enqueue(waiters[2], f.newRequest(tenPerSecond, pollInterval))
		f.assertSleeps(waiters[1:], 0, pollInterval, 0)
		f.enqueue(waiters[2], f.newRequest(tenPerSecond, pollInterval+1))
		f.assertSleeps(waiters[1:], 0, maxWait, maxWait)
	})
}

func TestDequeueMoved_TokenBucket_NextWaiterIsDueAsIfHeadWasServed(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(6, f.newRequest(tenPerSecond, 0))
		f.DequeueMoved(waiters[0], 2, waiters[0].request.Quota)
		f.assertSleeps(waiters[1:3], 0, maxWait)
		f.lag.Store(int64(40 * ms))
		f.DequeueMoved(waiters[1], 2, waiters[1].request.Quota)
		f.assertSleeps(waiters[2:4], 20*ms, maxWait)
		f.lag.Store(0)
		f.DequeueServed(waiters[2], 0, waiters[2].request.Quota) // the last wait has made up for both
		f.assertSleeps(waiters[3:5], 100*ms, maxWait)
	})
}

func TestDequeueMoved_Window_NextWaiterPollsWithinPeriod(t *testing.T) {
	for period, expected := range map[time.Duration]time.Duration{time.Minute: pollInterval, 200 * ms: 200 * ms, 0: pollInterval} {
		runWithQueues(t, func(f *fixture) {
			quota := slidingWindow
			quota.Period = period
			waiters := f.enqueueMany(3, f.newRequest(quota, 0))
			f.DequeueMoved(waiters[0], 1, waiters[0].request.Quota)
			f.assertSleeps(waiters[1:], expected, maxWait)
			assertEqual(f, "time until due", time.Until(waiters[1].due), expected)
		})
	}
}

func TestDequeueServed_WaitersInOtherQueue_CountOnlyForWindowWhoseWaitersAllNeedIt(t *testing.T) {
	for _, test := range []struct {
		quota         meter.Quota
		isNeededByAll bool
		expected      []time.Duration
	}{
		{slidingWindow, true, []time.Duration{0, maxWait}},
		{slidingWindow, false, []time.Duration{0, 0}},
		{tenPerSecond, true, []time.Duration{0, 0}},
	} {
		runWithQueues(t, func(f *fixture) {
			moved := f.newRequest(tenPerSecond, 0, Demand{ownBucket, 1})
			moved.Bucket = otherBucket
			f.enqueueMany(2, moved)
			request := f.newRequest(test.quota, 0, Demand{otherBucket, 1}, Demand{thirdBucket, 1})
			waiters := f.enqueueMany(2, request)
			if !test.isNeededByAll {
				request.Others = nil
			}
			waiters = append(waiters, f.enqueue(new(Waiter), request))
			f.DequeueServed(waiters[0], 3, waiters[0].request.Quota)
			f.assertSleeps(waiters[1:], test.expected...)
		})
	}
}

func TestWake_SleepingWaiters_WakesHeadOnceAndWakeAllWakesEachInTurn(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(2, f.newRequest(tenPerSecond, 500*ms))
		time.AfterFunc(10*ms, func() { f.Wake(otherBucket) })
		time.AfterFunc(20*ms, func() { f.Wake(ownBucket) })
		assertEqual(f, "wait of the head", f.measureWait(waiters[0]), 20*ms)
		f.assertSleeps(waiters, 480*ms, maxWait-20*ms)
		time.AfterFunc(30*ms, f.WakeAll)
		assertEqual(f, "wait of the head after WakeAll", f.measureWait(waiters[0]), 30*ms)
		f.assertSleeps(waiters[1:], maxWait-50*ms)
		f.enqueue(waiters[0], f.newRequest(tenPerSecond, 500*ms))
		f.assertSleeps(waiters, 500*ms, 0)
	})
}

func TestWait_ActivatedWhileSleeping_ReturnsWhenDue(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(2, f.newRequest(tenPerSecond, time.Minute))
		time.AfterFunc(10*ms, func() { f.DequeueServed(waiters[0], 0, waiters[0].request.Quota) })
		assertEqual(f, "wait", f.measureWait(waiters[1]), 110*ms)
	})
}

func TestWait_ContextEnds_ReturnsItsErrorEvenIfDue(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		ctx, cancel := context.WithTimeout(f.t.Context(), 10*ms)
		defer cancel()
		w, start := new(Waiter), time.Now()
		for _, wait := range []time.Duration{time.Minute, 0} {
			err := f.Wait(ctx, f.enqueue(w, f.newRequest(tenPerSecond, wait)))
			assertEqual(f, "is DeadlineExceeded", errors.Is(err, context.DeadlineExceeded), true)
			assertEqual(f, "elapsed", time.Since(start), 10*ms)
		}
	})
}

func TestWakeAll_DiscardsActivationMovedTokensAndRefillShare(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(4, f.newRequest(tenPerSecond, 0))
		f.DequeueMoved(waiters[0], 9, waiters[0].request.Quota)
		time.Sleep(3 * time.Second)
		assertEqual(f, "tokens ahead, at a tenth of the refill", f.CountTokensAhead(ownBucket, nil, normal), 30)
		assertEqual(f, "tokens ahead of a zero Waiter", f.CountTokensAhead(ownBucket, new(Waiter), normal), 30)
		f.WakeAll()
		assertEqual(f, "tokens ahead of a new call", f.CountTokensAhead(ownBucket, nil, normal), 3)
		assertEqual(f, "tokens ahead of the second", f.CountTokensAhead(ownBucket, waiters[2], normal), 1)
		f.DequeueServed(waiters[1], 0, waiters[1].request.Quota)
		assertEqual(f, "wait of the second", f.measureWait(waiters[2]), 0)
		f.assertSleeps(waiters[2:3], 100*ms)
	})
}

func TestLookahead_LateAttempts_IsTwiceTheLagAndDecays(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		request := f.newRequest(tenPerSecond, 500*ms)
		w := f.enqueue(new(Waiter), request)
		for _, step := range []struct{ lag, expected time.Duration }{{8 * ms, 16 * ms}, {0, 14 * ms}, {time.Minute, 250 * ms}} {
			f.measureWait(w)
			time.Sleep(step.lag)
			f.enqueue(w, request)
			f.enqueue(w, request) // no attempt has preceded this one
			assertEqual(f, "lookahead", f.Lookahead(), step.expected)
		}
	})
}

func TestLookahead_AttemptThatWasNotScheduled_RecordsNoLag(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		waiters := f.enqueueMany(3, f.newRequest(tenPerSecond, 0))
		finishLate := func(w *Waiter) time.Duration {
			f.measureWait(w)
			time.Sleep(5 * ms)
			f.Dequeue(w)
			return f.Lookahead()
		}
		assertEqual(f, "after the end of MaxWait", finishLate(waiters[2]), 0)
		f.Wake(ownBucket)
		assertEqual(f, "after Wake", finishLate(waiters[0]), 0)
		assertEqual(f, "after a scheduled attempt", finishLate(waiters[1]), 10*ms)
	})
}

func TestLookaheadOf_RepeatedMisses_DoublesUpToMaximum(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		w := new(Waiter)
		attempt := func(wait time.Duration) time.Duration {
			f.enqueue(w, f.newRequest(tenPerSecond, wait))
			f.lag.Store(int64(50 * ms))
			f.measureWait(w)
			return f.LookaheadOf(w)
		}
		assertEqual(f, "after a poll", attempt(time.Minute), 100*ms)
		for missCount := range 80 {
			assertEqual(f, "after a miss", attempt(time.Second), min(100*ms<<min(missCount, 4), time.Second))
		}
		f.WakeAll()
		assertEqual(f, "after WakeAll", f.LookaheadOf(w), 100*ms)
		attempt(0)
		attempt(0)
		assertEqual(f, "after two more misses", attempt(0), 200*ms)
		f.Dequeue(w)
		assertEqual(f, "in a new queue", attempt(0), 100*ms)
		assertEqual(f, "for a window", f.LookaheadOf(f.enqueue(w, f.newRequest(slidingWindow, 0))), 0)
	})
}

func TestRefillShare_ServedTokens_GiveSlowdown(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		var share refillShare
		assertEqual(f, "with nothing served", share.computeSlowdown(1), 1)
		share.record(2, tenPerSecond, time.Now())
		assertEqual(f, "with nothing refilled", share.computeSlowdown(1), 1)
		time.Sleep(4 * time.Second)
		share.record(6, tenPerSecond, time.Now())
		assertEqual(f, "with 10 of 40 tokens", share.computeSlowdown(1), 4)
		time.Sleep(2 * time.Second)
		share.record(2, tenPerSecond, time.Now())
		assertEqual(f, "with the history halved", share.computeSlowdown(2), 3)

		share.record(1, meter.Quota{Rate: 6, Burst: 6}, time.Now())
		time.Sleep(time.Second)
		assertEqual(f, "under a new quota", share.computeSlowdown(1), 2)
		share.record(0, tenPerSecond, time.Now())
		time.Sleep(time.Second)
		assertEqual(f, "after a waiter that took no tokens", share.computeSlowdown(1), 1)
		share.record(1, slidingWindow, time.Now())
		time.Sleep(time.Minute)
		assertEqual(f, "under a window", share.computeSlowdown(1), 1)
	})
}

func TestTree_ForEach_VisitsAllInOrder(t *testing.T) {
	var tree *node
	var expected, visited []*Waiter
	for order := range uint64(100) {
		expected = append(expected, new(Waiter))
		tree = tree.insert(newNode(expected[order], order, 1))
	}
	tree.forEach(func(w *Waiter) { visited = append(visited, w) })
	if !slices.Equal(visited, expected) {
		t.Errorf("forEach visited %d waiters, expected all 100 by order", len(visited))
	}
}

func TestMayHaveCountedTwice_WaiterAheadIsTryingOrHasLeft_IsTrue(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		request := f.newRequest(tenPerSecond, 0)
		waiters := f.enqueueMany(2, request)
		assertResult := func(what string, expected bool) {
			f.t.Helper()
			assertEqual(f, what, f.MayHaveCountedTwice(ownBucket, waiters[1], normal, 1), expected)
		}
		f.recordAttempt(waiters[1], time.Now())
		assertResult("while the head sleeps", false)
		f.measureWait(waiters[0])
		assertResult("while the head tries", true)
		f.enqueue(waiters[0], request)
		assertResult("after the head has failed", false)
		f.DequeueServed(waiters[0], 0, waiters[0].request.Quota)
		assertResult("after the head has been served", true)
	})
}
