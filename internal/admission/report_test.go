package admission_test

// What a limiter tells its observers and its log, and how often it calls the user's functions.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestMissingKey_TenCallsInARow_WarnsOnce(t *testing.T) {
	for _, test := range []struct {
		key        string
		missing    context.Context
		expectedIn string
	}{{"metadata:user", alice, "lacks its limit's key"}, {"ip", context.Background(), "has no IP address"}} {
		log := captureLog(t)
		limit := fmt.Sprintf("{name: messages, rate: 999/s, unit: MESSAGES, key: %q}", test.key)
		runWithLimiter(t, admission.Config{Observers: noObservers}, limit, func(t *testing.T, f *fixture) {
			makeCalls := func(count int) {
				for range count {
					f.assertCall(test.missing, "ok")
				}
			}
			makeCalls(9)
			f.assertCall(From("192.0.2.7", "user", "alice"), "ok")
			call := f.admit(test.missing)
			for range 20 {
				f.requireAdmitted(call.Receive(tenBytes))
			}
			makeCalls(8)
			Equal(t, "log after nine calls in a row", log.String(), "")
			makeCalls(1)
			Contains(t, log.String(), test.expectedIn, "limit=messages", "key="+test.key, "Echo/Unary")
			makeCalls(20)
			f.reload(limit)
			makeCalls(20)
			Equal(t, "lines in the log", strings.Count(log.String(), "\n"), 1)
		})
	}
}

func TestMissingKey_Event_IsOnePerCallAndKey(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: messages, rate: 1/s, unit: MESSAGES, key: 'metadata:user', max_wait: 0s}", func(_ *testing.T, f *fixture) {
		call := f.readmit(f.admit(alice))
		f.assertEvents("messages admitted, messages key_missing")
		_, _ = call.Receive(tenBytes)
		f.assertEvents("messages refused 1s")
		outer := f.admit(From("192.0.2.7", "user", "alice"))
		f.takeEvents()
		_, _, _ = f.Admit(alice, Unary, tenBytes, admission.Options{Outer: outer})
		f.assertEvents("messages key_missing 1s, messages refused 1s")
	})
}

func TestQuotaFunction_InvalidResult_IsCountedEachTimeAndLoggedOnceAMinute(t *testing.T) {
	log := captureLog(t)
	config := admission.Config{Quota: func(context.Context, string) *grpclimitv1.Quota { return &grpclimitv1.Quota{Rate: "invalid"} }}
	runWithLimiter(t, config, "{name: calls, rate: 9/s}", func(t *testing.T, f *fixture) {
		for _, expectedLineCount := range []int{1, 1, 2, 2, 3} {
			f.assertCall(alice, "ok")
			f.assertEvents("calls admitted, calls quota_ignored")
			Equal(t, "lines in the log", strings.Count(log.String(), "\n"), expectedLineCount)
			time.Sleep(30 * time.Second)
		}
		Equal(t, "IgnoredQuotaCount", f.findLimit("calls").State.IgnoredQuotaCount.Load(), 5)
	})
}

func TestUserFunctions_CallWaitsAndSendsMessages_AreCalledOncePerCallOrAttempt(t *testing.T) {
	counts := map[string]int{}
	config := admission.Config{
		Cost:     func(context.Context, string, any) int { counts["cost"]++; return 0 },
		Tier:     func(context.Context) string { counts["tier"]++; return "" },
		Priority: func(context.Context, string) grpclimitv1.Priority { counts["priority"]++; return 0 },
		KeyFuncs: plan.KeyFuncs{
			Key:  keyfunc.Custom("client", func(context.Context) string { counts["client"]++; return "a" }),
			Keys: map[string]keyfunc.Func{"user": keyfunc.Custom("user", func(context.Context) string { counts["user"]++; return "a" })},
		},
	}
	const limits = `{name: slow, rate: 1/s, max_wait: 1m, tiers: {pro: {rate: 9/s}}}, {name: fast, rate: 9/s, tiers: {pro: {rate: 99/s}}},
 {name: shared, rate: 99/s, key: global, fair: true}, {name: replies, rate: 9/s, unit: RESPONSE_MESSAGES, key: user}`
	runWithLimiter(t, config, limits, func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		clear(counts)
		call := f.openStream(alice, bidi, admission.ClientStreams, nil)
		for range 3 {
			f.requireAdmitted(call.Send(tenBytes))
		}
		Equal(t, "calls of each function", fmt.Sprint(counts), "map[client:1 cost:1 priority:1 tier:2 user:1]")
	})
}

