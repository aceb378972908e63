package metrics

import (
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
)

// other stands for the methods, and past that the limits, that have no room for
// series of their own.
const other = "_OTHER"

// OpenTelemetry's SDK folds an instrument's series past 2,000 into one with no
// attributes, which would spoil every sum by limit or outcome. These leave room
// below that, among all the limiters of a program.
const maxByMethod, maxByLimit = 900, 1000

// series is the attributes of one. Those that do not apply are empty.
type series struct{ limit, method, outcome, reason, priority string }

// room counts one instrument's series, in the whole program.
type room struct{ byMethod, byLimit atomic.Int64 }

var rooms sync.Map // of *room, by the instrument's name

// namer gives one limiter's series of an instrument the detail that there is
// room for. A series keeps its name for as long as it is in use.
type namer struct {
	room *room
	mu   sync.Mutex
	// owned has the series that count in room. True marks those used since the last sweep.
	owned map[series]bool
	// folded has the methods that have been given no series of their own.
	folded map[series]bool
}

func newNamer(instrument string) *namer {
	shared, _ := rooms.LoadOrStore(instrument, new(room))
	r, _ := shared.(*room)
	return &namer{room: r, owned: map[series]bool{}, folded: map[series]bool{}}
}

func (n *namer) name(s series) series {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s.method != "" {
		// One that was folded stays so, or its counts would seem to start again.
		if _, folded := n.folded[s]; !folded && n.reserveSeries(s) {
			return s
		}
		n.folded[s], s.method = true, other
	}
	if !n.reserveSeries(s) {
		s.limit = other
	}
	return s
}

func (n *namer) counterOf(s series) (count *atomic.Int64, maxCount int64) {
	if s.method == "" || s.method == other {
		return &n.room.byLimit, maxByLimit
	}
	return &n.room.byMethod, maxByMethod
}

func (n *namer) reserveSeries(s series) bool {
	if _, owned := n.owned[s]; !owned {
		if count, maxCount := n.counterOf(s); count.Add(1) > maxCount {
			count.Add(-1)
			return false
		}
	}
	n.owned[s] = true
	return true
}

// sweep gives back the room of the series that have not been used since the last sweep.
func (n *namer) sweep() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for s, used := range n.owned {
		if n.owned[s] = false; !used {
			count, _ := n.counterOf(s)
			count.Add(-1)
			delete(n.owned, s)
		}
	}
	for s, used := range n.folded {
		if n.folded[s] = false; !used {
			delete(n.folded, s)
		}
	}
}

// release gives back all its room.
func (n *namer) release() {
	n.sweep()
	n.sweep()
}

func (s series) attributes() (attributes []attribute.KeyValue) {
	for key, value := range map[attribute.Key]string{limitKey: s.limit, methodKey: s.method, outcomeKey: s.outcome, reasonKey: s.reason, priorityKey: s.priority} {
		if value != "" {
			attributes = append(attributes, key.String(value))
		}
	}
	return attributes
}
