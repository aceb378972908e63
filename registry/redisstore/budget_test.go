package redisstore_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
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
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

// farZone returns one whose day does not end for hours.
func farZone() string {
	if hour := time.Now().UTC().Hour(); hour < 6 || hour >= 18 {
		return "Etc/GMT+12"
	}
	return "UTC"
}

func windows() []string {
	return []string{"window: SLIDING", "window: CALENDAR, time_zone: " + farZone()}
}

// hold admits a call, and returns what ends it.
func hold(t *testing.T, l *Limiter) (end func()) {
	t.Helper()
	grant, err := l.Admit(alice, Unary, &message{})
	RequireNoError(t, err)
	return func() { grant.Done(nil) }
}

var budgetConformance = map[string]func(*testing.T, fleet){
	"a window is shared, all or none, through reloads and restarts": func(t *testing.T, replica fleet) {
		for i, window := range windows() {
			limits := fmt.Sprintf("{name: w%d, rate: %%d/d, %s, tiers: {pro: {rate: 9/d}}}, {name: b%[1]d, rate: 20/100d, key: global}", i, window)
			name, a, b := fmt.Sprint("w", i), limiterOn(t, replica(), fmt.Sprintf(limits, 5)), limiterOn(t, replica(), fmt.Sprintf(limits, 5))
			a.Expect(alice, 3, 3)
			b.Expect(alice, 9, 2)
			b.Reload(ServerLimits(fmt.Sprintf(limits, 6)))
			b.Expect(alice, 9, 1)
			limiterOn(t, replica(), fmt.Sprintf(limits, 6)).Expect(user("alice", "plan", "pro"), 9, 3)
			left, err := a.Peek(t.Context(), name, "user:alice")
			RequireNoError(t, err)
			Equal(t, "balance", fmt.Sprint(left[0].Burst, left[0].Tokens, left[0].FullIn > 5*time.Hour), "9 0 true")
			within(t, a.Call(user("alice", "plan", "pro"), Unary), left[0].FullIn)
			Equal(t, "left globally", balance(t, a, fmt.Sprint("b", i), ""), 11)
			RequireNoError(t, a.Reset(t.Context(), name, "user:alice"))
			a.Expect(alice, 9, 5)
		}
	},
	"the application's quota": func(t *testing.T, replica fleet) {
		for i, kind := range append(windows(), "shadow: false") {
			said := &grpclimitv1.Quota{Rate: "3/d"}
			l := NewLimiter(t, interceptor.ServerConfig{
				Store: replica(), Key: keyfunc.Metadata("user"), Quota: func(context.Context, string) *grpclimitv1.Quota { return said },
			}, ServerLimits(fmt.Sprintf("{name: q%d, rate: 1/d, %s}", i, kind)))
			l.Expect(alice, 9, 3)
			said = &grpclimitv1.Quota{Rate: "8/d"}
			l.Expect(alice, 1, 1)
			left, err := l.Peek(t.Context(), fmt.Sprint("q", i), "user:alice")
			RequireNoError(t, err)
			Equal(t, kind, fmt.Sprint(left[0].Burst, int(left[0].Tokens)), "8 4")
		}
	},
	"a reservation from before a reset gives nothing back": func(t *testing.T, replica fleet) {
		for i, kind := range append(windows(), "burst: 1000") {
			name := fmt.Sprint("r", i)
			limits := "{name: " + name + ", unit: CUSTOM, rate: 1000/d, " + kind + "}"
			a, b := limiterOn(t, replica(), limits), limiterOn(t, replica(), limits)
			RequireNoError(t, a.Handle(alice, Unary, &message{}, func(ctx context.Context) {
				RequireNoError(t, interceptor.Reserve(ctx, name, 900))
				RequireNoError(t, b.Reset(ctx, name, "user:alice"))
				RequireNoError(t, b.Handle(alice, Unary, &message{}, func(ctx context.Context) {
					RequireNoError(t, interceptor.Reserve(ctx, name, 1000))
					RequireNoError(t, interceptor.Charge(ctx, name, 950))
				}))
			}))
			Equal(t, kind, (balance(t, a, name, "user:alice")+1)/2, 25) // a token bucket refills
		}
	},
	"a concurrency limit across replicas": func(t *testing.T, replica fleet) {
		const limits = "{name: concurrency, max_in_flight: 2, across_replicas: true}, {name: rate, rate: 4/100h, key: global}"
		a, b := limiterOn(t, replica(), limits), limiterOn(t, replica(), limits)
		endA, endB := hold(t, a), hold(t, b)
		refusal := Refusal(t, b.Call(alice, Unary))
		Equal(t, "refusal", fmt.Sprint(refusal.Reason, refusal.MaxInFlight, refusal.RetryAfter >= 100*time.Millisecond), "CONCURRENCY_LIMIT_EXCEEDED2 true")
		Equal(t, "permits left", balance(t, a, "concurrency", "user:alice"), 0)
		RequireErrorContains(t, a.Reset(t.Context(), "concurrency", "user:alice"), "calls in flight")
		a.Reload(ServerLimits(limits) + "\nmethods: {test.v1.Echo/Other: {cost: 2}}")
		endA()
		b.Expect(alice, 5, 2)
		endB()
		Equal(t, "permits left after refusals by the rate", balance(t, a, "concurrency", "user:alice"), 2)
	},
	"a wait for another replica's permit": func(t *testing.T, replica fleet) {
		const limits = "{max_in_flight: 1, across_replicas: true, max_wait: 20s}"
		var running, maxRunning atomic.Int64
		var calls sync.WaitGroup
		for range 3 {
			l := limiterOn(t, replica(), limits)
			for range 5 {
				calls.Go(func() {
					Equal(t, "error", l.Handle(alice, Unary, &message{}, func(context.Context) {
						maxRunning.Store(max(maxRunning.Load(), running.Add(1)))
						time.Sleep(2 * time.Millisecond)
						running.Add(-1)
					}), nil)
				})
			}
		}
		calls.Wait()
		Equal(t, "most at once", maxRunning.Load(), 1)
	},
}

