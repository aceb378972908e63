package interceptor_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// exchange sends n messages while it receives their echoes, and returns the status.
func exchange(ctx context.Context, client testv1.EchoClient, n int, m *message) (stream testv1.Echo_BidiClient, err error) {
	if stream, err = client.Bidi(ctx); err != nil {
		return nil, err
	}
	var sender sync.WaitGroup
	sender.Go(func() {
		for range n {
			_ = stream.Send(m) // Recv has the status
		}
	})
	for i := 0; i < n && err == nil; i++ {
		_, err = stream.Recv()
	}
	sender.Wait()
	return stream, drain(stream, err)
}

func mustExchange(t *testing.T, client testv1.EchoClient, n int, m *message) {
	if _, err := exchange(t.Context(), client, n, m); err != nil {
		t.Error(err)
	}
}

// sized returns a message of n bytes, for n from 131 to 16,386.
func sized(n int) *message { return &message{Data: make([]byte, n-3)} }

func TestMessagesArePacedAndNoneIsLost(t *testing.T) {
	for name, c := range map[string]struct {
		limit         string
		streams, each int
		message       *message
		took          time.Duration
	}{
		"one stream":              {"{rate: 10/s, unit: MESSAGES}", 1, 50, &message{}, 4 * time.Second},
		"streams share a budget":  {"{rate: 10/s, unit: MESSAGES}", 5, 10, &message{}, 4 * time.Second},
		"end of stream is free":   {"{rate: 10/h, unit: MESSAGES}", 1, 10, &message{}, 0},
		"bytes":                   {"{rate: 2kB/s, unit: BYTES}", 1, 10, sized(1000), 4 * time.Second},
		"larger than the burst":   {"{rate: 1kB/s, unit: BYTES}", 1, 3, sized(5000), 10 * time.Second},
		"shadow never slows them": {"{rate: 1/h, unit: MESSAGES, shadow: true}", 1, 50, &message{}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				echo, start := &Echo{}, time.Now()
				client := serve(t, c.limit, echo)
				var streams sync.WaitGroup
				for range c.streams {
					streams.Go(func() { mustExchange(t, client, c.each, c.message) })
				}
				streams.Wait()
				Equal(t, "took", time.Since(start).Round(time.Microsecond), c.took)
				Equal(t, "received", echo.Messages.Load(), int64(c.streams*c.each))
			})
		})
	}
}

func TestTheSenderIsSlowedByFlowControl(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, config{}, ServerLimits("{rate: 16kB/s, unit: BYTES}"))
		server := NewServer(&Echo{}, append(limiter.ServerOptions(), grpc.StaticStreamWindowSize(1<<16))...)
		stream, err := testv1.NewEchoClient(Connect(t, server)).ClientStream(t.Context())
		RequireNoError(t, err)
		start := time.Now()
		for range 100 {
			RequireNoError(t, stream.Send(sized(16_000)))
		}
		if took := time.Since(start); took < 85*time.Second {
			t.Errorf("100 seconds' worth was sent in %v", took)
		}
		RequireNoError(t, drain(stream, nil))
	})
}

func TestARequestIsOneMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := serve(t, "{name: calls, rate: 9/h}, {name: messages, rate: 2/h, unit: MESSAGES}", &Echo{})
		RequireNoError(t, drain(client.ServerStream(t.Context(), &message{})))
		RequireNoError(t, unary(t.Context(), client))
		RetryAfter(t, unary(t.Context(), client), 30*time.Minute)
	})
}

func TestARefusalInMidStreamEndsItEvenIfSwallowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cause error
		echo := &Echo{OnBidi: func(stream testv1.Echo_BidiServer) error {
			ctx := stream.Context()
			for m, err := stream.Recv(); err == nil; m, err = stream.Recv() {
				_ = stream.Send(m)
			}
			<-ctx.Done()
			cause = context.Cause(ctx)
			return nil
		}}
		stream, err := exchange(t.Context(), serve(t, "{rate: 3/3s, unit: MESSAGES, max_wait: 500ms}", echo), 10, &message{})
		RetryAfter(t, err, time.Second)
		Refusal(t, cause)
		Equal(t, "pushback values", len(stream.Trailer()[pushback]), 1)
	})
}

