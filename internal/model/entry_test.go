package model

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/connectlimit"
	"github.com/grpclimit/grpclimit/httplimit"
	"github.com/grpclimit/grpclimit/interceptor"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// frame is a call at one entry point.
type frame struct {
	call   *call
	action Action
	outer  *frame
	// user is what the Key function returns. It changes once the limiter has found the key.
	user string
	// request is nil if the entry point has none.
	request *testv1.Message

	// These are set when the handler starts. Each entry point sets those that it has.
	ctx           context.Context
	receive, send func(size int) error
	respond       func()
	grant         *interceptor.Grant
	stream        grpc.ServerStream
	// response is what a unary handler returns.
	response *testv1.Message
}

type frameKey struct{}

func newMessage(account string, size int) *testv1.Message {
	message := &testv1.Message{Data: make([]byte, size)}
	if account != "" {
		message.Account = &testv1.Account{Email: account}
	}
	return message
}

// entryPoints has those that a scenario uses. A limiter with fewer may take a faster path.
type entryPoints struct {
	// unary and stream have one interceptor for each depth of nesting.
	unary      []grpc.UnaryServerInterceptor
	stream     []grpc.StreamServerInterceptor
	middleware func(http.Handler) http.Handler
	connect    connect.HandlerOption
	registrar  grpc.ServiceRegistrar
	registered *grpc.ServiceDesc
}

// RegisterService implements grpc.ServiceRegistrar.
func (e *entryPoints) RegisterService(service *grpc.ServiceDesc, _ any) { e.registered = service }

func (d *driver) createEntryPoints(s *Scenario) (err error) {
	d.unary, d.stream = append(d.unary, d.limiter.Unary()), append(d.stream, d.limiter.Stream())
	if s.hasAction(func(a Action) bool { return a.Do == Reenter || a.Do == CallWithin }) {
		d.unary, d.stream = append(d.unary, d.limiter.Unary()), append(d.stream, d.limiter.Stream())
	}
	if s.hasAction(func(a Action) bool { return a.Entry.isHTTP() || a.Entry == HTTPPreflight }) {
		d.middleware = httplimit.Middleware(d.limiter, httplimit.Config{Method: func(r *http.Request) string { return r.Header.Get("X-Method") }})
	}
	if s.hasAction(func(a Action) bool { return a.Entry == Connect }) {
		d.connect = connectlimit.HandlerOption(d.limiter)
	}
	if !s.hasAction(func(a Action) bool { return a.Entry == Registrar }) {
		return nil
	}
	if d.registrar, err = d.limiter.Registrar(&d.entryPoints); err != nil {
		return err
	}
	handler := func(_ any, ctx context.Context, _ func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		return d.serveUnary(ctx, nil)
	}
	d.registrar.RegisterService(&grpc.ServiceDesc{ServiceName: Service, Methods: []grpc.MethodDesc{
		{MethodName: "Unary", Handler: handler}, {MethodName: "Other", Handler: handler},
	}}, nil)
	return nil
}

func (f *frame) getDepth() int {
	if f.outer == nil {
		return 0
	}
	return 1 + f.outer.getDepth()
}

// enter passes the entry point of f, and returns when its handler has.
func (d *driver) enter(ctx context.Context, f *frame) error {
	a, caller := f.action, callers[f.action.Caller]
	f.user = caller.User
	ctx = context.WithValue(ctx, frameKey{}, f)
	ctx = peer.NewContext(ctx, &peer.Peer{Addr: &net.TCPAddr{IP: net.ParseIP(caller.IP), Port: 4000}})
	ctx = metadata.NewIncomingContext(ctx, metadata.MD{"x-tenant": {caller.Tenant}})
	if hasRequest(a) {
		f.request = newMessage(caller.Account, a.Size)
	}
	var err error
	switch {
	case a.Entry == Admit || a.Entry == Readmit:
		err = d.enterAdmit(ctx, f)
	case a.Entry == Connect:
		err = d.enterConnect(ctx, f)
	case a.Entry == Registrar && a.Method == Unary:
		_, err = d.registered.Methods[0].Handler(nil, ctx, nil, nil)
	case a.Entry == Registrar:
		_, err = d.registered.Methods[1].Handler(nil, ctx, nil, nil)
	case a.Entry != Interceptor:
		err = d.enterHTTP(ctx, f)
	case IsStreaming(a.Method):
		err = d.enterStream(ctx, f)
	default:
		_, err = d.unary[f.getDepth()%len(d.unary)](ctx, f.request, &grpc.UnaryServerInfo{FullMethod: "/" + a.Method}, d.serveUnary)
	}
	return err
}

