package regression_test

// A panic in a user's callback leaks nothing that the call holds.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

var errInjected = errors.New("injected panic")

// panicInjector makes one callback panic in every invocation after its first successCount.
type panicInjector struct {
	mu           sync.Mutex
	callback     string
	successCount int
}

// setCallback selects the callback that panics. With "" none does.
func (p *panicInjector) setCallback(callback string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.callback = callback
}

func (p *panicInjector) invoke(callback string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if callback != p.callback {
		return
	}
	if p.successCount == 0 {
		panic(errInjected)
	}
	p.successCount--
}

func (p *panicInjector) newConfig(store registry.Store) interceptor.ServerConfig {
	return interceptor.ServerConfig{
		Store:     store,
		IP:        keyfunc.Custom("address", func(context.Context) string { p.invoke("IP"); return "192.0.2.1" }),
		Key:       keyfunc.Public(keyfunc.Custom("user", func(context.Context) string { p.invoke("Key"); return "alice" })),
		Tier:      func(context.Context) string { p.invoke("Tier"); return "" },
		Quota:     func(context.Context, string) *grpclimitv1.Quota { p.invoke("Quota"); return nil },
		Cost:      func(context.Context, string, any) int { p.invoke("Cost"); return 1 },
		Priority:  func(context.Context, string) grpclimitv1.Priority { p.invoke("Priority"); return 0 },
		Observers: []interceptor.Observer{interceptor.ObserverFunc(func(interceptor.Event) { p.invoke("Observer") })},
	}
}

// Size makes the injector a message.
func (p *panicInjector) Size() int {
	p.invoke("Size")
	return 1
}

// recoverInjectedPanic reports whether f panicked with errInjected. Any other panic continues.
func recoverInjectedPanic(f func()) (hasPanicked bool) {
	defer func() {
		value := recover()
		if hasPanicked = value == any(errInjected); value != nil && !hasPanicked {
			panic(value)
		}
	}()
	f()
	return false
}

// stubStream has any number of messages, and discards those that are sent.
type stubStream struct{ grpc.ServerStream }

func (stubStream) Context() context.Context { return alice }
func (stubStream) RecvMsg(any) error        { return nil }
func (stubStream) SendMsg(any) error        { return nil }

// callShapes has the ways to make a call whose request and response are msg, and whose handler is handle.
var callShapes = map[string]func(limiter *Limiter, msg any, handle func(context.Context) error) error{
	"unary": func(limiter *Limiter, msg any, handle func(context.Context) error) error {
		_, err := limiter.Intercept(alice, msg, &grpc.UnaryServerInfo{FullMethod: Unary},
			func(ctx context.Context, _ any) (any, error) { return msg, handle(ctx) })
		return err
	},
	"stream": func(limiter *Limiter, msg any, handle func(context.Context) error) error {
		info := &grpc.StreamServerInfo{FullMethod: "/test.v1.Echo/Bidi", IsClientStream: true, IsServerStream: true}
		return limiter.Stream()(nil, stubStream{}, info, func(_ any, stream grpc.ServerStream) error {
			return errors.Join(stream.RecvMsg(msg), handle(stream.Context()), stream.SendMsg(msg), stream.RecvMsg(msg))
		})
	},
	"readmitted": func(limiter *Limiter, msg any, handle func(context.Context) error) error {
		outer, err := limiter.Admit(alice, Unary, msg)
		if err != nil {
			return err
		}
		defer outer.Done(nil)
		inner, err := outer.Readmit(outer.Context(), Unary, msg)
		if err != nil {
			return err
		}
		defer inner.Done(nil)
		return errors.Join(handle(inner.Context()), inner.Sending(msg))
	},
}

