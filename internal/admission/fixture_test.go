package admission_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/inspect"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

const (
	bidi, serverStream = testv1.Echo_Bidi_FullMethodName, testv1.Echo_ServerStream_FullMethodName
	aliceLabel         = "ip:192.0.2.7"
	ms                 = time.Millisecond
)

// tenBytes is a message of that size, and unmeasurable one that has no size.
var tenBytes, unmeasurable = &testv1.Message{Text: "12345678"}, struct{}{}

// fixture is a limiter on a fake clock, with logs of its events and of the calls that have ended their wait.
type fixture struct {
	*admission.Limiter
	t *testing.T
	// shared is nil unless the limiter's configuration has it as its Store.
	shared *sharedStore

	mu              sync.Mutex
	events, results []string
	calls           sync.WaitGroup
}

// sharedStore is a memory store that a limiter does not recognize as one.
type sharedStore struct {
	store.Store
	latency time.Duration
	// lastRequests is the input of the last operation.
	lastRequests atomic.Pointer[[]store.BucketRequest]
	// afterApply, unless it is nil, may change the results or fail the operation.
	afterApply func(store.Op, []store.BucketRequest) error
}

func (s *sharedStore) Apply(ctx context.Context, op store.Op, requests []store.BucketRequest) (bool, error) {
	s.lastRequests.Store(new(slices.Clone(requests)))
	granted, err := s.Store.Apply(ctx, op, requests)
	time.Sleep(s.latency)
	if s.afterApply != nil && err == nil {
		err = s.afterApply(op, requests)
	}
	return granted && err == nil, err
}

// runWithLimiter takes a policy, or the list of a server's limits. It observes the limiter unless config.Observers is set.
func runWithLimiter(t *testing.T, config admission.Config, policyText string, test func(*testing.T, *fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t}
		if config.Observers == nil {
			config.Observers = []observation.Observer{{Observe: f.recordEvent}}
		}
		if f.shared, _ = config.Store.(*sharedStore); f.shared != nil {
			buckets := memory.New(memory.Config{})
			t.Cleanup(func() { buckets.Close() })
			f.shared.Store = buckets
		}
		f.Limiter = newLimiter(t, config, expandPolicy(policyText))
		test(t, f)
		f.calls.Wait()
	})
}

// noObservers leaves a limiter with no reason to report, other than its limits.
var noObservers = []observation.Observer{}

func expandPolicy(text string) string {
	if strings.HasPrefix(text, "{") {
		return ServerLimits(text)
	}
	return text
}

// formatOverride returns a policy's override of the limit named "limit" for alice, which ends after duration on the fake clock.
func formatOverride(quota string, duration time.Duration) string {
	until := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).Add(duration)
	return fmt.Sprintf("\n  - {limit: limit, client: %q, %s, until: %s}", aliceLabel, quota, until.Format(time.RFC3339))
}

func addOverrides(limits string, overrides ...string) string {
	return ServerLimits(limits) + "\noverrides:" + strings.Join(overrides, "")
}

func (f *fixture) reload(policyText string) {
	f.t.Helper()
	RequireNoError(f.t, f.Update(Policy(f.t, expandPolicy(policyText))))
}

func (f *fixture) recordEvent(event observation.Event) {
	text := strings.TrimSpace(event.Limit + " " + event.Outcome.String())
	if wait := event.Wait.Round(time.Microsecond); wait != 0 {
		text += " " + wait.String()
	} else if event.Wait < 0 {
		text += " never"
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, text)
}

// assertEvents compares the events since its last call, in alphabetical order.
func (f *fixture) assertEvents(expected string) {
	f.t.Helper()
	Equal(f.t, "events", f.takeEvents(), expected)
}

func (f *fixture) takeEvents() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	events := slices.Sorted(slices.Values(f.events))
	f.events = nil
	return strings.Join(events, ", ")
}

// formatResult returns "ok", the limit and delay of a refusal, or the text of another error.
func formatResult(refusal admission.Refusal, err error) string {
	switch {
	case err == nil:
		return "ok"
	case !errors.Is(err, admission.ErrRefused):
		return err.Error()
	case refusal.Delay == admission.Never:
		return refusal.Quota.Limit.Name + " never"
	}
	return fmt.Sprint(refusal.Quota.Limit.Name, " ", refusal.Delay.Round(time.Microsecond))
}

