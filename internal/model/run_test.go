package model

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// failure is a check that did not hold. The runner panics with it.
type failure struct {
	// check names the property, and is the same for a scenario and its minimized form.
	check, detail string
	trace         []traceLine
}

// traceLine is formatted only if a check fails.
type traceLine struct {
	at     time.Duration
	format string
	values []any
}

// record is one step of a run, in the form in which two runs are compared.
type record struct {
	// input is what was done, and output what the limiter made of it.
	input  recordInput
	output recordOutput
}

type recordInput struct {
	action, call int
	kind         OperationKind
	since        time.Duration
	resetLimit   string
}

type recordOutput struct {
	at      time.Duration
	outcome outcome
}

// runner does each action to the limiter and to the model, and compares them.
type runner struct {
	scenario *Scenario
	driver   *driver
	model    *Model
	// actionIndex is that of the action in progress.
	actionIndex int
	calls       []*call
	// pending has the operations that have not ended, oldest first.
	pending []*pending
	// buckets has those of the model, in the order of their first use.
	buckets []*Bucket
	// changed has the buckets that the action in progress has looked at.
	changed []*Bucket

	trace []traceLine
	// records ends at the first step whose result may depend on the scheduler or on a hash seed.
	records     []record
	isRecording bool
}

// runScenario returns a nil failure if all checks hold.
func runScenario(t *testing.T, s *Scenario) (records []record, found *failure) {
	synctest.Test(t, func(*testing.T) {
		time.Sleep(s.Config.Start)
		d, err := newDriver(s)
		if err != nil {
			found = &failure{check: "the policy is valid", detail: err.Error()}
			return
		}
		r := &runner{scenario: s, driver: d, isRecording: true, model: &Model{
			Origin: d.origin, Policy: &s.Policy, HasKey: s.Config.Key, HasQuota: s.Config.Quota, HasCost: s.Config.Cost,
			Tiers: map[string]string{}, Quotas: map[[2]string]Quota{}, Buckets: map[BucketID]*Bucket{},
		}}
		defer r.stop()
		defer func() {
			if value := recover(); value != nil {
				var ok bool
				if found, ok = value.(*failure); !ok {
					panic(value)
				}
			}
		}()
		r.run()
		records = r.records
	})
	return records, found
}

func (r *runner) run() {
	for i, a := range r.scenario.Actions {
		r.actionIndex = i
		r.runAction(a)
	}
	// End every call, so that a leaked permit or a lost refund shows in the balances.
	r.actionIndex = len(r.scenario.Actions)
	for len(r.pending) > 0 {
		r.cancelCall(r.pending[0].call)
		r.checkBalances()
	}
	for len(r.listCalls(isIdle)) > 0 {
		r.runAction(Action{Do: Fail})
	}
	r.runAction(Action{Do: Peek})
}

func (r *runner) runAction(a Action) {
	r.doAction(a)
	r.checkBalances()
}

// stop ends every goroutine, also after a failure.
func (r *runner) stop() {
	for _, c := range r.calls {
		c.cancel()
		close(c.commands)
	}
	synctest.Wait()
	r.driver.close()
}

func (r *runner) record(step record) {
	if r.isRecording {
		r.records = append(r.records, step)
	}
}

func (r *runner) logf(format string, values ...any) {
	r.trace = append(r.trace, traceLine{r.model.Now, format, values})
}

func (r *runner) failf(check, format string, values ...any) {
	panic(&failure{check, fmt.Sprintf(format, values...), r.trace})
}

// settle waits until every goroutine is blocked, and checks what has happened, one instant at a time.
// isReload is set if every waiter has just had to decide again.
func (r *runner) settle(isReload bool) {
	synctest.Wait()
	results, end := r.driver.takeResults(), time.Since(r.driver.origin)
	for {
		expiry := r.model.Policy.FindNextExpiry(r.model.Now)
		now := min(end, expiry)
		if len(results) > 0 {
			now = min(now, results[0].at)
		}
		r.checkWaitersAt(now)
		r.model.AdvanceTo(now)
		for _, p := range r.pending {
			p.sawExpiry = p.sawExpiry || now == expiry
		}
		count := 0
		for count < len(results) && results[count].at == now {
			count++
		}
		r.checkInstant(results[:count], isReload)
		if results = results[count:]; now == end {
			break
		}
	}
	if len(r.driver.strayEvents) > 0 {
		r.failf("observers run on the call's goroutine", "%+v", r.driver.strayEvents)
	}
}

