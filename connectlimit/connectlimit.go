// Package connectlimit puts handlers of connectrpc.com/connect under a limiter, in
// the Connect, gRPC and gRPC-Web protocols. They share its policy and budgets with
// any gRPC server and HTTP handler.
package connectlimit

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/overhttp"
)

// HandlerOption limits the handler that it is given to. Put it after the
// interceptors that find a key, such as authentication.
//
// Key, Tier and Cost functions see headers as metadata and the remote address as
// the peer. For keys from certificates, add [WithTLS].
func HandlerOption(limiter *interceptor.Server) connect.HandlerOption {
	if limiter == nil {
		panic("connectlimit: the limiter is nil")
	}
	return connect.WithInterceptors(adapter{limiter})
}

// WithTLS lets the handlers inside it take keys from client certificates. Connect
// shows an option nothing of the connection but its address.
func WithTLS(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(overhttp.WithTLS(r.Context(), r.TLS)))
	})
}

var errPanicked = errors.New("the handler panicked")

type adapter struct{ limiter *interceptor.Server }

func (a adapter) admit(ctx context.Context, spec connect.Spec, peer connect.Peer, header http.Header, req any) (*interceptor.Grant, error) {
	caller := overhttp.AsGRPC(ctx, peer.Addr, overhttp.TLS(ctx), asMetadata(header))
	if spec.StreamType == connect.StreamTypeServer {
		caller = serverStreamContext{caller}
	}
	return a.limiter.Admit(caller, spec.Procedure, req)
}

// serverStreamContext is for a method that may have no descriptor.
type serverStreamContext struct{ context.Context }

func (serverStreamContext) IsServerStream() bool { return true }

// asMetadata gives a key the value that it has on gRPC, and so the same budget.
func asMetadata(header http.Header) http.Header {
	md := make(http.Header, len(header))
	for name, values := range header {
		if name = strings.ToLower(name); name == "host" {
			name = ":authority"
		}
		md[name] = values
		if strings.HasSuffix(name, "-bin") {
			decoded, _ := connect.DecodeBinaryHeader(values[0]) // or else the key is missing
			md[name] = []string{string(decoded)}
		}
	}
	return md
}

func (a adapter) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		grant, err := a.admit(ctx, req.Spec(), req.Peer(), req.Header(), req.Any())
		if err != nil {
			return nil, asConnect(err, nil, req.Peer())
		}
		err = errPanicked
		defer func() { grant.Done(err) }()
		response, err := next(grant.Context(), req)
		if err == nil {
			err = grant.Sending(response.Any())
		}
		if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
			addRemaining(info.ResponseTrailer, grant, err)
		}
		if err != nil {
			return nil, asConnect(err, grant, req.Peer())
		}
		return response, nil
	}
}

func (a adapter) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		grant, err := a.admit(ctx, conn.Spec(), conn.Peer(), conn.RequestHeader(), nil)
		if err != nil {
			return asConnect(err, nil, conn.Peer())
		}
		err = errPanicked
		defer func() { grant.Done(err) }()
		err = next(grant.Context(), limitedConn{conn, grant})
		err = cmp.Or(grant.Err(), err)
		addRemaining(conn.ResponseTrailer, grant, err)
		return asConnect(err, grant, conn.Peer())
	}
}

func (adapter) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

// limitedConn tells its grant of each message.
type limitedConn struct {
	connect.StreamingHandlerConn
	grant *interceptor.Grant
}

func (c limitedConn) Receive(msg any) error {
	if err := c.grant.Err(); err != nil {
		return asConnect(err, c.grant, c.Peer())
	}
	if err := c.StreamingHandlerConn.Receive(msg); err != nil {
		return err
	}
	return asConnect(c.grant.Received(msg), c.grant, c.Peer())
}

func (c limitedConn) Send(msg any) error {
	if msg == nil { // only the headers are sent
		return c.StreamingHandlerConn.Send(nil)
	}
	if err := c.grant.Sending(msg); err != nil {
		return asConnect(err, c.grant, c.Peer())
	}
	return c.StreamingHandlerConn.Send(msg)
}
