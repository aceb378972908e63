package model

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// generator makes one scenario. Each seed switches features on at random, so that
// some scenarios are simple and deep, and others have everything at once.
type generator struct {
	*rand.Rand
	config Config
	// These are the values that this scenario draws from.
	kinds    []Kind
	units    []Unit
	keys     []string
	methods  []string
	entries  []Entry
	verbs    []Verb
	callers  []int
	periods  []time.Duration
	maxWaits []time.Duration
	// Each of these is the percentage of limits, or of actions, that have the feature.
	waitPercent, shadowPercent, overridePercent, specialQuotaPercent, panicPercent, deadlinePercent int

	hasRegistrar bool
	// minLimitCount limits have one of the first kinds each, and of the first units.
	minLimitCount int
	policy        *Policy
	// now estimates the time, so that overrides end while the scenario runs.
	now        time.Duration
	limitCount int
	// usedIDs has every limit so far. One that is removed never comes back.
	usedIDs []LimitID
}

func pick[T any](g *generator, values ...T) T { return values[g.IntN(len(values))] }

// pickSubset returns at least one of values, each with that probability.
func pickSubset[T any](g *generator, percent int, values ...T) []T {
	subset := slices.DeleteFunc(slices.Clone(values), func(T) bool { return !g.chance(percent) })
	if len(subset) == 0 {
		return []T{pick(g, values...)}
	}
	return subset
}

func (g *generator) chance(percent int) bool { return g.IntN(100) < percent }

func generateScenario(seed uint64) Scenario {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0))}
	g.chooseFeatures()
	g.policy = g.generatePolicy()
	s := Scenario{Config: g.config, Policy: *g.policy}
	for _, caller := range g.callers {
		if g.config.Tier && g.chance(50) {
			s.Actions = append(s.Actions, Action{Do: SetTier, Caller: caller, Tier: "pro"})
		}
	}
	for count := 30 + g.IntN(50); len(s.Actions) < count; {
		s.Actions = append(s.Actions, g.generateActions()...)
	}
	return s
}

func (g *generator) chooseFeatures() {
	g.hasRegistrar = g.chance(12)
	g.config = Config{
		// These are shortly before a boundary of each calendar period, and a change of clocks in New York.
		Start: pick(g, 0, 30*time.Second, 29*time.Minute, 59*time.Minute+30*time.Second, 2*Day-time.Minute, 31*Day-20*time.Second, 92*Day+7*time.Hour-time.Minute),
		IP:    g.chance(15), Key: g.chance(70), Tier: g.chance(35), Quota: g.chance(25), Cost: g.chance(25) && !g.hasRegistrar,
		Priority: g.chance(40), Observer: g.chance(70), ReportRemaining: g.chance(15), PeekAlways: g.chance(60),
		MaxWaiters: pick(g, 0, 0, 0, 2, 4), TTL: pick(g, 0, 0, 0, 10*time.Second, time.Hour),
	}
	g.kinds = pickSubset(g, 40, TokenBucket, TokenBucket, TokenBucket, Calendar, Sliding, InFlight, AcrossReplicas)
	g.units = pickSubset(g, 30, Calls, Calls, Calls, Messages, Bytes, Custom, Custom, ResponseMessages, ResponseBytes)
	g.keys = pickSubset(g, 35, ByClient, ByClient, ByIP, ByNetwork, ByMetadata, ByField, Global, Global)
	g.methods = pickSubset(g, 35, Unary, Unary, OtherUnary, ClientStream, ServerStream, Bidi, Bidi, UnknownMethod)
	g.entries = pickSubset(g, 35, Interceptor, Interceptor, Interceptor, Admit, Admit, HTTP, GRPCOverHTTP, HTTPPreflight, Connect)
	if g.hasRegistrar {
		g.entries = append(g.entries, Registrar, Registrar)
	}
	g.callers = pickSubset(g, 50, 0, 1, 2, 3)
	g.periods = pickSubset(g, 40, time.Second, time.Second, 10*time.Second, time.Minute, time.Hour)
	g.maxWaits = pickSubset(g, 40, NoWait, 500*time.Millisecond, 2*time.Second, 10*time.Second, time.Minute)
	g.waitPercent, g.shadowPercent = pick(g, 0, 0, 50, 100), pick(g, 0, 0, 30)
	g.overridePercent, g.specialQuotaPercent = pick(g, 0, 30, 80), pick(g, 0, 10, 30)
	g.panicPercent, g.deadlinePercent = pick(g, 0, 0, 0, 15), pick(g, 0, 0, 30)

	g.verbs = slices.Concat(
		slices.Repeat([]Verb{Start}, 4+g.IntN(5)), slices.Repeat([]Verb{Sleep}, 2+g.IntN(3)), slices.Repeat([]Verb{Return}, 1+g.IntN(3)),
		pickSubset(g, 45, Fail, Crash, Cancel, Cancel, Reset, Peek, StartJob, AdmitWithin, CallWithin, ReloadInvalid),
	)
	addVerbs := func(condition bool, verbs ...Verb) {
		if condition {
			g.verbs = append(g.verbs, slices.Repeat(verbs, 1+g.IntN(3))...)
		}
	}
	addVerbs(g.chance(55), Reload)
	addVerbs(g.chance(35), Reenter, Reenter)
	addVerbs(g.config.Tier, SetTier)
	addVerbs(g.config.Quota, SetQuota)
	addVerbs(g.overridePercent > 0, Expire)
	addVerbs(slices.Contains(g.units, Custom), CallReserve, CallReserve, CallCharge, CallCharge, Receive, Send)
	addVerbs(slices.Contains(g.units, Custom) && g.chance(30), ReserveLate, ChargeLate)
	addVerbs(slices.Contains(g.units, Messages) || slices.Contains(g.units, Bytes), Receive, Receive, Receive)
	addVerbs(slices.Max(g.units) >= ResponseMessages, Send, Send, Send)
	addVerbs(slices.Contains(g.methods, ServerStream), Receive)
	g.applyTheme()
}

