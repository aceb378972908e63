package regression_test

// A caller is told of the least that it has left, after all charges.

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

func TestMiddlewareChargesAfterInnerEntryPoint_TrailerCountsCharge(t *testing.T) {
	for _, hasInner := range []bool{false, true} {
		t.Run(fmt.Sprint("hasInner=", hasInner), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{ReportRemaining: true}, ServerLimits(hourlyBudget))
				chain := []grpc.UnaryServerInterceptor{func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					reply, _ := next(ctx, req)
					return reply, interceptor.Charge(ctx, "tokens", 1000)
				}}
				if hasInner {
					chain = append(chain, limiter.Unary())
				}
				server := grpc.NewServer(grpc.ChainUnaryInterceptor(chain...))
				registrar, err := limiter.Registrar(server)
				RequireNoError(t, err)
				testv1.RegisterEchoServer(registrar, &Echo{})
				var trailer metadata.MD
				_, err = testv1.NewEchoClient(Connect(t, server)).Unary(t.Context(), &message{}, grpc.Trailer(&trailer))
				RequireNoError(t, err)
				Equal(t, "grpclimit-remaining", fmt.Sprint(trailer.Get("grpclimit-remaining")), "[0]")
			})
		})
	}
}

func TestTwoLimitersOnConnect_TrailerHasMinimum(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := interceptor.ServerConfig{ReportRemaining: true}
		edge, plans := Build(t, config, ServerLimits("{name: edge, rate: 1000/h}")), Build(t, config, ServerLimits("{name: plan, rate: 2/h}"))
		var trailer metadata.MD
		client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, grpc.ChainUnaryInterceptor(edge.Unary(), plans.Unary()))))
		_, err := client.Unary(t.Context(), &message{}, grpc.Trailer(&trailer))
		RequireNoError(t, err)
		Equal(t, "remaining on gRPC", fmt.Sprint(trailer.Get("grpclimit-remaining")), "[1]")

		recorder := postJSON(echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(edge), connectlimit.HandlerOption(plans)))
		Equal(t, "remaining on Connect", fmt.Sprint(recorder.Header().Values("Trailer-Grpclimit-Remaining")), "[1]")
	})
}

func findRemainingTokens(grant *interceptor.Grant) string {
	for balance := range grant.Remaining() {
		return fmt.Sprint(balance.Limit, "=", int(balance.Tokens))
	}
	return "none"
}

func TestShadowBudgetWithFieldKey_KeepsRemainingOfEnforcedBudget(t *testing.T) {
	for _, hasShadow := range []bool{false, true} {
		t.Run(fmt.Sprint("hasShadow=", hasShadow), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				policy := ServerLimits(hourlyBudget)
				if hasShadow {
					policy += "\nmethods: {" + serverStream[1:] + `: {limits: [{name: tokens, rate: 1000/d, unit: CUSTOM, key: "field:text", shadow: true}]}}`
				}
				grant := requireGrant(alice, t, Build(t, interceptor.ServerConfig{}, policy), serverStream, nil)
				defer grant.Done(nil)
				RequireNoError(t, interceptor.Reserve(grant.Context(), "tokens", 900)) // an interceptor, before the request is read
				RequireNoError(t, grant.Received(&message{Text: "acme"}))
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 800))
				Equal(t, "remaining", findRemainingTokens(grant), "tokens=200")
			})
		})
	}
}

func TestHTTPLimitAroundGRPCServer_ReportRemaining_SendsTrailers(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		t.Run(fmt.Sprint("nested=", isNested), func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{ReportRemaining: true}, ServerLimits("{name: calls, rate: 10/h}"))
			server := NewServer(&Echo{}, limiter.ServerOptions()...)
			defer server.Stop()
			var handler http.Handler = server
			if isNested {
				handler = httplimit.Middleware(limiter, httplimit.Config{})(handler)
			}
			client := connect.NewClient[message, message](handlerTransport{handler}, "http://test"+Unary, connect.WithGRPC())
			response, err := client.CallUnary(t.Context(), connect.NewRequest(&message{}))
			RequireNoError(t, err)
			t.Logf("RateLimit header: %q", response.Header().Values("Ratelimit"))
			Equal(t, "grpclimit-remaining", response.Trailer().Get("grpclimit-remaining"), "9")
		})
	}
}

