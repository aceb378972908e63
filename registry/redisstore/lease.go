package redisstore

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// leases holds tokens of global limits that were taken ahead. Two limits that
// land on one entry take turns, which costs round trips and never correctness.
type leases [1024]atomic.Pointer[lease]

type lease struct {
	bucket uint64
	quota  meter.Quota
	term   time.Duration

	mu      sync.Mutex
	tokens  float64
	expires time.Duration
	balance float64 // what Redis had left

	// Unspent tokens are lost when a lease ends, so its size follows demand.
	asked    float64 // since renewed
	renewed  time.Duration
	renewing bool
}

func (all *leases) of(limit *store.Limit, bucket uint64) *lease {
	entry := &all[bucket%uint64(len(all))]
	l := entry.Load()
	if l == nil || l.bucket != bucket || l.quota != limit.Quota || l.term != limit.Spec.Lease {
		l = &lease{bucket: bucket, quota: limit.Quota, term: limit.Spec.Lease}
		entry.Store(l)
	}
	return l
}

// spend grants the BucketRequest from the lease, if it holds enough, and notes when
// those tokens would have expired.
func (l *lease) spend(c *store.BucketRequest, now time.Duration, expires *time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.asked += c.Cost
	if now >= l.expires || l.tokens < max(c.Need, c.Cost) {
		return false
	}
	l.tokens -= c.Cost
	*expires = l.expires
	c.Result = store.Result{Balance: l.balance + l.tokens}
	return true
}

// unspend takes back the tokens of a call that another limit refused.
func (l *lease) unspend(cost float64, expires time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.asked -= cost
	if l.expires == expires { // or else they belong to an earlier lease
		l.tokens += cost
	}
}

// beginRenewal returns how many tokens to take ahead: what half a term needs at
// the recent pace, growing at most twofold. One call renews at a time. A result
// above zero must be followed by endRenewal.
func (l *lease) beginRenewal(now time.Duration, replicas int64) float64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.renewing {
		return 0
	}
	size := math.Floor(min(
		l.asked*float64(l.term/2)/float64(max(now-l.renewed, 1)),
		2*l.asked,
		float64(l.quota.Rate)*l.term.Seconds(),
		float64(l.quota.Burst)/float64(replicas),
	))
	l.asked, l.renewed, l.renewing = 0, now, size > 0
	return max(size, 0)
}

// endRenewal counts the term from before Redis was asked, which keeps the bound.
func (l *lease) endRenewal(tokens, balance float64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.renewing = false
	if tokens > 0 {
		l.tokens, l.balance, l.expires = tokens, balance, l.renewed+l.term
	}
}
