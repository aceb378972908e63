// Server stays up, with reflection, to try with grpcurl. The limiter is chained
// behind go-grpc-middleware's recovery, logging and auth.
//
//	go run ./examples/server
//	grpcurl -plaintext -H 'authorization: Bearer alice-token' 127.0.0.1:50051 shop.v1.Accounts/Login
//
// The sixth login in a minute from one address is refused, whoever it is for.
// Other methods are limited per user: try bob-token too.
package main

import (
	"context"
	"flag"
	"log/slog"
	"os"
	"os/signal"
	"strings"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

var users = map[string]string{"alice-token": "alice", "bob-token": "bob"}

type userKey struct{}

func authenticate(ctx context.Context) (context.Context, error) {
	if method, _ := grpc.Method(ctx); strings.HasPrefix(method, "/grpc.reflection.") {
		return ctx, nil
	}
	token, err := auth.AuthFromMD(ctx, "bearer")
	if err != nil || users[token] == "" {
		return nil, status.Error(codes.Unauthenticated, "send authorization: Bearer alice-token")
	}
	return context.WithValue(ctx, userKey{}, users[token]), nil
}

func userOf(ctx context.Context) string {
	user, _ := ctx.Value(userKey{}).(string)
	return user
}

func newServer() (*grpc.Server, *interceptor.Server) {
	limiter := demo.Must(interceptor.NewServer(interceptor.ServerConfig{
		PerClient: registry.Quota{Rate: 2, Burst: 10},
		Key:       keyfunc.Public(keyfunc.Custom("user", userOf)),
		// grpcurl asks for reflection before each call.
		Policy: &grpclimitv1.Policy{Services: map[string]*grpclimitv1.Scope{"grpc.reflection.v1.ServerReflection": {Exempt: new(true)}}},
	}))
	logger := logging.LoggerFunc(func(ctx context.Context, level logging.Level, message string, fields ...any) {
		slog.Log(ctx, slog.Level(level), message, fields...)
	})
	onFinish := logging.WithLogOnEvents(logging.FinishCall)
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(
			recovery.UnaryServerInterceptor(),
			logging.UnaryServerInterceptor(logger, onFinish),
			auth.UnaryServerInterceptor(authenticate),
			limiter.Unary(),
		),
		grpc.ChainStreamInterceptor(
			recovery.StreamServerInterceptor(),
			logging.StreamServerInterceptor(logger, onFinish),
			auth.StreamServerInterceptor(authenticate),
			limiter.Stream(),
		),
	)
	shopv1.RegisterAccountsServer(server, demo.Accounts{})
	reflection.Register(server)
	return server, limiter
}

func main() {
	addr := flag.String("addr", "127.0.0.1:50051", "where to listen")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	server, limiter := newServer()
	defer limiter.Close()
	defer server.Stop()
	slog.Info("serving", "addr", demo.Serve(server, *addr))
	<-ctx.Done()
}