// listDemands also notes the buckets, for checkBalances.
func (r *runner) listDemands(op *Operation) []Demand {
	demands := r.model.ListDemands(op)
	for _, d := range demands {
		r.markChanged(d.Bucket)
	}
	return demands
}

func (r *runner) markChanged(b *Bucket) {
	if !slices.Contains(r.changed, b) {
		r.changed = append(r.changed, b)
	}
	if !slices.Contains(r.buckets, b) {
		r.buckets = append(r.buckets, b)
	}
}

// checkBalances follows each action. It resets the buckets whose balance is not determined.
func (r *runner) checkBalances() {
	for _, b := range r.changed {
		if r.scenario.Config.PeekAlways {
			r.checkBalance(b)
		}
	}
	r.changed = r.changed[:0]
	for _, b := range r.buckets {
		if l := r.model.FindLimit(b); l != nil && b.Uncertainty > 0 && !b.ID.Preflight && !l.Kind.CountsPermits() {
			r.checkBalance(b)
			r.reset(l, b.ID.Label)
		}
	}
}

// hasBucketForPeek reports whether Peek and Reset must work for label.
func (r *runner) hasBucketForPeek(l *Limit, label string) bool {
	return r.model.FindQuota(l, label, Plan{}, r.model.Now).HasBucket()
}

func (r *runner) reset(l *Limit, label string) {
	err := r.driver.limiter.Reset(context.Background(), l.Name, label)
	if err != nil {
		if r.hasBucketForPeek(l, label) {
			r.failf("Reset succeeds", "Reset(%q, %q): %v", l.Name, label, err)
		}
		return
	}
	r.logf("Reset(%q, %q)", l.Name, label)
	r.record(record{input: recordInput{action: r.actionIndex, resetLimit: l.Name}})
	r.model.Reset(l, label)
	r.changed = append(r.changed[:0], r.buckets...)
	r.settle(false)
}

// checkBalance compares Peek with the model.
func (r *runner) checkBalance(b *Bucket) {
	l := r.model.FindLimit(b)
	if l == nil || b.ID.Preflight || b.IsPlanHidden || b.Uncertainty == Unbounded {
		return
	}
	balances, err := r.driver.limiter.Peek(context.Background(), l.Name, b.ID.Label)
	if err != nil {
		if r.hasBucketForPeek(l, b.ID.Label) {
			r.failf("Peek succeeds", "Peek(%q, %q): %v", l.Name, b.ID.Label, err)
		}
		return
	}
	expected := r.model.GetSpent(b)
	check := "each bucket is charged what was used"
	if l.Kind.CountsPermits() {
		check = "no permit leaks"
	}
	for _, balance := range balances {
		if balance.Method != b.ID.Method {
			continue
		}
		spent, tolerance := float64(balance.Burst)-balance.Tokens, (b.Uncertainty + RoundingError).Tokens()
		if spent < expected.Min.Tokens()-tolerance || spent > expected.Max.Tokens()+tolerance {
			r.failf(check, "%v has %v spent, expected %v to %v: %+v", b.ID, spent, expected.Min.Tokens(), expected.Max.Tokens(), balance)
		}
		quota, isKnown := r.model.FindQuota(l, b.ID.Label, Plan{}, r.model.Now), len(l.Tiers) == 0 && !r.model.HasQuota
		if l.Kind == TokenBucket && expected.Min > 0 && b.Uncertainty == 0 && !b.hasRivalPlan {
			quota, isKnown = b.GetRefillQuota(), true
		}
		if isKnown && quota.HasBucket() && Amount(balance.Burst)*Token != quota.Capacity() {
			r.failf("Peek gives the quota", "%v has burst %d, expected %+v", b.ID, balance.Burst, quota)
		}
		if l.Kind == TokenBucket && balance.Rate > 0 && math.Abs(balance.FullIn.Seconds()-spent/float64(balance.Rate)) > 1e-6 {
			r.failf("Peek gives the time until the bucket is full", "%v: %+v", b.ID, balance)
		}
		return
	}
	if r.model.Policy.Covers(l, b.ID.Method) && b.ID.Method != "" {
		r.failf("Peek succeeds", "%v is not in %+v", b.ID, balances)
	}
}

// updateOnlyCall spares the observer the cost of finding its goroutine, where it can.
func (r *runner) updateOnlyCall() {
	r.driver.mu.Lock()
	defer r.driver.mu.Unlock()
	r.driver.onlyCall, r.driver.calls = nil, r.calls
	if len(r.pending) == 1 {
		r.driver.onlyCall = r.pending[0].call
	}
}
