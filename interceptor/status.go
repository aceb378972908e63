package interceptor

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// newFailureStatus is for the errors of an operation other than a refusal.
func newFailureStatus(err error) *status.Status {
	switch {
	case errors.Is(err, store.ErrUnavailable):
		return status.New(codes.Unavailable, err.Error())
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return status.FromContextError(err)
	}
	return status.New(codes.Internal, addPrefix(err).Error())
}

func newRefusalStatus(r admission.Refusal, method string) *status.Status {
	quota := r.Quota
	info := &errdetails.ErrorInfo{
		Domain:   errorDomain,
		Reason:   reasonRate,
		Metadata: map[string]string{"limit": quota.Limit.Name, "method": strings.ToValidUTF8(method, "?")},
	}
	size := quota.Bucket.Burst
	switch quota.Kind {
	case resolver.Adaptive:
		info.Reason = reasonOverloaded
	case resolver.InFlight, resolver.AcrossReplicas:
		size = quota.MaxInFlight
		info.Reason, info.Metadata["max_in_flight"] = reasonConcurrency, strconv.Itoa(size)
	default:
		info.Metadata["rate"], info.Metadata["burst"] = quota.Rate, strconv.Itoa(size)
	}
	if quota.Unit != grpclimitv1.Limit_CALLS {
		info.Metadata["unit"] = quota.Unit.String()
	}
	if window := quota.Kind.Window(); window != grpclimitv1.Limit_WINDOW_UNSPECIFIED {
		info.Metadata["window"] = window.String()
	}
	if calendar := quota.Bucket.Calendar; calendar != nil {
		info.Metadata["time_zone"] = calendar.ZoneName()
	}
	if r.CostSource == admission.FromHandler {
		info.Metadata["reserving"] = "true"
	}
	if r.Cost > 0 {
		info.Metadata["cost"] = strconv.FormatInt(r.Cost, 10)
	}
	if r.CostSource == admission.FromCostFunction {
		info.Metadata["cost_varies"] = "true"
	}
	details := []protoadapt.MessageV1{info, &errdetails.QuotaFailure{
		Violations: []*errdetails.QuotaFailure_Violation{{QuotaId: quota.Limit.Name, QuotaValue: int64(size)}},
	}}
	if r.Delay != admission.Never {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(r.Delay)})
	}
	st, err := status.New(codes.ResourceExhausted, describeRefusal(r)).WithDetails(details...)
	if err != nil {
		return status.Newf(codes.ResourceExhausted, "%s (details lost: %v)", describeRefusal(r), err)
	}
	return st
}

// describeRefusal names the limit and its rate.
func describeRefusal(r admission.Refusal) string {
	switch quota, name := r.Quota, r.Quota.Limit.Name; {
	case quota.Kind == resolver.Adaptive:
		return fmt.Sprintf("the server is overloaded (limit %q)", name)
	case quota.Kind.CountsPermits():
		return fmt.Sprintf("concurrency limit %q exceeded (%v)", name, quota)
	case r.Delay == admission.Never && !quota.Blocks():
		return fmt.Sprintf("the call costs more than rate limit %q can ever admit (%v)", name, quota)
	case quota.Unit != grpclimitv1.Limit_CALLS:
		return fmt.Sprintf("rate limit %q exceeded (%s: %v)", name, strings.ToLower(quota.Unit.String()), quota)
	default:
		return fmt.Sprintf("rate limit %q exceeded (%v)", name, quota)
	}
}
