package admission_test

// What each operation costs, and the state that a call keeps between its messages.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

const tenTokensPerSecond = "{name: tokens, rate: 10/s, unit: CUSTOM}"

func TestOperations_LimitInEachUnit_CheckAndSpendWhatTheyCount(t *testing.T) {
	const limits = `{name: calls, rate: 100/h}, {name: permits, max_in_flight: 100}, {name: messages, rate: 100/h, unit: MESSAGES},
 {name: bytes, rate: 100/h, unit: BYTES}, {name: tokens, rate: 100/h, unit: CUSTOM},
 {name: replies, rate: 100/h, unit: RESPONSE_MESSAGES}, {name: reply-bytes, rate: 100/h, unit: RESPONSE_BYTES}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		spent := map[string]float64{}
		// assertCosts lists the limits that were asked or charged since its last call, with the tokens spent.
		assertCosts := func(what, expected string) {
			t.Helper()
			var costs []string
			events := ", " + f.takeEvents()
			for _, name := range strings.Fields("calls permits messages bytes tokens replies reply-bytes") {
				total := 100 - f.getBalance(name)
				if total != spent[name] || strings.Contains(events, ", "+name+" admitted") {
					costs = append(costs, fmt.Sprint(name, "=", total-spent[name]))
				}
				spent[name] = total
			}
			Equal(t, what, strings.Join(costs, " "), expected)
		}
		call := f.admit(alice)
		assertCosts("unary call", "calls=1 permits=1 messages=1 bytes=10 tokens=0 replies=0 reply-bytes=0")
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("")
		assertCosts("unary response", "replies=1 reply-bytes=10")
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("replies admitted, reply-bytes admitted")
		assertCosts("second response", "replies=1 reply-bytes=10")

		call = f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{})
		assertCosts("HTTP request", "calls=1 permits=1 messages=1 bytes=0 tokens=0 replies=0")
		f.requireAdmitted(call.ReceiveBody(0))
		assertCosts("start of a body", "")
		f.requireAdmitted(call.ReceiveBody(3))
		assertCosts("request body", "bytes=3")
		f.requireAdmitted(call.SendBody(4))
		assertCosts("response body", "reply-bytes=4")
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("")
		assertCosts("HTTP response", "replies=1 reply-bytes=10")

		f.admitWith(alice, bidi, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{})
		assertCosts("HTTP request for a streaming method", "calls=1 permits=1 messages=1 bytes=0 tokens=0")
		call = f.admitWith(alice, serverStream, tenBytes, admission.Options{})
		assertCosts("streaming method with a request", "calls=1 permits=1 messages=1 bytes=10 tokens=0")
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("replies admitted, reply-bytes admitted")
		assertCosts("its first response", "replies=1 reply-bytes=10")

		call = f.openStream(alice, bidi, admission.ClientStreams, nil)
		assertCosts("stream", "calls=1 permits=1 tokens=0")
		f.requireAdmitted(call.Receive(tenBytes))
		assertCosts("message", "messages=1 bytes=10 tokens=0")

		call = f.openStream(alice, bidi, admission.Outgoing, nil)
		assertCosts("client's stream", "calls=1 permits=1 tokens=0")
		f.requireAdmitted(call.Send(tenBytes))
		assertCosts("client's message", "messages=1 bytes=10")

		f.admitWith(alice, bidi, tenBytes, admission.Options{IsPreflight: true})
		assertCosts("preflight, which has buckets of its own", "calls=0 permits=0")
	})
}

func TestPreflight_CostsAnEighthAndNeverWaits(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/s, max_wait: 1m}", func(t *testing.T, f *fixture) {
		options := admission.Options{IsPreflight: true}
		for range 8 {
			f.admitWith(alice, Unary, nil, options)
		}
		_, refusal, err := f.Admit(alice, Unary, nil, options)
		Equal(t, "ninth preflight", formatResult(refusal, err), "calls 125ms")
	})
}

func TestSend_BudgetOverdrawn_AllowsFirstReplyToEachMessage(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		for range 3 {
			f.requireAdmitted(call.Receive(tenBytes))
			f.charge(call, 10)
			f.charge(call, 1)
			Equal(t, "first reply", formatResult(call.Send(tenBytes)), "ok")
			Equal(t, "reply with no further charge", formatResult(call.Send(tenBytes)), "ok")
			f.charge(call, 1)
			Equal(t, "reply after a further charge", formatResult(call.Send(tenBytes)), "tokens 300ms")
			time.Sleep(time.Minute)
		}
	})
}

func TestSend_AfterCharges_ChecksOnlyBudgetThatWasFoundSpent(t *testing.T) {
	for _, test := range []struct {
		limit    string
		amounts  []int
		expected string
	}{
		{tenTokensPerSecond, []int{9, 50}, ""},
		{tenTokensPerSecond, []int{50, 0}, ""},
		{"{name: tokens, rate: 10/s, unit: CUSTOM, shadow: true}", []int{50, 1}, "tokens shadow_refused 4.2s"},
		{tenTokensPerSecond, []int{10, 1}, "tokens refused 200ms"},
	} {
		runWithLimiter(t, admission.Config{}, test.limit, func(_ *testing.T, f *fixture) {
			call := f.openStream(alice, bidi, admission.ClientStreams, nil)
			f.requireAdmitted(call.Send(tenBytes))
			for _, amount := range test.amounts {
				f.charge(call, amount)
			}
			f.takeEvents()
			_, _ = call.Send(tenBytes)
			f.assertEvents(test.expected)
		})
	}
}

func TestSend_ReloadBlocksBudget_FailsAfterNextCharge(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		f.requireAdmitted(call.Send(tenBytes))
		f.reload("{name: tokens, rate: 0/s, unit: CUSTOM}")
		f.charge(call, 1)
		Equal(t, "reply", formatResult(call.Send(tenBytes)), "tokens never")
	})
}

func TestOpenStream_SenderInDebt_WaitsUnlessOutgoingOrRequestWasRead(t *testing.T) {
	const limits = `{name: bytes, rate: 2/s, unit: BYTES}, {name: calls, rate: 9/s, key: "field:text"}`
	for shape, expected := range map[admission.Shape]time.Duration{admission.ClientStreams: 4 * time.Second, admission.Outgoing: 0, admission.OnlyServerStreams: 0} {
		runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			f.requireAdmitted(f.openStream(alice, serverStream, shape, nil).EnsureOpen(tenBytes))
			Equal(t, fmt.Sprint("wait of shape ", shape), f.Now().Round(ms), expected)
		})
	}
}

func TestOpenStream_LimitReadsRequest_IsDeferredOnlyForServerStream(t *testing.T) {
	for _, test := range []struct {
		method     string
		shape      admission.Shape
		isDeferred bool
	}{
		{serverStream, admission.UnknownShape, true},
		{serverStream, admission.ClientStreams, false},
		{bidi, admission.UnknownShape, false},
		{Unary, admission.UnknownShape, false},
	} {
		runWithLimiter(t, admission.Config{}, `{name: calls, rate: 9/s, key: "field:text"}`, func(t *testing.T, f *fixture) {
			call := f.openStream(alice, test.method, test.shape, nil)
			Equal(t, fmt.Sprint("deferred, for ", test), f.takeEvents() == "", test.isDeferred)
			f.requireAdmitted(call.EnsureOpen(tenBytes))
			Equal(t, fmt.Sprint("admitted by its request, for ", test), f.takeEvents() == "calls admitted", test.isDeferred)
		})
	}
}

func TestEnsureOpen_ShadowLimitReadsRequest_IsAskedOnceWithRequest(t *testing.T) {
	const limits = `{name: calls, rate: 9/s}, {name: early, rate: 9/s, shadow: true}, {name: late, rate: 9/s, key: "field:text", shadow: true}`
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		call := f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		f.requireAdmitted(call.EnsureOpen(nil))
		f.assertEvents("calls admitted, early admitted")
		f.requireAdmitted(call.EnsureOpen(tenBytes))
		f.requireAdmitted(call.EnsureOpen(tenBytes))
		f.assertEvents("late admitted")

		outer := f.admitWith(alice, serverStream, tenBytes, admission.Options{KeepsCall: true})
		f.assertEvents("calls admitted, early admitted, late admitted")
		f.requireAdmitted(f.openStream(outer, serverStream, admission.OnlyServerStreams, outer).EnsureOpen(tenBytes))
		f.assertEvents("")

		f.requireAdmitted(f.openStream(alice, bidi, admission.ClientStreams, nil).EnsureOpen(tenBytes))
		f.assertEvents("calls admitted, early admitted, late admitted, late key_missing")
	})
}

func TestEnsureOpen_OpeningIsRefused_RepeatsRefusalAndCancelsContext(t *testing.T) {
	runWithLimiter(t, admission.Config{}, `{name: calls, rate: 0/s, key: "field:text"}`, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		for range 2 {
			Equal(t, "result", formatResult(call.EnsureOpen(tenBytes)), "calls never")
		}
		Equal(t, "cause", context.Cause(call), admission.ErrRefused)
		f.assertEvents("calls refused never")
	})
}

func TestEnsureOpen_CallHasEnded_AcquiresNothing(t *testing.T) {
	const limits = `{name: calls, rate: 9/h}, {name: permits, max_in_flight: 9}, {name: text, rate: 9/h, key: "field:text"}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		call.ReleasePermits(nil)
		Equal(t, "result of a finished call", formatResult(call.EnsureOpen(tenBytes)), context.Canceled.Error())
		call = f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		f.openStream(call, serverStream, admission.OnlyServerStreams, call)
		Equal(t, "result of a replaced call", formatResult(call.EnsureOpen(tenBytes)), "ok")
		Equal(t, "tokens", f.getBalance("calls"), 9)
		Equal(t, "permits", f.getBalance("permits"), 9)
	})
}