func (f *fixture) requireAdmitted(refusal admission.Refusal, err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatalf("got %s, expected no error", formatResult(refusal, err))
	}
}

func (f *fixture) admitWith(ctx context.Context, method string, req any, options admission.Options) *admission.Call {
	f.t.Helper()
	call, refusal, err := f.Admit(ctx, method, req, options)
	f.requireAdmitted(refusal, err)
	return call
}

func (f *fixture) admit(ctx context.Context) *admission.Call {
	f.t.Helper()
	return f.admitWith(ctx, Unary, tenBytes, admission.Options{KeepsCall: true})
}

// readmit admits outer's call at an inner entry point.
func (f *fixture) readmit(outer *admission.Call) *admission.Call {
	f.t.Helper()
	return f.admitWith(outer, Unary, tenBytes, admission.Options{Outer: outer})
}

func (f *fixture) openStream(ctx context.Context, method string, shape admission.Shape, outer *admission.Call) *admission.Call {
	f.t.Helper()
	call, refusal, err := f.OpenStream(ctx, method, shape, admission.Options{Outer: outer})
	f.requireAdmitted(refusal, err)
	return call
}

// tryCall makes a call that ends at once.
func (f *fixture) tryCall(ctx context.Context) (admission.Refusal, error) {
	call, refusal, err := f.Admit(ctx, Unary, tenBytes, admission.Options{})
	if call != nil {
		call.Finish(nil)
	}
	return refusal, err
}

func (f *fixture) assertCall(ctx context.Context, expected string) {
	f.t.Helper()
	Equal(f.t, "result of the call", formatResult(f.tryCall(ctx)), expected)
}

// startCall starts a call that runs for duration, and returns when that is blocked.
func (f *fixture) startCall(ctx context.Context, name string, duration time.Duration) {
	f.calls.Go(func() {
		call, refusal, err := f.Admit(ctx, Unary, tenBytes, admission.Options{})
		f.mu.Lock()
		f.results = append(f.results, fmt.Sprintf("%s: %s at %v", name, formatResult(refusal, err), f.Now().Round(ms)))
		f.mu.Unlock()
		if call != nil {
			time.Sleep(duration)
			call.Finish(nil)
		}
	})
	synctest.Wait()
}

// assertResults waits for the calls of startCall, and fails the test too if any is still counted as a waiter.
func (f *fixture) assertResults(expected ...string) {
	f.t.Helper()
	f.calls.Wait()
	Equal(f.t, "results", strings.Join(f.results, ", "), strings.Join(expected, ", "))
	f.results = nil
	for _, limit := range f.Plan().Limits {
		Equal(f.t, "waiters of "+limit.Name, limit.State.WaiterCount.Load(), 0)
	}
}

func (f *fixture) withTimeout(ctx context.Context, timeout time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	f.t.Cleanup(cancel)
	return ctx
}

// withCancelAfter returns a context that has no deadline.
func withCancelAfter(ctx context.Context, delay time.Duration) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(delay, cancel)
	return ctx
}

func (f *fixture) findLimit(name string) *plan.Limit {
	limits := f.Plan().Limits
	return limits[slices.IndexFunc(limits, func(l *plan.Limit) bool { return l.Name == name })]
}

// getBalance returns alice's tokens or free permits, to three decimals.
func (f *fixture) getBalance(limitName string) float64 {
	f.t.Helper()
	label := aliceLabel
	if f.findLimit(limitName).IsGlobal() {
		label = ""
	}
	states, err := inspect.New(f.Limiter).Peek(f.t.Context(), limitName, label)
	RequireNoError(f.t, err)
	return math.Round(states[0].Remaining*1000) / 1000
}

// charge charges the limit named "tokens".
func (f *fixture) charge(ctx context.Context, amount int) {
	f.t.Helper()
	RequireNoError(f.t, admission.Charge(ctx, "tokens", amount))
}

func reserve(ctx context.Context, limitName string, amount int) (admission.Refusal, error) {
	_, refusal, err := admission.Reserve(ctx, limitName, amount)
	return refusal, err
}

// captureLog returns what is logged from now until the end of the test.
func captureLog(t *testing.T) *strings.Builder {
	output, previous := new(strings.Builder), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(output, nil)))
	t.Cleanup(func() { slog.SetDefault(previous) })
	return output
}
