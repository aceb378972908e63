package interceptor_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

func peek(t *testing.T, l *Limiter, limit, label string) interceptor.Balance {
	t.Helper()
	balances, err := l.Peek(t.Context(), limit, label)
	RequireNoError(t, err)
	return balances[0]
}

func TestACalendarBudgetComesBackExactlyAtItsBoundary(t *testing.T) {
	for name, c := range map[string]struct{ period, zone, start, end string }{
		"a minute":                  {"m", "", "2027-03-01T10:15:00Z", "2027-03-01T10:16:00Z"},
		"an hour in Nepal":          {"h", "Asia/Kathmandu", "2027-03-01T10:00:00+05:45", "2027-03-01T11:00:00+05:45"},
		"an hour that is repeated":  {"h", "America/New_York", "2027-11-07T01:00:00-04:00", "2027-11-07T01:00:00-05:00"},
		"half an hour that is left": {"h", "Australia/Lord_Howe", "2027-10-03T02:30:00+11:00", "2027-10-03T03:00:00+11:00"},
		"a day of 23 hours":         {"day", "Europe/Berlin", "2027-03-28T00:00:00+01:00", "2027-03-29T00:00:00+02:00"},
		"a day of 25 hours":         {"d", "Europe/Berlin", "2027-10-31T00:00:00+02:00", "2027-11-01T00:00:00+01:00"},
		"a day with no midnight":    {"d", "America/Sao_Paulo", "2018-11-04T01:00:00-02:00", "2018-11-05T00:00:00-02:00"},
		"a day with two midnights":  {"d", "America/Havana", "2020-11-01T00:00:00-04:00", "2020-11-02T00:00:00-05:00"},
		"before a day that is gone": {"d", "Pacific/Apia", "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00"},
		"a week over new year":      {"week", "", "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"},
		"a February":                {"month", "", "2027-02-01T00:00:00Z", "2027-03-01T00:00:00Z"},
		"a leap February":           {"month", "Asia/Tokyo", "2028-02-01T00:00:00+09:00", "2028-03-01T00:00:00+09:00"},
		"a December":                {"mo", "America/Los_Angeles", "2027-12-01T00:00:00-08:00", "2028-01-01T00:00:00-08:00"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				end, _ := time.Parse(time.RFC3339, c.end)
				start, _ := time.Parse(time.RFC3339, c.start)
				time.Sleep(time.Until(start) - 1)
				policy := ServerLimits(fmt.Sprintf("{rate: 3/%s, window: CALENDAR, time_zone: %q}", c.period, c.zone))
				l := NewLimiter(t, config{Store: newRegistry(t, registry.Config{TTL: end.Sub(start) / 8})}, policy)
				l.Expect(alice, 4, 3)
				time.Sleep(time.Nanosecond)
				l.Expect(alice, 2, 2)
				Equal(t, "full in", peek(t, l, "server", "ip:192.0.2.7").FullIn, end.Sub(start))
				l.Reload(policy + "\nmethods: {test.v1.Echo/Other: {cost: 2}}")
				l.Expect(alice, 2, 1)
				if retryDelay := RetryAfter(t, l.Call(alice, Unary), end.Sub(start)); retryDelay > end.Sub(start)+time.Minute {
					t.Errorf("the spread is %v", retryDelay-end.Sub(start))
				}
				time.Sleep(time.Until(end) - 1)
				l.Expect(alice, 1, 0)
				time.Sleep(time.Nanosecond)
				l.Expect(alice, 4, 3)
			})
		})
	}
}

func TestASlidingWindowAgainstALogOfTimes(t *testing.T) {
	for seed := range uint64(40) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 3))
			count, period := 1+random.IntN(1<<random.IntN(8)), time.Duration(1+random.IntN(5000))*time.Millisecond
			c := config{}
			if seed%2 == 0 { // off the short path
				c.Cost = func(context.Context, string, any) int { return 0 }
			}
			l := NewLimiter(t, c, ServerLimits(fmt.Sprintf("{rate: %d/%v, window: SLIDING}", count, period)))
			isFull := func(log []time.Time) bool { return len(log) >= count && time.Since(log[len(log)-count]) < period }
			var ours, ideal []time.Time
			gap, bunch := float64(period)/float64(count)*(0.2+1.2*random.Float64()), 1+random.IntN(count)*random.IntN(2)
			for start := time.Now(); time.Since(start) < 30*period; time.Sleep(time.Duration(gap * float64(bunch) * []float64{1, random.ExpFloat64()}[min(seed%3, 1)])) {
				for range bunch {
					if !isFull(ideal) {
						ideal = append(ideal, time.Now())
					}
					if l.Call(alice, Unary) == nil {
						Equal(t, "admitted to a full window", isFull(ours), false)
						ours = append(ours, time.Now())
					}
				}
			}
			if float64(len(ours)) < 0.9*float64(len(ideal)) {
				t.Errorf("seed %d, %d/%v: admitted %d, and a log %d", seed, count, period, len(ours), len(ideal))
			}
		})
	}
}

func TestASlidingWindowSaysWhenEnoughIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{rate: 4/m, window: SLIDING}")+"\nmethods: {test.v1.Echo/Other: {cost: 3}}")
		for range 4 {
			l.Expect(alice, 1, 1)
			time.Sleep(10 * time.Second)
		}
		RetryAfter(t, l.Call(alice, Unary), 20*time.Second)
		RetryAfter(t, l.Call(alice, Other), 40*time.Second)
		refusal, balance := Refusal(t, l.Call(alice, Unary)), peek(t, l, "server", "ip:192.0.2.7")
		Equal(t, "refusal", fmt.Sprint(refusal.Window, refusal.Burst), "SLIDING 4")
		Equal(t, "balance", fmt.Sprint(balance.Window, balance.Burst, balance.Tokens, balance.FullIn), "SLIDING 4 0 50s")
		RequireNoError(t, l.Reset(t.Context(), "server", "ip:192.0.2.7"))
		l.Expect(alice, 5, 4)
	})
}

func TestWindowsKeepWhatWasSpentThroughTiersOverridesAndReloads(t *testing.T) {
	for _, window := range []string{"CALENDAR", "SLIDING"} {
		synctest.Test(t, func(t *testing.T) {
			policy := ServerLimits("{name: w, rate: %d/d, window: " + window + ", tiers: {pro: {rate: 9/d}, staff: {rate: unlimited}}}, {name: b, rate: 99/d, key: global}")
			plan := ""
			l := NewLimiter(t, config{Key: keyfunc.PeerIP(), Tier: func(context.Context) string { return plan }}, fmt.Sprintf(policy, 3))
			l.Expect(alice, 5, 3)
			for _, step := range []struct {
				plan     string
				count    int
				expected int
			}{{"pro", 3, 6}, {"", 3, 0}, {"pro", 3, 0}, {"", 11, 2}, {"", 1, 0}, {"", 12, 1}, {"staff", 12, 20}} {
				time.Sleep(time.Hour)
				plan = step.plan
				l.Reload(fmt.Sprintf(policy, step.count))
				l.Expect(alice, 20, step.expected)
			}
			plan = ""
			l.Reload(fmt.Sprintf(policy, 12) + "\noverrides: {limit: w, client: 'ip:192.0.2.7', rate: 15/d}")
			l.Expect(alice, 20, 3)
			l.Reload(ServerLimits("{name: w, rate: 4/d}")) // kinds share nothing
			l.Expect(alice, 5, 4)
		})
	}
}

func TestCallsWaitForAWindowInOrderAndWithinIt(t *testing.T) {
	for window, expected := range map[string]string{"CALENDAR": "[0s 0s 45s 45s 1m45s 1m45s]", "SLIDING": "[0s 0s 1m0s 1m0s 2m0s 2m0s]"} {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(15 * time.Second)
			l, start := NewLimiter(t, config{}, ServerLimits("{rate: 2/m, max_wait: 150s, window: "+window+"}")), time.Now()
			var calls sync.WaitGroup
			starts := make([]time.Duration, 6)
			for i := range starts {
				calls.Go(func() {
					RequireNoError(t, l.Handle(alice, Unary, nil, func(context.Context) { starts[i] = time.Since(start) }))
				})
				synctest.Wait()
			}
			RetryAfter(t, l.Call(alice, Unary), map[string]time.Duration{"CALENDAR": 165 * time.Second, "SLIDING": 3 * time.Minute}[window])
			calls.Wait()
			Equal(t, window, fmt.Sprint(starts), expected)
		})
	}
}

func TestWindowsOfNewKeysStayBoundedAtMaxKeys(t *testing.T) {
	for _, window := range []string{"CALENDAR", "SLIDING"} {
		synctest.Test(t, func(t *testing.T) {
			store := newRegistry(t, registry.Config{MaxKeys: 256})
			l := NewLimiter(t, config{Store: store}, ServerLimits("{rate: 2/h, window: "+window+"}"))
			passed := make([]int, 5000)
			for range 4 {
				for i := range passed {
					passed[i] += l.Passes(From(fmt.Sprintf("10.%d.%d.1", i>>8, i&255)), Unary, 1)
				}
			}
			Equal(t, "most", slices.Max(passed), 2)
			Equal(t, "keys", store.Len() <= 256, true)
			time.Sleep(2 * time.Hour)
			Equal(t, "keys later", store.Len(), 0)
		})
	}
}

func TestAClientKeepsToAWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, start := paced(t, ServerLimits("{rate: 5/10s, window: SLIDING}"), &Echo{}), time.Now()
		for range 11 {
			RequireNoError(t, unary(t.Context(), client))
		}
		Equal(t, "took", time.Since(start), 20*time.Second)
	})
}

