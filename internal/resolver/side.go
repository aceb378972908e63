package resolver

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Forever is a wait with no end.
const Forever = time.Duration(math.MaxInt64)

// WaitLimit is how long something may wait for tokens.
type WaitLimit struct {
	// WithDeadline is cut short by the deadline, unless WithoutDeadline is Forever.
	WithDeadline, WithoutDeadline time.Duration
}

func upTo(wait time.Duration) WaitLimit { return WaitLimit{wait, wait} }

// From returns the longest wait of a call that began to wait at start.
func (w WaitLimit) From(ctx context.Context, start time.Time) time.Duration {
	if deadline, ok := ctx.Deadline(); ok && w.WithoutDeadline != Forever {
		return max(min(w.WithDeadline, deadline.Sub(start)), 0)
	}
	return w.WithoutDeadline
}

// Waiting is what a limit does when tokens are short.
type Waiting struct {
	ForCall, ForMessage WaitLimit
	// Overdraws lets a call that costs more than the burst wait for a full
	// bucket and leave debt, as a message always may.
	Overdraws bool
	// HalvesTimeout ends a wait for a permit halfway to the deadline. Under a flood, every
	// call would otherwise start just too late to finish.
	HalvesTimeout bool
}

// The names of the sides.
const (
	ServerSide = "server"
	ClientSide = "client"
)

// Side is all that differs between a server's limits and a client's.
type Side struct {
	Name string
	// statePrefix keeps the two sides' state apart in one store.
	statePrefix string
	// defaultBurst is zero for the count in the rate.
	defaultBurst float64
	// clientKey is what the key "client" stands for.
	clientKey string
	exempt    []string // services
	// waiting is for a limit with no max_wait.
	waiting Waiting
	// ranks is set if calls can have a priority.
	ranks bool
	// unsupported says why a limit cannot work on this side.
	unsupported func(*Limit) error
}

// server refuses a call at once, and never loses a message.
var server = &Side{
	Name:        ServerSide,
	clientKey:   KeyClient,
	ranks:       true,
	exempt:      []string{healthService},
	waiting:     Waiting{ForMessage: upTo(Forever), HalvesTimeout: true},
	unsupported: func(*Limit) error { return nil },
}

// Client returns the side that spaces calls evenly, and lets each wait until its
// deadline or, if it has none, for maxWait.
func Client(maxWait time.Duration) *Side {
	waitLimit := WaitLimit{WithDeadline: Forever, WithoutDeadline: min(maxWait, Forever-1)}
	return &Side{
		Name:         ClientSide,
		statePrefix:  "client\x00",
		defaultBurst: 1,
		clientKey:    KeyGlobal,
		waiting:      Waiting{ForCall: waitLimit, ForMessage: waitLimit, Overdraws: true},
		unsupported: func(l *Limit) error {
			switch {
			case l.Key == KeyIP || l.Key == KeyNetwork:
				return fmt.Errorf("key %q has no meaning on a client: remove it", l.Key)
			case l.Kind == Adaptive || l.Fair:
				return errors.New("adaptive and fair work on servers only: remove them")
			case len(l.Tiers) > 0:
				return errors.New("tiers work on servers only: remove them")
			case l.Unit == grpclimitv1.Limit_CUSTOM || l.Unit == grpclimitv1.Limit_RESPONSE_MESSAGES || l.Unit == grpclimitv1.Limit_RESPONSE_BYTES:
				return fmt.Errorf("unit %v works on servers only: count CALLS, or the MESSAGES or BYTES that the client sends", l.Unit)
			}
			return nil
		},
	}
}

func (s *Side) waitingOf(l *Limit) Waiting {
	waiting := s.waiting
	waiting.HalvesTimeout = waiting.HalvesTimeout && (l.Kind == InFlight || l.Kind == AcrossReplicas)
	waiting.Overdraws = waiting.Overdraws && !l.Kind.isWindow()
	switch {
	case l.MaxWait != nil:
		waiting.ForCall, waiting.ForMessage = upTo(*l.MaxWait), upTo(*l.MaxWait)
	case l.Shadow: // nothing slows the sender, so its debt would grow without end
		waiting.ForCall, waiting.ForMessage = WaitLimit{}, WaitLimit{}
	}
	return waiting
}
