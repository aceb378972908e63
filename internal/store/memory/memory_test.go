package memory_test

import (
	"context"
	"math"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
)

const perHour = rate.Limit(1) / 3600

type tested struct{ *memory.Store }

func newStore(t testing.TB, config memory.Config) tested {
	m := memory.New(config)
	t.Cleanup(m.Close)
	return tested{m}
}

// onFakeClock runs test with an empty registry under testing/synctest.
func onFakeClock(t *testing.T, config memory.Config, test func(*testing.T, tested)) {
	synctest.Test(t, func(t *testing.T) { test(t, newStore(t, config)) })
}

func spec(id string, r rate.Limit, burst int) store.Spec {
	return store.Spec{ID: id, Quota: meter.Quota{Rate: r, Burst: burst}}
}

func limit(id string, r rate.Limit, burst int) *store.Limit {
	return store.NewLimit(spec(id, r, burst))
}

func newRequest(l *store.Limit, key int, cost float64) store.BucketRequest {
	return store.BucketRequest{Limit: l, Key: store.Key{Number: uint64(key)}, Need: cost, Cost: cost}
}

func (s tested) take(requests ...store.BucketRequest) bool {
	granted, _ := s.Apply(context.Background(), store.Take, requests)
	return granted
}

func (s tested) passes(l *store.Limit, key, calls int) (passed int) {
	for range calls {
		if s.take(newRequest(l, key, 1)) {
			passed++
		}
	}
	return passed
}

func TestRefillIsExact(t *testing.T) {
	for name, c := range map[string]struct {
		rate            rate.Limit
		burst           int
		idle            time.Duration
		calls, expected int
	}{
		"no overflow after a long idle":       {1e6, 1000, 12 * time.Hour, 1001, 1000},
		"a large limit does not shrink":       {50_000, 50_000, 2 * time.Second, 50_001, 50_000},
		"the token interval is not truncated": {45_000.0 / 60, 1000, time.Second, 1000, 750},
		"half a token is not one":             {12.0 / 60, 2, 2600 * time.Millisecond, 1, 0},
		"a whole token is one":                {12.0 / 60, 2, 5 * time.Second, 2, 1},
		"no extra call after idle":            {4, 4, 3 * time.Second, 5, 4},
		"a TTL shorter than the refill":       {10 * perHour, 10, 13 * time.Minute, 10, 2},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
				l := limit("a", c.rate, c.burst)
				Equal(t, "drained", s.passes(l, 1, c.burst+1), c.burst)
				time.Sleep(c.idle)
				Equal(t, "passed", s.passes(l, 1, c.calls), c.expected)
			})
		})
	}
}

func TestEveryRateIsMetOverALongRun(t *testing.T) {
	for _, perSecond := range []float64{1.0 / (30 * 86400), 1.0 / 3600, 1.0 / 3, 7, 750, 45_678, 3e8, 7.7e8, 1e9} {
		onFakeClock(t, memory.Config{TTL: 100 * 365 * 24 * time.Hour}, func(t *testing.T, s tested) {
			l, start, passed := limit("a", rate.Limit(perSecond), 100), time.Now(), 0
			s.passes(l, 1, 100)
			// Slow rates get fewer rounds, or the clock would leave its range.
			for passed < 50_000 && time.Since(start) < 100*365*24*time.Hour {
				time.Sleep(time.Duration(37.3 / perSecond * 1e9))
				passed += s.passes(l, 1, 40)
			}
			if expected := perSecond * time.Since(start).Seconds(); math.Abs(float64(passed)-expected) > max(expected*1e-4, 1) {
				t.Errorf("at %g/s, %d calls passed, expected %.1f", perSecond, passed, expected)
			}
		})
	}
}

func TestANewKeysFirstCallPasses(t *testing.T) {
	onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
		l, passed := limit("a", 3, 1), 0
		for key := range 10_001 {
			passed += s.passes(l, key, 1)
			time.Sleep(time.Millisecond)
		}
		Equal(t, "passed", passed, 10_001)
	})
}

