package regression_test

// A call that meets one limiter at two entry points pays once.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// serverBuilder collects the entry points of one limiter, outermost first.
type serverBuilder struct {
	limiter        *interceptor.Server
	service        echoService
	middleware     []func(http.Handler) http.Handler
	connectOptions []connect.HandlerOption
	registrarCount int
	unary          []grpc.UnaryServerInterceptor
	stream         []grpc.StreamServerInterceptor
}

// entryPoints has the function that adds each kind of entry point to a server.
var entryPoints = map[string]func(*serverBuilder){
	"httplimit": func(b *serverBuilder) {
		b.middleware = append(b.middleware, httplimit.Middleware(b.limiter, httplimit.Config{}))
	},
	"httplimit with Method": func(b *serverBuilder) {
		config := httplimit.Config{Method: func(r *http.Request) string { return r.URL.Path }}
		b.middleware = append(b.middleware, httplimit.Middleware(b.limiter, config))
	},
	"connectlimit": func(b *serverBuilder) {
		b.connectOptions = append(b.connectOptions, connectlimit.HandlerOption(b.limiter))
	},
	"Registrar":      func(b *serverBuilder) { b.registrarCount++ },
	"Unary":          func(b *serverBuilder) { b.unary = append(b.unary, b.limiter.Unary()) },
	"the same Unary": func(b *serverBuilder) { b.unary = append(b.unary, b.unary[0]) },
	"Stream":         func(b *serverBuilder) { b.stream = append(b.stream, b.limiter.Stream()) },
	"Admit in middleware": func(b *serverBuilder) {
		b.middleware = append(b.middleware, func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				grant, err := b.limiter.Admit(r.Context(), r.URL.Path, r)
				if err != nil {
					httplimit.Refuse(w, r, err)
					return
				}
				defer grant.Done(nil)
				next.ServeHTTP(w, r.WithContext(grant.Context()))
			})
		})
	},
	"Admit in an interceptor": func(b *serverBuilder) {
		b.unary = append(b.unary, func(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			grant, err := b.limiter.Admit(ctx, info.FullMethod, request)
			if err != nil {
				return nil, err
			}
			defer grant.Done(nil)
			return next(grant.Context(), request)
		})
	},
	"Admit in the handler": func(b *serverBuilder) {
		next := b.service.handle
		b.service.handle = func(ctx context.Context, request *message) error {
			method, _ := grpc.Method(ctx)
			if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
				method = info.Spec().Procedure
			}
			grant, err := b.limiter.Admit(ctx, method, request)
			if err != nil {
				return err
			}
			defer grant.Done(nil)
			return next(grant.Context(), request)
		}
	},
	"Limit": func(b *serverBuilder) {
		next := b.service.handle
		b.service.handle = func(ctx context.Context, request *message) error {
			if err := b.limiter.Limit(ctx); err != nil {
				return err
			}
			return next(ctx, request)
		}
	},
}

func (b *serverBuilder) buildGRPCServer(t *testing.T) *grpc.Server {
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(b.unary...), grpc.ChainStreamInterceptor(b.stream...))
	var registrar grpc.ServiceRegistrar = server
	for range b.registrarCount {
		var err error
		registrar, err = b.limiter.Registrar(registrar)
		RequireNoError(t, err)
	}
	testv1.RegisterEchoServer(registrar, b.service)
	return server
}

// serverStarter starts the server that b describes. Its result makes a call of method.
type serverStarter func(b *serverBuilder, t *testing.T, method string) (call func() error)

func (b *serverBuilder) startGRPC(t *testing.T, method string) func() error {
	conn := Connect(t, b.buildGRPCServer(t))
	return func() error {
		stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ServerStreams: true}, method)
		RequireNoError(t, err)
		_ = stream.SendMsg(&message{}) // RecvMsg returns the status
		for err == nil {
			err = stream.RecvMsg(&message{})
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	}
}

func (b *serverBuilder) startGRPCOverHTTP(t *testing.T, method string) func() error {
	return b.startBehindMiddleware(t, method, b.buildGRPCServer(t))
}

func (b *serverBuilder) startConnect(t *testing.T, method string) func() error {
	return b.startBehindMiddleware(t, method, b.service.newConnectHandler(b.connectOptions...))
}

func (b *serverBuilder) startBehindMiddleware(t *testing.T, method string, handler http.Handler) func() error {
	for i := len(b.middleware) - 1; i >= 0; i-- {
		handler = b.middleware[i](handler)
	}
	call := startHTTPServer(t, handler)
	return func() error { return call(method) }
}

