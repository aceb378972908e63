package regression_test

// The body of an HTTP request is paced without disturbing the limits on the request itself.

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

func postBody(handler http.Handler, body io.Reader) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, "/", body)) // from 192.0.2.1
	return recorder
}

func discardBody(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }

func TestHTTPRequestRefusedForByteDebt_IsNotCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: requests, rate: 10/d, window: CALENDAR}, {name: bandwidth, rate: 100/s, burst: 100, unit: BYTES, max_wait: 1s}"))
		handlerCount := 0
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handlerCount++
			discardBody(w, r)
		}))
		Equal(t, "status of the upload that leaves debt", postBody(handler, strings.NewReader(strings.Repeat("x", 5000))).Code, http.StatusOK)
		for range 5 {
			Equal(t, "status during the debt", postBody(handler, strings.NewReader("x")).Code, http.StatusTooManyRequests)
		}
		Equal(t, "handler runs", handlerCount, 1)
		Equal(t, "requests left", getBalance(t, limiter, "requests", aliceLabel), 9)
	})
}

func TestHTTPRequestsWaitForByteDebt_StartWithinBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: requests, rate: 1/s, burst: 1}, {name: bandwidth, rate: 100/s, burst: 100, unit: BYTES}"))
		var mu sync.Mutex
		startCounts, maxStartCount := map[int64]int{}, 0
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			startCounts[time.Now().Unix()]++
			maxStartCount = max(maxStartCount, startCounts[time.Now().Unix()])
			mu.Unlock()
			discardBody(w, r)
		}))
		postBody(handler, strings.NewReader(strings.Repeat("x", 2150)))
		var requests sync.WaitGroup
		for range 20 {
			time.Sleep(time.Second)
			requests.Go(func() { postBody(handler, strings.NewReader("x")) })
		}
		requests.Wait()
		if maxStartCount > 2 {
			t.Errorf("%d handlers started in one second, expected at most 2", maxStartCount)
		}
	})
}

func TestHTTPRequestWaitsForByteDebt_HoldsNoPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: capacity, max_in_flight: 1, key: global}, {name: bandwidth, rate: 100/s, burst: 100, unit: BYTES}"))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(discardBody))
		postBody(handler, strings.NewReader(strings.Repeat("x", 5000)))
		var requests sync.WaitGroup
		defer requests.Wait()
		requests.Go(func() { postBody(handler, strings.NewReader("x")) })
		synctest.Wait()
		if err := startAdmission(From("192.0.2.2"), limiter, Unary).err; err != nil {
			t.Errorf("another client's call failed while no handler ran: %v", err)
		}
	})
}

func TestHTTPBodyUnderWindow_IsPacedWhateverTheBufferSize(t *testing.T) {
	handlers := map[string]http.HandlerFunc{
		"io.Copy":    discardBody,
		"io.ReadAll": func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body) },
	}
	for name, handle := range handlers {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bandwidth, rate: 64KiB/s, unit: BYTES, window: SLIDING}"))
				response := postBody(httplimit.Middleware(limiter, httplimit.Config{})(handle), strings.NewReader(strings.Repeat("x", 1<<20)))
				Equal(t, "status", response.Code, http.StatusOK)
			})
		})
	}
}

func TestHTTPHandlerRemovesKeyHeader_ResponseBytesChargeKey(t *testing.T) {
	for _, shadowLimit := range []string{"", ", {name: trial, rate: 1000/s, shadow: true}"} {
		t.Run(fmt.Sprint("hasShadow=", shadowLimit != ""), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")},
					ServerLimits("{name: downloads, rate: 1000/h, burst: 1000, unit: RESPONSE_BYTES, max_wait: 0s}"+shadowLimit))
				handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					r.Header.Del("User") // authentication removes the credential
					_, _ = w.Write(make([]byte, 500))
				}))
				responseCount := 0
				for i := range 20 {
					request, recorder := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
					request.RemoteAddr = fmt.Sprintf("192.0.2.%d:5000", i+1)
					request.Header.Set("User", "acme")
					if handler.ServeHTTP(recorder, request); recorder.Code == http.StatusOK {
						responseCount++
					}
				}
				Equal(t, "responses of 500 bytes to one user", responseCount, 2)
			})
		})
	}
}

func TestHTTPResponseRefusedAsMessage_BytesAreNotCharged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{},
			ServerLimits("{name: replies, rate: 1/h, unit: RESPONSE_MESSAGES, max_wait: 0s}, {name: bytes, rate: 1000/h, burst: 1000, unit: RESPONSE_BYTES, max_wait: 0s}"))
		handler := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return serverStream }})(
			http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 100)) }))
		Equal(t, "first status", postJSON(handler).Code, http.StatusOK)
		for range 5 {
			Equal(t, "later status", postJSON(handler).Code, http.StatusTooManyRequests)
		}
		Equal(t, "balance of bytes", getBalance(t, limiter, "bytes", aliceLabel), 900)
	})
}

func TestHEADRequest_ResponseBytesAreNotCharged(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: download, rate: 1000/d, unit: RESPONSE_BYTES}"))
	server := httptest.NewServer(httplimit.Middleware(limiter, httplimit.Config{})(
		http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 600)) })))
	defer server.Close()
	response, err := server.Client().Head(server.URL)
	RequireNoError(t, err)
	response.Body.Close()
	Equal(t, "balance", getBalance(t, limiter, "download", "ip:127.0.0.1"), 1000)
}