// applyTheme narrows half of the scenarios to features that seldom meet by chance.
func (g *generator) applyTheme() {
	addVerbs := func(verbs ...Verb) { g.verbs = append(g.verbs, slices.Repeat(verbs, 3)...) }
	switch g.IntN(36) {
	case 0: // waiters that move between a rate and permits
		g.kinds, g.units = []Kind{TokenBucket, pick(g, InFlight, AcrossReplicas)}, []Unit{Calls}
		g.periods, g.maxWaits, g.waitPercent = []time.Duration{time.Second}, []time.Duration{10 * time.Second}, 100
		g.config.Priority, g.config.MaxWaiters, g.minLimitCount, g.specialQuotaPercent = true, 0, 2, 0
		g.methods, g.entries = []string{Unary}, []Entry{Interceptor}
		addVerbs(Sleep)
	case 1: // the order of waiters for a global limit
		g.kinds, g.keys, g.callers = []Kind{pick(g, TokenBucket, InFlight, InFlight)}, []string{Global}, []int{0, 1, 3}
		g.maxWaits, g.waitPercent, g.config.Key = []time.Duration{time.Minute}, 100, true
	case 2: // the request of a server stream
		g.methods, g.keys, g.units = []string{ServerStream}, []string{ByField, ByField, ByClient}, []Unit{Calls, Custom, ResponseBytes}
		g.entries = []Entry{Interceptor, Admit}
		addVerbs(Receive, Receive, Reload, CallCharge, Send)
	case 3: // reservations
		g.kinds, g.units = pickSubset(g, 50, TokenBucket, Calendar, Sliding), []Unit{Custom}
		addVerbs(CallReserve, CallReserve, CallCharge, Return, pick(g, Reset, Send, Receive))
	case 4: // second entry points
		g.entries = append(g.entries, HTTP, Interceptor, Admit)
		addVerbs(Reenter, Reenter, pick(g, Receive, CallReserve))
	case 5: // idle buckets whose quota goes down and up, between TTL sweeps
		g.kinds, g.units, g.keys, g.callers = []Kind{TokenBucket}, []Unit{Calls}, []string{ByIP}, []int{0}
		g.periods, g.config.TTL, g.waitPercent = []time.Duration{time.Second, time.Minute, time.Hour}, 10*time.Second, 0
		g.config.Tier, g.config.Quota, g.config.PeekAlways = false, false, true
		addVerbs(Reload, Reload, Reload, Sleep, Start)
		g.verbs = append(g.verbs, Reset)
	case 6: // request bodies
		g.units, g.entries = []Unit{Bytes, Bytes, Calls}, []Entry{HTTP, HTTP, Interceptor}
		g.hasRegistrar = false
		addVerbs(Receive, Receive, Sleep, Reenter)
	case 7: // a queue for one rate, beside another that does not wait
		g.kinds, g.units, g.keys = []Kind{TokenBucket, TokenBucket}, []Unit{pick(g, Calls, Calls, Custom)}, []string{Global, ByClient}
		g.maxWaits, g.waitPercent, g.minLimitCount = []time.Duration{time.Minute}, 60, 2
		addVerbs(Start, pick(g, Reset, CallReserve))
	case 8: // budgets that middleware uses, between entry points that see different tiers
		g.kinds, g.units, g.callers = pickSubset(g, 50, TokenBucket, Calendar, Sliding), []Unit{Custom}, []int{0, 2}
		g.config.Tier, g.entries = true, append(g.entries, Interceptor, Admit)
		addVerbs(Reenter, Reenter, CallReserve, CallReserve, CallCharge, SetTier)
	case 9: // waiters that move between two concurrency limits
		g.kinds, g.units, g.keys = []Kind{InFlight, InFlight}, []Unit{Calls}, []string{Global, ByClient}
		g.maxWaits, g.waitPercent, g.minLimitCount = []time.Duration{time.Minute}, 100, 2
		addVerbs(Start, Return)
	case 10: // paced streams under a budget that other calls spend
		g.kinds, g.units, g.keys = []Kind{TokenBucket, TokenBucket}, []Unit{Messages, Custom}, []string{Global}
		g.methods, g.entries, g.waitPercent, g.minLimitCount = []string{Bidi}, []Entry{Interceptor}, 0, 2
		g.periods, g.shadowPercent, g.specialQuotaPercent, g.deadlinePercent = []time.Duration{10 * time.Second, time.Minute}, 0, 0, 0
		g.verbs = []Verb{Start, Start, Sleep, Sleep, Return}
		addVerbs(Receive, Receive, Receive, CallCharge)
	case 11: // refusals by two limits, while an override of one is about to end
		g.kinds, g.units, g.keys, g.callers = []Kind{TokenBucket, pick(g, TokenBucket, Sliding)}, []Unit{Calls}, []string{ByIP}, []int{0}
		g.periods, g.overridePercent, g.waitPercent, g.minLimitCount = []time.Duration{time.Second, time.Minute, time.Hour}, 80, 0, 2
		addVerbs(Start, Start, Start, Reload)
	case 12: // budgets whose quota becomes 0 while a call runs
		g.kinds, g.units, g.keys, g.callers = []Kind{pick(g, TokenBucket, Calendar, Sliding)}, []Unit{Custom}, []string{ByClient}, []int{0}
		g.config.Quota, g.specialQuotaPercent = true, 50
		addVerbs(SetQuota, SetQuota, CallCharge, CallCharge, CallReserve, Receive)
	case 13: // overrides that end over a tier or a dynamic quota, between TTL sweeps
		g.kinds, g.units, g.keys, g.callers = []Kind{TokenBucket}, []Unit{Calls}, []string{ByClient}, []int{0}
		g.periods, g.config.TTL, g.waitPercent = []time.Duration{time.Second, 10 * time.Second, time.Hour}, 10*time.Second, 0
		g.config.Quota, g.overridePercent, g.specialQuotaPercent = true, 80, 0
		g.verbs = []Verb{SetQuota, Reload, Expire, Return}
		addVerbs(Start, Sleep)
	case 14: // paced senders beside a limit that is short now and then, and does not wait
		g.kinds, g.units, g.keys = []Kind{TokenBucket, pick(g, TokenBucket, InFlight)}, []Unit{Bytes, Calls}, []string{ByClient, Global}
		g.methods, g.entries, g.waitPercent, g.minLimitCount = []string{Bidi, Unary}, []Entry{Interceptor}, 0, 2
		g.periods, g.shadowPercent, g.specialQuotaPercent = []time.Duration{time.Second, 10 * time.Second}, 0, 0
		g.verbs = []Verb{Start, Start, Start, Sleep, Sleep, Return, Receive, Receive}
	case 15: // messages that are refused and charged, while an override is about to end
		g.kinds, g.units, g.keys, g.callers = []Kind{TokenBucket, TokenBucket}, []Unit{Bytes, Messages}, []string{ByIP}, []int{0}
		g.methods, g.entries, g.maxWaits, g.waitPercent = []string{Bidi}, []Entry{Interceptor}, []time.Duration{NoWait}, 100
		g.periods, g.overridePercent, g.minLimitCount = []time.Duration{time.Second, 10 * time.Second, time.Minute}, 80, 2
		g.verbs = []Verb{Start, Start, Receive, Receive, Receive, Receive, Sleep, Reload}
	case 16: // waiters for a permit, whose tier or dynamic quota changes
		g.kinds, g.keys, g.callers = []Kind{InFlight}, []string{ByClient}, []int{0}
		g.maxWaits, g.waitPercent, g.config.Tier, g.config.Quota = []time.Duration{time.Minute}, 100, true, true
		addVerbs(Start, SetTier, SetQuota)
	case 17: // reservations while the burst goes down and up
		g.kinds, g.units, g.keys, g.callers = []Kind{TokenBucket}, []Unit{Custom}, []string{ByClient}, []int{0}
		g.periods, g.waitPercent, g.specialQuotaPercent = []time.Duration{time.Minute}, 0, 0
		g.verbs = []Verb{Start, Start, CallReserve, CallReserve, CallReserve, Reload, Reload, Return, Return, Sleep, pick(g, Start, CallCharge)}
	}
}

