package redisstore_test

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

type message = testv1.Message

func user(name string, pairs ...string) context.Context {
	return From("192.0.2.7", append(pairs, "user", name)...)
}

var alice, bob = user("alice"), user("bob")

func limiterOn(t *testing.T, store registry.Store, limits string, observers ...interceptor.Observer) *Limiter {
	t.Helper()
	return NewLimiter(t, interceptor.ServerConfig{
		Store: store, Key: keyfunc.Metadata("user"), Observers: observers,
		Tier: func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, "plan"), "")
		},
		Cost: func(_ context.Context, _ string, req any) int {
			cost, _ := strconv.Atoi(req.(*message).GetText())
			return cost
		},
	}, ServerLimits(limits))
}

func costing(ctx context.Context, l *Limiter, cost int) error {
	return l.Handle(ctx, Unary, &message{Text: strconv.Itoa(cost)}, func(context.Context) {})
}

func balance(t *testing.T, l *Limiter, limit, label string) int {
	t.Helper()
	balances, err := l.Peek(t.Context(), limit, label)
	RequireNoError(t, err)
	return int(balances[0].Tokens+1000) - 1000 // rounds debt down too
}

// within fails unless a refusal's retry delay fits a true wait that began a moment ago.
func within(t *testing.T, err error, wait time.Duration) {
	t.Helper()
	if retryDelay := Refusal(t, err).RetryAfter; retryDelay < wait-10*time.Second || retryDelay > wait+wait/4+2*time.Millisecond {
		t.Errorf("told to retry after %v, expected about %v", retryDelay, wait)
	}
}

// fleet returns one more replica's view of the same buckets.
type fleet func() registry.Store

