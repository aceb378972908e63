package admission

import (
	"context"
	"iter"
	"sync"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Call is the state of one admitted call: its keys, what it holds, and what it has used.
// As on a gRPC stream, one goroutine may receive while another sends.
//
// It is also the call's context, and so the one marker that a limiter has admitted the call.
type Call struct {
	context.Context
	limiter *Limiter
	method  string
	// isHTTP is set for a request that HTTP middleware has admitted, and not for a job that has an *http.Request.
	isHTTP bool
	// isPooled is set for a call that only holds permits. It is never passed on as a context.
	isPooled bool
	// A finished call holds nothing, but can still be charged. A replaced one has been
	// taken over by an inner entry point, and counts no messages.
	isFinished, isReplaced atomic.Bool
	// outer is the call that this one has replaced or, if isWithin, runs within. Charges draw on
	// the reservations of outer too. successor is the last call that has replaced this one, at any depth.
	isWithin  bool
	outer     *Call
	successor atomic.Pointer[Call]
	// stream is nil for a call that was admitted with its request.
	stream *stream

	// expectsResponse is set until the call's one response has been charged, and
	// hasReceived after its first message. Only the sender, or the receiver, uses each.
	expectsResponse, hasReceived bool
	// earlierReads is the part of body that an outer HTTP entry point read, and readByteCount what this one has. Only the receiver uses them.
	earlierReads  []bodyRead
	readByteCount float64
	// hasSent is set if a message has been sent since the last was received.
	hasSent atomic.Bool
	// overdrawn has the identities of the budgets that a charge has found already spent, since the last message was sent.
	overdrawn           atomic.Pointer[[]uint64]
	holdsAdaptivePermit atomic.Bool

	// mu points to the ownMutex of the outermost call, so that it guards all that c has replaced too.
	mu       *sync.Mutex
	ownMutex sync.Mutex
	req      any
	// keys is only appended to. They are kept because a handler may change its request.
	keys []foundKey
	// held is what the admission acquired, and body the bytes of a request's body that have been read since.
	held      acquisitions
	body      []bodyRead
	usage     []*limitUsage
	remaining minRemaining // as of the admission
	reported  []reportedCheck
}

func (x *execution) newCall() *Call {
	// Most calls have one key and one bucket, which then need no allocations of their own.
	block := new(struct {
		call    Call
		keys    [1]foundKey
		buckets [1]acquisition
	})
	c := &block.call
	c.Context, c.limiter, c.method, c.req, c.isHTTP = x.caller.ctx, x.limiter, x.caller.method, x.caller.req, x.isHTTP
	c.keys, c.held.buckets, c.mu = block.keys[:0], block.buckets[:0], &c.ownMutex
	switch {
	case x.within != nil:
		c.outer, c.mu, c.isWithin = x.within, x.within.mu, true
	case x.carried != nil && x.carried.outer != nil:
		c.outer, c.mu = x.carried.outer, x.carried.outer.mu
	}
	return c
}

var callPool = sync.Pool{New: func() any { return &Call{isPooled: true} }}

func (x *execution) newPooledCall() *Call {
	c, _ := callPool.Get().(*Call)
	c.Context, c.limiter, c.mu = x.caller.ctx, x.limiter, &c.ownMutex
	c.isFinished.Store(false)
	return c
}

// HandlerContext returns the context for the call's work.
func (c *Call) HandlerContext() context.Context {
	if c.isPooled {
		return c.Context
	}
	return c
}

type callKey struct{}

// Value implements context.Context.
func (c *Call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// callsIn yields the calls that ctx belongs to, the innermost first.
func callsIn(ctx context.Context) iter.Seq[*Call] {
	return func(yield func(*Call) bool) {
		for c, _ := ctx.Value(callKey{}).(*Call); c != nil; c, _ = c.Context.Value(callKey{}).(*Call) {
			if !yield(c) {
				return
			}
		}
	}
}

// Method returns the call's method, as its caller wrote it.
func (c *Call) Method() string { return c.method }

// IsHTTP reports whether the call was admitted as a plain HTTP request.
func (c *Call) IsHTTP() bool { return c.isHTTP }

// IsReplaced reports whether an inner entry point has taken the call over.
func (c *Call) IsReplaced() bool { return c.isReplaced.Load() }

func (c *Call) hasEnded() bool { return c.isFinished.Load() || c.IsReplaced() }

// begin makes the zero x an operation in the course of c.
func (x *execution) begin(c *Call, op *operation) {
	x.limiter, x.op, x.call, x.ctx, x.needsRecord = c.limiter, op, c, c, op.kind != transfer
	if op.kind == charge { // the work is done, whatever has become of the call
		x.ctx = context.WithoutCancel(c)
	}
	if c.isWithin {
		x.within = c.outer
	}
	x.caller.ctx, x.caller.method = x.ctx, c.method
	c.mu.Lock()
	x.caller.req, x.caller.keys = c.req, c.keys
	c.mu.Unlock()
}

// end marks the call as finished, cancels its reservations, and returns what else it held.
func (c *Call) end() (held acquisitions) {
	c.mu.Lock()
	c.isFinished.Store(true)
	held, c.held = c.held, acquisitions{}
	hasUsage := len(c.usage) > 0
	c.mu.Unlock()
	if hasUsage {
		c.cancelReservations(func(reservedTokens) bool { return true })
	}
	return held
}

// Finish ends the call with its result, which adaptive limits learn from. It releases the call's
// permits, cancels its reservations, and cancels a stream's context. A call that [Limiter.Admit]
// returned without KeepsCall must not be used afterwards.
func (c *Call) Finish(result error) {
	c.ReleasePermits(result)
	c.Cancel(result)
	if c.isPooled {
		c.Context, c.limiter = nil, nil
		callPool.Put(c)
	}
}

// ReleasePermits is Finish, but for the context.
func (c *Call) ReleasePermits(result error) {
	held := c.end()
	outcome := overload.Succeeded
	if result != nil {
		outcome = overload.Failed
	}
	c.limiter.releasePermits(c.Context, held.permits, outcome)
	for i := range held.buckets {
		if held.buckets[i].permitCount != nil {
			c.limiter.refund(store.Refund, held.buckets[i:i+1])
		}
	}
	if c.isPooled { // its next call reuses the memory
		clear(held.permits)
		clear(held.buckets)
		c.held = acquisitions{held.buckets[:0], held.permits[:0]}
	}
}
