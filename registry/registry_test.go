package registry_test

import (
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/registry"
)

func TestNegativeSizesAreErrors(t *testing.T) {
	for _, config := range []registry.Config{{MaxKeys: -1}, {TTL: -1}} {
		_, err := registry.New(config)
		RequireErrorContains(t, err, "MaxKeys", "TTL", "negative")
	}
}
