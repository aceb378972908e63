package memory

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/store"
)

// resets records when buckets were reset. What was taken before then cannot be
// refunded, as that would undo what has been spent since.
type resets struct {
	// latest is later than every TakenAt before it, even on a clock that stands still.
	latest atomic.Int64

	mu       sync.Mutex
	byBucket map[uint64]reset
}

// reset expires when all that was taken before it would have refilled anyway.
type reset struct{ at, expires int64 }

const minResetTTL, maxResetTTL = time.Hour, 1000 * 24 * time.Hour

func (all *resets) record(r *store.BucketRequest, wall int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byBucket == nil {
		all.byBucket = map[uint64]reset{}
	}
	all.latest.Store(max(wall, all.latest.Load()) + 1)
	ttl := min(max(2*r.Limit.Period, r.Limit.TimeToGain(float64(r.Limit.Burst)), minResetTTL), maxResetTTL)
	all.byBucket[r.Hash()] = reset{all.latest.Load(), wall + int64(ttl)}
}

// isVoid reports whether a refund is of tokens that were taken before a reset.
func (all *resets) isVoid(bucket uint64, takenAt int64) bool {
	if takenAt == 0 || takenAt >= all.latest.Load() {
		return false
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	return takenAt < all.byBucket[bucket].at
}

func (all *resets) sweep(wall int64) {
	all.mu.Lock()
	defer all.mu.Unlock()
	maps.DeleteFunc(all.byBucket, func(_ uint64, old reset) bool { return old.expires < wall })
	if len(all.byBucket) == 0 {
		all.byBucket = nil
	}
}
