package meter

// Level is all of a token bucket's state, as a change of quota needs it.
type Level struct {
	At        int64
	Spent     float64
	Carryover Carryover
}

// Carryover is usage above a burst that was lowered. It counts again if the burst
// is raised before Until, when the old quota would have refilled it. Otherwise
// lowering a burst and raising it again would create tokens.
type Carryover struct {
	Tokens float64
	Until  int64
}

// Advance refills l up to the time to. Refill above the burst reduces the carryover.
func (b *Bucket) Advance(l Level, to int64) Level {
	to = max(to, l.At)
	l.Carryover.Tokens -= max(float64(to-l.At)*b.perNano-l.Spent, 0)
	if l.Carryover.Tokens <= 0 || l.Carryover.Until <= to {
		l.Carryover = Carryover{}
	}
	return Level{to, b.Refill(l.Spent, to-l.At), l.Carryover}
}

// Move returns l under the quota to. It keeps what was spent, up to the new
// burst, and all debt.
func (b *Bucket) Move(l Level, to *Bucket) Level {
	if to.Quota == b.Quota {
		return l
	}
	debt := max(l.Spent-b.size(), 0)
	kept := l.Spent - debt + l.Carryover.Tokens
	moved := Level{At: l.At, Spent: min(kept, to.size()) + debt}
	if kept > to.size() {
		moved.Carryover = Carryover{kept - to.size(), max(l.Carryover.Until, l.At+int64(b.TimeToGain(kept+debt)))}
	}
	return moved
}

// Refund returns l with tokens refunded. Those that were taken before the quota changed reduce
// the carryover first, as that is the part of their usage that the burst had no capacity for.
func (l Level) Refund(tokens float64, hasQuotaChanged bool) Level {
	if hasQuotaChanged {
		fromCarryover := min(tokens, l.Carryover.Tokens)
		l.Carryover.Tokens, tokens = l.Carryover.Tokens-fromCarryover, tokens-fromCarryover
	}
	l.Spent = max(l.Spent-tokens, 0)
	return l
}

// CancelReservation is Refund for the tokens of a reservation that have not refilled. Those pay off a debt first.
func (b *Bucket) CancelReservation(l Level, owed float64, hasQuotaChanged bool) Level {
	fromDebt := min(owed, max(l.Spent-b.size(), 0))
	l.Spent -= fromDebt
	return l.Refund(owed-fromDebt, hasQuotaChanged)
}
