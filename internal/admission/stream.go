package admission

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/message"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Shape is what is known of a call that is admitted without a request.
type Shape uint8

// The shapes.
const (
	// UnknownShape is a job, or a stream. Its first message shows which.
	UnknownShape Shape = iota
	// ClientStreams has any number of requests.
	ClientStreams
	// OnlyServerStreams has one request, which is its first message.
	OnlyServerStreams
	// Outgoing is a client's stream.
	Outgoing
)

// stream is the part of a call that only one without a request has.
type stream struct {
	shape  Shape
	cancel context.CancelCauseFunc
	// opening is run by the first message if a limit needs the request, which generated code
	// reads before the handler runs. The rest is its result.
	opening sync.Once
	refusal Refusal
	err     error
	// isDeferred is set if the whole opening awaits the request.
	isDeferred bool
	// hasRulesLeft is set if the opening ran before the request was read. The limits that need that are in shadow
	// and must not delay the others, or a reload has added them since, or a message was sent first.
	hasRulesLeft bool
}

// OpenStream is Admit for a call that has no request yet. It always returns a Call, unless it fails.
func (l *Limiter) OpenStream(ctx context.Context, method string, shape Shape, options Options) (*Call, Refusal, error) {
	limits := l.FindMethod(method)
	if shape == UnknownShape && limits.Streaming && !limits.ClientStreams {
		shape = OnlyServerStreams
	}
	s := &stream{shape: shape, isDeferred: shape == OnlyServerStreams && limits.ReadsRequest}
	ctx, s.cancel = context.WithCancelCause(ctx)
	x := execution{limiter: l, caller: caller{ctx: ctx, method: method}}
	x.carried, x.within = options.Outer.takeOver(), options.Within
	c := x.newCall()
	c.stream = s
	if from := x.carried; from != nil {
		c.held, c.reported = acquisitions{takeUnusedBytes(from.buckets, from.body), from.permits}, from.reported
	}
	if s.isDeferred {
		return c, Refusal{}, nil
	}
	if refusal, err := c.open(); err != nil {
		return nil, refusal, err
	}
	return c, Refusal{}, nil
}

// open admits the stream, unless that has been done. If it fails, the call is finished.
func (c *Call) open() (Refusal, error) {
	s := c.stream
	s.opening.Do(func() {
		var x execution
		x.begin(c, streamOpen)
		switch {
		case s.shape == Outgoing || x.caller.req != nil:
			x.op = streamOpenIgnoringDebt
		case s.shape == OnlyServerStreams && !s.isDeferred:
			x.rules = rulesWithoutRequest
		}
		x.isStream, x.carried = s.shape != UnknownShape, c.takeCarried()
		s.err = errPanicked
		defer func() {
			if s.err != nil {
				c.Finish(s.err)
			}
		}()
		if s.refusal, s.err = x.run(); s.err == nil {
			c.succeedOuter()
		}
		s.hasRulesLeft = s.shape == OnlyServerStreams && x.caller.req == nil
	})
	return s.refusal, s.err
}

var errPanicked = errors.New("a function of the limiter's configuration panicked")

// takeCarried returns what the stream took over from an outer entry point, or nil.
func (c *Call) takeCarried() *carried {
	if c.outer == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	from := &carried{acquisitions: c.held, reported: c.reported, outer: c.outer}
	c.held, c.reported = acquisitions{}, nil
	return from
}

// Cancel cancels the context of a stream. It does nothing for another call.
func (c *Call) Cancel(cause error) {
	if c.stream != nil {
		c.stream.cancel(cause)
	}
}

// EnsureOpen comes before each message, and admits a stream that awaits its request. received
// is the message if it has come in, and otherwise nil. Its results are those of [Limiter.Admit].
func (c *Call) EnsureOpen(received any) (Refusal, error) {
	if c.stream == nil || c.IsReplaced() {
		return Refusal{}, nil
	}
	isRequest := received != nil && !c.hasReceived && c.stream.shape == OnlyServerStreams
	if isRequest {
		c.setRequest(received)
	}
	refusal, err := c.open()
	if isRequest && err == nil && c.stream.hasRulesLeft {
		c.stream.hasRulesLeft = false
		refusal, err = c.finishOpening()
	}
	if update(&c.holdsAdaptivePermit, false) { // it is no job
		c.mu.Lock()
		defer c.mu.Unlock()
		c.limiter.releaseAdaptivePermits(c.held.permits)
	}
	return refusal, err
}

// setRequest gives a server stream its request. A key that was looked for without it is to be
// found again.
func (c *Call) setRequest(req any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.req = req
	c.dropKeysOfRequest()
}

