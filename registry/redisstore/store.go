// Package redisstore shares rate limits between replicas, through Redis or
// Valkey: a single node, Sentinel or Cluster.
//
// Decisions are exact and use Redis's clock. Concurrent calls share round trips.
// While a node is out, each limit's on_store_error decides, and sharing resumes
// by itself.
package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	defaultTimeout = 50 * time.Millisecond
	tendInterval   = 100 * time.Millisecond
	// unknownNode names all of a Cluster until its nodes are known.
	unknownNode = "cluster"
)

// Braces would change which Cluster slot a key belongs to.
var validNamespace = regexp.MustCompile(`^[\w.:-]{1,64}$`)

// Config configures a [Store].
type Config struct {
	// Namespace starts every key, and is required. Processes with the same
	// namespace share their limits, and count each other as replicas.
	Namespace string
	// Timeout is the longest that a call waits for Redis, whatever the client's
	// own options. Zero means 50 ms. Only interceptor.Reserve waits longer, for as
	// long as Redis is not out.
	Timeout time.Duration
	// Logger is told when an outage starts and ends, and of a server that evicts keys.
	// Nil means slog.Default().
	Logger *slog.Logger
}

type handle = store.Handle

// Store is the registry.Store that replicas share.
type Store struct {
	handle
	backend *backend
}

// backend is the store as the admission sequence sees it.
type backend struct {
	client  redis.UniversalClient
	cluster *redis.ClusterClient // nil for a single node or Sentinel
	prefix  string
	// A call waits for timeout, and a node that sends no reply for responseTimeout is out.
	timeout, responseTimeout time.Duration
	// connections is how many of the client's one node may use.
	connections int
	logger      *slog.Logger
	epoch       time.Time

	routes        [tagCount]atomic.Pointer[node]
	surveyed      atomic.Uint32 // a reach
	readings      readings
	credits       credits
	pendingDeltas pendingDeltas
	permits       distributedPermits
	leases        leases
	local         *local
	store.Reservations
	errors   atomic.Uint64
	bypassed [store.Bypasses]atomic.Uint64

	// ctx ends at Close, and with it all that running counts.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// New returns a store on client, which stays the caller's to close. It does not
// wait for Redis, so it succeeds while Redis is down.
func New(client redis.UniversalClient, config Config) (*Store, error) {
	if !validNamespace.MatchString(config.Namespace) {
		return nil, fmt.Errorf("redisstore: Namespace %q must be 1 to 64 letters, digits, '-', '_', '.' or ':'", config.Namespace)
	}
	if config.Timeout < 0 {
		return nil, errors.New("redisstore: Timeout is negative")
	}
	s := &backend{
		local:   newLocal(),
		client:  client,
		prefix:  config.Namespace + ":" + formatVersion + ":",
		timeout: cmp.Or(config.Timeout, defaultTimeout),
		logger:  cmp.Or(config.Logger, slog.Default()),
		epoch:   time.Now(),
	}
	s.responseTimeout, s.credits.byBucket = max(4*s.timeout, minResponseTimeout), map[uint64]*credit{}
	name := unknownNode
	var pool int
	switch client := client.(type) {
	case *redis.Client:
		name, pool = client.Options().Addr, client.Options().PoolSize
	case *redis.ClusterClient:
		s.cluster, pool = client, client.Options().PoolSize
	default:
		return nil, fmt.Errorf("redisstore: the client is a %T: use redis.NewClient, NewFailoverClient or NewClusterClient", client)
	}
	s.connections = min(max(pool, 1), maxInFlight)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	first := s.newNode(name)
	for tag := range s.routes {
		s.routes[tag].Store(first)
	}
	s.running.Go(s.countReplicas)
	s.running.Go(s.inspect)
	s.running.Go(s.tend)
	if s.cluster != nil {
		s.running.Go(s.followTopology)
	}
	return &Store{store.Wrap(s), s}, nil
}

// tend does what no call waits for. It never waits for Redis itself.
func (s *backend) tend() {
	every(s.ctx, tendInterval, func() bool {
		for n := range s.nodes() {
			n.listen()
			n.warm()
		}
		s.returnIdleCredit()
		s.flushPendingDeltas(func(n *node) bool { return !n.down.Load() })
		return true
	})
}

// inspect learns how the server is set up, as soon as it answers. What is behind
// one address can change, so that is asked again now and then.
func (s *backend) inspect() {
	var warned bool
	var due time.Duration
	every(s.ctx, probeInterval, func() bool {
		if s.now() < due || s.cluster == nil && s.survey(s.ctx) != nil || s.cluster != nil && s.nodeFor(bucketName{}).name == unknownNode {
			return true
		}
		if !warned {
			s.warnOfEviction(s.ctx)
		}
		warned, due = true, s.now()+surveyInterval
		return s.cluster == nil
	})
}

// Stats implements store.Store. Keys counts the buckets kept in case of an outage.
func (s *backend) Stats() store.Stats {
	stats := s.local.Stats()
	stats.Shared, stats.Replicas, stats.Errors = true, int(s.local.replicas.Load()), s.errors.Load()
	for i := range s.bypassed {
		stats.Bypassed[i] = s.bypassed[i].Load()
	}
	for n := range s.nodes() {
		if n.down.Load() {
			stats.NodesDown++
		}
	}
	return stats
}

// Close stops the store's goroutines. One that is stuck on a node that does not
// answer is not waited for past Timeout; it ends when the client is closed.
// Later calls are treated as in an outage. Closing twice is harmless.
func (s *Store) Close() error {
	s.backend.close()
	return nil
}

func (s *backend) close() {
	s.cancel()
	stopped := make(chan struct{})
	go func() {
		s.running.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(s.timeout):
	}
	s.local.Close()
}

func (s *backend) now() time.Duration { return time.Since(s.epoch) }

// every runs do now and then at each interval, until ctx ends or do returns false.
func every(ctx context.Context, interval time.Duration, do func() bool) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for do() {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}
