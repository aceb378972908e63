package queue

import (
	"context"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

const (
	// pollInterval bounds how long a reset or refund by another limiter goes unseen.
	pollInterval = time.Second
	maxLookahead = time.Second
)

// Waiter is one call or message in the queues. The zero Waiter has not arrived.
// Its fields are under the lock of the queues.
type Waiter struct {
	// arrival numbers waiters by when they first joined any queue.
	arrival uint64
	signals chan struct{}

	queue   *bucketQueue // nil while it is in none
	request WaitRequest
	order   uint64
	// due is when it expects its tokens, and deadline when its MaxWait ends.
	due, deadline time.Time
	// isTrying is set from the end of its Wait until it is enqueued again or leaves.
	isWoken, isTrying bool

	// scheduledAt is when its present attempt was meant to begin.
	scheduledAt time.Time
	// missCount is how often it has been due in this queue.
	missCount int
}

// LookaheadOf is [Queues.Lookahead], doubled each time that another process got w's
// tokens first. So a costly call is not overtaken by cheap ones for ever.
func (all *Queues) LookaheadOf(w *Waiter) time.Duration {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.lookaheadOf(w)
}

func (all *Queues) lookaheadOf(w *Waiter) time.Duration {
	if w.request.Quota.Kind != meter.TokenBucket { // only those can be taken from ahead
		return 0
	}
	return min(all.Lookahead()<<min(max(w.missCount-1, 0), 20), maxLookahead)
}

// Wait follows Enqueue. It returns when w should try again, or with the context's error.
func (all *Queues) Wait(ctx context.Context, w *Waiter) error {
	for {
		attemptAt := all.scheduleAttempt(w)
		// A timer that is due already can crash the race detector under testing/synctest.
		if sleep := time.Until(attemptAt); sleep > 0 {
			timer := time.NewTimer(sleep)
			select {
			case <-timer.C:
			case <-w.signals:
				timer.Stop()
				continue
			case <-ctx.Done():
				timer.Stop()
				return ctx.Err()
			}
		}
		all.recordAttempt(w, attemptAt)
		return ctx.Err()
	}
}

func (all *Queues) scheduleAttempt(w *Waiter) time.Time {
	all.mu.Lock()
	defer all.mu.Unlock()
	now := time.Now()
	sleep := w.deadline.Sub(now)
	switch {
	case w.isWoken:
		sleep = 0
	case w.queue.isActive(w):
		sleep = min(sleep, w.due.Sub(now)-all.lookaheadOf(w), pollInterval)
		if changesAt := w.request.QuotaChangesAt; !changesAt.IsZero() { // due may assume the present quota
			sleep = min(sleep, changesAt.Sub(now))
		}
	}
	return now.Add(max(sleep, 0))
}

func (all *Queues) recordAttempt(w *Waiter, scheduledAt time.Time) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if w.queue.isActive(w) && !w.isWoken {
		w.scheduledAt = scheduledAt
		if w.due.Sub(scheduledAt) <= all.lookaheadOf(w) {
			w.missCount++
		}
	}
	w.isWoken = false
	w.queue.setTrying(w, true)
}

func (w *Waiter) wake() {
	w.isWoken = true
	w.signal()
}

// signal makes a waiter that sleeps schedule its attempt again.
func (w *Waiter) signal() {
	select {
	case w.signals <- struct{}{}:
	default:
	}
}
