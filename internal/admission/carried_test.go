package admission_test

// What an inner entry point takes over from an outer one.

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/store"
)

var proAlice = From("192.0.2.7", "tier", "pro")

func getTier(ctx context.Context) string { return getMetadata(ctx, "tier") }

// recordCosts returns the costs of the shared store's requests with op, from now on.
func (f *fixture) recordCosts(op store.Op) *[]float64 {
	costs := new([]float64)
	f.shared.afterApply = func(applied store.Op, requests []store.BucketRequest) error {
		for i := 0; applied == op && i < len(requests); i++ {
			*costs = append(*costs, requests[i].Cost)
		}
		return nil
	}
	return costs
}

func formatMethodLimits(method, limits string) string {
	return "\nmethods: {" + method + ": {limits: [" + limits + "]}}"
}

func TestReadmit_QuotaChangesByReloadOrOverride_DoesNotAskStoreAgain(t *testing.T) {
	const limit = "{name: limit, rate: 9/h, tiers: {pro: {rate: 99/h}}}"
	overridden := addOverrides(limit, formatOverride("rate: 5/h", time.Minute))
	permanent := "{name: limit, rate: 9/h, overrides: {'" + aliceLabel + "': {rate: 5/h}}}"
	for name, test := range map[string]struct {
		before, after     string
		delay             time.Duration
		inner             context.Context
		expectedTakeCount int
	}{
		"reload":                    {limit, "{name: limit, rate: 8/h}", 0, alice, 0},
		"override begins":           {limit, overridden, 0, alice, 0},
		"permanent override begins": {limit, permanent, 0, alice, 0},
		"override ends":             {overridden, overridden, time.Hour, alice, 0},
		"tier under an override":    {overridden, overridden, 0, proAlice, 0},
		"tier":                      {limit, limit, 0, proAlice, 1},
	} {
		runWithLimiter(t, admission.Config{Store: new(sharedStore), Tier: getTier}, test.before, func(t *testing.T, f *fixture) {
			outer := f.admit(alice)
			f.reload(test.after)
			time.Sleep(test.delay)
			takes := f.recordCosts(store.Take)
			f.admitWith(test.inner, Unary, tenBytes, admission.Options{Outer: outer})
			Equal(t, name+": takes", len(*takes), test.expectedTakeCount)
		})
	}
}

func TestReadmit_WholeBudgetIsReserved_PassesIfInnerTierAllowsReservation(t *testing.T) {
	for _, test := range []struct {
		window, proRate string
		inner           context.Context
		expected        error
	}{
		{"", "5/h", alice, nil},
		{"", "10/2h", proAlice, nil},
		{"", "5/h", proAlice, admission.ErrRefused},
		{"window: SLIDING, ", "10/2h", proAlice, nil},
		{"window: SLIDING, ", "5/h", proAlice, admission.ErrRefused},
	} {
		limit := "{name: tokens, rate: 10/h, unit: CUSTOM, " + test.window + "tiers: {pro: {rate: " + test.proRate + "}}}"
		runWithLimiter(t, admission.Config{Tier: getTier}, limit, func(t *testing.T, f *fixture) {
			outer := f.admit(alice)
			f.requireAdmitted(reserve(outer, "tokens", 10))
			_, _, err := f.Admit(test.inner, Unary, tenBytes, admission.Options{Outer: outer})
			Equal(t, limit, err, test.expected)
		})
	}
}

