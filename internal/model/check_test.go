package model

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
)

// pending is an operation from its arrival until its result is checked.
type pending struct {
	op    Operation
	call  *call
	since time.Duration
	// entry is set if the operation is that of an entry point, and outer if it is not the call's first.
	entry *Action
	outer *Call
	// before is an operation that the limiter admits at once, in the same step.
	before   *pending
	endsCall bool
	// mayFail is set if an error other than a refusal is right, and mustFail if an admission is not.
	mayFail, mustFail bool
	// firstPriority is the priority that it arrived with.
	firstPriority int
	// isNew is set until the instant of its arrival has been checked.
	isNew bool
	// demands and result are those of the instant being checked. result is nil for a waiter.
	demands []Demand
	result  *result
	// kept is what the outer entry point took, and this one does not take again.
	kept []*Acquisition

	waitState
}

func (p *pending) hasOutcome(expected outcome) bool {
	return p.result != nil && p.result.outcome == expected
}

// wasRead reports whether the server has read what p counts, and so charges it in any case.
func (p *pending) wasRead() bool {
	return p.op.Kind == MessageIn || p.op.Kind == BodyIn
}

// isKept reports whether the call has paid for d at an outer entry point, or has a reservation for it.
func (p *pending) isKept(d Demand) bool {
	return d.IsReserved && d.Check == Unchecked && (p.isNew || !p.hasStalePlan || !p.op.Kind.StartsCall()) ||
		slices.ContainsFunc(p.kept, func(a *Acquisition) bool { return a.Bucket.ID == d.Bucket.ID })
}

// mayOvertake is true of a call that has a reservation under a window, as those that wait may be waiting for it.
func (p *pending) mayOvertake(d Demand) bool {
	return d.Limit.Kind != TokenBucket && p.op.Call.hasReservationFor(d)
}

// listEnforced returns the demands that can delay or refuse p.
func (p *pending) listEnforced() []Demand {
	return slices.DeleteFunc(slices.Clone(p.demands), func(d Demand) bool { return d.Shadow || p.isKept(d) })
}

// checkInstant checks the results of one instant and applies them to the model. Their
// order is unknown, so each is checked against the state before them, and then all together.
func (r *runner) checkInstant(results []*result, isReload bool) {
	r.assignResults(results)
	r.applyUnchecked()
	for _, p := range r.pending {
		p.demands = r.listDemands(&p.op)
		for _, d := range p.demands {
			if p.op.Kind == Reserve && slices.Contains(p.call.unknownShadows, d.Limit.ID()) {
				d.Bucket.Uncertainty = Unbounded
			}
		}
	}
	// Waiters react to this at the same instant, so with any it comes first.
	if len(r.pending) > 1 {
		r.cancelOuterReservations()
	}
	r.applyPlans()
	var ended []*pending
	for _, p := range r.pending {
		r.recordRivals(p)
		if p.result != nil {
			ended = append(ended, p)
		}
	}
	for _, p := range ended {
		if p.mustFail {
			continue
		}
		r.checkOutcome(p)
		r.checkEvents(p, ended)
	}
	r.applyAdmissions(ended)
	for _, p := range ended {
		r.applyFailure(p)
	}
	for _, p := range ended {
		r.checkRetryDelay(p)
		r.checkOrder(p, len(ended) == 1)
		r.checkRaisedConcurrencyLimit(p)
	}
	r.cancelOuterReservations()
	r.pending = slices.DeleteFunc(r.pending, func(p *pending) bool { return p.result != nil })
	for _, p := range r.pending {
		r.updateWaiter(p, isReload, len(ended) == 0)
	}
	r.updateOnlyCall()
}

// cancelOuterReservations is for the calls that an inner entry point has not admitted, whose outer ones return too.
func (r *runner) cancelOuterReservations() {
	for _, p := range r.pending {
		if p.entry == nil || p.result == nil || p.hasOutcome(admitted) {
			continue
		}
		for _, reservation := range p.op.Call.Reservations {
			r.markChanged(r.model.Buckets[reservation.Bucket.ID])
			r.model.Refund(reservation)
		}
		for _, d := range p.demands {
			if d.IsReserved && d.Check != Unchecked && len(r.pending) > 1 { // p was decided before the refund
				d.Bucket.Uncertainty = Unbounded
			}
		}
	}
}

