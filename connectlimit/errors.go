package connectlimit

import (
	"errors"
	"maps"
	"net/http"
	"strconv"

	"connectrpc.com/connect"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/overhttp"
)

// AsRefusal reports whether err is, or wraps, a refusal by grpclimit that a Connect
// client has received.
func AsRefusal(err error) (interceptor.Refusal, bool) {
	received, ok := errors.AsType[*connect.Error](err)
	if !ok {
		return interceptor.AsRefusal(err)
	}
	st := &spb.Status{Code: int32(received.Code()), Message: received.Message()}
	for _, detail := range received.Details() {
		st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return interceptor.AsRefusal(status.ErrorProto(st))
}

// asConnect converts the limiter's errors, a reservation's too, and leaves a handler's
// own. The grant is nil for the error of Admit.
func asConnect(err error, grant *interceptor.Grant, peer connect.Peer) error {
	if err == nil || grant != nil && !isLimiters(err) {
		return err
	}
	wrapper, wrapped := errors.AsType[*connect.Error](err)
	if wrapped {
		if err = wrapper.Unwrap(); connect.Code(status.Code(err)) != wrapper.Code() {
			return wrapper // the handler means something else by it
		}
	}
	st := status.Convert(err)
	converted := connect.NewError(connect.Code(st.Code()), errors.New(st.Message()))
	if wrapped {
		maps.Copy(converted.Meta(), wrapper.Meta())
		for _, detail := range wrapper.Details() {
			converted.AddDetail(detail)
		}
	}
	for _, detail := range st.Proto().GetDetails() {
		packed, _ := connect.NewErrorDetail(detail) // it is packed already
		converted.AddDetail(packed)
	}
	addTrailer(converted.Meta, nil, err)
	if refusal, _ := interceptor.AsRefusal(err); refusal.RetryAfter > 0 && peer.Protocol == connect.ProtocolConnect {
		converted.Meta().Set("Retry-After", strconv.FormatInt(overhttp.Seconds(refusal.RetryAfter), 10))
	}
	return converted
}

func isLimiters(err error) bool { return interceptor.Trailer(nil, err) != nil }

// addRemaining follows a handler. The limiter's own errors carry their trailers.
func addRemaining(to func() http.Header, grant *interceptor.Grant, result error) {
	if result == nil || !isLimiters(result) && !isRefusal(result) {
		addTrailer(to, grant, nil)
	}
}

func isRefusal(err error) bool {
	_, refused := AsRefusal(err)
	return refused
}

// addTrailer asks for the headers only if it has any, as that makes them.
func addTrailer(to func() http.Header, grant *interceptor.Grant, result error) {
	for name, values := range interceptor.Trailer(grant, result) {
		to().Set(name, values[0])
	}
}
