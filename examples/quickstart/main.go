// Quickstart runs an annotated service and its clients in one process, over
// loopback TCP, and prints what happens to each client.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

type accounts struct {
	shopv1.UnimplementedAccountsServer
}

func (accounts) Login(context.Context, *shopv1.LoginRequest) (*shopv1.Session, error) {
	return &shopv1.Session{}, nil
}

func (accounts) GetProfile(context.Context, *shopv1.ProfileRequest) (*shopv1.Profile, error) {
	return &shopv1.Profile{}, nil
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	// The limiter also enforces the annotations in examples/proto/shop/v1/shop.proto.
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{
		PerClient: registry.Quota{Rate: 5, Burst: 10},
		// These clients all have one address, so an API key tells them apart.
		Key: keyfunc.Metadata("x-api-key"),
		// A caller can invent keys, so its address has a limit as well.
		Policy: &grpclimitv1.Policy{Server: &grpclimitv1.Scope{
			Limits: []*grpclimitv1.Limit{{Name: "per-address", Rate: "1000/s", Key: "ip"}},
		}},
	})
	if err != nil {
		return err
	}
	defer limiter.Close()
	server := grpc.NewServer(limiter.ServerOptions()...)
	shopv1.RegisterAccountsServer(server, accounts{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()

	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	pacer, err := interceptor.NewClient(interceptor.ClientConfig{Quota: registry.Quota{Rate: 5, Burst: 8}})
	if err != nil {
		return err
	}
	plain, paced := shopv1.NewAccountsClient(conn), shopv1.NewAccountsClient(pacer.Wrap(conn))

	fmt.Println("Each client may make 5 calls a second, with a burst of 10. Login is annotated 5/m.")
	for _, scene := range []scene{
		{"greedy", 20, plain, getProfile},
		{"second", 5, plain, getProfile},
		{"login", 8, plain, login},
		{"paced", 20, paced, getProfile},
	} {
		if err := scene.play(); err != nil {
			return err
		}
	}
	return nil
}

func getProfile(ctx context.Context, client shopv1.AccountsClient) error {
	_, err := client.GetProfile(ctx, &shopv1.ProfileRequest{})
	return err
}

func login(ctx context.Context, client shopv1.AccountsClient) error {
	_, err := client.Login(ctx, &shopv1.LoginRequest{})
	return err
}

type scene struct {
	name   string
	calls  int
	client shopv1.AccountsClient
	call   func(context.Context, shopv1.AccountsClient) error
}

func (s scene) play() error {
	ctx := metadata.AppendToOutgoingContext(context.Background(), "x-api-key", s.name)
	start, refused, lastRefusal := time.Now(), 0, ""
	for range s.calls {
		err := s.call(ctx, s.client)
		if refusal, ok := interceptor.AsRefusal(err); ok {
			refused++
			lastRefusal = fmt.Sprintf("  %v: %s, retry in %v\n", status.Code(err), status.Convert(err).Message(), refusal.RetryAfter)
		} else if err != nil {
			return err
		}
	}
	fmt.Printf("\n%s client: %d calls in %.1f s, %d refused\n%s", s.name, s.calls, time.Since(start).Seconds(), refused, lastRefusal)
	return nil
}
