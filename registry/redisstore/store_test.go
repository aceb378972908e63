package redisstore_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

func startStore(t *testing.T) (*redistest.Server, *redisstore.Store) {
	server := redistest.Start(t, "")
	config := newLongTimeoutConfig()
	config.Namespace = "shop"
	return server, newStore(t, connect(t, server.Addr), config)
}

func bucketKeys(t *testing.T, server *redistest.Server) []string {
	keys, err := server.Admin.Keys(t.Context(), "*{*").Result()
	RequireNoError(t, err)
	return keys
}

// scriptRuns counts by MGET, which only the deciding script uses, once a run.
func scriptRuns(server *redistest.Server) int { return int(server.Info("cmdstat_mget:calls=")) }

func TestNewErrors(t *testing.T) {
	client := closing(t, redis.NewRing(&redis.RingOptions{}))
	for expected, config := range map[string]redisstore.Config{
		"Namespace": {}, `"{a}"`: {Namespace: "{a}"}, "negative": {Namespace: "a", Timeout: -1}, "redis.Ring": {Namespace: "a"},
	} {
		_, err := redisstore.New(client, config)
		RequireErrorContains(t, err, expected)
	}
}

// The key and the value here are format v1. Later releases must read them unchanged.
const storedKey = "shop:v1:{d6}:oDnG9ILKWzr8Jr8-WxlgVw"

func storeBucket(t *testing.T, server *redistest.Server, age time.Duration, spent float64) {
	value, err := binary.Append(nil, binary.LittleEndian, []float64{float64(time.Now().Add(-age).UnixMicro()), spent, 5.0 / 3600 / 1e6, 5})
	RequireNoError(t, err)
	server.Do("set", storedKey, value, "px", 3_600_000)
}

func TestFormatV1(t *testing.T) {
	server, store := startStore(t)
	storeBucket(t, server, 13*time.Minute, 4)
	limiterOn(t, store, "{rate: 5/h}").Expect(alice, 5, 2)
	Equal(t, "keys", strings.Join(bucketKeys(t, server), " "), storedKey)
	if ttl := server.Admin.TTL(t.Context(), storedKey).Val(); ttl < 58*time.Minute || ttl > 59*time.Minute {
		t.Errorf("the TTL is %v, and the bucket refills in 59 minutes", ttl)
	}
}

// The second replica is a child process on a fake clock, which is decades behind
// and moves hours between its calls.
func TestReplicasThatDisagreeOnTheTimeShareOneLimit(t *testing.T) {
	const variable, limit = "SKEWED_REPLICA_OF", "{rate: 5/h}"
	config := redisstore.Config{Namespace: "shop", Timeout: time.Minute}
	if addr := os.Getenv(variable); addr != "" {
		synctest.Test(t, func(t *testing.T) {
			for _, expected := range []int{1, 1, 1, 0, 0} {
				time.Sleep(3 * time.Hour)
				store := newStore(t, connect(t, addr), config)
				limiterOn(t, store, limit).Expect(alice, 1, expected)
				RequireNoError(t, store.Close())
			}
		})
		return
	}
	server, store := startStore(t)
	l := limiterOn(t, store, limit)
	l.Expect(alice, 2, 2)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+server.Addr)
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	l.Expect(alice, 10, 0)
}

func TestAStoredTimeInTheFutureGrantsNothing(t *testing.T) {
	server, store := startStore(t)
	storeBucket(t, server, -5*time.Hour, 5)
	within(t, limiterOn(t, store, "{rate: 5/h}").Call(alice, Unary), 12*time.Minute)
	var at float64
	_, err := binary.Decode([]byte(server.Do("get", storedKey)), binary.LittleEndian, &at)
	RequireNoError(t, err)
	Equal(t, "the time was reset", time.UnixMicro(int64(at)).Before(time.Now()), true)
}

func TestACredentialAppearsNowhere(t *testing.T) {
	server, store := startStore(t)
	events, token := &Events{}, strings.Repeat("hunter22", 512)
	l := limiterOn(t, store, "{rate: 1/h}", events)
	l.Expect(user(token), 1, 1)
	err, key := l.Call(user(token), Unary), bucketKeys(t, server)[0]
	Equal(t, key, regexp.MustCompile(`^shop:v1:\{[0-9a-f]{2}\}:[\w-]{22}$`).MatchString(key), true)
	shown := fmt.Sprintf("%v %+v %s", status.Convert(err).Proto(), events.With(interceptor.Refused), server.Do("get", key))
	Equal(t, "the token is shown", strings.Contains(shown, "hunter2"), false)
}

