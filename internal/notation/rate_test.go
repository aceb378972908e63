package notation_test

import (
	"fmt"
	"math"
	"testing"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/notation"
)

var rates = map[string]rate.Limit{
	"100/s": 100, "5/m": 5.0 / 60, "1000/10m": 1000.0 / 600, "2.5/s": 2.5, "10000/d": 10000.0 / 86400, "1MiB/s": 1 << 20,
	"Unlimited": rate.Inf, "0/s": 0, "5/min": 5.0 / 60, " 5  per\u00a0Minute ": 5.0 / 60, "10 req/sec": 10, "100rps": 100, "60 RPM": 1,
	"10k/s": 1e4, "1_000/s": 1000, "1 mb/s": 1e6, "1 every 2 hours": 1.0 / 7200, "3 a day": 3.0 / 86400, "9/1h30m": 9.0 / 5400,
	"1/500ms": 2, "1/month": 1.0 / (30 * 86400), "1e3/s": 1000, "10 messages/s": 10, "100r/s": 100, "512 bytes/s": 512,
}

func TestParseRate(t *testing.T) {
	for text, expected := range rates {
		got, err := notation.ParseRate(text)
		RequireNoError(t, err)
		Equal(t, text, got.PerSecond(), expected)
	}
	for text, expected := range map[string]string{
		"100": "no period", "1,000/s": "comma", "5/M": "minutes or months", "1Mb/s": "bits", "5m/s": "millions", "-1/s": "count and a period",
		"1/0s": "zero", "1/fortnight": "length of time", "": "count and a period", "1e999/s": "range", "NaN/s": "count", "1/-5s": "length of time",
	} {
		_, err := notation.ParseRate(text)
		RequireErrorContains(t, err, expected)
	}
}

func FuzzRate(f *testing.F) {
	for text := range rates {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := notation.ParseRate(text)
		if err != nil {
			return
		}
		perSecond := parsed.PerSecond()
		if perSecond < 0 || perSecond > rate.Inf || math.IsNaN(float64(perSecond)) {
			t.Fatalf("%q is %v a second", text, perSecond)
		}
		usual := Policy(t, fmt.Sprintf("shared: [{rate: %q}]", text)).GetShared()[0].GetRate()
		again, err := notation.ParseRate(usual)
		RequireNoError(t, err)
		Equal(t, usual, again.PerSecond(), perSecond)
	})
}