func (g *generator) generateActions() []Action {
	a := Action{Do: pick(g, g.verbs...)}
	switch a.Do {
	case Start, StartJob, AdmitWithin, Reenter:
		return g.generateCall(a)
	case Receive, Send, Return:
		a.Call, a.Size = g.IntN(4), g.generateSize()
		g.addPanic(&a)
	case CallReserve, CallCharge, ReserveLate, ChargeLate:
		a.Call, a.Size, a.InMiddleware = g.IntN(4), pick(g, 1, 1, 2, 3, 5, 8, 13), g.chance(40)
		a.Limit = g.pickLimit(func(l Limit) bool { return l.Unit == Custom }).Name
		g.addPanic(&a)
	case Fail, Crash, Cancel, CallWithin:
		a.Call = g.IntN(4)
	case Reload:
		g.policy = g.mutatePolicy()
		a.Policy = g.policy
	case SetTier:
		a.Caller, a.Tier = pick(g, g.callers...), pick(g, "", "pro", "pro", "free", "unknown")
	case SetQuota:
		l := g.pickLimit(func(l Limit) bool { return l.Key != Global })
		a.Caller, a.Limit = pick(g, g.callers...), l.Name
		if g.chance(80) {
			a.Quota = new(g.generateQuota(&l))
		}
	case Reset:
		a.Caller, a.Limit = pick(g, g.callers...), pick(g, g.policy.Limits...).Name
	case Sleep:
		a.Duration = g.generateDuration()
		g.now += a.Duration
	case Expire:
		a.Duration = pick(g, 0, 0, -time.Millisecond, g.generateDuration())
		if expiry := g.policy.FindNextExpiry(g.now); expiry != Never {
			g.now = expiry + a.Duration
		}
	}
	return []Action{a}
}

