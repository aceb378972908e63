package redisstore

import (
	"encoding/binary"
	"math"
	"slices"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// An operation's role tells the script when its bucket can be written.
const (
	withNext byte = iota // it is granted only if the next is too
	lastOfRequest
	alone // in its request, and on its key
)

// encoder writes the arguments of the script. A worker keeps one, for its tables.
type encoder struct {
	node  *node
	keys  map[bucketName]keyUse
	kinds map[kind]uint16
}

// keyUse is a key's number, and where the role of its first operation is written.
type keyUse struct {
	number uint16
	role   int
}

func newEncoder(n *node) *encoder { return &encoder{n, map[bucketName]keyUse{}, map[kind]uint16{}} }

// arguments lists each key and each kind once, so calls on one key cost Redis
// one read and one write.
func (e *encoder) arguments(sc *script) []any {
	defer clear(e.keys)
	defer clear(e.kinds)
	s := e.node.store
	var pasts []byte
	kinds, calendars := make([]byte, 16, 96), calendars{node: e.node, until: math.MaxInt64}
	var previous kind
	var kindNumber uint16
	operations, names := make([]byte, 0, 5*sc.operationCount), make([]byte, 0, sc.operationCount*s.keyLength())
	for _, r := range sc.requests {
		for i := range r.operations {
			o, role := &r.operations[i], withNext
			if i == len(r.operations)-1 {
				role = lastOfRequest
			}
			use, listed := e.keys[o.name]
			if !listed {
				use = keyUse{uint16(len(e.keys) + 1), len(operations) + 4}
				if e.keys[o.name], names = use, s.appendKey(names, o.name); len(r.operations) == 1 {
					role = alone
				}
			} else if operations[use.role] == alone {
				operations[use.role] = lastOfRequest
			}
			if o.kind != previous {
				if kindNumber, listed = e.kinds[o.kind]; !listed {
					kindNumber = uint16(len(e.kinds))
					e.kinds[o.kind] = kindNumber
					kinds, pasts = o.appendTo(kinds, pasts, &calendars)
				}
				previous = o.kind
			}
			operations = append(binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(operations, use.number), kindNumber), role)
		}
	}
	appendNumbers(kinds[:0], micros(calendars.from), micros(calendars.until))
	declared := len(e.keys)
	if sc.spans {
		declared = 1
	}
	// Pointers into one string cost two allocations, and strings would cost two each.
	text, keys := string(names), make([]string, len(e.keys))
	arguments := append(make([]any, 0, len(keys)+6), "evalsha", takeDigest, declared)
	for i := range keys {
		keys[i] = text[i*s.keyLength():][:s.keyLength()]
		arguments = append(arguments, &keys[i])
	}
	arguments[3] = keys[0] // go-redis routes by it, and reads only a string there
	return slices.Insert(arguments, 3+declared, any(kinds), any(operations), any(pasts))
}

func appendNumbers(b []byte, numbers ...float64) []byte {
	for _, number := range numbers {
		b = binary.LittleEndian.AppendUint64(b, math.Float64bits(number))
	}
	return b
}

func appendQuota(b []byte, quota meter.Quota, since time.Time) []byte {
	return appendNumbers(b, float64(quota.Rate)/1e6, float64(quota.Burst), float64(time.Since(since).Microseconds()))
}

func micros(nanos int64) float64 { return float64(nanos / 1000) }

// calendars is the time for which all the boundaries that a script is sent hold.
type calendars struct {
	node        *node
	from, until int64
}

func (c *calendars) around(calendar *meter.Calendar) meter.Span {
	if calendar == nil {
		return meter.Span{}
	}
	span := calendar.Around(time.Now().UnixNano() + c.node.skew.Load())
	c.from, c.until = max(c.from, span.Previous), min(c.until, span.Next)
	return *span
}

// appendTo adds the kind to kinds. To pasts it adds a token bucket's earlier
// quotas and a refund's burstAtTake, or what another meter needs.
func (k *kind) appendTo(kinds, pasts []byte, calendars *calendars) (_, _ []byte) {
	l, need, maxWait, extra := k.limit, k.need, float64(k.maxWait.Microseconds()), k.extra
	if k.op == store.Refund {
		need, maxWait, extra = micros(k.takenAt), k.rateAtTake, k.spentAfterTake
	}
	// The last change is the one to l's own quota.
	var since time.Time
	changes := store.ListQuotaChanges(l, k.override, k.baseLimit)
	if last := len(changes) - 1; last >= 0 {
		since, changes = changes[last].At, changes[:last]
	}
	minTTL := store.ComputeMinTTL(l, k.override, k.baseLimit)
	kinds = appendNumbers(appendQuota(slices.Grow(kinds, 80), l.Quota, since),
		need, k.cost, maxWait, extra, float64(minTTL.Microseconds()), float64(len(pasts)))
	switch span := calendars.around(l.Calendar); l.Kind {
	case meter.TokenBucket:
		for _, change := range changes {
			pasts = appendQuota(pasts, change.Quota, change.At)
		}
		if k.op == store.Refund {
			pasts = appendNumbers(pasts, k.burstAtTake)
		}
	case meter.Permits:
		pasts = appendNumbers(pasts, micros(int64(permitTTL)), float64(k.permitID), 0, 0, 0, 0)
	default:
		pasts = appendNumbers(pasts, micros(int64(l.Period)), micros(k.takenAt), micros(span.Previous), micros(span.Start), micros(span.End), micros(span.Next))
	}
	return append(kinds, byte(len(changes)), flag(l.Shadow), byte(k.op), byte(l.Kind)), pasts
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}
