// Package httplimit puts net/http handlers under a gRPC limiter, so that both
// sides of a service share one policy, the same keys and the same budgets.
package httplimit

import (
	"net/http"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/overhttp"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Config configures [Middleware].
type Config struct {
	// Method returns the gRPC method whose limits and cost cover a request, such
	// as "/shop.v1.Accounts/Login". With a nil Method or an unknown name, the
	// server's limits apply. No name creates a bucket or a metric series.
	Method func(*http.Request) string
}

// Middleware answers a refused request with 429 and Retry-After, and gives the
// IETF RateLimit and RateLimit-Policy headers. A wait under max_wait ends with
// the request's context. A gRPC, gRPC-Web or Connect request is refused in its own protocol.
//
// The limiter's key, Tier and Cost functions see headers as metadata, the remote
// address and TLS state as the peer, and the *http.Request as the request. A
// request is one message, and so is its response. BYTES limits pace the reading of
// its body, and RESPONSE_BYTES limits the writing of the response's. A CORS
// preflight is not charged as a request: see [interceptor.Server.AdmitPreflight].
func Middleware(limiter *interceptor.Server, config Config) func(http.Handler) http.Handler {
	if limiter == nil {
		panic("httplimit: the limiter is nil")
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			method := ""
			if config.Method != nil {
				method = config.Method(r)
			}
			if isPreflight(r) {
				servePreflight(limiter, method, next, w, r)
			} else {
				serve(limiter, method, next, w, r)
			}
		})
	}
}

func newRequestContext(limiter *interceptor.Server, r *http.Request) *requestContext {
	return &requestContext{Context: overhttp.AsGRPC(r.Context(), r.RemoteAddr, r.TLS, r.Header), limiter: limiter, host: r.Host}
}

func serve(limiter *interceptor.Server, method string, next http.Handler, w http.ResponseWriter, outer *http.Request) {
	if earlier, ok := outer.Context().Value(limiterKey{limiter}).(*requestContext); ok {
		earlier.removeItems(w.Header())
	}
	ctx := newRequestContext(limiter, outer)
	grant, err := limiter.Admit(ctx, method, outer)
	if err != nil {
		Refuse(w, outer, err)
		return
	}
	r := outer.WithContext(grant.Context())
	defer func() {
		// net/http and outer middleware look for these on the request that they passed.
		outer.Pattern, outer.MultipartForm = r.Pattern, r.MultipartForm
		grant.Done(nil)
	}()
	// Content-Length is the caller's word, so bytes are charged as they are read.
	isBodyPaced := r.Body != nil && r.Body != http.NoBody && grant.Counts(grpclimitv1.Limit_BYTES)
	isResponsePaced := r.Method != http.MethodHead && grant.Counts(grpclimitv1.Limit_RESPONSE_BYTES)
	isResponseCounted := grant.Counts(grpclimitv1.Limit_RESPONSE_MESSAGES)
	isChargedLater := isResponsePaced || isResponseCounted || grant.Counts(grpclimitv1.Limit_CUSTOM)
	if !isBodyPaced && !isChargedLater && !mayBeRPC(r) { // the headers are known now, so the writer needs no wrapper
		ctx.setItems(w.Header(), reportRemaining(w.Header(), grant))
		next.ServeHTTP(w, r)
		return
	}
	late := &lateHeaders{ResponseWriter: w, request: r, grant: grant, paced: isResponsePaced, isCounted: !isResponseCounted}
	if isBodyPaced {
		r.Body = &pacedBody{r.Body, grant}
	}
	defer late.finish()
	next.ServeHTTP(late, r)
	if late.begin() && grant.Err() != nil {
		panic(http.ErrAbortHandler) // or the client would take half a body for the whole
	}
}

func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.Header.Get("Origin") != "" && r.Header.Get("Access-Control-Request-Method") != ""
}

// servePreflight lets no body in or out, so that a handler which ignores the
// method is of no use through it.
func servePreflight(limiter *interceptor.Server, method string, next http.Handler, w http.ResponseWriter, r *http.Request) {
	r = r.WithContext(r.Context())
	r.Body, r.ContentLength = http.NoBody, 0
	grant, err := limiter.AdmitPreflight(newRequestContext(limiter, r), method, r)
	if err != nil {
		Refuse(w, r, err)
		return
	}
	defer grant.Done(nil)
	next.ServeHTTP(headersOnly{w}, r.WithContext(grant.Context()))
}
