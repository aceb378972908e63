package regression_test

// The opening of a stream is decided at the right time and under the right key, and leaks nothing.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"connectrpc.com/connect"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestServerStream_ShadowLimitNeedsRequest_EnforcedLimitIsNotDeferred(t *testing.T) {
	for _, shadow := range []string{"", `, {name: trial, rate: 5/s, key: "field:text", shadow: true}`} {
		synctest.Test(t, func(t *testing.T) {
			l := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 2/h}"+shadow))
			authCount := 0
			auth := func(any, grpc.ServerStream, *grpc.StreamServerInfo, grpc.StreamHandler) error {
				authCount++
				return status.Error(codes.Unauthenticated, "bad token")
			}
			client := testv1.NewEchoClient(Connect(t, NewServer(&Echo{}, grpc.ChainStreamInterceptor(l.Stream(), auth))))
			for range 20 {
				if stream, err := client.ServerStream(t.Context(), &message{}); err == nil {
					_, _ = stream.Recv()
				}
			}
			Equal(t, "streams past the limiter with"+shadow, authCount, 2)
		})
	}
}

func TestServerStream_ReserveBeforeRequest_KeyIsStillReadFromRequest(t *testing.T) {
	for _, reserves := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			l := Build(t, interceptor.ServerConfig{}, ServerLimits(`{name: calls, rate: 1/h, key: "field:text"}, {name: tokens, rate: 1000/h, unit: CUSTOM, key: "field:text"}`))
			meter := func(srv any, s grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				if reserves {
					RequireNoError(t, interceptor.Reserve(s.Context(), "tokens", 1))
				}
				return next(srv, s)
			}
			echo := &Echo{}
			client := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.ChainStreamInterceptor(l.Stream(), meter))))
			for i := range 5 {
				if stream, err := client.ServerStream(t.Context(), &message{Text: fmt.Sprint("account", i)}); err == nil {
					_, _ = stream.Recv()
				}
			}
			Equal(t, fmt.Sprint("accounts admitted, reserves=", reserves), echo.Calls.Load(), 5)
		})
	}
}

func TestClientStream_LaterInterceptorPanics_ReleasesPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pacer, err := interceptor.NewClient(interceptor.ClientConfig{Policy: Policy(t, ServerLimits("{name: permits, max_in_flight: 1}"))})
		RequireNoError(t, err)
		func() {
			defer func() { _ = recover() }()
			_, _ = pacer.Stream()(context.Background(), &grpc.StreamDesc{ClientStreams: true}, nil, testv1.Echo_Bidi_FullMethodName,
				func(context.Context, *grpc.StreamDesc, *grpc.ClientConn, string, ...grpc.CallOption) (grpc.ClientStream, error) {
					panic("later interceptor")
				})
		}()
		err = pacer.Unary()(context.Background(), Unary, &message{}, nil, nil, func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil })
		Equal(t, "next call", err, nil)
	})
}

func TestPacedMessage_OtherLimitIsSpentMeanwhile_EndsStream(t *testing.T) {
	for name, limit := range map[string]string{
		"CUSTOM":      "{name: budget, rate: 2/h, unit: CUSTOM, window: CALENDAR}",
		"max_wait 0s": "{name: budget, rate: 2/h, unit: MESSAGES, window: CALENDAR, max_wait: 0s}",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(limit)+`
methods:
  test.v1.Echo/Bidi: {limits: [{name: pace, rate: 1/s, unit: MESSAGES}]}`)
				stream := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
				defer stream.Done(nil)
				RequireNoError(t, stream.Received(&message{}))
				go func() { // spends the budget while the second message waits for pace
					time.Sleep(500 * time.Millisecond)
					call := requireGrant(alice, t, limiter, Unary, &message{})
					if name == "CUSTOM" {
						RequireNoError(t, interceptor.Charge(call.Context(), "budget", 2))
					}
					call.Done(nil)
				}()
				start := time.Now()
				_, isRefused := interceptor.AsRefusal(stream.Received(&message{}))
				Equal(t, "isRefused", isRefused, true)
				Equal(t, "duration of Received", time.Since(start), time.Second)
			})
		})
	}
}

