package redisstore_test

import (
	"io"
	"log/slog"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

// logLines counts what a store logs.
type logLines struct{ out, resumed atomic.Int64 }

func (l *logLines) Write(line []byte) (int, error) {
	l.out.Add(int64(strings.Count(string(line), "Redis is out")))
	l.resumed.Add(int64(strings.Count(string(line), "has resumed")))
	return len(line), nil
}

func withTimeoutAndLog(config redisstore.Config, timeout time.Duration, log io.Writer) redisstore.Config {
	config.Timeout, config.Logger = timeout, slog.New(slog.NewTextHandler(log, nil))
	return config
}

// underLoad keeps two replicas busy while fault runs. No call may hang or fail,
// admissions must keep the documented bound, and sharing must resume. Fault calls
// awaitOutage to wait until both replicas have noticed. It returns the first one's log.
func underLoad(t *testing.T, newClient func() redis.UniversalClient, fault func(awaitOutage func())) *logLines {
	const limits, rate, burst, clients = "{name: each, rate: 50/s, burst: 10}, {name: all, rate: 200/s, burst: 40, key: global}", 200, 40, 64
	config, logs := newLongTimeoutConfig(), [2]logLines{}
	var (
		stores          [2]*redisstore.Store
		passed, slowest atomic.Int64
		done            atomic.Bool
		callers         sync.WaitGroup
	)
	for i := range stores {
		stores[i] = newStore(t, newClient(), withTimeoutAndLog(config, 250*time.Millisecond, &logs[i]))
	}
	both := func(what string, holds func(*redisstore.Store) bool) {
		t.Helper()
		WaitUntil(t, what, func() bool { return holds(stores[0]) && holds(stores[1]) })
	}
	both("the replicas see each other", func(s *redisstore.Store) bool { return stats(s).Replicas == 2 })
	start := time.Now()
	for i := range 16 {
		l := limiterOn(t, stores[i%2], limits)
		callers.Go(func() {
			for n := i; !done.Load(); n += 7 {
				began := time.Now()
				passed.Add(int64(l.Passes(user(strconv.Itoa(n%clients)), Unary, 1)))
				slowest.Store(max(slowest.Load(), int64(time.Since(began))))
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	stop := func() {
		done.Store(true)
		callers.Wait()
	}
	defer stop()
	time.Sleep(200 * time.Millisecond)
	fault(func() {
		both("the outage is noticed", func(s *redisstore.Store) bool { return stats(s).NodesDown > 0 })
	})
	both("the outage ends", func(s *redisstore.Store) bool { return stats(s).NodesDown == 0 })
	time.Sleep(200 * time.Millisecond)
	stop()

	// Redis may come back empty, and a failover may lose what was spent.
	if got, maxExpected := float64(passed.Load()), 2*burst+rate*time.Since(start).Seconds(); got > maxExpected || got < burst {
		t.Errorf("%v calls passed; the bound is %v", got, maxExpected)
	}
	// go-redis on its own would take its read timeout of five seconds.
	Equal(t, "a call hung", time.Duration(slowest.Load()) > 3*time.Second, false)
	a, b := limiterOn(t, stores[0], "{rate: 1/h}"), limiterOn(t, stores[1], "{rate: 1/h}")
	attempt := 0
	WaitUntil(t, "limits are shared again", func() bool {
		attempt++
		for i := range 20 {
			if ctx := user(strconv.Itoa(attempt*100 + i)); a.Passes(ctx, Unary, 1)+b.Passes(ctx, Unary, 1) != 1 {
				return false
			}
		}
		return true
	})
	return &logs[0]
}

func TestOutagesOfOneNode(t *testing.T) {
	for name, c := range map[string]struct{ begin, end func(*redistest.Server) }{
		"killed and restarted": {(*redistest.Server).Kill, (*redistest.Server).Restart},
		"frozen":               {(*redistest.Server).Freeze, (*redistest.Server).Thaw},
		"out of memory": {
			func(s *redistest.Server) { s.Do("config", "set", "maxmemory", "1") },
			func(s *redistest.Server) { s.Do("config", "set", "maxmemory", "0") },
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := redistest.Start(t, "")
			log := underLoad(t, func() redis.UniversalClient { return connect(t, server.Addr) }, func(awaitOutage func()) {
				c.begin(server)
				awaitOutage()
				time.Sleep(1200 * time.Millisecond)
				c.end(server)
			})
			Equal(t, "outages logged", log.out.Load(), 1)
			Equal(t, "ends logged", log.resumed.Load(), 1)
		})
	}
}

func TestScriptCacheFlushedUnderLoad(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "")
	log := underLoad(t, func() redis.UniversalClient { return connect(t, server.Addr) }, func(func()) {
		for range 20 {
			server.Do("script", "flush")
			time.Sleep(10 * time.Millisecond)
		}
	})
	Equal(t, "outages logged", log.out.Load(), 0)
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	primary := redistest.Start(t, "")
	replica := redistest.Start(t, "", "replicaof 127.0.0.1 "+primary.Port)
	WaitUntil(t, "the replica is in sync", func() bool { return strings.Contains(replica.Do("info", "replication"), "master_link_status:up") })
	sentinel := redistest.Start(t, "", "sentinel monitor main 127.0.0.1 "+primary.Port+" 1", "sentinel down-after-milliseconds main 1000")
	WaitUntil(t, "Sentinel knows the replica", func() bool {
		return strings.Contains(sentinel.Do("sentinel", "replicas", "main"), "master-link-status:ok")
	})
	underLoad(t, func() redis.UniversalClient {
		return closing(t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{sentinel.Addr}}))
	}, func(awaitOutage func()) {
		// The old primary stays up, demoted, with its connections open.
		primary.Do("replicaof", "127.0.0.1", replica.Port)
		awaitOutage()
		WaitUntil(t, "the failover starts", func() bool { return sentinel.Admin.Do(t.Context(), "sentinel", "failover", "main").Err() == nil })
		WaitUntil(t, "the replica takes over", func() bool { return scriptRuns(replica) > 10 })
	})
}

func TestClusterFaults(t *testing.T) {
	t.Parallel()
	nodes, addrs := redistest.StartCluster(t, "")
	newClient := func() redis.UniversalClient {
		return closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs}))
	}

	t.Run("one node down", func(t *testing.T) {
		events, store := &Events{}, newStore(t, newClient(), withTimeoutAndLog(newLongTimeoutConfig(), 250*time.Millisecond, io.Discard))
		l := limiterOn(t, store, "{rate: 1/h}", events)
		underLoad(t, newClient, func(awaitOutage func()) {
			nodes[1].Kill()
			awaitOutage()
			for i := range 300 {
				l.Expect(user(strconv.Itoa(i)), 1, 1)
			}
			if fellBack := len(events.With(interceptor.StoreFallback)); fellBack < 50 || fellBack > 150 {
				t.Errorf("%d of 300 calls fell back, with one node of three down", fellBack)
			}
			nodes[1].Restart()
		})
	})

	t.Run("a silent node leaves time for the others", func(t *testing.T) {
		l := limiterOn(t, newStore(t, newClient(), withTimeoutAndLog(newLongTimeoutConfig(), 2*time.Second, io.Discard)), "{name: a, rate: 9/h}, {name: b, rate: 9/h, key: global, on_store_error: deny}")
		l.Expect(bob, 1, 1)
		silent := nodes[slotOf(t, nodes, bobTag)*3/16384]
		Equal(t, "the global limit is elsewhere", silent != nodes[slotOf(t, nodes, globalTag)*3/16384], true)
		silent.Freeze()
		defer silent.Thaw()
		l.Expect(bob, 1, 1)
	})

	t.Run("a slot half moved", func(t *testing.T) {
		shared := newStore(t, newClient(), newLongTimeoutConfig())
		l := limiterOn(t, shared, "{name: a, rate: 3/h}, {name: b, rate: 9/h}")
		l.Expect(bob, 1, 1)
		moveSlot(t, nodes, bobTag, func() {
			var callers sync.WaitGroup
			for i := range 20 { // these share scripts with bob's
				callers.Go(func() { l.Passes(user(strconv.Itoa(i)), Unary, 1) })
			}
			l.Passes(bob, Unary, 1)
			callers.Wait()
		})
		l.Expect(bob, 5, 0)
		Equal(t, "decisions that failed", stats(shared).Bypassed[store.Failed], 0)
	})

	t.Run("slots moved", func(t *testing.T) {
		l := limiterOn(t, newStore(t, newClient(), newLongTimeoutConfig()), "{rate: 2/h}")
		l.Expect(alice, 1, 1)
		underLoad(t, newClient, func(func()) {
			for _, tag := range []string{aliceTag, globalTag} {
				moveSlot(t, nodes, tag, func() { time.Sleep(50 * time.Millisecond) })
			}
		})
		l.Expect(alice, 5, 1)
	})
}

