package connectlimit_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

type message = testv1.Message

const (
	clientStream = testv1.Echo_ClientStream_FullMethodName
	serverStream = testv1.Echo_ServerStream_FullMethodName
	bidi         = testv1.Echo_Bidi_FullMethodName
)

// echo is the Echo service on Connect. A server stream sends its request twice.
type echo struct {
	// each, if set, runs for every message that a handler gets.
	each    func(context.Context) error
	handled atomic.Int64
}

func (e *echo) handle(ctx context.Context) error {
	if e.handled.Add(1); e.each != nil {
		return e.each(ctx)
	}
	return nil
}

func (e *echo) routes(options ...connect.HandlerOption) *http.ServeMux {
	mux := http.NewServeMux()
	for _, method := range []string{Unary, Other, testv1.Annotated_Tight_FullMethodName} {
		mux.Handle(method, connect.NewUnaryHandlerSimple(method, func(ctx context.Context, m *message) (*message, error) { return m, e.handle(ctx) }, options...))
	}
	mux.Handle(serverStream, connect.NewServerStreamHandlerSimple(serverStream, func(ctx context.Context, m *message, stream *connect.ServerStream[message]) error {
		if err := e.handle(ctx); err != nil {
			return err
		}
		return errors.Join(stream.Send(m), stream.Send(m))
	}, options...))
	mux.Handle(clientStream, connect.NewClientStreamHandlerSimple(clientStream, func(ctx context.Context, stream *connect.ClientStream[message]) (*message, error) {
		for stream.Receive() {
			if err := e.handle(ctx); err != nil {
				return nil, err
			}
		}
		return &message{}, nil // it swallows the stream's error
	}, options...))
	mux.Handle(bidi, connect.NewBidiStreamHandler(bidi, func(ctx context.Context, stream *connect.BidiStream[message, message]) error {
		for m, err := stream.Receive(); !errors.Is(err, io.EOF); m, err = stream.Receive() {
			if err == nil {
				err = e.handle(ctx)
			}
			if err == nil {
				err = stream.Send(m)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}, options...))
	return mux
}

// caller makes one call, and returns the metadata that came with its end.
type caller func(method string, m *message, times int, header ...string) (http.Header, error)

func listen(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewTestServer(t, handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	return server
}

func connectCaller(t *testing.T, client *http.Client, url string, options ...connect.ClientOption) caller {
	return func(method string, m *message, times int, header ...string) (trailer http.Header, err error) {
		c := connect.NewClient[message, message](client, url+method, options...)
		ctx, info := connect.NewClientContext(t.Context())
		for i := 0; i < len(header); i += 2 {
			info.RequestHeader().Set(header[i], header[i+1])
		}
		switch method {
		case serverStream:
			stream, _ := c.CallServerStream(ctx, connect.NewRequest(m))
			for stream.Receive() { // only its end matters
			}
			err = errors.Join(stream.Err(), stream.Close())
		case clientStream:
			stream, _ := c.CallClientStreamSimple(ctx)
			for range times {
				_ = stream.Send(m) // the end says why
			}
			_, err = stream.CloseAndReceive()
		case bidi:
			stream, _ := c.CallBidiStreamSimple(ctx)
			for range times {
				_ = stream.Send(m)
			}
			for _ = stream.CloseRequest(); err == nil; {
				_, err = stream.Receive()
			}
			if _ = stream.CloseResponse(); errors.Is(err, io.EOF) {
				err = nil
			}
		default:
			_, err = c.CallUnary(ctx, connect.NewRequest(m))
		}
		if failure, ok := errors.AsType[*connect.Error](err); ok {
			return failure.Meta(), err
		}
		return info.ResponseTrailer(), err
	}
}

func grpcCaller(t *testing.T, addr string) caller {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	RequireNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return func(method string, m *message, times int, header ...string) (http.Header, error) {
		if method != clientStream && method != bidi {
			times = 1
		}
		stream, err := conn.NewStream(metadata.AppendToOutgoingContext(t.Context(), header...), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
		RequireNoError(t, err)
		for range times {
			_ = stream.SendMsg(m)
		}
		for _ = stream.CloseSend(); err == nil; {
			err = stream.RecvMsg(&message{})
		}
		trailer := http.Header{}
		for name, values := range stream.Trailer() {
			trailer.Set(name, values[0])
		}
		if errors.Is(err, io.EOF) {
			return trailer, nil
		}
		return trailer, err
	}
}

// forEachClient runs a test with each real client, and a way to start a server for it.
func forEachClient(t *testing.T, test func(t *testing.T, protocol string, serve func(http.Handler) caller)) {
	for protocol, options := range map[string][]connect.ClientOption{
		"connect": nil, "connect json": {connect.WithProtoJSON()}, "grpc-web": {connect.WithGRPCWeb()}, "grpc": {connect.WithGRPC()}, "grpc-go": nil,
	} {
		t.Run(protocol, func(t *testing.T) {
			test(t, protocol, func(handler http.Handler) caller {
				server, transport := listen(t, handler), &http.Transport{Protocols: new(http.Protocols)}
				if protocol == "grpc-go" {
					return grpcCaller(t, server.Listener.Addr().String())
				}
				transport.Protocols.SetUnencryptedHTTP2(true)
				t.Cleanup(transport.CloseIdleConnections)
				return connectCaller(t, &http.Client{Transport: transport}, server.URL, options...)
			})
		})
	}
}

func forEachShape(t *testing.T, test func(t *testing.T, protocol, method string, serve func(http.Handler) caller)) {
	forEachClient(t, func(t *testing.T, protocol string, serve func(http.Handler) caller) {
		for _, method := range []string{Unary, serverStream, clientStream, bidi} {
			t.Run(method, func(t *testing.T) { test(t, protocol, method, serve) })
		}
	})
}