func TestSharedStore_NewBuckets_HaveCallersNetworkPrefixUnlessGlobal(t *testing.T) {
	const limits = "{name: own, rate: 9/s, key: 'metadata:user'}, {name: tokens, rate: 9/s, unit: CUSTOM}, {name: all, rate: 9/s, key: global}"
	runWithLimiter(t, admission.Config{Store: new(sharedStore)}, limits, func(t *testing.T, f *fixture) {
		var prefixes []uint64
		f.shared.afterApply = func(_ store.Op, requests []store.BucketRequest) error {
			for _, r := range requests {
				if Equal(t, "has no prefix", r.NetworkPrefix == 0, r.Limit.Global); !r.Limit.Global {
					prefixes = append(prefixes, r.NetworkPrefix)
				}
			}
			return nil
		}
		call := f.admit(alice)
		f.requireAdmitted(reserve(call, "tokens", 1))
		call.Finish(nil)
		f.assertCall(bob, "ok")
		Equal(t, "prefixes of one network", len(slices.Compact(slices.Clone(prefixes))), 1)
		f.assertCall(From("198.51.100.1"), "ok")
		f.assertCall(context.Background(), "ok")
		Equal(t, "prefixes of two networks and of no address", len(slices.Compact(prefixes)), 3)
	})
}

func TestSharedStore_Results_AreReportedAndReturnedWithRefund(t *testing.T) {
	runWithLimiter(t, admission.Config{Store: &sharedStore{latency: 3 * ms}}, tenTokensPerSecond+", {name: calls, rate: 9/s}", func(t *testing.T, f *fixture) {
		time.Sleep(time.Second)
		call := f.admit(alice)
		f.assertEvents("calls admitted, store_answered 3ms, tokens admitted")
		var reserved store.BucketRequest
		f.shared.afterApply = func(op store.Op, requests []store.BucketRequest) error {
			if r := &requests[0]; op == store.Reserve {
				r.Fallback, r.PermitID = true, 7
				reserved = *r
			}
			return nil
		}
		f.requireAdmitted(reserve(call, "tokens", 2))
		f.assertEvents("store_answered 3ms, tokens admitted, tokens store_fallback")
		call.Finish(nil)
		Equal(t, "result in the refund", (*f.shared.lastRequests.Load())[0].Result, store.Result{Balance: 8, TakenAt: reserved.TakenAt, PermitID: 7, Fallback: true})

		f.shared.afterApply = func(_ store.Op, requests []store.BucketRequest) error {
			for i := range requests {
				requests[i].Refused = requests[i].Cost > 0
			}
			return store.ErrUnavailable
		}
		f.assertCall(alice, store.ErrUnavailable.Error())
		f.assertEvents("calls refused, store_answered 3ms")
	})
}

func TestEvents_WaitEnds_IsDelayedOrAbandonedUnderLimitThatWasShort(t *testing.T) {
	for _, limit := range []string{"rate: 1/s", "max_in_flight: 1"} {
		runWithLimiter(t, admission.Config{}, "{name: other, rate: 99/s}, {name: limit, max_wait: 1m, "+limit+"}", func(_ *testing.T, f *fixture) {
			f.startCall(alice, "first", time.Second)
			f.takeEvents()
			f.assertCall(withCancelAfter(alice, 300*ms), "context canceled")
			f.assertEvents("limit abandoned 300ms")
			f.assertCall(alice, "ok")
			f.assertEvents("limit delayed 700ms, other admitted")
		})
	}
}

func TestEvents_SecondEntryPoint_RepeatsNoShadowRefusalButReportsNewOne(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{name: calls, rate: 1/s, shadow: true}", func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.readmit(f.readmit(f.admit(alice)))
		f.assertEvents("calls admitted, calls shadow_refused 1s")
		f.admitWith(alice, Unary, tenBytes, admission.Options{Outer: f.admit(bob)})
		f.assertEvents("calls admitted, calls shadow_refused 1s")
	})
}

func TestObservers_IgnoresAdmitted_GetsOnlyOtherEventsAndAllAreTallied(t *testing.T) {
	for _, hasFullObserver := range []bool{false, true} {
		var outcomes []string
		newObserver := func(name string, ignoresAdmitted bool) observation.Observer {
			return observation.Observer{IgnoresAdmitted: ignoresAdmitted, Observe: func(e observation.Event) {
				Equal(t, "event", fmt.Sprint(e.Limit, " ", e.Scope, " ", e.Method, " ", e.Key), "calls server "+Unary[1:]+" "+aliceLabel)
				outcomes = append(outcomes, name+" "+e.Outcome.String())
			}}
		}
		config, expected := admission.Config{Observers: []observation.Observer{newObserver("partial", true)}}, "[partial refused]"
		if hasFullObserver {
			config.Observers, expected = slices.Insert(config.Observers, 0, newObserver("full", false)), "[full admitted full refused partial refused]"
		}
		runWithLimiter(t, config, "{name: calls, rate: 1/s}", func(t *testing.T, f *fixture) {
			f.assertCall(alice, "ok")
			f.assertCall(alice, "calls 1s")
			Equal(t, "outcomes", fmt.Sprint(outcomes), expected)
			counts, _ := f.FindMethod(Unary).Rules[0].Tally.Sum()
			Equal(t, "tally", [2]uint64{counts[observation.Admitted], counts[observation.Refused]}, [2]uint64{1, 1})
		})
	}
}