func TestFinish_Stream_CancelsContextWithResult(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: permits, max_in_flight: 1}", func(t *testing.T, f *fixture) {
		call, result := f.openStream(alice, bidi, admission.ClientStreams, nil), errors.New("handler failed")
		call.ReleasePermits(result)
		Equal(t, "error after ReleasePermits", call.Err(), nil)
		call.Finish(result)
		Equal(t, "cause after Finish", context.Cause(call), result)
		Equal(t, "permits", f.getBalance("permits"), 1)
	})
}

func TestChargeResponse_Fails_OnlyIfResponseCannotBeMeasured(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, "{rate: 99/s, unit: RESPONSE_BYTES}", func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		Equal(t, "fails for a response with no size", call.ChargeResponse(unmeasurable) != nil, true)
		f.shared.afterApply = func(store.Op, []store.BucketRequest) error { return store.ErrUnavailable }
		Equal(t, "error during an outage", call.ChargeResponse(tenBytes), nil)
	})
}

func TestReceive_MessageCannotBeMeasured_FailsUnlessLimitIsInShadow(t *testing.T) {
	for _, isShadow := range []bool{false, true} {
		runWithLimiter(t, admission.Config{}, fmt.Sprintf("{rate: 99/s, unit: BYTES, shadow: %t}", isShadow), func(t *testing.T, f *fixture) {
			_, err := f.openStream(alice, bidi, admission.ClientStreams, nil).Receive(unmeasurable)
			Equal(t, "passes", err == nil, isShadow)
		})
	}
}

