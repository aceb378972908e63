package interceptor

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/meter"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	maxRetries = 3
	// maxBackoffStates bounds what a proxy holds, whose callers choose the methods.
	maxBackoffStates = 10_000
)

// follower holds calls back as servers have asked.
type follower struct {
	client   *Client
	maxWait  time.Duration
	mu       sync.RWMutex
	backoffs map[string]backoffState // by method
	// nextSweep is the earliest time at which a full map is searched for expired entries.
	nextSweep time.Time
}

func (f *follower) getBackoff(method string) backoffState {
	f.mu.RLock()
	backoff, found := f.backoffs[method]
	f.mu.RUnlock()
	if found && time.Now().Before(backoff.expires) {
		return backoff
	}
	return backoffState{}
}

func (f *follower) invoke(ctx context.Context, method string, req any, opts []grpc.CallOption, send func([]grpc.CallOption) error) error {
	var refusal error
	for retries := 0; retries <= maxRetries; retries++ {
		start := time.Now()
		under, call, err := f.pace(ctx, method, func() (*admission.Call, error) { return f.client.paceUnary(ctx, method, req) })
		if err != nil && refusal != nil && ctx.Err() == nil {
			return refusal // there is no time to retry it, and the server says why
		}
		if err != nil {
			return err
		}
		if _, bounded := ctx.Deadline(); bounded && retries > 0 && time.Since(start) > backoffTTL/2 {
			retries-- // it only asks whether a long pause still stands
		}
		var retryable bool
		if retryable, refusal = f.attempt(method, under, call, opts, send); !retryable {
			break
		}
	}
	return refusal
}

// attempt holds its permits until it has recorded the result, or the next call would miss a pause.
func (f *follower) attempt(method string, under backoffState, call *admission.Call, opts []grpc.CallOption, send func([]grpc.CallOption) error) (retryable bool, err error) {
	defer finishCall(call)
	var trailer metadata.MD
	if err := send(append(slices.Clip(opts), grpc.Trailer(&trailer))); err != nil {
		return f.recordRefusal(method, err, trailer, under.pace), err
	}
	f.succeeded(method, under)
	return false, nil
}

// pace waits for the server and for the client's own limits, and again if a pause began meanwhile.
func (f *follower) pace(ctx context.Context, method string, paceOwn func() (*admission.Call, error)) (under backoffState, call *admission.Call, err error) {
	for {
		if under, err = f.wait(ctx, method); err == nil {
			call, err = paceOwn()
		}
		if latest := f.getBackoff(method); err != nil || latest.expires.IsZero() || time.Until(latest.pausedUntil) <= 0 {
			return under, call, err
		}
		finishCall(call)
	}
}

// wait holds a call back as the server asked, and returns the backoffState that applied to it.
func (f *follower) wait(ctx context.Context, method string) (backoff backoffState, err error) {
	backoff = f.getBackoff(method)
	if backoff.expires.IsZero() || time.Until(backoff.pausedUntil) <= 0 && (backoff.pacer == nil || backoff.pacer.Allow()) {
		return backoff, nil
	}
	said := backoff.said
	err = f.client.limiter.ReportServerWait(method, func() error {
		bounded, cancel := f.bound(ctx)
		defer cancel()
		for {
			if err := backoff.sleep(bounded); err != nil {
				return err
			}
			if backoff = f.getBackoff(method); backoff.pacer != nil {
				if err := backoff.pacer.Wait(bounded); err != nil {
					return err
				}
			}
			// Another call may have been refused in the meantime.
			latest := f.getBackoff(method)
			if time.Until(latest.pausedUntil) <= 0 {
				return nil
			}
			backoff, said = latest, latest.said
		}
	})
	if err != nil {
		return backoff, waitFailure(ctx, said)
	}
	return backoff, nil
}

// sleep fails at once if the context's deadline comes before the pause ends.
func (backoff *backoffState) sleep(ctx context.Context) error {
	if deadline, _ := ctx.Deadline(); backoff.pausedUntil.After(deadline) {
		return context.DeadlineExceeded
	}
	pause := min(time.Until(backoff.pausedUntil), time.Until(backoff.expires))
	if pause <= 0 {
		return ctx.Err()
	}
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// bound gives a context with no deadline that of MaxWait.
func (f *follower) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, f.maxWait)
}

// waitFailure is the result of a call that has no time to wait as the server said.
func waitFailure(ctx context.Context, said error) error {
	if err := ctx.Err(); err != nil {
		return newFailureStatus(err).Err()
	}
	_, refused := AsRefusal(said)
	if _, ok := ctx.Deadline(); ok && !refused {
		return errPastDeadline
	}
	if !refused {
		return status.Error(codes.ResourceExhausted, "grpclimit: the server asked for a longer wait than MaxWait")
	}
	return said
}

func (f *follower) succeeded(method string, under backoffState) {
	if !under.mayHurry() {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if backoff := f.backoffs[method]; backoff.mayHurry() {
		backoff.hurry()
		f.backoffs[method] = backoff
	}
}

// recordRefusal records a failed call, which was sent at the given pace or at 0.
// It reports whether the call was refused before its handler ran, and may pass
// later. A handler that returns a downstream refusal forwards the details, but
// not the trailer.
func (f *follower) recordRefusal(method string, err error, trailer metadata.MD, sentAt rate.Limit) (retryable bool) {
	said := readDetails(statusOf(err))
	// A cheaper call may pass at once, and a window's wait is no shorter for one that may not.
	if said.reserving || said.costVaries && said.cost > 1 && said.Window != grpclimitv1.Limit_WINDOW_UNSPECIFIED {
		return false
	}
	pause := said.RetryAfter
	if values := trailer[pushbackKey]; len(values) == 1 {
		ms, err := strconv.ParseUint(values[0], 10, 31)
		if err == nil {
			pause = max(pause, time.Duration(ms)*time.Millisecond)
		}
		retryable = said.Reason != "" && said.Method == method && (err == nil || pause > 0)
	}
	if retryable && pause == 0 { // at once would be refused again
		pause = max(meter.Quota{Rate: cmp.Or(said.Rate, 10)}.TimeToGain(float64(max(said.cost, 1))), time.Millisecond)
	}
	if pause == 0 {
		return false
	}

	now := time.Now()
	f.mu.Lock()
	defer f.mu.Unlock()
	backoff, found := f.backoffs[method]
	if !found && !f.makeRoom(now) {
		return false // a retry would not be held back
	}
	if !now.Before(backoff.expires) {
		backoff = backoffState{}
	}
	backoff.pause(err, now, pause)
	if retryable && said.Rate > 0 && said.cost > 0 {
		backoff.recordRate(said, sentAt, now)
	}
	f.backoffs[method] = backoff
	return retryable
}

func (f *follower) makeRoom(now time.Time) bool {
	if len(f.backoffs) == maxBackoffStates && !now.Before(f.nextSweep) {
		f.nextSweep = now.Add(time.Second)
		maps.DeleteFunc(f.backoffs, func(_ string, backoff backoffState) bool { return now.After(backoff.expires) })
	}
	return len(f.backoffs) < maxBackoffStates
}
