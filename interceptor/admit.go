package interceptor

import (
	"context"
	"net/http"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/incoming"
)

// Admit puts anything under the limiter: a queue consumer, a job, another RPC
// framework. It decides one call, and waits if a max_wait allows that. A refusal
// is an error that [AsRefusal] reads; every error has a gRPC status.
//
// The method, such as "/shop.v1.Accounts/Login", chooses the limits. A name that
// the policy does not know gets the server's. Keys are found in ctx and req as
// for an RPC. A req counts as one message; for a stream pass nil, and tell the
// grant of each message. If only the server streams and a limit needs the request,
// the call is decided at its first message.
//
// If ctx belongs to a running call that this limiter has admitted for the same method, and
// with this req (by ==) or none, Admit is for that same call. It then counts only under the limits where
// it finds another key or, if the running call is an HTTP request and req is not, is [Grant.Readmit].
// Any other call is a job that pays for itself.
func (s *Server) Admit(ctx context.Context, method string, req any) (*Grant, error) {
	return s.admit(ctx, method, req, s.findOuterCall(ctx, method, req))
}

// Readmit is [Server.Admit] for a call that g has admitted with less known of it, as
// a middleware does in front of an RPC framework. The call pays once: it keeps what it
// would take again, and the rest is refunded but for messages of a stream. From then on g counts nothing.
func (g *Grant) Readmit(ctx context.Context, method string, req any) (*Grant, error) {
	return g.server.admit(ctx, method, req, admission.Options{Outer: g.call})
}

// AdmitPreflight is [Server.Admit] for a request that only asks whether a call
// may be made, as a browser's does. It spends nothing of the call's budgets. It
// has its own, of eight times each limit on calls, and never waits.
func (s *Server) AdmitPreflight(ctx context.Context, method string, req any) (*Grant, error) {
	options := s.findOuterCall(ctx, method, req)
	options.IsPreflight = true
	return s.admit(ctx, method, req, options)
}

// findOuterCall returns options that have the same call at an outer entry point, if there is one.
func (s *Server) findOuterCall(ctx context.Context, method string, req any) admission.Options {
	s.nesting.recordEntry(ctx, method)
	if _, isFromAdapter := ctx.(incoming.AdapterContext); isFromAdapter {
		return admission.Options{Outer: s.nesting.recordOuter(s.limiter.FindOuterCall(ctx, method)), IsFromAdapter: true}
	}
	outer := s.nesting.recordOuter(s.limiter.FindSameCall(ctx, method, req))
	if _, isRequest := req.(*http.Request); outer != nil && outer.IsHTTP() && !isRequest { // an HTTP request sees no messages, so the new grant must count them
		return admission.Options{Outer: outer}
	}
	return admission.Options{Within: outer}
}

func (s *Server) admit(ctx context.Context, method string, req any, options admission.Options) (*Grant, error) {
	err := ctx.Err()
	if err != nil {
		return nil, newFailureStatus(err).Err()
	}
	s.nesting.set(mayBeInner)
	if method == "" && options.Outer != nil { // or it would refund what the outer entry point's method has cost
		method = options.Outer.Method()
	}
	shape := admission.UnknownShape
	if adapter, ok := ctx.(incoming.AdapterContext); ok && adapter.IsServerStream() {
		shape = admission.OnlyServerStreams
	}
	var report *remainingReport
	if s.reportRemaining {
		report = newRemainingReport(ctx, method, ofGrant)
		ctx = report
	}
	var call *admission.Call
	var refusal admission.Refusal
	if req == nil && !options.IsPreflight {
		call, refusal, err = s.limiter.OpenStream(ctx, method, shape, options)
	} else {
		options.KeepsCall = true
		call, refusal, err = s.limiter.Admit(ctx, method, req, options)
	}
	if err != nil {
		return nil, s.rejections.find(refusal, err, method, computeRetryWindow(ctx))
	}
	return &Grant{server: s, call: call, report: report}, nil
}
