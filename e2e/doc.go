// Package e2e tests grpclimit with other people's programs: a browser, another
// gRPC implementation, grpc-gateway, buf, protoc and the go command. Run it with
// "make e2e", which installs them.
package e2e
