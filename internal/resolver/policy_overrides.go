package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/notation"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// limitIndex finds the limit that a top-level override names.
type limitIndex struct {
	byName map[string][]*Limit
	// byID has more than one limit for an ID only in an invalid policy. Under an
	// empty scope it has the limits that an override with no scope can name.
	byID map[ID][]*Limit
}

func (x limitIndex) addLimit(l *Limit) {
	x.byName[l.Name] = append(x.byName[l.Name], l)
	x.byID[l.ID] = append(x.byID[l.ID], l)
	if !strings.HasSuffix(l.Scope, Beside) {
		unscoped := ID{Name: l.Name}
		x.byID[unscoped] = append(x.byID[unscoped], l)
	}
}

// policyOverrideID is equal for two top-level overrides that conflict.
type policyOverrideID struct {
	limit *Limit
	label string
	until time.Time // in UTC, so that == compares instants
}

// readPolicyOverrides gives each of the policy's top-level overrides to its limit.
func (r *resolver) readPolicyOverrides() {
	index := limitIndex{byName: map[string][]*Limit{}, byID: map[ID][]*Limit{}}
	for _, l := range r.shared {
		index.addLimit(l)
	}
	for _, s := range r.scopes {
		for _, l := range s.limits {
			if l.Scope != sharedScope {
				index.addLimit(l)
			}
		}
	}
	seen := make(map[policyOverrideID]bool, len(r.Policy.GetOverrides()))
	for i, msg := range r.Policy.GetOverrides() {
		if r.hasMaxErrors() { // an error can list every limit, and no more would be shown
			break
		}
		if err := r.addPolicyOverride(msg, index, seen); err != nil {
			r.report(fmt.Sprintf("%s: overrides[%d]", fromPolicy, i), err)
		}
	}
	for _, namesakes := range index.byName {
		for _, l := range namesakes {
			l.HasNamesake = len(namesakes) > 1
			for _, quotas := range l.PolicyOverrides {
				slices.SortFunc(quotas, ByEnd)
			}
		}
	}
}

// addPolicyOverride appends msg to its limit's PolicyOverrides and records it in seen. It
// ignores an expired override, so that it cannot invalidate a later policy.
func (r *resolver) addPolicyOverride(msg *grpclimitv1.Override, index limitIndex, seen map[policyOverrideID]bool) (err error) {
	var until time.Time
	if msg.GetUntil() != "" {
		if until, err = notation.ParseMoment(msg.GetUntil()); err != nil {
			return err
		}
		if time.Until(until) <= 0 {
			r.ended++
			return nil
		}
	}
	l, err := r.findLimit(msg, index)
	switch {
	case err != nil || l.Quota == nil: // which is an error in the limit itself
		return err
	case l.Key == KeyGlobal:
		return fmt.Errorf("limit %q is global, so it has no budget for one client: change its own numbers", l.Name)
	case l.PolicyOverrides == nil:
		l.PolicyOverrides = map[string][]*Quota{}
	}
	if err := l.checkLabel(msg.GetClient()); err != nil {
		return fmt.Errorf("client %w", err)
	}
	q := new(Quota)
	if err := cmp.Or(rejectUnknownFields(msg), l.Compile(q, &grpclimitv1.Quota{Rate: msg.GetRate(), Burst: msg.Burst, MaxInFlight: msg.MaxInFlight}, FromPolicyOverride)); err != nil {
		return err
	}
	q.Until = until
	id := policyOverrideID{l, msg.GetClient(), until.UTC()}
	if seen[id] {
		return errors.New("an earlier entry is for the same limit and client, and lasts as long: keep one")
	}
	seen[id] = true
	l.PolicyOverrides[id.label] = append(l.PolicyOverrides[id.label], q)
	return nil
}

// ByEnd orders overrides as they apply: the one that ends first, first.
func ByEnd(a, b *Quota) int { return notation.CompareEnds(a.Until, b.Until) }

// findLimit returns the limit that msg names. A shadow limit that runs beside
// another matches only if msg has its scope. That scope still matches once the
// limit is enforced.
func (r *resolver) findLimit(msg *grpclimitv1.Override, index limitIndex) (*Limit, error) {
	id := ID{Scope: strings.TrimPrefix(msg.GetScope(), "/"), Name: msg.GetLimit()}
	if index.byName[id.Name] == nil {
		return nil, fmt.Errorf("no limit is named %.80q%s", key.RedactEmbedded(id.Name), r.suggest(id.Name, maps.Keys(index.byName)))
	}
	if index.byID[id] == nil {
		id.Scope = strings.TrimSuffix(id.Scope, Beside)
	}
	if found := index.byID[id]; len(found) == 1 {
		return found[0], nil
	}
	var scopes []string
	for _, l := range index.byName[id.Name] {
		scopes = append(scopes, l.Scope)
	}
	slices.Sort(scopes)
	return nil, fmt.Errorf("set scope to where the limit %q is: %.300s", id.Name, strings.Join(scopes, ", "))
}
