// Package overload finds how many calls a service can run at once before they
// only queue. It is handed the time, and holds no call back itself.
//
// By Little's law, calls in flight are throughput × latency. Of those, throughput ×
// baseline latency are being worked on, and the rest are queueing. The controller
// limits calls a little above the first number, and only once there is such a queue.
// A service that is merely slower looks the same, so it tests which it is: it
// lowers the concurrency limit for a moment, and sees whether latency falls too.
package overload

import (
	"math"
	"time"
)

const (
	// Unlimited is the concurrency limit while the service keeps up.
	Unlimited = math.MaxInt32

	// headroom over the calls being worked on keeps every worker busy, and lets
	// the concurrency limit grow while there is no queue.
	headroom = 1.3
	// allowance is the queueing, in seconds, that any call may have.
	allowance = 0.003
	// outlier bounds a latency, in baselines, so that one stuck call is not an overload.
	outlier = 30
)

type mode uint8

const (
	open mode = iota
	testing
	limiting
)

// Controller computes one adaptive concurrency limit. Its zero value is ready, and it is not safe for
// concurrent use.
type Controller struct {
	// Passive is set if its concurrency limit is not enforced, so that it cannot test.
	Passive bool

	mode             mode
	concurrencyLimit float64
	now              float64

	running float64
	// known counts the running calls that have a baseline, and expected sums those.
	known, expected float64
	lastFinish      float64

	round  round
	glance glance
	// last is the latest whole round, and calm the calls in flight in the latest with no queue.
	last summary
	calm float64

	// suspiciousRounds counts consecutive rounds that suggest a queue. One in which most calls expired counts twice.
	suspiciousRounds int
	// expiriesExcused is until when expiring calls are known to be no sign of a queue.
	expiriesExcused, excuse float64

	test test
	// working is the calls being worked on, and workingAtTest what it was at the last test.
	working, workingAtTest float64
	nextTest, lastFull     float64
	idleRounds             int
}

// Call is one running call.
type Call struct {
	method          *Method
	start, baseline float64
	crowd           float64 // the calls in flight with it at its start
	test            uint32  // that it is part of
	isFirst         bool
}

// Result is how a call ended.
type Result uint8

// The results.
const (
	Succeeded Result = iota
	Failed
	Expired
	// Untimed calls did not run, or are streams, which last as long as their callers like.
	Untimed
)

// ConcurrencyLimit returns the concurrency limit: how many calls may run now.
func (c *Controller) ConcurrencyLimit() int {
	if c.mode == open {
		return Unlimited
	}
	return max(int(c.concurrencyLimit+0.5), 1)
}

// Arrive is called for each call that wants to start, before Cap.
func (c *Controller) Arrive(now time.Duration) {
	c.advance(now)
	switch {
	case c.mode == open:
		c.lookForSurge()
	case c.running >= float64(c.ConcurrencyLimit()):
		c.round.wasFull = true
		// Calls that never end must not keep all others out.
		if c.now-c.lastFinish > max(8*c.last.latency, 1) {
			c.concurrencyLimit, c.lastFinish = c.running+1, c.now
		}
	}
}

func (c *Controller) advance(now time.Duration) {
	if seconds := now.Seconds(); seconds > c.now {
		c.round.area += c.running * (seconds - c.now)
		c.now = seconds
	}
}

// Start notes a call that has been let in.
func (c *Controller) Start(now time.Duration, m *Method) Call {
	if c.advance(now); c.running == 0 {
		c.lastFinish = c.now
	}
	c.running++
	call := Call{method: m, start: c.now, baseline: m.baseline(), crowd: c.running}
	if call.baseline == 0 {
		m.early++
		if call.isFirst = m.first.started < firstCalls; call.isFirst {
			m.first.start(c.now)
		}
		return call
	}
	c.known++
	c.expected += call.baseline
	if c.mode == testing && c.running <= float64(c.ConcurrencyLimit()) {
		call.test = c.test.join(&call)
	}
	return call
}

// Finish notes the end of a call.
func (c *Controller) Finish(now time.Duration, call Call, result Result) {
	c.advance(now)
	c.running--
	c.lastFinish = c.now
	m, latency := call.method, c.now-call.start
	if call.baseline == 0 {
		m.early--
		call.baseline = m.firstBaseline
	}
	if call.baseline > 0 {
		c.known--
		c.expected -= call.baseline
		c.glance.work += call.baseline
	}
	// A quick failure did not do the work.
	counts := result != Untimed && (result != Failed || latency >= call.baseline)
	switch {
	case call.isFirst && m.mean == 0 && !counts:
		m.first.withdraw(call.start)
	case call.isFirst && m.mean == 0:
		if m.first.finish(call.start, c.now); m.first.isDone(firstCalls) {
			m.firstBaseline = max(m.first.total(c.now)/firstCalls, 1e-6)
			m.settle(m.firstBaseline, firstCalls)
			c.known, c.expected = c.known+m.early, c.expected+m.early*m.firstBaseline
		}
	case call.baseline > 0 && counts:
		latency = min(latency, outlier*(call.baseline+allowance))
		m.learn(latency)
	}
	if c.mode == testing && call.test == c.test.number {
		c.test.finish(call, c.now, counts, result == Expired)
		if c.test.isDone(c.test.size) {
			c.judgeTest()
		}
	}
	if counts {
		c.round.add(call, latency, result == Expired)
		if c.round.isOver(c.now, c.meanBaseline()) {
			c.endRound()
		}
	}
}

// Outlook is what a queue in front of the concurrency limit needs to know. Times are in seconds.
type Outlook struct {
	// Working is the calls being worked on, and Throughput those that finish each second.
	Working, Throughput float64
	// Latency is that of recent calls, and Baseline that of one method.
	Latency, Baseline float64
	// Unproven is set while the concurrency limit is only a suspicion, so that nobody should be refused for it.
	Unproven bool
}

// Outlook returns the outlook for a call of m.
func (c *Controller) Outlook(m *Method) Outlook {
	return Outlook{c.working, c.last.throughput, max(c.last.latency, c.meanBaseline()), m.baseline(), c.mode == testing && c.test.fromOpen}
}

func (c *Controller) meanBaseline() float64 { return max(c.expected, 0) / max(c.known, 1) }
