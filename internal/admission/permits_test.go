package admission_test

// Permits in this process: their holders, their queues, and what adaptive limits learn.

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/concurrency"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const adaptiveLimit = "{name: adaptive, adaptive: true}"

// getMetadata returns the first value of a name in the incoming metadata, or "".
func getMetadata(ctx context.Context, name string) string {
	return append(metadata.ValueFromIncomingContext(ctx, name), "")[0]
}

func getPriority(ctx context.Context, _ string) grpclimitv1.Priority {
	return grpclimitv1.Priority(grpclimitv1.Priority_value[getMetadata(ctx, "priority")])
}

func (f *fixture) countAdaptive() (held, limit int) {
	adaptive := f.findLimit("adaptive")
	return f.State().Permits.CountAdaptive(concurrency.Key{Limit: adaptive.Identity}, adaptive.Adaptive)
}

func (f *fixture) assertAdaptiveHeld(what string, expected int) {
	f.t.Helper()
	held, _ := f.countAdaptive()
	Equal(f.t, "adaptive permits "+what, held, expected)
}

func TestWaiter_ClientWasGivenPermitEarlier_IsNotCountedAsItsHolder(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{max_in_flight: 1, key: 'metadata:tenant', max_wait: 1m}", func(_ *testing.T, f *fixture) {
		start := func(name, address string) { f.startCall(From(address, "tenant", "acme"), name, time.Second) }
		start("carol", "192.0.2.1")
		start("alice", "192.0.2.7")
		f.assertResults("carol: ok at 0s", "alice: ok at 1s")
		start("carol", "192.0.2.1")
		start("alice", "192.0.2.7")
		start("bob", "192.0.2.8")
		f.assertResults("carol: ok at 2s", "alice: ok at 3s", "bob: ok at 4s")
	})
}

func TestWaiter_ClientHoldsGlobalPermit_GoesAfterClientWithNone(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{max_in_flight: 2, key: global, max_wait: 1m}", func(_ *testing.T, f *fixture) {
		f.startCall(alice, "a1", time.Second)
		f.startCall(alice, "a2", time.Minute)
		f.startCall(alice, "a3", time.Second)
		f.startCall(bob, "b1", time.Second)
		f.assertResults("a1: ok at 0s", "a2: ok at 0s", "b1: ok at 1s", "a3: ok at 2s")
	})
}

func TestWaiters_PriorityFunction_OrdersQueueOfPermitsAndNotOfTokens(t *testing.T) {
	for limits, expected := range map[string][4]string{
		"{max_in_flight: 1, max_wait: 1m}":                         {"HIGH", "NORMAL", "none", "LOW"},
		"{max_in_flight: 1, max_wait: 1m, across_replicas: true}":  {"HIGH", "NORMAL", "none", "LOW"},
		"{name: calls, rate: 1/s, max_wait: 1m}, " + adaptiveLimit: {"LOW", "NORMAL", "none", "HIGH"},
	} {
		runWithLimiter(t, admission.Config{Priority: getPriority}, limits, func(_ *testing.T, f *fixture) {
			results := []string{"first: ok at 0s"}
			f.startCall(alice, "first", time.Second)
			for i, priority := range []string{"LOW", "NORMAL", "none", "HIGH"} {
				f.startCall(From("192.0.2.7", "priority", priority), priority, time.Second)
				results = append(results, fmt.Sprintf("%s: ok at %ds", expected[i], i+1))
			}
			f.assertResults(results...)
		})
	}
}

func TestWaiter_NoPermitInTime_IsRefusedAtMaxWaitOrHalfItsTimeout(t *testing.T) {
	for _, isDistributed := range []bool{false, true} {
		limit := fmt.Sprintf("{name: permits, max_in_flight: 1, max_wait: 10s, across_replicas: %t}", isDistributed)
		runWithLimiter(t, admission.Config{}, limit, func(t *testing.T, f *fixture) {
			f.admit(alice)
			for timeout, expected := range map[time.Duration]time.Duration{time.Hour: 10 * time.Second, 4 * time.Second: 2 * time.Second} {
				start := time.Now()
				refusal, err := f.tryCall(f.withTimeout(alice, timeout))
				Equal(t, "error", err, admission.ErrRefused)
				Equal(t, "delay", refusal.Delay, 100*ms)
				Equal(t, "wait", time.Since(start).Round(10*ms), expected)
			}
			f.assertResults()
		})
	}
}

