package plan_test

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// planner compiles each policy as the successor of the last.
type planner struct {
	t *testing.T
	plan.Compiler
	current *plan.Plan
}

func newPlanner(t *testing.T, compiler plan.Compiler) *planner {
	if compiler.Keys == nil {
		keys, err := plan.NewKeySources(plan.KeyFuncs{})
		RequireNoError(t, err)
		compiler.Keys = keys
	}
	compiler.Sources.IgnoreAnnotations, compiler.Sources.Services = true, []string{"test.v1.Echo"}
	return &planner{t: t, Compiler: compiler}
}

func (p *planner) loadPolicy(text string) *plan.Plan {
	p.t.Helper()
	next, err := p.Compile(Policy(p.t, text))
	RequireNoError(p.t, err)
	p.Inherit(next, p.current)
	p.current = next
	return next
}

// loadLimit loads a policy with one limit, which is named a and has these fields.
func (p *planner) loadLimit(fields string) *plan.Limit {
	p.t.Helper()
	return p.loadPolicy(ServerLimits("{name: a, " + fields + "}")).Limits[0]
}

// listSetFlags returns the names that map to true, in alphabetical order.
func listSetFlags(flags map[string]bool) string {
	maps.DeleteFunc(flags, func(_ string, isSet bool) bool { return !isSet })
	return strings.Join(slices.Sorted(maps.Keys(flags)), " ")
}

func formatMethodFlags(m *plan.Method) string {
	return listSetFlags(map[string]bool{
		"call": m.NeedsCall, "chargeable": m.IsChargeable, "interceptors": m.NeedsInterceptors, "reads": m.ReadsRequest,
		"report": m.NeedsReport, "requires": m.RequiresRequest, "shadow-reads": m.ShadowReadsRequest, "sheds": m.Sheds,
		fmt.Sprint("permits=", m.LocalPermitCount): m.LocalPermitCount > 0,
	})
}

func TestCompile_EachKindOfLimit_SetsMethodFlags(t *testing.T) {
	for fields, expected := range map[string]string{
		"rate: 1/s":                                  "",
		"rate: unlimited":                            "call chargeable",
		"rate: 1/s, unit: MESSAGES":                  "interceptors",
		"rate: 1/s, unit: BYTES":                     "interceptors requires",
		"rate: 1/s, unit: BYTES, shadow: true":       "",
		"rate: 1/s, unit: CUSTOM":                    "call chargeable interceptors",
		"rate: 1/s, unit: RESPONSE_MESSAGES":         "call chargeable interceptors",
		"rate: 1/s, unit: RESPONSE_BYTES":            "call chargeable interceptors",
		"rate: 1/s, key: 'field:text'":               "interceptors reads requires",
		"rate: 1/s, key: 'field:text', shadow: true": "shadow-reads",
		"rate: 9/s, key: global, fair: true":         "report",
		"max_in_flight: 1":                           "call interceptors permits=1",
		"max_in_flight: 1, across_replicas: true":    "call interceptors",
		"adaptive: true":                             "call interceptors permits=1 report sheds",
		"adaptive: true, shadow: true":               "call permits=1 report",
	} {
		// A plain limit before or after it changes no flag.
		for _, format := range []string{"{name: a, %s}, {name: b, rate: 1/s, key: global}", "{name: b, rate: 1/s}, {name: a, %s}"} {
			policyText := "methods: {test.v1.Echo/Unary: {limits: [" + fmt.Sprintf(format, fields) + "]}}"
			Equal(t, policyText, formatMethodFlags(newPlanner(t, plan.Compiler{}).loadPolicy(policyText).FindMethod(Unary)), expected)
		}
	}
	streaming := newPlanner(t, plan.Compiler{}).loadPolicy(ServerLimits("{rate: 1/s, unit: RESPONSE_BYTES}")).FindMethod(testv1.Echo_Bidi_FullMethodName)
	Equal(t, "stream", formatMethodFlags(streaming), "interceptors")
	observed := newPlanner(t, plan.Compiler{HasObservers: true}).loadPolicy(ServerLimits("{rate: 1/s}")).FindMethod(Unary)
	Equal(t, "with observers", formatMethodFlags(observed), "report")
}

func TestCompile_CostFunction_ReadsRequestForCallsAndPermits(t *testing.T) {
	for fields, expected := range map[string]bool{"rate: 1/s": true, "max_in_flight: 1": true, "rate: 1/s, unit: MESSAGES": false} {
		p := newPlanner(t, plan.Compiler{HasCost: true})
		p.loadLimit(fields)
		Equal(t, fields, p.current.FindMethod(Unary).ReadsRequest, expected)
	}
}

