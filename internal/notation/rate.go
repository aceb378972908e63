// Package notation reads and writes rates, amounts and lengths of time as people write them.
package notation

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"
)

const (
	// Unlimited is the rate that admits everything.
	Unlimited = "unlimited"
	day       = 24 * time.Hour
	month     = 30 * day

	numberPattern = `(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)`
	amountPattern = numberPattern + `\s*([kmgt]i?b|[kmg]|b|bytes?)?`
)

var (
	amountSyntax = regexp.MustCompile(`(?i)^` + amountPattern + `$`)
	rateSyntax   = regexp.MustCompile(`(?i)^` + amountPattern +
		`\s*(?:r|reqs?|requests?|calls?|msgs?|messages?|tokens?)?\s*(?:(?:/|(?:per|every|an?)\s)\s*(\S.*)|[rq]p([smhd]))$`)
	periodSyntax = regexp.MustCompile(`(?i)^` + numberPattern + `?\s*([a-zµ]+)\.?$`)

	multipliers = map[string]float64{
		"k": 1e3, "M": 1e6, "G": 1e9,
		"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12,
		"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40,
	}

	// periods runs from long to short. Rates are written back with the first name.
	periods = []struct {
		length time.Duration
		names  []string
	}{
		{month, []string{"", "mo", "month", "months"}},
		{7 * day, []string{"", "w", "wk", "week", "weeks"}},
		{day, []string{"d", "day", "days"}},
		{time.Hour, []string{"h", "hr", "hrs", "hour", "hours"}},
		{time.Minute, []string{"m", "min", "mins", "minute", "minutes"}},
		{time.Second, []string{"s", "sec", "secs", "second", "seconds"}},
		{time.Millisecond, []string{"ms", "millisecond", "milliseconds"}},
	}
)

// lengths is periods by name.
var lengths = func() map[string]time.Duration {
	lengths := map[string]time.Duration{}
	for _, p := range periods {
		for _, name := range p.names {
			lengths[name] = p.length
		}
	}
	delete(lengths, "")
	return lengths
}()

// amount is a number with an optional multiplier, such as 10k or 4MiB.
type amount struct {
	number float64
	suffix string // a key of multipliers
}

func (a amount) value() float64 {
	if a.suffix == "" {
		return a.number
	}
	return a.number * multipliers[a.suffix]
}

func parseAmount(number, suffix string) (amount, error) {
	n, err := strconv.ParseFloat(strings.ReplaceAll(number, "_", ""), 64)
	if err != nil {
		return amount{}, fmt.Errorf("%s is not a number in range", number)
	}
	lower := strings.ToLower(suffix)
	switch {
	case suffix == "m":
		return amount{}, errors.New(`"m" after a count is ambiguous: write M for millions`)
	case strings.HasSuffix(suffix, "b") && suffix != lower:
		return amount{}, fmt.Errorf("%q could mean bits: write a capital B for bytes", suffix)
	case strings.HasPrefix(lower, "byte"):
		suffix = "B"
	}
	for known := range multipliers {
		if strings.EqualFold(known, suffix) {
			suffix = known
		}
	}
	return amount{n, suffix}, nil
}

// Rate is a rate as people write it. The count is the default burst.
type Rate struct {
	count  amount
	period time.Duration // zero for "unlimited"
	// monthly is set if the period was written as a month, which a calendar tells from 30 days.
	monthly bool
	// usual is set if it was written as String would.
	usual string
}

// ParseRate reads a rate such as "100/s", "5 per minute" or "1MiB/s".
func ParseRate(text string) (Rate, error) {
	// An application may return a dynamic quota for every call, and most are written this way.
	count, unit, _ := strings.Cut(text, "/")
	if period := lengths[unit]; period != 0 {
		if n, err := strconv.ParseUint(count, 10, 53); err == nil {
			r := Per(float64(n), period)
			if count[0] != '0' && (len(unit) == 1 && unit != "w" || unit == "month") {
				r.usual = text
			}
			return r, nil
		}
	}
	r, err := parseSpacedRate(strings.Join(strings.Fields(text), " "))
	if err != nil {
		return r, fmt.Errorf("rate %.60q: %w", text, err)
	}
	return r, nil
}

