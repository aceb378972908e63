package regression_test

// A key's quota changes at the moment of the reload, or of the override's end, and not at the key's next call.

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// override replaces alice's quota until a time since the test's start. With an until of zero it never ends.
type override struct {
	quota string
	until time.Duration
}

// policyVersion is a policy with one limit, which is loaded at a time since the test's start.
type policyVersion struct {
	at time.Duration
	// limit has the limit's fields. tier is the quota of alice's tier, or "" if the limit has no tiers.
	limit, tier string
	overrides   []override
}

func (v policyVersion) format(start time.Time) string {
	limit := "name: calls, " + v.limit
	if v.tier != "" {
		limit += ", tiers: {pro: {" + v.tier + "}}"
	}
	var overrides []string
	for _, o := range v.overrides {
		fields := `limit: calls, client: "ip:192.0.2.1", ` + o.quota
		if o.until != 0 {
			fields += ", until: " + start.Add(o.until).UTC().Format(time.RFC3339Nano)
		}
		overrides = append(overrides, "{"+fields+"}")
	}
	return ServerLimits("{"+limit+"}") + "\noverrides: [" + strings.Join(overrides, ", ") + "]"
}

func (v policyVersion) newLimiter(t *testing.T, store registry.Store, start time.Time) *Limiter {
	config := interceptor.ServerConfig{Store: store, Tier: func(context.Context) string { return "pro" }}
	return NewLimiter(t, config, v.format(start))
}

// idlePeriod begins with alice emptying her bucket under the first version. She is idle until end.
type idlePeriod struct {
	versions []policyVersion
	end      time.Duration
	// expected is the tokens that her bucket then has.
	expected int
}

// countAdmitted returns how many of burst calls are admitted at the period's end.
func (p idlePeriod) countAdmitted(t *testing.T, store registry.Store, burst int) int {
	start := time.Now()
	limiter := p.versions[0].newLimiter(t, store, start)
	limiter.Passes(alice, Unary, burst)
	// Each sleep is relative, so that on a real clock a late step shortens no later interval.
	var elapsed time.Duration
	for _, version := range p.versions[1:] {
		time.Sleep(version.at - elapsed)
		elapsed = version.at
		limiter.Reload(version.format(start))
	}
	time.Sleep(p.end - elapsed + 10*time.Millisecond) // the margin is for rounding
	return limiter.Passes(alice, Unary, burst)
}

