package memory

import (
	"iter"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Each slot has a mark of one byte: free, vacated, or seven bits of its bucket's
// name under the top bit. The marks of a group of eight are searched at once.
const (
	groupSize = 8
	free      = 0x00
	vacated   = 0x02 // a search must go on past it

	lowBits  = 0x0101010101010101
	highBits = 0x8080808080808080
)

// table is an open-addressed hash table that can be searched with no lock.
// Changing it takes the shard's lock. It never changes size: a shard replaces it.
type table struct {
	marks []uint64 // one for each group; atomic once the table is shared
	slots []slot
	// networks has the network of each key's eviction group. It needs the shard's lock.
	networks []uint8
	// These columns are under the locks of the slots. Each is made for the first
	// bucket that needs it, before that is unlocked, and only such a bucket reads it.
	logs   []meter.Log
	quotas []meter.Quota
}

func newTable(size int) *table {
	// Use all of the allocation, which is rounded up to a size class.
	slots := slices.Grow([]slot(nil), (size/groupSize+1)*groupSize)
	groups := cap(slots) / groupSize
	return &table{marks: make([]uint64, groups), slots: slots[:groups*groupSize], networks: make([]uint8, groups*groupSize)}
}

func markOf(name uint64) uint64 { return name>>16&0x7f | 0x80 }

// matching sets the top bit of each byte of marks that is mark. It may also set
// it for a neighbour that differs in its lowest bit.
func matching(marks, mark uint64) uint64 {
	difference := marks ^ mark*lowBits
	return (difference - lowBits) &^ difference & highBits
}

func firstIn(group int, matches uint64) int { return group*groupSize + bits.TrailingZeros64(matches)/8 }

func (t *table) home(name uint64) int { return int((name >> 32) * uint64(len(t.marks)) >> 32) }

func (t *table) after(group int) int {
	if group++; group == len(t.marks) {
		return 0
	}
	return group
}

// candidates returns the slots of a group that may hold the name, as matches,
// and whether the search ends with this group.
func (t *table) candidates(group int, name uint64) (matches uint64, last bool) {
	marks := atomic.LoadUint64(&t.marks[group])
	return matching(marks, markOf(name)), matching(marks, free) != 0
}

// search yields the slots that may hold the name.
func (t *table) search(name uint64) iter.Seq[int] {
	return func(yield func(int) bool) {
		for group := t.home(name); ; group = t.after(group) {
			matches, last := t.candidates(group, name)
			for ; matches != 0; matches &= matches - 1 {
				if !yield(firstIn(group, matches)) {
					return
				}
			}
			if last {
				return
			}
		}
	}
}

// vacancy returns where a new name goes.
func (t *table) vacancy(name uint64) int {
	for group := t.home(name); ; group = t.after(group) {
		if unused := ^t.marks[group] & highBits; unused != 0 {
			return firstIn(group, unused)
		}
	}
}

// fill moves a bucket to a table that is not yet shared, and leaves its old slot locked.
func (t *table) fill(old *table, from int) {
	s := &old.slots[from]
	at, i := s.lock(), t.vacancy(s.id)
	t.slots[i].id, t.slots[i].spent, t.networks[i] = s.id, s.spent, old.networks[from]
	t.slots[i].unlock(at)
	t.marks[i/groupSize] |= markOf(s.id) << (i % groupSize * 8)
	if old.logs != nil {
		t.setLog(i, old.logs[from])
	}
	if old.quotas != nil {
		t.setQuota(i, old.quotas[from])
	}
}

func (t *table) setLog(i int, log meter.Log) {
	if t.logs == nil {
		t.logs = make([]meter.Log, len(t.slots))
	}
	t.logs[i] = log
}

func (t *table) setQuota(i int, quota meter.Quota) {
	if t.quotas == nil {
		t.quotas = make([]meter.Quota, len(t.slots))
	}
	t.quotas[i] = quota
}

// logOf returns nil unless l, the limit of the bucket in slot i, is a sliding window.
func (t *table) logOf(i int, l *store.Limit) *meter.Log {
	if l.Kind != meter.SlidingWindow {
		return nil
	}
	return &t.logs[i]
}

// isUnder reports whether the bucket in slot i, whose tag stands for tagged, has l's quota.
func (t *table) isUnder(i int, tagged, l *store.Limit) bool {
	return tagged == l || tagged == l.Template && t.quotas[i] == l.Quota
}

// mark returns the mark that slot i had.
func (t *table) mark(i int, mark uint64) uint64 {
	marks, shift := t.marks[i/groupSize], i%groupSize*8
	atomic.StoreUint64(&t.marks[i/groupSize], marks&^(0xff<<shift)|mark<<shift)
	return marks >> shift & 0xff
}

// vacate reports whether slot i is free again, which it can be only if no
// search has ever had to pass its group.
func (t *table) vacate(i int) bool {
	if matching(t.marks[i/groupSize], free) != 0 {
		t.mark(i, free)
		return true
	}
	t.mark(i, vacated)
	return false
}
