package regression_test

// What is left of a reservation goes back, unless its bucket has refilled it.

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestChargeUnderBlockingOverrideWithoutUntil_UsesTier(t *testing.T) {
	for name, duration := range map[string]time.Duration{"no_until": 0, "control_until": 24 * time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				policy := ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/h, tiers: {pro: {rate: 10000/h}}}")
				limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, policy)
				grant := requireGrant(alice, t, limiter.Server, Unary, &message{})
				time.Sleep(time.Second)
				limiter.Reload(policy + formatOverride("tokens", "rate: 0/s", duration))
				time.Sleep(time.Second)
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 9000))
				grant.Done(nil)
				time.Sleep(time.Minute)
				limiter.Reload(policy)
				time.Sleep(2 * time.Hour)
				if err := reserveAndCharge(limiter.Server, 5000); err != nil {
					t.Errorf("Reserve(5000) after 2h idle under 10000/h: %v; balance is %d, expected 10000", err, getBalance(t, limiter.Server, "tokens", aliceLabel))
				}
			})
		})
	}
}

func TestBucketRefilledDuringReservation_NothingIsRefunded(t *testing.T) {
	for _, cause := range []string{"earlier_refund", "lowered_burst"} {
		t.Run(cause, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, unit: CUSTOM, rate: 1000/m}"))
				var grant *interceptor.Grant
				burst, idleTime := 1000, 31*time.Second
				if cause == "earlier_refund" {
					first := startCallWithReservation(t, limiter.Server, 500)
					grant = startCallWithReservation(t, limiter.Server, 500)
					first.Done(nil)
				} else {
					grant = startCallWithReservation(t, limiter.Server, 900)
					limiter.Reload(ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/m}"))
					burst, idleTime = 100, 2*time.Minute
				}
				time.Sleep(idleTime)
				Equal(t, "balance before the refund", getBalance(t, limiter.Server, "tokens", aliceLabel), burst)
				RequireNoError(t, reserveAndCharge(limiter.Server, burst))
				grant.Done(nil)
				Equal(t, "balance at the instant when the whole burst was used", getBalance(t, limiter.Server, "tokens", aliceLabel), 0)
			})
		})
	}
}

func TestPermanentOverrideIsRemovedDuringReservation_UnusedTokensAreRefunded(t *testing.T) {
	for name, duration := range map[string]time.Duration{"no_until": 0, "control_until": 24 * time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				policy := ServerLimits("{name: tokens, unit: CUSTOM, rate: 1000/m, tiers: {trial: {rate: 1000/d}}}")
				config := interceptor.ServerConfig{Tier: func(context.Context) string { return "trial" }}
				limiter := NewLimiter(t, config, policy+formatOverride("tokens", "rate: 2000/d", duration))
				grant := startCallWithReservation(t, limiter.Server, 900)
				time.Sleep(time.Second)
				limiter.Reload(policy)
				time.Sleep(time.Minute)
				grant.Done(nil)
				if err := reserveAndCharge(limiter.Server, 999); err != nil {
					t.Errorf("Reserve(999) after no token was used: %v; balance is %d, expected 1000", err, getBalance(t, limiter.Server, "tokens", aliceLabel))
				}
			})
		})
	}
}

func TestEarlierReservationIsCancelled_LaterRefundKeepsBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 10/s, burst: 1000, unit: CUSTOM}"))
		first, second := startCallWithReservation(t, limiter, 500), startCallWithReservation(t, limiter, 500)
		first.Done(nil)
		time.Sleep(50 * time.Second)
		usedTokens := 0
		for reserveAndCharge(limiter, 100) == nil {
			usedTokens += 100
		}
		second.Done(nil)
		for reserveAndCharge(limiter, 100) == nil {
			usedTokens += 100
		}
		Equal(t, "tokens reserved and charged at one instant under a burst of 1000", usedTokens, 1000)
	})
}

