package redisstore

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	// After failureThreshold in a row, errors are an outage and late replies are not waited for.
	failureThreshold = 3
	probeInterval    = 500 * time.Millisecond
	// minResponseTimeout is the minimum time with no answer at all that is an outage.
	minResponseTimeout = time.Second
)

var errSilent = errors.New("no answer")

// probeLimit always has a token, so a probe always writes: a node that is out
// of memory, or has become a replica, still answers reads.
var probeLimit = store.NewLimit(store.Spec{ID: "probe", OnError: store.Allow, Quota: meter.Quota{Rate: 1000, Burst: 1000}})

// health tells a node that is slow, whose answers still count, from one that is out.
type health struct {
	down atomic.Bool
	// late counts the batches in a row that missed Timeout.
	late atomic.Int32
	// roundTrip follows quick answers at once and slow ones slowly, as a slow one
	// may have waited for a new connection or for the processor.
	roundTrip atomic.Int64
	// narrowUntil is when scripts may again reach past one slot, after a misrouted one.
	narrowUntil atomic.Int64
	warmed      atomic.Bool

	// The rest is under the node's lock. A spell lasts from one outage to the next.
	spell    context.Context
	endSpell context.CancelFunc
	heard    time.Duration // the last answer, or the start of the wait for one
	failures int           // in a row
}

func (n *node) isTooSlow() bool { return n.late.Load() >= failureThreshold }

// isDistant reports whether a call has no time for one round trip after another.
func (n *node) isDistant() bool { return time.Duration(n.roundTrip.Load()) > n.store.timeout/4 }

// spacing is how long a call may be kept back to share a round trip.
func (n *node) spacing() time.Duration {
	roundTrip := time.Duration(n.roundTrip.Load())
	if roundTrip >= n.store.timeout {
		return roundTrip / 4
	}
	return max((n.store.timeout-roundTrip)/3, roundTrip/time.Duration(n.store.connections))
}

func (n *node) noteRoundTrip(took time.Duration) {
	known := n.roundTrip.Load()
	if known != 0 && int64(took) > known {
		took = time.Duration(known + (int64(took)-known)/8)
	}
	n.roundTrip.Store(int64(took))
}

func (n *node) noteLate() {
	n.store.errors.Add(1)
	if n.late.Load() < failureThreshold {
		n.late.Add(1)
	}
}

// failure returns an error only if no request got through, as behind a proxy one
// backend can be out.
func (b *batch) failure() (err error) {
	for _, r := range b.requests {
		if r.err == nil || r.isMisrouted() {
			return nil
		}
		err = r.err
	}
	return err
}

// judge counts a round trip, and returns the batches that it dooms. The node must be locked.
func (n *node) judge(b *batch, now time.Duration) (dropped []*batch) {
	if err := b.failure(); err != nil {
		n.store.errors.Add(1)
		if n.failures++; n.failures >= failureThreshold {
			return n.giveUp(err)
		}
		return nil
	}
	n.failures, n.heard = 0, now
	n.noteRoundTrip(now - b.sent)
	if now-b.created < n.store.timeout && n.late.Load() != 0 {
		n.late.Store(0)
	}
	return nil
}

// giveUp leaves the node alone until a probe succeeds. The node must be locked.
func (n *node) giveUp(cause error) (dropped []*batch) {
	if n.stopped {
		return nil
	}
	n.endSpell()
	n.spell, n.endSpell = context.WithCancel(n.ctx)
	n.inFlight, n.failures = 0, 0
	if !n.down.Swap(true) {
		n.store.running.Go(func() { n.probeUntilUp(cause) })
	}
	return n.abandon()
}

// listen finds a node that has fallen silent.
func (n *node) listen() {
	var dropped []*batch
	n.mu.Lock()
	if n.inFlight > 0 && n.store.now()-n.heard > n.store.responseTimeout {
		dropped = n.giveUp(errSilent)
	}
	n.mu.Unlock()
	n.finish(dropped...)
}

// checkNodes finds an outage that no call has met yet.
func (s *backend) checkNodes() {
	for n := range s.nodes() {
		for range failureThreshold {
			if n.down.Load() || n.probe() {
				break
			}
		}
	}
}

func (n *node) probeUntilUp(cause error) {
	s, start := n.store, time.Now()
	if s.cluster == nil && redis.HasErrorPrefix(cause, "MOVED") {
		cause = fmt.Errorf("%w: this is one node of a Cluster, so use redis.NewClusterClient", cause)
	}
	s.logger.Warn("grpclimit: Redis is out, so on_store_error decides", "node", n.name, "error", cause)
	flush := func() (more bool) { return s.flushPendingDeltas(func(other *node) bool { return other == n }) }
	every(n.ctx, probeInterval, func() bool {
		// Calls come back only once Redis knows what was spent without it.
		for more := true; more; {
			if !n.probe() {
				return true
			}
			more = flush()
		}
		return !n.probe()
	})
	flush() // of the calls during that last probe, ahead of any that follow
	n.late.Store(0)
	n.down.Store(false)
	if s.ctx.Err() == nil {
		s.logger.Info("grpclimit: shared limiting has resumed", "node", n.name, "outage", time.Since(start).Round(time.Millisecond))
	}
}

// probeRequest is for any of the node's slots.
func (n *node) probeRequest() *request {
	name := bucketName{tag: byte(rand.Uint32())}
	for range tagCount {
		if n.store.nodeFor(name) == n {
			break
		}
		name.tag++
	}
	return &request{operations: []operation{{kind: kind{limit: probeLimit, op: store.Charge, cost: 1}, name: name}}, reach: oneKey}
}

func (n *node) probe() (up bool) {
	r := n.probeRequest()
	b, _ := n.enqueue(r, n.store.now())
	if b == nil {
		return false
	}
	select {
	case <-b.answered:
		return r.err == nil
	case <-time.After(n.store.responseTimeout):
	case <-n.ctx.Done():
	}
	return false
}

// warm opens the connections that a distant node needs. Opening one takes several
// round trips, which no call has time for.
func (n *node) warm() {
	if !n.isDistant() || n.down.Load() || n.warmed.Swap(true) {
		return
	}
	for range min(int(time.Duration(n.roundTrip.Load())/n.spacing())+usualInFlight, n.store.connections) {
		n.store.running.Go(func() { newEncoder(n).run(n.ctx, []*request{n.probeRequest()}) })
	}
}