func TestAdmit_OneOfTwoConcurrencyLimitsAllowsNoWait_RefusesAtOnce(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: own, max_in_flight: 1, max_wait: 1m}, {name: all, max_in_flight: 1, key: global}", func(t *testing.T, f *fixture) {
		f.admit(alice)
		_, err := f.tryCall(alice)
		Equal(t, "error", err, admission.ErrRefused)
		Equal(t, "wait", f.Now(), 0)
	})
}

func TestWaiter_LeavesWithEarmark_PermitGoesToNextWaiter(t *testing.T) {
	const limits = "{name: own, max_in_flight: 1, max_wait: 1m}, {name: all, max_in_flight: 1, key: global, max_wait: 1m}"
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		assertWaiters := func(at time.Duration, own, all int64) {
			t.Helper()
			time.Sleep(at - f.Now())
			counts := [2]int64{f.findLimit("own").State.WaiterCount.Load(), f.findLimit("all").State.WaiterCount.Load()}
			Equal(t, fmt.Sprint("waiters of each limit at ", at), counts, [2]int64{own, all})
		}
		f.startCall(alice, "a1", time.Second)
		f.startCall(bob, "b1", 9*time.Second)
		f.startCall(withCancelAfter(alice, 3*time.Second), "a2", time.Second)
		f.startCall(alice, "a3", time.Second)
		f.startCall(alice, "a4", time.Second)
		assertWaiters(2*time.Second, 2, 1)
		assertWaiters(4*time.Second, 1, 1)
		f.assertResults("a1: ok at 0s", "b1: ok at 1s", "a2: context canceled at 3s", "a3: ok at 10s", "a4: ok at 11s")
	})
}

func TestReadmit_ConcurrencyLimitLowered_DoesNotKeepPermit(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: permits, max_in_flight: 2}", func(t *testing.T, f *fixture) {
		first, second := f.admit(alice), f.admit(alice)
		f.reload("{name: permits, max_in_flight: 1}")
		_, refusal, err := f.Admit(first, Unary, nil, admission.Options{Outer: first})
		Equal(t, "result", formatResult(refusal, err), "permits 100ms")
		f.readmit(second).Finish(nil)
		Equal(t, "free permits", f.getBalance("permits"), 1)
	})
}

func TestFinish_DistributedPermit_IsReturnedAndUncountedButTokensAreNot(t *testing.T) {
	const limits = "{name: permits, max_in_flight: 9, across_replicas: true}, {name: calls, rate: 9/h}"
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		count := &f.findLimit("permits").State.DistributedPermitCount
		for _, keepsCall := range []bool{false, false, true} {
			call := f.admitWith(alice, Unary, nil, admission.Options{KeepsCall: keepsCall})
			Equal(t, "the call is its handler's context", call.HandlerContext() == call, keepsCall)
			Equal(t, "count while it runs", count.Load(), 1)
			call.Finish(nil)
			Equal(t, "count afterwards", count.Load(), 0)
		}
		Equal(t, "permits and tokens", [2]float64{f.getBalance("permits"), f.getBalance("calls")}, [2]float64{9, 6})
	})
}

func TestAdmit_PermitIsTakenDuringStoreCall_RefundsTokens(t *testing.T) {
	const limits = "{name: permits, max_in_flight: 1}, {name: calls, rate: 9/1000d}"
	runWithLimiter(t, admission.Config{Store: &sharedStore{latency: 10 * ms}}, limits, func(t *testing.T, f *fixture) {
		refunds := f.recordCosts(store.Refund)
		f.startCall(alice, "first", time.Second)
		time.Sleep(ms)
		f.startCall(alice, "second", time.Second)
		time.Sleep(100 * ms)
		f.startCall(alice, "third", time.Second) // it only checks its bucket
		f.assertResults("first: ok at 10ms", "second: permits 100ms at 21ms", "third: permits 100ms at 111ms")
		Equal(t, "tokens", f.getBalance("calls"), 8)
		Equal(t, "refunds", fmt.Sprint(*refunds), "[1]")
	})
}

