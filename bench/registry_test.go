package bench

import (
	"runtime"
	"strconv"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func BenchmarkRegistry(b *testing.B) {
	for _, t := range uniform {
		for _, s := range stores {
			t.measure(b, s.name, true, func(tb testing.TB) func() caller {
				allow := s.open(tb, generous)
				return func() caller { return func(_ uint32, name string) bool { return allow(name) } }
			})
		}
	}
}

// BenchmarkHeap counts all that a store holds, with the keys if it keeps them.
func BenchmarkHeap(b *testing.B) {
	for _, keys := range []int{10_000, 1_000_000} {
		for _, s := range stores {
			b.Run("keys="+strconv.Itoa(keys)+"/impl="+s.name, func(b *testing.B) {
				for b.Loop() {
					allow := s.open(b, stingy)
					LiveHeap() // the last store may have a finalizer
					before := LiveHeap()
					for id := range uint32(keys) {
						allow(nameOf(id))
					}
					b.ReportMetric(float64(LiveHeap()-before)/float64(keys), "B/key")
					runtime.KeepAlive(allow)
				}
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}