func TestTrailersDoNotGrowWithMessages(t *testing.T) {
	limiter := Build(t, config{ReportRemaining: true}, ServerLimits("{name: a, rate: 1/s}, {name: b, rate: 10000/1000d, unit: MESSAGES, max_wait: 0s}"))
	stream, err := exchange(t.Context(), testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, limiter.ServerOptions()...))), 10_001, &message{})
	Refusal(t, err)
	for name, values := range stream.Trailer() {
		Equal(t, name, len(values), 1)
	}
}

func TestUpdateReachesOpenStreams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, echo := Build(t, config{}, ""), &Echo{}
		stream, err := testv1.NewEchoClient(Connect(t, NewServer(echo, limiter.ServerOptions()...))).ClientStream(t.Context())
		RequireNoError(t, err)
		step := func(limit string, send int, wait time.Duration, expected int64) {
			t.Helper()
			RequireNoError(t, limiter.Update(Policy(t, ServerLimits(limit))))
			for range send {
				RequireNoError(t, stream.Send(&message{}))
			}
			synctest.Sleep(wait)
			Equal(t, "received under "+limit, echo.Messages.Load(), expected)
		}
		step("", 5, 0, 5)
		step("{rate: 1/h, unit: MESSAGES}", 20, time.Second, 6)
		step("{rate: 1/s, unit: MESSAGES}", 0, 3*time.Second, 9) // a waiting message wakes
		step("{rate: 1/m, unit: MESSAGES}", 0, 30*time.Second, 9)
		step("", 0, 0, 25)
	})
}

// endless is a stream that always has a message.
type endless struct{ grpc.ServerStream }

func (endless) Context() context.Context { return From("192.0.2.7", "k", "v") }
func (endless) RecvMsg(any) error        { return nil }

func TestAMessageThatNeedNotWaitDoesNotAllocate(t *testing.T) {
	limiter := Build(t, config{}, ServerLimits("{name: a, rate: 1e9/s, unit: MESSAGES, key: 'metadata:k'}, {name: b, rate: 1TB/s, unit: BYTES}"))
	info := &grpc.StreamServerInfo{FullMethod: testv1.Echo_Bidi_FullMethodName, IsClientStream: true}
	RequireNoError(t, limiter.Stream()(nil, endless{}, info, func(_ any, stream grpc.ServerStream) error {
		m := sized(1000)
		Allocations(t, 0, func() { RequireNoError(t, stream.RecvMsg(m)) })
		return nil
	}))
}

func TestAMessageThatCannotBeMeasuredIsNotFree(t *testing.T) {
	info := &grpc.StreamServerInfo{FullMethod: "/proxied.Service/Method", IsClientStream: true}
	receive := func(limit string) error {
		return Build(t, config{}, ServerLimits(limit)).Stream()(nil, endless{}, info, func(_ any, stream grpc.ServerStream) error {
			return stream.RecvMsg(&struct{ frame []byte }{})
		})
	}
	RequireErrorContains(t, receive("{rate: 1/s, unit: BYTES}"), "Internal", "Size() int")
	RequireNoError(t, receive("{rate: 1/s, unit: BYTES, shadow: true}"))
}

func TestChargeOnAStreamAndThroughTwoLimiters(t *testing.T) {
	outer := Build(t, config{}, ServerLimits("{name: rows, rate: 10/h, unit: CUSTOM}"))
	inner := Build(t, config{}, ServerLimits("{name: tokens, rate: 99/h, unit: CUSTOM}"))
	echo := &Echo{OnBidi: func(stream testv1.Echo_BidiServer) error { return interceptor.Charge(stream.Context(), "rows", 10) }}
	client := testv1.NewEchoClient(Connect(t, NewServer(echo, append(outer.ServerOptions(), inner.ServerOptions()...)...)))
	RequireNoError(t, drain(client.Bidi(t.Context())))
	Equal(t, "limit", Refusal(t, drain(client.Bidi(t.Context()))).Limit, "rows")
}

