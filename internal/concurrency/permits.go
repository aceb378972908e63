// Package concurrency counts the calls in flight in this process, and orders those
// that wait for a permit.
package concurrency

import (
	"slices"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/internal/overload"
)

// Key names one client of one limit. It points into no plan, so a permit that was
// acquired before a reload is counted, and released, after it.
type Key struct{ Limit, Client uint64 }

func (k Key) shardIndex() uint8 { return uint8(k.Limit ^ k.Client) }

// Permit is one call's request under one concurrency limit, and then its permit.
type Permit struct {
	Key
	MaxInFlight int
	// Holder, unless it is zero, is the client that the permit counts for when waiters are ordered.
	Holder uint64
	// Adaptive is set if the limit finds its own number, up to MaxInFlight.
	Adaptive *AdaptiveLimiter
	Method   *overload.Method
	// Shadow permits refuse no call.
	Shadow bool
	// Unavailable is the result that the limit has been reached.
	Unavailable bool
	// Held is set while the permit is counted, and isTimed while Adaptive times its call.
	Held, isTimed bool
	call          overload.Call
}

func (p *Permit) currentLimit() int {
	if p.Adaptive != nil {
		return min(p.MaxInFlight, p.Adaptive.controller.ConcurrencyLimit())
	}
	return p.MaxInFlight
}

// Permits counts calls in flight. A key with none has no entry. Its zero value is ready.
type Permits struct{ shards [256]shard }

// Check reports whether Acquire would succeed, and acquires nothing.
func (all *Permits) Check(permits []Permit, now time.Duration) bool {
	return all.decide(permits, now, false)
}

// Acquire acquires all the permits that are not held yet, or none, so that a call which
// one limit refuses is never counted under another. Only an adaptive limit needs now.
func (all *Permits) Acquire(permits []Permit, now time.Duration) bool {
	return all.decide(permits, now, true)
}

func (all *Permits) decide(permits []Permit, now time.Duration, acquires bool) (available bool) {
	shardIndexes := make([]uint8, 0, 8)
	for i := range permits {
		shardIndexes = append(shardIndexes, permits[i].shardIndex())
	}
	if len(shardIndexes) > 1 {
		slices.Sort(shardIndexes)
		shardIndexes = slices.Compact(shardIndexes)
	}
	for _, i := range shardIndexes {
		all.shards[i].mu.Lock()
	}
	available = true
	for i := range permits {
		p := &permits[i]
		s := &all.shards[p.shardIndex()]
		if p.Adaptive != nil {
			p.Adaptive.recordArrival(now, p.Shadow)
			s.serveWaiters(p.Key) // its limit may have risen
		}
		p.Unavailable = !p.Held && s.countHeld(p) >= p.currentLimit()
		available = available && (!p.Unavailable || p.Shadow)
	}
	for i := 0; acquires && available && i < len(permits); i++ {
		p := &permits[i]
		// An adaptive limit in shadow must see every call, to know what would have queued.
		if !p.Held && (!p.Unavailable || p.Adaptive != nil) {
			all.shards[p.shardIndex()].hold(p)
		}
		if p.Adaptive != nil {
			p.isTimed, p.call = true, p.Adaptive.controller.Start(now, p.Method)
		}
	}
	// This may give out permits, so it must not come between a check and its acquisition.
	for i := range permits {
		if p := &permits[i]; !p.Unavailable {
			all.shards[p.shardIndex()].wakeHeadBelow(p)
		}
	}
	for _, i := range shardIndexes {
		all.shards[i].mu.Unlock()
	}
	return available
}

// Release gives p, if it is held, to the next waiter. Only an adaptive limit needs now and result.
func (all *Permits) Release(p *Permit, now time.Duration, result overload.Result) {
	if !p.Held {
		return
	}
	s := &all.shards[p.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.isTimed {
		p.Adaptive.recordFinish(now, p.call, result)
	}
	p.Held, p.isTimed = false, false
	s.addHeld(p, -1)
	s.serveWaiters(p.Key)
}

// Transfer moves a permit that is held to a later attempt of the same call, ahead of any waiter.
func (all *Permits) Transfer(from, to *Permit, now time.Duration) {
	s := &all.shards[from.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	if from.isTimed {
		from.Adaptive.recordFinish(now, from.call, overload.Untimed)
	}
	s.hold(to) // its Holder may be another
	s.addHeld(from, -1)
	s.serveWaiters(from.Key)
	from.Held, from.isTimed = false, false
}

// Count returns the permits held under a key that is not adaptive, and the
// MaxInFlight that the last of them was acquired under.
func (all *Permits) Count(key Key) (held, maxInFlight int) {
	s := &all.shards[key.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[key].held, s.counts[key].maxInFlight
}

// CountByLimit returns the permits held by Key.Limit, except for adaptive limits.
func (all *Permits) CountByLimit() map[uint64]int {
	totals := map[uint64]int{}
	for i := range all.shards {
		s := &all.shards[i]
		s.mu.Lock()
		for key, count := range s.counts {
			totals[key.Limit] += count.held
		}
		s.mu.Unlock()
	}
	return totals
}

// shard has the keys of one shardIndex. Its methods need its lock.
type shard struct {
	mu     sync.Mutex
	counts map[Key]permitCount
	// queues are for the keys that have waiters, or count their holders.
	queues       map[Key]*permitQueue
	peakKeyCount int
	_            [32]byte // one cache line each
}

type permitCount struct{ held, maxInFlight int }

func (s *shard) countHeld(p *Permit) int {
	if p.Adaptive != nil {
		return p.Adaptive.held
	}
	return s.counts[p.Key].held
}

func (s *shard) hold(p *Permit) {
	p.Held = true
	s.addHeld(p, 1)
}

func (s *shard) addHeld(p *Permit, change int) {
	if p.Holder != 0 {
		s.queueOf(p.Key).addHeld(p.Holder, change)
	}
	if p.Adaptive != nil {
		p.Adaptive.held += change
		return
	}
	count := s.counts[p.Key]
	count.held += change
	if change > 0 {
		count.maxInFlight = p.MaxInFlight
	}
	if count.held > 0 {
		if s.counts == nil {
			s.counts = map[Key]permitCount{}
		}
		s.counts[p.Key] = count
		s.peakKeyCount = max(s.peakKeyCount, len(s.counts))
		return
	}
	delete(s.counts, p.Key)
	if len(s.counts) == 0 && s.peakKeyCount > 8 {
		s.counts, s.peakKeyCount = nil, 0 // a map never shrinks
	}
}