// The hash tags of two clients' buckets, and of every global limit's.
const aliceTag, bobTag, globalTag = "{d6}", "{b4}", "{af}"

func slotOf(t *testing.T, nodes []*redistest.Server, tag string) int {
	slot, err := strconv.Atoi(nodes[0].Do("cluster", "keyslot", tag))
	RequireNoError(t, err)
	return slot
}

func moveSlot(t *testing.T, nodes []*redistest.Server, tag string, afterEachKey func()) {
	slot := slotOf(t, nodes, tag)
	from, to := nodes[slot*3/16384], nodes[(slot*3/16384+1)%3]
	to.Do("cluster", "setslot", slot, "importing", from.Do("cluster", "myid"))
	from.Do("cluster", "setslot", slot, "migrating", to.Do("cluster", "myid"))
	keys := from.Admin.ClusterGetKeysInSlot(t.Context(), slot, 1000).Val()
	Equal(t, "the slot of "+tag+" has keys", len(keys) > 0, true)
	for _, key := range keys {
		from.Do("migrate", "127.0.0.1", to.Port, key, 0, 5000)
		afterEachKey()
	}
	for _, node := range append([]*redistest.Server{to}, nodes...) {
		node.Do("cluster", "setslot", slot, "node", to.Do("cluster", "myid"))
	}
}

