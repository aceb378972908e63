package interceptor_test

import (
	"testing"
	"testing/synctest"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/loadtest"
)

func TestAFairRateServesLightClientsAndWastesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{rate: 200/s, key: global, fair: true}"))
		light, used := loadtest.Crowd{Rate: 200, Replicas: []*Limiter{l}}.Run(5*time.Second, 30*time.Second)
		if t.Logf("light clients got %.3f, and %.3f of the rate was used", light, used); light < 0.98 || used < 0.97 || used > 1.03 {
			t.Fail()
		}
	})
}

func TestLowCallsGoWithoutFirstUnderAFairRate(t *testing.T) {
	l := NewLimiter(t, config{}, ServerLimits("{rate: 100/h, burst: 100, key: global, fair: true}")+
		"\nmethods: {test.v1.Echo/Other: {priority: LOW}}")
	l.Passes(alice, Other, 100)
	Refusal(t, l.Call(alice, Other))
	l.Expect(alice, 5, 5)
}
