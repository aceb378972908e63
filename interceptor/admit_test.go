package interceptor_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

func TestAdmitSharesBudgetsWithRPCs(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{name: calls, rate: 3/h}, {name: concurrency, max_in_flight: 1}"))
	grant, err := l.Admit(alice, "jobs", nil)
	RequireNoError(t, err)
	left := slices.Collect(grant.Remaining())[0]
	Equal(t, "left", fmt.Sprint(left.Scope, " ", left.Limit, " ", int(left.Tokens), "/", left.Burst), "server calls 2/3")
	Equal(t, "refused by", Refusal(t, l.Call(alice, Unary)).Limit, "concurrency")
	grant.Done(nil)

	next, err := l.Admit(alice, "jobs", nil)
	RequireNoError(t, err)
	grant.Done(nil) // a second Done frees nobody else's permit
	l.Expect(alice, 1, 0)
	next.Done(nil)
	l.Expect(alice, 2, 1)
	_, err = l.Admit(alice, "jobs", nil)
	Equal(t, "code", status.Code(err), codes.ResourceExhausted)
	Equal(t, "refused by", Refusal(t, fmt.Errorf("wrapped: %w", err)).Limit, "calls")
}

func TestAGrantCarriesAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := NewLimiter(t, config{}, ServerLimits("{name: a, rate: 1/s, unit: MESSAGES}, {name: b, rate: 2kB/h, unit: BYTES, max_wait: 0s}")), time.Now()
		grant, err := l.Admit(alice, "jobs", nil)
		RequireNoError(t, err)
		defer grant.Done(nil)
		ctx := grant.Context()
		RequireNoError(t, grant.Received(sized(500)))
		RequireNoError(t, grant.ReceivedBytes(500))
		RequireNoError(t, grant.Received(sized(500)))
		RequireNoError(t, grant.Sending(sized(500)))
		Equal(t, "took", time.Since(start), time.Second)
		Equal(t, "refused by", Refusal(t, grant.ReceivedBytes(600)).Limit, "b")
		for _, err := range []error{grant.Err(), grant.Sending(nil), grant.Received(nil), context.Cause(ctx)} {
			Refusal(t, err)
		}
	})
}

func TestARequestGivenToAdmitIsOneMessage(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{rate: 1kB/h, unit: BYTES}"))
	_, err := l.Admit(alice, "jobs", make([]byte, 600))
	RequireNoError(t, err)
	_, err = l.Admit(alice, "jobs", make([]byte, 600))
	Refusal(t, err)
}

func TestDoneReleasesTheContextOfAStream(t *testing.T) {
	grant, err := Build(t, config{}, "").Admit(t.Context(), "jobs", nil)
	RequireNoError(t, err)
	ctx := grant.Context()
	grant.Done(nil)
	Equal(t, "error", ctx.Err(), context.Canceled)
}

func TestAPermitIsHeldUntilTheHandlerReturns(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		// The handler outlasts its caller's deadline.
		slow := func() { time.Sleep(time.Second) }
		limiter := Build(t, config{}, ServerLimits("{max_in_flight: 1}"))
		client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, append(limiter.ServerOptions(),
			grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				defer slow()
				return next(ctx, req)
			}),
			grpc.ChainStreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				defer slow()
				return next(srv, stream)
			}))...)))
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		Equal(t, "code", status.Code(call(ctx, client)), codes.DeadlineExceeded)
		time.Sleep(800 * time.Millisecond)
		Refusal(t, call(t.Context(), client))
		time.Sleep(200 * time.Millisecond)
		RequireNoError(t, call(t.Context(), client))
	})
}

func TestAJobThatIsAlreadyCancelledIsNotAdmittedOrCharged(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{rate: 1/h}"))
	ctx, cancel := context.WithCancel(alice)
	cancel()
	_, err := l.Admit(ctx, "jobs", nil)
	Equal(t, "code", status.Code(err), codes.Canceled)
	l.Expect(alice, 1, 1)
}

func admitted(ctx context.Context, t *testing.T, l *Limiter, method string, req any) *interceptor.Grant {
	t.Helper()
	grant, err := l.Admit(ctx, method, req)
	RequireNoError(t, err)
	return grant
}

func leftOf(t *testing.T, l *Limiter, name string) int {
	return int(peek(t, l, name, "ip:192.0.2.7").Tokens)
}
