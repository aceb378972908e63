package regression_test

// Admit and Limit inside an interceptor leave its decision as it is, and add only the limits of other keys.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

func TestLimitAsInnerEntryPoint_AuthenticationSetsKey_ChargesUser(t *testing.T) {
	limiter := NewLimiter(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits("{name: calls, rate: 2/h}"))
	limiter.Unary() // with two, every RPC passes its call on
	admittedCount := 0
	for i := range 50 {
		ctx := grpc.NewContextWithServerTransportStream(From(fmt.Sprint("192.0.2.", i+1)), methodStream{method: Unary})
		RequireNoError(t, limiter.Handle(ctx, Unary, &message{}, func(ctx context.Context) {
			if limiter.Limit(metadata.NewIncomingContext(ctx, metadata.Pairs("user", "alice"))) == nil {
				admittedCount++
			}
		}))
	}
	Equal(t, "admitted calls of one user", admittedCount, 2)
}

func TestAdmitInUnaryHandler_ResponseIsCharged(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: replies, rate: 2/h, unit: RESPONSE_MESSAGES}"))
		admittedCount := 0
		for range 12 {
			request := &message{}
			if limiter.Handle(alice, Unary, request, func(ctx context.Context) {
				if isNested {
					requireGrant(ctx, t, limiter.Server, Unary, request).Done(nil)
				}
			}) == nil {
				admittedCount++
			}
		}
		Equal(t, fmt.Sprint("responses, isNested=", isNested), admittedCount, 2)
	}
}

func TestAdmitInServerStreamHandler_RequestIsChargedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 100/h}, {name: messages, rate: 12/h, unit: MESSAGES, max_wait: 0s}"))
		service := echoService{handle: func(ctx context.Context, request *message) error {
			grant, err := limiter.Admit(ctx, serverStream, request)
			if err == nil {
				grant.Done(nil)
			}
			return err
		}}
		Equal(t, "streams with a reply", countServerStreams(t, service, 12, newEmptyRequest, limiter.Stream()), 12)
	})
}

func TestLimitInsideDeferredStream_PaysOnce(t *testing.T) {
	for _, hasCost := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var config interceptor.ServerConfig
			if hasCost {
				config.Cost = func(context.Context, string, any) int { return 1 }
			}
			limiter := Build(t, config, ServerLimits("{name: calls, rate: 12/h}"))
			inner := func(srv any, s grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				if err := limiter.Limit(s.Context()); err != nil {
					return err
				}
				return next(srv, s)
			}
			Equal(t, fmt.Sprint("streams with a reply, hasCost=", hasCost), countServerStreams(t, &Echo{}, 12, newEmptyRequest, limiter.Stream(), inner), 12)
		})
	}
}

func TestLimitInsideUnary_CostFunction_KeepsCost(t *testing.T) {
	for _, callsLimit := range []bool{false, true} {
		t.Run(fmt.Sprint("callsLimit=", callsLimit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{Cost: func(_ context.Context, _ string, req any) int {
					request, _ := req.(*message)
					return len(request.GetTags())
				}}, ServerLimits("{name: calls, rate: 100/h}"))
				inner := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					if callsLimit {
						if err := limiter.Limit(ctx); err != nil {
							return nil, err
						}
					}
					return next(ctx, req)
				}
				echo := &Echo{}
				client := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.ChainUnaryInterceptor(limiter.Unary(), inner))))
				for range 100 {
					_, _ = client.Unary(t.Context(), &message{Tags: make([]string, 10)})
				}
				Equal(t, "admitted calls of cost 10", echo.Calls.Load(), 10)
			})
		})
	}
}

