package regression_test

// A waiter for tokens is refused only if it cannot start in time, and does not spin.

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// It needs the real clock, since the lag of the queues is zero on a fake one.
func TestWaiterBehindReservation_PollsAtBoundedRate(t *testing.T) {
	var attemptCount atomic.Int64
	config := interceptor.ServerConfig{Quota: func(context.Context, string) *grpclimitv1.Quota {
		attemptCount.Add(1)
		return nil
	}}
	limiter := Build(t, config, ServerLimits("{name: tokens, rate: 100/h, unit: CUSTOM, max_wait: 3s}"))
	holder := requireGrant(alice, t, limiter, Unary, &message{})
	defer holder.Done(nil)
	RequireNoError(t, interceptor.Reserve(holder.Context(), "tokens", 100))
	attemptCount.Store(0)
	_, err := limiter.Admit(alice, Unary, &message{})
	Refusal(t, err)
	if count := attemptCount.Load(); count > 300 {
		t.Errorf("attempts of one waiter in 3 s: got %d, expected at most 300 (minPollInterval)", count)
	}
}

func TestChargeLeavesDebtDuringQueue_NewWaiterFitsMaxWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 100/s, unit: CUSTOM, max_wait: 15s}"))
		var grants []*interceptor.Grant
		for range 12 {
			grant := requireGrant(alice, t, limiter, Unary, &message{})
			defer grant.Done(nil)
			grants = append(grants, grant)
		}
		RequireNoError(t, interceptor.Charge(grants[0].Context(), "tokens", 100))
		var waiters sync.WaitGroup
		for _, grant := range grants[1:11] {
			waiters.Go(func() {
				Equal(t, "error of an earlier Reserve", interceptor.Reserve(grant.Context(), "tokens", 10), nil)
				Equal(t, "error of Charge", interceptor.Charge(grant.Context(), "tokens", 10), nil)
			})
			synctest.Wait()
		}
		time.Sleep(150 * time.Millisecond) // one waiter has been served
		RequireNoError(t, interceptor.Charge(grants[0].Context(), "tokens", 1000))
		time.Sleep(9850 * time.Millisecond) // the debt is paid, and 90 tokens are queued
		start := time.Now()
		err := interceptor.Reserve(grants[11].Context(), "tokens", 10)
		waiters.Wait()
		if err != nil {
			t.Errorf("got a refusal with retry delay %v, expected a start after 1.1s; the queue was empty after %v", Refusal(t, err).RetryAfter, time.Since(start))
		}
	})
}

func TestReloadLiftsLimitFromWaiters_NewCallIsNotRefusedByIt(t *testing.T) {
	for _, reloads := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			before := ServerLimits("{name: all, rate: 1/s, key: global, max_wait: 1m}, {name: own, rate: 5/h}")
			after := before + "\nmethods: {" + Other + ": {skip: [own]}}"
			if !reloads {
				before = after
			}
			limiter := NewLimiter(t, interceptor.ServerConfig{}, before)
			RequireNoError(t, limiter.Call(From("192.0.2.2"), Unary))
			for range 5 {
				startAdmission(alice, limiter.Server, Other)
			}
			limiter.Reload(after)
			synctest.Wait()
			Equal(t, fmt.Sprint("error of alice's first call under own, reloads=", reloads), limiter.Call(alice, Unary), nil)
			time.Sleep(time.Minute)
		})
	}
}

// runCalls starts callCount calls, one each interval, whose handlers sleep for duration.
func runCalls(t *testing.T, limiter *Limiter, callCount int, interval, duration time.Duration) (admittedCount int64) {
	var admitted atomic.Int64
	var group sync.WaitGroup
	for i := range callCount {
		group.Go(func() {
			err := limiter.Handle(alice, Unary, &message{}, func(context.Context) { admitted.Add(1); time.Sleep(duration) })
			if refusal, ok := interceptor.AsRefusal(err); ok {
				t.Logf("call %d: refused by %s, RetryAfter %v", i, refusal.Limit, refusal.RetryAfter)
			}
		})
		time.Sleep(interval)
		synctest.Wait()
	}
	group.Wait()
	return admitted.Load()
}

