package regression_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

func TestJobOverdrawsAnotherKey_FirstOverdraftOfStreamIsSent(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(`{name: tokens, unit: CUSTOM, rate: 100/h, key: "metadata:user"}`))
		stream := requireGrant(withUser(alice, "alice"), t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		defer stream.Done(nil)
		RequireNoError(t, stream.Received(&message{}))
		RequireNoError(t, stream.Sending(&message{}))
		job := requireGrant(withUser(stream.Context(), "bob"), t, limiter, Other, &message{})
		RequireNoError(t, interceptor.Charge(job.Context(), "tokens", 100))
		if !isControl {
			RequireNoError(t, interceptor.Charge(job.Context(), "tokens", 1))
		}
		job.Done(nil)
		RequireNoError(t, interceptor.Charge(stream.Context(), "tokens", 100))
		if err := stream.Sending(&message{}); err != nil {
			t.Errorf("Sending after the only charge to the stream's key: %v", err)
		}
	})
}

// The control passes a message as the job's request.
func TestJobWithHTTPRequestBetweenEntryPoints_PaysForItself(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, "methods: {jobs.Audit/Write: {limits: [{name: audit, rate: 2/h, burst: 2}]}}")
		inner := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var jobRequest any = r
			if isControl {
				jobRequest = &message{}
			}
			job, err := limiter.Admit(r.Context(), "/jobs.Audit/Write", jobRequest)
			if err != nil {
				httplimit.Refuse(w, r, err)
				return
			}
			defer job.Done(nil)
			inner.ServeHTTP(w, r.WithContext(job.Context()))
		}))
		admittedCount := 0
		for range 10 {
			if postJSON(handler).Code == http.StatusOK {
				admittedCount++
			}
		}
		if admittedCount != 2 {
			t.Errorf("%d of 10 jobs were admitted under 2/h, expected 2", admittedCount)
		}
	})
}

// formatJobAndCallLimits returns a policy with jobLimits on jobs.Mail/Send, and callLimits on Unary.
func formatJobAndCallLimits(jobLimits, callLimits string) string {
	return "methods: {jobs.Mail/Send: {limits: [" + jobLimits + "]}, test.v1.Echo/Unary: {limits: [" + callLimits + "]}}"
}

func TestReserveInJobAfterCallEnded_ShadowBudgetOfCallChangesNoResult(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		callLimits := "{name: calls, rate: 100/s}"
		if !isControl {
			callLimits += ", {name: tokens, rate: 1000/h, unit: CUSTOM, shadow: true}"
		}
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, formatJobAndCallLimits(hourlyBudget, callLimits))
		call := requireGrant(alice, t, limiter, Unary, &message{})
		job := requireGrant(context.WithoutCancel(call.Context()), t, limiter, "/jobs.Mail/Send", &message{})
		defer job.Done(nil)
		call.Done(nil)
		RequireNoError(t, interceptor.Reserve(job.Context(), "tokens", 10))
	})
}

func TestJobWithinJob_AnotherHTTPRequest_PaysForItself(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		newRequest := func() any {
			if isControl {
				return &message{}
			}
			return &http.Request{Method: http.MethodGet} // one that is to be sent
		}
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 3/h, burst: 3}"))
		outer := requireGrant(alice, t, limiter, "/jobs.Mail/Send", newRequest())
		defer outer.Done(nil)
		admittedCount := 0
		for range 10 {
			if job, err := limiter.Admit(outer.Context(), "/jobs.Mail/Send", newRequest()); err == nil {
				admittedCount++
				job.Done(nil)
			}
		}
		Equal(t, "admitted jobs", admittedCount, 2)
	})
}

func TestHTTPLimitInsideJobWithHTTPRequest_IsJob(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/h, burst: 10}"))
		var request any = &http.Request{Method: http.MethodGet} // one that is to be sent
		if isControl {
			request = &message{}
		}
		job := requireGrant(alice, t, limiter, "/jobs.Mail/Send", request)
		defer job.Done(nil)
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(discardBody))
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(job.Context(), http.MethodGet, "/other", nil))
		Equal(t, "balance", getBalance(t, limiter, "calls", aliceLabel), 8)
	})
}

// The control has no job between the two entry points.
func TestAdmitForSameCallInsideJob_ChargeCountsOncePerKey(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits(hourlyBudget))
		request := &message{}
		outer := requireGrant(alice, t, limiter, Unary, request)
		defer outer.Done(nil)
		ctx := withUser(outer.Context(), "bob")
		if !isControl {
			job := requireGrant(ctx, t, limiter, "/jobs.Mail/Send", &message{})
			defer job.Done(nil)
			ctx = job.Context()
		}
		inner := requireGrant(ctx, t, limiter, Unary, request)
		defer inner.Done(nil)
		RequireNoError(t, interceptor.Charge(inner.Context(), "tokens", 100))
		Equal(t, "balance of the user", getBalance(t, limiter, "tokens", "user:bob"), 900)
	})
}

