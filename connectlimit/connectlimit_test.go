package connectlimit_test

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

type config = interceptor.ServerConfig

const pushback = "grpc-retry-pushback-ms"

func refusal(t *testing.T, err error) interceptor.Refusal {
	t.Helper()
	r, ok := connectlimit.AsRefusal(err)
	if !ok {
		t.Fatalf("got %v, expected a refusal", err)
	}
	return r
}

func passes(t *testing.T, call caller, method string, m *message, n int, header ...string) (passed int) {
	t.Helper()
	for range n {
		if _, err := call(method, m, 1, header...); err == nil {
			passed++
		} else {
			refusal(t, err)
		}
	}
	return passed
}

func TestEveryShapeIsRefusedWithTheSameDetails(t *testing.T) {
	for location, guard := range map[string]func(*echo, *interceptor.Server) http.Handler{
		"the option": func(e *echo, l *interceptor.Server) http.Handler { return e.routes(connectlimit.HandlerOption(l)) },
		"httplimit": func(e *echo, l *interceptor.Server) http.Handler {
			return httplimit.Middleware(l, httplimit.Config{})(e.routes())
		},
	} {
		t.Run(location, func(t *testing.T) {
			forEachShape(t, func(t *testing.T, protocol, method string, serve func(http.Handler) caller) {
				e := &echo{}
				call := serve(guard(e, Build(t, config{}, ServerLimits("{name: each, rate: 2/40s, window: SLIDING}"))))
				Equal(t, "passed", passes(t, call, method, &message{}, 2), 2)
				meta, err := call(method, &message{}, 1)
				r := refusal(t, err)
				Contains(t, err.Error(), `rate limit "each" exceeded (2/40s, sliding)`)
				Equal(t, "refusal", fmt.Sprint(r.Limit, r.Reason, r.Burst, r.RetryAfter > time.Second, e.handled.Load()), "eachRATE_LIMIT_EXCEEDED2 true 2")
				if plain := strings.HasPrefix(protocol, "connect"); plain {
					Equal(t, "Retry-After", meta.Get("Retry-After"), fmt.Sprint(int((r.RetryAfter+time.Second-1)/time.Second)))
				} else {
					Equal(t, "pushback", meta.Get(pushback), fmt.Sprint(r.RetryAfter.Milliseconds()))
				}
			})
		})
	}
}

func TestBehindHTTPLimitWithTheSameLimiterACallPaysOnce(t *testing.T) {
	forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
		l := NewLimiter(t, config{}, "server: {cost: 2, limits: [{name: calls, rate: 6/d, window: SLIDING}, {name: concurrency, max_in_flight: 1, max_wait: 10s}, "+
			"{name: bytes, rate: 9000/100d, unit: BYTES}, {name: sent, rate: 90/100d, unit: RESPONSE_MESSAGES}]}")
		call := serve(httplimit.Middleware(l.Server, httplimit.Config{})((&echo{}).routes(connectlimit.HandlerOption(l.Server))))
		Equal(t, "passed", passes(t, call, method, &message{Data: make([]byte, 997)}, 5), 3)
		for name, expected := range map[string]int{"bytes": 6000, "sent": map[bool]int{true: 84, false: 87}[method == serverStream]} {
			left, err := l.Peek(t.Context(), name, "ip:127.0.0.1")
			RequireNoError(t, err)
			Equal(t, name, int(left[0].Tokens), expected)
		}
	})
}

func TestARefusalInMidStreamIsTheResultAndInvitesNoRetry(t *testing.T) {
	forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
		unit, handled := "MESSAGES", int64(1)
		switch method {
		case Unary:
			return
		case serverStream:
			unit = "RESPONSE_MESSAGES"
		}
		e := &echo{}
		meta, err := serve(e.routes(connectlimit.HandlerOption(Build(t, config{}, ServerLimits("{rate: 1/30s, max_wait: 0s, unit: "+unit+"}")))))(method, &message{}, 3)
		Equal(t, "refusal", fmt.Sprint(refusal(t, err).Unit, " ", meta.Get(pushback), " ", e.handled.Load()), fmt.Sprint(unit, " -1 ", handled))
	})
}

func TestReservationsAndWhatIsLeft(t *testing.T) {
	forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
		call := serve((&echo{each: func(ctx context.Context) error {
			if err := interceptor.Reserve(ctx, "tokens", 60); err != nil {
				return err
			}
			return interceptor.Charge(ctx, "tokens", 45)
		}}).routes(connectlimit.HandlerOption(Build(t, config{ReportRemaining: true}, ServerLimits("{name: tokens, rate: 100/d, window: SLIDING, unit: CUSTOM, key: 'field:text'}")))))
		meta, err := call(method, &message{Text: "a"}, 1)
		RequireNoError(t, err)
		Equal(t, "remaining", meta.Get("grpclimit-remaining"), "55")
		meta, err = call(method, &message{Text: "a"}, 1)
		Equal(t, "refusal", refusal(t, err).Limit+meta.Get(pushback), "tokens-1")
		_, err = call(method, &message{Text: "b"}, 1)
		Equal(t, "the request gives a key", err == nil, method == Unary || method == serverStream)
	})
}

