package store_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

func newSpec(perSecond rate.Limit, burst int) store.Spec {
	return store.Spec{ID: "a", Quota: meter.Quota{Rate: perSecond, Burst: burst}}
}

func newLimit(perSecond rate.Limit, burst int) *store.Limit {
	return store.NewLimit(newSpec(perSecond, burst))
}

// period is a [store.OverridePeriod] with its start in seconds after an origin.
type period struct {
	start int
	limit *store.Limit
}

// linkPeriods links periods, which are in ascending order, and returns the first and the last.
func linkPeriods(origin time.Time, periods ...period) (first, last *store.OverridePeriod) {
	for _, p := range periods {
		next := &store.OverridePeriod{Start: origin.Add(time.Duration(p.start) * time.Second), Limit: p.limit, Previous: last}
		if last == nil {
			first = next
		} else {
			last.Successor = next
		}
		last = next
	}
	return first, last
}

// formatChanges returns each change as burst@seconds, followed by T for WinsTies and E for EndsOverride.
func formatChanges(origin time.Time, changes []store.QuotaChange) string {
	var items []string
	for _, change := range changes {
		item := fmt.Sprint(change.Quota.Burst, "@", change.At.Sub(origin).Seconds())
		if change.WinsTies {
			item += "T"
		}
		if change.EndsOverride {
			item += "E"
		}
		items = append(items, item)
	}
	return strings.Join(items, " ")
}

func TestComputeMinTTL_OverrideEndsBeforeRefill_CoversLaterQuotas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		override, base := newLimit(10, 1000), newLimit(1, 100) // each refills in 100 s
		fast, slow := newLimit(10, 10), newLimit(1, 500)
		withMinTTL := store.NewLimit(store.Spec{Quota: override.Quota, MinTTL: time.Hour})
		var manyPeriods []period
		for i := range 2 * store.MaxHistory {
			manyPeriods = append(manyPeriods, period{i, override})
		}
		for name, c := range map[string]struct {
			periods []period
			base    *store.Limit
			seconds time.Duration
		}{
			"never ends":                  {[]period{{0, override}}, base, 0},
			"ends before the refill":      {[]period{{0, override}, {50, nil}}, base, 150},
			"ends at the refill":          {[]period{{0, override}, {100, nil}}, base, 0},
			"base has no bucket":          {[]period{{0, override}, {50, nil}}, nil, 0},
			"another override follows":    {[]period{{0, override}, {50, slow}}, base, 550},
			"third period after 100 s":    {[]period{{0, override}, {50, slow}, {500, nil}}, base, 600},
			"third period refills sooner": {[]period{{0, override}, {50, slow}, {60, fast}}, base, 550},
			"refilled in second period":   {[]period{{0, override}, {50, fast}, {60, slow}}, base, 51},
			"MinTTL is longer":            {[]period{{0, withMinTTL}, {50, nil}}, base, 3600},
			"more than MaxHistory":        {manyPeriods, base, 100 + store.MaxHistory},
		} {
			first, _ := linkPeriods(time.Now(), c.periods...)
			Equal(t, name, store.ComputeMinTTL(first.Limit, first, c.base), c.seconds*time.Second)
		}
		Equal(t, "no override", store.ComputeMinTTL(withMinTTL, nil, nil), time.Hour)
	})
}

func TestListQuotaChanges_OverridesAndReloads_MergesByTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		origin, base := time.Now(), newLimit(1, 1)
		for _, burst := range []int{2, 3} {
			time.Sleep(10 * time.Second)
			base = base.Replace(newSpec(1, burst))
		}
		override, dynamic := newLimit(1, 50), base.WithQuota(meter.Quota{Rate: 1, Burst: 7})
		for name, c := range map[string]struct {
			periods  []period
			base     *store.Limit
			expected string
		}{
			"no override":               {nil, nil, "1@0 2@10 3@20"},
			"reloads during override":   {[]period{{5, override}, {25, nil}}, base, "50@5T 3@25TE"},
			"reload after override":     {[]period{{5, override}, {15, nil}}, base, "50@5T 2@15TE 3@20"},
			"reload ends override":      {[]period{{5, override}, {20, nil}}, base, "50@5T 3@20TE"},
			"reload before override":    {[]period{{5, nil}, {15, override}}, base, "1@5TE 2@10 50@15T"},
			"empty period":              {[]period{{5, nil}, {15, override}, {15, nil}}, base, "1@5TE 2@10 2@15TE 3@20"},
			"period older than history": {[]period{{-5, nil}, {15, override}}, base, "1@0 2@10 50@15T"},
			"base has no bucket":        {[]period{{5, override}, {15, nil}}, nil, "50@5T"},
			"dynamic base":              {[]period{{5, override}, {15, nil}}, dynamic, "50@5T 7@15TE"},
		} {
			_, last := linkPeriods(origin, c.periods...)
			Equal(t, name, formatChanges(origin, store.ListQuotaChanges(base, last, c.base)), c.expected)
		}
	})
}

func TestListQuotaChanges_LongTimeline_KeepsNewestPeriods(t *testing.T) {
	var periods []period
	for i := range 3 * store.MaxHistory {
		periods = append(periods, period{i, newLimit(1, i)})
	}
	_, last := linkPeriods(time.Now(), periods...)
	changes := store.ListQuotaChanges(last.Limit, last, nil)
	Equal(t, "change count", len(changes), 2*store.MaxHistory)
	Equal(t, "oldest burst", changes[0].Quota.Burst, store.MaxHistory)
}

func TestReplace_ManyQuotas_KeepsNewestHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		origin, first := time.Now(), newLimit(1, 1)
		last := first
		for burst := 2; burst <= 10; burst++ {
			time.Sleep(time.Second)
			previous := last
			last = last.Replace(newSpec(1, burst))
			Equal(t, "Next", previous.Next(), last)
		}
		Equal(t, "history", formatChanges(origin, last.History), "3@2 4@3 5@4 6@5 7@6 8@7 9@8 10@9")
		Equal(t, "Current", first.Current(), last)
		Equal(t, "Since", last.Since, time.Now())
	})
}

func TestReplace_SameQuota_RecordsChangeOnlyForMergedLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		origin, limit, removedTier := time.Now(), newLimit(1, 1), newLimit(1, 9)
		time.Sleep(time.Second)
		Equal(t, "same spec", limit.Replace(limit.Spec), limit)
		Equal(t, "Next", limit.Next(), nil)

		spec := limit.Spec
		spec.Shadow = true
		shadow := limit.Replace(spec)
		Equal(t, "Shadow", shadow.Shadow, true)
		Equal(t, "history in shadow", formatChanges(origin, shadow.History), "1@0")

		merged := shadow.Replace(spec, removedTier)
		Equal(t, "history after the merge", formatChanges(origin, merged.History), "1@0 1@1")
		Equal(t, "replacement of the tier", removedTier.Next(), merged)
	})
}
