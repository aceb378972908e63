package regression_test

// Waiters for permits keep their order, and take a constant number of attempts each.

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/metadata"

	"google.golang.org/grpc"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// One client queues for its own permits, while many others take the global ones that it needs too.
func TestWaiters_TwoConcurrencyLimits_AttemptsGrowLinearly(t *testing.T) {
	const callCount = 2000
	synctest.Test(t, func(t *testing.T) {
		var attemptCount, admitted atomic.Int64
		l := NewLimiter(t, interceptor.ServerConfig{Quota: func(context.Context, string) *grpclimitv1.Quota { attemptCount.Add(1); return nil }},
			ServerLimits("{name: own, max_in_flight: 2, max_wait: 600s}, {name: all, max_in_flight: 3, key: global, max_wait: 600s}"))
		var group sync.WaitGroup
		random := rand.New(rand.NewPCG(1, 2))
		startCall := func(ctx context.Context) {
			duration := time.Duration(random.ExpFloat64() * float64(10*time.Millisecond))
			group.Go(func() { _ = l.Handle(ctx, Unary, nil, func(context.Context) { admitted.Add(1); time.Sleep(duration) }) })
			synctest.Wait()
		}
		for range callCount / 2 {
			startCall(alice)
		}
		for i := range callCount / 2 {
			time.Sleep(time.Duration(random.ExpFloat64() * float64(7*time.Millisecond)))
			startCall(From(fmt.Sprint("198.51.100.", 1+i%200)))
		}
		group.Wait()
		Equal(t, "admitted", admitted.Load(), callCount)
		if attemptCount.Load() > 10*callCount {
			t.Errorf("%d calls took %d attempts, expected at most 10 each", callCount, attemptCount.Load())
		}
	})
}

func TestUpdate_RaisesConcurrencyLimit_HighPriorityWaiterStartsFirst(t *testing.T) {
	wrongCount := 0
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, interceptor.ServerConfig{Priority: func(_ context.Context, method string) grpclimitv1.Priority {
				if method == Other {
					return grpclimitv1.Priority_HIGH
				}
				return grpclimitv1.Priority_LOW
			}}, ServerLimits("{name: permits, max_in_flight: 1, key: global, max_wait: 60s}"))
			started := make(chan string, 30)
			var group sync.WaitGroup
			for i := range 21 {
				method := Unary
				if i == 20 {
					method = Other
				}
				group.Go(func() {
					_ = l.Handle(alice, method, nil, func(context.Context) { started <- method; time.Sleep(time.Second) })
				})
				synctest.Wait()
			}
			<-started
			l.Reload(ServerLimits("{name: permits, max_in_flight: 2, key: global, max_wait: 60s}"))
			if <-started != Other {
				wrongCount++
			}
			group.Wait()
		})
	}
	Equal(t, "runs in which LOW started before HIGH", wrongCount, 0)
}

func TestOverrideEnds_RaisesConcurrencyLimit_OldestWaiterStartsFirst(t *testing.T) {
	for range 20 {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: permits, max_in_flight: 2, max_wait: 60s}")+
				"\noverrides: [{limit: permits, client: \"ip:192.0.2.1\", max_in_flight: 1, until: 2000-01-01T00:00:01Z}]")
			started := make(chan int, 20)
			var group sync.WaitGroup
			for index := range 20 {
				group.Go(func() {
					_ = l.Handle(alice, Unary, nil, func(context.Context) { started <- index; time.Sleep(2 * time.Second) })
				})
				synctest.Wait()
			}
			<-started
			Equal(t, "index of the second call to start", <-started, 1)
			group.Wait()
		})
	}
}

func TestPermitWaiters_OppositeLimitOrder_StartWhenPermitsAreFree(t *testing.T) {
	for _, otherOrder := range []string{"a, b", "b, a"} {
		t.Run(otherOrder, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, `
shared:
  - {name: a, max_in_flight: 1, key: global, max_wait: 60s}
  - {name: b, max_in_flight: 1, key: global, max_wait: 60s}
methods:
  jobs.Jobs/OnlyA: {use: [a]}
  jobs.Jobs/OnlyB: {use: [b]}
  jobs.Jobs/First: {use: [a, b]}
  jobs.Jobs/Second: {use: [`+otherOrder+`]}`)
				holderOfA := requireGrant(alice, t, limiter, "/jobs.Jobs/OnlyA", &message{})
				holderOfB := requireGrant(alice, t, limiter, "/jobs.Jobs/OnlyB", &message{})
				second := startAdmission(alice, limiter, "/jobs.Jobs/Second")
				first := startAdmission(alice, limiter, "/jobs.Jobs/First")
				holderOfA.Done(nil)
				synctest.Wait()
				holderOfA = requireGrant(alice, t, limiter, "/jobs.Jobs/OnlyA", &message{})
				holderOfB.Done(nil)
				synctest.Wait()
				holderOfA.Done(nil)

				freedAt := time.Now()
				for synctest.Wait(); !first.hasReturned || !second.hasReturned; synctest.Wait() {
					time.Sleep(time.Second)
				}
				Equal(t, "wait after both permits were free", time.Since(freedAt), 0)
			})
		})
	}
}

