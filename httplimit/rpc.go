package httplimit

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/interceptor"
)

// An RPC client takes a plain 429 for a server that is unavailable, and loses the details.
type answerer func(w http.ResponseWriter, r *http.Request, httpStatus int, err error)

func contentType(r *http.Request) string {
	if values := r.Header["Content-Type"]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// answererOf returns nil unless the request is surely an RPC.
func answererOf(r *http.Request) answerer {
	switch media := contentType(r); {
	case strings.HasPrefix(media, "application/grpc"): // gRPC-Web too
		return answerGRPC
	case strings.HasPrefix(media, "application/connect+"):
		return answerConnectStream
	case media == "application/proto", r.Header["Connect-Protocol-Version"] != nil, strings.Contains(r.URL.RawQuery, "connect=v1"):
		return answerConnect
	}
	return nil
}

// mayBeRPC takes in plain JSON to a path such as /shop.v1.Accounts/Login, which Connect serves too.
func mayBeRPC(r *http.Request) bool {
	servicePath, _, hasMethod := strings.CutLast(r.URL.Path, "/")
	_, serviceName, hasPackage := strings.CutLast(servicePath, ".")
	return answererOf(r) != nil || hasMethod && hasPackage && !strings.Contains(serviceName, "/")
}

// answerGRPC sends only headers, which is what lets a client retry.
func answerGRPC(w http.ResponseWriter, r *http.Request, _ int, err error) {
	header, st := w.Header(), status.Convert(err)
	details, _ := proto.Marshal(st.Proto()) // it was made to be sent
	header.Set("Content-Type", contentType(r))
	header.Set("Grpc-Status", strconv.Itoa(int(st.Code())))
	header.Set("Grpc-Message", url.PathEscape(st.Message()))
	header.Set("Grpc-Status-Details-Bin", base64.RawStdEncoding.EncodeToString(details))
	for name, values := range interceptor.Trailer(nil, err) {
		header.Set(name, values[0])
	}
	w.WriteHeader(http.StatusOK)
}

type connectError struct {
	Code    string          `json:"code"`
	Message string          `json:"message"`
	Details []connectDetail `json:"details,omitempty"`
}

type connectDetail struct {
	Type  string `json:"type"`
	Value string `json:"value"`
}

func asConnectError(err error) connectError {
	st := status.Convert(err)
	name := strings.Replace(strings.ToLower(code.Code(st.Code()).String()), "cancelled", "canceled", 1) // the protocols differ
	e := connectError{Code: name, Message: st.Message()}
	for _, detail := range st.Proto().GetDetails() {
		e.Details = append(e.Details, connectDetail{string(detail.MessageName()), base64.RawStdEncoding.EncodeToString(detail.GetValue())})
	}
	return e
}

func answerConnect(w http.ResponseWriter, _ *http.Request, httpStatus int, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(httpStatus)
	_ = json.NewEncoder(w).Encode(asConnectError(err)) // the caller has gone
}

func answerConnectStream(w http.ResponseWriter, r *http.Request, _ int, err error) {
	const endOfStream = 2
	end, _ := json.Marshal(map[string]connectError{"error": asConnectError(err)}) // it is only strings
	w.Header().Set("Content-Type", contentType(r))
	_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{endOfStream}, uint32(len(end))), end...)) // as above
}
