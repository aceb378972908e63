package plan_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// epoch is when the clock of testing/synctest starts.
var epoch = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func runWithPlanner(t *testing.T, test func(*testing.T, *planner)) {
	synctest.Test(t, func(t *testing.T) { test(t, newPlanner(t, plan.Compiler{HasTier: true})) })
}

func assertInherited[T any](t *testing.T, what string, got, previous *T) {
	t.Helper()
	if got == nil || got != previous {
		t.Errorf("%s: got %p, expected the previous plan's %p, and not nil", what, got, previous)
	}
}

func TestInherit_SeveralReloads_KeepsStateOfEachLimit(t *testing.T) {
	p := newPlanner(t, plan.Compiler{HasObservers: true})
	loadPlan := func(count int) *plan.Plan {
		return p.loadPolicy(ServerLimits(fmt.Sprintf("{name: fair, rate: %d/s, key: global, fair: true}, {name: adaptive, adaptive: true, max_in_flight: %[1]d}", count)))
	}
	first := loadPlan(10)
	for _, count := range []int{10, 20, 30} {
		next := loadPlan(count)
		for _, method := range []string{Unary, testv1.Echo_Other_FullMethodName} {
			for i, rule := range next.FindMethod(method).Rules {
				old := first.FindMethod(method).Rules[i]
				assertInherited(t, "State", rule.State, old.State)
				assertInherited(t, "Tally", rule.Tally, old.Tally)
				assertInherited(t, "Tallies", rule.Tallies[method[1:]], old.Tally)
				if rule.Fair {
					assertInherited(t, "Shares", rule.Shares, old.Shares)
				} else {
					assertInherited(t, "Adaptive", rule.Adaptive, old.Adaptive)
					assertInherited(t, "Latency", rule.Latency, old.Latency)
				}
			}
		}
	}
	unary, other := first.FindMethod(Unary).Rules, first.FindMethod(testv1.Echo_Other_FullMethodName).Rules
	Equal(t, "two limits share State", unary[0].State == unary[1].State, false)
	for i := range unary {
		Equal(t, "two methods share a Tally", unary[i].Tally == other[i].Tally, false)
		Equal(t, "two methods share a Latency", unary[i].Latency == other[i].Latency, unary[i].Fair)
	}
}

func TestInherit_LimitChangesKindOrFairness_DropsState(t *testing.T) {
	p := newPlanner(t, plan.Compiler{})
	fair := p.loadLimit("rate: 9/s, key: global, fair: true")
	plain := p.loadLimit("rate: 1/s, key: global")
	assertInherited(t, "State", plain.State, fair.State)
	Equal(t, "Shares", plain.Shares, nil)
	Equal(t, "Tally without observers", p.current.FindMethod(Unary).Rules[0].Tally, nil)
	Equal(t, "two kinds share State", p.loadLimit("max_in_flight: 1, key: global").State == plain.State, false)
}

func TestInherit_EachVariant_GetsItsSpec(t *testing.T) {
	p := newPlanner(t, plan.Compiler{HasTier: true, HasQuota: true})
	global := p.loadLimit("rate: 10/s, key: global, lease: 100ms, on_store_error: DENY")
	Equal(t, "global", global.Own.Stored.Spec, store.Spec{ID: global.StateName, Quota: global.Own.Bucket, Global: true, Lease: 100 * time.Millisecond, OnError: store.Deny})
	Equal(t, "fair", p.loadLimit("rate: 10/s, key: global, fair: true").Own.Stored.Spec.Fair, true)
	Equal(t, "keyed changes of a window", p.loadLimit("rate: 10/s, window: SLIDING").Own.Stored.Spec.KeyedChanges, nil)

	limit := p.loadLimit("rate: 1/s, shadow: true, tiers: {pro: {burst: 2}}, overrides: {'ip:192.0.2.1': {burst: 3}}")
	dynamic, err := p.current.CompileDynamicQuota(limit, newBurstQuota(4))
	RequireNoError(t, err)
	for stored, expected := range map[*store.Limit]store.Spec{
		limit.Own.Stored:                       {Quota: meter.Quota{Rate: 1, Burst: 1}},
		limit.TierQuotas["pro"].Stored:         {Quota: meter.Quota{Rate: 1, Burst: 2}, Variant: "tier pro", MinTTL: time.Hour},
		findOverride(limit, "192.0.2.1").Limit: {Quota: meter.Quota{Rate: 1, Burst: 3}, Variant: "override ip:192.0.2.1", IsOverride: true},
		dynamic.Stored:                         {Quota: meter.Quota{Rate: 1, Burst: 4}, Variant: "dynamic", MinTTL: time.Hour, IsTemplate: true},
	} {
		expected.ID, expected.Shadow, expected.KeyedChanges = limit.StateName, true, limit.Own.Stored.Spec.KeyedChanges
		Equal(t, "spec", stored.Spec, expected)
	}
}

func TestInherit_TierIsAddedAndRemoved_ReplacesItsStoreLimit(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		own := p.loadLimit("rate: 1/s").Own.Stored
		Equal(t, "a new limit wins ties", own.History[0].WinsTies, false)
		limit := p.loadLimit("rate: 1/s, tiers: {pro: {rate: 5/s}}")
		tier := limit.TierQuotas["pro"].Stored
		Equal(t, "unchanged quota", limit.Own.Stored, own)
		Equal(t, "an added tier wins ties", tier.History[0].WinsTies, true)

		changed := p.loadLimit("rate: 1/s, tiers: {pro: {rate: 6/s}}").TierQuotas["pro"].Stored
		Equal(t, "replacement of a changed tier", tier.Next(), changed)
		merged := p.loadLimit("rate: 1/s, tiers: {other: {rate: 7/s}}").Own.Stored
		Equal(t, "replacement of a removed tier", changed.Next(), merged)
		Equal(t, "replacement of the own quota", own.Next(), merged)
		Equal(t, "after one more reload", p.loadLimit("rate: 1/s, tiers: {other: {rate: 7/s}}").Own.Stored, merged)
	})
}

