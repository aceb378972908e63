package meter

import (
	"slices"
	"time"
)

// cells is how many parts of a sliding window's period are told apart.
const cells = 16

// Log is what a sliding window has spent, oldest first. The tokens of one cell are
// one entry, with the time of the last of them, so none comes back too soon and a
// log has at most 17 entries.
type Log []entry

type entry struct {
	at     int64
	tokens float64
}

// expire drops what was spent at or before a time, and sums the rest.
func (l *Log) expire(horizon int64) (spent float64) {
	if l == nil {
		return 0
	}
	gone := 0
	for _, e := range *l {
		if e.at <= horizon {
			gone++
		} else {
			spent += e.tokens
		}
	}
	if gone > 0 {
		*l = slices.Delete(*l, 0, gone)
	}
	return spent
}

// reaches returns when the first so many tokens had been spent. Any more are being spent now.
func (l *Log) reaches(tokens float64, now int64) int64 {
	for i := 0; l != nil && i < len(*l); i++ {
		if tokens -= (*l)[i].tokens; tokens <= windowSlack {
			return (*l)[i].at
		}
	}
	return now
}

// refund returns how many of the tokens the entry for that time, or else the newest, still had.
// A store may date a take up to takenAtSlack late, so an entry that much earlier matches if it has all the tokens.
func (l *Log) refund(at int64, tokens float64) float64 {
	for i := 0; l != nil && i < len(*l); i++ {
		e := &(*l)[i]
		matchesWithinSlack := e.at >= at-takenAtSlack && e.tokens >= tokens
		if e.at >= at || matchesWithinSlack || i == len(*l)-1 {
			tokens = min(tokens, e.tokens)
			if e.tokens -= tokens; e.tokens <= windowSlack {
				*l = slices.Delete(*l, i, i+1)
			}
			return tokens
		}
	}
	return 0
}

// cellLength is in nanoseconds, rounded up to whole microseconds as in Redis.
func (b *Bucket) cellLength() int64 {
	return int64((b.Period/cells + time.Microsecond - 1) / time.Microsecond * time.Microsecond)
}

// Record adds tokens that are spent now. Fewer than none are taken from the oldest.
func (b *Bucket) Record(l *Log, now int64, tokens float64) {
	for tokens < -windowSlack && len(*l) > 0 {
		tokens += l.refund((*l)[0].at, -tokens)
	}
	if tokens <= windowSlack {
		return
	}
	if last := len(*l) - 1; last >= 0 && (*l)[last].at >= now-now%b.cellLength() {
		(*l)[last] = entry{now, (*l)[last].tokens + tokens}
	} else {
		*l = append(*l, entry{now, tokens})
	}
}
