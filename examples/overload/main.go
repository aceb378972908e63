// Overload sends a server twice what it can do, with and without ShedOverload,
// and counts the calls that finish in time. It takes about 13 seconds.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/grpclimit/grpclimit/interceptor"
)

const (
	connections = 8
	query       = 20 * time.Millisecond
	capacity    = connections * int(time.Second/query) // calls a second
	deadline    = 500 * time.Millisecond
	seconds     = 6
)

// service needs a connection from a small pool for each call.
type service struct {
	pb.UnimplementedTestServiceServer
	pool chan struct{}
}

func (s service) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	s.pool <- struct{}{}
	defer func() { <-s.pool }()
	time.Sleep(query)
	return &pb.Empty{}, nil
}

func main() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{ShedOverload: true})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	flood("unprotected", grpc.NewServer())
	flood("ShedOverload", grpc.NewServer(limiter.ServerOptions()...))
}

func flood(name string, server *grpc.Server) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	pb.RegisterTestServiceServer(server, service{pool: make(chan struct{}, connections)})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	var calls sync.WaitGroup
	var inTime atomic.Int64
	start := time.Now()
	for i := range 2 * capacity * seconds {
		time.Sleep(time.Duration(i)*time.Second/time.Duration(2*capacity) - time.Since(start))
		calls.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), deadline)
			defer cancel()
			if _, err := pb.NewTestServiceClient(conn).EmptyCall(ctx, &pb.Empty{}); err == nil {
				inTime.Add(1)
			}
		})
	}
	calls.Wait()
	fmt.Printf("%s: %d calls a second finished in time, of the %d it can do\n", name, inTime.Load()/seconds, capacity)
}