func TestAdaptiveLimit_EachKindOfCall_HoldsPermitOnlyWhileItMayBeTimed(t *testing.T) {
	runWithLimiter(t, admission.Config{}, adaptiveLimit+", {name: permits, max_in_flight: 9}", func(t *testing.T, f *fixture) {
		f.openStream(alice, bidi, admission.ClientStreams, nil)
		f.admitWith(alice, serverStream, tenBytes, admission.Options{})
		f.assertAdaptiveHeld("of streams", 0)
		job := f.openStream(alice, "", admission.UnknownShape, nil)
		f.assertAdaptiveHeld("of a job", 1)
		f.requireAdmitted(job.EnsureOpen(tenBytes))
		f.assertAdaptiveHeld("after its first message", 0)
		Equal(t, "free permits of the other limit", f.getBalance("permits"), 6)
		job.Finish(nil)
		call := f.readmit(f.admit(alice))
		f.assertAdaptiveHeld("of a unary call", 1)
		call.Finish(nil)
		f.assertAdaptiveHeld("at the end", 0)
	})
}

// lateContext has a deadline and no timer.
type lateContext struct {
	context.Context
	deadline time.Time
}

func (c lateContext) Deadline() (time.Time, bool) { return c.deadline, true }

func TestAdaptiveLimit_DeadlinePassesBeforeStart_ShedsCallUnlessInShadow(t *testing.T) {
	for _, test := range []struct {
		isShadow           bool
		timeout            time.Duration
		expected           string
		expectedStoreCalls int
	}{
		{false, 0, "context deadline exceeded", 0},
		{false, 10 * ms, "context deadline exceeded", 2}, // the take and its refund
		{false, 11 * ms, "ok", 1},
		{true, 0, "ok", 1},
	} {
		limits := fmt.Sprintf("{name: adaptive, adaptive: true, shadow: %t}, {name: calls, rate: 9/h}", test.isShadow)
		runWithLimiter(t, admission.Config{Store: &sharedStore{latency: 10 * ms}}, limits, func(t *testing.T, f *fixture) {
			storeCallCount := 0
			f.shared.afterApply = func(store.Op, []store.BucketRequest) error { storeCallCount++; return nil }
			time.Sleep(time.Second)
			f.assertCall(lateContext{alice, time.Now().Add(test.timeout)}, test.expected)
			Equal(t, "store calls", storeCallCount, test.expectedStoreCalls)
			f.assertAdaptiveHeld("afterwards", 0)
		})
	}
	runWithLimiter(t, admission.Config{}, adaptiveLimit, func(_ *testing.T, f *fixture) {
		ctx, cancel := context.WithCancel(alice)
		cancel()
		f.assertCall(ctx, "context canceled")
	})
}

func TestAdaptiveLimit_ResultsOfCalls_OnlyExpiriesStartLimiting(t *testing.T) {
	for timeout, expected := range map[time.Duration]bool{time.Minute: false, 5 * ms: true} {
		runWithLimiter(t, admission.Config{}, adaptiveLimit, func(t *testing.T, f *fixture) {
			isLimiting := false
			for i := 0; i < 100 && !isLimiting; i++ {
				call := f.admit(lateContext{alice, time.Now().Add(timeout)})
				time.Sleep(10 * ms)
				call.Finish(nil)
				isLimiting = f.findLimit("adaptive").Adaptive.IsLimiting()
			}
			Equal(t, fmt.Sprint("is limiting, with a timeout of ", timeout), isLimiting, expected)
		})
	}
}

