package bench

import (
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"testing"

	"github.com/didip/tollbooth/v8"
	"github.com/didip/tollbooth/v8/limiter"
	"github.com/go-chi/httprate"

	"github.com/grpclimit/grpclimit/httplimit"
)

// response keeps only headers, so that the limiter is all that is timed.
type response struct {
	header http.Header
	status int
}

func (r *response) Header() http.Header               { return r.header }
func (r *response) Write(p []byte) (int, error)       { return len(p), nil }
func (r *response) WriteString(s string) (int, error) { return len(s), nil } // as net/http has
func (r *response) WriteHeader(status int)            { r.status = status }

var remoteAddrs = sync.OnceValue(func() []string {
	addrs := make([]string, someKeys.clients)
	for id := range addrs {
		addrs[id] = netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, byte(id >> 8), byte(id)}), 5000).String()
	}
	return addrs
})

func BenchmarkHTTP(b *testing.B) {
	middlewares := []struct {
		name string
		open func(testing.TB, quota) func(http.Handler) http.Handler
	}{
		{ours, func(tb testing.TB, q quota) func(http.Handler) http.Handler {
			return httplimit.Middleware(byAddress.ours(tb, q), httplimit.Config{})
		}},
		{"httprate", func(_ testing.TB, q quota) func(http.Handler) http.Handler {
			return httprate.LimitBy(q.count, q.period, func(r *http.Request) (string, error) {
				host, _, err := net.SplitHostPort(r.RemoteAddr)
				return httprate.CanonicalizeIP(host), err
			})
		}},
		{"tollbooth", func(_ testing.TB, q quota) func(http.Handler) http.Handler {
			return tollbooth.HTTPMiddleware(tollbooth.NewLimiter(float64(q.bucket().Rate), &limiter.ExpirableOptions{DefaultExpirationTTL: q.ttl}).
				SetBurst(q.count).SetIPLookup(limiter.IPLookup{Name: "RemoteAddr"}).SetIgnoreURL(true))
		}},
	}
	for _, result := range []string{"admitted", "refused"} {
		q := map[string]quota{"admitted": generous, "refused": stingy}[result]
		b.Run("result="+result, func(b *testing.B) {
			for _, t := range uniform[:2] {
				for _, m := range middlewares {
					t.measure(b, m.name, q == generous, func(tb testing.TB) func() caller {
						return httpCallers(m.open(tb, q)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
					})
				}
			}
		})
	}
}

func httpCallers(handler http.Handler) func() caller {
	return func() caller {
		r, w, addrs := httptest.NewRequest(http.MethodGet, "/orders", nil), &response{header: http.Header{}}, remoteAddrs()
		return func(id uint32, _ string) bool {
			clear(w.header)
			r.RemoteAddr, w.status = addrs[id], http.StatusOK
			handler.ServeHTTP(w, r)
			return w.status == http.StatusOK
		}
	}
}
