package memory

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// newMinuteWindow returns a calendar window of 10 tokens a minute.
func newMinuteWindow() *store.Limit {
	utc, _ := meter.LoadZone("") // UTC always loads
	return store.NewLimit(store.Spec{Quota: meter.Quota{Kind: meter.CalendarWindow, Rate: 10.0 / 60, Burst: 10, Period: time.Minute, Calendar: utc.Calendar(time.Minute)}})
}

func TestApply_NothingToRecord_AddsNoKey(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		for _, op := range []store.Op{store.Check, store.Refund, store.Reset, store.Peek, store.Move, store.Cancel} {
			assertEqual(t, "balance", applyForBalance(m, op, newRequest(limit, 1, 3)), 10)
		}
		assertEqual(t, "balance after a cost of zero", chargeKey(m, limit, 1, 0), 10)
		assertEqual(t, "stats", m.Stats(), store.Stats{})
		assertEqual(t, "sweep is due", m.sweepDue.Load(), false)
	})
}

func TestSetAndRaise_EachKind_ChangeUsage(t *testing.T) {
	for _, limit := range []*store.Limit{newLimit(negligibleRate, 10), store.NewLimit(newSlidingSpec(time.Minute))} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			for _, step := range []struct {
				op            store.Op
				key           uint64
				cost, balance float64
			}{{store.Set, 1, 4, 6}, {store.Raise, 1, 3, 6}, {store.Raise, 1, 7, 3}, {store.Set, 1, 2, 8}, {store.Raise, 2, 5, 5}} {
				advanceClock(time.Second)
				result := applyRequest(m, step.op, newRequest(limit, step.key, step.cost))
				assertEqual(t, "reported balance", roundTokens(result.Balance), step.balance)
				assertEqual(t, "TakenAt", result.TakenAt, time.Now().UnixNano())
				assertEqual(t, "stored balance", checkBalance(m, limit, step.key), step.balance)
			}
		})
	}
}

func TestSet_CalendarWindowHasEnded_IsIgnored(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newMinuteWindow()
		request := newRequest(limit, 1, 4)
		request.TakenAt = time.Now().UnixNano()
		advanceClock(20 * time.Second)
		result := applyRequest(m, store.Set, request)
		assertEqual(t, "balance in the same window", result.Balance, 6)
		assertEqual(t, "FullIn", result.FullIn, 40*time.Second)
		advanceClock(40 * time.Second)
		assertEqual(t, "balance in the next window", applyForBalance(m, store.Set, request), 10)
	})
}

func TestTake_WallClockIsSet_ReportsWallTimes(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newMinuteWindow()
		m.clock.unix += int64(20 * time.Second)
		taken := applyRequest(m, store.Take, newRequest(limit, 1, 10))
		assertEqual(t, "TakenAt", taken.TakenAt, time.Now().UnixNano())
		assertEqual(t, "FullIn", taken.FullIn, time.Minute)
		assertEqual(t, "Wait", applyRequest(m, store.Take, taken).Wait, time.Minute)
		assertEqual(t, "TakenAt of a peek", applyRequest(m, store.Peek, taken).TakenAt, taken.TakenAt)
		assertEqual(t, "balance after a refund", applyForBalance(m, store.Refund, taken), 10)
	})
}

func TestSpend_TimeBeforeLastUse_DoesNotRefillTwice(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit, earlier := newLimit(1, 10), m.clock.now()
		advanceClock(3 * time.Second)
		chargeKey(m, limit, 1, 5)
		m.spend(store.Take, []store.BucketRequest{newRequest(limit, 1, 1)}, make([]lockedBucket, 1), earlier)
		assertEqual(t, "balance", checkBalance(m, limit, 1), 4)
	})
}