func parseSpacedRate(text string) (r Rate, err error) {
	match := rateSyntax.FindStringSubmatch(text)
	switch {
	case strings.EqualFold(text, Unlimited):
		return r, nil
	case strings.Contains(text, ","):
		return r, errors.New("a comma could mark thousands or decimals: write 1000 or 1.5")
	case amountSyntax.MatchString(text):
		return r, fmt.Errorf("it has no period: write %.20s/s or %.20[1]s/m", text)
	case match == nil:
		return r, errors.New("write a count and a period, such as 100/s, 5/m or 1000/10m, or unlimited")
	}
	if r.count, err = parseAmount(match[1], match[2]); err != nil {
		return r, err
	}
	if !r.InBytes() {
		r.count = amount{number: r.count.value()}
	}
	if r.period, err = ParsePeriod(match[3] + strings.ToLower(match[4])); err != nil {
		return r, err
	}
	if r.period == 0 {
		return r, errors.New("the period is zero")
	}
	r.monthly = r.period == month && strings.Contains(strings.ToLower(match[3]), "mo")
	if r.PerSecond() >= rate.Inf {
		return r, errors.New("the count is too large: write unlimited")
	}
	return r, nil
}

// ParsePeriod reads "s", "10m", "2 hours", "500ms" or "1h30m".
func ParsePeriod(text string) (time.Duration, error) {
	if match := periodSyntax.FindStringSubmatch(text); match != nil {
		if match[2] == "M" {
			return 0, errors.New(`"M" could mean minutes or months: write min or month`)
		}
		count := amount{number: 1}
		if match[1] != "" {
			count, _ = parseAmount(match[1], "") // out of range leaves zero, which is refused below
		}
		if length := math.Round(count.number * float64(lengths[strings.ToLower(match[2])])); length > 0 && length < math.MaxInt64 {
			return time.Duration(length), nil
		}
	}
	if d, err := time.ParseDuration(text); err == nil && d >= 0 {
		return d, nil
	}
	return 0, fmt.Errorf("%.40q is not a length of time, such as 500ms, 2s, 10m, 1h or 30d", text)
}

// Per returns a count per period. One of 30 days is a month.
func Per(count float64, period time.Duration) Rate {
	return Rate{count: amount{number: count}, period: period, monthly: period == month}
}

// Count is how many tokens a period brings.
func (r Rate) Count() float64 { return r.count.value() }

// Period is zero for [Unlimited]. A month is 30 days.
func (r Rate) Period() time.Duration { return r.period }

// IsMonthly reports whether the period was written as one month.
func (r Rate) IsMonthly() bool { return r.monthly }

// InBytes reports whether the count was written with a unit such as MiB.
func (r Rate) InBytes() bool { return strings.HasSuffix(r.count.suffix, "B") }

// PerSecond is rate.Inf for [Unlimited].
func (r Rate) PerSecond() rate.Limit {
	if r.period == 0 {
		return rate.Inf
	}
	return rate.Limit(r.count.value() / r.period.Seconds())
}

// String returns the one spelling that all others of the same rate come to.
func (r Rate) String() string {
	if r.usual != "" {
		return r.usual
	}
	if r.period == 0 {
		return Unlimited
	}
	count := strconv.FormatFloat(r.count.number, 'f', -1, 64) + r.count.suffix + "/"
	for _, p := range periods {
		switch {
		case r.monthly:
			return count + "month"
		case p.names[0] == "":
		case r.period == p.length:
			return count + p.names[0]
		case r.period%p.length == 0:
			return count + strconv.FormatInt(int64(r.period/p.length), 10) + p.names[0]
		}
	}
	return count + r.period.String()
}

// Spell writes a rate from Go the way people would: 1/h, not 0.000277/s.
func Spell(perSecond rate.Limit) string {
	if perSecond == rate.Inf {
		return Unlimited
	}
	for _, period := range []time.Duration{time.Second, time.Minute, time.Hour, day, month} {
		count := float64(perSecond) * period.Seconds()
		if whole := math.Round(count); math.Abs(count-whole) < count*1e-12 {
			return Per(whole, period).String()
		}
	}
	return Per(float64(perSecond), time.Second).String()
}

// ParseWholeNumber reads 200, 10k or 4MiB. A leading zero is not octal.
func ParseWholeNumber(text string) (int64, error) {
	if match := amountSyntax.FindStringSubmatch(text); match != nil {
		a, err := parseAmount(match[1], match[2])
		if value := a.value(); err != nil || value == math.Trunc(value) && value < 1<<53 {
			return int64(value), err
		}
	}
	return 0, fmt.Errorf("%.40q is not a whole number of zero or more, such as 200 or 4MiB", text)
}
