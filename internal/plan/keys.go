package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/message"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// KeyFuncs holds the fields of interceptor.ServerConfig that find keys.
type KeyFuncs struct {
	IP, Key keyfunc.Func
	Keys    map[string]keyfunc.Func
	// Metadata makes the keys written "metadata:NAME". Nil reads incoming metadata.
	Metadata func(name string) keyfunc.Func
}

// KeySources has one limiter's key sources. They are kept through reloads, so that
// running calls keep their keys.
type KeySources struct {
	// Client is the source of the key "client", and Address finds an address in every call.
	Client, Address *KeySource

	funcs  KeyFuncs
	byName map[sourceName]*KeySource
}

type sourceName struct {
	key        string
	ignoreCase bool
}

// KeySource is what a limit's `key` names. That of a global limit is nil.
type KeySource struct {
	Finder key.Finder
	// Fallback replaces a missing key, and is never missing itself.
	Fallback *key.Finder
}

func finderOf(f keyfunc.Func) *key.Finder { return key.FinderOf(key.Func(f)) }

// NewKeySources fills in the defaults of funcs, and returns an error if one is invalid.
func NewKeySources(funcs KeyFuncs) (*KeySources, error) {
	if finder := finderOf(funcs.Key); finder.Err == nil && len(finder.Sources) == 1 && finder.Sources[0].Style == key.Address {
		funcs.IP = cmp.Or(funcs.IP, funcs.Key) // or limits on "ip" would count the proxy that Key sees past
	}
	funcs.IP = cmp.Or(funcs.IP, keyfunc.PeerIP())
	funcs.Key = cmp.Or(funcs.Key, funcs.IP)
	funcs.Keys = maps.Clone(funcs.Keys)
	if funcs.Metadata == nil {
		funcs.Metadata = keyfunc.Metadata
	}
	if err := funcs.validate(); err != nil {
		return nil, err
	}
	address := finderOf(funcs.IP)
	if !address.Always {
		address = finderOf(keyfunc.First(funcs.IP, keyfunc.PeerIP()))
	}
	if address.Err != nil {
		return nil, fmt.Errorf("IP: %w", address.Err)
	}
	s := &KeySources{Address: &KeySource{*address, address}, funcs: funcs, byName: map[sourceName]*KeySource{}}
	var err error
	s.Client, err = s.findSource(resolver.KeyClient, false)
	return s, err
}

func (funcs *KeyFuncs) validate() error {
	byField := map[string]keyfunc.Func{"IP": funcs.IP, "Key": funcs.Key}
	for name, f := range funcs.Keys {
		if name == resolver.KeyClient || name == resolver.KeyGlobal || name == resolver.KeyIP {
			return fmt.Errorf("the name %q in Keys is built in: set Key or IP, or choose another name", name)
		}
		byField[fmt.Sprintf("Keys[%q]", name)] = f
	}
	for _, field := range slices.Sorted(maps.Keys(byField)) {
		if err := finderOf(byField[field]).Err; err != nil {
			return fmt.Errorf("%s: %w", field, err)
		}
	}
	return nil
}

// findSource needs a name that the resolver has accepted.
func (s *KeySources) findSource(name string, ignoreCase bool) (*KeySource, error) {
	if source := s.byName[sourceName{name, ignoreCase}]; source != nil || name == resolver.KeyGlobal {
		return source, nil
	}
	finder := s.makeFinder(name)
	if ignoreCase {
		if !finder.HasText() {
			return nil, fmt.Errorf("ignore_case has no effect, as the key %q is an address: remove it", name)
		}
		finder = key.FinderOf(key.Apply(key.Wrap(finder), key.Folded))
	}
	source := &KeySource{*finder, s.Address.Fallback}
	s.byName[sourceName{name, ignoreCase}] = source
	return source, nil
}

func (s *KeySources) makeFinder(name string) *key.Finder {
	kind, argument, _ := strings.Cut(name, ":")
	switch named, isNamed := s.funcs.Keys[name]; {
	case isNamed:
		return finderOf(named)
	case name == resolver.KeyClient:
		return finderOf(s.funcs.Key)
	case name == resolver.KeyIP:
		return finderOf(s.funcs.IP)
	case name == resolver.KeyNetwork:
		return key.Networks(s.Address.Fallback)
	case kind == "field":
		return finderOf(keyfunc.FromRequest(argument, message.Field(argument)))
	}
	return finderOf(s.funcs.Metadata(argument))
}

// Needs includes what the address needs, if that may replace the key. It works on a nil source.
func (s *KeySource) Needs() key.Needs {
	switch {
	case s == nil:
		return 0
	case s.Finder.Always:
		return s.Finder.Needs
	}
	return s.Finder.Needs | s.Fallback.Needs
}

// LabelFinder returns what reads the labels of the clients of l, which must not be global.
func (l *Limit) LabelFinder() *key.Finder {
	finder := l.Source.Finder
	if strings.HasPrefix(l.Key, "field:") {
		// The same path may be a number under one limit and a string under another.
		typed := *finder.Sources[0]
		typed.Spellings, finder.Sources = message.Spellings(l.Fields), []*key.Source{&typed}
	}
	if !finder.Always {
		finder.Sources = slices.Concat(finder.Sources, l.Source.Fallback.Sources)
	}
	return &finder
}