// dropKeysOfRequest needs the call's lock.
func (c *Call) dropKeysOfRequest() {
	readsRequest := func(found foundKey) bool { return found.source.Needs()&key.Request != 0 }
	if !slices.ContainsFunc(c.keys, readsRequest) {
		return
	}
	c.keys = slices.DeleteFunc(slices.Clone(c.keys), readsRequest)
	for _, usage := range c.usage { // it may be that of the fallback key
		if limit := c.limiter.Plan().FindLimit(usage.limit); limit != nil && limit.Source.Needs()&key.Request != 0 {
			usage.remaining = Remaining{}
		}
	}
}

// finishOpening asks the limits that need the request, or all if the whole opening should have awaited it.
// They take over what they acquired without it, if anything.
func (c *Call) finishOpening() (Refusal, error) {
	limits := c.limiter.FindMethod(c.method)
	if !limits.ReadsRequest && !limits.ShadowReadsRequest {
		return Refusal{}, nil
	}
	var x execution
	x.begin(c, streamOpenIgnoringDebt)
	if x.isStream = true; !c.stream.isDeferred {
		x.rules = rulesReadingRequest
	}
	c.mu.Lock()
	x.carried = &carried{reported: slices.Clone(c.reported)}
	if x.rules == allRules {
		c.remaining = minRemaining{}
	}
	for i := range limits.Rules {
		if rule := &limits.Rules[i]; x.rules.includes(rule) {
			c.held.moveTo(&x.carried.acquisitions, rule.Identity)
		}
	}
	c.mu.Unlock()
	return x.run()
}

// transfer runs an operation on a message, under the plan then in force.
func (c *Call) transfer(op *operation, msg any) (Refusal, error) {
	p := c.limiter.Plan()
	method := p.FindMethod(c.method)
	if c.IsReplaced() || !method.Counts(op.measures) {
		return Refusal{}, nil
	}
	var x execution
	x.begin(c, op)
	x.message = msg
	return x.runUnder(p, method)
}

// Receive charges a message that has been read, and waits for its limits.
func (c *Call) Receive(msg any) (Refusal, error) {
	c.hasReceived = true
	update(&c.hasSent, false)
	return c.transfer(messageIn, msg)
}

// ChargeUnhandled charges the bytes of a message that was read after its stream had failed.
func (c *Call) ChargeUnhandled(msg any) {
	if !c.isFinished.Load() {
		_, _ = c.transfer(refusedMessage, msg) // the stream has its error
	}
}

// Send waits for the limits on a message that is about to be sent. The response of a call that
// had a request leaves debt instead. Send fails too if the handler goes on charging and
// sending after a CUSTOM budget is spent, but for the first reply to a message that was admitted.
func (c *Call) Send(msg any) (Refusal, error) {
	isFirstReply := update(&c.hasSent, true)
	if c.stream == nil && c.expectsResponse {
		c.expectsResponse = false
		c.overdrawn.Store(nil)
		return Refusal{}, c.ChargeResponse(msg)
	}
	if c.stream != nil && c.stream.shape == Outgoing {
		return c.transfer(clientMessage, msg)
	}
	if c.overdrawn.Load() != nil {
		if overdrawn := c.overdrawn.Swap(nil); !isFirstReply && !c.IsReplaced() {
			if refusal, err := c.checkBudgets(*overdrawn); err != nil {
				return refusal, err
			}
		}
	}
	if c.isHTTP {
		return c.transfer(httpResponse, nil)
	}
	return c.transfer(messageOut, msg)
}

// update sets flag to value, and reports whether that changed it. Most messages change no flag, and only read it.
func update(flag *atomic.Bool, value bool) bool {
	return flag.Load() != value && flag.Swap(value) != value
}

// ChargeResponse charges a unary call's response. It fails only if that cannot be
// measured: the work is done, and an outage should not waste it.
func (c *Call) ChargeResponse(response any) error {
	if c.isPooled {
		return nil
	}
	if _, err := c.transfer(unaryResponse, response); !errors.Is(err, store.ErrUnavailable) {
		return err
	}
	return nil
}

// ReceiveBody charges byteCount bytes of a body that have been read. With 0 it waits
// until the sender is out of debt.
func (c *Call) ReceiveBody(byteCount int) (Refusal, error) {
	if byteCount == 0 {
		return c.transfer(bodyOpen, nil)
	}
	refusal, err := c.transfer(bodyIn, message.Bytes(byteCount))
	c.readByteCount += float64(byteCount)
	return refusal, err
}

// ChargeUnhandledBody is ChargeUnhandled for byteCount bytes of a body.
func (c *Call) ChargeUnhandledBody(byteCount int) { c.ChargeUnhandled(message.Bytes(byteCount)) }

// SendBody waits for the limits on byteCount bytes of a response's body.
func (c *Call) SendBody(byteCount int) (Refusal, error) {
	return c.transfer(bodyOut, message.Bytes(byteCount))
}
