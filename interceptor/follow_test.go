package interceptor_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// following returns a client with FollowServer, and the count of its attempts.
// Each attempt is delayed by up to jitter, as on a network.
func following(t *testing.T, server *grpc.Server, jitter time.Duration) (testv1.EchoClient, *atomic.Int64) {
	attempts := new(atomic.Int64)
	conn := Connect(t, server, grpc.WithUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
			random := rand.New(rand.NewPCG(1, uint64(attempts.Add(1))))
			time.Sleep(time.Duration(random.Float64() * float64(jitter)))
			return invoke(ctx, method, req, reply, cc, options...)
		}))
	return testv1.NewEchoClient(newClient(t, interceptor.ClientConfig{FollowServer: true}, "").Wrap(conn)), attempts
}

func limited(t *testing.T, policyText string, echo *Echo) *grpc.Server {
	return NewServer(echo, Build(t, config{}, policyText).ServerOptions()...)
}

func TestABatchToldNoRateFinishesAtTheServersLimit(t *testing.T) {
	for policyText, maxDuration := range map[string]time.Duration{
		ServerLimits("{rate: 100/s, burst: 10}"):                10100 * time.Millisecond,
		"server: {cost: 5, limits: [{rate: 500/s, burst: 50}]}": 10100 * time.Millisecond,
		ServerLimits("{rate: 100/s, burst: 1}"):                 15 * time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			echo, start := &Echo{}, time.Now()
			client, attempts := following(t, limited(t, policyText, echo), time.Millisecond)
			var workers sync.WaitGroup
			for range 50 {
				workers.Go(func() {
					for range 20 {
						Equal(t, "error", unary(t.Context(), client), nil)
					}
				})
			}
			workers.Wait()
			Equal(t, "handled", echo.Calls.Load(), 1000)
			if took := time.Since(start); took > maxDuration || attempts.Load() > 1120 {
				t.Errorf("under %s it took %v and %d attempts", policyText, took, attempts.Load())
			}
		})
	}
}

func TestABackoffIsForOneMethodAndOneMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := following(t, limited(t, ServerLimits("{rate: 5/5s, per_method: true}"), &Echo{}), 0)
		took := func(calls int) time.Duration {
			start := time.Now()
			for range calls {
				RequireNoError(t, unary(t.Context(), client))
			}
			return time.Since(start)
		}
		took(6)
		start := time.Now()
		for range 5 {
			_, err := client.Other(t.Context(), &message{})
			RequireNoError(t, err)
		}
		Equal(t, "another method took", time.Since(start), 0)
		time.Sleep(30 * time.Second)
		Equal(t, "paced calls took", took(5), 4*time.Second)
		time.Sleep(30 * time.Second)
		Equal(t, "later calls took", took(5), 0)
	})
}

func TestACallWhoseHandlerRanIsNeverRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The downstream method has the same name, so only the trailer tells them apart.
		downstream := serve(t, "{rate: 1/s}", &Echo{})
		RequireNoError(t, unary(t.Context(), downstream))
		echo := &Echo{OnUnary: func(ctx context.Context, _ *message) error { return unary(ctx, downstream) }}
		client, _ := following(t, NewServer(echo), 0)
		Refusal(t, unary(t.Context(), client))
		Equal(t, "handled", echo.Calls.Load(), 1)
	})
}

func TestRepeatsAreBounded(t *testing.T) {
	for limit, expected := range map[string]int64{"{max_in_flight: 1}": 4, "{rate: 1/h}": 1, "{rate: 0/s}": 1} {
		synctest.Test(t, func(t *testing.T) {
			client, attempts := following(t, limited(t, ServerLimits(limit), &Echo{}), 0)
			_, err := client.Bidi(t.Context())
			RequireNoError(t, err)
			synctest.Wait()
			Refusal(t, unary(t.Context(), client))
			Equal(t, "attempts under "+limit, attempts.Load(), expected)
		})
	}
}

func TestAnOversizedMessageIsNotThrottling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, attempts := following(t, NewServer(&Echo{}, grpc.MaxRecvMsgSize(1024)), 0)
		start := time.Now()
		_, err := client.Unary(t.Context(), sized(2048))
		_, refused := interceptor.AsRefusal(err)
		Equal(t, "code", status.Code(err), codes.ResourceExhausted)
		Equal(t, "is a refusal", refused, false)
		Equal(t, "attempts", attempts.Load(), 1)
		for range 10 {
			RequireNoError(t, unary(t.Context(), client))
		}
		Equal(t, "took", time.Since(start), 0)
	})
}

func TestAnyServersRetryInfoPauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		busy, err := status.New(codes.Unavailable, "busy").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)})
		RequireNoError(t, err)
		client, attempts := following(t, NewServer(&Echo{OnUnary: func(context.Context, *message) error { return busy.Err() }}), 0)
		start := time.Now()
		Equal(t, "code", status.Code(unary(t.Context(), client)), codes.Unavailable)
		hurried, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		Equal(t, "code", status.Code(unary(hurried, client)), codes.DeadlineExceeded)
		Equal(t, "failing took", time.Since(start), 0)
		Equal(t, "code", status.Code(unary(t.Context(), client)), codes.Unavailable)
		Equal(t, "took", time.Since(start), 3*time.Second)
		Equal(t, "attempts", attempts.Load(), 2)
	})
}

func TestARefusedStreamSetsTheBackoffRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := following(t, limited(t, ServerLimits("{rate: 2/s}"), &Echo{}), 0)
		refused := 0
		for range 20 {
			if drain(client.Bidi(t.Context())) != nil {
				refused++
			}
		}
		Equal(t, "refused", refused, 1)
	})
}

