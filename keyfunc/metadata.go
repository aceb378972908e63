package keyfunc

import (
	"context"
	"net/http"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/internal/incoming"
	"github.com/grpclimit/grpclimit/internal/key"
)

// Metadata uses the first value of the named metadata entry. A caller can
// invent metadata, so use it after authentication or beside a limit on "ip".
//
// The name "host" or ":authority" is the host that was called, with no port.
func Metadata(name string) Func {
	name = strings.ToLower(name)
	t := text{kind: "metadata", name: name, find: func(ctx context.Context, _ any) string { return firstValue(ctx, name) }}
	switch {
	case name == "host" || name == ":authority":
		t.name, t.find = "host", findHost
		t.spellings = func(written string) ([]string, error) { return []string{hostOf(written)}, nil }
	case strings.HasSuffix(name, "-bin"):
		t.spellings = key.Base64
	}
	return fromText(t)
}

func firstValue(ctx context.Context, name string) string {
	if values := incomingValues(ctx, name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// findHost looks where each server keeps it, as neither leaves it under "host".
func findHost(ctx context.Context, req any) string {
	if r, ok := req.(*http.Request); ok {
		return hostOf(r.Host)
	}
	authority := firstValue(ctx, ":authority")
	if authority == "" { // as for Admit within an HTTP request
		if host, ok := ctx.Value(incoming.HostKey{}).(*string); ok {
			authority = *host
		}
	}
	return hostOf(authority)
}

// hostOf gives all the ways to write one host the same budget.
func hostOf(authority string) string {
	if host, port, _ := strings.CutLast(authority, ":"); !strings.Contains(port, "]") {
		authority = host
	}
	return strings.ToLower(strings.TrimSuffix(authority, "."))
}

// incomingValues is metadata.ValueFromIncomingContext without its copy, which is
// a quarter of an admitted call. The result must not be changed.
func incomingValues(ctx context.Context, name string) []string {
	if values, ok := incomingMetadata(ctx)[name]; ok {
		return values
	}
	return metadata.ValueFromIncomingContext(ctx, name) // it may be there in another case
}

func incomingMetadata(ctx context.Context) metadata.MD {
	md, _ := ctx.Value(incoming.MetadataKey).(metadata.MD)
	return md
}
