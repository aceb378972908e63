package keyfunc

import (
	"context"
	"net/netip"
	"strings"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/internal/key"
)

// RealIP uses what go-grpc-middleware's realip interceptor found, which must
// come earlier in the chain. That reads only the first line of a header. If a
// proxy added a line after it, RealIP uses the last address there instead.
func RealIP() Func {
	finder := key.Addresses(func(ctx context.Context, _ any) key.Key {
		addr, _ := realip.FromContext(ctx)
		if addr.IsValid() && addr.Unmap() != peerAddress(ctx).Unmap() {
			addr = lastWord(incomingMetadata(ctx), addr)
		}
		if !addr.IsValid() {
			return key.Key{}
		}
		return key.OfAddress(addr)
	})
	finder.Always, finder.Needs = false, key.Interceptors
	return newFunc(finder)
}

// lastWord returns what the nearest proxy wrote in the header that realip read.
// Realip does not say which that was, so where a caller has made two headers fit,
// the result is the zero Addr.
func lastWord(md metadata.MD, found netip.Addr) netip.Addr {
	last, fitting := found, 0
	for _, lines := range md {
		if len(lines) > 1 && lists(lines[0], found) {
			_, entry := cutLastEntry(lines[len(lines)-1])
			last = key.ParseHost(entry)
			fitting++
		}
	}
	if fitting == 0 {
		return found
	}
	for _, lines := range md {
		if len(lines) == 1 && lists(lines[0], found) {
			fitting++
		}
	}
	if fitting > 1 {
		return netip.Addr{}
	}
	return last
}

func lists(line string, addr netip.Addr) bool {
	for entry := range strings.SplitSeq(line, ",") {
		if key.ParseHost(strings.TrimSpace(entry)) == addr {
			return true
		}
	}
	return false
}
