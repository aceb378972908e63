package regression_test

// What middleware does between two entry points of one limiter takes effect.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const monthlyBudget = "{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR}"

type tierKey struct{}

func findTier(ctx context.Context) string {
	tier, _ := ctx.Value(tierKey{}).(string)
	return tier
}

// callTwice passes one call through two unary entry points, with middleware between them.
func callTwice(l *Limiter, inner grpc.UnaryServerInterceptor, middleware func(ctx context.Context, next func(context.Context) error) error, handler func(context.Context)) error {
	info := &grpc.UnaryServerInfo{FullMethod: Unary}
	_, err := l.Intercept(alice, &message{}, info, func(ctx context.Context, req any) (any, error) {
		return req, middleware(ctx, func(ctx context.Context) error {
			_, err := inner(ctx, req, info, func(ctx context.Context, req any) (any, error) { handler(ctx); return req, nil })
			return err
		})
	})
	return err
}

func setFreeTier(ctx context.Context, next func(context.Context) error) error {
	return next(context.WithValue(ctx, tierKey{}, "free"))
}

func TestNestedEntryPoints_MiddlewareSetsTier_AppliesItsRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{Tier: findTier}, ServerLimits("{name: calls, rate: 100/h, tiers: {free: {rate: 2/h}}}"))
		inner, admitted := l.Unary(), 0
		for range 50 {
			_ = callTwice(l, inner, setFreeTier, func(context.Context) { admitted++ })
		}
		Equal(t, "admitted", admitted, 2)
	})
}

func TestNestedEntryPoints_MiddlewareSetsTier_AppliesItsConcurrencyLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{Tier: findTier}, ServerLimits("{name: calls, max_in_flight: 100, tiers: {free: {max_in_flight: 2}}}"))
		inner := l.Unary()
		var admitted atomic.Int64
		var group sync.WaitGroup
		for range 50 {
			group.Go(func() {
				_ = callTwice(l, inner, setFreeTier, func(context.Context) { admitted.Add(1); time.Sleep(time.Second) })
			})
			synctest.Wait()
		}
		group.Wait()
		Equal(t, "in flight", admitted.Load(), 2)
	})
}

func TestNestedEntryPoints_MiddlewareReserves_HandlerDrawsOnReservation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
		inner := l.Unary()
		var admitted atomic.Int64
		var group sync.WaitGroup
		for range 5 {
			group.Go(func() {
				_ = callTwice(l, inner, func(ctx context.Context, next func(context.Context) error) error {
					if err := interceptor.Reserve(ctx, "tokens", 600); err != nil {
						return err
					}
					return next(ctx)
				}, func(ctx context.Context) {
					admitted.Add(1)
					time.Sleep(time.Second)
					_ = interceptor.Charge(ctx, "tokens", 600)
				})
			})
			synctest.Wait()
		}
		group.Wait()
		Equal(t, "admitted", admitted.Load(), 1)
		Equal(t, "tokens", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 400)
	})
}

func TestNestedEntryPoints_MiddlewareChargesAfterHandler_ChargesBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
		err := callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			return errors.Join(next(ctx), interceptor.Charge(ctx, "tokens", 600))
		}, func(context.Context) {})
		Equal(t, "error", err, nil)
		Equal(t, "tokens", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 400)
	})
}

func TestNestedEntryPoints_MiddlewareReservesWholeBudget_KeepsItUntilOuterCallEnds(t *testing.T) {
	l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
	err := callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
		RequireNoError(t, interceptor.Reserve(ctx, "tokens", 1000))
		RequireNoError(t, next(ctx))
		Equal(t, "tokens after the handler", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 0)
		return interceptor.Charge(ctx, "tokens", 200)
	}, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 100)) })
	RequireNoError(t, err)
	Equal(t, "tokens", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 700)
}

func TestNestedHTTPLimit_MiddlewareReadsBody_BytesStayCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 10000/h, unit: BYTES, max_wait: 0s}"))
		limit, admitted := httplimit.Middleware(l.Server, httplimit.Config{}), 0
		route := limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if len(r.FormValue("data")) == 5995 {
				admitted++
			}
		}))
		handler := limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_ = r.FormValue("csrf_token")
			route.ServeHTTP(w, r)
		}))
		for range 20 {
			r := httptest.NewRequest("POST", "/", io.MultiReader(strings.NewReader("data="+strings.Repeat("x", 5995))))
			r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
			handler.ServeHTTP(httptest.NewRecorder(), r)
		}
		Equal(t, "uploads of 6000 bytes", admitted, 1)
	})
}

