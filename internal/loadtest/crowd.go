package loadtest

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/grpclimit/grpclimit/internal/grpctest"
)

// Crowd is twenty heavy clients that ask for five times a rate, and ten light ones
// that ask for a tenth of it. Each call goes to any of the replicas.
type Crowd struct {
	Rate     float64
	Replicas []*grpctest.Limiter
}

// Run returns the share of the light clients' calls that were admitted, and that
// of the rate that was used. It counts neither until the first burst is long gone.
func (c Crowd) Run(warmUp, length time.Duration) (light, used float64) {
	random, start := rand.New(rand.NewPCG(1, 3)), time.Now()
	var asked, admitted float64
	for at := time.Duration(0); at < warmUp+length; at += time.Duration(random.ExpFloat64() / (5.1 * c.Rate) * float64(time.Second)) {
		time.Sleep(at - time.Since(start))
		address, isLight := fmt.Sprint("10.1.0.", random.IntN(20)), random.IntN(51) == 0
		if isLight {
			address = fmt.Sprint("10.2.0.", random.IntN(10))
		}
		passed := float64(c.Replicas[random.IntN(len(c.Replicas))].Passes(grpctest.From(address), grpctest.Unary, 1))
		if at < warmUp {
			continue
		}
		if admitted += passed; isLight {
			asked, light = asked+1, light+passed
		}
	}
	return light / asked, admitted / (c.Rate * length.Seconds())
}
