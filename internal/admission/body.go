package admission

import (
	"math"
	"net/http"
	"slices"
)

// An HTTP request is charged for its body as that is read. If it turns out to be an RPC, the
// inner entry point counts those bytes towards its message, and refunds any that are left.

// maxUnmergedReads is the length from which a call's list merges the reads from a token bucket.
const maxUnmergedReads = 16

// bodyRead is one or more reads that were charged to one bucket.
type bodyRead struct {
	// The amount of its acquisition is what can still be refunded of byteCount.
	acquisition
	byteCount float64
	// messageBytes is those that the present attempt counts towards its message.
	messageBytes float64
}

// appendRead adds taken to the last read from its bucket where it can, so that the list
// does not grow with each read.
func appendRead(reads []bodyRead, taken acquisition) []bodyRead {
	added, quota := bodyRead{acquisition: taken, byteCount: taken.amount}, taken.quota
	// A token bucket would refund merged bytes that it has refilled since, so those are merged last.
	if !quota.IsWindow() && len(reads) < maxUnmergedReads {
		return append(reads, added)
	}
	for i, earlier := range slices.Backward(reads) {
		if earlier.bucket() != added.bucket() {
			continue
		}
		if earlier.quota != quota || earlier.isFallback != added.isFallback || !quota.CanMerge(earlier.takenAt, added.takenAt) {
			break
		}
		if quota.IsWindow() { // a Reset since the earlier read must void the refund of the merged read
			added.takenAt = earlier.takenAt
		} else {
			earlier.amount = min(earlier.amount, quota.Refill(float64(quota.Burst)-earlier.balance, added.takenAt-earlier.takenAt))
		}
		added.amount, added.byteCount = added.amount+earlier.amount, added.byteCount+earlier.byteCount
		reads[i] = added
		return reads
	}
	return append(reads, added)
}

// deductBody lowers the size of a message by the bytes of it that its bucket was charged as a body.
func (x *execution) deductBody(c *limitCheck) {
	bucket := c.quota.Stored.Hash(x.storeKeyOf(c))
	for i := range x.carried.body {
		if read := &x.carried.body[i]; read.bucket() == bucket && read.hasQuotaOf(c) {
			read.messageBytes = min(read.byteCount, c.amount)
			c.amount -= read.messageBytes
		}
	}
}

// takeUnusedBytes removes from reads what no message has counted, and appends that to refunds.
func takeUnusedBytes(refunds []acquisition, reads []bodyRead) []acquisition {
	for i := range reads {
		read := &reads[i]
		unused := read.acquisition
		unused.amount = min(read.amount, read.byteCount-read.messageBytes)
		read.amount, read.byteCount, read.messageBytes = read.amount-unused.amount, read.messageBytes, 0
		if unused.amount > 0 {
			refunds = append(refunds, unused)
		}
	}
	return refunds
}

// deductEarlierReads lowers the size of a read by the bytes that its bucket was charged at an outer
// HTTP entry point. Middleware that reads a body between the two passes those bytes on again.
func (x *execution) deductEarlierReads(a *attempt) {
	for i := 0; i < len(a.checks) && len(x.call.earlierReads) > 0; i++ {
		c := &a.checks[i]
		paidBytes := x.sumBytes(x.call.earlierReads, c) - x.call.readByteCount
		c.amount -= min(max(paidBytes, 0), c.amount)
	}
}

// sumBytes returns the bytes of reads that the check's bucket was charged.
func (x *execution) sumBytes(reads []bodyRead, c *limitCheck) (byteCount float64) {
	for i := range reads {
		if read := &reads[i]; read.limit == c.rule.Identity && read.storeKey() == x.storeKeyOf(c) {
			byteCount += read.byteCount
		}
	}
	return byteCount
}

// requestWholeBody gives the checks of a refused read the cost wholeBody. An unknown length is infinite.
func (x *execution) requestWholeBody(a *attempt) {
	byteCount := math.Inf(1)
	if request, _ := x.caller.req.(*http.Request); request != nil && request.ContentLength > 0 {
		byteCount = float64(request.ContentLength)
	}
	for i := range a.checks {
		c := &a.checks[i]
		c.cost, c.amount = wholeBody, max(c.amount, byteCount)
		if r := a.requestOf(c); r != nil {
			r.Need = min(c.amount, float64(r.Limit.Burst)) + c.tokensAhead
		}
	}
}
