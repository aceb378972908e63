package logs_test

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/logs"
)

func logged(t *testing.T, key keyfunc.Func, limits string) (*Limiter, *strings.Builder) {
	log := &strings.Builder{}
	observers := []interceptor.Observer{logs.New(slog.New(slog.NewTextHandler(log, nil)))}
	return NewLimiter(t, interceptor.ServerConfig{Key: key, Observers: observers}, ServerLimits(limits)), log
}

func TestAFloodOfRefusalsIsNotAFloodOfLogs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, log := logged(t, keyfunc.Metadata("key"), "{name: each, rate: 1/h}, {name: trial, rate: 1/h, key: global, shadow: true}")
		for range 2 {
			l.Passes(From("192.0.2.7", "key", "hunter2"), Unary, 10_000)
			time.Sleep(time.Second)
		}
		Equal(t, "lines", strings.Count(log.String(), "\n"), 4)
		Contains(t, log.String(), `level=WARN msg="grpclimit: refused" limit=each method=test.v1.Echo/Unary client=key:#`, "skipped=9998", "would have refused")
		Equal(t, "the secret is logged", strings.Contains(log.String(), "hunter2"), false)
	})
}

func TestCallersTextStaysShortAndInert(t *testing.T) {
	l, log := logged(t, keyfunc.Public(keyfunc.Metadata("tenant")), "{rate: 0/s}")
	hostile := "<b>\nlevel=ERROR " + strings.Repeat("x", 1<<20)
	Refusal(t, l.Call(From("192.0.2.7", "tenant", hostile), "/"+hostile))
	if line := log.String(); len(line) > 300 || strings.Count(line, "\n") != 1 || strings.Contains(line, "<") || !strings.Contains(line, "tenant:%3Cb") {
		t.Errorf("logged %.400q", line)
	}
}
