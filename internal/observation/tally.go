package observation

import (
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
)

// Counts is indexed by Outcome.
type Counts [outcomes]uint64

// Tally counts events, in stripes of whole cache lines so that processors do
// not contend. One that is never used has none.
type Tally struct {
	stripes atomic.Pointer[[]stripe]
}

type stripe [(outcomes + 7) &^ 7]atomic.Uint64

// A pool keeps each number on one processor, and with it that stripe.
var (
	lastStripe    atomic.Int32
	stripeNumbers = sync.Pool{New: func() any { return new(int(lastStripe.Add(1))) }}
)

// Add counts one event.
func (t *Tally) Add(outcome Outcome) {
	all := t.stripes.Load()
	if all == nil {
		count := min(4<<bits.Len(uint(runtime.GOMAXPROCS(0)-1)), 64)
		t.stripes.CompareAndSwap(nil, new(make([]stripe, count)))
		all = t.stripes.Load()
	}
	number, _ := stripeNumbers.Get().(*int)
	(*all)[*number&(len(*all)-1)][outcome].Add(1)
	stripeNumbers.Put(number)
}

// Sum returns the counts, and whether there has been any event.
func (t *Tally) Sum() (counts Counts, used bool) {
	all := t.stripes.Load()
	if all == nil {
		return counts, false
	}
	for i := range *all {
		for outcome := range counts {
			counts[outcome] += (*all)[i][outcome].Load()
		}
	}
	return counts, true
}
