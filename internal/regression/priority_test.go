package regression_test

// A waiter keeps its priority as it moves from one queue to another.

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestWaiter_WaitsForRateAndThenPermit_KeepsPriority(t *testing.T) {
	for priority, expectedOrder := range map[string]string{
		"HIGH": "HIGH before after",
		"LOW":  "before after LOW",
	} {
		for _, isDistributed := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s/across_replicas: %t", priority, isDistributed), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					limiter := NewLimiter(t, interceptor.ServerConfig{}, fmt.Sprintf(`
server: {limits: [{name: permits, max_in_flight: 1, key: global, across_replicas: %t, max_wait: 1m}]}
methods: {%s: {priority: %s, limits: [{name: calls, rate: 1/s, max_wait: 1m}]}}`, isDistributed, Other, priority))
					holder, err := limiter.Admit(alice, Other, &message{}) // it has the only token and the only permit
					RequireNoError(t, err)

					var order []string // the one permit guards it
					var waiters sync.WaitGroup
					enqueue := func(name, method string) {
						waiters.Go(func() {
							Equal(t, "error of "+name, limiter.Handle(alice, method, &message{}, func(context.Context) {
								order = append(order, name)
								time.Sleep(time.Second)
							}), nil)
						})
						synctest.Wait()
					}
					enqueue("before", Unary)
					enqueue(priority, Other)
					enqueue("after", Unary)
					time.Sleep(5 * time.Second)
					holder.Done(nil)
					waiters.Wait()
					Equal(t, "order", strings.Join(order, " "), expectedOrder)
				})
			})
		}
	}
}
