package regression_test

// Work grows in proportion to the input. These tests count steps or allocated bytes, never time.
// None is parallel, as the count of bytes is for the whole process.

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// The bounds on how many times a count grows when its input grows ten times.
const maxLinearGrowth, maxConstantGrowth = 15, 1.5

// checkGrowth runs count on a fake clock, with size and with ten times size.
func checkGrowth(t *testing.T, size int, maxGrowth float64, count func(t *testing.T, size int) int) {
	t.Helper()
	var small, large int
	synctest.Test(t, func(t *testing.T) { small = count(t, size) })
	synctest.Test(t, func(t *testing.T) { large = count(t, 10*size) })
	t.Logf("the count is %d at size %d, and %d at size %d", small, size, large, 10*size)
	if growth := float64(large) / float64(small); growth > maxGrowth {
		t.Errorf("the count grew %.1f times, expected at most %v", growth, maxGrowth)
	}
}

func countAllocatedBytes(f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int(after.TotalAlloc - before.TotalAlloc)
}

// sleepCountingContext counts the calls of Done, which a waiter makes each time that it sleeps.
type sleepCountingContext struct {
	context.Context
	count *atomic.Int64
}

func (c sleepCountingContext) Done() <-chan struct{} {
	c.count.Add(1)
	return c.Context.Done()
}

// countWaiterSteps starts waiterCount calls from ten clients at once, and returns their attempts and
// sleeps until all have been admitted.
// updatedLimits, unless it is "", replaces limits once all are queued.
func countWaiterSteps(t *testing.T, waiterCount int, limits, updatedLimits string) int {
	// This limit refuses nothing. It makes each attempt call Quota.
	const counterLimit = "{name: counter, rate: 1000000/s}, "
	var stepCount, failureCount atomic.Int64
	limiter := NewLimiter(t, interceptor.ServerConfig{Quota: func(_ context.Context, limitName string) *grpclimitv1.Quota {
		if limitName == "counter" {
			stepCount.Add(1)
		}
		return nil
	}}, ServerLimits(counterLimit+limits))

	var waiters sync.WaitGroup
	for i := range waiterCount {
		waiters.Go(func() {
			client := sleepCountingContext{From(fmt.Sprint("192.0.2.", i%10)), &stepCount}
			if limiter.Handle(client, Unary, &message{}, func(context.Context) { time.Sleep(time.Second) }) != nil {
				failureCount.Add(1)
			}
		})
		synctest.Wait()
	}
	if updatedLimits != "" {
		limiter.Reload(ServerLimits(counterLimit + updatedLimits))
	}
	waiters.Wait()
	Equal(t, "calls that failed", failureCount.Load(), 0)
	return int(stepCount.Load())
}

const (
	globalBucket   = "{name: bucket, rate: 10/s, key: global, max_wait: 24h}"
	globalCalendar = "{name: calendar, rate: 100/m, window: CALENDAR, key: global, max_wait: 24h}"
	globalPermits  = "{name: permits, max_in_flight: 5, key: global, max_wait: 24h}"
)

func TestWaiters_TwoLimits_StepsGrowLinearly(t *testing.T) {
	for name, limits := range map[string]string{
		"a bucket and a calendar minute":   globalBucket + ", " + globalCalendar,
		"a bucket and a larger minute":     globalBucket + ", {name: calendar, rate: 200/m, window: CALENDAR, key: global, max_wait: 24h}",
		"a bucket and a sliding minute":    globalBucket + ", {name: sliding, rate: 100/m, window: SLIDING, key: global, max_wait: 24h}",
		"a tenant's bucket and the global": globalBucket + ", {name: tenant, rate: 1/s, burst: 5, max_wait: 24h}",
		"a bucket and max_in_flight":       globalBucket + ", " + globalPermits,
	} {
		t.Run(name, func(t *testing.T) {
			checkGrowth(t, 500, maxLinearGrowth, func(t *testing.T, size int) int { return countWaiterSteps(t, size, limits, "") })
		})
	}
}

func TestUpdate_RenamesLimitWithWaiters_StepsGrowLinearly(t *testing.T) {
	for name, limit := range map[string]string{
		"bucket":  globalBucket,
		"permits": globalPermits,
		// Its count is small, so that at both sizes nearly all calls wait, before the reload and after.
		"calendar": "{name: calendar, rate: 20/m, window: CALENDAR, key: global, max_wait: 24h}",
	} {
		t.Run(name, func(t *testing.T) {
			renamed := strings.Replace(limit, "name: "+name, "name: renamed", 1)
			checkGrowth(t, 500, maxLinearGrowth, func(t *testing.T, size int) int { return countWaiterSteps(t, size, limit, renamed) })
		})
	}
}

