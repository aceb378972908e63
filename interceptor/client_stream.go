package interceptor

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/plan"
)

func (c *Client) openStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts []grpc.CallOption,
	open func(context.Context, []grpc.CallOption) (grpc.ClientStream, error),
) (grpc.ClientStream, error) {
	pace := func() (*admission.Call, error) { return c.paceStream(ctx, method) }
	var call *admission.Call
	var err error
	if c.follow != nil {
		_, call, err = c.follow.pace(ctx, method, pace)
	} else {
		call, err = pace()
	}
	if err != nil {
		return nil, err
	}
	limits := c.limiter.FindMethod(method)
	if c.follow == nil && !limits.Counts(plan.NewMeasures(plan.Permits, plan.Messages, plan.Bytes)) {
		call.Finish(nil)
		return open(ctx, opts)
	}
	s := &clientStream{follow: c.follow, oneReply: !desc.ServerStreams, call: call}
	if limits.Counts(plan.NewMeasures(plan.Permits)) {
		context.AfterFunc(call, func() { call.Finish(nil) })
		// A connection that is closed ends its streams, though nobody reads them.
		opts = append(slices.Clip(opts), grpc.OnFinish(func(err error) {
			if status.Code(err) == codes.Canceled {
				go call.ReleasePermits(err)
			}
		}))
	}
	defer func() {
		if s.ClientStream == nil { // open has failed, or panicked
			s.finish()
		}
	}()
	stream, err := open(call, opts)
	if err != nil {
		return nil, err
	}
	s.ClientStream = stream
	return s, nil
}

// clientStream paces what it sends, and records how it ends. It never calls
// the inner stream's Context, which would switch off gRPC's retries.
type clientStream struct {
	grpc.ClientStream
	follow   *follower
	oneReply bool
	// call is also the context of the inner stream.
	call *admission.Call

	finished   atomic.Bool
	refusal    atomic.Pointer[error] // of a send, which is then the stream's status
	isRecorded bool
}

// finish releases the context, and wakes a waiting send. grpc.OnFinish cannot be
// used: it would also fire for an attempt that a later interceptor retries.
func (s *clientStream) finish() {
	s.finished.Store(true)
	s.call.Finish(nil)
}

func (s *clientStream) SendMsg(message any) error {
	if err := s.refusal.Load(); err != nil {
		return *err
	}
	refusal, err := s.call.Send(message)
	switch {
	case err == nil:
		if err = s.ClientStream.SendMsg(message); err != nil && !errors.Is(err, io.EOF) {
			s.finish()
		}
		return err
	case s.finished.Load():
		return io.EOF // as gRPC does: RecvMsg has the status
	}
	failure := localError(s.call, refusal, err, s.call.Method())
	s.refusal.Store(&failure)
	s.call.Cancel(nil)
	return failure
}

func (s *clientStream) RecvMsg(message any) error {
	err := s.ClientStream.RecvMsg(message)
	if err != nil || s.oneReply {
		defer s.finish() // after recordRefusal, or the next to get its permit would miss a pause
	}
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	if refusal := s.refusal.Load(); refusal != nil {
		return *refusal
	}
	if s.follow != nil && !s.isRecorded {
		s.isRecorded = true
		s.follow.recordRefusal(s.call.Method(), err, s.Trailer(), 0)
	}
	return err
}
