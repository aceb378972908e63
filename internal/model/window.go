package model

import (
	"sync"
	"time"
)

// The periods of a calendar that are longer than an hour.
const (
	Day   = 24 * time.Hour
	Week  = 7 * Day
	Month = 30 * Day
)

// locations caches time.LoadLocation by name.
var locations sync.Map

func loadLocation(name string) *time.Location {
	if cached, ok := locations.Load(name); ok {
		return cached.(*time.Location)
	}
	location, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	locations.Store(name, location)
	return location
}

// findWindowEnd returns the end of the calendar window of l that contains t.
func findWindowEnd(l *Limit, t time.Time) time.Time {
	t = t.In(loadLocation(l.Zone))
	year, month, day := t.Date()
	sinceMinute := time.Duration(t.Second())*time.Second + time.Duration(t.Nanosecond())
	switch l.Window {
	case time.Minute:
		return t.Add(time.Minute - sinceMinute)
	case time.Hour:
		return t.Add(time.Duration(60-t.Minute())*time.Minute - sinceMinute)
	case Day:
		day++
	case Week:
		day += 7 - (int(t.Weekday())+6)%7
	case Month:
		month, day = month+1, 1
	}
	return time.Date(year, month, day, 0, 0, 0, 0, t.Location())
}

// computeExpiry returns when tokens that are taken now from a window or a concurrency limit come back.
func (m *Model) computeExpiry(l *Limit) Range[time.Duration] {
	switch l.Kind {
	case Calendar:
		end := findWindowEnd(l, m.Origin.Add(m.Now)).Sub(m.Origin)
		return Range[time.Duration]{end, end}
	case Sliding:
		return Range[time.Duration]{m.Now + l.Window, m.Now + l.Window + l.Window/16}
	}
	return Range[time.Duration]{Never, Never}
}

// sumLog returns what is still spent at now, if each entry expires at its earliest or its latest.
func sumLog(log []*Acquisition, now time.Duration, bound Bound) (spent Amount) {
	for _, entry := range log {
		if entry.expiry.Get(bound) > now {
			spent += entry.Amount
		}
	}
	return spent
}

// findLogTime returns the first time from now at which at most maxSpent is spent.
func findLogTime(log []*Acquisition, now time.Duration, maxSpent Amount, bound Bound) time.Duration {
	if sumLog(log, now, bound) <= maxSpent {
		return now
	}
	for _, entry := range log {
		if expiry := entry.expiry.Get(bound); expiry > now && sumLog(log, expiry, bound) <= maxSpent {
			return expiry
		}
	}
	return Never
}
