package httplimit_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
)

func guard(limiter *interceptor.Server, handle http.HandlerFunc) http.Handler {
	return httplimit.Middleware(limiter, httplimit.Config{Method: func(r *http.Request) string { return r.URL.Path }})(handle)
}

func nothing(http.ResponseWriter, *http.Request) {}

// post sends a request from 192.0.2.1.
func post(ctx context.Context, h http.Handler, path, body string, header ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequestWithContext(ctx, http.MethodPost, path, strings.NewReader(body)), httptest.NewRecorder()
	for i := 0; i < len(header); i += 2 {
		r.Header.Add(header[i], header[i+1])
	}
	h.ServeHTTP(w, r)
	return w
}

func TestHeadersOverAnHTTPConnection(t *testing.T) {
	server := httptest.NewTestServer(t, guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{name: each, rate: 2/h}")), nothing))
	for _, expected := range []struct{ status, remaining string }{{"200 OK", "r=1;"}, {"200 OK", "r=0;"}, {"429 Too Many Requests", "r=0;"}} {
		response, err := server.Client().Get(server.URL)
		RequireNoError(t, err)
		response.Body.Close()
		Equal(t, "status", response.Status, expected.status)
		Equal(t, "policy", response.Header.Get("RateLimit-Policy"), `"each";q=2;w=3600`)
		Contains(t, response.Header.Get("RateLimit"), `"each";`+expected.remaining+"t=")
		retry, _ := strconv.Atoi(response.Header.Get("Retry-After"))
		Equal(t, "Retry-After fits", retry > 1700 && retry <= 2251, response.StatusCode == http.StatusTooManyRequests)
	}
}

func TestHTTPAndGRPCShareKeysAndBudgets(t *testing.T) {
	l := NewLimiter(t, interceptor.ServerConfig{
		IP: keyfunc.ForwardedIP(netip.MustParsePrefix("192.0.2.1/32")), Key: keyfunc.Metadata("x-api-key"),
	}, "{"+ServerLimits("{rate: 5/h}")+", methods: {test.v1.Echo/Other: {cost: 3}}}")
	h := guard(l.Server, nothing)
	Equal(t, "status", post(t.Context(), h, Other, "", "X-Api-Key", "k").Code, http.StatusOK)
	l.Expect(From("203.0.113.5", "x-api-key", "k"), 5, 2)
	Equal(t, "status", post(t.Context(), h, "/", "", "X-Api-Key", "k").Code, http.StatusTooManyRequests)

	l.Expect(From("198.51.100.9"), 5, 5)
	Equal(t, "status", post(t.Context(), h, "/", "", "X-Forwarded-For", "198.51.100.9").Code, http.StatusTooManyRequests)
	Equal(t, "status", post(t.Context(), h, "/", "", "X-Forwarded-For", "198.51.100.10").Code, http.StatusOK)
}

func TestPathsCreateNoBucketsOrSeries(t *testing.T) {
	store, err := registry.New(registry.Config{})
	RequireNoError(t, err)
	defer store.Close()
	events := &Events{}
	h := guard(Build(t, interceptor.ServerConfig{Store: store, Observers: []interceptor.Observer{events}}, ServerLimits("{rate: 1/h, per_method: true}")), nothing)
	for i := range 100 {
		post(t.Context(), h, "/orders/"+strconv.Itoa(i), "")
	}
	Equal(t, "buckets", store.Len(), 1)
	Equal(t, "method", events.With(interceptor.Refused)[98].Method, "*")
}

func TestAWaitEndsWithTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, start := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 1/s, max_wait: 2s}")), nothing), time.Now()
		post(t.Context(), h, "/", "")
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Millisecond, cancel)
		Equal(t, "status", post(ctx, h, "/", "").Code, http.StatusServiceUnavailable)
		Equal(t, "status", post(t.Context(), h, "/", "").Code, http.StatusOK)
		Equal(t, "took", time.Since(start), time.Second)
	})
}

func TestBytesAreChargedAsTheyAreRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var readErr error
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 1kB/s, unit: BYTES}"))
		h, start := guard(limiter, func(_ http.ResponseWriter, r *http.Request) {
			for readErr = nil; readErr == nil; {
				_, readErr = r.Body.Read(make([]byte, 500))
			}
		}), time.Now()
		post(t.Context(), h, "/", strings.Repeat("x", 5000))
		Equal(t, "took", time.Since(start).Round(time.Microsecond), 4*time.Second)
		Equal(t, "end", readErr, io.EOF)

		RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{rate: 1kB/s, unit: BYTES, max_wait: 1ms}"))))
		post(t.Context(), h, "/", strings.Repeat("x", 5000))
		RequireErrorContains(t, readErr, "rate limit")
	})
}

