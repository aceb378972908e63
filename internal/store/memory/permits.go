package memory

import (
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// permitCount is one key's permits under an across_replicas limit. They are kept
// outside the table: they end with their calls, and no overflow bucket could release one.
type permitCount struct {
	held float64
	// quota is the one that the last permit was taken under.
	quota meter.Quota
}

func (s *shard) setPermits(name uint64, held float64, limit *store.Limit) {
	count := s.permits[name]
	if held > count.held {
		count.quota = limit.Quota
	}
	count.held = held
	switch {
	case held <= 0:
		delete(s.permits, name)
		if len(s.permits) == 0 {
			s.permits = nil // a map never shrinks
		}
	case s.permits == nil:
		s.permits = map[uint64]permitCount{name: count}
	default:
		s.permits[name] = count
	}
}

// updatePermits is [Store.update] for permits, which can only be released and read.
func (s *shard) updatePermits(op store.Op, name uint64, r *store.BucketRequest) {
	if op == store.Refund {
		s.setPermits(name, s.permits[name].held-r.Cost, r.Limit)
	}
	count, stored := s.permits[name]
	r.Result = store.Result{Balance: r.Limit.Balance(count.held)}
	if op == store.Peek && stored {
		r.Result = store.Result{Balance: float64(count.quota.Burst) - count.held, LastQuota: &store.StoredQuota{Quota: count.quota}}
	}
}