func (r *runner) assignResults(results []*result) {
	hasReentry := slices.ContainsFunc(r.pending, func(p *pending) bool { return p.outer != nil && p.isNew })
	waiterCount := len(r.pending) - len(slices.DeleteFunc(slices.Clone(r.pending), func(p *pending) bool { return !p.isNew }))
	if waiterCount > 1 || waiterCount > 0 && hasReentry {
		r.isRecording = false
	}
	for _, result := range results {
		i := slices.IndexFunc(r.pending, func(p *pending) bool { return p.call == result.call && p.result == nil })
		if i < 0 {
			r.failf("each operation has one result", "call %d: %v", result.call.id, result.err)
		}
		r.pending[i].result, result.call.isBusy = result, false
	}
	for _, p := range r.pending {
		if r.model.Policy.HasLimit(p.op.Call.Method, func(l *Limit) bool { return l.Fair }) {
			r.isRecording = false
		}
		if p.result == nil {
			continue
		}
		if p.op.Call.Deadline == r.model.Now && !p.isNew { // its tokens may come at the same instant
			r.isRecording = false
			r.allowTimeoutAfterAdmission(p)
		}
		r.logf("call %d: -> %s, error %v, retry after %v, events %v", p.call.id, p.result.outcome, p.result.err, p.result.retryAfter, p.result.events)
		r.record(record{recordInput{action: r.actionIndex, call: p.call.id, kind: p.op.Kind, since: p.since}, recordOutput{r.model.Now, p.result.outcome}})
		if p.hasOutcome(refused) && p.op.Kind == NoOperation && !p.endsCall || p.hasOutcome(admitted) && p.mustFail {
			r.failf("a call is not decided again after its admission or its end", "call %d: %v", p.call.id, p.result.err)
		}
		if p.hasOutcome(failed) && (!p.mayFail || strings.HasPrefix(p.result.err.Error(), "unexpected panic")) {
			r.failf("an operation fails only with a refusal or its context", "call %d: %v", p.call.id, p.result.err)
		}
	}
}

// allowTimeoutAfterAdmission is for Connect, which does not run the handler of a call that is
// admitted at its deadline. Such a call is charged, and otherwise ends as after a panic.
func (r *runner) allowTimeoutAfterAdmission(p *pending) {
	if p.entry == nil || p.entry.Entry != Connect || !p.hasOutcome(failed) || !errors.Is(p.result.err, context.DeadlineExceeded) {
		return
	}
	p.result.outcome = panicked
	for _, d := range p.demands {
		if !d.Limit.Kind.CountsPermits() {
			d.Bucket.Uncertainty = Unbounded
		}
	}
}

// applyUnchecked applies what the newest operation does before any waiter can react:
// a charge, the end of a call, or the refunds at a second entry point.
func (r *runner) applyUnchecked() {
	if len(r.pending) == 0 || !r.pending[len(r.pending)-1].isNew {
		return
	}
	p := r.pending[len(r.pending)-1]
	c := p.op.Call
	if p.before != nil {
		r.applyEarlierOperation(p)
	}
	if p.outer != nil {
		r.applyReentry(p)
	}
	isCharge := p.op.Kind == Charge || p.op.Kind == Response
	if !isCharge && (p.op.Kind != NoOperation || p.entry != nil) {
		return
	}
	if p.result == nil || !p.hasOutcome(admitted) && !p.hasOutcome(panicked) && !p.mayFail {
		r.failf("a charge or the end of a call never waits or fails", "call %d: %+v", p.call.id, p.result)
	}
	if len(p.result.events) > 0 {
		r.failf("observers get each event once", "call %d: unexpected %v", p.call.id, p.result.events)
	}
	for _, d := range r.listDemands(&p.op) {
		if p.hasOutcome(panicked) {
			r.model.ApplyPlan(d, false)
		} else {
			r.applyCharge(p, d)
		}
	}
	if p.endsCall {
		for _, a := range slices.Concat(c.Reservations, c.Admission) {
			r.markChanged(r.model.Buckets[a.Bucket.ID])
		}
		r.model.Finish(c)
		p.call.isRunning, p.call.hasFinished = false, true
	}
	r.pending = r.pending[:len(r.pending)-1]
}

