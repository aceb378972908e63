package overload

import "cmp"

const (
	// A round is one turnover of the calls in flight, and at least this long.
	minRoundSize     = 24
	minRoundDuration = 0.01

	// suspicious is the latency, in baselines, that is worth a test.
	suspicious = 1.8
	// surging is how many times more calls than are being worked on is no accident.
	surging = 5
)

// round sums the calls that have finished since it began.
type round struct {
	start, size                                       float64
	finished, unknown, expired, latency, work, crowds float64
	area                                              float64 // calls in flight × time
	wasFull                                           bool
}

// summary is a round in means.
type summary struct {
	throughput, latency, baseline float64
	// running is over time, and crowd as the finished calls found it.
	running, crowd float64
	expired        float64 // a share
}

// ratio is latency in baselines.
func (s summary) ratio() float64 { return s.latency / s.baseline }

func (s summary) hasQueue(ratio float64) bool { return s.latency > ratio*s.baseline+allowance }

func (r *round) add(call Call, latency float64, expired bool) {
	r.finished++
	r.latency += latency
	r.work += cmp.Or(call.baseline, latency) // with no baseline, it is taken to be usual
	r.crowds += call.crowd
	if call.baseline == 0 {
		r.unknown++
	}
	if expired {
		r.expired++
	}
}

func (r *round) isOver(now, baseline float64) bool {
	return r.finished >= max(r.size, minRoundSize) && now-r.start >= max(baseline, minRoundDuration) && r.work > 0
}

func (c *Controller) beginRound() {
	c.round = round{start: c.now, size: c.running}
	if c.mode == limiting {
		c.round.size = max(c.running, 2*minRoundSize)
	}
}

func (c *Controller) endRound() {
	r, took := c.round, c.now-c.round.start
	// As load comes or goes, the calls that finish are not like those that run. A
	// queue shows both in their latency and, by Little's law, in how many run.
	c.last = summary{r.finished / took, min(r.latency, r.area) / r.finished, r.work / r.finished, r.area / took, r.crowds / r.finished, r.expired / r.finished}
	switch c.mode {
	case open:
		c.lookForQueue()
	case limiting:
		c.adjust(r.wasFull)
	}
	c.beginRound()
}

// lookForQueue starts a test after two suspicious rounds. It halves the calls in
// flight that those latencies were measured at, not those of now.
func (c *Controller) lookForQueue() {
	expiring := c.last.expired > 0.2 && c.now > c.expiriesExcused
	if !c.last.hasQueue(headroom) && !expiring && c.round.unknown < c.round.finished/4 {
		c.calm = min(c.last.running, c.last.crowd)
	}
	switch {
	case expiring && c.last.expired > 0.5:
		c.suspiciousRounds += 2
	case expiring || c.last.hasQueue(suspicious):
		c.suspiciousRounds++
	default:
		c.suspiciousRounds = 0
	}
	if c.suspiciousRounds >= 2 {
		c.working = c.last.crowd / c.last.ratio()
		c.beginTest(test{fromOpen: true, before: c.last.ratio()}, c.last.crowd/2)
	}
}

// glance is a look at about one baseline of time. At many times capacity, every
// moment that a round takes lets in many moments' work.
type glance struct{ start, known, work float64 }

// lookForSurge finds calls piling up in front of a service that works as fast as
// ever. One that has slowed down is left to the rounds, unless it has all but stopped.
func (c *Controller) lookForSurge() {
	g, took := c.glance, c.now-c.glance.start
	if took < max(c.meanBaseline(), allowance) {
		return
	}
	c.glance = glance{start: c.now, known: c.known}
	working := g.work / took
	usual := working*(1+allowance/max(c.meanBaseline(), 1e-6)) + 2
	if waiting := min(g.known, c.known) - c.calm; waiting > surging*max(usual, c.calm) && (working > 0.6*c.calm || waiting > 20*(c.calm+usual)) {
		c.working = max(working, c.calm, 1)
		c.beginTest(test{fromOpen: true, trusting: true}, 1.5*c.working+1)
	}
}

// adjust follows the calls being worked on, and lifts the concurrency limit once it is of no use.
func (c *Controller) adjust(wasFull bool) {
	if !wasFull && !c.last.hasQueue(suspicious) {
		if c.idleRounds++; c.idleRounds >= 8 && c.now-c.lastFull > 1 {
			c.lift()
		}
		return
	}
	c.idleRounds, c.lastFull = 0, c.now
	c.working += (c.last.running/c.last.ratio() - c.working) / 2
	c.concurrencyLimit = c.computeConcurrencyLimit(c.working)
	// If the service seems to have changed, its baselines may be what has.
	if changed := c.working / c.workingAtTest; !c.Passive && (c.now > c.nextTest || changed < 0.6 || changed > 1.8) {
		c.beginTest(test{before: c.last.ratio()}, min(c.working, c.last.running)/2)
	}
}

func (c *Controller) computeConcurrencyLimit(working float64) float64 {
	return headroom*working + c.last.throughput*allowance + 1
}

func (c *Controller) lift() {
	c.mode, c.suspiciousRounds, c.glance = open, 0, glance{start: c.now}
}
