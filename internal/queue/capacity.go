package queue

import "sync"

// Capacity bounds the calls that wait, for tokens and for permits together.
type Capacity struct {
	mu        sync.Mutex
	remaining int
	byClient  map[uint64]int
}

// NewCapacity returns capacity for maxWaiters calls.
func NewCapacity(maxWaiters int) *Capacity {
	return &Capacity{remaining: maxWaiters, byClient: map[uint64]int{}}
}

// Acquire fails if there is no capacity for the client. Each client leaves a quarter
// of what it found for the others.
func (c *Capacity) Acquire(client uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byClient[client]/3 >= c.remaining {
		return false
	}
	c.remaining--
	c.byClient[client]++
	return true
}

// Release undoes Acquire.
func (c *Capacity) Release(client uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remaining++
	c.byClient[client]--
	if c.byClient[client] == 0 {
		delete(c.byClient, client)
	}
}
