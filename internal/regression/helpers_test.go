package regression_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"
	"github.com/redis/go-redis/v9"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/registry"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

type message = testv1.Message

const serverStream = testv1.Echo_ServerStream_FullMethodName

// alice is the context of a call from the client with the label ip:192.0.2.1.
var alice = From("192.0.2.1")

// storeFactory returns an empty store that closes with the test. A nil store is the limiter's own registry.
type storeFactory func(*testing.T) registry.Store

// startRedis starts one server, on which each store has a namespace of its own.
func startRedis(t *testing.T) storeFactory {
	server := redistest.Start(t, "")
	var storeCount atomic.Int64
	return func(t *testing.T) registry.Store {
		client := redis.NewClient(&redis.Options{Addr: server.Addr, ReadTimeout: time.Minute})
		store, err := redisstore.New(client, redisstore.Config{Namespace: fmt.Sprint("test", storeCount.Add(1)), Timeout: time.Minute})
		RequireNoError(t, err)
		t.Cleanup(func() {
			store.Close()
			client.Close()
		})
		return store
	}
}

func runOnEachStore(t *testing.T, test func(*testing.T, storeFactory)) {
	t.Run("memory", func(t *testing.T) { test(t, func(*testing.T) registry.Store { return nil }) })
	t.Run("redis", func(t *testing.T) { test(t, startRedis(t)) })
}

// getBalance returns the whole tokens in one client's bucket.
func getBalance(t *testing.T, limiter *interceptor.Server, limitName, label string) int {
	t.Helper()
	balances, err := limiter.Peek(t.Context(), limitName, label)
	RequireNoError(t, err)
	return int(balances[0].Tokens)
}

// startHTTPServer serves HTTP/2 on loopback. Its result makes one call in the gRPC protocol, with
// headers given as names and values, and returns after handler has, so that no permit is still held.
func startHTTPServer(t *testing.T, handler http.Handler) (call func(method string, headers ...string) error) {
	handlerReturned := make(chan struct{}, 1)
	server, client := startH2CServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() { handlerReturned <- struct{}{} }()
		handler.ServeHTTP(w, r)
	}))

	return func(method string, headers ...string) error {
		request := connect.NewRequest(&message{})
		for i := 0; i < len(headers); i += 2 {
			request.Header().Set(headers[i], headers[i+1])
		}
		_, err := connect.NewClient[message, message](client, server.URL+method, connect.WithGRPC()).CallUnary(t.Context(), request)
		select {
		case <-handlerReturned:
		case <-time.After(time.Minute):
			t.Fatalf("the handler of %s has not returned; the call's error is %v", method, err)
		}
		return err
	}
}

// echoService runs handle in Unary and ServerStream, and then sends the request back.
type echoService struct {
	testv1.UnimplementedEchoServer
	handle func(context.Context, *message) error
}

func (s echoService) Unary(ctx context.Context, request *message) (*message, error) {
	return request, s.handle(ctx, request)
}

func (s echoService) ServerStream(request *message, stream testv1.Echo_ServerStreamServer) error {
	if err := s.handle(stream.Context(), request); err != nil {
		return err
	}
	return stream.Send(request)
}

// newConnectHandler serves the same two methods with Connect.
func (s echoService) newConnectHandler(options ...connect.HandlerOption) http.Handler {
	mux := http.NewServeMux()
	mux.Handle(Unary, connect.NewUnaryHandlerSimple(Unary, s.Unary, options...))
	mux.Handle(serverStream, connect.NewServerStreamHandlerSimple(serverStream,
		func(ctx context.Context, request *message, stream *connect.ServerStream[message]) error {
			if err := s.handle(ctx, request); err != nil {
				return err
			}
			return stream.Send(request)
		}, options...))
	return mux
}

func doNothing(context.Context, *message) error { return nil }

const aliceLabel = "ip:192.0.2.1"

func requireGrant(ctx context.Context, t *testing.T, limiter *interceptor.Server, method string, request any) *interceptor.Grant {
	t.Helper()
	grant, err := limiter.Admit(ctx, method, request)
	RequireNoError(t, err)
	return grant
}

