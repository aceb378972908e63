package sketch

import (
	"math/rand/v2"
	"testing"
)

func TestShare_TwentyHeavyClients_NoLightClientCountsAsHeavy(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var usage Usage
	for range 20 {
		usage.Add(random.Uint64(), 100)
	}
	for range 200_000 {
		if client := random.Uint64(); usage.Share(client, 1) != 0 {
			t.Fatalf("client %#x has used nothing, and has a share of %v", client, usage.Share(client, 1))
		}
	}
}