func TestIdleBucket_QuotaChanges_RefillsAtEachRateInTurn(t *testing.T) {
	const slow, normal, fast = "rate: 1/h, burst: 100", "rate: 1/s, burst: 100", "rate: 2/s, burst: 100"
	const s = time.Second
	type versions = []policyVersion
	type overrides = []override
	for name, period := range map[string]idlePeriod{
		"an override of 1/h ended nine minutes ago": {versions{{limit: "rate: 100/s", overrides: overrides{{"rate: 1/h", 60 * s}}}}, 600 * s, 100},

		"a slow override ends":            {versions{{limit: normal, overrides: overrides{{slow, 60 * s}}}}, 90 * s, 30},
		"a fast override ends":            {versions{{limit: slow, overrides: overrides{{fast, 20 * s}}}}, 600 * s, 40},
		"an override ends, above a tier":  {versions{{limit: normal, tier: fast, overrides: overrides{{slow, 60 * s}}}}, 90 * s, 60},
		"two overrides end in succession": {versions{{limit: normal, overrides: overrides{{fast, 10 * s}, {slow, 200 * s}}}}, 210 * s, 30},

		"a reload adds a slow override":    {versions{{limit: normal}, {at: 20 * s, limit: normal, overrides: overrides{{quota: slow}}}}, 600 * s, 20},
		"a reload adds a fast override":    {versions{{limit: slow}, {at: 600 * s, limit: slow, overrides: overrides{{quota: fast}}}}, 610 * s, 20},
		"a reload removes a slow override": {versions{{limit: normal, overrides: overrides{{quota: slow}}}, {at: 600 * s, limit: normal}}, 630 * s, 30},
		"a reload removes a fast override": {versions{{limit: slow, overrides: overrides{{quota: fast}}}, {at: 20 * s, limit: slow}}, 600 * s, 40},
		"a reload postpones until": {versions{
			{limit: normal, overrides: overrides{{slow, 60 * s}}}, {at: 30 * s, limit: normal, overrides: overrides{{slow, 300 * s}}},
		}, 310 * s, 10},
		"a reload removes an override that has ended": {versions{
			{limit: normal, overrides: overrides{{slow, 60 * s}}}, {at: 80 * s, limit: normal},
		}, 90 * s, 30},
		"a reload changes the limit during an override": {versions{
			{limit: normal, overrides: overrides{{slow, 60 * s}}}, {at: 30 * s, limit: fast, overrides: overrides{{slow, 60 * s}}},
		}, 70 * s, 20},

		"a slow override begins and ends": {versions{{limit: normal}, {at: 10 * s, limit: normal, overrides: overrides{{slow, 300 * s}}}}, 320 * s, 30},
		"a fast override begins and ends": {versions{{limit: slow}, {at: 10 * s, limit: slow, overrides: overrides{{fast, 30 * s}}}}, 600 * s, 40},
		"reloads add and remove an override": {versions{
			{limit: normal}, {at: 10 * s, limit: normal, overrides: overrides{{quota: slow}}}, {at: 300 * s, limit: normal},
		}, 320 * s, 30},

		"a reload adds a slow tier":    {versions{{limit: normal}, {at: 20 * s, limit: normal, tier: slow}}, 600 * s, 20},
		"a reload adds a fast tier":    {versions{{limit: slow}, {at: 600 * s, limit: slow, tier: fast}}, 610 * s, 20},
		"a reload removes a slow tier": {versions{{limit: normal, tier: slow}, {at: 600 * s, limit: normal}}, 630 * s, 30},
		"a reload removes a fast tier": {versions{{limit: slow, tier: fast}, {at: 20 * s, limit: slow}}, 600 * s, 40},
		"reloads change the limit":     {versions{{limit: normal}, {at: 10 * s, limit: slow}, {at: 300 * s, limit: fast}}, 310 * s, 30},
	} {
		// Sweeps run all through the period under the first TTL, and never under the second.
		for _, ttl := range []time.Duration{4 * time.Second, 24 * time.Hour} {
			t.Run(fmt.Sprintf("%s/TTL %v", name, ttl), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					store, err := registry.New(registry.Config{TTL: ttl})
					RequireNoError(t, err)
					defer store.Close()
					Equal(t, "calls admitted", period.countAdmitted(t, store, 100), period.expected)
				})
			})
		}
	}
}

// Redis has a real clock. In each case the bucket is under the fast quota for a hundred times
// as long as it needs to refill, and the slow one adds no token.
func TestIdleBucketOnRedis_QuotaChanges_RefillsUnderFastQuota(t *testing.T) {
	t.Parallel()
	const slow, fast = "rate: 1/h, burst: 10", "rate: 10000/s, burst: 10"
	const step = 200 * time.Millisecond
	type versions = []policyVersion
	type overrides = []override
	newStore := startRedis(t)
	var subtests sync.WaitGroup // they only sleep, so -parallel should not limit them
	defer subtests.Wait()
	for name, period := range map[string]idlePeriod{
		"a slow override ends":             {versions{{limit: fast, overrides: overrides{{slow, 5 * step}}}}, 6 * step, 10},
		"a reload adds a slow override":    {versions{{limit: fast}, {at: step, limit: fast, overrides: overrides{{quota: slow}}}}, 2 * step, 10},
		"a reload adds a fast override":    {versions{{limit: slow}, {at: step, limit: slow, overrides: overrides{{quota: fast}}}}, 2 * step, 10},
		"a reload removes a slow override": {versions{{limit: fast, overrides: overrides{{quota: slow}}}, {at: step, limit: fast}}, 2 * step, 10},
		"a fast override begins and ends":  {versions{{limit: slow}, {limit: slow, overrides: overrides{{fast, 15 * step}}}}, 15 * step, 10},
		"reloads add and remove an override": {versions{
			{limit: slow}, {at: step, limit: slow, overrides: overrides{{quota: fast}}}, {at: 2 * step, limit: slow},
		}, 2 * step, 10},
		"a reload adds a fast tier":    {versions{{limit: slow}, {at: step, limit: slow, tier: fast}}, 2 * step, 10},
		"a reload removes a slow tier": {versions{{limit: fast, tier: slow}, {at: step, limit: fast}}, 2 * step, 10},
	} {
		subtests.Go(func() {
			t.Run(name, func(t *testing.T) {
				Equal(t, "calls admitted", period.countAdmitted(t, newStore(t), 10), period.expected)
			})
		})
	}
}