func TestBlockingAClientEndsAStreamThatGoesOnCharging(t *testing.T) {
	const limit = "{name: tokens, rate: 1000/d, unit: CUSTOM"
	l := NewLimiter(t, config{}, ServerLimits(limit+"}"))
	grant, sent := admitted(alice, t, l, testv1.Echo_ServerStream_FullMethodName, nil), 0
	defer grant.Done(nil)
	RequireNoError(t, grant.Received(&testv1.Message{}))
	l.Reload(ServerLimits(limit + ", overrides: {'ip:192.0.2.7': {rate: 0/s}}}"))
	for sent < 50 && interceptor.Charge(grant.Context(), "tokens", 1) == nil && grant.Sending(&testv1.Message{}) == nil {
		sent++
	}
	Equal(t, "sent", sent, 1)
}

func TestAStreamThatIsInDebtAtItsOpeningHoldsAndPaysNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limits = "{name: calls, rate: 10/d, window: CALENDAR}, {name: concurrency, max_in_flight: 1}, {name: bytes, rate: 10/s, unit: BYTES"
		l := NewLimiter(t, config{}, ServerLimits(limits+", max_wait: 0s}"))
		first := admitted(alice, t, l, testv1.Echo_Bidi_FullMethodName, nil)
		RequireNoError(t, first.ReceivedBytes(1000))
		first.Done(nil)
		_, err := l.Admit(alice, testv1.Echo_Bidi_FullMethodName, nil)
		Equal(t, "refused", fmt.Sprint(Refusal(t, err).Limit, leftOf(t, l, "calls")), "bytes9")

		l.Reload(ServerLimits(limits + "}"))
		go func() { admitted(alice, t, l, testv1.Echo_Bidi_FullMethodName, nil).Done(nil) }()
		time.Sleep(98 * time.Second)
		Equal(t, "while it waits", fmt.Sprint(leftOf(t, l, "calls"), leftOf(t, l, "concurrency")), "9 1")
		time.Sleep(2 * time.Second)
		Equal(t, "afterwards", leftOf(t, l, "calls"), 8)
	})
}

func TestDoneWhileAStreamWaitsToOpenLeaksNoPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{Cost: func(context.Context, string, any) int { return 1 }}, ServerLimits("{name: a, max_in_flight: 1, max_wait: 5s}"))
		first, second := admitted(alice, t, l, Unary, &testv1.Message{}), admitted(alice, t, l, testv1.Echo_ServerStream_FullMethodName, nil)
		go func() { _ = second.Received(&testv1.Message{}) }()
		synctest.Wait()
		second.Done(context.Canceled)
		first.Done(nil)
		synctest.Wait()
		Equal(t, "free permits", leftOf(t, l, "a"), 1)
	})
}

func TestABudgetThatComesInMidStreamFindsTheRequestsKey(t *testing.T) {
	const calls = "{name: calls, rate: 100/s, key: 'field:text'}"
	l := NewLimiter(t, config{}, ServerLimits(calls))
	grant := admitted(alice, t, l, testv1.Echo_ServerStream_FullMethodName, nil)
	defer grant.Done(nil)
	RequireNoError(t, grant.Received(&testv1.Message{Text: "bob"}))
	l.Reload(ServerLimits(calls + ", {name: tokens, rate: 1000/100d, unit: CUSTOM, key: 'field:text'}"))
	RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 100))
	Equal(t, "left", int(peek(t, l, "tokens", "text:bob").Tokens), 900)
}

func TestAFullConcurrencyLimitRefusesAStreamThatCouldHaveWaitedForItsDebt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: concurrency, max_in_flight: 1}, {name: bytes, rate: 10/s, unit: BYTES}"))
		ctx, cancel := context.WithTimeout(alice, time.Hour)
		defer cancel()
		refusedAfter := func(expected time.Duration) {
			start := time.Now()
			_, err := l.Admit(ctx, testv1.Echo_Bidi_FullMethodName, nil)
			refusal, _ := interceptor.AsRefusal(err)
			Equal(t, "refusal", fmt.Sprint(refusal.Limit, time.Since(start).Round(time.Second)), fmt.Sprint("concurrency", expected))
		}
		first := admitted(alice, t, l, testv1.Echo_Bidi_FullMethodName, nil)
		RequireNoError(t, first.ReceivedBytes(100))
		refusedAfter(0)
		first.Done(nil)
		go admitted(alice, t, l, testv1.Echo_Bidi_FullMethodName, nil)
		synctest.Wait()
		refusedAfter(9 * time.Second)
	})
}
