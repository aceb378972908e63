// Package meter is the arithmetic of each kind of limit. It is handed the time,
// and knows nothing of where state lives.
package meter

import (
	"math"
	"time"
)

const (
	// windowSlack forgives the rounding of sums of fractions.
	windowSlack = 1e-6
	// takenAtSlack is how many nanoseconds a store may add to the time of a take, to order it after a reset.
	takenAtSlack = 999
	// permitRetryDelay is an estimate: the time at which a permit is released is unknown.
	permitRetryDelay = 100 * time.Millisecond
)

// Time is a moment in Unix nanoseconds, on a clock that never jumps. The wall
// clock is ahead of that by Skew, if it has been set since.
type Time struct{ Now, Skew int64 }

// Wall returns the time by the wall clock.
func (t Time) Wall() int64 { return t.Now + t.Skew }

// Bucket is the arithmetic of a quota. Its state is the tokens spent, so that a
// bucket which is not stored is a full one. Spending above the burst is debt.
//
// Only a sliding window has a [Log]. For the others, log may be nil.
type Bucket struct {
	perNano float64
	Quota
}

// NewBucket returns the arithmetic of a quota that is normalized.
func NewBucket(q Quota) Bucket { return Bucket{float64(q.Rate) / 1e9, q} }

func (b *Bucket) size() float64 { return float64(b.Burst) }

// Balance returns the tokens left. It is negative for a bucket in debt.
func (b *Bucket) Balance(spent float64) float64 { return b.size() - spent }

// SpentBy returns what is still spent at t, of what was at an earlier time.
func (b *Bucket) SpentBy(t Time, at int64, spent float64, log *Log) float64 {
	switch b.Kind {
	case TokenBucket:
		return b.Refill(spent, t.Now-at)
	case SlidingWindow:
		return log.expire(t.Now - int64(b.Period))
	case CalendarWindow:
		if at+t.Skew < b.Calendar.Around(t.Wall()).Start {
			return 0
		}
	}
	return spent
}

// WaitFrom returns the time until the bucket has had the tokens needed. A window
// that is asked for more than its count takes further periods.
func (b *Bucket) WaitFrom(t Time, spent, need float64, log *Log) time.Duration {
	switch {
	case b.Kind == TokenBucket:
		return b.Wait(spent, need)
	case spent+need-b.size() <= windowSlack:
		return 0
	case b.Kind == Permits:
		return permitRetryDelay
	}
	var first time.Duration
	periods := max(math.Ceil(need/b.size()-windowSlack)-1, 0)
	if b.Kind == CalendarWindow {
		first = time.Duration(b.Calendar.Around(t.Wall()).End - t.Wall())
		periods = b.countFurtherPeriods(spent, need)
	} else if short := spent + need - (periods+1)*b.size(); short > windowSlack {
		first = time.Duration(log.reaches(short, t.Now)-t.Now) + b.Period
	}
	return first + time.Duration(min(periods*float64(b.Period), float64(maxRefillTime)))
}

// countFurtherPeriods returns how many periods after its next renewal a window has had need tokens.
func (b *Bucket) countFurtherPeriods(spent, need float64) float64 {
	return max(math.Ceil((need-max(b.size()-spent, 0))/b.size()-windowSlack)-1, 0)
}

// FullIn returns the time until nothing is spent. For permits it is zero.
func (b *Bucket) FullIn(t Time, spent float64, log *Log) time.Duration {
	switch {
	case b.Kind == Permits:
		return 0
	case b.Kind == CalendarWindow && spent > windowSlack:
		return time.Duration(b.Calendar.Around(t.Wall()).End - t.Wall())
	}
	return b.WaitFrom(t, spent, b.size(), log)
}

// Refund returns what is spent once tokens have been refunded to the window that was
// open at takenAt, a time by the wall clock. If that window has ended, they are lost.
func (b *Bucket) Refund(t Time, spent, tokens float64, takenAt int64, log *Log) float64 {
	switch {
	case !b.StillCounts(t, takenAt):
		tokens = 0
	case b.Kind == SlidingWindow:
		tokens = log.refund(takenAt-t.Skew, tokens)
	}
	return max(spent-tokens, 0)
}

// StillCounts reports whether a window still counts at t what was taken at a time by the wall clock.
func (b *Bucket) StillCounts(t Time, takenAt int64) bool {
	if b.Kind == SlidingWindow {
		return takenAt+int64(b.Period) > t.Wall()
	}
	return b.IsOpen(t, takenAt)
}

// CanMerge reports whether tokens that were taken at two times by the wall clock can
// be refunded as if all had been taken at the later one.
func (b *Bucket) CanMerge(earlier, later int64) bool {
	if b.Kind == SlidingWindow {
		return earlier/b.cellLength() == later/b.cellLength()
	}
	return b.IsOpen(Time{Now: later}, earlier)
}

// IsOpen reports whether a time by the wall clock is in the calendar window of t.
// Under other kinds it always is.
func (b *Bucket) IsOpen(t Time, wall int64) bool {
	return b.Kind != CalendarWindow || b.Calendar.Around(t.Wall()).has(wall)
}