func TestSameDecisionsAsRateLimiter(t *testing.T) {
	for seed := range uint64(40) {
		onFakeClock(t, memory.Config{TTL: time.Second}, func(t *testing.T, s tested) {
			random := rand.New(rand.NewPCG(seed, 1))
			perSecond, burst := math.Pow(10, random.Float64()*6-1), 1+random.IntN(50)
			l := limit("a", rate.Limit(perSecond), burst)
			var oracles [5]*rate.Limiter
			for i := range oracles {
				oracles[i] = rate.NewLimiter(rate.Limit(perSecond), burst)
			}
			for step := range 500 {
				time.Sleep(time.Duration(random.ExpFloat64() * float64(random.IntN(3)) / perSecond * 1e9))
				key, cost := random.IntN(len(oracles)), 1+random.IntN(burst)
				requests := []store.BucketRequest{newRequest(l, key, float64(cost))}
				if random.IntN(10) > 0 {
					if got, expected := s.take(requests...), oracles[key].AllowN(time.Now(), cost); got != expected {
						t.Fatalf("seed %d, step %d: granted is %v, but %v with rate.Limiter", seed, step, got, expected)
					}
					continue
				}
				requests[0].MaxWait = store.Forever
				s.take(requests...)
				if expected := oracles[key].ReserveN(time.Now(), cost).Delay(); (requests[0].Wait - expected).Abs() > 2 {
					t.Fatalf("seed %d, step %d: the wait is %v, but %v with rate.Limiter", seed, step, requests[0].Wait, expected)
				}
			}
		})
	}
}

func TestConcurrentCallersNeverPassTheBound(t *testing.T) {
	s, start := newStore(t, memory.Config{TTL: time.Millisecond}), time.Now()
	own, all := limit("own", 10_000, 100), store.NewLimit(store.Spec{ID: "all", Global: true, Quota: meter.Quota{Rate: 5000, Burst: 50}})
	var alone, stacked atomic.Int64
	var callers sync.WaitGroup
	for i := range 1000 {
		callers.Go(func() {
			for time.Since(start) < 300*time.Millisecond {
				alone.Add(int64(s.passes(own, -1, 1)))
				if s.take(newRequest(all, 0, 1), newRequest(own, i%7, 1)) {
					stacked.Add(1)
				}
			}
		})
	}
	callers.Wait()
	elapsed := time.Since(start).Seconds()
	if got, maxExpected := float64(alone.Load()), 100+10_000*elapsed; got > maxExpected || got < 100 {
		t.Errorf("%v calls passed on one key; the bound is %v", got, maxExpected)
	}
	if got, maxExpected := float64(stacked.Load()), 50+5000*elapsed; got > maxExpected || got < 50 {
		t.Errorf("%v calls passed two limits; the bound is %v", got, maxExpected)
	}
}

func TestATakeIsAllOrNone(t *testing.T) {
	// With one shard, a take adds to the table that it has already charged.
	for _, maxKeys := range []int{100, 0} {
		onFakeClock(t, memory.Config{MaxKeys: maxKeys}, func(t *testing.T, s tested) {
			var requests []store.BucketRequest
			for i := range 20 {
				requests = append(requests, newRequest(limit(strconv.Itoa(i), perHour, 3), 1, 1))
			}
			s.passes(requests[10].Limit, 1, 3)
			Equal(t, "granted", s.take(requests...), false)
			for i, c := range requests {
				Equal(t, "refused", c.Refused, i == 10)
				if i != 10 {
					Equal(t, "left", s.passes(c.Limit, 1, 4), 3)
				}
			}
		})
	}
}

func TestChangingAQuotaKeepsWhatWasSpent(t *testing.T) {
	onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
		l := limit("a", 100, 100)
		s.passes(l, 1, 100)
		s.passes(l, 2, 1)
		time.Sleep(100 * time.Millisecond)
		l = l.Replace(spec("a", perHour, 100))
		time.Sleep(5 * time.Minute) // cleanup must not go by the old rate
		Equal(t, "a bucket that had refilled", s.passes(l, 2, 101), 100)
		Equal(t, "a bucket that had gained 10", s.passes(l, 1, 100), 10)

		l = l.Replace(spec("a", 2, 100))
		time.Sleep(time.Second)
		Equal(t, "at a raised rate", s.passes(l, 1, 100), 2)
	})
}

func TestASmallerBurstAndBackMintsNothing(t *testing.T) {
	onFakeClock(t, memory.Config{}, func(t *testing.T, s tested) {
		large, small := limit("a", perHour, 100), limit("a", perHour, 5)
		s.passes(large, 1, 60)
		Equal(t, "under the small burst", s.passes(small, 1, 5), 0)
		Equal(t, "under the large one again", s.passes(large, 1, 100), 40)

		Equal(t, "drained", s.passes(small, 1, 5), 0)
		time.Sleep(7*time.Hour + time.Minute) // long enough to refill the small bucket
		Equal(t, "seven hours later", s.passes(large, 1, 100), 7)
	})
}

func TestADecisionDoesNotAllocate(t *testing.T) {
	s := newStore(t, memory.Config{})
	requests := []store.BucketRequest{newRequest(limit("a", 1e9, 1e9), 1, 1), newRequest(limit("b", 1e9, 1e9), 1, 1)}
	requests[0].Key.Text = "tenant"
	Allocations(t, 0, func() {
		s.take(requests[:1]...)
		s.take(requests...)
	})
}
