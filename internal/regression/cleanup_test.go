package regression_test

// Cleanup, refunds and further reloads change nothing of how an idle bucket follows its quota.

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// noCleanupTTL is long enough that no sweep runs in a test.
const noCleanupTTL = 1000 * time.Hour

func newRegistryWithTTL(t *testing.T, ttl time.Duration) registry.Store {
	store, err := registry.New(registry.Config{TTL: ttl})
	RequireNoError(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

// runWithAndWithoutCleanup runs test on a fake clock, with the default TTL and as a control with no sweep.
func runWithAndWithoutCleanup(t *testing.T, test func(*testing.T, registry.Store)) {
	for name, ttl := range map[string]time.Duration{"default_ttl": 0, "control": noCleanupTTL} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, newRegistryWithTTL(t, ttl)) })
		})
	}
}

func TestOverrideEndsOverDynamicQuota_CleanupGrantsNothing(t *testing.T) {
	runWithAndWithoutCleanup(t, func(t *testing.T, store registry.Store) {
		config := interceptor.ServerConfig{Store: store, Quota: func(context.Context, string) *grpclimitv1.Quota {
			return &grpclimitv1.Quota{Rate: "100/d"}
		}}
		limiter := NewLimiter(t, config, ServerLimits("{name: calls, rate: 100/m}")+
			formatAliceOverride("calls", "rate: 200/m, until: "+formatTimeAfter(time.Second)))
		limiter.Expect(alice, 200, 200)
		time.Sleep(5 * time.Minute)
		limiter.Expect(alice, 100, 0)
	})
}

func TestOverrideRemovedDuringDebt_CleanupKeepsDebt(t *testing.T) {
	runWithAndWithoutCleanup(t, func(t *testing.T, store registry.Store) {
		policy := ServerLimits("{name: tokens, rate: 10/s, unit: CUSTOM}")
		limiter := NewLimiter(t, interceptor.ServerConfig{Store: store}, policy+formatAliceOverride("tokens", "rate: 100/s"))
		RequireNoError(t, limiter.Handle(alice, Unary, &message{}, func(ctx context.Context) {
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 10000))
		}))
		limiter.Reload(policy)
		time.Sleep(20 * time.Second)
		limiter.Reload(policy)
		time.Sleep(160 * time.Second)
		Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), -8100)
	})
}

func TestSlowOverrideRemovedThenUnrelatedReloads_BucketRefills(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policy := ServerLimits("{name: calls, rate: 100/m}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy+formatAliceOverride("calls", "rate: 100/d"))
		limiter.Expect(alice, 100, 100)
		limiter.Reload(policy)
		for range 8 {
			time.Sleep(time.Minute)
			if !isControl {
				limiter.Reload(policy)
			}
		}
		limiter.Expect(alice, 100, 100)
	})
}

// This needs the real clock: on a fake one, all of a reload's quotas have the same timestamp.
func TestReloadRaisesRateAndAddsTier_CleanupGrantsNothing(t *testing.T) {
	for name, ttl := range map[string]time.Duration{"short_ttl": 20 * time.Millisecond, "control": noCleanupTTL} {
		t.Run(name, func(t *testing.T) {
			var limiters []*Limiter
			for range 60 {
				config := interceptor.ServerConfig{Store: newRegistryWithTTL(t, ttl), Tier: newTierFunction(new("legacy"))}
				limiter := NewLimiter(t, config, ServerLimits("{name: calls, rate: 10/d}"))
				limiter.Expect(alice, 10, 10)
				limiter.Reload(ServerLimits("{name: calls, rate: 10/s, tiers: {legacy: {rate: 10/d}}}"))
				limiters = append(limiters, limiter)
			}
			time.Sleep(1100 * time.Millisecond)
			refilledCount := 0
			for _, limiter := range limiters {
				if limiter.Passes(alice, Unary, 10) > 0 {
					refilledCount++
				}
			}
			Equal(t, "limiters of 60 that admitted calls under a spent 10/d", refilledCount, 0)
		})
	}
}

