package redisstore

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	// Two batches in flight keep both Redis and this process busy. A few more may
	// leave if they are so large that waiting would save Redis little.
	usualInFlight, busyInFlight = 2, 6
	largeBatch                  = 40
	// maxInFlight is for a distant node, where no call has time to wait for another's round trip.
	maxInFlight = 16
	// maxWorkers includes those that are stuck on a node that does not answer.
	maxWorkers = 48
	// maxQueued bounds the calls that wait to be sent.
	maxQueued = 8192
)

var errStopped = errors.New("the node is out, or the store is closed")

// node batches the requests for one Redis server. A request leaves at once if
// there is room in flight; otherwise it joins those that leave next.
//
// Workers do the I/O, because go-redis may block long past any deadline, and
// because an answer that comes too late for its call must still be heard.
type node struct {
	store *backend
	name  string
	// ctx ends when the store closes or the node leaves the cluster.
	ctx    context.Context
	cancel context.CancelFunc
	work   chan *batch
	health
	// skew is how far its clock was ahead of ours, when that last mattered to a calendar.
	skew atomic.Int64

	mu sync.Mutex
	// queued is yet to leave. Only its last batch takes more requests.
	queued []*batch
	// waited has the batches that callers still wait for, oldest first.
	waited []*batch
	// unreconciled has the batches whose requests may yet change a bucket.
	unreconciled            []*batch
	queuedRequests          int
	inFlight, workers, idle int
	lastSent                time.Duration
	// One timer serves all batches, and is left alone while it is due early enough.
	timer   *time.Timer
	timerAt time.Duration // zero if it is not set
	stopped bool
}

// batch is the requests that share a round trip.
type batch struct {
	requests []*request
	// ctx ends when the node is found to be out, so that go-redis sends nothing more.
	ctx           context.Context
	created, sent time.Duration
	// released is closed at the answer or at Timeout, and answered at the answer.
	// Until isAnswered, a worker may be writing to the requests.
	released, answered chan struct{}
	// reconciled is closed once what the answer calls for has been enqueued.
	reconciled chan struct{}
	isAnswered atomic.Bool
	isReleased bool
}

func (s *backend) newNode(name string) *node {
	n := &node{store: s, name: name, work: make(chan *batch, maxWorkers)}
	n.ctx, n.cancel = context.WithCancel(s.ctx)
	n.spell, n.endSpell = context.WithCancel(n.ctx)
	n.timer = time.AfterFunc(store.Forever, n.onTimer)
	s.running.Add(1) // until stop, so that the node may start goroutines while Close waits
	context.AfterFunc(n.ctx, n.stop)
	return n
}

func (n *node) stop() {
	defer n.store.running.Done()
	n.mu.Lock()
	n.stopped = true
	n.timer.Stop()
	close(n.work)
	dropped := n.abandon()
	n.mu.Unlock()
	n.finish(dropped...)
}

// abandon lets all callers go, and returns the batches that will not be sent.
func (n *node) abandon() (dropped []*batch) {
	dropped, n.queued, n.queuedRequests = n.queued, nil, 0
	for _, b := range dropped {
		for _, r := range b.requests {
			r.err = errStopped
		}
		n.answer(b)
	}
	for len(n.waited) > 0 {
		n.release(n.waited[0])
	}
	return dropped
}

// submit returns the batch that r has joined, or else why it has joined none.
func (n *node) submit(r *request, now time.Duration) (*batch, store.Bypass) {
	if n.down.Load() {
		return nil, store.Outage
	}
	return n.enqueue(r, now)
}

