package admission_test

// What a call reserves, is charged and has remaining, also across entry points.

import (
	"context"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"
	"weak"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// formatRemaining returns the limit, tokens and FullIn of each result of FindRemaining.
func formatRemaining(call *admission.Call) string {
	var items []string
	first, second := call.FindRemaining()
	for _, r := range []admission.Remaining{first, second} {
		if r.Quota != nil {
			items = append(items, fmt.Sprintf("%s %.4g %v", r.Quota.Limit.Name, r.Tokens, r.FullIn().Round(100*ms)))
		}
	}
	return strings.Join(items, ", ")
}

func TestFindRemaining_SeveralLimits_ReturnsOwnThenGlobalWithFewestCalls(t *testing.T) {
	const own, global = "{name: own, rate: 1/s, burst: 5}", "{name: all, rate: 1/s, burst: 3, key: global}"
	for limits, expected := range map[string]string{
		own:                 "own 4 1s",
		global:              "all 2 1s",
		own + ", " + global: "own 4 1s, all 2 1s",
		own + ", {name: all, rate: 1/s, burst: 5, key: global}":                                "own 4 1s",
		own + ", {name: equal, rate: 1/m, burst: 5}":                                           "own 4 1s",
		own + ", {name: size, rate: 1/s, burst: 40, unit: BYTES}":                              "size 30 10s",
		own + ", {name: size, rate: 1/s, burst: 60, unit: BYTES}":                              "own 4 1s",
		global + ", {name: wide, rate: 9/s, key: global}":                                      "all 2 1s",
		own + ", {name: shadow, rate: 1/s, shadow: true}":                                      "own 4 1s",
		own + ", {name: permits, max_in_flight: 1, across_replicas: true}":                     "own 4 1s",
		"{name: window, rate: 5/d, window: CALENDAR}, {name: tokens, rate: 9/s, unit: CUSTOM}": "window 4 24h0m0s",
	} {
		runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
			outer := f.admit(alice)
			Equal(t, limits, formatRemaining(outer), expected)
			Equal(t, limits+" at an inner entry point", formatRemaining(f.readmit(outer)), expected)
			Equal(t, limits+" of the replaced call", formatRemaining(outer), "")
		})
	}
}

func TestRemainingMin_PrefersOwnLimitThenFewerCalls(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: own, rate: 9/s}, {name: all, rate: 3/s, key: global}", func(t *testing.T, f *fixture) {
		own, global := f.admit(alice).FindRemaining()
		laterOwn, _ := f.admit(alice).FindRemaining()
		for _, pair := range [][2]admission.Remaining{{own, global}, {own, {}}, {laterOwn, own}} {
			Equal(t, "Min", pair[0].Min(pair[1]), pair[0])
			Equal(t, "Min, reversed", pair[1].Min(pair[0]), pair[0])
		}
	})
}

func TestFindRemaining_Budget_CountsChargesAndNotReservations(t *testing.T) {
	const limits = "{name: tokens, rate: 1/s, burst: 20, unit: CUSTOM}, {name: calls, rate: 1/s, burst: 31}, {name: size, rate: 1/s, unit: BYTES}"
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		Equal(t, "at the opening", formatRemaining(call), "tokens 20 0s")
		f.requireAdmitted(reserve(call, "tokens", 4))
		f.requireAdmitted(reserve(call, "tokens", 4))
		f.charge(call, 5)
		Equal(t, "after a charge within the reservations", formatRemaining(call), "tokens 15 5s")
		f.requireAdmitted(reserve(call, "tokens", 2))
		Equal(t, "after another reservation", formatRemaining(call), "tokens 15 5s")
		call = f.openStream(call, bidi, admission.ClientStreams, call)
		Equal(t, "at an inner entry point", formatRemaining(call), "tokens 15 5s")
		f.charge(call, 7)
		Equal(t, "after a charge above the reservations", formatRemaining(call), "tokens 8 12s")
		Equal(t, "balance", f.getBalance("tokens"), 8)
	})
}

