package admission

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/spelling"
)

// Charge takes amount tokens from each CUSTOM limit of that name on the call, in
// every limiter that admitted it. What the call has reserved goes first.
func Charge(ctx context.Context, limitName string, amount int) error {
	if amount < 0 {
		return fmt.Errorf("Charge(%q, %d): the amount must not be negative", limitName, amount)
	}
	calls, err := findCovered(ctx, limitName, make([]coveredCall, 0, 2))
	for _, c := range calls {
		var x execution
		x.begin(c.call, customCharge)
		x.limitName, x.amount, x.skippedLimits = limitName, float64(amount), c.skippedLimits
		_, failure := x.run()
		err = cmp.Or(err, failure)
	}
	return err
}

var lastReservationID atomic.Uint64

// Reserve takes amount tokens from each CUSTOM limit that [Charge] would, or from none.
// Its results are those of [Limiter.Admit], and with an error the call's method.
func Reserve(ctx context.Context, limitName string, amount int) (method string, refusal Refusal, err error) {
	if amount < 0 {
		return "", refusal, fmt.Errorf("Reserve(%q, %d): the amount must not be negative", limitName, amount)
	}
	calls, err := findCovered(ctx, limitName, make([]coveredCall, 0, 2))
	if err != nil || amount == 0 {
		return "", refusal, err
	}
	id, reservedCount := lastReservationID.Add(1), 0
	defer func() {
		if reservedCount < len(calls) { // one has failed, or panicked
			for _, c := range calls[:reservedCount] {
				c.owner.cancelReservations(func(r reservedTokens) bool { return r.reservationID == id })
			}
		}
	}()
	for _, c := range calls {
		var x execution
		x.begin(c.call, customReservation)
		x.ctx, x.limitName, x.amount, x.skippedLimits = ctx, limitName, float64(amount), c.skippedLimits
		x.reservationID, x.reservationOwner = id, c.owner
		if c.call != c.owner { // its context may have ended with its handler
			x.caller.ctx = context.WithoutCancel(c.call)
		}
		if err = ctx.Err(); err == nil {
			refusal, err = x.run()
		}
		if err == errCallFinished { //nolint:errorlint // It is never wrapped.
			err = fmt.Errorf("Reserve(%q, %d): %w", limitName, amount, err)
		}
		if err != nil {
			return c.call.method, refusal, err
		}
		reservedCount++
	}
	return "", refusal, nil
}

// coveredCall is a call that a CUSTOM limit covers. owner is the one in the context. Middleware
// between two entry points has the outer one's, but the keys and the tier are those of the inner one.
type coveredCall struct {
	call, owner *Call
	// skippedLimits has the identities of the limits that a job within the call is charged instead.
	skippedLimits []uint64
}

// findCovered appends to calls those in ctx that a CUSTOM limit of that name covers, the innermost first.
func findCovered(ctx context.Context, limitName string, calls []coveredCall) ([]coveredCall, error) {
	isKnown := false
	for owner := range callsIn(ctx) {
		if owner.isReplacedIn(ctx) {
			continue
		}
		c := owner.findLatest()
		method := c.limiter.FindMethod(c.method)
		isKnown = isKnown || slices.Contains(method.Lifted, limitName) // switching a limit off must break no handler
		skipped := listLimitsOfJobs(ctx, owner)
		isCharged := func(rule plan.Rule) bool { return rule.IsBudget(limitName) && !slices.Contains(skipped, rule.Identity) }
		if slices.ContainsFunc(method.Rules, isCharged) && !slices.ContainsFunc(calls, func(inner coveredCall) bool { return inner.call == c }) {
			calls = append(calls, coveredCall{c, owner, skipped})
		}
	}
	if !isKnown && len(calls) == 0 {
		return nil, newNotCoveredError(ctx, limitName)
	}
	return calls, nil
}

// listLimitsOfJobs returns the identities of the limits on the jobs in ctx that the same limiter has admitted
// within owner. The parts of one call count only where their keys differ, so none stands in for another.
func listLimitsOfJobs(ctx context.Context, owner *Call) (identities []uint64) {
	for owner.isWithin {
		owner = owner.outer
	}
	for job := range callsIn(ctx) {
		if job == owner {
			break
		}
		if job.limiter == owner.limiter && !job.isWithin && !job.isReplacedIn(ctx) {
			for _, rule := range job.limiter.FindMethod(job.findLatest().method).Rules {
				identities = append(identities, rule.Identity)
			}
		}
	}
	return identities
}

func newNotCoveredError(ctx context.Context, limitName string) error {
	var names []string
	for c := range callsIn(ctx) {
		for _, rule := range c.limiter.FindMethod(c.findLatest().method).Rules {
			if rule.Measure == plan.Custom {
				names = append(names, rule.Name)
			}
		}
	}
	if names == nil {
		return fmt.Errorf("no CUSTOM limit named %q covers this call: pass the handler's context, and give the limit unit: CUSTOM", limitName)
	}
	return fmt.Errorf("no CUSTOM limit named %q covers this call%s", limitName, spelling.Suggest(limitName, slices.Values(names)))
}
