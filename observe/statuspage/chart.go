package statuspage

import "time"

const chartHeight = 100

// chart is stacked bars of decisions a second, one unit wide each, with the newest on the right.
type chart struct {
	Width, Height int
	Bars          []bar
	// Top is the rate at the top edge. QuotaY is negative if there is no quota to draw.
	Top, QuotaY float64
	Times       [3]time.Time // of the left edge, the middle and the right
}

type bar struct {
	Class     string
	X         int
	Y, Height float64
}

func newChart(l limitReport, now time.Time, filling seconds) chart {
	const span = sampleCount * sampleInterval
	lengthOf := func(i int) float64 {
		if i == len(l.Samples)-1 {
			return max(float64(filling), 1)
		}
		return sampleInterval.Seconds()
	}
	c := chart{Width: sampleCount, Height: chartHeight, QuotaY: -1, Times: [3]time.Time{now.Add(-span), now.Add(-span / 2), now}}
	for i, s := range l.Samples {
		c.Top = max(c.Top, float64(s.sent())/lengthOf(i))
	}
	if c.Top = roundUp(c.Top); l.QuotaPerSecond > 0 && l.QuotaPerSecond <= c.Top {
		c.QuotaY = chartHeight * (1 - l.QuotaPerSecond/c.Top)
	}
	for i, s := range l.Samples {
		y := float64(chartHeight)
		stack := func(class string, count uint64) {
			if count > 0 {
				height := chartHeight * float64(count) / lengthOf(i) / c.Top
				y -= height
				c.Bars = append(c.Bars, bar{class, sampleCount - len(l.Samples) + i, y, height})
			}
		}
		stack("admitted", s.Admitted)
		stack("shadow", s.ShadowRefused)
		stack("refused", s.Refused)
	}
	return c
}