func TestFirstMessage_BudgetSpentSinceOpening_IsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: budget, rate: 100/month, unit: CUSTOM, window: CALENDAR}"))
		var streams []*interceptor.Grant
		for range 20 {
			streams = append(streams, requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil))
		}
		admittedCount := 0
		for _, stream := range streams {
			time.Sleep(time.Minute)
			if stream.Received(&message{}) == nil {
				admittedCount++
				RequireNoError(t, interceptor.Charge(stream.Context(), "budget", 100))
			}
			stream.Done(nil)
		}
		Equal(t, "admitted messages", admittedCount, 1)
		Equal(t, "balance", getBalance(t, limiter, "budget", aliceLabel), 0)
	})
}

// countServerStreams opens streamCount server streams in turn, and counts those that get a reply.
func countServerStreams(t *testing.T, service testv1.EchoServer, streamCount int, request func(int) *message, interceptors ...grpc.StreamServerInterceptor) (replyCount int) {
	server := grpc.NewServer(grpc.ChainStreamInterceptor(interceptors...))
	testv1.RegisterEchoServer(server, service)
	client := testv1.NewEchoClient(Connect(t, server))
	for i := range streamCount {
		stream, err := client.ServerStream(t.Context(), request(i))
		RequireNoError(t, err)
		if _, err := stream.Recv(); err == nil {
			replyCount++
		}
		synctest.Wait()
	}
	return replyCount
}

func newEmptyRequest(int) *message { return &message{} }

func TestServerStreamHandlerChangesKeyField_ResponseUsesOriginalKey(t *testing.T) {
	for _, clearsField := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(`{name: replies, rate: 1/h, unit: RESPONSE_MESSAGES, key: "field:text", max_wait: 0s}`))
			service := echoService{handle: func(_ context.Context, request *message) error {
				if clearsField {
					request.Text = ""
				}
				return nil
			}}
			newRequest := func(i int) *message { return &message{Text: fmt.Sprint("account", i)} }
			Equal(t, fmt.Sprint("accounts with a reply, clearsField=", clearsField), countServerStreams(t, service, 5, newRequest, limiter.Stream()), 5)
		})
	}
}

func TestReloadEnforcesFieldKeyWhileServerStreamsWait_UsesFieldKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limits = `{name: calls, rate: 1/s, max_wait: 1m}, {name: accounts, rate: 1/h, key: "field:text", shadow: %t}`
		limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits(fmt.Sprintf(limits, true)))
		echo := &Echo{}
		client := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.StreamInterceptor(limiter.Stream()))))
		for i := range 6 {
			_, err := client.ServerStream(t.Context(), &message{Text: fmt.Sprint("account", i)})
			RequireNoError(t, err)
			synctest.Wait()
		}
		limiter.Reload(ServerLimits(fmt.Sprintf(limits, false)))
		time.Sleep(2 * time.Minute)
		Equal(t, "accounts admitted", echo.Calls.Load(), 6)
	})
}

func TestChargeAboveReservation_FirstOverdraft_SendSucceeds(t *testing.T) {
	for _, reserves := range []bool{false, true} {
		t.Run(fmt.Sprint("reserves=", reserves), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(monthlyBudget))
				client := connectStreamService(t, limiter, func(request *message, stream testv1.Echo_ServerStreamServer) (err error) {
					if reserves {
						err = interceptor.Reserve(stream.Context(), "tokens", 1000)
					}
					for i := 0; i < 10 && err == nil; i++ {
						err = errors.Join(interceptor.Charge(stream.Context(), "tokens", 600), stream.Send(request))
					}
					return err
				})
				Equal(t, "replies of 600 tokens each", countReplies(t, client), 2)
			})
		})
	}
}

// It fails only under -race.
func TestSendDuringTakeoverByStream_HasNoDataRace(t *testing.T) {
	limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 1000000/s}"))
	for range 200 {
		outer := requireGrant(alice, t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		var sender sync.WaitGroup
		var isStopped atomic.Bool
		sender.Go(func() {
			for heartbeat := new(message); !isStopped.Load(); {
				_ = outer.Sending(heartbeat)
			}
		})
		inner := requireGrant(outer.Context(), t, limiter, testv1.Echo_Bidi_FullMethodName, nil)
		time.Sleep(100 * time.Microsecond)
		isStopped.Store(true)
		sender.Wait()
		inner.Done(nil)
		outer.Done(nil)
	}
}

