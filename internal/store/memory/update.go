package memory

import (
	"math"
	"slices"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// update performs one of the operations that refuse nothing and spend nothing, and
// so need not be atomic over several buckets.
func (m *Store) update(op store.Op, r *store.BucketRequest) {
	isReserved := (op == store.Commit || op == store.Cancel) && r.Limit.Kind == meter.TokenBucket
	if op == store.Commit && !isReserved {
		return
	}
	op = op.BucketOp()
	now, l := m.clock.now(), m.locationOf(r)
	s := &m.shards[l.shard]
	s.lock(now)
	defer s.mu.Unlock()
	if r.Limit.Kind == meter.Permits {
		s.updatePermits(op, l.name, r)
		return
	}
	switch op {
	case store.Commit:
		s.endReservation(l.name, r.PermitID, r.Cost)
		return
	case store.Reset:
		m.resets.record(r, now.Wall())
		delete(s.refundables, l.name)
	}
	taken := r.Result
	r.Result = store.Result{Balance: float64(r.Limit.Burst)}
	if op == store.Refund {
		r.Balance = float64(r.FindPresentLimit().Burst)
	}
	t, i := s.find(m.prepare(l, op, r, nil))
	if t == nil {
		return
	}
	b := s.load(t, i)
	defer s.save(t, i, &b)
	switch op {
	case store.Peek:
		copied := b
		copied.log = slices.Clone(b.log)
		if r.Override != nil || !b.limit.Spec.IsOverride { // or else the quota that followed the override is unknown
			m.replayChanges(s, &copied, withLastBase(*r, &b))
		}
		r.Result = copied.read(s.now)
		r.LastQuota = &store.StoredQuota{Quota: copied.meter.Quota, Variant: copied.limit.Spec.Variant}
	case store.Refund:
		r.Balance -= m.refund(s, &b, r, taken, isReserved)
	case store.Reset:
		b.Level, b.log = meter.Level{At: b.At}, nil // its next request replays the changes of quota since b.At
	case store.Set, store.Raise:
		if b.meter.IsOpen(s.now, taken.TakenAt) && (op == store.Set || r.Cost > b.spentBy(s.now)) {
			b.setSpent(s.now, r.Cost)
		}
	}
	if op != store.Peek && op != store.Refund && op != store.Reset {
		r.Result = b.read(s.now)
	}
}

// withLastBase returns r with the base quota that b was last used under. It is for a Peek or a
// refund, which do not know the key's present tier or dynamic quota, and for KeepsBaseLimit.
func withLastBase(r store.BucketRequest, b *bucket) *store.BucketRequest {
	if b.limit.Spec.IsOverride {
		return &r
	}
	r.BaseLimit = b.limit.Current()
	if r.BaseLimit.Spec.IsTemplate {
		r.BaseLimit = r.BaseLimit.WithQuota(b.meter.Quota)
	}
	if !r.Limit.Spec.IsOverride {
		r.Limit = r.BaseLimit
	}
	return &r
}

// refund returns r.Cost to b, given the result of the take. Its result is what b has spent now.
func (m *Store) refund(s *shard, b *bucket, r *store.BucketRequest, taken store.Result, isReserved bool) (spent float64) {
	isVoid := m.resets.isVoid(r.Hash(), taken.TakenAt)
	if b.meter.IsWindow() {
		m.followReplacements(s, b, math.MaxInt64)
		b.changeQuota(b.meter.Quota, s.now.Now, s.now)
		if !isVoid && r.Limit.StillCounts(s.now, taken.TakenAt) { // the bucket may have another period by now
			b.Spent = b.meter.Refund(s.now, b.Spent, r.Cost, taken.TakenAt, &b.log)
		}
		return b.Spent
	}
	// A token bucket stays at the time of its last use if it can, since only its next request
	// knows its tier, and so all the changes of quota that it has to catch up on.
	present := m.estimatePresent(s, *b, r)
	if present.meter.Quota != b.meter.Quota || b.Carryover.Tokens > 0 {
		*b = present
	}
	// Tokens that have refilled since the take may have been spent again by other calls.
	switch hasQuotaChanged := r.Limit.Quota != b.meter.Quota; {
	case isVoid:
	case isReserved:
		s.limitOwed(b.name(), present.Spent, present.Carryover.Tokens)
		b.Level = b.meter.CancelReservation(b.Level, s.endReservation(b.name(), taken.PermitID, r.Cost), hasQuotaChanged)
	case taken.TakenAt == 0:
		b.Level = b.Refund(r.Cost, true)
	default:
		b.Level = b.Refund(min(r.Cost, computeNotRefilled(r, taken, &present.meter, s.now.Wall())), hasQuotaChanged)
	}
	return m.estimatePresent(s, *b, r).Spent
}

// estimatePresent returns the token bucket b as it is now, if its key has kept its tier. r is a refund.
func (m *Store) estimatePresent(s *shard, b bucket, r *store.BucketRequest) bucket {
	if m.hasSeen(r.Override, b.At) {
		m.followReplacements(s, &b, math.MaxInt64)
	} else {
		m.moveToLimit(s, &b, withLastBase(store.BucketRequest{Limit: r.FindPresentLimit(), Override: r.Override, BaseLimit: r.BaseLimit}, &b))
	}
	b.changeQuota(b.meter.Quota, s.now.Now, s.now)
	return b
}

// computeNotRefilled returns how much of what a token bucket had spent just after the take of r is left
// at the wall time now. present is the bucket's quota.
func computeNotRefilled(r *store.BucketRequest, taken store.Result, present *meter.Bucket, now int64) float64 {
	spent, under, at := float64(r.Limit.Burst)-taken.Balance, r.Limit.Bucket, taken.TakenAt
	limit := r.FindPresentLimit()
	if limit.Quota != present.Quota { // its tier has changed at an unknown time
		return min(under.Refill(spent, now-at), present.Refill(spent, now-at))
	}
	for _, change := range store.ListQuotaChanges(limit, r.Override, r.BaseLimit) {
		if changedAt := min(change.At.UnixNano(), now); changedAt >= taken.TakenAt {
			spent, under, at = under.Refill(spent, changedAt-at), meter.NewBucket(change.Quota), changedAt
		}
	}
	return min(under.Refill(spent, now-at), present.Refill(spent, now-at))
}
