package loadtest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"time"
)

// service draws a pool of 2 to 200 workers, with 1 ms to 2 s of work, that can
// do 20 to 20,000 calls a second. Its run has about that many calls at capacity.
func service(random *rand.Rand, calls float64) (l Load, capacity float64) {
	between := func(low, high float64) float64 { return low * math.Pow(high/low, random.Float64()) }
	for capacity < 20 || capacity > 20_000 {
		l.Workers, l.Work = int(between(2, 201)), time.Duration(between(1e6, 2e9))
		capacity = float64(l.Workers) / l.Work.Seconds()
	}
	l.Spread, l.Want = 0.2+0.6*random.Float64(), 0.9
	if random.IntN(4) > 0 {
		l.Deadline = max(time.Duration(between(10, 50)*float64(l.Work)), 50*time.Millisecond)
	}
	l.Length = max(time.Duration(calls/capacity*float64(time.Second)), 150*l.Work, 2*time.Second)
	l.From = l.Length / 5
	l.Settled = l.Length * 3 / 5
	return l, capacity
}

// Step is half of capacity for a fifth of the run, and then a multiple of it.
func Step(seed uint64, times float64) Load {
	l, capacity := service(rand.New(rand.NewPCG(seed, 1)), 3000)
	l.Name = fmt.Sprintf("to-%gx", times)
	l.Traffic = func(at time.Duration, _ *rand.Rand) (float64, Call) {
		if at < l.From {
			return capacity / 2, Call{Work: l.Work}
		}
		return capacity * times, Call{Work: l.Work, Scored: true}
	}
	return l
}

// Loads returns one of each kind, with numbers drawn from the seed.
func Loads(seed uint64) []Load {
	random := rand.New(rand.NewPCG(seed, 2))
	loads := []Load{Step(seed, 2), Step(seed+1000, 10)}
	add := func(name string, calls float64, traffic func(l *Load, capacity float64, at time.Duration, random *rand.Rand) (float64, Call), change func(*Load)) {
		l, capacity := service(random, calls)
		l.Name = name
		change(&l)
		l.Traffic = func(at time.Duration, random *rand.Rand) (float64, Call) { return traffic(&l, capacity, at, random) }
		loads = append(loads, l)
	}
	steady := func(times float64) func(*Load, float64, time.Duration, *rand.Rand) (float64, Call) {
		return func(l *Load, capacity float64, _ time.Duration, _ *rand.Rand) (float64, Call) {
			return capacity * times, Call{Work: l.Work, Scored: true}
		}
	}
	asDrawn := func(*Load) {}
	healthy := func(l *Load) { l.Workers, l.From, l.Want = 0, 0, 0.995 }

	add("long-1.3x", 20_000, steady(1.3), func(l *Load) { l.From, l.Settled = l.Length*4/5, l.Length*4/5 })
	add("starting-at-3x", 3000, steady(3), func(l *Load) { l.From = 0 })
	add("retries", 3000, steady(2), func(l *Load) { l.Retries = 3 })
	add("idle-streams", 3000, steady(2), func(l *Load) { l.IdleStreams = 1000 })
	add("slower-and-back", 9000, func(l *Load, capacity float64, at time.Duration, _ *rand.Rand) (float64, Call) {
		if at > l.From && at < l.Length*4/5 {
			return capacity * 0.7, Call{Work: 3 * l.Work, Scored: true}
		}
		return capacity * 0.7, Call{Work: l.Work, Scored: true}
	}, func(l *Load) { l.Deadline, l.Length = 3*l.Deadline, 2*l.Length })

	add("healthy-500-in-flight", 0, func(l *Load, _ float64, _ time.Duration, _ *rand.Rand) (float64, Call) {
		return 500 / l.Work.Seconds(), Call{Work: l.Work, Scored: true}
	}, func(l *Load) {
		healthy(l)
		l.Deadline, l.Work = l.Deadline*(1+25*time.Millisecond/l.Work), max(l.Work, 25*time.Millisecond)
		l.Length, l.Settled = 30*l.Work, 15*l.Work
	})
	add("healthy-5x-slower", 6000, func(l *Load, capacity float64, at time.Duration, _ *rand.Rand) (float64, Call) {
		if at > l.Length/3 {
			return capacity, Call{Work: 5 * l.Work, Scored: true}
		}
		return capacity, Call{Work: l.Work, Scored: true}
	}, func(l *Load) {
		healthy(l)
		l.Deadline *= 5
	})
	add("healthy-mix-shifts", 0, func(l *Load, capacity float64, at time.Duration, random *rand.Rand) (float64, Call) {
		if slow := []float64{0.02, 0.9, 0.1, 0.5}[4*at/l.Length]; random.Float64() < slow {
			return min(capacity, 1000), Call{Work: 200 * time.Millisecond, Second: true, Scored: true}
		}
		return min(capacity, 1000), Call{Work: time.Millisecond, Scored: true}
	}, func(l *Load) {
		healthy(l)
		l.Length, l.Settled, l.Deadline = 20*time.Second, 10*time.Second, min(l.Deadline, 1)*2*time.Second
	})

	// The scored calls are 60% of capacity, beside a flood of three times it.
	add("polite-beside-floods", 3000, func(l *Load, capacity float64, _ time.Duration, random *rand.Rand) (float64, Call) {
		if random.IntN(6) == 0 {
			return 3.6 * capacity, Call{Client: fmt.Sprint("polite", random.IntN(20)), Work: l.Work, Scored: true}
		}
		return 3.6 * capacity, Call{Client: fmt.Sprint("flood", random.IntN(2)), Work: l.Work}
	}, asDrawn)
	add("normal-beside-low", 3000, func(l *Load, capacity float64, _ time.Duration, random *rand.Rand) (float64, Call) {
		low := random.IntN(6) > 0
		return 3.6 * capacity, Call{Client: "everybody", Low: low, Work: l.Work, Scored: !low}
	}, asDrawn)
	return loads
}

// String describes the service.
func (l Load) String() string {
	return fmt.Sprintf("%s: %d workers, %v of work, sigma %.1f, deadline %v", l.Name, l.Workers, l.Work.Round(10*time.Microsecond), l.Spread, l.Deadline.Round(time.Millisecond))
}
