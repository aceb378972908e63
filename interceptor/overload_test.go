package interceptor_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

func TestACancelledWaiterGivesItsTokenBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := &Events{}
		l, start := NewLimiter(t, config{Observers: []interceptor.Observer{events}}, ServerLimits("{rate: 1/s, max_wait: 2s}")), time.Now()
		l.Expect(alice, 1, 1)
		ctx, cancel := context.WithCancel(alice)
		time.AfterFunc(500*time.Millisecond, cancel)
		Equal(t, "code", status.Code(l.Call(ctx, Unary)), codes.Canceled)
		l.Expect(alice, 1, 1)
		Equal(t, "the next call went at", time.Since(start), time.Second)
		Equal(t, "abandoned after", events.With(interceptor.Abandoned)[0].Wait, 500*time.Millisecond)
		Equal(t, "delayed by", events.With(interceptor.Delayed)[0].Wait, 500*time.Millisecond)
	})
}

func TestALateRefundCreatesNoTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, "{"+ServerLimits("{rate: 10/s, key: global}")+", methods: {test.v1.Echo/Other: {limits: {rate: 1/m, max_wait: 1h}}}}")
		ctx, cancel := context.WithCancel(alice)
		for range 30 {
			go l.Call(ctx, Other) //nolint:errcheck // They are cancelled below.
			time.Sleep(100 * time.Millisecond)
		}
		l.Expect(bob, 20, 10)
		cancel()
		synctest.Wait()
		l.Expect(bob, 20, 0)
	})
}

func TestACallWaitsOnlyIfItFits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := NewLimiter(t, config{MaxWaiters: 3}, ServerLimits("{rate: 1/s, max_wait: 2s}")), time.Now()
		var waiters sync.WaitGroup
		queue := func(ctx context.Context, n int) {
			for range n {
				waiters.Go(func() { l.Expect(ctx, 1, 1) })
			}
			synctest.Wait()
		}
		queue(alice, 1)
		hurried, cancel := context.WithTimeout(alice, 900*time.Millisecond)
		defer cancel()
		RetryAfter(t, l.Call(hurried, Unary), time.Second)
		queue(alice, 2)
		RetryAfter(t, l.Call(alice, Unary), 3*time.Second) // past max_wait
		queue(bob, 2)
		for range 3 {
			RetryAfter(t, l.Call(bob, Unary), 2*time.Second) // past MaxWaiters, and not charged
		}
		Equal(t, "refusals took", time.Since(start), 0)
		waiters.Wait()
		Equal(t, "the queue took", time.Since(start), 2*time.Second)
	})
}

func TestConcurrencyLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limits := "{name: each, max_in_flight: %d}, {name: all, max_in_flight: 3, key: global}, {name: rate, rate: 5/h}"
		l := NewLimiter(t, config{}, ServerLimits(fmt.Sprintf(limits, 2)))
		hold := func(ctx context.Context) {
			go func() {
				RequireNoError(t, l.Handle(ctx, Unary, &message{}, func(context.Context) { time.Sleep(time.Second) }))
			}()
			synctest.Wait()
		}
		hold(alice)
		hold(alice)
		err := l.Call(alice, Unary)
		RetryAfter(t, err, 100*time.Millisecond)
		Equal(t, "reason", Refusal(t, err).Reason, "CONCURRENCY_LIMIT_EXCEEDED")
		hold(bob)
		Equal(t, "limit", Refusal(t, l.Call(bob, Unary)).Limit, "all")

		l.Reload(ServerLimits(fmt.Sprintf(limits, 1)))
		l.Expect(From("192.0.2.9"), 1, 0)
		time.Sleep(2 * time.Second)
		l.Expect(alice, 10, 3) // the refused call was not charged, and these give their permits back
		l.Expect(bob, 1, 1)
	})
}

func TestAnInFlightPermitNeverLeaks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handle := func(ctx context.Context, m *message) error {
			if m.GetText() == "panic" {
				panic("on purpose")
			}
			<-ctx.Done()
			return ctx.Err()
		}
		echo := &Echo{OnUnary: handle, OnBidi: func(stream testv1.Echo_BidiServer) error {
			m, _ := stream.Recv()
			return handle(stream.Context(), m)
		}}
		limiter := Build(t, config{}, ServerLimits("{max_in_flight: 2}"))
		client := testv1.NewEchoClient(Connect(t, NewServer(echo,
			grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(), limiter.Unary()),
			grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(), limiter.Stream()))))
		for i := range 150 {
			ctx, cancel := context.WithTimeout(t.Context(), []time.Duration{time.Nanosecond, time.Hour, time.Hour}[i%3])
			time.AfterFunc(time.Millisecond, cancel)
			m := &message{Text: []string{"expire", "cancel", "panic"}[i%3]}
			var err error
			if i%2 == 0 {
				_, err = client.Unary(ctx, m)
			} else if stream, openErr := client.Bidi(ctx); openErr == nil {
				_ = stream.Send(m)
				err = drain(stream, nil)
			}
			Equal(t, "refused", status.Code(err) == codes.ResourceExhausted, false)
			time.Sleep(2 * time.Millisecond)
		}
		for range 2 {
			stream, err := client.ClientStream(t.Context())
			RequireNoError(t, err)
			RequireNoError(t, stream.Send(&message{}))
		}
		synctest.Wait()
		Equal(t, "streams that were admitted", echo.Messages.Load(), 2)
		Refusal(t, unary(t.Context(), client))
	})
}

func TestIdleKeysHoldNoPermitMemory(t *testing.T) {
	l, before := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 1}")), LiveHeap()
	for i := range 50_000 {
		l.Expect(From(fmt.Sprintf("10.0.%d.%d", i>>8, i&255)), 1, 1)
	}
	if kept := LiveHeap() - before; kept > 200_000 {
		t.Errorf("%d bytes are still held", kept)
	}
}
