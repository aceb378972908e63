package concurrency

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/overload"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// adaptiveFixture is one adaptive limit, with a clock of its own.
type adaptiveFixture struct {
	Permits
	t       *testing.T
	permit  Permit
	limiter *AdaptiveLimiter
	now     time.Duration
}

func runWithAdaptiveLimit(t *testing.T, maxInFlight int, test func(*testing.T, *adaptiveFixture)) {
	synctest.Test(t, func(t *testing.T) {
		limiter := new(AdaptiveLimiter)
		test(t, &adaptiveFixture{t: t, limiter: limiter, permit: Permit{Key: ownKey, MaxInFlight: maxInFlight, Adaptive: limiter, Method: new(overload.Method)}})
	})
}

// runCalls runs batches of concurrent calls, one batch after the other.
func (f *adaptiveFixture) runCalls(batchCount, batchSize int, latency time.Duration) {
	for range batchCount {
		var held []*Permit
		for range batchSize {
			held = append(held, acquire(f.t, &f.Permits, f.permit, f.now))
		}
		f.now += latency
		for _, p := range held {
			f.Release(p, f.now, overload.Succeeded)
		}
	}
}

// startSurge acquires permits until the controller sets a limit.
func (f *adaptiveFixture) startSurge() (held []*Permit) {
	for range 1000 {
		permits := []Permit{f.permit}
		f.now += ms
		if f.Acquire(permits, f.now); permits[0].Held {
			held = append(held, &permits[0])
		}
		if permits[0].Unavailable {
			return held
		}
	}
	f.t.Fatal("1000 calls are in flight, expected a concurrency limit")
	return nil
}

func (f *adaptiveFixture) newWaiter(holder uint64, priority grpclimitv1.Priority) *Waiter {
	w := newWaiter(f.permit, 0)
	w.Permit.Holder, w.Priority, w.MaxWait = holder, priority, 0
	return w
}

// fillQueue enqueues up to 500 waiters, until one is refused.
func (f *adaptiveFixture) fillQueue(holder uint64, priority grpclimitv1.Priority) (waiters []*Waiter) {
	for w := f.newWaiter(holder, priority); len(waiters) < 500 && f.Enqueue(w, f.now); w = f.newWaiter(holder, priority) {
		waiters = append(waiters, w)
	}
	return waiters
}

// measureQueue returns the length and the MaxWait of one client's queue, and leaves it empty. It
// holds the only permit meanwhile.
func (f *adaptiveFixture) measureQueue() (length int, maxWait time.Duration) {
	held := Permit{Key: ownKey, Adaptive: f.limiter}
	shard := &f.shards[ownKey.shardIndex()]
	shard.addHeld(&held, f.permit.MaxInFlight)
	defer shard.addHeld(&held, -f.permit.MaxInFlight)
	waiters := f.fillQueue(1, normal)
	f.cancelWaiters(waiters)
	return len(waiters), waiters[0].MaxWait.Round(ms)
}

func (f *adaptiveFixture) cancelWaiters(waiters []*Waiter) {
	ctx, cancel := context.WithCancel(f.t.Context())
	cancel()
	for _, w := range waiters {
		f.endWait(ctx, w, func() time.Duration { return f.now })
	}
}

func (f *adaptiveFixture) assertQueue(what string, expectedLength int, expectedMaxWait time.Duration) {
	f.t.Helper()
	length, maxWait := f.measureQueue()
	assertEqual(f.t, "queue length "+what, length, expectedLength)
	assertEqual(f.t, "MaxWait "+what, maxWait, expectedMaxWait)
}

func TestAdaptiveQueue_Overflows_IsShortUntilCooldownCallsAndTimeHavePassed(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(_ *testing.T, f *adaptiveFixture) {
		f.assertQueue("with no measurements", 14, 28*time.Second)
		f.assertQueue("after an overflow at time zero", 2, 6*time.Second)
		f.runCalls(cooldownCalls, 1, 10*ms)
		f.assertQueue("after the cooldown", 14, 280*ms)
		f.runCalls(cooldownCalls-1, 1, 10*ms)
		f.assertQueue("one call before the end of the cooldown", 2, 60*ms)
	})
	runWithAdaptiveLimit(t, 1, func(_ *testing.T, f *adaptiveFixture) {
		f.runCalls(1000, 1, 1024*time.Microsecond)
		f.assertQueue("at 977 calls a second", 98, 200*ms)
		f.runCalls(244, 1, 1024*time.Microsecond)
		f.assertQueue("just before cooldownTime", 10, 30*ms)
		f.runCalls(245, 1, 1024*time.Microsecond)
		f.assertQueue("just after cooldownTime", 98, 200*ms)
	})
}

