// Multitenant is an API behind a proxy. One limiter guards authentication by
// address, a second enforces plans after it, and its policy file is watched.
//
//	go run ./examples/multitenant
//	grpcurl -plaintext -H 'x-api-key: acme-secret' -H 'x-forwarded-for: 198.51.100.9' \
//		127.0.0.1:50051 shop.v1.Accounts/Search
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"strings"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/logs"
	"github.com/grpclimit/grpclimit/policy"
	"github.com/grpclimit/grpclimit/registry"
)

type tenant struct{ name, plan string }

var tenants = map[string]tenant{"acme-secret": {"acme", "pro"}, "globex-secret": {"globex", "free"}, "initech-secret": {"initech", "free"}}

type tenantKey struct{}

func tenantOf(ctx context.Context) tenant {
	t, _ := ctx.Value(tenantKey{}).(tenant)
	return t
}

func authenticate(ctx context.Context) (context.Context, error) {
	if t, ok := tenants[strings.Join(metadata.ValueFromIncomingContext(ctx, "x-api-key"), "")]; ok {
		return context.WithValue(ctx, tenantKey{}, t), nil
	}
	return nil, status.Error(codes.Unauthenticated, "send x-api-key: acme-secret")
}

type accounts struct{ demo.Accounts }

func (accounts) Login(ctx context.Context, req *shopv1.LoginRequest) (*shopv1.Session, error) {
	if req.GetPassword() == "correct horse" {
		return &shopv1.Session{Token: "welcome"}, nil
	}
	if err := interceptor.Charge(ctx, "failed-logins", 1); err != nil {
		slog.Warn("a failed login was not counted", "error", err)
	}
	return nil, status.Error(codes.PermissionDenied, "wrong password")
}

// newServer's limiters and watcher last until ctx ends.
func newServer(ctx context.Context, policyPath string) (*grpc.Server, error) {
	// The proxy runs on this host. Only what it wrote in x-forwarded-for counts.
	address := keyfunc.ForwardedIP(netip.MustParsePrefix("127.0.0.0/8"))

	edge, err := interceptor.NewServer(interceptor.ServerConfig{
		IP:                address,
		PerClient:         registry.Quota{Rate: 2000},
		IgnoreAnnotations: true,
	})
	if err != nil {
		return nil, err
	}
	plans, err := interceptor.NewServer(interceptor.ServerConfig{
		IP:        address,
		Key:       keyfunc.Public(keyfunc.Custom("tenant", func(ctx context.Context) string { return tenantOf(ctx).name })),
		Tier:      func(ctx context.Context) string { return tenantOf(ctx).plan },
		Observers: []interceptor.Observer{logs.New(nil)},
	})
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() {
		edge.Close()
		plans.Close()
	})
	if err := policy.Watch(ctx, policyPath, plans.Update, plans.ReportPolicyError); err != nil {
		return nil, err
	}

	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(auth.UnaryServerInterceptor(authenticate), plans.Unary()),
		grpc.ChainStreamInterceptor(edge.Stream(), auth.StreamServerInterceptor(authenticate), plans.Stream()),
	)
	registrar, err := edge.Registrar(server)
	if err != nil {
		return nil, err
	}
	shopv1.RegisterAccountsServer(registrar, accounts{})
	reflection.Register(server)
	return server, nil
}

func main() {
	addr := flag.String("addr", "127.0.0.1:50051", "where to listen")
	policyPath := flag.String("policy", "examples/multitenant/policy.yaml", "the policy file to watch")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	server := demo.Must(newServer(ctx, *policyPath))
	defer server.Stop()
	log.Println("serving on", demo.Serve(server, *addr))
	<-ctx.Done()
}