func TestCompile_EachKindOfLimit_SetsLimitFlags(t *testing.T) {
	formatFlags := func(l *plan.Limit) string {
		return listSetFlags(map[string]bool{"above-burst": l.AdmitsAboveBurst, "adjusts": l.AdjustsRequests, "ahead": l.TakesAhead, "varies": l.Varies})
	}
	for fields, expected := range map[string]string{
		"rate: 1/s":                                           "ahead",
		"rate: 1/s, max_wait: 1s":                             "adjusts ahead",
		"rate: 9/s, key: global, fair: true":                  "adjusts ahead",
		"rate: 1/s, unit: BYTES":                              "above-burst adjusts ahead",
		"rate: 1/s, unit: BYTES, max_wait: 0s":                "above-burst ahead",
		"rate: 1/s, unit: CUSTOM, max_wait: 0s":               "ahead",
		"rate: 1/s, unit: BYTES, window: SLIDING":             "adjusts",
		"rate: 1/s, tiers: {pro: {rate: 2/s}}":                "ahead varies",
		"rate: 1/s, overrides: {'ip:192.0.2.1': {rate: 2/s}}": "ahead varies",
	} {
		Equal(t, fields, formatFlags(newPlanner(t, plan.Compiler{HasTier: true}).loadLimit(fields)), expected)
	}
	client := newPlanner(t, plan.Compiler{Sources: resolver.Sources{Side: resolver.Client(time.Second)}})
	Equal(t, "client", formatFlags(client.loadLimit("rate: 1/s")), "above-burst adjusts ahead")
	dynamic := newPlanner(t, plan.Compiler{HasQuota: true})
	Equal(t, "dynamic", formatFlags(dynamic.loadLimit("rate: 1/s")), "ahead varies")
	Equal(t, "dynamic and global", formatFlags(dynamic.loadLimit("rate: 1/s, key: global")), "ahead")
}

func TestCompile_SeveralLimits_OrdersGlobalLastAndSeparatesMethods(t *testing.T) {
	p := newPlanner(t, plan.Compiler{}).loadPolicy(ServerLimits("{name: all, rate: 1/s, key: global}, {name: each, rate: 1/s, per_method: true}"))
	rules := p.FindMethod(Unary).Rules
	Equal(t, "order", rules[0].Name+" "+rules[1].Name, "each all")
	digest := sha256.Sum256([]byte("test.v1.Echo/Unary")) // stored keys depend on it
	Equal(t, "space of a method", rules[0].Space, binary.BigEndian.Uint64(digest[:]))
	Equal(t, "space without per_method", rules[1].Space, 0)
	Equal(t, "space of the wildcard", p.FindMethod("/unknown.Service/Method").Rules[0].Space, 0)
}

func TestCompile_InvalidLimit_ReturnsError(t *testing.T) {
	for fields, expected := range map[string]string{
		"tiers: {pro: {rate: 2/s}}":             "no Tier function",
		"burst: 0":                              "would admit nothing",
		"key: ip, ignore_case: true":            "ignore_case has no effect",
		"overrides: {'ip:invalid': {burst: 2}}": "overrides: ",
		"key: 'metadata:tenant', ignore_case: true, overrides: {'tenant:Acme': {burst: 2}, 'tenant:acme': {burst: 3}}": "two overrides",
	} {
		_, err := newPlanner(t, plan.Compiler{}).Compile(Policy(t, ServerLimits("{rate: 1/s, "+fields+"}")))
		RequireErrorContains(t, err, expected)
	}
	_, err := newPlanner(t, plan.Compiler{}).Compile(Policy(t, ServerLimits("{name: a, rate: 1/s}")+"\noverrides: [{limit: a, client: 'ip:invalid', burst: 2}]"))
	RequireErrorContains(t, err, "overrides: ")
}

func TestFindMethod_EachName_ReturnsNarrowestEntry(t *testing.T) {
	// The names of the two Search methods have the same length and last eight bytes.
	p := newPlanner(t, plan.Compiler{Sources: resolver.Sources{AllowUnknownNames: true}}).loadPolicy(
		"services: {a.Shop: {cost: 2}}\nmethods: {a.Shop/SearchItems: {cost: 3}, b.Shop/SearchItems: {cost: 4}, a/B: {cost: 5}}")
	for name, expected := range map[string]string{
		"/a.Shop/SearchItems": "a.Shop/SearchItems", "/b.Shop/SearchItems": "b.Shop/SearchItems", "/c.Shop/SearchItems": "*",
		"a.Shop/SearchItems": "a.Shop/SearchItems", "/a.Shop/Other": "a.Shop/*", "/a/B": "a/B", "": "*", "/": "*",
	} {
		Equal(t, name, p.FindMethod(name).Name, expected)
	}
}

