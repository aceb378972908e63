package model

import (
	"cmp"
	"slices"
	"time"
)

// OperationKind is one step of a call that limits apply to.
type OperationKind string

// The operations.
const (
	UnaryCall OperationKind = "unary call"
	// HTTPCall is a unary call whose bodies are counted as they pass.
	HTTPCall OperationKind = "HTTP call"
	// HTTPUpload is an HTTPCall that has a request body.
	HTTPUpload OperationKind = "HTTP upload"
	StreamOpen OperationKind = "stream open"
	// DeferredOpen opens a server stream when its request has been read.
	DeferredOpen OperationKind = "deferred stream open"
	// PartialOpen is DeferredOpen for the limits that need the request, if none was enforced as the stream arrived.
	PartialOpen OperationKind = "rest of a stream open"
	Preflight   OperationKind = "preflight"
	MessageIn   OperationKind = "message in"
	MessageOut  OperationKind = "message out"
	// BudgetCheck comes before a message out, if the handler charges a spent budget.
	BudgetCheck OperationKind = "budget check"
	BodyIn      OperationKind = "body bytes in"
	BodyOut     OperationKind = "body bytes out"
	Response    OperationKind = "unary response"
	Reserve     OperationKind = "reserve"
	Charge      OperationKind = "charge"
	// NoOperation is a step that no limit applies to.
	NoOperation OperationKind = "no operation"
)

// StartsCall reports whether k admits a call.
func (k OperationKind) StartsCall() bool { return rules[k][Calls].cost != nil }

// Check is what a bucket must hold for an operation to be admitted.
type Check int

// The checks.
const (
	// WholeCost refuses a cost above the capacity.
	WholeCost Check = iota
	// UpToBurst lets a cost above the burst of a token bucket wait for a full bucket.
	UpToBurst
	// OneToken is for a cost that is charged later.
	OneToken
	// NoDebt asks only that the balance is not negative.
	NoDebt
	// UnreadBody is NoDebt, but a quota of 0 refuses it.
	UnreadBody
	// FullBucket is what the retry of a refused upload needs, if its length is unknown.
	FullBucket
	// Unchecked is for work that is done.
	Unchecked
)

// IsForDebt reports whether c asks for no tokens, but only for a balance that is not negative.
func (c Check) IsForDebt() bool { return c == NoDebt || c == UnreadBody }

type rule struct {
	check Check
	cost  func(*Model, *Operation) Amount
}

var (
	perCall = rule{WholeCost, func(m *Model, op *Operation) Amount {
		return Amount(cmp.Or(op.Call.Cost, findSetting(m.Policy.Costs, op.Call.Method, 1))) * Token
	}}
	perMessage = rule{UpToBurst, func(*Model, *Operation) Amount { return Token }}
	perByte    = rule{UpToBurst, func(_ *Model, op *Operation) Amount { return Amount(op.Size) * Token }}
	oneToken   = rule{OneToken, func(*Model, *Operation) Amount { return 0 }}
	noDebt     = rule{NoDebt, oneToken.cost}
)

// rules is what each operation costs in each unit.
var rules = map[OperationKind]map[Unit]rule{
	UnaryCall:    {Calls: perCall, Messages: perMessage, Bytes: perByte, Custom: oneToken, ResponseMessages: oneToken, ResponseBytes: oneToken},
	HTTPCall:     {Calls: perCall, Messages: perMessage, Bytes: perByte, Custom: oneToken, ResponseMessages: oneToken},
	HTTPUpload:   {Calls: perCall, Messages: perMessage, Bytes: {UnreadBody, oneToken.cost}, Custom: oneToken, ResponseMessages: oneToken},
	StreamOpen:   {Calls: perCall, Messages: noDebt, Bytes: noDebt, Custom: oneToken},
	DeferredOpen: {Calls: perCall, Custom: oneToken},
	PartialOpen:  {Calls: perCall, Custom: oneToken},
	Preflight:    {Calls: {WholeCost, func(*Model, *Operation) Amount { return Token / 8 }}},
	MessageIn:    {Messages: perMessage, Bytes: perByte, Custom: oneToken},
	MessageOut:   {ResponseMessages: perMessage, ResponseBytes: perByte},
	BudgetCheck:  {Custom: oneToken},
	BodyIn:       {Bytes: perByte},
	BodyOut:      {ResponseBytes: perByte},
	Response:     {ResponseMessages: {Unchecked, perMessage.cost}, ResponseBytes: {Unchecked, perByte.cost}},
	Reserve:      {Custom: {WholeCost, perByte.cost}},
	Charge:       {Custom: {Unchecked, perByte.cost}},
}