func TestNestedHTTPLimit_MiddlewareSetsTier_HeaderHasOnlyInnerQuota(t *testing.T) {
	for _, shadowLimit := range []string{"", ", {name: trial, rate: 5/h, unit: CUSTOM, shadow: true}"} {
		t.Run(fmt.Sprint("shadow=", shadowLimit != ""), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{Tier: findTier, Key: keyfunc.Metadata("user")},
					ServerLimits("{name: calls, rate: 2/h, tiers: {pro: {rate: 100/h}}}"+shadowLimit))
				limit := httplimit.Middleware(limiter, httplimit.Config{})
				route := limit(http.HandlerFunc(discardBody))
				response := postBody(limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					r.Header.Set("User", "bob")
					route.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), tierKey{}, "pro")))
				})), nil)
				Equal(t, "RateLimit", strings.Join(response.Header().Values("Ratelimit"), ", "), `"calls";r=99;t=36`)
			})
		})
	}
}

func TestReserveAboveBurstInHTTPHandler_RefusalHasNoRateLimitHeader(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 100/h, unit: CUSTOM}"))
	response := postBody(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		httplimit.Refuse(w, r, interceptor.Reserve(r.Context(), "tokens", 101))
	})), nil)
	Equal(t, "status", response.Code, http.StatusTooManyRequests)
	Equal(t, "RateLimit", response.Header().Get("Ratelimit"), "")
}

func TestNestedHTTPLimit_ShadowBudget_KeepsRateLimitHeader(t *testing.T) {
	var headers []string
	for _, shadowLimit := range []string{"", ", {name: trial, rate: 1000/d, unit: CUSTOM, shadow: true}"} {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/h}"+shadowLimit)+
			"\nmethods: {"+Unary[1:]+": {skip: [calls], limits: [{name: route, rate: 100/h}]}}")
		inner := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(http.HandlerFunc(discardBody))
		recorder := postBody(httplimit.Middleware(limiter, httplimit.Config{})(inner), http.NoBody)
		headers = append(headers, fmt.Sprint(recorder.Header().Values("RateLimit")))
		Equal(t, "balance of calls", getBalance(t, limiter, "calls", aliceLabel), 10)
	}
	Equal(t, "RateLimit without the shadow limit", headers[0], headers[1])
}

func TestCancelledMessage_RemainingOmitsMessageLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h}, {name: messages, unit: MESSAGES, rate: 1/h}"))
		ctx, cancel := context.WithCancel(alice)
		grant := requireGrant(ctx, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		defer grant.Done(nil)
		RequireNoError(t, grant.Received(&message{}))
		startTimed(func() error { return grant.Received(&message{}) })
		cancel()
		synctest.Wait()
		for balance := range grant.Remaining() {
			Equal(t, "limit in Remaining", balance.Limit, "calls")
		}
	})
}

// The control charges with the handler's context.
func TestHTTPHandlerChargesThroughJob_RateLimitHeaderCountsCharge(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
		response := postJSON(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			job := requireGrant(r.Context(), t, limiter, "/jobs.Mail/Send", &message{})
			defer job.Done(nil)
			ctx := job.Context()
			if isControl {
				ctx = r.Context()
			}
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 900))
		})))
		if header := response.Header().Get("RateLimit"); !strings.Contains(header, ";r=100;") {
			t.Errorf("RateLimit is %q, expected r=100", header)
		}
	})
}

// The control reads the request first.
func TestServerStreamSendsFirst_RemainingIsThatOfRequestKey(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{},
			`methods: {test.v1.Echo/ServerStream: {limits: [{name: calls, rate: 10/h, burst: 10, key: "field:text"}]}}`)
		limiter.Passes(alice, serverStream, 9) // with no text, these count under the address
		grant := requireGrant(alice, t, limiter.Server, serverStream, nil)
		defer grant.Done(nil)
		if !isControl {
			RequireNoError(t, grant.Sending(&message{}))
		}
		RequireNoError(t, grant.Received(&message{Text: "account"}))
		for balance := range grant.Remaining() {
			Equal(t, "remaining tokens", int(balance.Tokens), 9)
		}
	})
}

// serveWithBudget returns the r parameter of the RateLimit header, and the balance afterwards.
func serveWithBudget(t *testing.T, handle func(call, job context.Context)) (reported, balance string) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
	response := postJSON(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		job := requireGrant(r.Context(), t, limiter, "/jobs.Model/Generate", &message{})
		defer job.Done(nil)
		handle(r.Context(), job.Context())
	})))
	return strings.Split(response.Header().Get("RateLimit"), ";")[1], fmt.Sprint("r=", getBalance(t, limiter, "tokens", aliceLabel))
}

