package httplimit

import (
	"math"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/overhttp"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// terms is a limit as RateLimit-Policy describes it.
type terms struct {
	name        string // it has no quote or control character, so it needs no escaping
	unit        grpclimitv1.Limit_Unit
	rate        float64
	burst       int
	maxInFlight int
}

// allowance is what both headers say of one limit.
type allowance struct {
	terms
	remaining int
	reset     time.Duration
}

// policies caches the text of terms. A new entry replaces the one at its index.
var policies [256]atomic.Pointer[policy]

type policy struct {
	terms
	text string
}

func (a *terms) text() string {
	entry := &policies[(math.Float64bits(a.rate)+uint64(a.burst+len(a.name)<<20))*0x9e3779b97f4a7c15>>56]
	p := entry.Load()
	if p == nil || p.terms != *a {
		p = &policy{*a, string(a.appendPolicy(nil))}
		entry.Store(p)
	}
	return p.text
}

// window returns the rate as a quota per whole seconds, to within 1% and never
// above it, since clients pace themselves by that. The quota is at least the burst.
func (a *terms) window() (quota, length int64) {
	// The nudges keep 5/m from rounding to 61 seconds, or to a quota of 4.
	for minQuota := float64(a.burst); ; minQuota++ {
		window := max(math.Ceil(minQuota/a.rate-1e-6), 1)
		exact := a.rate * window
		if whole := math.Floor(exact + 1e-6); whole >= 0.99*exact {
			return int64(whole), int64(window)
		}
	}
}

func (a *terms) appendPolicy(b []byte) []byte {
	b = append(append(append(b, '"'), a.name...), `";q=`...)
	switch {
	case a.maxInFlight > 0:
		return append(strconv.AppendInt(b, int64(a.maxInFlight), 10), `;qu="concurrent-requests"`...)
	case a.rate == 0:
		return append(b, '0')
	}
	quota, length := a.window()
	b = strconv.AppendInt(append(strconv.AppendInt(b, quota, 10), ";w="...), length, 10)
	if a.unit == grpclimitv1.Limit_BYTES || a.unit == grpclimitv1.Limit_RESPONSE_BYTES {
		b = append(b, `;qu="content-bytes"`...)
	}
	return b
}

func (a *allowance) appendState(b []byte) []byte {
	b = append(append(append(b, '"'), a.name...), `";r=`...)
	b = append(strconv.AppendInt(b, int64(a.remaining), 10), ";t="...)
	return strconv.AppendInt(b, overhttp.Seconds(a.reset), 10)
}

// The headers are set under their canonical names.
const policyHeader, stateHeader = "Ratelimit-Policy", "Ratelimit"

// addTo puts a first in both lists. It takes the room for their values from
// the first two of spare.
func (a *allowance) addTo(header http.Header, spare []string) {
	spare[0], spare[1] = a.text(), string(a.appendState(make([]byte, 0, 96)))
	header[policyHeader] = append(spare[:1:1], header[policyHeader]...)
	header[stateHeader] = append(spare[1:2:2], header[stateHeader]...)
}

// reportRemaining returns the number of items that it has put first in both headers.
func reportRemaining(header http.Header, grant *interceptor.Grant) (count int) {
	var all [2]allowance
	for left := range grant.Remaining() {
		all[count] = allowance{terms{name: left.Limit, unit: left.Unit, rate: float64(left.Rate), burst: left.Burst}, int(max(left.Tokens, 0)), left.FullIn}
		count++
	}
	for i := count - 1; i >= 0; i-- {
		all[i].addTo(header, make([]string, 2))
	}
	return count
}

type limiterKey struct{ limiter *interceptor.Server }

// requestContext has the host, and the items that the middleware has put in the
// headers before its handler ran, which an inner middleware of the same limiter replaces.
type requestContext struct {
	overhttp.Context
	limiter          *interceptor.Server
	host             string
	policies, states []string
}

func (c *requestContext) Value(key any) any {
	switch key {
	case limiterKey{c.limiter}:
		return c
	case overhttp.HostKey{}:
		return &c.host
	}
	return c.Context.Value(key)
}

func (c *requestContext) setItems(header http.Header, count int) {
	if count > 0 {
		c.policies, c.states = header[policyHeader][:count], header[stateHeader][:count]
	}
}

func (c *requestContext) removeItems(header http.Header) {
	for name, items := range map[string][]string{policyHeader: c.policies, stateHeader: c.states} {
		for _, item := range items {
			if i := slices.Index(header[name], item); i >= 0 {
				header[name] = slices.Concat(header[name][:i], header[name][i+1:])
			}
		}
		if len(header[name]) == 0 {
			delete(header, name)
		}
	}
}