func TestAnotherCallSpendsAfterReservation_UnusedTokensAreRefunded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 10/s, burst: 1000, unit: CUSTOM}"))
		unused := startCallWithReservation(t, limiter, 500)
		RequireNoError(t, reserveAndCharge(limiter, 500))
		time.Sleep(50 * time.Second)
		unused.Done(nil)
		Equal(t, "balance 50 s after 500 tokens were used", getBalance(t, limiter, "tokens", aliceLabel), 1000)
	})
}

func TestTierRaisedDuringReservation_UnusedTokensAreRefunded(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := "free"
		policy := ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, tiers: {pro: {rate: 1000/m}}}")
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)}, policy)
		grant := startCallWithReservation(t, limiter.Server, 900)
		time.Sleep(time.Minute)
		if isControl { // the same change of numbers, by a reload
			limiter.Reload(ServerLimits("{name: tokens, rate: 1000/m, unit: CUSTOM}"))
		} else {
			tier = "pro"
		}
		limiter.Expect(alice, 1, 1)
		grant.Done(nil)
		Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 1000)
	})
}

// The control spends only the new burst before the reload, so it has no carryover.
func TestCancelRefilledReservationWithCarryover_KeepsBound(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/m, burst: 1000}"))
		initialUsage := 1000
		if isControl {
			initialUsage = 100
		}
		RequireNoError(t, reserveAndCharge(limiter.Server, initialUsage))
		limiter.Reload(ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/m, burst: 100}"))
		time.Sleep(61 * time.Second)
		var grants []*interceptor.Grant
		for range 4 {
			grants = append(grants, startCallWithReservation(t, limiter.Server, 100))
			time.Sleep(61 * time.Second)
		}
		usedTokens := 0
		for _, grant := range append(grants, nil) {
			if reserveAndCharge(limiter.Server, 100) == nil {
				usedTokens += 100
			}
			if grant != nil {
				grant.Done(nil)
			}
		}
		Equal(t, "tokens reserved and charged at one instant under burst 100", usedTokens, 100)
	})
}

// The control ends the call before the carryover expires.
func TestCancelAfterCarryoverExpired_RefundsReservation(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, unit: CUSTOM, rate: 1000/m}"))
		grant := startCallWithReservation(t, limiter.Server, 500)
		limiter.Reload(ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/h}"))
		if isControl {
			time.Sleep(29 * time.Second)
		} else {
			time.Sleep(31 * time.Second)
		}
		grant.Done(nil)
		Equal(t, "balance after the only reservation was cancelled", getBalance(t, limiter.Server, "tokens", aliceLabel), 100)
	})
}

// The control makes no refused call between the reload and the cancellation.
func TestRefusedCallBeforeCancelInDebt_DoesNotChangeBalance(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, unit: CUSTOM, rate: 1000/h}"))
		reserving := startCallWithReservation(t, limiter.Server, 500)
		charging := requireGrant(alice, t, limiter.Server, Unary, &message{})
		RequireNoError(t, interceptor.Charge(charging.Context(), "tokens", 1000))
		charging.Done(nil)
		limiter.Reload(ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/h}"))
		if !isControl {
			Refusal(t, limiter.Call(alice, Unary))
		}
		reserving.Done(nil)
		Equal(t, "balance after the cancellation", getBalance(t, limiter.Server, "tokens", aliceLabel), 0)
	})
}

// In the control, the waiter holds no reservation of its own.
func TestSecondReserve_WaiterAlsoHoldsReservation_GoesFirst(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(waitingBudget))
		holder := startCallWithReservation(t, limiter, 600)
		waiter := requireGrant(alice, t, limiter, Unary, &message{})
		defer waiter.Done(nil)
		if isControl {
			RequireNoError(t, interceptor.Charge(waiter.Context(), "tokens", 300))
		} else {
			RequireNoError(t, interceptor.Reserve(waiter.Context(), "tokens", 300))
		}
		waiterResult := startTimed(func() error { return interceptor.Reserve(waiter.Context(), "tokens", 400) })
		advanceClock(time.Second)
		holderResult := startTimed(func() error {
			defer holder.Done(nil)
			return interceptor.Reserve(holder.Context(), "tokens", 50) // 100 tokens are left
		})
		advanceClock(time.Minute)
		Equal(t, "wait of the holder's Reserve(50)", holderResult.elapsed, 0)
		Equal(t, "error of the holder's Reserve(50)", holderResult.err, nil)
		Equal(t, "error of the waiter's Reserve(400)", waiterResult.err, nil)
	})
}

