package admission

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/store"
)

// carried is what a call holds as an attempt begins: what an outer entry point acquired
// for it, or the permit that a queue has given it. The attempt reuses what it would
// acquire anyway, and returns the rest before it tries.
type carried struct {
	acquisitions
	// reused has the buckets that the attempt has taken over. Their checks have no request.
	reused []acquisition
	// reported is what observers have been told of the call at the outer entry point.
	reported []reportedCheck
	// body is what has been read of a request's body.
	body []bodyRead
	// outer is the call that is being replaced, or nil.
	outer *Call
}

// reuseAcquisition reports whether the call has taken the check's amount from its bucket already, under the same quota.
func (x *execution) reuseAcquisition(c *limitCheck) bool {
	bucket := c.quota.Stored.Hash(x.storeKeyOf(c))
	i := slices.IndexFunc(x.carried.buckets, func(held acquisition) bool {
		return held.bucket() == bucket && held.amount == c.amount && held.quota.Shadow == c.rule.Shadow && held.hasQuotaOf(c)
	})
	if i < 0 || c.cost == oneRemaining {
		return false
	}
	x.carried.reused = append(x.carried.reused, x.carried.buckets[i])
	x.carried.buckets = slices.Delete(x.carried.buckets, i, i+1)
	return true
}

// hasQuotaOf is false if the check sees another tier or dynamic quota than a was taken under.
// A reload, or the end of an override, makes no difference. A permit serves under any limit that is no lower.
func (a *acquisition) hasQuotaOf(c *limitCheck) bool {
	if a.permitCount != nil {
		return a.quota.Burst <= c.quota.Stored.Burst
	}
	isSame := func(earlier, present *store.Limit) bool {
		return earlier == present || earlier != nil && present != nil && earlier.Current().Quota == present.Quota
	}
	return isSame(a.quota, c.quota.Stored) || isSame(a.baseQuota, cmp.Or(c.baseQuota, c.rule.Own).LastStored())
}

// findReused returns what paid for a check at the outer entry point, or nil.
func (x *execution) findReused(c *limitCheck) *acquisition {
	for i := 0; x.carried != nil && i < len(x.carried.reused); i++ {
		if held := &x.carried.reused[i]; held.limit == c.rule.Identity {
			return held
		}
	}
	return nil
}

func (x *execution) reusePermit(p *concurrency.Permit) {
	for i := range x.carried.permits {
		held := &x.carried.permits[i]
		// The caller's quota may be lower now than when the permit was acquired.
		isOutdated := held.MaxInFlight > p.MaxInFlight || held.Adaptive != p.Adaptive
		if held.Held && held.Key == p.Key && !isOutdated {
			x.limiter.permits.Transfer(held, p, x.limiter.Now())
		}
	}
}

// takeOver returns what c holds, with the calls that it runs within, for an inner entry point that is to
// admit the call again. That is nothing after the first time, so each further pass pays for itself. The
// reservations of c last until it is finished. The result is nil if c is nil or finished.
func (c *Call) takeOver() *carried {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isFinished.Load() {
		c.isReplaced.Store(true)
		return nil
	}
	from := &carried{outer: c}
	for part := range c.withOuterParts() {
		part.isReplaced.Store(true)
		from.buckets, from.permits = append(from.buckets, part.held.buckets...), append(from.permits, part.held.permits...)
		from.reported, from.body = append(from.reported, part.reported...), append(from.body, part.body...)
		part.held, part.reported, part.body = acquisitions{}, nil, nil
	}
	return from
}

// succeedOuter follows the admission of c, and makes it the successor of any call that it has taken over.
func (c *Call) succeedOuter() {
	for outer := c.outer; outer != nil && !c.isWithin; outer = outer.outer {
		outer.successor.Store(c)
	}
}

// withOuterParts yields c, and then each call that it runs within.
func (c *Call) withOuterParts() iter.Seq[*Call] {
	return func(yield func(*Call) bool) {
		for part := c; yield(part) && part.isWithin; {
			part = part.outer
		}
	}
}

// findLatest returns the innermost call that has taken c over, or c. Of several passes, it follows the last.
func (c *Call) findLatest() *Call { return cmp.Or(c.successor.Load(), c) }

// isReplacedIn reports whether a call in ctx has taken c over.
func (c *Call) isReplacedIn(ctx context.Context) bool {
	for inner := range callsIn(ctx) {
		if inner == c {
			break
		}
		if inner.outer != nil && !inner.isWithin && slices.Contains(slices.Collect(inner.outer.withOuterParts()), c) {
			return true
		}
	}
	return false
}

// undoCarried returns what no attempt has reused.
func (x *execution) undoCarried() {
	unused := x.carried.acquisitions
	x.carried.acquisitions = acquisitions{}
	if !x.isHTTP { // for an HTTP request the body is no message, and what was read cannot be counted again
		unused.buckets = takeUnusedBytes(unused.buckets, x.carried.body)
	}
	x.limiter.refund(store.Refund, unused.buckets)
	x.limiter.releasePermits(x.ctx, unused.permits, overload.Untimed)
}
