package model

import (
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/interceptor"
)

const eventCheck = "observers get each event once"

func hasEvent(p *pending, d Demand, outcome interceptor.Outcome) bool {
	return slices.ContainsFunc(p.result.events, func(event interceptor.Event) bool { return event.Limit == d.Limit.Name && event.Outcome == outcome })
}

// hasAnyEvent reports whether the limit of that name has given p an outcome other than KeyMissing.
func hasAnyEvent(p *pending, limitName string) bool {
	return slices.ContainsFunc(p.result.events, func(event interceptor.Event) bool {
		return event.Limit == limitName && event.Outcome != interceptor.KeyMissing
	})
}

// wasReported reports whether observers heard of the call's admission under d at an outer entry point.
func (p *pending) wasReported(d Demand) bool {
	return p.op.Kind.StartsCall() && slices.Contains(p.call.reported, d.Limit.ID())
}

// noEvent stands for the absence of an event in a list of outcomes.
const noEvent = interceptor.Outcome(255)

// checkEvents checks what observers heard of p. ended has all operations that end at this instant.
func (r *runner) checkEvents(p *pending, ended []*pending) {
	if !r.scenario.Config.Observer {
		return
	}
	for _, event := range p.result.events {
		if !slices.ContainsFunc(p.demands, func(d Demand) bool { return d.Limit.Name == event.Limit }) {
			r.failf(eventCheck, "call %d: %+v is under no limit of the operation", p.call.id, event)
		}
	}
	for _, d := range p.demands {
		got, missingCount := noEvent, 0
		for _, event := range p.result.events {
			if event.Limit != d.Limit.Name {
				continue
			}
			r.checkEventFields(p, d, event)
			switch {
			case event.Outcome == interceptor.KeyMissing:
				missingCount++
			case got != noEvent:
				r.failf(eventCheck, "call %d: limit %q gave two outcomes", p.call.id, d.Limit.Name)
			default:
				got = event.Outcome
			}
		}
		if p.hasOutcome(panicked) {
			continue
		}
		if expected := r.listOutcomes(p, d, ended); !slices.Contains(expected, got) {
			r.failf(eventCheck, "call %d: limit %q gave outcome %d, expected one of %d (%d is none)", p.call.id, d.Limit.Name, got, expected, noEvent)
		}
		mayBeMissing := d.IsKeyMissing && p.op.Kind.StartsCall() && p.op.Kind != Preflight
		mustBeMissing := mayBeMissing && p.hasOutcome(admitted) && d.Check != NoDebt && !p.wasReported(d)
		if missingCount > 1 || missingCount == 1 && !mayBeMissing || missingCount == 0 && mustBeMissing {
			r.failf(eventCheck, "call %d: limit %q gave %d KeyMissing events", p.call.id, d.Limit.Name, missingCount)
		}
	}
}

func (r *runner) checkEventFields(p *pending, d Demand, event interceptor.Event) {
	method := p.op.Call.Method
	if method == UnknownMethod {
		method = "*"
	}
	label := d.Bucket.ID.Label
	isLabelShown := strings.HasPrefix(label, "ip:") || strings.HasPrefix(label, "user:")
	isWaitRight := true
	switch event.Outcome {
	case interceptor.Admitted:
		isWaitRight = event.Wait == 0 || d.Shadow
	case interceptor.Delayed, interceptor.Abandoned:
		isWaitRight = (event.Wait - (r.model.Now - p.since)).Abs() <= roundingDelay
	}
	if event.Scope != d.Limit.Scope || event.Method != method || isLabelShown && event.Key.String() != label || !isWaitRight {
		r.failf("an event describes its operation", "call %d: got %+v under %v", p.call.id, event, d.Bucket.ID)
	}
}

// listOutcomes returns the outcomes that the limit of d may give for p.
func (r *runner) listOutcomes(p *pending, d Demand, ended []*pending) (outcomes []interceptor.Outcome) {
	allow := func(outcome interceptor.Outcome, condition bool) {
		if condition {
			outcomes = append(outcomes, outcome)
		}
	}
	mayHaveWaited := p.wasShortUnder(d.Limit.ID()) || len(p.rivals) > 0 && (!p.isNew || len(ended) > 1 || p.outer != nil) || p.hasStalePlan
	// Only a wait for a debt is reported at the opening of a stream, as each message is reported when it comes.
	if p.hasOutcome(admitted) && d.Check == NoDebt {
		allow(interceptor.Delayed, mayHaveWaited && !d.Shadow)
		return append(outcomes, noEvent)
	}
	hasWaited := p.firstBlocker != nil && p.firstBlocker.Limit.ID() == d.Limit.ID() && !d.Shadow && !p.sawReload && d.Check != NoDebt
	// Where several limits are short, each of them reports it, unless one could wait or can never admit.
	isPlainRefusal := p.isNew && p.outer == nil && len(p.rivals) == 0 && !slices.ContainsFunc(p.demands, func(d Demand) bool {
		return !d.Shadow && (d.MaxWait > 0 || d.IsBlocked())
	})
	switch {
	case d.Shadow:
		refuses := r.predictShadowRefusal(p, d, ended)
		allow(interceptor.ShadowRefused, refuses.Max || !p.isNew && !p.hasOutcome(admitted))
		allow(interceptor.Admitted, p.hasOutcome(admitted) && !refuses.Min && !p.wasReported(d))
		allow(noEvent, p.wasReported(d) || !p.hasOutcome(admitted) && (!refuses.Min || !isPlainRefusal || d.Check == NoDebt))
	case p.hasOutcome(admitted):
		allow(interceptor.Delayed, mayHaveWaited)
		allow(interceptor.Admitted, !hasWaited && !p.wasReported(d))
		allow(noEvent, !hasWaited && p.wasReported(d))
	case p.hasOutcome(refused):
		allow(interceptor.Refused, r.computeMaxDelay(p, d, p.rivals) > 0 || mayHaveWaited)
		allow(noEvent, (d.Limit.Name != p.result.limit || r.isRefusedAfterOverride(p)) && (!isPlainRefusal || p.isKept(d) || r.model.ComputeDelay(d, 0, Lower) == 0))
	default:
		allow(interceptor.Abandoned, mayHaveWaited)
		allow(noEvent, !hasWaited)
	}
	return outcomes
}
