package redisstore

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"
)

// warnOfEviction tells of a server that will drop buckets when its memory is
// full. INFO has the policy even where CONFIG is switched off.
func (s *backend) warnOfEviction(ctx context.Context) {
	var once sync.Once
	check := func(ctx context.Context, server *redis.Client) error {
		info := server.InfoMap(ctx, "memory") // where it cannot be read, there is nothing to say
		policy, maxMemory := info.Item("Memory", "maxmemory_policy"), info.Item("Memory", "maxmemory")
		if policy != "" && policy != "noeviction" && maxMemory != "0" {
			once.Do(func() {
				s.logger.Warn("grpclimit: Redis evicts keys when it is full, and each evicted bucket is a new burst: set maxmemory-policy to noeviction",
					"node", server.Options().Addr, "policy", policy)
			})
		}
		return nil
	}
	switch client := s.client.(type) {
	case *redis.Client:
		_ = check(ctx, client)
	case *redis.ClusterClient:
		_ = client.ForEachMaster(ctx, check)
	}
}
