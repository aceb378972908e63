package metrics

import (
	"cmp"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/metric"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// collection sums what is observed, as several limits and methods may share a series.
type collection map[*instrument]map[series]int64

func (c collection) add(to *instrument, s series, value int64) {
	if c[to] == nil {
		c[to] = map[series]int64{}
	}
	if s.limit != "" {
		s = to.names.name(s)
	}
	c[to][s] += value
}

func (o *observer) collect(to metric.Observer, state observation.Snapshot) {
	c := collection{}
	// Limits that refuse are the first to be given room.
	slices.SortStableFunc(state.Limits, func(a, b observation.LimitState) int { return cmp.Compare(refusals(b), refusals(a)) })
	for _, limit := range state.Limits {
		o.collectLimit(c, limit)
	}
	o.collectStore(c, state.Store)
	if state.Side == resolver.ClientSide {
		c.add(o.waiting, series{limit: observation.FollowServer}, int64(state.Following))
	} else {
		o.collectReloads(c, state.Reloads)
	}
	for instrument, values := range c {
		for s, value := range values {
			to.ObserveInt64(instrument.observable, value, o.with(s.attributes()...))
		}
		instrument.names.sweep()
	}
}

func refusals(limit observation.LimitState) (sum uint64) {
	for _, counts := range limit.Counts {
		sum += counts[observation.Refused]
	}
	return min(sum, 1)
}

func (o *observer) collectLimit(c collection, limit observation.LimitState) {
	name := limit.Name
	if strings.HasSuffix(limit.Scope, resolver.Beside) { // or it would double the calls of the limit that enforces
		name += resolver.Beside
	}
	if limit.Kind.CountsPermits() {
		c.add(o.inFlight, series{limit: name}, int64(limit.Running))
	}
	if len(limit.Counts) > 0 || limit.Queued > 0 {
		c.add(o.waiting, series{limit: name}, int64(limit.Queued))
	}
	if limit.Kind == resolver.Adaptive {
		c.add(o.concurrencyLimits, series{limit: name}, int64(limit.ConcurrencyLimit))
	}
	if limit.IgnoredQuotas > 0 {
		c.add(o.ignoredQuotas, series{limit: name}, int64(limit.IgnoredQuotas))
	}
	for priority, count := range limit.Shed {
		c.add(o.shed, series{limit: name, priority: priority}, int64(count))
	}
	for method, counts := range limit.Counts {
		for i, count := range counts {
			switch outcome := observation.Outcome(i); {
			// A series of refusals starts at zero, or rate() would miss its first burst.
			case count == 0 && outcome != observation.Refused:
			case outcome == observation.KeyMissing:
				c.add(o.missingKeys, series{limit: name, method: method}, int64(count))
			case outcome == observation.StoreFallback:
				c.add(o.fallbacks, series{limit: name, method: method}, int64(count))
			default:
				c.add(o.decisions, series{limit: name, method: method, outcome: outcome.String()}, int64(count))
			}
		}
	}
}

func (o *observer) collectStore(c collection, stats store.Stats) {
	c.add(o.keys, series{}, int64(stats.Keys))
	c.add(o.overflows, series{}, int64(stats.Overflowed))
	if stats.Shared {
		c.add(o.storeErrors, series{}, int64(stats.Errors))
		for reason, count := range stats.Bypassed {
			c.add(o.bypassed, series{reason: store.Bypass(reason).String()}, int64(count))
		}
		c.add(o.nodesDown, series{}, int64(stats.NodesDown))
		c.add(o.replicas, series{}, int64(stats.Replicas))
	}
}

func (o *observer) collectReloads(c collection, reloads observation.Reloads) {
	c.add(o.reloads, series{outcome: "applied"}, int64(reloads.Applied))
	c.add(o.reloads, series{outcome: "rejected"}, int64(reloads.Failed))
	c.add(o.stale, series{}, 0)
	if reloads.LastError != nil {
		c.add(o.stale, series{}, 1)
	}
}