// generateCall returns a call, at times several alike, or one and what usually follows it.
func (g *generator) generateCall(a Action) []Action {
	a.Entry, a.Method, a.Caller, a.Size = pick(g, g.entries...), pick(g, g.methods...), pick(g, g.callers...), g.generateSize()
	if a.Do != Start {
		a.Call = g.IntN(4)
	}
	if a.Do == Reenter && (a.Entry == HTTPPreflight || a.Entry == Admit && g.chance(50)) {
		a.Entry = Readmit
	}
	if a.Do == StartJob && (a.Entry == HTTPPreflight || g.chance(50)) {
		a.Entry = Admit
	}
	if !supportsMethod(a.Entry, a.Method) {
		a.Method = pick(g, Unary, Unary, OtherUnary)
	}
	if g.config.Cost {
		a.Cost = pick(g, 0, 0, 1, 2, 3, 7)
	}
	if g.config.Priority {
		a.Priority = g.IntN(4)
	}
	if a.Do != Reenter && g.chance(g.deadlinePercent) {
		a.Duration = pick(g, 300*time.Millisecond, time.Second, 3*time.Second, 30*time.Second)
	}
	g.addPanic(&a)
	if a.Do == Start && g.chance(25) {
		return slices.Repeat([]Action{a}, 2+g.IntN(3))
	}
	return []Action{a}
}