func TestReadmit_ReadsOfBody_AreMergedOnlyWhereRefundStaysExact(t *testing.T) {
	const bucket, window = "{name: bucket, rate: 1/s, burst: 1000, unit: BYTES}", "{name: window, rate: 1000/d, window: CALENDAR, unit: BYTES}"
	fives := func(count int) string { return strings.Repeat("5 ", count) }
	for name, test := range map[string]struct {
		limits     string
		readCount  int
		beforeLast func(*fixture)
		expected   string
	}{
		"few reads":       {bucket + ", " + window, 2, func(*fixture) {}, "5 15 5 5"},
		"many reads":      {bucket, 20, func(*fixture) {}, fives(15) + "30"},
		"partly refilled": {bucket, 20, func(*fixture) { time.Sleep(90 * time.Second) }, fives(15) + "15"},
		"later in window": {window, 3, func(*fixture) { time.Sleep(time.Hour) }, "20"},
		"next window":     {window, 3, func(*fixture) { time.Sleep(24 * time.Hour) }, "15 5"},
		"change of quota": {window, 3, func(f *fixture) { f.reload(strings.Replace(window, "1000", "2000", 1)) }, "15 5"},
		"store's fallback": {window, 3, func(f *fixture) {
			f.shared.afterApply = func(_ store.Op, requests []store.BucketRequest) error { requests[0].Fallback = true; return nil }
		}, "15 5"},
	} {
		runWithLimiter(t, admission.Config{Store: new(sharedStore)}, test.limits, func(t *testing.T, f *fixture) {
			outer := f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{KeepsCall: true})
			for range test.readCount {
				f.requireAdmitted(outer.ReceiveBody(5))
			}
			test.beforeLast(f)
			f.requireAdmitted(outer.ReceiveBody(5))
			refunds := f.recordCosts(store.Refund)
			outer = f.admitWith(outer, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{Outer: outer, IsPreflight: true})
			Equal(t, name+": refunds at a preflight", len(*refunds), 0)
			for _, replaced := range []*admission.Call{outer, outer} { // its message has no bytes, so all are refunded
				inner := f.admitWith(replaced, Unary, nil, admission.Options{Outer: replaced})
				f.admitWith(inner, Unary, nil, admission.Options{Outer: inner})
			}
			Equal(t, name+": refunds", fmt.Sprintf("%.3g", *refunds), "["+test.expected+"]")
		})
	}
}

func TestReadmit_UserFunctionPanics_ReturnsAllOfOuter(t *testing.T) {
	config := admission.Config{Tier: func(ctx context.Context) string {
		if getTier(ctx) != "" {
			panic("on purpose")
		}
		return ""
	}}
	const limits = `{name: permits, max_in_flight: 1}, {name: calls, rate: 9/h, tiers: {pro: {rate: 99/h}}}, {name: text, rate: 9/h, key: "field:text"}`
	runWithLimiter(t, config, limits, func(t *testing.T, f *fixture) {
		assertPanics := func(do func()) {
			defer func() {
				Equal(t, "panic", recover(), "on purpose")
				Equal(t, "permits and tokens", [2]float64{f.getBalance("permits"), f.getBalance("calls")}, [2]float64{1, 9})
			}()
			do()
		}
		assertPanics(func() { f.admitWith(proAlice, Unary, tenBytes, admission.Options{Outer: f.admit(alice)}) })
		stream := f.openStream(proAlice, serverStream, admission.OnlyServerStreams, f.admit(alice))
		assertPanics(func() { _, _ = stream.EnsureOpen(tenBytes) })
		Contains(t, formatResult(stream.EnsureOpen(tenBytes)), "panicked")
		Equal(t, "error of the stream's context", stream.Err(), context.Canceled)
	})
}

func TestReadmit_WaitsForPermit_RepeatsNoEvent(t *testing.T) {
	policyText := ServerLimits("{name: calls, rate: 9/s, key: global, fair: true}") + formatMethodLimits(Unary, "{name: permits, max_in_flight: 1, max_wait: 1m}")
	runWithLimiter(t, admission.Config{}, policyText, func(_ *testing.T, f *fixture) {
		f.startCall(alice, "holder", time.Second)
		outer := f.admitWith(alice, Other, tenBytes, admission.Options{KeepsCall: true})
		f.takeEvents()
		f.readmit(f.readmit(outer))
		f.assertEvents("permits delayed 1s")
	})
}

func TestReadmit_OuterOnlyCheckedForDebt_ReportsMessage(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: messages, rate: 9/s, unit: MESSAGES}", func(t *testing.T, f *fixture) {
		outer := f.openStream(alice, Unary, admission.UnknownShape, nil)
		Equal(t, "remaining", formatRemaining(outer), "")
		f.readmit(outer)
		f.assertEvents("messages admitted")
	})
}

func TestReadmit_ShadowLimitIsEnforcedMeanwhile_ReportsRefusalAndNoSecondMissingKey(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/s, key: 'metadata:user', shadow: true}", func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		outer := f.admit(alice)
		f.reload("{name: calls, rate: 1/s, key: 'metadata:user'}")
		f.takeEvents()
		_, _, _ = f.Admit(alice, Unary, tenBytes, admission.Options{Outer: outer})
		f.assertEvents("calls refused 1s")
	})
}

