package admission_test

// Waits for tokens, and the refusals that end them.

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

func TestMaxWaiters_WaitsEndInEachWay_CapacityIsReleased(t *testing.T) {
	for _, limit := range []string{
		"{name: limit, rate: 1/s, key: global, max_wait: 1m}",
		"{name: limit, max_in_flight: 1, key: global, max_wait: 1m}",
	} {
		runWithLimiter(t, admission.Config{MaxWaiters: 4}, limit, func(t *testing.T, f *fixture) {
			for range 3 {
				start := time.Now()
				assertRefused := func(ctx context.Context) {
					t.Helper()
					_, err := f.tryCall(ctx)
					Equal(t, "error", err, admission.ErrRefused)
					Equal(t, "wait", time.Since(start), 0)
				}
				f.startCall(alice, "first", time.Second)
				for _, ctx := range []context.Context{alice, withCancelAfter(alice, ms), alice} {
					f.startCall(ctx, "waiter", time.Second)
				}
				assertRefused(alice)
				f.startCall(bob, "waiter", time.Second)
				assertRefused(From("192.0.2.9"))
				Equal(t, "waiters", f.findLimit("limit").State.WaiterCount.Load(), 4)
				time.Sleep(time.Minute)
			}
		})
	}
}

func TestMaxWaiters_Reached_MessagesStillWaitAndReleaseNoCapacity(t *testing.T) {
	const limits = "{name: calls, rate: 1/m, max_wait: 1h}, {name: replies, rate: 1/s, unit: RESPONSE_MESSAGES}"
	runWithLimiter(t, admission.Config{MaxWaiters: 1}, limits, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		f.startCall(alice, "waiter", 0)
		for range 3 {
			f.requireAdmitted(call.Send(tenBytes))
		}
		Equal(t, "wait", f.Now().Round(ms), 2*time.Second)
		time.Sleep(time.Second)
		f.assertCall(alice, "calls 1m57s")
	})
}

func TestNew_InvalidConfig_Fails(t *testing.T) {
	_, err := admission.New(admission.Config{MaxWaiters: -1})
	RequireErrorContains(t, err, "MaxWaiters")
}

func TestWaiter_ReloadBetweenAttemptAndWait_TriesAgainAtOnce(t *testing.T) {
	for _, limits := range [][2]string{
		{"{name: calls, rate: 1/m, max_wait: 1h}", "{name: calls, rate: unlimited}"},
		{"{name: calls, rate: 9/s}, {name: permits, max_in_flight: 1, max_wait: 1h}", "{name: permits, max_in_flight: 2}"},
	} {
		runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limits[0], func(t *testing.T, f *fixture) {
			f.admit(alice)
			f.shared.afterApply = func(store.Op, []store.BucketRequest) error {
				f.shared.afterApply = nil
				f.reload(limits[1])
				return nil
			}
			f.assertCall(alice, "ok")
			Equal(t, "wait", f.Now(), 0)
		})
	}
}

func TestWaiter_ReloadAddsLimits_RetriesUnderAllOfThem(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/m, max_wait: 1h}", func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.startCall(alice, "waiter", time.Second)
		time.Sleep(100 * ms)
		limits := "{name: calls, rate: unlimited}"
		for i := range 8 {
			limits += fmt.Sprintf(", {name: permits%d, max_in_flight: 1}", i)
		}
		f.reload(limits)
		time.Sleep(ms)
		Equal(t, "free permits", f.getBalance("permits7"), 0)
		f.assertResults("waiter: ok at 100ms")
	})
}

func TestWaiter_TokensAreRefunded_StartsAtOnce(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: tokens, rate: 10/h, unit: CUSTOM, max_wait: 1h}", func(_ *testing.T, f *fixture) {
		call := f.admit(alice)
		f.requireAdmitted(reserve(call, "tokens", 10))
		f.startCall(alice, "waiter", 0)
		time.Sleep(30 * ms)
		call.Finish(nil)
		f.assertResults("waiter: ok at 30ms")
	})
}

func TestWaiter_PermitIsReleasedByAnotherLimiter_IsFoundByPolling(t *testing.T) {
	const limit = "{name: permits, max_in_flight: 1, across_replicas: true, max_wait: 1m}"
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limit, func(t *testing.T, f *fixture) {
		call, _, err := newLimiter(t, admission.Config{Store: f.shared}, ServerLimits(limit)).Admit(alice, Unary, nil, admission.Options{})
		RequireNoError(t, err)
		f.startCall(alice, "waiter", 0)
		time.Sleep(50 * ms)
		call.Finish(nil)
		f.assertResults("waiter: ok at 60ms")
	})
}

