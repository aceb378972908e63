package model

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

// outcome is how an operation ended.
type outcome string

const (
	admitted  outcome = "admitted"
	refused   outcome = "refused"
	cancelled outcome = "cancelled"
	panicked  outcome = "panicked"
	failed    outcome = "failed"
)

// result is what the limiter did with one operation.
type result struct {
	call    *call
	at      time.Duration
	outcome outcome
	err     error
	// limit and retryAfter are from a refusal. retryAfter was rounded up to a multiple of resolution.
	limit                  string
	retryAfter, resolution time.Duration
	// capacity is the Burst or MaxInFlight of a refusal, or -1 if the response does not give it.
	capacity int
	events   []interceptor.Event
}

// The errors and panic values of handlers and callbacks.
var (
	errHandler       = errors.New("the handler failed")
	errHandlerPanic  = errors.New("the handler panicked")
	errCallbackPanic = errors.New("the callback panicked")
)

// call is a goroutine that has entered the limiter. It does one operation at a time.
type call struct {
	id       int
	cancel   context.CancelFunc
	commands chan command
	// parent is the call that a job runs within.
	parent *call

	// These are guarded by the mutex of the driver.
	frame       *frame
	events      []interceptor.Event
	panicIn     Callback
	panicAfter  int
	goroutineID string

	callState
}

// command runs in the innermost handler of a call. If exit is set, the handler returns err.
type command func(*frame) (exit bool, err error)

// driver runs the real limiter.
type driver struct {
	config  Config
	origin  time.Time
	limiter *interceptor.Server
	store   *registry.Registry
	entryPoints

	mu      sync.Mutex
	tiers   map[string]string
	quotas  map[[2]string]*grpclimitv1.Quota
	calls   []*call
	results []*result
	// onlyCall is set if no other call is in an operation, so that all events are its own.
	onlyCall *call
	// strayEvents came on a goroutine that is no call's.
	strayEvents []interceptor.Event
}

func newDriver(s *Scenario) (*driver, error) {
	d := &driver{config: s.Config, origin: time.Now(), tiers: map[string]string{}, quotas: map[[2]string]*grpclimitv1.Quota{}}
	config := interceptor.ServerConfig{
		Policy: encodePolicy(&s.Policy, d.origin), Services: []string{Service},
		MaxWaiters: s.Config.MaxWaiters, ReportRemaining: s.Config.ReportRemaining,
	}
	d.addCallbacks(&config)
	var err error
	if s.Config.TTL != 0 {
		if d.store, err = registry.New(registry.Config{TTL: s.Config.TTL}); err != nil {
			return nil, err
		}
		config.Store = d.store
	}
	if d.limiter, err = interceptor.NewServer(config); err != nil {
		return nil, err
	}
	return d, d.createEntryPoints(s)
}

func (d *driver) close() {
	d.limiter.Close()
	if d.store != nil {
		d.store.Close()
	}
}

func (d *driver) addCallbacks(config *interceptor.ServerConfig) {
	if d.config.IP {
		// This finds nothing, so the address is the peer's.
		findNothing := func(ctx context.Context) string {
			d.enterCallback(ctx, InIP)
			return ""
		}
		config.IP = keyfunc.First(keyfunc.Custom("none", findNothing), keyfunc.PeerIP())
	}
	if d.config.Key {
		config.Key = keyfunc.Public(keyfunc.Custom("user", func(ctx context.Context) string { return d.enterCallback(ctx, InKey).user }))
	}
	if d.config.Tier {
		config.Tier = func(ctx context.Context) string {
			user := callers[d.enterCallback(ctx, InTier).action.Caller].User
			d.mu.Lock()
			defer d.mu.Unlock()
			return d.tiers[user]
		}
	}
	if d.config.Quota {
		config.Quota = func(ctx context.Context, limitName string) *grpclimitv1.Quota {
			user := callers[d.enterCallback(ctx, InQuota).action.Caller].User
			d.mu.Lock()
			defer d.mu.Unlock()
			return d.quotas[[2]string{user, limitName}]
		}
	}
	if d.config.Cost {
		config.Cost = func(ctx context.Context, _ string, _ any) int { return d.enterCallback(ctx, InCost).action.Cost }
	}
	if d.config.Priority {
		config.Priority = func(ctx context.Context, _ string) grpclimitv1.Priority {
			return grpclimitv1.Priority(d.enterCallback(ctx, InPriority).action.Priority)
		}
	}
	if d.config.Observer {
		config.Observers = []interceptor.Observer{interceptor.ObserverFunc(d.recordEvent)}
	}
}

