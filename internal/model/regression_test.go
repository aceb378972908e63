package model

import (
	"testing"
	"time"
)

// Each of these is a minimized scenario in which the generator found a fault.

func TestWait_OtherCallHasReservation_DoesNotSpin(t *testing.T) {
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{{Name: "tokens", Scope: Server, Key: Global, Unit: Custom, Quota: Quota{Count: 15, Period: time.Second}, MaxWait: 2 * time.Second}}},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: CallReserve, Size: 15, Limit: "tokens"},
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Sleep, Duration: 500 * time.Millisecond},
		},
	})
}

func TestRetryDelay_SlowerLimitCouldWait_CoversBoth(t *testing.T) {
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{
			{Name: "fast", Scope: Server, Key: Global, Quota: Quota{Count: 1, Period: time.Second}},
			{Name: "slow", Scope: Server, Key: Global, Quota: Quota{Count: 1, Period: 10 * time.Second}, MaxWait: time.Minute},
		}},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Start, Entry: Interceptor, Method: Unary},
		},
	})
}

func TestRetryDelay_RefusedMessage_AllowsForOverrideEnd(t *testing.T) {
	requireScenario(t, Scenario{
		Policy: Policy{
			Limits:    []Limit{{Name: "bytes", Scope: Server, Key: ByIP, Unit: Bytes, Quota: Quota{Count: 20, Period: time.Second, Burst: 60}, MaxWait: NoWait}},
			Overrides: []Override{{Limit: "bytes", Label: "ip:10.0.0.1", Quota: Quota{Count: 20, Period: time.Hour}, Until: 2 * time.Second}},
		},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Bidi},
			{Do: Receive},
			{Do: Receive, Size: 40},
		},
	})
}

func TestRetryDelay_PermitWaitTimesOut_CoversBuckets(t *testing.T) {
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{
			{Name: "rate", Scope: Server, Key: Global, Quota: Quota{Count: 2, Period: time.Minute}},
			{Name: "permits", Scope: Unary, Key: Global, Kind: InFlight, Quota: Quota{Count: 1}, MaxWait: 500 * time.Millisecond},
		}},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Start, Entry: Interceptor, Method: OtherUnary},
			{Do: Sleep, Duration: time.Second},
		},
	})
}

func TestReload_BurstLowered_CarryoverIsNotSpentAgain(t *testing.T) {
	withBurst := func(burst int) Policy {
		return Policy{Limits: []Limit{{Name: "rate", Scope: Server, Key: ByIP, Quota: Quota{Count: 1, Period: time.Second, Burst: burst}}}}
	}
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Policy:  withBurst(3),
		Actions: []Action{call, call, call, {Do: Reload, Policy: new(withBurst(1))}, call, {Do: Sleep, Duration: time.Second}, call},
	})
}

func TestReload_OverrideAtInstantOfUse_IsAppliedOnce(t *testing.T) {
	limits := []Limit{{Name: "tokens", Scope: Server, Key: ByIP, Unit: Custom, Quota: Quota{Count: 6, Period: time.Second}, Overrides: map[string]Quota{"ip:10.0.0.1": {Count: 12, Period: time.Second, Burst: 18}}}}
	requireScenario(t, Scenario{
		Policy: Policy{Limits: limits},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: CallCharge, Size: 2, Limit: "tokens"},
			{Do: Reload, Policy: &Policy{Limits: limits, Overrides: []Override{{Limit: "tokens", Label: "ip:10.0.0.1", Quota: Quota{Count: 15, Period: time.Second, Burst: 6}}}}},
			{Do: CallCharge, Size: 5, Limit: "tokens"},
		},
	})
}

func TestTierChange_OverrideEndedAtInstantOfUse_IsNotBackdated(t *testing.T) {
	limits := []Limit{{Name: "tokens", Scope: Server, Key: ByIP, Unit: Custom, Quota: Quota{Count: 30, Period: time.Second, Burst: 9}, Tiers: map[string]Quota{"pro": {Count: 6, Period: 10 * time.Second, Burst: 18}}}}
	requireScenario(t, Scenario{
		Config: Config{Tier: true},
		Policy: Policy{Limits: limits, Overrides: []Override{{Limit: "tokens", Label: "ip:10.0.0.1", Quota: Quota{Count: 3, Period: time.Second}, Until: time.Second}}},
		Actions: []Action{
			{Do: SetTier, Tier: "pro"},
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Expire},
			{Do: CallCharge, Size: 8, Limit: "tokens"},
			{Do: SetTier, Tier: "free"},
			{Do: Sleep, Duration: 10 * time.Second},
			{Do: CallCharge, Size: 1, Limit: "tokens"},
		},
	})
}