func TestWaiters_SlowStore_KeepUpWithRate(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: &sharedStore{latency: 20 * ms}}, "{name: calls, rate: 100/s, burst: 1, max_wait: 1m}", func(t *testing.T, f *fixture) {
		for range 200 {
			f.startCall(alice, "waiter", 0)
		}
		f.calls.Wait()
		if elapsed := f.Now(); elapsed < 1990*ms || elapsed > 2100*ms {
			t.Errorf("200 calls at 100/s took %v, expected 1.99s to 2.1s", elapsed)
		}
	})
}

// createLag sets the queues' lookahead to 100ms, by one wait of bob's.
func (f *fixture) createLag() {
	f.t.Helper()
	f.shared.latency = 50 * ms
	f.assertCall(bob, "ok")
	f.assertCall(bob, "ok")
	f.shared.latency = 0
	Equal(f.t, "lookahead", f.State().Queues.Lookahead(), 100*ms)
	time.Sleep(time.Minute - f.Now())
}

func TestAdmit_TokenIsDueWithinLookahead_TakesItAndSleepsUntilThen(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, "{name: calls, rate: 1/s, max_wait: 1m}", func(t *testing.T, f *fixture) {
		f.createLag()
		f.assertCall(alice, "ok")
		time.Sleep(920 * ms)
		f.startCall(withCancelAfter(alice, 20*ms), "cancelled", 0)
		Equal(t, "balance during the sleep", f.getBalance("calls"), -0.08)
		f.assertResults("cancelled: context canceled at 1m0.94s")
		f.takeEvents()
		f.startCall(alice, "next", 0)
		f.assertResults("next: ok at 1m1s")
		f.assertEvents("calls delayed 60ms, store_answered")

		f.reload("{name: calls, rate: 1/s, max_wait: 50ms}")
		time.Sleep(920 * ms)
		f.assertCall(alice, "calls 80ms")
		f.reload("{name: calls, rate: 1/s, window: SLIDING, max_wait: 1m}")
		f.assertCall(alice, "ok")
		time.Sleep(950 * ms)
		f.startCall(alice, "under a window", 0)
		Equal(t, "waiters for a window", f.findLimit("calls").State.WaiterCount.Load(), 1)
	})
}

func TestShadowLimit_WithMaxWait_ReportsWaitsAndDelaysNobody(t *testing.T) {
	const limits = "{name: calls, rate: 1/s, max_wait: 2s, shadow: true}, {name: permits, max_in_flight: 3, across_replicas: true, max_wait: 2s, shadow: true}"
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		for _, expected := range []string{
			"calls admitted, permits admitted", "calls admitted 1s, permits admitted", "calls admitted 2s, permits admitted",
			"calls shadow_refused 3s, permits shadow_refused 100ms",
		} {
			f.admit(alice)
			f.assertEvents(expected)
		}
		Equal(t, "wait", f.Now(), 0)
	})
}

func TestWaiter_QueueOfGlobalLimit_CountsTowardsClientsOwnLimit(t *testing.T) {
	const limits = "{name: own, rate: 1/m, burst: 3}, {name: all, rate: 1/s, key: global, max_wait: 1m}"
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		for i := range 4 {
			f.startCall(alice, fmt.Sprint("a", i), 0)
		}
		f.startCall(bob, "b", 0)
		f.assertResults("a0: ok at 0s", "a3: own 1m0s at 0s", "a1: ok at 1s", "a2: ok at 2s", "b: ok at 3s")
	})
}

func TestWaiter_OtherLimitIsShortWhenDue_WaitsAsLongAsForFirst(t *testing.T) {
	const limits = "{name: own, rate: 1/10s, max_wait: 11s}, {name: all, rate: 1/s, key: global}"
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		time.Sleep(2 * time.Second)
		f.startCall(alice, "waiter", 0)
		time.Sleep(7500 * ms)
		f.assertCall(bob, "ok")
		f.takeEvents()
		f.assertResults("waiter: ok at 10.5s")
		f.assertEvents("all delayed 8.5s, own delayed 8.5s")
	})
}

