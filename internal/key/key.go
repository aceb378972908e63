// Package key is what package keyfunc's types hold: a caller's key, where it
// came from, and its label.
package key

import (
	"crypto/sha256"
	"encoding/binary"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/cases"

	"github.com/grpclimit/grpclimit/internal/store"
)

// Style is how a source's keys are shown.
type Style uint8

// The styles.
const (
	Secret Style = iota
	Public
	Address
	Network
	Joined // the text is the label
)

// Source is where a key came from.
type Source struct {
	Name  string
	Space uint64 // a digest of kind and name, which stored keys depend on
	Style Style
	// Folded keys are trimmed and case-folded.
	Folded bool
	// Spellings is nil if a value has only one.
	Spellings Spellings
	// Parts are those of a Joined source.
	Parts []*Finder
}

// NewSource returns a source whose keys are apart from those of any other kind or name.
func NewSource(kind, name string, style Style) *Source {
	digest := sha256.Sum256([]byte(kind + ":" + name))
	return &Source{Name: name, Space: binary.BigEndian.Uint64(digest[:]), Style: style}
}

// Key returns the source's key for a value. An empty value is a missing key.
func (s *Source) Key(value string) Key {
	if s.Folded {
		value = fold(value)
	}
	if value == "" {
		return Key{}
	}
	return Key{source: s, number: store.HashText(value), text: value}
}

func fold(value string) string {
	value = strings.TrimSpace(value)
	for i := range len(value) {
		if value[i] >= utf8.RuneSelf {
			return cases.Fold().String(value)
		}
	}
	return strings.ToLower(value)
}

// Key is one caller. It prints as its label. The zero Key is a missing key.
type Key struct {
	source *Source
	number uint64 // an address, which takes no allocation in this form, or the hash of text
	text   string
}

// IsZero reports whether the key is missing.
func (k Key) IsZero() bool { return k.source == nil }

// String returns the key's label, or "" for the zero Key. A label is short,
// printable ASCII with no spaces, quotes or markup.
func (k Key) String() string {
	var buffer [64]byte
	label := AppendLabel(buffer[:0], k)
	if !k.IsZero() {
		remember(k, label)
	}
	return string(label)
}

// GoString returns the label too, so that no format verb shows a credential.
func (k Key) GoString() string { return k.String() }

// Stored returns what tells k from all other keys, for a store to hash. Its text
// may be a credential.
func Stored(k Key) store.Key {
	if k.IsZero() {
		return store.Key{}
	}
	return store.Key{Space: k.source.Space, Number: k.number, Text: k.text}
}
