package interceptor

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/keyfunc"
)

var errPastDeadline = status.Error(codes.DeadlineExceeded, "grpclimit: the wait for the rate limit would pass the deadline")

// paceUnary waits for the client's own limits. The call is nil if it holds nothing.
func (c *Client) paceUnary(ctx context.Context, method string, req any) (*admission.Call, error) {
	if err := ctx.Err(); err != nil {
		return nil, newFailureStatus(err).Err()
	}
	call, refusal, err := c.limiter.Admit(ctx, method, req, admission.Options{})
	return call, localError(ctx, refusal, err, method)
}

// paceStream is paceUnary for the opening of a stream. It always returns a call, unless it fails.
func (c *Client) paceStream(ctx context.Context, method string) (*admission.Call, error) {
	if err := ctx.Err(); err != nil {
		return nil, newFailureStatus(err).Err()
	}
	call, refusal, err := c.limiter.OpenStream(ctx, method, admission.Outgoing, admission.Options{})
	return call, localError(ctx, refusal, err, method)
}

// finishCall releases the permits of a call, which may be nil.
func finishCall(call *admission.Call) {
	if call != nil {
		call.Finish(nil)
	}
}

// localError is the status, if any, of a call or message that was not sent.
func localError(ctx context.Context, refusal admission.Refusal, err error, method string) error {
	if err == nil {
		return nil
	}
	if refusal.Quota == nil {
		return newFailureStatus(err).Err()
	}
	if deadline, ok := ctx.Deadline(); ok && refusal.Delay != admission.Never && refusal.Delay >= time.Until(deadline) {
		return errPastDeadline
	}
	return newRefusalStatus(refusal, method).Err()
}

// outgoingMetadata is the key "metadata:NAME" on a client.
func outgoingMetadata(name string) keyfunc.Func {
	return keyfunc.Custom(name, func(ctx context.Context) string {
		if md, _ := metadata.FromOutgoingContext(ctx); len(md[name]) > 0 {
			return md[name][0]
		}
		return ""
	})
}

// noKey counts the calls that lack their key. Their context may be a handler's,
// whose peer says nothing about them.
var noKey = keyfunc.Public(keyfunc.Custom("key", func(context.Context) string { return "missing" }))