func TestAFlushedScriptIsLoadedAgain(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{rate: 5/h}")
	l.Expect(alice, 2, 2)
	server.Do("script", "flush")
	l.Expect(alice, 5, 3)
	Equal(t, "errors", stats(store).Errors, 0)
}

func TestEveryKeyExpiresOnceItHasRefilled(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{name: a, rate: 3/s, burst: 1}, {name: b, rate: 5000/s, burst: 1}")
	for i := range 1000 {
		l.Expect(user(strconv.Itoa(i)), 1, 1)
	}
	for _, key := range server.Admin.Keys(t.Context(), "*").Val() {
		Equal(t, key+" lacks a TTL", server.Do("pttl", key) == "-1", false)
	}
	time.Sleep(400 * time.Millisecond)
	Equal(t, "keys left", len(bucketKeys(t, server)), 0)
	Equal(t, "errors", stats(store).Errors, 0)
}

func TestConcurrentCallsShareScriptRuns(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{rate: 1/h, burst: 500}")
	server.Freeze()
	var callers sync.WaitGroup
	for range 200 {
		callers.Go(func() { l.Expect(alice, 1, 1) })
	}
	time.Sleep(200 * time.Millisecond)
	server.Thaw()
	callers.Wait()
	if runs, writes := scriptRuns(server), int(server.Info("cmdstat_set:calls=")); runs > 50 || writes != runs {
		t.Errorf("200 calls on one key took %d script runs and %d writes", runs, writes)
	}
}

func TestARefusalIsRememberedForASecond(t *testing.T) {
	server, store := startStore(t)
	l, start := limiterOn(t, store, "{rate: 1/h}"), time.Now()
	l.Expect(alice, 1000, 1)
	if runs := scriptRuns(server); runs > 2+int(time.Since(start).Seconds()) {
		t.Errorf("%d script runs", runs)
	}
	server.Do("flushall")
	WaitUntil(t, "the refusal is forgotten", func() bool { return l.Call(alice, Unary) == nil })
}

func TestALeaseSavesRoundTripsAndThenEnds(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{rate: 100000/s, key: global, lease: 200ms}")
	l.Expect(alice, 5000, 5000)
	runs := scriptRuns(server)
	if runs > 250 {
		t.Errorf("5000 calls took %d script runs", runs)
	}
	time.Sleep(200 * time.Millisecond)
	l.Expect(alice, 1, 1)
	Equal(t, "runs after the lease ended", scriptRuns(server), runs+1)
}

func TestTheTokensOfAnExpiredLeaseAreNotSpent(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{rate: 1e6/s, key: global, lease: 300ms}")
	// Stop just after a renewal, when the lease is sure to hold tokens.
	l.Expect(alice, 500, 500)
	for runs := scriptRuns(server); scriptRuns(server) == runs; {
		l.Expect(alice, 3, 3)
	}
	time.Sleep(300 * time.Millisecond)
	runs := scriptRuns(server)
	l.Expect(alice, 1, 1)
	Equal(t, "script runs", scriptRuns(server), runs+1)
}

func TestALeaseWastesNothingOnAQuietReplica(t *testing.T) {
	_, store := startStore(t)
	l := limiterOn(t, store, "{rate: 100/h, key: global, lease: 1h}")
	l.Expect(alice, 150, 100)
}

func TestACallersOwnDeadlineIsNotAFailure(t *testing.T) {
	server, store := startStore(t)
	l := limiterOn(t, store, "{rate: 20/h}")
	l.Expect(alice, 1, 1)
	server.Freeze()
	for range 10 {
		ctx, cancel := context.WithTimeout(alice, 5*time.Millisecond)
		Equal(t, "code", status.Code(l.Call(ctx, Unary)), codes.DeadlineExceeded)
		cancel()
	}
	server.Thaw()
	WaitUntil(t, "the abandoned calls are refunded", func() bool { return scriptRuns(server) > 4 && balance(t, l, "server", "user:alice") == 19 })
	Equal(t, "errors", stats(store).Errors, 0)
}

func TestCloseEndsEveryGoroutine(t *testing.T) {
	server := redistest.Start(t, "")
	before, client := runtime.NumGoroutine(), connect(t, server.Addr)
	for range 20 {
		store := newStore(t, client, newLongTimeoutConfig())
		l := limiterOn(t, store, "{rate: 5/h}")
		l.Expect(alice, 1, 1)
		RequireNoError(t, store.Close())
		RequireNoError(t, store.Close())
		l.Expect(alice, 9, 4) // as in an outage
	}
	RequireNoError(t, client.Close())
	WaitUntil(t, "the goroutines are gone", func() bool { return runtime.NumGoroutine() <= before })
}