func (r *runner) applyCharge(p *pending, d Demand) {
	charged := r.model.ApplyCharge(p.op.Call, d)
	if slices.Contains(p.call.unknownShadows, d.Limit.ID()) {
		d.Bucket.Uncertainty = Unbounded
	}
	if charged == 0 || d.Limit.Unit != Custom || d.Quota.Count == Unlimited || d.Shadow && slices.Contains(p.op.Call.ShadowRefusals, d.Bucket.ID) {
		return
	}
	spent, margin := r.model.GetSpent(d.Bucket), d.Bucket.Uncertainty+RoundingError
	maxSpent := d.Quota.Capacity() - Token + d.Cost
	if d.Quota.Count != 0 && spent.Max+margin <= maxSpent {
		return
	}
	isCertain := (d.Quota.Count == 0 || spent.Min-margin > maxSpent) && !slices.Contains(p.call.unknownShadows, d.Limit.ID())
	p.call.markOverdrawn(d.Limit.ID(), isCertain)
	// It overdraws for the call around it too, if that has the same bucket and has met no other entry point.
	if parent := p.call.parent; parent != nil {
		own := r.listDemands(&Operation{Kind: Charge, Call: parent.model, LimitName: d.Limit.Name})
		if parent.depth > 0 || len(own) > 0 && (own[0].Bucket == d.Bucket || !slices.Contains(parent.model.AdmittedBuckets, own[0].Bucket.ID)) {
			parent.markOverdrawn(d.Limit.ID(), isCertain && parent.depth == 0 && own[0].Bucket == d.Bucket)
		}
	}
}

func (c *call) markOverdrawn(limit LimitID, isCertain bool) {
	if c.overdrawn == nil {
		c.overdrawn = map[LimitID]Range[bool]{}
	}
	c.overdrawn[limit] = Range[bool]{isCertain || c.overdrawn[limit].Min, true}
}

// applyEarlierOperation admits p.before, with the events that are its own.
func (r *runner) applyEarlierOperation(p *pending) {
	first := p.before
	first.call, first.result = p.call, &result{outcome: admitted}
	r.driver.mu.Lock()
	events := &p.call.events
	if p.result != nil {
		events = &p.result.events
	}
	outcomeCounts := map[string]int{}
	for _, event := range *events {
		if event.Outcome != interceptor.KeyMissing {
			outcomeCounts[event.Limit]++
		}
	}
	*events = slices.DeleteFunc(*events, func(event interceptor.Event) bool {
		isOwn := slices.ContainsFunc(first.demands, func(d Demand) bool {
			// An opening that an outer entry point has reported is silent, so the only outcome is the message's.
			isSilent := first.wasReported(d) && d.Limit.Unit == Custom && outcomeCounts[event.Limit] == 1 && event.Outcome != interceptor.KeyMissing
			return d.Limit.Name == event.Limit && !isSilent
		})
		isOwn = isOwn && !hasAnyEvent(first, event.Limit) // a limit on both reports on first before p
		if isOwn {
			first.result.events = append(first.result.events, event)
		}
		return isOwn
	})
	r.driver.mu.Unlock()
	if first.outer != nil {
		r.applyReentry(first)
	}
	for _, d := range first.demands {
		r.model.ApplyPlan(d, d.UsesBucket() && !first.isKept(d))
	}
	r.checkEvents(first, nil)
	r.applyAdmissions([]*pending{first})
}