func TestLimitInsideUnary_ShadowPermitStaysHeld(t *testing.T) {
	for _, callsLimit := range []bool{false, true} {
		t.Run(fmt.Sprint("callsLimit=", callsLimit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				events := new(Events)
				limiter := Build(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}}, ServerLimits("{name: permits, max_in_flight: 1, shadow: true}"))
				inner := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
					if callsLimit {
						if err := limiter.Limit(ctx); err != nil {
							return nil, err
						}
					}
					return next(ctx, req)
				}
				echo := &Echo{OnUnary: func(context.Context, *message) error { time.Sleep(time.Second); return nil }}
				client := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.ChainUnaryInterceptor(limiter.Unary(), inner))))
				var group sync.WaitGroup
				for range 5 {
					group.Go(func() { _, _ = client.Unary(t.Context(), &message{}) })
					synctest.Wait()
				}
				group.Wait()
				Equal(t, "ShadowRefused events", len(events.With(interceptor.ShadowRefused)), 4)
			})
		})
	}
}

type streamService struct {
	testv1.UnimplementedEchoServer
	handle func(*message, testv1.Echo_ServerStreamServer) error
}

func (s streamService) ServerStream(request *message, stream testv1.Echo_ServerStreamServer) error {
	return s.handle(request, stream)
}

func connectStreamService(t *testing.T, limiter *interceptor.Server, handle func(*message, testv1.Echo_ServerStreamServer) error) testv1.EchoClient {
	server := grpc.NewServer(grpc.StreamInterceptor(limiter.Stream()))
	testv1.RegisterEchoServer(server, streamService{handle: handle})
	return testv1.NewEchoClient(Connect(t, server))
}

func countReplies(t *testing.T, client testv1.EchoClient) (replyCount int) {
	stream, err := client.ServerStream(t.Context(), &message{})
	for ; err == nil; replyCount++ {
		_, err = stream.Recv()
	}
	t.Log("the stream ended with:", err)
	return replyCount - 1
}

func TestAdmitInServerStreamHandler_ContextEnds_ResponsesArePaced(t *testing.T) {
	for _, hasTimeout := range []bool{false, true} {
		t.Run(fmt.Sprint("hasTimeout=", hasTimeout), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: replies, rate: 1/s, unit: RESPONSE_MESSAGES}"))
				runQuery := func(ctx context.Context, request *message) error {
					if hasTimeout {
						var cancel context.CancelFunc
						ctx, cancel = context.WithTimeout(ctx, time.Minute)
						defer cancel()
					}
					grant, err := limiter.Admit(ctx, serverStream, request)
					if err == nil {
						grant.Done(nil)
					}
					return err
				}
				client := connectStreamService(t, limiter, func(request *message, stream testv1.Echo_ServerStreamServer) error {
					err := runQuery(stream.Context(), request)
					for i := 0; i < 5 && err == nil; i++ {
						err = stream.Send(request)
					}
					return err
				})
				Equal(t, "replies", countReplies(t, client), 5)
			})
		})
	}
}

func TestAdmitInServerStreamHandler_SpentBudget_SendFails(t *testing.T) {
	for _, callsAdmit := range []bool{false, true} {
		t.Run(fmt.Sprint("callsAdmit=", callsAdmit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
				client := connectStreamService(t, limiter, func(request *message, stream testv1.Echo_ServerStreamServer) (err error) {
					if callsAdmit {
						grant, err := limiter.Admit(stream.Context(), serverStream, request)
						if err != nil {
							return err
						}
						defer grant.Done(nil)
					}
					for i := 0; i < 100 && err == nil; i++ {
						err = errors.Join(interceptor.Charge(stream.Context(), "tokens", 100), stream.Send(request))
					}
					return err
				})
				Equal(t, "replies of 100 tokens each", countReplies(t, client), 10)
			})
		})
	}
}

func TestAdmitInServerStreamHandler_RequestsQueued_KeepsMessageToken(t *testing.T) {
	for _, callsAdmit := range []bool{false, true} {
		t.Run(fmt.Sprint("callsAdmit=", callsAdmit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: messages, rate: 1/s, unit: MESSAGES}"))
				client := connectStreamService(t, limiter, func(request *message, stream testv1.Echo_ServerStreamServer) error {
					time.Sleep(10 * time.Millisecond)
					if callsAdmit {
						grant, err := limiter.Admit(stream.Context(), serverStream, request)
						if err != nil {
							return err
						}
						defer grant.Done(nil)
					}
					return stream.Send(request)
				})
				var replyCount atomic.Int64
				var group sync.WaitGroup
				for range 5 {
					group.Go(func() { replyCount.Add(int64(countReplies(t, client))) })
					synctest.Wait()
				}
				group.Wait()
				Equal(t, "streams with a reply", replyCount.Load(), 5)
			})
		})
	}
}