// lossyProxy forwards to a server. Once lose is set, it drops the connection in
// place of the next reply from the deciding script, which is a double for each of one or two limits, and the time.
func lossyProxy(t *testing.T, target string, lose *atomic.Bool) string {
	isDecision := regexp.MustCompile(`^\$(16|24)\r`)
	return redistest.Proxy(t, func(client net.Conn) {
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer server.Close()
		go io.Copy(server, client) //nolint:errcheck // It ends when either side closes.
		for buffer := make([]byte, 1<<16); ; {
			n, err := server.Read(buffer)
			if err != nil || isDecision.Match(buffer[:n]) && lose.Swap(false) {
				return
			}
			_, _ = client.Write(buffer[:n])
		}
	})
}

func TestAScriptWhoseReplyIsLostIsNotResent(t *testing.T) {
	var lose atomic.Bool
	proxy, events := lossyProxy(t, redistest.Start(t, "").Addr, &lose), &Events{}
	l := limiterOn(t, newStore(t, connect(t, proxy), newLongTimeoutConfig()), "{rate: 10/h}", events)
	lose.Store(true)
	l.Expect(alice, 1, 1)
	Equal(t, "fallbacks", len(events.With(interceptor.StoreFallback)), 1)
	time.Sleep(300 * time.Millisecond) // for Redis to be told of a call that it has heard of
	Equal(t, "left in Redis", balance(t, l, "server", "user:alice"), 9)

	underLoad(t, func() redis.UniversalClient { return connect(t, proxy) }, func(func()) {
		for range 3 {
			lose.Store(true)
			WaitUntil(t, "a reply is lost", func() bool { return !lose.Load() })
		}
	})
}

