// Package store is the contract between the admission sequence and whatever keeps
// buckets. A store receives only values: it runs no callback, and never sleeps.
package store

import (
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"math"
	"time"

	"github.com/grpclimit/grpclimit/internal/meter"
)

// Store keeps buckets, in this process or for many.
type Store interface {
	// Apply performs op on the buckets, writes each request's Result, and reports
	// whether no enforced limit refused. It keeps neither the slice nor any key. An
	// operation that refuses or spends must name each bucket at most once.
	Apply(ctx context.Context, op Op, requests []BucketRequest) (granted bool, err error)
	// Reserved returns the tokens of a bucket that this process has reserved, and has
	// yet to commit or cancel. The bucket is given by [BucketRequest.Hash].
	Reserved(bucket uint64) float64
	Stats() Stats
}

// Op is what a store does with a list of requests.
type Op uint8

// The operations. The Redis script knows those up to Raise by their numbers.
const (
	// Take spends each request's Cost if every bucket has its Need within its
	// MaxWait, and otherwise spends nothing.
	Take Op = iota
	// Check returns the results that Take would, and spends nothing.
	Check
	// Charge spends each Cost, whatever the balance.
	Charge
	// Refund undoes a Take. Each request is as Take left it, with a Cost that may be
	// lower, and the key's present Override. The bucket keeps its tier, so the result has
	// only a Balance, which is under [BucketRequest.FindPresentLimit].
	Refund
	// Reset fills each bucket, and voids the refunds of earlier takes.
	Reset
	// Peek reads each bucket under the quota that it last used, and changes nothing.
	Peek
	// Move puts each bucket under its request's quota, and reads it.
	Move
	// Set makes Cost what each bucket has spent, and Raise does if that is more.
	// Under a calendar, TakenAt says which window that was true of. The Redis store
	// uses both for its local copies, and only the memory store implements Set.
	Set
	Raise

	// Reserve is Take for an estimate. Each of its tokens is later either committed,
	// which makes it usage, or cancelled. A shared store waits for its reply for as
	// long as it is reachable.
	Reserve
	Commit
	// Cancel is Refund for a reservation.
	Cancel
)

// IsAdministrative reports whether a person, not a call, waits for the operation.
func (op Op) IsAdministrative() bool { return op == Reset || op == Peek || op == Move }

// Refuses reports whether the operation looks at Need and MaxWait.
func (op Op) Refuses() bool { return op == Take || op == Check || op == Reserve }

// Spends reports whether the operation takes Cost from a bucket.
func (op Op) Spends() bool { return op == Take || op == Charge || op == Reserve }

// ErrUnavailable means that the store could not be reached, and a limit chose
// to deny calls in that case.
var ErrUnavailable = errors.New("rate limit store is unavailable")

// Forever is a wait that nothing ends.
const Forever = time.Duration(math.MaxInt64)

// Key tells a limit's buckets apart.
type Key struct {
	// Space says where the key came from, and for which method.
	Space uint64
	// Number is the key, or [HashText] of a Text that is not empty.
	Number uint64
	Text   string
}

// HashText identifies a key's text within this process.
func HashText(text string) uint64 { return maphash.String(textSeed, text) }

// Anonymous returns a key with no text that hashes as k does in this process.
func (k Key) Anonymous() Key { return Key{Space: k.Space, Number: k.Number} }

// BucketRequest names one bucket, and the tokens that an operation is about. A Cost
// above Need, or a grant with a wait, leaves debt.
type BucketRequest struct {
	// Limit has the quota that the key is under now.
	Limit *Limit
	Key   Key
	// Digest is set if Key was made from it.
	Digest *Digest
	// Override is the current period of the key's overrides, or nil if it has had
	// none lately. BaseLimit is then what Limit would be without overrides. If that
	// quota has no bucket, it is the last one that had, or nil.
	Override  *OverridePeriod
	BaseLimit *Limit
	// KeepsBaseLimit is set if the key's tier or dynamic quota has no bucket. A Charge to
	// the memory store then leaves an existing bucket under the one that it last had.
	KeepsBaseLimit bool
	// NetworkPrefix identifies the block of addresses that the call comes from, so
	// that a flood from one block evicts only its own keys. Zero means unknown.
	NetworkPrefix uint64

	Need, Cost float64
	MaxWait    time.Duration
	Result
}

// Hash identifies the request's bucket within this process.
func (r *BucketRequest) Hash() uint64 { return r.Limit.Hash(r.Key) }

// FindPresentLimit returns what has replaced the Limit of a Refund since the take.
func (r *BucketRequest) FindPresentLimit() *Limit {
	if r.Override == nil {
		return r.Limit.Current()
	}
	return cmp.Or(r.Override.Limit, r.BaseLimit, r.Limit).Current()
}

// Forecast predicts the bucket's state from the request's result.
func (r *BucketRequest) Forecast() meter.Forecast {
	return meter.NewForecast(r.Limit.Quota, r.Balance, r.FullIn, r.Carryover)
}

// Result is a store's reply to one request.
type Result struct {
	// Wait is the time until the bucket has had Need tokens.
	Wait time.Duration
	// Balance is what the bucket holds afterwards; negative is debt.
	Balance float64
	// FullIn is the time until a window has nothing spent.
	FullIn time.Duration
	// TakenAt is when the request was decided, in Unix nanoseconds by the store's
	// clock. It is zero if that is unknown.
	TakenAt int64
	// PermitID identifies the permit that was taken from a shared store, or a reservation in the memory store.
	PermitID int64
	// Carryover is the bucket's, with Until counted from now. Only the memory store reports it.
	Carryover meter.Carryover
	// LastQuota is set by Peek, to the quota that the bucket last used. It is nil for
	// a bucket that is not stored.
	LastQuota *StoredQuota
	// Refused is set when Wait is past MaxWait. A shadow limit's refusal
	// leaves the other requests granted.
	Refused bool
	// Fallback is set when the limit's OnError decided instead of the store.
	// A Refund goes where the Take that set it went.
	Fallback bool
}

// StoredQuota is what a store knows of a bucket's quota.
type StoredQuota struct {
	meter.Quota
	// Variant is that of the limit's [Spec]. A shared store does not keep it.
	Variant string
}