func TestPermitWaitersAcrossReplicas_RateHasCapacity_AllStart(t *testing.T) {
	for _, isDistributed := range []bool{false, true} {
		t.Run(fmt.Sprint("across_replicas=", isDistributed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(fmt.Sprintf(
					"{name: calls, rate: 2/s, burst: 3}, {name: permits, max_in_flight: 1, max_wait: 1m, across_replicas: %t}", isDistributed)))
				Equal(t, "admitted calls", runCalls(t, limiter, 10, 0, time.Second), 10)
			})
		})
	}
}

func TestSecondReserve_BehindWaiterForItsReservation_RetryDelayIsShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, max_wait: 5s}"))
		holder, waiter := requireGrant(alice, t, limiter, Unary, &message{}), requireGrant(alice, t, limiter, Unary, &message{})
		RequireNoError(t, interceptor.Reserve(holder.Context(), "tokens", 500))
		var group sync.WaitGroup
		group.Go(func() {
			_ = interceptor.Reserve(waiter.Context(), "tokens", 600)
			waiter.Done(nil)
		})
		synctest.Wait()
		err := interceptor.Reserve(holder.Context(), "tokens", 100)
		holder.Done(err)
		group.Wait()
		Equal(t, "balance", getBalance(t, limiter, "tokens", aliceLabel), 1000)
		if err != nil && Refusal(t, err).RetryAfter > time.Minute {
			t.Errorf("RetryAfter: got %v with nothing spent, expected about 1s or no refusal", Refusal(t, err).RetryAfter)
		}
	})
}

func TestWaiter_SlidingWindowFreesTokensBeforeItsTurn_Starts(t *testing.T) {
	for _, window := range []string{"CALENDAR", "SLIDING"} {
		t.Run(window, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
					"{name: own, rate: 10/m, window: "+window+"}, {name: all, rate: 6/m, burst: 8, key: global, max_wait: 1m}"))
				limiter.Expect(alice, 8, 8) // these leave the window by 64 s
				time.Sleep(50 * time.Second)
				limiter.Expect(alice, 1, 1)
				limiter.Expect(From("192.0.2.2"), 4, 4) // the global bucket is empty
				Equal(t, "admitted calls, due at 60, 70 and 80 s", runCalls(t, limiter, 3, 0, 0), 3)
			})
		})
	}
}

// The message waits 10 s for a limit with no max_wait. The other limit is never short by more than 100 ms.
func TestPacedMessage_OtherLimitIsBrieflyShort_IsNotRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
			`{name: bandwidth, rate: 100/s, unit: BYTES}, {name: chunks, rate: 10/s, burst: 1, unit: MESSAGES, key: global, max_wait: 5s}`))
		stream := requireGrant(alice, t, l.Server, bidiMethod, nil)
		defer stream.Done(nil)
		otherStream := requireGrant(From("192.0.2.2"), t, l.Server, bidiMethod, nil)
		defer otherStream.Done(nil)
		RequireNoError(t, stream.Received(sizedMessage(1000)))
		result := startTimed(func() error { return stream.Received(sizedMessage(100)) })
		advanceClock(5950 * time.Millisecond)
		RequireNoError(t, otherStream.Received(sizedMessage(1))) // the only other message
		advanceClock(10 * time.Second)
		if result.err != nil {
			t.Errorf("after %v: %v; expected admission after 10s", result.elapsed, result.err)
		}
	})
}

// The same for the opening of a stream that waits for its sender's debt.
func TestStreamWaitsForDebt_OtherLimitIsBrieflyShort_IsNotRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
			`{name: bandwidth, rate: 100/s, unit: BYTES}, {name: calls, rate: 10/s, burst: 1, key: global, max_wait: 5s}`))
		stream := requireGrant(alice, t, l.Server, bidiMethod, nil)
		RequireNoError(t, stream.Received(sizedMessage(1100)))
		stream.Done(nil)
		advanceClock(time.Second)
		result := startTimed(func() error {
			grant, err := l.Admit(alice, bidiMethod, nil)
			if err == nil {
				grant.Done(nil)
			}
			return err
		})
		advanceClock(5950 * time.Millisecond)
		RequireNoError(t, l.Call(From("192.0.2.2"), Unary))
		advanceClock(10 * time.Second)
		if result.err != nil {
			t.Errorf("after %v: %v; expected admission after 9s", result.elapsed, result.err)
		}
	})
}

