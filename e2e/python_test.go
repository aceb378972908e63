package e2e

import (
	"testing"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestPythonSeesTheRefusalAndObeysThePushback(t *testing.T) {
	events := &Events{}
	limiter := Build(t, interceptor.ServerConfig{Observers: []interceptor.Observer{events}}, ServerLimits("{name: each, rate: 2/s, burst: 1}"))
	// Debian's python3-grpcio is for this interpreter.
	output := run(t, ".", nil, "/usr/bin/python3", "testdata/client.py", Listen(t, NewServer(&Echo{}, limiter.ServerOptions()...)))
	Contains(t, output, `RESOURCE_EXHAUSTED rate limit "each" exceeded`, "pushback True", "details True", "waited True")
	Equal(t, "refusals", len(events.With(interceptor.Refused)), 2)
}
