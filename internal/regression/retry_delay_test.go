package regression_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// sendOnNewStream opens a stream, and returns the error of its opening or of its first message.
func sendOnNewStream(limiter *interceptor.Server, size sizedMessage) error {
	grant, err := limiter.Admit(alice, testv1.Echo_Bidi_FullMethodName, nil)
	if err != nil {
		return err
	}
	defer grant.Done(nil)
	return grant.Received(size)
}

func TestMessageRefusedByBlockingOverride_RetryAfterDelaySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		quota := "rate: 0/s"
		if isControl {
			quota = "rate: 1/h, burst: 1000"
		}
		policy := ServerLimits("{name: bytes, unit: BYTES, rate: 10/s, burst: 1000, max_wait: 0s}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy)
		RequireNoError(t, sendOnNewStream(limiter.Server, 200))
		limiter.Reload(policy + formatOverride("bytes", quota, 30*time.Second))
		delay := Refusal(t, sendOnNewStream(limiter.Server, 900)).RetryAfter
		time.Sleep(delay)
		if err := sendOnNewStream(limiter.Server, 900); err != nil {
			t.Errorf("the retry after RetryAfter=%v failed: %v", delay, err)
		}
	})
}

func TestRefusedMessage_BytesOverrideEndsDuringDelay_RetrySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		duration := 10 * time.Second
		if isControl {
			duration = time.Hour
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(
			"{name: bytes, unit: BYTES, rate: 1/s, burst: 100, max_wait: 0s}, {name: messages, unit: MESSAGES, rate: 3/m, burst: 1, max_wait: 0s}")+
			formatOverride("bytes", "rate: 10/s, burst: 1000", duration))
		RequireNoError(t, sendOnNewStream(limiter.Server, 100))
		delay := Refusal(t, sendOnNewStream(limiter.Server, 100)).RetryAfter
		time.Sleep(delay)
		if err := sendOnNewStream(limiter.Server, 100); err != nil {
			t.Errorf("the retry after RetryAfter=%v failed: %v", delay, err)
		}
	})
}

// formatAlternatingOverrides blocks alice under limit a until 10, 30 and 55 minutes, and under b until 20 and 40.
func formatAlternatingOverrides() string {
	var overrides []string
	for limitName, ends := range map[string][]int{"a": {10, 15, 30, 35, 55}, "b": {0, 5, 20, 25, 40}} {
		for i, minutes := range ends {
			if minutes > 0 {
				overrides = append(overrides, fmt.Sprintf("{limit: %s, client: %q, rate: %s, until: %s}",
					limitName, aliceLabel, []string{"0/s", "100/s"}[i%2], formatTimeAfter(time.Duration(minutes)*time.Minute)))
			}
		}
	}
	return "\noverrides: [" + strings.Join(overrides, ", ") + "]"
}

// In the control, an unrelated limit in shadow is added, which must change no result.
func TestTwoLimitsHaveAlternatingOverrides_RetrySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limits := "{name: a, rate: 100/s}, {name: b, rate: 100/s}"
		if isControl {
			limits += ", {name: trial, rate: 100/s, shadow: true}"
		}
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(limits)+formatAlternatingOverrides())
		delay := Refusal(t, limiter.Call(alice, Unary)).RetryAfter
		advanceClock(delay)
		if err := limiter.Call(alice, Unary); err != nil {
			t.Errorf("the call failed after its retry delay of %v: %v", delay, err)
		}
	})
}

func TestRefusedStreamOpening_BlockingOverrideOverDebtEnds_RetryAfterDelaySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		const bidi = testv1.Echo_Bidi_FullMethodName
		limits := ServerLimits("{name: calls, rate: 1/m}, {name: bytes, rate: 10/s, unit: BYTES, max_wait: 0s}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, limits)
		grant := requireGrant(alice, t, limiter.Server, bidi, nil)
		RequireNoError(t, grant.Received(sizedMessage(10000)))
		grant.Done(nil)
		if !isControl {
			limiter.Reload(limits + formatOverride("bytes", "rate: 0/s", 10*time.Second))
		}
		_, err := limiter.Admit(alice, bidi, nil)
		delay := Refusal(t, err).RetryAfter
		advanceClock(delay)
		if _, err = limiter.Admit(alice, bidi, nil); err != nil {
			t.Errorf("the retry after %v failed: %v", delay, err)
		}
	})
}

