package loadtest

import (
	"cmp"
	"context"
	"testing"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

type callKey struct{}

// Limiter returns grpclimit with ShedOverload and no other setting but who is
// calling, and with the load's idle streams open.
func Limiter(t testing.TB, l Load) Shedder {
	callOf := func(ctx context.Context) Call {
		call, _ := ctx.Value(callKey{}).(Call)
		return call
	}
	limiter := grpctest.Build(t, interceptor.ServerConfig{
		ShedOverload: true,
		Key:          keyfunc.Custom("client", func(ctx context.Context) string { return cmp.Or(callOf(ctx).Client, "anybody") }),
		Priority: func(ctx context.Context, _ string) grpclimitv1.Priority {
			if callOf(ctx).Low {
				return grpclimitv1.Priority_LOW
			}
			return grpclimitv1.Priority_PRIORITY_UNSPECIFIED
		},
	}, "")
	for range l.IdleStreams {
		stream, err := limiter.Admit(t.Context(), testv1.Echo_Bidi_FullMethodName, nil)
		grpctest.RequireNoError(t, err)
		t.Cleanup(func() { stream.Done(nil) })
	}
	intercept, methods := limiter.Unary(), map[bool]*grpc.UnaryServerInfo{false: {FullMethod: grpctest.Unary}, true: {FullMethod: grpctest.Other}}
	return func(ctx context.Context, call Call, handle func() error) (ran bool) {
		_, _ = intercept(context.WithValue(ctx, callKey{}, call), nil, methods[call.Second], func(_ context.Context, req any) (any, error) {
			ran = true
			return req, handle()
		})
		return ran
	}
}
