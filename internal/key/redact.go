package key

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/internal/spelling"
)

// unknownName replaces a label's name if no source confirms that it is one. The
// text before a colon can be the first half of a credential.
const unknownName = "?"

var (
	// joinedPartStart matches the start of each part of a joined label but the first.
	joinedPartStart = regexp.MustCompile(`\+[\w.-]+:`)
	// embeddedLabel matches a word and a colon. A time of day does not match.
	embeddedLabel      = regexp.MustCompile(`(?:^|[^\w.:-])(\d*[A-Za-z_][\w.-]*\s*:)`)
	fingerprintedLabel = regexp.MustCompile(`^[\w.-]{1,64}:#[0-9a-fA-F]{16}$`)
	// addressSyntax matches an address with an optional port or prefix length, and
	// no zone. The first group, for IPv4, also matches numbers that are out of range.
	addressSyntax = regexp.MustCompile(`^(?:(\d{1,3}(?:\.\d{1,3}){3})(?::\d{1,5})?|\[([\da-fA-F:.]+)\](?::\d{1,5})?|([\da-fA-F:.]+))(?:/\d{1,3})?$`)
)

// Redact returns a user-written label in a form that is safe for errors and output.
// The label need not be valid. sources are the key's sources, if any are known.
//
// Addresses, networks and fingerprints are unchanged. Any other value is replaced
// with its fingerprint, which for a Secret source is the one in the key's label.
// The name is kept only if it is, or nearly is, that of a source.
func Redact(label string, sources ...*Source) string {
	label = strings.TrimSpace(label)
	name, _, _ := strings.Cut(label, ":")
	if findSource(name, sources) != nil {
		return redactPart(label, sources)
	}
	var parts []string
	start := 0
	for _, match := range joinedPartStart.FindAllStringIndex(label, maxPluses) {
		parts = append(parts, redactPart(label[start:match[0]], sources))
		start = match[0] + len("+")
	}
	return strings.Join(append(parts, redactPart(label[start:], sources)), "+")
}

// RedactEmbedded is for text that should not be a label, such as a limit's name.
// It applies [Redact] from the first "name:" on, and returns other text unchanged.
func RedactEmbedded(text string) string {
	match := embeddedLabel.FindStringSubmatchIndex(text)
	if match == nil {
		return text
	}
	return text[:match[2]] + Redact(text[match[2]:])
}

// InferSource returns the source for [Redact] that a limit's key and ignore_case
// fields imply. For a key that is defined in Go, its name is keyField, which the
// key's real source need not share.
func InferSource(keyField string, ignoreCase bool) *Source {
	kind, name, hasName := strings.Cut(keyField, ":")
	source := &Source{Name: strings.TrimSpace(name), Style: Secret, Folded: ignoreCase}
	switch {
	case !hasName:
		source.Name = strings.TrimSpace(keyField)
	case strings.EqualFold(strings.TrimSpace(kind), "metadata"):
		source.Name = strings.ToLower(source.Name)
		if strings.HasSuffix(source.Name, "-bin") {
			source.Spellings = Base64
		}
	}
	return source
}

// HasName reports whether label starts with the source's name and a colon.
func (s *Source) HasName(label string) bool {
	name, _, hasValue := strings.Cut(label, ":")
	return hasValue && spelling.Fold(strings.TrimSpace(name)) == spelling.Fold(s.Name)
}

// findSource returns the Secret or Public source with that name, or nil.
func findSource(name string, sources []*Source) *Source {
	for _, source := range sources {
		if (source.Style == Secret || source.Style == Public) && !isAddressName(name) && source.HasName(name+":") {
			return source
		}
	}
	return nil
}

// redactPart redacts a label that is not joined.
func redactPart(label string, sources []*Source) string {
	name, value, hasValue := strings.Cut(label, ":")
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	switch {
	case label == "", isAddress(label), fingerprintedLabel.MatchString(label), isAddressName(name) && isAddress(value):
		return label
	case !hasValue:
		return string(appendFingerprint(nil, label))
	}
	if source := findSource(name, sources); source != nil && source.Style == Secret {
		if clients, err := source.parse(label, value); err == nil {
			return clients[0].Label
		}
	}
	isMisspelling := slices.ContainsFunc(sources, func(s *Source) bool { return spelling.IsNear(name, s.Name) })
	if !isAddressName(name) && !isMisspelling {
		name = unknownName
	}
	if slices.ContainsFunc(sources, func(s *Source) bool { return s.Folded }) {
		value = fold(value)
	}
	if value == "" {
		return name + ":" + value
	}
	return string(appendFingerprint([]byte(name+":"), value))
}

func isAddressName(name string) bool {
	name = spelling.Fold(strings.TrimSpace(name))
	return name == ipv4.Name || name == network4.Name
}

func isAddress(text string) bool {
	match := addressSyntax.FindStringSubmatch(text)
	if match == nil {
		return text == unknownAddress
	}
	_, err := netip.ParseAddr(match[2] + match[3])
	return match[1] != "" || err == nil
}
