package queue

import "testing"

func TestWakeAll_SeveralWaiters_WakesEachOncePreviousHasRetriedOrLeft(t *testing.T) {
	runWithQueues(t, func(f *fixture) {
		request := f.newRequest(tenPerSecond, 500*ms)
		waiters := f.enqueueMany(4, request)
		f.WakeAll()
		f.enqueue(waiters[0], request) // this attempt began before it was woken
		f.enqueue(waiters[2], request)
		f.assertSleeps(waiters, 0, maxWait, maxWait, maxWait)
		f.measureWait(waiters[0])
		f.enqueue(waiters[0], request)
		f.assertSleeps(waiters, 500*ms, 0, maxWait, maxWait)
		f.Dequeue(waiters[1])
		f.assertSleeps(waiters[2:], 0, maxWait)
		for _, w := range waiters[2:] {
			assertEqual(f, "wait", f.measureWait(w), 0)
			f.enqueue(w, request)
		}
		last := f.enqueue(new(Waiter), request)
		f.enqueue(waiters[3], request)
		f.assertSleeps([]*Waiter{last}, maxWait)
	})
}