// applyReentry refunds what the outer entry point took, but for what an immediate admission keeps.
func (r *runner) applyReentry(p *pending) {
	outer := p.outer
	for _, a := range slices.Concat(outer.Admission, outer.Body) {
		r.markChanged(r.model.Buckets[a.Bucket.ID])
		// A callback may panic before or after the refunds.
		if p.hasOutcome(panicked) && !a.Bucket.ID.Limit.Kind.CountsPermits() {
			a.Bucket.Uncertainty = min(a.Bucket.Uncertainty+a.Amount, Unbounded)
		}
	}
	for _, id := range outer.OuterBodyBuckets {
		if b := r.model.Buckets[id]; b != nil {
			b.Uncertainty = Unbounded
		}
	}
	if p.op.Kind == NoOperation {
		r.model.Defer(outer, p.op.Call)
		return
	}
	for _, d := range r.listDemands(&p.op) {
		if slices.Contains(p.call.unknownShadows, d.Limit.ID()) {
			d.Bucket.Uncertainty = Unbounded
		}
	}
	var keep []Demand
	if p.hasOutcome(admitted) {
		keep = r.listDemands(&p.op)
	}
	p.kept = r.model.Replace(outer, keep)
}

// applyPlans puts each bucket under the tier and Quota that the operations see.
func (r *runner) applyPlans() {
	for _, p := range r.pending {
		isBlocked := slices.ContainsFunc(p.demands, func(d Demand) bool { return !d.Shadow && d.IsBlocked() })
		hasTried := p.hasOutcome(admitted) || p.isNew && !isBlocked && !p.mustFail && !p.hasOutcome(panicked)
		for _, d := range p.demands {
			r.model.ApplyPlan(d, hasTried && d.UsesBucket() && !d.IsBlocked() && !p.isKept(d))
		}
	}
	// Nothing determines when a waiter retries, and so when it applies its own plan.
	for _, p := range r.pending {
		for _, d := range p.demands {
			if d.Limit.Kind == TokenBucket && r.hasPlanConflict(p, d, r.pending) && len(r.pending) > 1 {
				d.Bucket.Uncertainty = Unbounded
			}
		}
	}
}

func (r *runner) checkOutcome(p *pending) {
	switch p.result.outcome {
	case admitted:
		for _, d := range p.listEnforced() {
			if delay := r.model.ComputeDelay(d, 0, Lower); delay > 0 {
				r.failf("the bound holds", "call %d was admitted %v early under %v", p.call.id, delay, d.Bucket.ID)
			}
		}
	case refused:
		r.checkRefusal(p)
	case cancelled:
		if !p.call.isCancelled && p.op.Call.Deadline > r.model.Now {
			r.failf("an operation fails only with a refusal or its context", "call %d: %v", p.call.id, p.result.err)
		}
	}
}

// checkRefusal requires that capacity is short, and that waiting for it was not possible.
func (r *runner) checkRefusal(p *pending) {
	const check = "no call is refused while there is capacity"
	demands := p.listEnforced()
	isShort := func(d Demand) bool {
		return r.computeMaxDelay(p, d, r.listQueueRivals(p, d)) > 0 || r.hasTimedOut(p, d)
	}
	if !slices.ContainsFunc(demands, isShort) {
		r.failf(check, "call %d: %v", p.call.id, p.result.err)
	}
	if r.isRefusedAfterOverride(p) {
		return
	}
	isNamed := func(d Demand) bool {
		return d.Limit.Name == p.result.limit && (r.computeMaxDelay(p, d, p.rivals) > 0 || r.hasTimedOut(p, d))
	}
	if !slices.ContainsFunc(demands, isNamed) {
		r.failf(check, "call %d: limit %q has capacity", p.call.id, p.result.limit)
	}
	named := demands[slices.IndexFunc(demands, isNamed)]
	if r.isRefusedBeforeItsTurn(p, named) {
		r.failf("a waiter is not refused for a shortage that ends before its turn", "call %d: %v", p.call.id, p.result.err)
	}
	// If no wait can help, it may give the quota that follows the overrides.
	final := r.model.FindQuota(named.Limit, named.Bucket.ID.Label, named.plan, Never-1)
	isFinal := p.result.retryAfter == 0 && named.IsBlocked() && Amount(p.result.capacity)*Token == final.Capacity()
	if got := p.result.capacity; p.isNew && got >= 0 && Amount(got)*Token != named.Quota.Capacity() && !isFinal {
		r.failf("a refusal gives the quota", "call %d: got %d, expected %+v", p.call.id, got, named.Quota)
	}
	cannotWait := func(d Demand) bool {
		delay, remaining := r.computeMaxDelay(p, d, p.rivals), r.computeRemainingWait(p, d)
		if d.Limit.Kind.CountsPermits() {
			return d.IsBlocked() || delay > 0 && remaining <= 0 || r.hasTimedOut(p, d)
		}
		// A window does not say when a queue will have passed.
		isEstimate := d.Limit.Kind != TokenBucket && sumRivalCosts(p, d, p.rivals) > 0 || r.isForecastWithoutLog(d)
		return d.IsBlocked() || delay > 0 && (delay > remaining || delay == Never || isEstimate) || r.hasTimedOut(p, d)
	}
	if !slices.ContainsFunc(demands, cannotWait) && !r.mayExceedMaxWaiters(p) {
		r.failf("a call waits if max_wait allows it", "call %d: %v", p.call.id, p.result.err)
	}
}