func TestAdmitWithinCall_AnotherKey_CountsThereAndGlobalLimitOnce(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")},
		ServerLimits("{name: calls, rate: 10/d}, {name: messages, rate: 10/d, unit: MESSAGES}, {name: all, rate: 10/d, key: global}"))
	outer := requireGrant(alice, t, limiter, Unary, nil)
	defer outer.Done(nil)
	middle := requireGrant(metadata.NewIncomingContext(outer.Context(), metadata.Pairs("user", "bob")), t, limiter, Unary, nil)
	defer middle.Done(nil)
	inner := requireGrant(metadata.NewIncomingContext(middle.Context(), nil), t, limiter, Unary, nil)
	defer inner.Done(nil)
	for _, grant := range []*interceptor.Grant{outer, middle, inner} {
		RequireNoError(t, grant.Received(&message{}))
	}
	for _, label := range []string{aliceLabel, "user:bob"} {
		Equal(t, "calls of "+label, getBalance(t, limiter, "calls", label), 9)
		Equal(t, "messages of "+label, getBalance(t, limiter, "messages", label), 9)
	}
	Equal(t, "calls of all", getBalance(t, limiter, "all", ""), 9)
}

const bidiMethod = testv1.Echo_Bidi_FullMethodName

// endlessStream receives copies of request without end, and discards what is sent.
type endlessStream struct {
	grpc.ServerStream
	ctx     context.Context
	request *message
}

func (s endlessStream) Context() context.Context { return s.ctx }
func (s endlessStream) SendMsg(any) error        { return nil }
func (s endlessStream) RecvMsg(m any) error {
	m.(*message).Text, m.(*message).Data = s.request.Text, s.request.Data
	return nil
}

func serveHTTPRequest(limiter *interceptor.Server, method string, handle func(context.Context)) {
	middleware := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return method }})
	middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { handle(r.Context()) })).
		ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil))
}

func TestAdmitBetweenTwoEntryPoints_PaysOnce(t *testing.T) {
	for _, limit := range []string{"rate: 12/h", "max_in_flight: 1"} {
		for _, middle := range []string{"none", "admit", "readmit"} {
			t.Run(limit+"/"+middle, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, "+limit+"}"))
				limiter.Unary()
				admittedCount := 0
				for range 12 {
					request := &message{}
					_ = limiter.Handle(alice, Unary, request, func(ctx context.Context) {
						if middle != "none" {
							grant := requireGrant(ctx, t, limiter.Server, Unary, request)
							defer grant.Done(nil)
							ctx = grant.Context()
							if middle == "readmit" {
								if inner, err := grant.Readmit(ctx, Unary, request); err == nil {
									admittedCount++
									inner.Done(nil)
								}
								return
							}
						}
						_ = limiter.Handle(ctx, Unary, request, func(context.Context) { admittedCount++ })
					})
				}
				Equal(t, "admitted calls", admittedCount, 12)
			})
		}
	}
}

func TestAdmitInsideHTTPLimit_CountsStreamMessages(t *testing.T) {
	for _, unit := range []string{"MESSAGES", "BYTES", "RESPONSE_MESSAGES", "CUSTOM"} {
		for _, outerMethod := range []string{"", bidiMethod} {
			t.Run(fmt.Sprint(unit, "/hasMethod=", outerMethod != ""), func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: limit, rate: 10/h, max_wait: 0s, unit: "+unit+"}"))
				messageCount := 0
				serveHTTPRequest(limiter, outerMethod, func(ctx context.Context) {
					grant := requireGrant(ctx, t, limiter, bidiMethod, nil)
					defer grant.Done(nil)
					for messageCount < 100 && grant.Received(&message{Text: "a"}) == nil && grant.Sending(&message{}) == nil {
						messageCount++
						if unit == "CUSTOM" {
							RequireNoError(t, interceptor.Charge(grant.Context(), "limit", 1))
						}
					}
				})
				if messageCount > 10 {
					t.Errorf("messageCount = %d, expected at most 10", messageCount)
				}
			})
		}
	}
}

