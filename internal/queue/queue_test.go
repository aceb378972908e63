package queue

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestEnqueue_WaiterAheadWasServedMeanwhile_IsNotCountedTwice(t *testing.T) {
	var queues Queues
	request := WaitRequest{Tokens: 1, Need: 1, Quota: meter.Quota{Rate: 1, Burst: 1}, MaxWait: 2 * time.Second, Priority: grpclimitv1.Priority_NORMAL, Gauge: new(atomic.Int64)}
	var first, second Waiter
	queues.Enqueue(&first, request)
	queues.Enqueue(&second, request)
	request.TokensAhead = queues.CountTokensAhead(0, &second, request.Priority)
	queues.DequeueServed(&first, 0, request.Quota)
	request.Wait = 2 * time.Second // the store's reply, with the first both taken and ahead
	if wait, ok := queues.Enqueue(&second, request); !ok || wait.Round(time.Millisecond) != time.Second {
		t.Errorf("Enqueue returned %v and %v, expected a second and true", wait, ok)
	}
}

func (n *node) measureDepth() int {
	if n == nil {
		return 0
	}
	return 1 + max(n.left.measureDepth(), n.right.measureDepth())
}

func TestTree_RandomInsertsAndRemovals_MatchesSortedList(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var tree *node
	var orders []uint64 // each has as many tokens as its value
	for range 5000 {
		order := random.Uint64N(500)
		i, found := slices.BinarySearch(orders, order)
		expected := 0.0
		for _, below := range orders[:i] {
			expected += float64(below)
		}
		if sum := tree.sumBelow(order); sum != expected {
			t.Fatalf("sumBelow(%d) is %v, expected %v", order, sum, expected)
		}
		if first := tree.findFirst(order); (first == nil) != (i == len(orders)) || first != nil && first.order != orders[i] {
			t.Fatalf("findFirst(%d) is %+v, among %v", order, first, orders)
		}
		if found {
			tree, orders = tree.remove(order), slices.Delete(orders, i, i+1)
		} else {
			tree, orders = tree.insert(newNode(nil, order, float64(order))), slices.Insert(orders, i, order)
		}
	}
}

// The depth is the number of steps for a waiter to join, leave or count those ahead.
func TestTree_WaitersArriveInOrder_DepthIsLogarithmic(t *testing.T) {
	var tree *node
	for order := range uint64(10_000) {
		tree = tree.insert(newNode(nil, order, 1))
	}
	if depth := tree.measureDepth(); depth > 100 {
		t.Errorf("the depth is %d for 10,000 waiters, expected at most 100", depth)
	}
}
