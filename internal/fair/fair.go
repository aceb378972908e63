// Package fair shares a token bucket among clients while it is short.
//
// The more a client has used lately, the more tokens it must leave in the bucket.
// So heavy clients are refused first, and equally, and a full bucket refuses nobody.
package fair

import (
	"math"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/sketch"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Shares estimates each client's recent usage of one bucket. Its zero value is ready.
type Shares struct {
	mu    sync.Mutex
	usage sketch.Usage
}

// headrooms is the part of a burst that the lightest and the heaviest client must leave.
var headrooms = [...]struct{ lightest, heaviest float64 }{
	grpclimitv1.Priority_LOW:    {0.6, 0.85},
	grpclimitv1.Priority_NORMAL: {0, 0.5},
	grpclimitv1.Priority_HIGH:   {0, 0.25},
}

// ComputeHeadroom returns the tokens that a call of that cost must leave in the bucket.
func (s *Shares) ComputeHeadroom(client uint64, priority grpclimitv1.Priority, cost float64, quota meter.Quota, now time.Duration) float64 {
	halfLife := max(quota.TimeToGain(max(float64(quota.Burst), 200*cost)), time.Second)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usage.Age(now, halfLife)
	// The floor keeps a replica that has only light clients from rating one of them as heavy.
	share := s.usage.Share(client, float64(quota.Rate)*halfLife.Seconds()/32)
	// With few different needs, calls share their arguments in Redis's script.
	share = math.Round(share*32) / 32
	headroom := headrooms[priority]
	return (float64(quota.Burst) - cost) * (headroom.lightest + (headroom.heaviest-headroom.lightest)*share)
}

// RecordUsage counts the tokens of a call that was admitted.
func (s *Shares) RecordUsage(client uint64, cost float64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usage.Add(client, cost)
}
