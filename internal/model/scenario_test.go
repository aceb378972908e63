package model

import (
	"slices"
	"time"
)

// Scenario is one generated test: a limiter's configuration, and what happens to it.
type Scenario struct {
	Config  Config
	Policy  Policy
	Actions []Action
}

// Config is the part of a scenario that no action changes.
type Config struct {
	// Start is the time of the first action, from 2000-01-01 UTC.
	Start time.Duration
	// Each of these is set if the ServerConfig has that function.
	IP, Key, Tier, Quota, Cost, Priority, Observer bool
	ReportRemaining                                bool
	// MaxWaiters and TTL are the defaults if zero.
	MaxWaiters int
	TTL        time.Duration
	// PeekAlways compares balances after every action, and not only at a Peek and at the end.
	PeekAlways bool
}

// Verb is the kind of an action.
type Verb string

// The verbs, each with the fields of Action that it reads.
const (
	Start         Verb = "Start"         // Entry, Method, Caller, Size, Cost, Priority, Duration (the timeout), Panic
	StartJob      Verb = "StartJob"      // as Start, with the context of the running Call
	AdmitWithin   Verb = "AdmitWithin"   // as Start: Admit for the running Call, as another Caller
	Reenter       Verb = "Reenter"       // as Start: the running Call meets a second entry point
	Receive       Verb = "Receive"       // Call, Size, Panic: a message, or bytes of the request body
	Send          Verb = "Send"          // Call, Size, Panic: a message, or bytes of the response body
	CallReserve   Verb = "CallReserve"   // Call, Limit, Size, Panic, InMiddleware
	CallCharge    Verb = "CallCharge"    // as CallReserve
	ReserveLate   Verb = "ReserveLate"   // as CallReserve, with the context of a call that has ended
	ChargeLate    Verb = "ChargeLate"    // as CallCharge, likewise
	CallWithin    Verb = "CallWithin"    // Call: the handler calls Server.Limit and Server.Admit for its own call, which changes nothing
	Return        Verb = "Return"        // Call, Size (of a unary response), Panic
	Fail          Verb = "Fail"          // Call: the handler returns an error
	Crash         Verb = "Crash"         // Call: the handler panics
	Cancel        Verb = "Cancel"        // Call
	Reload        Verb = "Reload"        // Policy
	ReloadInvalid Verb = "ReloadInvalid" // an Update that fails
	SetTier       Verb = "SetTier"       // Caller, Tier
	SetQuota      Verb = "SetQuota"      // Caller, Limit, Quota
	Reset         Verb = "Reset"         // Caller, Limit
	Peek          Verb = "Peek"          // all buckets
	Sleep         Verb = "Sleep"         // Duration
	Expire        Verb = "Expire"        // Duration: sleeps until that long after the next override ends
)

// Entry is an entry point of the limiter.
type Entry string

// The entry points.
const (
	Interceptor   Entry = "Interceptor" // Server.Unary or Server.Stream, by the method
	Registrar     Entry = "Registrar"
	HTTP          Entry = "HTTP"
	GRPCOverHTTP  Entry = "GRPCOverHTTP" // httplimit, with the content type of gRPC
	HTTPPreflight Entry = "HTTPPreflight"
	Connect       Entry = "Connect"
	Admit         Entry = "Admit"
	Readmit       Entry = "Readmit"
)

func (e Entry) isHTTP() bool { return e == HTTP || e == GRPCOverHTTP }

// Callback is a function of the user's.
type Callback string

// The callbacks that can panic.
const (
	InIP       Callback = "InIP"
	InKey      Callback = "InKey"
	InTier     Callback = "InTier"
	InQuota    Callback = "InQuota"
	InCost     Callback = "InCost"
	InPriority Callback = "InPriority"
	InObserver Callback = "InObserver"
)

// Action is one step of a scenario. One that is not possible in the state that it
// meets is skipped, so every subsequence of a scenario is a scenario.
type Action struct {
	Do Verb
	// Call is an index into the calls that can do it, oldest first, modulo their number.
	Call   int
	Entry  Entry
	Method string
	// Caller is an index into callers.
	Caller               int
	Size, Cost, Priority int
	Limit, Tier          string
	Duration             time.Duration
	// Panic is the callback that panics, after it has returned PanicAfter times in this operation.
	Panic      Callback
	PanicAfter int
	// InMiddleware passes the context of the entry point around the innermost, if there is one.
	InMiddleware bool
	// Quota is nil for the policy's.
	Quota  *Quota
	Policy *Policy
}

// callers share some of their keys with each other. The last has none but its address.
var callers = []Caller{
	{IP: "10.0.0.1", User: "alice", Tenant: "acme", Account: "a"},
	{IP: "10.0.1.1", User: "bob", Tenant: "bolt", Account: "b"},
	{IP: "10.0.0.2", User: "alice", Tenant: "acme", Account: "b"},
	{IP: "10.0.0.1"},
}

// listPolicies returns the first policy of s and that of each reload.
func (s *Scenario) listPolicies() []*Policy {
	policies := []*Policy{&s.Policy}
	for _, a := range s.Actions {
		if a.Policy != nil {
			policies = append(policies, a.Policy)
		}
	}
	return policies
}

// mapPolicies returns a copy of s in which edit has changed a copy of each policy.
func (s Scenario) mapPolicies(edit func(*Policy)) Scenario {
	s.Policy = *clonePolicy(&s.Policy)
	s.Actions = slices.Clone(s.Actions)
	for i, a := range s.Actions {
		if a.Policy != nil {
			s.Actions[i].Policy = clonePolicy(a.Policy)
		}
	}
	for _, p := range s.listPolicies() {
		edit(p)
	}
	return s
}

func (s *Scenario) hasAction(matches func(Action) bool) bool {
	return slices.ContainsFunc(s.Actions, matches)
}

func (s *Scenario) hasLimit(matches func(Limit) bool) bool {
	return slices.ContainsFunc(s.listPolicies(), func(p *Policy) bool { return slices.ContainsFunc(p.Limits, matches) })
}