func TestFindRemaining_InnerEntryPointSeesOtherTier_CountsNoReservation(t *testing.T) {
	config := admission.Config{Tier: func(ctx context.Context) string { return getMetadata(ctx, "tier") }}
	runWithLimiter(t, config, "{name: tokens, rate: 1/s, burst: 20, unit: CUSTOM, tiers: {pro: {rate: 2/s, burst: 20}}}", func(t *testing.T, f *fixture) {
		outer := f.admit(alice)
		f.charge(outer, 2)
		f.requireAdmitted(reserve(outer, "tokens", 5))
		inner := f.admitWith(From("192.0.2.7", "tier", "pro"), Unary, tenBytes, admission.Options{Outer: outer})
		Equal(t, "remaining", formatRemaining(inner), "tokens 18 1s")
	})
}

func TestFindRemaining_ChargeBeforeRequestOfServerStream_ForgetsFallbackKey(t *testing.T) {
	runWithLimiter(t, admission.Config{}, `{name: tokens, rate: 1/s, burst: 20, unit: CUSTOM, key: "field:text"}`, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		f.charge(call, 5)
		f.requireAdmitted(call.EnsureOpen(tenBytes))
		Equal(t, "remaining", formatRemaining(call), "tokens 20 0s")
	})
}

func TestCharge_WithinReservation_OnlyCommits(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		names := map[store.Op]string{store.Reserve: "reserve", store.Commit: "commit", store.Charge: "charge", store.Cancel: "cancel"}
		var operations []string
		f.shared.afterApply = func(op store.Op, requests []store.BucketRequest) error {
			for _, r := range requests {
				operations = append(operations, fmt.Sprint(names[op], " ", r.Cost))
			}
			return nil
		}
		for _, amount := range []int{2, 0, 3} {
			f.requireAdmitted(reserve(call, "tokens", amount))
		}
		f.charge(call, 3)
		f.charge(call, 3)
		f.requireAdmitted(reserve(call, "tokens", 4))
		f.charge(call, 1)
		call.Finish(nil)
		call.Finish(nil)
		f.charge(call, 1)
		Equal(t, "operations", strings.Join(operations, ", "), "reserve 2, reserve 3, commit 2, commit 1, commit 2, charge 1, reserve 4, commit 1, cancel 3, charge 1")
	})
}

func TestReserveAndCharge_InvalidUse_FailAndSpendNothing(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond+", {name: calls, rate: 9/s}", func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		RequireErrorContains(t, admission.Charge(call, "tokens", -1), "must not be negative")
		RequireErrorContains(t, admission.Charge(alice, "tokens", 1), "pass the handler's context")
		RequireErrorContains(t, admission.Charge(call, "tokns", 1), `"tokens"`)
		RequireErrorContains(t, admission.Charge(call, "calls", 1), `no CUSTOM limit named "calls"`)
		Contains(t, formatResult(reserve(call, "tokens", -1)), "must not be negative")
		Contains(t, formatResult(reserve(call, "unknown", 0)), "no CUSTOM limit")
		ctx, cancel := context.WithCancel(call)
		cancel()
		Equal(t, "with a cancelled context", formatResult(reserve(ctx, "tokens", 1)), "context canceled")
		Equal(t, "of no tokens", formatResult(reserve(ctx, "tokens", 0)), "ok")
		call.Finish(nil)
		Contains(t, formatResult(reserve(call, "tokens", 1)), `Reserve("tokens", 1): the call has finished`)
		Equal(t, "balance", f.getBalance("tokens"), 10)
		f.charge(f.admit(alice), 10)
		f.assertCall(alice, "tokens 100ms")
	})
}

