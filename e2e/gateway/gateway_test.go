package gateway_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpclimit/grpclimit/e2e/gateway"
	shopgateway "github.com/grpclimit/grpclimit/e2e/gateway/shop/v1"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/keyfunc"
)

type accounts struct {
	shopv1.UnimplementedAccountsServer
}

func (accounts) GetProfile(context.Context, *shopv1.ProfileRequest) (*shopv1.Profile, error) {
	return &shopv1.Profile{}, nil
}

func TestCallersAreToldApartAndRefusedWith429(t *testing.T) {
	gatewayAddress := netip.MustParsePrefix("127.0.0.1/32")
	limiter := Build(t, interceptor.ServerConfig{
		IP:  keyfunc.ForwardedIP(gatewayAddress),
		Key: keyfunc.Metadata("x-api-key"),
	}, ServerLimits("{name: per-key, rate: 1/m}, {name: per-address, rate: 2/m, key: ip}"))
	server := grpc.NewServer(limiter.ServerOptions()...)
	shopv1.RegisterAccountsServer(server, accounts{})
	mux := gateway.NewMux()
	RequireNoError(t, shopgateway.RegisterAccountsHandlerFromEndpoint(t.Context(), mux, Listen(t, server), []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}))
	front := httptest.NewTestServer(t, mux)
	front.Start() // on loopback, as the test dials from several addresses

	for i, c := range []struct{ from, key, refusedBy string }{
		{"127.0.0.2", "a", ""},
		{"127.0.0.3", "a", "per-key"},
		{"127.0.0.2", "b", ""},
		{"127.0.0.2", "c", "per-address"},
		{"127.0.0.3", "c", ""},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, front.URL+shopv1.Accounts_GetProfile_FullMethodName, strings.NewReader("{}"))
		RequireNoError(t, err)
		request.Header.Set("X-Api-Key", c.key)
		request.Header.Set("X-Forwarded-For", "203.0.113."+strconv.Itoa(i)) // the caller's word, which must not count
		dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(c.from)}}
		response, err := (&http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}).RoundTrip(request)
		RequireNoError(t, err)
		body, err := io.ReadAll(response.Body)
		RequireNoError(t, err)
		response.Body.Close()
		if c.refusedBy == "" {
			Equal(t, "status", response.StatusCode, http.StatusOK)
			continue
		}
		Equal(t, "status", response.StatusCode, http.StatusTooManyRequests)
		Contains(t, string(body), c.refusedBy, "RetryInfo")
		seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
		Equal(t, "Retry-After fits", seconds >= 25 && seconds <= 76, true)
	}
}