func TestJobChargesZero_RateLimitHeaderKeepsChargeOfHandler(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		reported, balance := serveWithBudget(t, func(call, job context.Context) {
			RequireNoError(t, interceptor.Charge(call, "tokens", 300))
			if !isControl {
				RequireNoError(t, interceptor.Charge(job, "tokens", 0))
			}
		})
		Equal(t, "RateLimit header", reported, balance)
	})
}

func TestJobChargesItsReservation_RateLimitHeaderKeepsChargeOfHandler(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		reported, balance := serveWithBudget(t, func(call, job context.Context) {
			if !isControl {
				RequireNoError(t, interceptor.Reserve(job, "tokens", 100))
			}
			RequireNoError(t, interceptor.Charge(call, "tokens", 300))
			RequireNoError(t, interceptor.Charge(job, "tokens", 100))
		})
		Equal(t, "RateLimit header", reported, balance)
	})
}

// The control admits the jobs outside any call.
func TestJobsWithinOneCall_TrailerHasBalanceOfItsOwnJob(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{ReportRemaining: true}, "methods: {test.v1.Echo/Unary: {limits: [{name: calls, rate: 10/m}]}}")
		ctx := alice
		if !isControl {
			connection := requireGrant(alice, t, limiter, bidiMethod, nil)
			defer connection.Done(nil)
			ctx = connection.Context()
		}
		getRemaining := func() string {
			job := requireGrant(ctx, t, limiter, Unary, &message{})
			defer job.Done(nil)
			return interceptor.Trailer(job, nil).Get("grpclimit-remaining")[0]
		}
		for range 10 {
			getRemaining()
		}
		advanceClock(time.Hour)
		Equal(t, "grpclimit-remaining after the bucket has refilled", getRemaining(), "9")
	})
}

// The control leaves out the request of the first method.
func TestBatchInsideHTTPLimit_ConnectTrailerNamesLimitOfItsOwnMethod(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{ReportRemaining: true},
			"methods: {test.v1.Echo/Unary: {limits: [{name: unary, rate: 100/m}]}, test.v1.Echo/Other: {limits: [{name: other, rate: 2/m}]}}")
		mux := http.NewServeMux()
		for _, method := range []string{Unary, Other} {
			mux.Handle(method, connect.NewUnaryHandlerSimple(method, echoService{handle: doNothing}.Unary, connectlimit.HandlerOption(limiter)))
		}
		var limitName string
		batch := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			methods := []string{Other, Unary}
			if isControl {
				methods = methods[1:]
			}
			for _, method := range methods {
				request, recorder := httptest.NewRequestWithContext(r.Context(), http.MethodPost, method, strings.NewReader("{}")), httptest.NewRecorder()
				request.Header.Set("Content-Type", "application/json")
				mux.ServeHTTP(recorder, request)
				limitName = recorder.Header().Get("Trailer-Grpclimit-Limit")
			}
		}))
		batch.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/batch", nil))
		Equal(t, "grpclimit-limit of the Unary call", limitName, "unary")
	})
}

// The control reserves nothing.
func TestMiddlewareReservesAndRetries_RemainingCountsEarlierPass(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
		inner := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			RequireNoError(t, interceptor.Charge(r.Context(), "tokens", 200))
		}))
		response := postJSON(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !isControl {
				RequireNoError(t, interceptor.Reserve(r.Context(), "tokens", 900))
			}
			inner.ServeHTTP(httptest.NewRecorder(), r)
			inner.ServeHTTP(httptest.NewRecorder(), r)
			inner.ServeHTTP(w, r)
		})))
		Equal(t, "balance", getBalance(t, limiter, "tokens", aliceLabel), 400)
		Contains(t, response.Header().Get("RateLimit"), "r=400;")
	})
}

// The control reserves nothing.
func TestMiddlewareReservesThenSetsUnlimitedTier_HeaderOmitsOuterQuota(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		config := interceptor.ServerConfig{Tier: func(ctx context.Context) string {
			tier, _ := ctx.Value(userTierKey{}).(string)
			return tier
		}}
		limiter := Build(t, config, ServerLimits("{name: tokens, unit: CUSTOM, rate: 100/h, tiers: {staff: {rate: unlimited}}}"))
		inner := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			RequireNoError(t, interceptor.Charge(r.Context(), "tokens", 500))
		}))
		response := postJSON(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !isControl {
				RequireNoError(t, interceptor.Reserve(r.Context(), "tokens", 100))
			}
			inner.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userTierKey{}, "staff")))
		})))
		Equal(t, "RateLimit", response.Header().Get("RateLimit"), "")
		Equal(t, "RateLimit-Policy", response.Header().Get("RateLimit-Policy"), "")
	})
}