func TestAFollowerNoticesARaisedLimitWithinAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, config{}, ServerLimits("{name: daily, rate: 2/d}"))
		client, attempts := following(t, NewServer(&Echo{}, limiter.ServerOptions()...), 0)
		for range 3 {
			_ = unary(t.Context(), client)
		}
		hurried, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		Equal(t, "limit", Refusal(t, unary(t.Context(), client)).Limit, "daily")
		Equal(t, "with a deadline", Refusal(t, unary(hurried, client)).Limit, "daily")
		Equal(t, "for a stream", Refusal(t, drain(client.Bidi(t.Context()))).Limit, "daily")
		Equal(t, "attempts", attempts.Load(), 3)

		longTimeoutCtx, cancel := context.WithTimeout(t.Context(), 48*time.Hour)
		defer cancel()
		time.AfterFunc(10*time.Minute+time.Second, func() { RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{name: daily, rate: 100/s}")))) })
		start := time.Now()
		RequireNoError(t, unary(longTimeoutCtx, client))
		for range 50 {
			RequireNoError(t, unary(t.Context(), client))
		}
		Equal(t, "took", time.Since(start), 11*time.Minute)
	})
}

func TestOneCostlyCallDoesNotSlowTheCheapOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cost := func(_ context.Context, _ string, req any) int { return max(len(req.(*message).GetData()), 1) }
		client, _ := following(t, NewServer(&Echo{}, Build(t, config{Cost: cost}, ServerLimits("{rate: 100/s}")).ServerOptions()...), 0)
		call := func(cost int) error {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			_, err := client.Unary(ctx, &message{Data: make([]byte, cost)})
			return err
		}
		RequireNoError(t, call(50))
		Refusal(t, call(100))
		var failed atomic.Int64
		var calls sync.WaitGroup
		for range 2500 {
			calls.Go(func() {
				if call(1) != nil {
					failed.Add(1)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		calls.Wait()
		Equal(t, "more than a second's calls failed", failed.Load() > 50, false)
	})
}

func TestAPushbackOfZeroStillSpacesTheRepeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refusal, err := status.New(codes.ResourceExhausted, "no").WithDetails(&errdetails.ErrorInfo{
			Domain: "grpclimit", Reason: "RATE_LIMIT_EXCEEDED", Metadata: map[string]string{"method": Unary, "rate": "10/s", "cost": "1"},
		})
		RequireNoError(t, err)
		client, attempts := following(t, NewServer(&Echo{OnUnary: func(ctx context.Context, _ *message) error {
			RequireNoError(t, grpc.SetTrailer(ctx, metadata.Pairs(pushback, "0")))
			return refusal.Err()
		}}), 0)
		start := time.Now()
		for range 3 {
			Refusal(t, unary(t.Context(), client))
		}
		Equal(t, "within the rate", float64(attempts.Load()) <= 1+10*time.Since(start).Seconds(), true)
	})
}

func TestAServersPauseHoldsTheCallsThatWaitForTheClientsOwnLimits(t *testing.T) {
	for _, limit := range []string{"{max_in_flight: 1}", "{rate: 100/s}"} {
		synctest.Test(t, func(t *testing.T) {
			var arrived atomic.Int64
			limiter := Build(t, config{}, ServerLimits("{rate: 1/10s}")).Unary()
			client := testv1.NewEchoClient(newClient(t, interceptor.ClientConfig{FollowServer: true}, ServerLimits(limit)).Wrap(Connect(t, NewServer(&Echo{},
				grpc.UnaryInterceptor(func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
					arrived.Add(1)
					time.Sleep(5 * time.Millisecond)
					return limiter(ctx, req, info, handler)
				})))))
			var calls sync.WaitGroup
			for range 50 {
				calls.Go(func() { _ = unary(t.Context(), client) })
			}
			time.Sleep(9 * time.Second)
			Equal(t, limit+": sent before the pause ends", arrived.Load(), 2)
			calls.Wait()
		})
	}
}

// slowToRead gives other calls the time to overtake a refusal that is being read.
type slowToRead struct{ error }

func (e slowToRead) GRPCStatus() *status.Status {
	time.Sleep(time.Millisecond)
	return status.Convert(e.error)
}

type slowConn struct{ grpc.ClientConnInterface }

func (c slowConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	if err := c.ClientConnInterface.Invoke(ctx, method, req, reply, opts...); err != nil {
		return slowToRead{err}
	}
	return nil
}

func (c slowConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.ClientConnInterface.NewStream(ctx, desc, method, opts...)
	return slowStream{stream}, err
}

type slowStream struct{ grpc.ClientStream }

func (s slowStream) Trailer() metadata.MD {
	time.Sleep(time.Millisecond)
	return s.ClientStream.Trailer()
}

func TestARefusedCallKeepsItsPermitUntilThePauseIsKnown(t *testing.T) {
	forEachShape(t, func(t *testing.T, call shape) {
		events := &Events{}
		server := Build(t, config{Observers: []interceptor.Observer{events}}, ServerLimits("{rate: 1/10s}"))
		pacer := newClient(t, interceptor.ClientConfig{FollowServer: true}, ServerLimits("{max_in_flight: 1}"))
		client := testv1.NewEchoClient(pacer.Wrap(slowConn{Connect(t, NewServer(&Echo{}, server.ServerOptions()...))}))
		var calls sync.WaitGroup
		for range 5 {
			calls.Go(func() { _ = call(t.Context(), client) })
		}
		time.Sleep(9 * time.Second)
		Equal(t, "refused before the pause ends", len(events.With(interceptor.Refused)), 1)
		calls.Wait()
	})
}