func TestInherit_QuotaHasNoBucketForSomeReloads_KeepsStoreLimits(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		first := p.loadLimit("rate: 1/s, tiers: {pro: {rate: 5/s}}")
		for range 2 {
			blocked := p.loadLimit("rate: 0/s")
			Equal(t, "Stored", blocked.Own.Stored, nil)
			Equal(t, "LastStored", blocked.Own.LastStored(), first.Own.Stored)
		}
		restored := p.loadLimit("rate: 2/s").Own
		Equal(t, "replacement of the own quota", first.Own.Stored.Next(), restored.LastStored())
		Equal(t, "replacement of the removed tier", first.TierQuotas["pro"].Stored.Next(), restored.Stored)
	})
}

// formatKeyedChanges returns the times in seconds since epoch, and then the slowest rate and its burst.
func formatKeyedChanges(l *plan.Limit) string {
	changes := l.Own.LastStored().Spec.KeyedChanges.Load()
	if changes == nil {
		return "none"
	}
	var seconds []float64
	for _, at := range changes.Times {
		seconds = append(seconds, at.Sub(epoch).Seconds())
	}
	return fmt.Sprint(seconds, changes.Slowest.Rate, changes.Slowest.Burst)
}

func TestKeyedChanges_SequenceOfReloads_ListsRecentAndFutureChanges(t *testing.T) {
	const override = "client: 'ip:192.0.2.1', rate: 1/s, burst: 5"
	type reload struct {
		at                         time.Duration
		fields, override, expected string
	}
	for name, reloads := range map[string][]reload{
		"override is added and removed": {
			{0, "rate: 10/s", "", "none"},
			{1, "rate: 10/s", override, "[1] 1 10"},
			{2, "rate: 10/s", override, "[1] 1 10"},
			{3, "rate: 10/s", "", "[1 3] 1 10"},
			{11, "rate: 10/s", "", "[1 3] 1 10"},
			{13, "rate: 10/s", "", "[1 3] 10 10"},
		},
		"override with an end": {
			{0, "rate: 10/s", override + ", until: 2000-01-01T00:00:30Z", "[30] 1 10"},
			{1, "rate: 10/s", override + ", until: 2000-01-01T00:00:20Z", "[20] 1 10"},
			{20, "rate: 10/s", "", "[20] 1 10"},
		},
		"two reloads at one instant": {
			{0, "rate: 10/s", override, "none"},
			{1, "rate: 10/s", "", "[1] 1 10"},
			{1, "rate: 10/s", "client: 'ip:192.0.2.1', rate: 0/s", "[1] 1 10"},
			{1, "rate: 10/s", override + ", until: 2000-01-01T00:00:30Z", "[1 30] 1 10"},
		},
		"tier is added": {
			{0, "rate: 2/s", "", "none"},
			{1, "rate: 10/s", "", "none"},
			{2, "rate: 10/s, tiers: {pro: {rate: 50/s}}", "", "[2] 2 50"},
			{3, "rate: 10/s, tiers: {pro: {rate: 60/s}}", "", "[2] 2 60"},
		},
		"slowest quota has expired": {
			{0, "rate: 10/s", "", "none"},
			{1, "rate: 10/s", override, "[1] 1 10"},
			{2, "rate: 10/s", "", "[1 2] 1 10"},
			{50, "rate: 10/s", "client: 'ip:192.0.2.1', rate: 20/s", "[1 2 50] 10 20"},
		},
	} {
		runWithPlanner(t, func(t *testing.T, p *planner) {
			for _, r := range reloads {
				time.Sleep(time.Until(epoch.Add(r.at * time.Second)))
				limit := p.loadOverrides(r.fields, r.override)
				Equal(t, fmt.Sprint(name, ", second ", int(r.at)), formatKeyedChanges(limit), r.expected)
			}
		})
	}
}

func TestInherit_LimitIsRenamed_StartsWithNewState(t *testing.T) {
	p := newPlanner(t, plan.Compiler{})
	original := p.loadLimit("rate: 1/s")
	renamed := p.loadPolicy(ServerLimits("{name: b, rate: 1/s}")).Limits[0]
	Equal(t, "both share State", renamed.State == original.State, false)
	Equal(t, "replacement", original.Own.Stored.Next(), nil)
}

func TestKeyedChanges_OneOfManyOverridesChanges_ListsChange(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		var overrides []string
		for i := range 8 {
			overrides = append(overrides, formatOverride(fmt.Sprint("10.0.0.", i), 100, 0))
		}
		p.loadOverrides("rate: 1/s", overrides...)
		var limit *plan.Limit
		for i := range overrides {
			time.Sleep(time.Second)
			overrides[i] = formatOverride(fmt.Sprint("10.0.0.", i), 50, 0)
			limit = p.loadOverrides("rate: 1/s", overrides...)
		}
		Equal(t, "changes", formatKeyedChanges(limit), "[1 2 3 4 5 6 7 8] 1 100")
	})
}

func TestKeyedChanges_ManyOldChanges_KeepsLastEight(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		var limit *plan.Limit
		for i := range 12 {
			limit = p.loadOverrides("rate: 10/s", fmt.Sprint("client: 'ip:192.0.2.1', rate: 10/s, burst: ", i+1))
			time.Sleep(time.Minute)
		}
		Equal(t, "changes", formatKeyedChanges(limit), "[180 240 300 360 420 480 540 600 660] 10 12")
	})
}
