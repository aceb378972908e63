package redisstore

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// call is one operation on its way through Redis, or around it.
type call struct {
	store          *backend
	ctx            context.Context
	op             store.Op
	bucketRequests []store.BucketRequest
	operations     []operation
	start          time.Duration
	// ignoresTimeout makes it wait for as long as its node is not out.
	ignoresTimeout bool
}

func (s *backend) newCall(ctx context.Context, op store.Op, bucketRequests []store.BucketRequest, remote []pending, now time.Duration, ignoresTimeout bool) call {
	operations := make([]operation, len(remote))
	for i, p := range remote {
		c, o := &bucketRequests[p.requestIndex], &operations[i]
		o.kind, o.name, o.pending = kindOf(op, c), nameOf(c), p
		if op == store.Take && c.Limit.Kind == meter.Permits {
			s.permits.register(o, now)
		}
	}
	if len(operations) > 1 {
		// Global limits go last: they are the ones that a refused client must not drain.
		slices.SortFunc(operations, func(a, b operation) int {
			return cmp.Or(cmp.Compare(flag(a.limit.Global), flag(b.limit.Global)), cmp.Compare(a.name.tag, b.name.tag))
		})
	}
	return call{s, ctx, op, bucketRequests, operations, now, ignoresTimeout}
}

// decide asks one request at a time, and after a refusal only checks the rest.
// Where Redis is too far for that, they all leave at once.
func (c call) decide() (granted bool, err error) {
	requests := split(make([]*request, 0, 2), c.operations, c.store.reach())
	if len(requests) > 1 && c.store.nodeFor(c.operations[0].name).isDistant() {
		for _, r := range requests {
			c.submit(r, c.op)
		}
	}
	granted = true
	for i := 0; i < len(requests); i++ {
		r := requests[i]
		switch {
		case r.submitted:
		case err != nil:
			continue
		case granted:
			c.submit(r, c.op)
		default:
			c.submit(r, store.Check)
		}
		if err = cmp.Or(err, c.await(r, len(requests), i)); err != nil {
			granted = false
			continue
		}
		if r.inTime && r.isMisrouted() && r.reach != oneKey { // nothing ran, so it may be sent again
			c.endRenewals(r, false)
			requests, i = slices.Replace(requests, i, i+1, split(nil, r.operations, oneKey)...), i-1
			continue
		}
		var passed bool
		passed, err = c.judge(r)
		granted = granted && passed
	}
	for _, r := range requests {
		c.unregisterPermits(r, granted)
		if r.submitted {
			c.settle(r, granted)
		}
	}
	return granted, err
}

// split appends a request for each run of operations that one script may touch.
func split(requests []*request, operations []operation, r reach) []*request {
	for len(operations) > 0 {
		end := 1
		for end < len(operations) && (r == allKeys || r != oneKey && operations[end].name.tag == operations[0].name.tag) {
			end++
		}
		requests, operations = append(requests, &request{operations: operations[:end], reach: r}), operations[end:]
	}
	return requests
}

func (c *call) submit(r *request, op store.Op) {
	for i := range r.operations {
		o := &r.operations[i]
		if o.op, o.extra = op, 0; o.lease != nil && op == store.Take {
			o.extra = o.lease.beginRenewal(c.store.now(), c.store.local.replicas.Load())
		}
	}
	r.submitted, r.sent = true, c.start
	r.node = c.store.nodeFor(r.operations[0].name)
	r.batch, r.bypass = r.node.submit(r, c.start)
}

// await returns once r is answered or will not be waited for, or with the
// context's error. It is the index'th of count.
func (c *call) await(r *request, count, index int) error {
	if r.batch == nil {
		return nil
	}
	done, s := r.batch.released, c.store
	var timeLeft <-chan time.Time // for a call's first and only request, its batch keeps the time
	switch left := c.start + s.timeout - s.now(); {
	case c.ignoresTimeout:
		done, timeLeft = r.batch.answered, time.After(s.responseTimeout)
	case r.node.isTooSlow() && !r.denies():
		done = alreadyDone
	case index < count-1 && !r.node.isDistant():
		timeLeft = time.After(left * 3 / 4) // a silent node must leave the next one some
	case count > 1 || r.reach == oneKey:
		timeLeft = time.After(left)
	}
	if timeLeft == nil && c.ctx.Done() == nil {
		<-done
	} else {
		select {
		case <-done:
		case <-timeLeft:
		case <-c.ctx.Done():
			return c.ctx.Err()
		}
	}
	if r.inTime = r.batch.isAnswered.Load(); !r.inTime {
		r.bypass = store.TimedOut
	} else if r.err != nil {
		r.bypass = store.Failed
	}
	return nil
}

var alreadyDone = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// judge sets the results of r's BucketRequests, from Redis or else by their limits' OnError.
func (c *call) judge(r *request) (passed bool, err error) {
	if !r.inTime || r.err != nil {
		c.store.bypassed[r.bypass].Add(1)
		return c.store.decideLocally(r, c.bucketRequests)
	}
	for i := range r.operations {
		o := &r.operations[i]
		c.bucketRequests[o.requestIndex].Result = o.result
	}
	return r.granted(), nil
}

func (c *call) endRenewals(r *request, granted bool) {
	for i := range r.operations {
		switch o := &r.operations[i]; {
		case o.extra > 0 && granted:
			o.lease.endRenewal(o.leased, o.result.Balance)
		case o.extra > 0:
			o.lease.endRenewal(0, 0)
		}
	}
}

// unregisterPermits removes the permits that the call requested and did not acquire.
func (c *call) unregisterPermits(r *request, granted bool) {
	for i := range r.operations {
		if o := &r.operations[i]; o.limit.Kind == meter.Permits && c.op == store.Take && (!granted || c.bucketRequests[o.requestIndex].Refused) {
			c.store.permits.unregister(o.permitID)
		}
	}
}

// settle makes both Redis and the local buckets agree with how the call ended.
func (c *call) settle(r *request, granted bool) {
	s, byRedis := c.store, r.inTime && r.err == nil
	c.endRenewals(r, byRedis && r.granted())
	if !byRedis {
		s.settleLocally(r, c.bucketRequests, granted)
		return
	}
	unused, now := !granted && r.granted(), s.now()
	for i := range r.operations {
		o := &r.operations[i]
		bucketRequest := &c.bucketRequests[o.requestIndex]
		if unused && o.took() {
			s.send(o.then(store.Refund, o.cost))
			bucketRequest.Balance += o.cost
		}
		bucket := o.limit.Hash(o.key)
		switch o.op {
		case store.Peek:
			continue
		case store.Refund, store.Reset:
			s.readings.forget(bucket)
		default:
			s.readings.note(bucket, o, bucketRequest.Balance, !granted, r.sent, now)
		}
		switch {
		case o.limit.Kind == meter.Permits: // here, only this process's are counted
			if granted && o.took() {
				s.local.apply(store.Charge, *bucketRequest)
			}
		// What refills before a call could time out is not worth remembering.
		case o.op != store.Take || max(o.limit.TimeToGain(float64(o.limit.Burst)-bucketRequest.Balance), bucketRequest.FullIn) >= defaultTimeout/2:
			s.local.follow(store.Set, o, bucketRequest.Balance, o.cost*float64(flag(granted && (o.took() || o.op == store.Charge))), bucketRequest.NetworkPrefix)
		}
	}
}
