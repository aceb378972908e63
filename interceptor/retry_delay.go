package interceptor

import (
	"context"
	"math/bits"
	"math/rand/v2"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
)

const (
	// maxPushback is the longest that a client is made to sleep inside a call.
	maxPushback = time.Minute
	maxJitter   = time.Minute
	// noRetry is a window that no wait fits.
	noRetry = time.Duration(-1)
)

// computeRetryWindow returns the longest wait after which a retry by gRPC itself can help.
// With a longer one the client would sleep to its deadline, and lose the refusal.
func computeRetryWindow(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(time.Until(deadline)-time.Millisecond, maxPushback)
	}
	return maxPushback
}

// jitterDelay returns the delay to tell a caller whose true wait is given. It is whole
// milliseconds, never shorter, and at most 25% plus 1 ms, or a minute, longer. It
// stays in the window if the wait is. It is random, so that callers do not return
// together, but has few significant bits, so that refusals repeat and can be cached.
func jitterDelay(wait, window time.Duration) time.Duration {
	if wait == admission.Never {
		return admission.Never
	}
	latest := wait + min(wait/4+time.Millisecond, maxJitter)
	if wait <= window {
		latest = min(latest, window)
	}
	minDelay := uint64(ceilMilliseconds(wait))
	maxDelay := max(uint64(latest/time.Millisecond), minDelay)
	delay := minDelay + rand.Uint64N(maxDelay-minDelay+1)
	step := uint64(1) << min(max(bits.Len64(delay)-6, 0), 12)
	if delay &^= step - 1; delay < minDelay {
		delay = min(delay+step, maxDelay)
	}
	return time.Duration(delay) * time.Millisecond
}

func ceilMilliseconds(d time.Duration) int64 {
	return int64((d + time.Millisecond - 1) / time.Millisecond)
}
