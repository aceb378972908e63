package overload_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/loadtest"
)

var seeds = flag.Uint64("seeds", 2, "how many sets of loads to draw")

// check may try again, as the seed does not fix the order of calls that wake together.
func check(t *testing.T, load loadtest.Load, seed uint64) {
	t.Parallel()
	grpctest.InThreeTries(t, "goodput and latency meet their aims", func() (met bool) {
		synctest.Test(t, func(t *testing.T) {
			got := load.Run(seed, loadtest.Limiter(t, load))
			if met = got.Goodput >= load.Want && got.P99 <= max(3*got.UnloadedP99, got.UnloadedP99+50*time.Millisecond); !met {
				t.Logf("missed: %v, seed %d: goodput %.3f, and a p99 of %v against %v unloaded", load, seed, got.Goodput, got.P99, got.UnloadedP99)
			}
		})
		return met
	})
}

func TestGoodputAndLatencyUnderEveryLoad(t *testing.T) {
	for seed := range *seeds {
		for _, load := range loadtest.Loads(seed) {
			t.Run(fmt.Sprint(load.Name, "/", seed), func(t *testing.T) { check(t, load, seed) })
		}
	}
}

func TestTenMinutesOfOverloadLeaveTheBaselineWhereItWas(t *testing.T) {
	const work = 200 * time.Millisecond
	check(t, loadtest.Load{
		Workers: 8, Work: work, Spread: 0.5, Deadline: 20 * work, Want: 0.9, Length: 10 * time.Minute, From: 9 * time.Minute, Settled: 9 * time.Minute,
		Traffic: func(time.Duration, *rand.Rand) (float64, loadtest.Call) {
			return 1.3 * 8 / work.Seconds(), loadtest.Call{Work: work, Scored: true}
		},
	}, 1)
}