// runOnEachPair runs test once for each pair of entry points, with a new limiter that has one limit.
func runOnEachPair(t *testing.T, limit string, handle func(*interceptor.Server) error, test func(t *testing.T, call func() error)) {
	type names = []string
	onGRPC, onServeHTTP, onConnect := (*serverBuilder).startGRPC, (*serverBuilder).startGRPCOverHTTP, (*serverBuilder).startConnect
	middleware := names{"httplimit", "httplimit with Method", "Admit in middleware"}
	// Admit and Limit find an outer call only by its method.
	middlewareWithMethod := middleware[1:]
	for _, group := range []struct {
		start                 serverStarter
		methods, outer, inner names
	}{
		{onConnect, names{Unary, serverStream}, middleware, names{"httplimit", "httplimit with Method", "connectlimit"}},
		{onConnect, names{Unary, serverStream}, middlewareWithMethod, names{"Admit in middleware", "Admit in the handler"}},
		{onConnect, names{Unary, serverStream}, names{"connectlimit"}, names{"connectlimit", "Admit in the handler"}},
		{onServeHTTP, names{Unary}, middleware, names{"Registrar", "Unary"}},
		{onServeHTTP, names{serverStream}, middleware, names{"Stream"}},
		{onServeHTTP, names{Unary, serverStream}, middlewareWithMethod, names{"Limit"}},
		{onGRPC, names{Unary}, names{"Registrar"}, names{"Registrar"}},
		{onGRPC, names{Unary}, names{"Registrar", "Unary", "Admit in an interceptor"}, names{"Unary", "Admit in the handler", "Limit"}},
		{onGRPC, names{Unary}, names{"Unary"}, names{"the same Unary"}},
		{onGRPC, names{serverStream}, names{"Stream"}, names{"Stream", "Admit in the handler", "Limit"}},
	} {
		for _, method := range group.methods {
			for _, outer := range group.outer {
				for _, inner := range group.inner {
					t.Run(outer+", then "+inner+", of "+strings.TrimPrefix(method, "/test.v1.Echo/"), func(t *testing.T) {
						config := interceptor.ServerConfig{Key: keyfunc.Custom("user", func(context.Context) string { return "alice" })}
						b := &serverBuilder{limiter: Build(t, config, ServerLimits(limit))}
						b.service.handle = func(context.Context, *message) error { return handle(b.limiter) }
						entryPoints[outer](b)
						entryPoints[inner](b)
						test(t, group.start(b, t, method))
					})
				}
			}
		}
	}
}

func TestNestedEntryPoints_RateLimit_ChargesOnce(t *testing.T) {
	runOnEachPair(t, "{rate: 12/h}", func(*interceptor.Server) error { return nil }, func(t *testing.T, call func() error) {
		for i := range 12 {
			if err := call(); err != nil {
				t.Fatalf("call %d of 12 failed: %v", i+1, err)
			}
		}
		err := call()
		if status.Code(err) != codes.ResourceExhausted && connect.CodeOf(err) != connect.CodeResourceExhausted {
			t.Errorf("call 13 got %v, expected RESOURCE_EXHAUSTED", err)
		}
	})
}

func TestNestedEntryPoints_ConcurrencyLimit_HoldsOnePermit(t *testing.T) {
	checkPermitIsHeld := func(limiter *interceptor.Server) error {
		if grant, err := limiter.Admit(context.Background(), Other, &message{}); err == nil {
			grant.Done(nil)
			return errors.New("a second call was admitted while the handler ran")
		}
		return nil
	}
	runOnEachPair(t, "{max_in_flight: 1}", checkPermitIsHeld, func(t *testing.T, call func() error) {
		for i := range 12 {
			if err := call(); err != nil {
				t.Fatalf("call %d of 12 failed: %v", i+1, err)
			}
		}
	})
}

