package bench

import (
	"context"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

type waiter struct{ *rate.Limiter }

func (w waiter) Limit(ctx context.Context) error { return w.Wait(ctx) }

// BenchmarkClient times a call that need not wait.
func BenchmarkClient(b *testing.B) {
	invoke := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil }
	measure := func(name string, intercept grpc.UnaryClientInterceptor) {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if err := intercept(context.Background(), Unary, nil, nil, nil, invoke); err != nil {
						b.Error(err)
					}
				}
			})
		})
	}
	for _, with := range []string{"quota", "policy"} {
		config := interceptor.ClientConfig{Quota: generous.bucket()}
		if with == "policy" {
			config = interceptor.ClientConfig{Policy: Policy(b, "methods: {test.v1.Echo/Unary: {limits: {rate: 1e6/s, burst: 1e9}}}")}
		}
		pacer, err := interceptor.NewClient(config)
		RequireNoError(b, err)
		measure("with="+with+"/impl="+ours, pacer.Unary())
		measure("with="+with+"/impl=ratewait", ratelimit.UnaryClientInterceptor(waiter{rate.NewLimiter(1e6, 1e9)}))
	}
}
