package store

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// No bucket is visited when its quota changes. Instead each request says when its
// key's quota changed, and the store replays the changes since the bucket's last use.

// MaxHistory bounds the changes that are kept of one limit, and of one key's overrides.
const MaxHistory = 8

// QuotaChange is the moment at which a key came under a quota.
type QuotaChange struct {
	Quota meter.Quota
	At    time.Time
	// WinsTies applies the change to a bucket that was last used exactly at At, which
	// happens on a fake clock. It is unset where the key may have been under another tier.
	WinsTies bool
	// EndsOverride is set if the key returns to its base quota.
	EndsOverride bool
}

// OverridePeriod is a span of time in which one override applied to a key, or none did.
type OverridePeriod struct {
	Start time.Time
	// Limit is what the bucket refilled under: the override's or, if that has no bucket, that of the
	// next one which has. If it is nil, the bucket was under the request's BaseLimit.
	Limit *Limit
	// Previous ended at Start. It is nil for the oldest period that is known.
	Previous *OverridePeriod
	// Successor starts when this one ends. It is nil if this one never ends, or has been replaced by a reload.
	Successor *OverridePeriod
}

// ComputeMinTTL returns how long a store that expires keys by itself must keep a bucket, at the least.
// A token bucket whose override ends before it has refilled goes on at the next quota's rate, which
// may be lower. The parameters are the fields of a [BucketRequest].
func ComputeMinTTL(limit *Limit, override *OverridePeriod, base *Limit) time.Duration {
	minTTL := limit.Spec.MinTTL
	if override == nil || limit.Kind != meter.TokenBucket {
		return minTTL
	}
	fullIn := limit.TimeToGain(float64(limit.Burst))
	for p, count := override.Successor, 0; p != nil && count < MaxHistory; p, count = p.Successor, count+1 {
		startsIn, next := time.Until(p.Start), cmp.Or(p.Limit, base)
		if startsIn >= fullIn || next == nil {
			break
		}
		fullIn = startsIn + next.TimeToGain(float64(next.Burst))
		minTTL = max(minTTL, fullIn)
	}
	return minTTL
}

// ListQuotaChanges returns the recent changes of a key's quota, oldest first. Its
// parameters are the fields of a [BucketRequest]. The result must not be changed.
func ListQuotaChanges(limit *Limit, override *OverridePeriod, base *Limit) (changes []QuotaChange) {
	if override == nil {
		return limit.History
	}
	var baseChanges []QuotaChange
	if base != nil {
		baseChanges = base.History
	}
	var end time.Time // of p
	for p, count := override, 0; p != nil && count < 2*MaxHistory; p, count = p.Previous, count+1 {
		// The base's changes since p began matter only if no override applied.
		for len(baseChanges) > 0 {
			last := baseChanges[len(baseChanges)-1]
			if last.At.Before(p.Start) || last.At.Equal(p.Start) && p.Limit == nil {
				break
			}
			if p.Limit == nil {
				changes = append(changes, last)
			}
			baseChanges = baseChanges[:len(baseChanges)-1]
		}
		isEmpty := p.Start.Equal(end)
		end = p.Start
		switch {
		case isEmpty:
		case p.Limit != nil:
			changes = append(changes, QuotaChange{Quota: p.Limit.Quota, At: p.Start, WinsTies: true})
		case len(baseChanges) > 0:
			changes = append(changes, QuotaChange{Quota: baseChanges[len(baseChanges)-1].Quota, At: p.Start, WinsTies: true, EndsOverride: true})
		case base != nil && len(base.History) > 0 && base.Spec.Variant != "": // its tier is newer, and what it had until then is unknown
			changes = append(changes, QuotaChange{Quota: base.History[0].Quota, At: p.Start, WinsTies: true, EndsOverride: true})
		case base != nil && base.Template != nil:
			changes = append(changes, QuotaChange{Quota: base.Quota, At: p.Start, WinsTies: true, EndsOverride: true})
		}
	}
	slices.Reverse(changes)
	return changes
}

// KeyedChanges lists when the quota of some of a limit's keys changed or will change,
// as an override's start or end does. A bucket does not say whose it is, so cleanup
// has to assume the slowest rate from each of those times on.
type KeyedChanges struct {
	// Times is in ascending order.
	Times []time.Time
	// Slowest has the lowest rate among the limit's recent quotas.
	Slowest meter.Bucket
	// SlowestDynamic has the lowest rate that ServerConfig.Quota has returned. It and its value may be nil.
	SlowestDynamic *atomic.Pointer[meter.Bucket]
}