func TestSecondReserveWaits_GoesBeforeWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(`{name: tokens, rate: 100/d, unit: CUSTOM, window: CALENDAR, max_wait: 30s}`))
		holder, shortCall := startCallWithReservation(t, limiter, 50), startCallWithReservation(t, limiter, 40)
		waiter := startTimed(func() error { return reserveAndCharge(limiter, 80) })
		advanceClock(time.Second)
		secondReserve := startTimed(func() error {
			defer holder.Done(nil)
			if err := interceptor.Reserve(holder.Context(), "tokens", 20); err != nil {
				return err
			}
			return interceptor.Charge(holder.Context(), "tokens", 10)
		})
		advanceClock(time.Second)
		shortCall.Done(nil) // 50 tokens are free from now on
		advanceClock(time.Minute)
		if secondReserve.err != nil || secondReserve.elapsed > 2*time.Second {
			t.Errorf("second Reserve of 20: error %v after %v, expected success after 1s", secondReserve.err, secondReserve.elapsed)
		}
		if waiter.err != nil {
			t.Errorf("Reserve of 80: error %v after %v, expected success after 2s", waiter.err, waiter.elapsed)
		}
	})
}

func TestWaiter_ReportsIgnoredQuotaOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := new(Events)
		l := NewLimiter(t, interceptor.ServerConfig{
			Observers: []interceptor.Observer{events},
			Quota:     func(context.Context, string) *grpclimitv1.Quota { return &grpclimitv1.Quota{Rate: "invalid"} },
		}, ServerLimits(`{name: rate, rate: 6/m, burst: 1, max_wait: 20s}`))
		RequireNoError(t, l.Call(alice, Unary))
		RequireNoError(t, l.Call(alice, Unary))
		Equal(t, "QuotaIgnored events of 2 calls", len(events.With(interceptor.QuotaIgnored)), 2)
	})
}

func TestRefusedMessageBehindWaiters_RetryDelayIsNotTooShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 100/s, burst: 1000, unit: BYTES, max_wait: 15s}"))
		var streams []*interceptor.Grant
		for range 3 {
			streams = append(streams, requireGrant(alice, t, limiter, bidiMethod, nil))
			defer streams[len(streams)-1].Done(nil)
		}
		RequireNoError(t, streams[0].Received(sizedMessage(1000)))
		waiter := startTimed(func() error { return streams[1].Received(sizedMessage(1000)) })
		retryDelay := Refusal(t, streams[2].Received(sizedMessage(1000))).RetryAfter
		advanceClock(retryDelay)
		t.Logf("the earlier waiter returned %v after %v", waiter.err, waiter.elapsed)
		if balance := getBalance(t, limiter, "bytes", aliceLabel); balance < 1000 {
			t.Errorf("after the retry delay of %v the balance is %d, expected 1000", retryDelay, balance)
		}
	})
}

// The control holds the permit for as long, but between two polls of the waiter.
func TestStreamWaitsForDebt_PermitIsBrieflyHeld_IsNotRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 100/s, unit: BYTES}, {name: capacity, max_in_flight: 1, key: global}"))
		sender := requireGrant(alice, t, limiter, bidiMethod, nil)
		RequireNoError(t, sender.Received(sizedMessage(1100)))
		sender.Done(nil)
		opening := startTimed(func() error {
			grant, err := limiter.Admit(alice, bidiMethod, nil)
			if err == nil {
				grant.Done(nil)
			}
			return err
		})
		advanceClock(2500 * time.Millisecond)
		if !isControl {
			advanceClock(450 * time.Millisecond)
		}
		other := requireGrant(From("192.0.2.2"), t, limiter, Unary, &message{})
		advanceClock(100 * time.Millisecond)
		other.Done(nil)
		advanceClock(time.Minute)
		if opening.err != nil {
			t.Errorf("the opening returned %v after %v, expected a start after 10s", opening.err, opening.elapsed)
		}
	})
}