func (g *generator) addPanic(a *Action) {
	if !g.chance(g.panicPercent) {
		return
	}
	c := g.config
	var callbacks []Callback
	for i, exists := range []bool{c.IP, c.Key, c.Tier, c.Quota, c.Cost, c.Priority, c.Observer} {
		if exists {
			callbacks = append(callbacks, []Callback{InIP, InKey, InTier, InQuota, InCost, InPriority, InObserver}[i])
		}
	}
	if len(callbacks) > 0 {
		a.Panic, a.PanicAfter = pick(g, callbacks...), pick(g, 0, 0, 0, 1, 2)
	}
}

func (g *generator) generateSize() int { return pick(g, 0, 1, 3, 8, 8, 18, 40) }

func (g *generator) generateDuration() time.Duration {
	switch period := min(pick(g, g.periods...), time.Minute); {
	case g.chance(3):
		return pick(g, 2*time.Minute, 10*time.Minute, 61*time.Minute) // past a TTL
	case g.chance(25):
		return time.Duration(1+g.Int64N(period.Milliseconds())) * time.Millisecond
	default:
		return pick(g, period/100, period/10, period/4, period/2, period/2, period, period, 2*period)
	}
}

// pickLimit prefers a limit that matches.
func (g *generator) pickLimit(matches func(Limit) bool) Limit {
	if limits := slices.DeleteFunc(slices.Clone(g.policy.Limits), func(l Limit) bool { return !matches(l) }); len(limits) > 0 {
		return pick(g, limits...)
	}
	return pick(g, g.policy.Limits...)
}

func (g *generator) generatePolicy() *Policy {
	p := &Policy{}
	for range max(pick(g, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6), g.minLimitCount) {
		g.addLimit(p)
	}
	g.setScopeOptions(p)
	return normalizePolicy(p)
}

// pickMethod returns one that has a descriptor.
func (g *generator) pickMethod() string {
	if method := pick(g, g.methods...); method != UnknownMethod {
		return method
	}
	return Unary
}