func TestACallThatTimedOutIsChargedInRedisOnce(t *testing.T) {
	for name, c := range map[string]struct{ begin, end func(*redistest.Server) }{
		"sent once Redis is back": {(*redistest.Server).Kill, (*redistest.Server).Restart},
		"answered late":           {(*redistest.Server).Freeze, (*redistest.Server).Thaw},
	} {
		t.Run(name, func(t *testing.T) {
			server := redistest.Start(t, "")
			l := limiterOn(t, newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 100*time.Millisecond, io.Discard)), "{rate: 10/h}")
			l.Expect(bob, 1, 1)
			c.begin(server)
			l.Expect(alice, 2, 2)
			c.end(server)
			WaitUntil(t, "Redis is told", func() bool {
				left, err := l.Peek(t.Context(), "server", "user:alice")
				return err == nil && left[0].Tokens < 9
			})
			time.Sleep(300 * time.Millisecond)
			Equal(t, "left in Redis", balance(t, l, "server", "user:alice"), 8)
		})
	}
}

func TestASilentStoreStallsOnlyTheFirstCalls(t *testing.T) {
	server := redistest.Start(t, "")
	server.Freeze()
	events, store := &Events{}, newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 30*time.Millisecond, io.Discard))
	start := time.Now()
	limiterOn(t, store, "{rate: 1000/h}", events).Expect(alice, 100, 100)
	Equal(t, "fallbacks", len(events.With(interceptor.StoreFallback)), 100)
	Equal(t, "round trips tried", stats(store).Errors < 10, true)
	Equal(t, "it waited for go-redis's read timeout", time.Since(start) > 4*time.Second, false)
}

func TestAnIdleStoreNoticesAnOutage(t *testing.T) {
	server, log := redistest.Start(t, "", "requirepass secret"), &logLines{}
	store := newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), time.Second, log))
	WaitUntil(t, "the outage is reported", func() bool { return stats(store).NodesDown == 1 && log.out.Load() == 1 })
}

func TestOnStoreError(t *testing.T) {
	t.Parallel()
	server, config := redistest.Start(t, ""), withTimeoutAndLog(newLongTimeoutConfig(), 250*time.Millisecond, io.Discard)
	client := connect(t, server.Addr)
	store := newStore(t, client, config)
	for range 49 {
		newStore(t, client, config)
	}
	WaitUntil(t, "the replicas are counted", func() bool { return stats(store).Replicas == 50 })
	server.Kill()

	local := limiterOn(t, store, "{name: each, rate: 5/h}")
	local.Expect(alice, 9, 5)
	limiterOn(t, store, "{name: all, rate: 100/h, key: global}").Expect(alice, 9, 2)
	limiterOn(t, store, "{name: small, rate: 30/h, key: global}").Expect(alice, 9, 1)
	limiterOn(t, store, "{name: open, rate: 1/h, on_store_error: allow}").Expect(alice, 9, 9)
	limiterOn(t, store, "{name: trial, rate: 1/h, on_store_error: deny, shadow: true}").Expect(alice, 9, 9)
	strict := limiterOn(t, store, "{name: each, rate: 5/h}, {name: strict, rate: 5/h, on_store_error: deny}")
	Equal(t, "code", status.Code(strict.Call(bob, Unary)), codes.Unavailable)
	local.Expect(bob, 9, 5)
	_, err := local.Peek(t.Context(), "each", "user:bob")
	RequireErrorContains(t, err, "unavailable")

	server.Restart()
	WaitUntil(t, "the outage ends", func() bool { return stats(store).NodesDown == 0 })
	server.Kill()
	local.Expect(alice, 9, 0) // local buckets outlast an outage

	limiterOn(t, newStore(t, connect(t, server.Addr), config), "{rate: 5/h}").Expect(alice, 9, 5) // started with Redis down
}
