package bench

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/go-chi/httprate"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// slidingPeer is httprate with its headers off, and one request for all.
var slidingPeer = keyed{"httprate", func(_ testing.TB, q quota) allow {
	l, r := httprate.NewRateLimiter(q.count, q.period, httprate.WithResponseHeaders(httprate.ResponseHeaders{})), &http.Request{}
	return func(key string) bool { return !l.OnLimit(nil, r, key) }
}}

var perMinute = quota{1e9, time.Minute, time.Hour}

func windowed(tb testing.TB, w wiring, window string) grpc.UnaryServerInterceptor {
	return Build(tb, interceptor.ServerConfig{Key: w.key}, ServerLimits("{rate: 1e9/m, window: "+window+"}")).Unary()
}

func compareWindow(b *testing.B, window string, peer keyed) {
	for _, w := range []wiring{byAddress, byMetadata} {
		b.Run("key="+w.name, func(b *testing.B) {
			for _, t := range uniform {
				t.measure(b, ours, true, func(tb testing.TB) func() caller { return unaryCallers(windowed(tb, w, window)) })
				t.measure(b, peer.name, true, func(tb testing.TB) func() caller {
					return unaryCallers(ratelimit.UnaryServerInterceptor(w.glue(tb, peer, perMinute)))
				})
			}
		})
	}
}

func BenchmarkCalendar(b *testing.B) { compareWindow(b, "CALENDAR", peers[0]) }
func BenchmarkSliding(b *testing.B)  { compareWindow(b, "SLIDING", slidingPeer) }

// BenchmarkBudgetHeap has each key call once. A busy key's sliding window has up to 17 entries of 16 bytes.
func BenchmarkBudgetHeap(b *testing.B) {
	const keys = 400_000
	glued := func(peer keyed) func() caller {
		return unaryCallers(ratelimit.UnaryServerInterceptor(byMetadata.glue(b, peer, perMinute)))
	}
	for _, c := range []struct {
		name string
		open func() func() caller
	}{
		{"kind=calendar/impl=" + ours, func() func() caller { return unaryCallers(windowed(b, byMetadata, "CALENDAR")) }},
		{"kind=calendar/impl=sethvargo", func() func() caller { return glued(peers[0]) }},
		{"kind=sliding/impl=" + ours, func() func() caller { return unaryCallers(windowed(b, byMetadata, "SLIDING")) }},
		{"kind=sliding/impl=httprate", func() func() caller { return glued(slidingPeer) }},
		{"kind=dynamic/impl=" + ours, func() func() caller { return newDynamicQuotaCaller(b, "", keys) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.Loop() {
				call := c.open()()
				before := LiveHeap()
				for id := range uint32(keys) {
					call(id, nameOf(id))
				}
				b.ReportMetric(float64(LiveHeap()-before)/keys, "B/key")
				runtime.KeepAlive(call)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

type quotaKey struct{}

// newDynamicQuotaCaller gives each client a quota of its own, which authentication has left in the context.
func newDynamicQuotaCaller(tb testing.TB, kind string, clients int) func() caller {
	const width = len("1000000000/m")
	var all strings.Builder
	for id := range clients {
		fmt.Fprintf(&all, "%d/m", 1_000_000_000+id)
	}
	rates, config := all.String(), interceptor.ServerConfig{}
	if clients > 0 {
		config.Quota = func(ctx context.Context, _ string) *grpclimitv1.Quota {
			return ctx.Value(quotaKey{}).(*grpclimitv1.Quota)
		}
	}
	intercept := Build(tb, config, ServerLimits("{rate: 1e9/m"+kind+"}")).Unary()
	return func() caller {
		in, info, own := newIncoming(), &grpc.UnaryServerInfo{FullMethod: Unary}, &grpclimitv1.Quota{}
		in.ctx = context.WithValue(in.ctx, quotaKey{}, own)
		return func(id uint32, name string) bool {
			if clients > 0 {
				own.Rate = rates[int(id)*width:][:width]
			}
			_, err := intercept(in.from(id, name), in.request, info, func(ctx context.Context, req any) (any, error) {
				if strings.HasSuffix(kind, "CUSTOM") {
					return req, interceptor.Charge(ctx, "server", 5)
				}
				return req, nil
			})
			return err == nil
		}
	}
}

var customers = newTraffic("100000", 100_000, false)

// BenchmarkDynamicQuota has the same limit with no Quota function for its peer.
func BenchmarkDynamicQuota(b *testing.B) {
	for _, c := range [][2]string{{"bucket", ""}, {"calendar", ", window: CALENDAR"}, {"charged", ", window: CALENDAR, unit: CUSTOM"}} {
		b.Run("kind="+c[0], func(b *testing.B) {
			customers.measure(b, ours, true, func(tb testing.TB) func() caller { return newDynamicQuotaCaller(tb, c[1], customers.clients) })
			customers.measure(b, "plain", true, func(tb testing.TB) func() caller { return newDynamicQuotaCaller(tb, c[1], 0) })
		})
	}
}

// BenchmarkNetworks has each client in one of 50,000 networks of mixed sizes, and the same limit with none for its peer.
func BenchmarkNetworks(b *testing.B) {
	random, overrides := rand.New(rand.NewPCG(1, 3)), map[string]*grpclimitv1.Quota{}
	var addresses []uint32
	for len(overrides) < 50_000 {
		address := random.Uint32()
		prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, address))), 16+random.IntN(13)).Masked()
		addresses, overrides["ip:"+prefix.String()] = append(addresses, address), &grpclimitv1.Quota{Rate: fmt.Sprint(1_000_000_000+len(overrides), "/m")}
	}
	for _, t := range []traffic{uniform[1], newTraffic("50000", 50_000, false)} {
		for _, impl := range []string{ours, "plain"} {
			t.measure(b, impl, true, func(tb testing.TB) func() caller {
				limit := &grpclimitv1.Limit{Rate: "1e9/m"}
				if impl == ours {
					limit.Overrides = overrides
				}
				callers := unaryCallers(Build(tb, interceptor.ServerConfig{Policy: &grpclimitv1.Policy{Server: &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{limit}}}}, "").Unary())
				return func() caller {
					call := callers()
					return func(id uint32, name string) bool { return call(addresses[id], name) }
				}
			})
		}
	}
}