func TestPeek_ReloadOfOwnQuota_KeepsDynamicQuota(t *testing.T) {
	withCount := func(count int) Policy {
		return Policy{Limits: []Limit{{Name: "rate", Scope: Server, Key: ByIP, Quota: Quota{Count: count, Period: time.Minute}}}}
	}
	requireScenario(t, Scenario{
		Config: Config{Quota: true},
		Policy: withCount(1),
		Actions: []Action{
			{Do: SetQuota, Limit: "rate", Quota: &Quota{Count: 4, Period: time.Minute, Burst: 2}},
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Sleep, Duration: 6 * time.Second},
			{Do: Reload, Policy: new(withCount(10))},
		},
	})
}

func TestPermitWait_TierLowered_ObeysNewQuota(t *testing.T) {
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Config:  Config{Tier: true},
		Policy:  Policy{Limits: []Limit{{Name: "permits", Scope: Server, Key: ByIP, Kind: InFlight, Quota: Quota{Count: 2}, MaxWait: 10 * time.Second, Tiers: map[string]Quota{"free": {Count: 1}}}}},
		Actions: []Action{call, call, call, {Do: SetTier, Tier: "free"}, {Do: Return}},
	})
}

func TestPermitWait_LaterMessageWaits_KeepsItsAge(t *testing.T) {
	open := Action{Do: Start, Entry: Interceptor, Method: Bidi}
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{
			{Name: "bytes", Scope: Server, Key: Global, Kind: Sliding, Unit: Bytes, Quota: Quota{Count: 30}, Window: time.Second},
			{Name: "permits", Scope: Server, Key: Global, Kind: InFlight, Quota: Quota{Count: 2}, MaxWait: 500 * time.Millisecond},
		}},
		Actions: []Action{open, open, open, {Do: Receive, Size: 18}, {Do: Receive, Size: 1}, {Do: Return}, {Do: Sleep, Duration: 600 * time.Millisecond}},
	})
}

func TestReload_AfterOverrideRemoved_RemembersItsEnd(t *testing.T) {
	limits := []Limit{{Name: "rate", Scope: Server, Key: ByIP, Quota: Quota{Count: 5, Period: time.Minute, Burst: 2}}}
	reload := Action{Do: Reload, Policy: &Policy{Limits: limits}}
	requireScenario(t, Scenario{
		Policy:  Policy{Limits: limits, Overrides: []Override{{Limit: "rate", Label: "ip:10.0.0.1", Quota: Quota{Count: 3, Period: time.Hour}}}},
		Actions: []Action{{Do: Start, Entry: Interceptor, Method: Unary}, reload, {Do: Sleep, Duration: 30 * time.Second}, reload},
	})
}

func TestRefund_AtEndOfOverride_KeepsPresentTier(t *testing.T) {
	limits := []Limit{{Name: "tokens", Scope: Server, Key: ByIP, Unit: Custom, Quota: Quota{Count: 30, Period: time.Second}, Tiers: map[string]Quota{"free": {Count: 3, Period: time.Second}}}}
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Config: Config{Tier: true},
		Policy: Policy{Limits: limits, Overrides: []Override{{Limit: "tokens", Label: "ip:10.0.0.1", Quota: Quota{Count: 20, Period: time.Second}, Until: 5 * time.Second}}},
		Actions: []Action{
			call, call,
			{Do: CallReserve, Size: 13, Limit: "tokens"},
			{Do: Reset, Limit: "tokens"},
			{Do: SetTier, Tier: "free"},
			{Do: Expire},
			{Do: CallCharge, Call: 1, Size: 3, Limit: "tokens"},
			{Do: Fail},
		},
	})
}

func TestReenter_BodyBytesHaveRefilled_AreNotRefunded(t *testing.T) {
	request := Action{Do: Start, Entry: HTTP, Method: Unary, Size: 1}
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{{Name: "bytes", Scope: Server, Key: ByIP, Unit: Bytes, Quota: Quota{Count: 20, Period: time.Second}}}},
		Actions: []Action{
			request, request,
			{Do: Receive, Size: 18},
			{Do: Sleep, Duration: time.Second},
			{Do: Receive, Call: 1, Size: 18},
			{Do: Receive, Size: 1},
			{Do: Reenter, Entry: Interceptor, Method: Bidi},
		},
	})
}