func TestPermitWaiter_BehindWaiterOfLowerTier_StartsWhenPermitIsFree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		findMetadataTier := func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, "tier"), "")
		}
		limiter := Build(t, interceptor.ServerConfig{Tier: findMetadataTier},
			ServerLimits("{name: calls, max_in_flight: 1, max_wait: 60s, tiers: {pro: {max_in_flight: 3}}}"))
		pro := From("192.0.2.1", "tier", "pro")
		defer requireGrant(alice, t, limiter, Unary, &message{}).Done(nil)
		startAdmission(alice, limiter, Unary)
		// The client changes tier, and fills its new limit.
		holders := []*interceptor.Grant{requireGrant(pro, t, limiter, Unary, &message{}), requireGrant(pro, t, limiter, Unary, &message{})}
		waiter := startAdmission(pro, limiter, Unary)
		holders[0].Done(nil)
		holders[1].Done(nil)
		freedAt := time.Now()
		for synctest.Wait(); !waiter.hasReturned; synctest.Wait() {
			time.Sleep(time.Second)
		}
		Equal(t, "wait with 1 of 3 permits held", time.Since(freedAt), 0)
	})
}

func TestEarmarkOfLowPriorityWaiter_HighPriorityWaiterGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type priorityKey struct{}
		config := interceptor.ServerConfig{Priority: func(ctx context.Context, _ string) grpclimitv1.Priority {
			priority, _ := ctx.Value(priorityKey{}).(grpclimitv1.Priority)
			return priority
		}}
		limiter := NewLimiter(t, config, ServerLimits("{name: own, max_in_flight: 1, max_wait: 10s}, {name: all, max_in_flight: 1, key: global, max_wait: 10s}"))
		var order []string // the global permit guards it
		var calls sync.WaitGroup
		var highError error
		start := func(ctx context.Context, name string, priority grpclimitv1.Priority) {
			calls.Go(func() {
				err := limiter.Handle(context.WithValue(ctx, priorityKey{}, priority), Unary, &message{}, func(context.Context) {
					order = append(order, name)
					time.Sleep(time.Second)
				})
				if name == "HIGH2" {
					highError = err
				}
			})
			time.Sleep(time.Millisecond)
		}
		start(alice, "first", grpclimitv1.Priority_NORMAL)
		start(alice, "LOW", grpclimitv1.Priority_LOW)
		start(From("192.0.2.2"), "other", grpclimitv1.Priority_NORMAL)
		time.Sleep(time.Second) // LOW has earmarked alice's permit, and "other" runs
		start(alice, "HIGH1", grpclimitv1.Priority_HIGH)
		time.Sleep(time.Second) // HIGH1 runs
		start(alice, "HIGH2", grpclimitv1.Priority_HIGH)
		for i := range 12 {
			start(From(fmt.Sprint("192.0.2.", 10+i)), fmt.Sprint("n", i), grpclimitv1.Priority_NORMAL)
		}
		calls.Wait()
		if got := strings.Join(order, " "); !strings.Contains(got, "HIGH1 n0 HIGH2") && !strings.Contains(got, "HIGH1 HIGH2") {
			t.Errorf("order: got %q, expected HIGH2 before n1; error of HIGH2: %v", got, highError)
		}
	})
}