func TestNestedEntryPoints_MiddlewareReservesAfterHandler_ChargeDrawsOnReservation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
		RequireNoError(t, callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			RequireNoError(t, next(ctx))
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 600))
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 600))
			Equal(t, "tokens after Charge", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 400)
			Equal(t, "error of another call", l.Call(alice, Unary), nil)
			return nil
		}, func(context.Context) {}))
		Equal(t, "tokens at the end", getBalance(t, l.Server, "tokens", "ip:192.0.2.1"), 400)
	})
}

func TestNestedEntryPoints_MiddlewareReservesAfterHandler_UsesInnerTier(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{Tier: findTier}, ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, tiers: {free: {rate: 100/month}}}"))
		RequireNoError(t, callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			RequireNoError(t, setFreeTier(ctx, next))
			Equal(t, "burst in the refusal", Refusal(t, interceptor.Reserve(ctx, "tokens", 600)).Burst, 100)
			return nil
		}, func(context.Context) {}))
	})
}

func TestNestedEntryPoints_MiddlewareRetriesHandler_KeepsReservation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
		err := callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 1000))
			RequireNoError(t, next(ctx))
			return next(ctx)
		}, func(context.Context) {})
		Equal(t, "error of the second attempt", err, nil)
	})
}

func TestNestedEntryPoints_MiddlewareRetriesHandler_EachAttemptPaysOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/h}"))
		RequireNoError(t, callTwice(l, l.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			RequireNoError(t, next(ctx))
			return next(ctx)
		}, func(context.Context) {}))
		Equal(t, "tokens", getBalance(t, l.Server, "calls", "ip:192.0.2.1"), 8)
	})
}

func TestNestedEntryPoints_ShadowRefusesMiddlewareReservation_HandlerChargeIsNotCounted(t *testing.T) {
	getFinalBalance := func(isNested bool) (balance int) {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, shadow: true}"))
			inner := l.Unary()
			if !isNested {
				inner = func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
					return handler(ctx, req)
				}
			}
			for range 2 {
				RequireNoError(t, callTwice(l, inner, func(ctx context.Context, next func(context.Context) error) error {
					RequireNoError(t, interceptor.Reserve(ctx, "tokens", 600))
					return next(ctx)
				}, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 600)) }))
			}
			balance = getBalance(t, l.Server, "tokens", "ip:192.0.2.1")
		})
		return balance
	}
	Equal(t, "tokens with one entry point", getFinalBalance(false), 400)
	Equal(t, "tokens with two entry points", getFinalBalance(true), 400)
}

func TestNestedEntryPoints_MiddlewareReservesUnderOuterTier_InnerTierApplies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{Tier: findTier}, ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, tiers: {free: {rate: 100/month}}}"))
		inner, admitted := l.Unary(), 0
		for range 50 {
			_ = callTwice(l, inner, func(ctx context.Context, next func(context.Context) error) error {
				if err := interceptor.Reserve(ctx, "tokens", 50); err != nil {
					return err
				}
				return setFreeTier(ctx, next)
			}, func(ctx context.Context) { admitted++; _ = interceptor.Charge(ctx, "tokens", 50) })
		}
		Equal(t, "calls of 50 tokens under 100/month", admitted, 2)
	})
}

// chunkReader returns at most chunkSize bytes from each Read, as a connection does.
type chunkReader struct {
	io.Reader
	chunkSize int
}

func (r chunkReader) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), r.chunkSize)]) }

func TestNestedConnect_RequestAboveBurst_PaysBytesOnce(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		t.Run(fmt.Sprint("isNested=", isNested), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bandwidth, rate: 100000/s, unit: BYTES}"))
				handler := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
				if isNested {
					handler = httplimit.Middleware(limiter, httplimit.Config{})(handler)
				}
				body, err := proto.Marshal(&message{Data: make([]byte, 1_000_000-4)})
				RequireNoError(t, err)
				request := httptest.NewRequest(http.MethodPost, Unary, chunkReader{bytes.NewReader(body), 16 << 10})
				request.Header.Set("Content-Type", "application/proto")
				response, start := httptest.NewRecorder(), time.Now()
				handler.ServeHTTP(response, request)
				Equal(t, "status", response.Code, http.StatusOK)
				// The bucket was never full meanwhile, so none of the refill was lost.
				paid := 100_000 + int(100_000*time.Since(start).Seconds()) - getBalance(t, limiter, "bandwidth", aliceLabel)
				if paid > len(body)+len(body)/100 {
					t.Errorf("bytes paid: got %d, expected %d", paid, len(body))
				}
			})
		})
	}
}

