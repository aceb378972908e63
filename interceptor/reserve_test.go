package interceptor_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

const monthly = "{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR}"

func tokensLeft(t *testing.T, l *Limiter) int {
	return int(peek(t, l, "tokens", "ip:192.0.2.7").Tokens)
}

func TestChargeDrawsOnAReservationAndTheRestGoesBack(t *testing.T) {
	for _, kind := range []string{"window: CALENDAR", "window: SLIDING", "burst: 1000"} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{}, ServerLimits("{name: tokens, rate: 1000/d, unit: CUSTOM, "+kind+"}"))
			var ended context.Context
			RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
				RequireNoError(t, interceptor.Reserve(ctx, "tokens", 300))
				RequireNoError(t, interceptor.Reserve(ctx, "tokens", 300))
				Equal(t, "limit", Refusal(t, interceptor.Reserve(ctx, "tokens", 401)).Limit, "tokens")
				Equal(t, "delay of more than there can be", Refusal(t, interceptor.Reserve(ctx, "tokens", 1001)).RetryAfter, 0)
				RequireNoError(t, interceptor.Charge(ctx, "tokens", 350))
				Equal(t, "left meanwhile", tokensLeft(t, l), 400)
				RequireErrorContains(t, interceptor.Reserve(ctx, "tokens", -1), `Reserve("tokens", -1): the amount must not be negative`)
				RequireErrorContains(t, interceptor.Reserve(ctx, "tokns", 1), "no CUSTOM limit", `"tokens"`)
				ended = ctx
			}))
			RequireErrorContains(t, interceptor.Reserve(ended, "tokens", 1), "the call has finished")
			Equal(t, "left", tokensLeft(t, l), 650)
			RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
				RequireNoError(t, interceptor.Reserve(ctx, "tokens", 100))
				RequireNoError(t, interceptor.Charge(ctx, "tokens", 150))
			}))
			Equal(t, "left after an underestimate", tokensLeft(t, l), 500)
		})
	}
}

func TestNothingStaysReservedHoweverACallEnds(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		for _, reporting := range []bool{false, true} {
			for _, end := range []string{"error", "panic", "cancel"} {
				l := NewLimiter(t, config{ReportRemaining: reporting}, ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, key: global}"))
				ctx, cancel := context.WithCancel(t.Context())
				work := func(handled context.Context) error {
					RequireNoError(t, interceptor.Reserve(handled, "tokens", 900))
					RequireNoError(t, interceptor.Charge(handled, "tokens", 1))
					if end == "panic" {
						panic("on purpose")
					}
					if end == "cancel" {
						cancel()
						<-handled.Done()
					}
					return errors.New(end)
				}
				server := NewServer(&Echo{},
					grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(), l.Unary(), func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
						return nil, work(ctx)
					}),
					grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(), l.Stream(), func(_ any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, _ grpc.StreamHandler) error {
						return work(stream.Context())
					}))
				RequireErrorContains(t, call(ctx, testv1.NewEchoClient(Connect(t, server))))
				cancel()
				synctest.Wait()
				Equal(t, "left after "+end, tokensLeft(t, l), 999)
			}
		}
	})
}

func TestAReservationGoesBackOnlyToWhereItCameFrom(t *testing.T) {
	for _, kind := range []string{"window: CALENDAR", "window: SLIDING", "burst: 1000"} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{}, ServerLimits("{name: tokens, rate: 1000/m, unit: CUSTOM, "+kind+"}"))
			RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
				RequireNoError(t, interceptor.Reserve(ctx, "tokens", 900))
				time.Sleep(time.Minute)
				RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 1000)) }))
			}))
			Equal(t, kind, tokensLeft(t, l), 0)
		})
	}
}

func TestAReservationIsAllOrNoneOverStackedLimiters(t *testing.T) {
	outer, inner := NewLimiter(t, config{}, ServerLimits("{name: tokens, rate: 10/d, unit: CUSTOM}")), NewLimiter(t, config{}, ServerLimits(monthly))
	RequireNoError(t, outer.Handle(alice, Unary, nil, func(ctx context.Context) {
		RequireNoError(t, inner.Handle(ctx, Unary, nil, func(ctx context.Context) {
			RequireNoError(t, interceptor.Reserve(ctx, "tokens", 7))
			Refusal(t, interceptor.Reserve(ctx, "tokens", 7))
			Equal(t, "left in each", fmt.Sprint(tokensLeft(t, outer), tokensLeft(t, inner)), "3 993")
		}))
	}))
}

func TestAJobWithinACallIsChargedOnce(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits(monthly))
	RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
		job, err := l.Admit(ctx, Other, &testv1.Message{})
		RequireNoError(t, err)
		defer job.Done(nil)
		RequireNoError(t, interceptor.Reserve(job.Context(), "tokens", 600))
		RequireNoError(t, interceptor.Charge(job.Context(), "tokens", 300))
	}))
	Equal(t, "left", tokensLeft(t, l), 700)
}

func TestAReservationWaitsUnderMaxWaitAndIsNeverRefusedInShadow(t *testing.T) {
	for option, expected := range map[string]time.Duration{"max_wait: 1h": time.Second, "shadow: true": 0} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{}, ServerLimits("{name: tokens, rate: 1000/h, unit: CUSTOM, window: SLIDING, "+option+"}"))
			var waited time.Duration
			for range 2 {
				go l.Handle(alice, Unary, nil, func(ctx context.Context) { //nolint:errcheck // Its reservation is checked.
					start := time.Now()
					RequireNoError(t, interceptor.Reserve(ctx, "tokens", 600))
					waited = time.Since(start)
					time.Sleep(time.Second)
				})
				synctest.Wait()
			}
			synctest.Sleep(time.Minute)
			Equal(t, option, fmt.Sprint(waited, tokensLeft(t, l)), fmt.Sprint(expected, 1000))
		})
	}
}

