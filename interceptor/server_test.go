package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
)

const pushback = "grpc-retry-pushback-ms"

type (
	config  = interceptor.ServerConfig
	message = testv1.Message
)

var alice, bob = From("192.0.2.7"), From("192.0.2.8")

// serve returns a client of a real server that has these limits.
func serve(t *testing.T, limits string, echo *Echo, options ...grpc.DialOption) testv1.EchoClient {
	t.Helper()
	limiter := Build(t, config{}, ServerLimits(limits))
	return testv1.NewEchoClient(Connect(t, NewServer(echo, limiter.ServerOptions()...), options...))
}

func newRegistry(t *testing.T, c registry.Config) *registry.Registry {
	r, err := registry.New(c)
	RequireNoError(t, err)
	t.Cleanup(func() { r.Close() })
	return r
}

func unary(ctx context.Context, client testv1.EchoClient, options ...grpc.CallOption) error {
	_, err := client.Unary(ctx, &message{}, options...)
	return err
}

// drain reads a stream to its end, and returns its status.
func drain(stream grpc.ClientStream, err error) error {
	if err == nil {
		err = stream.CloseSend()
	}
	for err == nil {
		err = stream.RecvMsg(&message{})
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

type shape func(context.Context, testv1.EchoClient, ...grpc.CallOption) error

func forEachShape(t *testing.T, test func(*testing.T, shape)) {
	for name, call := range map[string]shape{
		"unary": unary,
		"client stream": func(ctx context.Context, c testv1.EchoClient, options ...grpc.CallOption) error {
			return drain(c.ClientStream(ctx, options...))
		},
		"server stream": func(ctx context.Context, c testv1.EchoClient, options ...grpc.CallOption) error {
			return drain(c.ServerStream(ctx, &message{}, options...))
		},
		"bidi": func(ctx context.Context, c testv1.EchoClient, options ...grpc.CallOption) error {
			return drain(c.Bidi(ctx, options...))
		},
	} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, call) }) })
	}
}

func TestEveryShapeGetsTheFullRefusal(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		echo, pacer := &Echo{}, newClient(t, interceptor.ClientConfig{Quota: registry.Quota{Rate: 100, Burst: 100}}, "")
		client := serve(t, "{name: tight, rate: 3/s, burst: 1}", echo, pacer.DialOptions()...)
		RequireNoError(t, call(t.Context(), client))

		var header, trailer metadata.MD
		err := call(t.Context(), client, grpc.Header(&header), grpc.Trailer(&trailer))
		retryDelay := RetryAfter(t, err, 333333334)
		Equal(t, "code", status.Code(err), codes.ResourceExhausted)
		Equal(t, "message", status.Convert(err).Message(), `rate limit "tight" exceeded (3/s, burst 1)`)
		Equal(t, "pushback", strings.Join(trailer[pushback], ","), strconv.FormatInt(retryDelay.Milliseconds(), 10))
		Equal(t, "headers", len(header), 0)
		Equal(t, "handlers that ran", echo.Calls.Load(), 1)
		refusal := Refusal(t, fmt.Errorf("wrapped: %w", err))
		Contains(t, fmt.Sprintf("%+v", refusal), "Limit:tight Method:/test.v1.Echo/", "Reason:RATE_LIMIT_EXCEEDED", "Rate:3 Burst:1")
		quota, _ := status.Convert(err).Details()[1].(*errdetails.QuotaFailure)
		Equal(t, "quota", quota.GetViolations()[0].GetQuotaId(), "tight")

		time.Sleep(retryDelay)
		RequireNoError(t, call(t.Context(), client))
	})
}

func TestRetryDelaysAreSpreadAndNeverShort(t *testing.T) {
	for _, wait := range []time.Duration{time.Microsecond, 2400 * time.Microsecond, 64 * time.Millisecond, 2400 * time.Millisecond, 90 * 24 * time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			l, retryDelays := NewLimiter(t, config{}, ServerLimits("{rate: 1/"+wait.String()+"}")), map[time.Duration]bool{}
			l.Expect(alice, 1, 1)
			for range 500 {
				retryDelays[RetryAfter(t, l.Call(alice, Unary), wait)] = true
			}
			if wait > 50*time.Millisecond && len(retryDelays) < 7 {
				t.Errorf("only %d different retry delays for a wait of %v", len(retryDelays), wait)
			}
		})
	}
}