func TestKeysAndAnnotationsAreThoseOfGRPC(t *testing.T) {
	forEachClient(t, func(t *testing.T, protocol string, serve func(http.Handler) caller) {
		binary := connect.EncodeBinaryHeader([]byte{0, 255}) + "="
		if protocol == "grpc-go" {
			binary = "\x00\xff"
		}
		for key, c := range map[string]struct {
			header []string
			label  string
		}{
			"ip":              {[]string{"x-forwarded-for", "198.51.100.9"}, "ip:198.51.100.9"},
			"network":         {nil, "network:127.0.0.0/24"},
			"metadata:tenant": {[]string{"Tenant", "acme"}, "tenant:acme"},
			"metadata:id-bin": {[]string{"id-bin", binary}, "id-bin:AP8"},
			"metadata:host":   {nil, "host:127.0.0.1"},
		} {
			l := Build(t, config{IP: keyfunc.ForwardedIP(netip.MustParsePrefix("127.0.0.1/32"))}, ServerLimits("{rate: 5/d, key: '"+key+"'}"))
			Equal(t, "passed", passes(t, serve((&echo{}).routes(connectlimit.HandlerOption(l))), Unary, &message{}, 2, c.header...), 2)
			left, err := l.Peek(t.Context(), "server", c.label)
			RequireNoError(t, err)
			Equal(t, key, int(left[0].Tokens), 3)
		}
		annotated := serve((&echo{}).routes(connectlimit.HandlerOption(Build(t, config{Services: []string{"test.v1.Annotated"}}, ""))))
		Equal(t, "passed", passes(t, annotated, testv1.Annotated_Tight_FullMethodName, &message{}, 4), 2)
	})
}

func TestEachCertificateHasItsOwnBudget(t *testing.T) {
	trusted := x509.NewCertPool()
	var certificates []tls.Certificate
	for _, name := range []string{"web.example", "batch.example"} {
		public, private, err := ed25519.GenerateKey(nil)
		RequireNoError(t, err)
		template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
		der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
		RequireNoError(t, err)
		leaf, err := x509.ParseCertificate(der)
		RequireNoError(t, err)
		trusted.AddCert(leaf)
		certificates = append(certificates, tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private})
	}
	limiter := Build(t, config{Key: keyfunc.TLSIdentity()}, ServerLimits("{rate: 2/d, overrides: {'tls:batch.example': {rate: 3/d}}}"))
	server := httptest.NewTestServer(t, connectlimit.WithTLS((&echo{}).routes(connectlimit.HandlerOption(limiter))))
	server.EnableHTTP2, server.TLS = true, &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: trusted}
	server.StartTLS()
	for i, certificate := range certificates {
		transport := server.Client().Transport.(*http.Transport).Clone()
		defer transport.CloseIdleConnections()
		transport.TLSClientConfig.Certificates = []tls.Certificate{certificate}
		Equal(t, "passed", passes(t, connectCaller(t, &http.Client{Transport: transport}, server.URL), []string{Unary, bidi}[i], &message{}, 5), 2+i)
	}
}

func TestOverloadShedsUnaryCallsAndNoPermitOutlivesAPanic(t *testing.T) {
	forEachClient(t, func(t *testing.T, _ string, serve func(http.Handler) caller) {
		e, shed := &echo{}, make(chan struct{})
		e.each = func(context.Context) error {
			if e.handled.Load() == 1 {
				panic(http.ErrAbortHandler)
			}
			<-shed
			return nil
		}
		call := serve(e.routes(connectlimit.HandlerOption(Build(t, config{}, ServerLimits("{adaptive: true, max_in_flight: 1}")))))
		_, err := call(Unary, &message{}, 1)
		RequireErrorContains(t, err)
		var calls sync.WaitGroup
		release := sync.OnceFunc(func() { close(shed) })
		for range 40 { // more than the queue holds
			calls.Go(func() {
				if _, err := call(Unary, &message{}, 1); err != nil {
					r, _ := connectlimit.AsRefusal(err)
					Equal(t, "reason", r.Reason, "OVERLOADED")
					release()
				}
			})
		}
		calls.Wait()
		Equal(t, "some were served", e.handled.Load() > 1, true)
	})
}