// isRefusedBeforeItsTurn reports whether p still waits for its first bucket, and for longer than named is short.
func (r *runner) isRefusedBeforeItsTurn(p *pending, named Demand) bool {
	if p.isNew || p.firstBlocker == nil || p.sawReload || p.sawExpiry || p.hasStalePlan {
		return false
	}
	own := p.findDemand(p.firstBlocker.Bucket)
	if own == nil || own.Bucket == named.Bucket || own.Limit.Kind.CountsPermits() || own.Limit.Unit == Custom || named.IsBlocked() {
		return false
	}
	turn := r.model.ComputeDelay(*own, 0, Lower)
	return turn > 0 && own.MaxWait == Never && (named.Limit.Kind.CountsPermits() || r.computeMaxDelay(p, named, p.rivals) < turn)
}

// isRefusedAfterOverride reports whether the refusal of p gives the quota that follows an override and can never admit it.
func (r *runner) isRefusedAfterOverride(p *pending) bool {
	return p.result.retryAfter == 0 && slices.ContainsFunc(p.demands, func(d Demand) bool {
		if d.IsReserved { // its retry would have no reservation
			d.Check = OneToken
		}
		_, fits := d.ComputeNeed(r.model.FindQuota(d.Limit, d.Bucket.ID.Label, d.plan, Never-1))
		return d.Limit.Name == p.result.limit && !d.IsBlocked() && !fits
	})
}

// isShadowRefused reports whether the shadow limit of d refused p, which was admitted.
func (r *runner) isShadowRefused(p *pending, d Demand, ended []*pending) bool {
	refuses := r.predictShadowRefusal(p, d, ended)
	isReported := hasEvent(p, d, interceptor.ShadowRefused)
	if refuses.Min == refuses.Max {
		return refuses.Min
	}
	if !isReported && (!r.scenario.Config.Observer || p.wasReported(d)) {
		d.Bucket.Uncertainty = Unbounded
		p.call.unknownShadows = append(p.call.unknownShadows, d.Limit.ID())
	}
	return isReported
}

// predictShadowRefusal bounds whether a shadow limit refuses p. Its debt stands for the queue that it would have.
func (r *runner) predictShadowRefusal(p *pending, d Demand, ended []*pending) Range[bool] {
	if p.isKept(d) || d.IsBlocked() {
		// Replace has made the bucket uncertain if the limiter may have taken the tokens again.
		return Range[bool]{d.IsBlocked(), d.IsBlocked() || d.Bucket.Uncertainty == Unbounded}
	}
	var maxWait time.Duration
	if d.Limit.Kind == TokenBucket {
		maxWait = min(d.MaxWait, p.op.Call.Deadline-r.model.Now)
	}
	delay := Range[time.Duration]{r.model.ComputeDelay(d, 0, Lower), r.computeMaxDelay(p, d, ended)}
	if maxWait > 0 && delay.Max > 0 && r.model.Policy.FindNextExpiry(r.model.Now) != Never {
		return Range[bool]{false, true}
	}
	return Range[bool]{delay.Min > maxWait, delay.Max > maxWait}
}

// maxUnmergedAcquisitions is how many acquisitions of one call the limiter keeps apart.
const maxUnmergedAcquisitions = 16