// Call is one call at one entry point.
type Call struct {
	Method string
	Caller Caller
	// Cost and Priority are what the ServerConfig's functions return. Zero keeps the policy's.
	Cost, Priority int
	// Within is set if Admit was called for that same call, which leaves to it the limits where it has no other key.
	Within *Call
	// Deadline is Never if the call has none.
	Deadline time.Duration
	// Admission is what the call took as it started, and Body what its request body took.
	Admission, Body []*Acquisition
	// AdmittedBuckets had a token left at the admission, for costs that are charged later.
	AdmittedBuckets []BucketID
	// OuterBodyBuckets were charged for the body at outer entry points, which may still pay for a message.
	OuterBodyBuckets []BucketID
	// Reservations has those of the innermost entry point first, and of those the oldest.
	Reservations []*Acquisition
	// ShadowRefusals lists the buckets in shadow that would have refused the call or a
	// reservation. They would have seen no charge, so they get none.
	ShadowRefusals []BucketID
}

// Operation is one step of one call.
type Operation struct {
	Kind OperationKind
	Call *Call
	// Size is the bytes of a message, or the tokens to reserve or charge under LimitName.
	Size      int
	LimitName string
	// Limits, unless it is nil, has the only ones that it asks.
	Limits []LimitID
	// Depth is the number of entry points around the one whose context a reservation is made with.
	Depth int
}

// Demand is what one operation asks of one limit.
type Demand struct {
	Limit  *Limit
	Bucket *Bucket
	// Quota is the one in force now.
	Quota Quota
	Check Check
	Cost  Amount
	// MaxWait is how long the operation may wait for this limit, from its arrival.
	MaxWait              time.Duration
	Shadow, IsKeyMissing bool
	// IsReserved is set if the call has tokens reserved in the bucket as it is admitted.
	IsReserved bool

	reserved Amount
	plan     Plan
}

// ComputeNeed returns what the bucket must hold under q, and whether q can ever admit d.
func (d Demand) ComputeNeed(q Quota) (need Amount, fits bool) {
	switch {
	case q.Count == Unlimited || d.Check == NoDebt || d.Check == Unchecked:
		return 0, true
	case d.Check == UnreadBody, d.Check == OneToken && d.IsReserved && (d.Limit.Kind != TokenBucket || d.reserved <= q.Capacity()):
		return 0, q.HasBucket()
	case d.Check == FullBucket && q.HasBucket():
		return q.Capacity(), true
	case d.Check == OneToken:
		return Token, q.HasBucket()
	case d.Check == UpToBurst && d.Limit.Kind == TokenBucket:
		return min(d.Cost, q.Capacity()), q.HasBucket()
	}
	return d.Cost, q.HasBucket() && d.Cost <= q.Capacity()
}

// IsBlocked reports whether the quota in force can never admit d.
func (d Demand) IsBlocked() bool {
	_, fits := d.ComputeNeed(d.Quota)
	return !fits
}

// UsesBucket reports whether d reads or writes its bucket.
func (d Demand) UsesBucket() bool {
	return d.Quota.HasBucket() && (d.Cost > 0 || d.Check == OneToken || d.Check.IsForDebt())
}

// FindLabel returns the key of c under a key source.
func (m *Model) FindLabel(c *Call, source string) (label string, missing bool) {
	if source == ByClient && !m.HasKey {
		source = ByIP
	}
	return c.Caller.FindLabel(source)
}

// FindPriority returns the priority of c, from 1 (LOW) to 3 (HIGH).
func (m *Model) FindPriority(c *Call) int {
	return cmp.Or(c.Priority, findSetting(m.Policy.Priorities, c.Method, 2))
}

// NeedsRequest reports whether the key or the cost of l comes from the request.
func (m *Model) NeedsRequest(l *Limit) bool { return l.Key == ByField || m.HasCost && l.Unit == Calls }

// IsShadow reports whether l refuses nothing.
func (m *Model) IsShadow(l *Limit) bool { return l.Shadow || m.Policy.Shadow }