func TestReceive_NotAdmitted_ChargesWhatWasRead(t *testing.T) {
	const limits = "{name: messages, rate: 1/s, unit: MESSAGES, max_wait: %s}, {name: bytes, rate: 10/m, burst: 25, unit: BYTES}"
	runWithLimiter(t, admission.Config{}, fmt.Sprintf(limits, "0s"), func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		f.requireAdmitted(call.Receive(tenBytes))
		Equal(t, "refusal, with the delay for the charged bytes", formatResult(call.Receive(tenBytes)), "messages 30s")
		Equal(t, "messages and bytes", [2]float64{f.getBalance("messages"), f.getBalance("bytes")}, [2]float64{0, 5})
	})
	runWithLimiter(t, admission.Config{}, fmt.Sprintf(limits, "1m"), func(t *testing.T, f *fixture) {
		call := f.openStream(withCancelAfter(alice, 600*ms), bidi, admission.ClientStreams, nil)
		f.requireAdmitted(call.Receive(tenBytes))
		Equal(t, "result", formatResult(call.Receive(tenBytes)), context.Canceled.Error())
		Equal(t, "messages and bytes", [2]float64{f.getBalance("messages"), f.getBalance("bytes")}, [2]float64{-0.4, 5.1})
	})
}

func TestReceiveBody_NoBytes_WaitsOnlyForDebt(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: bytes, rate: 10/s, unit: BYTES}", func(t *testing.T, f *fixture) {
		call := f.admitWith(alice, Unary, &http.Request{RemoteAddr: "192.0.2.1:4000"}, admission.Options{KeepsCall: true})
		f.requireAdmitted(call.ReceiveBody(30))
		f.requireAdmitted(call.ReceiveBody(0))
		Equal(t, "wait", f.Now().Round(ms), 2*time.Second)
	})
}

