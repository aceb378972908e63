package statuspage

import (
	"cmp"
	"context"
	"os"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// stillRefusing is how long after its last refusal a limit or a client is said to be refusing, or refused.
const stillRefusing = 5 * time.Second

// report is what the page shows, and its JSON form.
type report struct {
	Time          time.Time       `json:"time"`
	Host          string          `json:"host"`
	SampleSeconds int             `json:"sample_seconds"`
	Limiters      []limiterReport `json:"limiters"`
}

type limiterReport struct {
	Client      bool          `json:"client"`
	Store       storeReport   `json:"store"`
	Reloads     uint64        `json:"reloads"`
	PolicyError string        `json:"policy_error,omitempty"`
	Limits      []limitReport `json:"limits"` // the most refusing first
	Answer      *answer       `json:"answer,omitempty"`
	// Covered is the time that each limit's Recent counts, and Filling that of its last sample.
	Covered seconds `json:"recent_seconds"`
	Filling seconds `json:"-"`
}

// storeReport is store.Stats.
type storeReport struct {
	Keys       int                    `json:"keys"`
	Overflowed uint64                 `json:"overflowed"`
	Shared     bool                   `json:"shared"`
	Replicas   int                    `json:"replicas"`
	NodesDown  int                    `json:"nodes_down"`
	Errors     uint64                 `json:"errors"`
	Bypassed   [store.Bypasses]uint64 `json:"-"`
}

type seconds float64

type limitReport struct {
	resolver.Summary
	MaxWait string `json:"max_wait,omitempty"`
	// Fleet is set if all replicas share its budgets. What is counted here is this one's.
	Fleet bool `json:"fleet"`

	Waiting  int `json:"waiting"`
	InFlight int `json:"in_flight"`
	// ConcurrencyLimit is an adaptive limit's, if it has one now, and Shed its refusals so far by priority.
	ConcurrencyLimit int               `json:"cap,omitempty"`
	Shed             map[string]uint64 `json:"shed,omitempty"`
	IgnoredQuotas    uint64            `json:"ignored_quotas,omitempty"`

	Recent  sample   `json:"recent"`  // the sum of Samples
	Samples []sample `json:"samples"` // oldest first; the last is still filling
	rates
	Trial *trial `json:"trial,omitempty"`
	// QuotaPerSecond is set for a global limit that has a rate of calls.
	QuotaPerSecond float64 `json:"-"`

	MostRefused []client `json:"most_refused"`
	// AlsoRefused are the other clients that are followed, and MoreRefused is set if there are yet others.
	AlsoRefused []client `json:"also_refused,omitempty"`
	MoreRefused bool     `json:"more_refused"`
}

// trial is the share of the admitted calls that a limit in shadow would have refused.
type trial struct {
	Share float64 `json:"share"`
	Over  seconds `json:"seconds"`
}

// rates are of the last five to ten seconds. In shadow, the refusals are those that it would make.
type rates struct {
	Sent     float64 `json:"sent_per_second"`
	Refused  float64 `json:"refused_per_second"`
	Refusing bool    `json:"refusing"`
	// LastRefused is negative if there has been no refusal.
	LastRefused seconds `json:"last_refused_seconds_ago"`
}

func newRates(sent, refused float64, lastRefused time.Duration) rates {
	r := rates{sent, refused, lastRefused < stillRefusing, seconds(lastRefused.Seconds())}
	if lastRefused < 0 {
		r.Refusing, r.LastRefused = false, -1
	}
	return r
}

func (p *Page) report(ctx context.Context, question string) report {
	p.mu.Lock()
	limiters := slices.Clone(p.limiters)
	p.mu.Unlock()
	r := report{Time: time.Now().UTC().Truncate(time.Second), SampleSeconds: int(sampleInterval.Seconds())}
	r.Host, _ = os.Hostname() // it only tells replicas apart
	for _, h := range limiters {
		r.Limiters = append(r.Limiters, describeLimiter(ctx, h, question))
	}
	return r
}

func describeLimiter(ctx context.Context, h *history, question string) limiterReport {
	state, timelines, filling := h.current(false)
	r := limiterReport{Client: state.Side == resolver.ClientSide, Store: storeReport(state.Store), Reloads: state.Reloads.Applied, Filling: seconds(filling.Seconds())}
	r.Covered = seconds(min(time.Since(h.started), (sampleCount-1)*sampleInterval+filling).Seconds())
	if err := state.Reloads.LastError; err != nil {
		r.PolicyError = err.Error()
	}
	offers, lately := newOfferer(&state), max(min(time.Since(h.started), sampleInterval+filling), time.Second)
	for i := range state.Limits {
		l := &state.Limits[i]
		limit := describeLimit(l, timelines[l.ID].samples, lately)
		if t := timelines[l.ID]; l.Shadow && t.alike > 0 {
			tried := sum(t.samples[len(t.samples)-t.alike:]...)
			limit.Trial = &trial{float64(tried.OnlyInShadow) / float64(max(tried.OnlyInShadow+tried.Admitted, 1)), seconds((time.Duration(t.alike-1)*sampleInterval + filling).Seconds())}
		}
		limit.Fleet = isFleets(&l.Limit, state.Store.Shared)
		limit.listClients(l, offers)
		r.Limits = append(r.Limits, limit)
	}
	markNewlyRefused(r.Limits)
	if question != "" {
		r.Answer = newAnswer(h.view.LookUp(ctx, question), r.Limits, offers)
	}
	slices.SortStableFunc(r.Limits, func(a, b limitReport) int {
		return cmp.Or(cmp.Compare(b.Recent.Refused, a.Recent.Refused), cmp.Compare(b.Recent.ShadowRefused, a.Recent.ShadowRefused))
	})
	return r
}

func isFleets(l *resolver.Limit, sharedStore bool) bool {
	return sharedStore && l.Kind != resolver.InFlight && l.Kind != resolver.Adaptive
}

func describeLimit(l *observation.LimitState, samples []sample, lately time.Duration) limitReport {
	r := limitReport{Summary: l.SummarizeWith(l.Overrides()), Waiting: l.Queued, InFlight: l.Running, ConcurrencyLimit: l.ConcurrencyLimit, Shed: l.Shed, IgnoredQuotas: l.IgnoredQuotas, Samples: samples, Recent: sum(samples...)}
	if l.MaxWait != nil {
		r.MaxWait = l.MaxWait.String()
	}
	if l.Key == resolver.KeyGlobal && !l.PerMethod && r.Unit == "calls" && !l.Quota.Unlimited() {
		r.QuotaPerSecond = float64(l.Quota.Bucket.Rate)
	}
	last := sum(samples[max(len(samples)-2, 0):]...)
	r.rates = newRates(float64(last.sent())/lately.Seconds(), float64(last.Refused+last.ShadowRefused)/lately.Seconds(), l.LastRefused)
	return r
}