func TestTake_MaxWait_GrantsUpToItAndClearsEarlierResult(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		request := newRequest(newLimit(1e9, 10), 1, 6)
		request.MaxWait = 2
		for _, expected := range []store.Result{{Balance: 4}, {Balance: -2, Wait: 2}, {Balance: -2, Wait: 8, Refused: true}} {
			request, expected.TakenAt = applyRequest(m, store.Take, request), time.Now().UnixNano()
			assertEqual(t, "result", request.Result, expected)
		}
		advanceClock(time.Second)
		assertEqual(t, "result after the refill", applyRequest(m, store.Take, request).Result, store.Result{Balance: 4, TakenAt: time.Now().UnixNano()})
	})
}

func TestReserve_ShadowOrEnforcedRefusal_CountsOnlyGrantedTokens(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		enforced, shadow := newLimit(1, 20), newLimitFrom(store.Spec{ID: "shadow", Shadow: true})
		requests := []store.BucketRequest{newRequest(enforced, 1, 6), newRequest(shadow, 1, 6)}
		var granted []store.BucketRequest
		for _, expected := range []struct {
			isGranted bool
			reserved  float64
		}{{true, 6}, {true, 12}, {true, 18}, {false, 18}} {
			isGranted, _ := m.Apply(t.Context(), store.Reserve, requests)
			granted = append(granted, requests[0])
			assertEqual(t, "granted", isGranted, expected.isGranted)
			assertEqual(t, "reserved", m.Reserved(requests[0].Hash()), expected.reserved)
			assertEqual(t, "reserved in shadow", m.Reserved(requests[1].Hash()), 6)
			assertEqual(t, "balance in shadow", requests[1].Balance, 4)
		}
		isGranted, _ := m.Apply(t.Context(), store.Reserve, []store.BucketRequest{requests[0], newRequest(enforced, 2, 1)})
		assertEqual(t, "granted with a new key", isGranted, false)
		assertEqual(t, "reserved for the new key", m.Reserved(enforced.Hash(store.Key{Number: 2})), 0)

		assertEqual(t, "result after a commit", applyRequest(m, store.Commit, newRequest(enforced, 2, 0)).Result, store.Result{})
		applyRequest(m, store.Commit, granted[0])
		assertEqual(t, "balance after a commit", checkBalance(m, enforced, 1), 2)
		assertEqual(t, "balance after a cancellation", applyForBalance(m, store.Cancel, granted[1]), 8)
		assertEqual(t, "reserved after both", m.Reserved(requests[0].Hash()), 6)
	})
}

func TestApplyToExisting_EachBucketState_FindsOnlyUpToDateBuckets(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit, template := newLimit(1, 10), newLimitFrom(store.Spec{ID: "dynamic", IsTemplate: true})
		chargeKey(m, limit, 1, 1)
		chargeKey(m, template.WithQuota(limit.Quota), 1, 1)
		withOverride := func(start time.Duration) store.BucketRequest {
			return store.BucketRequest{Limit: limit, Key: store.Key{Number: 1}, Override: &store.OverridePeriod{Start: time.Now().Add(start)}}
		}
		for name, c := range map[string]struct {
			request  store.BucketRequest
			expected bool
		}{
			"same limit":               {newRequest(limit, 1, 0), true},
			"other limit":              {newRequest(newLimit(1, 10), 1, 0), false},
			"other key":                {newRequest(limit, 2, 0), false},
			"same dynamic quota":       {newRequest(template.WithQuota(limit.Quota), 1, 0), true},
			"other dynamic quota":      {newRequest(template.WithQuota(template.Quota), 1, 0), false},
			"override before last use": {withOverride(-1), true},
			"override at last use":     {withOverride(0), false},
		} {
			for _, op := range []store.Op{store.Check, store.Charge} {
				_, isFound := m.ApplyToExisting(op, []store.BucketRequest{c.request})
				assertEqual(t, name, isFound, c.expected)
			}
		}
	})
}

func TestTake_StoreLargeEnoughToPrefetch_DecidesAsUsual(t *testing.T) {
	runWithStore(t, 0, func(t *testing.T, m *Store) {
		m.capacity.Add(-2 * minKeysToPrefetch)
		requests := []store.BucketRequest{newRequest(newLimit(1, 10), 1, 4), newRequest(newLimitFrom(store.Spec{Global: true}), 0, 1)}
		for _, expected := range []bool{true, true, false} {
			isGranted, _ := m.Apply(t.Context(), store.Take, requests)
			assertEqual(t, "granted", isGranted, expected)
		}
	})
}

