package bench

import (
	"context"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/go-kratos/aegis/ratelimit"
	"github.com/go-kratos/aegis/ratelimit/bbr"
	"github.com/platinummonkey/go-concurrency-limits/core"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/loadtest"
)

// A suited peer is told the size of the pool and the time that a call takes.
var shedders = []struct {
	name  string
	build func(testing.TB, loadtest.Load) loadtest.Shedder
}{
	{ours, loadtest.Limiter},
	{"none", func(testing.TB, loadtest.Load) loadtest.Shedder {
		return func(_ context.Context, _ loadtest.Call, handle func() error) bool {
			_ = handle()
			return true
		}
	}},
	{"concurrency-limits", func(tb testing.TB, _ loadtest.Load) loadtest.Shedder {
		l, err := limiter.NewDefaultLimiterWithDefaults("", strategy.NewSimpleStrategy(20), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance)
		RequireNoError(tb, err)
		return concurrencyLimits(l)
	}},
	{"concurrency-limits-suited", func(tb testing.TB, load loadtest.Load) loadtest.Shedder {
		start, window := suitedLimit(load), int64(suitedWindow(load))
		gradient, err := limit.NewGradient2Limit("", start, 2*start, start/2, nil, 0.2, 600, nil, nil)
		RequireNoError(tb, err)
		l, err := limiter.NewDefaultLimiter(gradient, window, window, 1, 10, strategy.NewSimpleStrategy(start), limit.NoopLimitLogger{}, core.EmptyMetricRegistryInstance)
		RequireNoError(tb, err)
		return concurrencyLimits(l)
	}},
	{"failsafe", func(testing.TB, loadtest.Load) loadtest.Shedder {
		return failsafe(adaptivelimiter.NewWithDefaults[struct{}]())
	}},
	{"failsafe-suited", func(_ testing.TB, load loadtest.Load) loadtest.Shedder {
		start := uint(suitedLimit(load))
		return failsafe(adaptivelimiter.NewBuilder[struct{}]().WithLimits(start/2, 2*start, start).WithRecentWindow(suitedWindow(load), 10*suitedWindow(load), 50).Build())
	}},
	{"aegis", func(testing.TB, loadtest.Load) loadtest.Shedder { return aegis(bbr.NewLimiter()) }},
	{"aegis-suited", func(_ testing.TB, load loadtest.Load) loadtest.Shedder {
		return aegis(bbr.NewLimiter(bbr.WithCPUThreshold(0), bbr.WithWindow(min(100*suitedWindow(load), 100*time.Second))))
	}},
}

func suitedLimit(load loadtest.Load) int {
	if load.Workers == 0 {
		return 10_000
	}
	return 2 * load.Workers
}

func suitedWindow(load loadtest.Load) time.Duration { return max(5*load.Work, 100*time.Millisecond) }

func concurrencyLimits(l core.Limiter) loadtest.Shedder {
	return func(ctx context.Context, _ loadtest.Call, handle func() error) bool {
		token, ok := l.Acquire(ctx)
		switch {
		case !ok:
		case handle() == nil:
			token.OnSuccess()
		default:
			token.OnDropped()
		}
		return ok
	}
}

func failsafe(l adaptivelimiter.AdaptiveLimiter[struct{}]) loadtest.Shedder {
	return func(_ context.Context, _ loadtest.Call, handle func() error) bool {
		permit, ok := l.TryAcquirePermit()
		if ok {
			_ = handle()
			permit.Record()
		}
		return ok
	}
}

func aegis(l *bbr.BBR) loadtest.Shedder {
	return func(_ context.Context, _ loadtest.Call, handle func() error) bool {
		done, err := l.Allow()
		if err == nil {
			done(ratelimit.DoneInfo{Err: handle()})
		}
		return err == nil
	}
}