func TestReserve_SecondLimiterRefuses_CancelsOnlyThatReservation(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		outer, _, err := newLimiter(t, admission.Config{}, ServerLimits("{name: tokens, rate: 4/s, unit: CUSTOM}")).Admit(alice, Unary, nil, admission.Options{})
		RequireNoError(t, err)
		call := f.admit(outer)
		f.requireAdmitted(reserve(call, "tokens", 3))
		Equal(t, "result", formatResult(reserve(call, "tokens", 2)), "tokens 250ms")
		Equal(t, "balance", f.getBalance("tokens"), 7)
		f.charge(call, 5)
		Equal(t, "remaining", formatRemaining(call), "tokens 5 500ms")
	})
}

func TestReserve_WaitsWithContextOfItsOwn_EndsWithThat(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: tokens, rate: 1/m, unit: CUSTOM, max_wait: 1h}", func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		f.charge(call, 1)
		Equal(t, "result", formatResult(reserve(withCancelAfter(call, time.Second), "tokens", 1)), "context canceled")
	})
}

func TestCharge_CallIsCancelled_FunctionsGetLiveContext(t *testing.T) {
	config := admission.Config{Tier: func(ctx context.Context) string {
		Equal(t, "error of the Tier function's context", ctx.Err(), nil)
		return ""
	}}
	runWithLimiter(t, config, "{name: tokens, rate: 9/s, unit: CUSTOM, tiers: {pro: {rate: 99/s}}}", func(t *testing.T, f *fixture) {
		outer := f.admit(alice)
		inner := f.openStream(outer, bidi, admission.ClientStreams, outer)
		inner.Finish(nil)
		f.charge(inner, 1)
		f.requireAdmitted(reserve(outer, "tokens", 2))
		Equal(t, "balance", f.getBalance("tokens"), 6)
	})
}

func TestCharge_StoreOfInnerLimiterFails_ChargesOuterAndReturnsError(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		failing := &sharedStore{Store: f.State().Store}
		call, _, err := newLimiter(t, admission.Config{Store: failing}, ServerLimits("{name: tokens, rate: 9/s, unit: CUSTOM, key: global}")).Admit(f.admit(alice), Unary, nil, admission.Options{})
		RequireNoError(t, err)
		failing.afterApply = func(store.Op, []store.BucketRequest) error { return store.ErrUnavailable }
		Equal(t, "error", admission.Charge(call, "tokens", 3), store.ErrUnavailable)
		Equal(t, "balance", f.getBalance("tokens"), 7)
	})
}

func TestFindCall_InContext_MatchesLimiterMethodAndRequest(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{rate: 99/s}", func(t *testing.T, f *fixture) {
		keep := admission.Options{KeepsCall: true}
		call, httpJob := f.admit(alice), f.admitWith(alice, Unary, &http.Request{}, keep)
		overHTTP := f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{KeepsCall: true, IsFromAdapter: true})
		unread, unnamed := f.admitWith(alice, Unary, nil, keep), f.admitWith(alice, "", nil, keep)
		foreign, _, _ := newLimiter(t, admission.Config{}, ServerLimits("{rate: 9/s}")).Admit(call, Unary, tenBytes, keep)
		finished, finishedJob := f.admit(alice), f.admit(call)
		finished.Finish(nil)
		finishedJob.Finish(nil)
		for name, test := range map[string]struct {
			ctx                         context.Context
			method                      string
			req                         any
			expectedOuter, expectedSame *admission.Call
		}{
			"same call":              {call, Unary, tenBytes, call, call},
			"no leading slash":       {call, Unary[1:], tenBytes, call, call},
			"within another limiter": {foreign, Unary, tenBytes, call, call},
			"other request":          {call, Unary, &testv1.Message{}, call, nil},
			"other method":           {call, Other, tenBytes, nil, nil},
			"no method":              {unnamed, "", nil, nil, nil},
			"request was not read":   {unread, Unary, tenBytes, unread, unread},
			"HTTP":                   {overHTTP, Unary, tenBytes, overHTTP, overHTTP},
			"HTTP, other method":     {overHTTP, Other, tenBytes, overHTTP, nil},
			"HTTP job, other method": {httpJob, Other, tenBytes, nil, nil},
			"finished":               {finished, Unary, tenBytes, nil, nil},
			"finished job":           {finishedJob, Unary, tenBytes, call, call},
			"no call":                {alice, Unary, tenBytes, nil, nil},
		} {
			Equal(t, name+": FindOuterCall is as expected", f.FindOuterCall(test.ctx, test.method) == test.expectedOuter, true)
			Equal(t, name+": FindSameCall is as expected", f.FindSameCall(test.ctx, test.method, test.req) == test.expectedSame, true)
		}
		Equal(t, "a request that is not comparable matches", f.FindSameCall(f.admitWith(alice, Unary, []byte{1}, keep), Unary, []byte{1}) != nil, false)
	})
}

