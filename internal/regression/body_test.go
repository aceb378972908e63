package regression_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// The control has no outer entry point.
func TestNestedHTTPLimit_PerMethodBytesAndBufferedBody_MethodBucketIsCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, unit: BYTES, rate: 1000/h, per_method: true, max_wait: 0s}")+"\nmethods: {"+Unary[1:]+": {cost: 1}}")
		handler := httplimit.Middleware(limiter.Server, httplimit.Config{Method: func(*http.Request) string { return Unary }})(
			http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
		if inner := handler; !isControl {
			handler = httplimit.Middleware(limiter.Server, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				r.Body = io.NopCloser(strings.NewReader(string(body)))
				inner.ServeHTTP(w, r)
			}))
		}
		requireGrant(alice, t, limiter.Server, Unary, sizedMessage(1000)).Done(nil)
		Equal(t, "status of an upload to a method whose bucket is empty", postUpload(handler, 900, true).Code, http.StatusTooManyRequests)
	})
}

// HTTP/1.1 is the control.
func TestGETWithoutBody_SenderIsInByteDebt_IsAdmitted(t *testing.T) {
	for name, isHTTP2 := range map[string]bool{"http2": true, "control_http1": false} {
		t.Run(name, func(t *testing.T) {
			limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, unit: BYTES, rate: 100/h, max_wait: 0s}"))
			server := httptest.NewUnstartedServer(newBodyReadingHandler(limiter.Server))
			server.EnableHTTP2 = isHTTP2
			server.StartTLS()
			defer server.Close()
			requireGrant(From("127.0.0.1"), t, limiter.Server, Unary, sizedMessage(500)).Done(nil)
			response, err := server.Client().Get(server.URL)
			RequireNoError(t, err)
			defer response.Body.Close()
			Equal(t, "status over "+response.Proto, response.StatusCode, http.StatusOK)
		})
	}
}

func TestHTTPLimitRefusesBodyOfRPC_ConnectClientGetsRefusal(t *testing.T) {
	protocols := map[string]connect.ClientOption{"connect": connect.WithClientOptions(), "grpc": connect.WithGRPC(), "grpcweb": connect.WithGRPCWeb()}
	for name, protocol := range protocols {
		for _, unit := range []string{"BYTES", "RESPONSE_BYTES"} {
			t.Run(name+"/"+unit, func(t *testing.T) {
				quota := map[string]string{"BYTES": "20000/h, burst: 20000", "RESPONSE_BYTES": "0/s"}[unit]
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: "+quota+", max_wait: 0s, unit: "+unit+"}"))
				server, client := startH2CServer(t, httplimit.Middleware(limiter, httplimit.Config{})(echoService{handle: doNothing}.newConnectHandler()))
				_, err := connect.NewClient[message, message](client, server.URL+Unary, protocol).CallUnary(t.Context(), connect.NewRequest(newLargeMessage()))
				if _, isRefusal := connectlimit.AsRefusal(err); !isRefusal {
					t.Errorf("got %v, expected ResourceExhausted with the refusal's details", err)
				}
			})
		}
	}
}

func TestHTTPLimitRefusesBodyOfRPC_GRPCClientGetsRefusal(t *testing.T) {
	for _, name := range []string{"connectlimit", "grpcServer", "admissionControl"} {
		t.Run(name, func(t *testing.T) {
			limit := "{name: bytes, rate: 20000/h, burst: 20000, max_wait: 0s, unit: BYTES}"
			if name == "admissionControl" {
				limit = "{name: calls, rate: 0/s}"
			}
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(limit))
			handler := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
			if name == "grpcServer" {
				handler = NewServer(&Echo{})
			}
			server, _ := startH2CServer(t, httplimit.Middleware(limiter, httplimit.Config{})(handler))
			conn, err := grpc.NewClient("passthrough:///"+server.Listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
			RequireNoError(t, err)
			defer conn.Close()
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			_, err = testv1.NewEchoClient(conn).Unary(ctx, newLargeMessage())
			if _, isRefusal := interceptor.AsRefusal(err); !isRefusal {
				t.Errorf("got %v, expected ResourceExhausted with the refusal's details", err)
			}
		})
	}
}

func newLargeMessage() *message { return &message{Text: strings.Repeat("x", 100<<10)} }

// The control omits the read after the Reset.
func TestResetBetweenBodyReads_InnerEntryPointRefundsOnlyLaterRead(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 20000/d, unit: BYTES, window: CALENDAR, max_wait: 0s}"))
		config := httplimit.Config{Method: func(*http.Request) string { return Unary }}
		handler := httplimit.Middleware(limiter, config)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, err := io.ReadFull(r.Body, make([]byte, 10000))
			RequireNoError(t, err)
			RequireNoError(t, limiter.Reset(t.Context(), "bytes", aliceLabel))
			RequireNoError(t, sendOnNewStream(limiter, 15000))
			if !isControl {
				_, err = io.ReadFull(r.Body, make([]byte, 1))
				RequireNoError(t, err)
			}
			requireGrant(r.Context(), t, limiter, Unary, nil).Done(nil)
		}))
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", 10001))))
		if balance := getBalance(t, limiter, "bytes", aliceLabel); balance > 5000 {
			t.Errorf("the balance is %d after another stream spent 15000 of 20000, expected at most 5000", balance)
		}
	})
}

// The control's handler writes once more after the refused read.
func TestHTTPBodyRefusedAfterResponseBegan_ResponseIsAborted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 20000/h, burst: 20000, unit: BYTES, max_wait: 0s}"))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(w, r.Body); err != nil && isControl {
				_, _ = io.WriteString(w, "failed")
			}
		}))
		defer func() { Equal[any](t, "panic value", recover(), http.ErrAbortHandler) }()
		response := postBody(handler, strings.NewReader(strings.Repeat("a", 50000)))
		t.Errorf("got status %d with %d of 50000 bytes, expected an aborted response", response.Code, response.Body.Len())
	})
}

func TestBodyReadIsBlockedWhileWriteIsRefused_BytesThatItReadsAreCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: in, rate: 100000/d, window: CALENDAR, unit: BYTES}, {name: out, rate: 10/h, burst: 10, unit: RESPONSE_BYTES, max_wait: 0s}"))
		reader, writer := io.Pipe()
		postBody(httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			go func() { _, _ = r.Body.Read(make([]byte, 16000)) }()
			synctest.Wait()
			if !isControl {
				spendResponseBytes(t, limiter)
				if _, err := w.Write(make([]byte, 10)); err == nil {
					t.Error("Write succeeded, expected a refusal")
				}
			}
			_, _ = writer.Write(make([]byte, 16000))
			synctest.Wait()
		})), reader)
		Equal(t, "balance", getBalance(t, limiter, "in", aliceLabel), 84000)
	})
}

func spendResponseBytes(t *testing.T, limiter *interceptor.Server) {
	grant := requireGrant(alice, t, limiter, Unary, &message{})
	RequireNoError(t, grant.Sending(sizedMessage(10)))
	grant.Done(nil)
}
