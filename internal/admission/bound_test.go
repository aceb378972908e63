package admission_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/inspect"
	"github.com/grpclimit/grpclimit/internal/observation"
)

// ledger is a plain model of one bucket. It is told of each start and each
// change, and fails as soon as a start finds too few tokens.
type ledger struct {
	rate, burst, tokens float64
	at                  time.Time
}

func (l *ledger) advance() {
	l.tokens, l.at = min(l.tokens+l.rate*time.Since(l.at).Seconds(), l.burst), time.Now()
}

type trial struct {
	t       *testing.T
	random  *rand.Rand
	limiter *admission.Limiter

	mu      sync.Mutex
	ledgers map[string]*ledger // by limit and label
	started int
}

const clients, maxWait = 3, 2 * time.Second

var bursts = map[string]float64{"each": 6, "all": 12, "other": 4}

// reload gives each limit a new rate and max_wait.
func (tr *trial) reload() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	written := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(bursts)) {
		rate := 1 + tr.random.IntN(60)
		written[name] = fmt.Sprintf("name: %s, rate: %d/s, burst: %v, max_wait: %v", name, rate, bursts[name], maxWait/2*time.Duration(tr.random.IntN(3)))
		for bucket, l := range tr.ledgers {
			if strings.HasPrefix(bucket, name) {
				l.advance()
				l.rate = float64(rate)
			}
		}
	}
	return fmt.Sprintf("{server: {limits: [{%s}, {%s, key: global}, {name: permits, max_in_flight: 8, key: global}]}, methods: {test.v1.Echo/Other: {limits: {%s}}}}",
		written["each"], written["all"], written["other"])
}

func (tr *trial) reset(limit, label string) {
	tr.mu.Lock()
	tr.ledgers[limit+label].tokens = bursts[limit]
	tr.mu.Unlock()
	RequireNoError(tr.t, inspect.New(tr.limiter).Reset(tr.t.Context(), limit, label))
}

func (tr *trial) call(ctx context.Context, client int, method string, cost int, work time.Duration) {
	start := time.Now()
	call, _, err := tr.limiter.Admit(ctx, method, cost, admission.Options{})
	if waited := time.Since(start); waited > maxWait+2*time.Millisecond {
		tr.t.Errorf("a call waited %v", waited)
	}
	if err != nil {
		return
	}
	defer call.Finish(nil)
	defer time.Sleep(work)
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.started++
	buckets := []string{"all", "each" + label(client)}
	if method == Other {
		buckets = append(buckets, "other"+label(client))
	}
	for _, bucket := range buckets {
		l := tr.ledgers[bucket]
		l.advance()
		if l.tokens -= float64(cost); l.tokens < -1e-3 {
			tr.t.Errorf("a start left %s with %.3f tokens", bucket, l.tokens)
		}
	}
}

func label(client int) string { return fmt.Sprint("ip:10.0.0.", client) }

// A start that finds its tokens in the ledger is within burst + rate × T of every earlier one.
func TestAdmit_WaitsReloadsAndResets_HandlersStartWithinBound(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { synctest.Test(t, func(t *testing.T) { runTrial(t, seed) }) })
	}
}

func runTrial(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 2))
	tr := &trial{t: t, random: random, ledgers: map[string]*ledger{"all": {burst: bursts["all"], tokens: bursts["all"]}}}
	for client := range clients {
		for _, name := range []string{"each", "other"} {
			tr.ledgers[name+label(client)] = &ledger{burst: bursts[name], tokens: bursts[name]}
		}
	}
	tr.limiter = newLimiter(t, admission.Config{
		Cost:      func(_ context.Context, _ string, req any) int { return req.(int) },
		Observers: []observation.Observer{{Observe: func(observation.Event) {}}},
	}, tr.reload())

	var calls sync.WaitGroup
	var cancels []context.CancelFunc
	for range 600 {
		switch client := random.IntN(clients); random.IntN(40) {
		case 0:
			RequireNoError(t, tr.limiter.Update(Policy(t, tr.reload())))
		case 1:
			tr.reset("each", label(client))
		case 2:
			tr.reset("all", "")
		case 3, 4:
			for _, cancel := range cancels[len(cancels)-random.IntN(min(len(cancels), 30)+1):] {
				cancel()
			}
		case 5, 6, 7, 8, 9, 10, 11, 12:
			time.Sleep(time.Duration(random.ExpFloat64() * float64(100*time.Millisecond)))
		default:
			ctx, cancel := context.WithTimeout(From(label(client)[3:]), time.Duration(random.Int64N(int64(3*maxWait))))
			method, cost, work := []string{Unary, Other}[random.IntN(2)], 1+random.IntN(3), time.Duration(random.IntN(100))*time.Millisecond
			cancels = append(cancels, cancel)
			calls.Go(func() { tr.call(ctx, client, method, cost, work) })
		}
		synctest.Wait()
	}
	calls.Wait()
	for _, cancel := range cancels {
		cancel()
	}
	for _, l := range inspect.New(tr.limiter).Snapshot().Limits {
		Equal(t, l.Name+": queued and running at the end", l.Queued+l.Running, 0)
	}
	Equal(t, "enough calls started to tell", tr.started > 30, true)
}