// In the control, both entry points see the same tier.
func TestInnerEntryPoint_ReservationUnderOuterTier_DoesNotQueueBehindItsWaiter(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{Tier: findTier},
			ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, max_wait: 10s, tiers: {pro: {rate: 1200/d}}}"))
		outer := startCallWithReservation(t, limiter, 900)
		waiter := requireGrant(alice, t, limiter, Unary, &message{})
		defer waiter.Done(nil)
		waiterResult := startTimed(func() error { return interceptor.Reserve(waiter.Context(), "tokens", 500) })
		advanceClock(time.Second)
		ctx := outer.Context()
		if !isControl {
			ctx = context.WithValue(ctx, tierKey{}, "pro")
		}
		innerResult := startTimed(func() error {
			defer outer.Done(nil)
			inner, err := outer.Readmit(ctx, Unary, &message{})
			if err == nil {
				inner.Done(nil)
			}
			return err
		})
		advanceClock(time.Minute)
		Equal(t, "wait at the inner entry point", innerResult.elapsed, 0)
		Equal(t, "error of the inner entry point", innerResult.err, nil)
		Equal(t, "error of the waiter's Reserve(500)", waiterResult.err, nil)
	})
}

// The control has no limit in shadow.
func TestChargeCoveredByReservation_ShadowBudgetChangesNoResult(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := "pro"
		text := ServerLimits("{name: tokens, rate: 1/s, burst: 100, unit: CUSTOM, tiers: {pro: {rate: 10/s, burst: 100}}}")
		if !isControl {
			text += "\nmethods: {" + Unary[1:] + ": {limits: [{name: tokens, rate: 5/s, burst: 100, unit: CUSTOM, shadow: true, tiers: {pro: {rate: unlimited}}}]}}"
		}
		limiter := Build(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)}, text)
		grant := startCallWithReservation(t, limiter, 100)
		tier = ""
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 100))
		grant.Done(nil)
		advanceClock(5 * time.Second)
		Equal(t, "error of Reserve(40) after 5s", reserveAndCharge(limiter, 40), nil)
	})
}

const waitingBudget = "{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, max_wait: 10s}"

func formatBudgetWithBurst(burst int) string {
	return ServerLimits(fmt.Sprintf("{name: tokens, rate: 1000/h, burst: %d, unit: CUSTOM}", burst))
}

// In the control, the reservations are cancelled in the order in which they were made.
func TestTwoReservationsAreCancelledAfterBurstIsLowered_BucketIsFull(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, formatBudgetWithBurst(1000))
		older, newer := startCallWithReservation(t, limiter.Server, 400), startCallWithReservation(t, limiter.Server, 400)
		limiter.Reload(formatBudgetWithBurst(100))
		if isControl {
			older.Done(nil)
		}
		newer.Done(nil)
		older.Done(nil)
		Equal(t, "balance with nothing charged", getBalance(t, limiter.Server, "tokens", aliceLabel), 100)
		if err := limiter.Call(alice, Unary); err != nil {
			t.Errorf("the next call failed: %v", err)
		}
	})
}

// In the control, the other call is charged after the burst is restored.
func TestChargeWhileBurstIsLowered_ReservationIsRefundedAfterBurstIsRestored(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, formatBudgetWithBurst(1000))
		other := requireGrant(alice, t, limiter.Server, Unary, &message{})
		defer other.Done(nil)
		reserving := startCallWithReservation(t, limiter.Server, 900)
		limiter.Reload(formatBudgetWithBurst(100))
		if isControl {
			limiter.Reload(formatBudgetWithBurst(1000))
		}
		RequireNoError(t, interceptor.Charge(other.Context(), "tokens", 1))
		limiter.Reload(formatBudgetWithBurst(1000))
		reserving.Done(nil)
		Equal(t, "balance with 1 token charged", getBalance(t, limiter.Server, "tokens", aliceLabel), 999)
	})
}

