package interceptor_test

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

func readmitted(t *testing.T, grant *interceptor.Grant, method string) {
	t.Helper()
	again, err := grant.Readmit(alice, method, &testv1.Message{})
	RequireNoError(t, err)
	again.Done(nil)
}

func TestReadmitGivesBackOnlyWhatWasTaken(t *testing.T) {
	const free = "\nmethods: {test.v1.Echo/Other: {exempt: true}}"
	for name, c := range map[string]struct {
		limit     string
		earlier   int
		meanwhile func(*Limiter)
		left      int
	}{
		"as a rule":      {limit: "rate: 5/100d", earlier: 2, left: 3},
		"a shadow limit": {limit: "rate: 5/100d, shadow: true", earlier: 5},
		"a later window": {limit: "rate: 5/m, window: CALENDAR", earlier: 1, meanwhile: func(l *Limiter) {
			time.Sleep(time.Minute)
			l.Expect(alice, 5, 5)
		}},
		"a higher cost": {limit: "rate: 5/100d", earlier: 4, left: 1, meanwhile: func(l *Limiter) { l.Reload("server: {cost: 5, limits: {name: a, rate: 5/100d}}" + free) }},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{}, ServerLimits("{name: a, "+c.limit+"}")+free)
			l.Passes(alice, Unary, c.earlier)
			grant := admitted(alice, t, l, Unary, &testv1.Message{})
			if c.meanwhile != nil {
				c.meanwhile(l)
			}
			readmitted(t, grant, Other)
			Equal(t, name, leftOf(t, l, "a"), c.left)
		})
	}
}

func TestReadmitGivesBackABodyThatWasReadInALaterWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: a, rate: 1000/m, unit: BYTES, window: CALENDAR}"))
		grant := admitted(alice, t, l, Unary, &testv1.Message{Text: "x"})
		time.Sleep(time.Minute)
		RequireNoError(t, grant.ReceivedBytes(600))
		readmitted(t, grant, Unary)
		Equal(t, "left", leftOf(t, l, "a"), 1000)
	})
}

func TestReadmitKeepsACallsTurn(t *testing.T) {
	for _, limit := range []string{"rate: 1/s", "max_in_flight: 1", "max_in_flight: 1, across_replicas: true", "max_in_flight: 1, adaptive: true"} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{}, ServerLimits("{max_wait: 20s, "+limit+"}"))
			var served atomic.Int64
			for range 10 {
				go func() {
					grant := admitted(alice, t, l, Unary, &testv1.Message{})
					defer grant.Done(nil)
					time.Sleep(time.Millisecond)
					since := time.Now()
					again, err := grant.Readmit(alice, Unary, &testv1.Message{})
					RequireNoError(t, err)
					defer again.Done(nil)
					Equal(t, limit+": its second wait", time.Since(since), 0)
					served.Add(1)
					time.Sleep(999 * time.Millisecond)
				}()
			}
			time.Sleep(4500 * time.Millisecond)
			Equal(t, limit+": served", served.Load(), 5)
			time.Sleep(time.Minute)
		})
	}
}