// The control empties the second bucket between two polls of the waiter.
func TestPacedMessage_LimitWithoutWaitIsBrieflyShort_IsNotRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: messages, rate: 6/m, burst: 1, unit: MESSAGES}, {name: bytes, rate: 1000/s, unit: BYTES, key: global, max_wait: 0s}"))
		stream := requireGrant(alice, t, limiter, bidiMethod, nil)
		defer stream.Done(nil)
		RequireNoError(t, stream.Received(sizedMessage(100)))
		paced := startTimed(func() error { return stream.Received(sizedMessage(100)) })
		advanceClock(2500 * time.Millisecond)
		if !isControl {
			advanceClock(450 * time.Millisecond)
		}
		requireGrant(From("192.0.2.2"), t, limiter, Unary, sizedMessage(1000)).Done(nil)
		advanceClock(time.Minute)
		if paced.err != nil {
			t.Errorf("the message returned %v after %v, expected nil after 10s", paced.err, paced.elapsed)
		}
	})
}

// In the control, alice takes the global token herself, and so has used more of her window.
func TestUnusedCalendarWindowEndsDuringWait_CallIsQueued(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: minute, rate: 2/m, window: CALENDAR, max_wait: 10s}, {name: global, rate: 1/s, key: global, max_wait: 10s}"))
		time.Sleep(58500 * time.Millisecond)
		first := From("192.0.2.2")
		if isControl {
			first = alice
		}
		RequireNoError(t, limiter.Call(first, Unary))
		var results []*admissionResult
		for range 3 { // due at 59.5 s, 60.5 s and 61.5 s
			results = append(results, startAdmission(alice, limiter.Server, Unary))
		}
		advanceClock(11 * time.Second)
		for i, result := range results {
			if result.err != nil {
				t.Errorf("call %d: %v, with retry delay %v, expected a start within 3s", i, result.err, Refusal(t, result.err).RetryAfter)
			}
		}
	})
}

// The global limit starts a call every 3.5 s, so no span of 10 s has more than 3. The control has no window.
func TestSlidingWindowIsNeverExceededByQueue_CallIsQueued(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: global, rate: 2/7s, burst: 1, key: global, max_wait: 18s}"
		if !isControl {
			limits += ", {name: sliding, rate: 3/10s, window: SLIDING, max_wait: 18s}"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(limits))
		RequireNoError(t, limiter.Call(alice, Unary))
		RequireNoError(t, limiter.Call(alice, Unary))
		var results []*admissionResult
		for range 5 { // the last is due in 17.5 s
			results = append(results, startAdmission(alice, limiter.Server, Unary))
		}
		advanceClock(time.Minute)
		for i, result := range results {
			if result.err != nil {
				t.Errorf("call %d: %v, with retry delay %v, expected a start within 17.5s", i, result.err, Refusal(t, result.err).RetryAfter)
			}
		}
	})
}

// Alice's budget is spent while her calls wait for the global rate. Her refused calls take no token of that.
func TestHeadIsRefusedByOtherLimit_NextWaitersMoveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: all, rate: 1/s, key: global, max_wait: 30s}, "+hourlyBudget))
		running := requireGrant(alice, t, limiter, Unary, &message{})
		var results []*timedResult
		for range 20 {
			results = append(results, startTimedCall(alice, limiter))
		}
		next := startTimedCall(From("192.0.2.2"), limiter)
		RequireNoError(t, interceptor.Charge(running.Context(), "tokens", 1000))
		running.Done(nil)
		advanceClock(5500 * time.Millisecond)
		balance := getBalance(t, limiter, "all", "")
		ctx, cancel := context.WithTimeout(From("192.0.2.3"), 5*time.Second)
		defer cancel()
		newcomer := startTimedCall(ctx, limiter)
		advanceClock(time.Minute)
		Equal(t, "admitted calls of alice", countAdmitted(results), 0)
		if next.err != nil || next.elapsed > 2*time.Second {
			t.Errorf("waiter of another client: got %v after %v, expected admission within 2s", next.err, next.elapsed)
		}
		if newcomer.err != nil {
			t.Errorf("call at 5.5s, with a balance of %d and no call started since 0s: got %v, expected admission", balance, newcomer.err)
		}
	})
}

// The override has the numbers of the limit, so its end must change no result.
func TestOverrideEndsDuringQueue_CallThatFitsMaxWaitIsQueued(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policy := ServerLimits("{name: own, rate: 10/s, burst: 1, max_wait: 8s}")
		if !isControl {
			policy += formatOverride("own", "rate: 10/s, burst: 1", 5*time.Second)
		}
		limiter := Build(t, interceptor.ServerConfig{}, policy)
		var results []*timedResult
		for range 70 {
			results = append(results, startTimedCall(alice, limiter))
		}
		advanceClock(time.Minute)
		Equal(t, "admitted calls", countAdmitted(results), 70)
		if err := results[69].err; err != nil {
			t.Logf("retry delay of the last call: %v", Refusal(t, err).RetryAfter)
		}
	})
}

