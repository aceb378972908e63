// Monitored is a service with metrics, logs and the status page, and an HTTP
// side that shares its budgets. It makes its own traffic, so there is something
// to see.
//
//	go run -C examples/monitored .
//
// Then open http://127.0.0.1:9090/limits and http://127.0.0.1:9090/metrics. To
// unblock a tenant, paste what the page offers into examples/monitored/policy.yaml.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/logs"
	"github.com/grpclimit/grpclimit/observe/metrics"
	"github.com/grpclimit/grpclimit/observe/statuspage"
	"github.com/grpclimit/grpclimit/policy"
)

func newLimiter(provider *sdk.MeterProvider, admin *http.ServeMux) (*interceptor.Server, error) {
	meters, err := metrics.New(provider, "api")
	if err != nil {
		return nil, err
	}
	page := statuspage.New()
	admin.Handle("/limits", page)
	return interceptor.NewServer(interceptor.ServerConfig{
		Observers: []interceptor.Observer{meters, page, logs.New(slog.Default())},
		Key:       keyfunc.Public(keyfunc.Metadata("tenant")),
	})
}

// start serves until ctx ends, and returns the admin and HTTP API handlers.
func start(ctx context.Context, policyPath string) (admin *http.ServeMux, api http.Handler) {
	admin = http.NewServeMux()
	admin.Handle("/metrics", promhttp.Handler())
	limiter := demo.Must(newLimiter(sdk.NewMeterProvider(sdk.WithReader(demo.Must(prometheus.New()))), admin))
	if err := policy.Watch(ctx, policyPath, limiter.Update, limiter.ReportPolicyError); err != nil {
		log.Fatal(err)
	}

	server := grpc.NewServer(limiter.ServerOptions()...)
	shopv1.RegisterAccountsServer(server, demo.Accounts{})
	conn := demo.Connect(server)
	context.AfterFunc(ctx, func() {
		conn.Close()
		server.Stop()
		limiter.Close()
	})
	for tenant, perSecond := range map[string]time.Duration{"acme": 45, "globex": 12, "initech": 30} {
		go callUntilDone(metadata.AppendToOutgoingContext(ctx, "tenant", tenant), shopv1.NewAccountsClient(conn), time.Second/perSecond)
	}

	routes := http.NewServeMux()
	routes.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") })
	return admin, httplimit.Middleware(limiter, httplimit.Config{})(routes)
}

func callUntilDone(ctx context.Context, client shopv1.AccountsClient, interval time.Duration) {
	for i := 0; ctx.Err() == nil; i++ {
		go func() {
			// Refusals are the point here.
			if i%100 == 99 {
				_, _ = client.Login(ctx, &shopv1.LoginRequest{})
			} else {
				_, _ = client.GetProfile(ctx, &shopv1.ProfileRequest{})
			}
		}()
		time.Sleep(interval)
	}
}

func main() {
	adminAddr := flag.String("admin", "127.0.0.1:9090", "where to serve /limits and /metrics")
	apiAddr := flag.String("http", "127.0.0.1:8080", "where to serve the HTTP API")
	policyPath := flag.String("policy", "policy.yaml", "the policy file to follow")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	admin, api := start(ctx, *policyPath)
	for addr, handler := range map[*string]http.Handler{adminAddr: admin, apiAddr: api} {
		server := &http.Server{Handler: handler, ReadHeaderTimeout: 5 * time.Second}
		defer server.Close()
		go server.Serve(demo.Must(net.Listen("tcp", *addr))) //nolint:errcheck // It ends with Close.
	}
	log.Printf("open http://%s/limits", *adminAddr)
	<-ctx.Done()
}