func TestAdmit_JobWithinCall_PaysForItself(t *testing.T) {
	request := &message{}
	for name, job := range map[string]struct {
		method  string
		request *message
	}{"another method": {Other, request}, "a name that is no method": {"reindex", request}, "another request": {Unary, &message{}}} {
		runJob := func(t *testing.T, limit string) (limiter *Limiter, jobErr error) {
			limiter = NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(limit))
			RequireNoError(t, limiter.Handle(alice, Unary, request, func(ctx context.Context) {
				var grant *interceptor.Grant
				if grant, jobErr = limiter.Admit(ctx, job.method, job.request); jobErr == nil {
					grant.Done(nil)
				}
			}))
			return limiter, jobErr
		}
		t.Run(name, func(t *testing.T) {
			limiter, err := runJob(t, "{name: calls, rate: 12/h}")
			RequireNoError(t, err)
			Equal(t, "balance", getBalance(t, limiter.Server, "calls", "ip:192.0.2.1"), 10)

			_, err = runJob(t, "{max_in_flight: 1}")
			Equal(t, "reason", Refusal(t, err).Reason, "CONCURRENCY_LIMIT_EXCEEDED")
		})
	}
}

func TestAdmit_ContextOfFinishedCall_PaysAgain(t *testing.T) {
	limiter, request := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 12/h}")), &message{}
	ctx := alice
	for range 3 {
		grant, err := limiter.Admit(ctx, Unary, request)
		RequireNoError(t, err)
		grant.Done(nil)
		ctx = grant.Context()
	}
	Equal(t, "balance", getBalance(t, limiter, "calls", "ip:192.0.2.1"), 9)
}

// serveNestedHTTP returns the response to one request that passes httplimit twice, and whose body is read.
func serveNestedHTTP(limiter *interceptor.Server, body string) *httptest.ResponseRecorder {
	limit := httplimit.Middleware(limiter, httplimit.Config{})
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	response := httptest.NewRecorder()
	limit(limit(echo)).ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)))
	return response
}

func TestNestedHTTPLimit_RateLimitHeader_HasOneItem(t *testing.T) {
	for name, limits := range map[string]string{
		"headers set before the handler": "{name: calls, rate: 12/h}",
		"headers set at the first write": "{name: calls, rate: 12/h}, {name: download, rate: 1MB/s, unit: RESPONSE_BYTES}",
	} {
		t.Run(name, func(t *testing.T) {
			header := serveNestedHTTP(Build(t, interceptor.ServerConfig{}, ServerLimits(limits)), "text").Header()
			Equal(t, "RateLimit", strings.Join(header.Values("RateLimit"), ", "), `"calls";r=11;t=300`)
			Equal(t, "RateLimit-Policy", strings.Join(header.Values("RateLimit-Policy"), ", "), `"calls";q=12;w=3600`)
		})
	}
}

func TestNestedHTTPLimit_EachUnit_ChargesOnce(t *testing.T) {
	for unit, expectedBalance := range map[string]int{"MESSAGES": 999, "BYTES": 900, "RESPONSE_MESSAGES": 999, "RESPONSE_BYTES": 900} {
		t.Run(unit, func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: traffic, rate: 1000/30d, unit: "+unit+"}"))
			Equal(t, "response size", serveNestedHTTP(limiter, strings.Repeat("x", 100)).Body.Len(), 100)
			Equal(t, "balance", getBalance(t, limiter, "traffic", "ip:192.0.2.1"), expectedBalance)
		})
	}
}

func TestAdmit_OnlyLaterRPCsAreNested_TheyPayOnceFromTheSecond(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/d, key: global}"))
	service := echoService{handle: func(ctx context.Context, request *message) error {
		if request.GetText() != "nested" {
			return nil
		}
		grant, err := limiter.Admit(ctx, Unary, request)
		if err == nil {
			grant.Done(nil)
		}
		return err
	}}
	server := grpc.NewServer(grpc.UnaryInterceptor(limiter.Unary()))
	testv1.RegisterEchoServer(server, service)
	client := testv1.NewEchoClient(Connect(t, server))
	call := func(text string) (spent int) {
		before := getBalance(t, limiter, "calls", "")
		_, err := client.Unary(t.Context(), &message{Text: text})
		RequireNoError(t, err)
		return before - getBalance(t, limiter, "calls", "")
	}
	call("")
	call("nested")
	Equal(t, "tokens of the second nested call", call("nested"), 1)
}

func TestNestedHTTPLimit_OnlyOuterNamesMethod_ItsLimitsApply(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, "methods: {"+Unary+": {limits: [{rate: 2/h}]}}")
	handlerCount := 0
	inner := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { handlerCount++ }))
	outer := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(inner)
	for range 50 {
		postBody(outer, nil)
	}
	Equal(t, "handled requests", handlerCount, 2)
}

