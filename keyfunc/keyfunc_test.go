package keyfunc_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/keyfunc"
)

const xff = "x-forwarded-for"

var proxies = netip.MustParsePrefix("10.0.0.0/8")

func finderOf(f keyfunc.Func) *key.Finder { return key.FinderOf(key.Func(f)) }

func find(ctx context.Context, f keyfunc.Func) key.Key { return finderOf(f).Find(ctx, nil) }

func withCertificate(leaf *x509.Certificate, verified bool) context.Context {
	state := tls.ConnectionState{PeerCertificates: []*x509.Certificate{leaf}}
	if verified {
		state.VerifiedChains = [][]*x509.Certificate{{leaf}}
	}
	return peer.NewContext(context.Background(), &peer.Peer{AuthInfo: credentials.TLSInfo{State: state}})
}

func afterRealIP(ctx context.Context) (found context.Context) {
	_, _ = realip.UnaryServerInterceptor([]netip.Prefix{proxies}, []string{realip.XRealIp})(ctx, nil, nil,
		func(ctx context.Context, req any) (any, error) {
			found = ctx
			return req, nil
		})
	return found
}

func TestLabels(t *testing.T) {
	ip, forwarded, tenant := keyfunc.PeerIP(), keyfunc.ForwardedIP(proxies), keyfunc.Metadata("Tenant")
	unix := peer.NewContext(context.Background(), &peer.Peer{Addr: &net.UnixAddr{Name: "/run/api.sock", Net: "unix"}})
	spiffe := &x509.Certificate{URIs: []*url.URL{{Scheme: "spiffe", Host: "shop", Path: "/web"}}, DNSNames: []string{"web"}}
	acme := From("192.0.2.7", "tenant", "acme", "tenant", "second")
	for name, c := range map[string]struct {
		f        keyfunc.Func
		ctx      context.Context
		expected string
	}{
		"no port":             {ip, From("192.0.2.7:1234"), "ip:192.0.2.7"},
		"IPv4-mapped":         {ip, From("::ffff:192.0.2.7"), "ip:192.0.2.7"},
		"IPv6 by /64":         {ip, From("2001:db8:1:2:3:4:5:6"), "ip:2001:db8:1:2::/64"},
		"no zone":             {ip, From("fe80::1%eth0"), "ip:fe80::/64"},
		"Unix socket":         {ip, unix, "ip:unknown"},
		"no peer":             {ip, context.Background(), "ip:unknown"},
		"rightmost":           {forwarded, From("10.0.0.1", xff, "1.1.1.1, 198.51.100.9"), "ip:198.51.100.9"},
		"two values":          {forwarded, From("10.0.0.1", xff, "203.0.113.5", xff, "198.51.100.9"), "ip:198.51.100.9"},
		"past trusted hops":   {forwarded, From("10.0.0.1", xff, "1.1.1.1,198.51.100.9:80,", xff, " ::ffff:10.0.0.2"), "ip:198.51.100.9"},
		"bracketed":           {forwarded, From("10.0.0.1", xff, "[2001:db8::1]:443"), "ip:2001:db8::/64"},
		"garbage ends it":     {forwarded, From("10.0.0.1", xff, "1.1.1.1, unknown, 10.0.0.2"), "ip:10.0.0.2"},
		"untrusted peer":      {forwarded, From("192.0.2.7", xff, "1.1.1.1"), "ip:192.0.2.7"},
		"nobody is trusted":   {keyfunc.ForwardedIP(), From("10.0.0.1", xff, "1.1.1.1"), "ip:10.0.0.1"},
		"realip":              {keyfunc.RealIP(), afterRealIP(From("10.0.0.1", "x-real-ip", "198.51.100.9")), "ip:198.51.100.9"},
		"no realip":           {keyfunc.RealIP(), acme, ""},
		"secret":              {tenant, acme, "tenant:#822b33ad87c148a0"}, // SHA-256 of "acme"
		"public":              {keyfunc.Public(tenant), acme, "tenant:acme"},
		"empty value":         {tenant, From("192.0.2.7", "tenant", ""), ""},
		"escaped":             {keyfunc.Public(tenant), From("192.0.2.7", "tenant", "<b>#+\n"), "tenant:%3Cb%3E%23%2B%0A"},
		"URI":                 {keyfunc.TLSIdentity(), withCertificate(spiffe, true), "tls:spiffe://shop/web"},
		"subject":             {keyfunc.TLSIdentity(), withCertificate(&x509.Certificate{Subject: pkix.Name{CommonName: "web"}}, true), "tls:CN=web"},
		"unverified":          {keyfunc.TLSIdentity(), withCertificate(spiffe, false), ""},
		"first":               {keyfunc.First(keyfunc.Metadata("user"), keyfunc.Public(tenant), ip), acme, "tenant:acme"},
		"join":                {keyfunc.Join(ip, tenant), acme, "ip:192.0.2.7+tenant:#822b33ad87c148a0"},
		"public join":         {keyfunc.Public(keyfunc.Join(ip, tenant)), acme, "ip:192.0.2.7+tenant:acme"},
		"join lacking a part": {keyfunc.Join(ip, keyfunc.Metadata("user")), acme, ""},
		"no request":          {keyfunc.FromRequest("r", func(context.Context, any) string { return "x" }), acme, ""},
	} {
		t.Run(name, func(t *testing.T) {
			RequireNoError(t, finderOf(c.f).Err)
			found := find(c.ctx, c.f)
			Equal(t, "label", found.String(), c.expected)
			if c.expected != "" && !strings.HasPrefix(c.expected, "tenant:#") {
				parsed, err := finderOf(c.f).Parse(c.expected)
				RequireNoError(t, err)
				Equal(t, "parsed back", parsed[0].Key, found)
			}
		})
	}
}

