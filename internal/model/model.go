// Package model is the reference model of a server's limiter on the memory store. It
// states what is right with maps, full logs and integers, and shares no code with the
// limiter. Its tests generate scenarios and check the limiter against it.
//
// Where the documentation allows several results, the model gives a [Range]. Where
// the balance of a bucket is not determined, it says so in [Bucket.Uncertainty].
package model

import (
	"maps"
	"slices"
	"time"
)

// Range is the closed interval of the values that are right.
type Range[T any] struct{ Min, Max T }

// Bound selects one end of a [Range].
type Bound bool

// The bounds.
const (
	Lower Bound = false
	Upper Bound = true
)

// Get returns one end of r.
func (r Range[T]) Get(bound Bound) T {
	if bound == Upper {
		return r.Max
	}
	return r.Min
}

const (
	// Unbounded is the Uncertainty of a bucket of which nothing is known.
	Unbounded = 1_000_000 * Token
	// RoundingError bounds the error of the limiter's float64 balances.
	RoundingError = Token / 1e9
	// maxIdleChanges is how many quota changes the limiter replays for an idle bucket.
	maxIdleChanges = 8
)

// Model is the state of one limiter.
type Model struct {
	// Now, and every other time in the model, is relative to Origin.
	Origin time.Time
	Now    time.Duration
	Policy *Policy
	// HasKey, HasQuota and HasCost report which functions the ServerConfig has.
	HasKey, HasQuota, HasCost bool
	// Tiers is what Tier returns, by user. Quotas is what Quota returns, by user and limit name.
	Tiers  map[string]string
	Quotas map[[2]string]Quota
	// Buckets has every bucket that an operation has looked at.
	Buckets map[BucketID]*Bucket

	// resetTimes has the time of each Reset, and newTierTimes of each reload that gave a
	// bucket to a tier, or to the limit's own quota, that had none.
	resetTimes, newTierTimes []time.Duration
}

// BucketID identifies a bucket. Method is empty unless the limit is per_method.
type BucketID struct {
	Limit         LimitID
	Label, Method string
	Preflight     bool
}

// Plan is what Tier and Quota return for one caller and one limit.
type Plan struct {
	Tier     string
	Quota    Quota
	HasQuota bool
}

// Bucket is the usage of one key under one limit.
type Bucket struct {
	ID BucketID
	// Uncertainty is how far the true usage may be from the model's. Zero means that
	// the usage is determined. Only Reset lowers it.
	Uncertainty Amount
	// IsPlanHidden is set while the quota depends on a tier or Quota that Peek cannot know.
	IsPlanHidden bool

	// log has every acquisition since the last Reset.
	log []*Acquisition
	// The other fields are for a token bucket.
	level level
	// beforeChange is the level before the first change of quota at its time, if no operation has followed.
	beforeChange level
	// plan is that of the last operation. hasRivalPlan is set if an operation with
	// another plan may have reached the bucket since.
	plan         Plan
	hasRivalPlan bool
	// idleChanges counts the reloads and expiries since the last operation, and
	// quotaVersion all changes of quota.
	idleChanges, quotaVersion int
	// wasUsed is set if the last operation left anything spent.
	wasUsed bool
	// hadTiers is set if the limit had tiers at any time since the last operation.
	hadTiers bool
}

// Acquisition is tokens or a permit that were taken.
type Acquisition struct {
	Bucket *Bucket
	// Amount is what was taken and not refunded.
	Amount Amount
	// Refundable is the part of Amount that no Charge has drawn on.
	Refundable Amount
	// Client is the label of the caller under ByClient.
	Client string
	// IsApproximate is set if the balance just after it is unknown, as when others came at the same instant.
	IsApproximate bool

	// owed is the part of Refundable that a token bucket has not refilled. It is zero unless it is a reservation.
	owed                                 Amount
	isReservation, isCancelled, isShadow bool

	at           time.Duration
	expiry       Range[time.Duration]
	spentAfter   Amount
	quotaVersion int
	quota        Quota
	plan         Plan
	depth        int
}

// FindLimit returns the limit of b, or nil if a reload has removed it.
func (m *Model) FindLimit(b *Bucket) *Limit {
	if l := m.Policy.FindLimit(b.ID.Limit.Name); l != nil && l.ID() == b.ID.Limit {
		return l
	}
	return nil
}

// getBaseQuota returns the quota without overrides: Quota wins over a tier.
func getBaseQuota(l *Limit, plan Plan) Quota {
	if plan.HasQuota {
		return plan.Quota
	}
	if q, ok := l.Tiers[plan.Tier]; ok {
		return q
	}
	return l.Quota
}

