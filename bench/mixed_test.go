package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/statuspage"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

const (
	mixedLength                            = 3 * time.Minute
	mixedUsers, mixedReplicas, maxInFlight = 8, 2, 4
	userRate, globalRate, messageRate      = 50, 300, 40 // a second; each burst is the same or less
)

// The budgets are tight enough for the busiest users to meet them.
const inTenSeconds, tokensAMinute, tokensACall, acrossReplicas, sentRate = 60, 20_000, 70, 2, 30

func mixedPolicy(burst int) string {
	return fmt.Sprintf(`{server: {limits: [
		{name: user, rate: %d/s, burst: %d, max_wait: 50ms},
		{name: all, rate: %d/s, key: global, lease: 50ms},
		{name: open, max_in_flight: %d},
		{name: overload, adaptive: true}]},
	methods: {
		test.v1.Echo/Unary: {limits: {name: shared, rate: 150/s, key: global, fair: true}},
		test.v1.Echo/Bidi: {limits: [{name: messages, rate: %d/s, unit: MESSAGES}, {name: sent, rate: %d/s, unit: RESPONSE_MESSAGES}]},
		test.v1.Echo/Other: {limits: [
			{name: sliding, rate: 1/10s, window: SLIDING},
			{name: tokens, rate: %d/m, window: CALENDAR, unit: CUSTOM},
			{name: fleet, max_in_flight: %d, across_replicas: true, max_wait: 20ms}]}}}`,
		userRate, burst, globalRate, maxInFlight, messageRate, sentRate, tokensAMinute, acrossReplicas)
}

func mixedQuota(_ context.Context, limitName string) *grpclimitv1.Quota {
	return map[string]*grpclimitv1.Quota{"sliding": {Rate: fmt.Sprint(inTenSeconds, "/10s")}}[limitName]
}

// census is what the handlers saw of one user, counted apart from the limiter.
type census struct {
	calls, messages, sent, metered atomic.Int64
	running                        [mixedReplicas]atomic.Int64

	mu     sync.Mutex
	starts []time.Time       // of metered calls
	tokens map[time.Time]int // by minute
}

// meter is the handler of the method that has budgets.
func (c *census) meter(ctx context.Context, t *testing.T) error {
	Equal(t, "within max_in_flight across replicas", c.metered.Add(1) <= acrossReplicas, true)
	defer c.metered.Add(-1)
	c.mu.Lock()
	c.starts = append(c.starts, time.Now())
	c.mu.Unlock()
	minute := time.Now().Truncate(time.Minute)
	if err := interceptor.Reserve(ctx, "tokens", 100); err != nil {
		return err
	}
	if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
		return ctx.Err()
	}
	c.mu.Lock()
	if time.Since(minute) < time.Minute { // or else it may be of either
		c.tokens[minute] += tokensACall
	}
	c.mu.Unlock()
	return interceptor.Charge(ctx, "tokens", tokensACall)
}

// busiest allows a second for the time from a decision to its handler, as Redis may be frozen.
func (c *census) busiest() (calls, tokens int64) {
	for first, last := 0, 0; last < len(c.starts); last++ {
		for c.starts[last].Sub(c.starts[first]) > 9*time.Second {
			first++
		}
		calls = max(calls, int64(last-first+1))
	}
	for _, spent := range c.tokens {
		tokens = max(tokens, int64(spent))
	}
	return calls, tokens
}

func countingEcho(t *testing.T, users *[mixedUsers]census, replica int) *Echo {
	enter := func(ctx context.Context) (user *census, leave func()) {
		user = &users[metadata.ValueFromIncomingContext(ctx, "user")[0][0]-'0']
		user.calls.Add(1)
		Equal(t, "within max_in_flight", user.running[replica].Add(1) <= maxInFlight, true)
		return user, func() { user.running[replica].Add(-1) }
	}
	return &Echo{
		OnUnary: func(ctx context.Context, _ *testv1.Message) error {
			user, leave := enter(ctx)
			defer leave()
			if method, _ := grpc.Method(ctx); method == Other {
				return user.meter(ctx, t)
			}
			time.Sleep(time.Millisecond)
			return nil
		},
		OnBidi: func(stream testv1.Echo_BidiServer) error {
			user, leave := enter(stream.Context())
			defer leave()
			for _, err := stream.Recv(); err == nil; _, err = stream.Recv() {
				if user.messages.Add(1); stream.Send(&testv1.Message{}) == nil {
					user.sent.Add(1)
				}
			}
			return nil
		},
	}
}

