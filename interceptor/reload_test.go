package interceptor_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestAFailedUpdateChangesNothing(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{name: a, rate: 2/h}"))
	l.Expect(alice, 1, 1)
	RequireErrorContains(t, l.Update(Policy(t, ServerLimits("{name: a, rate: 9/s}, {name: b, rate: 1/s, overrides: {'x:y': {rate: 1/s}}}"))), `limit "b"`)
	l.Expect(alice, 9, 1)
}

func TestChangingANameKeyOrUnitStartsNewBuckets(t *testing.T) {
	l := NewLimiter(t, config{}, "")
	for _, limit := range []string{"name: a", "name: b", "name: b, key: ip", "name: b, key: ip, unit: MESSAGES"} {
		l.Reload(ServerLimits("{rate: 1/h, " + limit + "}"))
		l.Expect(alice, 2, 1)
	}
}

func TestAnOverrideUnblocksOneClientAtItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, carol := NewLimiter(t, config{}, ServerLimits("{rate: 1/h}")), From("2001:db8::5")
		l.Expect(carol, 2, 1)
		l.Expect(bob, 2, 1)
		time.Sleep(time.Second)
		l.Reload(ServerLimits("{rate: 1/h, overrides: {'ip: 2001:DB8::9': {rate: 1/s}}}"))
		l.Expect(bob, 1, 0)
		time.Sleep(time.Second)
		l.Expect(carol, 2, 1)
	})
}

func TestReloadsUnderLoadKeepTheBoundAndFailNoCall(t *testing.T) {
	policies := []string{
		ServerLimits("{name: a, rate: 100/s, burst: 500}"),
		ServerLimits("{name: a, rate: 100/s, burst: 1}, {name: b, max_in_flight: 100}"),
		ServerLimits("{name: a, rate: 50/s, burst: 50, max_wait: 20ms}, {name: c, rate: 1/s, shadow: true}"),
	}
	l, start := NewLimiter(t, config{Observers: []interceptor.Observer{interceptor.ObserverFunc(func(interceptor.Event) {})}}, policies[0]), time.Now()
	var passed atomic.Int64
	var done atomic.Bool
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for !done.Load() {
				passed.Add(int64(l.Passes(alice, Unary, 10)))
			}
		})
	}
	for i := range 300 {
		l.Reload(policies[i%len(policies)])
	}
	done.Store(true)
	callers.Wait()
	if got, maxExpected := float64(passed.Load()), 500+100*time.Since(start).Seconds(); got > maxExpected || got == 0 {
		t.Errorf("%v calls passed; the bound is %v", got, maxExpected)
	}
}

func TestLimitsThatComeAndGoLeakNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{Observers: []interceptor.Observer{interceptor.ObserverFunc(func(interceptor.Event) {})}}, "")
		churn := func(from int) int {
			for i := from; i < from+1500; i++ {
				l.Reload(ServerLimits(fmt.Sprintf("{name: a%d, rate: 1/s}, {name: b%[1]d, max_in_flight: 1}, {name: c, rate: %[1]d/h}", i)))
				l.Expect(alice, 1, 1)
			}
			time.Sleep(2 * time.Minute)
			return LiveHeap()
		}
		if first, second := churn(10_000), churn(20_000); second-first > 50_000 {
			t.Errorf("the heap grew by %d bytes", second-first)
		}
	})
}

func TestShadowForTheWholePolicy(t *testing.T) {
	events := &Events{}
	l := NewLimiter(t, config{Services: []string{"test.v1.Annotated"}, Observers: []interceptor.Observer{events}}, "{shadow: true, "+ServerLimits("{name: a, rate: 0/s}, {name: b, max_in_flight: 1}")+"}")
	RequireNoError(t, l.Handle(alice, Unary, &message{}, func(context.Context) { l.Expect(alice, 1, 1) }))
	Equal(t, "an annotated method", l.Passes(alice, "/test.v1.Annotated/Tight", 3), 3)
	Equal(t, "reports", len(events.With(interceptor.ShadowRefused)), 5+1+1)
	Equal(t, "refusals", len(events.With(interceptor.Refused)), 0)
}

func TestShadowCanBeSwitchedUnderLoad(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{rate: 1/h}"))
	var done atomic.Bool
	var callers sync.WaitGroup
	for range 2 {
		callers.Go(func() {
			for !done.Load() {
				l.Passes(alice, Unary, 10)
			}
		})
	}
	for i := range 400 {
		l.Reload(ServerLimits(fmt.Sprintf("{rate: 1/h, shadow: %v}", i%2 == 0)))
	}
	done.Store(true)
	callers.Wait()
	l.Passes(alice, Unary, 1)
	l.Expect(alice, 1, 0)
}

func TestResetForgetsSpendingFromALargerBurst(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{rate: 100/d}"))
	l.Expect(alice, 100, 100)
	l.Reload(ServerLimits("{rate: 10/d}"))
	l.Expect(alice, 1, 0)
	RequireNoError(t, l.Reset(t.Context(), "server", "ip:192.0.2.7"))
	l.Expect(alice, 1, 1)
	l.Reload(ServerLimits("{rate: 100/d}"))
	l.Expect(alice, 100, 99)
}