func TestInFlightChargeAndBlocked(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: open, max_in_flight: 1}, {name: rows, rate: 5/h, unit: CUSTOM}"))
	plain := guard(limiter, nothing)
	post(t.Context(), guard(limiter, func(_ http.ResponseWriter, r *http.Request) {
		Equal(t, "policy", post(t.Context(), plain, "/", "").Header().Get("RateLimit-Policy"), `"open";q=1;qu="concurrent-requests"`)
		RequireNoError(t, interceptor.Charge(r.Context(), "rows", 5))
	}), "/", "")
	Contains(t, post(t.Context(), plain, "/", "").Body.String(), `"rows"`)

	RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{rate: 0/s}"))))
	blocked := post(t.Context(), plain, "/", "")
	Equal(t, "status", blocked.Code, http.StatusTooManyRequests)
	Equal(t, "Retry-After", blocked.Header().Get("Retry-After"), "")
}

func TestEachHostHasABudget(t *testing.T) {
	for _, key := range []string{"metadata:host", "metadata::authority"} {
		h, codes := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 1/h, key: '"+key+"'}")), nothing), ""
		for _, host := range []string{"a.example", "b.example", "A.example:80"} {
			codes += fmt.Sprint(post(t.Context(), h, "http://"+host+"/", "").Code, " ")
		}
		Equal(t, key, codes, "200 200 429 ")
	}
}

func TestAProxyOnAUnixSocketCanBeTrusted(t *testing.T) {
	h := guard(Build(t, interceptor.ServerConfig{IP: keyfunc.ForwardedIP(keyfunc.UnixSocket())}, ServerLimits("{rate: 1/h}")), nothing)
	ctx := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.UnixAddr{Net: "unix"})
	for _, client := range []string{"198.51.100.1", "198.51.100.2"} {
		Equal(t, "status", post(ctx, h, "/", "", "X-Forwarded-For", client).Code, http.StatusOK)
	}
}

func TestTheHeadersAreTrueOfEveryLimit(t *testing.T) {
	for limits, expected := range map[string]string{
		"{name: a, rate: 1000/h, key: global}, {name: b, rate: 2/h, key: global}": `["b";q=2;w=3600] ["b";r=1;t=1800]`,
		"{name: a, rate: 9/9s}, {name: b, rate: 2/h, key: global}":                `["a";q=9;w=9 "b";q=2;w=3600] ["a";r=8;t=1 "b";r=1;t=1800]`,
		"{name: a, rate: 1000/s, burst: 10}":                                      `["a";q=1000;w=1] ["a";r=9;t=1]`,
		"{name: a, rate: 0.7/s, burst: 1}":                                        `["a";q=7;w=10] ["a";r=0;t=2]`,
		"{name: a, rate: 5/m}":                                                    `["a";q=5;w=60] ["a";r=4;t=12]`,
		"{name: a, rate: 100/100s, unit: CUSTOM}":                                 `["a";q=100;w=100] ["a";r=30;t=70]`,
	} {
		synctest.Test(t, func(t *testing.T) {
			header := post(t.Context(), guard(Build(t, interceptor.ServerConfig{}, ServerLimits(limits)), func(w http.ResponseWriter, r *http.Request) {
				_ = interceptor.Charge(r.Context(), "a", 70) // only one case has such a limit
				w.(http.Flusher).Flush()
			}), "/", "").Result().Header
			Equal(t, limits, fmt.Sprint(header.Values("RateLimit-Policy"), header.Values("RateLimit")), expected)
		})
	}
}