// The override would refill the bucket, and so let its key expire, in two seconds. It ends after one.
func TestIdleBucketOnRedis_FastOverrideEnds_StopsRefilling(t *testing.T) {
	t.Parallel()
	version := policyVersion{limit: "rate: 1/h, burst: 10", overrides: []override{{"rate: 5/s, burst: 10", time.Second}}}
	period := idlePeriod{versions: []policyVersion{version}, end: 2500 * time.Millisecond}
	if admittedCount := period.countAdmitted(t, startRedis(t)(t), 10); admittedCount > 5 {
		t.Errorf("%d calls were admitted, expected at most the 5 that one second of 5/s adds", admittedCount)
	}
}

// retryDelayCases has policies under which alice's second call is refused until 30 seconds after the start.
var retryDelayCases = map[string]policyVersion{
	"0/s":                {limit: "rate: 100/s", overrides: []override{{"rate: 0/s", 30 * time.Second}}},
	"1/h":                {limit: "rate: 100/s", overrides: []override{{"rate: 1/h", 30 * time.Second}}},
	"1/h, then 0/s":      {limit: "rate: 100/s", overrides: []override{{"rate: 1/h", 20 * time.Second}, {"rate: 0/s", 30 * time.Second}}},
	"1/h over unlimited": {limit: "rate: unlimited", overrides: []override{{"rate: 1/h", 30 * time.Second}}},
	"a sliding window":   {limit: "rate: 100/h, window: SLIDING", overrides: []override{{"rate: 1/h", 30 * time.Second}}},
	"max_in_flight: 0":   {limit: "max_in_flight: 5", overrides: []override{{"max_in_flight: 0", 30 * time.Second}}},
	"across_replicas":    {limit: "max_in_flight: 5, across_replicas: true", overrides: []override{{"max_in_flight: 0", 30 * time.Second}}},
}

func TestRetryDelay_OverrideEndsIn30Seconds_Is30Seconds(t *testing.T) {
	for name, version := range retryDelayCases {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := version.newLimiter(t, nil, time.Now())
				limiter.Passes(alice, Unary, 1)
				RetryAfter(t, limiter.Call(alice, Unary), 30*time.Second)
				time.Sleep(30*time.Second - time.Millisecond)
				limiter.Expect(alice, 1, 0)
				time.Sleep(time.Millisecond)
				limiter.Expect(alice, 1, 1)
			})
		})
	}
}

func TestRetryDelayOnRedis_OverrideEndsIn30Seconds_Is30Seconds(t *testing.T) {
	newStore := startRedis(t)
	for name, version := range retryDelayCases {
		t.Run(name, func(t *testing.T) {
			start := time.Now()
			limiter := version.newLimiter(t, newStore(t), start)
			limiter.Passes(alice, Unary, 1)
			delay := Refusal(t, limiter.Call(alice, Unary)).RetryAfter
			// A refusal adds up to a quarter as jitter.
			minDelay, maxDelay := 30*time.Second-time.Since(start), 38*time.Second
			if delay < minDelay || delay > maxDelay {
				t.Errorf("the retry delay is %v, expected %v to %v", delay, minDelay, maxDelay)
			}
		})
	}
}

