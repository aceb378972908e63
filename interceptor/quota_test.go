package interceptor_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

type quota = grpclimitv1.Quota

func TestAnOverrideWinsOverTheApplicationsQuotaWhichWinsOverATier(t *testing.T) {
	for _, kind := range []string{"", ", window: CALENDAR", ", window: SLIDING", ", max_wait: 1ms"} {
		synctest.Test(t, func(t *testing.T) {
			var said *quota
			asked, events := 0, &Events{}
			l := NewLimiter(t, config{
				Tier: func(context.Context) string { return "pro" }, Observers: []interceptor.Observer{events},
				Quota: func(_ context.Context, name string) *quota {
					Equal(t, "asked about", name, "each")
					asked++
					return said
				},
			}, ServerLimits("{name: all, rate: 999/h, key: global}, {name: each, rate: 1/h, tiers: {pro: {rate: 2/h}}, overrides: {'ip:192.0.2.8': {rate: 3/h}}"+kind+"}"))
			l.Expect(alice, 9, 2)
			said = &quota{Rate: "5/h"}
			l.Expect(alice, 9, 3)
			l.Expect(bob, 9, 3)
			Equal(t, "times asked", asked, 27)
			Equal(t, "refused under", Refusal(t, l.Call(alice, Unary)).Burst, 5)
			said = &quota{Rate: "9 per hour"}
			l.Expect(alice, 1, 1)
			time.Sleep(time.Minute)
			balance := peek(t, l, "each", "ip:192.0.2.7")
			Equal(t, "balance", fmt.Sprint(balance.Burst, int(balance.Tokens)), "9 3")
			for rate, expected := range map[string]int{"0/s": 0, "unlimited": 9} {
				said = &quota{Rate: rate}
				l.Expect(alice, 9, expected)
			}
			for i, bad := range []*quota{{}, {Rate: "5"}, {MaxInFlight: new(int64(1))}} {
				said = bad
				l.Expect(From(fmt.Sprint("10.0.0.", i)), 3, 2)
			}
			Equal(t, "reported", len(events.With(interceptor.QuotaIgnored)), 9)
		})
	}
}

func TestTheApplicationsQuotaWorksWhereThePolicysAdmitsNobody(t *testing.T) {
	l := NewLimiter(t, config{Quota: func(_ context.Context, name string) *quota {
		return map[string]*quota{"rate": {Rate: "3/h"}, "concurrency": {MaxInFlight: new(int64(1))}, "fleet": {MaxInFlight: new(int64(2))}}[name]
	}}, ServerLimits("{name: rate, rate: 0/s}, {name: concurrency, max_in_flight: 0}, {name: fleet, max_in_flight: 0, across_replicas: true}"))
	RequireNoError(t, l.Handle(alice, Unary, nil, func(context.Context) {
		Equal(t, "refused by", Refusal(t, l.Call(alice, Unary)).Limit, "concurrency")
		Equal(t, "permits left", peek(t, l, "fleet", "ip:192.0.2.7").Tokens, 1)
	}))
	l.Expect(alice, 5, 2)
	Equal(t, "bursts", fmt.Sprint(peek(t, l, "rate", "ip:192.0.2.7").Burst, peek(t, l, "rate", "ip:192.0.2.9").Burst), "3 0")
}

func TestManyDifferentQuotasTakeFlatMemory(t *testing.T) {
	const customers = 100_000
	said := &quota{}
	l := NewLimiter(t, config{Quota: func(context.Context, string) *quota { return said }}, ServerLimits("{rate: 1/d}"))
	before := LiveHeap()
	for round := range 2 {
		for i := range customers {
			said.Rate = strconv.Itoa(2+round*customers+i) + "/d"
			l.Expect(From(fmt.Sprintf("10.%d.%d.%d", i>>16, i>>8&255, i&255)), 1, 1)
		}
		l.Reload(ServerLimits("{rate: 2/d, shadow: false}"))
	}
	if perKey := (LiveHeap() - before) / customers; perKey > 130 {
		t.Errorf("%d bytes a customer", perKey)
	}
	Equal(t, "burst", peek(t, l, "server", "ip:10.0.0.5").Burst, 2+customers+5)
}

func TestAllocationsUnderBudgets(t *testing.T) {
	said := &quota{Rate: "1000000000/m"}
	for _, kind := range []string{"", ", window: CALENDAR", ", window: SLIDING"} {
		l := Build(t, config{Quota: func(context.Context, string) *quota { return said }}, ServerLimits("{rate: 1/m, overrides: {'ip:10.0.0.0/8': {rate: 2/m}}"+kind+"}"))
		unary, info := l.Unary(), &grpc.UnaryServerInfo{FullMethod: Unary}
		Allocations(t, 0, func() { _, _ = unary(alice, nil, info, func(context.Context, any) (any, error) { return nil, nil }) })
	}
}

