package memory

import (
	"math"
	"slices"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// bucket is a working copy of all that a shard has of one key. It is loaded and
// saved under the shard's lock, and its slot is locked in between.
type bucket struct {
	id uint64
	meter.Level
	log meter.Log
	// limit is the one that id's tag stands for, or is to stand for once b is saved.
	// The numbers are in meter, which under a template are the bucket's own.
	limit *store.Limit
	meter meter.Bucket
}

func (b *bucket) name() uint64 { return b.id & nameMask }

// load locks slot i of t.
func (s *shard) load(t *table, i int) (b bucket) {
	b.At = t.slots[i].lock()
	b.id, b.Spent = t.slots[i].id, t.slots[i].spent
	b.limit = s.limitOf(b.id)
	b.meter = b.limit.Bucket
	if b.limit.Spec.IsTemplate {
		b.meter = meter.NewBucket(t.quotas[i])
	}
	if b.id&hasSideState != 0 {
		b.Carryover = s.carryovers[b.name()]
	}
	if t.logs != nil {
		b.log = t.logs[i]
	}
	return b
}

// save writes b to slot i of t, and unlocks that. If the shard has run out of tags it
// leaves the bucket under its earlier limit, and returns false.
func (s *shard) save(t *table, i int, b *bucket) (ok bool) {
	ok = true
	if b.limit != s.limitOf(b.id) {
		var tag uint64
		if tag, ok = s.acquireTag(b.limit); ok {
			s.releaseTag(b.id)
			b.id = b.id&^tagMask | tag
		}
	}
	// Few buckets have carryover, so it is kept outside the table.
	switch {
	case b.Carryover.Tokens > 0:
		if s.carryovers == nil {
			s.carryovers = map[uint64]meter.Carryover{}
		}
		b.id |= hasSideState
		s.carryovers[b.name()] = b.Carryover
	case b.id&hasSideState != 0:
		delete(s.carryovers, b.name())
		if s.refundables[b.name()] == nil {
			b.id &^= hasSideState
		}
	}
	if b.meter.Kind == meter.SlidingWindow {
		t.setLog(i, b.log)
	}
	if b.limit.Spec.IsTemplate {
		t.setQuota(i, b.meter.Quota)
	}
	t.slots[i].id, t.slots[i].spent = b.id, b.Spent
	t.slots[i].unlock(b.At)
	return ok
}

func (b *bucket) spentBy(now meter.Time) float64 { return b.meter.SpentBy(now, b.At, b.Spent, &b.log) }

func (b *bucket) setSpent(now meter.Time, spent float64) {
	before := b.spentBy(now)
	b.At, b.Spent = max(b.At, now.Now), spent
	if b.meter.Kind == meter.SlidingWindow {
		b.meter.Record(&b.log, b.At, spent-before)
	}
}

func (b *bucket) read(now meter.Time) store.Result {
	spent := b.spentBy(now)
	result := store.Result{Balance: b.meter.Balance(spent), TakenAt: now.Wall()}
	if b.meter.IsWindow() {
		result.FullIn = b.meter.FullIn(now, spent, &b.log)
	}
	return result
}

// isFull reports whether dropping b would grant nothing.
func (b *bucket) isFull(now meter.Time) bool {
	return b.spentBy(now) == 0 && b.meter.Advance(b.Level, now.Now).Carryover.Tokens == 0
}

// changeQuota advances b to the time at, or to now if that is earlier, and puts it
// under quota. A window keeps what it has spent, whatever the count.
func (b *bucket) changeQuota(quota meter.Quota, at int64, now meter.Time) {
	now.Now = max(min(at, now.Now), b.At)
	next := meter.NewBucket(quota)
	if b.meter.IsWindow() {
		b.Spent = b.spentBy(now)
		b.At = now.Now
	} else {
		b.Level = b.meter.Move(b.meter.Advance(b.Level, now.Now), &next)
	}
	b.meter = next
}

// followReplacements applies to b each replacement of its limit before the time
// until, at the time when it happened.
func (m *Store) followReplacements(s *shard, b *bucket, until int64) {
	for next := b.limit.Next(); next != nil && m.clock.at(next.Since) < until; next = next.Next() {
		b.limit = next
		if !next.Spec.IsTemplate {
			b.changeQuota(next.Quota, m.clock.at(next.Since), s.now)
		}
	}
}

// replayChanges applies to b the changes of quota since its last use. It follows its
// own limit until the first change that r lists, and r's list from then on.
func (m *Store) replayChanges(s *shard, b *bucket, r *store.BucketRequest) {
	if m.hasSeen(r.Override, b.At) && b.limit.Current() == r.Limit { // the replacements of b.limit have every change, even for a removed tier
		m.followReplacements(s, b, math.MaxInt64)
		return
	}
	changes := store.ListQuotaChanges(r.Limit, r.Override, r.BaseLimit)
	for len(changes) > 0 && !m.isPending(changes[0], b.At) {
		changes = changes[1:]
	}
	// Of the changes at the very instant of its last use, b has had those up to the one that it is under.
	for i, change := range slices.Backward(changes) {
		isUnderChange := change.Quota == b.meter.Quota || change.EndsOverride && !b.limit.Spec.IsOverride
		if isUnderChange && m.clock.at(change.At) == b.At {
			changes = changes[i+1:]
			break
		}
	}
	if len(changes) == 0 {
		m.followReplacements(s, b, math.MaxInt64)
		return
	}
	m.followReplacements(s, b, m.clock.at(changes[0].At))
	for _, change := range changes {
		b.changeQuota(change.Quota, m.clock.at(change.At), s.now)
	}
}

func (m *Store) isPending(change store.QuotaChange, usedAt int64) bool {
	at := m.clock.at(change.At)
	return at > usedAt || at == usedAt && change.WinsTies
}

// moveToLimit advances b to now, and puts it under r's limit. A change that r does not
// list, as of a tier, happens now.
func (m *Store) moveToLimit(s *shard, b *bucket, r *store.BucketRequest) {
	m.replayChanges(s, b, r)
	b.changeQuota(r.Limit.Quota, s.now.Now, s.now)
	b.limit = taggedLimit(r.Limit)
}

// bringUpToDate is moveToLimit for the bucket in slot i. It returns what the bucket has
// spent, and false if the shard has run out of tags.
func (m *Store) bringUpToDate(s *shard, t *table, i int, r *store.BucketRequest) (spent float64, ok bool) {
	b := s.load(t, i)
	m.moveToLimit(s, &b, r)
	return b.Spent, s.save(t, i, &b)
}

// taggedLimit returns the limit that a shard keeps for the buckets of l.
func taggedLimit(l *store.Limit) *store.Limit {
	if l.Template != nil {
		return l.Template
	}
	return l
}