func TestHTTPLimitWithMethodInsideAdmit_PaysOnce(t *testing.T) {
	for _, limit := range []string{"rate: 12/h", "max_in_flight: 1"} {
		t.Run(limit, func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, "+limit+"}"))
			admittedCount := 0
			route := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(
				http.HandlerFunc(func(http.ResponseWriter, *http.Request) { admittedCount++ }))
			for range 12 {
				serveHTTPRequest(limiter, Unary, func(ctx context.Context) {
					grant := requireGrant(ctx, t, limiter, Unary, &message{})
					defer grant.Done(nil)
					route.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(grant.Context(), http.MethodGet, "/", nil))
				})
			}
			Equal(t, "admitted", admittedCount, 12)
		})
	}
}

func TestJobBetweenEntryPoints_CallPaysOnce(t *testing.T) {
	for _, limit := range []string{"rate: 12/h", "max_in_flight: 1"} {
		t.Run(limit, func(t *testing.T) {
			limiter := NewLimiter(t, interceptor.ServerConfig{}, "methods: {test.v1.Echo/Unary: {limits: [{name: calls, "+limit+"}]}}")
			inner, admittedCount := limiter.Unary(), 0
			for range 12 {
				_ = callTwice(limiter, inner, func(ctx context.Context, next func(context.Context) error) error {
					job := requireGrant(ctx, t, limiter.Server, "/jobs.Database/Session", &message{})
					defer job.Done(nil)
					return next(job.Context())
				}, func(context.Context) { admittedCount++ })
			}
			Equal(t, "admitted", admittedCount, 12)
		})
	}
}

func TestReloadLowersConcurrencyLimitBetweenEntryPoints_PermitIsAcquiredAgain(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		formatPolicy := func(maxInFlight int) string {
			return ServerLimits(fmt.Sprintf("{name: calls, max_in_flight: %d, across_replicas: %t}", maxInFlight, !isControl))
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, formatPolicy(2))
		defer requireGrant(alice, t, limiter.Server, Unary, &message{}).Done(nil)
		outer := requireGrant(alice, t, limiter.Server, Unary, &message{})
		defer outer.Done(nil)
		limiter.Reload(formatPolicy(1))
		inner, err := outer.Readmit(outer.Context(), Unary, &message{})
		if err == nil {
			inner.Done(nil)
			t.Error("the inner entry point admitted a second call under max_in_flight: 1, expected a refusal")
		}
	})
}

// The control has one stream interceptor, not two. The limit on calls defers the stream's opening.
func TestThreeEntryPoints_DeferredStream_OuterMiddlewareChargesUser(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user"), Cost: func(context.Context, string, any) int { return 1 }},
			ServerLimits(hourlyBudget+", {name: requests, rate: 100/s}"))
		info := &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true}
		handler := func(_ any, stream grpc.ServerStream) error { return stream.RecvMsg(&message{}) }
		if !isControl {
			inner := handler
			handler = func(_ any, stream grpc.ServerStream) error { return limiter.Stream()(nil, stream, info, inner) }
		}
		outer := requireGrant(alice, t, limiter, serverStream, &message{})
		defer outer.Done(nil)
		RequireNoError(t, limiter.Stream()(nil, requestStream{ctx: withUser(outer.Context(), "bob")}, info, handler))
		RequireNoError(t, interceptor.Charge(outer.Context(), "tokens", 100))
		Equal(t, "balance of the user", getBalance(t, limiter, "tokens", "user:bob"), 900)
		Equal(t, "balance of the address", getBalance(t, limiter, "tokens", aliceLabel), 1000)
	})
}

// In the control, the stream that charges is opened last.
func TestTwoStreamsInOneHTTPRequest_OneOverdraws_SendOfOtherSucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
		serveHTTPRequest(limiter, "", func(ctx context.Context) {
			runStream := func(handle func(grpc.ServerStream)) {
				info := &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true}
				_ = limiter.Stream()(nil, requestStream{ctx: ctx}, info, func(_ any, stream grpc.ServerStream) error {
					RequireNoError(t, stream.RecvMsg(&message{}))
					handle(stream)
					return nil
				})
			}
			runStream(func(first grpc.ServerStream) {
				runStream(func(second grpc.ServerStream) {
					charging, sending := first, second
					if isControl {
						charging, sending = second, first
					}
					RequireNoError(t, sending.SendMsg(&message{}))
					RequireNoError(t, interceptor.Charge(charging.Context(), "tokens", 1000))
					RequireNoError(t, interceptor.Charge(charging.Context(), "tokens", 1))
					Equal(t, "error of Send on the stream that has charged nothing", sending.SendMsg(&message{}), nil)
				})
			})
		})
	})
}

