package queue

import (
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// shareWindow is about how far back a refillShare measures.
const shareWindow = 4 * time.Second

// refillShare measures how much of a bucket's refill goes to this process's queue. Other
// replicas take the rest, and a new waiter's estimate must allow for them.
type refillShare struct {
	since  time.Time
	served float64
	quota  meter.Quota
}

func (s *refillShare) record(tokens float64, quota meter.Quota, now time.Time) {
	if s.quota != quota {
		*s = refillShare{since: now, quota: quota}
	}
	if elapsed := now.Sub(s.since); elapsed > shareWindow {
		s.since, s.served = now.Add(-elapsed/2), s.served/2
	}
	s.served += tokens
}

// computeSlowdown returns how many times longer the queue takes than the rate alone
// implies. The tokens that the head is waiting for count as served.
func (s *refillShare) computeSlowdown(headTokens float64) float64 {
	if s.served == 0 || s.quota.Kind != meter.TokenBucket {
		return 1
	}
	refilled := float64(s.quota.Rate) * time.Since(s.since).Seconds()
	return max(refilled/(s.served+2*headTokens), 1)
}
