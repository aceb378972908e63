package interceptor_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// occupy starts calls that take that long, and returns once each runs or waits.
func occupy(ctx context.Context, l *Limiter, calls int, long time.Duration) (wait func()) {
	var group sync.WaitGroup
	for range calls {
		group.Go(func() { _ = l.Handle(ctx, Unary, nil, func(context.Context) { time.Sleep(long) }) })
		synctest.Wait()
	}
	return group.Wait
}

func TestWaitersForAPermitGoByPriorityThenPermitsHeldThenAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 2, key: global, max_wait: 1m}")+
			"\nmethods: {test.v1.Echo/Other: {priority: HIGH}}")
		defer occupy(alice, l, 1, time.Hour)()
		defer occupy(alice, l, 1, time.Second)()
		var waiters sync.WaitGroup
		started := make(chan string, 4)
		for _, w := range []struct{ name, address, method string }{
			{"holder", "", Unary}, {"older", "10.9.0.1", Unary}, {"younger", "10.9.0.2", Unary}, {"high", "", Other},
		} {
			ctx := alice
			if w.address != "" {
				ctx = From(w.address)
			}
			waiters.Go(func() {
				_ = l.Handle(ctx, w.method, nil, func(context.Context) {
					started <- w.name
					time.Sleep(time.Second)
				})
			})
			time.Sleep(time.Millisecond)
		}
		waiters.Wait()
		Equal(t, "order", strings.Join([]string{<-started, <-started, <-started, <-started}, " "), "high older younger holder")
	})
}

func TestAWaitForAPermitEndsWithMaxWaitOrTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 1, max_wait: 2s}")), time.Now()
		defer occupy(alice, l, 1, 4*time.Second)()
		Equal(t, "reason", Refusal(t, l.Call(alice, Unary)).Reason, "CONCURRENCY_LIMIT_EXCEEDED")
		Equal(t, "refused after", time.Since(start), 2*time.Second)
		ctx, cancel := context.WithCancel(alice)
		time.AfterFunc(time.Second, cancel)
		Equal(t, "code", status.Code(l.Call(ctx, Unary)), codes.Canceled)
		l.Expect(alice, 3, 3)
		Equal(t, "admitted after", time.Since(start), 4*time.Second)
	})
}

func TestOneClientCannotFillTheQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{MaxWaiters: 8}, ServerLimits("{max_in_flight: 1, key: global, max_wait: 1m}"))
		defer occupy(alice, l, 50, time.Second)()
		Refusal(t, l.Call(alice, Unary))
		l.Expect(From("10.9.0.1"), 1, 1)
	})
}

func TestAFullAdaptiveLimitShedsAllButHealthChecks(t *testing.T) {
	const policy = "server: {limits: [{name: overload, adaptive: true, max_in_flight: 1}]}"
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, policy)
		defer occupy(alice, l, 1, time.Hour)()
		l.Reload(policy + "\nmethods: {test.v1.Echo/Other: {priority: LOW}}")
		refusal := Refusal(t, l.Call(alice, Unary))
		Equal(t, "refused by", refusal.Limit+" "+refusal.Reason, "overload OVERLOADED")
		RequireNoError(t, l.Call(alice, healthv1.Health_Check_FullMethodName))
	})
}

func TestAnAdaptiveLimitKeepsNoPermitForAStreamOrAPanic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{adaptive: true, max_in_flight: 1}"))
		stream, err := l.Admit(alice, testv1.Echo_Bidi_FullMethodName, nil)
		RequireNoError(t, err)
		defer stream.Done(nil)
		func() {
			defer func() { Equal(t, "panicked", recover() != nil, true) }()
			_ = l.Handle(alice, Unary, nil, func(context.Context) { panic("in a handler") })
		}()
		l.Expect(alice, 3, 3)
	})
}

func TestAnAdaptiveLimitInShadowHoldsNobodyBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := NewLimiter(t, config{}, ServerLimits("{adaptive: true, max_in_flight: 1, shadow: true}")), time.Now()
		defer occupy(alice, l, 1, time.Hour)()
		l.Expect(alice, 3, 3)
		Equal(t, "waited", time.Since(start), 0)
	})
}

