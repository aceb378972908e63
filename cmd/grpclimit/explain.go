package main

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

type methodReport struct {
	Method   string        `json:"method"`
	Cost     int64         `json:"cost"`
	Priority string        `json:"priority"`
	Limits   []limitReport `json:"limits"`
	// MaxCalls is for one client on the default quotas. Nil means no bound.
	MaxCalls *bound `json:"most_calls"`
}

type limitReport struct {
	resolver.Summary
	// Max is per key, in the limit's unit. Nil means no bound.
	Max *bound `json:"most"`
}

// bound is the maximum that can pass in two lengths of time.
type bound struct {
	Second float64 `json:"second"`
	Minute float64 `json:"minute"`
}

func (b *bound) String() string {
	return fmt.Sprintf("%.0f in a second, %.0f in a minute", b.Second, b.Minute)
}

func explain(table *resolver.Table) []methodReport {
	reports := make([]methodReport, len(table.Methods))
	summaries := map[*resolver.Limit]*resolver.Summary{}
	for i, m := range table.Methods {
		r := methodReport{Method: m.Name, Cost: m.Cost, Priority: m.Priority.String(), Limits: []limitReport{}}
		for _, l := range m.Limits {
			limitBound := boundOf(l, m.Cost)
			if summaries[l] == nil {
				summaries[l] = new(l.Summary())
			}
			r.Limits = append(r.Limits, limitReport{*summaries[l], limitBound})
			countsCalls := l.Unit == grpclimitv1.Limit_CALLS || (l.Unit == grpclimitv1.Limit_MESSAGES || l.Unit == grpclimitv1.Limit_RESPONSE_MESSAGES) && !m.Streaming
			switch {
			case limitBound == nil || l.Shadow || !countsCalls:
			case r.MaxCalls == nil:
				r.MaxCalls = limitBound
			default:
				r.MaxCalls = &bound{min(r.MaxCalls.Second, limitBound.Second), min(r.MaxCalls.Minute, limitBound.Minute)}
			}
		}
		reports[i] = r
	}
	return reports
}

func boundOf(l *resolver.Limit, callCost int64) *bound {
	cost, bucket := 1.0, l.Quota.Bucket
	if l.Unit == grpclimitv1.Limit_CALLS {
		cost = float64(callCost)
	}
	switch {
	case l.Quota.Unlimited() || l.Quota.MaxInFlight > 0:
		return nil
	case bucket.Burst == 0:
		return &bound{}
	case cost == 0:
		return nil
	}
	// The nudge keeps a product such as 60 × (5/60) from rounding down.
	within := func(seconds float64) float64 {
		if bucket.IsWindow() {
			windows := math.Ceil(seconds / bucket.Period.Seconds())
			if bucket.Calendar != nil { // the time may span a boundary
				windows++
			}
			return windows * math.Floor(float64(bucket.Burst)/cost)
		}
		return math.Floor((float64(bucket.Burst)+float64(bucket.Rate)*seconds)/cost + 1e-9)
	}
	return &bound{within(1), within(60)}
}

func writeJSON(w io.Writer, reports []methodReport) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(map[string][]methodReport{"methods": reports})
}

func writeText(w io.Writer, reports []methodReport) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, r := range reports {
		fmt.Fprint(table, strings.Replace(r.Method, resolver.AnyMethod, "* (any other method)", 1))
		if r.Cost != 1 {
			fmt.Fprintf(table, ", cost %d", r.Cost)
		}
		if r.Priority != grpclimitv1.Priority_NORMAL.String() {
			fmt.Fprintf(table, ", priority %s", r.Priority)
		}
		switch {
		case len(r.Limits) == 0:
			fmt.Fprint(table, ": no limits")
		case r.MaxCalls != nil:
			fmt.Fprintf(table, ": on the default quotas, one client's calls are at most %v", r.MaxCalls)
		}
		fmt.Fprintln(table)
		for _, l := range r.Limits {
			fmt.Fprintf(table, "  %s\t%s\tkey %s\t%s for %s\t%s\n", l.Name, l.Quota, l.Key, l.Origin, l.Scope, l.notes())
			for _, tier := range slices.Sorted(maps.Keys(l.Tiers)) {
				fmt.Fprintf(table, "    tier %s\t%s\t\t\t\n", tier, l.Tiers[tier])
			}
		}
	}
	return table.Flush()
}

func (l limitReport) notes() string {
	var notes []string
	if l.Max != nil && l.Window == "calendar" {
		notes = append(notes, fmt.Sprintf("%s: its count in each window, so across a boundary %v", l.Unit, l.Max))
	} else if l.Max != nil {
		notes = append(notes, fmt.Sprintf("%s: %v", l.Unit, l.Max))
	}
	if l.PerMethod {
		notes = append(notes, "per method")
	}
	if l.Fair {
		notes = append(notes, "fair")
	}
	if l.IgnoreCase {
		notes = append(notes, "ignores case")
	}
	if len(l.Overrides) > 0 {
		notes = append(notes, fmt.Sprintf("overrides: %d", len(l.Overrides)))
	}
	if l.Shadow {
		notes = append(notes, "in shadow")
	}
	return strings.Join(notes, "; ")
}