func TestSourcesNeverShareAnIdentity(t *testing.T) {
	ctx, seen := From("192.0.2.7", "ip", "192.0.2.7", "a", "192.0.2.7"), map[string]bool{}
	same := func(context.Context) string { return "192.0.2.7" }
	for _, f := range []keyfunc.Func{keyfunc.PeerIP(), keyfunc.Metadata("ip"), keyfunc.Metadata("a"), keyfunc.Custom("a", same)} {
		seen[fmt.Sprint(key.Stored(find(ctx, f)))] = true
	}
	Equal(t, "identities", len(seen), 4)
	Equal(t, "the identity under Public", seen[fmt.Sprint(key.Stored(find(ctx, keyfunc.Public(keyfunc.Metadata("a")))))], true)
}

func TestNoFormatShowsASecret(t *testing.T) {
	found := find(From("192.0.2.7", "k", "hunter2"), keyfunc.Metadata("k"))
	if shown := fmt.Sprintf("%v %+v %#v %s %q", found, found, found, found, found); strings.Contains(shown, "hunter2") {
		t.Error(shown)
	}
}

func TestErrors(t *testing.T) {
	for expected, f := range map[string]keyfunc.Func{
		"1 to 64":      keyfunc.Public(keyfunc.Join(keyfunc.PeerIP(), keyfunc.Metadata("a b"))),
		"nil function": keyfunc.Custom("a", nil),
		"at least one": keyfunc.First(),
		"not set":      keyfunc.Join(keyfunc.First(keyfunc.Func{})),
		"not valid":    keyfunc.ForwardedIP(netip.Prefix{}),
		"would clash":  keyfunc.First(keyfunc.Metadata("ip"), keyfunc.PeerIP()),
		"never used":   keyfunc.First(keyfunc.PeerIP(), keyfunc.Metadata("a")),
	} {
		RequireErrorContains(t, key.FinderOf(key.Func(f)).Err, expected)
	}
}

func TestBuiltInKeysDoNotAllocate(t *testing.T) {
	ctx, certified := From("10.0.0.1", xff, "198.51.100.9"), withCertificate(&x509.Certificate{URIs: []*url.URL{{Host: "a"}}}, true)
	ip, forwarded, identity := keyfunc.PeerIP(), keyfunc.ForwardedIP(proxies), keyfunc.TLSIdentity()
	Allocations(t, 0, func() { find(ctx, ip) })
	Allocations(t, 0, func() { find(certified, identity) })
	Allocations(t, 0, func() { find(ctx, forwarded) })
}

func FuzzLabelsAreShortAndInert(f *testing.F) {
	for _, seed := range []string{"acme", "<script>", "a\nb", "#0123", "%zz", "a+s:b", "[::1]:80, 10.0.0.1", strings.Repeat("\xff", 1<<20)} {
		f.Add(seed)
	}
	inert := regexp.MustCompile(`^[\w.:/@=,~%#-]{0,400}$`)
	public, forwarded := keyfunc.Public(keyfunc.Metadata("k")), keyfunc.ForwardedIP(proxies)
	f.Fuzz(func(t *testing.T, value string) {
		ctx := From("10.0.0.1", "k", value, xff, value, xff, "10.0.0.2")
		for _, f := range []keyfunc.Func{public, forwarded} {
			found := find(ctx, f)
			label := found.String()
			Equal(t, "inert "+label, inert.MatchString(label), true)
			if parsed, err := key.FinderOf(key.Func(f)).Parse(label); label != "" && !strings.Contains(label, "#") && (err != nil || parsed[0].Key != found) {
				t.Errorf("%q was parsed as %v, %v", label, parsed, err)
			}
		}
		joined := finderOf(keyfunc.Join(forwarded, public, keyfunc.Metadata("s")))
		if clients, err := joined.Parse("ip:10.0.0.1+k:" + value); err == nil {
			Equal(t, "inert "+clients[0].Label, inert.MatchString(strings.ReplaceAll(clients[0].Label, "+", "")) || len(clients[0].Label) > 400, true)
		}
		Equal(t, "a caller chose no key", find(From("10.0.0.1", xff, value+",198.51.100.9"), forwarded).String(), "ip:198.51.100.9")
	})
}
