package statuspage

import (
	"cmp"
	"slices"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

const clientsFirstShown = 10

type client struct {
	Label string `json:"label"`
	// Refusals are those of the last two minutes, and OnlyInShadow those of calls that were admitted.
	Refusals     uint64 `json:"refusals"`
	OnlyInShadow uint64 `json:"only_in_shadow,omitempty"`
	// New is set if a limit in shadow would refuse the client, and none that is enforced does.
	New bool `json:"new,omitempty"`
	rates
	quotaReport
	// Override is the client's present quota, in the fields of an override.
	Override string `json:"override"`
}

// quotaReport is a client's quota now.
type quotaReport struct {
	Quota string `json:"quota"`
	From  string `json:"quota_from"`
	// Paste gives the client more, at the end of the policy file. It may be empty.
	Paste string `json:"paste,omitempty"`
}

func describeQuota(l *resolver.Limit, q *resolver.Quota) quotaReport {
	r := quotaReport{Quota: q.String()}
	switch q.From {
	case resolver.FromLimit:
		r.From = "the " + l.Origin
	case resolver.FromTier:
		r.From = "tier " + q.Tier
	case resolver.FromOverride:
		r.From = "an override in the limit"
	case resolver.FromPolicyOverride:
		r.From = "an override in the policy"
	case resolver.FromApplication:
		r.From = "the application"
	case resolver.FromStore:
		r.From = "its last call"
	}
	if !q.Until.IsZero() {
		r.From += ", until " + q.Until.UTC().Format("2006-01-02 15:04 UTC")
	}
	return r
}

func (r *limitReport) listClients(l *observation.LimitState, offers *offerer) {
	followed, more := l.Clients()
	var clients []client
	for _, c := range followed {
		described := client{
			Label: c.Label, Refusals: c.Refusals, OnlyInShadow: c.OnlyHere, rates: newRates(c.Sent, c.Refused, c.LastRefused),
			quotaReport: describeQuota(&l.Limit, c.Quota), Override: "{" + fieldsOf(c.Quota) + "}",
		}
		described.Paste = offers.more(&l.Limit, &c)
		clients = append(clients, described)
	}
	slices.SortFunc(clients, func(a, b client) int {
		return cmp.Or(cmp.Compare(b.OnlyInShadow, a.OnlyInShadow), cmp.Compare(b.Refusals, a.Refusals), cmp.Compare(a.Label, b.Label))
	})
	first := min(len(clients), clientsFirstShown)
	r.MostRefused, r.AlsoRefused, r.MoreRefused = clients[:first], clients[first:], more
}

func (r *limitReport) eachClient(yield func(*client) bool) {
	for _, list := range [][]client{r.MostRefused, r.AlsoRefused} {
		for i := range list {
			if !yield(&list[i]) {
				return
			}
		}
	}
}

func markNewlyRefused(limits []limitReport) {
	refused := map[string]bool{}
	for _, l := range limits {
		for c := range l.eachClient {
			refused[c.Label] = refused[c.Label] || !l.Shadow
		}
	}
	for _, l := range limits {
		for c := range l.eachClient {
			c.New = c.OnlyInShadow > 0 && !refused[c.Label]
		}
	}
}
