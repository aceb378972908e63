package admission

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/concurrency"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/queue"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/internal/store/memory"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const defaultMaxWaiters = 10_000

// Config holds the fields of interceptor.ServerConfig.
type Config struct {
	Sources    resolver.Sources
	KeyFuncs   plan.KeyFuncs
	Tier       func(context.Context) string
	Cost       func(ctx context.Context, method string, req any) int
	Priority   func(ctx context.Context, method string) grpclimitv1.Priority
	Quota      func(ctx context.Context, limitName string) *grpclimitv1.Quota
	Store      store.Store
	Observers  []observation.Observer
	MaxWaiters int
}

// Limiter enforces one policy. It is safe for concurrent use.
type Limiter struct {
	plan atomic.Pointer[plan.Plan]
	// memory is the store if that is in this process, and otherwise nil.
	memory *memory.Store
	store  store.Store
	// reportsAdmitted is set if an observer needs an event for an admitted call.
	isObserved, reportsAdmitted bool
	// tracker is nil unless an observer needs the most refused clients.
	tracker *observation.Tracker
	config  Config
	keys    *plan.KeySources
	epoch   time.Time

	permits           concurrency.Permits
	queues            queue.Queues
	capacity          *queue.Capacity
	serverWaiterCount atomic.Int64

	reloading sync.Mutex
	compiler  plan.Compiler
	reloads   observation.Reloads
	// decidesEarly is set once unary calls are decided before their request is read.
	decidesEarly bool
}

// New returns a limiter, or every error in its configuration.
func New(config Config) (*Limiter, error) {
	if config.MaxWaiters < 0 {
		return nil, errors.New("MaxWaiters must not be negative")
	}
	keys, err := plan.NewKeySources(config.KeyFuncs)
	if err != nil {
		return nil, err
	}
	policy := config.Sources.Policy
	config.Sources.Policy = nil // so that a reload frees it
	config.Sources.Services = slices.Clone(config.Sources.Services)
	config.Sources.Keys = slices.Sorted(maps.Keys(config.KeyFuncs.Keys))
	l := &Limiter{
		config: config, keys: keys, store: config.Store, isObserved: len(config.Observers) > 0, epoch: time.Now(),
		capacity: queue.NewCapacity(cmp.Or(config.MaxWaiters, defaultMaxWaiters)),
	}
	l.compiler = plan.Compiler{
		Sources: config.Sources, Keys: keys,
		HasTier: config.Tier != nil, HasQuota: config.Quota != nil, HasCost: config.Cost != nil, HasObservers: l.isObserved,
	}
	for _, observer := range config.Observers {
		l.reportsAdmitted = l.reportsAdmitted || !observer.IgnoresAdmitted
		if observer.TracksClients {
			l.tracker = new(observation.Tracker)
		}
	}
	if l.store == nil {
		l.store = memory.New(memory.Config{})
	}
	l.memory, _ = l.store.(*memory.Store)
	l.queues.OwnsBuckets = l.memory != nil
	first, err := l.compiler.Compile(policy)
	if err != nil {
		return nil, err
	}
	l.compiler.Inherit(first, nil)
	l.plan.Store(first)
	return l, nil
}

// Close closes the store, if the limiter made that itself.
func (l *Limiter) Close() {
	if l.config.Store == nil {
		l.memory.Close()
	}
}

// Plan returns the plan in force. It must not be kept.
func (l *Limiter) Plan() *plan.Plan { return l.plan.Load() }

// FindMethod returns the limits of a method in the plan in force. They must not be kept.
func (l *Limiter) FindMethod(fullName string) *plan.Method { return l.plan.Load().FindMethod(fullName) }

// Now returns the time since the limiter was made.
func (l *Limiter) Now() time.Duration { return time.Since(l.epoch) }

// State is what a limiter keeps outside its plan, for inspection.
type State struct {
	Store   store.Store
	Permits *concurrency.Permits
	Queues  *queue.Queues
	// Tracker is nil unless an observer needs the most refused clients.
	Tracker *observation.Tracker
	// ServerWaiterCount counts a client's calls that wait for its server.
	ServerWaiterCount *atomic.Int64
}

// State returns the same value for the limiter's whole life.
func (l *Limiter) State() State {
	return State{l.store, &l.permits, &l.queues, l.tracker, &l.serverWaiterCount}
}
