package model

import (
	"fmt"
	"maps"
	"slices"
	"time"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func clonePolicy(p *Policy) *Policy {
	clone := &Policy{slices.Clone(p.Limits), slices.Clone(p.Overrides), maps.Clone(p.Costs), maps.Clone(p.Priorities), slices.Clone(p.Exempt), p.Shadow}
	for i := range clone.Limits {
		l := &clone.Limits[i]
		l.Tiers, l.Overrides = maps.Clone(l.Tiers), maps.Clone(l.Overrides)
	}
	return clone
}

func removeLimit(p *Policy, name string) {
	p.Limits = slices.DeleteFunc(p.Limits, func(l Limit) bool { return l.Name == name })
	p.Overrides = slices.DeleteFunc(p.Overrides, func(o Override) bool { return o.Limit == name })
}

// isPriorityUsed reports whether the resolver accepts a priority in p.
func isPriorityUsed(p *Policy) bool {
	return slices.ContainsFunc(p.Limits, func(l Limit) bool { return l.Fair || l.Kind.CountsPermits() && l.MaxWait > 0 })
}

// encodePolicy converts p to the schema. Its times are relative to origin.
func encodePolicy(p *Policy, origin time.Time) *grpclimitv1.Policy {
	encoded := &grpclimitv1.Policy{Shadow: p.Shadow, Services: map[string]*grpclimitv1.Scope{}, Methods: map[string]*grpclimitv1.Scope{}}
	scopes := map[string]*grpclimitv1.Scope{}
	getScope := func(name string) *grpclimitv1.Scope {
		if scopes[name] == nil {
			scopes[name] = new(grpclimitv1.Scope)
		}
		return scopes[name]
	}
	for i := range p.Limits {
		l := &p.Limits[i]
		getScope(l.Scope).Limits = append(getScope(l.Scope).Limits, encodeLimit(l))
		for _, method := range l.UsedBy {
			getScope(method).Use = append(getScope(method).Use, l.Name)
		}
		for _, method := range l.SkippedBy {
			getScope(method).Skip = append(getScope(method).Skip, l.Name)
		}
	}
	for name, cost := range p.Costs {
		getScope(name).Cost = new(int64(cost))
	}
	for name, priority := range p.Priorities {
		getScope(name).Priority = grpclimitv1.Priority(priority)
	}
	for _, method := range p.Exempt {
		getScope(method).Exempt = new(true)
	}
	for name, scope := range scopes {
		switch name {
		case Server:
			encoded.Server = scope
		case Shared:
			encoded.Shared = scope.GetLimits()
		case Service:
			encoded.Services[name] = scope
		default:
			encoded.Methods[name] = scope
		}
	}
	for _, o := range p.Overrides {
		q := encodeQuota(p.FindLimit(o.Limit), o.Quota)
		override := &grpclimitv1.Override{Limit: o.Limit, Client: o.Label, Rate: q.GetRate(), Burst: q.Burst, MaxInFlight: q.MaxInFlight}
		if o.Until != 0 {
			override.Until = origin.Add(o.Until).UTC().Format(time.RFC3339Nano)
		} else if o.EndsInYear9999 {
			override.Until = "9999-12-31T00:00:00Z"
		}
		encoded.Overrides = append(encoded.Overrides, override)
	}
	return encoded
}

func encodeLimit(l *Limit) *grpclimitv1.Limit {
	q := encodeQuota(l, l.Quota)
	encoded := &grpclimitv1.Limit{
		Name: l.Name, Key: l.Key, Unit: grpclimitv1.Limit_Unit(l.Unit), Rate: q.GetRate(), Burst: q.Burst, MaxInFlight: q.MaxInFlight,
		PerMethod: l.PerMethod, Shadow: l.Shadow, Fair: l.Fair, TimeZone: l.Zone, AcrossReplicas: l.Kind == AcrossReplicas,
		Tiers: encodeQuotas(l, l.Tiers), Overrides: encodeQuotas(l, l.Overrides),
	}
	if l.Kind == Calendar || l.Kind == Sliding {
		encoded.Window = grpclimitv1.Limit_Window(l.Kind)
	}
	if l.MaxWait != 0 {
		encoded.MaxWait = max(l.MaxWait, 0).String()
	}
	return encoded
}

func encodeQuotas(l *Limit, quotas map[string]Quota) map[string]*grpclimitv1.Quota {
	encoded := make(map[string]*grpclimitv1.Quota, len(quotas))
	for name, q := range quotas {
		encoded[name] = encodeQuota(l, q)
	}
	return encoded
}

func encodeQuota(l *Limit, q Quota) *grpclimitv1.Quota {
	switch {
	case q.Count == Unlimited:
		return &grpclimitv1.Quota{Rate: "unlimited"}
	case l.Kind.CountsPermits():
		return &grpclimitv1.Quota{MaxInFlight: new(int64(q.Count))}
	case q.Count == 0:
		return &grpclimitv1.Quota{Rate: "0/s"}
	case l.Window == Month:
		return &grpclimitv1.Quota{Rate: fmt.Sprintf("%d/month", q.Count)}
	}
	encoded := &grpclimitv1.Quota{Rate: fmt.Sprintf("%d/%v", q.Count, max(q.Period, l.Window))}
	if q.Burst != 0 {
		encoded.Burst = new(int64(q.Burst))
	}
	return encoded
}
