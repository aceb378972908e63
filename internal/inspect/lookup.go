package inspect

import (
	"context"
	"slices"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// LookUp implements observation.View. The text may be a credential, so no error is
// passed on, and a label that shows its value is given only if a client has it.
func (in *Inspector) LookUp(ctx context.Context, text string) (states []observation.ClientState) {
	p := in.limiter.Plan()
	byBudget, all := findTargetsByBudget(p, func(*plan.Rule) []string { return []string{text} })
	isBareValue := !slices.ContainsFunc(all, func(t *target) bool { return !t.rule.IsGlobal() })
	if isBareValue {
		byBudget, all = findTargetsByBudget(p, func(rule *plan.Rule) (labels []string) {
			for _, source := range rule.LabelFinder().Sources {
				labels = append(labels, source.Name+":"+text)
			}
			return labels
		})
	}
	isStoreOut, knownLabels := in.read(ctx, all) != nil, map[string]bool{}
	for _, t := range all {
		hasBucket := t.request.Limit != nil
		t.Unread = isStoreOut && hasBucket
		t.Assumed = !t.isQuotaKnown && (t.Idle || t.Unread || !hasBucket && t.Limit.Kind != resolver.InFlight)
		hasRecord := !t.Idle && !t.Unread && (hasBucket || t.Quota.MaxInFlight > 0)
		if hasRecord || t.hasOverride {
			knownLabels[t.client.Label] = true
		}
	}
	isKnown := func(t *target) bool { return knownLabels[t.client.Label] }
	isAnyKnown := slices.ContainsFunc(all, func(t *target) bool { return !t.rule.IsGlobal() && isKnown(t) })
	for _, targets := range byBudget {
		// Of the ways to read the text, one that a client has is the one that was meant.
		t := targets[max(slices.IndexFunc(targets, isKnown), 0)]
		switch {
		case t.rule.IsGlobal() || t.Quota == nil:
		case isBareValue && isAnyKnown && !isKnown(t):
			t.Quota = nil
		case isKnown(t) || t.client.IsSafeToShow() && (!isBareValue || key.HasRange(t.client.Key)):
			t.Label = t.client.Show()
		}
		states = append(states, t.ClientState)
	}
	return states
}

// findTargetsByBudget gives a budget that none of its labels fits one target with no quota, which is not in all.
func findTargetsByBudget(p *plan.Plan, listLabels func(*plan.Rule) []string) (byBudget [][]*target, all []*target) {
	for rule, method := range eachBudget(p) {
		labels := []string{""}
		if !rule.IsGlobal() {
			labels = listLabels(rule)
		}
		var targets []*target
		for _, label := range labels {
			found, _ := findTargets(rule, method, label)
			targets = append(targets, found...)
		}
		all = append(all, targets...)
		if len(targets) == 0 {
			targets = []*target{{rule: rule, Limit: rule.Limit.Limit, Method: method}}
		}
		byBudget = append(byBudget, targets)
	}
	return byBudget, all
}