func TestAThousandReservationsOnThreeReplicasKeepToTheBudget(t *testing.T) {
	server := redistest.Start(t, "")
	for _, kind := range append(windows(), "burst: 20000") {
		config := redisstore.Config{Namespace: newLongTimeoutConfig().Namespace} // and the default Timeout
		var replicas []*Limiter
		for range 3 {
			replicas = append(replicas, limiterOn(t, newStore(t, connect(t, server.Addr), config), "{name: tokens, unit: CUSTOM, rate: 20000/d, "+kind+"}"))
		}
		var calls sync.WaitGroup
		var spent atomic.Int64
		for i := range 1000 {
			calls.Go(func() {
				defer func() { _ = recover() }()
				ctx, cancel := context.WithCancel(alice)
				defer cancel()
				_ = replicas[i%3].Handle(ctx, Unary, &message{}, func(ctx context.Context) {
					if i%7 == 0 { // perhaps while Redis decides
						time.AfterFunc(time.Duration(i)*10*time.Microsecond, cancel)
					}
					if interceptor.Reserve(ctx, "tokens", 200) != nil {
						return
					}
					if time.Sleep(5 * time.Millisecond); i%5 == 0 {
						panic("on purpose")
					}
					spent.Add(150)
					_ = interceptor.Charge(ctx, "tokens", 150)
				})
			})
		}
		calls.Wait()
		if got := spent.Load(); got > 20_000 || got < 5000 {
			t.Errorf("%s: %d were spent", kind, got)
		}
		WaitUntil(t, "nothing stays reserved under "+kind, func() bool {
			extra := balance(t, replicas[0], "tokens", "user:alice") - (20_000 - int(spent.Load()))
			return extra >= 0 && extra < 50 // a token bucket refills
		})
	}
}

