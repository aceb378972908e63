package admission

import (
	"context"
	"iter"
	"slices"

	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
)

// usageKey names a bucket. limit is the Identity of its limit.
type usageKey struct {
	limit uint64
	key   store.Key
}

func (x *execution) usageKeyOf(c *limitCheck) usageKey {
	return usageKey{c.rule.Identity, x.storeKeyOf(c)}
}

// limitUsage is what a call has reserved and been charged in one bucket, since its admission.
type limitUsage struct {
	usageKey
	// isShadowRefused is set if the limit would have refused the call, and so seen none of its charges.
	isShadowRefused bool
	// admittedUnder is set if the quota varies, and the one at the admission had a bucket.
	admittedUnder *store.Limit
	// reservations is oldest first, and reserved is their sum.
	reservations []reservedTokens
	reserved     float64
	// remaining is as of the store's last reply. It includes what the call has only reserved.
	remaining Remaining
}

// reservedTokens is what is left of one reservation, as its amount.
type reservedTokens struct {
	acquisition
	reservationID uint64
}

// reservationState is what a call has reserved in the bucket of a check.
type reservationState uint8

const (
	notReserved reservationState = iota
	// reservedUnderOtherQuota was granted at an outer entry point, which saw another tier.
	reservedUnderOtherQuota
	reservedUnderSameQuota
)

// findReservations is for the checks that need a token to be left, which a reservation stands for.
func (x *execution) findReservations(a *attempt) {
	for i := range a.checks {
		c := &a.checks[i]
		if x.op.kind == reservation && c.rule.Shadow && x.isShadowRefused(c) { // it would not have seen this reservation
			c.amount = 0
		}
		if c.cost != oneRemaining {
			continue
		}
		c.reservation, c.reserved = x.findReservation(c)
		if c.reservation != notReserved && !x.op.kind.startsCall() { // a running call keeps it through a change of tier
			c.reservation = reservedUnderSameQuota
		}
		x.needsRecord = x.needsRecord || c.rule.Shadow && x.call != nil // for recordShadowRefusals
	}
}

// findReservation reports what the operation's call has reserved in the check's bucket, and how many tokens.
func (x *execution) findReservation(c *limitCheck) (state reservationState, tokens float64) {
	call := x.call
	if call == nil && x.carried != nil {
		call = x.carried.outer
	}
	if call == nil {
		return notReserved, 0
	}
	call.mu.Lock()
	defer call.mu.Unlock()
	for usage := range call.usagesIn(x.usageKeyOf(c)) {
		if tokens += usage.reserved; len(usage.reservations) > 0 {
			state = max(state, reservedUnderOtherQuota)
			if usage.reservations[len(usage.reservations)-1].hasQuotaOf(c) {
				state = reservedUnderSameQuota
			}
		}
	}
	return state, tokens
}

func (x *execution) isShadowRefused(c *limitCheck) bool {
	x.call.mu.Lock()
	defer x.call.mu.Unlock()
	return x.call.isShadowRefused(x.usageKeyOf(c))
}

// findAdmittedUnder returns what has become of the limit that the call was admitted under in the check's bucket, or nil.
func (x *execution) findAdmittedUnder(c *limitCheck) *store.Limit {
	x.call.mu.Lock()
	defer x.call.mu.Unlock()
	if stored := x.call.usageOf(x.usageKeyOf(c)).admittedUnder; stored != nil {
		return stored.Current()
	}
	return nil
}

// deductFromCharge lowers the amounts of a charge by what the call's reservations cover, and
// commits that. A limit in shadow is not charged for the work of a call that it would have refused.
func (x *execution) deductFromCharge(a *attempt) {
	var commits []store.BucketRequest
	x.call.mu.Lock()
	for i := range a.checks {
		c := &a.checks[i]
		own := x.call.usageOf(x.usageKeyOf(c))
		if c.rule.Shadow && c.countsHandlerWork() && x.call.isShadowRefused(own.usageKey) {
			c.amount = 0
		}
		for usage := range x.call.usagesIn(own.usageKey) {
			var drawn float64
			commits, drawn = usage.draw(c.amount, commits)
			c.amount, own.remaining = c.amount-drawn, own.remaining.add(-drawn)
			if usage != own { // a later pass starts from the outer call's remaining tokens
				usage.remaining = usage.remaining.add(-drawn)
			}
		}
	}
	x.call.mu.Unlock()
	// The store is asked only for what is left.
	requestCount := 0
	for i := range a.checks {
		c := &a.checks[i]
		r := a.requestOf(c)
		if c.requestNumber = 0; r != nil && c.amount > 0 {
			r.Cost = c.amount
			a.requests[requestCount] = *r
			requestCount++
			c.requestNumber = int16(requestCount)
		}
	}
	a.requests = a.requests[:requestCount]
	if commits != nil {
		_, _ = x.limiter.store.Apply(context.Background(), store.Commit, commits) // the tokens are spent in any case
	}
}

// countsHandlerWork reports whether the check of a charge is for the handler's budget or response,
// and not for a message that was read and not admitted.
func (c *limitCheck) countsHandlerWork() bool {
	return c.rule.Measure != plan.Messages && c.rule.Measure != plan.Bytes
}

// cancelReservations cancels the selected ones among those that were made with the context of c.
func (c *Call) cancelReservations(isSelected func(reservedTokens) bool) {
	var cancelled []acquisition
	c.mu.Lock()
	for _, usage := range c.usage {
		for _, r := range usage.reservations {
			if isSelected(r) {
				cancelled, usage.reserved = append(cancelled, r.acquisition), usage.reserved-r.amount
			}
		}
		usage.reservations = slices.DeleteFunc(usage.reservations, isSelected)
	}
	c.mu.Unlock()
	c.limiter.refund(store.Cancel, cancelled)
}

// The functions below need the call's lock.

// usageOf adds the usage if there is none.
func (c *Call) usageOf(key usageKey) *limitUsage {
	for _, usage := range c.usage {
		if usage.usageKey == key {
			return usage
		}
	}
	c.usage = append(c.usage, &limitUsage{usageKey: key})
	return c.usage[len(c.usage)-1]
}

// usagesIn yields the usage of one bucket by c, and then by each call that it has replaced.
func (c *Call) usagesIn(key usageKey) iter.Seq[*limitUsage] {
	return func(yield func(*limitUsage) bool) {
		for call := c; call != nil; call = call.outer {
			for _, usage := range call.usage {
				if usage.usageKey == key && !yield(usage) {
					return
				}
			}
		}
	}
}

func (c *Call) isShadowRefused(key usageKey) bool {
	for usage := range c.usagesIn(key) {
		if usage.isShadowRefused {
			return true
		}
	}
	return false
}

// setRemaining is given the balance of a bucket, from which the call's reservations have been taken.
func (c *Call) setRemaining(key usageKey, remaining Remaining) {
	for usage := range c.usagesIn(key) {
		remaining = remaining.add(usage.reserved)
	}
	c.usageOf(key).remaining = remaining
}

// draw takes up to amount tokens from the reservations, oldest first, and appends the requests that commit them.
func (u *limitUsage) draw(amount float64, commits []store.BucketRequest) (_ []store.BucketRequest, drawn float64) {
	for drawn < amount && len(u.reservations) > 0 {
		oldest := &u.reservations[0]
		commit := oldest.newRequest(nil)
		commit.Cost = min(amount-drawn, oldest.amount)
		commits, drawn = append(commits, commit), drawn+commit.Cost
		if oldest.amount -= commit.Cost; oldest.amount == 0 {
			u.reservations = u.reservations[1:]
		}
	}
	u.reserved -= drawn
	return commits, drawn
}
