package interceptor

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
)

var errNeedsInterceptors = errors.New("grpclimit: this method has limits that ratelimit.Limiter cannot enforce: use Unary() and Stream()")

// Limit makes the Server a ratelimit.Limiter for go-grpc-middleware's server
// interceptors. Those drop a refusal's details, though its pushback survives.
// They pass no request and have no way to release a permit, so only limits on
// the rate of calls work through them; any other is an error. Use this in place
// of Unary and Stream, not beside them.
func (s *Server) Limit(ctx context.Context) error {
	method, _ := grpc.Method(ctx)
	s.nesting.recordEntry(ctx, method)
	options := admission.Options{Outer: s.nesting.recordOuter(s.limiter.FindOuterCall(ctx, method)), KeepsCall: s.reportRemaining}
	// It passes no context on, so it cannot take the call over from an outer entry point of the same method.
	if outer := options.Outer; outer != nil && outer.HasMethod(method) && !outer.IsReplaced() {
		options.Outer, options.Within = nil, outer
	}
	if s.limiter.FindMethod(method).NeedsInterceptors {
		if options.Within != nil {
			return nil
		}
		return errNeedsInterceptors
	}
	call, refusal, err := s.limiter.Admit(ctx, method, nil, options)
	if err != nil {
		return s.rejections.find(refusal, err, method, computeRetryWindow(ctx)).send(ctx)
	}
	if call != nil {
		if s.reportRemaining {
			newRemainingReport(ctx, method, ofInterceptor).finish(call, nil)
		}
		call.Finish(nil)
	}
	return nil
}
