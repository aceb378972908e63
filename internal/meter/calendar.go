package meter

import (
	"fmt"
	"sort"
	"sync"
	"sync/atomic"
	"time"
	_ "time/tzdata" // for containers that have no zone files
)

// The periods of a calendar that are longer than an hour, by their usual lengths.
const (
	Day   = 24 * time.Hour
	Week  = 7 * Day
	Month = 30 * Day
)

// Calendar divides time into minutes, hours, days, weeks or months of one zone.
type Calendar struct {
	period time.Duration
	zone   *time.Location
	latest atomic.Pointer[Span]
}

// Span is one window from its Start until its End, in Unix nanoseconds. The
// window before it began at Previous, and the one after it ends at Next.
type Span struct{ Previous, Start, End, Next int64 }

func (s *Span) has(wall int64) bool { return s.Start <= wall && wall < s.End }

// Zone has a calendar for each period. There is one Zone of a name, so that
// quotas which are alike are equal.
type Zone [5]Calendar

var zones sync.Map

// LoadZone takes an IANA name, or "" for UTC.
func LoadZone(name string) (*Zone, error) {
	location, err := time.LoadLocation(name)
	if err != nil || location == time.Local { // replicas may differ in that
		return nil, fmt.Errorf(`time_zone %.80q is unknown: write an IANA name with its capitals, such as "Europe/Berlin" or "America/New_York"`, name)
	}
	zone := new(Zone)
	for i, period := range [...]time.Duration{time.Minute, time.Hour, Day, Week, Month} {
		zone[i].period, zone[i].zone = period, location
	}
	known, _ := zones.LoadOrStore(location.String(), zone)
	zone, _ = known.(*Zone)
	return zone, nil
}

// Calendar returns nil for a period that has no calendar meaning.
func (z *Zone) Calendar(period time.Duration) *Calendar {
	for i := range z {
		if z[i].period == period {
			return &z[i]
		}
	}
	return nil
}

// ZoneName returns the IANA name.
func (c *Calendar) ZoneName() string { return c.zone.String() }

// Around returns the window that a time is in.
func (c *Calendar) Around(wall int64) *Span {
	if s := c.latest.Load(); s != nil && s.has(wall) {
		return s
	}
	start, end := c.window(time.Unix(0, wall))
	previous, _ := c.window(start.Add(-1))
	_, next := c.window(end)
	s := &Span{previous.UnixNano(), start.UnixNano(), end.UnixNano(), next.UnixNano()}
	c.latest.Store(s)
	return s
}

func (c *Calendar) window(t time.Time) (start, end time.Time) {
	t = t.In(c.zone)
	year, month, day := t.Date()
	switch c.period {
	case Month:
		return c.dawn(year, month, 1), c.dawn(year, month+1, 1)
	case Week:
		monday := day - (int(t.Weekday())+6)%7
		return c.dawn(year, month, monday), c.dawn(year, month, monday+7)
	case Day:
		return c.dawn(year, month, day), c.dawn(year, month, day+1)
	}
	// An hour that is repeated is two windows, and one that a change of half an hour cuts is short.
	_, offset := t.Zone()
	shift := time.Duration(offset) * time.Second
	start = t.Add(shift).Truncate(c.period).Add(-shift)
	end = start.Add(c.period)
	since, until := t.ZoneBounds()
	if _, earlier := start.Zone(); earlier != offset {
		start = since
	}
	if _, later := end.Add(-1).Zone(); later != offset {
		end = until
	}
	return start, end
}

// dawn returns the first moment of a date. In some zones midnight can be skipped or repeated.
func (c *Calendar) dawn(year int, month time.Month, day int) time.Time {
	const reach = 26 * 60 * 60 // past any zone's offset, in seconds
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix()
	found := sort.Search(2*reach, func(i int) bool {
		_, offset := time.Unix(midnight-reach+int64(i), 0).In(c.zone).Zone()
		return i+offset >= reach
	})
	return time.Unix(midnight-reach+int64(found), 0)
}
