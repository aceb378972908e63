// Package admission decides every operation of every call, by one sequence:
//
//  1. Compute costs: find the caller's keys and quotas, and what each limit is to be asked.
//  2. Try: acquire all of that, or nothing.
//  3. If something is short, wait where the limits allow it, and start again.
//  4. Report to the observers.
//  5. Record in the [Call] what was acquired.
//
// It knows no transport, and nothing of whether it serves a server or a client.
package admission

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
)

// execution is one operation on its way through the sequence. It stays on the stack.
type execution struct {
	limiter *Limiter
	op      *operation
	// ctx ends the operation's waits.
	ctx    context.Context
	caller caller
	// call is nil for an admission until it has something to record.
	call *Call
	// message is what messageSize measures. limitName and amount are those of givenAmount.
	message   any
	limitName string
	amount    float64
	// skippedLimits has the identities of limits that are not to count the operation.
	skippedLimits []uint64
	// reservationID tells the reservations of one call of Reserve from others. They last
	// until the end of reservationOwner, which is call or one that it has replaced.
	reservationID    uint64
	reservationOwner *Call
	// needsRecord is set if the call has something to keep of the operation, and keepsCall if an
	// admission is to return a Call in any case. isStream says that the call's duration is no latency.
	needsRecord, keepsCall, isStream bool
	// isHTTP is set if HTTP middleware makes the admission. It becomes Call.isHTTP.
	isHTTP bool
	rules  ruleSelection

	// isRetry is set after the first attempt, and for the charge that follows a failed one.
	isRetry bool
	// carried is what the call holds as an attempt begins, or nil.
	carried *carried
	// within is Options.Within.
	within *Call
	// waiting is nil until the operation has joined a queue.
	waiting *waitState
}

// attempt is one pass through the sequence, under one plan. Its slices have
// the capacity for all of the method's limits.
type attempt struct {
	plan     *plan.Plan
	method   *plan.Method
	checks   []limitCheck
	requests []store.BucketRequest
	permits  []concurrency.Permit
	attemptState
}

// attemptState is the part of an attempt that starts from zero each time.
type attemptState struct {
	// needsReport is set if report has anything to do even for an operation that is admitted.
	needsReport bool
	// rejection is the worst among the enforced limits.
	rejection rejection
	// takesAhead is set if a request may be granted before its tokens are due.
	takesAhead bool
	// holdsTokens is set from the store's grant until the tokens are recorded or refunded.
	holdsTokens bool
	// startedAt is when the adaptive limits, if there are any, were asked.
	hasAdaptive bool
	startedAt   time.Duration
	// storeLatency is not zero if a shared store has been asked.
	storeLatency time.Duration
}

// restart empties a for another attempt, under p.
func (a *attempt) restart(p *plan.Plan, method string) {
	clear(a.checks)
	clear(a.requests)
	clear(a.permits)
	a.checks = a.checks[:0]
	a.requests = a.requests[:0]
	a.permits = a.permits[:0]
	a.plan, a.method, a.attemptState = p, p.FindMethod(method), attemptState{}
	a.grow()
}

// grow gives the empty slices of a the capacity that its method needs.
func (a *attempt) grow() {
	if count := len(a.method.Rules); cap(a.checks) < count {
		a.checks, a.requests = make([]limitCheck, 0, count), make([]store.BucketRequest, 0, count)
	}
	if count := a.method.LocalPermitCount; cap(a.permits) < count {
		a.permits = make([]concurrency.Permit, 0, count)
	}
}

// limitCheck is one limit's part in an attempt.
type limitCheck struct {
	// These are written as the costs are computed.
	rule         *plan.Rule
	key          key.Key
	isKeyMissing bool
	cost         cost
	rejection    rejection
	reservation  reservationState
	// These number its request and its permit from 1. It has either, or neither.
	requestNumber, permitNumber int16
	// quota is in force. baseQuota is what would be without overrides, and override may be nil.
	quota, baseQuota *plan.Quota
	override         *plan.Override
	// amount is the tokens that cost stands for, and tokensAhead is what earlier waiters are to take first.
	amount, tokensAhead float64
	// reserved is the tokens of its reservation.
	reserved float64

	// These are written only if the attempt has failed.
	shortage shortage
}

// rejection says that an operation cannot pass under the quota in force, whatever its bucket holds.
type rejection uint8

const (
	notRejected rejection = iota
	// rejectedForNow is under an override that ends.
	rejectedForNow
	rejectedForever
)

// requestOf returns nil if the check has no bucket.
func (a *attempt) requestOf(c *limitCheck) *store.BucketRequest {
	if c.requestNumber == 0 {
		return nil
	}
	return &a.requests[c.requestNumber-1]
}