func TestTake_TwoRequestsHaveOneHash_ChargesBucketOnce(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		request := newRequest(newLimit(1, 10), 1, 4)
		isGranted, _ := m.Apply(t.Context(), store.Take, []store.BucketRequest{request, request})
		assertEqual(t, "granted", isGranted, true)
		assertEqual(t, "balance", checkBalance(m, request.Limit, 1), 6)
	})
}

func TestCarryover_LoweredBurst_IsReportedRefundedAndReset(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit, lowered := newLimit(1e9, 10), newLimit(1e9, 2)
		taken := applyRequest(m, store.Take, newRequest(limit, 1, 9))
		check := newRequest(lowered, 1, 0)
		assertEqual(t, "carryover", applyRequest(m, store.Check, check).Carryover, meter.Carryover{Tokens: 7, Until: 9})
		taken.Cost = 3
		applyRequest(m, store.Refund, taken)
		assertEqual(t, "after a refund", applyRequest(m, store.Check, check).Carryover.Tokens, 4)
		applyRequest(m, store.Refund, newRequest(lowered, 1, 1))
		assertEqual(t, "after a refund with no TakenAt", applyRequest(m, store.Check, check).Carryover.Tokens, 3)
		applyRequest(m, store.Refund, applyRequest(m, store.Charge, newRequest(lowered, 1, 1)))
		assertEqual(t, "after a refund under the lowered burst", applyRequest(m, store.Check, check).Carryover.Tokens, 3)
		applyRequest(m, store.Reset, check)
		assertEqual(t, "balance after a reset", checkBalance(m, limit, 1), 10)
	})
}

func TestRefund_TokensHaveRefilled_ReturnsOnlyTheRest(t *testing.T) {
	// 6 tokens are taken at 1/s, and refunded 3 s later.
	for _, c := range []struct {
		change    string
		changedAt time.Duration
		perSecond rate.Limit
		expected  float64
	}{
		{"reload", time.Second, 1, 3}, {"reload", time.Second, 0.5, 4}, {"reload", time.Second, 2, 1}, {"reload", 0, 0.5, 4.5},
		{"override", time.Second, 0.5, 4}, {"override", time.Second, 2, 1},
		// The time of a change of tier is unknown, so the higher rate counts throughout.
		{"tier", time.Second, 0.5, 3}, {"tier", time.Second, 1.5, 1.5},
	} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			spec := newSpec(c.perSecond, 10)
			spec.IsOverride = c.change == "override"
			limit, request := newLimit(100, 10), newRequest(store.NewLimit(spec), 1, 5)
			advanceClock(time.Second)
			limit = limit.Replace(newSpec(1, 10))
			advanceClock(time.Second)
			taken := applyRequest(m, store.Take, newRequest(limit, 1, 6))
			advanceClock(c.changedAt)
			switch c.change {
			case "reload":
				request.Limit = limit.Replace(spec)
			case "tier":
				limit.Replace(newSpec(0.1, 10)) // the key leaves this limit, so its new rate does not count
			case "override":
				request.Override, request.BaseLimit = &store.OverridePeriod{Start: time.Now(), Limit: request.Limit}, limit
				taken.Override, taken.BaseLimit = request.Override, limit
			}
			applyRequest(m, store.Check, request)
			advanceClock(3*time.Second - c.changedAt)
			before := applyForBalance(m, store.Charge, request)
			assertEqual(t, fmt.Sprint("refund after ", c), applyForBalance(m, store.Refund, taken)-before, c.expected)
		})
	}
}

func TestRefund_ResetsAtOneInstant_VoidsOnlyEarlierTakes(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		request := newRequest(newLimit(negligibleRate, 10), 1, 3)
		applyRequest(m, store.Reset, request)
		earlier := applyRequest(m, store.Take, request)
		applyRequest(m, store.Reset, request)
		later := applyRequest(m, store.Take, request)
		applyRequest(m, store.Reset, newRequest(request.Limit, 2, 0))
		assertEqual(t, "refund of the earlier take", applyForBalance(m, store.Refund, earlier), 7)
		assertEqual(t, "refund of the later take", applyForBalance(m, store.Refund, later), 10)
	})
}

