package interceptor_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// logged returns what the default logger is told until the test ends.
func logged(t *testing.T) *strings.Builder {
	lines, before := &strings.Builder{}, slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(lines, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return lines
}

func TestAKeyThatIsMissingFromCallAfterCallIsLoggedOnce(t *testing.T) {
	for _, limit := range []string{"{name: l, rate: 1/h}", "{name: l, max_in_flight: 1}"} {
		log, l := logged(t), NewLimiter(t, config{Key: keyfunc.Metadata("x-api-key")}, ServerLimits(limit))
		for range 20 {
			l.Passes(alice, Unary, 5)
			l.Passes(From("192.0.2.7", "x-api-key", "k"), Unary, 1)
		}
		Equal(t, "the log while some calls have it", log.String(), "")
		l.Passes(alice, Unary, 100)
		l.Reload(ServerLimits(limit))
		l.Passes(alice, Other, 100)
		Equal(t, "lines", strings.Count(log.String(), "\n"), 1)
		Contains(t, log.String(), "WARN", "lacks its limit's key", "limit=l", "ip:192.0.2.7")
	}
}

func TestCallersWithNoAddressAreLogged(t *testing.T) {
	log := logged(t)
	NewLimiter(t, config{}, ServerLimits("{rate: 1/h}")).Passes(t.Context(), Unary, 100)
	Contains(t, log.String(), "no IP address", "ip:unknown")
}

// oldMessage is what protoc-gen-go wrote before the present API.
type oldMessage struct {
	Name string `protobuf:"bytes,1,opt,name=name,proto3"`
}

func (m *oldMessage) Reset()         { *m = oldMessage{} }
func (m *oldMessage) String() string { return m.Name }
func (*oldMessage) ProtoMessage()    {}

func TestAFieldOfAnOldMessageIsAKey(t *testing.T) {
	limiter := Build(t, config{AllowUnknownNames: true}, "services: {old.Accounts: {limits: {rate: 1/h, key: 'field:name'}}}")
	passed := 0
	for i := range 20 {
		if _, err := limiter.Unary()(alice, &oldMessage{fmt.Sprint(i % 10)}, &grpc.UnaryServerInfo{FullMethod: "/old.Accounts/Get"},
			func(_ context.Context, req any) (any, error) { return req, nil }); err == nil {
			passed++
		}
	}
	Equal(t, "passed", passed, 10)
}

func TestTheOneRequestOfAServerStreamGivesKeysAndCosts(t *testing.T) {
	text := func(req any) string {
		m, _ := req.(*message)
		return m.GetText()
	}
	byText := keyfunc.FromRequest("text", func(_ context.Context, req any) string { return text(req) })
	for name, c := range map[string]struct {
		config
		policy   string
		expected int64
	}{
		"a field, on the service": {policy: "services: {test.v1.Echo: {limits: {rate: 1/h, key: 'field:text'}}}", expected: 3},
		"a field, on the method":  {policy: "methods: {test.v1.Echo/ServerStream: {limits: {rate: 1/h, key: 'field:text'}}}", expected: 3},
		"FromRequest":             {config{Key: byText}, ServerLimits("{rate: 1/h}"), 3},
		"Cost":                    {config{Cost: func(_ context.Context, _ string, req any) int { return len(text(req)) }}, ServerLimits("{rate: 6/h}"), 2},
	} {
		t.Run(name, func(t *testing.T) {
			echo := &Echo{}
			client := testv1.NewEchoClient(Connect(t, NewServer(echo, Build(t, c.config, c.policy).ServerOptions()...)))
			var err error
			for i := range 9 {
				err = drain(client.ServerStream(t.Context(), &message{Text: fmt.Sprint("id", i%3)}))
			}
			Refusal(t, err)
			Equal(t, "handled", echo.Calls.Load(), c.expected)
		})
	}
}

func TestAStreamThatOpensLateCanBeChargedThroughAnEarlierContext(t *testing.T) {
	limiter := Build(t, config{}, "methods: {test.v1.Echo/ServerStream: {limits: {name: rows, rate: 5/h, unit: CUSTOM, key: 'field:text'}}}")
	charge := grpc.ChainStreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		ctx := stream.Context()
		if err := next(srv, stream); err != nil {
			return err
		}
		return interceptor.Charge(ctx, "rows", 5)
	})
	client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, append(limiter.ServerOptions(), charge)...)))
	RequireNoError(t, drain(client.ServerStream(t.Context(), &message{Text: "a"})))
	Refusal(t, drain(client.ServerStream(t.Context(), &message{Text: "a"})))
	RequireNoError(t, drain(client.ServerStream(t.Context(), &message{Text: "b"})))
}

func TestRealIPWithRegistrarIsAnError(t *testing.T) {
	for _, key := range []string{"client", "network", "'metadata:k'"} {
		_, err := Build(t, config{IP: keyfunc.RealIP()}, ServerLimits("{rate: 1/s, key: "+key+"}")).Registrar(grpc.NewServer())
		RequireErrorContains(t, err, "RealIP", "ForwardedIP")
	}
}

