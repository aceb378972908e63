package redisstore_test

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

// fleetRun is three replicas with default settings, and 600 calls a second.
type fleetRun struct {
	roundTrip, jitter time.Duration
	limits            string
	// bound is the burst and the rate of all the clients together.
	burst, rate float64
	// slack is what a short run may be over, as the replicas hear of each other late.
	slack float64
	// replicaOf gives the replica that the n'th call goes to.
	replicaOf func(n int) int
	meanwhile func(*redistest.Server)
}

const (
	sharedLimit = "{rate: 100/s, burst: 20, key: global}"
	runLength   = 4 * time.Second
)

func (run fleetRun) keepsTheBound(t *testing.T) {
	InThreeTries(t, "it keeps near the bound, with no outage", func() bool {
		share, outages := run.shareOfTheBound(t)
		t.Logf("admitted %.3f of the bound, with %d outages", share, outages)
		Equal(t, "within 1.1 of the bound", share <= 1.1 || run.slack > 0 || outages > 0, true)
		return share >= 0.9 && share <= 1.1+run.slack && outages == 0
	})
}

func (run fleetRun) shareOfTheBound(t *testing.T) (share float64, outages int) {
	server, log, config := redistest.Start(t, ""), &logLines{}, newLongTimeoutConfig()
	addr := server.Distant(run.roundTrip, run.jitter)
	config = withTimeoutAndLog(config, 0, log)
	var replicas []*Limiter
	var stores []*redisstore.Store
	for i := range 3 {
		stores = append(stores, newStore(t, connect(t, addr), config))
		replicas = append(replicas, limiterOn(t, stores[i], cmp.Or(run.limits, sharedLimit)))
	}
	for _, s := range stores {
		WaitUntil(t, "the replicas see each other", func() bool { return stats(s).Replicas == 3 })
	}
	var passed atomic.Int64
	var calls sync.WaitGroup
	start := time.Now()
	if run.meanwhile != nil {
		calls.Go(func() {
			for time.Since(start) < runLength {
				run.meanwhile(server)
			}
		})
	}
	for n := 0; time.Since(start) < runLength; n++ {
		time.Sleep(time.Until(start.Add(time.Duration(n) * time.Second / 600)))
		replica := n % 3
		if run.replicaOf != nil {
			replica = run.replicaOf(n)
		}
		calls.Go(func() {
			if replicas[replica].Call(user(strconv.Itoa(n%6)), Unary) == nil {
				passed.Add(1)
			}
		})
	}
	bound := cmp.Or(run.burst, 20) + cmp.Or(run.rate, 100)*time.Since(start).Seconds()
	calls.Wait()
	return float64(passed.Load()) / bound, int(log.out.Load())
}

func TestTheBoundHoldsAtAnyDistance(t *testing.T) {
	const ms = time.Millisecond
	runs := map[string]fleetRun{
		"all on one replica, 80 ms": {roundTrip: 80 * ms, replicaOf: func(int) int { return 0 }},
		"per client, 50 ms":         {roundTrip: 50 * ms, jitter: 20 * ms, limits: "{rate: 20/s, burst: 10}", burst: 60, rate: 120},
		"per client and global":     {roundTrip: 60 * ms, jitter: 20 * ms, limits: "{name: a, rate: 30/s, burst: 5}, {name: b, rate: 100/s, burst: 20, key: global}"},
		"one client on all, 300 ms": {roundTrip: 300 * ms, limits: "{rate: 100/s, burst: 20, key: ip}", slack: 0.25},
		"scripts flushed": {roundTrip: 20 * ms, meanwhile: func(server *redistest.Server) {
			server.Do("script", "flush")
			time.Sleep(100 * ms)
		}},
	}
	for _, roundTrip := range []time.Duration{0, 33 * ms, 48 * ms, 80 * ms} {
		runs[roundTrip.String()] = fleetRun{roundTrip: roundTrip, jitter: roundTrip / 4}
	}
	// Four at a time, as they mostly wait.
	for names := range slices.Chunk(slices.Sorted(maps.Keys(runs)), 4) {
		var together sync.WaitGroup
		for _, name := range names {
			together.Go(func() { t.Run(name, runs[name].keepsTheBound) })
		}
		together.Wait()
	}
}

