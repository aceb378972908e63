package model

import (
	"slices"
	"testing"
)

// minimize returns the smallest scenario that it finds to fail the same check as s.
func minimize(t *testing.T, s Scenario, found *failure) (Scenario, *failure) {
	isSmaller := true
	try := func(candidate Scenario) {
		if formatScenario(candidate) == formatScenario(s) {
			return
		}
		if f := checkScenario(t, candidate); f != nil && f.check == found.check {
			s, found, isSmaller = candidate, f, true
		}
	}
	for isSmaller {
		isSmaller = false
		for length := max(len(s.Actions)/2, 1); length > 0; length /= 2 {
			for end := len(s.Actions); end >= length; end = min(end-length, len(s.Actions)) {
				candidate := s
				candidate.Actions = slices.Delete(slices.Clone(s.Actions), end-length, end)
				try(candidate)
			}
		}
		for _, simplify := range listSimplifications(&s) {
			try(simplify(s))
		}
	}
	return s, found
}

// listSimplifications returns functions that each remove one feature from a copy of a scenario.
func listSimplifications(s *Scenario) (all []func(Scenario) Scenario) {
	addPolicyEdit := func(edit func(*Policy)) {
		all = append(all, func(s Scenario) Scenario {
			return s.mapPolicies(func(p *Policy) {
				edit(p)
				normalizePolicy(p)
			})
		})
	}
	var names []string
	for _, p := range s.listPolicies() {
		for _, l := range p.Limits {
			names = append(names, l.Name)
		}
		for _, o := range p.Overrides {
			addPolicyEdit(func(p *Policy) {
				p.Overrides = slices.DeleteFunc(p.Overrides, func(other Override) bool { return other == o })
			})
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		addPolicyEdit(func(p *Policy) { removeLimit(p, name) })
		for _, edit := range limitEdits {
			addPolicyEdit(func(p *Policy) {
				if l := p.FindLimit(name); l != nil {
					edit(l)
				}
			})
		}
	}
	addPolicyEdit(func(p *Policy) { p.Costs = nil })
	addPolicyEdit(func(p *Policy) { p.Priorities = nil })
	addPolicyEdit(func(p *Policy) { p.Exempt, p.Shadow = nil, false })
	for _, edit := range configEdits {
		all = append(all, func(s Scenario) Scenario {
			edit(&s.Config)
			return s
		})
	}
	for i := range s.Actions {
		for _, edit := range actionEdits {
			all = append(all, func(s Scenario) Scenario {
				s.Actions = slices.Clone(s.Actions)
				edit(&s.Actions[i])
				return s
			})
		}
	}
	return all
}

var limitEdits = []func(*Limit){
	func(l *Limit) { l.Tiers = nil },
	func(l *Limit) { l.Overrides = nil },
	func(l *Limit) { l.MaxWait = 0 },
	func(l *Limit) { l.PerMethod, l.Zone = false, "" },
	func(l *Limit) { l.Shadow = false },
	func(l *Limit) { l.Scope, l.UsedBy, l.SkippedBy = Server, nil, nil },
}

var configEdits = []func(*Config){
	func(c *Config) { c.Start = 0 },
	func(c *Config) { c.IP = false },
	func(c *Config) { c.Key = false },
	func(c *Config) { c.Tier = false },
	func(c *Config) { c.Quota = false },
	func(c *Config) { c.Cost = false },
	func(c *Config) { c.Priority = false },
	func(c *Config) { c.Observer = false },
	func(c *Config) { c.ReportRemaining = false },
	func(c *Config) { c.MaxWaiters = 0 },
	func(c *Config) { c.TTL = 0 },
	func(c *Config) { c.PeekAlways = true },
}

var actionEdits = []func(*Action){
	func(a *Action) { a.Panic, a.PanicAfter = "", 0 },
	func(a *Action) { a.Call = 0 },
	func(a *Action) { a.Size = 0 },
	func(a *Action) { a.Cost = 0 },
	func(a *Action) { a.Priority = 0 },
	func(a *Action) { a.Duration = 0 },
	func(a *Action) {
		if a.Entry != "" {
			a.Entry = Interceptor
		}
	},
}