func TestAdmitWithoutKey_ChargeReachesOuterKey(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		t.Run(fmt.Sprint("field/isNested=", isNested), func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, `methods: {`+serverStream[1:]+`: {limits: [{name: tokens, rate: 10/h, unit: CUSTOM, key: "field:text"}]}}`)
			handledCount := 0
			for range 20 {
				_ = limiter.Stream()(nil, endlessStream{ctx: alice, request: &message{Text: "acme"}}, &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true},
					func(_ any, stream grpc.ServerStream) error {
						ctx := stream.Context()
						if isNested {
							grant := requireGrant(ctx, t, limiter, serverStream, nil)
							defer grant.Done(nil)
							ctx = grant.Context()
						}
						if err := stream.RecvMsg(&message{}); err != nil {
							return err
						}
						handledCount++
						return interceptor.Charge(ctx, "tokens", 5)
					})
			}
			Equal(t, "handled calls", handledCount, 2)
		})
		t.Run(fmt.Sprint("metadata/isNested=", isNested), func(t *testing.T) {
			limiter := NewLimiter(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits("{name: tokens, rate: 10/h, unit: CUSTOM}"))
			handledCount := 0
			for range 20 {
				request := &message{}
				_ = limiter.Handle(From("192.0.2.1", "user", "acme"), Unary, request, func(ctx context.Context) {
					ctx = metadata.NewIncomingContext(ctx, metadata.MD{}) // authentication removes the credential
					if isNested {
						grant := requireGrant(ctx, t, limiter.Server, Unary, request)
						defer grant.Done(nil)
						ctx = grant.Context()
					}
					handledCount++
					RequireNoError(t, interceptor.Charge(ctx, "tokens", 5))
				})
			}
			Equal(t, "handled calls", handledCount, 2)
		})
	}
}

func TestAdmitWithAnotherKey_SpentBudgetEndsStream(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user")}, ServerLimits("{name: tokens, rate: 10/h, unit: CUSTOM}"))
	messageCount := 0
	_ = limiter.Stream()(nil, endlessStream{ctx: alice, request: &message{}}, &grpc.StreamServerInfo{FullMethod: bidiMethod, IsClientStream: true, IsServerStream: true},
		func(_ any, stream grpc.ServerStream) error {
			grant := requireGrant(metadata.NewIncomingContext(stream.Context(), metadata.Pairs("user", "acme")), t, limiter, bidiMethod, nil)
			defer grant.Done(nil)
			for messageCount < 100 && stream.RecvMsg(&message{}) == nil {
				messageCount++
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 5))
			}
			return nil
		})
	Equal(t, "handled messages", messageCount, 2)
}

func TestReserveThroughNestedAdmit_StreamStillReceives(t *testing.T) {
	for _, isNested := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: tokens, rate: 10/h, unit: CUSTOM}"))
			err := limiter.Stream()(nil, endlessStream{ctx: alice, request: &message{}}, &grpc.StreamServerInfo{FullMethod: bidiMethod, IsClientStream: true, IsServerStream: true},
				func(_ any, stream grpc.ServerStream) error {
					ctx := stream.Context()
					if isNested {
						grant := requireGrant(ctx, t, limiter, bidiMethod, nil)
						defer grant.Done(nil)
						ctx = grant.Context()
					}
					RequireNoError(t, interceptor.Reserve(ctx, "tokens", 10))
					return stream.RecvMsg(&message{})
				})
			if err != nil {
				t.Errorf("isNested=%v: RecvMsg returned %v, expected nil", isNested, err)
			}
		})
	}
}

func TestChargeThroughNestedAdmit_AfterTakeover_ChargesBudget(t *testing.T) {
	for _, hasInner := range []bool{false, true} {
		t.Run(fmt.Sprint("hasInner=", hasInner), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
				limiter.Unary()
				request := &message{}
				RequireNoError(t, limiter.Handle(alice, Unary, request, func(ctx context.Context) {
					grant := requireGrant(ctx, t, limiter.Server, Unary, request)
					defer grant.Done(nil)
					if hasInner {
						RequireNoError(t, limiter.Handle(ctx, Unary, request, func(context.Context) {}))
					}
					RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 100))
				}))
				Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 900)
			})
		})
	}
}