func TestAStockClientObeysThePushback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts []string
		count := grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			attempts = append(attempts, strings.Join(metadata.ValueFromIncomingContext(ctx, "grpc-previous-rpc-attempts"), ""))
			return next(ctx, req)
		})
		// Two pushback values, one from each limiter, would cancel the retry.
		outer := Build(t, config{PerClient: registry.Quota{Rate: 5, Burst: 1}}, "")
		inner := Build(t, config{Global: registry.Quota{Rate: 5, Burst: 1}}, "")
		server := NewServer(&Echo{}, count, grpc.ChainUnaryInterceptor(outer.Unary(), inner.Unary()))
		client := testv1.NewEchoClient(Connect(t, server, grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
			"maxAttempts": 5, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`)))
		start := time.Now()
		RequireNoError(t, unary(t.Context(), client))
		RequireNoError(t, unary(t.Context(), client))
		Equal(t, "earlier attempts", strings.Join(attempts, ","), ",,1")
		if took := time.Since(start); took < 200*time.Millisecond || took > 251*time.Millisecond {
			t.Errorf("the retry came after %v", took)
		}
	})
}

func TestHealthChecksAreExempt(t *testing.T) {
	server := NewServer(&Echo{}, Build(t, config{}, ServerLimits("{rate: 1/h}")).ServerOptions()...)
	healthv1.RegisterHealthServer(server, health.NewServer())
	conn := Connect(t, server)
	RequireNoError(t, unary(t.Context(), testv1.NewEchoClient(conn)))
	for range 50 {
		_, err := healthv1.NewHealthClient(conn).Check(t.Context(), &healthv1.HealthCheckRequest{})
		RequireNoError(t, err)
	}
	watch, err := healthv1.NewHealthClient(conn).Watch(t.Context(), &healthv1.HealthCheckRequest{})
	RequireNoError(t, err)
	_, err = watch.Recv()
	RequireNoError(t, err)
	Refusal(t, unary(t.Context(), testv1.NewEchoClient(conn)))
}

func TestAnnotationsAreEnforced(t *testing.T) {
	l := NewLimiter(t, config{Services: []string{"test.v1.Annotated"}}, "")
	Equal(t, "tight", l.Passes(alice, testv1.Annotated_Tight_FullMethodName, 5), 2)
	Equal(t, "tight, named with no slash", l.Passes(alice, testv1.Annotated_Tight_FullMethodName[1:], 5), 0)
	Equal(t, "costly", l.Passes(alice, testv1.Annotated_Costly_FullMethodName, 5), 1)
	Equal(t, "plain", l.Passes(alice, testv1.Annotated_Plain_FullMethodName, 5), 3)
	Equal(t, "exempt", l.Passes(alice, testv1.Annotated_Exempt_FullMethodName, 5), 5)
	Equal(t, "another client", l.Passes(bob, testv1.Annotated_Plain_FullMethodName, 11), 10)
}

func TestAddressesAsKeys(t *testing.T) {
	store := newRegistry(t, registry.Config{})
	l := NewLimiter(t, config{Store: store}, ServerLimits("{rate: 3/h}"))
	passes := func(format string, n int) (passed int) {
		for i := range n {
			passed += l.Passes(From(fmt.Sprintf(format, i+1)), Unary, 1)
		}
		return passed
	}
	Equal(t, "from 12 ports", passes("192.0.2.7:%d", 12), 3)
	Equal(t, "entries", store.Len(), 1)
	Equal(t, "from one /64", passes("2001:db8:0:1::%d", 100), 3)
	Equal(t, "from many", passes("2001:db8:%d::1", 100), 100)
}

func TestAMissingKeyFallsBackToTheAddress(t *testing.T) {
	events := &Events{}
	l := NewLimiter(t, config{Key: keyfunc.Metadata("x-api-key"), Observers: []interceptor.Observer{events}}, ServerLimits("{rate: 2/h}"))
	l.Expect(From("192.0.2.9", "x-api-key", "192.0.2.7"), 5, 2)
	l.Expect(alice, 5, 2)
	l.Expect(bob, 5, 2)
	missing := events.With(interceptor.KeyMissing)
	Equal(t, "reports", len(missing), 10)
	Equal(t, "report", fmt.Sprintln(missing[0].Outcome, missing[0].Limit, missing[0].Method, missing[0].Key), "key_missing server test.v1.Echo/Unary ip:192.0.2.7\n")
}

func TestFieldAndNamedKeys(t *testing.T) {
	user := keyfunc.FromRequest("user", func(_ context.Context, req any) string { return req.(*message).GetText() })
	for _, key := range []string{"field:account.email", "field:account.id", "field:data", "user"} {
		l := NewLimiter(t, config{Keys: map[string]keyfunc.Func{"user": user}}, ServerLimits("{rate: 1/h, key: '"+key+"'}"))
		call := func(ctx context.Context, id int64) error {
			text := strconv.FormatInt(id, 10)
			return l.Handle(ctx, Unary, &message{Text: text, Data: []byte(text), Account: &testv1.Account{Email: text, Id: id}}, func(context.Context) {})
		}
		RequireNoError(t, call(alice, 1))
		RequireNoError(t, call(alice, 2))
		Refusal(t, call(bob, 1))
		l.Expect(alice, 2, 1) // with no such field, by address
		l.Expect(bob, 2, 1)
	}
}

func TestUnknownMethodsShareOneBudget(t *testing.T) {
	l, passed := NewLimiter(t, config{}, ServerLimits("{rate: 2/h, per_method: true}")), 0
	for i := range 1000 {
		passed += l.Passes(alice, "/made.Up/\xff"+strconv.Itoa(i), 1)
	}
	Equal(t, "unknown methods", passed, 2)
	Equal(t, "a known one", l.Passes(alice, Unary, 3), 2)
	Equal(t, "another", l.Passes(alice, Other, 3), 2)
	Equal(t, "the name that is sent back", len(Refusal(t, l.Call(alice, strings.Repeat("/", 1<<20))).Method), 256)
}

func TestAsAMiddlewareLimiter(t *testing.T) {
	limiter := Build(t, config{}, ServerLimits("{rate: 1/h}"))
	client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, grpc.UnaryInterceptor(ratelimit.UnaryServerInterceptor(limiter)))))
	RequireNoError(t, unary(t.Context(), client))
	var trailer metadata.MD
	Equal(t, "code", status.Code(unary(t.Context(), client, grpc.Trailer(&trailer))), codes.ResourceExhausted)
	Equal(t, "pushback values", len(trailer[pushback]), 1)

	RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{max_in_flight: 1}"))))
	RequireErrorContains(t, unary(t.Context(), client), "cannot enforce")
}

func TestACallThatMeetsOneLimiterTwicePaysOnce(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		limiter := Build(t, config{}, ServerLimits("{rate: 2/h}"))
		server := grpc.NewServer(append(limiter.ServerOptions(), limiter.ServerOptions()...)...)
		registrar, err := limiter.Registrar(server)
		RequireNoError(t, err)
		testv1.RegisterEchoServer(registrar, &Echo{})
		client := testv1.NewEchoClient(Connect(t, server))
		RequireNoError(t, call(t.Context(), client))
		RequireNoError(t, call(t.Context(), client))
		Refusal(t, call(t.Context(), client))
	})
}

func TestRegistrarRefusesBeforeTheRequestIsRead(t *testing.T) {
	limiter, intercepted := Build(t, config{}, ServerLimits("{rate: 1/h}")), 0
	server := grpc.NewServer(grpc.MaxRecvMsgSize(100), grpc.UnaryInterceptor(
		func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			intercepted++
			return next(ctx, req)
		}))
	registrar, err := limiter.Registrar(server)
	RequireNoError(t, err)
	testv1.RegisterEchoServer(registrar, &Echo{})
	client := testv1.NewEchoClient(Connect(t, server))
	RequireNoError(t, unary(t.Context(), client))
	// Reading this request would fail with gRPC's own error.
	var trailer metadata.MD
	_, err = client.Unary(t.Context(), &message{Data: make([]byte, 1<<20)}, grpc.Trailer(&trailer))
	Refusal(t, err)
	Equal(t, "pushback values", len(trailer[pushback]), 1)
	Equal(t, "intercepted", intercepted, 1)

	for _, limit := range []string{"{rate: 1/s, key: 'field:text'}", "{rate: 1/s, unit: BYTES}"} {
		RequireErrorContains(t, limiter.Update(Policy(t, ServerLimits(limit))), "needs the request")
		_, err = Build(t, config{}, ServerLimits(limit)).Registrar(server)
		RequireErrorContains(t, err, "needs the request", "second limiter")
	}
	RequireNoError(t, limiter.Update(Policy(t, "methods: {test.v1.Echo/Bidi: {limits: {rate: 1/s, unit: BYTES}}}")))
}

func TestRegistrarNeverSkipsALimitThatNeedsTheRequest(t *testing.T) {
	server, undescribed := grpc.NewServer(), testv1.Echo_ServiceDesc
	undescribed.ServiceName = "hand.Written"
	registrar, err := Build(t, config{AllowUnknownNames: true}, "services: {hand.Written: {limits: {rate: 1/h, unit: BYTES}}}").Registrar(server)
	RequireNoError(t, err)
	registrar.RegisterService(&undescribed, &Echo{})
	RequireErrorContains(t, Connect(t, server).Invoke(t.Context(), "/hand.Written/Unary", &message{}, &message{}), "needs the request")
}

func TestReportRemaining(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		limiter := Build(t, config{ReportRemaining: true}, ServerLimits("{name: a, rate: 60/m}, {name: b, rate: 5/10s}, {name: c, rate: 2/s, key: global}"))
		var trailer metadata.MD
		RequireNoError(t, call(t.Context(), testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, limiter.ServerOptions()...))), grpc.Trailer(&trailer)))
		Contains(t, fmt.Sprint(map[string][]string(trailer)), "grpclimit-limit:[b]", "grpclimit-remaining:[4]", "grpclimit-reset-ms:[2000]")
	})
}

func TestConfigurationErrors(t *testing.T) {
	for expected, c := range map[string]config{
		"Key: keyfunc": {Key: keyfunc.Metadata("")},
		"is built in":  {Keys: map[string]keyfunc.Func{"ip": keyfunc.PeerIP()}},
		`Keys["a"]`:    {Keys: map[string]keyfunc.Func{"a": {}}},
		"Observers":    {Observers: []interceptor.Observer{nil}},
		"set Tier":     {Policy: Policy(t, ServerLimits("{rate: 1/s, tiers: {pro: {rate: 2/s}}}"))},
		`no key has the label "?:#822b33ad87c148a0"; their labels start "ip:"`: {Policy: Policy(t, ServerLimits("{rate: 1/s, overrides: {'tenant:acme': {rate: 2/s}}}"))},
		"not one IP": {Policy: Policy(t, ServerLimits("{rate: 1/s, overrides: {'ip:10.0.0/8': {rate: 2/s}}}"))},
	} {
		c.IgnoreAnnotations = true
		_, err := interceptor.NewServer(c)
		RequireErrorContains(t, err, "grpclimit: ", expected)
	}
}

func TestNoGoroutineOutlivesClose(t *testing.T) {
	before := runtime.NumGoroutine()
	for i := range 101 {
		l := NewLimiter(t, config{}, ServerLimits("{rate: 1/h}"))
		l.Expect(alice, 1, 1)
		for reloads := 0; i == 100 && reloads < 100; reloads++ {
			l.Reload(ServerLimits("{rate: 2/h}"))
		}
		RequireNoError(t, l.Close())
		RequireNoError(t, l.Close())
	}
	WaitUntil(t, "the goroutines are gone", func() bool { return runtime.NumGoroutine() <= before })
}

func TestAnAdmittedCallDoesNotAllocate(t *testing.T) {
	const huge = "rate: 1e9/s"
	for _, limits := range []string{
		"{" + huge + "}",
		"{" + huge + ", key: 'metadata:k'}",
		"{" + huge + ", key: 'field:account.email'}",
		"{" + huge + ", unit: BYTES}",
		"{max_in_flight: 5}",
		"{" + huge + ", tiers: {a: {" + huge + "}}, overrides: {'ip:1.1.1.1': {" + huge + "}}}",
		"{name: a, " + huge + ", key: 'metadata:k'}, {name: b, " + huge + ", key: 'metadata:k'}, {name: c, " + huge + ", key: global}",
	} {
		observers := []interceptor.Observer{interceptor.ObserverFunc(func(interceptor.Event) {})}
		intercept := Build(t, config{Tier: func(context.Context) string { return "a" }, Observers: observers}, ServerLimits(limits)).Unary()
		ctx, req, info := From("192.0.2.7", "k", "v"), &message{Account: &testv1.Account{Email: "a"}}, &grpc.UnaryServerInfo{FullMethod: Unary}
		t.Run(limits, func(t *testing.T) {
			Allocations(t, 0, func() {
				_, err := intercept(ctx, req, info, func(context.Context, any) (any, error) { return req, nil })
				RequireNoError(t, err)
			})
		})
	}
}