// permitOf needs a check that has one.
func (a *attempt) permitOf(c *limitCheck) *concurrency.Permit { return &a.permits[c.permitNumber-1] }

// isShort reports whether the check's limit did not admit the operation, or in shadow would not have.
func (a *attempt) isShort(c *limitCheck) bool {
	switch {
	case c.rejection != notRejected:
		return true
	case c.requestNumber != 0:
		return a.requests[c.requestNumber-1].Refused
	}
	return c.permitNumber != 0 && a.permitOf(c).Unavailable
}

// run is the sequence. It returns once the operation is admitted or has failed, after which
// it holds nothing. The error is ErrRefused, the context's, store.ErrUnavailable, or why a
// message could not be measured.
func (x *execution) run() (Refusal, error) {
	p := x.limiter.Plan()
	return x.runUnder(p, p.FindMethod(x.caller.method))
}

// runUnder is run for an operation whose limits have just been found.
func (x *execution) runUnder(p *plan.Plan, method *plan.Method) (Refusal, error) {
	var a attempt
	a.plan, a.method = p, method
	// The usual numbers of limits fit in arrays on the stack, of which a smaller one is quicker to clear.
	switch count := len(a.method.Rules); {
	case count <= 1:
		a.checks, a.requests = make([]limitCheck, 0, 1), make([]store.BucketRequest, 0, 1)
	case count <= 2:
		a.checks, a.requests = make([]limitCheck, 0, 2), make([]store.BucketRequest, 0, 2)
	case count <= 4:
		a.checks, a.requests = make([]limitCheck, 0, 4), make([]store.BucketRequest, 0, 4)
	case count <= 6:
		a.checks, a.requests = make([]limitCheck, 0, 6), make([]store.BucketRequest, 0, 6)
	default:
		a.grow()
	}
	if a.method.LocalPermitCount > 0 {
		a.permits = make([]concurrency.Permit, 0, 3)
		a.grow()
	}
	if x.carried != nil {
		return x.runWithCarried(&a)
	}
	admitted, err := x.try(&a)
	if admitted && !a.needsReport && !x.needsRecord {
		return Refusal{}, nil
	}
	return x.complete(&a, admitted, err)
}

// runWithCarried spares other operations a deferred call: they hold nothing that a panic
// in their first attempt could leak.
func (x *execution) runWithCarried(a *attempt) (Refusal, error) {
	defer x.cleanUp(a)
	admitted, err := x.try(a)
	return x.complete(a, admitted, err)
}

// complete follows the first attempt. It waits and retries until there is a result, and
// then reports and records that.
func (x *execution) complete(a *attempt, admitted bool, err error) (refusal Refusal, _ error) {
	defer x.cleanUp(a)
	for {
		x.reportStoreLatency(a)
		if !admitted && err == nil {
			x.measureShortages(a)
		}
		if x.waiting != nil {
			x.finishRetry(a)
		}
		if admitted {
			x.report(a, nil)
			return Refusal{}, x.record(a)
		}
		// The limits of reused buckets have yet to be asked, so the next attempt follows at once.
		reusedBuckets := x.carried != nil && slices.ContainsFunc(x.carried.reused, func(held acquisition) bool { return !held.quota.Shadow })
		x.rollBack(a)
		if err == nil && !reusedBuckets {
			refusal, err = x.waitOrRefuse(a)
		}
		if err != nil {
			return x.fail(a, refusal, err)
		}
		x.isRetry, x.caller.keys = true, appendKeys(slices.Clip(x.caller.keys), a.checks)
		a.restart(x.limiter.plan.Load(), x.caller.method)
		admitted, err = x.try(a)
	}
}

// cleanUp returns all that the operation holds and has not recorded, also after a panic in
// one of the user's functions.
func (x *execution) cleanUp(a *attempt) {
	x.rollBack(a)
	if x.carried != nil {
		x.undoCarried()
	}
	if x.waiting != nil {
		x.stopWaiting()
	}
}

// fail reports an operation that has ended with err. A message that was read is first charged, while
// it still has its position in any queue, so that the next waiter sees the debt.
func (x *execution) fail(a *attempt, refusal Refusal, err error) (Refusal, error) {
	isRefused, op := errors.Is(err, ErrRefused), x.op.ifCancelled
	if isRefused {
		op = x.op.ifRefused
	}
	isCharged := op != nil && a.method.Counts(op.measures)
	if isCharged {
		var follow execution
		follow.begin(x.call, op)
		follow.message, follow.isRetry = x.message, true
		_, _ = follow.run() // if the store is out, the next operation reports that
	}
	x.report(a, err)
	if isCharged && isRefused {
		refusal.Delay = x.measureDelayAgain(a, refusal.Delay)
	}
	return refusal, err
}
