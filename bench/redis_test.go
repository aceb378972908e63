package bench

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

type redisCase struct {
	name          string
	callers, keys int
	limits        string
	// The peer makes one call for each of these limits. A key of "" is the client's.
	peerLimits map[string]redis_rate.Limit
	refused    bool
	cluster    bool
}

func BenchmarkRedis(b *testing.B) {
	const each, all = "{name: each, rate: 100/s, burst: 1e6, key: 'metadata:x-api-key'}", "{name: all, rate: 1e6/s, burst: 1e9, key: global"
	perClient, global := redis_rate.Limit{Rate: 100, Burst: 1e6, Period: time.Second}, redis_rate.Limit{Rate: 1e6, Burst: 1e9, Period: time.Second}
	own := map[string]redis_rate.Limit{"": perClient}
	for _, c := range []redisCase{
		{name: "many", callers: 256, keys: 100_000, limits: each, peerLimits: own},
		{name: "one", callers: 1, keys: 100_000, limits: each, peerLimits: own},
		{name: "flood", callers: 256, keys: 1, limits: "{rate: 1/h, key: 'metadata:x-api-key'}", peerLimits: map[string]redis_rate.Limit{"": redis_rate.PerHour(1)}, refused: true},
		{name: "lease", callers: 256, keys: 100_000, limits: all + ", lease: 100ms}", peerLimits: map[string]redis_rate.Limit{"all": global}},
		{name: "stacked", callers: 256, keys: 100_000, limits: each + "," + all + "}", peerLimits: map[string]redis_rate.Limit{"": perClient, "all": global}},
		{name: "calendar", callers: 256, keys: 100_000, limits: "{rate: 1e6/month, window: CALENDAR, key: 'metadata:x-api-key'}", peerLimits: own},
		{name: "sliding", callers: 256, keys: 100_000, limits: "{rate: 1e6/m, window: SLIDING, key: 'metadata:x-api-key'}", peerLimits: own},
		{name: "distributed", callers: 256, keys: 100_000, limits: "{max_in_flight: 500, across_replicas: true, key: 'metadata:x-api-key'}", peerLimits: own},
		{name: "cluster", callers: 256, keys: 100_000, limits: each, peerLimits: own, cluster: true},
	} {
		b.Run("case="+c.name, c.compare)
	}
}

func (c redisCase) compare(b *testing.B) {
	var servers []*redistest.Server
	var client redis.UniversalClient
	if c.cluster {
		nodes, addrs := redistest.StartCluster(b, "")
		servers, client = nodes, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs})
	} else {
		servers = append(servers, redistest.Start(b, ""))
		client = redis.NewClient(&redis.Options{Addr: servers[0].Addr})
	}
	defer client.Close()
	// The long timeout rules out a fallback, which would be no round trip.
	shared, err := redisstore.New(client, redisstore.Config{Namespace: "bench", Timeout: 5 * time.Second})
	RequireNoError(b, err)
	defer shared.Close()
	c.measure(b, ours, servers, unaryCallers(Build(b, interceptor.ServerConfig{Store: shared}, ServerLimits(c.limits)).Unary()))
	Equal(b, "store errors", store.Unwrap(shared).Stats().Errors, 0)

	pipelined, err := client.AutoPipeline()
	RequireNoError(b, err)
	for i, client := range []redis.UniversalClient{client, pipelined} {
		limiter := redis_rate.NewLimiter(client)
		c.measure(b, []string{"redis_rate", "redis_rate_pipelined"}[i], servers, unaryCallers(ratelimit.UnaryServerInterceptor(&glue{
			key: apiKey,
			allow: func(name string) bool {
				for key, limit := range c.peerLimits {
					if key == "" {
						key = name
					}
					if result, err := limiter.Allow(context.Background(), key, limit); err != nil || result.Allowed == 0 {
						return err != nil && c.refused // an error is the wrong result either way
					}
				}
				return true
			},
		})))
	}
}

func (c redisCase) measure(b *testing.B, name string, servers []*redistest.Server, newCaller func() caller) {
	cpu := func() (seconds float64) {
		for _, s := range servers {
			seconds += s.Info("used_cpu_sys:") + s.Info("used_cpu_user:")
		}
		return seconds
	}
	names := make([]string, c.keys)
	for id := range names {
		names[id] = nameOf(uint32(id))
	}
	b.Run("impl="+name, func(b *testing.B) {
		newCaller()(0, names[0])
		before := cpu()
		b.ResetTimer()
		wrong := share(b.N, c.callers, func() func() bool {
			call := newCaller()
			return func() bool { return call(0, names[rand.IntN(c.keys)]) != c.refused }
		})
		b.StopTimer()
		Equal(b, "calls with the wrong result", wrong, 0)
		b.ReportMetric((cpu()-before)*1e9/float64(b.N), "redis-ns/op")
	})
}

// share splits calls between goroutines, and counts those that report false.
func share(calls, goroutines int, newCall func() func() bool) int64 {
	var failed atomic.Int64
	var all sync.WaitGroup
	for i := range goroutines {
		all.Go(func() {
			for call, n := newCall(), i; n < calls; n += goroutines {
				if !call() {
					failed.Add(1)
				}
			}
		})
	}
	all.Wait()
	return failed.Load()
}

func BenchmarkRedisMemory(b *testing.B) {
	b.Run("impl="+ours, func(b *testing.B) {
		for b.Loop() {
			server := redistest.Start(b, "")
			store, err := redisstore.New(server.Admin, redisstore.Config{Namespace: "shop", Timeout: 5 * time.Second})
			RequireNoError(b, err)
			callers := unaryCallers(Build(b, interceptor.ServerConfig{Store: store, PerClient: stingy.bucket()}, "").Unary())
			before := server.Info("used_memory:")
			share(100_000, 64, func() func() bool {
				call := callers()
				return func() bool { return call(nextClient.Add(1), "") }
			})
			b.ReportMetric((server.Info("used_memory:")-before)/100_000, "B/key")
			store.Close()
		}
		b.ReportMetric(0, "ns/op")
	})
}
