// Package keyfunc says who is calling.
//
// A [Func] takes a key from a call. Keys from different sources never share a
// bucket, and a call that lacks its key is counted under its IP address.
//
// A key may be a credential, so it is only ever shown by its label:
// "ip:192.0.2.7", "tenant:acme", "x-api-key:#3f9a0c1e5b7d2a46". Addresses, TLS
// identities and keys wrapped in [Public] show their value. The rest show a
// fingerprint, which is the same in every process.
package keyfunc

import (
	"context"
	"fmt"
	"regexp"

	"github.com/grpclimit/grpclimit/internal/key"
)

// Func takes a key from a call. The zero Func means "not set". An error in making
// one is reported by the constructor of the limiter that is given it.
type Func key.Func

func newFunc(finder *key.Finder) Func { return Func(key.Wrap(finder)) }

func newInvalidFunc(err error) Func { return newFunc(&key.Finder{Err: err}) }

func (f Func) unwrap() *key.Finder { return key.FinderOf(key.Func(f)) }

// Key is one caller, as observers see it. It prints as its label.
type Key key.Key

// IsZero reports whether there is no key, as under a global limit.
func (k Key) IsZero() bool { return key.Key(k).IsZero() }

// String returns the key's label, or "" for the zero Key. A label is short,
// printable ASCII with no spaces, quotes or markup.
func (k Key) String() string { return key.Key(k).String() }

// GoString returns the label too, so that no format verb shows a credential.
func (k Key) GoString() string { return k.String() }

// Custom uses what value returns, such as an identity that authentication put in
// the context. An empty result is a missing key. Labels start with name.
func Custom(name string, value func(context.Context) string) Func {
	if value == nil {
		return newInvalidFunc(fmt.Errorf("keyfunc: Custom(%q) was given a nil function", name))
	}
	return fromText(text{kind: "custom", name: name, find: func(ctx context.Context, _ any) string { return value(ctx) }})
}

// FromRequest is like [Custom], for a key in a call's one request, or in the
// *http.Request under httplimit. Where the client streams, the key is missing.
func FromRequest(name string, value func(ctx context.Context, req any) string) Func {
	if value == nil {
		return newInvalidFunc(fmt.Errorf("keyfunc: FromRequest(%q) was given a nil function", name))
	}
	return fromText(text{kind: "request", name: name, needs: key.Request, find: func(ctx context.Context, req any) string {
		if req == nil {
			return ""
		}
		return value(ctx, req)
	}})
}

var validName = regexp.MustCompile(`^[\w.-]{1,64}$`)

// text describes a source whose keys are text.
type text struct {
	kind, name string
	find       func(context.Context, any) string
	spellings  key.Spellings
	needs      key.Needs
	options    key.Options
}

func fromText(t text) Func {
	if !validName.MatchString(t.name) {
		return newInvalidFunc(fmt.Errorf("keyfunc: the name %q must be 1 to 64 letters, digits, '-', '_' or '.'", t.name))
	}
	source, find := key.NewSource(t.kind, t.name, key.Secret), t.find
	source.Folded, source.Spellings = t.options&key.Folded != 0, t.spellings
	if t.options&key.Shown != 0 {
		source.Style = key.Public
	}
	return newFunc(&key.Finder{
		Find:    func(ctx context.Context, req any) key.Key { return source.Key(find(ctx, req)) },
		Sources: []*key.Source{source},
		Needs:   t.needs,
		With: func(options key.Options) key.Func {
			changed := t
			changed.options |= options
			return key.Func(fromText(changed))
		},
	})
}
