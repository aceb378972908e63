package memory

import (
	"math"
	"runtime"
	"sync/atomic"
)

// A bucket's id packs 48 bits of its key's hash (the rest chose the shard), two
// flags and the tag of its limit. Zero marks a slot with no bucket.
const (
	tagMask = 1<<14 - 1
	// hasSideState marks a bucket that may have an entry in its shard's carryovers or refundables,
	// and so is used only under the shard's lock.
	hasSideState = 1 << 14
	// keyless marks global and overflow buckets, which MaxKeys does not count.
	keyless  = 1 << 15
	nameMask = ^uint64(hasSideState | tagMask)
)

// nameOf returns the part of an id that comes from a hash. It is never zero.
func nameOf(hash uint64) uint64 { return max(hash&^(1<<16-1), 1<<16) }

// slot stores a bucket in 24 bytes with no pointer, which the garbage collector
// skips. Its time is its lock, so a decision on an existing key writes to one cache
// line and to nothing that other keys need.
//
// Changing the id takes the shard's lock too, so either lock is enough to read it.
type slot struct {
	id    uint64
	at    atomic.Int64 // by the store's clock
	spent float64      // tokens missing at that time; above the burst it is debt
}

const (
	// held is the time of a locked slot.
	held = math.MinInt64
	// A slot is held for nanoseconds. If this many tries all find it held, its
	// holder was preempted or waits for a slot of ours, or the slot has moved.
	maxLockTries = 3
	// spinCount is the iterations of an empty loop between tries, under a microsecond. Looking
	// sooner would take the cache line from a holder that is still using it.
	spinCount = 3000
)

// tryLock returns the bucket's time, which must be stored again to unlock it.
// Swapping before reading fetches the cache line once, not twice.
func (s *slot) tryLock() (at int64, ok bool) {
	if at = s.at.Swap(held); at != held {
		return at, true
	}
	return s.retryLock()
}

func (s *slot) retryLock() (at int64, ok bool) {
	for range maxLockTries {
		for range spinCount { // Go has no pause instruction
		}
		if at = s.at.Swap(held); at != held {
			return at, true
		}
	}
	return 0, false
}

// lock waits for the slot. Only the holder of the shard's lock may wait, and all
// others give up, which rules out deadlock.
func (s *slot) lock() (at int64) {
	for {
		if at, ok := s.tryLock(); ok {
			return at
		}
		runtime.Gosched()
	}
}

// unlock stores the bucket's time.
func (s *slot) unlock(at int64) { s.at.Store(at) }
