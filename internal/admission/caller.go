package admission

import (
	"cmp"
	"context"
	"hash/maphash"
	"log/slog"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// This file has all the calls of the user's functions, but for observers. They run while
// an attempt has acquired nothing, and never under a lock.

var seed = maphash.MakeSeed()

// caller is who makes a call. Each fact is found when a limit first needs it.
type caller struct {
	// These are the arguments of the user's functions.
	ctx    context.Context
	method string // as the caller wrote it
	req    any

	// keys has those that were found before this attempt. Its elements are never changed.
	keys []foundKey
	// These are zero until they are found. cost is negative if the Cost function keeps the policy's.
	client, networkPrefix uint64
	cost                  int
	priority              grpclimitv1.Priority
	// hasPriority is set once the Priority function has been called.
	hasPriority bool
}

type foundKey struct {
	source    *plan.KeySource
	key       key.Key
	isMissing bool
}

// findKey runs a source at most once for a call. earlier has the attempt's checks that have their keys.
func (x *execution) findKey(source *plan.KeySource, earlier []limitCheck) (k key.Key, isMissing bool) {
	for i := range earlier {
		if check := &earlier[i]; check.rule.Source == source {
			return check.key, check.isKeyMissing
		}
	}
	c := &x.caller
	for i := range c.keys {
		if found := &c.keys[i]; found.source == source {
			return found.key, found.isMissing
		}
	}
	x.needsRecord = x.needsRecord || x.call != nil
	if k = source.Finder.Find(c.ctx, c.req); k.IsZero() {
		return source.Fallback.Find(c.ctx, c.req), true
	}
	return k, false
}

// findKeysForLater is for the limits that count only later operations, by when the handler may have
// changed the request or its headers.
func (x *execution) findKeysForLater(a *attempt) {
	for i := range a.method.Rules {
		rule := &a.method.Rules[i]
		if rule.Source == nil || x.caller.req == nil && rule.Source.Needs()&key.Request != 0 {
			continue
		}
		if x.op.costs[rule.Measure] == notCounted && x.rules.includes(rule) {
			k, isMissing := x.findKey(rule.Source, a.checks)
			x.caller.keys = appendKey(slices.Clip(x.caller.keys), foundKey{rule.Source, k, isMissing})
		}
	}
}

// dropChecksCountedOutside leaves a check to x.within, or a call around that one, if one of
// those has the same key, or the limit is global, or the check's key is missing.
func (x *execution) dropChecksCountedOutside(a *attempt) {
	if x.op.kind == admission { // a key must not be found twice
		x.caller.keys = appendKeys(slices.Clip(x.caller.keys), a.checks)
	}
	kept := slices.DeleteFunc(a.checks, func(c limitCheck) bool {
		if c.rule.Source == nil || c.isKeyMissing {
			return true
		}
		for call := x.within; call != nil; {
			var outside execution
			outside.begin(call.findLatest(), x.op)
			if k, _ := outside.findKey(c.rule.Source, nil); k == c.key {
				return true
			}
			call = outside.within
		}
		return false
	})
	a.checks = a.checks[:len(kept)] // assigning kept would move them to the heap
}

// appendKey appends added unless keys has its source.
func appendKey(keys []foundKey, added foundKey) []foundKey {
	if slices.ContainsFunc(keys, func(found foundKey) bool { return found.source == added.source }) {
		return keys
	}
	return append(keys, added)
}

// appendKeys appends the keys of checks that are not in keys yet.
func appendKeys(keys []foundKey, checks []limitCheck) []foundKey {
	for i := range checks {
		if c := &checks[i]; c.rule.Source != nil {
			keys = appendKey(keys, foundKey{c.rule.Source, c.key, c.isKeyMissing})
		}
	}
	return keys
}

// tierLookup calls the Tier function at most once for an attempt.
type tierLookup struct {
	name    string
	isFound bool
}

func (x *execution) selectQuotas(a *attempt) {
	var tier tierLookup
	for i := range a.checks {
		if c := &a.checks[i]; c.rule.Varies {
			x.selectQuota(a, c, &tier)
		}
	}
}

// selectQuota finds the caller's quota under a limit that varies. An override wins over
// a dynamic quota, and that over a tier.
func (x *execution) selectQuota(a *attempt, c *limitCheck, tier *tierLookup) {
	c.override = c.rule.FindOverride(c.key)
	var base *plan.Quota
	if c.rule.HasDynamicQuotas() {
		base = x.findDynamicQuota(a, c)
	}
	if base == nil && c.rule.TierQuotas != nil {
		if !tier.isFound {
			*tier = tierLookup{x.limiter.config.Tier(x.caller.ctx), true}
		}
		base = c.rule.TierQuotas[tier.name]
	}
	c.baseQuota = cmp.Or(base, c.rule.Own)
	c.quota = c.quotaIn(c.override)
}

// quotaIn returns the quota in one period of the key's overrides, which may be nil.
func (c *limitCheck) quotaIn(period *plan.Override) *plan.Quota {
	if period != nil && period.Quota != nil {
		return period.Quota
	}
	return c.baseQuota
}

// findDynamicQuota returns nil if the Quota function keeps the policy's, or returns an invalid one.
func (x *execution) findDynamicQuota(a *attempt, c *limitCheck) *plan.Quota {
	l, limit := x.limiter, c.rule.Limit
	msg := l.config.Quota(x.caller.ctx, limit.Name)
	if msg == nil {
		return nil
	}
	quota, err := a.plan.CompileDynamicQuota(limit, msg)
	if err == nil {
		return quota
	}
	if x.isRetry { // its first attempt has reported that
		return nil
	}
	limit.State.IgnoredQuotaCount.Add(1)
	l.emit(observation.Event{Outcome: observation.QuotaIgnored, Limit: limit.Name, Scope: limit.Scope, Key: c.key})
	due, now := limit.State.NextQuotaWarning.Load(), l.Now()
	if int64(now) >= due && limit.State.NextQuotaWarning.CompareAndSwap(due, int64(now+time.Minute)) {
		slog.Warn("grpclimit: the Quota function returned a bad value, so the policy's applies", "limit", limit.Name, "key", c.key.String(), "error", err)
	}
	return nil
}

// findCallCost returns what the Cost function says of the call, or else the policy.
func (x *execution) findCallCost(a *attempt) float64 {
	c := &x.caller
	if f := x.limiter.config.Cost; f != nil && c.cost == 0 {
		c.cost = cmp.Or(f(c.ctx, c.method, c.req), -1)
	}
	if c.cost > 0 {
		return float64(c.cost)
	}
	return a.method.CallCost
}

// findPriority returns what the Priority function says of the call, or else the policy.
func (x *execution) findPriority(a *attempt) grpclimitv1.Priority {
	c := &x.caller
	if f := x.limiter.config.Priority; f != nil && !c.hasPriority {
		c.priority, c.hasPriority = f(c.ctx, c.method), true
	}
	if priority := cmp.Or(c.priority, a.method.Priority); priority == grpclimitv1.Priority_LOW || priority == grpclimitv1.Priority_HIGH {
		return priority
	}
	return grpclimitv1.Priority_NORMAL
}

// findClient identifies the caller by the limiter's Key. It never returns zero.
func (x *execution) findClient(a *attempt) uint64 {
	if x.caller.client == 0 {
		k, _ := x.findKey(x.limiter.keys.Client, a.checks)
		x.caller.client = max(maphash.Comparable(seed, key.Stored(k)), 1)
	}
	return x.caller.client
}

// findNetworkPrefix never returns zero.
func (x *execution) findNetworkPrefix() uint64 {
	if x.caller.networkPrefix == 0 {
		address, _ := x.findKey(x.limiter.keys.Address, nil)
		x.caller.networkPrefix = key.NetworkPrefix(address) + 1
	}
	return x.caller.networkPrefix
}

// addNetworkPrefixes completes the requests for a store that may have to add a bucket.
func (x *execution) addNetworkPrefixes(a *attempt) {
	for i := range a.requests {
		if r := &a.requests[i]; !r.Limit.Global {
			r.NetworkPrefix = x.findNetworkPrefix()
		}
	}
}