var conformance = map[string]func(*testing.T, fleet){
	"replicas share a limit": func(t *testing.T, replica fleet) {
		a, b := limiterOn(t, replica(), "{rate: 5/h}"), limiterOn(t, replica(), "{rate: 5/h}")
		passed := 0
		for range 10 {
			passed += a.Passes(alice, Unary, 1) + b.Passes(alice, Unary, 1)
		}
		Equal(t, "passed", passed, 5)
		b.Expect(bob, 6, 5)
	},
	"costs": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 100/100h}")
		Equal(t, "the delay of a cost above the burst", Refusal(t, costing(alice, l, 5000)).RetryAfter, 0)
		RequireNoError(t, costing(alice, l, 100))
		RequireNoError(t, costing(bob, l, -5)) // costs the policy's 1
		within(t, costing(bob, l, 100), time.Hour)
		RequireNoError(t, costing(bob, l, 98)) // a smaller cost is not refused from memory
		within(t, costing(bob, l, 2), time.Hour)
		within(t, costing(bob, l, 4), 3*time.Hour)
	},
	"a retry after the retry delay passes": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 30/s, burst: 1}")
		for range 10 {
			if err := l.Call(alice, Unary); err != nil {
				time.Sleep(Refusal(t, err).RetryAfter)
				RequireNoError(t, l.Call(alice, Unary))
			}
		}
	},
	"a new key's first call passes": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 3/s, burst: 1}")
		for i := range 1000 {
			l.Expect(user(strconv.Itoa(i)), 1, 1)
		}
	},
	"zero and unlimited": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 0/s, tiers: {staff: {rate: unlimited}}}")
		Equal(t, "delay", Refusal(t, l.Call(alice, Unary)).RetryAfter, 0)
		RequireNoError(t, costing(user("root", "plan", "staff"), l, 5000))
	},
	"a refused client does not drain the shared limit": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: all, rate: 10/h, key: global}, {name: each, rate: 3/h}")
		l.Expect(alice, 20, 3)
		l.Expect(bob, 3, 3)
		l.Expect(user("carol"), 3, 3)
		l.Expect(user("dave"), 3, 1)
		WaitUntil(t, "the refused calls are refunded", func() bool { return balance(t, l, "each", "user:dave") == 2 })
	},
	"two limits for many clients": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: a, rate: 3/h}, {name: b, rate: 1000/h, key: ip}, {name: c, rate: 1000/h, key: global}")
		var clients sync.WaitGroup
		for i := range 100 {
			clients.Go(func() { l.Expect(user(fmt.Sprintf("{%d}}{", i)), 5, 3) })
		}
		clients.Wait()
		Equal(t, "left globally", balance(t, l, "c", "")/10, 70)
	},
	"a hot key": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 1/h, burst: 500}")
		var passed atomic.Int64
		var callers sync.WaitGroup
		for range 2000 {
			callers.Go(func() { passed.Add(int64(l.Passes(alice, Unary, 1))) })
		}
		callers.Wait()
		Equal(t, "passed", passed.Load(), 500)
	},
	"a reload refills nothing": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 5/h}")
		l.Expect(alice, 5, 5)
		for range 10 {
			l.Reload(ServerLimits("{rate: 5/h}"))
			l.Expect(alice, 1, 0)
		}
	},
	"raising and lowering": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 10/h}")
		l.Expect(alice, 11, 10)
		l.Expect(bob, 3, 3)
		l.Reload(ServerLimits("{rate: 4/h}"))
		l.Expect(bob, 5, 1)
		within(t, l.Call(alice, Unary), 15*time.Minute)
		l.Reload(ServerLimits("{rate: 100/s, burst: 4}"))
		time.Sleep(11 * time.Millisecond)
		l.Expect(alice, 1, 1)
	},
	"moving between tiers mints nothing": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{rate: 2/h, tiers: {pro: {rate: 10/h}}, overrides: {'user:bob': {rate: 4/h}}}")
		pro := user("alice", "plan", "pro")
		l.Expect(user("alice", "plan", "unknown"), 5, 2)
		l.Expect(pro, 4, 4)
		Equal(t, "peeked", balance(t, l, "server", "user:alice"), 4)
		l.Expect(alice, 5, 0)
		l.Expect(pro, 10, 4)
		l.Expect(user("bob", "plan", "pro"), 10, 4)
	},
	"a smaller burst that refills mints nothing": func(t *testing.T, replica fleet) {
		l, start := limiterOn(t, replica(), "{rate: 20/s, burst: 1, tiers: {pro: {burst: 500}}}"), time.Now()
		pro := user("alice", "plan", "pro")
		RequireNoError(t, costing(pro, l, 500))
		l.Passes(alice, Unary, 1)
		time.Sleep(100 * time.Millisecond)
		passed := l.Passes(pro, Unary, 100)
		Equal(t, "within the bound", passed >= 1 && float64(passed) <= 20*time.Since(start).Seconds(), true)
	},
	"a shadow limit changes no result": func(t *testing.T, replica fleet) {
		events := &Events{}
		l := limiterOn(t, replica(), "{name: real, rate: 5/h}, {name: trial, rate: 2/h, shadow: true}, {name: loose, rate: 9/h, key: ip, shadow: true}", events)
		l.Expect(alice, 5, 5)
		Equal(t, "would have refused", len(events.With(interceptor.ShadowRefused)), 3)
		l.Expect(alice, 5, 0)
		WaitUntil(t, "refused calls are not charged", func() bool { return balance(t, l, "loose", "ip:192.0.2.7") == 4 })
	},
	"a queued call is charged once": func(t *testing.T, replica fleet) {
		l, start := limiterOn(t, replica(), "{name: daily, rate: 10/d}, {name: pace, rate: 50/s, burst: 1, max_wait: 5s}"), time.Now()
		l.Expect(alice, 4, 4)
		Equal(t, "they waited", time.Since(start) >= 60*time.Millisecond, true)
		Equal(t, "left", balance(t, l, "daily", "user:alice"), 6)
	},
	"a cancelled waiter is not charged": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: pace, rate: 1/h, max_wait: 2h}, {name: all, rate: 10/d, key: global}")
		l.Expect(alice, 1, 1)
		ctx, cancel := context.WithCancel(alice)
		time.AfterFunc(100*time.Millisecond, cancel)
		Equal(t, "code", status.Code(l.Call(ctx, Unary)), codes.Canceled)
		WaitUntil(t, "neither is charged", func() bool { return balance(t, l, "pace", "user:alice") == 0 && balance(t, l, "all", "") == 9 })
	},
	"a long queue is served whole, and no faster than its rate": func(t *testing.T, replica fleet) {
		l, start := limiterOn(t, replica(), "{rate: 2000/s, burst: 1, max_wait: 1m}"), time.Now()
		var callers sync.WaitGroup
		for range 400 {
			callers.Go(func() { l.Expect(alice, 1, 1) })
		}
		callers.Wait()
		Equal(t, "they waited", time.Since(start) >= 199*time.Millisecond, true)
	},
	"a reset or a reload wakes a waiter": func(t *testing.T, replica fleet) {
		const limit = "{rate: 1/h, max_wait: 9h}"
		l, other := limiterOn(t, replica(), limit), limiterOn(t, replica(), limit)
		var passed atomic.Int64
		for range 4 {
			go func() { passed.Add(int64(l.Passes(alice, Unary, 1))) }()
		}
		for i, change := range []func(){
			func() {},
			func() { RequireNoError(t, l.Reset(t.Context(), "server", "user:alice")) },
			func() { RequireNoError(t, other.Reset(t.Context(), "server", "user:alice")) },
			func() { l.Reload(ServerLimits("{rate: 100/s, max_wait: 9h}")) },
		} {
			change()
			WaitUntil(t, "one more has passed", func() bool { return passed.Load() == int64(i+1) })
		}
	},
	"Charge": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: rows, rate: 10/10h, unit: CUSTOM}")
		l.Expect(alice, 20, 20)
		ctx, cancel := context.WithCancel(alice)
		RequireNoError(t, l.Handle(ctx, Unary, &message{}, func(ctx context.Context) {
			cancel()
			RequireErrorContains(t, interceptor.Charge(ctx, "rows", -5), "negative")
			RequireErrorContains(t, interceptor.Charge(ctx, "tokens", 1), `no CUSTOM limit named "tokens"`)
			RequireNoError(t, interceptor.Charge(ctx, "rows", 12))
		}))
		within(t, l.Call(alice, Unary), 3*time.Hour)
	},
	"peek and reset": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: each, rate: 3/h}")
		Equal(t, "unused", balance(t, l, "each", "user:alice"), 3)
		l.Expect(alice, 5, 3)
		l.Expect(bob, 5, 3)
		Equal(t, "drained", balance(t, l, "each", "user:alice"), 0)
		RequireNoError(t, l.Reset(t.Context(), "each", "user:alice"))
		l.Expect(alice, 5, 3)
		l.Expect(bob, 5, 0)
		RequireErrorContains(t, l.Reset(t.Context(), "each", "user:#0123456789abcdef"), "fingerprint")
		RequireErrorContains(t, l.Reset(t.Context(), "eech", "user:alice"), "no limit")
	},
	"a retry delay is true of every limit": func(t *testing.T, replica fleet) {
		// The global limit is refused, and remembered, before alice's own is seen here.
		const limits = "{name: each, rate: 1/d}, {name: ip, rate: 2/2h, key: ip}, {name: all, rate: 2/2m, key: global}"
		l, other := limiterOn(t, replica(), limits), limiterOn(t, replica(), limits)
		other.Expect(alice, 1, 1)
		other.Expect(bob, 1, 1)
		for range 3 {
			within(t, l.Call(From("192.0.2.99", "user", "carol"), Unary), time.Minute)
			within(t, l.Call(user("dave"), Unary), time.Hour)
			within(t, l.Call(alice, Unary), 24*time.Hour)
		}
	},
	"a retry delay is true of a global limit that is asked last": func(t *testing.T, replica fleet) {
		l := limiterOn(t, replica(), "{name: each, rate: 1/m}, {name: all, rate: 1/h, key: global}")
		l.Expect(alice, 1, 1)
		within(t, l.Call(alice, Unary), time.Hour)
	},
	"peek knows the tier of a bucket that has refilled": func(t *testing.T, replica fleet) {
		const limit = "{rate: 10/s, tiers: {pro: {rate: %d/s}}}"
		l := limiterOn(t, replica(), fmt.Sprintf(limit, 1000))
		l.Expect(user("alice", "plan", "pro"), 1, 1)
		time.Sleep(20 * time.Millisecond)
		Equal(t, "left", balance(t, l, "server", "user:alice"), 1000)
		l.Reload(ServerLimits(fmt.Sprintf(limit, 2000)))
		l.Expect(user("alice", "plan", "pro"), 1, 1)
		time.Sleep(20 * time.Millisecond)
		Equal(t, "left after a reload and a call", balance(t, l, "server", "user:alice"), 2000)
		unseen, err := l.Peek(t.Context(), "server", "user:bob")
		RequireNoError(t, err)
		Equal(t, "an unseen key", fmt.Sprint(unseen[0].Idle, unseen[0].Burst), "true 10")
	},
	"what was spent counts against a raised budget": func(t *testing.T, replica fleet) {
		for i, raised := range []string{"rate: 10000/d", "rate: 1000/d, overrides: {'user:alice': {rate: 10000/d}}"} {
			name := fmt.Sprint("budget", i)
			l := limiterOn(t, replica(), "{name: "+name+", unit: CUSTOM, rate: 1000/d}")
			RequireNoError(t, l.Handle(alice, Unary, &message{}, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, name, 5000)) }))
			l.Expect(alice, 1, 0)
			l.Reload(ServerLimits("{name: " + name + ", unit: CUSTOM, " + raised + "}"))
			Equal(t, "hundreds left", balance(t, l, name, "user:alice")/100, 50)
			l.Expect(alice, 1, 1)
		}
	},
	"a fingerprint that was shown can be looked up": func(t *testing.T, replica fleet) {
		events := &Events{}
		l := limiterOn(t, replica(), "{rate: 2/h}", events)
		l.Expect(alice, 3, 2)
		shown := events.With(interceptor.Refused)[0].Key.String()
		Equal(t, "left under "+shown, balance(t, l, "server", shown), 0)
		RequireNoError(t, l.Reset(t.Context(), "server", shown))
		l.Expect(alice, 3, 2)
	},
	"messages": func(t *testing.T, replica fleet) {
		limiter := Build(t, interceptor.ServerConfig{Store: replica()}, ServerLimits("{rate: 1kB/h, unit: BYTES, max_wait: 1s}"))
		echo := &Echo{}
		stream, err := testv1.NewEchoClient(Connect(t, NewServer(echo, limiter.ServerOptions()...))).ClientStream(t.Context())
		RequireNoError(t, err)
		for range 5 {
			_ = stream.Send(&message{Data: make([]byte, 297)})
		}
		_, err = stream.CloseAndRecv()
		within(t, err, 30*time.Minute) // the refused one was read, and is charged
		Equal(t, "received", echo.Messages.Load(), 3)
	},
	"clients share a budget": func(t *testing.T, replica fleet) {
		echo := &Echo{}
		conn := Connect(t, NewServer(echo))
		for range 3 {
			pacer, err := interceptor.NewClient(interceptor.ClientConfig{Quota: registry.Quota{Rate: 1.0 / 3600, Burst: 4}, Store: replica()})
			RequireNoError(t, err)
			for range 3 {
				_, _ = testv1.NewEchoClient(pacer.Wrap(conn)).Unary(t.Context(), &message{})
			}
		}
		Equal(t, "calls sent", echo.Calls.Load(), 4)
	},
	"a lease keeps the bound": func(t *testing.T, replica fleet) {
		var passed atomic.Int64
		var callers sync.WaitGroup
		start := time.Now()
		for range 3 {
			l := limiterOn(t, replica(), "{rate: 2000/s, burst: 200, key: global, lease: 50ms}")
			for range 2 {
				callers.Go(func() {
					for time.Since(start) < 400*time.Millisecond {
						passed.Add(int64(l.Passes(alice, Unary, 1)))
					}
				})
			}
		}
		callers.Wait()
		if got, maxExpected := float64(passed.Load()), 200+2000*(time.Since(start).Seconds()+0.05); got > maxExpected || got < 100 {
			t.Errorf("%v calls passed; the bound is %v", got, maxExpected)
		}
	},
	"a bucket that refills under a small quota has refilled": func(t *testing.T, replica fleet) {
		for name, calls := range map[string]int{"used": 2, "idle": 0} {
			l := limiterOn(t, replica(), "{name: "+name+", rate: 100/d}")
			l.Expect(alice, 101, 100)
			l.Reload(ServerLimits("{name: " + name + ", rate: 1000/s, burst: 1}"))
			l.Passes(alice, Unary, calls/2)
			time.Sleep(200 * time.Millisecond)
			l.Passes(alice, Unary, calls/2)
			l.Reload(ServerLimits("{name: " + name + ", rate: 100/d}"))
			Equal(t, name+": about all are back", l.Passes(alice, Unary, 101) >= 99, true)
		}
	},
}

