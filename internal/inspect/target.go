package inspect

import (
	"context"
	"slices"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// maxBatchSize bounds the requests in one operation of a store.
const maxBatchSize = 64

// target is one client's bucket, or permits, under one rule.
type target struct {
	observation.ClientState
	rule   *plan.Rule
	client key.Named
	// hasOverride is set if one is in force. isQuotaKnown is unset if the quota depends on the
	// client's tier or dynamic quota, which only its calls can tell.
	hasOverride, isQuotaKnown bool
	// request has no Limit if the client has no bucket.
	request store.BucketRequest
}

// eachBudget yields a rule for each budget that a client can have, with its method if that has its own.
func eachBudget(p *plan.Plan) func(yield func(rule *plan.Rule, method string) bool) {
	type budget struct {
		*plan.Limit
		space uint64
	}
	return func(yield func(*plan.Rule, string) bool) {
		seen := map[budget]bool{}
		for _, m := range p.Methods {
			for i := range m.Rules {
				rule, method := &m.Rules[i], ""
				if rule.Space != 0 {
					method = m.Name
				}
				if !seen[budget{rule.Limit, rule.Space}] && !yield(rule, method) {
					return
				}
				seen[budget{rule.Limit, rule.Space}] = true
			}
		}
	}
}

// findTargets returns one for each of the rule's clients that has the label.
func findTargets(rule *plan.Rule, method, label string) (targets []*target, err error) {
	clients := []key.Named{{}}
	if !rule.IsGlobal() {
		if clients, err = rule.LabelFinder().Parse(label); err != nil {
			return nil, err
		}
	}
	for _, client := range clients {
		t := &target{rule: rule, client: client, Limit: rule.Limit.Limit, Method: method, Quota: rule.Own.Quota}
		t.request.Limit = rule.AnyStored()
		override := rule.FindOverrideByLabel(client.Label, client.Key)
		t.hasOverride = override != nil && override.Quota != nil
		t.isQuotaKnown = t.hasOverride || rule.TierQuotas == nil && !rule.HasDynamicQuotas()
		if t.hasOverride {
			t.Quota, t.request.Limit = override.Quota.Quota, override.Quota.Stored
		}
		if override != nil && t.isQuotaKnown {
			t.request.Override, t.request.BaseLimit = &override.OverridePeriod, rule.Own.LastStored()
		}
		if t.request.Key, t.request.Digest, err = client.Locate(); err != nil {
			return nil, err
		}
		t.request.Key.Space ^= rule.Space
		targets = append(targets, t)
	}
	return targets, nil
}

// read fills in the targets' states.
func (in *Inspector) read(ctx context.Context, targets []*target) error {
	var stored, known []*target
	for _, t := range targets {
		if t.request.Limit != nil {
			stored = append(stored, t)
		} else if t.Limit.Kind == resolver.InFlight {
			in.readPermits(t)
		}
	}
	if err := in.applyToAll(ctx, store.Peek, stored); err != nil {
		return err
	}
	for _, t := range stored {
		switch t.Idle = t.request.LastQuota == nil; {
		case t.Idle:
			t.request.Balance = float64(t.Quota.Bucket.Burst)
		case t.isQuotaKnown && !t.request.LastQuota.Equal(t.Quota.Bucket):
			known = append(known, t)
		case !t.isQuotaKnown:
			t.Quota = t.rule.DescribeStoredQuota(*t.request.LastQuota, t.request.Limit.Quota)
		}
	}
	// Redis reads a bucket that has been idle since a reload under its old numbers. It is
	// moved only to numbers that are known, as wrong ones could forgive what is spent.
	err := in.applyToAll(ctx, store.Move, known)
	for _, t := range stored {
		t.Remaining = t.request.Balance
		t.FullIn = max(t.request.FullIn, t.Quota.Bucket.TimeToGain(float64(t.Quota.Bucket.Burst)-t.Remaining))
	}
	return err
}

func (in *Inspector) readPermits(t *target) {
	held, maxInFlight := in.state.Permits.Count(t.rule.PermitKey(t.request.Key))
	if held > 0 && !t.isQuotaKnown && maxInFlight != t.Quota.MaxInFlight {
		t.Quota = t.Limit.DescribeStored(meter.Quota{Burst: maxInFlight}, resolver.FromStore)
	}
	t.Remaining, t.Idle = float64(t.Quota.MaxInFlight-held), held == 0
}

func (in *Inspector) applyToAll(ctx context.Context, op store.Op, targets []*target) error {
	for batch := range slices.Chunk(targets, maxBatchSize) {
		requests := make([]store.BucketRequest, len(batch))
		for i, t := range batch {
			requests[i] = t.request
		}
		if _, err := in.state.Store.Apply(ctx, op, requests); err != nil {
			return err
		}
		for i, t := range batch {
			if requests[i].Fallback {
				return store.ErrUnavailable
			}
			t.request = requests[i]
		}
	}
	return nil
}
