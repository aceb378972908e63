package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	fromAnnotation = "annotation"
	fromConfig     = "config"
	fromPolicy     = "policy"

	serverScope = "server"
	sharedScope = "shared"
)

func formatLocation(origin, scope string) string { return origin + " for " + scope }

// scope is the server, a service or a method, with all its sources laid over
// each other.
type scope struct {
	limits []*Limit // its own, and the shared ones it uses
	skip   []skipped
	// chargeable has the names for Method.Lifted, of its limits and those that they replaced.
	chargeable []string
	cost       *int64
	exempt     *bool
	priority   grpclimitv1.Priority
	// exemptOrigin is the source that last set exempt.
	exemptOrigin string
}

type skipped struct{ name, location string }

func (s *scope) isExempt() bool { return s.exempt != nil && *s.exempt }

// overlay lays msg over what earlier sources said of the named scope.
func (r *resolver) overlay(name, origin string, msg *grpclimitv1.Scope) {
	if msg == nil {
		return
	}
	s := r.scopes[name]
	if s == nil {
		s = &scope{}
		r.scopes[name] = s
	}
	where := formatLocation(origin, name)
	r.report(where, rejectUnknownFields(msg))

	limited := len(msg.GetLimits())+len(msg.GetUse()) > 0
	// What is only being tried must not bring the wider limits down on the scope.
	enforces := slices.ContainsFunc(msg.GetLimits(), func(l *grpclimitv1.Limit) bool { return !l.GetShadow() }) ||
		slices.ContainsFunc(msg.GetUse(), func(name string) bool { return r.shared[name] == nil || !r.shared[name].trial })
	switch {
	case msg.GetExempt() && limited:
		r.report(where, errors.New("it is exempt and has limits: remove one of the two"))
	case msg.Exempt != nil:
		s.exempt, s.exemptOrigin = msg.Exempt, origin
	case enforces && s.isExempt():
		s.exempt = nil
	}
	if msg.GetCost() < 0 {
		r.report(where, fmt.Errorf("cost %d is negative", msg.GetCost()))
	}
	s.cost, s.priority = cmp.Or(msg.Cost, s.cost), cmp.Or(msg.GetPriority(), s.priority)
	switch p := msg.GetPriority(); {
	case grpclimitv1.Priority_name[int32(p)] == "":
		r.report(where, fmt.Errorf("priority %d is unknown", p))
	case p != grpclimitv1.Priority_PRIORITY_UNSPECIFIED && !r.Side.ranks:
		r.report(where, errors.New("priority works on servers only: remove it"))
	case p != grpclimitv1.Priority_PRIORITY_UNSPECIFIED && origin == fromPolicy: // an annotation is for every server of its service
		r.ranked = cmp.Or(r.ranked, where)
	}
	for _, name := range msg.GetSkip() {
		s.skip = append(s.skip, skipped{name, where})
	}

	// earlierIndexes has the index in s.limits of each limit that msg can replace, by folded name.
	earlierIndexes := make(map[string]int, len(s.limits))
	for i, earlier := range slices.Backward(s.limits) {
		if earlier.Scope == name {
			earlierIndexes[spelling.Fold(earlier.Name)] = i
		}
	}
	for n, l := range r.compileLimits(name, origin, msg.GetLimits()) {
		if l.Unit == grpclimitv1.Limit_CUSTOM || origin != fromConfig && msg.GetLimits()[n].GetName() != "" && l.Quota != nil && l.Quota.Unlimited() {
			s.chargeable = append(s.chargeable, l.Name)
		}
		switch i, found := earlierIndexes[spelling.Fold(l.Name)]; {
		case !found:
			s.limits = append(s.limits, l)
		case s.limits[i].Name != l.Name:
			r.report(l.Location(), fmt.Errorf("to replace %q, spell it the same; to add a limit, choose a name less like it", s.limits[i].Name))
		case l.trial && !s.limits[i].trial:
			s.limits = append(s.limits, r.compileLimits(name+Beside, origin, renamed(msg.GetLimits()[n], l.Name))...)
		default:
			s.limits[i] = l
		}
	}
	for _, used := range msg.GetUse() {
		if l := r.shared[used]; l != nil {
			if s.limits = append(s.limits, l); l.Unit == grpclimitv1.Limit_CUSTOM || l.Quota != nil && l.Quota.Unlimited() {
				s.chargeable = append(s.chargeable, l.Name)
			}
		} else {
			r.reportUnknownName(where, fmt.Sprintf("use: %.80q is not in the policy's shared limits", key.RedactEmbedded(used)), used, maps.Keys(r.shared))
		}
	}
}

