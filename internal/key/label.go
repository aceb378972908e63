package key

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

// A public value of more than maxValueLength bytes shows its start and a fingerprint.
const maxValueLength, shownOfLongValue = 128, 32

// AppendLabel appends the key's label to b.
func AppendLabel(b []byte, k Key) []byte {
	if k.IsZero() {
		return b
	}
	if k.source.Style == Joined {
		return append(b, k.text...)
	}
	b = append(append(b, k.source.Name...), ':')
	switch k.source.Style {
	case Address, Network:
		return k.appendAddress(b)
	case Public:
		if len(k.text) <= maxValueLength {
			return appendEscaped(b, k.text)
		}
		b = appendEscaped(b, k.text[:shownOfLongValue])
	}
	return appendFingerprint(b, k.text)
}

// appendFingerprint appends '#' and the first 16 hex digits of the SHA-256 of text.
func appendFingerprint(b []byte, text string) []byte {
	var buffer [256]byte
	digest := sha256.Sum256(append(buffer[:0], text...))
	return hex.AppendEncode(append(b, '#'), digest[:8])
}

// appendEscaped percent-encodes '#' and '+' too, so no value can pose as a
// fingerprint or as part of a joined key.
func appendEscaped(b []byte, text string) []byte {
	const digits = "0123456789ABCDEF"
	for i := range len(text) {
		switch c := text[i]; {
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', strings.IndexByte("-_.:/@=,~", c) >= 0:
			b = append(b, c)
		default:
			b = append(b, '%', digits[c>>4], digits[c&15])
		}
	}
	return b
}