func TestPermitKey_EachLimit_SeparatesLimitsAndClients(t *testing.T) {
	p := newPlanner(t, plan.Compiler{})
	first, second := store.Key{Space: 1, Number: 1, Text: "a"}, store.Key{Space: 2, Number: 1}
	limit, adaptive := p.loadLimit("max_in_flight: 1"), p.loadLimit("adaptive: true")
	Equal(t, "key with no text", limit.PermitKey(first.Anonymous()), limit.PermitKey(first))
	Equal(t, "adaptive limit", adaptive.PermitKey(second), adaptive.PermitKey(first))
	Equal(t, "two spaces share a key", limit.PermitKey(first) == limit.PermitKey(second), false)
	Equal(t, "two kinds share an identity", limit.Identity == adaptive.Identity, false)
}

func TestNewKeySources_InvalidFunctions_ReturnsError(t *testing.T) {
	tenant := keyfunc.Metadata("tenant")
	for expected, funcs := range map[string]plan.KeyFuncs{
		`"client" in Keys`: {Keys: map[string]keyfunc.Func{"client": tenant}},
		`"global" in Keys`: {Keys: map[string]keyfunc.Func{"global": tenant}},
		`"ip" in Keys`:     {Keys: map[string]keyfunc.Func{"ip": tenant}},
		`Keys["user"]: `:   {Keys: map[string]keyfunc.Func{"user": keyfunc.Metadata("")}},
		"Key: ":            {Key: keyfunc.Metadata("")},
		"IP: ":             {IP: keyfunc.Metadata(""), Key: tenant},
	} {
		_, err := plan.NewKeySources(funcs)
		RequireErrorContains(t, err, expected)
	}
}

func TestKeySources_EachConfiguration_FindsKeyOrFallback(t *testing.T) {
	proxy := netip.MustParsePrefix("10.0.0.0/8")
	forwarded, tenant := keyfunc.ForwardedIP(proxy), keyfunc.Public(keyfunc.Metadata("tenant"))
	ctx := From("10.0.0.1", "x-forwarded-for", "192.0.2.1", "tenant", "Acme")
	for name, c := range map[string]struct {
		funcs            plan.KeyFuncs
		fields, expected string
	}{
		"default":           {plan.KeyFuncs{}, "key: client", "ip:10.0.0.1"},
		"Key follows IP":    {plan.KeyFuncs{IP: forwarded}, "key: client", "ip:192.0.2.1"},
		"IP follows Key":    {plan.KeyFuncs{Key: forwarded}, "key: ip", "ip:192.0.2.1"},
		"IP is set too":     {plan.KeyFuncs{Key: forwarded, IP: keyfunc.PeerIP()}, "key: ip", "ip:10.0.0.1"},
		"Key is no address": {plan.KeyFuncs{Key: tenant}, "key: ip", "ip:10.0.0.1"},
		"ignore_case":       {plan.KeyFuncs{Key: tenant}, "ignore_case: true", "tenant:acme"},
		"named key":         {plan.KeyFuncs{Keys: map[string]keyfunc.Func{"account": tenant}}, "key: account", "tenant:Acme"},
		"Metadata is set":   {plan.KeyFuncs{Metadata: func(string) keyfunc.Func { return tenant }}, "key: 'metadata:other'", "tenant:Acme"},
		"missing key":       {plan.KeyFuncs{IP: forwarded}, "key: 'metadata:other'", "ip:192.0.2.1"},
		"missing IP":        {plan.KeyFuncs{IP: keyfunc.Metadata("other")}, "key: ip", "ip:10.0.0.1"},
	} {
		keys, err := plan.NewKeySources(c.funcs)
		RequireNoError(t, err)
		p := newPlanner(t, plan.Compiler{Keys: keys, Sources: resolver.Sources{Keys: slices.Collect(maps.Keys(c.funcs.Keys))}})
		clear(c.funcs.Keys) // keys has a copy
		source := p.loadLimit("rate: 1/s, " + c.fields).Source
		Equal(t, name, cmp.Or(source.Finder.Find(ctx, nil), source.Fallback.Find(ctx, nil)).String(), c.expected)
		Equal(t, name+": source after a reload", p.loadLimit("rate: 2/s, "+c.fields).Source, source)
	}
}

func TestNeeds_FallbackReadsRequest_CountsOnlyIfKeyCanBeMissing(t *testing.T) {
	fallback := &key.Finder{Needs: key.Request}
	Equal(t, "optional key", (&plan.KeySource{Finder: key.Finder{Needs: key.Interceptors}, Fallback: fallback}).Needs(), key.Request|key.Interceptors)
	Equal(t, "key in every call", (&plan.KeySource{Finder: key.Finder{Always: true}, Fallback: fallback}).Needs(), 0)
}

func TestNewKeySources_KeyIsSet_ClientUsesIt(t *testing.T) {
	keys, err := plan.NewKeySources(plan.KeyFuncs{Key: keyfunc.Public(keyfunc.Metadata("tenant"))})
	RequireNoError(t, err)
	Equal(t, "client", keys.Client.Finder.Find(From("10.0.0.1", "tenant", "acme"), nil).String(), "tenant:acme")
}
