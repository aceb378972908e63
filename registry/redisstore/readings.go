package redisstore

import (
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// readingTTL bounds how long another replica's refund or reset goes unseen.
const readingTTL = time.Second

// readings remembers what Redis last said of the buckets of refused calls, so
// that a flood from a refused client never reaches it. A new entry replaces the
// one at its index.
type readings [1 << 14]atomic.Pointer[reading]

type reading struct {
	bucket  uint64
	quota   meter.Quota
	balance float64
	// A window's wait is known only for the need that was asked about.
	need float64
	wait time.Duration
	// Redis decided between sent and answered. The first says how long a
	// refusal surely holds, and the second when it is surely over.
	sent, answered time.Duration
}

func (all *readings) entry(bucket uint64) *atomic.Pointer[reading] {
	return &all[bucket%uint64(len(all))]
}

func (all *readings) of(bucket uint64) *reading {
	if r := all.entry(bucket).Load(); r != nil && r.bucket == bucket {
		return r
	}
	return nil
}

// note keeps a bucket's balance if its call was refused, or if that updates a reading.
func (all *readings) note(bucket uint64, o *operation, balance float64, refused bool, sent, answered time.Duration) {
	if old := all.of(bucket); refused || old != nil && answered-old.sent < readingTTL {
		all.entry(bucket).Store(&reading{bucket, o.limit.Quota, balance, o.need, o.result.Wait, sent, answered})
	}
}

func (all *readings) forget(bucket uint64) {
	if all.of(bucket) != nil {
		all.entry(bucket).Store(nil)
	}
}

// foundFull reports whether a recent reading left no permit.
func (all *readings) foundFull(bucket uint64, now time.Duration) bool {
	r := all.of(bucket)
	return r != nil && r.balance < 1 && now-r.sent < readingTTL
}

// recall sets the BucketRequest's result if there is a recent reading. The BucketRequest is
// refused only if Redis would surely refuse it too.
func (all *readings) recall(c *store.BucketRequest, bucket uint64, epoch time.Time, now time.Duration) bool {
	r := all.of(bucket)
	if r == nil || r.quota != c.Limit.Quota || now-r.sent > readingTTL || c.Limit.Since.Sub(epoch) > r.sent {
		return false
	}
	if r.quota.IsWindow() {
		if c.Result = (store.Result{Balance: r.balance}); c.Need <= r.balance {
			return true
		}
		c.Wait, c.Refused = r.answered+r.wait-now, true
		return c.Need == r.need && r.sent+r.wait-now > c.MaxWait
	}
	spent := float64(r.quota.Burst) - r.balance
	minSpent, maxSpent := c.Limit.Refill(spent, int64(now-r.sent)), c.Limit.Refill(spent, int64(now-r.answered))
	c.Result = store.Result{Wait: c.Limit.Wait(maxSpent, c.Need), Balance: c.Limit.Balance(maxSpent), Refused: c.Limit.Wait(minSpent, c.Need) > c.MaxWait}
	return true
}
