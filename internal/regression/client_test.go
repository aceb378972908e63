package regression_test

// A client waits no longer than it is allowed to.

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

type idleConnection struct{}

func (idleConnection) Invoke(context.Context, string, any, any, ...grpc.CallOption) error {
	return nil
}

func (idleConnection) NewStream(ctx context.Context, _ *grpc.StreamDesc, _ string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	return idleClientStream{ctx: ctx}, nil
}

type idleClientStream struct {
	grpc.ClientStream
	ctx context.Context
}

func (s idleClientStream) Context() context.Context { return s.ctx }
func (idleClientStream) SendMsg(any) error          { return nil }

func TestClientMessage_TwoLimitsInTurn_WaitIsWithinMaxWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pacer, err := interceptor.NewClient(interceptor.ClientConfig{Policy: Policy(t,
			ServerLimits("{name: bytes, rate: 100/s, burst: 100, unit: BYTES}, {name: messages, rate: 1/25s, unit: MESSAGES}")+
				"\nmethods: {"+Unary[1:]+": {skip: [messages]}}")})
		RequireNoError(t, err)
		defer pacer.Close()
		connection := pacer.Wrap(idleConnection{})
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		stream, err := connection.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true}, bidiMethod)
		RequireNoError(t, err)
		RequireNoError(t, stream.SendMsg(sizedMessage(1)))
		sent := startTimed(func() error { return stream.SendMsg(sizedMessage(1)) })
		advanceClock(20500 * time.Millisecond)
		RequireNoError(t, connection.Invoke(ctx, Unary, sizedMessage(3000), &message{}))
		advanceClock(2 * time.Minute)
		if sent.elapsed > 31*time.Second {
			t.Errorf("SendMsg returned %v after %v, expected at most MaxWait (30s)", sent.err, sent.elapsed)
		}
	})
}
