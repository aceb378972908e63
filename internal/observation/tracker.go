package observation

import (
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
)

const (
	// maxTrackingLimits bounds the limits that track clients at once, at under 100 KB each.
	maxTrackingLimits = 128
	// lastRefusedPrecision keeps lastRefused from being written often, as all processors read it.
	lastRefusedPrecision = 100 * time.Millisecond
)

// Tracker tracks the most refused clients of a limiter's limits. Its zero value is ready.
type Tracker struct{ trackingLimitCount atomic.Int32 }

// Refusals is what a [Tracker] keeps of one limit, through reloads. Its zero value is ready.
type Refusals struct {
	clients     atomic.Pointer[RefusedClients] // nil while there is none
	lastRefused atomic.Int64
	onlyHere    atomic.Uint64
}

// IsTracking reports whether k is one of the limit's most refused clients.
func (r *Refusals) IsTracking(k key.Key) bool { return r.clients.Load().Find(k) != nil }

// Record counts one decision under a limit. The key is zero if the limit is global.
func (t *Tracker) Record(r *Refusals, k key.Key, call Call, now time.Duration) {
	if call.Refused && int64(now) >= r.lastRefused.Load() {
		r.lastRefused.Store(int64(now + lastRefusedPrecision))
	}
	if call.OnlyHere {
		r.onlyHere.Add(1)
	}
	tracked := r.clients.Load().Find(k)
	if tracked == nil && call.Refused && !k.IsZero() {
		hasCapacity := t.trackingLimitCount.Load() < maxTrackingLimits
		if r.clients.Load() == nil && hasCapacity && r.clients.CompareAndSwap(nil, new(RefusedClients)) {
			t.trackingLimitCount.Add(1)
		}
		if clients := r.clients.Load(); clients != nil {
			tracked = clients.Consider(k, now)
		}
	}
	if tracked != nil {
		tracked.Count(call, now)
	}
}

// Describe fills in the states of all of a limiter's limits from their refusals, which have the
// same order. It frees the clients of limits that have stopped refusing, or are gone.
func (t *Tracker) Describe(states []LimitState, refusals []*Refusals, now time.Duration) {
	var trackingLimitCount int32
	for i, r := range refusals {
		state := &states[i]
		state.OnlyHere, state.LastRefused = r.onlyHere.Load(), -1
		if last := time.Duration(r.lastRefused.Load()); last != 0 {
			state.LastRefused = max(now+lastRefusedPrecision-last, 0)
		}
		if state.LastRefused > Memory {
			r.clients.Store(nil)
		}
		if clients := r.clients.Load(); clients != nil {
			trackingLimitCount++
			state.Clients = func() ([]Client, bool) { return clients.List(now) }
		} else {
			hasUntracked := !state.IsGlobal() && state.LastRefused >= 0 && state.LastRefused < Memory
			state.Clients = func() ([]Client, bool) { return nil, hasUntracked }
		}
	}
	t.trackingLimitCount.Store(trackingLimitCount)
}
