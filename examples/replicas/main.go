// Replicas runs three servers against one Redis, and shows their shared limit,
// an outage and the recovery. It starts its own redis-server or valkey-server.
package main

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/registry"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

func main() {
	logging.Disable() // go-redis would log each failed dial
	addr := demo.FreeAddr()
	stopRedis := demo.StartRedis(addr)

	var replicas []shopv1.AccountsClient
	for range 3 {
		replicas = append(replicas, shopv1.NewAccountsClient(demo.Connect(demo.Must(newReplica(addr)))))
	}
	fmt.Println("Three replicas have a global limit of 30 calls a minute. Each round sends 90.")
	time.Sleep(2 * time.Second) // they count each other once a second
	round("Redis is up, and they share the limit", replicas)
	stopRedis()
	time.Sleep(time.Second) // they remember a refusal that long
	round("Redis is down, and they know that the limit is spent", replicas)
	defer demo.StartRedis(addr)()
	time.Sleep(4 * time.Second)
	round("Redis is back, empty, and they share again", replicas)
}

// newReplica's limiter, store and client last as long as the process.
func newReplica(redisAddr string) (*grpc.Server, error) {
	client := redis.NewClient(&redis.Options{Addr: redisAddr})
	store, err := redisstore.New(client, redisstore.Config{Namespace: "shop"})
	if err != nil {
		return nil, err
	}
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{
		Global: registry.Quota{Rate: 0.5, Burst: 30},
		Store:  store,
	})
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(limiter.ServerOptions()...)
	shopv1.RegisterAccountsServer(server, demo.Accounts{})
	return server, nil
}

func round(title string, replicas []shopv1.AccountsClient) {
	admitted, total := make([]int, len(replicas)), 0
	for i, replica := range replicas {
		for range 30 {
			if _, err := replica.GetProfile(context.Background(), &shopv1.ProfileRequest{}); err == nil {
				admitted[i]++
				total++
			}
		}
	}
	fmt.Printf("%s: %d admitted, by replica %v\n", title, total, admitted)
}
