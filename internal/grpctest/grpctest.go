// Package grpctest runs real gRPC servers for tests, over an in-memory listener
// that works under testing/synctest.
package grpctest

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/test/bufconn"

	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// Full names of Echo's unary methods.
const (
	Unary = testv1.Echo_Unary_FullMethodName
	Other = testv1.Echo_Other_FullMethodName
)

// Echo sends back what it receives.
type Echo struct {
	testv1.UnimplementedEchoServer
	// OnUnary and OnBidi, if set, run in place of the echo.
	OnUnary func(context.Context, *testv1.Message) error
	OnBidi  func(testv1.Echo_BidiServer) error
	// Calls counts the handlers that ran, and Messages what streams received.
	Calls, Messages atomic.Int64
}

// Unary implements the service.
func (e *Echo) Unary(ctx context.Context, m *testv1.Message) (*testv1.Message, error) {
	e.Calls.Add(1)
	if e.OnUnary != nil {
		return &testv1.Message{}, e.OnUnary(ctx, m)
	}
	return m, nil
}

// Other implements the service.
func (e *Echo) Other(ctx context.Context, m *testv1.Message) (*testv1.Message, error) {
	return e.Unary(ctx, m)
}

// ServerStream implements the service.
func (e *Echo) ServerStream(m *testv1.Message, stream testv1.Echo_ServerStreamServer) error {
	e.Calls.Add(1)
	return stream.Send(m)
}

// ClientStream implements the service.
func (e *Echo) ClientStream(stream testv1.Echo_ClientStreamServer) error {
	if err := e.each(stream.Recv, func(*testv1.Message) error { return nil }); err != nil {
		return err
	}
	return stream.SendAndClose(&testv1.Message{})
}

// Bidi implements the service.
func (e *Echo) Bidi(stream testv1.Echo_BidiServer) error {
	if e.OnBidi != nil {
		return e.OnBidi(stream)
	}
	return e.each(stream.Recv, stream.Send)
}

func (e *Echo) each(receive func() (*testv1.Message, error), do func(*testv1.Message) error) error {
	e.Calls.Add(1)
	for {
		m, err := receive()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		e.Messages.Add(1)
		if err := do(m); err != nil {
			return err
		}
	}
}

// Connect serves until the test ends, and returns a connection to the server.
func Connect(t testing.TB, server *grpc.Server, options ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	listener := bufconn.Listen(1 << 20)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	conn, err := grpc.NewClient("passthrough:///test", append(options,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
	)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		conn.Close()
		server.Stop()
	})
	// Dialling makes timers that are due already. Under testing/synctest, two
	// goroutines that do so at once can crash the race detector.
	conn.Connect()
	for state := conn.GetState(); state == connectivity.Idle || state == connectivity.Connecting; state = conn.GetState() {
		conn.WaitForStateChange(t.Context(), state)
	}
	return conn
}

// Listen serves on a free loopback port until the test ends, and returns the address.
func Listen(t testing.TB, server *grpc.Server) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	RequireNoError(t, err)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

// NewServer returns a server with echo registered.
func NewServer(echo *Echo, options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(options...)
	testv1.RegisterEchoServer(server, echo)
	return server
}

// From returns the context of a call from an address, which is never dialled,
// with metadata given as names and values. The port is optional.
func From(address string, pairs ...string) context.Context {
	from, err := netip.ParseAddrPort(address)
	if err != nil {
		from = netip.AddrPortFrom(netip.MustParseAddr(address), 5000)
	}
	ctx := peer.NewContext(context.Background(), &peer.Peer{Addr: net.TCPAddrFromAddrPort(from)})
	return metadata.NewIncomingContext(ctx, metadata.Pairs(pairs...))
}