// hasRequest reports whether the entry point of a is given a request message.
func hasRequest(a Action) bool {
	return !IsStreaming(a.Method) && (a.Entry == Interceptor || a.Entry == Connect || a.Entry == Admit || a.Entry == Readmit)
}

func (d *driver) serveUnary(ctx context.Context, _ any) (any, error) {
	f := ctx.Value(frameKey{}).(*frame)
	f.ctx = ctx
	err := d.serve(f)
	return f.call.frame.response, err
}

func (d *driver) enterAdmit(ctx context.Context, f *frame) (err error) {
	var request any
	if f.request != nil {
		request = f.request
	}
	admit := d.limiter.Admit
	if f.action.Entry == Readmit {
		admit = f.outer.grant.Readmit
	}
	if f.grant, err = admit(ctx, "/"+f.action.Method, request); err != nil {
		return err
	}
	defer func() { f.grant.Done(err) }()
	f.ctx = f.grant.Context()
	f.receive = func(size int) error {
		f.request = newMessage(callers[f.action.Caller].Account, size)
		return f.grant.Received(f.request)
	}
	f.send = func(size int) error { return f.grant.Sending(newMessage("", size)) }
	if err = d.serve(f); err == nil && request != nil {
		err = f.grant.Sending(f.call.frame.response)
	}
	return err
}

// transportStream is a stream that always has a message of call.nextSize to read.
type transportStream struct {
	grpc.ServerStream
	call *call
}

func (s transportStream) SendMsg(any) error      { return nil }
func (s transportStream) SetTrailer(metadata.MD) {}

func (s transportStream) RecvMsg(message any) error {
	proto.Merge(message.(*testv1.Message), s.call.frame.request)
	return nil
}

// streamWithContext is what an interceptor passes on after it has changed the context.
type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

func (d *driver) enterStream(ctx context.Context, f *frame) error {
	var stream grpc.ServerStream = transportStream{call: f.call}
	if f.outer != nil && f.outer.stream != nil {
		stream = f.outer.stream
	}
	method := f.action.Method
	info := &grpc.StreamServerInfo{FullMethod: "/" + method, IsClientStream: method != ServerStream, IsServerStream: method != ClientStream}
	return d.stream[f.getDepth()%len(d.stream)](nil, streamWithContext{stream, ctx}, info, func(_ any, stream grpc.ServerStream) error {
		f.ctx, f.stream = stream.Context(), stream
		f.receive = func(size int) error {
			f.request = newMessage(callers[f.action.Caller].Account, size)
			received := new(testv1.Message)
			defer func() { f.request = received }()
			return stream.RecvMsg(received)
		}
		f.send = func(size int) error { return stream.SendMsg(newMessage("", size)) }
		return d.serve(f)
	})
}

func newHTTPRequest(ctx context.Context, a Action, path string) *http.Request {
	caller := callers[a.Caller]
	r := &http.Request{
		Method: http.MethodPost, URL: &url.URL{Path: path}, ProtoMajor: 2, RemoteAddr: caller.IP + ":4000", Body: http.NoBody,
		Header: http.Header{"X-Tenant": {caller.Tenant}, "X-Method": {"/" + a.Method}},
	}
	return r.WithContext(ctx)
}

// endlessBody fills every buffer that it is given.
type endlessBody struct{}

func (endlessBody) Read(buffer []byte) (int, error) { return len(buffer), nil }

// enterHTTP gives the request a body if the action has a Size.
func (d *driver) enterHTTP(ctx context.Context, f *frame) (err error) {
	r := newHTTPRequest(ctx, f.action, "/")
	switch f.action.Entry {
	case GRPCOverHTTP:
		r.Header.Set("Content-Type", "application/grpc")
	case HTTPPreflight:
		r.Method, r.Header["Origin"], r.Header["Access-Control-Request-Method"] = http.MethodOptions, []string{"https://example.com"}, []string{"POST"}
	}
	if f.action.Size > 0 {
		r.Body, r.ContentLength = io.NopCloser(endlessBody{}), -1
	} else if f.action.Entry == GRPCOverHTTP {
		r.Body = io.NopCloser(strings.NewReader("")) // as the HTTP/2 server gives it
	}
	defer func() {
		// The middleware aborts a response whose body was refused.
		if value := recover(); value != nil && value != http.ErrAbortHandler { //nolint:errorlint // It is a panic value.
			panic(value)
		}
	}()
	recorder := httptest.NewRecorder()
	d.middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.ctx = r.Context()
		f.respond = func() { w.WriteHeader(http.StatusOK) }
		f.receive = func(size int) error {
			_, err := r.Body.Read(make([]byte, size))
			return err
		}
		f.send = func(size int) error {
			_, err := w.Write(make([]byte, size))
			return err
		}
		if err = d.serve(f); f.call.isReplaced(f) {
			_ = f.send(3) // This must count nothing, and its error is the inner entry point's.
		}
	})).ServeHTTP(recorder, r)
	if f.ctx != nil {
		return err
	}
	return decodeHTTPError(recorder)
}

