package redisstore

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
)

// trialStep is one operation: what the memory store answered, and the script's arguments.
type trialStep struct {
	at        time.Time
	expected  []store.BucketRequest
	granted   bool
	script    *script
	arguments []any
}

// trialQuotas returns some of one kind. A reload chooses among the first three.
func trialQuotas(kind meter.Kind) []meter.Quota {
	zone, _ := meter.LoadZone("Asia/Kathmandu")
	window := func(count int, period time.Duration) meter.Quota {
		q := meter.Quota{Rate: rate.Limit(float64(count) / period.Seconds()), Burst: count, Kind: kind, Period: period}
		if kind == meter.CalendarWindow {
			q.Calendar = zone.Calendar(period)
		}
		return q
	}
	switch kind {
	case meter.TokenBucket:
		return []meter.Quota{{Rate: 0.01, Burst: 40}, {Rate: 3, Burst: 7}, {Rate: 50, Burst: 2}, {Rate: 11, Burst: 100}}
	case meter.Permits:
		return []meter.Quota{{Kind: kind, Burst: 2}, {Kind: kind, Burst: 5}, {Kind: kind, Burst: 9}}
	}
	return []meter.Quota{window(40, time.Minute), window(7, time.Minute), window(100, time.Minute), window(70, time.Hour)}
}

// playInMemory runs on a fake clock. One limit is reloaded, and the other has tiers
// and quotas that come with calls. A bucket of tokens stands beside them.
func playInMemory(seed uint64, kind meter.Kind) (steps []trialStep) {
	random, oracle := rand.New(rand.NewPCG(seed, 5)), memory.New(memory.Config{TTL: time.Second})
	defer oracle.Close()
	encoder, quotas := newEncoder(&node{store: &backend{prefix: fmt.Sprint(seed, ":")}}), trialQuotas(kind)
	reloaded, tokens := store.NewLimit(store.Spec{ID: "reloaded", Quota: quotas[0]}), store.NewLimit(store.Spec{ID: "tokens", Quota: meter.Quota{Rate: 2, Burst: 30}})
	var tiers []*store.Limit
	for _, quota := range quotas {
		tier := store.NewLimit(store.Spec{ID: "tiered", Quota: quota, Shadow: seed%16 < 4})
		tiers = append(tiers, tier, store.NewLimit(store.Spec{ID: "tiered", Quota: quotas[0], Shadow: tier.Shadow, IsTemplate: true}).WithQuota(quota))
	}
	ops := []store.Op{store.Take, store.Take, store.Take, store.Take, store.Take, store.Check, store.Refund, store.Refund, store.Move, store.Charge, store.Raise, store.Reset}
	pause := 2e5
	if kind == meter.Permits {
		ops = ops[:9]
	} else if kind != meter.TokenBucket {
		pause = 2e6
	}
	var taken []store.BucketRequest
	for n := range 400 {
		time.Sleep(time.Duration(1+random.ExpFloat64()*float64(random.IntN(3))*pause) * time.Microsecond)
		if random.IntN(25) == 0 {
			reloaded = reloaded.Replace(store.Spec{ID: "reloaded", Quota: quotas[random.IntN(3)]})
			continue
		}
		op, r := ops[random.IntN(len(ops))], &request{}
		limits := []*store.Limit{reloaded, tiers[random.IntN(len(tiers))], tokens}
		var requests []store.BucketRequest
		for range 1 + random.IntN(3) {
			c := store.BucketRequest{Limit: limits[random.IntN(3)], Key: store.Key{Number: uint64(random.IntN(2))}, Cost: float64(1 + random.IntN(12))}
			c.MaxWait, c.TakenAt = time.Duration(random.IntN(2))*1234567*time.Microsecond, time.Now().UnixNano()-int64(random.IntN(2))*int64(20*time.Second)
			if c.Need = c.Cost * float64(1+random.IntN(8)/7*9); c.Limit.Kind == meter.Permits {
				c.Need, c.Cost, c.MaxWait, c.PermitID = 1, 1, 0, int64(4*n+len(requests)+1)
			}
			if !slices.ContainsFunc(requests, func(other store.BucketRequest) bool { return other.Hash() == c.Hash() }) {
				requests = append(requests, c)
			}
		}
		if op == store.Refund && len(taken) == 0 {
			continue
		} else if i := max(len(taken)-1-random.IntN(6), 0); op == store.Refund {
			requests = []store.BucketRequest{taken[i]}
			taken = slices.Delete(taken, i, i+1)
		}
		for _, c := range requests {
			r.operations = append(r.operations, operation{kind: kindOf(op, &c), name: nameOf(&c)})
			added := &r.operations[len(r.operations)-1]
			added.takenAt, added.permitID = c.TakenAt, c.PermitID
		}
		sc := &script{requests: []*request{r}, operationCount: len(requests)}
		granted, _ := oracle.Apply(context.Background(), op, requests)
		for i, c := range requests {
			if c.Limit.Kind == meter.Permits {
				c.PermitID = r.operations[i].permitID
			}
			if granted && op == store.Take && !c.Refused {
				taken = append(taken, c)
			}
		}
		steps = append(steps, trialStep{time.Now(), requests, granted, sc, encoder.arguments(sc)})
	}
	return steps
}

