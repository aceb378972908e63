// Package logs writes a limiter's refusals to log/slog, sampled so that a flood
// of refusals is not a flood of logs.
package logs

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/observation"
)

const (
	interval = time.Second
	// maxTopics bounds memory while reloads keep bringing new limit names.
	maxTopics = 4096
)

var lines = map[interceptor.Outcome]struct {
	level   slog.Level
	message string
}{
	interceptor.Refused:       {slog.LevelWarn, "grpclimit: refused"},
	interceptor.ShadowRefused: {slog.LevelInfo, "grpclimit: would have refused"},
	interceptor.KeyMissing:    {slog.LevelInfo, "grpclimit: key missing, counted by address"},
}

// New returns an observer that logs refusals, shadow refusals and missing keys:
// at most a line a second for each limit and kind, with the number skipped since
// the line before. Clients appear by label. A nil logger means slog.Default().
func New(logger *slog.Logger) interceptor.Observer {
	o := &observer{logger: cmp.Or(logger, slog.Default()), epoch: time.Now(), samplers: map[topic]*sampler{}}
	o.Hook = observation.NewHook(o, observation.ObserverOptions{})
	return o
}

type observer struct {
	observation.Hook
	logger   *slog.Logger
	epoch    time.Time
	mu       sync.RWMutex
	samplers map[topic]*sampler
}

type topic struct {
	limit   string
	outcome interceptor.Outcome
}

type sampler struct {
	next    atomic.Int64 // since the epoch
	skipped atomic.Int64
}

func (o *observer) Observe(event interceptor.Event) {
	line, logged := lines[event.Outcome]
	if !logged {
		return
	}
	s, now := o.sampler(topic{event.Limit, event.Outcome}), time.Since(o.epoch)
	if next := s.next.Load(); int64(now) < next || !s.next.CompareAndSwap(next, int64(now+interval)) {
		s.skipped.Add(1)
		return
	}
	attributes := []slog.Attr{slog.String("limit", event.Limit), slog.String("method", event.Method)}
	if !event.Key.IsZero() {
		attributes = append(attributes, slog.String("client", event.Key.String()))
	}
	if event.Outcome != interceptor.KeyMissing && event.Wait > 0 {
		attributes = append(attributes, slog.Duration("retry_after", event.Wait))
	}
	o.logger.LogAttrs(context.Background(), line.level, line.message, append(attributes, slog.Int64("skipped", s.skipped.Swap(0)))...)
}

func (o *observer) sampler(t topic) *sampler {
	o.mu.RLock()
	s := o.samplers[t]
	o.mu.RUnlock()
	if s != nil {
		return s
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.samplers) == maxTopics {
		clear(o.samplers)
	}
	o.samplers[t] = cmp.Or(o.samplers[t], new(sampler))
	return o.samplers[t]
}