func TestTheBoundHoldsWithTheProcessorSaturated(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	fleetRun{meanwhile: func(*redistest.Server) {
		var busy sync.WaitGroup
		for range 2 {
			busy.Go(func() {
				for start := time.Now(); time.Since(start) < runLength; {
					_ = start
				}
			})
		}
		busy.Wait()
	}}.keepsTheBound(t)
}

// The figures are ten times those of a Redis 40 ms away, so that a busy machine does not matter.
func TestACallDoesNotSpendItsTimeoutBehindOtherBatches(t *testing.T) {
	t.Parallel()
	shared := newStore(t, connect(t, redistest.Start(t, "").Distant(400*time.Millisecond, 0)), withTimeoutAndLog(newLongTimeoutConfig(), 500*time.Millisecond, io.Discard))
	l := limiterOn(t, shared, "{rate: 1000/s, key: global, on_store_error: deny}")
	failures := func() int64 {
		var failed atomic.Int64
		var calls sync.WaitGroup
		for range 100 {
			calls.Go(func() {
				if l.Call(alice, Unary) != nil {
					failed.Add(1)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		calls.Wait()
		return failed.Load()
	}
	WaitUntil(t, "with its connections open, no call fails", func() bool { return failures() == 0 })
}

func TestAnOutageHandsOutNoExtraBurst(t *testing.T) {
	t.Parallel()
	server, config := redistest.Start(t, ""), withTimeoutAndLog(newLongTimeoutConfig(), 250*time.Millisecond, io.Discard)
	shared := newStore(t, connect(t, server.Addr), config)
	l, other := limiterOn(t, shared, "{rate: 5/h}"), limiterOn(t, newStore(t, connect(t, server.Addr), config), "{rate: 5/h}")
	l.Expect(alice, 5, 5)
	l.Expect(bob, 2, 2)
	server.Freeze()
	l.Expect(alice, 5, 0)
	WaitUntil(t, "the outage is noticed", func() bool { return stats(shared).NodesDown == 1 })
	l.Expect(bob, 5, 3)
	server.Thaw()
	WaitUntil(t, "the outage ends", func() bool { return stats(shared).NodesDown == 0 })
	l.Expect(bob, 5, 0)
	WaitUntil(t, "the other replica can ask", func() bool {
		left, err := other.Peek(t.Context(), "server", "user:bob")
		return err == nil && int(left[0].Tokens) == 0
	})
	bypassed := stats(shared).Bypassed
	Equal(t, "the reasons", fmt.Sprint(bypassed[store.TimedOut] > 0, bypassed[store.Outage], bypassed[store.Remembered] > 0), "true 5 true")
}

func TestPeekAndResetWaitForADistantRedis(t *testing.T) {
	t.Parallel()
	l := limiterOn(t, newStore(t, connect(t, redistest.Start(t, "").Distant(80*time.Millisecond, 0)), withTimeoutAndLog(newLongTimeoutConfig(), 0, io.Discard)), "{rate: 5/h}")
	l.Expect(alice, 9, 5)
	WaitUntil(t, "Redis has heard of the calls", func() bool { return balance(t, l, "server", "user:alice") == 0 })
	RequireNoError(t, l.Reset(t.Context(), "server", "user:alice"))
	Equal(t, "left", balance(t, l, "server", "user:alice"), 5)
}

func TestACallThatAFrozenRedisDeniedIsNotCharged(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "")
	shared := newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 200*time.Millisecond, io.Discard))
	l := limiterOn(t, shared, "{rate: 20/d, on_store_error: deny}")
	WaitUntil(t, "the script is loaded", func() bool { return l.Call(bob, Unary) == nil })
	server.Freeze()
	Equal(t, "code", status.Code(l.Call(alice, Unary)), codes.Unavailable)
	WaitUntil(t, "the outage is noticed", func() bool { return stats(shared).NodesDown == 1 })
	server.Thaw()
	WaitUntil(t, "the outage ends", func() bool { return stats(shared).NodesDown == 0 })
	WaitUntil(t, "the call is refunded", func() bool { return balance(t, l, "server", "user:alice") == 20 })
}
