// Package memory is the store that keeps buckets in this process, in bounded memory.
package memory

import (
	"cmp"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	defaultMaxKeys = 1 << 20
	defaultTTL     = time.Minute
	// globalShards hold the buckets of global limits, so that no key's growth or
	// cleanup stalls a bucket that every call needs.
	globalShards = 16
)

// Config is registry.Config, with no negative value.
type Config struct {
	MaxKeys int
	TTL     time.Duration
}

// Store is a set of sharded hash tables. A table is searched with no lock, and
// each bucket is its own lock, so decisions on existing keys share nothing.
type Store struct {
	clock     clock
	shards    []shard // those for keys, then those for global limits
	shardMask uint64
	ttl       time.Duration
	maxKeys   int

	// capacity is the part of MaxKeys that no shard has acquired. Shards acquire capacityStep
	// keys at a time, so that new keys rarely touch a shared counter.
	capacity     *atomic.Int64
	capacityStep int64

	resets resets
	store.Reservations

	sweepDue atomic.Bool
	sweepMu  sync.Mutex
	sweeper  *time.Timer
	closed   bool
}

// New returns an empty store.
func New(config Config) *Store {
	maxKeys := cmp.Or(config.MaxKeys, defaultMaxKeys)
	// A shard needs enough keys to find one to evict, and few enough to grow or
	// sweep in microseconds. An id leaves 16 bits of the hash to choose it.
	count := min(max(maxKeys/128, 1), max(maxKeys/8192, 128), 1<<16)
	count = 1 << (bits.Len(uint(count)) - 1)
	m := &Store{
		shards:       make([]shard, count+globalShards),
		shardMask:    uint64(count - 1),
		ttl:          cmp.Or(config.TTL, defaultTTL),
		maxKeys:      maxKeys,
		capacity:     new(atomic.Int64),
		capacityStep: int64(min(max(maxKeys/count/128, 1), 64)),
	}
	m.clock.start()
	m.capacity.Store(int64(maxKeys))
	return m
}

// Stats implements [store.Store].
func (m *Store) Stats() store.Stats {
	var stats store.Stats
	for i := range m.shards {
		s := &m.shards[i]
		s.mu.Lock()
		stats.Keys += s.keys
		stats.Overflowed += s.overflowed
		s.mu.Unlock()
	}
	stats.Keys = min(stats.Keys, m.maxKeys) // capacity may have moved between shards meanwhile
	return stats
}

// Close stops cleanup. Calls still in progress get correct decisions, and
// closing twice is harmless.
func (m *Store) Close() {
	m.sweepMu.Lock()
	defer m.sweepMu.Unlock()
	m.closed = true
	if m.sweeper != nil {
		m.sweeper.Stop()
	}
}
