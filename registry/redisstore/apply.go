package redisstore

import (
	"context"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// Apply implements store.Store. It fails with the context's error, or with
// store.ErrUnavailable for a limit that denies calls during an outage.
func (s *backend) Apply(ctx context.Context, op store.Op, requests []store.BucketRequest) (granted bool, err error) {
	granted = true
	for i := 0; op == store.Reset && i < len(requests); i++ {
		if n := s.nodeFor(nameOf(&requests[i])); n != nil && !n.down.Load() {
			n.awaitEarlierBatches(ctx)
		}
	}
	if op != store.Commit { // Redis counts reserved tokens as spent already
		isEnforced := func(r store.BucketRequest) bool { return !r.Limit.Shadow }
		ignoresTimeout := op.IsAdministrative() || op == store.Reserve && slices.ContainsFunc(requests, isEnforced)
		granted, err = s.applyToBuckets(ctx, op.BucketOp(), requests, ignoresTimeout)
	}
	if granted || !op.Refuses() {
		s.RecordReservations(op, requests)
	}
	return granted, err
}

func (s *backend) applyToBuckets(ctx context.Context, op store.Op, bucketRequests []store.BucketRequest, ignoresTimeout bool) (granted bool, err error) {
	now := s.now()
	remote, leased := make([]pending, 0, 4), make([]pending, 0, 4)
	for i := range bucketRequests {
		c, p := &bucketRequests[i], pending{requestIndex: i, key: bucketRequests[i].Key.Anonymous()}
		if op == store.Take && c.Limit.Spec.Lease > 0 && c.Cost > 0 {
			p.lease = s.leases.of(c.Limit, c.Limit.Hash(p.key))
		}
		switch {
		case op == store.Refund && s.refundHere(c):
		case p.lease != nil && p.lease.spend(c, now, &p.expires):
			leased = append(leased, p)
		default:
			remote = append(remote, p)
		}
	}
	switch {
	case len(remote) == 0:
		if granted = true; len(leased) > 0 {
			s.bypassed[store.Leased].Add(1)
		}
	case op.Refuses() && !ignoresTimeout && s.surelyRefuses(bucketRequests, remote, now):
		s.bypassed[store.Remembered].Add(1)
	default:
		granted, err = s.newCall(ctx, op, bucketRequests, remote, now, ignoresTimeout).decide()
	}
	if !granted {
		for _, p := range leased {
			p.lease.unspend(bucketRequests[p.requestIndex].Cost, p.expires)
		}
	}
	return granted, err
}

// refundHere does this process's part of a refund, and reports whether that is all of it.
func (s *backend) refundHere(c *store.BucketRequest) (done bool) {
	isPermit := c.Limit.Kind == meter.Permits
	if c.Cost > 0 && (c.Fallback || c.Limit.Kind != meter.TokenBucket) {
		s.local.apply(store.Refund, *c)
	}
	if isPermit {
		s.permits.unregister(c.PermitID)
	}
	// Redis is charged in the end for what a share has granted.
	return c.Cost == 0 || !isPermit && c.Fallback && (c.Limit.Spec.OnError != store.Local || s.pendingDeltas.subtract(nameOf(c), c.Cost))
}

// pending is a BucketRequest that this process could not decide, or paid from a lease.
type pending struct {
	requestIndex int
	key          store.Key     // with no text, so that it may outlive the call
	lease        *lease        // nil if its limit has none
	expires      time.Duration // of the leased tokens that paid it
}

// surelyRefuses answers from memory, if that knows all of the call's buckets:
// the wait that a caller is told must be true of each.
func (s *backend) surelyRefuses(bucketRequests []store.BucketRequest, remote []pending, now time.Duration) (refused bool) {
	for _, p := range remote {
		c := &bucketRequests[p.requestIndex]
		bucket := c.Limit.Hash(p.key)
		if c.Limit.Kind == meter.Permits { // one may be free at any moment
			c.Result = store.Result{}
		} else if !s.readings.recall(c, bucket, s.epoch, now) {
			return false
		}
		refused = refused || c.Refused && !c.Limit.Shadow && !s.credits.covers(bucket, c.Need)
	}
	return refused
}
