package redisstore_test

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

func TestLimitsAreExactBehindOneAddress(t *testing.T) {
	sharding := func(hashTags bool) func(*testing.T) string {
		return func(t *testing.T) string {
			return redistest.Sharding(t, hashTags, redistest.Start(t, ""), redistest.Start(t, ""), redistest.Start(t, ""))
		}
	}
	for name, start := range map[string]func(*testing.T) string{
		"an endpoint that enforces slots": func(t *testing.T) string {
			server := redistest.Start(t, "", "cluster-enabled yes", "cluster-port "+redistest.FreePort(t))
			server.Do("cluster", "addslotsrange", 0, 16383)
			WaitUntil(t, "it serves", func() bool { return strings.Contains(server.Do("cluster", "info"), "cluster_state:ok") })
			return server.Addr
		},
		"a proxy with hash tags": sharding(true),
		"a proxy without":        sharding(false),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			shared := newStore(t, connect(t, start(t)), newLongTimeoutConfig())
			l := limiterOn(t, shared, "{name: a, rate: 100/1000h}, {name: b, rate: 10/1000h}, {name: all, rate: 1000/1000h, key: global}")
			var passed atomic.Int64
			for range 8 {
				var callers sync.WaitGroup
				for i := range 64 {
					callers.Go(func() { passed.Add(int64(l.Passes(user(strconv.Itoa(i%16)), Unary, 1))) })
				}
				callers.Wait()
			}
			Equal(t, "passed", passed.Load(), 160)
			WaitUntil(t, "refused calls are charged to nothing", func() bool {
				return balance(t, l, "all", "") == 840 && balance(t, l, "a", "user:3") == 90
			})
			Equal(t, "decisions that failed", stats(shared).Bypassed[store.Failed], 0)
		})
	}
}

func TestAnOrdinaryNodeDecidesManyKeysInOneScript(t *testing.T) {
	server, shared := startStore(t)
	l := limiterOn(t, shared, "{rate: 1000/s}")
	WaitUntil(t, "200 calls take few scripts", func() bool {
		before := scriptRuns(server)
		server.Freeze()
		var callers sync.WaitGroup
		for i := range 200 {
			callers.Go(func() { l.Expect(user(strconv.Itoa(i)), 1, 1) })
		}
		time.Sleep(100 * time.Millisecond)
		server.Thaw()
		callers.Wait()
		return scriptRuns(server)-before < 20
	})
}

func TestADeadPrimaryCostsOnlyItsOwnSlots(t *testing.T) {
	t.Parallel()
	nodes, addrs := redistest.StartCluster(t, "")
	for _, node := range nodes {
		node.Do("config", "set", "cluster-node-timeout", 300)
	}
	events, shared := &Events{}, newStore(t, closing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs})), withTimeoutAndLog(newLongTimeoutConfig(), 250*time.Millisecond, io.Discard))
	l := limiterOn(t, shared, "{rate: 9/s}", events)
	l.Expect(alice, 1, 1)
	nodes[0].Kill()
	WaitUntil(t, "the cluster marks it failed", func() bool { return strings.Contains(nodes[1].Do("cluster", "nodes"), "master,fail ") })
	for round := range 12 {
		before := len(events.With(interceptor.StoreFallback))
		var callers sync.WaitGroup
		for i := range 300 {
			callers.Go(func() { l.Passes(user(fmt.Sprint(round, "-", i)), Unary, 1) })
		}
		callers.Wait()
		if fellBack := len(events.With(interceptor.StoreFallback)) - before; round > 6 && (fellBack < 70 || fellBack > 130) {
			t.Errorf("%d of 300 calls fell back, with one primary of three dead", fellBack)
		}
		time.Sleep(300 * time.Millisecond)
	}
}

type evictionWarnings struct{ atomic.Int64 }

func (w *evictionWarnings) Write(line []byte) (int, error) {
	w.Add(int64(strings.Count(string(line), "policy=allkeys-lru")))
	return len(line), nil
}

func TestAServerThatEvictsIsWarnedOf(t *testing.T) {
	var roomy, evicting evictionWarnings
	newStore(t, connect(t, redistest.Start(t, "", "maxmemory-policy allkeys-lru").Addr), withTimeoutAndLog(newLongTimeoutConfig(), 0, &roomy))
	server := redistest.Start(t, "", "maxmemory-policy allkeys-lru", "maxmemory 100mb", `rename-command CONFIG ""`)
	newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 0, &evicting))
	WaitUntil(t, "the warning is logged", func() bool { return evicting.Load() == 1 })
	Equal(t, "warnings with no maxmemory", roomy.Load(), 0)
}

func TestTheDocumentedCommandsAreEnough(t *testing.T) {
	page, err := os.ReadFile("../../docs/redis.md")
	RequireNoError(t, err)
	_, paragraph, _ := strings.Cut(string(page), "An ACL user needs")
	paragraph, _, _ = strings.Cut(paragraph, " on `NAMESPACE")
	user := "user limiter on >secret ~shop:* +hello"
	for _, match := range regexp.MustCompile("`([A-Z]+)`").FindAllStringSubmatch(paragraph, -1) {
		user += " +" + match[1]
	}
	server := redistest.Start(t, "", user)
	shared := newStore(t, closing(t, redis.NewClient(&redis.Options{Addr: server.Addr, Username: "limiter", Password: "secret"})), redisstore.Config{Namespace: "shop", Timeout: time.Minute})
	l := limiterOn(t, shared, "{name: server, rate: 2/h}, {name: concurrency, max_in_flight: 1, across_replicas: true}")
	l.Expect(alice, 3, 2)
	Equal(t, "permits", balance(t, l, "concurrency", "user:alice"), 1)
	RequireNoError(t, l.Reset(t.Context(), "server", "user:alice"))
	WaitUntil(t, "the server has been surveyed", func() bool { return server.Info("cmdstat_del:calls=") > 0 })
	Equal(t, "errors", stats(shared).Errors, 0)
}
