package memory

import (
	"sync"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// shard is one table of buckets. Decisions on existing keys read only its first
// cache line; adding, changing and dropping buckets take its lock.
type shard struct {
	table atomic.Pointer[table] // nil while the shard is empty
	// limits is indexed by tag, a small number that a slot has instead of a pointer.
	limits atomic.Pointer[[]atomic.Pointer[store.Limit]]
	_      [48]byte

	mu sync.Mutex
	// now never goes back, so a caller that read the clock before a bucket was
	// dropped cannot have the same time credited twice.
	now meter.Time
	// buckets counts the slots in use, touched those that are not free, and keys
	// the buckets that MaxKeys counts.
	buckets, touched, keys int
	// allowance is the number of keys this shard may add before it requests more
	// of the store's capacity.
	allowance    int
	overflowed   uint64
	bucketsByTag []int
	evictions    evictionCounts
	// These are indexed by bucket name.
	carryovers  map[uint64]meter.Carryover
	permits     map[uint64]permitCount
	refundables map[uint64]*refundable

	reservationCount int64
	_                [56]byte
}

func (s *shard) lock(t meter.Time) {
	s.mu.Lock()
	s.now = meter.Time{Now: max(s.now.Now, t.Now), Skew: t.Skew}
}

// limitOf needs the lock of the shard or of the bucket's slot.
func (s *shard) limitOf(id uint64) *store.Limit { return (*s.limits.Load())[id&tagMask].Load() }

// find returns the slot of the named bucket, or a nil table. The shard must be locked.
func (s *shard) find(name uint64) (*table, int) {
	if t := s.table.Load(); t != nil && name > outOfTags {
		for i := range t.search(name) {
			if t.slots[i].id&nameMask == name {
				return t, i
			}
		}
	}
	return nil, 0
}

// findTag returns l's tag, or else one that is unused.
func (s *shard) findTag(l *store.Limit) int {
	unused := len(s.bucketsByTag)
	for tag, buckets := range s.bucketsByTag {
		if buckets == 0 {
			unused = tag
		} else if s.limitOf(uint64(tag)) == l {
			return tag
		}
	}
	return unused
}

// acquireTag counts one more bucket of l. It fails if the shard has run out of tags.
func (s *shard) acquireTag(l *store.Limit) (uint64, bool) {
	tag := s.findTag(l)
	if tag > tagMask {
		return 0, false
	}
	if tag == len(s.bucketsByTag) {
		limits := make([]atomic.Pointer[store.Limit], 2*tag+1)
		for old := range tag {
			limits[old].Store(s.limitOf(uint64(old)))
		}
		s.limits.Store(&limits)
		s.bucketsByTag = append(s.bucketsByTag, make([]int, min(tag+1, tagMask+1-tag))...)
	}
	s.bucketsByTag[tag]++
	if s.bucketsByTag[tag] == 1 {
		(*s.limits.Load())[tag].Store(l)
	}
	return uint64(tag), true
}

func (s *shard) releaseTag(id uint64) {
	tag := id & tagMask
	s.bucketsByTag[tag]--
	if s.bucketsByTag[tag] == 0 {
		(*s.limits.Load())[tag].Store(nil)
	}
}

// add makes a bucket with that much spent. It fails if the shard has run out of tags.
func (s *shard) add(name uint64, network uint8, l *store.Limit, spent float64) bool {
	b := bucket{At: s.now.Now, limit: taggedLimit(l), meter: l.Bucket}
	tag, ok := s.acquireTag(b.limit)
	if !ok {
		return false
	}
	b.id = name | tag
	b.setSpent(s.now, spent)
	t := s.table.Load()
	if t == nil || (s.touched+1)*20 > len(t.slots)*17 {
		t = s.rebuild()
	}
	i := t.vacancy(name)
	t.slots[i].lock() // a search that read an old mark may hold it
	s.save(t, i, &b)
	t.networks[i] = network
	if t.mark(i, markOf(name)) == free {
		s.touched++
	}
	s.buckets++
	if name&keyless == 0 {
		s.keys++
		s.allowance--
	}
	return true
}

// drop removes the bucket that was loaded from slot i, and unlocks the slot.
func (s *shard) drop(t *table, i int, b *bucket) {
	if t.logs != nil {
		t.logs[i] = nil
	}
	t.slots[i].id = 0
	t.slots[i].unlock(0)
	if t.vacate(i) {
		s.touched--
	}
	s.releaseTag(b.id)
	delete(s.carryovers, b.name())
	delete(s.refundables, b.name())
	s.buckets--
	if b.id&keyless == 0 {
		s.keys--
		s.allowance++
	}
}

// rebuild moves the buckets to a table that they fill to 68%. It is rebuilt
// again at 85%, so at 26 bytes a slot a bucket costs 31 to 38. The old slots stay
// locked, which sends their late readers to the shard's lock and the new table.
func (s *shard) rebuild() *table {
	t := newTable((s.buckets + 1) * 25 / 17)
	if old := s.table.Load(); old != nil {
		for i := range old.slots {
			if old.slots[i].id != 0 {
				t.fill(old, i)
			}
		}
	}
	s.touched = s.buckets
	s.table.Store(t)
	return t
}
