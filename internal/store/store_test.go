package store_test

import (
	"fmt"
	"testing"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

func TestOp_EachOperation_HasExpectedProperties(t *testing.T) {
	type properties struct {
		refuses, spends, isAdministrative bool
		bucketOp                          store.Op
	}
	for op, expected := range map[store.Op]properties{
		store.Take:    {true, true, false, store.Take},
		store.Check:   {true, false, false, store.Check},
		store.Charge:  {false, true, false, store.Charge},
		store.Refund:  {false, false, false, store.Refund},
		store.Reset:   {false, false, true, store.Reset},
		store.Peek:    {false, false, true, store.Peek},
		store.Move:    {false, false, true, store.Move},
		store.Set:     {false, false, false, store.Set},
		store.Raise:   {false, false, false, store.Raise},
		store.Reserve: {true, true, false, store.Take},
		store.Commit:  {false, false, false, store.Commit},
		store.Cancel:  {false, false, false, store.Refund},
	} {
		Equal(t, fmt.Sprint("operation ", op), properties{op.Refuses(), op.Spends(), op.IsAdministrative(), op.BucketOp()}, expected)
	}
}

func TestRecordReservations_EachOperation_CountsOutstandingTokens(t *testing.T) {
	var reservations store.Reservations
	limit := newLimit(1, 1)
	for i, step := range []struct {
		op             store.Op
		isRefused      bool
		cost, expected float64
	}{
		{store.Reserve, false, 5, 5}, {store.Reserve, false, 4, 9}, {store.Reserve, true, 4, 9},
		{store.Take, false, 1, 9}, {store.Refund, false, 1, 9},
		{store.Commit, false, 2, 7}, {store.Cancel, false, 3, 4}, {store.Cancel, false, 10, 0}, {store.Reserve, false, 1, 1},
	} {
		requests := make([]store.BucketRequest, 200) // more buckets than shards
		for key := range requests {
			requests[key] = store.BucketRequest{Limit: limit, Key: store.Key{Number: uint64(key)}, Cost: step.cost * float64(key), Refused: step.isRefused}
		}
		reservations.RecordReservations(step.op, requests)
		for key := range requests {
			if got, expected := reservations.Reserved(requests[key].Hash()), step.expected*float64(key); got != expected {
				t.Fatalf("step %d, key %d: got %v reserved, expected %v", i, key, got, expected)
			}
		}
	}
}

func TestWithQuota_Template_ChangesOnlyQuota(t *testing.T) {
	spec := store.Spec{ID: "a", Variant: "dynamic", Quota: meter.Quota{Rate: 1, Burst: 1}, Shadow: true, IsTemplate: true, MinTTL: time.Hour}
	template := store.NewLimit(spec)
	spec.Quota = meter.Quota{Rate: 2, Burst: 7}
	dynamic := template.WithQuota(spec.Quota)
	Equal(t, "Spec", dynamic.Spec, spec)
	Equal(t, "Bucket", dynamic.Bucket, meter.NewBucket(spec.Quota))
	Equal(t, "Template", dynamic.Template, template)
	Equal(t, "Shadow", dynamic.Shadow, true)
	Equal(t, "Salt", dynamic.Salt, template.Salt)
	Equal(t, "VariantSalt", dynamic.VariantSalt, template.VariantSalt)
}

func TestHash_LimitsAndKeys_DependsOnIDSpaceAndNumber(t *testing.T) {
	limit, tier, other := store.NewLimit(store.Spec{ID: "a"}), store.NewLimit(store.Spec{ID: "a", Variant: "tier pro"}), store.NewLimit(store.Spec{ID: "b"})
	key := store.Key{Space: 1, Number: 2}
	Equal(t, "hash under a tier", tier.Hash(key), limit.Hash(key))
	hashes := map[uint64]bool{limit.Hash(key): true, other.Hash(key): true, limit.Hash(store.Key{Space: 2, Number: 2}): true, limit.Hash(store.Key{Space: 1, Number: 1}): true}
	Equal(t, "distinct hashes", len(hashes), 4)
	Equal(t, "distinct variant salts", len(map[uint64]bool{limit.VariantSalt: true, tier.VariantSalt: true, other.VariantSalt: true}), 3)
}

func TestDigest_TextKey_IdentifiesSameBucket(t *testing.T) {
	key, digest := store.Key{Space: 3, Number: store.HashText("acme"), Text: "acme"}, store.DigestOf("acme")
	Equal(t, "local key", digest.Key(3), key.Anonymous())
	withText, withDigest := store.BucketRequest{Key: key}, store.BucketRequest{Key: digest.Key(3), Digest: &digest}
	Equal(t, "shared digest", withDigest.SharedDigest(), withText.SharedDigest())
	first, second := store.BucketRequest{Key: store.Key{Number: 1}}, store.BucketRequest{Key: store.Key{Number: 2}}
	Equal(t, "two numbers share a digest", first.SharedDigest() == second.SharedDigest(), false)
}

func TestFindPresentLimit_AfterReplacement_PrefersOverrideThenBase(t *testing.T) {
	taken, override, base := newLimit(1, 1), newLimit(1, 2), newLimit(1, 3)
	for _, limit := range []*store.Limit{taken, override, base} {
		limit.Replace(newSpec(1, 10*limit.Burst))
	}
	for expected, request := range map[int]store.BucketRequest{
		10: {Limit: taken, Override: new(store.OverridePeriod)},
		20: {Limit: taken, Override: &store.OverridePeriod{Limit: override}, BaseLimit: base},
		30: {Limit: taken, Override: new(store.OverridePeriod), BaseLimit: base},
	} {
		Equal(t, "burst", request.FindPresentLimit().Burst, expected)
	}
	Equal(t, "burst without an override", (&store.BucketRequest{Limit: taken, BaseLimit: base}).FindPresentLimit().Burst, 10)
}

func TestForecast_RequestWithResult_UsesEveryField(t *testing.T) {
	request := store.BucketRequest{Limit: newLimit(1, 5), Balance: 2, FullIn: time.Second, Carryover: meter.Carryover{Tokens: 3, Until: 4}}
	Equal(t, "forecast", request.Forecast(), meter.NewForecast(request.Limit.Quota, 2, time.Second, request.Carryover))
}

func TestBypassString_EachReason_ReturnsMetricLabel(t *testing.T) {
	Equal(t, "labels", fmt.Sprint(store.Outage, store.TimedOut, store.Failed, store.Backlog, store.Remembered, store.Leased), "outage timeout error backlog remembered lease")
}
