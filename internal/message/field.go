package message

import (
	"context"
	"maps"
	"reflect"
	"sync/atomic"
)

// reader returns a field of a request as text, or "" if it is unset or the
// request's type lacks it.
type reader func(req any) string

type typedReader struct {
	typ  reflect.Type
	read reader
}

// Field returns a function that reads a field of a request. One limit may cover
// several request types, so the path is resolved for each when it is first seen.
func Field(path string) func(context.Context, any) string {
	var readers atomic.Pointer[map[reflect.Type]reader]
	readers.Store(&map[reflect.Type]reader{})
	var first atomic.Pointer[typedReader] // most paths fit one type, and this spares it the map
	return func(_ context.Context, req any) string {
		typ := reflect.TypeOf(req)
		if only := first.Load(); only != nil && only.typ == typ {
			return only.read(req)
		}
		known := *readers.Load()
		read := known[typ]
		if read == nil {
			// If two types are added at once, one is resolved again later.
			more := maps.Clone(known)
			read = newReader(typ, path)
			more[typ] = read
			readers.Store(&more)
			first.CompareAndSwap(nil, &typedReader{typ, read})
		}
		return read(req)
	}
}

// newReader prefers struct tags, which every generator writes and which are
// quicker. Opaque and dynamic messages have only protobuf's reflection.
func newReader(typ reflect.Type, path string) reader {
	if read := newTagReader(typ, path); read != nil {
		return func(req any) string { return read(reflect.ValueOf(req)) }
	}
	return newReflectedReader(path)
}
