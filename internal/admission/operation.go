package admission

import (
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
)

// operation is one thing that a call does, and that limits may count.
type operation struct {
	kind    operationKind
	storeOp store.Op
	// costs says what it costs under each measure.
	costs costTable
	// measures has those that it has a cost in.
	measures plan.Measures
	// space is not zero if it has buckets and permits apart from those of calls.
	space uint64
	// A message that was read is paid for even if it is not admitted, since the server has
	// done that work. These are the charges for one that is refused, or whose wait is cancelled.
	ifRefused, ifCancelled *operation
	// ifStreaming is set for a call that has one response, and replaces it if its method turns out to have more.
	ifStreaming *operation
}

// operationKind says how an operation waits, and what its call keeps of it.
type operationKind uint8

const (
	// admission starts a call. It waits as a call, and the call keeps all that it acquires.
	admission operationKind = iota
	// preflight is an admission under buckets of its own, which never waits for them.
	preflight
	// transfer is a message, which waits as one.
	transfer
	// bodyTransfer is a transfer that counts towards the message of an inner entry point, or is refunded there.
	bodyTransfer
	// reservation takes tokens that the call returns, unless it uses them.
	reservation
	// charge records work that is done, so it is never refused.
	charge
)

func (k operationKind) startsCall() bool { return k == admission || k == preflight }

// ruleSelection is the limits of a method that an operation asks.
type ruleSelection uint8

const (
	allRules ruleSelection = iota
	rulesWithoutRequest
	rulesReadingRequest
)

func (s ruleSelection) includes(rule *plan.Rule) bool {
	switch s {
	case rulesWithoutRequest:
		return !rule.ReadsRequest
	case rulesReadingRequest:
		return rule.ReadsRequest
	default:
		return true
	}
}

// cost is what an operation needs to find in a bucket, and what it takes.
type cost uint8

const (
	notCounted cost = iota
	// callCost takes the method's cost, or what ServerConfig.Cost returns.
	callCost
	// one takes a token, or a permit.
	one
	// messageSize takes a token for each byte.
	messageSize
	// givenAmount takes what the handler passed to Reserve or Charge.
	givenAmount
	// preflightCost takes an eighth of a token, so that real requests are refused first.
	preflightCost
	// oneRemaining needs a token and takes none, as the real cost is charged afterwards.
	oneRemaining
	// noDebt needs a balance that is not negative. A message is read before it is charged,
	// so a sender in debt may not begin another.
	noDebt
	// unreadBody is noDebt for a sender that is known to have more to send, so that a rate of 0 rejects it.
	unreadBody
	// wholeBody is what a refused read needs for a retry of its request: the body's length, or a full bucket if that is smaller.
	wholeBody
)

// isDebtCheck reports whether the cost takes nothing, and waits as a message does.
func (c cost) isDebtCheck() bool { return c == noDebt || c == unreadBody }

type costTable [plan.MeasureCount]cost

// The operations, with what each costs in each measure.
var (
	unaryCall = newCallWithRequest(messageSize, oneRemaining)
	// The bytes of an HTTP response are paced as they are sent, so they need nothing beforehand.
	httpRequest = newCallWithRequest(messageSize, notCounted)
	httpUpload  = newCallWithRequest(unreadBody, notCounted)

	streamOpen = newOperation(admission, costTable{
		plan.Calls: callCost, plan.Permits: one, plan.Messages: noDebt, plan.Bytes: noDebt, plan.Custom: oneRemaining,
	})
	// This is for a server stream whose request has been read, and for a client's streams.
	streamOpenIgnoringDebt = newOperation(admission, costTable{plan.Calls: callCost, plan.Permits: one, plan.Custom: oneRemaining})
	preflightRequest       = newOperation(preflight, costTable{plan.Calls: preflightCost, plan.Permits: one})

	messageIn     = newRead(transfer, costTable{plan.Messages: one, plan.Bytes: messageSize, plan.Custom: oneRemaining}, cancelledMessage)
	messageOut    = newOperation(transfer, costTable{plan.ResponseMessages: one, plan.ResponseBytes: messageSize})
	clientMessage = newOperation(transfer, costTable{plan.Messages: one, plan.Bytes: messageSize})
	budgetCheck   = newOperation(transfer, costTable{plan.Custom: oneRemaining})

	bodyOpen = newOperation(transfer, costTable{plan.Bytes: noDebt})
	bodyIn   = newRead(bodyTransfer, costTable{plan.Bytes: messageSize}, refusedMessage)
	bodyOut  = newOperation(transfer, costTable{plan.ResponseBytes: messageSize})
	// This is for an HTTP request that names a streaming method.
	httpResponse = newOperation(transfer, costTable{plan.ResponseMessages: one})

	customReservation = newOperation(reservation, costTable{plan.Custom: givenAmount})
	customCharge      = newOperation(charge, costTable{plan.Custom: givenAmount})
	unaryResponse     = newOperation(charge, costTable{plan.ResponseMessages: one, plan.ResponseBytes: messageSize})
	// A refused message is not handled, so only its bytes count.
	refusedMessage   = newOperation(charge, costTable{plan.Bytes: messageSize})
	cancelledMessage = newOperation(charge, costTable{plan.Messages: one, plan.Bytes: messageSize})
)

// preflightSpace is part of the keys in Redis.
const preflightSpace = 0x70726566

func newOperation(kind operationKind, costs costTable) *operation {
	op := &operation{kind: kind, storeOp: store.Take, costs: costs}
	switch kind {
	case preflight:
		op.space = preflightSpace
	case reservation:
		op.storeOp = store.Reserve
	case charge:
		op.storeOp = store.Charge
	}
	for measure, cost := range costs {
		if cost != notCounted {
			op.measures |= plan.NewMeasures(plan.Measure(measure))
		}
	}
	return op
}

// newCallWithRequest returns an admission with those costs in the bytes of its request and of its response.
func newCallWithRequest(requestBytes, responseBytes cost) *operation {
	costs := costTable{plan.Calls: callCost, plan.Permits: one, plan.Messages: one, plan.Bytes: requestBytes, plan.Custom: oneRemaining}
	ifStreaming := newOperation(admission, costs) // its responses are paced as they are sent
	costs[plan.ResponseMessages], costs[plan.ResponseBytes] = oneRemaining, responseBytes
	op := newOperation(admission, costs)
	op.ifStreaming = ifStreaming
	return op
}

// newRead returns an operation on bytes that the server has already read.
func newRead(kind operationKind, costs costTable, ifCancelled *operation) *operation {
	op := newOperation(kind, costs)
	op.ifRefused, op.ifCancelled = refusedMessage, ifCancelled
	return op
}