func TestAWindowAddsUpWhatReplicasSpentInAnOutage(t *testing.T) {
	for _, window := range windows() {
		server, config := redistest.Start(t, ""), withTimeoutAndLog(newLongTimeoutConfig(), 5*time.Second, io.Discard)
		server.Kill()
		var replicas []*Limiter
		for range 2 {
			shared := newStore(t, closing(t, redis.NewClient(&redis.Options{Addr: server.Addr, DialerRetries: 1, MaxRetries: -1})), config)
			WaitUntil(t, "the outage is noticed", func() bool { return stats(shared).NodesDown == 1 })
			l := limiterOn(t, shared, "{name: tokens, unit: CUSTOM, rate: 100/d, "+window+"}")
			RequireNoError(t, l.Handle(alice, Unary, &message{}, func(ctx context.Context) {
				RequireNoError(t, interceptor.Reserve(ctx, "tokens", 60))
				RequireNoError(t, interceptor.Charge(ctx, "tokens", 20))
			}))
			replicas = append(replicas, l)
		}
		server.Restart()
		WaitUntil(t, "Redis has the sum", func() bool {
			left, err := replicas[0].Peek(t.Context(), "tokens", "user:alice")
			return err == nil && left[0].Tokens == 60
		})
	}
}

func TestAnOutageStartsFromWhatConcurrentCallsLeft(t *testing.T) {
	server := redistest.Start(t, "")
	l := limiterOn(t, newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), time.Second, io.Discard)), "{rate: 10/d, window: SLIDING}")
	for client := range 50 {
		var calls sync.WaitGroup
		for range 10 {
			calls.Go(func() { l.Expect(user(fmt.Sprint(client)), 1, 1) })
		}
		calls.Wait()
	}
	server.Kill()
	for client := range 50 {
		l.Expect(user(fmt.Sprint(client)), 1, 0)
	}
}

func TestWhatACallSettlesAsAnOutageBeginsIsKept(t *testing.T) {
	t.Parallel()
	for choice, charged := range map[string]int{"LOCAL": 100, "DENY": 700} {
		server := redistest.Start(t, "", "appendonly yes", "appendfsync always")
		shared := newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 250*time.Millisecond, io.Discard))
		l := limiterOn(t, shared, "{name: tokens, unit: CUSTOM, rate: 1000/d, window: SLIDING, on_store_error: "+choice+"}")
		WaitUntil(t, "Redis answers in time", func() bool { return l.Call(alice, Unary) == nil })
		RequireNoError(t, l.Handle(alice, Unary, &message{}, func(ctx context.Context) {
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 500))
			server.Kill()
			time.Sleep(50 * time.Millisecond)
			_ = interceptor.Charge(ctx, "tokens", charged)
		}))
		WaitUntil(t, "the outage is noticed", func() bool { return stats(shared).NodesDown == 1 })
		server.Restart()
		WaitUntil(t, "Redis is told under "+choice, func() bool {
			left, err := l.Peek(t.Context(), "tokens", "user:alice")
			return err == nil && int(left[0].Tokens) == 1000-charged
		})
	}
}

const fleetConcurrencyLimit, holderVariable = "{name: concurrency, max_in_flight: 3, across_replicas: true}", "HOLD_PERMITS_AT"

func TestPermitHolderProcess(t *testing.T) {
	addr := os.Getenv(holderVariable)
	if addr == "" {
		t.Skip("only another test runs this, as a child process")
	}
	hold(t, limiterOn(t, newStore(t, connect(t, addr), redisstore.Config{Namespace: "fleet", Timeout: time.Minute}), fleetConcurrencyLimit))
	fmt.Println("holding")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func TestADeadReplicasPermitsComeBackAndALiveOnesDoNot(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "")
	var holders []*exec.Cmd
	for range 3 {
		holder := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestPermitHolderProcess$")
		holder.Env = append(os.Environ(), holderVariable+"="+server.Addr)
		_, err := holder.StdinPipe()
		RequireNoError(t, err)
		output, err := holder.StdoutPipe()
		RequireNoError(t, err)
		RequireNoError(t, holder.Start())
		t.Cleanup(func() { _ = holder.Wait() }) // it is killed
		line, _ := bufio.NewReader(output).ReadString('\n')
		Equal(t, "the child says", line, "holding\n")
		holders = append(holders, holder)
	}
	l := limiterOn(t, newStore(t, connect(t, server.Addr), redisstore.Config{Namespace: "fleet", Timeout: time.Minute}), fleetConcurrencyLimit)
	l.Expect(alice, 1, 0)
	RequireNoError(t, holders[2].Process.Kill())
	time.Sleep(10 * time.Second)
	defer hold(t, l)()
	l.Expect(alice, 1, 0)
}