func TestRefund_WindowWasLengthened_IgnoresExpiredTake(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := store.NewLimit(newSlidingSpec(time.Second))
		taken := applyRequest(m, store.Take, newRequest(limit, 1, 3))
		advanceClock(2 * time.Second)
		chargeKey(m, limit.Replace(newSlidingSpec(time.Hour)), 1, 4)
		assertEqual(t, "balance", applyForBalance(m, store.Refund, taken), 6)
	})
}

func TestRefund_BucketIsNotStored_ReportsPresentBurst(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		limit.Replace(newSpec(1, 20))
		assertEqual(t, "balance", applyForBalance(m, store.Refund, newRequest(limit, 1, 1)), 20)
	})
}

func TestPeek_OtherTierOrDynamicQuota_ReadsUnderLastQuota(t *testing.T) {
	for _, isTemplate := range []bool{false, true} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			spec := newSpec(1, 20)
			spec.Variant, spec.IsTemplate = "variant", isTemplate
			stored, expected := store.NewLimit(spec), store.StoredQuota{Quota: spec.Quota, Variant: spec.Variant}
			used := stored
			if isTemplate {
				expected.Burst = 30
				used = stored.WithQuota(expected.Quota)
			}
			chargeKey(m, used, 1, 10)
			advanceClock(time.Second)
			spec.Quota.Rate = 2
			stored.Replace(spec)
			advanceClock(time.Second)
			expectedUsage := 8.0
			if !isTemplate { // a dynamic quota does not follow its template
				expected.Rate, expectedUsage = 2, 7
			}
			own := newLimit(5, 5)
			result := applyRequest(m, store.Peek, newRequest(own, 1, 0))
			assertEqual(t, "LastQuota", *result.LastQuota, expected)
			assertEqual(t, "balance", roundTokens(result.Balance), float64(expected.Burst)-expectedUsage)
			assertEqual(t, "balance after a move", applyForBalance(m, store.Move, newRequest(own, 1, 0)), 0)
			assertEqual(t, "burst after a move", applyRequest(m, store.Peek, newRequest(used, 1, 0)).LastQuota.Burst, 5)
		})
	}
}

func TestPeek_SlidingWindow_LeavesLogUnchanged(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := store.NewLimit(newSlidingSpec(10 * time.Second))
		chargeKey(m, limit, 1, 1)
		advanceClock(5 * time.Second)
		chargeKey(m, limit, 1, 2)
		advanceClock(6 * time.Second)
		table, i := findSlot(m, limit, 1)
		oldest := table.logs[i][0]
		assertEqual(t, "FullIn", applyRequest(m, store.Peek, newRequest(limit, 1, 0)).FullIn, 4*time.Second)
		assertEqual(t, "oldest entry", table.logs[i][0], oldest)
	})
}

func TestPermits_TakeAndRefund_AreCountedOutsideTable(t *testing.T) {
	runWithStore(t, 1, func(t *testing.T, m *Store) {
		two, five := store.NewLimit(store.Spec{Quota: meter.Quota{Kind: meter.Permits, Burst: 2}}), store.NewLimit(store.Spec{Quota: meter.Quota{Kind: meter.Permits, Burst: 5}})
		for _, step := range []struct {
			op      store.Op
			limit   *store.Limit
			key     uint64
			balance float64
		}{
			{store.Take, two, 1, 1}, {store.Take, two, 2, 1}, {store.Take, two, 1, 0}, {store.Take, two, 1, 0},
			{store.Check, five, 1, 3}, {store.Move, five, 1, 3}, {store.Peek, five, 1, 0}, {store.Reset, two, 1, 0},
			{store.Take, five, 1, 2}, {store.Refund, two, 1, 0}, {store.Peek, two, 1, 3},
			{store.Refund, two, 1, 1}, {store.Refund, two, 1, 2}, {store.Refund, two, 1, 2}, {store.Peek, five, 1, 5},
			{store.Peek, five, 2, 1}, {store.Refund, two, 2, 2},
		} {
			assertEqual(t, "balance", applyForBalance(m, step.op, newRequest(step.limit, step.key, 1)), step.balance)
		}
		assertEqual(t, "stats", m.Stats(), store.Stats{})
		assertEqual(t, "permits are freed", m.shards[0].permits == nil, true)
	})
}

