// Package interceptor limits the rate of gRPC calls. A [Server] refuses or
// delays the calls it receives, per client and overall; a [Client] paces the
// calls it makes, so that they are not refused.
package interceptor

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// ServerConfig configures a [Server]. The zero value enforces the annotations
// linked into the program, per IP address.
type ServerConfig struct {
	// PerClient and Global are shorthand for server limits named "per-client"
	// and "global". Zero means no such limit.
	PerClient, Global registry.Quota

	// ShedOverload keeps the server doing useful work at any load, by refusing
	// early what it could not finish. It is shorthand for the server limit
	// {name: overload, adaptive: true}.
	ShedOverload bool

	// IP is the caller's address, wherever one is needed. Zero means Key
	// if that is an address, and else keyfunc.PeerIP(). Behind a proxy, use keyfunc.ForwardedIP.
	IP keyfunc.Func
	// Key says who the client is. Zero means IP.
	Key keyfunc.Func
	// Keys are further keys that limits can name.
	Keys map[string]keyfunc.Func

	// Policy is laid over the annotations and the shorthand. It may be nil.
	Policy *grpclimitv1.Policy
	// Services restricts annotations to those of these services. Empty means all.
	Services []string
	// IgnoreAnnotations reads none, as for a second limiter in one chain.
	IgnoreAnnotations bool
	// AllowUnknownNames lets a policy name services and methods that have no
	// descriptor in this program, as a proxy must.
	AllowUnknownNames bool

	// Tier returns the caller's plan. An unknown tier gets the limit's own
	// quota. It runs for every call, message and charge under a limit that has
	// tiers, so it must be quick. It may be nil unless a limit has tiers.
	Tier func(context.Context) string
	// Quota returns the caller's own numbers under a limit, from the application's
	// data. It runs for every call, message and charge, and each of its limits that is not
	// global, so it must be quick. A nil Quota, or a nil result, keeps the policy's. An override wins
	// over it, and it wins over a tier. A bad value is logged and ignored.
	Quota func(ctx context.Context, limitName string) *grpclimitv1.Quota
	// Cost returns a call's cost from its request, which is nil if the client streams.
	// A nil Cost, or a result below 1, keeps the policy's cost.
	Cost func(ctx context.Context, method string, req any) int

	// Priority returns a call's priority. A nil Priority, or a result of zero, keeps
	// the policy's. Do not take it from what a caller could invent.
	Priority func(ctx context.Context, method string) grpclimitv1.Priority

	// Store is where buckets live; the caller closes it. Nil means a registry
	// that the limiter makes and closes.
	Store registry.Store
	// MaxWaiters bounds the calls queued, over all keys and limits, and one client
	// to three quarters of that. Further calls are refused. Zero means 10,000.
	MaxWaiters int

	// Observers are told of each decision.
	Observers []Observer
	// ReportRemaining tells admitted callers what they have left, in the trailers
	// grpclimit-limit, grpclimit-remaining and grpclimit-reset-ms.
	ReportRemaining bool
}

// Server limits the calls that a gRPC server receives. It is safe for
// concurrent use, and one Server may guard several gRPC servers.
type Server struct {
	core
	nesting         nesting
	reportRemaining bool
	// hasOpenWindows is set if ServerOptions left flow control to gRPC.
	hasOpenWindows atomic.Bool
	rejections     rejections
}

// NewServer returns a limiter, or every error in its configuration,
// annotations and policy, each with its location and its fix.
func NewServer(config ServerConfig) (*Server, error) {
	c, err := newCore(admission.Config{
		Sources: resolver.Sources{
			PerClient: toMeterQuota(config.PerClient), Global: toMeterQuota(config.Global), Policy: config.Policy, ShedOverload: config.ShedOverload,
			Services: config.Services, IgnoreAnnotations: config.IgnoreAnnotations, AllowUnknownNames: config.AllowUnknownNames,
		},
		KeyFuncs: plan.KeyFuncs{IP: config.IP, Key: config.Key, Keys: config.Keys},
		Tier:     config.Tier, Cost: config.Cost, Priority: config.Priority, Quota: config.Quota, MaxWaiters: config.MaxWaiters,
	}, config.Store, config.Observers)
	if err != nil {
		return nil, err
	}
	return &Server{core: c, reportRemaining: config.ReportRemaining}, nil
}

// pacesStreams reports whether a limit in force counts messages that may be streamed.
func (s *Server) pacesStreams() bool {
	return slices.ContainsFunc(s.limiter.Plan().Methods, func(m *plan.Method) bool {
		return m.Counts(plan.NewMeasures(plan.Messages, plan.Bytes)) && (m.Streaming || m.Undescribed)
	})
}

// Left to itself, gRPC lets each stream that is paced run 16 MiB ahead, all held in
// memory. Fixing one window fixes both, so the connection's is set to its usual maximum.
const pacedStreamWindow, connectionWindow = 512 << 10, 16 << 20

// ServerOptions adds [Server.Unary] and [Server.Stream] to a server's chains. If
// the policy now has a limit on messages or bytes, they also keep each stream from
// running more than 512 KiB ahead of its handler. A later option can change that.
func (s *Server) ServerOptions() []grpc.ServerOption {
	options := []grpc.ServerOption{grpc.ChainUnaryInterceptor(s.Unary()), grpc.ChainStreamInterceptor(s.Stream())}
	if s.pacesStreams() {
		return append(options, grpc.StaticStreamWindowSize(pacedStreamWindow), grpc.StaticConnWindowSize(connectionWindow))
	}
	s.hasOpenWindows.Store(true)
	return options
}

// Update replaces the Policy while serving. What clients have spent stays spent,
// and open streams follow the new limits. On error nothing changes.
func (s *Server) Update(p *grpclimitv1.Policy) error {
	if err := s.limiter.Update(p); err != nil {
		return addPrefix(err)
	}
	if s.pacesStreams() && s.hasOpenWindows.Swap(false) {
		slog.Warn("grpclimit: this server started with no limit on messages or bytes, so until it restarts each paced stream may hold 16 MiB")
	}
	return nil
}

// ReportPolicyError logs a policy that could not be loaded, and shows it in the
// metrics and on the status page. Pass it to policy.Watch as onError.
func (s *Server) ReportPolicyError(err error) {
	slog.Error("grpclimit: keeping the last good policy", "error", err)
	s.limiter.RecordPolicyError(err)
}

// Close releases the limiter's own registry and detaches its observers. Stop
// the gRPC server first: Close ends no call, and those that still come are still
// limited. Closing twice is harmless.
func (s *Server) Close() error {
	s.close()
	return nil
}
