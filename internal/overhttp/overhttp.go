// Package overhttp is what the adapters on net/http have in common.
package overhttp

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/grpclimit/grpclimit/internal/incoming"
)

// Context is what an adapter passes to Server.Admit.
type Context = incoming.AdapterContext

// HostKey is the key under which an adapter's context has the request's host.
type HostKey = incoming.HostKey

// caller is a context that has a peer and metadata.
type caller struct {
	context.Context
	peer   peer.Peer
	remote string
	header http.Header
}

// address is parsed only if a limit needs it.
type address caller

func (a *address) Network() string {
	if local, ok := a.Value(http.LocalAddrContextKey).(net.Addr); ok {
		return local.Network()
	}
	return "tcp"
}

func (a *address) String() string { return a.remote }

// IsServerStream implements incoming.AdapterContext.
func (*caller) IsServerStream() bool { return false }

func (c *caller) Value(key any) any {
	switch key {
	case incoming.PeerKey:
		return &c.peer
	case incoming.MetadataKey: // gRPC looks metadata up in any case, so the headers need no copy
		return metadata.MD(c.header)
	}
	return c.Context.Value(key)
}

// AsGRPC returns ctx with the caller where key functions look. The state may be nil.
func AsGRPC(ctx context.Context, remoteAddr string, state *tls.ConnectionState, header http.Header) Context {
	c := &caller{Context: ctx, remote: remoteAddr, header: header}
	c.peer.Addr = (*address)(c)
	if state != nil {
		c.peer.AuthInfo = credentials.TLSInfo{State: *state}
	}
	return c
}

// Seconds rounds a delay up, as headers have it.
func Seconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

type tlsKey struct{}

// WithTLS passes a connection's state on to an adapter that sees no request.
func WithTLS(ctx context.Context, state *tls.ConnectionState) context.Context {
	return context.WithValue(ctx, tlsKey{}, state)
}

// TLS undoes [WithTLS].
func TLS(ctx context.Context) *tls.ConnectionState {
	state, _ := ctx.Value(tlsKey{}).(*tls.ConnectionState)
	return state
}
