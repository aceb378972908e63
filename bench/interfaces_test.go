package bench

import (
	"cmp"
	"context"
	"encoding/binary"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// A way is one interface to a limiter. Work is what the handler does with its context.
type way func(tb testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller

func throughUnary(_ testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller {
	intercept := l.Unary()
	return func() caller {
		in, info := newIncoming(), &grpc.UnaryServerInfo{FullMethod: Unary}
		handle := func(ctx context.Context, req any) (any, error) { return req, work(ctx) }
		return func(id uint32, name string) bool {
			_, err := intercept(in.from(id, name), in.request, info, handle)
			return err == nil
		}
	}
}

// throughStream opens one, asks for its context, and has one message each way.
func throughStream(_ testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller {
	intercept := l.Stream()
	return func() caller {
		in := newIncoming()
		handle := func(_ any, stream grpc.ServerStream) error {
			return cmp.Or(stream.RecvMsg(in.request), work(stream.Context()), stream.SendMsg(in.request))
		}
		return func(id uint32, name string) bool {
			in.from(id, name)
			return intercept(nil, in, bidi, handle) == nil
		}
	}
}

type lastRegistered struct{ *grpc.ServiceDesc }

func (r *lastRegistered) RegisterService(service *grpc.ServiceDesc, _ any) { r.ServiceDesc = service }

func throughRegistrar(tb testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller {
	registered := &lastRegistered{}
	registrar, err := l.Registrar(registered)
	RequireNoError(tb, err)
	registrar.RegisterService(&grpc.ServiceDesc{ServiceName: "test.v1.Echo", Methods: []grpc.MethodDesc{{
		MethodName: "Unary", Handler: func(srv any, ctx context.Context, _ func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return srv, work(ctx)
		},
	}}}, nil)
	return func() caller {
		in := newIncoming()
		return func(id uint32, name string) bool {
			_, err := registered.Methods[0].Handler(in.request, in.from(id, name), nil, nil)
			return err == nil
		}
	}
}

func throughAdmit(_ testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller {
	return func() caller {
		in := newIncoming()
		return func(id uint32, name string) bool {
			grant, err := l.Admit(in.from(id, name), Unary, in.request)
			if err == nil {
				err = cmp.Or(work(grant.Context()), grant.Sending(in.request))
				grant.Done(err)
			}
			return err == nil
		}
	}
}

func httpWay(guard func(*interceptor.Server, func(context.Context) error) http.Handler) way {
	return func(_ testing.TB, l *interceptor.Server, work func(context.Context) error) func() caller {
		handler := guard(l, work)
		return func() caller {
			r, w, ip := httptest.NewRequest(http.MethodPost, Unary, http.NoBody), &response{header: http.Header{}}, make([]byte, 4)
			r.Header.Set("Content-Type", "application/proto")
			return func(id uint32, _ string) bool {
				clear(w.header)
				binary.BigEndian.PutUint32(ip, id)
				r.RemoteAddr, w.status = netip.AddrPortFrom(netip.AddrFrom4([4]byte(ip)), 5000).String(), http.StatusOK
				handler.ServeHTTP(w, r)
				return w.status == http.StatusOK
			}
		}
	}
}

func connectHandler(work func(context.Context) error, options ...connect.HandlerOption) http.Handler {
	return connect.NewUnaryHandlerSimple(Unary, func(ctx context.Context, m *testv1.Message) (*testv1.Message, error) { return m, work(ctx) }, options...)
}

// BenchmarkEvery times each kind of limit through each interface. The two on HTTP
// include a Connect handler, which "bare" times alone.
func BenchmarkEvery(b *testing.B) {
	ways := []struct {
		name string
		way
	}{
		{"unary", throughUnary},
		{"stream", throughStream},
		{"registrar", throughRegistrar},
		{"admit", throughAdmit},
		{"bare", httpWay(func(_ *interceptor.Server, work func(context.Context) error) http.Handler {
			return connectHandler(work)
		})},
		{"connect", httpWay(func(l *interceptor.Server, work func(context.Context) error) http.Handler {
			return connectHandler(work, connectlimit.HandlerOption(l))
		})},
		{"http", httpWay(func(l *interceptor.Server, work func(context.Context) error) http.Handler {
			return httplimit.Middleware(l, httplimit.Config{})(connectHandler(work))
		})},
	}
	for _, kind := range [][2]string{
		{"bucket", "rate: 1e9/m"},
		{"calendar", "rate: 1e9/month, window: CALENDAR"},
		{"sliding", "rate: 1e9/m, window: SLIDING"},
		{"reserve", "rate: 1e12/month, window: CALENDAR, unit: CUSTOM"},
		{"response", "rate: 1e9/s, unit: RESPONSE_BYTES"},
		{"permits", "max_in_flight: 9"},
		{"distributed", "max_in_flight: 9, across_replicas: true"},
		{"adaptive", "adaptive: true"},
		{"fair", "rate: 1e9/s, key: global, fair: true"},
	} {
		work := func(context.Context) error { return nil }
		if strings.HasSuffix(kind[1], "CUSTOM") {
			work = func(ctx context.Context) error {
				return cmp.Or(interceptor.Reserve(ctx, "server", 100), interceptor.Charge(ctx, "server", 70))
			}
		}
		for _, w := range ways {
			if w.name == "bare" && kind[0] != "bucket" {
				continue
			}
			b.Run("kind="+kind[0]+"/through="+w.name, func(b *testing.B) {
				for _, t := range []traffic{someKeys, customers} {
					t.measure(b, ours, true, func(tb testing.TB) func() caller {
						return w.way(tb, Build(tb, interceptor.ServerConfig{}, ServerLimits("{"+kind[1]+"}")), work)
					})
				}
			})
		}
	}
}