// admissionResult is written by the goroutine of startAdmission. Read it after synctest.Wait.
type admissionResult struct {
	hasReturned bool
	err         error
}

// startAdmission starts a call that finishes as soon as it is admitted.
func startAdmission(ctx context.Context, limiter *interceptor.Server, method string) *admissionResult {
	result := new(admissionResult)
	go func() {
		grant, err := limiter.Admit(ctx, method, &message{})
		if err == nil {
			grant.Done(nil)
		}
		result.hasReturned, result.err = true, err
	}()
	synctest.Wait()
	return result
}

func startCallWithReservation(t *testing.T, limiter *interceptor.Server, amount int) *interceptor.Grant {
	t.Helper()
	grant := requireGrant(alice, t, limiter, Unary, &message{})
	RequireNoError(t, interceptor.Reserve(grant.Context(), "tokens", amount))
	return grant
}

// reserveAndCharge makes one call that reserves amount and charges all of it.
func reserveAndCharge(limiter *interceptor.Server, amount int) error {
	grant, err := limiter.Admit(alice, Unary, &message{})
	if err != nil {
		return err
	}
	defer grant.Done(nil)
	if err := interceptor.Reserve(grant.Context(), "tokens", amount); err != nil {
		return err
	}
	return interceptor.Charge(grant.Context(), "tokens", amount)
}

func formatTimeAfter(delay time.Duration) string {
	return time.Now().Add(delay).UTC().Format(time.RFC3339)
}

// timedResult is written by the goroutine of startTimed. Read it after that goroutine has ended.
type timedResult struct {
	hasReturned bool
	elapsed     time.Duration
	err         error
}

func startTimed(operation func() error) *timedResult {
	result, start := new(timedResult), time.Now()
	go func() {
		err := operation()
		*result = timedResult{true, time.Since(start), err}
	}()
	synctest.Wait()
	return result
}

func advanceClock(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

// sizedMessage has that many bytes.
type sizedMessage int

func (m sizedMessage) Size() int { return int(m) }

func withUser(ctx context.Context, user string) context.Context {
	return metadata.NewIncomingContext(ctx, metadata.Pairs("user", user))
}

func postJSON(handler http.Handler) *httptest.ResponseRecorder {
	request, recorder := httptest.NewRequest(http.MethodPost, Unary, strings.NewReader("{}")), httptest.NewRecorder()
	request.Header.Set("Content-Type", "application/json")
	handler.ServeHTTP(recorder, request)
	return recorder
}

const hourlyBudget = "{name: tokens, rate: 1000/d, unit: CUSTOM, window: CALENDAR}"

// runWithControl runs test on a fake clock twice. The control omits the step that the test is about.
func runWithControl(t *testing.T, test func(t *testing.T, isControl bool)) {
	for name, isControl := range map[string]bool{"case": false, "control": true} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, isControl) }) })
	}
}

func formatAliceOverride(limitName, fields string) string {
	return fmt.Sprintf("\noverrides: [{limit: %s, client: %q, %s}]", limitName, aliceLabel, fields)
}

func newTierFunction(tier *string) func(context.Context) string {
	return func(context.Context) string { return *tier }
}

// formatOverride is formatAliceOverride for one that ends after duration, unless that is zero.
func formatOverride(limitName, quota string, duration time.Duration) string {
	if duration != 0 {
		quota += ", until: " + formatTimeAfter(duration)
	}
	return formatAliceOverride(limitName, quota)
}

func getProTier(context.Context) string { return "pro" }

// startH2CServer serves handler over unencrypted HTTP/2 on loopback.
func startH2CServer(t *testing.T, handler http.Handler) (*httptest.Server, *http.Client) {
	server := httptest.NewUnstartedServer(handler)
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	server.Config.Protocols = protocols
	server.Start()
	t.Cleanup(server.Close)
	client := &http.Client{Transport: &http.Transport{Protocols: protocols}}
	t.Cleanup(client.CloseIdleConnections)
	return server, client
}