func TestShadowBudget_DoesNotCountMessagesThatItWouldRefuse(t *testing.T) {
	for _, isShadow := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(fmt.Sprintf("{name: tokens, rate: 10/h, unit: CUSTOM, shadow: %v}", isShadow)))
			grant := requireGrant(alice, t, limiter, bidiMethod, nil)
			for i := 0; i < 100 && grant.Received(&message{}) == nil; i++ {
				RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 5))
			}
			grant.Done(nil)
			RequireNoError(t, limiter.Update(Policy(t, ServerLimits("{name: tokens, rate: 10/h, unit: CUSTOM}"))))
			Equal(t, fmt.Sprint("balance, isShadow=", isShadow), getBalance(t, limiter, "tokens", aliceLabel), 0)
		})
	}
}

func TestStreamHoldsReservation_BlockingReloadRefusesMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limits, events := ServerLimits("{name: tokens, rate: 100/d, unit: CUSTOM, window: CALENDAR}"), new(Events)
		limiter := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}}, limits)
		stream := requireGrant(alice, t, limiter.Server, "/jobs.Ingest/Upload", nil)
		defer stream.Done(nil)
		RequireNoError(t, interceptor.Reserve(stream.Context(), "tokens", 10))
		RequireNoError(t, stream.Received(&message{}))
		Equal(t, "Admitted events for an opening, a reservation and a message", len(events.With(interceptor.Admitted)), 3)
		limiter.Reload(limits + fmt.Sprintf("\noverrides: [{limit: tokens, client: %q, rate: 0/d}]", aliceLabel))
		if stream.Received(&message{}) == nil {
			t.Error("a message was admitted under 0/d, expected a refusal")
		}
	})
}

func TestStreamOpeningWaitsForDebt_ObserverGetsDelayed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := new(Events)
		limiter := Build(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}}, ServerLimits("{name: bytes, rate: 100/s, burst: 100, unit: BYTES}"))
		first := requireGrant(alice, t, limiter, bidiMethod, nil)
		RequireNoError(t, first.Received(&message{Data: make([]byte, 6100)}))
		first.Done(nil)
		start := time.Now()
		second := requireGrant(alice, t, limiter, bidiMethod, nil)
		t.Log("the opening waited for", time.Since(start))
		time.Sleep(time.Second)
		RequireNoError(t, second.Received(&message{Text: "a"}))
		second.Done(nil)
		Equal(t, "Delayed events", len(events.With(interceptor.Delayed)), 1)
	})
}

func TestShadowRefusedCallReservesLater_IsNotCounted(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		events := new(Events)
		limiter := NewLimiter(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}},
			ServerLimits("{name: tokens, rate: 100/m, unit: CUSTOM, window: CALENDAR, shadow: true}"))
		RequireNoError(t, reserveAndCharge(limiter.Server, 100))
		grant := requireGrant(alice, t, limiter.Server, Unary, &message{})
		Equal(t, "ShadowRefused events", len(events.With(interceptor.ShadowRefused)), 1)
		time.Sleep(time.Minute)
		if !isControl {
			RequireNoError(t, interceptor.Reserve(grant.Context(), "tokens", 80))
		}
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 80))
		grant.Done(nil)
		Equal(t, "balance", getBalance(t, limiter.Server, "tokens", aliceLabel), 100)
	})
}

// handlerTransport serves each request in the caller's goroutine, from the address of alice.
type handlerTransport struct{ handler http.Handler }

func (h handlerTransport) Do(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.RemoteAddr, r.Proto, r.ProtoMajor, r.ProtoMinor = "192.0.2.1:5000", "HTTP/2.0", 2, 0
	recorder := httptest.NewRecorder()
	h.handler.ServeHTTP(recorder, r)
	return recorder.Result(), nil
}

func callConnectServerStream(handler http.Handler, method string, request *message) error {
	client := connect.NewClient[message, message](handlerTransport{handler}, "http://test"+method)
	stream, err := client.CallServerStream(context.Background(), connect.NewRequest(request))
	if err != nil {
		return err
	}
	defer stream.Close()
	for stream.Receive() {
	}
	return stream.Err()
}