func TestTheLongestPrefixWinsAndEachAddressKeepsItsOwnBudget(t *testing.T) {
	for seed := range uint64(6) {
		random := rand.New(rand.NewPCG(seed, 4))
		address := func() netip.Addr {
			part := func() byte { return []byte{0, 1, 128, 255}[random.IntN(4)] }
			if random.IntN(2) == 0 {
				return netip.AddrFrom4([4]byte{part(), part(), part(), part()})
			}
			return netip.AddrFrom16([16]byte{part() | 0x40, part(), 0, part(), 0, part(), 0, part(), 15: 1})
		}
		key, clientBits := "ip", map[bool]int{true: 32, false: 64}
		if seed%3 == 0 {
			key, clientBits = "network", map[bool]int{true: 24, false: 48}
		}
		bursts, limit := map[netip.Prefix]int{}, &grpclimitv1.Limit{Rate: "1/d", Key: key, Overrides: map[string]*quota{}}
		for i := range 150 {
			a := address()
			prefix := netip.PrefixFrom(a, random.IntN(clientBits[a.Is4()]+1)).Masked()
			bursts[prefix], limit.Overrides["ip:"+prefix.String()] = i+2, &quota{Rate: fmt.Sprint(i+2, "/d")}
		}
		l := NewLimiter(t, config{Policy: &grpclimitv1.Policy{Server: &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{limit}}}}, "")
		seen := map[netip.Prefix]bool{}
		for range 200 {
			a, expected := address(), 1
			client := netip.PrefixFrom(a, clientBits[a.Is4()]).Masked()
			for bits := range client.Bits() + 1 {
				expected = cmp.Or(bursts[netip.PrefixFrom(a, bits).Masked()], expected)
			}
			if !seen[client] {
				l.Expect(From(a.String()), expected+1, expected)
				Equal(t, "peeked", peek(t, l, "server", key+":"+a.String()).Burst, expected)
			}
			seen[client] = true
		}
	}
}

func TestWhatAStreamSendsIsPaced(t *testing.T) {
	for limit, expected := range map[string]time.Duration{
		"{rate: 1000/s, unit: RESPONSE_BYTES}": 4 * time.Second, "{rate: 2/s, unit: RESPONSE_MESSAGES}": 4 * time.Second,
		"{rate: 2000/s, unit: RESPONSE_BYTES, window: SLIDING}": 2 * time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			client, start := serve(t, limit, &Echo{}), time.Now()
			mustExchange(t, client, 10, sized(500))
			Equal(t, limit, time.Since(start), expected)
		})
	}
	synctest.Test(t, func(t *testing.T) {
		_, err := exchange(t.Context(), serve(t, "{rate: 2/m, unit: RESPONSE_MESSAGES, max_wait: 1s}", &Echo{}), 3, &message{})
		Equal(t, "unit", Refusal(t, err).Unit, grpclimitv1.Limit_RESPONSE_MESSAGES)
	})
}

func TestAUnaryResponseLeavesDebtForTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, start := serve(t, "{name: bytes, rate: 1000/s, unit: RESPONSE_BYTES}, {name: count, rate: 2/h, unit: RESPONSE_MESSAGES}", &Echo{}), time.Now()
		_, err := client.Unary(t.Context(), sized(2999))
		RequireNoError(t, err)
		Equal(t, "took", time.Since(start), 0)
		time.Sleep(RetryAfter(t, unary(t.Context(), client), 2*time.Second))
		RequireNoError(t, unary(t.Context(), client))
		Equal(t, "limit", Refusal(t, unary(t.Context(), client)).Limit, "count")
	})
}

func TestAClientLimitsItsCallsInFlight(t *testing.T) {
	for _, limit := range []string{"{max_in_flight: 2}", "{max_in_flight: 2, across_replicas: true}"} {
		synctest.Test(t, func(t *testing.T) {
			client, start := paced(t, ServerLimits(limit), &Echo{OnUnary: func(context.Context, *message) error {
				time.Sleep(time.Second)
				return nil
			}}), time.Now()
			ctx, cancel := context.WithCancel(t.Context())
			_, err := client.Bidi(ctx)
			RequireNoError(t, err)
			time.AfterFunc(2*time.Second, cancel)
			bounded, stop := context.WithTimeout(t.Context(), 4500*time.Millisecond)
			defer stop()
			var calls sync.WaitGroup
			for range 6 {
				calls.Go(func() { Equal(t, "error", unary(bounded, client), nil) })
			}
			calls.Wait()
			Equal(t, "took", time.Since(start), 4*time.Second)
			for range 5 {
				stream, err := client.ServerStream(t.Context(), &testv1.Message{})
				RequireNoError(t, drain(stream, err))
			}
		})
	}
}

