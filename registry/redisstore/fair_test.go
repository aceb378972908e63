package redisstore_test

import (
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/loadtest"
	"github.com/grpclimit/grpclimit/internal/redistest"
)

func TestAFairRateIsSharedOutAcrossReplicas(t *testing.T) {
	server, config, crowd := redistest.Start(t, ""), newLongTimeoutConfig(), loadtest.Crowd{Rate: 200}
	for range 3 {
		store := newStore(t, connect(t, server.Addr), config)
		crowd.Replicas = append(crowd.Replicas, NewLimiter(t, interceptor.ServerConfig{Store: store}, ServerLimits("{rate: 200/s, burst: 40, key: global, fair: true}")))
	}
	InThreeTries(t, "light clients are served, and the rate is used", func() bool {
		light, used := crowd.Run(2*time.Second, 6*time.Second)
		t.Logf("light clients got %.3f, and %.3f of the rate was used", light, used)
		Equal(t, "within the rate", used <= 1.05, true)
		return light >= 0.98 && used >= 0.97
	})
}