func TestWait_SecondInQueue_StartsAtEndOfOverride(t *testing.T) {
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Policy: Policy{
			Limits:    []Limit{{Name: "rate", Scope: Server, Key: ByIP, Quota: Quota{Count: 10, Period: time.Second}, MaxWait: 5 * time.Second}},
			Overrides: []Override{{Limit: "rate", Label: "ip:10.0.0.1", Quota: Quota{Count: 1, Period: time.Second}, Until: 1200 * time.Millisecond}},
		},
		Actions: []Action{call, call, call, {Do: Sleep, Duration: 3 * time.Second}},
	})
}

func TestWait_ReloadRaisesRate_NextWaiterUsesIt(t *testing.T) {
	withQuota := func(q Quota) Policy {
		return Policy{Limits: []Limit{{Name: "rate", Scope: Server, Key: Global, Quota: q, MaxWait: time.Minute}}}
	}
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Policy: withQuota(Quota{Count: 1, Period: time.Second}),
		Actions: []Action{
			call, call, call,
			{Do: Reload, Policy: new(withQuota(Quota{Count: 10, Period: time.Second, Burst: 2}))},
			{Do: Sleep, Duration: 2 * time.Second},
		},
	})
}

func TestWait_QueueTakesOwnTokens_AllowsForOverrideEnd(t *testing.T) {
	call := Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Policy: Policy{
			Limits: []Limit{
				{Name: "rate", Scope: Server, Key: ByIP, Quota: Quota{Count: 6, Period: time.Hour}, MaxWait: 10 * time.Second},
				{Name: "permits", Scope: Server, Key: Global, Kind: AcrossReplicas, Quota: Quota{Count: 1}, MaxWait: 10 * time.Second},
			},
			Overrides: []Override{{Limit: "rate", Label: "ip:10.0.0.1", Quota: Quota{Count: 3, Period: time.Hour}, Until: time.Second}},
		},
		Actions: []Action{call, call, call, call},
	})
}

func TestReload_OverrideInForceForNoTime_IsNotReplayed(t *testing.T) {
	withQuota := func(q Quota, overrides map[string]Quota) Policy {
		return Policy{Limits: []Limit{{Name: "rate", Scope: Server, Key: ByIP, Quota: q, Overrides: overrides}}}
	}
	unlimited, call := Quota{Count: Unlimited}, Action{Do: Start, Entry: Interceptor, Method: Unary}
	requireScenario(t, Scenario{
		Policy: withQuota(unlimited, map[string]Quota{"ip:10.0.0.1": {Count: 2, Period: time.Hour}}),
		Actions: []Action{
			{Do: Reload, Policy: new(withQuota(Quota{Count: 5, Period: time.Second}, nil))},
			call,
			{Do: Sleep, Duration: time.Second},
			{Do: Reload, Policy: new(withQuota(unlimited, map[string]Quota{"ip:10.0.0.1": {Count: 2, Period: time.Minute}}))},
			call,
		},
	})
}

func TestIdleBucket_BaseQuotaBecomesUnlimited_KeepsEarlierRefill(t *testing.T) {
	limit := Limit{Name: "calls", Scope: Server, Key: ByIP, Quota: Quota{Count: 5, Period: time.Second}}
	unlimited := limit
	unlimited.Quota = Quota{Count: Unlimited}
	overrideWith := func(period time.Duration) []Override {
		return []Override{{Limit: "calls", Label: "ip:10.0.0.1", Quota: Quota{Count: 2, Period: period}}}
	}
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{limit}, Overrides: overrideWith(time.Hour)},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Sleep, Duration: time.Second},
			{Do: Reload, Policy: &Policy{Limits: []Limit{limit}}},
			{Do: Sleep, Duration: time.Second},
			{Do: Reload, Policy: &Policy{Limits: []Limit{unlimited}, Overrides: overrideWith(time.Minute)}},
			{Do: Start, Entry: Interceptor, Method: Unary},
			{Do: Peek},
		},
	})
}

func TestPacedMessage_BudgetIsSpentMeanwhile_IsRefused(t *testing.T) {
	requireScenario(t, Scenario{
		Policy: Policy{Limits: []Limit{
			{Name: "messages", Scope: Server, Key: Global, Unit: Messages, Quota: Quota{Count: 1, Period: time.Second}},
			{Name: "tokens", Scope: Server, Key: Global, Unit: Custom, Quota: Quota{Count: 6, Period: time.Minute}},
		}},
		Actions: []Action{
			{Do: Start, Entry: Interceptor, Method: Bidi},
			{Do: Start, Entry: Interceptor, Method: Bidi},
			{Do: Receive},
			{Do: Receive},
			{Do: CallCharge, Size: 13, Limit: "tokens"},
			{Do: Sleep, Duration: 30 * time.Second},
		},
	})
}