func TestRetryDelay_FastOverrideEndsBeforeTokenIsDue_ContinuesAtLimitRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		version := policyVersion{limit: "rate: 1/h", overrides: []override{{"rate: 1/m", 30 * time.Second}}}
		limiter := version.newLimiter(t, nil, time.Now())
		limiter.Expect(alice, 1, 1)
		RetryAfter(t, limiter.Call(alice, Unary), 30*time.Second+30*time.Minute) // half a token at each rate
	})
}

func TestWaiters_OverrideEnds_StartAtThatMoment(t *testing.T) {
	const end = 30 * time.Second
	for name, test := range map[string]struct {
		limit, override string
		// tolerance is the interval at which waiters poll, if they do.
		tolerance time.Duration
	}{
		"tokens":              {"rate: 100/s, max_wait: 24h", "rate: 1/h", 0},
		"a calendar window":   {"rate: 100/h, window: CALENDAR, max_wait: 24h", "rate: 1/h", 0},
		"permits":             {"max_in_flight: 5, max_wait: 1m", "max_in_flight: 1", 0},
		"distributed permits": {"max_in_flight: 5, across_replicas: true, max_wait: 1m", "max_in_flight: 1", 20 * time.Millisecond},
		// These would be refused at once if the wait were computed from the override's rate.
		"tokens, with a short max_wait": {"rate: 100/s, max_wait: 1m", "rate: 1/h", 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				limiter := policyVersion{limit: test.limit, overrides: []override{{test.override, end}}}.newLimiter(t, nil, start)
				holder, err := limiter.Admit(alice, Unary, &message{})
				RequireNoError(t, err)
				defer holder.Done(nil)
				var waiters sync.WaitGroup
				for i := range 3 {
					waiters.Go(func() {
						Equal(t, fmt.Sprint("error of waiter ", i), limiter.Handle(alice, Unary, &message{}, func(context.Context) {
							if waited := time.Since(start); waited < end || waited > end+test.tolerance {
								t.Errorf("waiter %d started after %v, expected %v", i, waited, end)
							}
							time.Sleep(time.Hour) // its permit must not be what starts the next
						}), nil)
					})
					synctest.Wait()
				}
				waiters.Wait()
			})
		})
	}
}

func TestRetryDelay_OverrideOfAnotherLimitEndsMeanwhile_RetrySucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: short, rate: 1/10s}, {name: daily, rate: 1/d, window: CALENDAR}")+
			"\noverrides: [{limit: daily, client: \"ip:192.0.2.1\", rate: 100/d, until: 2000-01-01T00:00:05Z}]")
		RequireNoError(t, l.Call(alice, Unary))
		delay := Refusal(t, l.Call(alice, Unary)).RetryAfter
		time.Sleep(delay)
		Equal(t, fmt.Sprint("retry after ", delay), l.Call(alice, Unary), nil)
	})
}

func TestReservation_AfterBurstIsLowered_UnusedTokensAreRefunded(t *testing.T) {
	runOnEachStore(t, func(t *testing.T, newStore storeFactory) {
		l := NewLimiter(t, interceptor.ServerConfig{Store: newStore(t), Tier: findTier},
			ServerLimits("{name: tokens, rate: 1/d, burst: 1000, unit: CUSTOM, tiers: {free: {rate: 100/s, burst: 100}}}"))
		RequireNoError(t, l.Handle(alice, Unary, nil, func(ctx context.Context) { RequireNoError(t, interceptor.Charge(ctx, "tokens", 900)) }))
		free := context.WithValue(alice, tierKey{}, "free")
		_ = l.Call(free, Unary) // the bucket moves to the tier, with 800 tokens carried over
		time.Sleep(time.Second)
		RequireNoError(t, l.Handle(free, Unary, nil, func(ctx context.Context) { RequireNoError(t, interceptor.Reserve(ctx, "tokens", 100)) }))
		if balance := getBalance(t, l.Server, "tokens", "ip:192.0.2.1"); balance < 99 {
			t.Errorf("the balance is %d after a reservation of 100 was cancelled, expected 100", balance)
		}
	})
}