type methodStream struct {
	grpc.ServerTransportStream
	method string
}

func (s methodStream) Method() string             { return s.method }
func (methodStream) SetTrailer(metadata.MD) error { return nil }

func TestNestedEntryPoints_OverlappingPasses_SkippedBudgetChargesNobody(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")},
		ServerLimits("{name: budget, rate: 1000/month, unit: CUSTOM, window: CALENDAR}")+"\nmethods: {test.v1.Echo/Other: {skip: [budget]}}")
	intercept := limiter.Unary()
	var started, finished sync.WaitGroup
	batch := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		mayCharge := make(chan struct{})
		startPass := func(method, user string, amount int) {
			started.Add(1)
			ctx := metadata.NewIncomingContext(r.Context(), metadata.Pairs("user", user))
			finished.Go(func() {
				_, err := intercept(ctx, &message{}, &grpc.UnaryServerInfo{FullMethod: method}, func(ctx context.Context, req any) (any, error) {
					started.Done()
					<-mayCharge
					return req, interceptor.Charge(ctx, "budget", amount)
				})
				Equal(t, "error of "+method, err, nil)
			})
			started.Wait()
		}
		startPass(Other, "alice", 900)
		startPass(Unary, "bob", 1)
		close(mayCharge)
		finished.Wait()
	})
	httplimit.Middleware(limiter, httplimit.Config{})(batch).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
	Equal(t, "balance of bob", getBalance(t, limiter, "budget", "user:bob"), 999)
}

func TestBodyReadWaitsDuringTakeover_BytesAreChargedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const method = testv1.Echo_Bidi_FullMethodName
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 1000/h, unit: BYTES}"))
		outer := requireGrant(alice, t, limiter, method, httptest.NewRequest("POST", "/", nil))
		defer outer.Done(nil)
		RequireNoError(t, outer.ReceivedBytes(600))
		go func() { Equal(t, "error of the second read", outer.ReceivedBytes(600), nil) }()
		synctest.Wait()
		inner, err := outer.Readmit(outer.Context(), method, nil)
		RequireNoError(t, err)
		defer inner.Done(nil)
		synctest.Wait()
		Equal(t, "balance before the stream's first message", getBalance(t, limiter, "bytes", aliceLabel), 1000)
	})
}

func TestJobWithinCall_ShadowBudgetIsChargedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000/h, unit: CUSTOM, shadow: true}")+
			"\nmethods: {"+Unary+": {limits: [{name: tokens, rate: 5000/h, unit: CUSTOM}]}}")
		call := requireGrant(alice, t, limiter, Unary, &message{})
		defer call.Done(nil)
		job := requireGrant(call.Context(), t, limiter, Other, &message{})
		defer job.Done(nil)
		RequireNoError(t, interceptor.Charge(job.Context(), "tokens", 100))
		balances, err := limiter.Peek(t.Context(), "tokens", aliceLabel)
		RequireNoError(t, err)
		for _, balance := range balances {
			Equal(t, fmt.Sprint("tokens spent of burst ", balance.Burst), balance.Burst-int(balance.Tokens), 100)
		}
	})
}

func TestLastPassFails_ResponseIsChargedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: replies, rate: 100/h, unit: RESPONSE_MESSAGES}"))
		inner, info := limiter.Unary(), &grpc.UnaryServerInfo{FullMethod: Unary}
		_, err := limiter.Intercept(alice, &message{}, info, func(ctx context.Context, req any) (any, error) {
			reply, err := inner(ctx, req, info, func(_ context.Context, req any) (any, error) { return req, nil })
			_, _ = inner(ctx, req, info, func(context.Context, any) (any, error) { return nil, errors.New("the second pass failed") })
			return reply, err
		})
		RequireNoError(t, err)
		Equal(t, "balance after one response", getBalance(t, limiter.Server, "replies", aliceLabel), 99)
	})
}

