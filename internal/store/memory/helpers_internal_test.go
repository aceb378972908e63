package memory

// The tests in this package cannot import grpctest, which imports it.

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// negligibleRate refills less than [roundTokens] shows in the time that a test takes.
const negligibleRate = 1e-8

func assertEqual[T comparable](t *testing.T, what string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Errorf("%s: got %+v, expected %+v", what, got, expected)
	}
}

// runWithStore runs test on a fake clock. Up to 255 maxKeys, all keys are in shard 0. The TTL is a minute.
func runWithStore(t *testing.T, maxKeys int, test func(*testing.T, *Store)) {
	synctest.Test(t, func(t *testing.T) {
		m := New(Config{MaxKeys: maxKeys})
		defer m.Close()
		test(t, m)
	})
}

// advanceClock also waits for a sweep that is due at the new time.
func advanceClock(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func newSpec(perSecond rate.Limit, burst int) store.Spec {
	return store.Spec{ID: "a", Quota: meter.Quota{Rate: perSecond, Burst: burst}}
}

func newLimit(perSecond rate.Limit, burst int) *store.Limit {
	return store.NewLimit(newSpec(perSecond, burst))
}

// newLimitFrom returns a limit with a burst of 10 and a negligible rate, and the other fields of spec.
func newLimitFrom(spec store.Spec) *store.Limit {
	spec.Quota = meter.Quota{Rate: negligibleRate, Burst: 10}
	return store.NewLimit(spec)
}

func newSlidingSpec(period time.Duration) store.Spec {
	return store.Spec{ID: "sliding", Quota: meter.Quota{Kind: meter.SlidingWindow, Rate: rate.Limit(10 / period.Seconds()), Burst: 10, Period: period}}
}

func newRequest(limit *store.Limit, key uint64, cost float64) store.BucketRequest {
	return store.BucketRequest{Limit: limit, Key: store.Key{Number: key}, Need: cost, Cost: cost}
}

// applyRequest returns the request with its result.
func applyRequest(m *Store, op store.Op, request store.BucketRequest) store.BucketRequest {
	requests := []store.BucketRequest{request}
	_, _ = m.Apply(context.Background(), op, requests) // it never fails
	return requests[0]
}

// applyForBalance returns the rounded balance after op.
func applyForBalance(m *Store, op store.Op, request store.BucketRequest) float64 {
	return roundTokens(applyRequest(m, op, request).Balance)
}

func chargeKey(m *Store, limit *store.Limit, key uint64, cost float64) float64 {
	return applyForBalance(m, store.Charge, newRequest(limit, key, cost))
}

func checkBalance(m *Store, limit *store.Limit, key uint64) float64 {
	return applyForBalance(m, store.Check, newRequest(limit, key, 0))
}

func roundTokens(tokens float64) float64 { return math.Round(tokens*1000) / 1000 }

// findSlot returns a nil table unless the key has a bucket of its own.
func findSlot(m *Store, limit *store.Limit, key uint64) (*table, int) {
	shardIndex, name := m.locate(limit, limit.Hash(store.Key{Number: key}))
	s := &m.shards[shardIndex]
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.find(name)
}

func hasOwnBucket(m *Store, limit *store.Limit, key uint64) bool {
	t, _ := findSlot(m, limit, key)
	return t != nil
}
