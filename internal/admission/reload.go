package admission

import (
	"errors"
	"fmt"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/observation"
	"github.com/grpclimit/grpclimit/internal/plan"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// Update puts a policy in force, or changes nothing and returns its errors.
func (l *Limiter) Update(policy *grpclimitv1.Policy) error {
	l.reloading.Lock()
	defer l.reloading.Unlock()
	next, err := l.compiler.Compile(policy)
	if err == nil && l.decidesEarly {
		err = l.checkDecidableEarly(next)
	}
	l.reloads.LastError = err
	if err != nil {
		l.reloads.Failed++
		return err
	}
	l.compiler.Inherit(next, l.plan.Load())
	l.plan.Store(next)
	l.queues.WakeAll()
	l.permits.WakeAll()
	l.reloads.Applied++
	return nil
}

// RecordPolicyError counts a policy that failed before it reached Update.
func (l *Limiter) RecordPolicyError(err error) {
	l.reloading.Lock()
	defer l.reloading.Unlock()
	if !errors.Is(err, l.reloads.LastError) {
		l.reloads.Failed++
	}
	l.reloads.LastError = err
}

// CountReloads returns the updates so far.
func (l *Limiter) CountReloads() observation.Reloads {
	l.reloading.Lock()
	defer l.reloading.Unlock()
	return l.reloads
}

// DecideEarly restricts this policy and later ones to limits that can be decided
// before a unary request is read.
func (l *Limiter) DecideEarly() error {
	l.reloading.Lock()
	defer l.reloading.Unlock()
	err := l.checkDecidableEarly(l.plan.Load())
	l.decidesEarly = l.decidesEarly || err == nil
	return err
}

func (l *Limiter) checkDecidableEarly(p *plan.Plan) error {
	const fix = "needs the request, which Registrar does not read: move it to a second limiter's Unary()"
	if l.config.Cost != nil {
		return errors.New("the Cost function " + fix)
	}
	for _, method := range p.Methods {
		for _, rule := range method.Rules {
			switch {
			case method.Streaming:
			case rule.Source.Needs()&key.Interceptors != 0:
				return fmt.Errorf("%s is counted by RealIP, but Registrar decides before realip has run: use ForwardedIP", rule.Location())
			case rule.RequiresRequest() && !method.IsWildcard():
				return fmt.Errorf("%s covers %s and %s", rule.Location(), method.Name, fix)
			}
		}
	}
	return nil
}
