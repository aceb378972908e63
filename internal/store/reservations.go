package store

import "sync"

// Reservations counts the reserved tokens of each bucket in this process. A store
// embeds it, and applies only [Op.BucketOp] to its buckets. The zero value is ready.
type Reservations struct {
	shards [64]struct {
		mu       sync.Mutex
		byBucket map[uint64]float64
	}
}

// BucketOp returns what op does to a bucket, which counts reserved tokens as spent.
// It is not defined for Commit, which changes no bucket.
func (op Op) BucketOp() Op {
	switch op {
	case Reserve:
		return Take
	case Cancel:
		return Refund
	}
	return op
}

// RecordReservations follows an operation that was granted.
func (all *Reservations) RecordReservations(op Op, requests []BucketRequest) {
	for i := range requests {
		switch r := &requests[i]; {
		case op == Reserve && !r.Refused:
			all.add(r.Hash(), r.Cost)
		case op == Commit || op == Cancel:
			all.add(r.Hash(), -r.Cost)
		}
	}
}

// Reserved implements [Store].
func (all *Reservations) Reserved(bucket uint64) float64 { return all.add(bucket, 0) }

// add returns the new sum.
func (all *Reservations) add(bucket uint64, tokens float64) float64 {
	shard := &all.shards[bucket%uint64(len(all.shards))]
	shard.mu.Lock()
	defer shard.mu.Unlock()
	sum := shard.byBucket[bucket] + tokens
	switch {
	case sum <= 0:
		delete(shard.byBucket, bucket)
	case shard.byBucket == nil:
		shard.byBucket = map[uint64]float64{bucket: sum}
	default:
		shard.byBucket[bucket] = sum
	}
	return sum
}