func TestARefusedReservationInvitesNoRetryAndHoldsNoOtherCallBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		echo := &Echo{OnUnary: func(ctx context.Context, m *message) error {
			if err := interceptor.Reserve(ctx, "tokens", len(m.GetData())); err != nil {
				return fmt.Errorf("estimating: %w", err)
			}
			return interceptor.Charge(ctx, "tokens", 10)
		}}
		limiter := Build(t, config{ReportRemaining: true}, ServerLimits("{name: tokens, rate: 100/m, unit: CUSTOM, window: SLIDING}"))
		client, attempts := following(t, NewServer(echo, limiter.ServerOptions()...), 0)
		start := time.Now()
		call := func(estimate int) (trailer metadata.MD, err error) {
			_, err = client.Unary(t.Context(), &message{Data: make([]byte, estimate)}, grpc.Trailer(&trailer))
			return trailer, err
		}
		trailer, _ := call(100)
		Equal(t, "remaining", fmt.Sprint(trailer["grpclimit-remaining"], trailer["grpclimit-reset-ms"]), "[90] [60000]")
		trailer, err := call(100)
		RetryAfter(t, err, time.Minute)
		Equal(t, "pushback", fmt.Sprint(trailer["grpc-retry-pushback-ms"]), "[-1]")
		_, err = call(90)
		RequireNoError(t, err)
		Equal(t, "attempts and time", fmt.Sprint(attempts.Load(), time.Since(start)), "3 0s")
	})
}

func TestAStreamMayUseWhatItHasReserved(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits(monthly))
	grant, err := l.Admit(alice, testv1.Echo_Bidi_FullMethodName, nil)
	RequireNoError(t, err)
	defer grant.Done(nil)
	RequireNoError(t, interceptor.Reserve(grant.Context(), "tokens", 1000))
	for range 4 {
		RequireNoError(t, grant.Received(&message{}))
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 250))
		RequireNoError(t, grant.Sending(&message{}))
	}
	Refusal(t, grant.Received(&message{}))
}

func TestAShortageThatOtherCallsMayEndIsShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits(monthly))
		reserve := func(n int) (err error) {
			refused := l.Handle(alice, Unary, nil, func(ctx context.Context) {
				if err = interceptor.Reserve(ctx, "tokens", n); err == nil {
					time.Sleep(300 * time.Millisecond)
					err = interceptor.Charge(ctx, "tokens", 100)
				}
			})
			return cmp.Or(refused, err)
		}
		go reserve(1000) //nolint:errcheck // What follows shows that it passed.
		synctest.Wait()
		time.Sleep(RetryAfter(t, reserve(1), time.Second))
		RetryAfter(t, reserve(901), 31*24*time.Hour-time.Since(time.Now().Truncate(time.Hour)))

		l.Reload(ServerLimits("{name: tokens, rate: 1000/month, unit: CUSTOM, window: CALENDAR, max_wait: 400ms}"))
		go reserve(800) //nolint:errcheck // As above.
		synctest.Wait()
		RequireNoError(t, reserve(800))
	})
}

func TestSwitchingABudgetOffBreaksNoHandler(t *testing.T) {
	for _, off := range []string{
		ServerLimits("{name: tokens, rate: unlimited}"),
		ServerLimits(monthly) + "\nmethods: {test.v1.Echo/Unary: {exempt: true}}",
		ServerLimits(monthly+", {name: calls, rate: 9/s}") + "\nservices: {test.v1.Echo: {skip: tokens}}",
	} {
		l := NewLimiter(t, config{}, off)
		for range 2 {
			RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
				RequireNoError(t, cmp.Or(interceptor.Reserve(ctx, "tokens", 5000), interceptor.Charge(ctx, "tokens", 5000)))
				RequireErrorContains(t, interceptor.Reserve(ctx, "tokns", 1), "no CUSTOM limit")
			}))
		}
	}
}

func TestAReservationGoesBackUnderTheQuotaNowInForce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = "{name: tokens, rate: 100/m, unit: CUSTOM, window: SLIDING"
		l := NewLimiter(t, config{}, ServerLimits(limit+"}"))
		long := admitted(alice, t, l, Unary, &testv1.Message{})
		RequireNoError(t, interceptor.Reserve(long.Context(), "tokens", 1))
		l.Reload(ServerLimits(limit + ", overrides: {'ip:192.0.2.7': {rate: 1000/d}}}"))
		RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 900)) }))
		long.Done(nil)
		time.Sleep(2 * time.Minute)
		Equal(t, "left", leftOf(t, l, "tokens"), 100)
	})
}

func TestAJobsShadowBudgetDoesNotSpareTheCallsOwn(t *testing.T) {
	l := NewLimiter(t, config{}, "methods: {test.v1.Echo/Unary: {limits: {name: tokens, rate: 9/d, unit: CUSTOM}}, "+
		"test.v1.Echo/Other: {limits: {name: tokens, rate: 90/d, unit: CUSTOM, shadow: true}}}")
	RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) {
		job := admitted(ctx, t, l, Other, &testv1.Message{})
		defer job.Done(nil)
		RequireNoError(t, interceptor.Charge(job.Context(), "tokens", 9))
	}))
	l.Expect(alice, 1, 0)
}
