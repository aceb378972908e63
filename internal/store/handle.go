package store

// Opaque is a [Store] as users see it: a thing to pass along, with no methods.
type Opaque interface{ unwrap() Store }

// Handle makes the type that embeds it an [Opaque].
type Handle struct{ store Store }

// Wrap returns the handle of s.
func Wrap(s Store) Handle { return Handle{s} }

func (h Handle) unwrap() Store { return h.store }

// Unwrap undoes [Wrap].
func Unwrap(o Opaque) Store { return o.unwrap() }
