package key

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/internal/spelling"
)

// maxLabelLength bounds the work of reading one. A credential may be written in it.
const maxLabelLength = 64 << 10

// Named is the client that a label names.
type Named struct {
	// Label is the one that the client's calls have.
	Label string
	// Key is zero if the label gave only a fingerprint.
	Key    Key
	source *Source
}

func named(k Key) Named { return Named{string(AppendLabel(nil, k)), k, k.source} }

// Spellings returns the key texts that a written value can stand for.
type Spellings func(written string) ([]string, error)

// errOtherSource means that a label is not one of a source's at all.
var errOtherSource = errors.New("another source")

// Parse returns the clients of f that a label names: one, or two where its value
// can be read in two ways. An error never repeats a value, which may be a credential.
func (f *Finder) Parse(label string) ([]Named, error) {
	if len(label) > maxLabelLength {
		return nil, fmt.Errorf("the label is longer than %d KiB", maxLabelLength>>10)
	}
	clients, err := f.parse(label)
	if !errors.Is(err, errOtherSource) {
		return clients, err
	}
	if !strings.Contains(label, ":") {
		return nil, fmt.Errorf(`write the whole label, as in "%s"`, f.Sources[0].pattern())
	}
	return nil, fmt.Errorf(`no key has the label %.200q; their labels start "%s:"`, Redact(label, f.Sources...), f.Sources[0].Name)
}

func (f *Finder) parse(label string) ([]Named, error) {
	parseErr := errOtherSource
	// A name that is spelled exactly wins over one that is only alike.
	for _, same := range []func(a, b string) bool{
		func(a, b string) bool { return a == b },
		func(a, b string) bool { return spelling.Fold(a) == spelling.Fold(b) },
	} {
		for _, source := range f.Sources {
			name, value, hasValue := strings.Cut(label, ":")
			if source.Style != Joined && (!hasValue || !source.answersTo(strings.TrimSpace(name), value, same)) {
				continue
			}
			clients, err := source.parse(label, strings.TrimSpace(value))
			if err == nil {
				return clients, nil
			}
			parseErr = err
		}
	}
	return nil, parseErr
}

// answersTo lets a network be written as an "ip", if it is written as a prefix.
func (s *Source) answersTo(name, value string, same func(a, b string) bool) bool {
	return same(name, s.Name) || s.Style == Network && same(name, ipv4.Name) && strings.Contains(value, "/")
}

// pattern is the form of the source's labels.
func (s *Source) pattern() string {
	if s.Style != Joined {
		return s.Name + ":VALUE"
	}
	patterns := make([]string, len(s.Parts))
	for i, part := range s.Parts {
		patterns[i] = part.Sources[0].pattern()
	}
	return strings.Join(patterns, "+")
}

func (s *Source) parse(label, value string) ([]Named, error) {
	switch {
	case s.Style == Joined:
		return s.parseJoined(label)
	case value == "":
		return nil, fmt.Errorf(`write the whole label, as in "%s"`, s.pattern())
	case s.Style == Address || s.Style == Network:
		k, err := parseAddress(s.Style, value)
		return []Named{named(k)}, err
	}
	if client, ok, err := s.parseFingerprint(value); ok || err != nil {
		return []Named{client}, err
	}
	// A '%' that starts no escape shows that the value is written as it is.
	if unescaped, err := url.PathUnescape(value); s.Style == Public && err == nil {
		value = unescaped
	}
	texts := []string{value}
	if s.Spellings != nil {
		var err error
		if texts, err = s.Spellings(value); err != nil {
			return nil, fmt.Errorf("%s: %w", s.Name, err)
		}
	}
	var clients []Named
	for _, text := range texts {
		if k := s.Key(text); !k.IsZero() && !slices.Contains(clients, named(k)) {
			clients = append(clients, named(k))
		}
	}
	if clients == nil {
		return nil, fmt.Errorf(`%s: a call with an empty, zero or false value has no key, and is counted by address`, s.Name)
	}
	return clients, nil
}

var fingerprinted = regexp.MustCompile(`^(.*)#([0-9a-fA-F]{16})$`)

// parseFingerprint reports whether value ends in a fingerprint, as the source shows one.
func (s *Source) parseFingerprint(value string) (client Named, ok bool, err error) {
	if match := fingerprinted.FindStringSubmatch(value); match != nil {
		start, _ := url.PathUnescape(match[1])
		if s.Style == Secret && match[1] == "" || s.Style == Public && len(start) == shownOfLongValue {
			return Named{source: s, Label: s.Name + ":" + string(appendEscaped(nil, start)) + "#" + strings.ToLower(match[2])}, true, nil
		}
	}
	switch {
	case value[0] != '#':
		return client, false, nil
	case s.Style == Public:
		return client, false, fmt.Errorf(`the keys of %s are shown by value, not by fingerprint: write the value, with %%23 for a '#' at its start`, s.Name)
	}
	return client, false, fmt.Errorf(`a fingerprint has 16 hex digits after "%s:#": copy all of it`, s.Name)
}

// maxPluses bounds the ways to cut a joined label that are tried.
const maxPluses = 16

func (s *Source) parseJoined(label string) ([]Named, error) {
	if strings.Count(label, "+") > maxPluses+len(s.Parts) {
		return nil, errors.New("the label has too many '+' signs: write its values as they are shown")
	}
	ways, err := splitAmong(s.Parts, label)
	switch {
	case len(ways) > 1:
		return nil, errors.New("the label can be cut at more than one '+': write its values as they are shown")
	case errors.Is(err, errOtherSource):
		return nil, fmt.Errorf(`the label of a joined key is "%s"`, s.pattern())
	case err != nil:
		return nil, err
	}
	clients := make([]Named, len(ways[0]))
	for i, text := range ways[0] {
		clients[i] = named(s.Key(text))
	}
	return clients, nil
}

// splitAmong tries each '+', since values have them too. For each way to give
// every part a label, it returns the labels that the whole then stands for.
func splitAmong(parts []*Finder, label string) (ways [][]string, parseErr error) {
	parseErr = errOtherSource
	for end := range len(label) + 1 {
		if last := len(parts) == 1; last != (end == len(label)) || !last && label[end] != '+' {
			continue
		}
		clients, err := parts[0].parse(label[:end])
		rests := [][]string{{""}}
		if err == nil && len(parts) > 1 {
			rests, err = splitAmong(parts[1:], label[end+1:])
		}
		if err != nil {
			if !errors.Is(err, errOtherSource) {
				parseErr = err
			}
			continue
		}
		for _, rest := range rests {
			var labels []string
			for _, client := range clients {
				for _, tail := range rest {
					labels = append(labels, strings.TrimSuffix(client.Label+"+"+tail, "+"))
				}
			}
			ways = append(ways, labels)
		}
	}
	if ways != nil {
		return ways, nil
	}
	return nil, parseErr
}

// Base64 is the [Spellings] of bytes: as JSON and HTTP/2 write them, or as they are.
func Base64(written string) ([]string, error) {
	standard := strings.NewReplacer("-", "+", "_", "/").Replace(strings.TrimRight(written, "="))
	if decoded, err := base64.RawStdEncoding.DecodeString(standard); err == nil {
		return []string{string(decoded), written}, nil
	}
	return []string{written}, nil
}
