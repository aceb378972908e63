package inspect

import (
	"context"
	"fmt"
	"slices"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/spelling"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Peek returns one client's buckets under the limits of that name.
func (in *Inspector) Peek(ctx context.Context, limitName, label string) ([]observation.ClientState, error) {
	targets, err := findBuckets(in.limiter.Plan(), limitName, label)
	if err == nil {
		err = in.read(ctx, targets)
	}
	if err != nil {
		return nil, err
	}
	states := make([]observation.ClientState, len(targets))
	for i, t := range targets {
		states[i] = t.ClientState
	}
	// Of two ways to read a label, the one that has been seen comes first.
	for i := len(states) - 1; i > 0; i-- {
		if a, b := states[i-1], states[i]; a.Limit == b.Limit && a.Method == b.Method && a.Idle && !b.Idle {
			states[i-1], states[i] = b, a
		}
	}
	return states, nil
}

// Reset fills the buckets that Peek would return.
func (in *Inspector) Reset(ctx context.Context, limitName, label string) error {
	targets, err := findBuckets(in.limiter.Plan(), limitName, label)
	if err != nil {
		return err
	}
	targets = slices.DeleteFunc(targets, func(t *target) bool { return t.rule.Measure == plan.Permits })
	if len(targets) == 0 {
		return fmt.Errorf("limit %q counts calls in flight, which release their permits as they end", limitName)
	}
	defer in.state.Queues.WakeAll()
	return in.applyToAll(ctx, store.Reset, targets)
}

// findBuckets returns an error if the client has no bucket or permits under any limit of that name.
func findBuckets(p *plan.Plan, limitName, label string) (targets []*target, failure error) {
	for rule, method := range eachBudget(p) {
		if rule.Name != limitName {
			continue
		}
		found, err := findTargets(rule, method, label)
		for _, t := range found {
			if t.request.Limit != nil || t.Limit.Kind == resolver.InFlight && t.Quota.MaxInFlight > 0 {
				targets = append(targets, t)
			} else {
				err = fmt.Errorf("its quota for that client is %v, which has no bucket", t.Quota)
			}
		}
		if err != nil {
			failure = fmt.Errorf("limit %q: %w", limitName, err)
		}
	}
	switch {
	case len(targets) > 0:
		return targets, nil
	case failure != nil:
		return nil, failure
	}
	var names []string
	for _, l := range p.Limits {
		names = append(names, l.Name)
	}
	return nil, fmt.Errorf("no limit is named %q%s", key.RedactEmbedded(limitName), spelling.Suggest(limitName, slices.Values(names)))
}