func TestTierAddedDuringReservation_AppliesFromReload(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(new("trial"))},
			ServerLimits("{name: tokens, rate: 1000/m, unit: CUSTOM}"))
		grant := startCallWithReservation(t, limiter.Server, 1000)
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 990))
		if isControl {
			grant.Done(nil)
		}
		limiter.Reload(ServerLimits("{name: tokens, rate: 1000/m, unit: CUSTOM, tiers: {trial: {rate: 1000/d}}}"))
		time.Sleep(time.Second)
		grant.Done(nil)
		time.Sleep(5 * time.Minute)
		if err := reserveAndCharge(limiter.Server, 1000); err == nil {
			t.Error("Reserve(1000) was granted 5 minutes after 990 of 1000/d were spent, expected a refusal")
		}
	})
}

func TestTierRemovedAfterOwnQuotaChanged_TierAppliesUntilRemoval(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(new("pro"))},
			ServerLimits("{name: calls, rate: 100/d, tiers: {pro: {rate: 100/m}}}"))
		limiter.Expect(alice, 100, 100)
		time.Sleep(time.Millisecond)
		if !isControl {
			limiter.Reload(ServerLimits("{name: calls, rate: 120/d, tiers: {pro: {rate: 100/m}}}"))
		}
		time.Sleep(10 * time.Minute)
		limiter.Reload(ServerLimits("{name: calls, rate: 120/d}"))
		limiter.Expect(alice, 120, 120)
	})
}

func TestResetUnderTierDuringLongReservation_NothingIsRefunded(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		ownRate := "100/m"
		if isControl {
			ownRate = "100/d"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(new("batch"))},
			ServerLimits("{name: tokens, rate: "+ownRate+", unit: CUSTOM, tiers: {batch: {rate: 2400/d}}}"))
		grant := startCallWithReservation(t, limiter.Server, 2400)
		RequireNoError(t, limiter.Reset(t.Context(), "tokens", aliceLabel))
		RequireNoError(t, reserveAndCharge(limiter.Server, 2400))
		time.Sleep(2*time.Hour + time.Second)
		grant.Done(nil)
		Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 200)
	})
}

// formatOverride returns a top-level override for alice. With a duration of zero it never ends.
func TestTierIsAddedAfterOverrideEnded_OverrideStopsRefilling(t *testing.T) {
	for name, tiers := range map[string]string{"tier_added": ", tiers: {pro: {rate: 100/d}}", "control_no_tier": ""} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				override := formatOverride("calls", "rate: 100/m", time.Second)
				limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, ServerLimits("{name: calls, rate: 100/d}")+override)
				limiter.Expect(alice, 100, 100)
				time.Sleep(2 * time.Minute)
				limiter.Reload(ServerLimits("{name: calls, rate: 100/d"+tiers+"}") + override)
				time.Sleep(time.Second)
				limiter.Expect(alice, 100, 1)
			})
		})
	}
}

func TestPermanentOverrideIsRemovedUnderDynamicQuota_CleanupGrantsNothing(t *testing.T) {
	runWithAndWithoutCleanup(t, func(t *testing.T, store registry.Store) {
		config := interceptor.ServerConfig{Store: store, Quota: func(context.Context, string) *grpclimitv1.Quota {
			return &grpclimitv1.Quota{Rate: "100/d"}
		}}
		policy := ServerLimits("{name: calls, rate: 100/m}")
		limiter := NewLimiter(t, config, policy+formatOverride("calls", "rate: 200/m", 0))
		limiter.Expect(alice, 200, 200)
		time.Sleep(time.Second)
		limiter.Reload(policy)
		time.Sleep(5 * time.Minute)
		limiter.Expect(alice, 100, 0)
	})
}

