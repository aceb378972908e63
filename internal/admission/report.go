package admission

import (
	"errors"
	"log/slog"
	"time"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/store"
)

// missingKeysToWarn calls in a row that lack a key are an error in the set-up, not a
// few callers who have not signed in.
const missingKeysToWarn = 10

// reportedCheck is what observers have been told of a call's admission under one limit.
type reportedCheck struct {
	limit           uint64
	key             key.Key
	isShadowRefused bool
}

// report follows the last attempt of an operation, which has ended with err.
func (x *execution) report(a *attempt, err error) {
	for i := range a.checks {
		c := &a.checks[i]
		if x.op.kind == admission && c.affectsMissingKeyCount() {
			countMissingKey(c, a.method.Name)
		}
		if c.rule.Shares != nil || c.rule.Adaptive != nil {
			x.countByPriority(a, c, err)
		}
		if x.limiter.isObserved {
			x.reportCheck(a, c, err)
		}
	}
}

// reportStoreLatency follows every attempt.
func (x *execution) reportStoreLatency(a *attempt) {
	if a.storeLatency != 0 {
		x.limiter.emit(observation.Event{Outcome: observation.StoreAnswered, Method: a.method.Name, Wait: a.storeLatency})
	}
}

func (x *execution) countByPriority(a *attempt, c *limitCheck, err error) {
	switch r := a.requestOf(c); {
	case x.op.kind != admission:
	case a.isRefusal(c, err):
		c.rule.State.ShedCounts[x.findPriority(a)].Add(1)
	case err == nil && r != nil && c.rule.Shares != nil:
		c.rule.Shares.RecordUsage(x.findClient(a), r.Cost)
	}
}

// isRefusal reports whether the check's limit refused an operation that ended with err, or
// in shadow would have.
func (a *attempt) isRefusal(c *limitCheck, err error) bool {
	switch {
	case c.rule.Shadow:
		return a.isShort(c)
	case err == nil:
		return false
	case errors.Is(err, ErrRefused):
		return c.shortage.refuses()
	}
	return errors.Is(err, store.ErrUnavailable) && a.isShort(c)
}

// reportCheck tells observers what one limit did. It says nothing of an operation that another refused.
func (x *execution) reportCheck(a *attempt, c *limitCheck, err error) {
	l, r := x.limiter, a.requestOf(c)
	if r != nil && r.Fallback {
		l.emitFor(a, c, observation.StoreFallback, 0)
	}
	if x.op.kind == charge || c.cost == noDebt && err == nil && (c.rule.Shadow || !x.waiting.wasDelayedBy(c)) { // each message is reported when it comes
		return
	}
	isRefusal := a.isRefusal(c, err)
	var wait time.Duration
	switch {
	case isRefusal && c.shortage.isShort:
		wait = c.shortage.delay
	case isRefusal:
		wait = x.measureShortage(a, c).delay
	case x.waiting.wasDelayedBy(c) && !c.rule.Shadow:
		wait = max(time.Since(x.waiting.arrivedAt), 1)
	case r != nil && (c.rule.Shadow || x.waiting == nil):
		wait = r.Wait
	}
	isDelayed := wait > 0 && !c.rule.Shadow

	earlier := x.findReported(c)
	isRepeat := false // of what the outer entry point has reported
	switch {
	case earlier == nil:
	case isRefusal:
		isRepeat = c.rule.Shadow && earlier.isShadowRefused
	default:
		isRepeat = !isDelayed
	}
	if l.tracker != nil && (!isRepeat || earlier.key != c.key) && (isRefusal || c.rule.State.Refusals.IsTracking(c.key)) {
		call := observation.Call{Quota: c.quota.Quota, Tokens: max(c.amount, 1), Refused: isRefusal, OnlyHere: isRefusal && err == nil}
		l.tracker.Record(&c.rule.State.Refusals, c.key, call, l.Now())
	}
	if isRepeat {
		return
	}
	if c.isKeyMissing && x.op.kind == admission && (earlier == nil || earlier.key != c.key) {
		l.emitFor(a, c, observation.KeyMissing, wait)
	}
	switch {
	case isRefusal && c.rule.Shadow:
		l.emitFor(a, c, observation.ShadowRefused, wait)
	case isRefusal:
		l.emitFor(a, c, observation.Refused, wait)
	case err == nil && isDelayed:
		l.emitFor(a, c, observation.Delayed, wait)
	case err == nil:
		l.emitFor(a, c, observation.Admitted, wait)
	case isDelayed && !errors.Is(err, ErrRefused) && !errors.Is(err, store.ErrUnavailable):
		l.emitFor(a, c, observation.Abandoned, wait)
	}
}

// findReported returns what an outer entry point has reported under the check's limit, or nil.
func (x *execution) findReported(c *limitCheck) *reportedCheck {
	for i := 0; x.carried != nil && i < len(x.carried.reported); i++ {
		if earlier := &x.carried.reported[i]; earlier.limit == c.rule.Identity {
			return earlier
		}
	}
	return nil
}

func (l *Limiter) emitFor(a *attempt, c *limitCheck, outcome observation.Outcome, wait time.Duration) {
	c.rule.Tally.Add(outcome)
	if outcome == observation.Admitted && !l.reportsAdmitted {
		return
	}
	if wait == Never {
		wait = -1
	}
	l.emit(observation.Event{Outcome: outcome, Limit: c.rule.Name, Scope: c.rule.Scope, Method: a.method.Name, Key: c.key, Wait: wait})
}

func (l *Limiter) emit(event observation.Event) {
	for i := range l.config.Observers {
		if observer := &l.config.Observers[i]; event.Outcome != observation.Admitted || !observer.IgnoresAdmitted {
			observer.Observe(event)
		}
	}
}

// affectsMissingKeyCount is false for most calls, which so only read the count.
func (c *limitCheck) affectsMissingKeyCount() bool {
	return c.isKeyMissing || key.IsUnknown(c.key) || c.rule.MissingKeyCount.Load() != 0
}

// countMissingKey counts the calls in a row that were not told apart as the limit meant.
func countMissingKey(c *limitCheck, method string) {
	rule := c.rule
	if !c.isKeyMissing && !key.IsUnknown(c.key) {
		rule.MissingKeyCount.Store(0)
		return
	}
	warned := &rule.State.HasWarnedOfMissingKeys
	if warned.Load() || rule.MissingKeyCount.Add(1) < missingKeysToWarn || warned.Swap(true) {
		return
	}
	warning := "grpclimit: call after call has no IP address, so all share one bucket: set Key, or trust the proxy with ForwardedIP"
	if c.isKeyMissing {
		warning = "grpclimit: call after call lacks its limit's key, so callers may be sharing a bucket: check what reaches the limiter, and that it comes after authentication"
	}
	slog.Warn(warning, "limit", rule.Name, "key", rule.Key, "method", method, "counted_as", c.key.String())
}

// ReportServerWait runs wait, which is a client's for its server, and reports it.
func (l *Limiter) ReportServerWait(method string, wait func() error) error {
	start := time.Now()
	l.serverWaiterCount.Add(1)
	err := wait()
	l.serverWaiterCount.Add(-1)
	event := observation.Event{Outcome: observation.Delayed, Limit: observation.FollowServer, Method: l.FindMethod(method).Name, Wait: time.Since(start)}
	if err != nil {
		event.Outcome = observation.Abandoned
	}
	l.emit(event)
	return err
}
