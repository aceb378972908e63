package meter_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/time/rate"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
)

const second = int64(time.Second)

func newSlidingWindow(count int, period time.Duration) *meter.Bucket {
	return new(meter.NewBucket(meter.Quota{Kind: meter.SlidingWindow, Rate: rate.Limit(float64(count) / period.Seconds()), Burst: count, Period: period}))
}

func loadCalendar(t *testing.T, zoneName string, period time.Duration) *meter.Calendar {
	zone, err := meter.LoadZone(zoneName)
	RequireNoError(t, err)
	return zone.Calendar(period)
}

// newMinuteWindow returns a calendar window of 10 tokens a minute.
func newMinuteWindow(t *testing.T) *meter.Bucket {
	return new(meter.NewBucket(meter.Quota{Kind: meter.CalendarWindow, Rate: 10.0 / 60, Burst: 10, Period: time.Minute, Calendar: loadCalendar(t, "", time.Minute)}))
}

// newUsedWindow returns a sliding window of 10 tokens in 16 s, with 2 spent at 1 s, 3 at 3 s and 4 at 5 s.
func newUsedWindow() (*meter.Bucket, *meter.Log) {
	window, log := newSlidingWindow(10, 16*time.Second), new(meter.Log)
	window.Record(log, 1*second, 2)
	window.Record(log, 3*second, 3)
	window.Record(log, 5*second, 4)
	return window, log
}

// formatLog returns each entry as {milliseconds tokens}.
func formatLog(log *meter.Log) string { return strings.ReplaceAll(fmt.Sprint(*log), "000000 ", " ") }

func TestRecord_SlidingWindow_MergesOnlyWithinCell(t *testing.T) {
	for name, c := range map[string]struct {
		now      int64
		tokens   float64
		expected string
	}{
		"same cell":        {6*second - 1e6, 1, "[{1000 2} {3000 3} {5999 5}]"},
		"next cell":        {6 * second, 1, "[{1000 2} {3000 3} {5000 4} {6000 1}]"},
		"rounding":         {6 * second, 1e-7, "[{1000 2} {3000 3} {5000 4}]"},
		"negative":         {6 * second, -3, "[{3000 2} {5000 4}]"},
		"negative, excess": {6 * second, -30, "[]"},
	} {
		window, log := newUsedWindow()
		window.Record(log, c.now, c.tokens)
		Equal(t, name, formatLog(log), c.expected)
	}
	window, log := newSlidingWindow(10, 16*time.Second), new(meter.Log)
	window.Record(log, second, 1)
	window.Record(log, second, 1)
	Equal(t, "only entry", formatLog(log), "[{1000 2}]")
}

func TestSpentBy_SlidingWindow_ExpiresEntriesAfterPeriod(t *testing.T) {
	window, log := newUsedWindow()
	Equal(t, "before the period ends", window.SpentBy(meter.Time{Now: 17*second - 1, Skew: second}, 0, 0, log), 9)
	Equal(t, "when it ends", window.SpentBy(meter.Time{Now: 17 * second}, 0, 0, log), 7)
	Equal(t, "log", formatLog(log), "[{3000 3} {5000 4}]")
	Equal(t, "nil log", window.SpentBy(meter.Time{}, 0, 0, nil), 0)
}

func TestWaitFrom_SlidingWindow_WaitsForEnoughEntries(t *testing.T) {
	window, log := newUsedWindow()
	now := meter.Time{Now: 6 * second, Skew: 100 * second}
	for need, seconds := range map[float64]time.Duration{1: 0, 1 + 1e-7: 0, 2: 11, 3: 11, 3 + 1e-7: 11, 4: 13, 10: 15, 10 + 1e-7: 15, 11: 16, 12: 16 + 11, 24: 32 + 13} {
		Equal(t, fmt.Sprint("need ", need), window.WaitFrom(now, 9, need, log), seconds*time.Second)
	}
	Equal(t, "FullIn", window.FullIn(now, 9, log), 15*time.Second)
	Equal(t, "usage that is not in the log", window.WaitFrom(now, 12, 10, log), 16*time.Second)
	Equal(t, "nil log", window.WaitFrom(now, 10, 1, nil), 16*time.Second)
	Equal(t, "very large need", window.WaitFrom(now, 0, 1e15, nil), 100*365*meter.Day)
}