func (g *generator) addLimit(p *Policy) {
	g.limitCount++
	l := Limit{Name: fmt.Sprintf("limit%d", g.limitCount), Kind: pick(g, g.kinds...), PerMethod: g.chance(15), Shadow: g.chance(g.shadowPercent)}
	if g.limitCount <= g.minLimitCount {
		l.Kind = g.kinds[g.limitCount-1]
	}
	switch l.Scope = pick(g, Server, Server, Server, Service, Service, Shared, g.pickMethod()); {
	case l.Scope == Shared:
		l.UsedBy = slices.Compact([]string{g.pickMethod(), g.pickMethod()})
	case (l.Scope == Server || l.Scope == Service) && g.chance(12):
		l.SkippedBy = []string{g.pickMethod()}
	}
	if !l.Kind.CountsPermits() {
		l.Unit = pick(g, g.units...)
		if g.limitCount <= min(g.minLimitCount, len(g.units)) {
			l.Unit = g.units[g.limitCount-1]
		}
	}
	if g.hasRegistrar && l.Unit == Bytes {
		l.Scope, l.UsedBy, l.SkippedBy = pick(g, ClientStream, Bidi), nil, nil
	}
	switch l.Kind {
	case Calendar:
		l.Window, l.Zone = pick(g, time.Minute, time.Minute, time.Minute, time.Hour, Day, Week, Month), pick(g, "", "", "Asia/Kolkata", "America/New_York")
	case Sliding:
		l.Window = pick(g, g.periods...)
	}
	l.Key = g.pickKey(&l)
	l.Fair = l.Kind == TokenBucket && l.Unit == Calls && l.Key == Global && g.chance(20)
	g.setQuota(&l)
	g.setMaxWait(&l)
	g.setVariants(&l)
	g.usedIDs = append(g.usedIDs, l.ID())
	p.Limits = append(p.Limits, l)
	for g.chance(g.overridePercent*2/3) && len(p.Overrides) < 6 && l.Key != Global {
		g.addOverride(p, &l)
	}
}

func (g *generator) pickKey(l *Limit) string {
	key := pick(g, g.keys...)
	hasField := func(method string) bool { return method != ClientStream && method != Bidi && method != Shared }
	if key == ByField && (!hasField(l.Scope) && !slices.ContainsFunc(l.UsedBy, hasField) || g.hasRegistrar) {
		return ByClient
	}
	return key
}

func (g *generator) generateQuota(l *Limit) Quota {
	if g.chance(g.specialQuotaPercent) {
		return Quota{Count: pick(g, 0, Unlimited)}
	}
	if l.Kind.CountsPermits() {
		return Quota{Count: pick(g, 1, 1, 2, 3)}
	}
	scale := map[Unit]int{Bytes: 10, ResponseBytes: 10, Custom: 3}[l.Unit]
	q := Quota{Count: max(scale, 1) * pick(g, 1, 2, 2, 3, 4, 5, 10)}
	if l.Kind == TokenBucket {
		q.Period = pick(g, g.periods...)
		if g.chance(40) || l.Fair {
			q.Burst = max(scale, 1) * pick(g, 1, 2, 3, 6)
		}
		if l.Fair {
			q.Burst += 3
		}
	}
	return q
}

func (g *generator) setQuota(l *Limit) {
	if l.Quota = g.generateQuota(l); l.Kind.CountsPermits() {
		l.Quota.Count = max(l.Quota.Count, 0) // max_in_flight is what makes it a concurrency limit
	}
}

func (g *generator) setMaxWait(l *Limit) {
	if l.MaxWait = 0; g.chance(g.waitPercent) && !l.Fair {
		l.MaxWait = pick(g, g.maxWaits...)
	}
	if l.Kind == AcrossReplicas {
		l.MaxWait = min(l.MaxWait, 10*time.Second) // its waiters poll, which makes a long wait slow
	}
}

// setVariants replaces the tiers and the overrides of l.
func (g *generator) setVariants(l *Limit) {
	l.Tiers, l.Overrides = nil, nil
	if l.Key == Global {
		return
	}
	if g.config.Tier && g.chance(75) {
		l.Tiers = map[string]Quota{"pro": g.generateQuota(l)}
		if g.chance(50) {
			l.Tiers["free"] = g.generateQuota(l)
		}
	}
	if g.chance(g.overridePercent / 2) {
		l.Overrides = map[string]Quota{g.pickLabel(l): g.generateQuota(l), g.pickLabel(l): g.generateQuota(l)}
	}
}

func (g *generator) pickLabel(l *Limit) string {
	label, _ := (&Model{HasKey: g.config.Key}).FindLabel(&Call{Caller: callers[pick(g, g.callers...)]}, l.Key)
	if strings.HasPrefix(label, "ip:") && g.chance(40) {
		return pick(g, "ip:10.0.0.0/8", "ip:10.0.0.0/24")
	}
	return label
}

