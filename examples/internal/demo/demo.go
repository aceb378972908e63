// Package demo holds what the longer examples have in common: a shop with no
// business logic, and loopback connections.
package demo

import (
	"context"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
)

// Must ends the example on an error.
func Must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Serve listens at addr in the background, and returns the address it got.
func Serve(server *grpc.Server, addr string) string {
	listener := Must(net.Listen("tcp", addr))
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	return listener.Addr().String()
}

// Connect serves on a free loopback port, and returns a connection to it.
func Connect(server *grpc.Server) *grpc.ClientConn {
	return Must(grpc.NewClient(Serve(server, "127.0.0.1:0"), grpc.WithTransportCredentials(insecure.NewCredentials())))
}

// Accounts answers every call.
type Accounts struct {
	shopv1.UnimplementedAccountsServer
}

// Login implements the service.
func (Accounts) Login(context.Context, *shopv1.LoginRequest) (*shopv1.Session, error) {
	return &shopv1.Session{}, nil
}

// GetProfile implements the service.
func (Accounts) GetProfile(_ context.Context, req *shopv1.ProfileRequest) (*shopv1.Profile, error) {
	return &shopv1.Profile{Account: req.GetAccount()}, nil
}

// Search implements the service.
func (Accounts) Search(context.Context, *shopv1.Query) (*shopv1.Results, error) {
	return &shopv1.Results{}, nil
}
