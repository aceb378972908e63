package interceptor

import (
	"errors"
	"strconv"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/internal/notation"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	errorDomain = "grpclimit"
	pushbackKey = "grpc-retry-pushback-ms"

	reasonRate        = "RATE_LIMIT_EXCEEDED"
	reasonOverloaded  = "OVERLOADED"
	reasonConcurrency = "CONCURRENCY_LIMIT_EXCEEDED"
)

// Refusal is what a grpclimit server said when it refused a call. A [Client]
// gives one too, for its own limits, when a wait would pass MaxWait.
type Refusal struct {
	// Limit is the name of the limit, and Method the full method it refused.
	Limit, Method string
	// Reason is "RATE_LIMIT_EXCEEDED", "CONCURRENCY_LIMIT_EXCEEDED" or "OVERLOADED".
	Reason string
	// RetryAfter is how long to wait, with a random spread. It is zero if no wait can help.
	RetryAfter time.Duration
	// Rate is in tokens per second. It and Burst are zero for a concurrency
	// limit. A window's Burst is its count.
	Rate  rate.Limit
	Burst int
	// Window is unspecified for a token bucket.
	Window grpclimitv1.Limit_Window
	// Unit is what a token stands for.
	Unit grpclimitv1.Limit_Unit
	// MaxInFlight is the size of such a limit.
	MaxInFlight int

	// cost is the tokens that the call asked for, or 0 if the limit does not count calls.
	cost       int
	costVaries bool
	// reserving is set if the call's handler had begun, and asked for more than there was.
	reserving bool
}

// AsRefusal reports whether err is, or wraps, a refusal by grpclimit. gRPC's
// own ResourceExhausted errors, such as for a message that is too large, are not.
func AsRefusal(err error) (Refusal, bool) {
	if own, ok := err.(*rejection); ok { //nolint:errorlint // A wrapped one is read like any other.
		return own.refusal, own.refusal.Reason != ""
	}
	refusal := readDetails(statusOf(err))
	if refusal.Reason == "" {
		return Refusal{}, false
	}
	return refusal, true
}

// statusOf returns nil for an error that has no status.
func statusOf(err error) *status.Status {
	var carrier interface{ GRPCStatus() *status.Status }
	if !errors.As(err, &carrier) {
		return nil
	}
	return carrier.GRPCStatus()
}

// readDetails also reads the RetryInfo of other servers, which set no Reason.
func readDetails(st *status.Status) (refusal Refusal) {
	for _, detail := range st.Details() {
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			refusal.RetryAfter = max(detail.GetRetryDelay().AsDuration(), 0)
		case *errdetails.ErrorInfo:
			if detail.GetDomain() != errorDomain || st.Code() != codes.ResourceExhausted {
				continue
			}
			// A number that is missing or malformed reads as zero.
			facts := detail.GetMetadata()
			refusal.Reason, refusal.Limit, refusal.Method = detail.GetReason(), facts["limit"], facts["method"]
			refusal.Burst, _ = strconv.Atoi(facts["burst"])
			refusal.MaxInFlight, _ = strconv.Atoi(facts["max_in_flight"])
			refusal.Unit = grpclimitv1.Limit_Unit(grpclimitv1.Limit_Unit_value[facts["unit"]])
			refusal.Window = grpclimitv1.Limit_Window(grpclimitv1.Limit_Window_value[facts["window"]])
			refusal.costVaries, refusal.reserving = facts["cost_varies"] != "", facts["reserving"] != ""
			refusal.cost, _ = strconv.Atoi(facts["cost"])
			if written, err := notation.ParseRate(facts["rate"]); err == nil {
				refusal.Rate = written.PerSecond()
			}
		}
	}
	return refusal
}
