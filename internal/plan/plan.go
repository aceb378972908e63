// Package plan compiles a resolved policy into what the admission sequence reads: for
// each method its limits, joined to their key sources, quotas and state.
//
// A plan is never changed once it is in force. Nothing that outlives an operation may
// point into one, or open streams and caches would keep old policies alive.
package plan

import (
	"cmp"
	"encoding/binary"
	"math/bits"
	"strings"
	"sync/atomic"

	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/overload"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Plan is one policy, ready to enforce.
type Plan struct {
	// byQuickHash finds most methods for a third of the cost of a map. Names that collide
	// in it are found in byFullName.
	byQuickHash []namedMethod
	byFullName  map[string]*Method // by "/service/method", as gRPC names them
	byService   map[string]*Method // the wildcard of each service that has one
	anyMethod   *Method

	Side       *resolver.Side
	Methods    []*Method
	Limits     []*Limit
	byIdentity map[uint64]*Limit
	// dynamicQuotas is nil without a Quota function.
	dynamicQuotas *dynamicQuotaCache
}

type namedMethod struct {
	fullName string
	method   *Method
}

// quickEntry hashes only the length of a name and its last eight bytes.
func (p *Plan) quickEntry(fullName string) *namedMethod {
	hash := uint64(len(fullName))
	if len(fullName) >= 8 {
		hash += binary.LittleEndian.Uint64([]byte(fullName[len(fullName)-8:]))
	}
	index, _ := bits.Mul64(hash*0x9e3779b97f4a7c15, uint64(len(p.byQuickHash)))
	return &p.byQuickHash[index]
}

// FindMethod returns the limits of a method, or of the wildcard that stands for it.
func (p *Plan) FindMethod(fullName string) *Method {
	if entry := p.quickEntry(fullName); entry.fullName == fullName && entry.method != nil {
		return entry.method
	}
	if m := p.byFullName[fullName]; m != nil {
		return m
	}
	name, hasSlash := strings.CutPrefix(fullName, "/")
	if !hasSlash { // a gRPC server may route such a name too
		return p.FindMethod("/" + name)
	}
	service, _, _ := strings.Cut(name, "/")
	return cmp.Or(p.byService[service], p.anyMethod)
}

// FindLimit returns the limit that has an Identity, or nil. It works on a nil plan.
func (p *Plan) FindLimit(identity uint64) *Limit {
	if p == nil {
		return nil
	}
	return p.byIdentity[identity]
}

func (p *Plan) addMethod(m *Method) {
	p.Methods = append(p.Methods, m)
	switch service, isWildcard := strings.CutSuffix(m.Name, "/"+resolver.AnyMethod); {
	case m.Name == resolver.AnyMethod:
		p.anyMethod, *p.quickEntry("") = m, namedMethod{"", m} // httplimit's default
	case isWildcard:
		p.byService[service] = m
	default:
		fullName := "/" + m.Name
		p.byFullName[fullName], *p.quickEntry(fullName) = m, namedMethod{fullName, m}
	}
}

// Measure is what a limit counts: one of the schema's units, or permits.
type Measure uint8

// The measures.
const (
	Calls            = Measure(grpclimitv1.Limit_CALLS)
	Messages         = Measure(grpclimitv1.Limit_MESSAGES)
	Bytes            = Measure(grpclimitv1.Limit_BYTES)
	Custom           = Measure(grpclimitv1.Limit_CUSTOM)
	ResponseMessages = Measure(grpclimitv1.Limit_RESPONSE_MESSAGES)
	ResponseBytes    = Measure(grpclimitv1.Limit_RESPONSE_BYTES)
	Permits          = ResponseBytes + 1

	MeasureCount = Permits + 1
)

// Measures is a set.
type Measures uint8

// NewMeasures returns the set of its arguments.
func NewMeasures(measures ...Measure) (set Measures) {
	for _, m := range measures {
		set |= 1 << m
	}
	return set
}

// Method is the limits that cover one method.
type Method struct {
	// Rules has the global limits last, so that their busy buckets are locked the shortest.
	Rules []Rule
	// CallCost is the policy's cost of a call.
	CallCost float64
	// NeedsCall is set if an admitted call holds permits or IsChargeable, and NeedsReport if its
	// admission is observed or counted by priority.
	NeedsCall, NeedsReport bool
	// Measures is what any of them counts.
	Measures Measures
	// LocalPermitCount is the number of them that count permits in this process.
	LocalPermitCount int
	// IsChargeable is set if a call may be charged after its admission: by its handler, or for its one response.
	IsChargeable bool
	// Varies and AdjustsRequests are set if they are on any of its limits.
	Varies, AdjustsRequests bool
	// Sheds is set if an adaptive limit is enforced.
	Sheds bool
	// ReadsRequest is set if an enforced rule does that, and ShadowReadsRequest if one in shadow does.
	ReadsRequest, ShadowReadsRequest bool
	// RequiresRequest is set if an enforced limit can do nothing without the request.
	RequiresRequest bool
	// NeedsInterceptors is set if an enforced limit does more than count calls as they arrive.
	NeedsInterceptors bool
	*resolver.Method
}

// Counts reports whether any limit on the method counts one of measures.
func (m *Method) Counts(measures Measures) bool { return m.Measures&measures != 0 }

// Rule is one limit on one method.
type Rule struct {
	*Limit
	// Space is not zero where the method has a budget of its own.
	Space uint64
	// ReadsRequest is set if its key or its cost comes from the request.
	ReadsRequest bool
	// Tally is nil without observers.
	Tally *observation.Tally
	// MissingKeyCount counts the calls in a row that lacked their key.
	MissingKeyCount *atomic.Int32
	// Latency is set under an adaptive limit.
	Latency *overload.Method
}
