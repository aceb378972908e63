version: v2
plugins:
  - local: protoc-gen-grpc-gateway
    out: e2e/gateway
    opt: [standalone=true, generate_unbound_methods=true, paths=source_relative]