// The first invocation of each callback panics, then the second, and so on until the call completes.
func TestCallbackPanic_AnyInvocation_ReleasesPermitsAndCancelsReservation(t *testing.T) {
	policy := ServerLimits(`
		{name: local, max_in_flight: 1},
		{name: distributed, max_in_flight: 1, across_replicas: true},
		{name: tokens, rate: 1000/30d, unit: CUSTOM, tiers: {pro: {rate: 2000/30d}}},
		{name: window, rate: 1000/d, window: SLIDING, unit: CUSTOM, tiers: {pro: {rate: 2000/d}}},
		{name: upload, rate: 1MB/s, unit: BYTES},
		{name: download, rate: 1MB/s, unit: RESPONSE_BYTES},
		{name: fair, rate: 1000/s, key: global, fair: true}`)
	runOnEachStore(t, func(t *testing.T, newStore storeFactory) {
		for shape, call := range callShapes {
			for _, callback := range []string{"IP", "Key", "Tier", "Quota", "Cost", "Priority", "Observer", "Size"} {
				t.Run(shape+"/"+callback, func(t *testing.T) {
					for successCount, hasPanicked := 0, true; hasPanicked; successCount++ {
						injector := &panicInjector{callback: callback, successCount: successCount}
						limiter := NewLimiter(t, injector.newConfig(newStore(t)), policy)
						expectedBalances := map[string]int{"tokens": 1000, "window": 1000}
						hasPanicked = recoverInjectedPanic(func() {
							RequireNoError(t, call(limiter, injector, func(ctx context.Context) error {
								for _, limitName := range []string{"tokens", "window"} {
									RequireNoError(t, interceptor.Reserve(ctx, limitName, 900))
									RequireNoError(t, interceptor.Charge(ctx, limitName, 10))
									expectedBalances[limitName] = 990
								}
								limiter.Reload(policy) // the refunds are then under another plan
								return nil
							}))
						})
						if successCount == 0 && !hasPanicked {
							t.Fatalf("%s was never invoked", callback)
						}

						injector.setCallback("")
						after := fmt.Sprintf(" after a panic in invocation %d", successCount+1)
						for limitName, expected := range expectedBalances {
							Equal(t, "balance of "+limitName+after, getBalance(t, limiter.Server, limitName, "user:alice"), expected)
						}
						Equal(t, "the next call's error"+after, limiter.Call(alice, Unary), nil)
					}
				})
			}
		}
	})
}

func TestCallbackPanic_InWaiter_LeavesQueue(t *testing.T) {
	for name, limit := range map[string]string{
		"tokens":              "{rate: 1/s, max_wait: 1m}",
		"permits":             "{max_in_flight: 1, max_wait: 1m}",
		"distributed permits": "{max_in_flight: 1, across_replicas: true, max_wait: 1m}",
	} {
		for _, callback := range []string{"Quota", "Observer"} {
			t.Run(name+"/"+callback, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					injector := &panicInjector{}
					config := injector.newConfig(nil)
					config.MaxWaiters = 1
					limiter := NewLimiter(t, config, ServerLimits(limit))
					// The second round needs the permit, and the capacity for a waiter, that the first one had.
					for range 2 {
						injector.setCallback("")
						holder, err := limiter.Admit(alice, Unary, &message{})
						RequireNoError(t, err)
						hasPanicked := make(chan bool)
						go func() { hasPanicked <- recoverInjectedPanic(func() { _ = limiter.Call(alice, Unary) }) }()
						synctest.Wait()
						injector.setCallback(callback)
						releasedAt := time.Now()
						holder.Done(nil)
						Equal(t, "the waiter panicked", <-hasPanicked, true)
						Equal(t, "it waited for at most a second", time.Since(releasedAt) <= time.Second, true)
					}
				})
			})
		}
	}
}

func TestConstructors_NilOrZeroStore_ReturnError(t *testing.T) {
	for name, test := range map[string]struct {
		store    registry.Store
		expected string
	}{
		"nil redisstore.Store":   {(*redisstore.Store)(nil), "nil *redisstore.Store"},
		"nil registry.Registry":  {(*registry.Registry)(nil), "nil *registry.Registry"},
		"zero redisstore.Store":  {&redisstore.Store{}, "zero value"},
		"zero registry.Registry": {&registry.Registry{}, "zero value"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := interceptor.NewServer(interceptor.ServerConfig{Store: test.store, PerClient: registry.Quota{Rate: 1}})
			RequireErrorContains(t, err, test.expected)
			_, err = interceptor.NewClient(interceptor.ClientConfig{Store: test.store, Quota: registry.Quota{Rate: 1}})
			RequireErrorContains(t, err, test.expected)
		})
	}
}

func TestObserverPanic_BytesThatWereReadAreCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{refusalPanicObserver{!isControl}}},
			ServerLimits("{name: bytes, rate: 1000/h, unit: BYTES, max_wait: 0s}"))
		stream := requireGrant(alice, t, limiter.Server, Unary, nil)
		RequireNoError(t, stream.Received(sizedMessage(600)))
		func() {
			defer func() { _ = recover() }()
			_ = stream.Received(sizedMessage(600))
		}()
		stream.Done(nil)
		Equal(t, "balance after 1200 bytes were read", getBalance(t, limiter.Server, "bytes", aliceLabel), -200)
	})
}

type refusalPanicObserver struct{ isEnabled bool }

func (o refusalPanicObserver) Observe(event interceptor.Event) {
	if o.isEnabled && event.Outcome == interceptor.Refused {
		panic("observer")
	}
}
