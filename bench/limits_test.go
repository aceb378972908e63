package bench

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

// limitSet is a policy that both grpclimit and the peers can enforce. Each limit is its
// key ("ip", "apikey" or "global"), or "shadow" or "calendar", which are by API key.
type limitSet []string

var limitSets = []limitSet{
	{"ip"},
	{"apikey"},
	{"calendar"},
	{"ip", "global"},
	{"apikey", "shadow"},
	{"ip", "apikey", "global"},
	{"ip", "apikey", "calendar", "global"},
	{"ip", "apikey", "shadow", "calendar", "global"},
}

var limitFields = map[string]string{
	"ip":       "rate: 1e9/1000s, key: ip",
	"apikey":   "rate: 1e9/1000s, key: 'metadata:x-api-key'",
	"shadow":   "rate: 1e9/1000s, key: 'metadata:x-api-key', shadow: true",
	"calendar": "rate: 1e9/m, key: 'metadata:x-api-key', window: CALENDAR",
	"global":   "rate: 1e9/1000s, key: global",
}

func (set limitSet) writePolicy() string {
	var limits []string
	for _, limit := range set {
		limits = append(limits, fmt.Sprintf("{name: %s, %s}", limit, limitFields[limit]))
	}
	return ServerLimits(strings.Join(limits, ", "))
}

// stackedGlue is glue for several limits. It finds each key once, and unlike grpclimit
// it refunds nothing when a later limit refuses.
type stackedGlue struct {
	byAddress       allow
	byKey, inShadow []allow
	global          *rate.Limiter
}

// newGlue uses the peer's own algorithm for a calendar window too, whichever that is.
func (set limitSet) newGlue(tb testing.TB, peer keyed) *stackedGlue {
	g := &stackedGlue{}
	for _, limit := range set {
		switch limit {
		case "ip":
			g.byAddress = peer.open(tb, generous)
		case "apikey":
			g.byKey = append(g.byKey, peer.open(tb, generous))
		case "calendar":
			g.byKey = append(g.byKey, peer.open(tb, perMinute))
		case "shadow":
			g.inShadow = append(g.inShadow, peer.open(tb, generous))
		case "global":
			g.global = rate.NewLimiter(generous.bucket().Rate, generous.count)
		}
	}
	return g
}

func (g *stackedGlue) Limit(ctx context.Context) error {
	if g.byAddress != nil && !g.byAddress(addressBytes(ctx)) {
		return errLimited
	}
	if g.byKey != nil {
		key := apiKey(ctx)
		for _, allow := range g.byKey {
			if !allow(key) {
				return errLimited
			}
		}
		for _, allow := range g.inShadow {
			allow(key)
		}
	}
	if g.global != nil && !g.global.Allow() {
		return errLimited
	}
	return nil
}

// With four limits for each client, the largest stays below the default MaxKeys.
var limitSetTraffic = []traffic{uniform[0], uniform[1], newTraffic("200000", 200_000, false)}

func BenchmarkUnary(b *testing.B) {
	for _, set := range limitSets {
		b.Run("limits="+strings.Join(set, "+"), func(b *testing.B) {
			for _, t := range limitSetTraffic {
				t.measure(b, ours, true, func(tb testing.TB) func() caller {
					return unaryCallers(Build(tb, interceptor.ServerConfig{}, set.writePolicy()).Unary())
				})
				for _, peer := range peers {
					t.measure(b, peer.name, true, func(tb testing.TB) func() caller {
						return unaryCallers(ratelimit.UnaryServerInterceptor(set.newGlue(tb, peer)))
					})
				}
			}
		})
	}
}