func TestConnectServerStreamWithoutDescriptor_UsesRequest(t *testing.T) {
	const method = "/proxy.v1.Feed/Watch"
	for _, transport := range []string{"grpc", "connect"} {
		t.Run(transport, func(t *testing.T) {
			cost := func(_ context.Context, _ string, req any) int {
				request, _ := req.(*message)
				return len(request.GetText())
			}
			limiter := Build(t, interceptor.ServerConfig{Cost: cost}, ServerLimits("{name: calls, rate: 10/h}"))
			handler := connect.NewServerStreamHandlerSimple(method,
				func(context.Context, *message, *connect.ServerStream[message]) error { return nil }, connectlimit.HandlerOption(limiter))
			admittedCount, request := 0, &message{Text: "12345"}
			for range 10 {
				var err error
				if transport == "connect" {
					err = callConnectServerStream(handler, method, request)
				} else {
					err = limiter.Stream()(nil, endlessStream{ctx: alice, request: request}, &grpc.StreamServerInfo{FullMethod: method, IsServerStream: true},
						func(_ any, stream grpc.ServerStream) error { return stream.RecvMsg(&message{}) })
				}
				if err == nil {
					admittedCount++
				}
			}
			Equal(t, "admitted streams of cost 5", admittedCount, 2)
		})
	}
}

func TestReloadBeforeRequestOfServerStream_ShadowLimitChangesNoResult(t *testing.T) {
	isAdmitted := func(shadowLimit string) bool {
		limiter := NewLimiter(t, interceptor.ServerConfig{}, "methods: {test.v1.Echo/ServerStream: {limits: [{name: calls, rate: 100/h}"+shadowLimit+"]}}")
		return nil == limiter.Stream()(nil, endlessStream{ctx: alice, request: &message{Text: "a"}}, &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true},
			func(_ any, stream grpc.ServerStream) error {
				limiter.Reload(`methods: {test.v1.Echo/ServerStream: {limits: [{name: added, rate: 0/s, key: "field:text"}` + shadowLimit + "]}}")
				return stream.RecvMsg(&message{})
			})
	}
	Equal(t, "admitted with a shadow limit", isAdmitted(`, {name: trial, rate: 100/h, key: "field:text", shadow: true}`), isAdmitted(""))
}

// The control charges with the stream's context.
func TestJobWithinStreamChargesSpentBudget_SendFails(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits(hourlyBudget))
		stream := requireGrant(alice, t, limiter, serverStream, nil)
		defer stream.Done(nil)
		RequireNoError(t, stream.Received(&message{}))
		job := requireGrant(stream.Context(), t, limiter, "/jobs.Model/Generate", &message{})
		defer job.Done(nil)
		ctx := job.Context()
		if isControl {
			ctx = stream.Context()
		}
		replyCount := 0
		for ; replyCount < 100; replyCount++ {
			RequireNoError(t, interceptor.Charge(ctx, "tokens", 500))
			if stream.Sending(&message{}) != nil {
				break
			}
		}
		Equal(t, "replies at 500 tokens each under 1000/d", replyCount, 2)
	})
}

// In the control, no message is sent before the request is read.
func TestServerStream_SendBeforeRequest_CostOfRequestIsCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{Cost: func(_ context.Context, _ string, request any) int {
			if request == nil {
				return 0
			}
			return 10
		}}, ServerLimits("{name: calls, rate: 10/h, burst: 10}"))
		admittedCount := 0
		for range 10 {
			_ = limiter.Stream()(nil, requestStream{ctx: alice}, &grpc.StreamServerInfo{FullMethod: serverStream, IsServerStream: true},
				func(_ any, stream grpc.ServerStream) error {
					if !isControl { // as an interceptor that sends a first heartbeat does
						if err := stream.SendMsg(&message{}); err != nil {
							return err
						}
					}
					err := stream.RecvMsg(&message{})
					if err == nil {
						admittedCount++
					}
					return err
				})
		}
		Equal(t, "admitted streams of cost 10 under a burst of 10", admittedCount, 1)
	})
}

// In the control, the message is admitted.
func TestRefusedMessage_ReportsIgnoredQuotaOnce(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		events := new(Events)
		limiter := Build(t, interceptor.ServerConfig{
			Observers: []interceptor.Observer{events},
			Quota:     func(context.Context, string) *grpclimitv1.Quota { return &grpclimitv1.Quota{Rate: "invalid"} },
		}, ServerLimits("{name: bytes, rate: 100/s, unit: BYTES, max_wait: 0s}"))
		grant := requireGrant(alice, t, limiter, Unary, nil)
		defer grant.Done(nil)
		RequireNoError(t, grant.Received(sizedMessage(60)))
		if isControl {
			advanceClock(time.Second)
		}
		earlierCount := len(events.With(interceptor.QuotaIgnored))
		Equal(t, "message is admitted", grant.Received(sizedMessage(60)) == nil, isControl)
		Equal(t, "QuotaIgnored events for one message", len(events.With(interceptor.QuotaIgnored))-earlierCount, 1)
	})
}

type requestStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s requestStream) Context() context.Context { return s.ctx }
func (requestStream) SendMsg(any) error          { return nil }
func (requestStream) RecvMsg(any) error          { return nil }

// The control enforces the budget.
func TestShadowBudgetWouldFailSend_ReportsShadowRefused(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		shadow, outcome := "true", interceptor.ShadowRefused
		if isControl {
			shadow, outcome = "false", interceptor.Refused
		}
		events := new(Events)
		limiter := Build(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}},
			ServerLimits("{name: tokens, rate: 100/d, unit: CUSTOM, window: CALENDAR, shadow: "+shadow+"}"))
		grant := requireGrant(alice, t, limiter, serverStream, nil)
		RequireNoError(t, grant.Received(&message{}))
		for range 20 {
			RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 50))
			if grant.Sending(&message{}) != nil {
				break
			}
		}
		grant.Done(nil)
		if len(events.With(outcome)) == 0 {
			t.Errorf("0 %v events, expected at least 1", outcome)
		}
		Equal(t, "balance", getBalance(t, limiter, "tokens", aliceLabel), -50)
	})
}

// The control reads its request before it sends.
func TestServerStreamSendsFirstAndIsRefused_IsNotCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: calls, rate: 10/h}, "+formatFieldLimit("")))
		request := &message{Text: "a"}
		requireGrant(From("192.0.2.2"), t, limiter, Unary, request).Done(nil)
		grant := requireGrant(alice, t, limiter, serverStream, nil)
		if !isControl {
			RequireNoError(t, grant.Sending(&message{}))
		}
		err := grant.Received(request)
		Refusal(t, err)
		grant.Done(err)
		Equal(t, "balance of calls", getBalance(t, limiter, "calls", aliceLabel), 10)
	})
}

// The control reads its request before it sends.
func TestServerStreamSendsFirstAndWaits_HoldsNoPermit(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: permits, max_in_flight: 1, key: global}, "+formatFieldLimit(", max_wait: 2h")))
		request := &message{Text: "a"}
		requireGrant(From("192.0.2.2"), t, limiter, Unary, request).Done(nil)
		grant := requireGrant(alice, t, limiter, serverStream, nil)
		if !isControl {
			RequireNoError(t, grant.Sending(&message{}))
		}
		startTimed(func() error { return grant.Received(request) })
		other, err := limiter.Admit(From("192.0.2.3"), Unary, &message{Text: "b"})
		if err != nil {
			t.Errorf("another call failed while the stream was queued: %v", err)
		} else {
			other.Done(nil)
		}
		advanceClock(2 * time.Hour)
		grant.Done(nil)
	})
}

// The job of the control charges its budget once.
func TestJobOverdrawsItsOwnBudget_FirstOverdraftOfStreamIsSent(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, `methods:
  jobs.Mail/Send: {limits: [{name: mail, rate: 10/d, unit: CUSTOM}]}
  `+serverStream[1:]+`: {limits: [{name: tokens, rate: 100/d, unit: CUSTOM}]}`)
		grant := requireGrant(alice, t, limiter, serverStream, nil)
		defer grant.Done(nil)
		RequireNoError(t, grant.Received(&message{}))
		RequireNoError(t, grant.Sending(&message{}))
		job := requireGrant(grant.Context(), t, limiter, "/jobs.Mail/Send", &message{})
		RequireNoError(t, interceptor.Charge(job.Context(), "mail", 10))
		if !isControl {
			RequireNoError(t, interceptor.Charge(job.Context(), "mail", 1))
		}
		job.Done(nil)
		RequireNoError(t, interceptor.Charge(grant.Context(), "tokens", 100))
		RequireNoError(t, grant.Sending(&message{}))
	})
}

// The control has read its request before the first Sending begins.
func TestRequestArrivesWhileFirstSendWaits_UsesFieldKey(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: permits, max_in_flight: 1, key: global, max_wait: 5s}, "+formatFieldLimit("")))
		request := &message{Text: "a"}
		holder := requireGrant(From("192.0.2.2"), t, limiter, Unary, request)
		holder.Done(nil)
		grant := requireGrant(alice, t, limiter, serverStream, nil)
		defer grant.Done(nil)
		holder = requireGrant(From("192.0.2.2"), t, limiter, Unary, &message{Text: "b"})
		if !isControl {
			startTimed(func() error { return grant.Sending(&message{}) })
		}
		// Received blocks in sync.Once, which is not durable blocking, so the fake clock must not be needed.
		result := make(chan error, 1)
		go func() { result <- grant.Received(request) }()
		for range 10000 {
			runtime.Gosched()
		}
		holder.Done(nil)
		if err := <-result; err == nil {
			t.Errorf("a second call with text %q was admitted under 1/h, expected a refusal", request.GetText())
		}
	})
}

