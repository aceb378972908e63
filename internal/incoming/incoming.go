// Package incoming knows under which keys gRPC keeps a caller in a context. With
// them, metadata is read with no copy, and one context can stand for two.
package incoming

import (
	"context"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

// The keys, as gRPC asks a context for them.
var (
	MetadataKey = askedBy(func(ctx context.Context) { metadata.ValueFromIncomingContext(ctx, "") })
	PeerKey     = askedBy(func(ctx context.Context) { peer.FromContext(ctx) })
)

// HostKey is the key of a *string: the host of an HTTP request, which is not among its headers.
type HostKey struct{}

// AdapterContext is what this module's adapters pass to Server.Admit. It says that the call
// is an RPC or an HTTP request, and so no job within a call that its context belongs to.
type AdapterContext interface {
	context.Context
	// IsServerStream reports whether the call is known to have one request, and a stream of responses.
	IsServerStream() bool
}

func askedBy(ask func(context.Context)) any {
	s := &spy{Context: context.Background()}
	ask(s)
	return s.asked
}

type spy struct {
	context.Context
	asked any
}

func (s *spy) Value(key any) any {
	s.asked = key
	return nil
}
