package observation

import "context"

// Observer is an interceptor.Observer as a limiter calls it.
type Observer struct {
	Observe func(Event)
	ObserverOptions
}

// View is what a limiter lets this module's observers read.
type View interface {
	Snapshot() Snapshot
	// LookUp returns a client's state under each limit. The text is a label, or only its value.
	LookUp(ctx context.Context, text string) []ClientState
}

// ObserverOptions is what one of this module's observers needs beside events.
type ObserverOptions struct {
	// Attach is called once by each limiter, before any event. The context ends
	// when that limiter is closed. It may be nil.
	Attach func(context.Context, View)
	// TracksClients makes each limit track the clients that it refuses most.
	TracksClients bool
	// IgnoresAdmitted spares admitted calls the cost of an event. [OptionsOf] sets it.
	IgnoresAdmitted bool
}

// Hook is embedded by this module's observers, which read the count of admitted
// calls from a snapshot.
type Hook struct {
	owner   Hooked
	options ObserverOptions
}

// Hooked is an observer that embeds a [Hook].
type Hooked interface{ hook() *Hook }

// NewHook returns the hook for owner to embed.
func NewHook(owner Hooked, options ObserverOptions) Hook { return Hook{owner, options} }

func (h *Hook) hook() *Hook { return h }

// OptionsOf returns the options of o's hook. A user's observer that only embeds one of
// this module's still gets every event.
func OptionsOf(o Hooked) ObserverOptions {
	options := o.hook().options
	options.IgnoresAdmitted = o.hook().owner == o
	return options
}
