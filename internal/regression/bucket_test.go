package regression_test

// A charge or a refund reaches the bucket of the key that the call was admitted with.

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"testing"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// runWithAuthentication serves httplimit, then authentication that sets X-User to alice, and then
// each inner entry point in turn. One limiter allows each user 2/h in both.
func runWithAuthentication(t *testing.T, test func(t *testing.T, limiter *interceptor.Server, call func(string, ...string) error)) {
	service := echoService{handle: doNothing}
	for name, newInnerHandler := range map[string]func(*interceptor.Server) http.Handler{
		"connectlimit": func(limiter *interceptor.Server) http.Handler {
			return service.newConnectHandler(connectlimit.HandlerOption(limiter))
		},
		"httplimit": func(limiter *interceptor.Server) http.Handler {
			return httplimit.Middleware(limiter, httplimit.Config{})(service.newConnectHandler())
		},
		"grpc.Server.ServeHTTP": func(limiter *interceptor.Server) http.Handler {
			return NewServer(&Echo{}, limiter.ServerOptions()...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			config := interceptor.ServerConfig{IP: keyfunc.ForwardedIP(netip.MustParsePrefix("127.0.0.0/8")), Key: keyfunc.Public(keyfunc.Metadata("x-user"))}
			limiter := Build(t, config, ServerLimits("{name: calls, rate: 2/h}"))
			inner := newInnerHandler(limiter)
			authenticate := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				r.Header.Set("X-User", "alice")
				inner.ServeHTTP(w, r)
			})
			test(t, limiter, startHTTPServer(t, httplimit.Middleware(limiter, httplimit.Config{})(authenticate)))
		})
	}
}

func TestNestedEntryPoints_AuthenticationSetsKey_ChargesUserAndRefundsAddress(t *testing.T) {
	for _, method := range []string{Unary, serverStream} {
		t.Run(method, func(t *testing.T) {
			runWithAuthentication(t, func(t *testing.T, limiter *interceptor.Server, call func(string, ...string) error) {
				admittedCount := 0
				for i := range 50 {
					if call(method, "X-Forwarded-For", fmt.Sprint("192.0.2.", i+1)) == nil {
						admittedCount++
					}
				}
				Equal(t, "calls admitted from 50 addresses", admittedCount, 2)
				Equal(t, "balance of an admitted address", getBalance(t, limiter, "calls", "ip:192.0.2.1"), 2)
				Equal(t, "balance of a refused address", getBalance(t, limiter, "calls", "ip:192.0.2.50"), 2)
			})
		})
	}
}

func TestNestedEntryPoints_AuthenticationReplacesKey_RefundsOriginalKey(t *testing.T) {
	runWithAuthentication(t, func(t *testing.T, limiter *interceptor.Server, call func(string, ...string) error) {
		RequireNoError(t, call(Unary, "X-User", "bob"))
		Equal(t, "alice's balance", getBalance(t, limiter, "calls", "x-user:alice"), 1)
		Equal(t, "bob's balance", getBalance(t, limiter, "calls", "x-user:bob"), 2)
	})
}

func TestCharge_UpdateAddsFieldKeyedLimit_ChargesFieldKey(t *testing.T) {
	const calls = `{name: calls, rate: 10/h, key: "field:text"}`
	const tokens = `{name: tokens, rate: 1000/30d, unit: CUSTOM, key: "field:text"}`
	for name, initialLimits := range map[string]string{
		"one limit":           calls,
		"a concurrency limit": `{name: permits, max_in_flight: 1, key: "field:text"}`,
		"three limits":        calls + ", {name: second, rate: 10/h}, {name: third, rate: 10/h, key: global}",
	} {
		t.Run(name, func(t *testing.T) {
			newPolicy := func(limits string) string { return "methods: {" + serverStream + ": {limits: [" + limits + "]}}" }
			limiter := Build(t, interceptor.ServerConfig{}, newPolicy(initialLimits))
			updatedPolicy := Policy(t, newPolicy(initialLimits+", "+tokens))
			server := grpc.NewServer(limiter.ServerOptions()...)
			testv1.RegisterEchoServer(server, echoService{handle: func(ctx context.Context, request *message) error {
				if len(request.GetTags()) == 0 {
					return nil
				}
				if err := limiter.Update(updatedPolicy); err != nil {
					return err
				}
				return interceptor.Charge(ctx, "tokens", 300)
			}})

			client := testv1.NewEchoClient(Connect(t, server))
			// The first call creates the buckets, so that the second is admitted as most calls are.
			for _, request := range []*message{{Text: "acme"}, {Text: "acme", Tags: []string{"update and charge"}}} {
				stream, err := client.ServerStream(t.Context(), request)
				for err == nil {
					_, err = stream.Recv()
				}
				Equal(t, "the stream's end", err, io.EOF)
			}
			Equal(t, "acme's balance", getBalance(t, limiter, "tokens", "text:acme"), 700)
		})
	}
}

func TestReservation_HandlerChangesKeyField_UsesOriginalKey(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, newStore storeFactory) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Store: newStore(t)},
			"methods: {"+Unary+`: {limits: [{name: tokens, rate: 1000/30d, unit: CUSTOM, key: "field:text"}]}}`)
		request := &message{Text: "acme"}
		RequireNoError(t, limiter.Handle(alice, Unary, request, func(ctx context.Context) {
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 900))
			request.Text = "globex"
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 10))
		}))
		Equal(t, "acme's balance", getBalance(t, limiter.Server, "tokens", "text:acme"), 990)
		Equal(t, "globex's balance", getBalance(t, limiter.Server, "tokens", "text:globex"), 1000)
	})
}