func TestReadmit_AdaptiveLimitWasReplaced_HoldsPermitOfNewOne(t *testing.T) {
	runWithLimiter(t, admission.Config{}, adaptiveLimit, func(_ *testing.T, f *fixture) {
		outer := f.admit(alice)
		f.reload("{rate: 1/s}")
		f.reload(adaptiveLimit)
		f.readmit(outer)
		f.assertAdaptiveHeld("of the new limit", 1)
	})
}

func TestReadmit_RefusedAfterDeadline_IsNoExpiryForAdaptiveLimit(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "methods: {"+Unary+": {limits: ["+adaptiveLimit+"]}, "+Other+": {limits: [{rate: 0/s}]}}", func(t *testing.T, f *fixture) {
		for range 100 {
			outer := f.admit(lateContext{alice, time.Now().Add(5 * ms)})
			time.Sleep(10 * ms)
			_, _, _ = f.Admit(outer, Other, nil, admission.Options{Outer: outer})
			Equal(t, "is limiting", f.findLimit("adaptive").Adaptive.IsLimiting(), false)
		}
	})
}

func TestCharge_OnlyOneOfTwoCallsIsCovered_ChargesThatOne(t *testing.T) {
	runWithLimiter(t, admission.Config{}, ServerLimits("{rate: 9/s}")+formatMethodLimits(Unary, tenTokensPerSecond), func(t *testing.T, f *fixture) {
		outer := f.admit(alice)
		f.charge(outer, 1)
		f.admitWith(outer, Other, tenBytes, admission.Options{Outer: outer})
		RequireErrorContains(t, admission.Charge(outer, "tokens", 1), "give the limit unit: CUSTOM") // it is a call of Other now
		uncovered := f.admitWith(alice, Other, tenBytes, admission.Options{KeepsCall: true})
		RequireErrorContains(t, admission.Charge(uncovered, "tokens", 1), "give the limit unit: CUSTOM")
		f.charge(f.admit(uncovered), 2)
		Equal(t, "balance", f.getBalance("tokens"), 7)
	})
}

func TestReadmit_BodyWasRead_MessagePaysOrIsRefundedOnlyTheDifference(t *testing.T) {
	const limits = "{name: window, rate: 99/d, window: CALENDAR, unit: BYTES}, {name: bucket, rate: 99/h, unit: BYTES}"
	for readCount, expected := range map[int]string{2: "takes [4 4], refunds []", 5: "takes [], refunds [5 2 3]"} {
		runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limits, func(t *testing.T, f *fixture) {
			outer := f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{KeepsCall: true})
			for range readCount {
				f.requireAdmitted(outer.ReceiveBody(3))
			}
			costs := map[store.Op][]float64{}
			f.shared.afterApply = func(op store.Op, requests []store.BucketRequest) error {
				for _, r := range requests {
					costs[op] = append(costs[op], r.Cost)
				}
				return nil
			}
			f.readmit(f.readmit(outer))
			Equal(t, "costs", fmt.Sprintf("takes %v, refunds %v", costs[store.Take], costs[store.Refund]), expected)
		})
	}
}

func TestCharge_ContextOfEarlierPass_ChargesOnlyKeyOfThatPass(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		outer := f.admit(bob)
		first := f.admitWith(outer, Unary, tenBytes, admission.Options{Outer: outer})
		f.admitWith(alice, Unary, tenBytes, admission.Options{Outer: outer})
		f.charge(first, 1)
		f.charge(outer, 2)
		Equal(t, "balance of the last pass", f.getBalance("tokens"), 8)
	})
}

func TestReadmit_BodyWasReadUnderOtherKeyOrTier_IsRefundedAndMessagePaysInFull(t *testing.T) {
	const limit = "{name: size, rate: 99/h, unit: BYTES, tiers: {pro: {rate: 999/h}}}"
	for _, inner := range []context.Context{bob, proAlice} {
		runWithLimiter(t, admission.Config{Store: new(sharedStore), Tier: getTier}, limit, func(t *testing.T, f *fixture) {
			outer := f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{KeepsCall: true})
			f.requireAdmitted(outer.ReceiveBody(3))
			refunds := f.recordCosts(store.Refund)
			f.admitWith(inner, Unary, tenBytes, admission.Options{Outer: outer})
			Equal(t, "refunds", fmt.Sprint(*refunds), "[3]")
			Equal(t, "cost of the message", (*f.shared.lastRequests.Load())[0].Cost, 10)
		})
	}
}
