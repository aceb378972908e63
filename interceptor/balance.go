package interceptor

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/inspect"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Balance is what one bucket holds.
type Balance struct {
	// Limit is the limit's name. With Scope, it identifies the limit.
	Limit string
	// Unit is what a token stands for.
	Unit grpclimitv1.Limit_Unit
	// Rate, in tokens per second, and Burst are the quota that the key last used. A
	// window's Burst is its count. A concurrency limit has only a Burst, its size.
	Rate  rate.Limit
	Burst int
	// Window is unspecified for a token bucket.
	Window grpclimitv1.Limit_Window
	// FullIn is the time until the bucket has refilled, if its quota stays as it is.
	FullIn time.Duration
	// Idle is set by Peek if the store has no record of the key, which it keeps for
	// an hour after a call under a tier or its own Quota. The bucket is full, and its tier unknown.
	Idle bool
	// Scope is where the limit is set: "server", "shared", a service or a method.
	Scope string
	// Method is set by Peek, where the limit gives each method its own bucket.
	Method string
	// Tokens is negative for a bucket in debt.
	Tokens float64
}

func newBalance(q *resolver.Quota, tokens float64, fullIn time.Duration) Balance {
	return Balance{
		Limit: q.Limit.Name, Scope: q.Limit.Scope, Unit: q.Unit, Window: q.Kind.Window(), Rate: q.Bucket.Rate, Burst: max(q.Bucket.Burst, q.MaxInFlight),
		Tokens: tokens, FullIn: fullIn,
	}
}

// Peek returns one client's buckets under the named limit, and spends nothing.
// The client is given by label, such as "ip:192.0.2.7" or "tenant:acme". A
// fingerprint works if this process has shown it lately; the key itself, as in
// "x-api-key:VALUE", always does. A global limit ignores the label.
func (s *Server) Peek(ctx context.Context, limitName, label string) ([]Balance, error) {
	states, err := inspect.New(s.limiter).Peek(ctx, limitName, label)
	var balances []Balance
	for _, state := range states {
		balance := newBalance(state.Quota, state.Remaining, state.FullIn)
		balance.Method, balance.Idle = state.Method, state.Idle
		balances = append(balances, balance)
	}
	return balances, addPrefix(err)
}

// Reset fills the buckets that [Server.Peek] would return, and wakes what waits for them.
func (s *Server) Reset(ctx context.Context, limitName, label string) error {
	return addPrefix(inspect.New(s.limiter).Reset(ctx, limitName, label))
}

func balanceOf(remaining admission.Remaining) Balance {
	return newBalance(remaining.Quota, remaining.Tokens, remaining.FullIn())
}
