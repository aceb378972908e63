package interceptor

import (
	"context"
	"errors"
	"time"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/inspect"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// Observer is told of each event, on the call's goroutine. It must be quick and
// safe for concurrent use.
type Observer interface {
	Observe(Event)
}

// ObserverFunc makes a function an [Observer].
type ObserverFunc func(Event)

// Observe calls f.
func (f ObserverFunc) Observe(event Event) { f(event) }

// Event is one thing that happened to one call under one limit.
type Event struct {
	Outcome Outcome
	// Limit is the limit's name. Scope is where it is set: "server", "shared", a service
	// or a method. Together they identify it.
	Limit, Scope string
	// Method is such as "shop.v1.Accounts/Login". A method that has no descriptor and no
	// entry in the policy is "*" or "shop.v1.Accounts/*", never the caller's text.
	Method string
	// Key prints as its label. It is zero for a global limit.
	Key keyfunc.Key
	// Wait is the time waited or, for a refusal, the time to wait. It is
	// negative if no wait can help.
	Wait time.Duration
}

// Outcome is what happened.
type Outcome uint8

// Each limit gives one of the first five outcomes for a call, a message or a
// reservation, or none if another limit refused it. The others come in addition.
const (
	// Admitted at once.
	Admitted = Outcome(observation.Admitted)
	// Delayed, and then admitted.
	Delayed = Outcome(observation.Delayed)
	// Refused by this limit.
	Refused = Outcome(observation.Refused)
	// ShadowRefused would have been refused, but the limit is in shadow.
	ShadowRefused = Outcome(observation.ShadowRefused)
	// Abandoned while it waited, because its context ended.
	Abandoned = Outcome(observation.Abandoned)

	// KeyMissing means that the call lacked its key, and was counted by address.
	KeyMissing = Outcome(observation.KeyMissing)
	// StoreFallback means that on_store_error decided instead of a shared store.
	StoreFallback = Outcome(observation.StoreFallback)
	// QuotaIgnored means that ServerConfig.Quota returned a bad value. It has no Method.
	QuotaIgnored = Outcome(observation.QuotaIgnored)
	// StoreAnswered gives a shared store's latency in Wait. It has no Limit or Key.
	StoreAnswered = Outcome(observation.StoreAnswered)
)

// String returns the outcome's name in logs and metrics, such as "shadow_refused".
func (o Outcome) String() string { return observation.Outcome(o).String() }

func adaptObservers(observers []Observer) (adapted []observation.Observer, err error) {
	for _, observer := range observers {
		if isNil(observer) {
			return nil, errors.New("an entry of Observers is nil")
		}
		next := observation.Observer{Observe: func(e observation.Event) {
			observer.Observe(Event{Outcome(e.Outcome), e.Limit, e.Scope, e.Method, keyfunc.Key(e.Key), e.Wait})
		}}
		if hooked, ok := observer.(observation.Hooked); ok {
			next.ObserverOptions = observation.OptionsOf(hooked)
		}
		adapted = append(adapted, next)
	}
	return adapted, nil
}

// attachObservers returns the function that detaches them.
func attachObservers(limiter *admission.Limiter, observers []observation.Observer) (detach func()) {
	attached, detach := context.WithCancel(context.Background())
	for _, observer := range observers {
		if observer.Attach != nil {
			observer.Attach(attached, inspect.New(limiter))
		}
	}
	return detach
}