func init() { maps.Copy(conformance, budgetConformance) }

var namespaces atomic.Int64

// newLongTimeoutConfig keeps a busy machine from turning a test into one of outages.
func newLongTimeoutConfig() redisstore.Config {
	return redisstore.Config{Namespace: fmt.Sprint("test", namespaces.Add(1)), Timeout: 20 * time.Second}
}

func newStore(t *testing.T, client redis.UniversalClient, config redisstore.Config) *redisstore.Store {
	t.Helper()
	store, err := redisstore.New(client, config)
	RequireNoError(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

func stats(s *redisstore.Store) store.Stats { return store.Unwrap(s).Stats() }

func closing[C redis.UniversalClient](t *testing.T, client C) C {
	t.Cleanup(func() { client.Close() })
	return client
}

func connect(t *testing.T, addr string) *redis.Client {
	return closing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func TestConformanceInProcess(t *testing.T) {
	for name, test := range conformance {
		t.Run(name, func(t *testing.T) {
			store, err := registry.New(registry.Config{})
			RequireNoError(t, err)
			defer store.Close()
			test(t, func() registry.Store { return store })
		})
	}
}

func TestConformance(t *testing.T) {
	suite := func(t *testing.T, client redis.UniversalClient) {
		for name, test := range conformance {
			t.Run(name, func(t *testing.T) {
				config := newLongTimeoutConfig()
				test(t, func() registry.Store {
					store := newStore(t, client, config)
					t.Cleanup(func() { Equal(t, "store errors", stats(store).Errors, 0) })
					return store
				})
			})
		}
	}
	for _, program := range redistest.Programs(t) {
		t.Run(program, func(t *testing.T) {
			t.Parallel()
			suite(t, connect(t, redistest.Start(t, program).Addr))
		})
		t.Run(program+" cluster", func(t *testing.T) {
			t.Parallel()
			nodes, addrs := redistest.StartCluster(t, program)
			suite(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs})))
			for _, node := range nodes {
				Equal(t, "a node has keys", node.Do("dbsize") != "0", true)
			}
		})
	}
}
