package bench

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/metrics"
	"github.com/grpclimit/grpclimit/observe/statuspage"
)

// wiring is one way to limit, for grpclimit and for the peers.
type wiring struct {
	name    string
	key     keyfunc.Func
	peerKey func(context.Context) string
}

var (
	byAddress  = wiring{"ip", keyfunc.PeerIP(), addressBytes}
	byMetadata = wiring{"metadata", keyfunc.Metadata("x-api-key"), apiKey}
)

func (w wiring) ours(tb testing.TB, q quota) *interceptor.Server {
	return Build(tb, interceptor.ServerConfig{Key: w.key, PerClient: q.bucket()}, "")
}

func (w wiring) glue(tb testing.TB, s keyed, q quota) *glue {
	return &glue{key: w.peerKey, allow: s.open(tb, q)}
}

func handleUnary(_ context.Context, req any) (any, error) { return req, nil }

func (in *incoming) newUnaryCaller(intercept grpc.UnaryServerInterceptor) caller {
	info := &grpc.UnaryServerInfo{FullMethod: Unary}
	return func(id uint32, name string) bool {
		_, err := intercept(in.from(id, name), in.request, info, handleUnary)
		return err == nil
	}
}

func unaryCallers(intercept grpc.UnaryServerInterceptor) func() caller {
	return func() caller { return newIncoming().newUnaryCaller(intercept) }
}

func compareUnary(b *testing.B, w wiring, q quota, all []traffic, newCallers func(grpc.UnaryServerInterceptor) func() caller) {
	b.Run("key="+w.name, func(b *testing.B) {
		for _, t := range all {
			t.measure(b, ours, q == generous, func(tb testing.TB) func() caller { return newCallers(w.ours(tb, q).Unary()) })
			for _, s := range peers {
				t.measure(b, s.name, q == generous, func(tb testing.TB) func() caller {
					return newCallers(ratelimit.UnaryServerInterceptor(w.glue(tb, s, q)))
				})
			}
		}
	})
}

func BenchmarkChurn(b *testing.B) {
	compareUnary(b, byAddress, generous, churning, unaryCallers)
	compareUnary(b, byMetadata, generous, churning, unaryCallers)
}

// BenchmarkRefused has grpclimit's refusal with its details and its trailer, and the middleware's bare one.
func BenchmarkRefused(b *testing.B) {
	b.Run("trailer=copied", func(b *testing.B) { compareUnary(b, byAddress, stingy, uniform[:2], unaryCallers) })
	b.Run("trailer=kept", func(b *testing.B) {
		compareUnary(b, byAddress, stingy, uniform[:2], func(intercept grpc.UnaryServerInterceptor) func() caller {
			return func() caller {
				in := newIncoming()
				in.transport = &keepingStream{}
				return in.newUnaryCaller(intercept)
			}
		})
	})
}

// The middleware gives a limiter no request, so the peers get an interceptor
// written by hand for this one request type.
func BenchmarkFieldKey(b *testing.B) {
	for _, t := range uniform {
		t.measure(b, ours, true, func(tb testing.TB) func() caller {
			return unaryCallers(Build(tb, interceptor.ServerConfig{}, ServerLimits("{rate: 1e9/1000s, key: 'field:account.email'}")).Unary())
		})
		for _, s := range peers {
			t.measure(b, s.name, true, func(tb testing.TB) func() caller {
				allow := s.open(tb, generous)
				return unaryCallers(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
					if !allow(req.(*testv1.Message).GetAccount().GetEmail()) {
						return nil, errLimited
					}
					return handler(ctx, req)
				})
			})
		}
	}
}

var bidi = &grpc.StreamServerInfo{FullMethod: testv1.Echo_Bidi_FullMethodName, IsClientStream: true, IsServerStream: true}