func TestReadmit_OuterIsFinishedOrAlreadyReplaced_PaysAgain(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 9/h}, {name: messages, rate: 9/h, unit: MESSAGES}", func(t *testing.T, f *fixture) {
		outer := f.admit(alice)
		f.readmit(outer)
		f.requireAdmitted(outer.Receive(tenBytes))
		Equal(t, "messages, after one on the replaced call", f.getBalance("messages"), 8)
		f.takeEvents()
		f.readmit(outer)
		f.assertEvents("calls admitted, messages admitted")
		outer = f.admit(alice)
		outer.Finish(nil)
		f.takeEvents()
		f.readmit(outer)
		f.assertEvents("calls admitted, messages admitted")
		Equal(t, "calls", f.getBalance("calls"), 5)
	})
}

func TestReadmit_InnerEntryPointRefuses_RefundsAllOfOuter(t *testing.T) {
	const limits = "{name: calls, rate: 9/h}, {name: permits, max_in_flight: 1}"
	runWithLimiter(t, admission.Config{}, ServerLimits(limits)+"\nmethods: {"+Other+": {limits: [{name: blocked, rate: 0/s}]}}", func(t *testing.T, f *fixture) {
		_, refusal, err := f.Admit(alice, Other, nil, admission.Options{Outer: f.admit(alice)})
		Equal(t, "result", formatResult(refusal, err), "blocked never")
		Equal(t, "tokens and permits", [2]float64{f.getBalance("calls"), f.getBalance("permits")}, [2]float64{9, 1})
	})
}