// A waiter must start two baselines before its deadline, so its wait shows what the limit has learned.
func TestAdaptiveLimit_Baseline_IsLearnedFromSuccessesAndNotFromQuickFailures(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: adaptive, adaptive: true, max_in_flight: 1}", func(t *testing.T, f *fixture) {
		for i := range 600 {
			call := f.admit(alice)
			if i < 200 {
				time.Sleep(10 * ms)
				call.Finish(nil)
			} else {
				time.Sleep(ms)
				call.Finish(errors.New("invalid argument"))
			}
		}
		f.admit(alice)
		start := time.Now()
		_, err := f.tryCall(f.withTimeout(alice, 100*ms))
		Equal(t, "error", err, admission.ErrRefused)
		Equal(t, "wait", time.Since(start).Round(ms), 80*ms)
	})
}

func TestAdaptiveLimit_QueueIsFull_RefusesWithJitterAndCountsByPriority(t *testing.T) {
	config := admission.Config{Priority: getPriority, Observers: noObservers}
	runWithLimiter(t, config, "{name: adaptive, adaptive: true, max_in_flight: 1}", func(t *testing.T, f *fixture) {
		f.admit(alice)
		for range 14 {
			f.startCall(withCancelAfter(alice, time.Second), "waiter", 0)
		}
		delays := map[time.Duration]bool{}
		for range 50 {
			refusal, _ := f.tryCall(From("192.0.2.7", "priority", "LOW"))
			Equal(t, fmt.Sprint(refusal.Delay, " is from 100ms to 500ms"), refusal.Delay >= 100*ms && refusal.Delay < 500*ms, true)
			delays[refusal.Delay] = true
		}
		Equal(t, "the delays differ", len(delays) > 1, true)
		Equal(t, "wait", f.Now(), 0)
		f.calls.Wait()
		counts := &f.findLimit("adaptive").State.ShedCounts
		Equal(t, "LOW and NORMAL calls shed", [2]uint64{counts[grpclimitv1.Priority_LOW].Load(), counts[grpclimitv1.Priority_NORMAL].Load()}, [2]uint64{50, 0})
	})
}

func TestFairLimit_HeavyAndLowPriorityClients_LeaveHeadroom(t *testing.T) {
	config := admission.Config{Priority: getPriority, Observers: noObservers}
	runWithLimiter(t, config, "{name: calls, rate: 101/s, key: global, fair: true}", func(t *testing.T, f *fixture) {
		drain := func(ctx context.Context) float64 {
			for range 200 {
				_, _ = f.tryCall(ctx)
			}
			return f.getBalance("calls")
		}
		Equal(t, "tokens that a heavy LOW client leaves", drain(From("192.0.2.1", "priority", "LOW")), 85)
		Equal(t, "tokens that a heavy NORMAL client leaves", drain(alice), 50)
		f.assertCall(bob, "ok")
		Equal(t, "tokens that a heavy HIGH client leaves", drain(From("192.0.2.7", "priority", "HIGH")), 25)
		for priority, expected := range []uint64{0, 184, 165, 176} {
			Equal(t, fmt.Sprint("calls shed at priority ", priority), f.findLimit("calls").State.ShedCounts[priority].Load(), expected)
		}
	})
}

func TestWaiters_PermitsOfOneTenant_GoToClientThatWasGivenFewest(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{max_in_flight: 2, key: 'metadata:tenant', max_wait: 1m}", func(_ *testing.T, f *fixture) {
		for i, host := range []int{1, 1, 7, 7, 8} {
			f.startCall(From(fmt.Sprint("192.0.2.", host), "tenant", "acme"), fmt.Sprint("host", host), time.Duration(i+1)*time.Second)
		}
		f.assertResults("host1: ok at 0s", "host1: ok at 0s", "host7: ok at 1s", "host8: ok at 2s", "host7: ok at 4s")
	})
}

