package bench

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	ulule "github.com/ulule/limiter/v3"
	ululememory "github.com/ulule/limiter/v3/drivers/store/memory"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
	"github.com/grpclimit/grpclimit/registry"
)

const ours = "grpclimit"

// quota is a count per period, which is also the burst. Idle keys may go after ttl.
type quota struct {
	count       int
	period, ttl time.Duration
}

var (
	generous = quota{1e9, 1000 * time.Second, time.Hour} // never refuses
	stingy   = quota{1, time.Hour, time.Hour}            // refuses all but the first call
)

func (q quota) bucket() registry.Quota {
	return registry.Quota{Rate: rate.Limit(float64(q.count) / q.period.Seconds()), Burst: q.count}
}

type allow func(key string) bool

type keyed struct {
	name string
	open func(testing.TB, quota) allow
}

var peers = []keyed{
	{"sethvargo", func(tb testing.TB, q quota) allow {
		s, err := memorystore.New(&memorystore.Config{Tokens: uint64(q.count), Interval: q.period, SweepInterval: q.ttl / 2, SweepMinTTL: q.ttl})
		RequireNoError(tb, err)
		tb.Cleanup(func() { s.Close(context.Background()) })
		return func(key string) bool {
			_, _, _, ok, _ := s.Take(context.Background(), key)
			return ok
		}
	}},
	{"throttled", func(tb testing.TB, q quota) allow {
		s, err := memstore.NewCtx(0) // unbounded, which is faster than its LRU
		RequireNoError(tb, err)
		l, err := throttled.NewGCRARateLimiterCtx(s, throttled.RateQuota{MaxRate: throttled.PerDuration(q.count, q.period), MaxBurst: q.count - 1})
		RequireNoError(tb, err)
		l.SetMaxCASAttemptsLimit(1 << 30) // or contention is an error
		return func(key string) bool {
			limited, _, _ := l.RateLimitCtx(context.Background(), key, 1)
			return !limited
		}
	}},
	{"ulule", func(_ testing.TB, q quota) allow {
		l := ulule.New(ululememory.NewStoreWithOptions(ulule.StoreOptions{CleanUpInterval: q.ttl / 2}), ulule.Rate{Period: q.period, Limit: int64(q.count)})
		return func(key string) bool {
			state, _ := l.Get(context.Background(), key)
			return !state.Reached
		}
	}},
	{"ratemap", openRateMap},
}

// openRateMap is the usual hand-written map of rate.Limiter, with a sweeper.
func openRateMap(tb testing.TB, q quota) allow {
	type entry struct {
		limiter  *rate.Limiter
		lastSeen time.Time
	}
	var mu sync.Mutex
	entries, bucket := map[string]*entry{}, q.bucket()
	ctx, stop := context.WithCancel(context.Background())
	tb.Cleanup(stop)
	go func() {
		for ticks := time.Tick(q.ttl / 2); ; {
			select {
			case <-ctx.Done():
				return
			case now := <-ticks:
				mu.Lock()
				for key, e := range entries {
					if now.Sub(e.lastSeen) > q.ttl {
						delete(entries, key)
					}
				}
				mu.Unlock()
			}
		}
	}()
	return func(key string) bool {
		now := time.Now()
		mu.Lock()
		e := entries[key]
		if e == nil {
			e = &entry{limiter: rate.NewLimiter(bucket.Rate, bucket.Burst)}
			entries[key] = e
		}
		e.lastSeen = now
		mu.Unlock()
		return e.limiter.AllowN(now, 1)
	}
}

func openRegistry(tb testing.TB, q quota) allow {
	buckets := memory.New(memory.Config{TTL: q.ttl})
	tb.Cleanup(buckets.Close)
	limit := store.NewLimit(store.Spec{ID: "bench", Quota: meter.Quota{Rate: q.bucket().Rate, Burst: q.count}})
	return func(key string) bool {
		granted, _ := buckets.Apply(context.Background(), store.Take, []store.BucketRequest{{Limit: limit, Key: store.Key{Number: store.HashText(key), Text: key}, Need: 1, Cost: 1}})
		return granted
	}
}

var stores = append([]keyed{{ours, openRegistry}}, peers...)

// glue is the ratelimit.Limiter that a careful user writes around a store.
type glue struct {
	key   func(context.Context) string
	allow allow
}

var errLimited = errors.New("rate limit exceeded")

func (g *glue) Limit(ctx context.Context) error {
	if !g.allow(g.key(ctx)) {
		return errLimited
	}
	return nil
}

// addressBytes is quicker than formatting the address.
func addressBytes(ctx context.Context) string {
	if p, ok := peer.FromContext(ctx); ok {
		if tcp, ok := p.Addr.(*net.TCPAddr); ok {
			return string(tcp.IP)
		}
	}
	return ""
}

func apiKey(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, "x-api-key"); len(values) > 0 {
		return values[0]
	}
	return ""
}
