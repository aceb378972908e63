package interceptor

import (
	"context"
	"iter"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/plan"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Grant is a call that was admitted. Call Done when it ends. As on a gRPC
// stream, one goroutine may receive while another sends.
type Grant struct {
	server *Server
	call   *admission.Call
	// report is nil unless the grant is from Admit, under ReportRemaining.
	report *remainingReport
	// rejection is that of the first message that was not admitted.
	rejection atomic.Pointer[rejection]
}

// Context returns the context for the call's work, which [Charge] and [Reserve]
// need. If the call has no req, a refused message cancels it, and so does Done.
func (g *Grant) Context() context.Context { return g.call }

// Counts reports whether a limit on the call now counts that unit.
func (g *Grant) Counts(unit grpclimitv1.Limit_Unit) bool {
	measures := plan.NewMeasures(plan.Measure(unit))
	if unit == grpclimitv1.Limit_CALLS {
		measures |= plan.NewMeasures(plan.Permits)
	}
	return g.server.limiter.FindMethod(g.call.Method()).Counts(measures)
}

// Received charges a message of a stream to the MESSAGES and BYTES limits, and
// waits for them. It fails too once a CUSTOM budget is spent. After an error,
// drop the message and end the call with it.
func (g *Grant) Received(msg any) error {
	if err := g.Err(); err != nil { // a send was refused during the read
		g.call.ChargeUnhandled(msg)
		return err
	}
	if err := g.ensureOpen(msg); err != nil {
		return err
	}
	return g.endOnError(g.call.Receive(msg))
}

// ReceivedBytes is Received for part of a body, which only BYTES limits count.
// Call it with 0 before a body is read, to wait until its sender is out of debt.
func (g *Grant) ReceivedBytes(n int) error {
	if err := g.Err(); err != nil { // as in Received
		g.call.ChargeUnhandledBody(n)
		return err
	}
	if err := g.ensureOpen(nil); err != nil {
		return err
	}
	return g.endOnError(g.call.ReceiveBody(n))
}

// Sending is called before each message is sent, and waits for the limits on
// responses. The response of a call that had a req leaves debt instead. It fails
// too if the handler goes on charging and sending after a CUSTOM budget is spent,
// though the first reply to a message that was admitted is sent. After an error,
// drop the message and end the call with it.
func (g *Grant) Sending(msg any) error {
	if err := g.ensureOpen(nil); err != nil {
		return err
	}
	return g.endOnError(g.call.Send(msg))
}

// SendingBytes is Sending for part of a body, which only RESPONSE_BYTES limits count.
func (g *Grant) SendingBytes(n int) error {
	if err := g.ensureOpen(nil); err != nil {
		return err
	}
	return g.endOnError(g.call.SendBody(n))
}

// Err returns the error that Received or Sending gave, if any. It should be the
// call's result, even if its handler swallowed it.
func (g *Grant) Err() error {
	if r := g.rejection.Load(); r != nil {
		return r
	}
	return nil
}

// Remaining yields the caller's own limit that has the fewest calls left, and
// then a global limit if that has fewer still. It counts what has been charged,
// and leaves out the limits on a stream's messages.
func (g *Grant) Remaining() iter.Seq[Balance] {
	return func(yield func(Balance) bool) {
		first, second := g.call.FindRemaining()
		if first.Quota != nil && yield(balanceOf(first)) && second.Quota != nil {
			yield(balanceOf(second))
		}
	}
}

// Done ends the call, with its result. It releases the call's permits, and refunds what
// it has reserved and not used. A second Done does nothing.
func (g *Grant) Done(err error) { g.call.Finish(err) }

// ensureOpen returns the error of an earlier message, or of an opening that was left until this one.
func (g *Grant) ensureOpen(received any) error {
	if err := g.Err(); err != nil {
		return err
	}
	if refusal, err := g.call.EnsureOpen(received); err != nil {
		return g.end(refusal, err, computeRetryWindow(g.call))
	}
	return nil
}

// endOnError ends the stream if a message was not admitted. It invites no retry, which
// would send again the messages that were handled.
func (g *Grant) endOnError(refusal admission.Refusal, err error) error {
	if err == nil {
		return nil
	}
	return g.end(refusal, err, noRetry)
}

func (g *Grant) end(refusal admission.Refusal, err error, retryWindow time.Duration) error {
	g.rejection.CompareAndSwap(nil, g.server.rejections.find(refusal, err, g.call.Method(), retryWindow))
	g.call.Cancel(g.Err())
	return g.Err()
}