func TestWaiter_OverrideEnds_StartsAtThatMoment(t *testing.T) {
	for _, policyText := range []string{
		addOverrides("{name: limit, rate: 1000000/s, max_wait: 1m}", formatOverride("rate: 1/h", 2*time.Second)),
		addOverrides("{name: limit, max_in_flight: 9, max_wait: 1m}", formatOverride("max_in_flight: 1", 2*time.Second)),
	} {
		runWithLimiter(t, admission.Config{}, policyText, func(_ *testing.T, f *fixture) {
			f.admit(alice)
			time.Sleep(300 * ms)
			f.startCall(alice, "waiter", 0)
			f.assertResults("waiter: ok at 2s")
		})
	}
}

func TestClient_CostAboveBurst_WaitsForFullBucketAndLeavesDebt(t *testing.T) {
	config := admission.Config{Sources: resolver.Sources{Side: resolver.Client(5 * time.Second)}, Cost: func(context.Context, string, any) int { return 4 }}
	runWithLimiter(t, config, "{name: calls, rate: 1/s}", func(_ *testing.T, f *fixture) {
		f.startCall(alice, "first", 0)
		f.startCall(alice, "second", 0)
		f.startCall(alice, "no deadline", 0)
		f.startCall(f.withTimeout(alice, 9*time.Second), "deadline", 0)
		f.assertResults("first: ok at 0s", "no deadline: calls 8s at 0s", "second: ok at 4s", "deadline: ok at 8s")
	})
}

func TestRefusal_EachKindOfLimit_HasCostAndItsSource(t *testing.T) {
	for _, test := range []struct {
		limit          string
		functionCost   int
		expectedCost   int64
		expectedSource admission.CostSource
	}{
		{"rate: 3/h", 0, 2, admission.FromPolicy},
		{"rate: 3/h", 3, 3, admission.FromCostFunction},
		{"rate: 3/h", 4, 0, admission.FromCostFunction},
		{"rate: 1/h, unit: MESSAGES, max_wait: 0s", 3, 1, admission.FromPolicy},
		{"rate: 10/h, unit: BYTES, max_wait: 0s", 3, 0, admission.FromPolicy},
		{"max_in_flight: 1", 3, 0, admission.FromCostFunction},
	} {
		config := admission.Config{Cost: func(context.Context, string, any) int { return test.functionCost }}
		runWithLimiter(t, config, "server: {cost: 2, limits: [{name: other, rate: 99/s}, {name: limit, "+test.limit+"}]}", func(t *testing.T, f *fixture) {
			_, _, _ = f.Admit(alice, Unary, tenBytes, admission.Options{})
			refusal, err := f.tryCall(alice)
			Equal(t, fmt.Sprint("error of ", test), err, admission.ErrRefused)
			Equal(t, fmt.Sprint("cost of ", test), refusal.Cost, test.expectedCost)
			Equal(t, fmt.Sprint("source of ", test), refusal.CostSource, test.expectedSource)
		})
	}
}

func TestRefusal_SlowerLimitAllowsWait_NamesOtherWithLongerDelay(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: slow, rate: 1/m, max_wait: 1h}, {name: fast, rate: 1/s}", func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.takeEvents()
		f.assertCall(alice, "fast 1m0s")
		f.assertEvents("fast refused 1s")
	})
}

