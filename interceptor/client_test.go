package interceptor_test

import (
	"context"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/registry"
)

func newClient(t *testing.T, c interceptor.ClientConfig, policyText string) *interceptor.Client {
	t.Helper()
	if policyText != "" {
		c.Policy = Policy(t, policyText)
	}
	pacer, err := interceptor.NewClient(c)
	RequireNoError(t, err)
	t.Cleanup(func() { pacer.Close() })
	return pacer
}

func paced(t *testing.T, policyText string, echo *Echo) testv1.EchoClient {
	return testv1.NewEchoClient(newClient(t, interceptor.ClientConfig{}, policyText).Wrap(Connect(t, NewServer(echo))))
}

func TestEveryShapeIsPacedAndNeverRefused(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		pacer := newClient(t, interceptor.ClientConfig{Quota: registry.Quota{Rate: 10}}, "")
		limiter := Build(t, config{PerClient: registry.Quota{Rate: 10, Burst: 1}}, "")
		for _, client := range []testv1.EchoClient{
			serve(t, "{rate: 10/s, burst: 1}", &Echo{}, pacer.DialOptions()...),
			testv1.NewEchoClient(pacer.Wrap(Connect(t, NewServer(&Echo{}, limiter.ServerOptions()...)))),
		} {
			time.Sleep(time.Second)
			start := time.Now()
			for range 11 {
				RequireNoError(t, call(t.Context(), client))
			}
			Equal(t, "took", time.Since(start).Round(time.Microsecond), time.Second)
		}
	})
}

func TestAFailedWaitHasAUsableCode(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		echo, pacer := &Echo{}, newClient(t, interceptor.ClientConfig{Quota: registry.Quota{Rate: 1.0 / 60}}, "")
		client, start := testv1.NewEchoClient(pacer.Wrap(Connect(t, NewServer(echo)))), time.Now()
		within := func(timeout, cancelAfter time.Duration) codes.Code {
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			defer cancel()
			time.AfterFunc(cancelAfter, cancel)
			return status.Code(call(ctx, client))
		}
		Equal(t, "already expired", within(0, time.Hour), codes.DeadlineExceeded)
		RequireNoError(t, call(t.Context(), client))
		Equal(t, "past the deadline", within(time.Second, time.Hour), codes.DeadlineExceeded)
		RetryAfter(t, call(t.Context(), client), time.Minute) // past MaxWait
		Equal(t, "failing took", time.Since(start), 0)
		Equal(t, "cancelled", within(time.Hour, time.Second), codes.Canceled)
		Equal(t, "calls that the server saw", echo.Calls.Load(), 1)
		Equal(t, "with time enough", within(time.Hour, time.Hour), codes.OK)
		Equal(t, "took", time.Since(start).Round(time.Microsecond), time.Minute)
	})
}

func TestAClientsCallsMoveUpAndKeepTheirSpacing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		echo, pacer := &Echo{}, newClient(t, interceptor.ClientConfig{Quota: registry.Quota{Rate: 1}}, "")
		client := testv1.NewEchoClient(pacer.Wrap(Connect(t, NewServer(echo))))
		early, cancel := context.WithCancel(t.Context())
		for _, ctx := range []context.Context{t.Context(), early, early, t.Context()} {
			go unary(ctx, client) //nolint:errcheck // The server counts them.
			synctest.Wait()
		}
		cancel()
		synctest.Wait()
		start := time.Now()
		RequireNoError(t, unary(t.Context(), client))
		Equal(t, "the next call left at", time.Since(start).Round(time.Microsecond), 2*time.Second)
	})
}

func TestAWrappedStreamCanBeRetried(t *testing.T) {
	attempts := 0
	server := NewServer(&Echo{}, grpc.StreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		if attempts++; attempts == 1 {
			return status.Error(codes.Unavailable, "not yet")
		}
		return next(srv, stream)
	}))
	conn := Connect(t, server, grpc.WithStreamInterceptor(retry.StreamClientInterceptor(retry.WithMax(2))))
	RequireNoError(t, drain(testv1.NewEchoClient(newClient(t, interceptor.ClientConfig{FollowServer: true}, "").Wrap(conn)).ServerStream(t.Context(), &message{})))
}

func TestBulkCallsDoNotStarveHeartbeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := paced(t, "methods: {test.v1.Echo/Unary: {limits: {rate: 10/s}}, test.v1.Echo/Other: {limits: {rate: 1/s}}}", &Echo{})
		var bulk sync.WaitGroup
		for range 200 {
			bulk.Go(func() { Equal(t, "error", unary(t.Context(), client), nil) })
		}
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		_, err := client.Other(ctx, &message{})
		RequireNoError(t, err)
		Equal(t, "the heartbeat took", time.Since(start), 0)
		bulk.Wait()
		Equal(t, "the bulk took", time.Since(start).Round(time.Microsecond), 19900*time.Millisecond)
	})
}

func TestAClientKeysOnOutgoingMetadata(t *testing.T) {
	client := paced(t, ServerLimits("{rate: 1/h, key: 'metadata:tenant'}"), &Echo{})
	for _, tenant := range []string{"a", "b", ""} {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "tenant", tenant)
		RequireNoError(t, unary(ctx, client))
		Refusal(t, unary(ctx, client))
	}
}

func TestSentMessagesArePaced(t *testing.T) {
	for _, limit := range []string{"{rate: 10/s, unit: MESSAGES}", "{rate: 10kB/s, unit: BYTES}"} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			mustExchange(t, paced(t, ServerLimits(limit), &Echo{}), 21, sized(1000))
			Equal(t, "took", time.Since(start).Round(time.Microsecond), 2*time.Second)
		})
	}
}

func TestALocallyRefusedStreamEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		returned := make(chan struct{})
		stream, err := paced(t, ServerLimits("{rate: 1/h, unit: MESSAGES}"), &Echo{OnBidi: func(stream testv1.Echo_BidiServer) error {
			defer close(returned)
			<-stream.Context().Done()
			return nil
		}}).Bidi(t.Context())
		RequireNoError(t, err)
		RequireNoError(t, stream.Send(&message{}))
		synctest.Wait()
		Refusal(t, stream.Send(&message{}))
		<-stream.Context().Done()
		<-returned
		_, err = stream.Recv()
		Refusal(t, err)
	})
}

// recorded is a stream that counts what is sent on it, whatever its context.
type recorded struct {
	grpc.ClientStream
	sent int
}

func (r *recorded) SendMsg(any) error {
	r.sent++
	return nil
}

func TestNothingIsSentAfterARefusedMessage(t *testing.T) {
	inner := &recorded{}
	stream, err := newClient(t, interceptor.ClientConfig{}, ServerLimits("{rate: 1kB/h, burst: 1kB, unit: BYTES}")).Stream()(t.Context(), &grpc.StreamDesc{}, nil, Unary,
		func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
			return inner, nil
		})
	RequireNoError(t, err)
	RequireNoError(t, stream.SendMsg(sized(600)))
	Refusal(t, stream.SendMsg(sized(600)))
	Refusal(t, stream.SendMsg(sized(200))) // it would fit, but the stream would have a gap
	Equal(t, "sent", inner.sent, 1)
}

func TestAWaitingSendWakesWhenTheStreamEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stream, err := paced(t, ServerLimits("{rate: 1/20s, unit: MESSAGES}"), &Echo{OnBidi: func(testv1.Echo_BidiServer) error {
			time.Sleep(time.Second)
			return status.Error(codes.Aborted, "enough")
		}}).Bidi(t.Context())
		RequireNoError(t, err)
		start, sent := time.Now(), make(chan error)
		RequireNoError(t, stream.Send(&message{}))
		go func() { sent <- stream.Send(&message{}) }()
		_, err = stream.Recv()
		Equal(t, "status", status.Code(err), codes.Aborted)
		Equal(t, "send", <-sent, io.EOF)
		Equal(t, "took", time.Since(start), time.Second)
	})
}

func TestClientErrors(t *testing.T) {
	for expected, c := range map[string]interceptor.ClientConfig{
		"pace nothing": {},
		"no rate":      {Quota: registry.Quota{Burst: 1}},
		"servers only": {Policy: Policy(t, ServerLimits("{rate: 1/s, unit: RESPONSE_BYTES}"))},
		"no meaning":   {Policy: Policy(t, ServerLimits("{rate: 1/s, key: ip}"))},
		"negative":     {FollowServer: true, MaxWait: -1},
	} {
		_, err := interceptor.NewClient(c)
		RequireErrorContains(t, err, expected)
	}
}

func TestAClientHasNoFieldKeyForAStream(t *testing.T) {
	_, err := interceptor.NewClient(interceptor.ClientConfig{Policy: Policy(t, "methods: {test.v1.Echo/ServerStream: {limits: {rate: 1/s, key: 'field:text'}}}")})
	RequireErrorContains(t, err, "before its request", "metadata")
}