func (g *generator) addOverride(p *Policy, l *Limit) {
	o := Override{Limit: l.Name, Label: g.pickLabel(l), Quota: g.generateQuota(l)}
	if g.chance(80) {
		o.Until = g.now + g.generateDuration()*time.Duration(1+g.IntN(3))
	} else {
		o.EndsInYear9999 = g.chance(50)
	}
	isDuplicate := func(other Override) bool {
		return other.Limit == o.Limit && other.Label == o.Label && other.Until == o.Until
	}
	if l.Key != Global && !slices.ContainsFunc(p.Overrides, isDuplicate) {
		p.Overrides = append(p.Overrides, o)
	}
}

func (g *generator) setScopeOptions(p *Policy) {
	p.Costs, p.Priorities, p.Exempt, p.Shadow = nil, nil, nil, g.chance(g.shadowPercent/5)
	if g.chance(30) {
		p.Costs = map[string]int{pick(g, Server, Service, g.pickMethod()): g.IntN(4), g.pickMethod(): g.IntN(4)}
	}
	if g.chance(40) {
		p.Priorities = map[string]int{pick(g, Server, Service, g.pickMethod()): 1 + g.IntN(3), g.pickMethod(): 1 + g.IntN(3)}
	}
	if g.chance(5) {
		p.Exempt = []string{g.pickMethod()}
	}
}

// mutatePolicy returns the policy with one or two changes.
func (g *generator) mutatePolicy() *Policy {
	p := clonePolicy(g.policy)
	p.Overrides = slices.DeleteFunc(p.Overrides, func(o Override) bool { return o.Until != 0 && o.Until < g.now && g.chance(50) })
	for range 1 + g.IntN(2) {
		l := &p.Limits[g.IntN(len(p.Limits))]
		switch change := g.IntN(22); {
		case change < 6:
			g.setQuota(l)
		case change < 8:
			g.setVariants(l)
		case change < 11 && g.overridePercent > 0:
			g.addOverride(p, l)
		case change < 13 && len(p.Overrides) > 0:
			i := g.IntN(len(p.Overrides))
			p.Overrides = slices.Delete(p.Overrides, i, i+1)
		case change == 13:
			g.setMaxWait(l)
		case change == 14 && g.shadowPercent > 0:
			l.Shadow = !l.Shadow
		case change == 15:
			g.setScopeOptions(p)
		case change == 16 && len(p.Limits) > 1:
			removeLimit(p, l.Name)
		case change == 17:
			g.changeKey(p, l)
		case change > 17 && len(p.Limits) < 6:
			g.addLimit(p)
		}
	}
	return normalizePolicy(p)
}

// changeKey keeps the name of l and starts new buckets.
func (g *generator) changeKey(p *Policy, l *Limit) {
	changed := *l
	if changed.Key = g.pickKey(l); l.Fair || slices.Contains(g.usedIDs, changed.ID()) {
		return
	}
	g.setVariants(&changed)
	*l, g.usedIDs = changed, append(g.usedIDs, changed.ID())
	p.Overrides = slices.DeleteFunc(p.Overrides, func(o Override) bool { return o.Limit == l.Name })
}

// normalizePolicy removes from p what the resolver would reject, and returns p.
func normalizePolicy(p *Policy) *Policy {
	if !isPriorityUsed(p) {
		p.Priorities = nil
	}
	capCosts := func(l *Limit, q Quota) {
		for scope, cost := range p.Costs {
			if l.Unit == Calls && !l.Kind.CountsPermits() && q.HasBucket() {
				p.Costs[scope] = min(cost, int(q.Capacity()/Token))
			}
		}
	}
	for i := range p.Limits {
		l := &p.Limits[i]
		p.Exempt = slices.DeleteFunc(p.Exempt, func(method string) bool { return l.Scope == method || slices.Contains(l.UsedBy, method) })
		capCosts(l, l.Quota)
		for _, quotas := range []map[string]Quota{l.Tiers, l.Overrides} {
			for _, q := range quotas {
				capCosts(l, q)
			}
		}
	}
	for _, o := range p.Overrides {
		capCosts(p.FindLimit(o.Limit), o.Quota)
	}
	return p
}