func TestRealIPIsNotFooledByAnInventedFirstLine(t *testing.T) {
	const xff, xRealIP = "x-forwarded-for", "x-real-ip"
	for name, c := range map[string]struct {
		header string
		pairs  func(invented string) []string
	}{
		"the proxy adds a line":          {xff, func(a string) []string { return []string{xff, a, xff, "198.51.100.9"} }},
		"another header is invented too": {xff, func(a string) []string { return []string{xff, a, xff, "198.51.100.9", xRealIP, a} }},
		"realip reads another header":    {xRealIP, func(a string) []string { return []string{xff, "198.51.100.9", xff, a, xRealIP, "198.51.100.9"} }},
	} {
		l, passed := NewLimiter(t, config{IP: keyfunc.RealIP()}, ServerLimits("{rate: 1/h}")), 0
		intercept := realip.UnaryServerInterceptor([]netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}, []string{c.header})
		for i := range 10 {
			_, _ = intercept(From("10.0.0.1", c.pairs(fmt.Sprint("203.0.113.", i))...), nil, nil, func(ctx context.Context, req any) (any, error) {
				passed += l.Passes(ctx, Unary, 1)
				return req, nil
			})
		}
		Equal(t, name, passed, 1)
	}
}

func TestAProxyOnAUnixSocketCanBeTrusted(t *testing.T) {
	for trusted, expected := range map[netip.Prefix]int64{keyfunc.UnixSocket(): 3, netip.MustParsePrefix("::/0"): 1} {
		echo, path := &Echo{}, filepath.Join(t.TempDir(), "s")
		server := NewServer(echo, Build(t, config{IP: keyfunc.ForwardedIP(trusted)}, ServerLimits("{rate: 1/h}")).ServerOptions()...)
		listener, err := net.Listen("unix", path)
		RequireNoError(t, err)
		go server.Serve(listener) //nolint:errcheck // It ends with Stop.
		t.Cleanup(server.Stop)
		conn, err := grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()))
		RequireNoError(t, err)
		t.Cleanup(func() { conn.Close() })
		for i := range 9 {
			_ = unary(metadata.AppendToOutgoingContext(t.Context(), "x-forwarded-for", fmt.Sprint("198.51.100.", i%3)), testv1.NewEchoClient(conn))
		}
		Equal(t, "handled", echo.Calls.Load(), expected)
	}
}

func TestAnIPv6AddressThatCarriesAnIPv4OneCountsAsThat(t *testing.T) {
	for _, form := range []string{"64:ff9b::c000:207", "64:ff9b:1::c000:207", "2002:c000:207:5::1", "2001:0:a:b:0:c:3fff:fdf8", "::c000:207", "::ffff:0:c000:207"} {
		l := NewLimiter(t, config{}, ServerLimits("{rate: 1/h}"))
		l.Expect(From(form), 1, 1)
		l.Expect(From("64:ff9b::c633:6401"), 1, 1)
		l.Expect(From("192.0.2.7"), 1, 0)
	}
}

func TestEachHostHasABudget(t *testing.T) {
	for _, key := range []string{"metadata:host", "metadata::authority"} {
		echo := &Echo{}
		client := serve(t, "{rate: 1/h, key: '"+key+"'}", echo)
		for _, host := range []string{"a.example", "b.example", "A.example:443", "a.example."} {
			_ = unary(t.Context(), client, grpc.CallAuthority(host))
		}
		Equal(t, key, echo.Calls.Load(), 2)
	}
}

func TestIgnoreCaseGivesAllSpellingsOneBudget(t *testing.T) {
	pair := keyfunc.Join(keyfunc.PeerIP(), keyfunc.Metadata("user"))
	for key, label := range map[string]string{"'field:text'": "text:STRASSE", "'metadata:user'": "user:Straße", "client": "ip:192.0.2.7+user:strasse"} {
		l, passed := NewLimiter(t, config{Key: pair}, ServerLimits("{rate: 3/h, ignore_case: true, key: "+key+"}")), 0
		for i := range 12 {
			name := []string{"strasse", "STRASSE", " Strasse\u00a0", "straße"}[i%4]
			_ = l.Handle(From("192.0.2.7", "user", name), Unary, &message{Text: name}, func(context.Context) { passed++ })
		}
		Equal(t, key, passed, 3)
		balances, err := l.Peek(t.Context(), "server", label)
		RequireNoError(t, err)
		Equal(t, "left under "+label, int(balances[0].Tokens), 0)
	}
	for _, key := range []string{"client", "ip", "network", "global", "'field:account.id'"} {
		RequireErrorContains(t, Build(t, config{}, "").Update(Policy(t, ServerLimits("{rate: 1/s, ignore_case: true, key: "+key+"}"))), "ignore_case has no effect")
	}
}

func TestANetworkHasOneBudget(t *testing.T) {
	l := NewLimiter(t, config{IP: keyfunc.Metadata("x-real-ip")}, ServerLimits("{rate: 5/m, key: network}"))
	for format, expected := range map[string]int{"2001:db8:1:%x::1": 5, "192.0.2.%d": 5, "2001:db9:%x::1": 200, "10.0.%d.1": 200} {
		passed := 0
		for i := range 200 {
			passed += l.Passes(From("10.0.0.1", "x-real-ip", fmt.Sprintf(format, i)), Unary, 1)
		}
		Equal(t, format, passed, expected)
	}
}

func TestAKeyThatSeesPastAProxyGivesTheAddressToo(t *testing.T) {
	l := NewLimiter(t, config{Key: keyfunc.ForwardedIP(netip.MustParsePrefix("10.0.0.0/8"))}, ServerLimits("{rate: 1/h, key: ip}"))
	for _, client := range []string{"198.51.100.9", "203.0.113.5"} {
		l.Expect(From("10.0.0.1", "x-forwarded-for", client), 2, 1)
	}
}
