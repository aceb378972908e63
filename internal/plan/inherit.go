package plan

import (
	"cmp"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/fair"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// The names of a limit's variants.
const (
	ownVariant      = ""
	templateVariant = "dynamic"
	tierPrefix      = "tier "
)

// tierTTL is how long a bucket is kept as the only record of its key's tier or dynamic quota.
const tierTTL = time.Hour

// Inherit passes the buckets and counts of previous, which may be nil, on to p. From
// then on they are under p's quotas, so p must be put in force at once.
func (c *Compiler) Inherit(p, previous *Plan) {
	for _, l := range p.Limits {
		l.inherit(previous.FindLimit(l.Identity))
	}
	for _, m := range p.Methods {
		for i := range m.Rules {
			rule := &m.Rules[i]
			m.Varies, m.AdjustsRequests = m.Varies || rule.Varies, m.AdjustsRequests || rule.AdjustsRequests
			if old := previous.FindLimit(rule.Identity); old != nil {
				rule.Tally, rule.Latency = old.Tallies[m.Name], old.latencies[m.Name]
			}
			if c.HasObservers {
				rule.Tally = cmp.Or(rule.Tally, new(observation.Tally))
				rule.Tallies[m.Name] = rule.Tally
			}
			if rule.Adaptive != nil {
				rule.Latency = cmp.Or(rule.Latency, new(overload.Method))
				rule.latencies[m.Name] = rule.Latency
			}
		}
	}
}

// inherit completes l from its predecessor, which is nil for a new limit.
func (l *Limit) inherit(old *Limit) {
	isNew := old == nil
	if isNew {
		old = &Limit{State: new(LimitState)}
		if l.Kind == resolver.TokenBucket && !l.IsGlobal() {
			old.keyedChanges = new(atomic.Pointer[store.KeyedChanges])
		}
	}
	l.State, l.keyedChanges, l.Tallies = old.State, old.keyedChanges, map[string]*observation.Tally{}
	if l.Kind == resolver.Adaptive {
		l.Adaptive, l.latencies = cmp.Or(old.Adaptive, new(concurrency.AdaptiveLimiter)), map[string]*overload.Method{}
	}
	if l.Fair {
		l.Shares = cmp.Or(old.Shares, new(fair.Shares))
	}
	start := time.Now() // no later than any change of quota below
	earlier := l.suspendCleanup(start)
	hasNewVariant := l.inheritVariants(old.variants, isNew)

	now := time.Now()
	slowest, retention := l.findSlowestRefill(old.overrides, earlier, now)
	l.overrides = l.overrides.withHistory(old.overrides, now.Add(-retention), now)
	hasChangedOverride := l.overrides.schedule(l, old.overrides, isNew, now)
	l.Varies = l.overrides != nil || l.TierQuotas != nil || l.template != nil
	if l.keyedChanges != nil {
		times := l.overrides.listEnds()
		if !isNew && (hasNewVariant || hasChangedOverride) {
			times = append(times, start)
		}
		l.publishKeyedChanges(earlier, times, slowest, now.Add(-retention), now)
	}
}

// inheritVariants gives each quota that has a bucket its store limit, as the replacement
// of the one in old. It reports whether any replaces none.
func (l *Limit) inheritVariants(old map[string]*store.Limit, isNew bool) (hasNewVariant bool) {
	quotas := map[string]*Quota{ownVariant: l.Own}
	for name, q := range l.TierQuotas {
		quotas[tierPrefix+name] = q
	}
	if l.template != nil {
		quotas[templateVariant] = l.template
	}
	l.variants = make(map[string]*store.Limit, len(quotas))
	var removedTiers []*store.Limit
	for variant, stored := range old {
		if quotas[variant] == nil && l.Own.HasBucket() {
			removedTiers = append(removedTiers, stored)
		} else {
			l.variants[variant] = stored
		}
	}
	for variant, q := range quotas {
		if !q.HasBucket() {
			q.formerlyStored = old[variant]
			continue
		}
		var replaced []*store.Limit
		if old[variant] != nil {
			replaced = append(replaced, old[variant])
		}
		if variant == ownVariant { // an unknown tier gets the limit's own quota
			replaced = append(replaced, removedTiers...)
		}
		spec := l.newSpec(variant, q.Bucket)
		if variant != ownVariant {
			spec.MinTTL, spec.IsTemplate = tierTTL, variant == templateVariant
		}
		if replaced != nil {
			q.Stored = replaced[0].Replace(spec, replaced[1:]...)
		} else {
			q.Stored, hasNewVariant = store.NewLimit(spec), true
			q.Stored.History[0].WinsTies = !isNew
		}
		l.variants[variant] = q.Stored
	}
	return hasNewVariant
}

func (l *Limit) newSpec(variant string, quota meter.Quota) store.Spec {
	return store.Spec{
		ID: l.StateName, Variant: variant, Quota: quota, KeyedChanges: l.keyedChanges,
		Global: l.IsGlobal(), Shadow: l.Shadow, Fair: l.Fair, Lease: l.Lease, OnError: store.OnError(l.OnError),
	}
}

// findSlowestRefill returns a quota with the lowest rate and the highest burst that l's keys
// have lately had, and for how long a change of quota can still matter to an idle bucket.
func (l *Limit) findSlowestRefill(oldOverrides *overrideTable, earlier *store.KeyedChanges, now time.Time) (slowest meter.Quota, retention time.Duration) {
	include := func(q meter.Quota) {
		if q.Burst > 0 && q.Rate > 0 {
			slowest.Rate, slowest.Burst = min(cmp.Or(slowest.Rate, q.Rate), q.Rate), max(slowest.Burst, q.Burst)
		}
	}
	for _, stored := range l.variants {
		for _, change := range stored.History {
			include(change.Quota)
		}
	}
	for _, overrides := range []*overrideTable{l.overrides, oldOverrides} {
		for q := range overrides.eachWritten {
			include(q.Bucket)
		}
	}
	if earlier != nil && earlier.Times[len(earlier.Times)-1].After(now.Add(-earlier.Slowest.TimeToGain(float64(earlier.Slowest.Burst)))) {
		include(earlier.Slowest.Quota)
	}
	retention = slowest.TimeToGain(float64(slowest.Burst))
	if dynamic := l.State.slowestDynamic.Load(); dynamic != nil {
		retention = max(retention, dynamic.TimeToGain(float64(max(dynamic.Burst, slowest.Burst))))
	}
	return slowest, retention
}

// suspendCleanup lists a change at start after which nothing refills, so that cleanup follows no new quota
// until the real changes are published. It returns those that were listed, or nil.
func (l *Limit) suspendCleanup(start time.Time) *store.KeyedChanges {
	if l.keyedChanges == nil {
		return nil
	}
	earlier, times := l.keyedChanges.Load(), []time.Time{start}
	if earlier != nil {
		times = slices.SortedFunc(slices.Values(append(times, earlier.Times...)), time.Time.Compare)
	}
	l.keyedChanges.Store(&store.KeyedChanges{Times: times})
	return earlier
}

// publishKeyedChanges tells the store's cleanup of times, and of the earlier changes since oldest. It keeps
// the last few in any case, as a debt or a dynamic quota can take longer to refill.
func (l *Limit) publishKeyedChanges(old *store.KeyedChanges, times []time.Time, slowest meter.Quota, oldest, now time.Time) {
	if old != nil {
		past := old.Times[:sort.Search(len(old.Times), func(i int) bool { return old.Times[i].After(now) })]
		for i, at := range past {
			if at.After(oldest) || i >= len(past)-store.MaxHistory {
				times = append(times, at)
			}
		}
	}
	if len(times) == 0 {
		l.keyedChanges.Store(nil)
		return
	}
	slices.SortFunc(times, time.Time.Compare)
	l.keyedChanges.Store(&store.KeyedChanges{Times: slices.CompactFunc(times, time.Time.Equal), Slowest: meter.NewBucket(slowest), SlowestDynamic: &l.State.slowestDynamic})
}
