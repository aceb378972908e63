package e2e

import (
	"context"
	"fmt"
	"testing"

	gogoproto "github.com/gogo/protobuf/proto"
	gogotypes "github.com/gogo/protobuf/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

// gogoRequest is a message that gogo generated, with a string field "name".
type gogoRequest = gogotypes.Api

const gogoMethod = "/gogo.Accounts/Login"

// handleGogoLogin is the handler that gogo's gRPC plugin would generate for an echo method.
func handleGogoLogin(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // grpc.MethodHandler fixes the parameter order
	request := new(gogoRequest)
	if err := decode(request); err != nil {
		return nil, err
	}
	return intercept(ctx, request, &grpc.UnaryServerInfo{FullMethod: gogoMethod}, func(_ context.Context, request any) (any, error) { return request, nil })
}

func TestKeysFromAGogoMessage(t *testing.T) {
	_, hasReflection := any(new(gogoRequest)).(proto.Message)
	if isRegistered := gogoproto.MessageName(new(gogoRequest)) != ""; hasReflection || !isRegistered {
		t.Fatalf("%T is not a gogo message: has ProtoReflect = %t, registered with gogo = %t", new(gogoRequest), hasReflection, isRegistered)
	}

	limiter := Build(t, interceptor.ServerConfig{AllowUnknownNames: true}, "services: {gogo.Accounts: {limits: {rate: 1/h, key: 'field:name'}}}")
	server := grpc.NewServer(limiter.ServerOptions()...)
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "gogo.Accounts", Methods: []grpc.MethodDesc{{MethodName: "Login", Handler: handleGogoLogin}}}, nil)
	connection, results := Connect(t, server), map[codes.Code]int{}
	for i := range 30 {
		err := connection.Invoke(t.Context(), gogoMethod, &gogoRequest{Name: fmt.Sprint("account", i%10)}, new(gogoRequest))
		results[status.Code(err)]++
	}
	Equal(t, "calls that reached the handler", results[codes.OK], 10)
	Equal(t, "refusals", results[codes.ResourceExhausted], 20)
}
