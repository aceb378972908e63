package meter

import "time"

// Refill returns what a token bucket has still spent after some time. Time that runs backwards
// counts as none.
func (b *Bucket) Refill(spent float64, elapsed int64) float64 {
	if spent -= float64(max(elapsed, 0)) * b.perNano; spent > 0 {
		return spent
	}
	return 0
}

// Wait returns the time until a token bucket has had the tokens needed.
func (b *Bucket) Wait(spent, need float64) time.Duration {
	if short := spent + need - b.size(); short > 0 {
		return b.waitFor(short)
	}
	return 0
}

// waitFor forgives float rounding: a shortfall that refills within a nanosecond.
func (b *Bucket) waitFor(short float64) time.Duration {
	if short <= min(b.perNano, 1e-3) {
		return 0
	}
	return b.TimeToGain(short)
}