func TestJobWithHTTPRequestBetweenTwoHTTPLimits_IsNotTakenOver(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true, Key: keyfunc.Metadata("user")},
			ServerLimits("{name: calls, rate: 10/h}")+"\nmethods: {"+"/jobs.Mail/Send"[1:]+": {limits: [{name: jobs, max_in_flight: 1, key: global}]}}")
		middleware := httplimit.Middleware(limiter, httplimit.Config{})
		inner := middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
		middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("User", "alice")
			var request any = r
			if isControl {
				request = &message{}
			}
			job := requireGrant(r.Context(), t, limiter, "/jobs.Mail/Send", request)
			defer job.Done(nil)
			inner.ServeHTTP(w, r.WithContext(job.Context()))
			if startAdmission(From("192.0.2.2"), limiter, "/jobs.Mail/Send").err == nil {
				t.Error("a second job was admitted under max_in_flight: 1 before the first was done")
			}
		})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
		Equal(t, "balance of the address", getBalance(t, limiter, "calls", aliceLabel), 10)
		Equal(t, "balance of the user", getBalance(t, limiter, "calls", "user:alice"), 8)
	})
}

// In the control, there is no httplimit around the Connect handler.
func TestHTTPLimitWithoutMethodInsideConnectHandler_IsJob(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h}, {name: running, max_in_flight: 5}"))
		limit := httplimit.Middleware(limiter, httplimit.Config{})
		subrequestHandler := limit(http.HandlerFunc(discardBody))
		handler := echoService{handle: func(ctx context.Context, _ *message) error {
			for range 3 {
				postJSON(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { subrequestHandler.ServeHTTP(w, r.WithContext(ctx)) }))
			}
			Equal(t, "free permits of 5 while the RPC runs", getBalance(t, limiter, "running", aliceLabel), 4)
			return nil
		}}.newConnectHandler(connectlimit.HandlerOption(limiter))
		if !isControl {
			handler = limit(handler)
		}
		Equal(t, "status", postJSON(handler).Code, http.StatusOK)
		Equal(t, "balance after one RPC and three subrequests", getBalance(t, limiter, "calls", aliceLabel), 96)
	})
}

func TestHTTPLimitWithoutMethodInsideJob_PaysForItself(t *testing.T) {
	for name, method := range map[string]string{"case": "", "control": "/jobs.Mail/Send"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h}"))
				job := requireGrant(alice, t, limiter, method, &message{})
				defer job.Done(nil)
				handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(discardBody))
				postJSON(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handler.ServeHTTP(w, r.WithContext(job.Context())) }))
				Equal(t, "balance after one job and one request", getBalance(t, limiter, "calls", aliceLabel), 98)
			})
		})
	}
}

func TestReserveRefusedInJobOfUnaryRPC_HandlerRunsOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: calls, rate: 100/s}"
		if isControl {
			limits += ", {name: trial, max_in_flight: 100, shadow: true}"
		}
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true},
			ServerLimits(limits)+"\nmethods: {jobs.Mail/Send: {limits: [{name: tokens, unit: CUSTOM, rate: 100/h}]}}")
		echo := &Echo{OnUnary: func(ctx context.Context, _ *message) error {
			job, err := limiter.Admit(ctx, "/jobs.Mail/Send", &message{})
			if err != nil {
				return err
			}
			defer job.Done(nil)
			if err := interceptor.Reserve(job.Context(), "tokens", 60); err != nil {
				return err
			}
			return interceptor.Charge(job.Context(), "tokens", 60)
		}}
		client := testv1.NewEchoClient(Connect(t, NewServer(echo, limiter.ServerOptions()...), grpc.WithDefaultServiceConfig(
			`{"methodConfig":[{"name":[{}],"retryPolicy":{"maxAttempts":4,"initialBackoff":"0.1s","maxBackoff":"1s","backoffMultiplier":2,"retryableStatusCodes":["RESOURCE_EXHAUSTED"]}}]}`)))
		_, err := client.Unary(t.Context(), &message{})
		RequireNoError(t, err)
		_, err = client.Unary(t.Context(), &message{})
		Refusal(t, err)
		Equal(t, "handler runs for the refused RPC", echo.Calls.Load()-1, 1)
	})
}

// The control is a GET.
func TestJobInsidePreflight_HostKey_ChargesHost(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, `methods: {jobs.Mail/Send: {limits: [{name: jobs, rate: 2/h, burst: 2, key: "metadata:host"}]}}`)
		admittedCount := 0
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if grant, err := limiter.Admit(r.Context(), "/jobs.Mail/Send", &message{}); err == nil {
				admittedCount++
				grant.Done(nil)
			}
		}))
		for i := range 10 {
			request := httptest.NewRequest(http.MethodGet, "http://tenant.example/", nil)
			request.RemoteAddr = fmt.Sprintf("192.0.2.%d:1000", i+1)
			if !isControl {
				request.Method = http.MethodOptions
				request.Header.Set("Origin", "https://app.example")
				request.Header.Set("Access-Control-Request-Method", http.MethodGet)
			}
			handler.ServeHTTP(httptest.NewRecorder(), request)
		}
		Equal(t, "admitted jobs", admittedCount, 2)
	})
}

func TestJobWithOutgoingHTTPRequest_ResponseBytesInDebt_IsRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: out, rate: 100/h, burst: 100, unit: RESPONSE_BYTES}"))
		admittedCount := 0
		for range 10 {
			var request any = &message{}
			if !isControl { // this request is never sent
				request, _ = http.NewRequest(http.MethodGet, "/item", nil)
			}
			grant, err := limiter.Admit(alice, "/jobs.Crawler/Fetch", request)
			if err != nil {
				continue
			}
			if grant.Sending(sizedMessage(1000)) == nil {
				admittedCount++
			}
			grant.Done(nil)
		}
		Equal(t, "admitted jobs", admittedCount, 1)
		Equal(t, "balance", getBalance(t, limiter, "out", aliceLabel), -900)
	})
}