// applyAdmissions takes the tokens and permits of the admitted operations among ended.
func (r *runner) applyAdmissions(ended []*pending) {
	type taker struct {
		p *pending
		d Demand
	}
	var takers []taker
	for _, p := range ended {
		if !p.hasOutcome(admitted) {
			continue
		}
		c := p.op.Call
		for _, d := range p.demands {
			switch {
			case p.isKept(d):
			case d.Shadow && r.isShadowRefused(p, d, ended):
				if p.op.Kind.StartsCall() && d.Check != NoDebt || p.op.Kind == Reserve || d.Check == OneToken {
					c.ShadowRefusals = append(c.ShadowRefusals, d.Bucket.ID)
				}
			case d.UsesBucket() && d.Cost > 0:
				takers = append(takers, taker{p, d})
			}
		}
		for _, a := range p.kept {
			a.Client, _ = r.model.FindLabel(c, ByClient)
		}
		c.Admission = append(c.Admission, p.kept...)
		r.startHandler(p)
	}
	// Whichever was the last to take from a bucket found enough in it.
	fitsLast := map[*Bucket]bool{}
	for _, t := range takers {
		a, c := r.model.Take(t.d), t.p.op.Call
		a.Client, _ = r.model.FindLabel(c, ByClient)
		a.IsApproximate = slices.ContainsFunc(ended, func(other *pending) bool { return other != t.p && other.findDemand(t.d.Bucket) != nil })
		switch kind := t.p.op.Kind; {
		case kind.StartsCall():
			c.Admission = append(c.Admission, a)
		case kind == BodyIn:
			c.Body = append(c.Body, a)
			for _, earlier := range c.Body {
				earlier.IsApproximate = earlier.IsApproximate || len(c.Body) > maxUnmergedAcquisitions
			}
		case kind == Reserve:
			c.AddReservation(a, t.p.op.Depth)
		}
	}
	for _, t := range takers {
		b := t.d.Bucket
		fitsLast[b] = fitsLast[b] || t.d.Shadow || r.model.ComputeDelay(t.d, -t.d.Cost, Lower) == 0
	}
	for _, t := range takers {
		if !fitsLast[t.d.Bucket] {
			r.failf("the bound holds", "the operations admitted at this instant together exceed %v", t.d.Bucket.ID)
		}
	}
}

// findDeferredOpen returns the operation that the first message of p's call is to run, or "".
func (r *runner) findDeferredOpen(p *pending) OperationKind {
	switch {
	case p.op.Kind == NoOperation:
		return DeferredOpen
	case p.op.Kind == StreamOpen && p.op.Call.Method == ServerStream:
		return PartialOpen
	}
	return ""
}

// startHandler follows the admission of p.
func (r *runner) startHandler(p *pending) {
	c := p.call
	if p.entry != nil {
		c.callState = callState{
			model: p.op.Call, action: *p.entry, depth: c.depth, isRunning: true, isBusy: c.isBusy, isCancelled: c.isCancelled, isJob: c.isJob,
			passedHTTP: c.passedHTTP || p.entry.Entry.isHTTP(), deferredOpen: r.findDeferredOpen(p), reported: c.reported,
			unknownShadows: c.unknownShadows,
		}
	}
	if !p.op.Kind.StartsCall() || p.op.Kind == PartialOpen {
		return
	}
	c.admittedUnits = map[Unit]bool{}
	for i := range r.model.Policy.Limits {
		if l := &r.model.Policy.Limits[i]; r.model.Policy.Covers(l, c.model.Method) {
			c.admittedUnits[l.Unit] = true
		}
	}
	for _, d := range p.demands {
		if d.Check == OneToken && d.Quota.HasBucket() {
			c.model.AdmittedBuckets = append(c.model.AdmittedBuckets, d.Bucket.ID)
		}
		if d.Check != NoDebt {
			c.reported = append(c.reported, d.Limit.ID())
		}
	}
	if p.entry != nil && c.frame != nil {
		overwriteKeys(c.frame, p.demands)
	}
}