func TestTheScriptAndTheMemoryStoreAgree(t *testing.T) {
	for _, program := range redistest.Programs(t) {
		server := redistest.Start(t, program)
		// The script's clock is read from a key, and is ahead so that nothing expires. Nor does a permit expire.
		digest := server.Do("script", "load", strings.NewReplacer("call('TIME')", "{0, call('GET', 'now')}", "call('ZREMRANGEBYSCORE',", "type(").Replace(takeSource))
		start := time.Now().Add(2 * time.Hour).Truncate(time.Hour).Add(10 * time.Minute) // an hour ends in Nepal five minutes later
		for seed := range uint64(32) {
			var steps []trialStep
			synctest.Test(t, func(*testing.T) {
				time.Sleep(time.Until(start))
				steps = playInMemory(seed, meter.Kind(seed%4))
			})
			pipeline := server.Admin.Pipeline()
			for _, step := range steps {
				step.arguments[1] = digest
				step.script.cmd = redis.NewStringCmd(t.Context(), step.arguments...)
				pipeline.Set(t.Context(), "now", step.at.UnixMicro(), 0)
				RequireNoError(t, pipeline.Process(t.Context(), step.script.cmd))
			}
			_, err := pipeline.Exec(t.Context())
			RequireNoError(t, err)
			for n, step := range steps {
				RequireNoError(t, step.script.readReply())
				step.compare(t, fmt.Sprintf("%s, seed %d, step %d", program, seed, n))
			}
		}
	}
}

func TestACalendarGoesByRedissClock(t *testing.T) {
	shared, err := New(redistest.Start(t, "").Admin, Config{Namespace: "test", Timeout: time.Minute})
	RequireNoError(t, err)
	defer shared.Close()
	limit := store.NewLimit(store.Spec{ID: "calendar", Quota: trialQuotas(meter.CalendarWindow)[0]})
	for _, ahead := range []time.Duration{time.Minute, -time.Minute, 49 * time.Hour, -49 * time.Hour} {
		shared.backend.nodeFor(bucketName{}).skew.Store(int64(ahead)) // as if our clock were that far off
		requests := []store.BucketRequest{{Limit: limit, Cost: 1}}
		_, err := shared.backend.Apply(t.Context(), store.Take, requests)
		RequireNoError(t, err)
		decided := time.Unix(0, requests[0].TakenAt)
		Equal(t, "fallback", requests[0].Fallback, false)
		Equal(t, "the window ends", decided.Add(requests[0].FullIn), decided.Truncate(time.Minute).Add(time.Minute))
	}
}

func (step trialStep) compare(t *testing.T, where string) {
	r := step.script.requests[0]
	for i, expected := range step.expected {
		got := r.operations[i]
		if r.granted() != step.granted || got.result.Refused != expected.Refused || (got.result.Wait-expected.Wait).Abs() > time.Millisecond ||
			math.Abs(got.result.Balance-expected.Balance) > 1e-3 || step.granted && got.op != store.Refund && got.result.FullIn != expected.FullIn {
			t.Fatalf("%s, operation %d, bucket request %d of %d on %s: Redis says %+v, and memory %+v", where, got.op, i, len(step.expected), expected.Limit.Spec.ID, got.result, expected.Result)
		}
	}
}
