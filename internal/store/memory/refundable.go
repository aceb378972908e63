package memory

import "container/list"

// refundable is what a token bucket still owes to its reservations. Reserved tokens refill like spent
// ones, but last: once the bucket has spent less than it owes, the oldest reservations lose the difference.
// So a cancellation leaves the bucket as if those tokens had never been taken, whatever other calls did.
type refundable struct {
	oldestFirst list.List // of *reservation
	byID        map[int64]*list.Element
	total       float64
}

// reservation has remaining tokens that are neither committed nor cancelled, of which owed have not refilled.
type reservation struct {
	id              int64
	remaining, owed float64
	// earlierCarryover is what the bucket had as it was made. Only carryover above that can be its tokens.
	earlierCarryover float64
}

// addReservation returns the new reservation's ID, which is never zero. The shard must be locked.
func (s *shard) addReservation(name uint64, tokens, carryover float64) int64 {
	if s.refundables == nil {
		s.refundables = map[uint64]*refundable{}
	}
	r := s.refundables[name]
	if r == nil {
		r = &refundable{byID: map[int64]*list.Element{}}
		s.refundables[name] = r
	}
	s.reservationCount++
	r.byID[s.reservationCount] = r.oldestFirst.PushBack(&reservation{s.reservationCount, tokens, tokens, carryover})
	r.total += tokens
	return s.reservationCount
}

// limitOwed lowers what the named bucket owes to at most its usage. It runs before each take and each cancellation.
func (s *shard) limitOwed(name uint64, spent, carryover float64) {
	for r := s.refundables[name]; r != nil; r = s.refundables[name] {
		oldest := valueOf(r.oldestFirst.Front())
		excess := max(r.total-spent-max(carryover-oldest.earlierCarryover, 0), 0)
		if s.lowerOwed(name, oldest, oldest.owed-excess); oldest.owed > 0 {
			return
		}
	}
}

// endReservation removes tokens from a reservation, and returns by how much that lowers what it is owed.
func (s *shard) endReservation(name uint64, id int64, tokens float64) float64 {
	r := s.refundables[name]
	if r == nil || r.byID[id] == nil {
		return 0
	}
	ended := valueOf(r.byID[id])
	owed := ended.owed
	ended.remaining -= tokens
	s.lowerOwed(name, ended, min(owed, ended.remaining))
	return owed - ended.owed
}

func (s *shard) lowerOwed(name uint64, lowered *reservation, owed float64) {
	r, owed := s.refundables[name], max(owed, 0)
	r.total, lowered.owed = r.total-(lowered.owed-owed), owed
	if owed == 0 {
		r.oldestFirst.Remove(r.byID[lowered.id])
		delete(r.byID, lowered.id)
	}
	if len(r.byID) == 0 {
		delete(s.refundables, name)
	}
}

func valueOf(element *list.Element) *reservation {
	r, _ := element.Value.(*reservation)
	return r
}
