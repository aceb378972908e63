package admission

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
)

// maxRefundBatch bounds the requests in one operation of a store.
const maxRefundBatch = 64

// acquisition is tokens, or a distributed permit, that a call has taken from one bucket.
type acquisition struct {
	// These name the bucket. limit is the Identity of its limit.
	limit    uint64
	key      key.Key
	keySpace uint64
	// quota is what the tokens were taken under, and baseQuota what that would have been without overrides.
	quota, baseQuota *store.Limit
	amount           float64
	// These are from the store's request and result.
	balance           float64
	fullIn            time.Duration
	takenAt, permitID int64
	networkPrefix     uint64
	isFallback        bool

	// permitCount is nil unless it is a permit.
	permitCount *atomic.Int64
}

func (a *acquisition) storeKey() store.Key {
	k := key.Stored(a.key)
	k.Space = a.keySpace
	return k
}

func (a *acquisition) bucket() uint64 { return a.quota.Hash(a.storeKey()) }

// newRequest returns the request that took it, with the key's overrides as they are under limit, which may be nil.
func (a *acquisition) newRequest(limit *plan.Limit) store.BucketRequest {
	r := store.BucketRequest{
		Limit: a.quota, Key: a.storeKey(), NetworkPrefix: a.networkPrefix, Cost: a.amount,
		Balance: a.balance, TakenAt: a.takenAt, PermitID: a.permitID, Fallback: a.isFallback,
	}
	if limit == nil {
		return r
	}
	if override := limit.FindOverride(a.key); override != nil {
		r.Override = &override.OverridePeriod
		if a.baseQuota != nil {
			r.BaseLimit = a.baseQuota.Current()
		}
	}
	return r
}

// acquisitions is what a call holds. Every refund and release returns entries of such a
// list, so none computes a key or a cost again.
type acquisitions struct {
	buckets []acquisition
	permits []concurrency.Permit
}

// moveTo moves to other the acquisition and the permit of the limit with that identity, if there are any.
func (all *acquisitions) moveTo(other *acquisitions, identity uint64) {
	if i := slices.IndexFunc(all.buckets, func(a acquisition) bool { return a.limit == identity }); i >= 0 {
		other.buckets = append(other.buckets, all.buckets[i])
		all.buckets = slices.Delete(all.buckets, i, i+1)
	}
	if i := slices.IndexFunc(all.permits, func(p concurrency.Permit) bool { return p.Limit == identity }); i >= 0 {
		other.permits = append(other.permits, all.permits[i])
		all.permits = slices.Delete(all.permits, i, i+1)
	}
}

// appendAcquisition appends what the store has granted to a check, if anything.
func (a *attempt) appendAcquisition(taken []acquisition, c *limitCheck) []acquisition {
	r := a.requestOf(c)
	if r == nil || r.Refused || r.Cost == 0 {
		return taken
	}
	taken = append(taken, acquisition{})
	added := &taken[len(taken)-1]
	added.limit, added.key, added.keySpace, added.quota, added.baseQuota = c.rule.Identity, c.key, r.Key.Space, r.Limit, r.Limit
	added.amount, added.balance, added.fullIn, added.takenAt = r.Cost, r.Balance, r.FullIn, r.TakenAt
	added.permitID, added.networkPrefix, added.isFallback = r.PermitID, r.NetworkPrefix, r.Fallback
	if r.Override != nil {
		added.baseQuota = r.BaseLimit
	}
	if c.rule.Measure == plan.Permits {
		added.permitCount = &c.rule.State.DistributedPermitCount
		added.permitCount.Add(1)
	}
	return taken
}

func (a *attempt) appendAcquisitions(taken []acquisition) []acquisition {
	for i := range a.checks {
		taken = a.appendAcquisition(taken, &a.checks[i])
	}
	return taken
}

// refund returns acquisitions to their buckets with op, which is Refund or Cancel. It waits
// for a shared store, so that the caller's next call finds them. If that fails the caller
// stays charged, which is the safe side, and a distributed permit expires.
func (l *Limiter) refund(op store.Op, taken []acquisition) {
	for batch := range slices.Chunk(taken, maxRefundBatch) {
		p, requests := l.Plan(), make([]store.BucketRequest, len(batch))
		for i := range batch {
			requests[i] = batch[i].newRequest(p.FindLimit(batch[i].limit))
		}
		_, _ = l.store.Apply(context.Background(), op, requests)
		for i := range batch {
			returned := &batch[i]
			if returned.permitCount != nil {
				returned.permitCount.Add(-1)
			}
			if limit := l.Plan().FindLimit(returned.limit); limit != nil && limit.State.WaiterCount.Load() > 0 {
				l.queues.Wake(returned.bucket())
			}
		}
	}
}

// releasePermits releases those that are held. Adaptive limits learn from result, and
// from whether ctx has passed its deadline.
func (l *Limiter) releasePermits(ctx context.Context, permits []concurrency.Permit, result overload.Result) {
	var now time.Duration
	for i := range permits {
		p := &permits[i]
		if p.Held && p.Adaptive != nil && now == 0 {
			now = l.Now()
			if result != overload.Untimed && errors.Is(l.findExpiry(ctx, now), context.DeadlineExceeded) {
				result = overload.Expired
			}
		}
		l.permits.Release(p, now, result)
	}
}

// releaseAdaptivePermits is for a stream, whose duration is no latency.
func (l *Limiter) releaseAdaptivePermits(permits []concurrency.Permit) {
	for i := range permits {
		if p := &permits[i]; p.Adaptive != nil {
			l.permits.Release(p, l.Now(), overload.Untimed)
		}
	}
}

// rollBack returns all that an attempt holds and has not recorded.
func (x *execution) rollBack(a *attempt) {
	if a.holdsTokens {
		a.holdsTokens = false
		taken := a.appendAcquisitions(nil)
		if x.op.kind == reservation {
			x.limiter.refund(store.Cancel, taken)
		} else {
			x.limiter.refund(store.Refund, taken)
		}
	}
	if len(a.permits) > 0 {
		x.limiter.releasePermits(x.ctx, a.permits, overload.Untimed)
	}
	if x.carried != nil && len(x.carried.reused) > 0 {
		x.limiter.refund(store.Refund, x.carried.reused)
		x.carried.reused = nil
	}
}