// ListDemands returns what op asks of each limit that applies to it now.
func (m *Model) ListDemands(op *Operation) (demands []Demand) {
	c := op.Call
	for i := range m.Policy.Limits {
		l := &m.Policy.Limits[i]
		r, applies := rules[op.Kind][l.Unit]
		if !applies || !m.Policy.Covers(l, c.Method) || op.LimitName != "" && op.LimitName != l.Name || op.Limits != nil && !slices.Contains(op.Limits, l.ID()) {
			continue
		}
		isDeferred := m.NeedsRequest(l)
		if op.Kind == StreamOpen && c.Method == ServerStream && isDeferred || op.Kind == PartialOpen && !isDeferred {
			continue
		}
		d := Demand{Limit: l, Check: r.check, Cost: r.cost(m, op), Shadow: m.IsShadow(l)}
		if l.Kind.CountsPermits() {
			d.Cost = Token
		}
		if d.Cost == 0 && d.Check == UpToBurst {
			d.Check = WholeCost
		}
		id := BucketID{Limit: l.ID(), Preflight: op.Kind == Preflight}
		id.Label, d.IsKeyMissing = m.FindLabel(c, l.Key)
		if c.Within != nil {
			if outerLabel, _ := m.FindLabel(c.Within, l.Key); d.IsKeyMissing || outerLabel == id.Label {
				continue
			}
		}
		if l.PerMethod && c.Method != UnknownMethod {
			id.Method = c.Method
		}
		if m.Buckets[id] == nil {
			m.Buckets[id] = &Bucket{ID: id}
		}
		if l.Key != Global {
			d.plan.Tier = m.Tiers[c.Caller.User]
			d.plan.Quota, d.plan.HasQuota = m.Quotas[[2]string{c.Caller.User, l.Name}]
		}
		d.Bucket, d.Quota = m.Buckets[id], m.FindQuota(l, id.Label, d.plan, m.Now)
		d.MaxWait = getMaxWait(op.Kind, d)
		// The body counts towards the message, so only the difference is taken or refunded.
		if op.Kind.StartsCall() && d.Cost > 0 && slices.Contains(c.OuterBodyBuckets, id) {
			d.Bucket.Uncertainty = Unbounded
		}
		if op.Kind == Reserve && d.Shadow && slices.Contains(c.ShadowRefusals, id) {
			d.Cost = 0
		}
		if r.check == OneToken && c.hasReservationFor(d) {
			d.IsReserved, d.reserved = true, c.sumReserved(d)
			if !d.IsBlocked() && (!op.Kind.StartsCall() || m.isReservedUnderQuota(c, d)) {
				d.Check = Unchecked
			}
		}
		demands = append(demands, d)
	}
	return demands
}

// getMaxWait applies the defaults: a call is refused at once, and a message waits as long as it takes.
func getMaxWait(kind OperationKind, d Demand) time.Duration {
	isMessage := d.Check.IsForDebt() || !kind.StartsCall() && d.Limit.Unit != Custom
	switch {
	case kind == Preflight || d.Limit.MaxWait == NoWait:
		return 0
	case d.Limit.MaxWait == 0 && isMessage && !d.Shadow:
		return Never
	}
	return d.Limit.MaxWait
}

// AddReservation adds a, which was made at that depth.
func (c *Call) AddReservation(a *Acquisition, depth int) {
	a.depth, a.isReservation, a.owed = depth, true, a.Amount
	c.Reservations = append(slices.Clone(c.Reservations), a)
	slices.SortStableFunc(c.Reservations, func(a, b *Acquisition) int { return cmp.Compare(b.depth, a.depth) })
}

func (a *Acquisition) paysFor(d Demand) bool {
	return a.Refundable > 0 && a.Bucket.ID == d.Bucket.ID
}

func (c *Call) hasReservationFor(d Demand) bool { return c.sumReserved(d) > 0 }

func (c *Call) sumReserved(d Demand) (sum Amount) {
	for _, r := range c.Reservations {
		if r.paysFor(d) {
			sum += r.Refundable
		}
	}
	return sum
}

// isSameQuota is true of two spellings of the same rate and burst.
func isSameQuota(a, b Quota) bool {
	return a == b || a.HasBucket() && b.HasBucket() && a.Capacity() == b.Capacity() && time.Duration(a.Count)*b.Period == time.Duration(b.Count)*a.Period
}

// isReservedUnderQuota reports whether the last reservation for d at some entry point was granted under the tier and Quota that d sees.
func (m *Model) isReservedUnderQuota(c *Call, d Demand) bool {
	return slices.ContainsFunc(c.Reservations, func(r *Acquisition) bool {
		isLater := func(other *Acquisition) bool { return other.depth == r.depth && other.paysFor(d) }
		if !r.paysFor(d) || slices.ContainsFunc(c.Reservations[slices.Index(c.Reservations, r)+1:], isLater) {
			return false
		}
		present := m.FindQuota(d.Limit, r.Bucket.ID.Label, r.plan, m.Now)
		if present != r.quota { // a reload or the end of an override may hide a change of tier, or look like one
			d.Bucket.Uncertainty = Unbounded
		}
		return present == r.quota && isSameQuota(present, d.Quota)
	})
}

