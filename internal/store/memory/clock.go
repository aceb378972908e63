package memory

import (
	"sync/atomic"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// A wall clock that is set is noticed within skewInterval. A change below minSkew
// is only the time between two readings.
const skewInterval, minSkew = time.Second, 10 * time.Millisecond

// clock counts Unix time on from its start, and never jumps. Reading only the
// monotonic clock takes half as long as reading both.
type clock struct {
	epoch         time.Time
	unix          int64
	skew, skewDue atomic.Int64
}

func (c *clock) start() {
	c.epoch = time.Now()
	c.unix = c.epoch.UnixNano()
}

func (c *clock) at(t time.Time) int64 { return c.unix + int64(t.Sub(c.epoch)) }

func (c *clock) now() meter.Time {
	now := c.unix + int64(time.Since(c.epoch))
	if now >= c.skewDue.Load() {
		c.measureSkew(now)
	}
	return meter.Time{Now: now, Skew: c.skew.Load()}
}

func (c *clock) measureSkew(now int64) {
	c.skewDue.Store(now + int64(skewInterval))
	both := time.Now()
	if skew := both.UnixNano() - c.at(both); time.Duration(skew-c.skew.Load()).Abs() > minSkew {
		c.skew.Store(skew)
	}
}
