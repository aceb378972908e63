// Batch is a job that is told no rate. It learns the server's limit from the
// first refusals, and finishes at that limit with no failed call.
package main

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/registry"
)

const workers, callsEach = 16, 10

func main() {
	limiter := demo.Must(interceptor.NewServer(interceptor.ServerConfig{PerClient: registry.Quota{Rate: 50, Burst: 10}}))
	defer limiter.Close()
	server := grpc.NewServer(limiter.ServerOptions()...)
	defer server.Stop()
	shopv1.RegisterAccountsServer(server, demo.Accounts{})
	conn := demo.Connect(server)
	defer conn.Close()

	pacer := demo.Must(interceptor.NewClient(interceptor.ClientConfig{FollowServer: true}))
	accounts := shopv1.NewAccountsClient(pacer.Wrap(conn))

	start := time.Now()
	var failed atomic.Int64
	var job sync.WaitGroup
	for range workers {
		job.Go(func() {
			for range callsEach {
				if _, err := accounts.GetProfile(context.Background(), &shopv1.ProfileRequest{}); err != nil {
					failed.Add(1)
				}
			}
		})
	}
	job.Wait()
	fmt.Println("The server allows 50 calls a second, with a burst of 10, so 160 calls take at least 3.0 s.")
	fmt.Printf("%d calls took %.1f s, and %d failed.\n", workers*callsEach, time.Since(start).Seconds(), failed.Load())
}
