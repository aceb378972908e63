package admission_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"
	"weak"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/inspect"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store/memory"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

var alice, bob = From("192.0.2.7"), From("192.0.2.8")

func newLimiter(t *testing.T, config admission.Config, policyText string) *admission.Limiter {
	t.Helper()
	config.Sources.Policy, config.Sources.IgnoreAnnotations = Policy(t, policyText), true
	l, err := admission.New(config)
	RequireNoError(t, err)
	t.Cleanup(l.Close)
	return l
}

// makeCall returns the name of the limit that refused it and the delay, or "ok".
func makeCall(ctx context.Context, l *admission.Limiter, req *testv1.Message) string {
	call, refusal, err := l.Admit(ctx, Unary, req, admission.Options{})
	if call != nil {
		call.Finish(nil)
	}
	if errors.Is(err, admission.ErrRefused) {
		return fmt.Sprint(refusal.Quota.Limit.Name, " ", refusal.Delay.Round(time.Microsecond))
	}
	return cmp.Or(err, errors.New("ok")).Error()
}

func TestAdmit_SeveralLimitsRefuse_NamesLongestDelay(t *testing.T) {
	const fast, slow = "{name: fast, rate: 1/s}", "{name: slow, rate: 1/h}"
	for _, limits := range []string{fast + "," + slow, slow + "," + fast, fast + "," + slow + ", {name: permits, max_in_flight: 1}"} {
		synctest.Test(t, func(t *testing.T) {
			l := newLimiter(t, admission.Config{}, ServerLimits(limits))
			_, _, err := l.Admit(alice, Unary, nil, admission.Options{})
			RequireNoError(t, err)
			Equal(t, limits, makeCall(alice, l, nil), "slow 1h0m0s")
		})
	}
}

func TestAdmit_ClientAndServerOnOneStore_ShareNoBucket(t *testing.T) {
	shared, policy := memory.New(memory.Config{}), ServerLimits("{rate: 1/h, key: global}")
	defer shared.Close()
	client := admission.Config{Store: shared, Sources: resolver.Sources{Side: resolver.Client(time.Second)}}
	Equal(t, "server", makeCall(alice, newLimiter(t, admission.Config{Store: shared}, policy), nil), "ok")
	Equal(t, "client", makeCall(alice, newLimiter(t, client, policy), nil), "ok")
}

func TestFinish_KeepsNothingOfCallAlive(t *testing.T) {
	for _, limit := range []string{"{rate: 1/h}", "{max_in_flight: 1}", "{rate: 0/s}", "{rate: 9/h, key: 'metadata:k', unit: BYTES}"} {
		l := newLimiter(t, admission.Config{}, ServerLimits(limit))
		secret, req := strings.Repeat("x", 100), &testv1.Message{Text: "x"}
		ctx := &struct{ context.Context }{From("192.0.2.7", "k", secret)}
		makeCall(ctx, l, req)
		weakContext, weakRequest, weakSecret := weak.Make(ctx), weak.Make(req), weak.Make(unsafe.StringData(secret))
		runtime.GC() // once, as a second would empty the pools
		Equal(t, limit+": the context is alive", weakContext.Value() != nil, false)
		Equal(t, limit+": the request is alive", weakRequest.Value() != nil, false)
		Equal(t, limit+": the key is alive", weakSecret.Value() != nil, false)
	}
}

func TestAdmit_ObserverPanics_LeaksNoPermit(t *testing.T) {
	panics := true
	observer := observation.Observer{Observe: func(observation.Event) {
		if panics {
			panic("on purpose")
		}
	}}
	l := newLimiter(t, admission.Config{Observers: []observation.Observer{observer}}, ServerLimits("{max_in_flight: 1}"))
	func() {
		defer func() { panics = recover() == nil }()
		makeCall(alice, l, nil)
	}()
	Equal(t, "the next call", makeCall(alice, l, nil), "ok")
}

func TestAdmit_LosesRaceForPermit_IsNotCharged(t *testing.T) {
	l := newLimiter(t, admission.Config{}, ServerLimits("{name: rate, rate: 20000/1000d, key: global}, {name: permits, max_in_flight: 1, key: global}"))
	var passed atomic.Int64
	var callers sync.WaitGroup
	for _, ctx := range []context.Context{alice, bob} {
		callers.Go(func() {
			for range 10_000 {
				if makeCall(ctx, l, nil) == "ok" {
					passed.Add(1)
				}
			}
		})
	}
	callers.Wait()
	states, err := inspect.New(l).Peek(t.Context(), "rate", "")
	RequireNoError(t, err)
	Equal(t, "left", int64(states[0].Remaining+0.5), 20_000-passed.Load())
}