func TestTake_ManyRequestsInAlternatingShards_IsAllOrNone(t *testing.T) {
	runWithStore(t, 100, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		requests := []store.BucketRequest{newRequest(limit, 0, 6), newRequest(newLimitFrom(store.Spec{Global: true}), 0, 1)}
		for key := range uint64(8) {
			requests = append(requests, newRequest(limit, key+1, 1))
		}
		requests = append(requests, newRequest(newLimitFrom(store.Spec{Shadow: true}), 0, 11))
		for _, expected := range []bool{true, false} {
			isGranted, _ := m.Apply(t.Context(), store.Take, requests)
			assertEqual(t, "granted", isGranted, expected)
			assertEqual(t, "balance of the last key", checkBalance(m, limit, 8), 9)
		}
	})
}

func TestCalendarWindow_ExistingBucket_IsFullInNextWindow(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newMinuteWindow()
		advanceClock(50 * time.Second)
		chargeKey(m, limit, 1, 9)
		chargeKey(m, limit, 2, 9)
		advanceClock(10*time.Second - 1)
		assertEqual(t, "balance in the same window", checkBalance(m, limit, 1), 1)
		advanceClock(1)
		assertEqual(t, "balance in the next window", checkBalance(m, limit, 1), 10)
		assertEqual(t, "balance under a replacement", chargeKey(m, newMinuteWindow(), 2, 1), 9)
	})
}

func TestApply_OverrideHasEnded_ReplaysBaseQuotaFromItsEnd(t *testing.T) {
	for _, op := range []store.Op{store.Peek, store.Check, store.Refund} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			spec := newSpec(5, 100)
			spec.IsOverride = true
			base, override := newLimit(1, 100), store.NewLimit(spec)
			period := &store.OverridePeriod{Start: time.Now(), Limit: override}
			chargeKey(m, override, 1, 50)
			request := newRequest(base, 1, 0)
			request.BaseLimit, request.Override = base, &store.OverridePeriod{Start: time.Now().Add(2 * time.Second), Previous: period}
			advanceClock(5 * time.Second)
			assertEqual(t, "balance", applyForBalance(m, op, request), 50+2*5+3*1)
		})
	}
}

func TestCheck_ReloadAndThenOverride_AppliesEachAtItsTime(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		tier := newLimit(1, 100)
		chargeKey(m, tier, 1, 90)
		advanceClock(time.Second)
		tier = tier.Replace(newSpec(2, 100))
		advanceClock(time.Second)
		request := newRequest(newLimit(10, 100), 1, 0)
		request.Override = &store.OverridePeriod{Start: time.Now(), Limit: request.Limit}
		advanceClock(time.Second)
		tier.Replace(newSpec(30, 100)) // the key is under its override by now
		advanceClock(time.Second)
		assertEqual(t, "balance", applyForBalance(m, store.Check, request), 10+1+2+2*10)
	})
}

func TestApplyToExisting_SlotIsLocked_DoesNothing(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 10)
		chargeKey(m, limit, 1, 1)
		chargeKey(m, limit, 2, 1)
		table, i := findSlot(m, limit, 2)
		at := table.slots[i].lock()
		_, isFound := m.ApplyToExisting(store.Take, []store.BucketRequest{newRequest(limit, 1, 1), newRequest(limit, 2, 1)})
		table.slots[i].unlock(at)
		assertEqual(t, "found", isFound, false)
		assertEqual(t, "balance of the first key", checkBalance(m, limit, 1), 9)
	})
}