func TestFollowingAServersWindow(t *testing.T) {
	for limit, maxDuration := range map[string]time.Duration{"{rate: 100/s, window: SLIDING}": 13 * time.Second, "{rate: 200/m, window: CALENDAR}": 260 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			client, attempts := following(t, limited(t, ServerLimits(limit), &Echo{}), time.Millisecond)
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			var workers sync.WaitGroup
			for range 50 {
				workers.Go(func() {
					for range 20 {
						Equal(t, "error", unary(ctx, client), nil)
					}
				})
			}
			workers.Wait()
			if took := time.Since(start); took > maxDuration || attempts.Load() > 1300 {
				t.Errorf("under %s it took %v and %d attempts", limit, took, attempts.Load())
			}
		})
	}
}

func TestBudgetErrors(t *testing.T) {
	for limit, expected := range map[string]string{
		"{rate: 9/10m, window: CALENDAR}":                           "minute, hour, day, week or month",
		"{rate: 9/30d, window: CALENDAR}":                           "no calendar meaning",
		"{rate: 9/s, window: CALENDAR}":                             "window: SLIDING",
		"{rate: 9/d, window: CALENDAR, tiers: {a: {rate: 9/2d}}}":   `tier "a"`,
		"{rate: 9/d, window: CALENDAR, time_zone: Mars/Olympus}":    "Europe/Berlin",
		"{rate: 9/d, window: CALENDAR, time_zone: Local}":           "IANA",
		"{rate: 9/d, window: SLIDING, time_zone: UTC}":              "add window: CALENDAR",
		"{rate: 9/d, window: SLIDING, burst: 3}":                    "remove burst",
		"{rate: 9/d, window: SLIDING, tiers: {a: {burst: 3}}}":      "remove burst",
		"{rate: 2.5/s, window: SLIDING}":                            "whole number",
		"{rate: 9/s, window: SLIDING, key: global, lease: 1s}":      "token bucket",
		"{max_in_flight: 2, window: SLIDING}":                       "counts a rate",
		"{rate: 9/s, across_replicas: true}":                        "is for max_in_flight",
		"{adaptive: true, max_in_flight: 5, across_replicas: true}": "remove across_replicas",
		"{max_in_flight: 2, on_store_error: DENY}":                  "add across_replicas",
		"{rate: 1MiB/s, unit: RESPONSE_MESSAGES}":                   "RESPONSE_BYTES",
		"{rate: 1/s, overrides: {'ip:2002::/16': {rate: 2/s}}}":     "write the IPv4 network",
		"{rate: 1/s, overrides: {'ip:2001:db8::/96': {rate: 2/s}}}": "write 2001:db8::/64",
	} {
		_, err := interceptor.NewServer(config{Policy: Policy(t, ServerLimits(limit)), IgnoreAnnotations: true, Tier: func(context.Context) string { return "" }})
		RequireErrorContains(t, err, expected)
	}
	_, err := interceptor.NewServer(config{Policy: &grpclimitv1.Policy{Server: &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{{Rate: "1/s", Window: 7}}}}})
	RequireErrorContains(t, err, "window 7 is unknown")
}

func TestALongerPeriodKeepsWhatAnIdleClientHadSpent(t *testing.T) {
	for _, window := range []string{"CALENDAR", "SLIDING"} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{Store: newRegistry(t, registry.Config{TTL: time.Hour})}, ServerLimits("{rate: 3/m, window: "+window+"}"))
			l.Expect(alice, 3, 3)
			l.Reload(ServerLimits("{rate: 4/d, window: " + window + "}"))
			time.Sleep(5 * time.Minute)
			l.Expect(alice, 4, 1)
		})
	}
}

func TestACallThatOutlivesAnUpgradeKeepsTheLongerWindow(t *testing.T) {
	for name, late := range map[string]func(*interceptor.Grant) error{
		"a refund":  func(*interceptor.Grant) error { return nil },
		"a charge":  func(g *interceptor.Grant) error { return interceptor.Charge(g.Context(), "tokens", 5) },
		"a message": func(g *interceptor.Grant) error { return g.Received(&testv1.Message{}) },
	} {
		synctest.Test(t, func(t *testing.T) {
			plan := "free"
			l := NewLimiter(t, config{Tier: func(ctx context.Context) string { return map[bool]string{true: plan}[ctx.Err() == nil] }},
				ServerLimits("{name: tokens, rate: 100/d, unit: CUSTOM, window: CALENDAR, tiers: {pro: {rate: 1000/month}}}"))
			ctx, cancel := context.WithCancel(alice)
			long := admitted(ctx, t, l, testv1.Echo_Bidi_FullMethodName, nil)
			RequireNoError(t, cmp.Or(long.Received(&testv1.Message{}), long.Received(&testv1.Message{})))
			if name == "a refund" {
				RequireNoError(t, interceptor.Reserve(long.Context(), "tokens", 1))
			}
			plan = "pro"
			RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 900)) }))
			if name != "a message" {
				cancel()
			}
			RequireNoError(t, late(long))
			long.Done(nil)
			cancel()
			time.Sleep(26 * time.Hour)
			Equal(t, "the month's spending is kept after "+name, leftOf(t, l, "tokens")/10, map[bool]int{true: 9, false: 10}[name == "a charge"])
			Equal(t, "its quota after "+name, peek(t, l, "tokens", "ip:192.0.2.7").Burst, 1000)
		})
	}
}
