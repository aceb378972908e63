package statuspage

import (
	"cmp"
	"slices"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// answer is what one client has under every limit. It never repeats the question.
type answer struct {
	// Label is empty if it would show a value that no client is known to have.
	Label   string   `json:"label"`
	Budgets []budget `json:"budgets"`
	// Elsewhere are the limits that tell clients apart by another key.
	Elsewhere []limitName `json:"counted_by_other_keys"`
}

type limitName struct {
	Name  string `json:"name"`
	Scope string `json:"scope"`
	Key   string `json:"key"`
}

type budget struct {
	limitName
	Method string `json:"method,omitempty"`
	Unit   string `json:"unit"`
	Shadow bool   `json:"shadow"`
	Fleet  bool   `json:"fleet"`
	quotaReport
	// Left is nil if the quota has nothing to count, or the store could not be asked.
	Left      *float64 `json:"left"`
	Size      int      `json:"size"`
	FullIn    seconds  `json:"full_in_seconds"`
	IsPermits bool     `json:"slots"`
	Idle      bool     `json:"idle"`
	Assumed   bool     `json:"quota_assumed,omitempty"`
	Unread    bool     `json:"store_unavailable,omitempty"`
	// Rates is nil unless the client is among the limit's most refused.
	Rates *rates `json:"rates,omitempty"`
}

func newAnswer(states []observation.ClientState, limits []limitReport, offers *offerer) *answer {
	a, reports := &answer{}, map[resolver.ID]*limitReport{}
	for i, l := range limits {
		reports[resolver.ID{Scope: l.Scope, Name: l.Name}] = &limits[i]
	}
	listed := map[*resolver.Limit]bool{}
	for _, s := range states {
		name := limitName{s.Limit.Name, s.Limit.Scope, s.Limit.Key}
		switch report := reports[s.Limit.ID]; {
		case report == nil, listed[s.Limit] && (s.Idle || s.Quota == nil): // a reload took it, or one unused method speaks for the rest
		case s.Quota == nil:
			a.Elsewhere = append(a.Elsewhere, name)
		default:
			a.Label, a.Budgets = cmp.Or(a.Label, s.Label), append(a.Budgets, newBudget(name, s, report, offers))
		}
		listed[s.Limit] = true
	}
	slices.SortStableFunc(a.Budgets, func(a, b budget) int { return cmp.Compare(a.rank(), b.rank()) })
	return a
}

func newBudget(name limitName, s observation.ClientState, limit *limitReport, offers *offerer) budget {
	b := budget{
		limitName: name, Method: s.Method, Unit: limit.Unit, Shadow: limit.Shadow, Fleet: limit.Fleet, quotaReport: describeQuota(s.Limit, s.Quota),
		Size: max(s.Quota.Bucket.Burst, s.Quota.MaxInFlight), FullIn: seconds(s.FullIn.Seconds()), IsPermits: s.Limit.Kind.CountsPermits(), Idle: s.Idle, Assumed: s.Assumed, Unread: s.Unread,
	}
	if b.Size > 0 && !s.Unread && s.Limit.Kind != resolver.Adaptive {
		b.Left = &s.Remaining
	}
	if s.Label != "" && !s.Assumed { // twice the usual quota may be less than its own
		b.Paste = offers.more(s.Limit, &observation.Client{Label: s.Label, Quota: s.Quota})
	}
	for c := range limit.eachClient {
		if c.Label == s.Label {
			b.Rates, b.Paste = &c.rates, c.Paste
			if b.Assumed && c.Quota != b.Quota {
				b.quotaReport, b.Left = c.quotaReport, nil
			}
			b.Assumed = false
		}
	}
	return b
}

// rank puts what refuses the client first, and what it has not used last.
func (b *budget) rank() int {
	return slices.Index([]bool{b.Rates != nil && !b.Shadow, b.Rates != nil, b.Key != resolver.KeyGlobal && !b.Idle, b.Key != resolver.KeyGlobal, true}, true)
}