// enterCallback returns the frame that ctx belongs to, or panics if the action asks for that.
func (d *driver) enterCallback(ctx context.Context, callback Callback) *frame {
	f := ctx.Value(frameKey{}).(*frame)
	d.mu.Lock()
	defer d.mu.Unlock()
	f.call.countCallback(callback)
	return f
}

func (c *call) countCallback(callback Callback) {
	if c.panicIn != callback {
		return
	}
	if c.panicAfter--; c.panicAfter < 0 {
		c.panicIn = ""
		panic(errCallbackPanic)
	}
}

// recordEvent attributes an event to the call whose goroutine it comes on.
func (d *driver) recordEvent(event interceptor.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := d.onlyCall
	if c == nil {
		id := getGoroutineID()
		for _, candidate := range d.calls {
			if candidate.goroutineID == id {
				c = candidate
			}
		}
	}
	if c == nil {
		d.strayEvents = append(d.strayEvents, event)
		return
	}
	c.events = append(c.events, event)
	c.countCallback(InObserver)
}

func getGoroutineID() string {
	var header [32]byte // "goroutine 123 [running"
	return string(bytes.Fields(header[:runtime.Stack(header[:], false)])[1])
}

// startCall enters the limiter on a new goroutine.
func (d *driver) startCall(ctx context.Context, c *call, a Action) {
	ctx, c.cancel = context.WithCancel(ctx)
	c.commands = make(chan command)
	go func() {
		if d.config.Observer {
			d.mu.Lock()
			c.goroutineID = getGoroutineID()
			d.mu.Unlock()
		}
		if a.Duration > 0 {
			var stopTimer context.CancelFunc
			ctx, stopTimer = context.WithTimeout(ctx, a.Duration)
			defer stopTimer()
		}
		d.runOperation(c, func() error { return d.enter(&spinGuard{Context: ctx}, &frame{call: c, action: a}) })
	}()
}

// spinGuard panics in a waiter that retries without sleeping, which would stop the fake clock for ever.
type spinGuard struct {
	context.Context
	lastRead  atomic.Int64
	readCount atomic.Int64
}

func (g *spinGuard) Deadline() (time.Time, bool) {
	if now := time.Now().UnixNano(); g.lastRead.Swap(now) != now {
		g.readCount.Store(0)
	}
	if g.readCount.Add(1) == 20_000 {
		panic("a waiter retries without sleeping")
	}
	return g.Context.Deadline()
}

// serve is every handler. It reports the admission, and then runs commands.
func (d *driver) serve(f *frame) error {
	d.mu.Lock()
	f.call.frame = f
	d.mu.Unlock()
	d.report(f.call, nil)
	for run := range f.call.commands {
		if exit, err := run(f); exit {
			return err
		}
	}
	return errHandler
}

// runOperation reports the result of run, or its panic.
func (d *driver) runOperation(c *call, run func() error) {
	var err error
	defer func() {
		switch value := recover(); value {
		case nil:
		case errCallbackPanic, errHandlerPanic:
			err = value.(error)
		default:
			err = fmt.Errorf("unexpected panic: %v\n%s", value, debug.Stack())
		}
		d.report(c, err)
	}()
	err = run()
}

func (d *driver) report(c *call, err error) {
	r := &result{call: c, at: time.Since(d.origin), err: err, outcome: failed, capacity: -1, resolution: time.Millisecond}
	refusal, isRefusal := interceptor.AsRefusal(err)
	overHTTP, isHTTPRefusal := errors.AsType[*httpRefusal](err)
	switch code := status.Code(err); {
	case err == nil:
		r.outcome = admitted
	case isRefusal:
		r.outcome, r.limit, r.retryAfter = refused, refusal.Limit, refusal.RetryAfter
		r.capacity = max(refusal.Burst, refusal.MaxInFlight)
	case isHTTPRefusal:
		r.outcome, r.limit, r.retryAfter, r.resolution = refused, overHTTP.limit, overHTTP.retryAfter, time.Second
	case errors.Is(err, errCallbackPanic):
		r.outcome = panicked
	case code == codes.Canceled || code == codes.DeadlineExceeded:
		r.outcome = cancelled
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	r.events, c.events, c.panicIn = c.events, nil, ""
	d.results = append(d.results, r)
}

// takeResults returns the results since it was last called, oldest first.
func (d *driver) takeResults() (results []*result) {
	d.mu.Lock()
	defer d.mu.Unlock()
	results, d.results = d.results, nil
	return results
}
