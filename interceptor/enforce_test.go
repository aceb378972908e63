package interceptor_test

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/registry"
)

func TestALimitInShadowRunsBesideTheOneOfItsName(t *testing.T) {
	const tight = testv1.Annotated_Tight_FullMethodName
	events := &Events{}
	l := NewLimiter(t, config{Services: []string{"test.v1.Annotated"}, PerClient: registry.Quota{Rate: 1e-4, Burst: 5}, Observers: []interceptor.Observer{events}},
		"{server: {limits: {name: per-client, rate: 99/h, shadow: true}}, methods: {"+tight+": {limits: {rate: 1/h, key: ip, shadow: true}}}}")
	Equal(t, "under the annotation", l.Passes(alice, tight, 2), 2)
	Equal(t, "the trial would have refused", len(events.With(interceptor.ShadowRefused)), 1)
	Equal(t, "its name", events.With(interceptor.ShadowRefused)[0].Limit, tight[1:])
	Equal(t, "past the annotation", l.Passes(alice, tight, 50), 0)
	l.Expect(bob, 50, 5)

	l.Reload("{shadow: true, methods: {" + tight + ": {limits: {rate: 1/h, shadow: true}}}}")
	Equal(t, "with the whole policy in shadow", l.Passes(alice, tight, 50), 50)
}

func TestALimitInShadowEndsNoExemption(t *testing.T) {
	const exempt = testv1.Annotated_Exempt_FullMethodName
	events := &Events{}
	l := NewLimiter(t, config{Services: []string{"test.v1.Annotated"}, Observers: []interceptor.Observer{events}}, "methods: {"+exempt+": {limits: {rate: 5/h, shadow: true}}}")
	Equal(t, "passed", l.Passes(alice, exempt, 50), 50)
	Equal(t, "would have refused", len(events.With(interceptor.ShadowRefused)), 45)
}

func TestASpentBudgetEndsAStream(t *testing.T) {
	reply := func(stream testv1.Echo_BidiServer) error {
		if err := interceptor.Charge(stream.Context(), "tokens", 500); err != nil {
			return err
		}
		return stream.Send(&message{})
	}
	for name, handler := range map[string]func(testv1.Echo_BidiServer) error{
		"a reply to each message": func(stream testv1.Echo_BidiServer) (err error) {
			for err == nil {
				if _, err = stream.Recv(); err == nil {
					err = reply(stream)
				}
			}
			return err
		},
		"replies alone": func(stream testv1.Echo_BidiServer) (err error) {
			for i := 0; i < 100 && err == nil; i++ {
				err = reply(stream)
			}
			return err
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			stream, err := serve(t, "{name: tokens, rate: 1000/d, unit: CUSTOM}", &Echo{OnBidi: handler}).Bidi(t.Context())
			RequireNoError(t, err)
			served := -1
			for ; err == nil && served < 100; served++ {
				_ = stream.Send(&message{})
				_, err = stream.Recv()
			}
			Equal(t, name, served, 2)
			Equal(t, "limit", Refusal(t, err).Limit, "tokens")
		})
	}
}

func TestABudgetThatAnUpdateAddsCoversOpenStreams(t *testing.T) {
	limiter := Build(t, config{}, "")
	RequireNoError(t, drain(testv1.NewEchoClient(Connect(t, NewServer(&Echo{OnBidi: func(stream testv1.Echo_BidiServer) error {
		ctx := stream.Context()
		RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{name: rows, rate: 5/h, unit: CUSTOM}"))))
		return interceptor.Charge(ctx, "rows", 5)
	}}, limiter.ServerOptions()...))).Bidi(t.Context())))
}

// decoding counts the messages that a server reads, before any limiter sees them.
type decoding struct {
	grpc.ServerStream
	count *atomic.Int64
}

func (d decoding) RecvMsg(m any) error {
	err := d.ServerStream.RecvMsg(m)
	if err == nil {
		d.count.Add(1)
	}
	return err
}

func TestWhatWasReceivedIsCharged(t *testing.T) {
	for _, c := range []struct {
		maxWait string
		senders int
	}{{"", 1}, {"", 2}, {", max_wait: 10ms", 1}} {
		synctest.Test(t, func(t *testing.T) {
			var decoded atomic.Int64
			count := grpc.ChainStreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				return next(srv, decoding{stream, &decoded})
			})
			limiter := Build(t, config{}, ServerLimits("{name: a, rate: 100KiB/s, unit: BYTES"+c.maxWait+"}, {name: b, max_in_flight: 2}"))
			client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, append([]grpc.ServerOption{count}, limiter.ServerOptions()...)...)))
			var senders sync.WaitGroup
			for range c.senders {
				senders.Go(func() {
					for range 190 {
						ctx, cancel := context.WithCancel(t.Context())
						if stream, err := client.ClientStream(ctx); err == nil {
							_ = stream.Send(&message{Data: make([]byte, 97<<10)})
						}
						time.Sleep(20 * time.Millisecond)
						cancel()
						time.Sleep(time.Millisecond)
					}
				})
			}
			senders.Wait()
			if got := decoded.Load(); got < 4 || got > 5+2 {
				t.Errorf("%+v: %d messages were decoded in 4 s, at about one a second", c, got)
			}
		})
	}
}

func TestReceive_CancelledWhileWaiting_ChargedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		echo := &Echo{}
		client := serve(t, "{rate: 10kB/s, unit: BYTES}", echo)
		ctx, cancel := context.WithCancel(t.Context())
		var streams []testv1.Echo_ClientStreamClient
		for _, ctx := range append(slices.Repeat([]context.Context{ctx}, 100), t.Context()) {
			stream, err := client.ClientStream(ctx)
			RequireNoError(t, err)
			streams = append(streams, stream)
		}
		synctest.Wait()
		for i, stream := range streams {
			RequireNoError(t, stream.Send(sized([]int{10_000, 200}[i/100])))
			synctest.Wait()
		}
		cancel()
		time.Sleep(98 * time.Second)
		Equal(t, "received while the debt is paid", echo.Messages.Load(), 1)
		time.Sleep(2 * time.Second)
		Equal(t, "received after it", echo.Messages.Load(), 2)
	})
}

func TestABudgetInShadowIsNotChargedForCallsThatItWouldHaveRefused(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{name: rows, rate: 2/h, unit: CUSTOM, shadow: true}"))
	for range 50 {
		RequireNoError(t, l.Handle(alice, Unary, &message{}, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "rows", 1)) }))
	}
	balances, err := l.Peek(t.Context(), "rows", "ip:192.0.2.7")
	RequireNoError(t, err)
	Equal(t, "left", int(balances[0].Tokens), 0)
}
