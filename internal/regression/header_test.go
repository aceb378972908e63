package regression_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestHTTPRefusalByBlockingOverrideThatEnds_HasRateLimitHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h}")+formatOverride("calls", "rate: 0/s", 30*time.Second))
		response := httptest.NewRecorder()
		httplimit.Middleware(limiter, httplimit.Config{})(http.NotFoundHandler()).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		if response.Header().Get("RateLimit") == "" {
			t.Errorf("status %d has no RateLimit header: %v", response.Code, response.Header())
		}
	})
}

// The control's handler returns without calling Refuse.
func TestHandlerPassesRefusedReadToRefuse_RateLimitHeaderHasOneItem(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 1/s, burst: 100, unit: BYTES, max_wait: 0s}"))
		requireGrant(alice, t, limiter, Unary, sizedMessage(100)).Done(nil)
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, err := io.ReadAll(r.Body); err != nil && !isControl {
				httplimit.Refuse(w, r, err)
			}
		}))
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", strings.NewReader("0123456789")))
		if items := response.Result().Header.Values("RateLimit"); len(items) != 1 {
			t.Errorf("status %d has the RateLimit items %q, expected one", response.Code, items)
		}
	})
}

// The control has a budget in shadow, which makes the middleware write its headers late.
func TestAdmitInsideHTTPLimitIsRefused_RateLimitHeaderHasOnlyRefusal(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: calls, rate: 10/h, burst: 10}"
		if isControl {
			limits += ", {name: tokens, rate: 1/s, unit: CUSTOM, shadow: true}"
		}
		config := interceptor.ServerConfig{Cost: func(_ context.Context, _ string, req any) int {
			size, _ := req.(sizedMessage)
			return int(size)
		}}
		limiter := Build(t, config, ServerLimits(limits))
		requireGrant(alice, t, limiter, Unary, sizedMessage(5)).Done(nil)
		handler := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, err := limiter.Admit(r.Context(), Unary, sizedMessage(8))
			httplimit.Refuse(w, r, err)
		}))
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		if items := response.Result().Header.Values("RateLimit"); len(items) != 1 || !strings.Contains(items[0], ";r=0;") {
			t.Errorf("status %d has the RateLimit items %q, expected one with r=0", response.Code, items)
		}
	})
}

// The control gives the outer limiter a budget in shadow.
func TestTwoHTTPLimiters_InnerRefusesWithoutRetryDelay_ResponseHasNoRateLimitHeader(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: edge, rate: 100/m}"
		if isControl {
			limits += ", {name: tokens, rate: 10/m, unit: CUSTOM, shadow: true}"
		}
		outer := Build(t, interceptor.ServerConfig{}, ServerLimits(limits))
		inner := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: user, rate: 0/s}"))
		recorder := httptest.NewRecorder()
		httplimit.Middleware(outer, httplimit.Config{})(httplimit.Middleware(inner, httplimit.Config{})(http.NotFoundHandler())).
			ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/", nil))
		Equal(t, "the status", recorder.Code, http.StatusTooManyRequests)
		Equal(t, "the RateLimit header", recorder.Header().Get("RateLimit"), "")
	})
}

// The control has no Retry-After.
func TestTwoHTTPLimiters_HandlerSetsRetryAfter_HeaderHasBothLimits(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		outer := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: edge, rate: 100/m}"))
		inner := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
		recorder := httptest.NewRecorder()
		httplimit.Middleware(outer, httplimit.Config{})(httplimit.Middleware(inner, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if !isControl {
				w.Header().Set("Retry-After", "5")
			}
			w.WriteHeader(http.StatusAccepted)
		}))).ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/", nil))
		Contains(t, strings.Join(recorder.Header().Values("RateLimit"), ", "), "edge", "tokens")
	})
}

// The control has no limit in shadow.
func TestHTTPHandlerPanics_ShadowLimitKeepsRateLimitHeader(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: calls, rate: 10/s}"
		if !isControl {
			limits += ", {name: trial, rate: 1MiB/s, unit: RESPONSE_BYTES, shadow: true}"
		}
		handler := httplimit.Middleware(Build(t, interceptor.ServerConfig{}, ServerLimits(limits)), httplimit.Config{})(
			http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("injected") }))
		response := httptest.NewRecorder()
		func() {
			defer func() { _ = recover(); response.WriteHeader(http.StatusInternalServerError) }()
			handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		}()
		Equal(t, "RateLimit", response.Header().Get("RateLimit"), `"calls";r=9;t=1`)
	})
}
