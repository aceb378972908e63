package store

import (
	"hash/maphash"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// OnError is what a shared store does with a request while it is unreachable.
type OnError uint8

// The values match those of grpclimitv1.Limit_OnStoreError.
const (
	Local OnError = iota
	Allow
	Deny
)

// Spec describes one quota of a limit to a [Store].
type Spec struct {
	// ID names the buckets: limits with one ID share them, whatever their quota.
	ID string
	// Variant names the tier or override that Quota belongs to, if any.
	Variant string
	// Quota must be normalized.
	Quota meter.Quota
	// Global limits have no keys. They are kept apart, and outside MaxKeys.
	Global bool
	// Shadow limits never change the result of another limit.
	Shadow bool
	// Fair limits put in Need what a call must leave for others.
	Fair bool
	// IsOverride is set if Quota is that of an override.
	IsOverride bool
	// IsTemplate is set if each bucket has numbers of its own: see [Limit.WithQuota].
	IsTemplate bool
	// MinTTL keeps a bucket for that long after its last use, even if it is full.
	MinTTL  time.Duration
	Lease   time.Duration
	OnError OnError
	// KeyedChanges is shared by all limits with this ID. It and its value may be nil.
	KeyedChanges *atomic.Pointer[KeyedChanges]
}

// Limit is a [Spec] made ready for a [Store]. It is never changed, only replaced.
type Limit struct {
	Salt uint64 // from ID
	next atomic.Pointer[Limit]
	// Template is set on the result of [Limit.WithQuota].
	Template *Limit
	Global   bool
	Shadow   bool
	meter.Bucket

	Spec        Spec
	VariantSalt uint64 // from ID and Variant
	// Since is when the limit came into force.
	Since time.Time
	// History has its last few quotas, oldest first, and ends with its own.
	History []QuotaChange
}

// The seeds are secret, so that callers cannot aim at a shard or at each other.
var (
	textSeed     = maphash.MakeSeed()
	seedA, seedB = rand.Uint64(), rand.Uint64()
)

// NewLimit returns a limit that is in force from now on.
func NewLimit(spec Spec) *Limit {
	now := time.Now()
	return &Limit{
		Spec: spec, Global: spec.Global, Shadow: spec.Shadow, Since: now,
		Bucket:      meter.NewBucket(spec.Quota),
		History:     []QuotaChange{{Quota: spec.Quota, At: now}},
		Salt:        maphash.String(textSeed, spec.ID),
		VariantSalt: maphash.Comparable(textSeed, [2]string{spec.ID, spec.Variant}),
	}
}

// Replace returns the limit that has the buckets of l, and of any others, from now
// on. No bucket is visited: each catches up when it is next used or swept.
func (l *Limit) Replace(spec Spec, others ...*Limit) *Limit {
	if spec == l.Spec && len(others) == 0 {
		return l
	}
	next := NewLimit(spec)
	if spec.Quota == l.Quota && len(others) == 0 {
		next.History = l.History
	} else {
		next.History = slices.Concat(l.History[max(len(l.History)+1-MaxHistory, 0):], next.History)
	}
	l.next.Store(next)
	for _, other := range others {
		other.next.Store(next)
	}
	return next
}

// WithQuota returns the template l with a quota that ServerConfig.Quota returned. There
// can be any number of those, so a store keeps only the template and the numbers.
func (l *Limit) WithQuota(quota meter.Quota) *Limit {
	dynamic := &Limit{Template: l, Salt: l.Salt, VariantSalt: l.VariantSalt, Shadow: l.Shadow, Spec: l.Spec, Bucket: meter.NewBucket(quota)}
	dynamic.Spec.Quota = quota
	return dynamic
}

// Next returns the limit that replaced l, or nil.
func (l *Limit) Next() *Limit { return l.next.Load() }

// Current returns the last of l's replacements, or l.
func (l *Limit) Current() *Limit {
	for next := l.next.Load(); next != nil; next = l.next.Load() {
		l = next
	}
	return l
}

// Hash identifies the key's bucket within this process.
func (l *Limit) Hash(key Key) uint64 {
	return mix(mix(key.Number^seedA, key.Space^l.Salt), seedB|1)
}

// mix folds the 128-bit product, which spreads every input bit.
func mix(a, b uint64) uint64 {
	high, low := bits.Mul64(a, b)
	return high ^ low
}