// startTimedCall starts a call that ends as soon as it is admitted.
func startTimedCall(ctx context.Context, limiter *interceptor.Server) *timedResult {
	return startTimed(func() error {
		grant, err := limiter.Admit(ctx, Unary, &message{})
		if err == nil {
			grant.Done(nil)
		}
		return err
	})
}

func countAdmitted(results []*timedResult) (count int) {
	for _, result := range results {
		if result.hasReturned && result.err == nil {
			count++
		}
	}
	return count
}

func TestShadowWindowWithMaxWait_ReportsCallsAboveItsCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := new(Events)
		limiter := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}},
			ServerLimits("{name: calls, rate: 10/m, window: SLIDING, max_wait: 61s, shadow: true}"))
		limiter.Expect(alice, 100, 100)
		Equal(t, "ShadowRefused events", len(events.With(interceptor.ShadowRefused)), 90)
	})
}

// The message needs both limits. Two other streams each need one, and take its token while the message waits for the other.
func TestMessageAlternatesBetweenPacedAndBoundedLimits_BoundedWaitEndsAtMaxWait(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		pacedMaxWait := ""
		if isControl {
			pacedMaxWait = ", max_wait: 5s"
		}
		limiter := Build(t, interceptor.ServerConfig{}, `
shared:
  - {name: bounded, rate: 1/4s, burst: 1, unit: MESSAGES, max_wait: 5s}
  - {name: paced, rate: 1/s, burst: 1, unit: MESSAGES`+pacedMaxWait+`}
methods:
  test.v1.Echo/Bidi: {use: [bounded, paced]}
  test.v1.Echo/Unary: {use: [bounded]}
  test.v1.Echo/Other: {use: [paced]}`)
		stream := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		defer stream.Done(nil)
		startAdmission(alice, limiter, Unary)
		result := startTimed(func() error { return stream.Received(&message{}) })
		var boundedWait time.Duration
		advanceClock(250 * time.Millisecond)
		for range 10 {
			advanceClock(3500 * time.Millisecond)
			startAdmission(alice, limiter, Other) // 250 ms before bounded has its token
			advanceClock(500 * time.Millisecond)
			if result.hasReturned {
				break
			}
			boundedWait += 3500 * time.Millisecond
			startAdmission(alice, limiter, Unary) // while the message waits for paced
			advanceClock(250 * time.Millisecond)
		}
		advanceClock(time.Minute)
		if result.elapsed > 15*time.Second {
			t.Errorf("Received returned %v after %v, of which at least %v were for a limit with max_wait: 5s", result.err, result.elapsed, boundedWait)
		}
	})
}

// The control is a unary call, which waits for the same bucket.
func TestStreamWaitsForDebtUnderMaxWait_RateIsShortAtItsTurn_WaitsForRate(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: bytes, rate: 100/s, burst: 100, unit: BYTES, max_wait: 10s}, {name: calls, rate: 2/s, burst: 1, key: global, max_wait: 1s}"))
		requireGrant(alice, t, limiter, Unary, sizedMessage(600)).Done(nil) // 5 s of debt
		advanceClock(time.Second)
		var request any
		if isControl {
			request = sizedMessage(1)
		}
		result := startTimed(func() error {
			grant, err := limiter.Admit(alice, "/test.Other/Method", request)
			if err == nil {
				grant.Done(nil)
			}
			return err
		})
		advanceClock(3900 * time.Millisecond)
		requireGrant(From("192.0.2.2"), t, limiter, Unary, &message{}).Done(nil)
		advanceClock(time.Minute)
		if result.err != nil {
			t.Errorf("the call failed after %v, expected it to start after 4.4s: %v", result.elapsed, result.err)
		}
	})
}

