package interceptor

import (
	"context"
	"errors"
	"hash/maphash"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/internal/admission"
)

// maxMethodLength bounds how much of a name that the caller chose is sent back.
const maxMethodLength = 256

// rejection is the error of a call that was not admitted. It is never changed,
// so many calls can share one.
type rejection struct {
	// cause, whose Delay has its jitter, method and invites are all that the rest depends on.
	cause   admission.Refusal
	method  string
	invites bool // a retry by gRPC

	status  *status.Status
	refusal Refusal // zero for a failure
	trailer metadata.MD
}

func (r *rejection) Error() string              { return r.status.String() }
func (r *rejection) GRPCStatus() *status.Status { return r.status }
func (r *rejection) Unwrap() error              { return r.status.Err() }

// send sets the RPC's pushback trailer, and returns r.
func (r *rejection) send(ctx context.Context) error {
	setTrailer(ctx, r.trailer)
	return r
}

// forbidRetry follows a handler. If that returns the refusal of a reservation, gRPC must not run it again.
func forbidRetry(ctx context.Context, err error) {
	if r, ok := errors.AsType[*rejection](err); ok && r.cause.CostSource == admission.FromHandler {
		setTrailer(ctx, r.trailer)
	}
}

// setTrailer fails only outside a real RPC or after its end, with nobody to tell.
func setTrailer(ctx context.Context, trailer metadata.MD) {
	if stream := grpc.ServerTransportStreamFromContext(ctx); stream != nil {
		_ = stream.SetTrailer(trailer)
	}
}

// rejections is a bounded cache, because building a status with details costs
// many times more than deciding. A new entry replaces the one at its index.
type rejections [4096]atomic.Pointer[rejection]

var methodSeed = maphash.MakeSeed()

// find returns the rejection for the result of an operation. It invites a retry only if
// the wait fits the window.
func (cache *rejections) find(cause admission.Refusal, err error, method string, window time.Duration) *rejection {
	if cause.Quota == nil {
		return newFailure(err, window)
	}
	cause.Delay, method = jitterDelay(cause.Delay, window), method[:min(len(method), maxMethodLength)]
	hash := (cause.Quota.Serial + maphash.String(methodSeed, method) + uint64(cause.Delay) + uint64(cause.Cost)<<48) * 0x9e3779b97f4a7c15
	invites := cause.Delay <= window
	entry := &cache[hash>>52]
	r := entry.Load()
	if r == nil || r.cause != cause || r.method != method || r.invites != invites {
		r = newRejection(cause, strings.Clone(method), invites)
		entry.Store(r)
	}
	return r
}

// newFailure is for the errors other than a refusal. A client that retries their
// codes must not do so in mid-stream either.
func newFailure(err error, window time.Duration) *rejection {
	r := &rejection{status: newFailureStatus(err), trailer: metadata.MD{}} // adapters know a rejection by its trailer
	if window == noRetry {
		r.trailer[pushbackKey] = []string{"-1"}
	}
	return r
}

func newRejection(cause admission.Refusal, method string, invites bool) *rejection {
	pushback := int64(-1)
	if invites {
		pushback = ceilMilliseconds(cause.Delay)
	}
	st := newRefusalStatus(cause, method)
	return &rejection{cause, method, invites, st, readDetails(st), metadata.MD{pushbackKey: {strconv.FormatInt(pushback, 10)}}}
}
