package keyfunc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/internal/key"
)

// First uses the first of funcs that finds a key.
func First(funcs ...Func) Func {
	f, parts := combine("First", First, funcs)
	spaces := map[string]uint64{}
	for _, part := range parts {
		if f.Always {
			f.Err = errors.New("keyfunc: an address is never missing, so what follows it in First is never used: put it last")
		}
		f.Always = part.Always
		for _, source := range part.Sources {
			if space, seen := spaces[source.Name]; seen && space != source.Space {
				f.Err = fmt.Errorf("keyfunc: two sources in First are named %q, so their labels would clash: rename one", source.Name)
			}
			spaces[source.Name] = source.Space
			f.Sources = append(f.Sources, source)
		}
	}
	f.Find = func(ctx context.Context, req any) key.Key {
		for _, part := range parts {
			if found := part.Find(ctx, req); !found.IsZero() {
				return found
			}
		}
		return key.Key{}
	}
	return newFunc(f)
}

// Join gives each combination of keys its own bucket, and is missing if any of
// them is. Its label is theirs, joined by '+'. It allocates that label for each call.
func Join(funcs ...Func) Func {
	f, parts := combine("Join", Join, funcs)
	if f.Err != nil {
		return newFunc(f)
	}
	if len(funcs) == 1 {
		return funcs[0]
	}
	names := make([]string, len(parts))
	for i, part := range parts {
		names[i] = part.Sources[0].Name
	}
	source := key.NewSource("join", strings.Join(names, "+"), key.Joined)
	source.Parts, f.Sources = parts, []*key.Source{source}
	f.Always = !slices.ContainsFunc(parts, func(part *key.Finder) bool { return !part.Always })
	f.Find = func(ctx context.Context, req any) key.Key {
		label := make([]byte, 0, 128)
		for _, part := range parts {
			found := part.Find(ctx, req)
			if found.IsZero() {
				return key.Key{}
			}
			label = append(key.AppendLabel(label, found), '+')
		}
		return source.Key(string(label[:len(label)-1]))
	}
	return newFunc(f)
}

// Public makes the labels of f show its values. Use it for tenant or user
// names, and never for credentials.
func Public(f Func) Func {
	if err := f.unwrap().Err; err != nil {
		return newInvalidFunc(err)
	}
	return Func(key.Apply(key.Func(f), key.Shown))
}

// combine returns a finder that lacks only Find and Sources, and those of its parts.
func combine(name string, combinator func(...Func) Func, funcs []Func) (f *key.Finder, parts []*key.Finder) {
	f = &key.Finder{With: func(options key.Options) key.Func {
		changed := make([]Func, len(parts))
		for i, part := range parts {
			changed[i] = Func(key.Apply(key.Wrap(part), options))
		}
		return key.Func(combinator(changed...))
	}}
	if len(funcs) == 0 {
		f.Err = fmt.Errorf("keyfunc: %s needs at least one Func", name)
	}
	for _, part := range funcs {
		finder := part.unwrap()
		parts = append(parts, finder)
		f.Err, f.Needs = cmp.Or(f.Err, finder.Err), f.Needs|finder.Needs
	}
	return f, parts
}