func TestRefusal_OverridesEndDuringDelay_HasDelayAndQuotaOfLaterPeriod(t *testing.T) {
	var manyBlocks []string
	for i := range 20 {
		manyBlocks = append(manyBlocks, formatOverride(fmt.Sprintf("rate: 1/h, burst: %d", 1+i%2), time.Duration(i+1)*time.Second))
	}
	const overrideDuration = 10 * time.Second
	for _, test := range []struct{ policyText, expected, expectedRate string }{
		{addOverrides("{name: limit, rate: 3/s}", formatOverride("rate: 0/s", overrideDuration)), "limit 10s", "0/s"},
		{addOverrides("{name: limit, rate: unlimited}", formatOverride("rate: 3/h", overrideDuration)), "limit 10s", "3/h"},
		{addOverrides("{name: limit, rate: 0/s}", formatOverride("rate: 3/h", overrideDuration)), "limit never", "0/s"},
		{addOverrides("{name: limit, rate: 1/s, burst: 3}", formatOverride("rate: 3/30s", overrideDuration)), "limit 12s", "3/30s"},
		{addOverrides("{name: first, rate: 3/m}, {name: limit, rate: 0/s}", formatOverride("rate: 99/s", overrideDuration)), "limit never", "0/s"},
		{addOverrides("{name: first, rate: 3/m}, {name: limit, rate: 0/s, shadow: true}", formatOverride("rate: 99/s", overrideDuration)), "first 1m0s", "3/m"},
		{addOverrides("{name: limit, rate: 3/s}", manyBlocks...), "limit 17s", "1/h"},
	} {
		runWithLimiter(t, admission.Config{Cost: func(context.Context, string, any) int { return 3 }}, test.policyText, func(t *testing.T, f *fixture) {
			_, _ = f.tryCall(alice)
			refusal, err := f.tryCall(alice)
			Equal(t, test.policyText, formatResult(refusal, err), test.expected)
			Equal(t, "rate of the refusal's quota", refusal.Quota.Rate, test.expectedRate)
		})
	}
}

func TestRefusal_OtherCallsHaveReserved_DelayIsShortIfTheirTokensMayHelp(t *testing.T) {
	for _, test := range []struct {
		store                                 store.Store
		reservedByOther, reservedByCall, need int
		expected                              string
	}{
		{nil, 4, 2, 4, "tokens 1s"},
		{nil, 4, 2, 5, "tokens 5m0s"},
		{new(sharedStore), 4, 2, 5, "tokens 1s"},
		{new(sharedStore), 0, 2, 1, "tokens 1m0s"},
	} {
		config := admission.Config{Store: test.store}
		runWithLimiter(t, config, "{name: tokens, rate: 1/m, burst: 10, unit: CUSTOM}", func(t *testing.T, f *fixture) {
			call, other := f.admit(alice), f.admit(alice)
			f.requireAdmitted(reserve(other, "tokens", test.reservedByOther))
			f.requireAdmitted(reserve(call, "tokens", test.reservedByCall))
			f.charge(f.admit(alice), 10-test.reservedByOther-test.reservedByCall)
			method, refusal, err := admission.Reserve(call, "tokens", test.need)
			Equal(t, fmt.Sprint("result of ", test), formatResult(refusal, err), test.expected)
			Equal(t, "source of the cost", refusal.CostSource, admission.FromHandler)
			Equal(t, "method", method, Unary)
		})
	}
}

func (f *fixture) assertWaiterCounts(expected string) {
	f.t.Helper()
	counts := map[string]int64{}
	for _, limit := range f.Plan().Limits {
		counts[limit.Name] = limit.State.WaiterCount.Load()
	}
	Equal(f.t, fmt.Sprint("waiters at ", f.Now()), fmt.Sprint(counts), "map["+expected+"]")
}

func TestWaiters_HeadFindsOtherLimitShort_MoveAtOnceForPermitsAndAtRateOfFirstForTokens(t *testing.T) {
	for other, expectedCounts := range map[string][]string{
		"max_in_flight: 1": {"first:0 other:3"},
		"rate: 1/m":        {"first:2 other:1", "first:1 other:2", "first:0 other:3"},
	} {
		const first = "{name: spare, rate: 99/s}, {name: first, rate: 1/s, max_wait: 1h}"
		runWithLimiter(t, admission.Config{}, first, func(_ *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			for range 3 {
				f.startCall(alice, "waiter", 0)
			}
			f.reload(first + ", {name: other, key: global, max_wait: 1h, " + other + "}")
			synctest.Wait()
			f.assertWaiterCounts("first:3 other:0 spare:0")
			time.Sleep(500 * ms)
			f.startCall(bob, "holder", time.Minute)
			for _, expected := range expectedCounts {
				time.Sleep(time.Second)
				f.assertWaiterCounts(expected + " spare:0")
			}
		})
	}
}

func TestWaiter_ReloadRemovesLimitOfItsQueue_LeavesThatQueue(t *testing.T) {
	const permits = "{name: permits, max_in_flight: 1, max_wait: 1h}"
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/m, max_wait: 1h}, "+permits, func(t *testing.T, f *fixture) {
		f.startCall(alice, "holder", time.Second)
		f.startCall(alice, "waiter", 0)
		count := &f.findLimit("calls").State.WaiterCount
		f.reload(permits)
		synctest.Wait()
		Equal(t, "waiters of the removed limit", count.Load(), 0)
	})
}

