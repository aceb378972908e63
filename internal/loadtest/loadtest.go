// Package loadtest simulates a service under load, for tests and benchmarks of
// load shedding. Calls arrive in an open loop, and wait in order for a pool of
// workers. It needs the fake clock of testing/synctest.
package loadtest

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

// Call is one simulated call.
type Call struct {
	Client string
	// Second is set for the second method, and Low for a call of low priority.
	Second, Low bool
	// Scored calls count in the result.
	Scored bool
	// Work is its mean service time.
	Work time.Duration
}

// Shedder runs handle, or refuses the call. It reports whether handle ran.
type Shedder func(ctx context.Context, call Call, handle func() error) bool

// Load is a service and its traffic.
type Load struct {
	Name string
	// Workers is zero for a service that never queues.
	Workers int
	// Work is the mean service time, and Spread the sigma of its logarithm.
	Work   time.Duration
	Spread float64
	// Deadline is zero if calls have none. A worker finishes a call that has expired.
	Deadline time.Duration
	// Calls that arrive from From until Length are scored, and from Settled on timed.
	From, Settled, Length time.Duration
	// Traffic returns the calls a second at a time, and one such call.
	Traffic func(at time.Duration, random *rand.Rand) (perSecond float64, call Call)
	// Retries is how often a refused call comes back at once.
	Retries int
	// IdleStreams is how many streams stay open beside the calls.
	IdleStreams int
	// Want is the goodput to reach.
	Want float64
}

// Result is how a load was served.
type Result struct {
	// Goodput is the scored calls that succeeded in time, as a share of what could.
	Goodput float64
	// P99 is that of the admitted calls, and UnloadedP99 that of their work alone.
	P99, UnloadedP99 time.Duration
}

type run struct {
	Load
	shed    Shedder
	start   time.Time
	workers chan struct{}

	mu               sync.Mutex
	succeeded        float64
	latencies, works []time.Duration
}

// Run returns once every call has ended.
func (l Load) Run(seed uint64, shed Shedder) Result {
	r := &run{Load: l, shed: shed, start: time.Now(), workers: make(chan struct{}, l.Workers)}
	random := rand.New(rand.NewPCG(seed, 9))
	var calls sync.WaitGroup
	var possible float64
	for at := time.Duration(0); at < l.Length; at = time.Since(r.start) {
		perSecond, call := l.Traffic(at, random)
		work := time.Duration(float64(call.Work) * math.Exp(l.Spread*(random.NormFloat64()-l.Spread/2)))
		if call.Scored = call.Scored && at >= l.From; call.Scored && (l.Deadline == 0 || work < l.Deadline) {
			possible += l.chance(perSecond, call)
		}
		calls.Go(func() { r.serve(call, work, at) })
		time.Sleep(time.Duration(random.ExpFloat64() / perSecond * float64(time.Second)))
	}
	calls.Wait()
	return Result{r.succeeded / possible, p99(r.latencies), p99(r.works)}
}

// chance is the share of calls like this one that the workers have room for. Calls
// that are scored beside others which are not should all have room.
func (l Load) chance(perSecond float64, call Call) float64 {
	if l.Workers == 0 || call.Client != "" {
		return 1
	}
	return min(float64(l.Workers)/call.Work.Seconds()/perSecond, 1)
}

func (r *run) serve(call Call, work, at time.Duration) {
	ctx, deadline := context.Background(), r.Deadline
	if deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadline)
		defer cancel()
	}
	handle := func() error {
		if r.Workers > 0 {
			r.workers <- struct{}{}
			defer func() { <-r.workers }()
		}
		time.Sleep(work)
		return ctx.Err()
	}
	for attempt := 0; !r.shed(ctx, call, handle); attempt++ {
		if attempt == r.Retries || ctx.Err() != nil {
			return
		}
	}
	latency := time.Since(r.start) - at
	r.mu.Lock()
	defer r.mu.Unlock()
	// With no deadline, a call is in time if it ends within a tenth of the run after it.
	if call.Scored && latency < cmp.Or(deadline, r.Length+r.Length/10-at) {
		r.succeeded++
	}
	if call.Scored && at >= r.Settled {
		r.latencies, r.works = append(r.latencies, latency), append(r.works, work)
	}
}

func p99(times []time.Duration) time.Duration {
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)*99/100]
}
