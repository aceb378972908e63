package connectlimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/connectlimit"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
)

type tenantKey struct{}

// auth stands for real authentication.
var auth connect.UnaryInterceptorFunc = func(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		return next(context.WithValue(ctx, tenantKey{}, "acme"), req)
	}
}

func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	return tenant
}

const loginProcedure = shopv1.Accounts_Login_FullMethodName // it is annotated with 5/m

// newAccountsHandler stands for the one that Connect generates.
func newAccountsHandler(service shopv1.AccountsServer, options ...connect.HandlerOption) (string, http.Handler) {
	return loginProcedure, connect.NewUnaryHandlerSimple(loginProcedure, service.Login, options...)
}

type accounts struct {
	shopv1.UnimplementedAccountsServer
}

func ExampleHandlerOption() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{Key: keyfunc.Custom("tenant", tenantOf)})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	mux := http.NewServeMux()
	mux.Handle(newAccountsHandler(accounts{}, connect.WithInterceptors(auth), connectlimit.HandlerOption(limiter)))

	edge, err := interceptor.NewServer(interceptor.ServerConfig{PerClient: registry.Quota{Rate: 500}, IgnoreAnnotations: true})
	if err != nil {
		log.Panic(err)
	}
	defer edge.Close()
	server := httptest.NewServer(httplimit.Middleware(edge, httplimit.Config{})(mux))
	defer server.Close()

	client := connect.NewClient[shopv1.LoginRequest, shopv1.Session](server.Client(), server.URL+loginProcedure)
	for range 6 {
		_, err = client.CallUnary(context.Background(), connect.NewRequest(&shopv1.LoginRequest{}))
	}
	if refusal, ok := connectlimit.AsRefusal(err); ok {
		fmt.Println(refusal.Limit, refusal.RetryAfter > 0)
	}
	// Output: shop.v1.Accounts/Login true
}