func TestRefund_AfterReload_RefillsAtEachRateAndKeepsTier(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := newLimit(1, 100)
		chargeKey(m, limit, 1, 50)
		taken := applyRequest(m, store.Take, newRequest(limit, 1, 10))
		tier := newLimit(2, 200)
		checkBalance(m, tier, 1)
		advanceClock(time.Second)
		tier = tier.Replace(newSpec(3, 200))
		advanceClock(time.Second)
		assertEqual(t, "balance under the request's limit", applyForBalance(m, store.Refund, taken), 50+2+3)
		assertEqual(t, "last quota", applyRequest(m, store.Peek, taken).LastQuota.Quota, tier.Quota)
	})
}

func TestRefund_SlidingWindow_ReducesLog(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		limit := store.NewLimit(newSlidingSpec(time.Minute))
		taken := applyRequest(m, store.Take, newRequest(limit, 1, 3))
		advanceClock(10 * time.Second)
		chargeKey(m, limit, 1, 4)
		assertEqual(t, "reported balance", applyForBalance(m, store.Refund, taken), 6)
		assertEqual(t, "stored balance", checkBalance(m, limit, 1), 6)
	})
}

func TestCheck_ChangesAtInstantOfLastUse_AppliesOnlyLaterOnes(t *testing.T) {
	// The bucket has spent 50 under a burst of 100 at 1/s.
	used, other := newSpec(1, 100).Quota, newSpec(2, 100).Quota
	for name, c := range map[string]struct {
		changes    []store.QuotaChange
		isOverride bool
		expected   float64
	}{
		"change that wins ties":          {[]store.QuotaChange{{Quota: other, WinsTies: true}}, false, 52},
		"change that loses ties":         {[]store.QuotaChange{{Quota: other}}, false, 51},
		"used after the end of override": {[]store.QuotaChange{{Quota: other, WinsTies: true, EndsOverride: true}}, false, 51},
		"used before the end":            {[]store.QuotaChange{{Quota: other, WinsTies: true, EndsOverride: true}}, true, 52},
	} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			chargeKey(m, store.NewLimit(store.Spec{ID: "a", Quota: used, IsOverride: c.isOverride}), 1, 50)
			limit := newLimit(5, 100)
			limit.History = c.changes
			for i := range limit.History {
				limit.History[i].At = time.Now()
			}
			advanceClock(time.Second)
			assertEqual(t, name, checkBalance(m, limit, 1), c.expected)
		})
	}
}

func TestCheck_TierWasReplacedAndKeyChangesTier_FollowsReplacementFirst(t *testing.T) {
	runWithStore(t, 10, func(t *testing.T, m *Store) {
		tier, other := newLimit(1, 100), newLimit(10, 100)
		advanceClock(time.Second)
		chargeKey(m, tier, 1, 50)
		advanceClock(time.Second)
		tier.Replace(newSpec(2, 100))
		advanceClock(time.Second)
		assertEqual(t, "balance", checkBalance(m, other, 1), 50+1+2)
	})
}

func TestPeek_CalendarPeriodWasShortened_CountsUsageInOpenWindow(t *testing.T) {
	// The last use is before the reload, or after it by a call that still has the old limit.
	for _, c := range []struct{ usedAt, reloadedAt time.Duration }{{10 * time.Second, 70 * time.Second}, {70 * time.Second, 10 * time.Second}} {
		runWithStore(t, 10, func(t *testing.T, m *Store) {
			utc, _ := meter.LoadZone("")
			hourly := store.NewLimit(store.Spec{Quota: meter.Quota{Kind: meter.CalendarWindow, Rate: 10.0 / 3600, Burst: 10, Period: time.Hour, Calendar: utc.Calendar(time.Hour)}})
			time.AfterFunc(c.usedAt, func() { chargeKey(m, hourly, 1, 9) })
			time.AfterFunc(c.reloadedAt, func() { hourly.Replace(newMinuteWindow().Spec) })
			advanceClock(75 * time.Second)
			assertEqual(t, "balance", applyForBalance(m, store.Peek, newRequest(hourly.Current(), 1, 0)), 1)
		})
	}
}
