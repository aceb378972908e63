package regression_test

// Concurrent calls, reloads and cancellations leak no permit and lose no charge.

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func formatStressPolicy(version int) string {
	return ServerLimits(fmt.Sprintf(`{name: local, max_in_flight: %d, max_wait: 20ms},
		{name: distributed, max_in_flight: %d, across_replicas: true, max_wait: 20ms},
		{name: calls, rate: %d/s, burst: 5, max_wait: 20ms, tiers: {free: {rate: 500/s}}},
		{name: messages, rate: 3000/s, unit: MESSAGES},
		{name: tokens, rate: 1000000/d, unit: CUSTOM, window: SLIDING, max_wait: 5ms}`, 3+version%3, 4+version%2, 1000+version%2*1000))
}

// runRacingCall admits a call twice, and ends it while it reserves, receives and charges.
func runRacingCall(l *Limiter, random *rand.Rand, charged *atomic.Int64) {
	ctx, cancel := context.WithTimeout(alice, time.Duration(random.IntN(15000))*time.Microsecond)
	defer cancel()
	outer, err := l.Admit(ctx, Unary, &message{})
	if err != nil {
		return
	}
	defer outer.Done(nil)
	_ = interceptor.Reserve(outer.Context(), "tokens", 10)
	request := []any{nil, &message{}}[random.IntN(2)]
	inner, err := outer.Readmit(context.WithValue(outer.Context(), tierKey{}, "free"), Unary, request)
	if err != nil {
		return
	}
	var work sync.WaitGroup
	work.Go(func() { _ = interceptor.Reserve(outer.Context(), "tokens", 10) })
	work.Go(func() { _ = interceptor.Reserve(inner.Context(), "tokens", 10) })
	work.Go(func() { _ = inner.Received(&message{}) })
	work.Go(func() {
		if interceptor.Charge(inner.Context(), "tokens", 3) == nil {
			charged.Add(3)
		}
	})
	time.Sleep(time.Duration(random.IntN(500)) * time.Microsecond)
	inner.Done(nil)
	work.Wait()
}

func TestCalls_RaceWithReloadsAndTimeouts_LeakNothing(t *testing.T) {
	l := NewLimiter(t, interceptor.ServerConfig{Tier: findTier}, formatStressPolicy(0))
	var group sync.WaitGroup
	var charged atomic.Int64
	for seed := range uint64(8) {
		group.Go(func() {
			random := rand.New(rand.NewPCG(seed, 1))
			for range 60 {
				runRacingCall(l, random, &charged)
			}
		})
	}
	for version := range 50 {
		l.Reload(formatStressPolicy(version))
		time.Sleep(10 * time.Millisecond)
	}
	group.Wait()
	l.Reload(formatStressPolicy(0))
	Equal(t, "some call was charged", charged.Load() > 0, true)
	Equal(t, "local permits", getBalance(t, l.Server, "local", "ip:192.0.2.1"), 3)
	Equal(t, "distributed permits", getBalance(t, l.Server, "distributed", "ip:192.0.2.1"), 4)
	Equal(t, "tokens", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 1000000-int(charged.Load()))
}

// This one passes. Run it with -race.
func TestConcurrentNestedCallsAndReloads_ChargeExactly(t *testing.T) {
	formatPolicy := func(version int) string {
		return ServerLimits(fmt.Sprintf("{name: tokens, rate: %d/month, unit: CUSTOM, window: CALENDAR}, {name: permits, max_in_flight: 4, max_wait: 1m},"+
			"{name: messages, rate: 1000000/s, unit: MESSAGES}, {name: trial, rate: %d/s, unit: RESPONSE_BYTES, shadow: true}", 1000000+version%2, 1+version%3))
	}
	limiter := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{interceptor.ObserverFunc(func(interceptor.Event) {})}}, formatPolicy(0))
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			for i := range 200 {
				serveHTTPRequest(limiter.Server, []string{"", bidiMethod}[i%2], func(ctx context.Context) {
					var callGroup sync.WaitGroup
					run := func(f func() error) {
						callGroup.Go(func() {
							if err := f(); err != nil {
								t.Error(err)
							}
						})
					}
					run(func() error { return interceptor.Reserve(ctx, "tokens", 7) })
					run(func() error { return interceptor.Charge(ctx, "tokens", 1) })
					_ = limiter.Stream()(nil, endlessStream{ctx: ctx, request: &message{Text: "a"}}, &grpc.StreamServerInfo{FullMethod: bidiMethod, IsClientStream: true},
						func(_ any, stream grpc.ServerStream) error {
							nested := requireGrant(stream.Context(), t, limiter.Server, bidiMethod, nil)
							defer nested.Done(nil)
							run(func() error { return stream.RecvMsg(&message{}) })
							run(func() error { return stream.SendMsg(&message{Text: "a"}) })
							run(func() error { return interceptor.Reserve(nested.Context(), "tokens", 3) })
							run(func() error { findRemainingTokens(nested); return interceptor.Charge(nested.Context(), "tokens", 4) })
							callGroup.Wait()
							return nil
						})
				})
			}
		})
	}
	for version := range 101 {
		limiter.Reload(formatPolicy(version))
		time.Sleep(time.Millisecond)
	}
	group.Wait()
	Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 1000000-8*200*5)
	for range 4 {
		defer requireGrant(alice, t, limiter.Server, Unary, &message{}).Done(nil)
	}
}
