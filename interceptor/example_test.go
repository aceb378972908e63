package interceptor_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
)

func ExampleNewServer() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{
		PerClient:    registry.Quota{Rate: 100, Burst: 200}, // protects clients from each other
		ShedOverload: true,                                  // protects the server
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	srv := grpc.NewServer(limiter.ServerOptions()...)

	shopv1.RegisterAccountsServer(srv, shopv1.UnimplementedAccountsServer{})
	conn, stop := dial(srv)
	defer stop()
	for range 6 { // Login is annotated 5/m
		_, err = shopv1.NewAccountsClient(conn).Login(context.Background(), &shopv1.LoginRequest{})
	}
	if refusal, ok := interceptor.AsRefusal(err); ok {
		fmt.Println(refusal.Limit, refusal.RetryAfter > 0)
	}
	// Output: shop.v1.Accounts/Login true
}

// A queue consumer takes each tenant's jobs at that tenant's rate.
func ExampleServer_Admit() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{
		PerClient:         registry.Quota{Rate: 0.1, Burst: 2},
		Key:               keyfunc.Custom("tenant", tenantOf),
		IgnoreAnnotations: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	handle := func(_ context.Context, job []byte) error {
		fmt.Printf("did %s\n", job)
		return nil
	}

	consume := func(ctx context.Context, job []byte) (err error) {
		grant, err := limiter.Admit(ctx, "/jobs.Mail/Send", job)
		if err != nil {
			return err // AsRefusal says when to try again
		}
		defer func() { grant.Done(err) }()
		return handle(grant.Context(), job)
	}

	for i, tenant := range []string{"acme", "acme", "acme", "initech"} {
		ctx := context.WithValue(context.Background(), tenantKey{}, tenant)
		if refusal, ok := interceptor.AsRefusal(consume(ctx, fmt.Appendf(nil, "job %d for %s", i, tenant))); ok {
			fmt.Printf("put job %d back: %v\n", i, refusal.RetryAfter > 9*time.Second)
		}
	}
	// Output:
	// did job 0 for acme
	// did job 1 for acme
	// put job 2 back: true
	// did job 3 for initech
}

func ExampleNewClient() {
	srv := grpc.NewServer()
	shopv1.RegisterAccountsServer(srv, shopv1.UnimplementedAccountsServer{})
	conn, stop := dial(srv)

	pacer, err := interceptor.NewClient(interceptor.ClientConfig{Quota: registry.Quota{Rate: 50, Burst: 10}})
	if err != nil {
		log.Fatal(err)
	}
	accounts := shopv1.NewAccountsClient(pacer.Wrap(conn))

	defer stop()
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err = accounts.Search(ctx, &shopv1.Query{})
	fmt.Println(err)
	// Output: rpc error: code = Canceled desc = context canceled
}

func ExampleServer_Peek() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{
		PerClient: registry.Quota{Rate: 100, Burst: 200},
		IP:        keyfunc.ForwardedIP(netip.MustParsePrefix("10.0.0.0/8")),
		Key:       keyfunc.Public(keyfunc.Custom("tenant", tenantOf)),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	ctx := context.Background()

	balances, err := limiter.Peek(ctx, "per-client", "tenant:acme")
	if err == nil && balances[0].Tokens < 1 {
		err = limiter.Reset(ctx, "per-client", "tenant:acme")
	}
	fmt.Println(balances[0].Tokens, err)
	// Output: 200 <nil>
}

type tenantKey struct{}

// tenantOf returns what authentication put in the context.
func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	return tenant
}

func dial(srv *grpc.Server) (conn *grpc.ClientConn, stop func()) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	go srv.Serve(listener) //nolint:errcheck // It ends with Stop.
	if conn, err = grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())); err != nil {
		panic(err)
	}
	return conn, func() {
		conn.Close()
		srv.Stop()
	}
}