func TestReservation_RateRaisedBeforeCallEnds_IsRefunded(t *testing.T) {
	for _, rate := range []string{"1000/d", "2/s"} {
		t.Run(rate, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: budget, rate: 1000/d, burst: 1000, unit: CUSTOM}"))
				RequireNoError(t, limiter.Handle(alice, Unary, &message{}, func(ctx context.Context) {
					RequireNoError(t, interceptor.Reserve(ctx, "budget", 1000))
					time.Sleep(10 * time.Minute)
					limiter.Reload(ServerLimits("{name: budget, rate: " + rate + ", burst: 1000, unit: CUSTOM}"))
				}))
				if balance := getBalance(t, limiter.Server, "budget", aliceLabel); balance < 999 {
					t.Errorf("balance: got %d, expected 1000", balance)
				}
			})
		})
	}
}

func TestCharge_DuringBlockingOverride_IsCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := ServerLimits("{name: budget, rate: 1000/month, unit: CUSTOM, window: CALENDAR}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy)
		RequireNoError(t, limiter.Handle(alice, Unary, &message{}, func(ctx context.Context) {
			RequireNoError(t, interceptor.Charge(ctx, "budget", 100))
			until := time.Now().Add(time.Minute).UTC().Format(time.RFC3339)
			limiter.Reload(policy + "\noverrides: [{limit: budget, client: '" + aliceLabel + "', rate: 0/s, until: " + until + "}]")
			RequireNoError(t, interceptor.Charge(ctx, "budget", 700))
		}))
		time.Sleep(2 * time.Minute)
		Equal(t, "balance", getBalance(t, limiter.Server, "budget", aliceLabel), 200)
	})
}

func TestReload_WaitersAheadAreRefused_LastWaiterStarts(t *testing.T) {
	refusedCount := 0
	for range 20 { // the result depends on the order in which goroutines run
		synctest.Test(t, func(t *testing.T) {
			limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/s, burst: 1, max_wait: 5s}"))
			RequireNoError(t, limiter.Call(alice, Unary))
			ctx, cancel := context.WithTimeout(alice, 500*time.Millisecond)
			defer cancel()
			for range 20 {
				startAdmission(ctx, limiter.Server, Unary)
			}
			last := startAdmission(alice, limiter.Server, Unary)
			// The next token is due in 1s, which only the last waiter has time for.
			limiter.Reload(ServerLimits("{name: calls, rate: 1/s, burst: 1, max_wait: 5s}"))
			time.Sleep(6 * time.Second)
			synctest.Wait()
			if last.err != nil {
				refusedCount++
			}
		})
	}
	Equal(t, "runs of 20 in which the last waiter was refused", refusedCount, 0)
}

func TestReservationOnRedis_RateRaisedBeforeCallEnds_IsRefunded(t *testing.T) {
	formatPolicy := func(rate string) string {
		return ServerLimits("{name: budget, rate: " + rate + ", burst: 1000, unit: CUSTOM}")
	}
	limiter := NewLimiter(t, interceptor.ServerConfig{Store: startRedis(t)(t)}, formatPolicy("1/d"))
	RequireNoError(t, limiter.Handle(alice, Unary, &message{}, func(ctx context.Context) {
		RequireNoError(t, interceptor.Reserve(ctx, "budget", 1000))
		time.Sleep(500 * time.Millisecond)
		limiter.Reload(formatPolicy("1000/s"))
	}))
	if balance := getBalance(t, limiter.Server, "budget", aliceLabel); balance < 999 {
		t.Errorf("balance: got %d, expected 1000", balance)
	}
}