func TestAdaptiveQueue_SlowCalls_MaxWaitAndCooldownFollowLatency(t *testing.T) {
	runWithAdaptiveLimit(t, 100, func(t *testing.T, f *adaptiveFixture) {
		f.runCalls(20, 100, time.Second)
		length, _ := f.measureQueue()
		assertEqual(t, "queue length", length, 212)
		f.runCalls(1, 100, time.Second)
		f.assertQueue("one latency after an overflow", 2, time.Second)
		f.runCalls(3, 100, time.Second)
		length, _ = f.measureQueue()
		assertEqual(t, "queue length three latencies after an overflow", length, 212)
	})
}

func TestAdaptiveQueue_EachClass_CountsOnlyWaitersAheadOfIt(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
		acquire(t, &f.Permits, f.permit, 0)
		assertEqual(t, "LOW waiters", len(f.fillQueue(1, low)), 14)
		assertEqual(t, "NORMAL waiters", len(f.fillQueue(1, normal)), 14)
		// The heaviest client has tried 30 times, so another is light for 7 tries.
		assertEqual(t, "NORMAL waiters of a light client", len(f.fillQueue(2, normal)), 7)
		assertEqual(t, "LOW waiters of a light client", len(f.fillQueue(3, low)), 0)
		highWaiters := f.fillQueue(1, high)
		assertEqual(t, "HIGH waiters", len(highWaiters), 14)
		w := f.newWaiter(1, normal)
		w.HasWaited = true
		assertEqual(t, "a call that has waited is enqueued", f.Enqueue(w, f.now), true)
		f.cancelWaiters(highWaiters)
		assertEqual(t, "a light client is enqueued", f.Enqueue(f.newWaiter(4, normal), f.now), true)
		f.now += time.Minute
		assertEqual(t, "it is enqueued once the usage of others has decayed", f.Enqueue(f.newWaiter(4, normal), f.now), false)
	})
}

func TestAdaptiveQueue_WaiterTimesOut_StartsCooldownUnlessCancelled(t *testing.T) {
	for isCancelled, expectedLength := range map[bool]int{true: 14, false: 2} {
		runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
			acquire(t, &f.Permits, f.permit, 0)
			w := f.newWaiter(1, normal)
			f.Enqueue(w, 0)
			if isCancelled {
				f.cancelWaiters([]*Waiter{w})
			} else {
				assertEqual(t, "retries", f.Wait(t.Context(), w, getZeroTime), false)
			}
			assertEqual(t, "queue length", len(f.fillQueue(1, normal)), expectedLength)
		})
	}
}

func TestAdaptiveQueue_MaxWait_DependsOnPolicyElapsedTimeAndTimeout(t *testing.T) {
	for _, test := range []struct {
		hasBaseline                         bool
		maxWait, elapsed, timeout, expected time.Duration
	}{
		{false, 0, 0, 10 * time.Second, 5 * time.Second},
		{true, 0, 0, 100 * ms, 80 * ms},
		{true, 0, 0, 15 * ms, -5 * ms},
		{true, 0, 80 * ms, forever, 200 * ms},
		{true, time.Second, 80 * ms, forever, time.Second},
	} {
		runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
			if test.hasBaseline {
				f.runCalls(200, 1, 10*ms)
			}
			w := f.newWaiter(1, normal)
			w.MaxWait, w.Since, w.Timeout = test.maxWait, time.Now().Add(-test.elapsed), test.timeout
			assertEqual(t, "result of Enqueue", f.Enqueue(w, f.now), test.expected > 0)
			assertEqual(t, "MaxWait", w.MaxWait.Round(ms), test.expected)
		})
	}
}

func TestAdaptiveLimit_Surge_LimitsAndQueuesAllUntilProven(t *testing.T) {
	runWithAdaptiveLimit(t, overload.Unlimited, func(t *testing.T, f *adaptiveFixture) {
		f.runCalls(200, 1, 10*ms)
		assertEqual(t, "IsLimiting before the surge", f.limiter.IsLimiting(), false)
		permits := f.startSurge()
		assertEqual(t, "IsLimiting", f.limiter.IsLimiting(), true)
		held, limit := f.CountAdaptive(ownKey, f.limiter)
		assertEqual(t, "permits held", held, len(permits))
		assertEqual(t, "the limit is below that", limit < held, true)
		assertEqual(t, "limits in CountByLimit", len(f.CountByLimit()), 0)
		waiters := f.fillQueue(1, normal)
		assertEqual(t, "waiters", len(waiters), 500)
		assertEqual(t, "the first waiter is served above the limit", waiters[0].Permit.Held, false)

		f.now += time.Minute // no call ends, so the controller raises the limit by one
		assertEqual(t, "result of Check", f.Check([]Permit{f.permit}, f.now), false)
		assertEqual(t, "the first waiter has the new permit", waiters[0].Permit.Held, true)
	})
}

