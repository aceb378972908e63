package concurrency

import (
	"cmp"
	"container/heap"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// permitQueue is the waiters for one key's permits. They go by priority, then the
// holder that has the fewest permits, then age.
type permitQueue struct {
	holders map[uint64]*holder
	// waiting has the holders that have waiters.
	waiting     indexedHeap[*holder]
	waiterCount int
	// maxLimit is at least the highest MaxInFlight of the waiters, which differ if their tiers do.
	maxLimit int
	// needCounts is how many waiters need a permit of each other key too.
	needCounts map[Key]int
	// earmarks counts the earmarks on this queue's permits.
	earmarks map[Earmark]int
}

// countEarmarked returns how many free permits to keep from the waiters. An earmark
// counts only while all of them would have to wait for its other key too, and none has a higher priority.
func (q *permitQueue) countEarmarked() (count int) {
	if w := q.head(); w != nil {
		for _, key := range w.OtherKeys {
			if q.needCounts[key] == q.waiterCount {
				for priority := w.Priority; priority <= grpclimitv1.Priority_HIGH; priority++ {
					count += q.earmarks[Earmark{w.Permit.Key, key, priority}]
				}
			}
		}
	}
	return count
}

// addCount keeps counts free of zeros.
func addCount[K comparable](counts *map[K]int, key K, change int) {
	if *counts == nil {
		*counts = map[K]int{}
	}
	if (*counts)[key] += change; (*counts)[key] == 0 {
		delete(*counts, key)
	}
}

func (q *permitQueue) countWaiter(w *Waiter, change int) {
	w.count(change)
	q.waiterCount += change
	for _, key := range w.OtherKeys {
		addCount(&q.needCounts, key, change)
	}
}

// holder is one client's permits and waiters in a permitQueue.
type holder struct {
	heapIndex
	held    int
	waiters indexedHeap[*Waiter]
}

func (h *holder) Precedes(other *holder) bool {
	return h.isBefore(h.waiters[0], other, other.waiters[0])
}

// isBefore reports whether the waiter a of h goes before the waiter b of other.
func (h *holder) isBefore(a *Waiter, other *holder, b *Waiter) bool {
	if a.Priority == b.Priority && h.held != other.held {
		return h.held < other.held
	}
	return a.Precedes(b)
}

// Precedes orders waiters by priority, and then by age.
func (w *Waiter) Precedes(other *Waiter) bool {
	return cmp.Or(cmp.Compare(other.Priority, w.Priority), w.Since.Compare(other.Since), cmp.Compare(w.Arrival, other.Arrival)) < 0
}

// head returns nil if nobody waits.
func (q *permitQueue) head() *Waiter {
	if len(q.waiting) == 0 {
		return nil
	}
	return q.waiting[0].waiters[0]
}

// findAbove returns the first waiter whose MaxInFlight is above heldCount, or nil.
func (q *permitQueue) findAbove(heldCount int) (first *Waiter) {
	if head := q.head(); head != nil && head.Permit.MaxInFlight > heldCount {
		return head
	}
	if q.maxLimit <= heldCount {
		return nil
	}
	q.maxLimit = 0
	for _, h := range q.waiting {
		for _, w := range h.waiters {
			q.maxLimit = max(q.maxLimit, w.Permit.MaxInFlight)
			if w.Permit.MaxInFlight > heldCount && (first == nil || h.isBefore(w, q.holders[first.Permit.Holder], first)) {
				first = w
			}
		}
	}
	return first
}

func (q *permitQueue) holderOf(id uint64) *holder {
	if q.holders[id] == nil {
		q.holders[id] = new(holder)
	}
	return q.holders[id]
}

// reorder follows any change to a holder.
func (q *permitQueue) reorder(id uint64, h *holder) {
	switch waits := len(h.waiters) > 0; {
	case waits && !h.isInHeap:
		heap.Push(&q.waiting, h)
	case waits:
		heap.Fix(&q.waiting, h.index)
	case h.isInHeap:
		heap.Remove(&q.waiting, h.index)
	}
	if !h.isInHeap && h.held == 0 {
		delete(q.holders, id)
	}
}

func (q *permitQueue) addHeld(id uint64, change int) {
	h := q.holderOf(id)
	h.held += change
	q.reorder(id, h)
}

func (q *permitQueue) add(w *Waiter) {
	h := q.holderOf(w.Permit.Holder)
	heap.Push(&h.waiters, w)
	q.reorder(w.Permit.Holder, h)
	q.countWaiter(w, 1)
	q.maxLimit = max(q.maxLimit, w.Permit.MaxInFlight)
}

func (q *permitQueue) remove(w *Waiter) {
	h := q.holders[w.Permit.Holder]
	heap.Remove(&h.waiters, w.index)
	q.reorder(w.Permit.Holder, h)
	q.countWaiter(w, -1)
}

// heapIndex is embedded by the elements of an indexedHeap.
type heapIndex struct {
	index    int
	isInHeap bool
}

func (i *heapIndex) SetIndex(to heapIndex) { *i = to }

// indexedHeap implements heap.Interface for elements that know their index.
type indexedHeap[T interface {
	Precedes(T) bool
	SetIndex(heapIndex)
}] []T

func (h indexedHeap[T]) Len() int           { return len(h) }
func (h indexedHeap[T]) Less(i, j int) bool { return h[i].Precedes(h[j]) }

func (h indexedHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].SetIndex(heapIndex{i, true})
	h[j].SetIndex(heapIndex{j, true})
}

func (h *indexedHeap[T]) Push(x any) {
	element, _ := x.(T)
	element.SetIndex(heapIndex{len(*h), true})
	*h = append(*h, element)
}

func (h *indexedHeap[T]) Pop() any {
	last := len(*h) - 1
	element := (*h)[last]
	element.SetIndex(heapIndex{})
	clear((*h)[last:])
	*h = (*h)[:last]
	return element
}
