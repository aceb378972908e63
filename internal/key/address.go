package key

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"strings"
)

const unknownAddress = "unknown"

// family is the addresses, or the networks, of one IP version.
type family struct {
	*Source
	bits int
}

var (
	ipv4      = family{NewSource("ipv4", "ip", Address), 32}
	ipv6      = family{NewSource("ipv6", "ip", Address), 64}
	noAddress = NewSource("no-ip", "ip", Address)

	network4  = family{NewSource("network4", "network", Network), 24}
	network6  = family{NewSource("network6", "network", Network), 48}
	noNetwork = NewSource("no-network", "network", Network)
)

// Addresses returns a finder whose keys come from [OfAddress].
func Addresses(find func(context.Context, any) Key) *Finder {
	return &Finder{Find: find, Sources: []*Source{ipv4.Source}, Always: true}
}

// Networks returns a finder of the network of each address that f always finds.
func Networks(f *Finder) *Finder {
	return &Finder{
		Find:    func(ctx context.Context, req any) Key { return networkOf(AddressOf(f.Find(ctx, req))) },
		Sources: []*Source{network4.Source}, Needs: f.Needs, Always: true,
	}
}

// IsUnknown reports whether k stands for every caller that has no IP address.
func IsUnknown(k Key) bool { return k.source == noAddress || k.source == noNetwork }

// OfAddress returns the key of an address, or "ip:unknown" for the zero Addr.
func OfAddress(addr netip.Addr) Key {
	if addr.Is6() {
		addr = carried(addr)
	}
	switch {
	case addr.Is4():
		return OfIPv4(addr.As4())
	case addr.Is6():
		bytes := addr.As16()
		return Key{source: ipv6.Source, number: binary.BigEndian.Uint64(bytes[:])}
	}
	return Key{source: noAddress}
}

// OfIPv4 returns the key of an IPv4 address.
func OfIPv4(bytes [4]byte) Key {
	return Key{source: ipv4.Source, number: uint64(binary.BigEndian.Uint32(bytes[:]))}
}

// carried returns the IPv4 address that an IPv6 one stands for, or else that one.
// Otherwise everybody behind a translator would be one /64, and one host with a
// tunnel would be 65,536.
func carried(addr netip.Addr) netip.Addr {
	bytes := addr.As16()
	high, middle := binary.BigEndian.Uint64(bytes[:]), binary.BigEndian.Uint32(bytes[8:])
	switch {
	case high == 0 && (middle == 0xffff || middle == 0xffff0000 || middle == 0 && bytes[12] != 0), // mapped, translated, compatible
		middle == 0 && (high == 0x64ff9b<<32 || high>>16 == 0x64ff9b0001): // NAT64, under a /96
		return netip.AddrFrom4([4]byte(bytes[12:]))
	case high>>48 == 0x2002: // 6to4
		return netip.AddrFrom4([4]byte(bytes[2:]))
	case high>>32 == 0x20010000: // Teredo
		return netip.AddrFrom4([4]byte{^bytes[12], ^bytes[13], ^bytes[14], ^bytes[15]})
	}
	return addr
}

// AddressOf returns the first address of a key, which may be written as text.
// It is the zero Addr for a key that is no address.
func AddressOf(k Key) netip.Addr {
	var bytes [16]byte
	binary.BigEndian.PutUint64(bytes[:], k.number)
	switch k.source {
	case ipv4.Source, network4.Source:
		return netip.AddrFrom4([4]byte(bytes[4:8]))
	case ipv6.Source, network6.Source:
		return netip.AddrFrom16(bytes)
	}
	return ParseHost(k.text)
}

func networkOf(addr netip.Addr) Key {
	switch k := OfAddress(addr); k.source {
	case ipv4.Source:
		return Key{source: network4.Source, number: k.number &^ 0xff}
	case ipv6.Source:
		return Key{source: network6.Source, number: k.number &^ 0xffff}
	}
	return Key{source: noNetwork}
}

// NetworkPrefix tells apart the blocks that one operator is given, and so can send
// from: an IPv4 /16 or an IPv6 /32.
func NetworkPrefix(k Key) uint64 {
	if k = OfAddress(AddressOf(k)); k.source == ipv6.Source {
		return k.number &^ math.MaxUint32
	}
	return k.number >> 16
}

// ParseHost reads an address with or without a port. It returns the zero Addr
// for anything else.
func ParseHost(text string) netip.Addr {
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		text, _, _ = strings.Cut(inner, "]")
	} else if host, port, _ := strings.Cut(text, ":"); !strings.Contains(port, ":") {
		text = host
	}
	addr, _ := netip.ParseAddr(text)
	return addr
}

// prefixOf returns the addresses that a key stands for, if it has any.
func prefixOf(k Key) netip.Prefix {
	for _, f := range [...]family{ipv4, ipv6, network4, network6} {
		if k.source == f.Source {
			return netip.PrefixFrom(AddressOf(k), f.bits)
		}
	}
	return netip.Prefix{}
}

func (k Key) appendAddress(b []byte) []byte {
	switch prefix := prefixOf(k); {
	case prefix.IsSingleIP():
		return prefix.Addr().AppendTo(b)
	case prefix.IsValid():
		return prefix.AppendTo(b)
	}
	return append(b, unknownAddress...)
}

// parseAddress reads an address, which stands for its key, or that key's prefix.
func parseAddress(style Style, value string) (Key, error) {
	keyOf, expected := OfAddress, "one IP address or an IPv6 /64"
	if style == Network {
		keyOf, expected = networkOf, "an IPv4 /24, an IPv6 /48 or an address in one"
	}
	if addr := ParseHost(value); value == unknownAddress || addr.IsValid() && !strings.Contains(value, "/") {
		return keyOf(addr), nil
	}
	if prefix, err := netip.ParsePrefix(value); err == nil && prefixOf(keyOf(prefix.Addr())) == prefix.Masked() {
		return keyOf(prefix.Addr()), nil
	}
	return Key{}, fmt.Errorf("%.80q is not %s", Redact(value), expected)
}
