package concurrency

import (
	"cmp"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/sketch"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	// A class that has been shed has a short queue, until it has not been for this many calls and this long.
	cooldownCalls = 100
	cooldownTime  = 250 * time.Millisecond
	// maxBusyGap is a gap between calls so short that the processor was not idle in it.
	maxBusyGap = 200 * time.Microsecond
	// After a yield shorter than shortYield, calls do not yield for yieldCooldown.
	shortYield, yieldCooldown = 500 * time.Microsecond, 4 * time.Millisecond
)

// AdaptiveLimiter is a concurrency limit that finds its own number, and sizes the queue
// in front of it. Its zero value is ready, and it is under the lock of its key's shard.
//
// The queue is long enough for a burst, and for a test of the limit. Under lasting
// overload a long queue would only add to latency, so one that overflows is cut short.
type AdaptiveLimiter struct {
	controller    overload.Controller
	held          int
	finishedCount uint64
	// These are used with no lock.
	isLimiting            atomic.Bool
	lastFinish, nextYield atomic.Int64

	usage   *sketch.Usage // of the clients that had to wait
	classes [2 * grpclimitv1.Priority_HIGH]struct {
		waiterCount int
		// These are the time and finishedCount of the last refusal, if there has been one.
		shedAt    time.Duration
		shedAfter uint64
	}
}

// class ranks waiters by priority, and light clients above heavy ones. Each class
// has a queue of its own length, so that a flood cuts only its own short.
type class uint8

func (a *AdaptiveLimiter) recordArrival(now time.Duration, shadow bool) {
	a.controller.Passive = shadow
	a.controller.Arrive(now)
	a.publishState()
}

func (a *AdaptiveLimiter) recordFinish(now time.Duration, call overload.Call, result overload.Result) {
	a.controller.Finish(now, call, result)
	a.finishedCount++
	a.lastFinish.Store(int64(now))
	a.publishState()
}

func (a *AdaptiveLimiter) publishState() {
	if isLimiting := a.controller.ConcurrencyLimit() != overload.Unlimited; isLimiting != a.isLimiting.Load() {
		a.isLimiting.Store(isLimiting)
	}
}

// IsLimiting reports whether calls may have to wait, so that their holders matter.
func (a *AdaptiveLimiter) IsLimiting() bool { return a.isLimiting.Load() }

// Yield follows the acquisition of a permit at acquiredAt, a time since epoch, and
// returns the time after it.
//
// Calls wait for the processor before they reach any interceptor, so that queue
// cannot be seen. Yielding once brings them all to the limiter, and makes their wait
// part of this call's latency. There may be a queue if each call starts as the last ends.
func (a *AdaptiveLimiter) Yield(acquiredAt time.Duration, epoch time.Time) time.Duration {
	wasIdle := acquiredAt-time.Duration(a.lastFinish.Load()) >= maxBusyGap
	if wasIdle || int64(acquiredAt) < a.nextYield.Load() && !a.IsLimiting() {
		return acquiredAt
	}
	runtime.Gosched()
	now := time.Since(epoch)
	if now-acquiredAt < shortYield {
		a.nextYield.Store(int64(now + yieldCooldown))
	} else {
		a.nextYield.Store(0)
	}
	return now
}

func fromSeconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// admitWaiter reports whether w may wait, and sets its class and its MaxWait.
func (a *AdaptiveLimiter) admitWaiter(w *Waiter, now time.Duration) bool {
	if a.usage == nil {
		a.usage = new(sketch.Usage)
	}
	outlook := a.controller.Outlook(w.Permit.Method)
	a.usage.Age(now, max(fromSeconds(4*outlook.Latency), time.Second))
	a.usage.Add(w.Permit.Holder, 1)
	w.class = class(2 * (w.Priority - grpclimitv1.Priority_LOW))
	if a.usage.Share(w.Permit.Holder, 1) < 0.25 {
		w.class++
	}
	waitersAhead := 0
	for _, c := range a.classes[w.class:] {
		waitersAhead += c.waiterCount
	}
	own := a.classes[w.class]
	isCoolingDown := a.finishedCount-own.shedAfter < cooldownCalls || now-own.shedAt < max(cooldownTime, fromSeconds(2*outlook.Latency))
	maxLength := max(2*float64(w.Permit.currentLimit())+12, outlook.Throughput*0.1)
	maxWait := fromSeconds(max(4*outlook.Latency, 2*maxLength/max(outlook.Throughput, 1)))
	switch {
	case outlook.Unproven:
		maxLength, maxWait = math.Inf(1), max(maxWait, fromSeconds(10*outlook.Latency))
	case own.shedAt > 0 && isCoolingDown:
		maxLength = max(outlook.Working/2, outlook.Throughput*0.01, 2)
		maxWait = fromSeconds(max(outlook.Latency, 3*maxLength/max(outlook.Throughput, 1)))
	}
	// A call that starts too late to finish takes the permit of one that would have.
	latestStart := w.Timeout - cmp.Or(fromSeconds(2*outlook.Baseline), w.Timeout/2)
	w.MaxWait = min(max(w.MaxWait, maxWait-time.Since(w.Since)), latestStart)
	if float64(waitersAhead) >= maxLength && !w.HasWaited {
		a.recordShed(w, now)
		return false
	}
	return true
}

func (a *AdaptiveLimiter) recordShed(w *Waiter, now time.Duration) {
	a.classes[w.class].shedAt, a.classes[w.class].shedAfter = max(now, 1), a.finishedCount
}

// CountAdaptive returns the permits held under the adaptive limit of a key, and its present limit.
func (all *Permits) CountAdaptive(key Key, a *AdaptiveLimiter) (held, limit int) {
	s := &all.shards[key.shardIndex()]
	s.mu.Lock()
	defer s.mu.Unlock()
	return a.held, a.controller.ConcurrencyLimit()
}