func TestWaiter_OwnLimitWillBeSlowerThanGlobalQueue_JoinsOwnQueue(t *testing.T) {
	const limits = "{name: own, rate: 1/m, burst: 3, max_wait: 1h}, {name: all, rate: 1/s, key: global, max_wait: 1m}"
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		for range 4 {
			f.startCall(alice, "waiter", 0)
		}
		f.assertWaiterCounts("all:2 own:1")
	})
}

func TestWaiter_OwnLimitRefillsBeforeItsTurnInGlobalQueue_IsNotRefusedByIt(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: own, rate: 1/s}, {name: all, rate: 1/m, key: global, max_wait: 1h}", func(_ *testing.T, f *fixture) {
		f.assertCall(bob, "ok")
		f.startCall(alice, "a1", 0)
		f.startCall(alice, "a2", 0)
		f.assertResults("a1: ok at 1m0s", "a2: ok at 2m0s")
	})
}

func TestWaiter_MovesToSecondLimit_MayWaitForLongerOfBothAndIsCountedByNewCalls(t *testing.T) {
	for _, maxWaits := range [][2]string{{"11s", "0s"}, {"9500ms", "1m"}} {
		limits := fmt.Sprintf("{name: own, rate: 1/10s, max_wait: %s}, {name: all, rate: 1/s, key: global, max_wait: %s}", maxWaits[0], maxWaits[1])
		runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			time.Sleep(time.Second)
			f.startCall(alice, "waiter", 0)
			time.Sleep(8900 * ms)
			f.assertCall(bob, "ok")
			time.Sleep(200 * ms)
			f.assertCall(f.withTimeout(From("192.0.2.9"), ms), "all 1.8s")
			f.assertResults("waiter: ok at 10.9s")
		})
	}
}

func TestWaiter_DueJustAfterMaxWait_StartsOnlyWithinRoundingGrace(t *testing.T) {
	for rate, expected := range map[string]string{"999/1000s": "waiter: ok at 1.001s", "99/100s": "waiter: calls 505.051ms at 500ms"} {
		runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/s, max_wait: 1s}", func(_ *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			f.startCall(alice, "waiter", 0)
			time.Sleep(500 * ms)
			f.reload("{name: calls, rate: " + rate + ", burst: 1, max_wait: 1s}")
			f.assertResults(expected)
		})
	}
}

func TestAdmit_TakesAheadFromSeveralBuckets_AsksWithinEachMaxWaitAndSleepsForLongest(t *testing.T) {
	const limits = "{name: calls, rate: 1/s, max_wait: 1m}, {name: brief, rate: 99/s, max_wait: 30ms}"
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limits, func(t *testing.T, f *fixture) {
		f.createLag()
		f.assertCall(alice, "ok")
		time.Sleep(920 * ms)
		f.startCall(alice, "early", 0)
		requests := *f.shared.lastRequests.Load()
		Equal(t, "MaxWait of each request", [2]time.Duration{requests[0].MaxWait, requests[1].MaxWait}, [2]time.Duration{100 * ms, 30 * ms})
		f.assertResults("early: ok at 1m1s")
	})
}

func TestWaiter_Retry_KeepsNothingOfEarlierAttempt(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, "{name: calls, rate: 1/m, max_wait: 1h}", func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.startCall(alice, "first", 0)
		f.reload("{name: all, rate: 1/m, key: global, max_wait: 1h}")
		f.assertResults("first: ok at 0s")
		Equal(t, "network prefix under a global limit", (*f.shared.lastRequests.Load())[0].NetworkPrefix, 0)
		f.startCall(alice, "second", 0)
		f.takeEvents()
		f.reload("{name: permits, max_in_flight: 1}")
		f.assertResults("second: ok at 0s")
		f.assertEvents("permits admitted")
	})
}

func TestWaiter_StoreFailsAtRetry_IsNotAbandoned(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, "{name: calls, rate: 1/s, max_wait: 1h}", func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.shared.afterApply = func(store.Op, []store.BucketRequest) error {
			if f.Now() == 0 {
				return nil
			}
			return store.ErrUnavailable
		}
		f.startCall(alice, "waiter", 0)
		f.takeEvents()
		f.assertResults("waiter: " + store.ErrUnavailable.Error() + " at 1s")
		f.assertEvents("store_answered")
	})
}

