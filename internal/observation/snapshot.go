package observation

import (
	"time"

	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Snapshot is a limiter's state at one moment.
type Snapshot struct {
	// Side is resolver.ServerSide or resolver.ClientSide.
	Side   string
	Limits []LimitState
	// Following is the number of a client's calls that wait for its server.
	Following int
	Store     store.Stats
	Reloads   Reloads
}

// Reloads counts changes of policy.
type Reloads struct {
	Applied, Failed uint64
	// LastError is set while the newest policy is one that was not applied.
	LastError error
}

// LimitState is one limit in force.
type LimitState struct {
	// Limit has no overrides: their labels may be credentials.
	resolver.Limit
	// Overrides returns those in force, by the labels that keys really have.
	Overrides       func() map[string]*resolver.Quota
	Queued, Running int
	// IgnoredQuotas counts the bad values that the Quota function has returned.
	IgnoredQuotas uint64
	// ConcurrencyLimit is an adaptive limit's number now. It is zero while there is none.
	ConcurrencyLimit int
	// Shed counts the refusals of an adaptive or fair limit, by priority.
	Shed map[string]uint64
	// Counts holds the events so far, for each method that has had one.
	Counts map[string]Counts

	// The rest is kept if an observer has TracksClients.

	// OnlyHere counts the refusals in shadow of calls that were admitted.
	OnlyHere uint64
	// LastRefused is how long ago that was, and negative if it has refused nothing.
	LastRefused time.Duration
	// Clients returns those that it has refused, each under the quota now in force,
	// and whether there are others.
	Clients func() (clients []Client, more bool)
}

// ClientState is what one client has under one limit.
type ClientState struct {
	Limit *resolver.Limit
	// Method is set where the limit gives each method its own bucket.
	Method string
	// Label is empty unless it is safe to show. Quota is nil if the limit has no such client.
	Label string
	Quota *resolver.Quota
	// Remaining is tokens, or permits. A quota that blocks or is unlimited has neither.
	Remaining float64
	FullIn    time.Duration
	// Idle is set if the store has no record of the client, and Unread if it could not be asked.
	Idle, Unread bool
	// Assumed is set if Quota is the limit's own, and the client may have a tier or a dynamic quota.
	Assumed bool
}