// The control uses the limiter's own registry in place of ServerConfig.Store.
func TestRateDropsOnConfiguredStore_CallThatFitsMaxWaitIsQueued(t *testing.T) {
	for _, cause := range []string{"override ends", "tier changes"} {
		t.Run(cause, func(t *testing.T) {
			runWithControl(t, func(t *testing.T, isControl bool) {
				tier := "pro"
				config := interceptor.ServerConfig{Tier: newTierFunction(&tier)}
				if !isControl {
					store, err := registry.New(registry.Config{})
					RequireNoError(t, err)
					defer store.Close()
					config.Store = store
				}
				policyText := ServerLimits("{name: calls, rate: 6/m, burst: 1, max_wait: 60s, tiers: {pro: {rate: 10/s, burst: 1}}}")
				if cause == "override ends" {
					tier = ""
					policyText += formatOverride("calls", "rate: 10/s, burst: 1", time.Second)
				}
				limiter := Build(t, config, policyText)
				call := func() error { return admitAndFinish(limiter, Unary, &message{}) }

				advanceClock(850 * time.Millisecond)
				RequireNoError(t, call())
				startTimed(call) // starts at 0.95 s, from the queue
				waiter := startTimed(call)
				advanceClock(150 * time.Millisecond)
				tier = ""
				startTimed(call) // the limiter sees the tier at this call
				advanceClock(4 * time.Second)
				Equal(t, "waiter has returned", waiter.hasReturned, false)

				result := startTimed(call) // two waiters are ahead at 6/m, so the wait is under 30 s
				advanceClock(time.Minute)
				RequireNoError(t, waiter.err)
				if result.err != nil {
					t.Errorf("refused after %v, expected admission within max_wait 60s: %v", result.elapsed, result.err)
				}
				t.Log("elapsed:", result.elapsed)
			})
		})
	}
}

// The control leaves out the Reserve. No handler charges the budget.
func TestCallsWaitForBudget_LaterReserveDoesNotOvertakeThem(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		refusedCount := 0
		for range 50 {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 100/m, unit: CUSTOM, window: SLIDING, max_wait: 90s}"))
			running := requireGrant(alice, t, limiter, Unary, &message{})
			RequireNoError(t, reserveAndCharge(limiter, 100))
			first, second := startAdmission(alice, limiter, Unary), startAdmission(alice, limiter, Unary)
			if !isControl {
				startTimed(func() error { return interceptor.Reserve(running.Context(), "tokens", 100) })
			}
			advanceClock(5 * time.Minute)
			running.Done(nil)
			RequireNoError(t, first.err)
			if second.err != nil {
				refusedCount++
			}
		}
		Equal(t, "runs of 50 in which the second waiter was refused", refusedCount, 0)
	})
}

func admitAndFinish(limiter *interceptor.Server, method string, request any) error {
	grant, err := limiter.Admit(alice, method, request)
	if err == nil {
		grant.Done(nil)
	}
	return err
}

// The control uses the limiter's own store.
func TestChargeLeavesDebtOnConfiguredStore_ReserveThatFitsMaxWaitIsQueued(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		var config interceptor.ServerConfig
		if !isControl {
			store, err := registry.New(registry.Config{})
			RequireNoError(t, err)
			defer store.Close()
			config.Store = store
		}
		limiter := Build(t, config, ServerLimits("{name: tokens, rate: 10/s, burst: 10, unit: CUSTOM, max_wait: 15s}"))
		var grants []*interceptor.Grant
		for range 22 {
			grant := requireGrant(alice, t, limiter, Unary, &message{})
			defer grant.Done(nil)
			grants = append(grants, grant)
		}
		startReserve := func(grant *interceptor.Grant) *timedResult {
			return startTimed(func() error {
				if err := interceptor.Reserve(grant.Context(), "tokens", 1); err != nil {
					return err
				}
				return interceptor.Charge(grant.Context(), "tokens", 1)
			})
		}
		RequireNoError(t, interceptor.Charge(grants[0].Context(), "tokens", 10))
		for _, grant := range grants[1:21] {
			startReserve(grant)
		}
		advanceClock(150 * time.Millisecond)
		RequireNoError(t, interceptor.Charge(grants[0].Context(), "tokens", 100))
		advanceClock(9 * time.Second)
		result := startReserve(grants[21])
		advanceClock(20 * time.Second)
		t.Log("wait of the last Reserve:", result.elapsed)
		Equal(t, "error of the last Reserve", result.err, nil)
	})
}