// The control makes no reloads for other clients.
func TestOverrideRemovedUnderDynamicQuotaThenUnrelatedReloads_GrantsNothing(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policy := ServerLimits("{name: calls, rate: 100/s}")
		getQuota := func(context.Context, string) *grpclimitv1.Quota { return &grpclimitv1.Quota{Rate: "100/d"} }
		limiter := NewLimiter(t, interceptor.ServerConfig{Quota: getQuota}, policy+formatAliceOverride("calls", "rate: 100/s"))
		limiter.Expect(alice, 100, 100)
		limiter.Reload(policy)
		for i := range 9 {
			time.Sleep(time.Minute)
			if !isControl {
				limiter.Reload(policy + fmt.Sprintf("\noverrides: [{limit: calls, client: \"ip:192.0.2.9\", rate: %d/s}]", 200+i))
			}
		}
		limiter.Expect(alice, 100, 0)
	})
}

// The control has no override. In the case, it has ended before the client's first call.
func TestTierRemovedForClientWithEndedOverride_TierAppliesUntilRemoval(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		override := formatAliceOverride("calls", "rate: 200/h, until: "+formatTimeAfter(time.Second))
		if isControl {
			override = ""
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, ServerLimits("{name: calls, rate: 1000/d, tiers: {pro: {rate: 1000/m}}}")+override)
		time.Sleep(2 * time.Second)
		limiter.Expect(alice, 1000, 1000)
		time.Sleep(time.Second)
		limiter.Reload(ServerLimits("{name: calls, rate: 2000/d, tiers: {pro: {rate: 1000/m}}}") + override)
		time.Sleep(10 * time.Minute)
		limiter.Reload(ServerLimits("{name: calls, rate: 1000/m}") + override)
		time.Sleep(time.Second)
		limiter.Expect(alice, 1000, 1000)
	})
}

// In the control, the limit's own quota has a bucket that refills at once.
func TestUnlimitedLimitGetsRateAfterOverrideEnded_RefilledBucketStaysFull(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		ownRate := "unlimited"
		if isControl {
			ownRate = "1000000/s"
		}
		override := formatAliceOverride("calls", "rate: 100/s, until: "+formatTimeAfter(2*time.Second))
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: "+ownRate+"}")+override)
		time.Sleep(1990 * time.Millisecond)
		limiter.Expect(alice, 100, 100)
		time.Sleep(40 * time.Second)
		limiter.Reload(ServerLimits("{name: calls, rate: 100/d}"))
		limiter.Expect(alice, 100, 100)
	})
}

// The control does not change the limit's own quota.
func TestPeekAfterOverrideEndedAndOwnQuotaReloaded_GivesLastQuota(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		const limits = "{name: calls, rate: %d/h, tiers: {pro: {rate: 1000/h}}}"
		override := formatAliceOverride("calls", "rate: 2000/h, until: "+formatTimeAfter(time.Second))
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: getProTier}, ServerLimits(fmt.Sprintf(limits, 10))+override)
		limiter.Expect(alice, 100, 100)
		time.Sleep(2 * time.Second)
		if !isControl {
			limiter.Reload(ServerLimits(fmt.Sprintf(limits, 20)) + override)
		}
		if balance := getBalance(t, limiter.Server, "calls", aliceLabel); balance < 900 {
			t.Errorf("Peek gives %d tokens, expected about 1900 (override) or 900 (tier); %d calls pass", balance, limiter.Passes(alice, Unary, 2000))
		}
	})
}

func TestAnotherOverrideEndsInYear9999_CleanupGrantsNothing(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		distantEnd := "9999-12-31T00:00:00Z"
		if isControl {
			distantEnd = "2200-01-01T00:00:00Z"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/d}")+fmt.Sprintf(`
overrides:
  - {limit: calls, client: %q, rate: 100/m, until: %s}
  - {limit: calls, client: "ip:192.0.2.2", rate: 0/s, until: %s}`, aliceLabel, formatTimeAfter(time.Second), distantEnd))
		limiter.Expect(alice, 100, 100)
		time.Sleep(5 * time.Minute)
		limiter.Expect(alice, 100, 2)
	})
}