// lateTimer is past its deadline and not done yet, as on a busy processor.
type lateTimer struct{ context.Context }

func (lateTimer) Deadline() (time.Time, bool) { return time.Now().Add(-time.Millisecond), true }

func TestShedOverloadStartsNoHandlerForAnExpiredCall(t *testing.T) {
	err := NewLimiter(t, config{ShedOverload: true}, "").Handle(lateTimer{alice}, Unary, nil, func(context.Context) { t.Error("the handler ran") })
	Equal(t, "code", status.Code(err), codes.DeadlineExceeded)
}

func TestAWaiterForAPermitKeepsHalfItsTimeForItsWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 1, max_wait: 1m}")), time.Now()
		defer occupy(alice, l, 1, 990*time.Millisecond)()
		ctx, cancel := context.WithTimeout(alice, time.Second)
		defer cancel()
		Refusal(t, l.Call(ctx, Unary))
		Equal(t, "refused after", time.Since(start), 500*time.Millisecond)
	})
}

func TestOverloadErrors(t *testing.T) {
	for limit, expected := range map[string]string{
		"{adaptive: true, max_in_flight: 0}":                   "would refuse every call",
		"{adaptive: true, rate: 1/s}":                          "finds its own number",
		"{adaptive: true, key: ip}":                            "remove key",
		"{rate: 200/s, fair: true}":                            `add key: "global"`,
		"{max_in_flight: 2, key: global, fair: true}":          "remove fair",
		"{rate: 200/s, key: global, fair: true, max_wait: 1s}": "max_wait and lease",
	} {
		_, err := interceptor.NewServer(config{Policy: Policy(t, ServerLimits(limit))})
		RequireErrorContains(t, err, expected)
	}
}

func TestAPriorityThatNothingGoesByIsAnError(t *testing.T) {
	const ranked = "\nmethods: {test.v1.Echo/Other: {priority: LOW}}"
	l := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 2, max_wait: 1s}")+ranked)
	RequireErrorContains(t, l.Update(Policy(t, ServerLimits("{max_in_flight: 2}")+ranked)), "test.v1.Echo/Other", "priority has no effect")
	_, err := policy.Parse([]byte(ServerLimits("{adaptive: true, priority: LOW}")))
	RequireErrorContains(t, err, "move it out, beside limits")
}

func TestThePriorityFunctionWinsOverThePolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{Priority: func(ctx context.Context, _ string) grpclimitv1.Priority {
			return map[context.Context]grpclimitv1.Priority{bob: grpclimitv1.Priority_HIGH}[ctx]
		}}, "server: {priority: LOW, limits: {max_in_flight: 1, key: global, max_wait: 1m}}")
		start := time.Now()
		defer occupy(From("10.9.0.1"), l, 1, time.Second)()
		defer occupy(alice, l, 3, time.Second)()
		l.Expect(bob, 1, 1)
		Equal(t, "waited", time.Since(start), time.Second)
	})
}

func TestAConcurrencyLimitInShadowReportsWhatWouldHaveWaited(t *testing.T) {
	for _, extra := range []string{"", ", across_replicas: true"} {
		var events Events
		l := NewLimiter(t, config{Observers: []interceptor.Observer{&events}}, ServerLimits("{max_in_flight: 1, max_wait: 1s, shadow: true"+extra+"}"))
		for range 5 {
			admitted(alice, t, l, Unary, &testv1.Message{})
		}
		Equal(t, "refusals"+extra, len(events.With(interceptor.ShadowRefused)), 4)
	}
}

func TestAPreflightTakesNoneOfTheCallersPermits(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 1}"))
	preflight, err := l.AdmitPreflight(alice, Unary, &testv1.Message{})
	RequireNoError(t, err)
	defer preflight.Done(nil)
	l.Expect(alice, 1, 1)
	_, err = l.AdmitPreflight(alice, Unary, &testv1.Message{})
	Refusal(t, err)
}
