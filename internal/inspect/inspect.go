// Package inspect reads and resets a limiter's state for people: Peek, Reset, and what
// the status page and the metrics show. No call passes through it.
package inspect

import (
	"cmp"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Inspector is the observation.View of one limiter.
type Inspector struct {
	limiter *admission.Limiter
	state   admission.State
}

// New returns the inspector of limiter.
func New(limiter *admission.Limiter) *Inspector { return &Inspector{limiter, limiter.State()} }

var priorityNames = map[grpclimitv1.Priority]string{
	grpclimitv1.Priority_LOW: "low", grpclimitv1.Priority_NORMAL: "normal", grpclimitv1.Priority_HIGH: "high",
}

// Snapshot implements observation.View.
func (in *Inspector) Snapshot() observation.Snapshot {
	reloads := in.limiter.CountReloads()
	p, permitCounts := in.limiter.Plan(), in.state.Permits.CountByLimit()
	snapshot := observation.Snapshot{Side: p.Side.Name, Reloads: reloads, Following: int(in.state.ServerWaiterCount.Load()), Store: in.state.Store.Stats()}
	for _, l := range p.Limits {
		snapshot.Limits = append(snapshot.Limits, in.describeLimit(l, permitCounts[l.Identity]))
	}
	if in.state.Tracker != nil {
		in.describeClients(p, snapshot.Limits)
	}
	return snapshot
}

func (in *Inspector) describeLimit(l *plan.Limit, permitCount int) observation.LimitState {
	state := observation.LimitState{
		Limit: *l.Limit, Overrides: l.ListOverrides, Counts: map[string]observation.Counts{},
		Queued: int(l.State.WaiterCount.Load()), Running: permitCount + int(l.State.DistributedPermitCount.Load()),
		IgnoredQuotas: l.State.IgnoredQuotaCount.Load(),
	}
	state.Limit.Overrides, state.PolicyOverrides = nil, nil
	if l.Adaptive != nil {
		var limit int
		state.Running, limit = in.state.Permits.CountAdaptive(concurrency.Key{Limit: l.Identity}, l.Adaptive)
		if limit = min(limit, l.Own.MaxInFlight); limit != overload.Unlimited {
			state.ConcurrencyLimit = limit
		}
	}
	if l.Adaptive != nil || l.Fair {
		state.Shed = map[string]uint64{}
		for priority, name := range priorityNames {
			state.Shed[name] = l.State.ShedCounts[priority].Load()
		}
	}
	for method, tally := range l.Tallies {
		if counts, used := tally.Sum(); used {
			state.Counts[method] = counts
		}
	}
	return state
}

func (in *Inspector) describeClients(p *plan.Plan, states []observation.LimitState) {
	refusals := make([]*observation.Refusals, len(p.Limits))
	for i, l := range p.Limits {
		refusals[i] = &l.State.Refusals
	}
	in.state.Tracker.Describe(states, refusals, in.limiter.Now())
	for i, l := range p.Limits {
		listClients := states[i].Clients
		states[i].Clients = func() (clients []observation.Client, more bool) {
			clients, more = listClients()
			for j := range clients {
				clients[j].Quota = findCurrentQuota(l, &clients[j])
			}
			return clients, more
		}
	}
}

// findCurrentQuota allows for reloads since the client's last call.
func findCurrentQuota(l *plan.Limit, c *observation.Client) *resolver.Quota {
	switch override := l.FindOverrideByLabel(c.Label, c.Address); {
	case override != nil && override.Quota != nil:
		return override.Quota.Quota
	case c.Quota.From == resolver.FromApplication:
		return c.Quota
	case c.Quota.From == resolver.FromTier:
		return cmp.Or(l.TierQuotas[c.Quota.Tier], l.Own).Quota
	}
	return l.Own.Quota
}