func TestAdmit_AnyNumberOfLimits_AsksAll(t *testing.T) {
	limits := "{name: last, rate: 1/s, key: global}"
	for i := range 9 {
		runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			f.assertCall(alice, "last 1s")
		})
		limits += fmt.Sprintf(", {name: limit%d, rate: 9/s}", i)
	}
}

func TestRefusal_BlockEndsBeforeBucketHasRefilled_HasDelayOfBucket(t *testing.T) {
	const limit = "{name: limit, rate: 1/m}"
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limit, func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		block := formatOverride("rate: 0/s", 10*time.Second)
		f.reload(addOverrides(limit, block))
		f.assertCall(alice, "limit 1m0s")
		f.reload(addOverrides("{name: blocked, rate: 0/s}, "+limit, block))
		checks := f.recordCosts(store.Check)
		f.assertCall(alice, "blocked never")
		Equal(t, "buckets checked for a call that can never pass", len(*checks), 0)
	})
}

func TestRefusal_OverrideEndsDuringDelay_CountsWaitersAndCapsCostAtBurst(t *testing.T) {
	policyText := addOverrides("{name: limit, rate: 1/s, max_wait: 11s}", formatOverride("rate: 1/100s", 10*time.Second))
	runWithLimiter(t, admission.Config{}, policyText, func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.startCall(alice, "waiter", 0)
		f.assertCall(alice, "limit 11.9s")
	})
	policyText = addOverrides("{name: limit, rate: 1/s, burst: 5, unit: BYTES, max_wait: 0s}", formatOverride("rate: 10/100s", 10*time.Second))
	runWithLimiter(t, admission.Config{}, policyText, func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.assertCall(alice, "limit 15s")
		time.Sleep(14 * time.Second)
		f.assertCall(alice, "limit 1s")
	})
}

func TestRefusal_ShortDelayIsOnlyEstimate_IsAtLeast100ms(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: tokens, rate: 100/s, unit: CUSTOM}", func(_ *testing.T, f *fixture) {
		f.requireAdmitted(reserve(f.admit(alice), "tokens", 100))
		f.assertCall(alice, "tokens 100ms")
	})
}

func TestAdmit_OneOfThreeShortLimitsAllowsNoWait_RefusesAtOnce(t *testing.T) {
	const limits = "{name: strict, rate: 1/s}, {name: middle, rate: 1/2s, max_wait: 1m}, {name: slowest, rate: 1/3s, max_wait: 1m}"
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.assertCall(alice, "strict 3s")
	})
}

func TestRefusal_OwnLimitIsShortBehindGlobalQueue_CountsThatQueueAfterOverride(t *testing.T) {
	const limits = "{name: limit, rate: 1/m, burst: 2}, {name: all, rate: 1/s, key: global, max_wait: 1m}"
	runWithLimiter(t, admission.Config{}, addOverrides(limits, formatOverride("rate: 1/2m, burst: 2", 10*time.Second)), func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.startCall(alice, "waiter", 0)
		f.assertCall(alice, "limit 1m5s")
	})
}

func TestRefusal_OtherLimitHasOverride_KeepsCostOfRefusingLimit(t *testing.T) {
	policyText := addOverrides("{name: calls, rate: 1/m}, {name: limit, rate: 99/s, unit: BYTES}", formatOverride("rate: 999/s", time.Second))
	runWithLimiter(t, admission.Config{}, policyText, func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		refusal, _ := f.tryCall(alice)
		Equal(t, "cost", refusal.Cost, 1)
	})
}

func TestClient_NoDeadline_TakesAheadOnlyWithinItsMaxWait(t *testing.T) {
	config := admission.Config{Store: new(sharedStore), Sources: resolver.Sources{Side: resolver.Client(30 * ms)}}
	runWithLimiter(t, config, "{name: calls, rate: 1/s}", func(t *testing.T, f *fixture) {
		f.shared.latency = 50 * ms
		for range 2 {
			f.assertCall(f.withTimeout(alice, time.Minute), "ok")
		}
		f.shared.latency = 0
		_, _ = f.tryCall(alice)
		Equal(t, "MaxWait of the request", (*f.shared.lastRequests.Load())[0].MaxWait, 30*ms)
	})
}
