package meter_test

import (
	"math"
	"testing"
	"time"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
)

// newTokenBucket returns a bucket that gains one token each nanosecond, so that all arithmetic is exact.
func newTokenBucket(burst int) *meter.Bucket {
	return new(meter.NewBucket(meter.Quota{Rate: 1e9, Burst: burst}))
}

func newLevel(at int64, spent, carryoverTokens float64, carryoverUntil int64) meter.Level {
	return meter.Level{At: at, Spent: spent, Carryover: meter.Carryover{Tokens: carryoverTokens, Until: carryoverUntil}}
}

func TestAdvance_EachLevel_RefillsSpentBeforeCarryover(t *testing.T) {
	for name, c := range map[string]struct {
		to       int64
		expected meter.Level
	}{
		"earlier time":             {90, newLevel(100, 5, 8, 200)},
		"partial refill":           {103, newLevel(103, 2, 8, 200)},
		"refill above the burst":   {107, newLevel(107, 0, 6, 200)},
		"carryover exactly repaid": {113, newLevel(113, 0, 0, 0)},
		"carryover overpaid":       {150, newLevel(150, 0, 0, 0)},
	} {
		Equal(t, name, newTokenBucket(5).Advance(newLevel(100, 5, 8, 200), c.to), c.expected)
	}
	Equal(t, "before Until", newTokenBucket(5).Advance(newLevel(100, 5, 8, 103), 102), newLevel(102, 3, 8, 103))
	Equal(t, "at Until", newTokenBucket(5).Advance(newLevel(100, 5, 8, 103), 103), newLevel(103, 2, 0, 0))
}

func TestMove_FromBurstOfTen_KeepsUsageAndDebt(t *testing.T) {
	for name, c := range map[string]struct {
		level    meter.Level
		burst    int
		expected meter.Level
	}{
		"same quota":                  {newLevel(100, 3, 4, 150), 10, newLevel(100, 3, 4, 150)},
		"usage below the new burst":   {newLevel(100, 3, 0, 0), 4, newLevel(100, 3, 0, 0)},
		"usage at the new burst":      {newLevel(100, 4, 0, 0), 4, newLevel(100, 4, 0, 0)},
		"usage above the new burst":   {newLevel(100, 9, 0, 0), 4, newLevel(100, 4, 5, 109)},
		"debt postpones Until":        {newLevel(100, 30, 0, 0), 2, newLevel(100, 22, 8, 130)},
		"debt under a higher burst":   {newLevel(100, 30, 0, 0), 50, newLevel(100, 30, 0, 0)},
		"carryover counts again":      {newLevel(100, 10, 7, 150), 20, newLevel(100, 17, 0, 0)},
		"later Until is kept":         {newLevel(100, 10, 7, 150), 12, newLevel(100, 12, 5, 150)},
		"earlier Until is postponed":  {newLevel(100, 10, 7, 101), 12, newLevel(100, 12, 5, 117)},
		"debt and carryover together": {newLevel(100, 13, 7, 101), 12, newLevel(100, 15, 5, 120)},
	} {
		Equal(t, name, newTokenBucket(10).Move(c.level, newTokenBucket(c.burst)), c.expected)
	}
	slower := meter.NewBucket(meter.Quota{Rate: 1, Burst: 4})
	Equal(t, "Until follows the old rate", newTokenBucket(10).Move(newLevel(100, 9, 0, 0), &slower), newLevel(100, 4, 5, 109))
}

func TestLevelRefund_QuotaChanged_ReducesCarryoverFirst(t *testing.T) {
	level := newLevel(100, 5, 3, 200)
	Equal(t, "within the carryover", level.Refund(2, true), newLevel(100, 5, 1, 200))
	Equal(t, "above the carryover", level.Refund(4, true), newLevel(100, 4, 0, 200))
	Equal(t, "above all usage", level.Refund(20, true), newLevel(100, 0, 0, 200))
	Equal(t, "same quota", level.Refund(2, false), newLevel(100, 3, 3, 200))
	Equal(t, "same quota, above Spent", level.Refund(20, false), newLevel(100, 0, 3, 200))
}

func TestRefill_NegativeElapsedTime_RefillsNothing(t *testing.T) {
	Equal(t, "spent", newTokenBucket(10).Refill(5, -3), 5)
}

func TestWait_SmallShortfall_IgnoresOnlyRounding(t *testing.T) {
	slow := meter.NewBucket(meter.Quota{Rate: 1, Burst: 10})
	Equal(t, "under a nanosecond of refill", slow.Wait(9+5e-10, 1), 0)
	Equal(t, "over a nanosecond of refill", slow.Wait(9+25e-10, 1), 3)
	Equal(t, "under 0.001 tokens", newTokenBucket(10).Wait(9.0005, 1), 0)
	Equal(t, "over 0.001 tokens", newTokenBucket(10).Wait(9.002, 1), 1)
}

