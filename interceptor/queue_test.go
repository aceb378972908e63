package interceptor_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// crowd makes calls that may wait, and notes when each handler starts.
type crowd struct {
	limiter *Limiter
	began   time.Time
	calls   sync.WaitGroup

	mu     sync.Mutex
	starts []time.Duration
	errors map[codes.Code]int
}

func newCrowd(l *Limiter) *crowd {
	return &crowd{limiter: l, began: time.Now(), errors: map[codes.Code]int{}}
}

// send makes n calls, in order. It needs a fake clock.
func (c *crowd) send(ctx context.Context, method string, n int) {
	for range n {
		c.calls.Go(func() {
			err := c.limiter.Call(ctx, method)
			c.mu.Lock()
			defer c.mu.Unlock()
			if c.errors[status.Code(err)]++; err == nil {
				c.starts = append(c.starts, time.Since(c.began).Round(time.Microsecond))
			}
		})
		synctest.Wait()
	}
}

// ended returns how many calls have ended with a code by now.
func (c *crowd) ended(code codes.Code) int {
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.errors[code]
}

func TestCancellationsLetNoMoreThanTheBurstThrough(t *testing.T) {
	for name, raised := range map[string]string{"at the same rate": "100/s", "after the rate is raised": "1000/s"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const policy = "{server: {limits: {rate: %s, burst: 100, key: global}}, methods: {test.v1.Echo/Other: {limits: {rate: 1/m, max_wait: 2h}}}}"
				l := NewLimiter(t, config{}, fmt.Sprintf(policy, "100/s"))
				Equal(t, "the first", l.Passes(alice, Other, 1), 1)
				time.Sleep(time.Second)
				c := newCrowd(l)
				early, cancelEarly := context.WithCancel(alice)
				late, cancelLate := context.WithCancel(alice)
				c.send(early, Other, 50)
				c.send(late, Other, 50)
				cancelEarly()
				l.Reload(fmt.Sprintf(policy, raised))
				time.Sleep(500 * time.Millisecond)
				passed := l.Passes(bob, Unary, 200)
				cancelLate()
				Equal(t, "cancelled", c.ended(codes.Canceled), 100)
				Equal(t, "passed at one instant", passed+l.Passes(bob, Unary, 200), 100)
			})
		})
	}
}

func TestLoweringAndRestoringARateKeepsTheBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = "{rate: %d/s, burst: 10, max_wait: 5s}"
		l := NewLimiter(t, config{}, ServerLimits(fmt.Sprintf(limit, 100)))
		c := newCrowd(l)
		c.send(alice, Unary, 510)
		l.Reload(ServerLimits(fmt.Sprintf(limit, 10)))
		Equal(t, "refused at once, as they can no longer start in time", c.ended(codes.ResourceExhausted), 450)
		time.Sleep(time.Second)
		l.Reload(ServerLimits(fmt.Sprintf(limit, 100)))
		time.Sleep(401 * time.Millisecond)
		Equal(t, "started", c.ended(codes.OK), 10+10+40)
	})
}

func TestAReloadThatChangesNothingFailsNoWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := ServerLimits("{rate: 300/s, burst: 1, max_wait: 1s}")
		c := newCrowd(NewLimiter(t, config{}, policy))
		c.send(alice, Unary, 301)
		for range 100 {
			c.limiter.Reload(policy)
			time.Sleep(10100 * time.Microsecond)
		}
		Equal(t, "started", c.ended(codes.OK), 301)
	})
}

func TestAWaiterMovesUpWhenOthersLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		echo := &Echo{}
		client := serve(t, "{rate: 1MiB/s, unit: BYTES}", echo)
		upload := func(ctx context.Context, size int) {
			stream, err := client.ClientStream(ctx)
			RequireNoError(t, err)
			go stream.Send(&message{Data: make([]byte, size)}) //nolint:errcheck // The server counts them.
			synctest.Wait()
		}
		ctx, cancel := context.WithCancel(t.Context())
		for range 100 {
			upload(ctx, 1000<<10)
		}
		upload(t.Context(), 100)
		Equal(t, "received at once", echo.Messages.Load(), 1)
		cancel()
		time.Sleep(2 * time.Second)
		Equal(t, "received", echo.Messages.Load(), 2)
	})
}

func TestResetWakesAWaitingStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, echo := Build(t, config{}, ServerLimits("{rate: 1/h, unit: MESSAGES}")), &Echo{}
		stream, err := testv1.NewEchoClient(Connect(t, NewServer(echo, limiter.ServerOptions()...))).ClientStream(t.Context())
		RequireNoError(t, err)
		for range 3 {
			RequireNoError(t, stream.Send(&message{}))
		}
		time.Sleep(1500 * time.Millisecond)
		RequireNoError(t, limiter.Reset(t.Context(), "server", "ip:unknown"))
		synctest.Wait()
		Equal(t, "received", echo.Messages.Load(), 2)
	})
}

func TestAResetByAnotherLimiterReachesAWaiterWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared, policy := newRegistry(t, registry.Config{}), ServerLimits("{rate: 1/h, max_wait: 2h}")
		c := newCrowd(NewLimiter(t, config{Store: shared}, policy))
		c.send(alice, Unary, 2)
		RequireNoError(t, Build(t, config{Store: shared}, policy).Reset(t.Context(), "server", "ip:192.0.2.7"))
		time.Sleep(time.Second)
		Equal(t, "started", c.ended(codes.OK), 2)
	})
}