// FindQuota returns the quota that an operation at now is held to.
func (m *Model) FindQuota(l *Limit, label string, plan Plan, now time.Duration) Quota {
	if q, ok := m.Policy.FindOverride(l, label, now); ok {
		return q
	}
	return getBaseQuota(l, plan)
}

// findRefillQuota returns the quota under which a token bucket refills from now on.
func (m *Model) findRefillQuota(l *Limit, label string, plan Plan, now time.Duration) Quota {
	// Under an override that has no bucket, that is the next override which has one.
	for at := now; at < Never; at = m.Policy.FindNextExpiry(at) {
		if q, ok := m.Policy.FindOverride(l, label, at); ok && q.HasBucket() {
			return q
		}
	}
	if q, ok := m.Policy.findOverrideAmong(l, label, Never-1, Quota.HasBucket); ok {
		return q
	}
	return getBaseQuota(l, plan)
}

// AdvanceTo moves the clock. An override that ends changes quotas at that moment.
func (m *Model) AdvanceTo(now time.Duration) {
	for expiry := m.Policy.FindNextExpiry(m.Now); expiry <= now; expiry = m.Policy.FindNextExpiry(m.Now) {
		before := m.Now
		m.Now = expiry
		m.applyChange(m.Policy, before)
	}
	m.Now = now
}

// Reload replaces the policy, which changes quotas at this moment.
func (m *Model) Reload(p *Policy) {
	previous := m.Policy
	m.Policy = p
	for _, l := range p.Limits {
		old := previous.FindLimit(l.Name)
		if old == nil {
			continue
		}
		hasNewTier := l.Quota.HasBucket() && !old.Quota.HasBucket()
		for tier, q := range l.Tiers {
			hasNewTier = hasNewTier || q.HasBucket() && !old.Tiers[tier].HasBucket()
		}
		if hasNewTier {
			m.newTierTimes = append(m.newTierTimes, m.Now)
		}
	}
	m.applyChange(previous, m.Now)
}

// applyChange follows a reload or an expiry. previous was the policy at the time before.
func (m *Model) applyChange(previous *Policy, before time.Duration) {
	for id, b := range m.Buckets {
		l := m.FindLimit(b)
		if l == nil || l.Kind != TokenBucket {
			continue
		}
		old := previous.FindLimit(l.Name)
		oldOverride, hadOverride := previous.FindOverride(old, id.Label, before)
		override, hasOverride := m.Policy.FindOverride(l, id.Label, m.Now)
		overrideChanged := oldOverride != override || hadOverride != hasOverride
		tiersChanged := !maps.EqualFunc(old.Tiers, l.Tiers, func(Quota, Quota) bool { return true })
		b.hadTiers = b.hadTiers || len(l.Tiers) > 0
		b.IsPlanHidden = b.IsPlanHidden || tiersChanged || overrideChanged && (b.hadTiers || m.HasQuota)
		b.idleChanges++
		if b.wasUsed && (b.hasRivalPlan || b.idleChanges > maxIdleChanges) {
			b.Uncertainty = Unbounded
		}
		q := m.findRefillQuota(l, id.Label, b.plan, m.Now)
		// The last quota that had a bucket may be taken to be the override's, or the last one without overrides.
		if oldOverride.HasBucket() && !q.HasBucket() && !b.level.advance(m.Now).isFull() {
			b.Uncertainty = Unbounded
		}
		// If one reload changes the base quota and starts an override, the first may apply for an instant.
		if level := b.level.advance(m.Now); overrideChanged && !hadOverride && level.changeQuota(getBaseQuota(l, b.plan)).changeQuota(q) != level.changeQuota(q) {
			b.Uncertainty = Unbounded
		}
		m.changeQuota(b, q)
	}
}

func (m *Model) changeQuota(b *Bucket, q Quota) {
	if !q.HasBucket() || q == b.level.quota {
		return
	}
	// Rounding decides whether carryover that ends at this instant still counts.
	if b.level.carryover > 0 && (m.Now-b.level.carryoverEnd).Abs() < time.Microsecond {
		b.Uncertainty = Unbounded
	}
	before := b.level.advance(m.Now)
	b.level = before.changeQuota(q)
	// A quota that was in force for no time may be skipped.
	if b.beforeChange.at != m.Now || !b.beforeChange.quota.HasBucket() {
		b.beforeChange = before
	} else if b.beforeChange.changeQuota(q) != b.level {
		b.Uncertainty = Unbounded
	}
	b.quotaVersion++
}