func TestShadowBudgetOnMethodThatSkipsBudget_EnforcedBudgetIsNotCharged(t *testing.T) {
	for name, methodLimits := range map[string]string{"without shadow": "", "with shadow": "{name: tokens, rate: 5/d, unit: CUSTOM, shadow: true}"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 100/d, unit: CUSTOM, window: CALENDAR}")+
					fmt.Sprintf("\nmethods: {%q: {skip: [tokens], limits: [%s]}}", Unary, methodLimits))
				service := echoService{handle: func(ctx context.Context, _ *message) error { return interceptor.Charge(ctx, "tokens", 40) }}
				handler := httplimit.Middleware(limiter, httplimit.Config{})(service.newConnectHandler(connectlimit.HandlerOption(limiter)))
				request, recorder := httptest.NewRequest(http.MethodPost, Unary, strings.NewReader("{}")), httptest.NewRecorder()
				request.Header.Set("Content-Type", "application/json")
				handler.ServeHTTP(recorder, request)
				Equal(t, "status", recorder.Code, http.StatusOK)
				balances, err := limiter.Peek(t.Context(), "tokens", aliceLabel)
				RequireNoError(t, err)
				for _, balance := range balances {
					if balance.Scope == "server" {
						Equal(t, "balance of the enforced budget", balance.Tokens, 100)
					}
				}
			})
		})
	}
}

func TestThreeEntryPoints_OuterMiddlewareChargesMethodBudget(t *testing.T) {
	for _, c := range []struct{ hasMiddle, hasShadow bool }{{false, false}, {true, false}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				policy := "methods: {" + Unary[1:] + ": {limits: [" + hourlyBudget + "]}}\n"
				if c.hasShadow {
					policy += ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR, shadow: true}")
				}
				limiter := Build(t, interceptor.ServerConfig{}, policy)
				middleware := httplimit.Middleware(limiter, httplimit.Config{})
				var innerContext context.Context
				inner := echoService{handle: func(ctx context.Context, _ *message) error { innerContext = ctx; return nil }}.
					newConnectHandler(connectlimit.HandlerOption(limiter))
				if c.hasMiddle {
					inner = middleware(inner)
				}
				postJSON(middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					inner.ServeHTTP(w, r)
					if err := interceptor.Charge(r.Context(), "tokens", 100); err != nil {
						t.Errorf("Charge returned %v, expected nil", err)
					}
				})))
				if innerContext == nil {
					t.Fatal("the handler did not run")
				}
				balances, err := limiter.Peek(t.Context(), "tokens", aliceLabel)
				RequireNoError(t, err)
				for _, balance := range balances {
					if balance.Scope == Unary[1:] {
						Equal(t, "balance of the enforced budget", balance.Tokens, 900)
					}
				}
			})
		})
	}
}

func TestNestedHTTPLimit_MiddlewareBuffersBody_BytesAreChargedOnce(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		t.Run(fmt.Sprint("nested=", isNested), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: upload, rate: 1000/h, unit: BYTES, max_wait: 0s}"))
				limit := httplimit.Middleware(limiter, httplimit.Config{})
				var route http.Handler = http.HandlerFunc(discardBody)
				if isNested {
					route = limit(route)
				}
				handler := limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body) // as middleware that verifies a signature does
					r.Body = io.NopCloser(bytes.NewReader(body))
					route.ServeHTTP(w, r)
				}))
				Equal(t, "status of a 600-byte upload", postBody(handler, bytes.NewReader(make([]byte, 600))).Code, http.StatusOK)
				Equal(t, "balance", getBalance(t, limiter, "upload", aliceLabel), 400)
			})
		})
	}
}

func TestInnerEntryPointRefusesStream_MiddlewareChargesOuterKey(t *testing.T) {
	for _, kind := range []string{"unary", "stream"} {
		t.Run(kind, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")},
					ServerLimits("{name: tokens, rate: 100/h, unit: CUSTOM}")+
						"\nmethods: {test.v1.Echo/Unary: {limits: [{rate: 0/s}]}, test.v1.Echo/Bidi: {limits: [{rate: 0/s}]}}")
				serveHTTPRequest(limiter, "", func(ctx context.Context) {
					RequireNoError(t, interceptor.Reserve(ctx, "tokens", 30))
					inner := metadata.NewIncomingContext(ctx, metadata.Pairs("user", "bob"))
					var err error
					if kind == "unary" {
						_, err = limiter.Unary()(inner, &message{}, &grpc.UnaryServerInfo{FullMethod: Unary}, nil)
					} else {
						err = limiter.Stream()(nil, endlessStream{ctx: inner}, &grpc.StreamServerInfo{FullMethod: "/test.v1.Echo/Bidi", IsClientStream: true}, nil)
					}
					Refusal(t, err)
					RequireNoError(t, interceptor.Charge(ctx, "tokens", 30))
				})
				Equal(t, "balance of the outer key", getBalance(t, limiter, "tokens", aliceLabel), 70)
				Equal(t, "balance of the inner key", getBalance(t, limiter, "tokens", "user:bob"), 100)
			})
		})
	}
}

