package redisstore

import (
	"context"
	"errors"
	"net"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// payment is how an operation was paid for while Redis had not answered.
type payment uint8

const (
	// unpaid operations were refused, or their call was.
	unpaid payment = iota
	// free ones are of a limit that allows everything meanwhile.
	free
	byShare
	byCredit
)

// decideLocally follows each limit's OnError.
func (s *backend) decideLocally(r *request, bucketRequests []store.BucketRequest) (granted bool, err error) {
	operations := r.operations
	op := operations[0].op
	own, owners := make([]store.BucketRequest, 0, 4), make([]*operation, 0, 4)
	for i := range operations {
		o := &operations[i]
		c := &bucketRequests[o.requestIndex]
		c.Result = store.Result{Fallback: true, Balance: float64(c.Limit.Burst), PermitID: o.permitID}
		switch onError := o.limit.Spec.OnError; {
		case op == store.Reset:
			s.local.apply(op, *c)
		case op != store.Charge && !op.Refuses(): // what Redis took is not owed here
		case onError == store.Deny && !o.limit.Shadow:
			err, c.Refused = store.ErrUnavailable, true
		case onError != store.Local:
			o.paid = free
		case op == store.Take && s.credits.spend(o):
			o.paid, c.Balance = byCredit, 0
		default:
			part, parts := s.local.share(o.limit)
			need := c.Need
			if o.limit.Spec.Fair {
				need = min(c.Cost+(need-c.Cost)/parts, max(float64(part.Burst), c.Cost))
			}
			if c.Cost > float64(part.Burst) { // a costlier call waits for a full share, and leaves debt
				need += float64(part.Burst) - min(c.Cost, need)
			}
			// A Redis that is only late still counts the permits of the other replicas.
			if o.limit.Kind == meter.Permits && r.bypass == store.TimedOut && s.readings.foundFull(o.limit.Hash(o.key), s.now()) {
				need += float64(part.Burst)
			}
			share := *c
			share.Limit, share.Key, share.Need = part, o.key, need
			own, owners = append(own, share), append(owners, o)
		}
	}
	if err != nil && op != store.Charge {
		return false, err
	}
	granted, _ = s.local.Apply(context.Background(), op, own)
	for i, o := range owners {
		c := &bucketRequests[o.requestIndex]
		c.Result = own[i].Result
		c.PermitID = o.permitID
		if c.Fallback = true; granted && op.Spends() && !c.Refused {
			o.paid = byShare
		}
	}
	return granted && err == nil, err
}

// settleLocally follows a request that Redis did not decide in time.
func (s *backend) settleLocally(r *request, bucketRequests []store.BucketRequest, granted bool) {
	for i := range r.operations {
		o := &r.operations[i]
		if granted || o.op != store.Take {
			continue
		}
		switch o.paid {
		case byShare:
			s.local.apply(store.Refund, bucketRequests[o.requestIndex])
			bucketRequests[o.requestIndex].Balance += o.cost
		case byCredit:
			s.addCredit(o)
		}
		o.paid = unpaid
	}
	if r.batch == nil {
		s.recordPendingDeltas(r, true)
	} else if r.finished.Add(1) == 2 {
		s.reconcile(r)
	}
}

// reconcile compares Redis's late answer with what was decided without it, so
// that Redis has charged exactly the calls that were admitted.
func (s *backend) reconcile(r *request) {
	now := s.now()
	if r.err != nil {
		s.recordPendingDeltas(r, wasUnsent(r.err))
		return
	}
	granted := r.granted()
	for i := range r.operations {
		o := &r.operations[i]
		if !o.op.Refuses() && o.op != store.Charge {
			continue
		}
		if now-r.sent < readingTTL {
			s.readings.note(o.limit.Hash(o.key), o, o.result.Balance, !granted, r.sent, now)
		}
		switch took := granted && o.took(); {
		case o.limit.Kind == meter.Permits:
			s.reconcilePermit(o, took || o.op == store.Charge)
			continue
		case took && (o.paid == unpaid || o.paid == byCredit):
			s.addCredit(o)
		case !took && o.paid == byShare && o.op == store.Take && o.cost > 0:
			s.send(o.then(store.Charge, o.cost))
		}
		s.local.follow(store.Raise, o, o.result.Balance, 0, 0)
	}
}

// wasUnsent reports whether a script surely did nothing: it never left, found no
// server, or was turned away. go-redis heeds a cancellation only before it writes.
func wasUnsent(err error) bool {
	dial, _ := errors.AsType[*net.OpError](err)
	_, turnedAway := errors.AsType[redis.Error](err)
	return errors.Is(err, errStopped) || errors.Is(err, context.Canceled) || errors.Is(err, redis.ErrPoolTimeout) || dial != nil && dial.Op == "dial" || turnedAway
}
