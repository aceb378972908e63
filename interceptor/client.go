package interceptor

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

const defaultMaxWait = 30 * time.Second

// ClientConfig configures a [Client]. Set at least one of Quota, Policy and
// FollowServer. On a client an unset burst is 1, which spaces calls evenly.
type ClientConfig struct {
	// Quota covers all calls. Zero means none.
	Quota registry.Quota
	// Policy holds limits per service and method, on messages sent and on calls in flight.
	// Annotations are not read, since a server may grant more than they say.
	Policy *grpclimitv1.Policy
	// AllowUnknownNames lets Policy name what has no descriptor in this program.
	AllowUnknownNames bool
	// Store shares these budgets with other processes; the caller closes it.
	// Nil keeps them in this one.
	Store registry.Store
	// FollowServer is for a connection that speaks as one caller. A server's
	// RetryInfo or pushback pauses that method. A grpclimit refusal also paces it
	// at the server's rate until a minute after the last refusal, and a unary
	// call whose handler did not run is repeated, at most three times.
	FollowServer bool
	// MaxWait is the longest wait of a call with no deadline. Zero means 30 seconds.
	MaxWait time.Duration
	// Observers are told of each decision.
	Observers []Observer
}

// Client paces the calls that a program makes. It is safe for concurrent use.
//
// Each call waits, bound to its context. A cancelled wait returns Canceled. A
// wait that cannot end before the deadline returns DeadlineExceeded at once, and
// one past MaxWait returns ResourceExhausted at once. None reaches the server.
type Client struct {
	core
	follow *follower // nil without FollowServer
}

// NewClient returns a pacer, or the errors in its configuration.
func NewClient(config ClientConfig) (*Client, error) {
	switch {
	case config.Quota == (registry.Quota{}) && config.Policy == nil && !config.FollowServer:
		return nil, addPrefix(errors.New("the client would pace nothing: set Quota, Policy or FollowServer"))
	case config.MaxWait < 0:
		return nil, addPrefix(errors.New("MaxWait must not be negative"))
	}
	maxWait := cmp.Or(config.MaxWait, defaultMaxWait)
	shared, err := newCore(admission.Config{
		Sources: resolver.Sources{
			Side: resolver.Client(maxWait), Quota: toMeterQuota(config.Quota), Policy: config.Policy,
			IgnoreAnnotations: true, AllowUnknownNames: config.AllowUnknownNames,
		},
		KeyFuncs: plan.KeyFuncs{IP: noKey, Metadata: outgoingMetadata}, MaxWaiters: math.MaxInt,
	}, config.Store, config.Observers)
	if err != nil {
		return nil, err
	}
	c := &Client{core: shared}
	if config.FollowServer {
		c.follow = &follower{client: c, maxWait: maxWait, backoffs: map[string]backoffState{}}
	}
	return c, nil
}

// Close detaches the observers. A Client runs no goroutine of its own, so one
// with no observers need not be closed.
func (c *Client) Close() error {
	c.close()
	return nil
}

// DialOptions adds [Client.Unary] and [Client.Stream] to a connection's chains.
func (c *Client) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(c.Unary()), grpc.WithChainStreamInterceptor(c.Stream())}
}

// Unary returns the interceptor for unary calls. Put it after a retry
// interceptor, so that each attempt is paced.
func (c *Client) Unary() grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		return c.invoke(ctx, method, req, opts, func(opts []grpc.CallOption) error {
			return invoke(ctx, method, req, reply, cc, opts...)
		})
	}
}

// Stream returns the interceptor for streams. Opening one is a call, and Policy
// can pace the messages sent. A message that is refused ends its stream.
func (c *Client) Stream() grpc.StreamClientInterceptor {
	return func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		return c.openStream(ctx, desc, method, opts, func(ctx context.Context, opts []grpc.CallOption) (grpc.ClientStream, error) {
			return open(ctx, desc, cc, method, opts...)
		})
	}
}

// Wrap returns conn with its calls paced, for a generated client's constructor.
func (c *Client) Wrap(conn grpc.ClientConnInterface) grpc.ClientConnInterface {
	return &pacedConn{c, conn}
}

type pacedConn struct {
	client *Client
	conn   grpc.ClientConnInterface
}

func (p *pacedConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return p.client.invoke(ctx, method, req, opts, func(opts []grpc.CallOption) error {
		return p.conn.Invoke(ctx, method, req, reply, opts...)
	})
}

func (p *pacedConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return p.client.openStream(ctx, desc, method, opts, func(ctx context.Context, opts []grpc.CallOption) (grpc.ClientStream, error) {
		return p.conn.NewStream(ctx, desc, method, opts...)
	})
}

func (c *Client) invoke(ctx context.Context, method string, req any, opts []grpc.CallOption, send func([]grpc.CallOption) error) error {
	if c.follow != nil {
		return c.follow.invoke(ctx, method, req, opts, send)
	}
	call, err := c.paceUnary(ctx, method, req)
	if err != nil {
		return err
	}
	defer finishCall(call)
	return send(opts)
}
