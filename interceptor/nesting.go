package interceptor

import (
	"context"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// nesting is what a limiter knows of how its entry points are nested. A call that meets it
// twice pays once, because the inner entry point finds the outer one's admission.Call in the
// context. Every entry point passes that on and looks for it, but for a unary RPC this would
// cost more than the whole decision. So the unary interceptor does each only if it can matter.
type nesting struct {
	flags                atomic.Uint32
	unaryEntryPointCount atomic.Int32
}

// The flags of nesting. With any of them, a unary RPC looks for an outer call.
const (
	// mayBeInner is set once another kind of entry point has passed on a call.
	mayBeInner uint32 = 1 << iota
	// mayBeOuter is set once an entry point may be inside a unary one.
	mayBeOuter
	// isProbing is set until a unary RPC has passed through the whole chain, and so
	// shown whether the same interceptor is in it twice.
	isProbing
)

// set only reads the flags in most calls.
func (n *nesting) set(flag uint32) {
	if n.flags.Load()&flag == 0 {
		n.flags.Or(flag)
	}
}

func (n *nesting) addUnaryEntryPoint() {
	if n.unaryEntryPointCount.Add(1) == 1 {
		n.set(isProbing)
	} else {
		n.set(mayBeOuter)
	}
}

// recordOuter returns outer, which is nil unless a call has met the limiter twice.
func (n *nesting) recordOuter(outer *admission.Call) *admission.Call {
	if outer != nil && !outer.IsHTTP() {
		n.set(mayBeOuter)
	}
	return outer
}

// recordEntry is for an entry point that any handler or interceptor may call. If that is for the
// RPC in ctx, a unary entry point may have admitted it without passing the call on.
func (n *nesting) recordEntry(ctx context.Context, method string) {
	if rpcMethod, ok := grpc.Method(ctx); ok && strings.TrimPrefix(rpcMethod, "/") == strings.TrimPrefix(method, "/") {
		n.set(mayBeOuter)
	}
}

func (n *nesting) endProbe() {
	if n.flags.Load()&isProbing != 0 {
		n.flags.And(^isProbing)
	}
}
