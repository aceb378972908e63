// Package gateway is the recipe for grpc-gateway in front of a limited server.
// Copy it into your gateway.
package gateway

import (
	"context"
	"math"
	"net/http"
	"strconv"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"

	"github.com/grpclimit/grpclimit/interceptor"
)

// NewMux returns a gateway that forwards X-Api-Key, and adds Retry-After to the
// 429 that a refusal becomes.
func NewMux() *runtime.ServeMux {
	return runtime.NewServeMux(
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
			if strings.EqualFold(name, "X-Api-Key") {
				return name, true
			}
			return runtime.DefaultHeaderMatcher(name)
		}),
		runtime.WithErrorHandler(func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
			if refusal, ok := interceptor.AsRefusal(err); ok && refusal.RetryAfter > 0 {
				w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(refusal.RetryAfter.Seconds()))))
			}
			runtime.DefaultHTTPErrorHandler(ctx, mux, m, w, r, err)
		}),
	)
}
