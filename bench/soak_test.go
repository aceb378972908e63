package bench

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
	"google.golang.org/grpc/metadata"
)

func soak(t *testing.T) {
	if os.Getenv("SOAK") == "" {
		t.Skip(`this takes minutes: run "make soak"`)
	}
}

func megabytes(bytes int) string { return fmt.Sprintf("%.1f MB", float64(bytes)/1e6) }

func percentile(times []time.Duration, p float64) time.Duration {
	slices.Sort(times)
	return times[int(p/100*float64(len(times)-1))]
}

func TestSoakKeys(t *testing.T) {
	soak(t)
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(128 << 20))
	store, err := registry.New(registry.Config{TTL: 5 * time.Second})
	RequireNoError(t, err)
	defer store.Close()
	// Nothing refills during the flood, so MaxKeys is reached with every key in debt.
	l := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("x-api-key"), Store: store}, ServerLimits("{rate: 1/m}"))
	call, before := unaryCallers(l.Unary())(), LiveHeap()
	call(0, "limited")
	check := func(after string) {
		heap := LiveHeap() - before
		t.Logf("after %s: %d keys, heap %s", after, store.Len(), megabytes(heap))
		Equal(t, "the heap is under 40 MB", heap < 40e6, true)
		Equal(t, "the limited client passed", call(0, "limited"), false)
	}
	for id := range uint32(10_000_000) {
		if call(id, nameOf(id)); (id+1)%2_500_000 == 0 {
			check(fmt.Sprint(id+1, " distinct keys"))
		}
	}
	padding := strings.Repeat("x", 1<<20)
	for id := range uint32(5000) {
		call(id, padding+nameOf(id))
	}
	check("5000 keys of 1 MiB")
	time.Sleep(70 * time.Second)
	t.Logf("70 s later: %d keys, heap %s", store.Len(), megabytes(LiveHeap()-before))
	Equal(t, "memory came back", store.Len() == 0 && LiveHeap()-before < 1e6, true)
}

// One goroutine adds a million keys, and then calls with a thousand of them until
// the rest have expired.
func TestSoakLatency(t *testing.T) {
	soak(t)
	times := make([]time.Duration, 0, 8_000_000)
	for _, s := range stores {
		t.Run(s.name, func(t *testing.T) {
			LiveHeap()
			allow := s.open(t, quota{1e6, 3 * time.Second, 3 * time.Second})
			phase := func(name string, more func(calls int) bool, keys uint32) {
				for times = times[:0]; more(len(times)); {
					key, start := nameOf(uint32(len(times))%keys), time.Now()
					allow(key)
					times = append(times, time.Since(start))
					for keys == 1000 && time.Since(start) < 2*time.Microsecond { //nolint:revive // Paces the calls.
					}
				}
				t.Logf("%s: p99.9 %v, worst %v", name, percentile(times, 99.9), percentile(times, 100))
			}
			phase("adding", func(calls int) bool { return calls < 1_000_000 }, 1_000_000)
			end := time.Now().Add(7 * time.Second)
			phase("expiring", func(int) bool { return time.Now().Before(end) }, 1000)
		})
	}
}

// The backend serves four calls at once, for 10 ms each. One client floods it on
// 200 goroutines while a polite one calls 20 times a second, with a 250 ms deadline.
func TestSoakFairness(t *testing.T) {
	soak(t)
	for _, limits := range []string{"", "{name: rate, rate: 200/s, burst: 20}, {name: open, max_in_flight: 3}"} {
		backend := make(chan struct{}, 4)
		echo := &Echo{OnUnary: func(ctx context.Context, _ *testv1.Message) error {
			select {
			case backend <- struct{}{}:
				time.Sleep(10 * time.Millisecond)
				<-backend
			case <-ctx.Done():
			}
			return ctx.Err()
		}}
		addr := Listen(t, NewServer(echo, Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits(limits)).ServerOptions()...))
		flooding, stop := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "user", "flood"), 2*time.Minute)
		var clients sync.WaitGroup
		flood, polite := dial(t, addr), dial(t, addr)
		for range 200 {
			clients.Go(func() {
				for flooding.Err() == nil {
					_, _ = flood.Unary(flooding, &testv1.Message{})
				}
			})
		}
		times := make([]time.Duration, 300)
		var succeeded atomic.Int64
		for i := range times {
			time.Sleep(50 * time.Millisecond)
			clients.Go(func() {
				ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "user", "polite"), 250*time.Millisecond)
				defer cancel()
				start := time.Now()
				if _, err := polite.Unary(ctx, &testv1.Message{}); err == nil {
					succeeded.Add(1)
				}
				times[i] = time.Since(start)
			})
		}
		time.Sleep(250 * time.Millisecond)
		stop()
		clients.Wait()
		t.Logf("limits [%s]: %d of %d polite calls succeeded, p99 %v", limits, succeeded.Load(), len(times), percentile(times, 99))
		if limits != "" {
			Equal(t, "polite calls that succeeded", succeeded.Load(), 300)
		}
	}
}
