package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func get(handler http.Handler, path string) string {
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w.Body.String()
}

func TestTheSeriesThatTheDocsQueryExist(t *testing.T) {
	admin, api := start(t.Context(), "policy.yaml")
	Equal(t, "the HTTP API", get(api, "/"), "hello\n")
	WaitUntil(t, "a tenant is refused", func() bool { return strings.Contains(get(admin, "/limits"), ">refusing<") })
	Contains(t, get(admin, "/metrics"),
		`grpclimit_decisions_total{grpclimit_limit="per-tenant",grpclimit_limiter="api",grpclimit_outcome="refused",`, `rpc_method="shop.v1.Accounts/GetProfile"`,
		"grpclimit_calls_waiting{", "grpclimit_wait_duration_seconds_bucket{", "grpclimit_policy_stale{", "grpclimit_keys_overflowed_total{")
}
