package interceptor_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// retrying is the service config that docs/clients.md gives.
var retrying = grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
	"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2,
	"retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`)

func TestARefusalInMidStreamInvitesNoRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stored []string
		stream, err := serve(t, "{rate: 5/s, burst: 3, unit: MESSAGES, max_wait: 10ms}", &Echo{OnBidi: func(stream testv1.Echo_BidiServer) error {
			for {
				m, err := stream.Recv()
				if err != nil {
					return err
				}
				stored = append(stored, m.GetText())
			}
		}}, retrying).Bidi(t.Context())
		RequireNoError(t, err)
		for i := range 5 {
			_ = stream.Send(&message{Text: fmt.Sprint("m", i)})
		}
		RetryAfter(t, drain(stream, nil), 200*time.Millisecond)
		Equal(t, "stored", strings.Join(stored, " "), "m0 m1 m2")
		Equal(t, "pushback", strings.Join(stream.Trailer()[pushback], ","), "-1")
	})
}

func TestARetryThatCannotHelpIsNotInvited(t *testing.T) {
	for _, c := range []struct {
		rate    string
		timeout time.Duration
	}{{"1/10s", time.Second}, {"1/61s", time.Hour}, {"1/d", 0}, {"0/s", 0}} {
		t.Run(c.rate, func(t *testing.T) {
			forEachShape(t, func(t *testing.T, call shape) {
				client, start, ctx := serve(t, "{rate: "+c.rate+"}", &Echo{}, retrying), time.Now(), t.Context()
				if c.timeout > 0 {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, c.timeout)
					defer cancel()
				}
				_ = call(ctx, client)
				var trailer metadata.MD
				Equal(t, "has a delay", Refusal(t, call(ctx, client, grpc.Trailer(&trailer))).RetryAfter > 0, c.rate != "0/s")
				Equal(t, "pushback", strings.Join(trailer[pushback], ","), "-1")
				Equal(t, "took", time.Since(start), 0)
			})
		})
	}
}

func TestTheSpreadNeverPushesARetryPastTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := serve(t, "{rate: 1/s}", &Echo{}, retrying)
		for range 30 {
			ctx, cancel := context.WithTimeout(t.Context(), 1050*time.Millisecond)
			RequireNoError(t, unary(ctx, client))
			cancel()
		}
	})
}

func TestTheSpreadIsAtMostAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{rate: 1/d}"))
		l.Expect(alice, 1, 1)
		for range 100 {
			Equal(t, "within a minute", RetryAfter(t, l.Call(alice, Unary), 24*time.Hour) <= 24*time.Hour+time.Minute, true)
		}
	})
}

func reported(t *testing.T, echo *Echo, call shape, policies ...string) string {
	var options []grpc.ServerOption
	for _, limits := range policies {
		options = append(options, Build(t, config{ReportRemaining: true}, ServerLimits(limits)).ServerOptions()...)
	}
	var trailer metadata.MD
	RequireNoError(t, call(t.Context(), testv1.NewEchoClient(Connect(t, NewServer(echo, options...))), grpc.Trailer(&trailer)))
	return fmt.Sprint(trailer["grpclimit-limit"], trailer["grpclimit-remaining"])
}

func TestWhatRemainsIsTrueOfEveryLimit(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		Equal(t, "global limits", reported(t, &Echo{}, call, "{name: a, rate: 1000/h, key: global}, {name: b, rate: 2/h, key: global}"), "[b] [1]")
		Equal(t, "two limiters", reported(t, &Echo{}, call, "{name: a, rate: 3/h}", "{name: b, rate: 9/h}"), "[a] [2]")
		Equal(t, "the other way", reported(t, &Echo{}, call, "{name: a, rate: 9/h}", "{name: b, rate: 3/h}"), "[b] [2]")
	})
}

func TestWhatRemainsCountsWhatTheHandlerCharged(t *testing.T) {
	const limits = "{name: calls, rate: 50/h}, {name: rows, rate: 100/h, unit: CUSTOM}"
	echo := &Echo{
		OnUnary: func(ctx context.Context, _ *message) error { return interceptor.Charge(ctx, "rows", 70) },
		OnBidi:  func(stream testv1.Echo_BidiServer) error { return interceptor.Charge(stream.Context(), "rows", 70) },
	}
	Equal(t, "unary", reported(t, echo, unary, limits), "[rows] [30]")
	Equal(t, "stream", reported(t, echo, func(ctx context.Context, c testv1.EchoClient, options ...grpc.CallOption) error {
		return drain(c.Bidi(ctx, options...))
	}, limits), "[rows] [30]")
}

func TestPeekKnowsATierAfterTheTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{Tier: func(context.Context) string { return "pro" }}, ServerLimits("{rate: 10/s, tiers: {pro: {rate: 1000/s}}}"))
		l.Expect(alice, 1, 1)
		time.Sleep(30 * time.Minute)
		balances, err := l.Peek(t.Context(), "server", "ip:192.0.2.7")
		RequireNoError(t, err)
		Equal(t, "tokens", balances[0].Tokens, 1000)
	})
}

func TestRemainingIsOfTheCallersOwnLimitWithMinRemaining(t *testing.T) {
	for expected, limits := range map[string][2]string{
		"own":   {"{name: all, rate: 5/d, key: global}", "{name: own, rate: 50/d}"},
		"bytes": {"{name: calls, rate: 50/d}", "{name: bytes, rate: 10000/d, unit: RESPONSE_BYTES}"},
	} {
		outer, inner := Build(t, config{ReportRemaining: true}, ServerLimits(limits[0])), Build(t, config{ReportRemaining: true}, ServerLimits(limits[1]))
		var trailer metadata.MD
		_, err := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, grpc.ChainUnaryInterceptor(outer.Unary(), inner.Unary())))).
			Unary(t.Context(), &testv1.Message{Data: make([]byte, 4000)}, grpc.Trailer(&trailer))
		RequireNoError(t, err)
		Equal(t, "limit", fmt.Sprint(trailer["grpclimit-limit"]), "["+expected+"]")
	}
}
