package interceptor

import (
	"time"

	"golang.org/x/time/rate"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	// backoffTTL bounds how long a limit that has been raised goes unnoticed.
	backoffTTL = time.Minute
	// slowdown applies when calls at serverRate are still refused: other
	// methods share the limit, or its burst leaves no room for jitter.
	slowdown = 0.85
	// speedup applies to each success where costs vary from call to call.
	speedup = 1.2
)

// backoffState is what a server's refusals reported about one method. The zero value delays no call.
type backoffState struct {
	// said is the server's last error, and pausedUntil what it asked for.
	said                 error
	pausedUntil, expires time.Time
	// pacer is nil until a refusal reports a rate. It runs at pace, which is at most serverRate.
	pacer            *rate.Limiter
	serverRate, pace rate.Limit
	// costsVary is set if calls may be cheaper than the one that was refused.
	costsVary bool
}

func (backoff *backoffState) pause(said error, now time.Time, pause time.Duration) {
	backoff.said, backoff.pausedUntil = said, later(backoff.pausedUntil, now.Add(pause))
	backoff.expires = later(backoff.expires, now.Add(min(pause, backoffTTL)))
}

// recordRate paces calls after the refusal of one that was sent at the given pace, or at 0.
func (backoff *backoffState) recordRate(said Refusal, sentAt rate.Limit, now time.Time) {
	perCall := said.Rate / rate.Limit(said.cost)
	if perCall < rate.Every(backoffTTL) {
		return // each pause says more, and the next call would be due after backoffTTL
	}
	switch backoff.costsVary = said.costVaries; {
	case said.costVaries && backoff.pacer == nil: // one costly call says nothing of the others
		backoff.serverRate, backoff.pace = said.Rate, said.Rate
	case said.costVaries:
		backoff.serverRate, backoff.pace = said.Rate, perCall
	case perCall != backoff.serverRate:
		backoff.serverRate, backoff.pace = perCall, perCall
	case sentAt == backoff.pace:
		backoff.pace = max(backoff.pace*slowdown, backoff.serverRate/100)
	}
	if said.Window == grpclimitv1.Limit_CALENDAR { // it all comes back when the pause ends
		backoff.pace, backoff.pacer = backoff.serverRate, rate.NewLimiter(backoff.serverRate, max(said.Burst/said.cost, 1))
	} else if backoff.pacer == nil {
		backoff.pacer = rate.NewLimiter(backoff.pace, 1)
	}
	backoff.pacer.SetLimit(backoff.pace)
	backoff.expires = now.Add(backoffTTL)
}

func (backoff *backoffState) mayHurry() bool {
	return backoff.costsVary && backoff.pace < backoff.serverRate
}

func (backoff *backoffState) hurry() {
	backoff.pace = min(backoff.pace*speedup, backoff.serverRate)
	backoff.pacer.SetLimit(backoff.pace)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
