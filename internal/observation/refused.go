package observation

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/sketch"
)

const (
	// A client is in one of the ways of its set.
	sets, ways = 32, 4

	cellLength, cellCount = 5 * time.Second, 24
	// Memory is how far back a client's refusals are counted.
	Memory = cellLength * cellCount
	// Lately is how far back its rates are measured, give or take a cell.
	Lately = 2 * cellLength
)

// RefusedClients tracks the clients that one limit refuses most, in fixed memory.
// A sketch counts all refusals, so a heavy client gets an entry however many light
// ones there are. It keeps labels, never keys. Times are from any epoch.
type RefusedClients struct {
	hashes  [sets][ways]atomic.Uint64
	clients [sets][ways]atomic.Pointer[TrackedClient]
	// crowdedAt is when a client last found no free entry.
	crowdedAt atomic.Int64

	mu     sync.Mutex
	sketch sketch.Usage
}

// TrackedClient is one of those clients.
type TrackedClient struct {
	label string
	// address is its key, if that is no secret.
	address key.Key
	since   time.Duration
	// earlier is the sketch's count of its refusals before then.
	earlier float64

	mu          sync.Mutex
	quota       *resolver.Quota
	lastRefused time.Duration
	newest      int64 // the number of the latest cell
	cells       [cellCount]cell
}

type cell struct{ sent, refused, onlyHere, tokens float32 }

var scatter = rand.Uint64() | 1

func hashOf(k key.Key) uint64 {
	stored := key.Stored(k)
	hash := (stored.Number ^ stored.Space) * scatter
	return hash ^ hash>>32 | 1
}

func setOf(hash uint64) uint64 { return hash >> 59 % sets }

// Find returns nil unless the client is tracked. It works on a nil r.
func (r *RefusedClients) Find(k key.Key) *TrackedClient {
	if r == nil {
		return nil
	}
	return r.find(k)
}

func (r *RefusedClients) find(k key.Key) *TrackedClient {
	hash := hashOf(k)
	set := setOf(hash)
	for way := range r.hashes[set] {
		if r.hashes[set][way].Load() == hash {
			return r.clients[set][way].Load()
		}
	}
	return nil
}

// Consider counts a refusal of a client that is not tracked, and returns it if it now is.
func (r *RefusedClients) Consider(k key.Key, now time.Duration) *TrackedClient {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f := r.find(k); f != nil {
		return f
	}
	hash := hashOf(k)
	r.sketch.Age(now, Memory/2)
	refusals, set := r.sketch.Add(hash, 1), setOf(hash)
	weakest, minWeight := 0, r.clients[set][0].Load().weight(now)
	for way := 1; way < ways; way++ {
		if weight := r.clients[set][way].Load().weight(now); weight < minWeight {
			weakest, minWeight = way, weight
		}
	}
	if minWeight > 0 {
		r.crowdedAt.Store(int64(now) + 1)
	}
	if refusals <= 1.5*minWeight { // or clients that are alike would evict each other
		return nil
	}
	f := &TrackedClient{label: k.String(), since: now, earlier: refusals, newest: int64(now / cellLength)}
	if key.HasRange(k) {
		f.address = k
	}
	r.clients[set][weakest].Store(f)
	r.hashes[set][weakest].Store(hash)
	return f
}

// weight works on a nil f.
func (f *TrackedClient) weight(now time.Duration) (refusals float64) {
	if f == nil {
		return 0
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if now-f.since < Memory {
		refusals = f.earlier
	}
	return refusals + float64(f.sum(now, cellCount).refused)
}

// Call is one decision under one limit.
type Call struct {
	Quota  *resolver.Quota
	Tokens float64
	// OnlyHere is set if a limit in shadow refused a call that was admitted.
	Refused, OnlyHere bool
}

// Count notes one of the client's calls.
func (f *TrackedClient) Count(call Call, now time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.advance(now)
	c := &f.cells[f.newest%cellCount]
	f.quota, c.sent, c.tokens = call.Quota, c.sent+1, c.tokens+float32(call.Tokens)
	if call.Refused {
		f.lastRefused, c.refused = now, c.refused+1
	}
	if call.OnlyHere {
		c.onlyHere++
	}
}

func (f *TrackedClient) advance(now time.Duration) {
	due := int64(now / cellLength)
	for f.newest = max(f.newest, due-cellCount); f.newest < due; {
		f.newest++
		f.cells[f.newest%cellCount] = cell{}
	}
}

func (f *TrackedClient) sum(now time.Duration, cells int64) (total cell) {
	f.advance(now)
	for number := max(f.newest-cells+1, 0); number <= f.newest; number++ {
		c := f.cells[number%cellCount]
		total = cell{total.sent + c.sent, total.refused + c.refused, total.onlyHere + c.onlyHere, total.tokens + c.tokens}
	}
	return total
}

// Client is what is known of a client that has been refused within [Memory].
type Client struct {
	Label string
	// Address is its key, if that is an address or a network.
	Address key.Key
	Quota   *resolver.Quota
	// Refusals and OnlyHere count from when it was tracked, within Memory.
	Refusals, OnlyHere uint64
	LastRefused        time.Duration // ago
	// These are for each second, [Lately].
	Sent, Refused, Tokens float64
}

// List also reports whether other clients have been refused, that there was no room for.
func (r *RefusedClients) List(now time.Duration) (clients []Client, more bool) {
	for set := range r.clients {
		for way := range r.clients[set] {
			if f := r.clients[set][way].Load(); f != nil {
				if c := f.describe(now); c.Refusals > 0 {
					clients = append(clients, c)
				}
			}
		}
	}
	crowdedAt := time.Duration(r.crowdedAt.Load())
	return clients, crowdedAt > 0 && now-crowdedAt < Memory
}

func (f *TrackedClient) describe(now time.Duration) Client {
	f.mu.Lock()
	defer f.mu.Unlock()
	all, lately := f.sum(now, cellCount), f.sum(now, int64(Lately/cellLength))
	seconds := max(min(Lately-cellLength+now%cellLength, now-f.since), time.Second).Seconds()
	return Client{
		f.label, f.address, f.quota, uint64(all.refused), uint64(all.onlyHere), now - f.lastRefused,
		float64(lately.sent) / seconds, float64(lately.refused) / seconds, float64(lately.tokens) / seconds,
	}
}