// applyFailure charges what was read: all of a cancelled message, and the bytes of a refused one.
func (r *runner) applyFailure(p *pending) {
	if p.hasOutcome(admitted) {
		return
	}
	p.call.isRunning = p.call.isRunning && p.entry == nil
	p.call.hasEnded = p.call.hasEnded || p.op.Kind != Reserve
	p.call.hasPanickedInBody = p.call.hasPanickedInBody || p.op.Kind == BodyIn && p.hasOutcome(panicked)
	mayBeShort := slices.ContainsFunc(p.listEnforced(), func(d Demand) bool { return r.computeMaxDelay(p, d, p.rivals) > 0 })
	for _, d := range p.demands {
		isCharged := d.Limit.Unit == Bytes && p.hasOutcome(refused) || d.Limit.Unit != Custom && p.hasOutcome(cancelled)
		// A message that is not admitted is charged before the last callbacks run, and a panic hides whether it was.
		if p.wasRead() && p.hasOutcome(panicked) && (len(p.result.events) > 0 || mayBeShort) && d.Limit.Unit != Custom {
			d.Bucket.Uncertainty = Unbounded
		}
		if !p.wasRead() || !isCharged {
			continue
		}
		if d.UsesBucket() {
			r.model.Take(d)
		} else if d.Quota.Count == 0 {
			r.model.ChargeWhileBlocked(d, false)
		}
		// The limiter may charge under the quota of its last retry.
		if p.hasStalePlan || p.sawExpiry {
			d.Bucket.Uncertainty = Unbounded
		}
	}
}

const (
	// permitRetryDelay and reservationRetryDelay are the documented estimates.
	permitRetryDelay      = 100 * time.Millisecond
	reservationRetryDelay = time.Second
)

// checkRetryDelay runs when the refused operation has been charged for what it read.
func (r *runner) checkRetryDelay(p *pending) {
	if !p.hasOutcome(refused) {
		return
	}
	if r.isRefusedAfterOverride(p) && slices.ContainsFunc(p.demands, func(d Demand) bool { return d.IsReserved }) {
		return // its retry would have no reservation
	}
	if p.op.Kind == BodyIn && p.result.retryAfter != 0 { // the delay is for the refused read, and for the whole body
		for _, d := range slices.Clone(p.demands) {
			d.Check = FullBucket
			p.demands = append(p.demands, d)
		}
	}
	var delay Range[time.Duration]
	for _, d := range p.listEnforced() {
		own := r.computeRetryDelay(p, d)
		delay = Range[time.Duration]{max(delay.Min, own.Min), max(delay.Max, own.Max)}
	}
	// An override may end during the delay, and leave another limit short.
	if delay.Min != Never {
		isEstimate := func(d Demand) bool { return d.Limit.Kind.CountsPermits() || r.sumOtherReservations(p, d) > 0 }
		delay.Min = r.model.ComputeJointDelay(delay.Min, slices.DeleteFunc(p.listEnforced(), isEstimate))
		delay.Max = max(delay.Max, delay.Min)
	}
	if delay.Max != Never {
		for _, d := range p.listEnforced() {
			differsAt := func(at time.Duration) bool {
				return r.model.FindQuota(d.Limit, d.Bucket.ID.Label, d.plan, at) != d.Quota
			}
			changes := false
			for at := r.model.Policy.FindNextExpiry(r.model.Now); at != Never && at-r.model.Now-time.Millisecond <= delay.Max; at = r.model.Policy.FindNextExpiry(at) {
				changes = changes || differsAt(at)
			}
			if changes && r.computeRetryDelay(p, d).Min < delay.Max {
				delay.Max = Never
			}
		}
	}
	got := p.result.retryAfter
	if got == 0 {
		// The waiters before it may use up what is left of an override.
		mayOutlastOverride := len(p.rivals) > 0 && r.model.Policy.FindNextExpiry(r.model.Now) != Never
		if delay.Max != Never && !p.hasStalePlan && !mayOutlastOverride {
			r.failf("a refusal has a retry delay if waiting can help", "call %d: expected at most %v", p.call.id, delay.Max)
		}
		return
	}
	isAlone := !slices.ContainsFunc(r.pending, func(other *pending) bool { return other != p && other.result != nil })
	if got < delay.Min && isAlone && !p.hasStalePlan {
		r.failf("no retry delay is too short", "call %d: got %v, expected at least %v", p.call.id, got, delay.Min)
	}
	maxDelay := delay.Max + min(delay.Max/4+time.Millisecond, time.Minute) + p.result.resolution
	if len(p.rivals) == 0 && p.isNew && got > maxDelay {
		r.failf("no retry delay is beyond the spread", "call %d: got %v, expected at most %v", p.call.id, got, maxDelay)
	}
}