func TestPlainJSONGetsA429AndAHandlersOwnErrorIsLeftAlone(t *testing.T) {
	e := &echo{each: func(context.Context) error { return connect.NewError(connect.CodeNotFound, nil) }}
	limiter := Build(t, config{}, ServerLimits("{rate: 2/d}"))
	server := listen(t, httplimit.Middleware(limiter, httplimit.Config{})(e.routes(connectlimit.HandlerOption(limiter))))
	for _, expected := range []string{"404 false", "404 false", "429 true"} {
		response, err := server.Client().Post(server.URL+Unary, "application/json", strings.NewReader("{}"))
		RequireNoError(t, err)
		response.Body.Close()
		Equal(t, "response", fmt.Sprint(response.StatusCode, response.Header.Get("Retry-After") != ""), expected)
	}
}

func TestALimiterThatMeetsACallTwiceChargesItOnce(t *testing.T) {
	for name, guard := range map[string]func(*echo, *interceptor.Server) http.Handler{
		"the option twice": func(e *echo, l *interceptor.Server) http.Handler {
			return e.routes(connectlimit.HandlerOption(l), connectlimit.HandlerOption(l))
		},
		"httplimit in front": func(e *echo, l *interceptor.Server) http.Handler {
			return httplimit.Middleware(l, httplimit.Config{})(e.routes(connectlimit.HandlerOption(l)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
				l := NewLimiter(t, config{}, "server: {limits: [{name: calls, rate: 9/100d}, {name: tokens, rate: 1000/100d, unit: CUSTOM}]}\n"+
					"methods: {test.v1.Echo/Other: {skip: [tokens]}}")
				call := serve(guard(&echo{each: func(ctx context.Context) error {
					return cmp.Or(interceptor.Reserve(ctx, "tokens", 400), interceptor.Charge(ctx, "tokens", 300))
				}}, l.Server))
				Equal(t, "passed", passes(t, call, method, &message{}, 2)+passes(t, call, Other, &message{}, 1), 3)
				for name, expected := range map[string]int{"calls": 6, "tokens": 400} {
					left, err := l.Peek(t.Context(), name, "ip:127.0.0.1")
					RequireNoError(t, err)
					Equal(t, name, int(left[0].Tokens), expected)
				}
			})
		})
	}
}

func TestBehindHTTPLimitObserversHearOfACallOnce(t *testing.T) {
	for _, limits := range []string{"", ", {name: other, rate: 1/100d, shadow: true}", ", {name: other, max_in_flight: 1, max_wait: 10s}", ", {name: other, rate: 9/100d, key: 'field:text'}"} {
		forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
			events := &Events{}
			l := Build(t, config{Observers: []interceptor.Observer{events}}, ServerLimits("{name: calls, rate: 9/100d, key: 'metadata:absent'}"+limits))
			call := serve(httplimit.Middleware(l, httplimit.Config{})((&echo{}).routes(connectlimit.HandlerOption(l))))
			Equal(t, "passed", passes(t, call, method, &message{Text: "a"}, 3), 3)
			counts := map[string]int{}
			for _, outcome := range []interceptor.Outcome{interceptor.Admitted, interceptor.Delayed, interceptor.ShadowRefused, interceptor.KeyMissing} {
				for _, event := range events.With(outcome) {
					counts[fmt.Sprint(event.Limit, outcome == interceptor.KeyMissing)]++
				}
			}
			for what, count := range counts {
				Equal(t, what+limits, count, 3)
			}
			Equal(t, "the key was missing", counts["callstrue"], 3)
		})
	}
}

func TestAHandlersErrorKeepsWhatTheLimiterHasToSay(t *testing.T) {
	forEachShape(t, func(t *testing.T, _, method string, serve func(http.Handler) caller) {
		call := serve((&echo{each: func(ctx context.Context) error {
			if err := interceptor.Reserve(ctx, "tokens", 60); err != nil {
				wrapped := connect.NewError(connect.CodeResourceExhausted, err)
				wrapped.Meta().Set("own", "kept")
				return wrapped
			}
			return cmp.Or[error](interceptor.Charge(ctx, "tokens", 45), connect.NewError(connect.CodeNotFound, nil))
		}}).routes(connectlimit.HandlerOption(Build(t, config{ReportRemaining: true}, ServerLimits("{name: tokens, rate: 100/100d, unit: CUSTOM}")))))
		meta, err := call(method, &message{}, 1)
		Equal(t, "remaining after an error", fmt.Sprint(err != nil, meta.Values("grpclimit-remaining")), "true [55]")
		meta, err = call(method, &message{}, 1)
		Equal(t, "a wrapped refusal", fmt.Sprint(refusal(t, err).Limit, meta.Values(pushback), meta.Values("own"), meta.Values("grpclimit-remaining")), "tokens[-1] [kept] []")
	})
}

func TestANilLimiterFailsAtStartUp(t *testing.T) {
	for _, set := range []func(){func() { connectlimit.HandlerOption(nil) }, func() { httplimit.Middleware(nil, httplimit.Config{}) }} {
		func() {
			defer func() { Contains(t, fmt.Sprint(recover()), "the limiter is nil") }()
			set()
		}()
	}
}
