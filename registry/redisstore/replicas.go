package redisstore

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	heartbeatInterval = time.Second
	// A replica that has missed this many milliseconds of heartbeats is gone.
	heartbeatTTL = 5000
)

// heartbeat notes one replica in a sorted set, by Redis's clock, and counts them.
var heartbeat = redis.NewScript(`
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
redis.call('ZADD', KEYS[1], string.format('%d', now), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%d', now - ARGV[2]))
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('ZCARD', KEYS[1])
`)

// countReplicas keeps the count that divides a global limit during an outage.
func (s *backend) countReplicas() {
	key, id := s.prefix+"replicas", rand.Text()
	var previous int64
	every(s.ctx, heartbeatInterval, func() bool {
		ctx, cancel := context.WithTimeout(s.ctx, heartbeatInterval)
		defer cancel()
		// After an outage the first replica back finds itself alone, so a lower
		// count is believed only the second time.
		start := s.now()
		count, err := heartbeat.Run(ctx, s.client, []string{key}, id, heartbeatTTL).Int64()
		if err == nil {
			s.local.replicas.Store(max(count, previous, 1))
			previous = count
			for n := range s.nodes() {
				if !n.warmed.Load() { // so that a distant one is known before the first call
					n.noteRoundTrip(s.now() - start)
				}
			}
		} else if s.ctx.Err() == nil {
			s.errors.Add(1)
			s.checkNodes()
		}
		return true
	})
	ctx, cancel := context.WithTimeout(context.Background(), s.timeout)
	defer cancel()
	s.client.ZRem(ctx, key, id) // if this fails, the entry expires
}
