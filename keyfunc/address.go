package keyfunc

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/grpc/peer"

	"github.com/grpclimit/grpclimit/internal/key"
)

// PeerIP uses the address that the connection comes from. Like every address
// key it has no port or zone, counts an IPv6 address that carries an IPv4 one as
// that, and groups the rest by /64. Peers with no IP address share the key "ip:unknown".
func PeerIP() Func {
	return newFunc(key.Addresses(peerKey))
}

func peerKey(ctx context.Context, _ any) key.Key {
	p, _ := peer.FromContext(ctx)
	if p != nil {
		if tcp, ok := p.Addr.(*net.TCPAddr); ok && tcp.IP.To4() != nil { // a netip.Addr would cost as much as the look-up
			return key.OfIPv4([4]byte(tcp.IP[len(tcp.IP)-net.IPv4len:]))
		}
	}
	return key.OfAddress(addressOf(p))
}

// ForwardedIP uses x-forwarded-for, as far as trusted proxies wrote it: the key
// is the last address in the chain, peer included, that is not trusted. With no
// trusted prefix it is [PeerIP].
func ForwardedIP(trusted ...netip.Prefix) Func {
	trusted = slices.Clone(trusted)
	for i, prefix := range trusted {
		if !prefix.IsValid() {
			return newInvalidFunc(fmt.Errorf("keyfunc: trusted prefix %d of ForwardedIP is not valid", i+1))
		}
		if prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
			trusted[i] = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
	}
	isTrusted := func(addr netip.Addr) bool {
		addr = addr.Unmap().WithZone("")
		return slices.ContainsFunc(trusted, func(p netip.Prefix) bool { return p.Contains(addr) && p != UnixSocket() })
	}
	trustsSockets := slices.Contains(trusted, UnixSocket())
	return newFunc(key.Addresses(func(ctx context.Context, _ any) key.Key {
		addr := peerAddress(ctx)
		if isTrusted(addr) || trustsSockets && isOnUnixSocket(ctx) {
			addr = forwardedAddress(ctx, addr, isTrusted)
		}
		return key.OfAddress(addr)
	}))
}

// UnixSocket is the prefix that makes [ForwardedIP] trust peers on a Unix socket.
func UnixSocket() netip.Prefix { return netip.PrefixFrom(netip.IPv6Unspecified(), 128) }

func isOnUnixSocket(ctx context.Context) bool {
	p, ok := peer.FromContext(ctx)
	return ok && p.Addr != nil && p.Addr.Network() == "unix"
}

func peerAddress(ctx context.Context) netip.Addr {
	p, _ := peer.FromContext(ctx)
	return addressOf(p)
}

func addressOf(p *peer.Peer) netip.Addr {
	if p == nil || p.Addr == nil {
		return netip.Addr{}
	}
	if tcp, ok := p.Addr.(*net.TCPAddr); ok {
		addr, _ := netip.AddrFromSlice(tcp.IP)
		return addr
	}
	return key.ParseHost(p.Addr.String())
}

// cutLastEntry splits a comma-separated list before its last entry, which it trims.
func cutLastEntry(list string) (rest, entry string) {
	rest, entry, found := strings.CutLast(list, ",")
	if !found {
		rest, entry = "", list
	}
	return rest, strings.TrimSpace(entry)
}

// forwardedAddress walks the chain from the right. An entry that is not an
// address ends the walk, since nothing left of it can be vouched for.
func forwardedAddress(ctx context.Context, addr netip.Addr, isTrusted func(netip.Addr) bool) netip.Addr {
	for _, line := range slices.Backward(incomingValues(ctx, "x-forwarded-for")) {
		for line != "" {
			var entry string
			line, entry = cutLastEntry(line)
			if entry == "" {
				continue
			}
			hop := key.ParseHost(entry)
			if !hop.IsValid() {
				return addr
			}
			if addr = hop; !isTrusted(addr) {
				return addr
			}
		}
	}
	return addr
}
