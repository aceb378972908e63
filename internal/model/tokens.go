package model

import "time"

// Amount is a number of tokens in fixed point. Every rate is a whole Amount for each
// nanosecond, so all arithmetic is exact.
type Amount int64

// Token is one token, or one permit.
const Token = Amount(time.Hour)

// Tokens converts a to a number of tokens.
func (a Amount) Tokens() float64 { return float64(a) / float64(Token) }

// level is the state of a token bucket at one time.
type level struct {
	at    time.Duration
	quota Quota
	// spent is above the burst for a bucket in debt.
	spent Amount
	// carryover is usage above a lowered burst. It counts again if the burst is
	// raised before carryoverEnd, when the old quota would have refilled it.
	carryover    Amount
	carryoverEnd time.Duration
	// fractional is set if spent includes a partial refill, which a float64 rounds.
	fractional bool
}

func (l level) isFull() bool { return l.spent == 0 && l.carryover == 0 }

// computeRefillTime returns the time in which q refills amount, rounded up.
func (q Quota) computeRefillTime(amount Amount) time.Duration {
	return time.Duration((max(amount, 0) + q.rate() - 1) / q.rate())
}

// computeRefill returns what q refills in elapsed, up to maxAmount.
func (q Quota) computeRefill(elapsed time.Duration, maxAmount Amount) Amount {
	if elapsed >= q.computeRefillTime(maxAmount) {
		return maxAmount
	}
	return Amount(elapsed) * q.rate()
}

// advance returns l at a later time. Refill pays off spent first, and then carryover.
func (l level) advance(now time.Duration) level {
	if !l.isFull() && now > l.at {
		refill := l.quota.computeRefill(now-l.at, l.spent+l.carryover)
		l.carryover -= max(refill-l.spent, 0)
		l.spent = max(l.spent-refill, 0)
		l.fractional = !l.isFull()
	}
	if l.carryover == 0 || now >= l.carryoverEnd {
		l.carryover, l.carryoverEnd = 0, 0
	}
	l.at = now
	return l
}

// changeQuota returns l under q. What is spent stays spent up to the new burst, and
// debt stays debt. A q that has no bucket changes nothing.
func (l level) changeQuota(q Quota) level {
	if !q.HasBucket() || isSameQuota(q, l.quota) {
		return l
	}
	if !l.isFull() {
		debt := max(l.spent-l.quota.Capacity(), 0)
		used := l.spent - debt + l.carryover
		l.carryoverEnd = max(l.carryoverEnd, l.at+l.quota.computeRefillTime(used+debt))
		l.spent, l.carryover = min(used, q.Capacity())+debt, max(used-q.Capacity(), 0)
	}
	l.quota = q
	return l.advance(l.at)
}