func TestSend_OverdrawnBudgetHasRefilled_ChecksItOnceAndCountsMessage(t *testing.T) {
	runWithLimiter(t, admission.Config{}, tenTokensPerSecond+", {name: size, rate: 10/s, unit: RESPONSE_BYTES}", func(_ *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		f.requireAdmitted(call.Send(tenBytes))
		f.charge(call, 10)
		f.charge(call, 1)
		time.Sleep(time.Minute)
		f.takeEvents()
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("size admitted, tokens admitted")
		RequireNoError(f.t, call.ChargeResponse(tenBytes)) // this limit is spent, and is no budget
		time.Sleep(time.Minute)
		f.requireAdmitted(call.Send(tenBytes))
		f.assertEvents("size admitted")
	})
}

func TestEnsureOpen_MessageIsNotServerStreamsFirst_IsNotTheRequest(t *testing.T) {
	for shape, expected := range map[admission.Shape]string{admission.ClientStreams: "ip:192.0.2.7", admission.OnlyServerStreams: "12345678"} {
		var label string
		config := admission.Config{Observers: []observation.Observer{{Observe: func(e observation.Event) { label = e.Key.String() }}}}
		config.KeyFuncs.Keys = map[string]keyfunc.Func{"text": keyfunc.Public(keyfunc.FromRequest("text", func(_ context.Context, req any) string {
			message, _ := req.(*testv1.Message)
			return message.GetText()
		}))}
		runWithLimiter(t, config, "{rate: 9/s, unit: MESSAGES, key: text}", func(t *testing.T, f *fixture) {
			call := f.openStream(alice, serverStream, shape, nil)
			for _, message := range []*testv1.Message{tenBytes, {Text: "other"}} {
				f.requireAdmitted(call.EnsureOpen(message))
				f.requireAdmitted(call.Receive(message))
				Contains(t, label, expected)
			}
		})
	}
}

func TestEnsureOpen_SendBeforeRequest_AsksEnforcedLimitsAndAfterRefusalNoShadowLimit(t *testing.T) {
	const limits = `{name: calls, rate: 0/s, key: "field:text"}, {name: late, rate: 0/s, key: "field:text", shadow: true}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		call := f.openStream(alice, serverStream, admission.OnlyServerStreams, nil)
		Equal(t, "result", formatResult(call.EnsureOpen(nil)), "calls never")
		f.takeEvents()
		Equal(t, "result with the request", formatResult(call.EnsureOpen(tenBytes)), "calls never")
		f.assertEvents("")
	})
}

func TestReceive_RefusedByTwoByteLimits_HasLongerDelayAndChargesShadowLimit(t *testing.T) {
	const limits = `{name: slow, rate: 1/s, burst: 10, unit: BYTES, max_wait: 0s}, {name: fast, rate: 10/s, unit: BYTES, max_wait: 0s},
 {name: shadow, rate: 1/s, burst: 10, unit: BYTES, shadow: true}, {name: count, rate: 1/s, unit: MESSAGES, shadow: true}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		call := f.admit(alice)
		Equal(t, "result", formatResult(call.Receive(tenBytes)), "slow 20s")
		Equal(t, "balance in shadow", f.getBalance("shadow"), -10)
	})
}

func TestReceive_ShadowLimitsRefusedCall_AreStillChargedForWhatWasRead(t *testing.T) {
	const limits = `{name: enforced, rate: 2/s, unit: MESSAGES},
 {name: size, rate: 10/1000d, unit: BYTES, shadow: true}, {name: count, rate: 1/1000d, unit: MESSAGES, shadow: true}`
	runWithLimiter(t, admission.Config{}, limits, func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		Equal(t, "result", formatResult(f.admit(withCancelAfter(alice, ms)).Receive(tenBytes)), "context canceled")
		Equal(t, "balances in shadow", [2]float64{f.getBalance("size"), f.getBalance("count")}, [2]float64{-10, -1})
	})
}

func TestSend_NoObservers_FindsKeyOnce(t *testing.T) {
	callCount := 0
	config := admission.Config{Observers: noObservers}
	config.KeyFuncs.Key = keyfunc.Custom("user", func(context.Context) string { callCount++; return "a" })
	runWithLimiter(t, config, "{rate: 9/s, unit: RESPONSE_MESSAGES}", func(t *testing.T, f *fixture) {
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		for range 3 {
			f.requireAdmitted(call.Send(tenBytes))
		}
		Equal(t, "calls of the key function", callCount, 1)
	})
}
