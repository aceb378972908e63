package statuspage

import (
	"slices"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

const (
	sampleInterval = 5 * time.Second
	sampleCount    = 60
)

// sample counts a limit's decisions.
type sample struct {
	Admitted      uint64 `json:"admitted"`
	Refused       uint64 `json:"refused"`
	ShadowRefused uint64 `json:"shadow_refused"`
	KeyMissing    uint64 `json:"key_missing"`
	// OnlyInShadow is the part of ShadowRefused that no other limit refused.
	OnlyInShadow uint64 `json:"only_in_shadow"`
}

func (s sample) combined(other sample, by func(a, b uint64) uint64) sample {
	return sample{
		by(s.Admitted, other.Admitted), by(s.Refused, other.Refused), by(s.ShadowRefused, other.ShadowRefused),
		by(s.KeyMissing, other.KeyMissing), by(s.OnlyInShadow, other.OnlyInShadow),
	}
}

// since stops at zero, as a total drops when a limit stops covering a method.
func (s sample) since(before sample) sample {
	return s.combined(before, func(a, b uint64) uint64 { return a - min(a, b) })
}

func sum(samples ...sample) (total sample) {
	for _, s := range samples {
		total = total.combined(s, func(a, b uint64) uint64 { return a + b })
	}
	return total
}

func (s sample) sent() uint64 { return s.Admitted + s.Refused + s.ShadowRefused }

func totalOf(limit *observation.LimitState) sample {
	total := sample{OnlyInShadow: limit.OnlyHere}
	for _, counts := range limit.Counts {
		total = sum(total, sample{
			Admitted: counts[observation.Admitted] + counts[observation.Delayed], Refused: counts[observation.Refused],
			ShadowRefused: counts[observation.ShadowRefused], KeyMissing: counts[observation.KeyMissing],
		})
	}
	return total
}

// history keeps one limiter's recent samples.
type history struct {
	view    observation.View
	started time.Time

	mu      sync.Mutex
	sampled time.Time
	limits  map[resolver.ID]timeline // for those in force that have been used
}

func newHistory(view observation.View) *history {
	return &history{view: view, started: time.Now(), sampled: time.Now()}
}

type timeline struct {
	total   sample
	samples []sample // oldest first
	// alike counts the last samples in which the limit was in shadow, or not, as it is now.
	alike  int
	shadow bool
}

// advanced returns t with one more sample, which brings it up to total.
func (t timeline) advanced(total sample, shadow bool) timeline {
	kept, alike := t.samples[max(len(t.samples)+1-sampleCount, 0):], min(t.alike+1, sampleCount)
	if shadow != t.shadow && len(kept) > 0 {
		alike = 0
	}
	return timeline{total, append(slices.Clip(kept), total.since(t.total)), alike, shadow}
}

// current returns the limiter's state, its timelines up to this moment, and how long
// their last samples have been filling. With keep, those are then complete.
func (h *history) current(keep bool) (state observation.Snapshot, timelines map[resolver.ID]timeline, filling time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	state, timelines, filling = h.view.Snapshot(), map[resolver.ID]timeline{}, time.Since(h.sampled)
	for i := range state.Limits {
		if limit := &state.Limits[i]; len(limit.Counts) > 0 {
			timelines[limit.ID] = h.limits[limit.ID].advanced(totalOf(limit), limit.Shadow)
		}
	}
	if keep {
		h.limits, h.sampled = timelines, time.Now()
	}
	return state, timelines, filling
}

func (h *history) sample() { h.current(true) }
