package interceptor

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errNeedsRequest = status.Error(codes.Internal, "grpclimit: a limit on this method needs the request, which Registrar does not read")

// Registrar wraps service registration, so that a unary call is refused before
// its request is read or any interceptor runs. It stands in for [Server.Unary]
// on a limiter in front of authentication; put [Server.Stream] first in the
// stream chain as usual.
//
// Whatever needs the request is an error, here and in later Updates: Cost,
// field and FromRequest keys, and BYTES limits on unary methods. So is RealIP.
func (s *Server) Registrar(server grpc.ServiceRegistrar) (grpc.ServiceRegistrar, error) {
	if err := s.limiter.DecideEarly(); err != nil {
		return nil, addPrefix(err)
	}
	s.nesting.addUnaryEntryPoint()
	return registrar{s, server}, nil
}

type registrar struct {
	server *Server
	next   grpc.ServiceRegistrar
}

func (r registrar) RegisterService(service *grpc.ServiceDesc, implementation any) {
	guarded := *service
	guarded.Methods = slices.Clone(service.Methods)
	for i, m := range service.Methods {
		name := "/" + service.ServiceName + "/" + m.MethodName
		guarded.Methods[i].Handler = func(srv any, ctx context.Context, read func(any) error, chain grpc.UnaryServerInterceptor) (any, error) {
			if r.server.limiter.FindMethod(name).RequiresRequest { // only methods that have a descriptor were checked
				return nil, errNeedsRequest
			}
			return r.server.serveUnary(ctx, name, nil, func(ctx context.Context, _ any) (any, error) {
				return m.Handler(srv, ctx, read, chain)
			})
		}
	}
	r.next.RegisterService(&guarded, implementation)
}