func TestReadmit_BodyWasReadInManyParts_RefundsWhatHasNotRefilled(t *testing.T) {
	const limits = `{name: bucket, rate: 1/s, burst: 1000, unit: BYTES}, {name: window, rate: 1000/d, window: CALENDAR, unit: BYTES}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		request := &http.Request{RemoteAddr: "192.0.2.1:4000"}
		outer := f.admitWith(alice, Unary, request, admission.Options{KeepsCall: true})
		readBody := func() {
			for range 40 {
				f.requireAdmitted(outer.ReceiveBody(5))
			}
		}
		assertBalances := func(what string, bucket, window float64) {
			t.Helper()
			Equal(t, what, [2]float64{f.getBalance("bucket"), f.getBalance("window")}, [2]float64{bucket, window})
		}
		readBody()
		outer = f.admitWith(outer, Unary, request, admission.Options{Outer: outer})
		assertBalances("balances at a second HTTP entry point", 800, 800)
		time.Sleep(time.Hour)
		readBody()
		f.assertCall(alice, "ok")
		f.readmit(outer)
		// The first bytes of the body pay for its message, and the token bucket has refilled those.
		assertBalances("balances with two messages charged", 990, 980)
	})
}

func TestFindRemaining_LargeCharge_CountsOneTokenPerFurtherCall(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: tokens, rate: 100/s, unit: CUSTOM}, {name: calls, rate: 1/s, burst: 31}", func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		f.charge(call, 50)
		Equal(t, "remaining", formatRemaining(call), "calls 30 1s")
	})
}

func TestCharge_ShadowLimitRefusedCall_ChargesEnforcedLimitsOnly(t *testing.T) {
	const shadow = "{name: tokens, rate: 1/s, unit: CUSTOM, key: global, shadow: %t}"
	policyText := ServerLimits(tenTokensPerSecond) + formatMethodLimits(Unary, fmt.Sprintf(shadow, true))
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, policyText, func(t *testing.T, f *fixture) {
		outer := f.admit(alice)
		f.charge(outer, 1)
		time.Sleep(time.Minute)
		f.charge(f.admit(bob), 1)
		call := f.readmit(outer)
		charges := f.recordCosts(store.Charge)
		f.charge(call, 3)
		f.reload(fmt.Sprintf("methods: {%s: {limits: ["+shadow+"]}}", Unary, false))
		f.charge(call, 4)
		Equal(t, "charges", fmt.Sprint(*charges), "[3 4]")
	})
}

func TestFinish_OverrideBeganAfterReservation_RefundCarriesIt(t *testing.T) {
	const limit = "{name: limit, rate: 10/s, unit: CUSTOM}"
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limit, func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		f.requireAdmitted(reserve(call, "limit", 5))
		f.reload(addOverrides(limit, formatOverride("rate: 99/s", time.Minute)))
		call.Finish(nil)
		refund := (*f.shared.lastRequests.Load())[0]
		Equal(t, "present burst", refund.FindPresentLimit().Burst, 99)
		Equal(t, "burst without the override", refund.BaseLimit.Burst, 10)
	})
}

func TestPooledCall_ReloadAddsResponseLimit_IsNotChargedAndKeepsNoKeyAlive(t *testing.T) {
	const limit = "{name: permits, max_in_flight: 1, across_replicas: true, key: 'metadata:k'}"
	l := newLimiter(t, admission.Config{}, ServerLimits(limit))
	secret := strings.Repeat("x", 100)
	call, _, err := l.Admit(From("192.0.2.7", "k", secret), Unary, nil, admission.Options{})
	RequireNoError(t, err)
	RequireNoError(t, l.Update(Policy(t, ServerLimits(limit+", {name: size, rate: 1/s, unit: RESPONSE_BYTES}"))))
	Equal(t, "error of ChargeResponse", call.ChargeResponse(unmeasurable), nil)
	call.Finish(nil)
	weakSecret := weak.Make(unsafe.StringData(secret))
	runtime.GC()
	Equal(t, "the key is alive", weakSecret.Value() != nil, false)
	runtime.KeepAlive(call)
}

func TestUpdate_FreesFirstPolicy(t *testing.T) {
	var config admission.Config
	config.Sources.Policy, config.Sources.IgnoreAnnotations = Policy(t, ServerLimits("{rate: 1/s}")), true
	first := weak.Make(config.Sources.Policy)
	l, err := admission.New(config)
	RequireNoError(t, err)
	defer l.Close()
	RequireNoError(t, l.Update(Policy(t, ServerLimits("{rate: 2/s}"))))
	runtime.GC()
	Equal(t, "the first policy is alive", first.Value() != nil, false)
}

func TestFinish_ReservedUnderOverrideOfUnlimitedQuota_Refunds(t *testing.T) {
	policyText := addOverrides("{name: limit, rate: unlimited, unit: CUSTOM}", formatOverride("rate: 10/h", time.Minute))
	runWithLimiter(t, admission.Config{}, policyText, func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		f.requireAdmitted(reserve(call, "limit", 5))
		call.Finish(nil)
		Equal(t, "balance", f.getBalance("limit"), 10)
	})
}

func TestCharge_ClientIsBlockedMeanwhile_CountsOnceBlockEndsAndIsNotRemaining(t *testing.T) {
	const limit = "{name: limit, rate: 10/1000d, unit: CUSTOM}"
	runWithLimiter(t, admission.Config{}, limit, func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		f.reload(addOverrides(limit, formatOverride("rate: 0/s", time.Second)))
		RequireNoError(t, admission.Charge(call, "limit", 4))
		Equal(t, "remaining", formatRemaining(call), "limit 10 0s")
		time.Sleep(time.Minute)
		Equal(t, "balance", f.getBalance("limit"), 6)
	})
}
