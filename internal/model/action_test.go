package model

import (
	"context"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/interceptor"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// callState is what the runner knows of a call.
type callState struct {
	// model and action are those of the innermost entry point. depth counts the outer ones.
	model  *Call
	action Action
	depth  int
	// isRunning is set from the start of the first handler until the call ends.
	isRunning, isBusy, isCancelled bool
	// hasFinished is set once the innermost handler has returned or panicked.
	hasFinished bool
	// isJob is set if the context is that of another call, and passedHTTP if any entry point was httplimit.
	isJob, passedHTTP bool
	// hasCallWithin is set after AdmitWithin.
	hasCallWithin bool
	// deferredOpen is set for a server stream that is decided, wholly or in part, when its request is read.
	deferredOpen OperationKind
	// hasEnded is set once a message or the deferred opening has failed.
	hasEnded bool
	// hasPanickedInBody is set if that was a panic in a read, which does not replace the response as a refusal does.
	hasPanickedInBody                  bool
	hasReceived, hasSent, hasResponded bool
	// isUnanswered is set if a message was sent after the last one was received.
	isUnanswered bool
	// overdrawn is set for the budgets that a charge has found spent since the last message was sent.
	overdrawn map[LimitID]Range[bool]
	// admittedUnits has the units that limits counted at admission. A call that
	// does not stream need not follow a reload that adds others.
	admittedUnits map[Unit]bool
	// unknownShadows lists the shadow limits of which nothing shows whether they refused the call.
	unknownShadows []LimitID
	// reported lists the limits under which observers have heard of the admission.
	reported []LimitID
}

func isIdle(c *call) bool { return c.isRunning && !c.isBusy }

func (r *runner) isActive(c *call) bool {
	return isIdle(c) && !c.isCancelled && !c.hasEnded && c.model.Deadline > r.model.Now && c.action.Entry != HTTPPreflight
}

// isOpen reports whether the handler of c can do more than read its request.
func (r *runner) isOpen(c *call) bool {
	return r.isActive(c) && (c.model.Method != ServerStream || c.hasReceived)
}

func (r *runner) listCalls(matches func(*call) bool) (calls []*call) {
	for _, c := range r.calls {
		if matches(c) {
			calls = append(calls, c)
		}
	}
	return calls
}

// withCall calls do with the call that a selects among those that match, if any does.
func (r *runner) withCall(a Action, matches func(*call, Action) bool, do func(*call, Action)) {
	if calls := r.listCalls(func(c *call) bool { return matches(c, a) }); len(calls) > 0 {
		do(calls[a.Call%len(calls)], a)
	}
}

func (r *runner) doAction(a Action) {
	switch a.Do {
	case Start:
		r.startCall(context.Background(), a, nil)
	case StartJob:
		r.withCall(a, r.canStartJob, func(c *call, a Action) { r.startCall(context.WithoutCancel(c.frame.ctx), a, c) })
	case AdmitWithin:
		r.withCall(a, r.canAdmitWithin, func(c *call, a Action) {
			a.Entry, a.Method, c.hasCallWithin = Admit, c.model.Method, true
			r.startCall(context.WithoutCancel(c.frame.ctx), a, c)
		})
	case Reenter:
		r.withCall(a, r.canReenter, r.reenter)
	case Receive:
		r.withCall(a, r.canReceive, r.receive)
	case Send:
		r.withCall(a, r.canSend, r.send)
	case CallReserve, CallCharge:
		r.withCall(a, r.canCharge, r.reserveOrCharge)
	case ReserveLate, ChargeLate:
		r.withCall(a, r.canChargeLate, r.reserveOrChargeLate)
	case CallWithin:
		r.withCall(a, func(c *call, _ Action) bool { return r.isOpen(c) && c.action.Entry == Interceptor }, func(c *call, a Action) {
			r.runInHandler(c, a, &pending{op: Operation{Kind: NoOperation}, mayFail: true}, r.driver.callWithin)
		})
	case Return, Fail, Crash:
		r.withCall(a, func(c *call, _ Action) bool { return isIdle(c) }, r.finish)
	case Cancel:
		r.withCall(a, func(c *call, _ Action) bool { return c.isBusy || len(r.pending) == 0 && r.isActive(c) }, func(c *call, _ Action) { r.cancelCall(c) })
	case Reload:
		r.reload(a.Policy)
	case ReloadInvalid:
		r.reloadInvalid()
	case SetTier, SetQuota:
		r.changePlan(a)
	case Reset:
		if l := r.model.Policy.FindLimit(a.Limit); l != nil && !l.Kind.CountsPermits() {
			label, _ := r.model.FindLabel(&Call{Caller: callers[a.Caller]}, l.Key)
			r.reset(l, label)
		}
	case Peek:
		for _, b := range r.buckets {
			r.checkBalance(b)
		}
	case Sleep:
		r.sleep(a.Duration)
	case Expire:
		if expiry := r.model.Policy.FindNextExpiry(r.model.Now); expiry != Never {
			r.sleep(expiry - r.model.Now + a.Duration)
		}
	}
}

// maxSleepWithWaiters keeps a run short, as the head of a queue may retry every 20 ms.
const maxSleepWithWaiters = 70 * time.Second

func (r *runner) sleep(duration time.Duration) {
	if len(r.pending) > 0 {
		duration = min(duration, maxSleepWithWaiters)
	}
	r.logf("sleep %v", duration)
	r.record(record{input: recordInput{action: r.actionIndex, since: r.model.Now + duration}})
	time.Sleep(duration)
	r.changed = append(r.changed[:0], r.buckets...)
	r.settle(false)
}

func (r *runner) cancelCall(c *call) {
	r.logf("call %d: cancel", c.id)
	c.isCancelled = true
	c.cancel()
	r.settle(false)
	if c.isBusy {
		r.failf("a wait ends with its context", "call %d still waits", c.id)
	}
}

func (r *runner) reload(p *Policy) {
	r.logf("reload (action %d)", r.actionIndex)
	if err := r.driver.limiter.Update(encodePolicy(p, r.driver.origin)); err != nil {
		r.failf("the policy is valid", "%v", err)
	}
	r.model.Reload(p)
	r.changed = append(r.changed[:0], r.buckets...)
	for _, waiter := range r.pending {
		waiter.sawReload, waiter.hasStalePlan = true, false
	}
	r.settle(true)
}

// reloadInvalid tries a policy that raises every quota and has one error, which must change nothing.
func (r *runner) reloadInvalid() {
	p := clonePolicy(r.model.Policy)
	for i := range p.Limits {
		if l := &p.Limits[i]; l.Quota.HasBucket() {
			l.Quota.Count *= 10
		}
	}
	p.Limits = append(p.Limits, Limit{Name: "invalid", Scope: Server, Key: "unknown"})
	if r.driver.limiter.Update(encodePolicy(p, r.driver.origin)) == nil {
		r.failf("an invalid policy is rejected", "%+v", p)
	}
	r.settle(false)
}

func (r *runner) changePlan(a Action) {
	user, l := callers[a.Caller].User, r.model.Policy.FindLimit(a.Limit)
	key := [2]string{user, a.Limit}
	r.driver.mu.Lock()
	switch {
	case a.Do == SetTier && r.scenario.Config.Tier:
		r.logf("Tier of %q is %q", user, a.Tier)
		r.model.Tiers[user], r.driver.tiers[user] = a.Tier, a.Tier
	case a.Do == SetTier || l == nil || !r.scenario.Config.Quota:
	case a.Quota == nil:
		r.logf("Quota of %q is nil", key)
		delete(r.model.Quotas, key)
		delete(r.driver.quotas, key)
	default:
		r.logf("Quota of %q is %+v", key, *a.Quota)
		r.model.Quotas[key], r.driver.quotas[key] = *a.Quota, encodeQuota(l, *a.Quota)
	}
	r.driver.mu.Unlock()
	for _, p := range r.pending {
		p.hasStalePlan = p.hasStalePlan || p.op.Call.Caller.User == user
	}
	r.settle(false)
}

// newAdmission returns the operation with which the entry point of a admits a call, or nil if it cannot be checked.
func (r *runner) newAdmission(a Action, deadline time.Duration) *pending {
	c := &Call{Method: a.Method, Caller: callers[a.Caller], Deadline: deadline}
	if r.scenario.Config.Cost {
		c.Cost = a.Cost
	}
	if r.scenario.Config.Priority {
		c.Priority = a.Priority
	}
	p := &pending{op: Operation{Kind: UnaryCall, Call: c}, entry: &a}
	if hasRequest(a) {
		p.op.Size = proto.Size(newMessage(c.Caller.Account, a.Size))
	} else {
		c.Caller.Account = ""
	}
	needsRequest := func(l *Limit) bool { return r.model.NeedsRequest(l) && !r.model.IsShadow(l) }
	switch {
	case a.Entry == HTTPPreflight:
		p.op.Kind = Preflight
	case a.Entry.isHTTP() && a.Size > 0:
		p.op.Kind = HTTPUpload
	case a.Entry.isHTTP():
		p.op.Kind = HTTPCall
	case a.Method == ServerStream && r.model.Policy.HasLimit(a.Method, needsRequest):
		p.op.Kind = NoOperation
	case IsStreaming(a.Method):
		p.op.Kind = StreamOpen
	}
	return p
}

// maxPending bounds the operations that wait at one time.
const maxPending = 6

func (r *runner) startCall(ctx context.Context, a Action, parent *call) {
	if len(r.pending) == maxPending {
		return
	}
	deadline := Never
	if a.Duration > 0 {
		deadline = r.model.Now + a.Duration
	}
	c := &call{id: len(r.calls), parent: parent, callState: callState{isJob: parent != nil}}
	r.calls = append(r.calls, c)
	p := r.newAdmission(a, deadline)
	if a.Do == AdmitWithin {
		p.op.Call.Within = parent.model
	}
	r.begin(c, a, p)
	r.driver.startCall(ctx, c, *p.entry)
	r.settle(false)
}

// canStartJob reports whether a, with the context of c, is a call that pays for itself.
func (r *runner) canStartJob(c *call, a Action) bool {
	hasOwnRequest := a.Entry == Admit && hasRequest(a) && hasRequest(c.action)
	return r.isOpen(c) && !c.passedHTTP && !c.isJob && c.depth == 0 && (a.Method != c.model.Method || hasOwnRequest)
}

// canAdmitWithin is true of a stream, as Admit for its method with no request is the same call.
func (r *runner) canAdmitWithin(c *call, _ Action) bool {
	return r.isOpen(c) && !c.passedHTTP && !c.isJob && c.depth == 0 && IsStreaming(c.model.Method) &&
		(c.model.Method != ServerStream || !r.scenario.Config.Cost && !r.scenario.hasLimit(func(l Limit) bool { return l.Key == ByField }))
}

// getInnerAction returns a with the method that makes it the same call as c.
func getInnerAction(c *call, a Action) Action {
	if a.Entry == Admit { // it takes no call over, and CallWithin has it
		a.Entry, a.Method = Readmit, c.model.Method
	}
	if !c.action.Entry.isHTTP() && (a.Entry != Readmit || IsStreaming(c.model.Method) != IsStreaming(a.Method) || a.Method == ServerStream) {
		a.Method = c.model.Method
	}
	if a.Entry.isHTTP() {
		a.Size = 0
	}
	return a
}

func (r *runner) canReenter(c *call, a Action) bool {
	if !r.isActive(c) || c.hasCallWithin || c.model.Within != nil {
		return false
	}
	a = getInnerAction(c, a)
	hasMessages := IsStreaming(c.model.Method) && c.hasReceived || c.hasSent || c.hasResponded
	hasGrant := c.action.Entry == Admit || c.action.Entry == Readmit
	if a.Entry == Readmit && (!hasGrant || a.Method != c.model.Method && (c.isJob || c.depth > 0)) {
		return false
	}
	return c.depth < 2 && !hasMessages && supportsMethod(a.Entry, a.Method) && len(r.pending) < maxPending
}

func supportsMethod(entry Entry, method string) bool {
	switch entry {
	case Interceptor, Admit, Readmit:
		return true
	case Registrar:
		return method == Unary || method == OtherUnary
	}
	return !IsStreaming(method)
}

func (r *runner) reenter(c *call, a Action) {
	a = getInnerAction(c, a)
	p := r.newAdmission(a, c.model.Deadline)
	p.outer = c.model
	p.op.Call.Inherit(c.model, p.op.Kind == HTTPCall || p.op.Kind == Preflight)
	r.begin(c, a, p)
	c.depth++
	c.commands <- func(f *frame) (bool, error) {
		return true, r.driver.enter(f.ctx, &frame{call: c, action: a, outer: f})
	}
	r.settle(false)
}

// begin comes before the limiter gets an operation.
func (r *runner) begin(c *call, a Action, p *pending) {
	if p.op.Call == nil {
		p.op.Call = c.model
	}
	p.call, p.since, p.isNew, p.firstPriority = c, r.model.Now, true, r.model.FindPriority(p.op.Call)
	if p.entry != nil {
		r.logf("call %d: %s of %s through %s by %+v, %d bytes (action %d)", c.id, p.op.Kind, a.Method, a.Entry, p.op.Call.Caller, p.op.Size, r.actionIndex)
	} else {
		r.logf("call %d: %s %s %d (action %d)", c.id, p.op.Kind, p.op.LimitName, p.op.Size, r.actionIndex)
	}
	c.isBusy = true
	r.pending = append(r.pending, p)
	r.updateOnlyCall()
	if a.Panic != "" && p.before == nil {
		r.isRecording = false
		r.driver.mu.Lock()
		c.panicIn, c.panicAfter = a.Panic, a.PanicAfter
		r.driver.mu.Unlock()
	}
}

func (r *runner) runInHandler(c *call, a Action, p *pending, run func(*frame) error) {
	r.begin(c, a, p)
	c.commands <- func(f *frame) (bool, error) {
		r.driver.runOperation(c, func() error { return run(f) })
		return false, nil
	}
	r.settle(false)
}

// predict returns the outcome that p has at once, or "" if it may wait or either is right.
func (r *runner) predict(p *pending) outcome {
	p.since, p.isNew, p.demands = r.model.Now, true, r.listDemands(&p.op)
	for _, d := range p.demands {
		r.model.ApplyPlan(d, false)
	}
	mayWait := slices.ContainsFunc(p.demands, func(d Demand) bool { return !d.Shadow && d.MaxWait > 0 })
	switch {
	case !slices.ContainsFunc(p.listEnforced(), func(d Demand) bool { return r.computeMaxDelay(p, d, r.pending) > 0 }):
		return admitted
	case !mayWait && slices.ContainsFunc(p.listEnforced(), func(d Demand) bool { return r.model.ComputeDelay(d, 0, Lower) > 0 }):
		return refused
	}
	return ""
}

// chain returns the operation whose result is seen when the limiter does first and
// then second in one step. It returns nil if the outcome of first is not certain.
func (r *runner) chain(first, second *pending) *pending {
	switch predicted := r.predict(first); {
	case first.outer != nil && (predicted != admitted || len(r.pending) > 0): // its refunds can change the outcome
	case predicted == admitted:
		second.before = first
		return second
	case predicted == refused:
		return first
	}
	return nil
}

func (r *runner) canReceive(c *call, _ Action) bool {
	if c.action.Entry.isHTTP() {
		return r.isActive(c) && c.action.Size > 0 && c.admittedUnits[Bytes] && !c.hasResponded
	}
	return r.isActive(c) && IsStreaming(c.model.Method) && (c.model.Method != ServerStream || !c.hasReceived)
}

func (r *runner) receive(c *call, a Action) {
	account := callers[c.action.Caller].Account
	p := &pending{op: Operation{Kind: MessageIn, Call: c.model, Size: proto.Size(newMessage(account, a.Size))}}
	switch {
	case c.action.Entry.isHTTP():
		a.Size = max(a.Size, 1)
		p.op.Kind, p.op.Size = BodyIn, a.Size
	case c.model.Method == ServerStream:
		c.model.Caller.Account = account
	}
	if c.deferredOpen == PartialOpen && !r.model.Policy.HasLimit(ServerStream, r.model.NeedsRequest) {
		c.deferredOpen = ""
	}
	if c.deferredOpen != "" {
		open := &pending{op: Operation{Kind: c.deferredOpen, Call: c.model}}
		if c.depth > 0 && c.deferredOpen == DeferredOpen {
			open.outer = c.model
		}
		if !r.scenario.hasLimit(func(l Limit) bool { return l.Unit == Messages || l.Unit == Bytes || l.Unit == Custom }) {
			p = open
		} else if p = r.chain(open, p); p == nil {
			return
		}
	}
	hasReadKeyField := c.deferredOpen != "" && r.model.Policy.HasLimit(ServerStream, func(l *Limit) bool { return l.Key == ByField })
	c.hasReceived, c.isUnanswered, c.deferredOpen = true, false, ""
	r.runInHandler(c, a, p, func(f *frame) error { return f.receive(a.Size) })
	// The handler changes the field once the limiter has had the request.
	if hasReadKeyField && isIdle(c) && !c.hasEnded {
		c.frame.request.Account = &testv1.Account{Email: "mallory"}
	}
}

// missesResponseLimit reports whether a reload has added the first limit on response messages since c was admitted.
func (r *runner) missesResponseLimit(c *call) bool {
	return !c.admittedUnits[ResponseMessages] && r.model.Policy.HasLimit(c.model.Method, func(l *Limit) bool { return l.Unit == ResponseMessages })
}

func (r *runner) canSend(c *call, _ Action) bool {
	if c.action.Entry.isHTTP() {
		return r.isActive(c) && c.admittedUnits[ResponseBytes] && !r.missesResponseLimit(c)
	}
	return r.isOpen(c) && IsStreaming(c.model.Method)
}

func (r *runner) send(c *call, a Action) {
	p := &pending{op: Operation{Kind: MessageOut, Call: c.model, Size: proto.Size(newMessage("", a.Size))}}
	if c.action.Entry.isHTTP() {
		if !c.hasResponded {
			c.hasResponded = true
			r.runInHandler(c, Action{}, &pending{op: Operation{Kind: Response}}, func(f *frame) error {
				f.respond()
				return nil
			})
		}
		a.Size = max(a.Size, 1)
		p.op.Kind, p.op.Size = BodyOut, a.Size
	} else if c.isUnanswered && len(c.overdrawn) > 0 {
		if slices.Contains(slices.Collect(maps.Values(c.overdrawn)), Range[bool]{false, true}) {
			return
		}
		if p = r.chain(&pending{op: Operation{Kind: BudgetCheck, Call: c.model, Limits: slices.Collect(maps.Keys(c.overdrawn))}}, p); p == nil {
			return
		}
	}
	c.hasSent, c.isUnanswered, c.overdrawn = true, true, nil
	r.runInHandler(c, a, p, func(f *frame) error { return f.send(a.Size) })
}

// isChargeable reports whether it is determined which bucket a charge of c under limitName goes to.
func (r *runner) isChargeable(c *call, limitName string) bool {
	l := r.model.Policy.FindLimit(limitName)
	if c.admittedUnits == nil || c.model.Within != nil || l == nil || l.Unit != Custom || !r.model.Policy.Covers(l, c.model.Method) {
		return false
	}
	isShadowedJob := c.isJob && (l.Shadow || r.model.Policy.Shadow) // the call around it may be charged too
	lacksRequest := c.model.Method == ServerStream && !c.hasReceived
	return !isShadowedJob && !lacksRequest && c.action.Entry != HTTPPreflight && (IsStreaming(c.model.Method) || c.admittedUnits[Custom])
}

func (r *runner) canCharge(c *call, a Action) bool {
	return isIdle(c) && r.isChargeable(c, a.Limit) && (a.Do == CallCharge || a.Size > 0 && !c.hasEnded)
}

func (r *runner) reserveOrCharge(c *call, a Action) {
	p, do := &pending{op: Operation{Kind: Charge, LimitName: a.Limit, Size: a.Size}}, interceptor.Charge
	if a.Do == CallReserve {
		p.op.Kind, do = Reserve, interceptor.Reserve
		p.mustFail = !r.isActive(c)
	}
	p.op.Depth = c.depth
	if a.InMiddleware && c.depth > 0 {
		p.op.Depth--
	}
	r.runInHandler(c, a, p, func(f *frame) error {
		if a.InMiddleware && f.outer != nil {
			f = f.outer
		}
		return do(f.ctx, a.Limit, a.Size)
	})
}

func (r *runner) canChargeLate(c *call, a Action) bool {
	return c.hasFinished && r.isChargeable(c, a.Limit) && a.Size > 0 && len(r.pending) == 0 && (a.Do == ChargeLate || r.canReserveAtOnce(c, a) && !r.model.IsShadow(r.model.Policy.FindLimit(a.Limit)))
}

func (r *runner) canReserveAtOnce(c *call, a Action) bool {
	return r.predict(&pending{op: Operation{Kind: Reserve, Call: c.model, LimitName: a.Limit, Size: a.Size}}) == admitted
}

// reserveOrChargeLate is for work that outlives its handler. It is charged, but it can reserve nothing.
func (r *runner) reserveOrChargeLate(c *call, a Action) {
	p, do := &pending{op: Operation{Kind: Charge, LimitName: a.Limit, Size: a.Size}}, interceptor.Charge
	if a.Do == ReserveLate {
		p.op.Kind, p.mustFail, p.mayFail, do = Reserve, true, true, interceptor.Reserve
	}
	r.begin(c, a, p)
	go r.driver.runOperation(c, func() error { return do(context.WithoutCancel(c.frame.ctx), a.Limit, a.Size) })
	r.settle(false)
}

func (r *runner) finish(c *call, a Action) {
	p := &pending{op: Operation{Kind: NoOperation}, endsCall: true, mayFail: true}
	isHTTP := c.action.Entry.isHTTP()
	hasResponse := !IsStreaming(c.model.Method) && c.action.Entry != HTTPPreflight && !c.hasResponded && (!c.hasEnded || c.hasPanickedInBody)
	if hasResponse && (a.Do == Return || a.Do == Fail && isHTTP) {
		countsResponses := r.model.Policy.HasLimit(c.model.Method, func(l *Limit) bool { return l.Unit >= ResponseMessages })
		if countsResponses && !c.admittedUnits[ResponseMessages] && !c.admittedUnits[ResponseBytes] || isHTTP && r.missesResponseLimit(c) {
			a.Do = Crash // whether such a response is charged is not determined
		} else {
			p.op.Kind, p.mayFail = Response, a.Do == Fail
		}
	}
	response := newMessage("", a.Size)
	if !isHTTP {
		p.op.Size = proto.Size(response)
	}
	r.logf("call %d: %s", c.id, a.Do)
	r.begin(c, a, p)
	c.commands <- func(f *frame) (bool, error) {
		f.response = response
		switch a.Do {
		case Fail:
			return true, errHandler
		case Crash:
			panic(errHandlerPanic)
		}
		return true, nil
	}
	r.settle(false)
}

// overwriteKeys changes what the key sources would find, once the limiter has used them.
func overwriteKeys(f *frame, demands []Demand) {
	for _, d := range demands {
		switch {
		case !d.UsesBucket():
		case d.Limit.Key == ByClient:
			f.user = "mallory"
		case d.Limit.Key == ByField && f.request != nil:
			f.request.Account = &testv1.Account{Email: "mallory"}
		}
	}
}
