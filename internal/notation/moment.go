package notation

import (
	"fmt"
	"strings"
	"time"
)

// ParseMoment reads an RFC 3339 time, which may have a space for its T and lack its seconds.
func ParseMoment(text string) (time.Time, error) {
	usual := strings.ToUpper(strings.Replace(strings.TrimSpace(text), " ", "T", 1))
	usual = strings.ReplaceAll(strings.Replace(usual, "UTC", "Z", 1), " ", "")
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00"} {
		if moment, err := time.Parse(layout, usual); err == nil {
			return moment, nil
		}
	}
	return time.Time{}, fmt.Errorf("%.40q is not a date with a time and a zone: write it as 2027-01-03T09:00:00Z, or with +01:00 for the Z", text)
}

// CompareEnds takes the zero Time for an end that never comes.
func CompareEnds(a, b time.Time) int {
	if a.IsZero() != b.IsZero() {
		return b.Compare(a)
	}
	return a.Compare(b)
}
