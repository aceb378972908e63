// Package metrics reports a limiter's work to OpenTelemetry.
//
// Series are bounded by the policy: no key, and no method name that a caller
// made up, becomes an attribute. Counts are read when they are collected, so an
// admitted call does no work here.
package metrics

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/observation"
)

const (
	limiterKey  = attribute.Key("grpclimit.limiter")
	limitKey    = attribute.Key("grpclimit.limit")
	outcomeKey  = attribute.Key("grpclimit.outcome")
	reasonKey   = attribute.Key("grpclimit.reason")
	priorityKey = attribute.Key("grpclimit.priority")
	methodKey   = attribute.Key("rpc.method")
)

type instrument struct {
	observable metric.Int64Observable
	names      *namer
}

type observer struct {
	observation.Hook
	meter   metric.Meter
	limiter attribute.KeyValue

	waits, storeLatency metric.Float64Histogram
	limiterOnly         []metric.RecordOption

	observables []metric.Observable
	namers      []*namer
	waitNames   *namer

	decisions, missingKeys, overflows, storeErrors, fallbacks, bypassed, reloads                *instrument
	waiting, inFlight, concurrencyLimits, shed, keys, nodesDown, replicas, stale, ignoredQuotas *instrument
}

// New returns an observer for one server's or client's Observers. The name is
// the grpclimit.limiter attribute, which tells a program's limiters apart.
func New(provider metric.MeterProvider, name string) (interceptor.Observer, error) {
	o := &observer{meter: provider.Meter("github.com/grpclimit/grpclimit"), limiter: limiterKey.String(name)}
	o.Hook = observation.NewHook(o, observation.ObserverOptions{Attach: o.attach})
	o.waitNames = newNamer("grpclimit.wait.duration")
	o.namers = []*namer{o.waitNames}
	o.limiterOnly = []metric.RecordOption{o.with()}

	var failure error
	keep := func(name string, observable metric.Int64Observable, err error) *instrument {
		kept := &instrument{observable, newNamer(name)}
		o.observables, o.namers, failure = append(o.observables, observable), append(o.namers, kept.names), errors.Join(failure, err)
		return kept
	}
	counter := func(name, unit, help string) *instrument {
		observable, err := o.meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(help))
		return keep(name, observable, err)
	}
	level := func(name, unit, help string) *instrument {
		observable, err := o.meter.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(help))
		return keep(name, observable, err)
	}
	histogram := func(name, help string, bounds ...float64) metric.Float64Histogram {
		h, err := o.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(help), metric.WithExplicitBucketBoundaries(bounds...))
		failure = errors.Join(failure, err)
		return h
	}
	o.decisions = counter("grpclimit.decisions", "{decision}", "Calls and messages decided, for each limit that covers them.")
	o.waits = histogram("grpclimit.wait.duration", "Time spent waiting for tokens or a permit.", .001, .005, .01, .05, .1, .25, .5, 1, 2.5, 5, 10, 30)
	o.waiting = level("grpclimit.calls.waiting", "{call}", "Calls and messages waiting for tokens or a permit now.")
	o.inFlight = level("grpclimit.calls.in_flight", "{call}", "Calls that hold a permit now.")
	o.concurrencyLimits = level("grpclimit.calls.cap", "{call}", "The concurrency limit of an adaptive limit now, or 0 while it has none.")
	o.shed = counter("grpclimit.calls.shed", "{call}", "Calls that an adaptive or fair limit refused, by priority.")
	o.keys = level("grpclimit.keys.tracked", "{key}", "Buckets held in this process.")
	o.overflows = counter("grpclimit.keys.overflowed", "{decision}", "Decisions on a shared bucket because MaxKeys was reached.")
	o.missingKeys = counter("grpclimit.keys.missing", "{call}", "Calls that lacked their key and were counted by address.")
	o.ignoredQuotas = counter("grpclimit.quotas.ignored", "{quota}", "Bad values that the Quota function returned.")
	o.storeLatency = histogram("grpclimit.store.duration", "Time that a decision took in the shared store.", .0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1)
	o.storeErrors = counter("grpclimit.store.errors", "{error}", "Round trips to the shared store that failed or timed out.")
	o.fallbacks = counter("grpclimit.store.fallbacks", "{decision}", "Decisions made by on_store_error.")
	o.bypassed = counter("grpclimit.store.bypassed", "{decision}", "Decisions that the shared store did not make, by why.")
	o.nodesDown = level("grpclimit.store.nodes_down", "{node}", "Nodes of the shared store that are out.")
	o.replicas = level("grpclimit.store.replicas", "{replica}", "Processes last seen using the shared store.")
	o.reloads = counter("grpclimit.policy.reloads", "{reload}", "Policies applied and rejected.")
	o.stale = level("grpclimit.policy.stale", "{policy}", "1 while the newest policy is one that was rejected.")
	if failure != nil {
		return nil, failure
	}
	return o, nil
}

func (o *observer) with(attributes ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(append(attributes, o.limiter)...))
}

func (o *observer) Observe(event interceptor.Event) {
	switch event.Outcome {
	case interceptor.Delayed, interceptor.Abandoned:
		o.waits.Record(context.Background(), event.Wait.Seconds(), o.with(o.waitNames.name(series{limit: event.Limit, method: event.Method}).attributes()...))
	case interceptor.StoreAnswered:
		o.storeLatency.Record(context.Background(), event.Wait.Seconds(), o.limiterOnly...)
	}
}

func (o *observer) attach(ctx context.Context, view observation.View) {
	registration, err := o.meter.RegisterCallback(func(_ context.Context, to metric.Observer) error {
		o.collect(to, view.Snapshot())
		return nil
	}, o.observables...)
	if err != nil {
		otel.Handle(err)
		return
	}
	context.AfterFunc(ctx, func() {
		if err := registration.Unregister(); err != nil {
			otel.Handle(err)
		}
		for _, n := range o.namers {
			n.release()
		}
	})
}
