package model

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// The scopes of a limit. The last five are also the methods that can be called.
const (
	Server       = "server"
	Shared       = "shared"
	Service      = "test.v1.Echo"
	Unary        = Service + "/Unary"
	OtherUnary   = Service + "/Other"
	ClientStream = Service + "/ClientStream"
	ServerStream = Service + "/ServerStream"
	Bidi         = Service + "/Bidi"
)

// UnknownMethod has no descriptor, so only the limits of [Server] cover it.
const UnknownMethod = "other.v1.Jobs/Run"

// IsStreaming reports whether either side of method streams.
func IsStreaming(method string) bool {
	return method == ClientStream || method == ServerStream || method == Bidi
}

// The key sources of a limit.
const (
	ByClient   = "client"
	ByIP       = "ip"
	ByNetwork  = "network"
	ByMetadata = "metadata:x-tenant"
	ByField    = "field:account.email"
	Global     = "global"
)

// Kind is the algorithm of a limit.
type Kind int

// The kinds.
const (
	TokenBucket Kind = iota
	Calendar
	Sliding
	InFlight
	AcrossReplicas
)

// CountsPermits reports whether k is a concurrency limit.
func (k Kind) CountsPermits() bool { return k == InFlight || k == AcrossReplicas }

// Unit is what a token stands for.
type Unit int

// The units, numbered as in the schema.
const (
	Calls Unit = iota
	Messages
	Bytes
	Custom
	ResponseMessages
	ResponseBytes
)

const (
	// Unlimited is the Count of a quota that admits everything.
	Unlimited = -1
	// NoWait is the MaxWait of a limit with "max_wait: 0s".
	NoWait = time.Duration(-1)
	// Never is a delay or a time that is not reached. A sum of two does not overflow.
	Never = time.Duration(math.MaxInt64 / 4)
)

// Quota is the numbers of a limit. The zero Quota admits nothing.
type Quota struct {
	// Count is the tokens for each Period, or the number of permits.
	Count int
	// Period is set for a token bucket only, and divides an hour.
	Period time.Duration
	// Burst is set for a token bucket only. Zero means Count.
	Burst int
}

// HasBucket reports whether q neither blocks nor is unlimited.
func (q Quota) HasBucket() bool { return q.Count > 0 }

// Capacity is the burst, the count of a window, or the number of permits.
func (q Quota) Capacity() Amount { return Amount(cmp.Or(q.Burst, q.Count)) * Token }

// rate is the refill of a token bucket in one nanosecond.
func (q Quota) rate() Amount { return Amount(q.Count) * Token / Amount(q.Period) }

// Limit is one limit of a policy. Its Name is unique in the policy.
type Limit struct {
	Name, Scope, Key string
	Kind             Kind
	Unit             Unit
	Quota            Quota
	// Window is the period of a Calendar or Sliding limit. A week is 7 days and a month 30.
	Window time.Duration
	// Zone is the time zone of a Calendar limit. Empty means UTC.
	Zone string
	// MaxWait is zero if max_wait is left out.
	MaxWait                 time.Duration
	PerMethod, Shadow, Fair bool
	// UsedBy lists the methods that use a Shared limit, and SkippedBy those that skip a wider one.
	UsedBy, SkippedBy []string
	// Tiers is indexed by tier, and Overrides by label or network.
	Tiers, Overrides map[string]Quota
}

// ID is equal for two limits if a reload from one to the other keeps the buckets.
func (l *Limit) ID() LimitID { return LimitID{l.Name, l.Scope, l.Key, l.Kind, l.Unit} }

// LimitID is the identity of a limit across reloads.
type LimitID struct {
	Name, Scope, Key string
	Kind             Kind
	Unit             Unit
}

// Override is a top-level override.
type Override struct {
	Limit, Label string
	Quota        Quota
	// Until is the time at which it ends. Zero means never.
	Until time.Duration
	// EndsInYear9999 is another way to write an Until of zero.
	EndsInYear9999 bool
}

// Policy is the part of a policy file that the model covers.
type Policy struct {
	Limits    []Limit
	Overrides []Override
	// Costs and Priorities are indexed by scope. A priority is 1 (LOW) to 3 (HIGH).
	Costs, Priorities map[string]int
	// Exempt lists methods.
	Exempt []string
	Shadow bool
}