func TestTimeToGain_EachQuota_RoundsUpAndSaturates(t *testing.T) {
	Equal(t, "fraction", meter.Quota{Rate: 3}.TimeToGain(1), 333_333_334)
	Equal(t, "negative tokens", meter.Quota{Rate: 3}.TimeToGain(-1), 0)
	Equal(t, "zero quota", meter.Quota{}.TimeToGain(0), 0)
	Equal(t, "window", meter.Quota{Rate: 3, Kind: meter.SlidingWindow}.TimeToGain(1), 0)
	Equal(t, "very large debt", meter.Quota{Rate: 1}.TimeToGain(1e18), 200*365*meter.Day)
}

func TestQuotaEqual_DifferentNumbers_IgnoresOnlyRounding(t *testing.T) {
	quota := meter.Quota{Rate: 1000, Burst: 5}
	Equal(t, "rounded rate", quota.Equal(meter.Quota{Rate: 1000 + 1e-10, Burst: 5}), true)
	Equal(t, "higher rate", quota.Equal(meter.Quota{Rate: 1000 + 1e-8, Burst: 5}), false)
	Equal(t, "lower rate", quota.Equal(meter.Quota{Rate: 999, Burst: 5}), false)
	Equal(t, "other burst", quota.Equal(meter.Quota{Rate: 1000, Burst: 6}), false)
	Equal(t, "permits", meter.Quota{Burst: 5}.Equal(meter.Quota{Burst: 5}), true)
}

func TestNormalize_BoundaryValues_AcceptsUpToEachMaximum(t *testing.T) {
	const secondsPerCentury = 100 * 365 * 86400
	for quota, expected := range map[meter.Quota]meter.Quota{
		{Rate: 2.1}:                         {Rate: 2.1, Burst: 3},
		{Rate: 5, Burst: 2}:                 {Rate: 5, Burst: 2},
		{Rate: 1e15}:                        {Rate: 1e15, Burst: 1e15},
		{Rate: 1, Burst: secondsPerCentury}: {Rate: 1, Burst: secondsPerCentury},
		{Rate: rate.Inf, Burst: 5}:          {Rate: rate.Inf},
	} {
		normalized, err := quota.Normalize()
		RequireNoError(t, err)
		Equal(t, "normalized quota", normalized, expected)
	}
	for quota, expected := range map[meter.Quota]string{
		{Rate: 2e15, Burst: 1}:                  "at most",
		{Rate: 1e15, Burst: 1e15 + 1}:           "at most",
		{Rate: 1, Burst: secondsPerCentury + 1}: "100 years",
		{Rate: rate.Limit(math.NaN())}:          "not a positive",
	} {
		_, err := quota.Normalize()
		RequireErrorContains(t, err, expected)
	}
}

func TestForecast_TokenBucket_FollowsEachQuotaChange(t *testing.T) {
	forecast := meter.NewForecast(newTokenBucket(10).Quota, -20, 0, meter.Carryover{Tokens: 6, Until: 100})
	Equal(t, "in debt", forecast.AvailableAt(1), 21)
	forecast.ChangeQuota(8, meter.Quota{Rate: 0.5e9, Burst: 20})
	Equal(t, "with 28 spent at half the rate", forecast.AvailableAt(1), 8+18)
	forecast.ChangeQuota(60, newTokenBucket(3).Quota)
	Equal(t, "available at the change", forecast.AvailableAt(1), 60)
	Equal(t, "whole burst", forecast.AvailableAt(3), 61+1)
}

func TestForecast_Window_UsageExpiresWhenFull(t *testing.T) {
	const fullIn = 40 * time.Second
	for name, c := range map[string]struct {
		changeAt time.Duration
		count    int
		need     float64
		expected time.Duration
	}{
		"available":                 {0, 10, 2, 0},
		"rounding":                  {0, 10, 2 + 1e-7, 0},
		"short":                     {0, 10, 3, fullIn},
		"three periods":             {0, 10, 23, fullIn + 2*time.Minute},
		"raised count":              {time.Second, 11, 3, time.Second},
		"lowered count":             {time.Second, 5, 1, fullIn},
		"change at expiry":          {fullIn, 5, 5, fullIn},
		"above count, after expiry": {50 * time.Second, 5, 6, 110 * time.Second},
	} {
		forecast := meter.NewForecast(newSlidingWindow(10, time.Minute).Quota, 2, fullIn, meter.Carryover{})
		forecast.ChangeQuota(c.changeAt, newSlidingWindow(c.count, time.Minute).Quota)
		Equal(t, name, forecast.AvailableAt(c.need), c.expected)
	}
}

func TestForecast_Permits_AssumesRelease(t *testing.T) {
	forecast := meter.NewForecast(meter.Quota{Kind: meter.Permits, Burst: 2}, 0, time.Second, meter.Carryover{})
	Equal(t, "time", forecast.AvailableAt(1), 0)
}