// The control has no httplimit around the Connect handler.
func TestNestedConnect_CompressedRequestAboveBurst_IsAdmitted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 1000/s, burst: 1000, unit: BYTES}"))
		handler := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
		if !isControl {
			handler = httplimit.Middleware(limiter, httplimit.Config{})(handler)
		}
		client := connect.NewClient[message, message](handlerTransport{handler}, "http://test"+Unary, connect.WithSendGzip())
		for attempt := range 3 {
			_, err := client.CallUnary(t.Context(), connect.NewRequest(&message{Text: strings.Repeat("a", 1500)}))
			if err == nil {
				return
			}
			refusal, isRefusal := connectlimit.AsRefusal(err)
			if !isRefusal {
				t.Fatal(err)
			}
			t.Errorf("attempt %d on a full bucket: refused with RetryAfter %v, expected admission", attempt, refusal.RetryAfter)
			time.Sleep(refusal.RetryAfter + time.Hour)
		}
	})
}

// The control has no Cost function, so the inner opening is not deferred.
func TestInnerEntryPointRefusesDeferredStream_MiddlewareChargesOuterKey(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		config := interceptor.ServerConfig{Key: keyfunc.Public(keyfunc.Metadata("user"))}
		if !isControl {
			config.Cost = func(context.Context, string, any) int { return 1 }
		}
		limiter := Build(t, config, ServerLimits(hourlyBudget+", {name: calls, rate: 1/h, burst: 1}"))
		requireGrant(withUser(alice, "bob"), t, limiter, Unary, &message{}).Done(nil)
		serveHTTPRequest(limiter, serverStream, func(ctx context.Context) {
			info := &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true}
			Refusal(t, limiter.Stream()(nil, endlessStream{ctx: withUser(ctx, "bob"), request: &message{}}, info, func(_ any, stream grpc.ServerStream) error {
				return stream.RecvMsg(&message{})
			}))
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 100))
		})
		Equal(t, "balance of the outer key", getBalance(t, limiter, "tokens", aliceLabel), 900)
	})
}

// The control has only the inner entry point.
func TestNestedHTTPLimit_BufferedBodyAboveBurst_IsAdmitted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: bandwidth, rate: 1000/s, unit: BYTES, max_wait: 1s}"))
		handler := newBufferingHandler(limiter.Server, !isControl)
		for attempt := range 3 {
			response := postBytes(handler, 4000)
			if response.Code == http.StatusOK {
				return
			}
			retrySeconds, _ := strconv.Atoi(response.Header().Get("Retry-After"))
			t.Errorf("attempt %d with a full bucket: status %d with Retry-After %d, expected 200", attempt, response.Code, retrySeconds)
			time.Sleep(time.Duration(retrySeconds)*time.Second + time.Minute)
		}
	})
}

// The control has only the inner entry point.
func TestNestedHTTPLimit_BufferedReadIsRefused_BytesAreChargedOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: daily, rate: 100000/d, unit: BYTES, window: CALENDAR}")+
			"\nmethods: {"+Unary[1:]+": {limits: [{name: route, rate: 1500/h, unit: BYTES, max_wait: 0s}]}}")
		handler := newBufferingHandler(limiter.Server, !isControl)
		Equal(t, "status of the first request", postBytes(handler, 1000).Code, http.StatusOK)
		Equal(t, "status of the second request", postBytes(handler, 1000).Code, http.StatusTooManyRequests)
		Equal(t, "bytes charged for two bodies of 1000", 100000-getBalance(t, limiter.Server, "daily", aliceLabel), 2000)
	})
}

