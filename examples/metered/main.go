// Metered is a gateway to a costly backend, on three replicas. It sells a monthly
// budget of tokens, a count of requests a minute, and five uploads at a time. It
// starts its own redis-server or valkey-server.
package main

import (
	"context"
	_ "embed"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

//go:embed policy.yaml
var terms []byte

// contracts stands for the billing data, which a real gateway would keep in memory.
var contracts = map[string]map[string]*grpclimitv1.Quota{
	"globex": {"tokens": {Rate: "5000000/month"}},
}

// tenantOf stands for authentication.
func tenantOf(ctx context.Context) string {
	return append(metadata.ValueFromIncomingContext(ctx, "tenant"), "")[0]
}

type gateway struct {
	shopv1.UnimplementedAccountsServer
	shopv1.UnimplementedIngestServer
}

const maxTokens = 1000

// backend knows what a query cost only once it has run.
func backend(*shopv1.Query) (results *shopv1.Results, tokens int) {
	time.Sleep(200 * time.Millisecond)
	return &shopv1.Results{}, 700
}

func (gateway) Search(ctx context.Context, query *shopv1.Query) (*shopv1.Results, error) {
	if err := interceptor.Reserve(ctx, "tokens", maxTokens); err != nil {
		return nil, err
	}
	results, used := backend(query)
	return results, interceptor.Charge(ctx, "tokens", used)
}

func (gateway) Upload(stream shopv1.Ingest_UploadServer) error {
	time.Sleep(time.Second)
	return stream.SendAndClose(&shopv1.Receipt{})
}

// newReplica's limiter, store and client last as long as the process.
func newReplica(redisAddr string) (*interceptor.Server, *grpc.ClientConn) {
	client := redis.NewClient(&redis.Options{Addr: redisAddr})
	limiter := demo.Must(interceptor.NewServer(interceptor.ServerConfig{
		Key:               keyfunc.Public(keyfunc.Custom("tenant", tenantOf)),
		Policy:            demo.Must(policy.Parse(terms)),
		IgnoreAnnotations: true,
		Store:             demo.Must(redisstore.New(client, redisstore.Config{Namespace: "gateway", Timeout: time.Second})),

		Quota: func(ctx context.Context, limitName string) *grpclimitv1.Quota {
			return contracts[tenantOf(ctx)][limitName]
		},
	}))
	server := grpc.NewServer(limiter.ServerOptions()...)
	shopv1.RegisterAccountsServer(server, gateway{})
	shopv1.RegisterIngestServer(server, gateway{})
	return limiter, demo.Connect(server)
}

func main() {
	addr := demo.FreeAddr()
	defer demo.StartRedis(addr)()
	var limiter *interceptor.Server
	replicas := make([]*grpc.ClientConn, 3)
	for i := range replicas {
		limiter, replicas[i] = newReplica(addr)
	}

	atOnce(50, "searches", "acme", replicas, search)
	left := demo.Must(limiter.Peek(context.Background(), "tokens", "tenant:acme"))[0]
	fmt.Printf("acme has %.0f of %d tokens left until %s\n", left.Tokens, left.Burst, time.Now().Add(left.FullIn).Round(time.Minute).UTC().Format(time.RFC1123))
	atOnce(90, "searches", "globex", replicas, search)
	atOnce(15, "uploads", "globex", replicas, upload)
}

func search(ctx context.Context, conn *grpc.ClientConn) error {
	_, err := shopv1.NewAccountsClient(conn).Search(ctx, &shopv1.Query{})
	return err
}

func upload(ctx context.Context, conn *grpc.ClientConn) error {
	_, err := demo.Must(shopv1.NewIngestClient(conn).Upload(ctx)).CloseAndRecv()
	return err
}

func atOnce(n int, what, tenant string, replicas []*grpc.ClientConn, call func(context.Context, *grpc.ClientConn) error) {
	ctx, errs := metadata.AppendToOutgoingContext(context.Background(), "tenant", tenant), make([]error, n)
	var calls sync.WaitGroup
	for i := range errs {
		calls.Go(func() { errs[i] = call(ctx, replicas[i%len(replicas)]) })
	}
	calls.Wait()
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	fmt.Printf("%s sends %d %s at once: %d served\n", tenant, n, what, n-len(errs))
	if len(errs) > 0 {
		fmt.Printf("  %s\n", status.Convert(errs[0]).Message())
	}
}