// A client at its max_in_flight sends calls that can never start. They must not keep other clients from an idle bucket.
func TestCallsWithoutPermit_DoNotOccupyRateQueue(t *testing.T) {
	for burst, callsPerTick := range map[string]int{"1": 1, "2": 1, "10": 3} {
		t.Run("burst "+burst, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
					`{name: backend, rate: 10/s, burst: `+burst+`, key: global, max_wait: 2s}, {name: running, max_in_flight: 1}`))
				bob := From("192.0.2.2")
				grant := requireGrant(alice, t, l.Server, Unary, &message{})
				defer grant.Done(nil)
				for getBalance(t, l.Server, "backend", "") > 0 { // a brief shortage starts the queue
					RequireNoError(t, l.Call(bob, Unary))
				}
				var calls sync.WaitGroup
				var admittedCount, refusedCount atomic.Int64
				for tick := range 3000 { // For 30 s, Alice makes 100 × callsPerTick calls a second, and Bob one.
					for range callsPerTick {
						calls.Go(func() {
							if l.Call(alice, Unary) == nil {
								admittedCount.Add(1)
							}
						})
					}
					advanceClock(5 * time.Millisecond)
					if tick%100 == 33 {
						calls.Go(func() {
							if l.Call(bob, Unary) == nil {
								admittedCount.Add(1)
							} else {
								refusedCount.Add(1)
							}
						})
					}
					advanceClock(5 * time.Millisecond)
				}
				calls.Wait()
				if refusedCount.Load() > 0 {
					t.Errorf("%d of Bob's 30 calls were refused, expected 0: the bucket admitted %d calls of a possible 300", refusedCount.Load(), admittedCount.Load())
				}
			})
		})
	}
}

// The same as TestCallsWithoutPermit_DoNotOccupyRateQueue, with a client's default burst.
func TestClient_BulkCallsWithoutPermit_DoNotStarveHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pacer, err := interceptor.NewClient(interceptor.ClientConfig{Policy: Policy(t, ServerLimits(`{name: calls, rate: 10/s}`)+`
methods:
  test.v1.Echo/Other: {limits: [{name: bulk, max_in_flight: 1}]}`)})
		RequireNoError(t, err)
		defer pacer.Close()
		var sentCount atomic.Int64
		invoke := func(method string, timeout, latency time.Duration) error {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			return pacer.Unary()(ctx, method, &message{}, &message{}, nil, func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
				sentCount.Add(1)
				time.Sleep(latency)
				return nil
			})
		}
		for range 100 {
			startTimed(func() error { return invoke(Other, time.Hour, 20*time.Second) })
		}
		advanceClock(time.Second)
		heartbeat := startTimed(func() error { return invoke(Unary, 5*time.Second, 0) })
		advanceClock(6 * time.Second)
		if heartbeat.err != nil {
			t.Errorf("heartbeat: %v; expected success, as %d calls were sent in 7s under 10/s", heartbeat.err, sentCount.Load())
		}
		advanceClock(time.Hour)
	})
}

func TestRateRefuses_PermitLimitThatWouldWaitIsNotReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := new(Events)
		l := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}}, ServerLimits(
			`{name: rate, rate: 20/s, burst: 1}, {name: capacity, max_in_flight: 1, key: global, max_wait: 10s}`))
		grant := requireGrant(alice, t, l.Server, Unary, &message{})
		defer grant.Done(nil)
		Equal(t, "limit in the refusal", Refusal(t, l.Call(alice, Unary)).Limit, "rate")
		var limitNames []string
		for _, event := range events.With(interceptor.Refused) {
			limitNames = append(limitNames, event.Limit)
		}
		Equal(t, "limits with a Refused event", strings.Join(limitNames, ","), "rate")
	})
}

func TestKeyedPermitQueue_ClientWithFewestPermitsGoesFirst(t *testing.T) {
	for _, key := range []string{"global", "metadata:tenant"} {
		t.Run(key, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(`{name: running, max_in_flight: 3, key: "`+key+`", max_wait: 10s}`))
				heavy, light := From("192.0.2.1", "tenant", "acme"), From("192.0.2.2", "tenant", "acme")
				var grants []*interceptor.Grant
				for range 3 {
					grants = append(grants, requireGrant(heavy, t, l.Server, Unary, &message{}))
				}
				order := make(chan string, 2)
				startTimed(func() error { return l.Handle(heavy, Unary, &message{}, func(context.Context) { order <- "heavy" }) })
				startTimed(func() error { return l.Handle(light, Unary, &message{}, func(context.Context) { order <- "light" }) })
				for _, grant := range grants {
					grant.Done(nil)
					synctest.Wait()
				}
				Equal(t, "first client to start", <-order, "light")
			})
		})
	}
}

func startTimedAdmission(ctx context.Context, limiter *interceptor.Server, request any) *timedResult {
	return startTimed(func() error {
		grant, err := limiter.Admit(ctx, Unary, request)
		if err == nil {
			grant.Done(nil)
		}
		return err
	})
}

