package interceptor

import (
	"context"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// Reserve takes an estimate of n tokens from the call's CUSTOM limit of that name,
// given the handler's context, so that concurrent calls cannot overspend. [Charge]
// draws on it, and what is left goes back when the call ends, however it ends.
//
// If the tokens are not there it returns a refusal, for the handler to return. It
// also fails as Charge does, and may fail once the context has ended.
func Reserve(ctx context.Context, limitName string, n int) error {
	if method, refusal, err := admission.Reserve(ctx, limitName, n); err != nil {
		return lateRejections.find(refusal, err, method, noRetry)
	}
	return nil
}

// lateRejections are those of handlers, which know no limiter.
var lateRejections rejections

// Charge takes n tokens from the call's CUSTOM limit of that name, given the
// handler's context. It may leave debt, and works after the context is
// cancelled or the call has ended. It fails if n is negative, if no such limit covers the call, or if
// the store is out under on_store_error: DENY. None of these need fail the call.
// A limit that is unlimited, skipped or exempted takes nothing, and is no error.
func Charge(ctx context.Context, limitName string, n int) error {
	return addPrefix(admission.Charge(ctx, limitName, n))
}