// The control sends no Expect header, so the proxy forwards no 100 Continue.
func TestInformationalResponse_RefusedBodyIs429(t *testing.T) {
	for name, isControl := range map[string]bool{"case": false, "control": true} {
		t.Run(name, func(t *testing.T) {
			backend := httptest.NewServer(http.HandlerFunc(discardBody))
			defer backend.Close()
			target, err := url.Parse(backend.URL)
			RequireNoError(t, err)
			proxy := httputil.NewSingleHostReverseProxy(target)
			proxy.Transport = &http.Transport{ExpectContinueTimeout: time.Minute, DisableKeepAlives: true}
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 20000/h, burst: 20000, unit: BYTES, max_wait: 0s}"))
			server := httptest.NewServer(httplimit.Middleware(limiter, httplimit.Config{})(proxy))
			defer server.Close()
			request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, strings.NewReader(strings.Repeat("a", 50000)))
			RequireNoError(t, err)
			if !isControl {
				request.Header.Set("Expect", "100-continue")
			}
			response, err := server.Client().Do(request)
			RequireNoError(t, err)
			defer response.Body.Close()
			Equal(t, "status", response.StatusCode, http.StatusTooManyRequests)
			Equal(t, "has Retry-After", response.Header.Get("Retry-After") != "", true)
		})
	}
}

// The control has no shadow limit.
func TestBodyRefusedAfterResponseBegan_ShadowLimitChangesNoResult(t *testing.T) {
	results := map[bool]string{}
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: bytes, rate: 20000/h, burst: 20000, unit: BYTES, max_wait: 0s}"
		if !isControl {
			limits += ", {name: trial, rate: 1GiB/s, unit: RESPONSE_BYTES, shadow: true}"
		}
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(limits))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, "started;")
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				_, _ = io.WriteString(w, "upload failed")
			}
		}))
		defer func() {
			if value := recover(); value != nil {
				results[isControl] = value.(error).Error()
			}
		}()
		results[isControl] = postBody(handler, strings.NewReader(strings.Repeat("a", 50000))).Body.String()
	})
	Equal(t, "response with the shadow limit", results[false], results[true])
}

// The control does not call Hijack.
func TestHijackFails_ResponseIsCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: responses, rate: 10/h, burst: 10, unit: RESPONSE_MESSAGES}"))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if !isControl {
				_, _, _ = http.NewResponseController(w).Hijack() // fails, as on HTTP/2
			}
			_, _ = io.WriteString(w, "fallback")
		}))
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
		Equal(t, "balance", getBalance(t, limiter, "responses", aliceLabel), 9)
	})
}

// The control calls WriteHeader before Hijack.
func TestHijackedResponse_IsCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: responses, rate: 2/h, unit: RESPONSE_MESSAGES}"))
		handledCount := 0
		handler := httplimit.Middleware(limiter.Server, httplimit.Config{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			handledCount++
			if isControl {
				w.WriteHeader(http.StatusSwitchingProtocols)
			}
			_, _, err := http.NewResponseController(w).Hijack()
			RequireNoError(t, err)
		}))
		for range 10 {
			handler.ServeHTTP(hijackableRecorder{httptest.NewRecorder()}, httptest.NewRequest(http.MethodGet, "/", nil))
		}
		Equal(t, "requests handled under 2/h", handledCount, 2)
	})
}

type hijackableRecorder struct{ *httptest.ResponseRecorder }

func (hijackableRecorder) Hijack() (net.Conn, *bufio.ReadWriter, error) { return nil, nil, nil }

// The control's handler does not call Admit.
func TestAdmitInsideHTTPLimit_HostKey_ChargesHost(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(`{name: calls, rate: 2/h, burst: 2, key: "metadata:host"}`))
		handler := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if isControl {
				return
			}
			grant, err := limiter.Admit(r.Context(), Unary, &message{})
			if err != nil {
				httplimit.Refuse(w, r, err)
				return
			}
			grant.Done(nil)
		}))
		admittedCount := 0
		for i := range 20 {
			request, response := httptest.NewRequest(http.MethodGet, "http://tenant.example/", nil), httptest.NewRecorder()
			request.RemoteAddr = fmt.Sprintf("192.0.2.%d:1000", i+1)
			if handler.ServeHTTP(response, request); response.Code == http.StatusOK {
				admittedCount++
			}
		}
		if admittedCount != 2 {
			t.Errorf("%d of 20 requests for one host were admitted, expected 2", admittedCount)
		}
	})
}

// The control has no limit in shadow.
func TestHTTPResponseIsNotPacedInUnitAddedAfterAdmission(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: calls, rate: 100/s}"
		if !isControl {
			limits += ", {name: tokens, rate: 1000/d, unit: CUSTOM, shadow: true}"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{Services: []string{strings.Split(serverStream, "/")[1]}}, ServerLimits(limits))
		config := httplimit.Config{Method: func(*http.Request) string { return serverStream }}
		handler := httplimit.Middleware(limiter.Server, config)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(time.Second)
			w.WriteHeader(http.StatusOK)
		}))
		get := func() error {
			handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/events", nil))
			return nil
		}
		first, second := startTimed(get), startTimed(get)
		limiter.Reload(ServerLimits(limits + ", {name: responses, rate: 1/m, unit: RESPONSE_MESSAGES}"))
		advanceClock(time.Hour)
		Equal(t, "duration of the slower request", max(first.elapsed, second.elapsed), time.Second)
	})
}

// The control has no limit in shadow.
func TestEmptyHTTPResponseOfStreamingMethod_ShadowLimitChangesNoResult(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: downloads, rate: 0/s, unit: RESPONSE_BYTES}"
		if !isControl {
			limits += ", {name: trial, rate: 1000/s, unit: RESPONSE_MESSAGES, shadow: true}"
		}
		limiter := Build(t, interceptor.ServerConfig{Services: []string{testv1.Echo_ServiceDesc.ServiceName}}, ServerLimits(limits))
		handler := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return serverStream }})(
			http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) }))
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		Equal(t, "status", response.Code, http.StatusNoContent)
	})
}