// runMeteredStream reserves and charges for each message, and calls beforeEnd while the stream is open.
func runMeteredStream(t *testing.T, messageCount, reserved, charged int, beforeEnd func()) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 1000000/d, unit: CUSTOM}"))
	grant, err := limiter.Admit(alice, "/test.v1.Echo/Bidi", nil)
	RequireNoError(t, err)
	for range messageCount {
		RequireNoError(t, grant.Received(&message{}))
		RequireNoError(t, interceptor.Reserve(grant.Context(), "tokens", reserved))
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", charged))
	}
	beforeEnd()
	grant.Done(nil)
	Equal(t, "balance", getBalance(t, limiter, "tokens", "ip:192.0.2.1"), 1_000_000-messageCount*charged)
}

func TestStream_ReserveAndChargePerMessage_AllocationsGrowLinearly(t *testing.T) {
	for _, charged := range []int{5, 10, 15} {
		t.Run(fmt.Sprint("reserve 10, charge ", charged), func(t *testing.T) {
			checkGrowth(t, 500, maxLinearGrowth, func(t *testing.T, size int) int {
				return countAllocatedBytes(func() { runMeteredStream(t, size, 10, charged, func() {}) })
			})
		})
	}
}

// A list of used reservations would be scanned by each later message.
func TestStream_ReservationsFullyCharged_LiveHeapIsConstant(t *testing.T) {
	checkGrowth(t, 1000, maxConstantGrowth, func(t *testing.T, size int) (liveBytes int) {
		baseline := LiveHeap()
		runMeteredStream(t, size, 10, 10, func() { liveBytes = max(LiveHeap()-baseline, heapNoise) })
		return liveBytes
	})
}

// heapNoise is the size below which a change of the live heap is not attributed to the test's input.
const heapNoise = 256 << 10

func TestHTTPBody_ReadByteByByte_LiveHeapIsConstant(t *testing.T) {
	for name, limit := range map[string]string{
		"bucket":          "{rate: 1MB/s, unit: BYTES}",
		"calendar window": "{rate: 1MB/h, window: CALENDAR, unit: BYTES}",
		"sliding window":  "{rate: 1MB/h, window: SLIDING, unit: BYTES}",
	} {
		t.Run(name, func(t *testing.T) {
			checkGrowth(t, 1000, maxConstantGrowth, func(t *testing.T, size int) (liveBytes int) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(limit))
				handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
					baseline := LiveHeap()
					for range size {
						_, err := io.ReadFull(r.Body, make([]byte, 1))
						RequireNoError(t, err)
						time.Sleep(time.Millisecond)
					}
					liveBytes = max(LiveHeap()-baseline, heapNoise)
				}))
				body := iotest.OneByteReader(strings.NewReader(strings.Repeat("x", size)))
				handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", body))
				return liveBytes
			})
		})
	}
}

// newPolicyWithOverrides gives alice overrideCount overrides of 1/d, which end a second apart.
func newPolicyWithOverrides(t *testing.T, overrideCount int) *grpclimitv1.Policy {
	policy := Policy(t, ServerLimits("{name: calls, rate: 100/s}"))
	for i := range overrideCount {
		until := time.Now().Add(time.Duration(i+1) * time.Second).UTC().Format(time.RFC3339)
		policy.Overrides = append(policy.Overrides, &grpclimitv1.Override{Limit: "calls", Client: "ip:192.0.2.1", Rate: "1/d", Until: until})
	}
	return policy
}

func TestUpdate_ManyOverridesOfOneKey_AllocationsGrowLinearly(t *testing.T) {
	checkGrowth(t, 500, maxLinearGrowth, func(t *testing.T, size int) int {
		limiter, policy := Build(t, interceptor.ServerConfig{}, ""), newPolicyWithOverrides(t, size)
		return countAllocatedBytes(func() {
			RequireNoError(t, limiter.Update(policy))
			RequireNoError(t, limiter.Update(policy)) // this one inherits the history of the first
		})
	})
}

// Each override ends a second after the one before, so the retry delay counts those that the refusal examined.
func TestRefusal_ManyOverridesOfItsKey_ExaminesConstantNumber(t *testing.T) {
	checkGrowth(t, 500, maxConstantGrowth, func(t *testing.T, size int) int {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, "")
		RequireNoError(t, limiter.Update(newPolicyWithOverrides(t, size)))
		limiter.Expect(alice, 1, 1)
		return int(Refusal(t, limiter.Call(alice, Unary)).RetryAfter / time.Second)
	})
}

func TestCall_ManyOverridesOfItsKey_AllocationsAreConstant(t *testing.T) {
	checkGrowth(t, 500, maxConstantGrowth, func(t *testing.T, size int) int {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, "")
		RequireNoError(t, limiter.Update(newPolicyWithOverrides(t, size)))
		time.Sleep(time.Duration(size/2) * time.Second)
		return max(countAllocatedBytes(func() { limiter.Expect(alice, 100, 1) }), heapNoise)
	})
}