// ApplyPlan puts the bucket of d under the tier and Quota that its operation sees.
// isCertain is false if the limiter may decide the operation without that bucket.
func (m *Model) ApplyPlan(d Demand, isCertain bool) {
	b := d.Bucket
	if d.Limit.Kind != TokenBucket {
		return
	}
	q := m.findRefillQuota(d.Limit, b.ID.Label, d.plan, m.Now)
	planChanged := d.plan.Quota != b.plan.Quota || d.plan.HasQuota != b.plan.HasQuota || b.hadTiers && d.plan.Tier != b.plan.Tier
	isCertain = isCertain && d.Quota.HasBucket()
	if planChanged && b.wasUsed {
		isQuotaAmbiguous := !isCertain && q.HasBucket() && q != b.level.quota && !b.level.advance(m.Now).isFull()
		if b.idleChanges > 0 || isQuotaAmbiguous {
			b.Uncertainty = Unbounded
		}
	}
	if !isCertain {
		b.hasRivalPlan = b.hasRivalPlan || planChanged
		return
	}
	m.changeQuota(b, q)
	b.plan, b.hasRivalPlan, b.idleChanges, b.beforeChange = d.plan, false, 0, level{}
	b.IsPlanHidden = false
	if slices.Contains(m.newTierTimes, m.Now) { // nothing in the bucket shows that the operation came after that reload
		b.idleChanges = 1
	}
	b.wasUsed, b.hadTiers = !b.level.advance(m.Now).isFull(), len(d.Limit.Tiers) > 0
}

// GetSpent returns the usage of b: tokens that have not come back, or permits that are held.
func (m *Model) GetSpent(b *Bucket) Range[Amount] {
	if b.ID.Limit.Kind == TokenBucket {
		spent := b.level.advance(m.Now).spent
		return Range[Amount]{spent, spent}
	}
	return Range[Amount]{sumLog(b.log, m.Now, Lower), sumLog(b.log, m.Now, Upper)}
}

// GetRefillQuota returns the quota that a token bucket is under.
func (b *Bucket) GetRefillQuota() Quota { return b.level.quota }

// CountPermits returns how many permits of b one client holds.
func (b *Bucket) CountPermits(client string) (count int) {
	for _, a := range b.log {
		if a.Client == client && a.Amount > 0 {
			count++
		}
	}
	return count
}

// Take charges the cost of d, whatever the balance. Its quota must have a bucket.
func (m *Model) Take(d Demand) *Acquisition {
	m.ApplyPlan(d, true)
	b := d.Bucket
	if d.Limit.Kind == TokenBucket {
		m.limitOwed(b)
		b.level.spent += d.Cost
		b.wasUsed = !b.level.isFull()
	}
	a := &Acquisition{
		Bucket: b, Amount: d.Cost, Refundable: d.Cost,
		at: m.Now, expiry: m.computeExpiry(d.Limit), spentAfter: b.level.spent, quotaVersion: b.quotaVersion,
		quota: d.Quota, plan: d.plan, isShadow: d.Shadow,
	}
	b.log = append(b.log, a)
	return a
}

// Refund returns the refundable part of a, or releases its permit. Nothing returns to a
// window that has ended, and a token bucket does not get what it has refilled by itself.
func (m *Model) Refund(a *Acquisition) {
	b, amount := a.Bucket, a.Refundable
	if amount > 0 && b.ID.Limit.Kind == TokenBucket && a.isReservation {
		m.limitOwed(b)
	}
	owed := a.owed
	a.Refundable, a.owed, a.isCancelled = 0, 0, a.isCancelled || a.isReservation && amount == a.Amount
	// To order a take after a Reset at the same instant, the limiter dates it a few nanoseconds later.
	isPostdated := slices.Contains(m.resetTimes, a.at)
	switch {
	case amount == 0:
	case b.ID.Limit.Kind != TokenBucket:
		if a.expiry.Min > m.Now {
			a.Amount -= amount
		} else if isPostdated && m.Now-a.expiry.Min < time.Microsecond {
			b.Uncertainty = min(b.Uncertainty+amount, Unbounded)
		}
	case a.isReservation && owed == 0 && b.Uncertainty == 0 && !a.IsApproximate: // it has refilled, whatever the quota has done since
	case a.quotaVersion != b.quotaVersion && a.isReservation && b.hasOnlyCancelledReservations():
		b.level.spent, b.level.carryover = 0, 0
	case a.quotaVersion != b.quotaVersion || a.IsApproximate:
		b.Uncertainty = min(b.Uncertainty+amount, Unbounded)
	case a.isReservation:
		b.level.spent = max(b.level.spent-owed, 0)
	default:
		b.level = b.level.advance(m.Now)
		notRefilled := a.spentAfter - b.level.quota.computeRefill(m.Now-a.at, a.spentAfter)
		b.level.spent = max(b.level.spent-min(amount, notRefilled), 0)
		if notRefilled < amount && isPostdated {
			b.Uncertainty = min(b.Uncertainty+Amount(time.Microsecond)*b.level.quota.rate(), Unbounded)
		}
	}
}