func TestARefusedCallNeverHoldsAPermit(t *testing.T) {
	for name, other := range map[string]string{"by its rate": "rate: 1/h", "by another concurrency limit": "max_in_flight: 0"} {
		t.Run(name, func(t *testing.T) {
			l := NewLimiter(t, config{}, "{"+ServerLimits("{name: concurrency, max_in_flight: 1, key: global}")+", methods: {test.v1.Echo/Other: {limits: {"+other+"}}}}")
			l.Passes(bob, Other, 1)
			ctx, stop := context.WithCancel(t.Context())
			var flood sync.WaitGroup
			flood.Go(func() {
				for ctx.Err() == nil {
					l.Passes(bob, Other, 10)
				}
			})
			l.Expect(alice, 30_000, 30_000)
			stop()
			flood.Wait()
		})
	}
}

func TestAWaiterHoldsNoPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: concurrency, max_in_flight: 1, key: global}, {name: pace, rate: 1/s, max_wait: 5s}"))
		c := newCrowd(l)
		c.send(alice, Unary, 4)
		l.Expect(bob, 1, 1)
		c.calls.Wait()
		Equal(t, "starts", fmt.Sprint(c.starts), "[0s 1s 2s 3s]")
	})
}

func TestAWaiterIsGivenItsOwnTier(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const plain, tiered = "{rate: 1/h, max_wait: 2h}", "{rate: 1/h, max_wait: 2h, tiers: {pro: {rate: 1/s}}}"
		withPlans := config{Tier: func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, "plan"), "")
		}}
		other, l := NewLimiter(t, withPlans, ServerLimits(tiered)), NewLimiter(t, withPlans, ServerLimits(plain))
		free, pro := newCrowd(l), newCrowd(l)
		l.Expect(alice, 1, 1)
		for i := range 20 { // so that any state which is used again has had a tier
			newCrowd(other).send(From(fmt.Sprint("10.0.0.", i), "plan", "pro"), Unary, 1)
		}
		free.send(alice, Unary, 1)
		pro.send(From("192.0.2.9", "plan", "pro"), Unary, 2)
		l.Reload(ServerLimits(tiered))
		free.calls.Wait()
		pro.calls.Wait()
		Equal(t, "starts", fmt.Sprint(free.starts, pro.starts), "[1h0m0s] [0s 1s]")
	})
}

func TestShadowFreesALimitsWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCrowd(NewLimiter(t, config{}, ServerLimits("{rate: 1/m, max_wait: 1h}")))
		c.send(alice, Unary, 10)
		c.limiter.Reload(ServerLimits("{rate: 1/m, max_wait: 1h, shadow: true}"))
		Equal(t, "started", c.ended(codes.OK), 10)
	})
}

func TestACheapCallDoesNotOvertakeACostlyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, "{"+ServerLimits("{rate: 10/s, max_wait: 5s}")+", methods: {test.v1.Echo/Other: {cost: 10}}}")
		costly, cheap := newCrowd(l), newCrowd(l)
		costly.send(alice, Other, 2)
		time.Sleep(500 * time.Millisecond)
		cheap.send(alice, Unary, 2)
		cheap.calls.Wait()
		costly.calls.Wait()
		Equal(t, "starts", fmt.Sprint(costly.starts, cheap.starts), "[0s 1s] [1.1s 1.2s]")
	})
}

func TestAClientsOwnLimitKeepsItFromFillingAGlobalQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: each, rate: 5/m}, {name: all, rate: 10/s, burst: 1, key: global, max_wait: 2s}"))
		flood, polite := newCrowd(l), newCrowd(l)
		flood.send(alice, Unary, 100)
		Equal(t, "refused at once", flood.ended(codes.ResourceExhausted), 95)
		polite.send(bob, Unary, 1)
		polite.calls.Wait()
		Equal(t, "starts", fmt.Sprint(polite.starts), "[500ms]")
	})
}

func TestAWaiterIsNotRefusedByAnotherLimitAtTheLastMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := NewLimiter(t, config{}, ServerLimits("{name: each, rate: 1/s, max_wait: 2s}, {name: all, rate: 10/s, burst: 1, key: global}"))
		c := newCrowd(l)
		c.send(alice, Unary, 1)
		time.Sleep(100 * time.Millisecond)
		c.send(alice, Unary, 1)
		time.Sleep(850 * time.Millisecond)
		l.Expect(bob, 1, 1)
		c.calls.Wait()
		Equal(t, "starts", fmt.Sprint(c.starts), "[0s 1.05s]")
	})
}

func TestAQueueThatSharesItsBucketMeasuresHowSlowlyItMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// With its type hidden, the memory store stands for one that other processes use.
		shared := store.Wrap(struct{ store.Store }{store.Unwrap(newRegistry(t, registry.Config{}))})
		policy := ServerLimits("{rate: 100/s, burst: 5, key: global, max_wait: 1s}")
		var atOnce, late atomic.Int64
		var calls sync.WaitGroup
		replicas := []*Limiter{NewLimiter(t, config{Store: shared}, policy), NewLimiter(t, config{Store: shared}, policy)}
		for i := range 8000 {
			calls.Go(func() {
				switch start := time.Now(); {
				case replicas[i%2].Call(alice, Unary) == nil || i < 2000:
				case time.Since(start) == 0:
					atOnce.Add(1)
				default:
					late.Add(1)
				}
			})
			time.Sleep(2500 * time.Microsecond)
		}
		calls.Wait()
		if late.Load() > atOnce.Load()/8 {
			t.Errorf("%d calls were refused at once, and %d after waiting", atOnce.Load(), late.Load())
		}
	})
}
