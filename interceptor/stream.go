package interceptor

import (
	"context"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// Stream returns the interceptor for streams. Opening one is a call, and each
// message is charged after it is received, or before it is sent. A refusal in mid-stream cancels the
// handler's context and becomes the RPC's status, whatever the handler returns.
func (s *Server) Stream() grpc.StreamServerInterceptor { return s.serveStream }

func (s *Server) serveStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	ctx, method, shape := stream.Context(), info.FullMethod, admission.OnlyServerStreams
	if info.IsClientStream {
		shape = admission.ClientStreams
	}
	if !s.limiter.FindMethod(method).Streaming { // an UnknownServiceHandler may pass it on to a unary chain
		s.nesting.set(mayBeInner)
	}
	var report *remainingReport
	if s.reportRemaining {
		report = newRemainingReport(ctx, method, ofInterceptor)
		ctx = report
	}
	call, refusal, err := s.limiter.OpenStream(ctx, method, shape, admission.Options{Outer: s.limiter.FindOuterCall(ctx, method)})
	if err != nil {
		return s.rejections.find(refusal, err, method, computeRetryWindow(ctx)).send(ctx)
	}
	// Every stream is wrapped, as an Update may put limits on its messages.
	limited := &serverStream{ServerStream: stream, grant: Grant{server: s, call: call}}
	err = errPanicked
	defer func() { call.Finish(err) }()
	err = handler(srv, limited)
	if r := limited.grant.rejection.Load(); r != nil {
		err = r.send(ctx) // trailers must not be set beside a send, so this waits for the handler
	} else if err != nil {
		forbidRetry(ctx, err)
	}
	if report != nil {
		report.finish(call, err)
	}
	return err
}

// serverStream passes each message to its grant.
type serverStream struct {
	grpc.ServerStream
	grant Grant
}

func (s *serverStream) Context() context.Context { return s.grant.Context() }

func (s *serverStream) RecvMsg(msg any) error {
	if err := s.grant.Err(); err != nil {
		return err
	}
	if err := s.ServerStream.RecvMsg(msg); err != nil {
		return err
	}
	return s.grant.Received(msg)
}

func (s *serverStream) SendMsg(msg any) error {
	if err := s.grant.Sending(msg); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(msg)
}