// renamed returns a list of one limit that has its name written out.
func renamed(msg *grpclimitv1.Limit, name string) []*grpclimitv1.Limit {
	msg = proto.CloneOf(msg)
	msg.Name = name
	return []*grpclimitv1.Limit{msg}
}

// compileLimits returns faulty limits too, so that names which refer to them
// raise no second error.
func (r *resolver) compileLimits(scope, origin string, messages []*grpclimitv1.Limit) []*Limit {
	limits := make([]*Limit, len(messages))
	named := make(map[string]bool, len(messages))
	for i, msg := range messages {
		l := &Limit{ID: ID{scope, cmp.Or(msg.GetName(), scope)}, Origin: origin}
		switch {
		case msg.GetName() == "" && (len(messages) > 1 || scope == sharedScope):
			r.report(formatLocation(origin, scope), fmt.Errorf("limit %d needs a name, as shared limits do and those of a scope with several", i+1))
		case named[l.Name]:
			r.report(l.Location(), errors.New("another limit in this scope has the same name: rename one"))
		default:
			if err := r.compileLimit(l, msg); err != nil {
				r.report(l.Location(), err)
			}
		}
		limits[i], named[l.Name] = l, true
	}
	return limits
}

// cover sets the cost and limits of m from its scopes, the widest first.
func (r *resolver) cover(m *Method, scopeNames ...string) {
	scopes := make([]*scope, 0, 3)
	firstExemption := 0 // `exempt: false` cancels the exemptions of wider scopes
	for _, name := range scopeNames {
		if s := r.scopes[name]; s != nil {
			if s.exempt != nil && !*s.exempt {
				firstExemption = len(scopes)
			}
			scopes = append(scopes, s)
		}
	}
	m.Cost, m.Priority = 1, grpclimitv1.Priority_NORMAL
	widerNames := map[string]bool{}
	annotationsLifted := false
	for i, s := range scopes {
		m.Lifted = append(m.Lifted, s.chargeable...)
		m.Cost, m.Priority = *cmp.Or(s.cost, &m.Cost), cmp.Or(s.priority, m.Priority)
		skippedNames := map[string]bool{}
		for _, skip := range s.skip {
			skippedNames[skip.name] = true
			if !widerNames[skip.name] {
				r.reportUnknownName(skip.location, fmt.Sprintf("skip: no wider limit is named %.80q", key.RedactEmbedded(skip.name)), skip.name, maps.Keys(widerNames))
			}
		}
		m.Limits = slices.DeleteFunc(m.Limits, func(l *Limit) bool { return skippedNames[l.Name] })

		isListed, isInScope := map[*Limit]bool{}, map[*Limit]bool{}
		for _, l := range m.Limits {
			isListed[l] = true
		}
		for _, l := range s.limits {
			widerNames[l.Name], isInScope[l] = true, true
			if (!annotationsLifted || l.Origin != fromAnnotation) && !isListed[l] {
				m.Limits, isListed[l] = append(m.Limits, l), true
			}
		}
		if s.isExempt() && i >= firstExemption {
			m.Limits = slices.DeleteFunc(m.Limits, func(l *Limit) bool {
				return !l.trial || s.exemptOrigin == fromPolicy || l.Origin != fromPolicy || !isInScope[l]
			})
			annotationsLifted = annotationsLifted || s.exemptOrigin == fromPolicy
		}
	}
	customNames := map[string]bool{}
	for _, l := range m.Limits {
		if l.Unit == grpclimitv1.Limit_CUSTOM {
			customNames[l.Name] = true
		}
	}
	m.Lifted = slices.DeleteFunc(m.Lifted, func(name string) bool { return customNames[name] })
}