// mixedCall makes a unary call or a stream, and may give up on it.
func mixedCall(ctx context.Context, client testv1.EchoClient, random *rand.Rand) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(time.Duration(random.IntN(200))*time.Millisecond, cancel).Stop()
	if shape := random.IntN(3); shape < 2 {
		call := []func(context.Context, *testv1.Message, ...grpc.CallOption) (*testv1.Message, error){client.Unary, client.Other}[shape]
		_, err := call(ctx, &testv1.Message{})
		return err
	}
	stream, err := client.Bidi(ctx)
	if err != nil {
		return err
	}
	for range 5 {
		_ = stream.Send(&testv1.Message{}) // Recv has the status
	}
	for _ = stream.CloseSend(); err == nil; {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func TestSoakMixed(t *testing.T) {
	soak(t)
	logging.Disable()
	goroutines, heap := runtime.NumGoroutine(), LiveHeap()
	t.Run("traffic", runMixed)
	WaitUntil(t, "the goroutines are gone", func() bool { return runtime.NumGoroutine() <= goroutines })
	t.Logf("goroutines %d → %d, heap %s → %s", goroutines, runtime.NumGoroutine(), megabytes(heap), megabytes(LiveHeap()))
	Equal(t, "the heap came back", LiveHeap()-heap < 2e6, true)
}

func runMixed(t *testing.T) {
	server := redistest.Start(t, "", "appendonly yes", "appendfsync no")
	var users [mixedUsers]census
	for i := range users {
		users[i].tokens = map[time.Time]int{}
	}
	var limiters []*interceptor.Server
	var clients []testv1.EchoClient
	for replica := range mixedReplicas {
		client := redis.NewClient(&redis.Options{Addr: server.Addr})
		defer client.Close()
		store, err := redisstore.New(client, redisstore.Config{Namespace: "soak", Logger: slog.New(slog.DiscardHandler)})
		RequireNoError(t, err)
		defer store.Close()
		limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user"), Store: store, Quota: mixedQuota, Observers: []interceptor.Observer{statuspage.New()}}, mixedPolicy(userRate))
		limiters = append(limiters, limiter)
		clients = append(clients, dial(t, Listen(t, NewServer(countingEcho(t, &users, replica), limiter.ServerOptions()...))))
	}
	time.Sleep(2 * time.Second) // the replicas count each other

	start := time.Now()
	ctx, stop := context.WithTimeout(t.Context(), mixedLength)
	defer stop()
	var sent, reloads atomic.Int64
	var all sync.WaitGroup
	for i := range 12 * mixedUsers {
		all.Go(func() {
			random, user := rand.New(rand.NewPCG(1, uint64(i))), i%mixedUsers
			// Each user's connection sticks to one replica, as the outage bound assumes.
			for ctx := metadata.AppendToOutgoingContext(ctx, "user", fmt.Sprint(user)); ctx.Err() == nil; sent.Add(1) {
				switch err := mixedCall(ctx, clients[user%mixedReplicas], random); status.Code(err) {
				case codes.OK, codes.ResourceExhausted, codes.Canceled, codes.DeadlineExceeded:
				default:
					t.Errorf("a call failed: %v", err)
				}
				time.Sleep(time.Duration(1+user*user) * 5 * time.Millisecond)
			}
		})
	}
	all.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			n := int(reloads.Add(1))
			Equal(t, "error", limiters[n%mixedReplicas].Update(Policy(t, mixedPolicy(userRate>>(n%3)))), nil)
		}
	})
	outages := 0
	for faults := [][2]func(){{server.Kill, server.Restart}, {server.Freeze, server.Thaw}}; time.Since(start) < mixedLength-20*time.Second; outages++ {
		time.Sleep(10 * time.Second)
		server.Do("script", "flush")
		time.Sleep(5 * time.Second)
		faults[outages%2][0]()
		time.Sleep(3 * time.Second)
		faults[outages%2][1]()
	}
	all.Wait()

	// Each outage may add a burst: each replica then has its own share.
	within := func(limit string, admitted int64, rate float64) {
		bound := rate * (time.Since(start).Seconds() + 0.05 + 1 + float64(outages))
		t.Logf("%s: %d admitted, bound %.0f", limit, admitted, bound)
		Equal(t, limit+" kept its bound", float64(admitted) <= bound, true)
	}
	var total, mostCalls, mostMessages, mostSent, mostInWindow, mostTokens int64
	for i := range users {
		total += users[i].calls.Load()
		mostCalls, mostMessages = max(mostCalls, users[i].calls.Load()), max(mostMessages, users[i].messages.Load())
		calls, tokens := users[i].busiest()
		mostSent, mostInWindow, mostTokens = max(mostSent, users[i].sent.Load()), max(mostInWindow, calls), max(mostTokens, tokens)
	}
	t.Logf("%d calls sent, %d reloads, %d outages", sent.Load(), reloads.Load(), outages)
	within("global calls", total, globalRate)
	within("the busiest user's calls", mostCalls, userRate)
	within("the busiest user's messages", mostMessages, messageRate)
	within("the messages sent to the busiest user", mostSent, sentRate)
	t.Logf("the fullest windows: %d of %d calls, and %d of %d tokens", mostInWindow, inTenSeconds, mostTokens, tokensAMinute)
	// Redis may hear late of a call that is being decided as an outage ends.
	Equal(t, "the windows held", mostInWindow <= inTenSeconds+1 && mostTokens <= tokensAMinute, true)
}