func TestRefund_SlidingWindow_ReducesEntryOfTake(t *testing.T) {
	const skew = 100 * second
	for name, c := range map[string]struct {
		now, takenAt  int64
		tokens, spent float64
		log           string
	}{
		"part of an entry":      {6 * second, 3 * second, 1, 8, "[{1000 2} {3000 2} {5000 4}]"},
		"more than the entry":   {6 * second, 3 * second, 5, 6, "[{1000 2} {5000 4}]"},
		"ordered after a reset": {6 * second, 3*second + 999, 1, 8, "[{1000 2} {3000 2} {5000 4}]"},
		"after an entry":        {6 * second, 3*second + 1000, 1, 8, "[{1000 2} {3000 3} {5000 3}]"},
		"after every entry":     {6 * second, 6 * second, 1, 8, "[{1000 2} {3000 3} {5000 3}]"},
		"about to expire":       {17*second - 1, second, 1, 8, "[{1000 1} {3000 3} {5000 4}]"},
		"expired":               {17 * second, second, 1, 9, "[{1000 2} {3000 3} {5000 4}]"},
	} {
		window, log := newUsedWindow()
		Equal(t, name, window.Refund(meter.Time{Now: c.now, Skew: skew}, 9, c.tokens, c.takenAt+skew, log), c.spent)
		Equal(t, name, formatLog(log), c.log)
	}
	Equal(t, "nil log", newSlidingWindow(10, time.Second).Refund(meter.Time{}, 9, 1, 0, nil), 9)
}

func TestCalendarWindow_SkewedClock_FollowsWallClock(t *testing.T) {
	window, now := newMinuteWindow(t), meter.Time{Now: 30 * second, Skew: 50 * second} // 20 s into the second minute
	Equal(t, "spent in this window", window.SpentBy(now, 10*second, 7, nil), 7)
	Equal(t, "spent in the previous one", window.SpentBy(now, 10*second-1, 7, nil), 0)
	for need, seconds := range map[float64]time.Duration{3: 0, 4: 40, 13: 40, 13 + 1e-7: 40, 14: 100, 24: 160} {
		Equal(t, fmt.Sprint("wait for ", need), window.WaitFrom(now, 7, need, nil), seconds*time.Second)
	}
	Equal(t, "wait in debt", window.WaitFrom(now, 25, 10, nil), 40*time.Second)
	Equal(t, "wait for nothing in debt", window.WaitFrom(now, 25, 0, nil), 40*time.Second)
	Equal(t, "FullIn", window.FullIn(now, 25, nil), 40*time.Second)
	Equal(t, "FullIn of rounding", window.FullIn(now, 1e-7, nil), 0)
	Equal(t, "refund", window.Refund(now, 7, 2, 60*second, nil), 5)
	Equal(t, "refund above usage", window.Refund(now, 7, 9, 60*second, nil), 0)
	Equal(t, "refund to the previous window", window.Refund(now, 7, 2, 60*second-1, nil), 7)
	Equal(t, "refund to the next window", window.Refund(now, 7, 2, 120*second, nil), 7)
}

func TestPermits_AllHeld_HaveFixedRetryDelay(t *testing.T) {
	permits := meter.NewBucket(meter.Quota{Kind: meter.Permits, Burst: 2})
	Equal(t, "held later", permits.SpentBy(meter.Time{Now: 100 * second}, 0, 2, nil), 2)
	Equal(t, "wait for the last", permits.WaitFrom(meter.Time{}, 1, 1, nil), 0)
	Equal(t, "wait for one more", permits.WaitFrom(meter.Time{}, 2, 1, nil), 100*time.Millisecond)
	Equal(t, "FullIn", permits.FullIn(meter.Time{}, 2, nil), 0)
}

func TestFullIn_TokenBucket_IncludesDebt(t *testing.T) {
	Equal(t, "FullIn", newTokenBucket(10).FullIn(meter.Time{}, 25, nil), 25)
}

