package plan

import (
	"cmp"
	"hash/maphash"
	"strings"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// dynamicQuotaCache has the quotas that ServerConfig.Quota has lately returned, so that
// most calls parse nothing. A new entry replaces the one at its index.
type dynamicQuotaCache [4096]atomic.Pointer[dynamicQuota]

type dynamicQuota struct {
	fields dynamicFields
	quota  Quota
}

// dynamicFields is a grpclimitv1.Quota under one limit, in a form that can be compared.
type dynamicFields struct {
	limit                    *Limit
	rate                     string
	burst, maxInFlight       int64
	hasBurst, hasMaxInFlight bool
}

// CompileDynamicQuota returns what msg means under l, or why it is invalid.
func (p *Plan) CompileDynamicQuota(l *Limit, msg *grpclimitv1.Quota) (*Quota, error) {
	fields := dynamicFields{l, msg.GetRate(), msg.GetBurst(), msg.GetMaxInFlight(), msg.Burst != nil, msg.MaxInFlight != nil}
	hash := maphash.String(seed, fields.rate) + l.Identity + uint64(fields.burst+fields.maxInFlight)
	entry := &p.dynamicQuotas[hash%uint64(len(p.dynamicQuotas))]
	if cached := entry.Load(); cached != nil && cached.fields == fields {
		return &cached.quota, nil
	}
	compiled := &dynamicQuota{fields, Quota{Quota: new(resolver.Quota)}}
	if err := l.Compile(compiled.quota.Quota, msg, resolver.FromApplication); err != nil {
		return nil, err
	}
	if compiled.quota.HasBucket() {
		compiled.quota.Stored = l.template.Stored.WithQuota(compiled.quota.Bucket)
		l.State.recordDynamic(&compiled.quota.Stored.Bucket)
	}
	entry.Store(compiled)
	return &compiled.quota, nil
}

func (s *LimitState) recordDynamic(bucket *meter.Bucket) {
	for {
		slowest := s.slowestDynamic.Load()
		if slowest != nil && slowest.Rate <= bucket.Rate || s.slowestDynamic.CompareAndSwap(slowest, new(*bucket)) {
			return
		}
	}
}

// AnyStored returns a store limit that leads to l's buckets, or nil if it can have none. It
// prefers that of l's own quota.
func (l *Limit) AnyStored() *store.Limit {
	stored := l.Own.Stored
	for _, q := range l.TierQuotas {
		if stored == nil {
			stored = q.Stored
		}
	}
	if stored == nil && l.template != nil && l.template.Stored != nil {
		return l.template.Stored.WithQuota(l.template.Bucket)
	}
	return stored
}

// DescribeStoredQuota returns the quota that a bucket last used. A shared store reports only
// a rate and a burst, so the rest is taken from like.
func (l *Limit) DescribeStoredQuota(stored store.StoredQuota, like meter.Quota) *resolver.Quota {
	named := l.Own
	if tier, isTier := strings.CutPrefix(stored.Variant, tierPrefix); isTier {
		named = cmp.Or(l.TierQuotas[tier], l.Own)
	}
	like.Rate, like.Burst = stored.Rate, stored.Burst
	switch {
	case stored.Variant == templateVariant:
		return l.DescribeStored(like, resolver.FromApplication)
	case named.Bucket.Equal(like):
		return named.Quota
	}
	return l.DescribeStored(like, resolver.FromStore)
}
