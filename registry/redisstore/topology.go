package redisstore

import (
	"context"
	"encoding/hex"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

const topologyInterval = time.Second

// nodes returns the set of nodes that calls are routed to.
func (s *backend) nodes() map[*node]bool {
	nodes := map[*node]bool{}
	for tag := range s.routes {
		nodes[s.routes[tag].Load()] = true
	}
	return nodes
}

func (s *backend) nodeFor(name bucketName) *node { return s.routes[name.tag].Load() }

// followTopology groups the tags by the primary that serves them, so that one
// node's outage leaves the others' calls alone. The client still does the
// routing, so a stale group costs nothing but a redirect.
func (s *backend) followTopology() {
	readSlots := s.cluster.Options().ClusterSlots
	if readSlots != nil { // its nodes are not a real Cluster's, and would not say if a key were another's
		s.surveyed.Store(uint32(oneSlot))
	} else {
		readSlots = func(ctx context.Context) ([]redis.ClusterSlot, error) { return s.cluster.ClusterSlots(ctx).Result() } //nolint:staticcheck // Redis 6 and proxies have no CLUSTER SHARDS.
		s.surveyed.Store(uint32(oneNode))
	}
	every(s.ctx, topologyInterval, func() bool {
		before, byAddress := s.nodes(), map[string]*node{}
		for n := range before {
			byAddress[n.name] = n
			if n.down.Load() {
				s.cluster.ReloadState(s.ctx) // a replica may have taken over
			}
		}
		ctx, cancel := context.WithTimeout(s.ctx, topologyInterval)
		defer cancel()
		// A slot whose primary has failed is not listed, and keeps its node.
		ranges, _ := readSlots(ctx)
		for tag := range s.routes {
			slot := slotOf(byte(tag))
			i := slices.IndexFunc(ranges, func(r redis.ClusterSlot) bool { return r.Start <= slot && slot <= r.End && len(r.Nodes) > 0 })
			if i < 0 {
				continue
			}
			address := ranges[i].Nodes[0].Addr
			if byAddress[address] == nil {
				byAddress[address] = s.newNode(address)
			}
			s.routes[tag].Store(byAddress[address])
		}
		after := s.nodes()
		for n := range before {
			if !after[n] {
				time.AfterFunc(s.responseTimeout, n.cancel) // once the calls that chose it are answered
			}
		}
		return true
	})
}

// slotOf is the Cluster specification's CRC16 of a tag, as keys spell it.
func slotOf(tag byte) int {
	var crc uint16
	for _, digit := range hex.AppendEncode(nil, []byte{tag}) {
		crc ^= uint16(digit) << 8
		for range 8 {
			crc = crc<<1 ^ (crc>>15)*0x1021
		}
	}
	return int(crc % 16384)
}