func TestCanMerge_EachKind_RequiresSameCellOrWindow(t *testing.T) {
	sliding := newSlidingWindow(10, time.Millisecond) // a cell of 62.5 µs is rounded up to 63 µs
	Equal(t, "same cell", sliding.CanMerge(63_000, 125_999), true)
	Equal(t, "next cell", sliding.CanMerge(62_999, 63_000), false)
	Equal(t, "same minute", newMinuteWindow(t).CanMerge(60*second, 120*second-1), true)
	Equal(t, "next minute", newMinuteWindow(t).CanMerge(60*second-1, 60*second), false)
	Equal(t, "token bucket", newTokenBucket(1).CanMerge(0, 1000*second), true)
}

func TestAround_EachPeriodAndZone_ReturnsBoundaries(t *testing.T) {
	for name, c := range map[string]struct {
		zone   string
		period time.Duration
		// boundaries has Previous, Start, End and Next, in UTC.
		boundaries string
	}{
		"leap month":        {"UTC", meter.Month, "2024-01-01T00:00 2024-02-01T00:00 2024-03-01T00:00 2024-04-01T00:00"},
		"December":          {"Asia/Tokyo", meter.Month, "2023-10-31T15:00 2023-11-30T15:00 2023-12-31T15:00 2024-01-31T15:00"},
		"week from Monday":  {"UTC", meter.Week, "2024-12-23T00:00 2024-12-30T00:00 2025-01-06T00:00 2025-01-13T00:00"},
		"day of 23 hours":   {"Europe/Berlin", meter.Day, "2024-03-29T23:00 2024-03-30T23:00 2024-03-31T22:00 2024-04-01T22:00"},
		"skipped midnight":  {"America/Havana", meter.Day, "2024-03-09T05:00 2024-03-10T05:00 2024-03-11T04:00 2024-03-12T04:00"},
		"repeated midnight": {"America/Havana", meter.Day, "2024-11-02T04:00 2024-11-03T04:00 2024-11-04T05:00 2024-11-05T05:00"},
		"largest offset":    {"Pacific/Kiritimati", meter.Day, "2024-01-01T10:00 2024-01-02T10:00 2024-01-03T10:00 2024-01-04T10:00"},
		"offset of 5:45":    {"Asia/Kathmandu", time.Hour, "2024-01-01T00:15 2024-01-01T01:15 2024-01-01T02:15 2024-01-01T03:15"},
		"repeated hour":     {"Europe/Berlin", time.Hour, "2024-10-27T00:00 2024-10-27T01:00 2024-10-27T02:00 2024-10-27T03:00"},
		"hour starts late":  {"Australia/Lord_Howe", time.Hour, "2024-10-05T14:30 2024-10-05T15:30 2024-10-05T16:00 2024-10-05T17:00"},
		"hour ends early":   {"Pacific/Chatham", time.Hour, "2024-09-28T12:15 2024-09-28T13:15 2024-09-28T14:00 2024-09-28T14:15"},
	} {
		var times []int64
		for text := range strings.FieldsSeq(c.boundaries) {
			parsed, err := time.Parse("2006-01-02T15:04", text)
			RequireNoError(t, err)
			times = append(times, parsed.UnixNano())
		}
		calendar, expected := loadCalendar(t, c.zone, c.period), meter.Span{Previous: times[0], Start: times[1], End: times[2], Next: times[3]}
		Equal(t, name+": first instant", *calendar.Around(expected.Start), expected)
		Equal(t, name+": next window", calendar.Around(expected.End).Start, expected.End)
		Equal(t, name+": last instant", *calendar.Around(expected.End - 1), expected)
		Equal(t, name+": cached", calendar.Around(expected.Start), calendar.Around(expected.End-1))
		Equal(t, name+": zone", calendar.ZoneName(), c.zone)
	}
}

func TestLoadZone_EachName_ReturnsOneZoneOrError(t *testing.T) {
	Equal(t, "default zone", loadCalendar(t, "", meter.Day), loadCalendar(t, "UTC", meter.Day))
	Equal(t, "calendar of two hours", loadCalendar(t, "UTC", 2*time.Hour), nil)
	for _, name := range []string{"Local", "Europe/Unknown"} {
		_, err := meter.LoadZone(name)
		RequireErrorContains(t, err, name, "is unknown")
	}
}

func TestSpentBy_TokenBucket_RefillsSinceLastUse(t *testing.T) {
	bucket := newTokenBucket(10)
	Equal(t, "balance", bucket.Balance(bucket.SpentBy(meter.Time{Now: 103, Skew: 1}, 100, 5, nil)), 8)
}
