package admission

// Steps of the sequence that need no policy, mostly those of a waiter.

import (
	"slices"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestScheduleRetry_EstimateIsPolledAndExactDelayMustFit(t *testing.T) {
	const ms = time.Millisecond
	for _, test := range []struct {
		isEstimate                       bool
		delay, remainingWait, expectedIn time.Duration
		expectedFits                     bool
	}{
		{true, time.Second, time.Minute, 200 * ms, true},
		{true, time.Second, 30 * ms, 30 * ms, true},
		{true, 20 * ms, time.Minute, 10 * ms, true},
		{true, 2 * ms, time.Minute, 2 * ms, true},
		{true, time.Second, 0, time.Second, false},
		{false, time.Second, time.Second, time.Second, true},
		{false, time.Second, time.Second - 1, time.Second, false},
		{false, Never, Never, Never, false},
	} {
		s := shortage{isShort: true, isEstimate: test.isEstimate, delay: test.delay}
		if retryIn, fits := s.scheduleRetry(test.remainingWait); retryIn != test.expectedIn || fits != test.expectedFits {
			t.Errorf("scheduleRetry returned %v and %v for %+v", retryIn, fits, test)
		}
	}
}

func TestFindSlowestBucket_SeveralAreShort_ReturnsFirstWithLongestDelayThatIsNoDebt(t *testing.T) {
	var a attempt
	for i, delay := range []time.Duration{1, 3, 3, 2, 9} {
		a.checks = append(a.checks, limitCheck{requestNumber: int16(i + 1), shortage: shortage{isShort: true, delay: delay}})
	}
	a.checks[4].cost = noDebt
	if slowest := a.findSlowestBucket(); slowest != &a.checks[1] {
		t.Errorf("the slowest is request %d, expected 2", slowest.requestNumber)
	}
}

func TestFinishRetry_BucketOrLaterPermitIsShort_EarmarksPermitsThatWaiterWasGiven(t *testing.T) {
	own, global := concurrency.Key{Limit: 1}, concurrency.Key{Limit: 2}
	earmarks := []concurrency.Earmark{{Key: own, WaitsFor: global, Priority: grpclimitv1.Priority_NORMAL}}
	request := store.BucketRequest{Limit: new(store.Limit)}
	forBucket := []concurrency.Earmark{{Key: own, WaitsFor: concurrency.Key{Client: request.Hash()}, Priority: grpclimitv1.Priority_NORMAL}}
	addBucket := func(isRefused, isShadow bool) func(*attempt, *waitState) {
		return func(a *attempt, _ *waitState) {
			a.requests = []store.BucketRequest{{Limit: request.Limit, Refused: isRefused}}
			a.checks = append(a.checks, limitCheck{rule: &plan.Rule{Limit: &plan.Limit{Limit: &resolver.Limit{Shadow: isShadow}}}, requestNumber: 1})
		}
	}
	for name, test := range map[string]struct {
		change   func(*attempt, *waitState)
		expected []concurrency.Earmark
	}{
		"permit is held":            {func(*attempt, *waitState) {}, earmarks},
		"permit is not held":        {func(a *attempt, _ *waitState) { a.permits[0].Held = false }, nil},
		"permit was earmarked":      {func(a *attempt, w *waitState) { a.permits[0].Held, w.earmarks = false, earmarks }, earmarks},
		"permit is adaptive":        {func(a *attempt, _ *waitState) { a.checks[0].rule.Adaptive = new(concurrency.AdaptiveLimiter) }, nil},
		"short permit is in shadow": {func(a *attempt, _ *waitState) { a.checks[1].rule.Shadow = true }, nil},
		"short permit is earlier": {func(a *attempt, _ *waitState) {
			a.checks[0].rule.Key, a.checks[1].rule.Key = resolver.KeyGlobal, resolver.KeyIP
		}, nil},
		"both are global, in order": {func(a *attempt, _ *waitState) {
			a.checks[0].rule.Key, a.checks[0].rule.Identity = resolver.KeyGlobal, 0
		}, earmarks},
		"both are global, in reverse": {func(a *attempt, _ *waitState) { a.checks[0].rule.Key = resolver.KeyGlobal }, nil},
		"tokens are there":            {addBucket(false, false), earmarks},
		"tokens are short":            {addBucket(true, false), forBucket},
		"tokens in shadow are short":  {addBucket(true, true), earmarks},
	} {
		x := execution{limiter: new(Limiter), waiting: new(waitState)}
		a := attempt{permits: []concurrency.Permit{{Key: own, Held: true}, {Key: global, Unavailable: true}}}
		a.method = &plan.Method{Method: new(resolver.Method)}
		for i, key := range []string{resolver.KeyIP, resolver.KeyGlobal} {
			rule := &plan.Rule{Limit: &plan.Limit{Identity: uint64(2 - i), Limit: &resolver.Limit{Key: key}}}
			a.checks = append(a.checks, limitCheck{rule: rule, permitNumber: int16(i + 1)})
		}
		test.change(&a, x.waiting)
		for i := range a.checks {
			a.checks[i].shortage.isShort = !a.checks[i].rule.Shadow && a.isShort(&a.checks[i])
		}
		x.finishRetry(&a)
		if !slices.Equal(x.waiting.earmarks, test.expected) {
			t.Errorf("%s: the earmarks are %v", name, x.waiting.earmarks)
		}
		if x.releaseWaitResources(); x.waiting.earmarks != nil {
			t.Errorf("%s: the earmarks are %v after their release, expected none", name, x.waiting.earmarks)
		}
	}
}

func TestRepeatedAttempts_SameLimits_KeepOneKeyPerSourceAndOneDelayPerLimit(t *testing.T) {
	keyed, global := &plan.Rule{Limit: &plan.Limit{Source: new(plan.KeySource)}}, &plan.Rule{Limit: new(plan.Limit)}
	checks := []limitCheck{{rule: keyed}, {rule: keyed}, {rule: global}}
	var keys []foundKey
	var state waitState
	for range 3 {
		keys = appendKeys(keys, checks)
		state.recordDelay(&checks[0])
	}
	if len(keys) != 1 || len(state.delayedBy) != 1 {
		t.Errorf("there are %d keys and %d delays, expected one of each", len(keys), len(state.delayedBy))
	}
}

func TestNewCall_ReplacesOuterCall_SharesItsMutexAndEndsIt(t *testing.T) {
	var x execution
	outer := x.newCall()
	x.carried = outer.takeOver()
	if inner := x.newCall(); inner.mu != outer.mu {
		t.Error("the inner call has its own mutex, expected that of the outer call, whose usage it changes")
	}
	if !outer.hasEnded() {
		t.Error("the outer call has not ended, so it could still record an admission")
	}
}
