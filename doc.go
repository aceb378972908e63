// Package grpclimit is rate limiting for gRPC in Go. It has no code of its own:
// start at [github.com/grpclimit/grpclimit/interceptor].
package grpclimit
