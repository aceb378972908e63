// Package observation is what a limiter tells its observers: events as they
// happen, and snapshots when they ask.
package observation

import (
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
)

// Outcome is what happened.
type Outcome uint8

// The outcomes. The interceptor package documents them.
const (
	Admitted Outcome = iota
	Delayed
	Refused
	ShadowRefused
	Abandoned
	KeyMissing
	StoreFallback
	StoreAnswered
	QuotaIgnored

	outcomes = iota
)

// String returns the outcome's name in logs and metrics, such as "shadow_refused".
func (o Outcome) String() string {
	return [outcomes]string{
		"admitted", "delayed", "refused", "shadow_refused", "abandoned", "key_missing", "store_fallback", "store_answered", "quota_ignored",
	}[o]
}

// Event is interceptor.Event, which documents its fields.
type Event struct {
	Outcome              Outcome
	Limit, Scope, Method string
	Key                  key.Key
	Wait                 time.Duration
}

// FollowServer is the limit that a client's waits for its server are reported under.
const FollowServer = "follow-server"