func TestAPreflightIsNeitherChargedNorAFreeWayIn(t *testing.T) {
	h := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 2/h}")), func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", "*")
		_, _ = io.Copy(w, io.MultiReader(strings.NewReader("secret"), r.Body))
	})
	options := func(header http.Header) *httptest.ResponseRecorder {
		r, w := httptest.NewRequest(http.MethodOptions, "/", strings.NewReader("query")), httptest.NewRecorder()
		r.Header = header
		h.ServeHTTP(w, r)
		return w
	}
	asking := http.Header{"Origin": {"https://a.example"}, "Access-Control-Request-Method": {"POST"}}
	for _, expected := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		preflight := options(asking)
		Equal(t, "the preflight", fmt.Sprint(preflight.Code, preflight.Header().Get("Access-Control-Allow-Origin"), preflight.Body), "200*")
		Equal(t, "the request", post(t.Context(), h, "/", "").Code, expected)
	}
	Equal(t, "a plain OPTIONS", options(http.Header{}).Code, http.StatusTooManyRequests)
	passed := 3
	for range 100 {
		if options(asking).Code == http.StatusOK {
			passed++
		}
	}
	Equal(t, "preflights", passed, 16)
}

func TestARefusedBodyIsA429WhateverTheHandlerSays(t *testing.T) {
	handled := 0
	h := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 10kB/h, unit: BYTES, max_wait: 100ms}")), func(w http.ResponseWriter, r *http.Request) {
		handled++
		_, _ = io.ReadAll(r.Body)
		fmt.Fprint(w, "stored")
	})
	for _, size := range []int{20_000, 3} {
		response := post(t.Context(), h, "/", strings.Repeat("x", size))
		Equal(t, "status", response.Code, http.StatusTooManyRequests)
		Equal(t, "has Retry-After", response.Header().Get("Retry-After") != "", true)
		Equal(t, "has the handler's body", strings.Contains(response.Body.String(), "stored"), false)
	}
	Equal(t, "handled", handled, 1)
}

func TestHeadersOfWindows(t *testing.T) {
	for window, reset := range map[string]string{"CALENDAR": "2700", "SLIDING": "3600"} {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(15 * time.Minute)
			h := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{name: w, rate: 2/h, window: "+window+"}")), nothing)
			for _, left := range []string{"1", "0"} {
				header := post(t.Context(), h, "/", "").Header()
				Equal(t, window, header.Get("RateLimit-Policy")+" "+header.Get("RateLimit"), `"w";q=2;w=3600 "w";r=`+left+";t="+reset)
			}
			retry, _ := strconv.Atoi(post(t.Context(), h, "/", "").Header().Get("Retry-After"))
			minDelay, _ := strconv.Atoi(reset)
			Equal(t, "Retry-After fits", minDelay <= retry && retry <= minDelay+60, true)
		})
	}
}

func TestADownloadIsPacedAndNeverCutShortInSilence(t *testing.T) {
	download := func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 1<<20)) }
	synctest.Test(t, func(t *testing.T) {
		h, start := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{name: b, rate: 256KiB/s, unit: RESPONSE_BYTES}, {name: m, rate: 2/h, unit: RESPONSE_MESSAGES}")), download), time.Now()
		for range 2 {
			Equal(t, "bytes", post(t.Context(), h, "/", "").Body.Len(), 1<<20)
		}
		Equal(t, "took", time.Since(start).Round(time.Millisecond), 7*time.Second)
		Equal(t, "a third", post(t.Context(), h, "/", "").Code, http.StatusTooManyRequests)
	})
	server := httptest.NewTestServer(t, guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 256KiB/h, unit: RESPONSE_BYTES, max_wait: 0s}")), download))
	for _, expected := range []string{"200 unexpected EOF", "429 <nil>"} {
		response, err := server.Client().Get(server.URL)
		RequireNoError(t, err)
		_, err = io.Copy(io.Discard, response.Body)
		response.Body.Close()
		Equal(t, "result", fmt.Sprint(response.StatusCode, " ", err), expected)
	}
}

func TestAHandlerPassesOnTheRefusalOfAReservation(t *testing.T) {
	h := guard(Build(t, interceptor.ServerConfig{}, ServerLimits("{name: t, rate: 10/h, unit: CUSTOM, window: SLIDING}")), func(w http.ResponseWriter, r *http.Request) {
		if err := interceptor.Reserve(r.Context(), "t", 8); err != nil {
			httplimit.Refuse(w, r, err)
			return
		}
		RequireNoError(t, interceptor.Charge(r.Context(), "t", 3))
	})
	Contains(t, post(t.Context(), h, "/", "").Header().Get("RateLimit"), "r=7;")
	refused := post(t.Context(), h, "/", "")
	Equal(t, "refusal", fmt.Sprint(refused.Code, len(refused.Header().Values("RateLimit")), refused.Header().Get("Retry-After") != ""), "429 1 true")
}