func (n *node) enqueue(r *request, now time.Duration) (*batch, store.Bypass) {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case n.stopped || n.ctx.Err() != nil:
		return nil, store.Outage
	case n.queuedRequests == maxQueued:
		return nil, store.Backlog
	}
	// A call that joined an old batch would have little of its Timeout left, if it waits.
	if len(n.queued) == 0 || now-n.queued[len(n.queued)-1].created > n.store.timeout/2 && !n.isTooSlow() {
		b := &batch{created: now, released: make(chan struct{}), answered: make(chan struct{}), reconciled: make(chan struct{})}
		n.unreconciled = append(n.unreconciled, b)
		n.queued, n.waited = append(n.queued, b), append(n.waited, b)
		n.wakeAt(now + n.store.timeout)
	}
	b := n.queued[len(n.queued)-1]
	b.requests = append(b.requests, r)
	n.queuedRequests++
	n.dispatch(now)
	return b, 0
}

// dispatch hands queued batches to workers, while there is room in flight.
func (n *node) dispatch(now time.Duration) {
	for len(n.queued) > 0 && n.inFlight < n.store.connections && (n.idle > 0 || n.workers < maxWorkers) {
		b := n.queued[0]
		if n.inFlight >= usualInFlight && len(n.queued) == 1 && (n.inFlight >= busyInFlight || len(b.requests) < largeBatch) {
			if due := n.lastSent + n.spacing(); now < due {
				n.wakeAt(due)
				return
			}
		}
		if n.inFlight == 0 {
			n.heard = now
		}
		n.queued, n.queuedRequests = slices.Delete(n.queued, 0, 1), n.queuedRequests-len(b.requests)
		b.ctx, b.sent, n.lastSent = n.spell, now, now
		n.inFlight++
		if n.idle > 0 {
			n.idle--
		} else {
			n.workers++
			n.store.running.Go(n.serve)
		}
		n.work <- b
	}
}

func (n *node) serve() {
	encoder := newEncoder(n)
	for b := range n.work {
		encoder.run(b.ctx, b.requests)
		now := n.store.now()
		n.mu.Lock()
		n.idle++
		var dropped []*batch
		if b.ctx == n.spell { // or else an outage has written it off
			n.inFlight--
			dropped = n.judge(b, now)
		}
		n.answer(b)
		n.dispatch(now)
		n.mu.Unlock()
		n.finish(append(dropped, b)...)
	}
}

// finish reconciles the requests whose callers have gone on without an answer.
func (n *node) finish(batches ...*batch) {
	for _, b := range batches {
		for _, r := range b.requests {
			if r.finished.Add(1) == 2 {
				n.store.reconcile(r)
			}
		}
		n.mu.Lock()
		n.unreconciled = slices.DeleteFunc(n.unreconciled, func(other *batch) bool { return other == b })
		n.mu.Unlock()
		close(b.reconciled)
	}
}

// awaitEarlierBatches returns once Redis has had the requests so far, or after responseTimeout. Batches
// use different connections, so a take whose caller has gone on could otherwise arrive after a reset.
func (n *node) awaitEarlierBatches(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, n.store.responseTimeout)
	defer cancel()
	for range 2 { // the second time for the charges that the answers call for
		n.mu.Lock()
		earlier := slices.Clone(n.unreconciled)
		n.mu.Unlock()
		for _, b := range earlier {
			select {
			case <-b.reconciled:
			case <-ctx.Done():
				return
			}
		}
	}
}

func (n *node) answer(b *batch) {
	b.isAnswered.Store(true)
	close(b.answered)
	n.release(b)
}

func (n *node) release(b *batch) {
	if !b.isReleased {
		b.isReleased = true
		close(b.released)
		i := slices.Index(n.waited, b)
		n.waited = slices.Delete(n.waited, i, i+1)
	}
}

func (n *node) wakeAt(at time.Duration) {
	if n.timerAt == 0 || at < n.timerAt {
		n.timerAt = at
		n.timer.Reset(at - n.store.now())
	}
}

func (n *node) onTimer() {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := n.store.now()
	n.timerAt = 0
	for len(n.waited) > 0 && n.waited[0].created+n.store.timeout <= now {
		n.release(n.waited[0])
		n.noteLate()
	}
	if len(n.waited) > 0 {
		n.wakeAt(n.waited[0].created + n.store.timeout)
	}
	n.dispatch(now)
}
