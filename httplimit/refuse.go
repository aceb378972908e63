package httplimit

import (
	"io"
	"net/http"
	"strconv"

	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/overhttp"
)

// Refuse answers as the middleware does when it refuses a request. A handler calls
// it with the error of [interceptor.Reserve].
func Refuse(w http.ResponseWriter, r *http.Request, err error) {
	header, values, code := w.Header(), make([]string, 4), http.StatusServiceUnavailable
	refusal, refused := interceptor.AsRefusal(err)
	if refused {
		// This replaces the items of an admission. A nil entry sends nothing, and is seen by isRefusal.
		code, header[stateHeader] = http.StatusTooManyRequests, nil
		delete(header, policyHeader)
		delete(header, "Retry-After")
	}
	if refusal.RetryAfter > 0 {
		a := allowance{terms{refusal.Limit, refusal.Unit, float64(refusal.Rate), refusal.Burst, refusal.MaxInFlight}, 0, refusal.RetryAfter}
		if refusal.Reason != "OVERLOADED" { // which has no quota
			a.addTo(header, values)
		}
		values[2] = strconv.FormatInt(overhttp.Seconds(a.reset), 10)
		header["Retry-After"] = values[2:3:3]
	}
	if answer := answererOf(r); answer != nil {
		answer(w, r, code, err)
		return
	}
	values[3] = "text/plain; charset=utf-8"
	header["Content-Type"] = values[3:]
	w.WriteHeader(code)
	// If these fail, the caller has gone.
	_, _ = io.WriteString(w, status.Convert(err).Message())
	_, _ = io.WriteString(w, "\n")
}
