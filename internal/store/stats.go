package store

// Stats describes a store at one moment.
type Stats struct {
	// Keys is the number of per-key buckets held in this process.
	Keys int
	// Overflowed counts the requests that shared a bucket because of MaxKeys.
	Overflowed uint64

	// Shared is set for a store outside this process. The rest applies to those.
	Shared bool
	// Replicas is the number of processes last seen using the store.
	Replicas int
	// NodesDown is the number of nodes that are being left alone and probed.
	NodesDown int
	// Errors counts failed and timed-out round trips.
	Errors uint64
	// Bypassed counts the decisions that were made in this process, by reason.
	Bypassed [Bypasses]uint64
}

// Bypass is why a shared store did not make a decision.
type Bypass uint8

// The reasons. For the first four, a limit's OnError decided.
const (
	Outage Bypass = iota
	TimedOut
	Failed
	Backlog
	Remembered
	Leased

	Bypasses = iota
)

// String returns the reason's name in metrics.
func (b Bypass) String() string {
	return [Bypasses]string{"outage", "timeout", "error", "backlog", "remembered", "lease"}[b]
}
