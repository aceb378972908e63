package interceptor

import (
	"errors"
	"fmt"
	"reflect"

	"github.com/grpclimit/grpclimit/internal/admission"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
	"github.com/grpclimit/grpclimit/registry"
)

// core is what a [Server] and a [Client] have in common.
type core struct {
	limiter         *admission.Limiter
	detachObservers func()
}

// newCore completes config with the store and the observers of a public configuration.
func newCore(config admission.Config, buckets registry.Store, observers []Observer) (c core, err error) {
	if buckets != nil {
		if isNil(buckets) {
			return c, addPrefix(fmt.Errorf("the Store is a nil %T: pass the result of its New, or leave Store unset", buckets))
		}
		if config.Store = store.Unwrap(buckets); config.Store == nil {
			return c, addPrefix(errors.New("the Store is a zero value: make it with registry.New or redisstore.New"))
		}
	}
	if config.Observers, err = adaptObservers(observers); err != nil {
		return c, addPrefix(err)
	}
	if c.limiter, err = admission.New(config); err != nil {
		return c, addPrefix(err)
	}
	c.detachObservers = attachObservers(c.limiter, config.Observers)
	return c, nil
}

func (c *core) close() {
	c.detachObservers()
	c.limiter.Close()
}

// isNil also finds a nil pointer or function inside an interface.
func isNil[T any](value T) bool {
	v := reflect.ValueOf(value)
	return !v.IsValid() || (v.Kind() == reflect.Pointer || v.Kind() == reflect.Func) && v.IsNil()
}

func toMeterQuota(q registry.Quota) meter.Quota { return meter.Quota{Rate: q.Rate, Burst: q.Burst} }

// addPrefix names the library in an error, which may be nil.
func addPrefix(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("grpclimit: %w", err)
}
