package meter

import (
	"cmp"
	"time"
)

// Forecast predicts a bucket's state from one result of a store, assuming that
// nothing more is spent. Its times count from that result.
//
// It has no log, so it assumes that a window's usage all expires at once, when the
// window is full again. Its waits are therefore never too short.
type Forecast struct {
	bucket Bucket
	level  Level
	fullIn time.Duration
}

// NewForecast starts from a balance under quota. fullIn matters only for a window,
// and carryover only for a token bucket.
func NewForecast(quota Quota, balance float64, fullIn time.Duration, carryover Carryover) Forecast {
	return Forecast{NewBucket(quota), Level{Spent: float64(quota.Burst) - balance, Carryover: carryover}, fullIn}
}

// Spend takes tokens, which may leave debt.
func (f *Forecast) Spend(tokens float64) { f.level.Spent += tokens }

// ChangeQuota advances the forecast to the time at, and continues under quota.
func (f *Forecast) ChangeQuota(at time.Duration, quota Quota) {
	next := NewBucket(quota)
	if f.bucket.Kind == TokenBucket {
		f.level = f.bucket.Move(f.bucket.Advance(f.level, int64(at)), &next)
	} else if at >= f.fullIn {
		f.level.Spent = 0
	}
	f.bucket, f.level.At = next, int64(at)
}

// AvailableAt returns the time at which the bucket holds need tokens. Permits are
// assumed to have been released.
func (f *Forecast) AvailableAt(need float64) time.Duration {
	now := time.Duration(f.level.At)
	switch {
	case f.bucket.Kind == TokenBucket:
		return now + f.bucket.Wait(f.level.Spent, need)
	case f.bucket.Kind == Permits, f.level.Spent+need-f.bucket.size() <= windowSlack:
		return now
	}
	furtherPeriods := f.bucket.countFurtherPeriods(f.level.Spent, need)
	return now + cmp.Or(max(f.fullIn-now, 0), f.bucket.Period) + time.Duration(min(furtherPeriods*float64(f.bucket.Period), float64(maxRefillTime)))
}
