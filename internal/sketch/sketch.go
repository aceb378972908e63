// Package sketch tells heavy clients from light ones, in fixed memory.
package sketch

import (
	"math"
	"time"
)

// A light client counts as heavy if it shares its counter in every row with a heavy one.
// Among 20 heavy clients that happens to one in seven million.
const rowCount, rowWidth = 4, 1024

// Usage estimates what each client has used lately, in fixed memory. Its zero
// value is ready, and it is not safe for concurrent use.
type Usage struct {
	counts   [rowCount][rowWidth]float32
	heaviest float32
	halved   time.Duration
}

// counter needs client to be a hash, of which each row uses 16 other bits.
func (u *Usage) counter(row int, client uint64) *float32 {
	return &u.counts[row][client>>(16*row)%rowWidth]
}

func (u *Usage) estimate(client uint64) float32 {
	return min(*u.counter(0, client), *u.counter(1, client), *u.counter(2, client), *u.counter(3, client))
}

// Age halves all counts for each half-life that has passed.
func (u *Usage) Age(now, halfLife time.Duration) {
	halvings := (now - u.halved) / halfLife
	if halvings <= 0 {
		return
	}
	factor := float32(math.Pow(0.5, float64(halvings)))
	for row := range u.counts {
		for i, count := range &u.counts[row] {
			if u.counts[row][i] = count * factor; count < 1e-3 {
				u.counts[row][i] = 0
			}
		}
	}
	u.heaviest, u.halved = u.heaviest*factor, u.halved+halvings*halfLife
}

// Add counts some use, and returns the client's so far, or more.
func (u *Usage) Add(client uint64, amount float64) float64 {
	used := u.estimate(client) + float32(amount)
	for row := range rowCount {
		counter := u.counter(row, client)
		*counter = max(*counter, used)
	}
	u.heaviest = max(u.heaviest, used)
	return float64(used)
}

// Share returns a client's use over the heaviest client's, or over floor if that is more.
func (u *Usage) Share(client uint64, floor float64) float64 {
	return float64(u.estimate(client)) / max(float64(u.heaviest), floor)
}
