package overload

const (
	// firstCalls of a method give its first baseline. They are chosen as they
	// start, since the first to finish would be the quick ones.
	firstCalls = 32
	// memory is about how many calls a mean is of.
	memory = 256
	// drift is how far a baseline may rise untested. Latency that creeps up under
	// overload must not take the baseline with it.
	drift = 1.2
)

// Method is what a controller knows of one method: how long its calls take when
// they do not queue. Times are in seconds. The zero Method knows nothing.
type Method struct {
	mean, ceiling float64 // zero until the first calls have finished
	count         float64
	first         cohort
	// early counts the calls that started with no baseline, and firstBaseline stands in for theirs.
	early, firstBaseline float64
	// tested is this method's part of the test that is going on.
	tested cohort
}

func (m *Method) baseline() float64 { return min(m.mean, m.ceiling) }

func (m *Method) learn(latency float64) {
	m.count = min(m.count+1, memory)
	m.mean += (latency - m.mean) / m.count
	if m.count == memory {
		m.ceiling = min(m.ceiling, drift*m.mean)
	}
}

func (m *Method) settle(latency, calls float64) {
	m.mean, m.ceiling, m.count = latency, drift*latency, min(calls, memory)
}

// cohort is calls that were chosen as they started.
type cohort struct {
	started, finished float64
	// latency is that of the finished, and startTimes the sum of the others' starts.
	latency, startTimes float64
}

func (c *cohort) start(now float64) {
	c.started++
	c.startTimes += now
}

func (c *cohort) finish(start, now float64) {
	c.finished++
	c.latency += now - start
	c.startTimes -= start
}

// withdraw takes out a call that says nothing about latency.
func (c *cohort) withdraw(start float64) {
	c.started--
	c.startTimes -= start
}

// isDone does not wait for the slowest tenth, which may never finish.
func (c *cohort) isDone(size float64) bool { return c.started >= size && c.finished >= 0.9*size }

// total counts the calls that are still running at their age.
func (c *cohort) total(now float64) float64 {
	return c.latency + (c.started-c.finished)*now - c.startTimes
}
