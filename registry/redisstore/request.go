package redisstore

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// kind is all of an operation but its key. Most in a batch are of one kind.
type kind struct {
	limit      *store.Limit
	op         store.Op
	need, cost float64
	maxWait    time.Duration
	extra      float64 // tokens to lease as well, if they are there
	// takenAt is the time, in Unix nanoseconds, that a refund or a raise of a window applies to.
	takenAt int64
	// permitID identifies a distributedPermit. It is 0 for a limit of any other kind.
	permitID int64
	// These bound the refund of a token bucket.
	spentAfterTake, rateAtTake, burstAtTake float64
	// These are the request's Override and BaseLimit.
	override  *store.OverridePeriod
	baseLimit *store.Limit
}

func kindOf(op store.Op, c *store.BucketRequest) kind {
	k := kind{limit: c.Limit, op: op, need: c.Need, cost: c.Cost, maxWait: c.MaxWait, override: c.Override, baseLimit: c.BaseLimit}
	if op == store.Refund {
		k.takenAt, k.permitID = c.TakenAt, c.PermitID
		k.burstAtTake = float64(c.Limit.Burst)
		k.spentAfterTake, k.rateAtTake = float64(c.Limit.Burst)-c.Balance, float64(c.Limit.Rate)/1e6
	}
	// The script advances the bucket to now, so it needs the changes of quota since the take.
	if op == store.Refund && c.Limit.Kind != meter.Permits {
		k.limit = c.FindPresentLimit()
	}
	return k
}

// operation is a BucketRequest on its way to Redis and back.
type operation struct {
	kind
	name bucketName
	pending

	// The worker writes these.
	result store.Result
	leased float64
	// order is when Redis decided it, in nanoseconds that count its index in the script.
	order int64
	// The caller writes this, if it did not wait for them.
	paid payment
}

// took reports whether Redis took the cost, given that it granted the request.
func (o *operation) took() bool { return o.op == store.Take && o.cost > 0 && !o.result.Refused }

// request is operations that one script grants all or none.
type request struct {
	operations []operation
	reach      reach
	sent       time.Duration
	err        error // the worker's

	// These are the caller's. With no batch, bypass says why it was not sent.
	node              *node
	batch             *batch
	bypass            store.Bypass
	submitted, inTime bool

	// finished counts the worker, and a caller that did not wait for it. The
	// second of them compares what each decided.
	finished atomic.Int32
}

func (r *request) granted() bool {
	for i := range r.operations {
		if o := &r.operations[i]; o.result.Refused && !o.limit.Shadow {
			return false
		}
	}
	return true
}

func (r *request) denies() bool {
	for i := range r.operations {
		if l := r.operations[i].limit; l.Spec.OnError == store.Deny && !l.Shadow {
			return true
		}
	}
	return false
}

// isMisrouted reports whether the script's keys were not all in one location, as
// while a slot is being moved. It wrote nothing.
func (r *request) isMisrouted() bool { return r.err != nil && isMisrouting(r.err) }

func isMisrouting(err error) bool {
	return redis.HasErrorPrefix(err, "TRYAGAIN") || redis.HasErrorPrefix(err, "CROSSSLOT") || redis.HasErrorPrefix(err, "ELSEWHERE")
}

// send has Redis do things to one bucket, and does not wait. It
// follows an answer, so it is sent even to a node that is taken to be out. If it fails,
// a refused call stays charged, or is found out as in an outage.
func (s *backend) send(operations ...operation) {
	r := &request{operations: operations, reach: s.reach(), sent: s.now()}
	r.finished.Store(1) // nobody waits for it
	if b, _ := s.nodeFor(operations[0].name).enqueue(r, r.sent); b == nil {
		s.recordPendingDeltas(r, true)
	}
}

// then returns another operation on o's bucket. It must not be called while a worker has o.
func (o *operation) then(op store.Op, tokens float64) operation {
	next := operation{kind: kind{limit: o.limit, op: op, cost: tokens, override: o.override, baseLimit: o.baseLimit}, name: o.name, pending: pending{key: o.key}}
	if o.limit.Kind != meter.TokenBucket {
		next.takenAt, next.permitID = cmp.Or(o.takenAt, o.result.TakenAt), o.permitID
	}
	if op != store.Refund {
		next.paid = byShare
	}
	return next
}