func TestAdaptiveLimit_InShadow_CountsCallsAboveLimit(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
		f.permit.Shadow = true
		acquire(t, &f.Permits, f.permit, 0)
		assertEqual(t, "Unavailable", acquire(t, &f.Permits, f.permit, 0).Unavailable, true)
		held, _ := f.CountAdaptive(ownKey, f.limiter)
		assertEqual(t, "permits held", held, 2)
		assertEqual(t, "Passive", f.limiter.controller.Passive, true)
	})
}

func TestTransfer_AdaptivePermit_EndsEachTimingOnceWithoutLearning(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
		for range 100 {
			from, to := acquire(t, &f.Permits, f.permit, f.now), f.permit
			f.now += time.Second
			f.Transfer(from, &to, f.now)
			f.Release(&to, f.now, overload.Succeeded) // Acquire has not started its timing
		}
		assertEqual(t, "finishedCount", f.limiter.finishedCount, 100)
		assertEqual(t, "outlook", f.limiter.controller.Outlook(f.permit.Method), overload.Outlook{})
	})
}

func TestYield_DependsOnIdleTimeAndCooldown(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
		// Yield reads the clock only if it yields, so the epoch sets how long that takes.
		yields := func(gap, duration time.Duration) bool {
			return f.limiter.Yield(f.now+gap, time.Now().Add(-f.now-gap-duration)) == f.now+gap+duration
		}
		f.runCalls(1, 1, time.Second)
		assertEqual(t, "yields after an idle gap", yields(maxBusyGap, ms), false)
		assertEqual(t, "yields after a short gap", yields(maxBusyGap-1, shortYield), true)
		assertEqual(t, "yields after a long yield", yields(0, shortYield-1), true)
		f.runCalls(1, 1, yieldCooldown)
		assertEqual(t, "yields during the cooldown", yields(0, ms), false)
		f.runCalls(1, 1, shortYield)
		assertEqual(t, "yields after the cooldown", yields(0, 1), true)
		f.limiter.isLimiting.Store(true)
		assertEqual(t, "yields during the cooldown while limiting", yields(0, ms), true)
		f.limiter.isLimiting.Store(false)
		assertEqual(t, "yields once a long yield has ended the cooldown", yields(0, ms), true)
	})
}

func TestAdaptiveQueue_UnprovenLimit_MaxWaitIsAtLeastTenLatencies(t *testing.T) {
	for latency, expected := range map[time.Duration]time.Duration{10 * ms: 200 * ms, 100 * ms: time.Second} {
		runWithAdaptiveLimit(t, overload.Unlimited, func(t *testing.T, f *adaptiveFixture) {
			f.runCalls(20, 20, latency)
			f.startSurge()
			w := f.newWaiter(1, normal)
			f.Enqueue(w, f.now)
			assertEqual(t, "MaxWait", w.MaxWait.Round(ms), expected)
		})
	}
}

func TestAdaptiveQueue_LimitIsFarBelowThroughput_MaxWaitIsFourLatencies(t *testing.T) {
	runWithAdaptiveLimit(t, 100, func(_ *testing.T, f *adaptiveFixture) {
		f.runCalls(20, 100, time.Second)
		f.permit.MaxInFlight = 1
		f.assertQueue("under a lowered MaxInFlight", 14, 4*time.Second)
	})
}

func TestRelease_ControllerStartsLimiting_PublishesThatAndEndsTiming(t *testing.T) {
	runWithAdaptiveLimit(t, overload.Unlimited, func(t *testing.T, f *adaptiveFixture) {
		for i := 0; i < 100 && !f.limiter.IsLimiting(); i++ {
			p := acquire(t, &f.Permits, f.permit, f.now)
			f.now += 10 * ms
			f.Release(p, f.now, overload.Expired)
			_, limit := f.CountAdaptive(ownKey, f.limiter)
			assertEqual(t, "IsLimiting", f.limiter.IsLimiting(), limit != overload.Unlimited)
			assertEqual(t, "isTimed", p.isTimed, false)
		}
		assertEqual(t, "IsLimiting at the end", f.limiter.IsLimiting(), true)
	})
}

func TestAdaptiveQueue_SlowCalls_UsageDecaysOverFourLatencies(t *testing.T) {
	runWithAdaptiveLimit(t, 1, func(t *testing.T, f *adaptiveFixture) {
		f.runCalls(100, 1, time.Minute)
		acquire(t, &f.Permits, f.permit, f.now)
		f.fillQueue(1, normal)
		f.now += time.Minute
		assertEqual(t, "a light client is enqueued", f.Enqueue(f.newWaiter(2, normal), f.now), true)
	})
}
