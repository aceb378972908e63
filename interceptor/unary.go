package interceptor

import (
	"context"
	"errors"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// Unary returns the interceptor for unary calls. Put a limiter that is keyed by
// address before authentication, and one that is keyed by identity after it.
func (s *Server) Unary() grpc.UnaryServerInterceptor {
	s.nesting.addUnaryEntryPoint()
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return s.serveUnary(ctx, info.FullMethod, req, handler)
	}
}

func (s *Server) serveUnary(ctx context.Context, method string, req any, handler grpc.UnaryHandler) (any, error) {
	var options admission.Options
	if flags := s.nesting.flags.Load(); flags != 0 {
		options.Outer = s.nesting.recordOuter(s.limiter.FindOuterCall(ctx, method))
		options.KeepsCall = flags&(mayBeOuter|isProbing) != 0
	}
	var report *remainingReport
	if s.reportRemaining {
		report = newRemainingReport(ctx, method, ofInterceptor)
		ctx, options.KeepsCall = report, true
	}
	call, refusal, err := s.limiter.Admit(ctx, method, req, options)
	switch {
	case err != nil:
		return nil, s.rejections.find(refusal, err, method, computeRetryWindow(ctx)).send(ctx)
	case call == nil:
		return runHandler(ctx, req, handler)
	}
	reply, err := runInCall(call, req, handler)
	if err == nil {
		s.nesting.endProbe()
	}
	if report != nil {
		report.finish(call, err)
	}
	return reply, err
}

var errPanicked = errors.New("the handler panicked")

func runHandler(ctx context.Context, req any, handler grpc.UnaryHandler) (any, error) {
	reply, err := handler(ctx, req)
	if err != nil {
		forbidRetry(ctx, err)
	}
	return reply, err
}

// runInCall runs the handler, charges its response, and finishes the call.
func runInCall(call *admission.Call, req any, handler grpc.UnaryHandler) (reply any, err error) {
	err = errPanicked
	defer func() { call.Finish(err) }()
	if reply, err = runHandler(call.HandlerContext(), req, handler); err != nil {
		return reply, err
	}
	if err := call.ChargeResponse(reply); err != nil {
		return nil, newFailureStatus(err).Err()
	}
	return reply, nil
}