func TestReportServerWait_CountsWaiterAndReportsOutcome(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{rate: 1/s}", func(t *testing.T, f *fixture) {
		for result, expected := range map[error]string{nil: "follow-server delayed 1s", context.Canceled: "follow-server abandoned 1s"} {
			Equal(t, "error", f.ReportServerWait(Unary, func() error {
				Equal(t, "waiters", f.State().ServerWaiterCount.Load(), 1)
				time.Sleep(time.Second)
				return result
			}), result)
			f.assertEvents(expected)
		}
	})
}

func TestCountReloads_CountsEachFailureOnceAndKeepsLastError(t *testing.T) {
	runWithLimiter(t, admission.Config{}, "{rate: 1/s}", func(t *testing.T, f *fixture) {
		err := f.Update(&grpclimitv1.Policy{Server: &grpclimitv1.Scope{Use: []string{"unknown"}}})
		f.RecordPolicyError(err)
		Equal(t, "after a failed update", f.CountReloads(), observation.Reloads{Failed: 1, LastError: err})
		err = errors.New("unreadable file")
		f.RecordPolicyError(err)
		Equal(t, "after another error", f.CountReloads(), observation.Reloads{Failed: 2, LastError: err})
		f.reload("{rate: 2/s}")
		Equal(t, "after an update", f.CountReloads(), observation.Reloads{Applied: 1, Failed: 2})
	})
}

func TestDecideEarly_RestrictsLaterPoliciesOnlyOnceItHasSucceeded(t *testing.T) {
	const byteLimit = "{rate: 9/s, unit: BYTES}"
	runWithLimiter(t, admission.Config{}, byteLimit, func(t *testing.T, f *fixture) {
		RequireErrorContains(t, f.DecideEarly(), "needs the request")
		f.reload(byteLimit)
		f.reload("methods: {" + bidi + ": {limits: [" + byteLimit + "]}}")
		RequireNoError(t, f.DecideEarly())
		RequireErrorContains(t, f.Update(Policy(t, ServerLimits(byteLimit))), "needs the request")
	})
	runWithLimiter(t, admission.Config{Cost: func(context.Context, string, any) int { return 1 }}, "{rate: 1/s}", func(t *testing.T, f *fixture) {
		RequireErrorContains(t, f.DecideEarly(), "the Cost function")
	})
	runWithLimiter(t, admission.Config{KeyFuncs: plan.KeyFuncs{IP: keyfunc.RealIP()}}, "{rate: 1/s}", func(t *testing.T, f *fixture) {
		RequireErrorContains(t, f.DecideEarly(), "RealIP")
	})
}

func TestTracker_RefusedClient_CountsEachOfItsCallsOnce(t *testing.T) {
	observer := observation.Observer{Observe: func(observation.Event) {}, TracksClients: true}
	config := admission.Config{Observers: []observation.Observer{observer}, Cost: func(context.Context, string, any) int { return 2 }}
	runWithLimiter(t, config, "{name: shadow, rate: 2/s, shadow: true}, {name: enforced, rate: 4/s}", func(t *testing.T, f *fixture) {
		f.assertCall(alice, "ok")                                                              // it is not tracked yet
		f.readmit(f.admitWith(alice, Unary, tenBytes, admission.Options{Outer: f.admit(bob)})) // refused only in shadow
		f.assertCall(alice, "enforced 500ms")
		time.Sleep(time.Second)
		f.readmit(f.admit(alice))
		states := make([]observation.LimitState, 1)
		f.State().Tracker.Describe(states, []*observation.Refusals{&f.findLimit("shadow").State.Refusals}, f.Now())
		clients, _ := states[0].Clients()
		if len(clients) != 1 {
			t.Fatalf("the clients are %+v, expected only alice", clients)
		}
		client := clients[0]
		Equal(t, "Refusals and OnlyHere", [2]uint64{client.Refusals, client.OnlyHere}, [2]uint64{2, 1})
		Equal(t, "calls per refusal, and tokens per call", fmt.Sprintf("%.3g %.3g", client.Sent/client.Refused, client.Tokens/client.Sent), "1.5 2")
	})
}

func TestEvents_WaiterUnderShadowLimit_HasWaitThatThisLimitWouldAdd(t *testing.T) {
	const limits = "{name: calls, rate: 1/s, max_wait: 1m}, {name: shadow, rate: 1/5s, max_wait: 1m, shadow: true}"
	runWithLimiter(t, admission.Config{}, limits, func(_ *testing.T, f *fixture) {
		f.assertCall(alice, "ok")
		f.takeEvents()
		f.assertCall(alice, "ok")
		f.assertEvents("calls delayed 1s, shadow admitted 4s")
	})
}