// newBufferingHandler has one limiter at two entry points, and middleware between them that buffers the body.
func newBufferingHandler(limiter *interceptor.Server, hasOuterEntryPoint bool) http.Handler {
	inner := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = r.Body.Read(make([]byte, 16<<10)) }))
	buffering := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		buffer := make([]byte, 16<<10)
		byteCount, _ := r.Body.Read(buffer)
		r.Body = io.NopCloser(bytes.NewReader(buffer[:byteCount]))
		inner.ServeHTTP(w, r)
	})
	if !hasOuterEntryPoint {
		return buffering
	}
	return httplimit.Middleware(limiter, httplimit.Config{})(buffering)
}

func postBytes(handler http.Handler, byteCount int) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, "/upload", strings.NewReader(strings.Repeat("x", byteCount))))
	return recorder
}

// The control has no limit in shadow.
func TestInnerEntryPointRefuses_ShadowLimitChangesNoRetryDelay(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: capacity, max_in_flight: 1, key: global, max_wait: 10s}"
		if !isControl {
			limits += ", {name: trial, rate: 1000/s, shadow: true}"
		}
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(limits)+"\nmethods: {"+Unary[1:]+": {limits: [{name: calls, rate: 100/s, burst: 1}]}}")
		requireGrant(alice, t, limiter, Unary, &message{}).Done(nil)
		outer := requireGrant(alice, t, limiter, "", &message{})
		defer outer.Done(nil)
		startTimed(func() error {
			grant, err := limiter.Admit(From("192.0.2.2"), "", &message{})
			if err == nil {
				time.Sleep(time.Second)
				grant.Done(nil)
			}
			return err
		})
		_, err := outer.Readmit(outer.Context(), Unary, &message{})
		RetryAfter(t, err, 10*time.Millisecond)
		advanceClock(time.Minute)
	})
}

// The control has no limit that the outer entry point takes from.
func TestRefusalAtInnerEntryPoint_ReportsQuotaIgnoredOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		events := new(Events)
		config := interceptor.ServerConfig{Observers: []interceptor.Observer{events}, Quota: func(_ context.Context, name string) *grpclimitv1.Quota {
			if name == "inner" {
				return &grpclimitv1.Quota{Rate: "invalid"}
			}
			return nil
		}}
		policy := fmt.Sprintf("methods: {%s: {limits: [{name: inner, rate: 1/h}]}}\n", Unary)
		if !isControl {
			policy += ServerLimits("{name: outer, rate: 100/h}")
		}
		limiter := NewLimiter(t, config, policy)
		for range 2 {
			outer := requireGrant(alice, t, limiter.Server, "", httptest.NewRequest(http.MethodGet, "/", nil))
			_ = limiter.Call(outer.Context(), Unary)
			outer.Done(nil)
		}
		Equal(t, "QuotaIgnored events for 2 calls", len(events.With(interceptor.QuotaIgnored)), 2)
	})
}

// The control keeps the tier.
func TestInnerEntryPoint_ReservationOfWholeBurstUnderSlowerTier_IsAdmitted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := ""
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: tokens, rate: 100/h, burst: 100, unit: CUSTOM, tiers: {pro: {rate: 200/h, burst: 100}}}"))
		outer := startCallWithReservation(t, limiter.Server, 100)
		defer outer.Done(nil)
		if !isControl {
			tier = "pro"
		}
		RequireNoError(t, limiter.Call(outer.Context(), Unary))
	})
}

// In the control, no other call waits for the budget.
func TestInnerEntryPoint_TokenBucketReservationThatItsTierAllows_IsAdmittedBeforeWaiter(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: findTier},
			ServerLimits("{name: tokens, rate: 1000/h, unit: CUSTOM, max_wait: 10s, tiers: {free: {rate: 950/h}}}"))
		other := requireGrant(alice, t, limiter.Server, Unary, &message{})
		defer other.Done(nil)
		err := callTwice(limiter, limiter.Unary(), func(ctx context.Context, next func(context.Context) error) error {
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 900))
			if !isControl {
				waiter := startTimed(func() error { return interceptor.Reserve(other.Context(), "tokens", 500) })
				Equal(t, "the second Reserve has returned", waiter.hasReturned, false)
			}
			return setFreeTier(ctx, next)
		}, func(context.Context) {})
		advanceClock(time.Minute)
		if err != nil {
			t.Errorf("the call that holds 900 reserved tokens failed at the inner entry point: %v", err)
		}
	})
}
