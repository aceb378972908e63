// Package registry keeps token buckets by key, in bounded memory.
//
// Most programs use only [Quota]. Make a [Registry] to change how many keys a
// limiter tracks, or to share buckets between limiters.
package registry

import (
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
)

// Quota sizes a token bucket. The bucket starts full, and in any time T it
// admits at most Burst + Rate × T. The zero Quota means "not set".
type Quota struct {
	// Rate is tokens per second. rate.Inf admits everything.
	Rate rate.Limit
	// Burst is the size of the bucket. Zero means Rate, rounded up.
	Burst int
}

// Store is where a limiter keeps its buckets: a [Registry] in this process, or
// a redisstore.Store that replicas share.
type Store interface{ store.Opaque }

// Config sizes a [Registry].
type Config struct {
	// MaxKeys bounds the buckets held, at under 40 bytes each. Sliding windows and
	// quotas from ServerConfig.Quota take more. Zero means 1,048,576.
	MaxKeys int
	// TTL is how long a bucket must be idle before it is dropped. It must also
	// have refilled, so cleanup never grants quota. Zero means one minute.
	TTL time.Duration
}

type handle = store.Handle

// Registry is the in-process [Store]. It holds a seeded hash of each key,
// never the key.
//
// At MaxKeys, refilled buckets make room first. If none has refilled, no debt
// is forgiven: newcomers share overflow buckets, and a key's own bucket later
// starts from what its overflow bucket had spent.
type Registry struct {
	handle
	buckets *memory.Store
}

// New returns an empty registry.
func New(config Config) (*Registry, error) {
	if config.MaxKeys < 0 || config.TTL < 0 {
		return nil, fmt.Errorf("registry: MaxKeys (%d) and TTL (%v) must not be negative", config.MaxKeys, config.TTL)
	}
	buckets := memory.New(memory.Config(config))
	return &Registry{store.Wrap(buckets), buckets}, nil
}

// Len returns the number of per-key buckets held. It never passes MaxKeys.
func (r *Registry) Len() int { return r.buckets.Stats().Keys }

// Close stops cleanup. Calls still in progress get correct decisions, and
// closing twice is harmless.
func (r *Registry) Close() error {
	r.buckets.Close()
	return nil
}
