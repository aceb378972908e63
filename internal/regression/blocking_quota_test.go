package regression_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

func TestMessageRefusedUnderBlockingTier_BucketDoesNotRefillAtDefaultRate(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := "free"
		limiter := Build(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: bytes, rate: 1000/s, unit: BYTES, max_wait: 0s, tiers: {free: {rate: 1000/h}, suspended: {rate: 0/s}}}"))
		stream := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		RequireNoError(t, stream.Received(sizedMessage(1000)))
		tier = "suspended"
		if !isControl {
			Refusal(t, stream.Received(sizedMessage(1)))
		}
		stream.Done(nil)
		advanceClock(2 * time.Second)
		tier = "free"
		if _, err := limiter.Admit(alice, Unary, sizedMessage(1000)); err == nil {
			t.Error("2000 bytes were admitted in 2s under 1000/h and 0/s, expected a refusal")
		}
	})
}

func TestChargeUnderBlockingTier_BucketDoesNotRefillAtTierOfAdmission(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := "pro"
		limiter := Build(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: tokens, rate: 1000/h, unit: CUSTOM, tiers: {pro: {rate: 1000/s}, suspended: {rate: 0/s}}}"))
		stream := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		tier = ""
		RequireNoError(t, interceptor.Charge(stream.Context(), "tokens", 1000))
		tier = "suspended"
		if !isControl {
			RequireNoError(t, interceptor.Charge(stream.Context(), "tokens", 1))
		}
		stream.Done(nil)
		advanceClock(2 * time.Second)
		tier = ""
		if reserveAndCharge(limiter, 1000) == nil {
			t.Error("2000 tokens were granted in 2s under 1000/h and 0/s, expected a refusal")
		}
	})
}

func TestBlockingOverrideOverSlowOverride_BucketDoesNotRefillAtDefaultRate(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policyText := ServerLimits(`{name: calls, rate: 100/s, overrides: {"` + aliceLabel + `": {rate: 10/h}}}`)
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policyText)
		limiter.Expect(alice, 20, 10)
		if !isControl {
			limiter.Reload(policyText + formatOverride("calls", "rate: 0/s", 30*time.Second))
		}
		advanceClock(31 * time.Second)
		limiter.Expect(alice, 20, 0)
	})
}

func TestMessageRefusedUnderBlockingTier_PeekKeepsNumbersOfLastTier(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tier := "pro"
		limiter := Build(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: bytes, rate: 100/h, unit: BYTES, tiers: {pro: {rate: 100000/h}, suspended: {rate: 0/s}}}"))
		stream := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		defer stream.Done(nil)
		RequireNoError(t, stream.Received(sizedMessage(10)))
		tier = "suspended"
		Refusal(t, stream.Received(sizedMessage(1000)))
		balances, err := limiter.Peek(t.Context(), "bytes", aliceLabel)
		RequireNoError(t, err)
		Equal(t, "burst", balances[0].Burst, 100000)
	})
}

// In the control the limit's own quota has a bucket.
func TestMessageRefusedUnderBlockingTier_OwnQuotaHasNoBucket_BytesAreCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier, ownRate := "pro", "unlimited"
		if isControl {
			ownRate = "5000/h"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: bytes, unit: BYTES, rate: "+ownRate+", tiers: {pro: {rate: 1000/h}, suspended: {rate: 0/s}}}"))
		stream := requireGrant(alice, t, limiter.Server, Unary, nil)
		RequireNoError(t, stream.Received(sizedMessage(100)))
		tier = "suspended"
		Refusal(t, stream.Received(sizedMessage(600)))
		stream.Done(nil)
		Equal(t, "balance after 700 bytes were read", getBalance(t, limiter.Server, "bytes", aliceLabel), 300)
	})
}

// In the control the stream is admitted under the tier that it later uses.
func TestChargeUnderBlockingTier_StreamWasAdmittedAsUnlimited_IsCounted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		tier := ""
		if isControl {
			tier = "pro"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Tier: newTierFunction(&tier)},
			ServerLimits("{name: tokens, unit: CUSTOM, rate: unlimited, tiers: {pro: {rate: 1000/h}, suspended: {rate: 0/s}}}"))
		stream := requireGrant(alice, t, limiter.Server, Unary, nil)
		tier = "pro"
		RequireNoError(t, interceptor.Charge(stream.Context(), "tokens", 100))
		tier = "suspended"
		RequireNoError(t, interceptor.Charge(stream.Context(), "tokens", 600))
		stream.Done(nil)
		Equal(t, "balance after charges of 700", getBalance(t, limiter.Server, "tokens", aliceLabel), 300)
	})
}
