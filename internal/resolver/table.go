// Package resolver lays a policy over annotations and shorthand, and makes of
// them one immutable table: which limits cover which method.
package resolver

import (
	"fmt"
	"math"
	"strings"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/grpclimit/grpclimit/internal/meter"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// The keys that every limiter has.
const (
	KeyClient  = "client"
	KeyGlobal  = "global"
	KeyIP      = "ip"
	KeyNetwork = "network"
)

// AnyMethod stands for the methods that have no descriptor and no entry.
const AnyMethod = "*"

// Table says which limits cover which method. It is never changed.
type Table struct {
	Side *Side
	// Methods is sorted by name.
	Methods []*Method
	// Limits holds each limit that covers a method, once.
	Limits []*Limit
	// EndedOverrides counts those in the policy that are past their until.
	EndedOverrides int
}

// Method is one row of a [Table].
type Method struct {
	// Name is "shop.v1.Accounts/Login", "shop.v1.Accounts/*" or [AnyMethod].
	Name string
	// Undescribed methods have no descriptor, so they may stream too.
	Streaming, Undescribed bool
	// ClientStreams is set if it has no one request.
	ClientStreams bool
	Cost          int64
	Priority      grpclimitv1.Priority
	// Limits runs from the widest scope to the narrowest.
	Limits []*Limit
	// Lifted names the limits that its handler may charge in vain: CUSTOM ones that an
	// exemption, a skip or another unit has taken away, and any that was named and is unlimited.
	Lifted []string
}

// IsWildcard reports whether m stands for methods that have no row of their own.
func (m *Method) IsWildcard() bool { return strings.HasSuffix(m.Name, AnyMethod) }

// ID is a limit's one identity.
type ID struct {
	// Scope is "server", "shared", or the name of a service or method. It ends in
	// [Beside] for a limit that is tried beside another of its name.
	Scope string
	Name  string
}

// Beside marks the scope of such a limit.
const Beside = " (shadow)"

// Kind is how a limit counts. Kinds never share state.
type Kind uint8

// The kinds.
const (
	TokenBucket Kind = iota
	InFlight
	// Adaptive is a concurrency limit that finds its own number.
	Adaptive
	Calendar
	Sliding
	// AcrossReplicas is a concurrency limit that the store counts.
	AcrossReplicas
)

// CountsPermits reports whether the kind is a concurrency limit.
func (k Kind) CountsPermits() bool { return k == InFlight || k == Adaptive || k == AcrossReplicas }

// Window returns the kind's name in the schema, which is unspecified if it is no window.
func (k Kind) Window() grpclimitv1.Limit_Window {
	switch k {
	case Calendar:
		return grpclimitv1.Limit_CALENDAR
	case Sliding:
		return grpclimitv1.Limit_SLIDING
	}
	return grpclimitv1.Limit_WINDOW_UNSPECIFIED
}

func (k Kind) isWindow() bool { return k == Calendar || k == Sliding }

// Limit is a valid grpclimitv1.Limit with its defaults filled in.
type Limit struct {
	ID
	Kind Kind
	// StateName names the limit's state. Stored keys depend on it.
	StateName string
	// Origin is "annotation", "config" or "policy".
	Origin string
	Key    string
	Unit   grpclimitv1.Limit_Unit
	// Fields are those that a field key reads, in the methods that have a descriptor.
	Fields                      []protoreflect.FieldDescriptor
	IgnoreCase, PerMethod, Fair bool
	Shadow                      bool
	// HasNamesake is set if another scope has a limit of this name.
	HasNamesake bool
	// trial is set if the limit itself, not the whole policy, is in shadow.
	trial bool

	Quota            *Quota
	Tiers, Overrides map[string]*Quota
	// PolicyOverrides are the policy's top-level overrides by label, each label's in the order in which they end.
	PolicyOverrides map[string][]*Quota
	// A quota has its default burst from the side, and its calendar from the zone.
	side *Side
	zone *meter.Zone

	// MaxWait is as written, or nil. Waiting has what follows from it.
	MaxWait *time.Duration
	Waiting
	Lease   time.Duration
	OnError grpclimitv1.Limit_OnStoreError
}

// Location says where the limit was written, for error messages.
func (l *Limit) Location() string {
	return fmt.Sprintf("%s: limit %q", formatLocation(l.Origin, l.Scope), l.Name)
}

// IsGlobal reports whether the limit is one budget for all callers.
func (l *Limit) IsGlobal() bool { return l.Key == KeyGlobal }

// ranks reports whether a call's priority matters under l.
func (l *Limit) ranks() bool {
	return l.Fair || l.Kind == Adaptive || l.Kind.CountsPermits() && l.MaxWait != nil
}

// Quota is a limit's numbers, for everybody or for a tier or an override. It
// says all that a caller is told, and points to nothing, so keeping one keeps
// no table alive.
type Quota struct {
	Limit ID
	// Serial is random, for caches to spread quotas by.
	Serial uint64
	Kind   Kind
	Unit   grpclimitv1.Limit_Unit
	// Rate is the rate in its usual spelling. It is empty for a concurrency limit.
	Rate string
	// Bucket is zero for a rate of zero, which admits nothing.
	Bucket      meter.Quota
	MaxInFlight int
	// From is where the numbers were set, and Tier names one that is FromTier.
	From QuotaSource
	Tier string
	// Until is when a policy override ends, or zero.
	Until time.Time
}

// QuotaSource is where a quota was set.
type QuotaSource string

// The sources, from the one that wins.
const (
	FromPolicyOverride QuotaSource = "policy override"
	FromOverride       QuotaSource = "limit override"
	FromApplication    QuotaSource = "application"
	FromTier           QuotaSource = "tier"
	FromLimit          QuotaSource = "limit"
	// FromStore is numbers that a bucket last used. They may be a tier's or the application's.
	FromStore QuotaSource = "last call"
)

// NoCeiling is the MaxInFlight of an adaptive limit that was given none.
const NoCeiling = math.MaxInt32

// Unlimited reports whether the quota admits everything.
func (q *Quota) Unlimited() bool { return q.Bucket.Rate == rate.Inf }

// IsPermanent is true too of an Until as distant as the year 9999, which nanoseconds cannot express.
func (q *Quota) IsPermanent() bool {
	const century = 100 * 365 * 24 * time.Hour
	return q.Until.IsZero() || time.Until(q.Until) > century
}

// HasEnded reports whether the quota is past its Until.
func (q *Quota) HasEnded() bool { return !q.Until.IsZero() && time.Until(q.Until) <= 0 }

// Blocks reports whether the quota admits nothing.
func (q *Quota) Blocks() bool { return q.Bucket.Rate == 0 && q.MaxInFlight == 0 }

// String returns such as "100/s, burst 200", "60/m, sliding", "8 in flight" or "unlimited".
func (q *Quota) String() string {
	switch {
	case q.Kind == Adaptive && q.MaxInFlight == NoCeiling:
		return "adaptive"
	case q.Kind == Adaptive:
		return fmt.Sprintf("adaptive, at most %d in flight", q.MaxInFlight)
	case q.Kind == InFlight && !q.Unlimited():
		return fmt.Sprintf("%d in flight", q.MaxInFlight)
	case q.Kind == AcrossReplicas && !q.Unlimited():
		return fmt.Sprintf("%d in flight across replicas", q.MaxInFlight)
	case q.Bucket.Burst == 0:
		return q.Rate
	case q.Kind == Sliding:
		return q.Rate + ", sliding"
	case q.Kind == Calendar:
		return q.Rate + ", by the calendar in " + q.Bucket.Calendar.ZoneName()
	}
	return fmt.Sprintf("%s, burst %d", q.Rate, q.Bucket.Burst)
}