// The control's inner entry point admits the call.
func TestInnerEntryPointRefuses_KeyIsFoundOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		invocationCount := 0
		findKey := keyfunc.FromRequest("user", func(context.Context, any) string { invocationCount++; return "bob" })
		limiter := Build(t, interceptor.ServerConfig{Key: findKey}, ServerLimits("{name: all, rate: 10/s, key: global}")+
			"\nmethods: {test.v1.Echo/Unary: {limits: [{name: calls, rate: 1/h, burst: 1}]}}")
		if !isControl {
			requireGrant(alice, t, limiter, Unary, &message{}).Done(nil)
		}
		outer := requireGrant(alice, t, limiter, Other, &message{})
		defer outer.Done(nil)
		invocationCount = 0
		_, _ = outer.Readmit(outer.Context(), Unary, &message{})
		Equal(t, "invocations of the key function", invocationCount, 1)
	})
}

// The control omits the earlier RPC that meets only Unary().
func TestUnaryInsideStream_AfterPlainUnaryRPC_PaysOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 12/h}"))
		if !isControl {
			RequireNoError(t, limiter.Call(From("192.0.2.9"), Other))
		}
		// This is a grpc.UnknownServiceHandler that dispatches to a unary chain.
		dispatch := func(_ any, stream grpc.ServerStream) error { return limiter.Call(stream.Context(), Unary) }
		info, admittedCount := &grpc.StreamServerInfo{FullMethod: Unary, IsClientStream: true, IsServerStream: true}, 0
		for range 12 {
			if limiter.Stream()(nil, requestStream{ctx: alice}, info, dispatch) == nil {
				admittedCount++
			}
		}
		Equal(t, "admitted calls", admittedCount, 12)
	})
}

// The control uses Admit as the inner entry point.
func TestAdapterInsideUnary_OnlyLaterRPCsAreNested_TheyPayOnceFromTheSecond(t *testing.T) {
	for _, innerName := range []string{"connectlimit", "httplimit", "control_Admit"} {
		t.Run(innerName, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h, key: global}"))
				inner := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
				if innerName == "httplimit" {
					inner = httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
				}
				echo := &Echo{OnUnary: func(ctx context.Context, request *message) error {
					switch method, _ := grpc.Method(ctx); {
					case method != Unary:
					case innerName == "control_Admit":
						requireGrant(ctx, t, limiter, Unary, request).Done(nil)
					default:
						forwarded, response := httptest.NewRequestWithContext(ctx, http.MethodPost, Unary, strings.NewReader("{}")), httptest.NewRecorder()
						forwarded.Header.Set("Content-Type", "application/json")
						inner.ServeHTTP(response, forwarded)
						Equal(t, "status of the inner handler", response.Code, http.StatusOK)
					}
					return nil
				}}
				client := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.UnaryInterceptor(limiter.Unary()))))
				_, err := client.Other(t.Context(), &message{})
				RequireNoError(t, err)
				_, err = client.Unary(t.Context(), &message{}) // this one may pay twice
				RequireNoError(t, err)
				balanceBefore := getBalance(t, limiter, "calls", "")
				for range 10 {
					_, err = client.Unary(t.Context(), &message{})
					RequireNoError(t, err)
				}
				Equal(t, "tokens charged for 10 calls", balanceBefore-getBalance(t, limiter, "calls", ""), 10)
			})
		})
	}
}

func TestStreamInsideHTTPLimit_HandlerRemovesKeyHeader_ResponseChargesKey(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits("{name: out, rate: 1000/d, window: CALENDAR, unit: RESPONSE_BYTES}"))
		request := httptest.NewRequest(http.MethodGet, "/", nil)
		request.Header.Set("User", "bob")
		httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			var innerRequest any
			if isControl {
				innerRequest = &message{}
			}
			grant := requireGrant(r.Context(), t, limiter, Unary, innerRequest)
			defer grant.Done(nil)
			r.Header.Del("User")
			RequireNoError(t, grant.Sending(sizedMessage(100)))
		})).ServeHTTP(httptest.NewRecorder(), request)
		Equal(t, "balance of bob", getBalance(t, limiter, "out", "user:bob"), 900)
	})
}
