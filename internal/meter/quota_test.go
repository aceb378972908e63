package meter_test

import (
	"math"
	"testing"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
)

func TestQuotaNormalize(t *testing.T) {
	got, err := meter.Quota{Rate: 0.5}.Normalize()
	RequireNoError(t, err)
	Equal(t, "derived burst", got.Burst, 1)
	got, _ = meter.Quota{Rate: rate.Limit(math.Inf(1))}.Normalize()
	Equal(t, "infinity", got.Rate, rate.Inf)
	for quota, expected := range map[meter.Quota]string{
		{Burst: 5}:              "no rate",
		{Rate: -1}:              "not a positive",
		{Rate: 1, Burst: -1}:    "negative",
		{Rate: 1e-10, Burst: 1}: "100 years",
		{Rate: 1e18}:            "at most",
	} {
		_, err := quota.Normalize()
		RequireErrorContains(t, err, expected)
	}
}