func TestAConcurrencyLimitAcrossReplicasFollowsOnStoreError(t *testing.T) {
	t.Parallel()
	server, config := redistest.Start(t, ""), withTimeoutAndLog(newLongTimeoutConfig(), 5*time.Second, io.Discard)
	shared := newStore(t, closing(t, redis.NewClient(&redis.Options{Addr: server.Addr, DialerRetries: 1, MaxRetries: -1})), config)
	limiters := map[string]*Limiter{}
	for _, choice := range []string{"LOCAL", "ALLOW", "DENY"} {
		limiters[choice] = limiterOn(t, shared, "{name: "+choice+", max_in_flight: 2, across_replicas: true, on_store_error: "+choice+"}")
		defer hold(t, limiters[choice])()
	}
	server.Kill()
	WaitUntil(t, "the outage is noticed", func() bool { return stats(shared).NodesDown == 1 })
	Equal(t, "code", status.Code(limiters["DENY"].Call(alice, Unary)), codes.Unavailable)
	end := hold(t, limiters["LOCAL"])
	limiters["LOCAL"].Expect(alice, 1, 0)
	defer hold(t, limiters["ALLOW"])()
	limiters["ALLOW"].Expect(alice, 3, 3)
	server.Restart()
	WaitUntil(t, "Redis is told of the calls that still run", func() bool {
		left, err := limiters["LOCAL"].Peek(t.Context(), "LOCAL", "user:alice")
		return err == nil && left[0].Tokens == 0 && balance(t, limiters["ALLOW"], "ALLOW", "user:alice") == 0
	})
	end()
	limiters["LOCAL"].Expect(alice, 3, 3)
}

func TestAnObserversPanicLeaksNoPermit(t *testing.T) {
	var panicked atomic.Bool
	l := limiterOn(t, newStore(t, connect(t, redistest.Start(t, "").Addr), newLongTimeoutConfig()), "{max_in_flight: 1, across_replicas: true}", interceptor.ObserverFunc(func(interceptor.Event) {
		if !panicked.Swap(true) {
			panic("observer")
		}
	}))
	func() {
		defer func() { Equal(t, "the panic", recover(), "observer") }()
		_ = l.Call(alice, Unary)
	}()
	l.Expect(alice, 2, 2)
}

func TestACallThatIsAdmittedAgainInAnOutagePaysOnce(t *testing.T) {
	server := redistest.Start(t, "")
	l := limiterOn(t, newStore(t, connect(t, server.Addr), withTimeoutAndLog(newLongTimeoutConfig(), 100*time.Millisecond, io.Discard)), "{rate: 10/100d}")
	server.Kill()
	for range 6 {
		first, err := l.Admit(alice, Unary, &message{})
		RequireNoError(t, err)
		second, err := first.Readmit(alice, Unary, &message{})
		RequireNoError(t, err)
		second.Done(nil)
	}
	l.Expect(alice, 9, 4)
}

func TestAnOutageKnowsWhenASlidingWindowsCallsWere(t *testing.T) {
	t.Parallel()
	const period, limit = 3 * time.Second, "{rate: 1/3s, window: SLIDING}"
	server, config := redistest.Start(t, ""), withTimeoutAndLog(newLongTimeoutConfig(), time.Second, io.Discard)
	l, other := limiterOn(t, newStore(t, connect(t, server.Addr), config), limit), limiterOn(t, newStore(t, connect(t, server.Addr), config), limit)
	l.Expect(alice, 1, 1)
	first := time.Now()
	RequireNoError(t, other.Reset(t.Context(), "server", "user:alice"))
	time.Sleep(period * 2 / 3)
	second := time.Now()
	l.Expect(alice, 1, 1) // Redis's sum is what it was
	server.Kill()
	time.Sleep(time.Until(first.Add(period)))
	Equal(t, "a call passed within the period", l.Call(alice, Unary) == nil && time.Since(second) < period, false)
}
