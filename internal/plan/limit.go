package plan

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/fair"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Limit is one limit of a plan.
type Limit struct {
	Measure Measure
	// Varies is set if a caller can have another quota than Own.
	Varies bool
	// TakesAhead is set if tokens can be taken shortly before they are due. A window's
	// would be charged to one window, for a call that starts in the next.
	TakesAhead bool
	// AdmitsAboveBurst is set if a cost above the burst waits for a full bucket, and leaves debt.
	AdmitsAboveBurst bool
	// AdjustsRequests is set if it is fair, or lets an operation wait.
	AdjustsRequests bool
	// Source is nil for a global limit.
	Source *KeySource
	Own    *Quota
	State  *LimitState
	// Adaptive and Shares are set for an adaptive limit, and for a fair one.
	Adaptive *concurrency.AdaptiveLimiter
	Shares   *fair.Shares
	// Identity is the same for this limit in every plan.
	Identity uint64
	// TierQuotas is nil if the limit has no tiers.
	TierQuotas map[string]*Quota
	// Tallies has the counts of its events by method.
	Tallies map[string]*observation.Tally
	*resolver.Limit

	// template stands for dynamic quotas. It is nil if ServerConfig.Quota is nil or the limit is global.
	template  *Quota
	overrides *overrideTable // nil if no key has had one lately
	// variants has the last limit that a store was given for its own quota, its
	// template and each tier. One stays while its quota has no bucket.
	variants  map[string]*store.Limit
	latencies map[string]*overload.Method // by method
	// keyedChanges is nil unless it is a token bucket with keys.
	keyedChanges *atomic.Pointer[store.KeyedChanges]
}

// HasDynamicQuotas reports whether ServerConfig.Quota applies to the limit.
func (l *Limit) HasDynamicQuotas() bool { return l.template != nil }

// IsBudget reports whether it is a CUSTOM limit of that name.
func (l *Limit) IsBudget(name string) bool { return l.Measure == Custom && l.Name == name }

// RequiresRequest reports whether the limit can do nothing without a call's request.
func (l *Limit) RequiresRequest() bool {
	return l.Measure == Bytes || l.Source.Needs()&key.Request != 0
}

// PermitKey names the permits of a client, whether k has its key or only its fingerprint.
func (l *Limit) PermitKey(k store.Key) concurrency.Key {
	if l.Adaptive != nil {
		return concurrency.Key{Limit: l.Identity}
	}
	return concurrency.Key{Limit: l.Identity, Client: maphash.Comparable(seed, [2]uint64{k.Space, k.Number})}
}

// LimitState is the counters that a limit passes on to its successor in the next plan.
type LimitState struct {
	WaiterCount atomic.Int64
	// DistributedPermitCount is the permits that this process holds under across_replicas.
	DistributedPermitCount atomic.Int64
	// IgnoredQuotaCount counts the invalid dynamic quotas, and NextQuotaWarning is when to log one.
	IgnoredQuotaCount      atomic.Uint64
	NextQuotaWarning       atomic.Int64
	HasWarnedOfMissingKeys atomic.Bool
	slowestDynamic         atomic.Pointer[meter.Bucket]
	// ShedCounts has the refusals of an adaptive or fair limit, by priority.
	ShedCounts [grpclimitv1.Priority_HIGH + 1]atomic.Uint64
	Refusals   observation.Refusals
}

// Quota is the numbers that one call is held to.
type Quota struct {
	// Stored is nil if no store is needed: it is unlimited, blocks, or counts permits in this process.
	Stored *store.Limit
	// formerlyStored is the last Stored of a quota that a reload has left without one.
	formerlyStored *store.Limit
	*resolver.Quota
}

// LastStored returns the limit whose history an idle bucket replays for this quota, or nil.
func (q *Quota) LastStored() *store.Limit {
	if q.Stored != nil {
		return q.Stored
	}
	return q.formerlyStored
}

// HasBucket reports whether the quota needs a store.
func (q *Quota) HasBucket() bool { return q.Bucket.Burst > 0 }