// ApplyCharge records work that is done. It draws on the call's reservations in
// their order, and takes the rest from the bucket. It returns that rest.
func (m *Model) ApplyCharge(c *Call, d Demand) Amount {
	wouldNotHaveRun := d.Shadow && slices.Contains(c.ShadowRefusals, d.Bucket.ID)
	for _, r := range c.Reservations {
		if r.paysFor(d) && !wouldNotHaveRun {
			drawn := min(d.Cost, r.Refundable)
			r.Refundable -= drawn
			r.owed = min(r.owed, r.Refundable)
			d.Cost -= drawn
		}
	}
	// Under a quota of 0 it is counted under the last one that had a bucket, if any. For a window, any such quota will do.
	isBlockedWindow := d.Quota.Count == 0 && d.Limit.Kind != TokenBucket && d.Cost > 0 && slices.Contains(c.AdmittedBuckets, d.Bucket.ID)
	if d.Quota.Count == 0 && !isBlockedWindow {
		m.ChargeWhileBlocked(d, wouldNotHaveRun)
	}
	if (d.UsesBucket() || isBlockedWindow) && !wouldNotHaveRun {
		m.Take(d)
	} else {
		m.ApplyPlan(d, false)
	}
	return d.Cost
}

// ChargeWhileBlocked is for work that is done under a quota of 0. A token bucket that is in use under
// a tier or Quota keeps its numbers, if nothing else has changed them. Otherwise its usage is not determined.
func (m *Model) ChargeWhileBlocked(d Demand, isSkipped bool) {
	b := d.Bucket
	_, hasOverride := m.Policy.FindOverride(d.Limit, b.ID.Label, m.Now)
	b.level = b.level.advance(m.Now)
	if d.Limit.Kind != TokenBucket || hasOverride || isSkipped || b.level.isFull() || b.idleChanges > 0 {
		b.Uncertainty = Unbounded
		return
	}
	m.limitOwed(b)
	b.level.spent += d.Cost
	b.log = append(b.log, &Acquisition{Bucket: b, Amount: d.Cost})
}

// Finish ends c: it refunds what is reserved and not charged, and releases the permits.
func (m *Model) Finish(c *Call) {
	for _, r := range c.Reservations {
		m.Refund(r)
	}
	for _, a := range c.Admission {
		if a.Bucket.ID.Limit.Kind.CountsPermits() {
			m.Refund(a)
		}
	}
}

// Inherit is for a call that meets the limiter again. Its reservations last until it ends. The
// bytes of its body stay charged if the inner entry point does not count them as a message.
func (c *Call) Inherit(outer *Call, keepsBody bool) {
	c.Reservations, c.ShadowRefusals = outer.Reservations, outer.ShadowRefusals
	if keepsBody {
		c.Body, outer.Body = outer.Body, nil
	}
	c.OuterBodyBuckets = slices.Clone(outer.OuterBodyBuckets)
	for _, a := range outer.Body {
		c.OuterBodyBuckets = append(c.OuterBodyBuckets, a.Bucket.ID)
	}
}

// Defer is for a call that meets the limiter again as a server stream that is decided
// when its request is read. Until then inner holds what outer took.
func (m *Model) Defer(outer, inner *Call) {
	inner.Admission, inner.Body = outer.Admission, outer.Body
}

// Replace is for a call that meets the limiter again. It refunds all that outer took, but for
// the acquisitions that match one of keep in bucket, amount and quota, which it returns.
func (m *Model) Replace(outer *Call, keep []Demand) (kept []*Acquisition) {
	for _, a := range slices.Concat(outer.Admission, outer.Body) {
		matches := func(d Demand) bool {
			isSameMode := d.Shadow == a.isShadow || d.Limit.Kind == InFlight
			if d.Bucket.ID != a.Bucket.ID || d.Cost != a.Amount || !isSameMode || !d.UsesBucket() || d.IsBlocked() {
				return false
			}
			if d.Limit.Kind.CountsPermits() {
				return d.Quota.Count >= a.quota.Count
			}
			// After a reload or the end of an override, the limiter may keep it or take it again.
			present := m.FindQuota(d.Limit, a.Bucket.ID.Label, a.plan, m.Now)
			if present != a.quota || a.plan != d.plan && present == d.Quota {
				d.Bucket.Uncertainty = Unbounded
			}
			return isSameQuota(present, d.Quota)
		}
		isSameBucket := func(other *Acquisition) bool { return other != a && other.Bucket.ID == a.Bucket.ID }
		if slices.ContainsFunc(keep, matches) && !slices.ContainsFunc(kept, isSameBucket) {
			kept = append(kept, a)
		} else {
			m.Refund(a)
		}
		// The reads of a body from one window may count as one amount, or as several.
		if b := m.Buckets[a.Bucket.ID]; (b.ID.Limit.Kind != TokenBucket || a.IsApproximate) && slices.ContainsFunc(outer.Body, isSameBucket) {
			b.Uncertainty = Unbounded
		}
	}
	outer.Admission, outer.Body = nil, nil
	return kept
}