// The subtest "slow first" is the control.
func TestEarmarkForFastRate_SameScope(t *testing.T) {
	fast, slow := "{name: total, rate: 10/s, burst: 1, key: network, max_wait: 60s},", "{name: user, rate: 3/m, burst: 1, max_wait: 60s},"
	for name, rates := range map[string]string{"fast first": fast + slow, "slow first": slow + fast} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				checkLastWaiterStarts(t, Build(t, interceptor.ServerConfig{}, ServerLimits(rates+"{name: capacity, max_in_flight: 1, key: global, max_wait: 60s}")))
			})
		})
	}
}

// The control has only one waiter for the slow rate.
func TestEarmarkForFastRate_SlowRateOnOtherMethod(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: user, rate: 10/s, burst: 1, max_wait: 60s},"+
			"{name: capacity, max_in_flight: 1, max_wait: 60s}")+
			"\nmethods: {"+Unary[1:]+": {limits: [{name: slow, rate: 3/m, burst: 1, key: global, max_wait: 60s}]}}")
		holder := requireGrant(alice, t, limiter, bidiMethod, &message{})
		advanceClock(time.Second)
		methods := []string{Unary, Unary, bidiMethod, Unary}
		if isControl {
			methods = methods[:3]
		}
		for _, method := range methods {
			startAdmission(alice, limiter, method)
		}
		last := startTimed(func() error {
			grant, err := limiter.Admit(alice, bidiMethod, &message{})
			if err == nil {
				grant.Done(nil)
			}
			return err
		})
		holder.Done(nil)
		advanceClock(2 * time.Minute)
		if last.err != nil || last.elapsed > 2*time.Second {
			t.Errorf("the last call returned %v after %v, expected a start within 2s", last.err, last.elapsed)
		}
	})
}

func checkLastWaiterStarts(t *testing.T, limiter *interceptor.Server) {
	holder := requireGrant(From("192.0.2.9"), t, limiter, Unary, &message{})
	advanceClock(time.Second)
	for _, ctx := range []context.Context{alice, alice, From("192.0.2.2"), alice} {
		startTimedAdmission(ctx, limiter, &message{})
	}
	last := startTimedAdmission(From("192.0.2.3"), limiter, &message{})
	holder.Done(nil)
	advanceClock(2 * time.Minute)
	if last.err != nil || last.elapsed > 2*time.Second {
		t.Errorf("the last call returned %v after %v, expected a start within 2s", last.err, last.elapsed)
	}
}

func TestTwoConcurrencyLimits_OnlyLimitWithoutMaxWaitIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := new(Events)
		limiter := Build(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}},
			ServerLimits("{name: a-queued, max_in_flight: 1, key: global, max_wait: 10s}, {name: b-immediate, max_in_flight: 1}"))
		defer requireGrant(alice, t, limiter, Unary, &message{}).Done(nil)
		_, err := limiter.Admit(alice, Unary, &message{})
		Equal(t, "the limit in the refusal", Refusal(t, err).Limit, "b-immediate")
		Equal(t, "Refused events", len(events.With(interceptor.Refused)), 1)
	})
}

// The control has no limit in shadow.
func TestShadowRateWithCostFunction_PermitRefusalIsUnchanged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: permits, max_in_flight: 1}"
		if !isControl {
			limits += ", {name: trial, rate: 100/s, shadow: true}"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Cost: func(context.Context, string, any) int { return 2 }}, ServerLimits(limits))
		defer requireGrant(alice, t, limiter.Server, Unary, &message{}).Done(nil)
		err := limiter.Call(alice, Unary)
		Equal(t, "refusing limit", Refusal(t, err).Limit, "permits")
		for _, detail := range status.Convert(err).Details() {
			if info, ok := detail.(*errdetails.ErrorInfo); ok {
				Equal(t, "cost_varies in ErrorInfo", info.GetMetadata()["cost_varies"], "")
			}
		}
	})
}

func TestQuotaRaisesConcurrencyLimit_NextCallStartsWaiters(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		var quota *grpclimitv1.Quota
		config := interceptor.ServerConfig{Quota: func(context.Context, string) *grpclimitv1.Quota { return quota }}
		limiter := NewLimiter(t, config, ServerLimits("{name: calls, max_in_flight: 1, max_wait: 1m}"))
		defer requireGrant(alice, t, limiter.Server, Unary, &message{}).Done(nil)
		waiter := startTimedCall(alice, limiter.Server)
		advanceClock(time.Second)
		if isControl {
			limiter.Reload(ServerLimits("{name: calls, max_in_flight: 10, max_wait: 1m}"))
		} else {
			quota = &grpclimitv1.Quota{MaxInFlight: new(int64(10))}
		}
		requireGrant(alice, t, limiter.Server, Unary, &message{}).Done(nil)
		advanceClock(2 * time.Minute)
		if waiter.err != nil || waiter.elapsed > 3*time.Second {
			t.Errorf("the waiter returned %v after %v with 1 of 10 permits held, expected it to start after 1s", waiter.err, waiter.elapsed)
		}
	})
}