func TestTwoLimitsAreShortAndOverrideEnds_RetrySucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: hourly, rate: 10/h, burst: 10}, {name: minute, rate: 100/m, window: SLIDING}")+
			fmt.Sprintf("\noverrides: [{limit: hourly, client: %q, rate: 1/s, burst: 100, until: %s}]", aliceLabel, formatTimeAfter(30*time.Second)))
		limiter.Expect(alice, 100, 100)
		delay := Refusal(t, limiter.Call(alice, Unary)).RetryAfter
		time.Sleep(delay)
		if err := limiter.Call(alice, Unary); err != nil {
			t.Errorf("the retry after %v failed: %v", delay, err)
		}
	})
}

func TestChargeWhileQuotaIsZero_IsCounted(t *testing.T) {
	for _, defaultRate := range []string{"10/d", "0/d"} {
		t.Run(defaultRate, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				contract := &grpclimitv1.Quota{Rate: "100/d"}
				quota := contract
				config := interceptor.ServerConfig{Quota: func(context.Context, string) *grpclimitv1.Quota { return quota }}
				limiter := Build(t, config, ServerLimits("{name: tokens, unit: CUSTOM, window: CALENDAR, rate: "+defaultRate+"}"))
				grant := requireGrant(alice, t, limiter, Unary, &message{})
				quota = &grpclimitv1.Quota{Rate: "0/d"}
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 60))
				grant.Done(nil)
				quota = contract
				RequireNoError(t, reserveAndCharge(limiter, 1))
				Equal(t, "balance", getBalance(t, limiter, "tokens", aliceLabel), 39)
			})
		})
	}
}

func TestOverrideIsRemovedDuringReservation_BucketRefillsUnderTier(t *testing.T) {
	for _, reserved := range []int{50, 51} {
		t.Run(fmt.Sprint("reserved ", reserved), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limits := ServerLimits("{name: tokens, unit: CUSTOM, rate: 1/h, burst: 100, tiers: {pro: {rate: 10/s, burst: 100}}}")
				limiter := NewLimiter(t, interceptor.ServerConfig{Tier: func(context.Context) string { return "pro" }},
					limits+fmt.Sprintf("\noverrides: [{limit: tokens, client: %q, rate: 20/s, burst: 100}]", aliceLabel))
				grant := startCallWithReservation(t, limiter.Server, reserved)
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 50))
				time.Sleep(time.Millisecond)
				limiter.Reload(limits)
				time.Sleep(time.Millisecond)
				grant.Done(nil)
				time.Sleep(20 * time.Second)
				RequireNoError(t, reserveAndCharge(limiter.Server, 100))
			})
		})
	}
}

func TestTierIsRaisedDuringQueue_WaitersStartAtNewRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tier atomic.Value
		tier.Store("free")
		limiter := Build(t, interceptor.ServerConfig{Tier: func(context.Context) string { return tier.Load().(string) }},
			ServerLimits("{name: calls, rate: 1/s, burst: 1, max_wait: 30s, tiers: {pro: {rate: 100/s, burst: 1}}}"))
		var results []*admissionResult
		for range 21 {
			results = append(results, startAdmission(alice, limiter, Unary))
		}
		tier.Store("pro")
		time.Sleep(3 * time.Second)
		synctest.Wait()
		startedCount := 0
		for _, result := range results {
			if result.hasReturned {
				startedCount++
			}
		}
		Equal(t, "calls started 3 s after the change to 100/s", startedCount, len(results))
		ctx, cancel := context.WithTimeout(alice, 5*time.Second)
		defer cancel()
		if grant, err := limiter.Admit(ctx, Unary, &message{}); err != nil {
			t.Errorf("a new call with a timeout of 5 s failed: %v", err)
		} else {
			grant.Done(nil)
		}
		time.Sleep(time.Minute)
	})
}

func TestUnlimitedOverrideEndsDuringRetryDelay_RetrySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policy := ServerLimits("{name: hourly, rate: 1/h}, {name: minutely, rate: 1/m}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy)
		limiter.Expect(alice, 1, 1)
		quota := "rate: unlimited"
		if isControl {
			quota = "rate: 2/h"
		}
		limiter.Reload(policy + formatAliceOverride("hourly", quota+", until: "+formatTimeAfter(30*time.Second)))
		retryDelay := Refusal(t, limiter.Call(alice, Unary)).RetryAfter
		time.Sleep(retryDelay)
		if err := limiter.Call(alice, Unary); err != nil {
			t.Errorf("the retry after %v was refused: %v", retryDelay, err)
		}
	})
}

