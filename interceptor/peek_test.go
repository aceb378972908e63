package interceptor_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

func TestPeekChangesNothing(t *testing.T) {
	contract := func(rate string) func(context.Context, string) *quota {
		return func(context.Context, string) *quota { return &quota{Rate: rate} }
	}
	const ending = "\noverrides: {limit: a, client: 'ip:192.0.2.7', rate: 200/d, until: 2000-01-01T00:01:00Z}"
	for name, c := range map[string]struct {
		config
		before, after string
		shown         string
	}{
		"a contract that was once the window": {
			config{Quota: contract("100/d")}, ServerLimits("{name: a, rate: 100/d, window: SLIDING}"), ServerLimits("{name: a, rate: 900/m, window: SLIDING}"), "0 of 100",
		},
		"a contract that was once the bucket": {
			config{Quota: contract("100/100d")}, ServerLimits("{name: a, rate: 100/100d}"), ServerLimits("{name: a, rate: 900/m}"), "0 of 100",
		},
		"a tier after an override": {
			config{Tier: func(context.Context) string { return "pro" }}, "", ServerLimits("{name: a, rate: 10/m, window: SLIDING, tiers: {pro: {rate: 100/d}}}") + ending, "0 of 200",
		},
		"no contract after a network's override": {
			config{Quota: func(context.Context, string) *quota { return nil }}, "",
			ServerLimits("{name: a, rate: 100/d, window: CALENDAR}") + strings.Replace(ending, "7'", "0/24'", 1), "0 of 200",
		},
		"no contract after an override": {
			config{Quota: func(context.Context, string) *quota { return nil }}, "", ServerLimits("{name: a, rate: 100/d, window: CALENDAR}") + ending, "0 of 200",
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, c.config, c.before)
			l.Reload(c.after)
			l.Passes(alice, Unary, 300)
			time.Sleep(2 * time.Minute)
			shown := peek(t, l, "a", "ip:192.0.2.7")
			Equal(t, name, fmt.Sprint(int(shown.Tokens), " of ", shown.Burst), c.shown)
			time.Sleep(2 * time.Minute)
			Equal(t, name+": passed", l.Passes(alice, Unary, 5), 0)
		})
	}
}

func TestPeekKnowsTheConcurrencyLimitOfACallersTier(t *testing.T) {
	for _, c := range []config{
		{Tier: func(context.Context) string { return "pro" }},
		{Tier: func(context.Context) string { return "" }, Quota: func(context.Context, string) *quota { return &quota{MaxInFlight: new(int64(5))} }},
	} {
		l := NewLimiter(t, c, ServerLimits("{name: a, max_in_flight: 1, tiers: {pro: {max_in_flight: 5}}}"))
		for range 3 {
			admitted(alice, t, l, Unary, &testv1.Message{})
		}
		shown := peek(t, l, "a", "ip:192.0.2.7")
		Equal(t, "free", fmt.Sprint(shown.Tokens, " of ", shown.Burst), "2 of 5")
	}
}
