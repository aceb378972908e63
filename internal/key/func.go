package key

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// Finder takes a key from a call.
type Finder struct {
	// Find returns the zero Key if the call has none. Where there is no request, req is nil.
	Find func(ctx context.Context, req any) Key
	// Sources are those that its keys can have.
	Sources []*Source
	// With returns the finder with more options. It is nil if none can change it.
	With  func(Options) Func
	Needs Needs
	// Always is set if it finds a key in every call.
	Always bool
	// Err is the error that it was made with, if any.
	Err error
}

// Options change how the keys of a finder's texts are made.
type Options uint8

// The options.
const (
	// Shown is keyfunc.Public.
	Shown Options = 1 << iota
	// Folded is ignore_case.
	Folded
)

// Needs is what must have happened before a key can be found.
type Needs uint8

// The needs.
const (
	Request Needs = 1 << iota
	// Interceptors are those before the limiter in the chain.
	Interceptors
)

// Func is a [Finder] that users can only pass along. The zero Func means "not set".
type Func struct{ finder *Finder }

// Wrap hides a finder.
func Wrap(f *Finder) Func { return Func{f} }

var unset = &Finder{Err: errors.New("keyfunc: the Func is not set")}

// FinderOf undoes [Wrap]. The zero Func gives a finder with an error.
func FinderOf(f Func) *Finder { return cmp.Or(f.finder, unset) }

// Apply returns f with more options.
func Apply(f Func, options Options) Func {
	if finder := FinderOf(f); finder.Err == nil && finder.With != nil {
		return finder.With(options)
	}
	return f
}

// HasText reports whether any key of f has letters that [Folded] could change.
func (f *Finder) HasText() bool {
	return slices.ContainsFunc(f.Sources, func(s *Source) bool {
		return s.Style == Secret || s.Style == Public || slices.ContainsFunc(s.Parts, (*Finder).HasText)
	})
}