func TestAdmitBetweenEntryPoints_InnerEntryPointDecidesAgain(t *testing.T) {
	for _, callsAdmit := range []bool{false, true} {
		for _, change := range []string{"key", "tier"} {
			t.Run(fmt.Sprint(change, "/callsAdmit=", callsAdmit), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					config := interceptor.ServerConfig{Key: keyfunc.Metadata("user"), Tier: func(ctx context.Context) string {
						return strings.Join(metadata.ValueFromIncomingContext(ctx, "tier"), "")
					}}
					limiter := NewLimiter(t, config, ServerLimits("{name: calls, rate: 10/h, tiers: {suspended: {rate: 0/s}}}"))
					limiter.Unary()
					admittedCount := 0
					for i := range 20 {
						request := &message{}
						_ = limiter.Handle(alice, Unary, request, func(ctx context.Context) {
							if callsAdmit {
								grant := requireGrant(ctx, t, limiter.Server, Unary, request)
								defer grant.Done(nil)
								ctx = grant.Context()
							}
							if change == "key" {
								ctx = withUser(ctx, fmt.Sprint("user", i))
							} else {
								ctx = metadata.NewIncomingContext(ctx, metadata.Pairs("tier", "suspended"))
							}
							_ = limiter.Handle(ctx, Unary, request, func(context.Context) { admittedCount++ })
						})
					}
					Equal(t, "admitted calls", admittedCount, map[string]int{"key": 20, "tier": 0}[change])
				})
			})
		}
	}
}

func TestReadmitOfNestedGrant_AnotherMethod_HoldsOnePermit(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: permits, max_in_flight: 1}"))
	request := &message{}
	outer := requireGrant(alice, t, limiter, Unary, request)
	defer outer.Done(nil)
	nested := requireGrant(outer.Context(), t, limiter, Unary, request)
	defer nested.Done(nil)
	inner, err := nested.Readmit(nested.Context(), Other, request)
	RequireNoError(t, err)
	inner.Done(nil)
}

func TestAdmitInsideHTTPLimit_BodyAndResponseStayCharged(t *testing.T) {
	for _, callsAdmit := range []bool{false, true} {
		t.Run(fmt.Sprint("callsAdmit=", callsAdmit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{},
					ServerLimits("{name: uploads, rate: 1000/h, burst: 1000, unit: BYTES}, {name: downloads, rate: 1000/h, burst: 1000, unit: RESPONSE_BYTES}"))
				middleware := httplimit.Middleware(limiter, httplimit.Config{Method: func(*http.Request) string { return Unary }})
				postBody(middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if callsAdmit {
						defer requireGrant(r.Context(), t, limiter, Unary, r).Done(nil)
					}
					discardBody(w, r)
					_, _ = w.Write(make([]byte, 500))
				})), strings.NewReader(strings.Repeat("a", 500)))
				Equal(t, "balance of uploads", getBalance(t, limiter, "uploads", aliceLabel), 500)
				Equal(t, "balance of downloads", getBalance(t, limiter, "downloads", aliceLabel), 500)
			})
		})
	}
}

// The control calls Admit before the request is read.
func TestAdmitWithNilInServerStreamHandler_AfterRequestIsRead_PaysOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/h}, {name: permits, max_in_flight: 1}"))
		info := &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true}
		err := limiter.Stream()(nil, requestStream{ctx: alice}, info, func(_ any, stream grpc.ServerStream) error {
			if !isControl {
				RequireNoError(t, stream.RecvMsg(&message{}))
			}
			grant, err := limiter.Admit(stream.Context(), serverStream, nil)
			if err == nil {
				grant.Done(nil)
			}
			return err
		})
		RequireNoError(t, err)
		Equal(t, "balance", getBalance(t, limiter.Server, "calls", aliceLabel), 9)
	})
}
