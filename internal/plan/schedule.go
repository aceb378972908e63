package plan

import (
	"cmp"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// withHistory adds to the table the labels of old that were removed after oldest, or in the last
// few reloads, since an idle bucket has yet to learn when its override ended. Both tables may be nil.
func (table *overrideTable) withHistory(old *overrideTable, oldest, now time.Time) *overrideTable {
	if old == nil {
		return table
	}
	for label, t := range old.byLabel {
		removedAt := t.removedAt
		if removedAt.IsZero() {
			removedAt = now
		}
		if !removedAt.After(oldest) && t.reloadsSinceRemoval >= store.MaxHistory {
			continue
		}
		if table == nil {
			table = &overrideTable{byLabel: map[string]*timeline{}}
		}
		if table.byLabel[label] == nil {
			table.byLabel[label] = &timeline{removedAt: removedAt, reloadsSinceRemoval: t.reloadsSinceRemoval + 1, addresses: t.addresses}
		}
	}
	return table
}

// schedule lays out each label's periods from now on, after those that it had in old. It
// reports whether the quota of any key changes now. Both tables may be nil.
func (table *overrideTable) schedule(l *Limit, old *overrideTable, isNew bool, now time.Time) (hasChanged bool) {
	if table == nil {
		return false
	}
	ranged := table.indexRanges()
	labels, quotas := map[*timeline]string{}, map[*resolver.Quota]*Quota{}
	for label, t := range table.byLabel {
		labels[t] = label
		for _, layer := range t.written {
			for _, written := range layer {
				quotas[written] = &Quota{Quota: written}
				if quotas[written].HasBucket() {
					spec := l.newSpec("override "+label, written.Bucket)
					spec.IsOverride = true
					quotas[written].Stored = store.NewLimit(spec)
				}
			}
		}
	}
	for _, t := range table.byLabel {
		// A label that is new has had the history of the narrowest old one around it.
		var previous *Override
		for around := t; old != nil && around != nil && previous == nil; around = around.wider {
			previous = old.byLabel[labels[around]].current()
		}
		if previous == nil && !isNew {
			previous = new(Override)
		}
		t.layOutPeriods(quotas, now)
		hasChanged = t.continueFrom(previous) || hasChanged
	}
	for _, t := range ranged {
		table.byRange = append(table.byRange, t.periods)
	}
	return hasChanged
}

// indexRanges returns the timelines of addresses and networks, as table.ranges numbers them.
func (table *overrideTable) indexRanges() (ranged []*timeline) {
	var ranges []key.Range
	for _, t := range table.byLabel {
		if t.addresses != nil {
			ranges, ranged = append(ranges, *t.addresses), append(ranged, t)
		}
	}
	table.ranges = key.NewRanges(ranges)
	for i, t := range ranged {
		if wider := table.ranges.Wider(i); wider >= 0 {
			t.wider = ranged[wider]
		}
	}
	return ranged
}

// eachCandidate yields the overrides that cover the label, from the one that wins.
func (t *timeline) eachCandidate(yield func(*resolver.Quota) bool) {
	for layer := range layerCount {
		for around := t; around != nil; around = around.wider {
			for _, q := range around.written[layer] {
				if !yield(q) {
					return
				}
			}
		}
	}
}

// layOutPeriods gives each override the time from the end of those that win over it until its own.
func (t *timeline) layOutPeriods(quotas map[*resolver.Quota]*Quota, now time.Time) {
	start, lasts := now, false
	for q := range t.eachCandidate {
		lasts = q.IsPermanent()
		if lasts || q.Until.After(start) {
			t.periods = append(t.periods, Override{Start: start, Limit: quotas[q].Stored, quota: *quotas[q]})
			start = q.Until
		}
		if lasts {
			break
		}
	}
	if !lasts {
		t.periods = append(t.periods, Override{Start: start})
	}
	following := t.findPermanentLimit(quotas)
	for i := range slices.Backward(t.periods) {
		period := &t.periods[i]
		if period.quota.Quota != nil {
			period.Quota = &period.quota
		}
		period.Limit = cmp.Or(period.Limit, following)
		following = period.Limit
	}
	for i := 1; i < len(t.periods); i++ {
		t.periods[i-1].Next, t.periods[i].Previous = &t.periods[i], &t.periods[i-1].OverridePeriod
		t.periods[i-1].Successor = &t.periods[i].OverridePeriod
	}
}

// findPermanentLimit returns the store limit of the first override which never ends and has a bucket, or nil.
func (t *timeline) findPermanentLimit(quotas map[*resolver.Quota]*Quota) *store.Limit {
	for q := range t.eachCandidate {
		if q.IsPermanent() && quotas[q].HasBucket() {
			return quotas[q].Stored
		}
	}
	return nil
}

// continueFrom puts the period that applied until now, if any, before the first. It
// reports whether the two have different numbers.
func (t *timeline) continueFrom(previous *Override) (hasChanged bool) {
	if previous == nil {
		return false
	}
	first, history := &t.periods[0], copyHistory(&previous.OverridePeriod, store.MaxHistory)
	isSame := first.Limit == history.Limit || first.Limit != nil && history.Limit != nil && first.Limit.Quota == history.Limit.Quota
	if isSame {
		first.Start, history = history.Start, history.Previous
	}
	first.Previous = history
	return !isSame
}

// copyHistory returns up to count periods that end with last, and point into no plan.
func copyHistory(last *store.OverridePeriod, count int) *store.OverridePeriod {
	if last == nil || count == 0 {
		return nil
	}
	return &store.OverridePeriod{Start: last.Start, Limit: last.Limit, Previous: copyHistory(last.Previous, count-1)}
}
