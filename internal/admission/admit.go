package admission

import (
	"cmp"
	"context"
	"net/http"
	"reflect"
	"strings"
)

// Options says how a call that has its request is admitted.
type Options struct {
	// Outer is the same call as an outer entry point admitted it, or nil. It is replaced.
	Outer *Call
	// Within is set in place of Outer by code that may not see the call's messages or its end. The outer
	// call is not replaced, and the new call counts only under the limits where it has another key.
	Within *Call
	// KeepsCall returns a Call even if there is nothing to release or to charge.
	KeepsCall bool
	// IsFromAdapter is set by httplimit and connectlimit, whose calls are never jobs.
	IsFromAdapter bool
	// IsPreflight admits a request that only asks whether a call may be made.
	IsPreflight bool
}

// Admit decides a call with its one request, which is nil if it has yet to be read, and
// waits if its limits allow that. The Call is nil if it needs none. Otherwise it must be finished.
//
// After an error the call is charged nothing and holds nothing. The error is ErrRefused,
// the context's, store.ErrUnavailable, or why the request could not be measured.
func (l *Limiter) Admit(ctx context.Context, method string, req any, options Options) (*Call, Refusal, error) {
	var x execution
	x.limiter, x.op, x.ctx, x.message = l, unaryCall, ctx, req
	x.caller.ctx, x.caller.method, x.caller.req = ctx, method, req
	r, _ := req.(*http.Request)
	x.isHTTP = r != nil && l.isHTTPEntryPoint(ctx, r, options)
	switch {
	case options.IsPreflight:
		x.op = preflightRequest
	case !x.isHTTP:
	case r.Body != nil && r.Body != http.NoBody && r.ContentLength != 0: // HTTP/2 has a Body in any case
		x.op = httpUpload
	default:
		x.op = httpRequest
	}
	if options.KeepsCall || options.Outer != nil || options.Within != nil {
		x.carried, x.within = options.Outer.takeOver(), options.Within
		x.keepsCall, x.needsRecord = true, true
	}
	p := l.Plan()
	refusal, err := x.runUnder(p, p.FindMethod(method))
	return x.call, refusal, err
}

// isHTTPEntryPoint reports whether r comes from httplimit or from the user's own HTTP middleware.
// The latter passes a request that a server has received, and is no job within a call.
func (l *Limiter) isHTTPEntryPoint(ctx context.Context, r *http.Request, options Options) bool {
	switch outer := cmp.Or(options.Outer, options.Within); {
	case options.IsFromAdapter:
		return true
	case outer != nil:
		return outer.isHTTP
	default:
		return r.RemoteAddr != "" && l.findRunningCall(ctx, func(*Call) bool { return true }) == nil
	}
}

// FindOuterCall returns the call that an adapter is admitting, if l has admitted it at an outer
// entry point. An HTTP request may turn out to be a call of any method.
func (l *Limiter) FindOuterCall(ctx context.Context, method string) *Call {
	return l.findRunningCall(ctx, func(c *Call) bool {
		return c.isHTTP || method != "" && c.HasMethod(method)
	})
}

// FindSameCall is FindOuterCall for code that may also start jobs within a call. Those have
// another method, no method, or another request.
func (l *Limiter) FindSameCall(ctx context.Context, method string, req any) *Call {
	return l.findRunningCall(ctx, func(c *Call) bool {
		if c.IsReplaced() || method == "" || !c.HasMethod(method) {
			return false
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		hasNoMessage := c.isHTTP || c.req == nil
		isSameStream := c.stream != nil && req == nil // a server stream may have read its request since
		return hasNoMessage || isSameStream || reflect.ValueOf(c.req).Comparable() && c.req == req
	})
}

// findRunningCall returns the innermost of l's calls in ctx that matches, is not finished, and
// has not been taken over by another of them.
func (l *Limiter) findRunningCall(ctx context.Context, matches func(*Call) bool) *Call {
	for c := range callsIn(ctx) {
		if c.limiter == l && !c.isFinished.Load() && matches(c) && !c.isReplacedIn(ctx) {
			return c
		}
	}
	return nil
}

// HasMethod reports whether the call is of a method, with or without a leading slash.
func (c *Call) HasMethod(method string) bool {
	return strings.TrimPrefix(c.method, "/") == strings.TrimPrefix(method, "/")
}