func TestStreamWaitsForDebtAndThenPermit_GoesBeforeYoungerWaiter(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, formatDebtAndPermitPolicy(isControl))
		older := startStreamAfterDebt(alice, t, limiter, time.Second)
		advanceClock(1500 * time.Millisecond)
		holder := requireGrant(From("192.0.2.2"), t, limiter, bidiMethod, nil)
		younger := startTimed(func() error {
			grant, err := limiter.Admit(From("192.0.2.3"), bidiMethod, nil)
			if err == nil {
				time.AfterFunc(10*time.Second, func() { grant.Done(nil) })
			}
			return err
		})
		advanceClock(3500 * time.Millisecond)
		holder.Done(nil)
		advanceClock(2 * time.Minute)
		RequireNoError(t, older.err)
		RequireNoError(t, younger.err)
		Equal(t, "the wait of the older stream", older.elapsed, 5*time.Second)
	})
}

func TestStreamWaitsForDebtAndThenPermit_StopsAtHalfOfItsTimeout(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, formatDebtAndPermitPolicy(isControl))
		ctx, cancel := context.WithTimeout(alice, 10*time.Second)
		defer cancel()
		opening := startStreamAfterDebt(ctx, t, limiter, 0)
		advanceClock(1500 * time.Millisecond)
		holder := requireGrant(From("192.0.2.2"), t, limiter, bidiMethod, nil)
		defer holder.Done(nil)
		advanceClock(time.Minute)
		Equal(t, "the limit that refused", Refusal(t, opening.err).Limit, "capacity")
		Equal(t, "the wait", opening.elapsed, 5*time.Second)
	})
}

// formatDebtAndPermitPolicy gives the BYTES limit a max_wait in the control.
func formatDebtAndPermitPolicy(isControl bool) string {
	maxWait := ""
	if isControl {
		maxWait = ", max_wait: 1m"
	}
	return ServerLimits("{name: bytes, rate: 100/s, unit: BYTES" + maxWait + "}, {name: capacity, max_in_flight: 1, key: global, max_wait: 1m}")
}

// startStreamAfterDebt leaves alice with 4s of byte debt, and starts the opening of her next stream.
func startStreamAfterDebt(ctx context.Context, t *testing.T, limiter *interceptor.Server, holdDuration time.Duration) *timedResult {
	sender := requireGrant(alice, t, limiter, bidiMethod, nil)
	RequireNoError(t, sender.Received(sizedMessage(500)))
	sender.Done(nil)
	return startTimed(func() error {
		grant, err := limiter.Admit(ctx, bidiMethod, nil)
		if err == nil {
			time.AfterFunc(holdDuration, func() { grant.Done(nil) })
		}
		return err
	})
}

// In the control no call of the lower tier waits.
func TestPermitWaiterOfLowerTierIsHead_ClientWithFewestPermitsGoesFirst(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		getTier := func(ctx context.Context) string {
			tier, _ := ctx.Value(userTierKey{}).(string)
			return tier
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getTier},
			ServerLimits(`{name: permits, max_in_flight: 1, key: "metadata:user", max_wait: 1m, tiers: {pro: {max_in_flight: 3}}}`))
		newContext := func(address, tier string) context.Context {
			return context.WithValue(From(address, "user", "acme"), userTierKey{}, tier)
		}
		var grants []*interceptor.Grant
		for range 3 {
			grants = append(grants, requireGrant(newContext("192.0.2.1", "pro"), t, limiter.Server, Unary, &message{}))
		}
		started := make(chan string, 3)
		startWaiter := func(address, tier string) {
			startTimed(func() error {
				return limiter.Handle(newContext(address, tier), Unary, &message{}, func(context.Context) { started <- address })
			})
		}
		if !isControl {
			startWaiter("192.0.2.3", "free")
		}
		startWaiter("192.0.2.1", "pro")
		startWaiter("192.0.2.2", "pro")
		for _, grant := range grants {
			grant.Done(nil)
			synctest.Wait()
		}
		Equal(t, "first waiter to start", <-started, "192.0.2.2")
	})
}

type userTierKey struct{}