// hasOnlyCancelledReservations reports whether all that b has had are reservations that were cancelled whole.
func (b *Bucket) hasOnlyCancelledReservations() bool {
	return !slices.ContainsFunc(b.log, func(a *Acquisition) bool { return !a.isCancelled })
}

// limitOwed advances the token bucket b. Its refill goes to reserved tokens last, and then to the oldest.
func (m *Model) limitOwed(b *Bucket) {
	b.level = b.level.advance(m.Now)
	available, carryover := b.level.spent, b.level.carryover
	for _, a := range slices.Backward(b.log) {
		if a.quotaVersion != b.quotaVersion { // it may be in the carryover
			available, carryover = available+carryover, 0
		}
		a.owed = min(a.owed, available)
		available -= a.owed
	}
}

// Reset refills the buckets of one key. What was taken before is no longer refunded, but a
// reservation still covers charges.
func (m *Model) Reset(l *Limit, label string) {
	m.resetTimes = append(m.resetTimes, m.Now)
	for id, b := range m.Buckets {
		if id.Limit != l.ID() || id.Label != label || id.Preflight {
			continue
		}
		for _, a := range b.log {
			a.Bucket = &Bucket{ID: id, level: b.level} // its refund goes nowhere
		}
		b.log, b.level, b.wasUsed, b.Uncertainty = nil, level{at: m.Now, quota: b.level.quota}, false, 0
	}
}

// ComputeDelay bounds the time until d can be admitted, if no other operation comes.
// ahead is what must be left for waiters. Overrides that end on the way count.
func (m *Model) ComputeDelay(d Demand, ahead Amount, bound Bound) time.Duration {
	return m.computeDelayFrom(0, d, ahead, bound)
}

// ComputeJointDelay returns a lower bound, from minDelay on, of the time until all of demands can be
// admitted at once. An override that ends while one is short can leave another short.
func (m *Model) ComputeJointDelay(minDelay time.Duration, demands []Demand) time.Duration {
	for _, d := range demands {
		if delay := m.computeDelayFrom(minDelay, d, 0, Lower); delay > minDelay && delay != Never {
			return m.ComputeJointDelay(delay, demands)
		}
	}
	return minDelay
}

func (m *Model) computeDelayFrom(minDelay time.Duration, d Demand, ahead Amount, bound Bound) time.Duration {
	b := d.Bucket
	state := b.level.advance(m.Now)
	for now := m.Now; now < Never; {
		q := m.FindQuota(d.Limit, b.ID.Label, d.plan, now)
		need, fits := d.ComputeNeed(q)
		if d.Limit.Kind == TokenBucket {
			state = state.advance(now).changeQuota(m.findRefillQuota(d.Limit, b.ID.Label, d.plan, now))
		}
		ready := Never
		switch {
		case !fits:
		case !q.HasBucket() || d.Cost == 0 && d.Check == WholeCost:
			ready = now
		case b.Uncertainty > 0:
			ready = Range[time.Duration]{now, Never}.Get(bound)
		case d.Limit.Kind == TokenBucket:
			ready = now + computeRefillDelay(state, need+ahead, d, bound)
		case bound == Lower:
			ready = findLogTime(b.log, now, max(q.Capacity()-need-ahead, min(q.Capacity()-need, 0)), bound)
		default:
			ready = findLogTime(b.log, now, q.Capacity()-need-ahead, bound)
		}
		expiry := m.Policy.FindNextExpiry(now)
		if ready = max(ready, m.Now+minDelay); ready < expiry {
			return ready - m.Now
		}
		now = expiry
	}
	return Never
}

// computeRefillDelay allows for rounding, and for the part of the burst that fair keeps back.
func computeRefillDelay(state level, need Amount, d Demand, bound Bound) time.Duration {
	q := state.quota
	shortfall := state.spent + need - q.Capacity()
	if bound == Lower {
		// The limiter forgives what refills in a nanosecond.
		return q.computeRefillTime(shortfall - RoundingError - q.rate())
	}
	if d.Limit.Fair && q.Capacity() > d.Cost {
		shortfall += (q.Capacity() - d.Cost) / 100 * 86
	}
	if state.fractional || shortfall > 0 {
		shortfall += RoundingError
	}
	return q.computeRefillTime(shortfall)
}