// httpRefusal is a 429 response.
type httpRefusal struct {
	limit      string
	retryAfter time.Duration
}

func (r *httpRefusal) Error() string {
	return fmt.Sprintf("429 from limit %q, with Retry-After %v", r.limit, r.retryAfter)
}

func decodeHTTPError(response *httptest.ResponseRecorder) error {
	if encoded := response.Header().Get("Grpc-Status-Details-Bin"); encoded != "" {
		details, err := base64.RawStdEncoding.DecodeString(encoded)
		decoded := new(statuspb.Status)
		return cmp.Or(err, proto.Unmarshal(details, decoded), status.ErrorProto(decoded))
	}
	switch response.Code {
	case http.StatusServiceUnavailable:
		return status.Error(codes.Canceled, response.Body.String())
	case http.StatusTooManyRequests:
		seconds, _ := strconv.Atoi(response.Header().Get("Retry-After")) // zero if no wait can help
		return &httpRefusal{strings.Split(response.Body.String(), `"`)[1], time.Duration(seconds) * time.Second}
	}
	return fmt.Errorf("the handler did not run, and the status is %d", response.Code)
}

// enterConnect makes a unary call.
func (d *driver) enterConnect(ctx context.Context, f *frame) (err error) {
	body, _ := proto.Marshal(f.request) // it has only valid strings
	r := newHTTPRequest(ctx, f.action, "/"+f.action.Method)
	r.Body = io.NopCloser(bytes.NewReader(body))
	r.Header.Set("Content-Type", "application/proto")
	recordError := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, _ error) {
			response, err = next(ctx, request)
			return response, err
		}
	})
	var handlerErr error
	handler := func(ctx context.Context, request *connect.Request[testv1.Message]) (*connect.Response[testv1.Message], error) {
		f.ctx, f.request = ctx, request.Msg
		handlerErr = d.serve(f)
		return connect.NewResponse(f.call.frame.response), handlerErr
	}
	connect.NewUnaryHandler(r.URL.Path, handler, connect.WithInterceptors(recordError), d.connect).ServeHTTP(httptest.NewRecorder(), r)
	if f.ctx != nil {
		return cmp.Or(handlerErr, err)
	}
	if refusal, ok := connectlimit.AsRefusal(err); ok {
		return &httpRefusal{refusal.Limit, refusal.RetryAfter}
	}
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		return status.Error(codes.Code(failure.Code()), failure.Message())
	}
	return err
}

func (c *call) isReplaced(f *frame) bool {
	return f.action.Entry != HTTPPreflight && c.depth > f.getDepth()
}

// methodStream gives grpc.Method its result.
type methodStream struct {
	grpc.ServerTransportStream
	method string
}

func (s methodStream) Method() string               { return s.method }
func (s methodStream) SetTrailer(metadata.MD) error { return nil }

// callWithin calls Server.Limit from the handler of f.
func (d *driver) callWithin(f *frame) error {
	// The limiter is to find the keys that the call has, which overwriteKeys has changed since.
	caller := callers[f.action.Caller]
	defer func(user string) { f.user = user }(f.user)
	f.user = caller.User
	var request any
	if f.request != nil && f.action.Method != ClientStream && f.action.Method != Bidi {
		defer func(account *testv1.Account) { f.request.Account = account }(f.request.Account)
		request, f.request.Account = f.request, newMessage(caller.Account, 0).Account
	}
	method := "/" + f.action.Method
	if err := d.limiter.Limit(grpc.NewContextWithServerTransportStream(f.ctx, methodStream{method: method})); err != nil {
		return err
	}
	grant, err := d.limiter.Admit(f.ctx, method, request)
	if err == nil {
		grant.Done(nil)
	}
	return err
}