// In the control, the reservation is cancelled before the burst is lowered.
func TestRefilledReservationIsCancelledUnderLowerBurst_CreatesNoTokens(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, formatBudgetWithBurst(1000))
		reserving := startCallWithReservation(t, limiter.Server, 500)
		advanceClock(31 * time.Minute)
		RequireNoError(t, reserveAndCharge(limiter.Server, 1000))
		if isControl {
			reserving.Done(nil)
		}
		limiter.Reload(formatBudgetWithBurst(100))
		reserving.Done(nil)
		limiter.Reload(formatBudgetWithBurst(1000))
		Equal(t, "balance at the instant of a charge of the whole burst", getBalance(t, limiter.Server, "tokens", aliceLabel), 0)
		if reserveAndCharge(limiter.Server, 500) == nil {
			t.Error("1500 tokens were reserved and charged at one instant under a burst of 1000")
		}
	})
}

// In the control the charge is 2µs before the reservation, not 500ns.
func TestSlidingReservationJustAfterChargeInPreviousCell_IsRefunded(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		interval := 500 * time.Nanosecond
		if isControl {
			interval = 2 * time.Microsecond
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, unit: CUSTOM, rate: 1000/16s, window: SLIDING}"))
		time.Sleep(time.Second - interval)
		RequireNoError(t, reserveAndCharge(limiter.Server, 1))
		time.Sleep(interval)
		startCallWithReservation(t, limiter.Server, 900).Done(nil)
		Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 999)
	})
}

func TestShadowBudgetRefusesSecondReserve_CallIsNotCounted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, shadow: "+strconv.FormatBool(!isControl)+"}"))
		grant := startCallWithReservation(t, limiter, 600)
		if interceptor.Reserve(grant.Context(), "tokens", 600) == nil {
			RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 1200))
		}
		grant.Done(nil)
		Equal(t, "balance", getBalance(t, limiter, "tokens", aliceLabel), 1000)
	})
}

// The control has no waiter.
func TestSecondReserveUnderWindowAndBucket_WaiterBehindIt_IsNotRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, max_wait: 30s}")+
			"\nmethods: {test.v1.Echo/Unary: {limits: [{name: tokens, rate: 1500/h, unit: CUSTOM}]}}")
		first, second := startCallWithReservation(t, limiter, 400), startCallWithReservation(t, limiter, 500)
		defer first.Done(nil)
		if !isControl {
			startTimed(func() error { return reserveAndCharge(limiter, 500) })
		}
		more := startTimed(func() error { return interceptor.Reserve(first.Context(), "tokens", 200) })
		advanceClock(500 * time.Millisecond)
		second.Done(nil)
		advanceClock(time.Minute)
		if more.err != nil {
			t.Errorf("the second Reserve returned %v after %v, expected success after 500ms", more.err, more.elapsed)
		}
	})
}

// The control has no waiter.
func TestReserveUnderWindowAndBucket_OtherReservationReturnsInTime_IsNotRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, max_wait: 30s}")+
			"\nmethods: {test.v1.Echo/Unary: {limits: [{name: tokens, rate: 1200/h, unit: CUSTOM, max_wait: 30s}]}}")
		early, late := requireGrant(alice, t, limiter, Unary, &message{}), requireGrant(alice, t, limiter, Unary, &message{})
		defer early.Done(nil)
		defer late.Done(nil)
		holder := startCallWithReservation(t, limiter, 900)
		if !isControl {
			startTimed(func() error { return interceptor.Reserve(early.Context(), "tokens", 200) })
		}
		result := startTimed(func() error { return interceptor.Reserve(late.Context(), "tokens", 200) })
		advanceClock(500 * time.Millisecond)
		holder.Done(nil)
		advanceClock(time.Minute)
		if result.err != nil {
			t.Errorf("Reserve returned %v after %v, expected success after 500ms", result.err, result.elapsed)
		}
	})
}