// FindLimit returns nil if no limit has that name.
func (p *Policy) FindLimit(name string) *Limit {
	for i := range p.Limits {
		if p.Limits[i].Name == name {
			return &p.Limits[i]
		}
	}
	return nil
}

// Covers reports whether l applies to method.
func (p *Policy) Covers(l *Limit, method string) bool {
	if slices.Contains(p.Exempt, method) || slices.Contains(l.SkippedBy, method) {
		return false
	}
	return l.Scope == Server || l.Scope == method || l.Scope == Service && method != UnknownMethod || slices.Contains(l.UsedBy, method)
}

// HasLimit reports whether a limit that covers method satisfies matches.
func (p *Policy) HasLimit(method string, matches func(*Limit) bool) bool {
	for i := range p.Limits {
		if l := &p.Limits[i]; p.Covers(l, method) && matches(l) {
			return true
		}
	}
	return false
}

// findSetting returns the value for the narrowest scope of method that has one.
func findSetting(byScope map[string]int, method string, defaultValue int) int {
	for _, scope := range []string{method, Service, Server} {
		if value, ok := byScope[scope]; ok && (scope != Service || method != UnknownMethod) {
			return value
		}
	}
	return defaultValue
}

// FindOverride returns the override in force for label. A top-level override wins
// over the limit's own; then the longest prefix wins, and then the first to end.
func (p *Policy) FindOverride(l *Limit, label string, now time.Duration) (quota Quota, found bool) {
	return p.findOverrideAmong(l, label, now, func(Quota) bool { return true })
}

func (p *Policy) findOverrideAmong(l *Limit, label string, now time.Duration, matches func(Quota) bool) (quota Quota, found bool) {
	bestLength, bestEnd := -1, Never
	for _, o := range p.Overrides {
		end := cmp.Or(o.Until, Never)
		if o.Limit != l.Name || end <= now || !matches(o.Quota) {
			continue
		}
		if length := matchLabel(o.Label, label); length > bestLength || length >= 0 && length == bestLength && end < bestEnd {
			quota, bestLength, bestEnd = o.Quota, length, end
		}
	}
	if bestLength >= 0 {
		return quota, true
	}
	for pattern, q := range l.Overrides {
		if length := matchLabel(pattern, label); length > bestLength && matches(q) {
			quota, bestLength = q, length
		}
	}
	return quota, bestLength >= 0
}

// matchLabel returns the prefix length with which pattern matches label, or -1.
func matchLabel(pattern, label string) int {
	if pattern == label {
		return 32
	}
	network, isNetwork := strings.CutPrefix(pattern, "ip:")
	address, isAddress := strings.CutPrefix(label, "ip:")
	if isNetwork && isAddress && strings.Contains(network, "/") {
		if prefix := netip.MustParsePrefix(network); prefix.Contains(netip.MustParseAddr(address)) {
			return prefix.Bits()
		}
	}
	return -1
}

// FindNextExpiry returns the first time after now at which an override ends, or Never.
func (p *Policy) FindNextExpiry(now time.Duration) time.Duration {
	next := Never
	for _, o := range p.Overrides {
		if o.Until > now {
			next = min(next, o.Until)
		}
	}
	return next
}

// Caller is what the key sources find in a call. An empty field is a missing key.
type Caller struct{ IP, User, Tenant, Account string }

// FindLabel returns the label of c under a key source. A missing key counts as the address.
func (c Caller) FindLabel(source string) (label string, missing bool) {
	var name, value string
	switch source {
	case Global:
		return "", false
	case ByIP:
		name, value = "ip", c.IP
	case ByNetwork:
		name, value = "network", fmt.Sprint(netip.PrefixFrom(netip.MustParseAddr(c.IP), 24).Masked())
	case ByClient:
		name, value = "user", c.User
	case ByMetadata:
		name, value = "x-tenant", c.Tenant
	case ByField:
		name, value = "account.email", c.Account
	}
	if value == "" {
		return "ip:" + c.IP, true
	}
	return name + ":" + value, false
}
