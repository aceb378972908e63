package overload

import (
	"math"
	"slices"
)

const (
	// A test is of as many calls as its concurrency limit, within these.
	minTestSize, maxTestSize = 24, 200
	// restBetweenTests, in lengths of a test, keeps their cost near 2% of throughput.
	restBetweenTests = 25
	// implausible is a latency, in baselines, that is more often a test spoilt by a
	// surge than a slower service. Taken as a baseline, it would hide a long queue.
	implausible = 8
)

// test measures latency under a lowered concurrency limit.
type test struct {
	number uint32
	// fromOpen tests are yet to show any queue. A trusting one takes the baselines
	// as right, and has only limited the calls.
	fromOpen, trusting bool
	// before is the latency, in baselines, at twice the concurrency limit.
	before float64
	// noise is how far latency may be off baselines that one small test has just set.
	noise float64
	// fell is set once latency has followed the concurrency limit down, and doubted once it has had a second chance to.
	fell, doubted bool

	began, size, work, expired float64
	cohort
	methods []*Method
}

func (c *Controller) beginTest(t test, limit float64) {
	if c.Passive {
		c.hold(c.working, math.Inf(1))
		return
	}
	c.mode, c.concurrencyLimit = testing, max(limit, 1)
	c.test = test{
		number: c.test.number + 1, fromOpen: t.fromOpen, trusting: t.trusting, before: t.before, noise: t.noise, fell: t.fell, doubted: t.doubted,
		began: c.now, size: min(max(math.Floor(limit), minTestSize), maxTestSize),
	}
}

// join returns the test's number if it takes the call.
func (t *test) join(call *Call) uint32 {
	if t.started >= t.size {
		return 0
	}
	m := call.method
	if !slices.Contains(t.methods, m) {
		t.methods, m.tested = append(t.methods, m), cohort{}
	}
	t.start(call.start)
	m.tested.start(call.start)
	t.work += call.baseline
	return t.number
}

func (t *test) finish(call Call, now float64, counts, expired bool) {
	if !counts { // it is taken to be usual
		now = call.start + call.baseline
	}
	t.cohort.finish(call.start, now)
	call.method.tested.finish(call.start, now)
	if expired {
		t.expired++
	}
}

// judgeTest goes on lowering the concurrency limit for as long as latency follows it down.
func (c *Controller) judgeTest() {
	t := c.test
	ratio := t.total(c.now) / t.work
	// A deadline cuts latency off, and so hides a fall.
	cutOff, canHalve := t.expired > t.finished/2, c.concurrencyLimit >= 2
	switch {
	case t.trusting && ratio < 1.1+t.noise: // there is room for more
		c.working = c.concurrencyLimit / ratio
		if c.round.wasFull {
			c.beginTest(t, 1.5*c.concurrencyLimit)
		} else {
			c.lift()
		}
	case t.trusting && ratio < 2.3:
		rest := c.now - t.began
		if c.calm == 0 { // it started in overload, so its baselines have queueing in them
			rest = 0
		}
		c.hold(c.concurrencyLimit/ratio, rest)
	case canHalve && (t.trusting || cutOff || ratio < 0.65*t.before && ratio > 1.25):
		t.fell, t.trusting, t.before = t.fell || !t.trusting && !cutOff, false, ratio
		c.working = c.concurrencyLimit / ratio
		c.beginTest(t, c.concurrencyLimit/2)
	case canHalve && t.fromOpen && ratio > implausible && !t.doubted:
		t.doubted, t.before = true, ratio
		c.beginTest(t, c.concurrencyLimit/2)
	case t.fromOpen && !t.fell && ratio > 0.75*t.before: // it is merely slower
		c.rebase(ratio)
		c.excuse = max(2*c.excuse, restBetweenTests*(c.now-t.began))
		c.expiriesExcused = c.now + c.excuse
		c.calm = max(c.calm, c.last.running)
		if c.round.wasFull { // it may be short of workers too, so the queue is let in by steps
			c.beginTest(test{fromOpen: true, trusting: true, noise: 0.5}, 3*c.concurrencyLimit)
		} else {
			c.lift()
		}
	case canHalve && ratio < 0.58: // the baselines were too high, and may be still
		c.working *= c.rebase(ratio)
		c.beginTest(test{before: 1}, c.concurrencyLimit/2)
	default:
		rest := restBetweenTests * (c.now - t.began)
		if t.fromOpen { // it may not have reached the bottom
			rest /= 8
		}
		c.excuse = 0
		c.hold(c.working*c.rebase(ratio), rest)
	}
	c.beginRound()
}

// hold keeps a concurrency limit for that many calls being worked on, and tests it after a rest.
func (c *Controller) hold(working, rest float64) {
	c.mode, c.working, c.workingAtTest = limiting, working, working
	c.concurrencyLimit, c.nextTest, c.lastFull, c.idleRounds = c.computeConcurrencyLimit(working), c.now+rest, c.now, 0
}

// rebase takes the test's latencies as baselines, and returns by how much they
// changed. Where they agree with the old ones, both count, as a test is small.
func (c *Controller) rebase(ratio float64) (change float64) {
	var before, after float64
	for _, m := range c.test.methods {
		old, calls := m.baseline(), m.tested.started
		measured := old * ratio
		if calls >= 8 {
			measured = m.tested.total(c.now) / calls
		}
		if usual := old / drift; measured > 0.65*usual && measured < 1.5*usual {
			measured = usual + (measured-usual)*calls/(calls+minTestSize)
		}
		m.settle(max(measured, 1e-6), calls)
		before, after = before+calls*old, after+calls*m.ceiling
	}
	return after / before
}
