package admission

import (
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/queue"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

const (
	// roundingGrace lets a waiter start that was due at the very end of its max_wait,
	// although rounding has made it a little later.
	roundingGrace = time.Millisecond
	// pollsPerEstimate is how many times a waiter tries within a delay that is only an estimate.
	pollsPerEstimate = 5
	// minPollInterval ends the polls, which would otherwise get ever closer to the end of the delay.
	minPollInterval = 10 * time.Millisecond
)

// waitState is what an operation keeps from its first wait until it ends.
type waitState struct {
	queue.Waiter
	// arrivedAt is when it first waited. since is later by the length of its unbounded waits as a message.
	arrivedAt, since time.Time
	// bucket is the one whose queue it last joined.
	bucket uint64
	// delayedBy has the identities of the limits that it has waited for.
	delayedBy []uint64
	// client is not zero if it counts towards MaxWaiters.
	client uint64
	// permitWaiter is that of its last wait for a permit, until it has tried again.
	permitWaiter *concurrency.Waiter
	// earmarks are for the permits that it was given and has returned, to wait for another.
	earmarks []concurrency.Earmark
}

// waiter works on a nil state.
func (w *waitState) waiter() *queue.Waiter {
	if w == nil {
		return nil
	}
	return &w.Waiter
}

// findStart returns the time from which max_wait counts. It works on a nil state.
func (w *waitState) findStart() time.Time {
	if w == nil {
		return time.Now()
	}
	return w.since
}

// findArrival returns when the operation first waited, or now if w is nil.
func (w *waitState) findArrival(now time.Time) time.Time {
	if w == nil {
		return now
	}
	return w.arrivedAt
}

// wasDelayedBy works on a nil state.
func (w *waitState) wasDelayedBy(c *limitCheck) bool {
	return w != nil && slices.Contains(w.delayedBy, c.rule.Identity)
}

func (w *waitState) recordDelay(c *limitCheck) {
	if !w.wasDelayedBy(c) {
		w.delayedBy = append(w.delayedBy, c.rule.Identity)
	}
}

// waitLimitOf returns how long the operation may wait for a limit. A spent CUSTOM
// budget ends a stream, as it would refuse a call.
func (x *execution) waitLimitOf(c *limitCheck) resolver.WaitLimit {
	switch {
	case x.op.kind == preflight:
		return resolver.WaitLimit{}
	case x.waitsAsMessage(c):
		return c.rule.ForMessage
	}
	return c.rule.ForCall
}

func (x *execution) waitsAsMessage(c *limitCheck) bool {
	return c.rule.Measure != plan.Custom && (x.op.kind != admission || c.cost.isDebtCheck())
}

// waitOrRefuse follows an attempt that found something short, and holds nothing. It returns nil after
// a wait. Otherwise its error is ErrRefused if the operation may not wait that long, or the context's.
func (x *execution) waitOrRefuse(a *attempt) (Refusal, error) {
	mayWait := x.waiting != nil
	for i := range a.checks {
		if c := &a.checks[i]; c.shortage.isShort {
			mayWait = mayWait || x.waitLimitOf(c).WithDeadline > 0 || c.rule.Adaptive != nil
		}
	}
	if mayWait && a.rejection == notRejected {
		if retries, err := x.waitIfAllowed(a); retries || err != nil {
			return Refusal{}, err
		}
	}
	if mayWait {
		x.markPermitsThatFitWait(a)
	}
	return x.newRefusal(a), ErrRefused
}

// markPermitsThatFitWait marks the permits that the operation could have waited for, if another limit refuses it.
func (x *execution) markPermitsThatFitWait(a *attempt) {
	fitsWait := func(c *limitCheck) bool {
		return c.permitNumber != 0 && x.computeRemainingWait(a, c, x.waiting.findStart()) > 0
	}
	isRefusedByOther := false
	for i := range a.checks {
		isRefusedByOther = isRefusedByOther || a.checks[i].shortage.refuses() && !fitsWait(&a.checks[i])
	}
	for i := 0; i < len(a.checks) && isRefusedByOther; i++ {
		if c := &a.checks[i]; c.shortage.refuses() {
			c.shortage.fitsWait = fitsWait(c)
		}
	}
}

// waitIfAllowed waits for the slowest bucket, or else for a permit, if the operation may wait for
// all that is short. It reports whether to try again. If not, and without an error, it is refused.
func (x *execution) waitIfAllowed(a *attempt) (retries bool, err error) {
	since := x.waiting.findStart()
	slowest := a.findSlowestBucket()
	if slowest != nil && x.waiting == nil {
		x.predictShortages(a, slowest)
		slowest = a.findSlowestBucket()
	}
	allFit := true
	for i := range a.checks {
		// The queue decides on the slowest.
		if c := &a.checks[i]; c.shortage.isShort && c.requestNumber != 0 && c != slowest {
			_, c.shortage.fitsWait = c.shortage.scheduleRetry(x.computeRemainingWait(a, c, since))
			allFit = allFit && c.shortage.fitsWait
		}
	}
	switch {
	case allFit && slowest != nil:
		return x.waitForTokens(a, slowest, since)
	case allFit:
		return x.waitForPermit(a, since)
	case slowest != nil:
		_, slowest.shortage.fitsWait = slowest.shortage.scheduleRetry(x.computeRemainingWait(a, slowest, since))
	}
	return false, nil
}

// scheduleRetry returns when a waiter should try again, and whether that is within remainingWait.
func (s *shortage) scheduleRetry(remainingWait time.Duration) (retryIn time.Duration, fits bool) {
	if s.isEstimate && remainingWait > 0 && s.delay != Never {
		return min(max(s.delay/pollsPerEstimate, minPollInterval), s.delay, remainingWait), true
	}
	return s.delay, s.delay <= remainingWait && s.delay != Never
}

// findSlowestBucket returns the check whose bucket's queue the operation is to join, or nil
// if it is to wait for a permit. A call waits for a debt only once nothing else
// is short: that wait may have no end, and must not turn another limit's refusal into one.
func (a *attempt) findSlowestBucket() (slowest *limitCheck) {
	isBeyondDebt := slices.ContainsFunc(a.checks, func(c limitCheck) bool { return c.shortage.isShort && !c.cost.isDebtCheck() })
	for i := range a.checks {
		c := &a.checks[i]
		isCandidate := c.shortage.isShort && c.requestNumber != 0 && (!c.cost.isDebtCheck() || !isBeyondDebt)
		if isCandidate && (slowest == nil || c.shortage.delay > slowest.shortage.delay) {
			slowest = c
		}
	}
	return slowest
}

// predictShortages lengthens a new waiter's other delays by what those in the queue of
// slowest are yet to take from the same buckets. Otherwise a client's own limit would
// not keep it from filling the queue of a global limit.
func (x *execution) predictShortages(a *attempt, slowest *limitCheck) {
	if slowest.rule.Measure == plan.Permits { // its delay is no estimate of when the waiters start
		return
	}
	queueBucket := a.requestOf(slowest).Hash()
	for i := range a.checks {
		c := &a.checks[i]
		r := a.requestOf(c)
		if r == nil || c == slowest || c.rule.Shadow || c.cost.isDebtCheck() {
			continue
		}
		if c.rule.Measure == plan.Custom && x.limiter.store.Reserved(r.Hash()) > 0 { // its balance may yet rise
			continue
		}
		if pending := x.limiter.queues.CountPending(queueBucket, r.Hash()); pending > 0 {
			if delay := a.predictDelay(*c, pending); delay > max(slowest.shortage.delay, c.shortage.delay) {
				c.shortage = shortage{isShort: true, delay: delay}
			}
		}
	}
}

// predictDelay returns the least time in which the bucket of c can serve it after pending more tokens.
func (a *attempt) predictDelay(c limitCheck, pending float64) time.Duration {
	r := *a.requestOf(&c)
	switch r.Limit.Kind {
	case meter.SlidingWindow: // only the store knows when its present usage expires
		r.Balance, r.FullIn = float64(r.Limit.Burst), 0
	case meter.CalendarWindow: // one that is unused ends at its boundary too
		now := time.Now().UnixNano()
		r.FullIn = time.Duration(r.Limit.Calendar.Around(now).End - now)
	}
	forecast := r.Forecast()
	c.tokensAhead += pending
	return a.forecastDelay(&c, forecast.AvailableAt(pending+r.Need), 0)
}

// computeRemainingWait returns how much longer an operation that arrived at since may wait
// for a check. A waiter may wait for any limit as long as for those that have delayed
// it, so that it is not refused at the last moment. But a message that was paced without
// a bound must not wait out a budget too.
func (x *execution) computeRemainingWait(a *attempt, c *limitCheck, since time.Time) time.Duration {
	maxWait := x.waitLimitOf(c).From(x.ctx, since)
	for i := range a.checks {
		other := &a.checks[i]
		if !x.waiting.wasDelayedBy(other) || other.rule.Shadow {
			continue
		}
		limit := x.waitLimitOf(other)
		waitsAsCall := x.op.kind.startsCall() && !x.waitsAsMessage(other)
		if waitsAsCall || limit.WithDeadline != resolver.Forever {
			maxWait = max(maxWait, limit.From(x.ctx, since))
		}
	}
	if deadline, ok := x.ctx.Deadline(); ok && c.rule.HalvesTimeout {
		arrivedAt := x.waiting.findArrival(since)
		maxWait = min(maxWait, arrivedAt.Add(deadline.Sub(arrivedAt)/2).Sub(since))
	}
	if x.waiting == nil {
		return maxWait
	}
	remaining := maxWait - time.Since(since)
	if c.requestNumber != 0 && remaining < resolver.Forever/2 {
		remaining += roundingGrace + x.limiter.queues.LookaheadOf(&x.waiting.Waiter)
	}
	return remaining
}

// findShortPermit returns the first check that lacks its permit, or nil.
func (a *attempt) findShortPermit() *limitCheck {
	for i := range a.checks {
		if c := &a.checks[i]; c.shortage.isShort && c.permitNumber != 0 {
			return c
		}
	}
	return nil
}