func parseRetryAfter(t *testing.T, response *httptest.ResponseRecorder) time.Duration {
	t.Helper()
	seconds, err := strconv.Atoi(response.Header().Get("Retry-After"))
	if err != nil {
		t.Fatalf("status %d has no Retry-After: %s", response.Code, response.Body)
	}
	return time.Duration(seconds) * time.Second
}

func newBodyReadingHandler(limiter *interceptor.Server) http.Handler {
	return httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
	}))
}

// postUpload sends byteCount bytes from alice's address.
func postUpload(handler http.Handler, byteCount int, hasContentLength bool) *httptest.ResponseRecorder {
	request, recorder := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(strings.Repeat("x", byteCount))), httptest.NewRecorder()
	if !hasContentLength {
		request.ContentLength = -1
	}
	handler.ServeHTTP(recorder, request)
	return recorder
}

// The body of the control fits in one read of 16 KiB.
func TestHTTPBodyOfSeveralReadsIsRefused_RetryAfterDelaySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 1000/s, burst: 100000, unit: BYTES, max_wait: 1s}"))
		handler := httplimit.Middleware(limiter, httplimit.Config{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, r.Body, make([]byte, 32<<10))
		}))
		post := func(byteCount int) *httptest.ResponseRecorder {
			return postBody(handler, strings.NewReader(strings.Repeat("a", byteCount)))
		}
		bodySize := map[bool]int{false: 40000, true: 10000}[isControl]
		Equal(t, "status of the first request", post(95000).Code, http.StatusOK)
		var delays []time.Duration
		for response := post(bodySize); response.Code != http.StatusOK && len(delays) < 20; response = post(bodySize) {
			delays = append(delays, parseRetryAfter(t, response))
			time.Sleep(delays[len(delays)-1])
		}
		if len(delays) != 1 {
			t.Errorf("got %d refusals with Retry-After %v, expected 1", len(delays), delays)
		}
	})
}

// The control has a Content-Length.
func TestChunkedUploadRefusedUnderWindowOverrideThatEnds_HasRetryAfter(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		policy := ServerLimits("{name: bytes, unit: BYTES, rate: 64KiB/d, window: CALENDAR, max_wait: 0s}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy+formatOverride("bytes", "rate: 128KiB/d", time.Hour))
		handler := newBodyReadingHandler(limiter.Server)
		Equal(t, "status of the first upload", postUpload(handler, 128<<10, true).Code, http.StatusOK)
		response := postUpload(handler, 100, isControl)
		Equal(t, "status of the second upload", response.Code, http.StatusTooManyRequests)
		if response.Header().Get("Retry-After") == "" {
			t.Errorf("Retry-After is missing, expected 24h; the body is %q", response.Body)
		}
		time.Sleep(24 * time.Hour)
		Equal(t, "status of the retry after 24h", postUpload(handler, 100, isControl).Code, http.StatusOK)
	})
}

// In the control the override has the limit's burst.
func TestUploadRefusedUnderSmallerBurstThatEnds_RetryAfterDelaySucceeds(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		quota := "rate: 1KiB/s, burst: 16384"
		if isControl {
			quota = "rate: 1KiB/s, burst: 65536"
		}
		policy := ServerLimits("{name: bytes, unit: BYTES, rate: 1KiB/s, burst: 65536, max_wait: 0s}")
		limiter := NewLimiter(t, interceptor.ServerConfig{}, policy+formatOverride("bytes", quota, 5*time.Second))
		handler := newBodyReadingHandler(limiter.Server)
		Equal(t, "status of the first upload", postUpload(handler, 16<<10, true).Code, http.StatusOK)
		response := postUpload(handler, 64<<10, true)
		Equal(t, "status of the second upload", response.Code, http.StatusTooManyRequests)
		seconds, err := strconv.Atoi(response.Header().Get("Retry-After"))
		RequireNoError(t, err)
		time.Sleep(time.Duration(seconds) * time.Second)
		Equal(t, "status of the retry after "+strconv.Itoa(seconds)+"s", postUpload(handler, 64<<10, true).Code, http.StatusOK)
	})
}
