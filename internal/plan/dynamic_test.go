package plan_test

import (
	"fmt"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func newBurstQuota(burst int64) *grpclimitv1.Quota { return &grpclimitv1.Quota{Burst: &burst} }

func TestCompileDynamicQuota_SimilarMessages_AreNotConfusedInCache(t *testing.T) {
	p := newPlanner(t, plan.Compiler{HasQuota: true})
	limit := p.loadLimit("rate: 3/s")
	for _, c := range []struct {
		message  *grpclimitv1.Quota
		expected string
		isValid  bool
	}{
		{&grpclimitv1.Quota{Rate: "5/s"}, "5/s", true},
		{&grpclimitv1.Quota{Rate: "5/s", Burst: new(int64(0))}, "would admit nothing", false},
		{&grpclimitv1.Quota{Rate: "5/s", MaxInFlight: new(int64(0))}, "do not mix", false},
		{newBurstQuota(7), "3/s, burst 7", true},
		{newBurstQuota(7 + 4096), "3/s, burst 4103", true}, // it has the same index in the cache
		{&grpclimitv1.Quota{Rate: "unlimited"}, "unlimited", true},
		{&grpclimitv1.Quota{Rate: "0/s"}, "0/s", true},
		{&grpclimitv1.Quota{}, "is empty", false},
	} {
		quota, err := p.current.CompileDynamicQuota(limit, c.message)
		repeated, repeatedErr := p.current.CompileDynamicQuota(limit, c.message)
		if !c.isValid {
			RequireErrorContains(t, err, c.expected)
			RequireErrorContains(t, repeatedErr, c.expected)
			continue
		}
		RequireNoError(t, err)
		Contains(t, quota.String(), c.expected)
		Equal(t, "cached quota", repeated, quota)
		Equal(t, "source", quota.From, resolver.FromApplication)
		Equal(t, "has a store limit", quota.Stored != nil, !quota.Unlimited() && !quota.Blocks())
	}
}

func TestCompileDynamicQuota_TwoLimitsCollideInCache_UsesEachLimitsRate(t *testing.T) {
	p := newPlanner(t, plan.Compiler{HasQuota: true}).loadPolicy(ServerLimits("{name: a, rate: 1/s}, {name: b, rate: 2/s}"))
	first, second := p.Limits[0], p.Limits[1]
	second.Identity = first.Identity // so that their entries collide
	for burst := 1; burst <= 3; burst++ {
		for _, limit := range p.Limits {
			quota, err := p.CompileDynamicQuota(limit, newBurstQuota(int64(burst)))
			RequireNoError(t, err)
			if expected := (meter.Quota{Rate: limit.Own.Bucket.Rate, Burst: burst}); quota.Stored.Quota != expected {
				t.Fatalf("limit %s: got %v, expected %v", limit.Name, quota.Stored.Quota, expected)
			}
		}
	}
}

func TestAnyStored_OwnQuotaHasNoBucket_UsesTierOrTemplate(t *testing.T) {
	for fields, expected := range map[string]string{
		"rate: 1/s, tiers: {pro: {rate: 2/s}}":                    "",
		"rate: 0/s, tiers: {pro: {rate: 2/s}, free: {rate: 0/s}}": "tier pro",
		"rate: 0/s": "dynamic",
	} {
		stored := newPlanner(t, plan.Compiler{HasTier: true, HasQuota: true}).loadLimit(fields).AnyStored()
		Equal(t, fields, stored.Spec.Variant, expected)
		Equal(t, fields+": has a template", stored.Template != nil, expected == "dynamic")
	}
	Equal(t, "no Quota function", newPlanner(t, plan.Compiler{}).loadLimit("rate: 0/s").AnyStored(), nil)
	Equal(t, "local permits", newPlanner(t, plan.Compiler{HasQuota: true}).loadLimit("max_in_flight: 1").AnyStored(), nil)
}

func TestDescribeStoredQuota_EachVariant_NamesItsSource(t *testing.T) {
	limit := newPlanner(t, plan.Compiler{HasTier: true}).loadLimit("rate: 1/s, tiers: {pro: {rate: 1/s, burst: 2}}")
	for _, c := range []struct {
		variant  string
		burst    int
		expected resolver.QuotaSource
	}{
		{"", 1, resolver.FromLimit}, {"", 2, resolver.FromStore}, {"dynamic", 1, resolver.FromApplication},
		{"tier pro", 2, resolver.FromTier}, {"tier pro", 1, resolver.FromStore}, {"tier removed", 1, resolver.FromLimit},
	} {
		stored := store.StoredQuota{Quota: meter.Quota{Rate: 1, Burst: c.burst}, Variant: c.variant}
		described := limit.DescribeStoredQuota(stored, meter.Quota{Rate: 9, Burst: 9})
		Equal(t, fmt.Sprint("source of ", stored), described.From, c.expected)
		Equal(t, fmt.Sprint("quota of ", stored), described.Bucket, stored.Quota)
	}
}
