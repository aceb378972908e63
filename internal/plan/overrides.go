package plan

import (
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Override is a span of time in which one override applies to a key, or none does.
type Override struct {
	store.OverridePeriod
	// Quota is nil if none applies.
	Quota *Quota
	// Next begins when this one ends. It is nil for the last, which never does.
	Next *Override

	// quota is what Quota points to. Apart from the period, it would be one more cache miss.
	quota Quota
}

// overrideTable has a limit's overrides, by the labels that keys really have.
type overrideTable struct {
	byLabel map[string]*timeline
	// Those for addresses and networks are also in byRange, as ranges numbers them.
	ranges  key.Ranges
	byRange []periods
}

// The layers of overrides, from the one that wins.
const (
	policyLayer = iota
	limitLayer

	layerCount
)

// timeline is the overrides of one label.
type timeline struct {
	periods periods
	// written has each layer's overrides for exactly this label, in the order in which they end.
	written [layerCount][]*resolver.Quota
	// removedAt is set if none is written any more. It is kept for its history.
	removedAt           time.Time
	reloadsSinceRemoval int
	// These are set for an address or a network. wider is the narrowest one around it.
	addresses *key.Range
	wider     *timeline
}

// periods starts with the one that applied when the plan came into force.
type periods []Override

func (all periods) current() *Override {
	if len(all) == 1 {
		return &all[0]
	}
	now := time.Now()
	return &all[sort.Search(len(all)-1, func(i int) bool { return all[i+1].Start.After(now) })]
}

// current works on a nil timeline.
func (t *timeline) current() *Override {
	if t == nil {
		return nil
	}
	return t.periods.current()
}

// FindOverride returns the period that k is in now, or nil if it has had no override lately.
func (l *Limit) FindOverride(k key.Key) *Override {
	switch {
	case l.overrides == nil:
		return nil
	case !key.HasRange(k):
		var buffer [160]byte
		return l.overrides.byLabel[string(key.AppendLabel(buffer[:0], k))].current()
	}
	if i := l.overrides.ranges.Narrowest(k); i >= 0 {
		return l.overrides.byRange[i].current()
	}
	return nil
}

// FindOverrideByLabel is FindOverride for a client whose key may be zero, as only its fingerprint is known.
func (l *Limit) FindOverrideByLabel(label string, k key.Key) *Override {
	if l.overrides == nil || key.HasRange(k) {
		return l.FindOverride(k)
	}
	return l.overrides.byLabel[label].current()
}

// ListOverrides returns the overrides that have not ended, by the label that each is written for.
func (l *Limit) ListOverrides() map[string]*resolver.Quota {
	inForce := map[string]*resolver.Quota{}
	if l.overrides == nil {
		return inForce
	}
	for label, t := range l.overrides.byLabel {
		written := slices.Concat(t.written[:]...)
		if i := slices.IndexFunc(written, func(q *resolver.Quota) bool { return !q.HasEnded() }); i >= 0 {
			inForce[label] = written[i]
		}
	}
	return inForce
}

// readOverrides returns a table that has only what is written, or nil if nothing is.
func readOverrides(l *Limit) (*overrideTable, error) {
	if len(l.PolicyOverrides)+len(l.Overrides) == 0 {
		return nil, nil
	}
	table, finder := &overrideTable{byLabel: map[string]*timeline{}}, l.LabelFinder()
	for label, quotas := range l.PolicyOverrides {
		if err := table.add(finder, policyLayer, label, quotas...); err != nil {
			return nil, err
		}
	}
	for label, quota := range l.Overrides {
		if err := table.add(finder, limitLayer, label, quota); err != nil {
			return nil, err
		}
	}
	for label, t := range table.byLabel { // one label may have been written in several ways
		for _, quotas := range t.written {
			slices.SortFunc(quotas, resolver.ByEnd)
			for i := 1; i < len(quotas); i++ {
				if quotas[i].Until.Equal(quotas[i-1].Until) {
					return nil, fmt.Errorf("two overrides are for %s: keep one", label)
				}
			}
		}
	}
	return table, nil
}

func (table *overrideTable) add(finder *key.Finder, layer int, label string, quotas ...*resolver.Quota) error {
	addresses, isRange, err := finder.ParseRange(label)
	clients := []key.Named{{Label: addresses.Label}}
	if !isRange {
		clients, err = finder.Parse(label)
	}
	if err != nil {
		return err
	}
	for _, client := range clients {
		t := table.byLabel[client.Label]
		if t == nil {
			t = new(timeline)
			table.byLabel[client.Label] = t
		}
		t.written[layer] = append(t.written[layer], quotas...)
		switch {
		case isRange:
			t.addresses = &addresses
		case key.HasRange(client.Key):
			t.addresses = new(key.RangeOf(client.Key))
		}
	}
	return nil
}

// eachWritten works on a nil table.
func (table *overrideTable) eachWritten(yield func(*resolver.Quota) bool) {
	if table == nil {
		return
	}
	for _, t := range table.byLabel {
		for _, q := range slices.Concat(t.written[:]...) {
			if !yield(q) {
				return
			}
		}
	}
}

// listEnds returns when each override that has an until ends.
func (table *overrideTable) listEnds() (ends []time.Time) {
	for q := range table.eachWritten {
		if !q.IsPermanent() {
			ends = append(ends, q.Until)
		}
	}
	return ends
}