func formatFieldLimit(fields string) string {
	return `{name: by-field, rate: 1/h, key: "field:text"` + fields + "}"
}

// On Connect, Send(nil) sends the headers and no message. The control omits it.
func TestConnectStreamSendsHeadersOnly_NoResponseMessageIsCharged(t *testing.T) {
	for name, isControl := range map[string]bool{"case": false, "control": true} {
		t.Run(name, func(t *testing.T) {
			limiter := NewLimiter(t, interceptor.ServerConfig{}, ServerLimits("{name: responses, unit: RESPONSE_MESSAGES, rate: 2/h, max_wait: 0s}"))
			server := httptest.NewServer(connect.NewServerStreamHandlerSimple(serverStream,
				func(_ context.Context, request *message, stream *connect.ServerStream[message]) error {
					if !isControl {
						if err := stream.Send(nil); err != nil {
							return err
						}
					}
					if err := stream.Send(request); err != nil {
						return err
					}
					return stream.Send(request)
				}, connectlimit.HandlerOption(limiter.Server)))
			defer server.Close()
			stream, err := connect.NewClient[message, message](server.Client(), server.URL+serverStream).CallServerStream(t.Context(), connect.NewRequest(&message{}))
			RequireNoError(t, err)
			defer stream.Close()
			messageCount := 0
			for stream.Receive() {
				messageCount++
			}
			Equal(t, "messages received under 2/h", messageCount, 2)
			RequireNoError(t, stream.Err())
		})
	}
}

// The control's Send is admitted.
func TestRecvIsBlockedWhileSendIsRefused_BytesThatItReadsAreCharged(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		replyRate := "0/s"
		if isControl {
			replyRate = "10/s"
		}
		limiter := Build(t, interceptor.ServerConfig{}, ServerLimits("{name: bytes, rate: 1000000/d, burst: 1000000, unit: BYTES}, {name: replies, rate: "+replyRate+", unit: RESPONSE_MESSAGES}"))
		echo := &Echo{OnBidi: func(stream testv1.Echo_BidiServer) error {
			received := make(chan error)
			go func() { received <- stream.RecvMsg(new(message)) }()
			time.Sleep(time.Millisecond)
			_ = stream.Send(&message{})
			return <-received
		}}
		stream, err := testv1.NewEchoClient(Connect(t, NewServer(echo, grpc.StreamInterceptor(limiter.Stream())))).Bidi(t.Context())
		RequireNoError(t, err)
		advanceClock(2 * time.Millisecond)
		RequireNoError(t, stream.Send(newLargeMessage()))
		synctest.Wait()
		if spent := 1000000 - getBalance(t, limiter, "bytes", "ip:unknown"); spent < 100<<10 {
			t.Errorf("%d bytes were charged, expected at least %d", spent, 100<<10)
		}
	})
}

// The control's key is not in the request, so its opening is not deferred.
func TestConnectServerStreamIsCancelledWhileItsOpeningWaits_StatusIsCanceled(t *testing.T) {
	runWithControl(t, func(t *testing.T, isControl bool) {
		key := `"field:text"`
		if isControl {
			key = "client"
		}
		limiter := Build(t, interceptor.ServerConfig{Services: []string{testv1.Echo_ServiceDesc.ServiceName}}, ServerLimits("{name: calls, rate: 1/m, burst: 1, max_wait: 5m, key: "+key+"}"))
		inner := echoService{handle: doNothing}.newConnectHandler(connectlimit.HandlerOption(limiter))
		handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithCancel(r.Context())
			defer time.AfterFunc(time.Second, cancel).Stop()
			inner.ServeHTTP(w, r.WithContext(ctx))
		})
		RequireNoError(t, callConnectServerStream(handler, serverStream, &message{Text: "a"}))
		err := callConnectServerStream(handler, serverStream, &message{Text: "a"})
		if connect.CodeOf(err) != connect.CodeCanceled {
			t.Errorf("got %v, expected code canceled", err)
		}
	})
}