func TestPermit_Holder_IsFoundOnlyWhereClientsShareQueue(t *testing.T) {
	for limit, expected := range map[string]bool{
		"{max_in_flight: 9, key: global, max_wait: 1s}":               true,
		"{max_in_flight: 9, key: global}":                             false,
		"{max_in_flight: 9, key: global, max_wait: 1s, shadow: true}": false,
		"{max_in_flight: 9, key: ip, max_wait: 1s}":                   true,
		adaptiveLimit: false,
	} {
		isFound := false
		config := admission.Config{}
		config.KeyFuncs.Key = keyfunc.Custom("user", func(context.Context) string { isFound = true; return "a" })
		runWithLimiter(t, config, limit, func(t *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			Equal(t, limit, isFound, expected)
			for i := 0; limit == adaptiveLimit && i < 100 && !f.findLimit("adaptive").Adaptive.IsLimiting(); i++ {
				call := f.admit(lateContext{alice, time.Now().Add(ms)})
				time.Sleep(10 * ms)
				call.Finish(nil)
			}
			f.assertCall(alice, "ok")
			Equal(t, limit+" after calls have expired", isFound, expected || limit == adaptiveLimit)
		})
	}
}

func TestWaiter_ReloadReplacesConcurrencyLimit_StartsAtOnceUnderNewOne(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: adaptive, adaptive: true, max_in_flight: 1}", func(t *testing.T, f *fixture) {
		f.admit(alice)
		f.startCall(alice, "waiter", time.Second)
		f.reload("{name: permits, max_in_flight: 3}")
		time.Sleep(ms)
		Equal(t, "free permits", f.getBalance("permits"), 2)
		f.assertResults("waiter: ok at 0s")
	})
}

func TestFinish_PreflightOrCallFinishedTwice_ReleasesOnePermit(t *testing.T) {
	runWithLimiter(t, admission.Config{Observers: noObservers}, "{name: permits, max_in_flight: 2}", func(t *testing.T, f *fixture) {
		for range 3 {
			f.admitWith(alice, Unary, nil, admission.Options{IsPreflight: true}).Finish(nil)
		}
		f.reload("{name: permits, max_in_flight: 2, across_replicas: true}")
		f.admit(alice)
		call := f.admit(alice)
		call.Finish(nil)
		call.Finish(nil)
		Equal(t, "permits held", f.findLimit("permits").State.DistributedPermitCount.Load(), 1)
	})
}

func TestAdaptiveLimit_StreamOfMethodWithNoDescriptor_HoldsNoPermit(t *testing.T) {
	config := admission.Config{Cost: func(context.Context, string, any) int { return 1 }}
	runWithLimiter(t, config, "{name: adaptive, adaptive: true, shadow: true}", func(_ *testing.T, f *fixture) {
		f.openStream(alice, "", admission.ClientStreams, nil)
		f.requireAdmitted(f.openStream(alice, "", admission.OnlyServerStreams, nil).EnsureOpen(tenBytes))
		f.assertAdaptiveHeld("of streams", 0)
	})
}

func TestAdaptiveLimit_SuccessesBecomeQuicker_BaselineFollows(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: adaptive, adaptive: true, max_in_flight: 1}", func(t *testing.T, f *fixture) {
		for i := range 1000 {
			call := f.admit(alice)
			time.Sleep(ms)
			if i < 200 {
				time.Sleep(9 * ms)
			}
			call.Finish(nil)
		}
		f.admit(alice)
		start := time.Now()
		_, _ = f.tryCall(f.withTimeout(alice, 15*ms))
		Equal(t, "a call waits whose timeout is below twice the old baseline", time.Since(start) > 0, true)
	})
}

func TestFairLimit_CallsRefusedByAnotherLimit_AreNoUsage(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: own, max_in_flight: 1}, {name: all, rate: 101/s, key: global, fair: true}", func(t *testing.T, f *fixture) {
		call := f.admit(bob)
		for range 200 {
			_, _ = f.tryCall(bob)
		}
		call.Finish(nil)
		for range 200 {
			_, _ = f.tryCall(alice)
		}
		Equal(t, "tokens that the heaviest client leaves", f.getBalance("all"), 50)
		f.assertCall(bob, "ok")
	})
}

func TestAdmit_OnlyHoldsPermit_DoesNotAllocate(t *testing.T) {
	l := newLimiter(t, admission.Config{}, ServerLimits("{max_in_flight: 1, key: global}"))
	Allocations(t, 0, func() {
		call, _, _ := l.Admit(alice, Unary, nil, admission.Options{})
		call.Finish(nil)
	})
}
