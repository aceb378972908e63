package admission

import (
	"context"
	"errors"
	"slices"

	"github.com/grpclimit/grpclimit/internal/plan"
)

var errCallFinished = errors.New("the call has finished; call Reserve before the handler returns")

// record moves what an admitted attempt holds to its call. It fails if the call has
// ended meanwhile, and could not return that.
func (x *execution) record(a *attempt) error {
	if x.call == nil {
		switch {
		case x.keepsCall || a.method.IsChargeable:
			x.call = x.newCall()
			x.call.succeedOuter()
		case a.method.NeedsCall:
			x.call = x.newPooledCall()
		default:
			a.holdsTokens = false
			return nil
		}
	}
	if x.op == customCharge {
		defer x.shareCharge(a) // once the call is unlocked
	}
	c := x.call
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isPooled {
		c.keys = appendKeys(c.keys, a.checks)
		for i := 0; i < len(x.caller.keys) && x.op.kind == admission; i++ {
			c.keys = appendKey(c.keys, x.caller.keys[i])
		}
		if x.caller.req == nil && c.req != nil { // the request has arrived meanwhile
			c.dropKeysOfRequest()
		}
	}
	switch x.op.kind {
	case admission, preflight:
		if c.hasEnded() {
			return context.Canceled
		}
		x.recordAdmission(a)
	case reservation:
		if x.reservationOwner.isFinished.Load() { // cleanUp cancels the reservation
			if slices.ContainsFunc(a.checks, func(c limitCheck) bool { return !c.rule.Shadow }) {
				return errCallFinished
			}
			return nil
		}
		x.recordReservation(a)
	case bodyTransfer:
		if c.IsReplaced() { // cleanUp refunds the bytes, which the inner entry point counts
			return nil
		}
		for _, taken := range a.appendAcquisitions(make([]acquisition, 0, 2)) {
			c.body = appendRead(c.body, taken)
		}
	case charge:
		x.recordCharge(a)
	case transfer:
		x.recordShadowRefusals(a)
	}
	a.holdsTokens = false
	return nil
}

// The functions below need the call's lock.

func (x *execution) recordAdmission(a *attempt) {
	call := x.call
	call.expectsResponse = x.op.ifStreaming != nil
	call.holdsAdaptivePermit.Store(a.hasAdaptive && !x.isStream)
	for i := range a.permits {
		if p := &a.permits[i]; p.Held {
			call.held.permits = append(call.held.permits, *p)
			p.Held = false
		}
	}
	for i := range a.checks {
		c := &a.checks[i]
		// No second entry point can find a pooled call, so its tokens are never refunded.
		if !call.isPooled || c.rule.Measure == plan.Permits {
			call.held.buckets = a.appendAcquisition(call.held.buckets, c)
		}
		if call.isPooled {
			continue
		}
		isShadowRefused := a.isShort(c)
		if isShadowRefused {
			call.usageOf(x.usageKeyOf(c)).isShadowRefused = true
		}
		if c.cost == oneRemaining && c.rule.Varies {
			call.usageOf(x.usageKeyOf(c)).admittedUnder = c.quota.Stored
		}
		if r := a.requestOf(c); r != nil && c.reservation == notReserved {
			call.remaining.lower(newRemaining(c, r.Balance, r.FullIn))
		} else if reused := x.findReused(c); reused != nil {
			call.remaining.lower(newRemaining(c, reused.balance, reused.fullIn))
		}
		if c.reservation != notReserved && !c.quota.Unlimited() {
			x.inheritRemaining(a, c)
		}
		if x.limiter.isObserved && c.cost != noDebt {
			call.reported = append(call.reported, reportedCheck{c.rule.Identity, c.key, isShadowRefused})
		}
	}
	if x.carried != nil {
		call.held.buckets, x.carried.reused = append(call.held.buckets, x.carried.reused...), nil
		call.reported = append(call.reported, x.carried.reported...)
		if call.isHTTP {
			call.earlierReads = slices.Clone(x.carried.body)
		}
		call.body, x.carried.body = append(call.body, x.carried.body...), nil
	}
}

// inheritRemaining is for a budget in which the call had tokens reserved before its admission.
func (x *execution) inheritRemaining(a *attempt, c *limitCheck) {
	key := x.usageKeyOf(c)
	if r := a.requestOf(c); r != nil {
		x.call.setRemaining(key, newRemaining(c, r.Balance, r.FullIn))
		return
	}
	for usage := range x.call.usagesIn(key) {
		if usage.remaining.Quota != nil {
			x.call.usageOf(key).remaining = usage.remaining
			return
		}
	}
}

// recordShadowRefusals is for a message, at which a spent budget would have ended the stream.
func (x *execution) recordShadowRefusals(a *attempt) {
	for i := range a.checks {
		if c := &a.checks[i]; c.cost == oneRemaining && a.isShort(c) {
			x.call.usageOf(x.usageKeyOf(c)).isShadowRefused = true
		}
	}
}

func (x *execution) recordReservation(a *attempt) {
	for i := range a.checks {
		c := &a.checks[i]
		usage := x.reservationOwner.usageOf(x.usageKeyOf(c))
		if a.isShort(c) {
			usage.isShadowRefused = true
		}
		for _, taken := range a.appendAcquisition(make([]acquisition, 0, 1), c) {
			usage.reservations = append(usage.reservations, reservedTokens{taken, x.reservationID})
			usage.reserved += taken.amount
			x.call.setRemaining(usage.usageKey, newRemaining(c, taken.balance, taken.fullIn))
		}
	}
}

func (x *execution) recordCharge(a *attempt) {
	for i := range a.checks {
		c := &a.checks[i]
		if r := a.requestOf(c); r != nil && c.countsHandlerWork() && !c.quota.Blocks() && !c.rule.Shadow {
			x.call.setRemaining(x.usageKeyOf(c), newRemaining(c, r.Balance, r.FullIn))
		}
	}
}