func BenchmarkStreamOpen(b *testing.B) {
	callers := func(intercept grpc.StreamServerInterceptor) func() caller {
		return func() caller {
			in := newIncoming()
			return func(id uint32, name string) bool {
				in.from(id, name)
				return intercept(nil, in, bidi, func(any, grpc.ServerStream) error { return nil }) == nil
			}
		}
	}
	for _, t := range uniform {
		t.measure(b, ours, true, func(tb testing.TB) func() caller { return callers(byAddress.ours(tb, generous).Stream()) })
		for _, s := range peers {
			t.measure(b, s.name, true, func(tb testing.TB) func() caller {
				return callers(ratelimit.StreamServerInterceptor(byAddress.glue(tb, s, generous)))
			})
		}
	}
}

// waitingStream is the usual way to pace messages by hand. Each stream keeps its
// client's rate.Limiter, so a message costs it no look-up.
type waitingStream struct {
	grpc.ServerStream
	limiter *rate.Limiter
}

func (s waitingStream) RecvMsg(m any) error {
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	return s.limiter.Wait(s.Context())
}

func BenchmarkMessage(b *testing.B) {
	measure := func(name string, intercept grpc.StreamServerInterceptor) {
		b.Run("impl="+name, func(b *testing.B) {
			b.ReportAllocs()
			b.RunParallel(func(pb *testing.PB) {
				in := newIncoming()
				in.from(nextClient.Add(1), "")
				Equal(b, "error", intercept(nil, in, bidi, func(_ any, stream grpc.ServerStream) (err error) {
					for err == nil && pb.Next() {
						err = stream.RecvMsg(in.request)
					}
					return err
				}), nil)
			})
		})
	}
	measure(ours, Build(b, interceptor.ServerConfig{}, ServerLimits("{rate: 1e9/1000s, unit: MESSAGES}")).Stream())
	measure("ratewait", func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return handler(srv, waitingStream{stream, rate.NewLimiter(1e6, 1e9)})
	})
}

// BenchmarkFeature times an admitted call with each feature on. It has no peer.
func BenchmarkFeature(b *testing.B) {
	const generous = "rate: 1e9/1000s"
	// The callers are in 0.0.0.0/16. Of n overrides, the first few are for them.
	overrides := func(n, forCallers int) string {
		var entries strings.Builder
		for i := range n {
			fmt.Fprintf(&entries, "'ip:%d.0.%d.%d': {%s},", min(i/forCallers, 1), i>>8, i&255, generous)
		}
		return ServerLimits("{" + generous + ", overrides: {" + entries.String() + "}}")
	}
	plain := ServerLimits("{" + generous + "}")
	for _, c := range []struct{ name, policy string }{
		{"plain", plain},
		{"observed", plain},
		{"page", plain},
		{"page-in-an-incident", ServerLimits("{" + generous + ", overrides: {'ip:10.0.0.1': {rate: 0/s}}}")},
		{"tiers", ServerLimits("{" + generous + ", tiers: {pro: {" + generous + "}}}")},
		{"in-flight", ServerLimits("{max_in_flight: 100}")},
		{"overrides-10", overrides(10, 10)},
		{"overrides-10000", overrides(10_000, 10)},
		{"overrides-10000-all-used", overrides(10_000, 10_000)},
		{"methods-10", plain + "\n" + manyMethods(10)},
		{"methods-10000", plain + "\n" + manyMethods(10_000)},
	} {
		b.Run("with="+c.name, func(b *testing.B) {
			someKeys.measure(b, ours, true, func(tb testing.TB) func() caller {
				config := interceptor.ServerConfig{AllowUnknownNames: true, Tier: func(context.Context) string { return "pro" }}
				if c.name == "observed" {
					meters, err := metrics.New(sdk.NewMeterProvider(sdk.WithReader(sdk.NewManualReader())), "bench")
					RequireNoError(tb, err)
					config.Observers = []interceptor.Observer{meters, statuspage.New()}
				}
				if strings.HasPrefix(c.name, "page") {
					config.Observers = []interceptor.Observer{statuspage.New()}
				}
				l := NewLimiter(tb, config, c.policy)
				l.Passes(From("10.0.0.1"), Unary, 1)
				return unaryCallers(l.Intercept)
			})
		})
	}
}