func (r *runner) computeRetryDelay(p *pending, d Demand) Range[time.Duration] {
	var ahead Amount
	for _, other := range r.pending {
		if p.isNew && p.op.Kind != Preflight && !p.mayOvertake(d) && other.result == nil && r.isCertainlyQueued(other, d.Bucket) && !r.hasPlanConflict(p, d, r.pending) {
			ahead += other.findDemand(d.Bucket).Cost
		}
	}
	if r.model.Policy.FindNextExpiry(r.model.Now) != Never || !d.UsesBucket() || p.result != nil && p.wasRead() {
		ahead = 0 // the waiters may not keep their delays
	}
	delay := Range[time.Duration]{r.model.ComputeDelay(d, ahead, Lower), r.model.ComputeDelay(d, 0, Upper)}
	unused := d
	unused.Bucket = &Bucket{ID: d.Bucket.ID}
	untilUnblocked := r.model.ComputeDelay(unused, 0, Lower)
	switch {
	case delay.Max == 0 && delay.Min == 0:
	case d.Limit.Kind.CountsPermits():
		// The estimate may reach into a time in which the quota has no permits.
		later := *r.model
		later.Now += permitRetryDelay
		return Range[time.Duration]{untilUnblocked, min(max(untilUnblocked, later.ComputeDelay(unused, 0, Upper))+permitRetryDelay, Never)}
	case r.sumOtherReservations(p, d) > 0:
		delay.Min = max(untilUnblocked, min(delay.Min, permitRetryDelay))
		delay.Max = max(delay.Max, permitRetryDelay)
		if r.isForecastWithoutLog(d) {
			delay.Max = Never
		}
		need, _ := d.ComputeNeed(d.Quota)
		if !d.IsBlocked() && d.Bucket.Uncertainty == 0 && r.model.GetSpent(d.Bucket).Max-r.sumRefundable(p, d)+need+RoundingError <= d.Quota.Capacity() {
			delay.Max = min(delay.Max, reservationRetryDelay)
		}
	case r.isForecastWithoutLog(d):
		delay.Max = Never
	case d.Limit.Kind == Sliding && d.Limit.Unit == Bytes && !p.op.Kind.StartsCall():
		delay.Max = max(delay.Max, d.Limit.Window) // until the bytes that were just charged expire
	}
	return delay
}

// isForecastWithoutLog reports whether an override may end while the sliding window of d has
// usage. Past that end the limiter assumes that all usage expires with the newest, so its delay is only an upper bound.
func (r *runner) isForecastWithoutLog(d Demand) bool {
	endsWithinWindow := r.model.Policy.FindNextExpiry(r.model.Now) <= r.model.Now+d.Limit.Window+d.Limit.Window/16
	return d.Limit.Kind == Sliding && endsWithinWindow && r.model.GetSpent(d.Bucket).Max > 0
}

// sumOtherReservations returns what other running calls have reserved in the bucket of d.
func (r *runner) sumOtherReservations(p *pending, d Demand) Amount {
	return r.sumReservations(p, func(a *Acquisition) bool { return a.Bucket.ID == d.Bucket.ID })
}

// sumRefundable is like sumOtherReservations, without those from before a Reset or in a window that has ended.
func (r *runner) sumRefundable(p *pending, d Demand) Amount {
	return r.sumReservations(p, func(a *Acquisition) bool { return a.Bucket == d.Bucket && a.expiry.Min > r.model.Now })
}

func (r *runner) sumReservations(p *pending, matches func(*Acquisition) bool) (sum Amount) {
	for _, c := range r.calls {
		if c == p.call || c.model == nil {
			continue
		}
		for _, a := range c.model.Reservations {
			if matches(a) {
				sum += a.Refundable
			}
		}
	}
	return sum
}
