package regression_test

// A reload gives no client tokens that it would not have had without one.

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestUpdate_FairLimit_HeavyClientGetsNoNewShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policyText := ServerLimits("{name: shared, rate: 100/s, key: global, fair: true}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policyText)
		limiter.Passes(alice, Unary, 100)
		limiter.Reload(policyText)
		Equal(t, "calls of the heavy client", limiter.Passes(alice, Unary, 100), 0)
		Equal(t, "calls of another client", limiter.Passes(From("192.0.2.2"), Unary, 1), 1)
	})
}

func TestUpdate_LowersAndRestoresBurstDuringDebt_KeepsCarryover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		formatPolicy := func(burst int) string {
			return ServerLimits(fmt.Sprintf("{name: tokens, rate: 1/s, burst: %d, unit: CUSTOM}", burst))
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, formatPolicy(10))
		RequireNoError(t, limiter.Handle(alice, Unary, &message{}, func(ctx context.Context) {
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 30))
		}))
		time.Sleep(time.Second)
		limiter.Reload(formatPolicy(2))
		time.Sleep(13500 * time.Millisecond)
		limiter.Reload(formatPolicy(10))
		Equal(t, "whole tokens of a balance of -5.5", getBalance(t, limiter.Server, "tokens", "ip:192.0.2.1"), -5)
	})
}