func TestWaitersForAPermitGoByPriority(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{max_in_flight: 1, across_replicas: true, max_wait: 1m}")+"\nmethods: {test.v1.Echo/Other: {priority: HIGH}}")
		start := time.Now()
		defer occupy(alice, l, 4, 1010*time.Millisecond)()
		RequireNoError(t, l.Call(alice, Other))
		Equal(t, "waited", time.Since(start), 1010*time.Millisecond)
	})
}

func TestAPolicysOverrideWinsUntilItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: each, rate: 1/s, overrides: {'ip:192.0.2.7': {rate: 2/s}}}")+`
overrides:
  - {limit: each, client: "ip:192.0.2.7", rate: 5/s, until: 2000-01-01T01:00:00Z}
  - {limit: each, client: "ip:192.0.0.0/16", rate: 4/s, until: 2000-01-01 03:00+01:00}
  - {limit: each, scope: server, client: "ip:192.0.2.8", burst: 9, until: 1999-01-01T00:00:00Z}`)
		for _, expected := range [][2]int{{5, 4}, {4, 4}, {2, 1}} {
			l.Expect(alice, 9, expected[0])
			l.Expect(bob, 9, expected[1])
			time.Sleep(time.Hour)
		}
	})
}

func TestErrorsInAPolicysOverrides(t *testing.T) {
	const limits = "server: {limits: [{name: a, rate: 9/s}, {name: g, rate: 9/s, key: global}, {name: w, rate: 9/s, window: SLIDING}]}\n" +
		"methods: {test.v1.Echo/Other: {limits: {name: a, rate: 9/s}}}\noverrides: [%s]"
	for entry, expected := range map[string]string{
		"{limit: aa, client: 'ip:192.0.2.7', rate: 1/s}":                                                  `no limit is named "aa"`,
		"{limit: a, client: 'ip:192.0.2.7', rate: 1/s}":                                                   "server, test.v1.Echo/Other",
		"{limit: w, scope: shared, client: 'ip:192.0.2.7', rate: 1/s}":                                    "set scope",
		"{limit: g, client: 'ip:192.0.2.7', rate: 1/s}":                                                   "is global",
		"{limit: w, client: 'ip:192.0.2.7', burst: 3}":                                                    "no burst",
		"{limit: w, client: 'ip:192.0.2.7'}":                                                              "it is empty",
		"{limit: w, rate: 1/s}":                                                                           "not a label",
		"{limit: w, client: 'tenant:acme', rate: 1/s}":                                                    `start "ip:"`,
		"{limit: w, client: 'ip:192.0.2.7', rate: 1/s}, {limit: w, client: 'ip:192.0.2.7', rate: 2/s}":    "keep one",
		"{limit: w, client: 'ip:2001:db8::', rate: 1/s}, {limit: w, client: 'ip:2001:db8::1', rate: 2/s}": "keep one",
	} {
		RequireErrorContains(t, Build(t, config{}, "").Update(Policy(t, fmt.Sprintf(limits, entry))), expected)
	}
	for _, until := range []string{"2027-01-03", "2027-01-03T09:00:00", "tomorrow"} {
		_, err := policy.Parse([]byte("overrides: {until: " + until + "}"))
		RequireErrorContains(t, err, "line 1", "2027-01-03T09:00:00Z")
	}
}

func TestOverridesForOneClientMayBeSpeltTwoWays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const file = "server: {limits: {name: a, rate: 1/m, window: CALENDAR}}\noverrides:\n- {limit: a, client: 'ip:192.0.2.7/32', rate: 3/m}\n- {limit: a, client: 'ip:192.0.2.7', rate: 7/m"
		l := NewLimiter(t, config{}, file+", until: 2000-01-01T00:10:00Z}")
		l.Expect(alice, 9, 7)
		time.Sleep(time.Hour)
		l.Expect(alice, 9, 3)
		RequireErrorContains(t, l.Update(Policy(t, file+"}")), "two overrides are for ip:192.0.2.7")
	})
}
