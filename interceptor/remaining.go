package interceptor

import (
	"context"
	"errors"
	"strconv"
	"sync"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// remainingReportKey keeps the reports of grants apart from those of interceptors, as each kind sends its own trailer.
type remainingReportKey struct{ isOfGrant bool }

// remainingReport gathers what a call has left in every limiter of its chain, so that the
// caller is told once, of the minimum.
type remainingReport struct {
	context.Context
	// outer is the report of the limiter before this one, or nil.
	outer  *remainingReport
	key    remainingReportKey
	method string

	mu      sync.Mutex
	minimum admission.Remaining
}

var ofInterceptor, ofGrant = remainingReportKey{false}, remainingReportKey{true}

func newRemainingReport(ctx context.Context, method string, key remainingReportKey) *remainingReport {
	outer, _ := ctx.Value(key).(*remainingReport)
	return &remainingReport{Context: ctx, outer: outer, key: key, method: method}
}

func (r *remainingReport) Value(key any) any {
	if key == r.key {
		return r
	}
	return r.Context.Value(key)
}

// add follows the handler, whose charges count. It returns the minimum over this limiter and the
// later ones. It passes that minimum to the outer report too, unless the outer report is for another method.
func (r *remainingReport) add(call *admission.Call) admission.Remaining {
	minimum := r.lower(call.FindLatestRemaining())
	if r.outer != nil && call.HasMethod(r.outer.method) {
		r.outer.lower(minimum)
	}
	return minimum
}

func (r *remainingReport) lower(to admission.Remaining) admission.Remaining {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.minimum = r.minimum.Min(to)
	return r.minimum
}

// finish is add for an interceptor, of which the outermost sets the trailer. After a refusal by a later
// limiter, the caller has nothing left to be told of.
func (r *remainingReport) finish(call *admission.Call, result error) {
	minimum := r.add(call)
	if _, refused := errors.AsType[*rejection](result); r.outer == nil && !refused && minimum.Quota != nil {
		setTrailer(r, newRemainingTrailer(minimum))
	}
}

func newRemainingTrailer(remaining admission.Remaining) metadata.MD {
	return metadata.MD{
		"grpclimit-limit":     {remaining.Quota.Limit.Name},
		"grpclimit-remaining": {strconv.Itoa(int(max(remaining.Tokens, 0)))},
		"grpclimit-reset-ms":  {strconv.FormatInt(ceilMilliseconds(remaining.FullIn()), 10)},
	}
}

// Trailer returns what the interceptors would send with a call's result, for an
// adapter on [Server.Admit]: a refusal's pushback, or what ReportRemaining reports.
// The grant is nil if Admit failed. Do not change the result, which may be nil.
func Trailer(grant *Grant, result error) metadata.MD {
	if r, isRejection := errors.AsType[*rejection](result); isRejection {
		return r.trailer
	}
	if grant == nil || grant.report == nil {
		return nil
	}
	if minimum := grant.report.add(grant.call); minimum.Quota != nil {
		return newRemainingTrailer(minimum)
	}
	return nil
}
