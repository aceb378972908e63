package resolver

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// Summary is a [Limit] as text, for the status page and the grpclimit command.
type Summary struct {
	Name           string            `json:"name"`
	Scope          string            `json:"scope"`
	Origin         string            `json:"origin"`
	Key            string            `json:"key"`
	Unit           string            `json:"unit"`
	Quota          string            `json:"quota"`
	PerMethod      bool              `json:"per_method"`
	IgnoreCase     bool              `json:"ignore_case,omitempty"`
	Fair           bool              `json:"fair,omitempty"`
	Window         string            `json:"window,omitempty"`
	TimeZone       string            `json:"time_zone,omitempty"`
	AcrossReplicas bool              `json:"across_replicas,omitempty"`
	Shadow         bool              `json:"shadow"`
	Tiers          map[string]string `json:"tiers,omitempty"`
	Overrides      map[string]string `json:"overrides,omitempty"`
}

// Summary returns l as text, with the labels of its overrides redacted.
func (l *Limit) Summary() Summary {
	written := make(map[string]*Quota, len(l.Overrides)+len(l.PolicyOverrides))
	maps.Copy(written, l.Overrides)
	for label, quotas := range l.PolicyOverrides {
		written[label] = quotas[0]
	}
	return l.SummarizeWith(redactKeys(written, l.redactLabel))
}

// SummarizeWith returns l as text, with overrides in place of its own. Their
// labels are shown unchanged, so they must be canonical or redacted.
func (l *Limit) SummarizeWith(overrides map[string]*Quota) Summary {
	source := l.inferKeySource()
	tiers := redactKeys(l.Tiers, func(name string) string {
		if source.HasName(name) { // an override under the wrong heading
			return l.redactLabel(name)
		}
		return name
	})
	s := Summary{
		Name: l.Name, Scope: l.Scope, Origin: l.Origin, Key: l.Key, Unit: strings.ToLower(l.Unit.String()),
		Quota: l.Quota.String(), PerMethod: l.PerMethod, IgnoreCase: l.IgnoreCase, Fair: l.Fair, Shadow: l.Shadow,
		AcrossReplicas: l.Kind == AcrossReplicas, Tiers: describe(tiers), Overrides: describe(overrides),
	}
	if l.Kind.isWindow() {
		s.Window = strings.ToLower(l.Kind.Window().String())
	}
	if l.Kind == Calendar {
		s.TimeZone = l.zone.Calendar(meter.Day).ZoneName()
	}
	return s
}

// redactKeys returns quotas with redact applied to each key. Where two keys
// become equal, the later ones get a suffix such as " (2)".
func redactKeys(quotas map[string]*Quota, redact func(string) string) map[string]*Quota {
	redacted, counts := make(map[string]*Quota, len(quotas)), map[string]int{}
	for _, written := range slices.Sorted(maps.Keys(quotas)) {
		name := redact(written)
		counts[name]++
		if counts[name] > 1 {
			name = fmt.Sprintf("%s (%d)", name, counts[name])
		}
		redacted[name] = quotas[written]
	}
	return redacted
}

func describe(quotas map[string]*Quota) map[string]string {
	described := make(map[string]string, len(quotas))
	for name, quota := range quotas {
		described[name] = quota.lasting()
	}
	return described
}

func (q *Quota) lasting() string {
	if q.Until.IsZero() {
		return q.String()
	}
	return q.String() + ", until " + q.Until.Format(time.RFC3339)
}
