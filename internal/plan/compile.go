package plan

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

var seed = maphash.MakeSeed()

// Compiler makes one limiter's plans. It is not safe for concurrent use.
type Compiler struct {
	Sources resolver.Sources
	Keys    *KeySources
	// These say which of its functions and observers the limiter has.
	HasTier, HasQuota, HasCost, HasObservers bool
}

// Compile has no effect on the plan in force, so a failure changes nothing. The result
// needs [Compiler.Inherit] before it is used.
func (c *Compiler) Compile(policy *grpclimitv1.Policy) (*Plan, error) {
	sources := c.Sources
	sources.Policy = policy
	table, err := resolver.Resolve(sources)
	if err != nil {
		return nil, err
	}
	p := &Plan{Side: table.Side, byFullName: make(map[string]*Method, len(table.Methods)), byService: map[string]*Method{}, byIdentity: map[uint64]*Limit{}}
	p.byQuickHash = make([]namedMethod, 8*len(table.Methods))
	if c.HasQuota {
		p.dynamicQuotas = new(dynamicQuotaCache)
	}
	compiled := make(map[*resolver.Limit]*Limit, len(table.Limits))
	for _, resolved := range table.Limits {
		l, err := c.compileLimit(resolved)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", resolved.Location(), err)
		}
		p.Limits, p.byIdentity[l.Identity], compiled[resolved] = append(p.Limits, l), l, l
	}
	for _, resolved := range table.Methods {
		p.addMethod(c.compileMethod(resolved, compiled))
	}
	return p, nil
}

func (c *Compiler) compileLimit(resolved *resolver.Limit) (*Limit, error) {
	source, err := c.Keys.findSource(resolved.Key, resolved.IgnoreCase)
	if err != nil {
		return nil, err
	}
	l := &Limit{
		Limit: resolved, Measure: Measure(resolved.Unit), Source: source, Own: &Quota{Quota: resolved.Quota},
		TakesAhead: resolved.Kind == resolver.TokenBucket,
		Identity:   maphash.String(seed, resolved.StateName) + uint64(resolved.Kind),
	}
	if resolved.Kind.CountsPermits() {
		l.Measure = Permits
	}
	l.AdmitsAboveBurst = l.Kind == resolver.TokenBucket && (l.Overdraws || l.Measure != Calls && l.Measure != Custom)
	l.AdjustsRequests = l.Fair || l.ForCall.WithDeadline > 0 || l.Measure != Calls && l.ForMessage.WithDeadline > 0
	if len(resolved.Tiers) > 0 {
		if !c.HasTier {
			return nil, errors.New("it has tiers, but the limiter has no Tier function to choose one: set Tier")
		}
		l.TierQuotas = make(map[string]*Quota, len(resolved.Tiers))
	}
	for name, q := range resolved.Tiers {
		l.TierQuotas[name] = &Quota{Quota: q}
	}
	if c.HasQuota && source != nil {
		l.template = &Quota{Quota: resolved.Placeholder()}
	}
	if l.overrides, err = readOverrides(l); err != nil {
		return nil, fmt.Errorf("overrides: %w", err)
	}
	return l, nil
}

func (c *Compiler) compileMethod(resolved *resolver.Method, compiled map[*resolver.Limit]*Limit) *Method {
	m := &Method{Method: resolved, CallCost: float64(resolved.Cost), NeedsReport: c.HasObservers, Rules: make([]Rule, 0, len(resolved.Limits))}
	for _, isGlobal := range []bool{false, true} {
		for _, l := range resolved.Limits {
			if l.IsGlobal() == isGlobal {
				m.addRule(compiled[l], c.HasCost)
			}
		}
	}
	// A handler may charge a limit that has been lifted, and Charge must tell that from an unknown name.
	countsResponse := !m.Streaming && m.Counts(NewMeasures(ResponseMessages, ResponseBytes))
	m.IsChargeable = countsResponse || m.Counts(NewMeasures(Custom)) || len(m.Lifted) > 0
	m.NeedsCall = m.IsChargeable || m.Counts(NewMeasures(Permits))
	return m
}

func (m *Method) addRule(l *Limit, hasCostFunction bool) {
	rule := Rule{Limit: l, MissingKeyCount: new(atomic.Int32)}
	rule.ReadsRequest = l.Source.Needs()&key.Request != 0 || hasCostFunction && (l.Measure == Calls || l.Measure == Permits)
	if l.PerMethod && !m.IsWildcard() {
		digest := sha256.Sum256([]byte(m.Name))
		rule.Space = binary.BigEndian.Uint64(digest[:])
	}
	m.Rules = append(m.Rules, rule)
	m.Measures |= NewMeasures(l.Measure)
	m.ShadowReadsRequest = m.ShadowReadsRequest || rule.ReadsRequest && l.Shadow
	m.NeedsReport = m.NeedsReport || l.Fair || l.Kind == resolver.Adaptive
	if l.Kind == resolver.InFlight || l.Kind == resolver.Adaptive {
		m.LocalPermitCount++
	}
	if !l.Shadow {
		m.ReadsRequest = m.ReadsRequest || rule.ReadsRequest
		m.Sheds = m.Sheds || l.Kind == resolver.Adaptive
		m.RequiresRequest = m.RequiresRequest || l.RequiresRequest()
		m.NeedsInterceptors = m.NeedsInterceptors || l.RequiresRequest() || l.Measure != Calls
	}
}
