package grpctest

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Policy parses text.
func Policy(t testing.TB, text string) *grpclimitv1.Policy {
	t.Helper()
	p, err := policy.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// ServerLimits returns the text of a policy with these limits on the server.
func ServerLimits(limits string) string { return "server: {limits: [" + limits + "]}" }

// Limiter calls a server's unary interceptor with no connection, so that tests
// can choose the caller's address.
type Limiter struct {
	*interceptor.Server
	t testing.TB
	// Intercept is its one unary interceptor.
	Intercept grpc.UnaryServerInterceptor
}

// Build returns a limiter that closes with the test. Its policy may be "". It
// reads annotations only for the Services that config names.
func Build(t testing.TB, config interceptor.ServerConfig, policyText string) *interceptor.Server {
	t.Helper()
	config.IgnoreAnnotations = len(config.Services) == 0
	if policyText != "" {
		config.Policy = Policy(t, policyText)
	}
	server, err := interceptor.NewServer(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	return server
}

// NewLimiter is like [Build].
func NewLimiter(t testing.TB, config interceptor.ServerConfig, policyText string) *Limiter {
	t.Helper()
	server := Build(t, config, policyText)
	return &Limiter{server, t, server.Unary()}
}

// Reload updates the policy.
func (l *Limiter) Reload(policyText string) {
	l.t.Helper()
	if err := l.Update(Policy(l.t, policyText)); err != nil {
		l.t.Fatal(err)
	}
}

// Handle makes one call, and runs handler if it is admitted.
func (l *Limiter) Handle(ctx context.Context, method string, req *testv1.Message, handler func(context.Context)) error {
	_, err := l.Intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, func(ctx context.Context, req any) (any, error) {
		handler(ctx)
		return req, nil
	})
	return err
}

// Call makes one call with an empty request.
func (l *Limiter) Call(ctx context.Context, method string) error {
	return l.Handle(ctx, method, &testv1.Message{}, func(context.Context) {})
}

// Passes makes n calls and counts those admitted. The others must be refusals.
func (l *Limiter) Passes(ctx context.Context, method string, n int) (passed int) {
	l.t.Helper()
	for range n {
		err := l.Call(ctx, method)
		if _, refused := interceptor.AsRefusal(err); err == nil {
			passed++
		} else if !refused {
			l.t.Errorf("a call failed, and not with a refusal: %v", err)
		}
	}
	return passed
}

// Expect makes n calls to Unary, and fails the test unless the number admitted equals expected.
func (l *Limiter) Expect(ctx context.Context, n, expected int) {
	l.t.Helper()
	if got := l.Passes(ctx, Unary, n); got != expected {
		l.t.Errorf("%d of %d calls passed, expected %d", got, n, expected)
	}
}

// Refusal fails the test unless err is a refusal.
func Refusal(t testing.TB, err error) interceptor.Refusal {
	t.Helper()
	refusal, ok := interceptor.AsRefusal(err)
	if !ok {
		t.Fatalf("got %v, expected a refusal", err)
	}
	return refusal
}

// RetryAfter fails the test unless err is a refusal whose retry delay fits a true wait.
func RetryAfter(t testing.TB, err error, wait time.Duration) time.Duration {
	t.Helper()
	retryDelay := Refusal(t, err).RetryAfter
	if retryDelay < wait || retryDelay > wait+wait/4+time.Millisecond {
		t.Errorf("told to retry after %v, with a true wait of %v", retryDelay, wait)
	}
	return retryDelay
}

// Events is an observer that keeps what it is told.
type Events struct {
	mu  sync.Mutex
	all []interceptor.Event
}

// Observe implements interceptor.Observer.
func (e *Events) Observe(event interceptor.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.all = append(e.all, event)
}

// With returns the events that have an outcome.
func (e *Events) With(outcome interceptor.Outcome) []interceptor.Event {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(e.all), func(event interceptor.Event) bool { return event.Outcome != outcome })
}