// The control has no Reset.
func TestPeekAfterReset_GivesNumbersOfLastCall(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, ServerLimits("{name: requests, rate: 10/h, burst: 10, tiers: {pro: {rate: 100/h, burst: 100}}}"))
		limiter.Expect(alice, 5, 5)
		if !isControl {
			RequireNoError(t, limiter.Reset(t.Context(), "requests", aliceLabel))
		}
		balances, err := limiter.Peek(t.Context(), "requests", aliceLabel)
		RequireNoError(t, err)
		Equal(t, "Burst", balances[0].Burst, 100)
	})
}

func TestResetDuringOverrideUnderDynamicQuota_PeekAfterOverrideEndsGivesLastCall(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		config := interceptor.ServerConfig{Quota: func(context.Context, string) *grpclimitv1.Quota { return &grpclimitv1.Quota{Rate: "50/d"} }}
		limits := ServerLimits("{name: calls, rate: 10/d, window: CALENDAR}")
		limiter := NewLimiter(t, config, limits)
		limiter.Expect(alice, 5, 5)
		advanceClock(time.Second)
		limiter.Reload(limits + formatOverride("calls", "rate: 1000/d", 10*time.Second))
		advanceClock(time.Second)
		expectedTokens := 45
		if !isControl {
			RequireNoError(t, limiter.Reset(t.Context(), "calls", aliceLabel))
			expectedTokens = 50
		}
		advanceClock(20 * time.Second)
		checkPeek(t, limiter.Server, "calls", 50, expectedTokens)
		limiter.Expect(alice, 100, expectedTokens)
	})
}

func TestPeekDuringOverrideUnderTier_ChangesNoLaterPeek(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := ServerLimits("{name: calls, rate: 10/d, window: CALENDAR, tiers: {pro: {rate: 50/d}}}")
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, limits)
		limiter.Expect(alice, 5, 5)
		advanceClock(time.Second)
		limiter.Reload(limits + formatOverride("calls", "rate: 1000/d", 10*time.Second))
		advanceClock(time.Second)
		RequireNoError(t, limiter.Reset(t.Context(), "calls", aliceLabel))
		if !isControl {
			checkPeek(t, limiter.Server, "calls", 1000, 1000)
		}
		advanceClock(20 * time.Second)
		checkPeek(t, limiter.Server, "calls", 50, 50)
	})
}

func checkPeek(t *testing.T, limiter *interceptor.Server, limitName string, expectedBurst, expectedTokens int) {
	t.Helper()
	balances, err := limiter.Peek(t.Context(), limitName, aliceLabel)
	RequireNoError(t, err)
	Equal(t, "Burst from Peek", balances[0].Burst, expectedBurst)
	Equal(t, "Tokens from Peek", int(balances[0].Tokens), expectedTokens)
}

// In the control the second reload is one nanosecond after the first.
func TestDebtSurvivesOverrideAndBurstReloadAtSameInstant(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		const format = "{name: tokens, rate: %d/h, unit: CUSTOM}"
		override := formatAliceOverride("tokens", "rate: 20/h, burst: 10")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(fmt.Sprintf(format, 10)))
		grant := requireGrant(alice, t, limiter.Server, Unary, &message{})
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 50))
		grant.Done(nil)
		time.Sleep(time.Millisecond)
		limiter.Reload(ServerLimits(fmt.Sprintf(format, 10)) + override)
		if isControl {
			time.Sleep(time.Nanosecond)
		}
		limiter.Reload(ServerLimits(fmt.Sprintf(format, 100)) + override)
		if delay := Refusal(t, limiter.Call(alice, Unary)).RetryAfter; delay < 2*time.Hour {
			t.Errorf("retry delay is %v with a debt of 40 tokens at 20/h, expected at least 2h", delay)
		}
	})
}
