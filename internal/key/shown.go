package key

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"fmt"
	"sync"

	"github.com/grpclimit/grpclimit/internal/store"
)

// maxShown is how many fingerprints are remembered at least, and half of how many at most.
const maxShown = 4096

// shown remembers which buckets the fingerprints lately shown belong to, so that
// whoever reads one in a log can look it up. It keeps digests, never keys.
var shown struct {
	mu              sync.Mutex
	recent, earlier map[fingerprint]store.Digest
}

// fingerprint is a label's first 8 bytes of SHA-256.
type fingerprint [8]byte

// remember notes a key whose label is being shown.
func remember(k Key, label []byte) {
	if k.source.Style == Joined || bytes.IndexByte(label, '#') < 0 {
		return
	}
	short := fingerprintOf(label)
	shown.mu.Lock()
	defer shown.mu.Unlock()
	if _, known := shown.recent[short]; known {
		return
	}
	if shown.recent == nil || len(shown.recent) == maxShown {
		shown.earlier, shown.recent = shown.recent, map[fingerprint]store.Digest{}
	}
	shown.recent[short] = store.DigestOf(k.text)
}

func fingerprintOf(label []byte) (short fingerprint) {
	_, _ = hex.Decode(short[:], label[len(label)-2*len(short):]) // a label that has one ends in it
	return short
}

// IsSafeToShow reports whether the client's label gives nothing away, whatever was written for it.
func (n Named) IsSafeToShow() bool {
	return n.source != nil && n.source.Style != Public && n.source.Style != Joined
}

// Show returns the label, and remembers its fingerprint.
func (n Named) Show() string { return cmp.Or(n.Key.String(), n.Label) }

// Locate returns what a store knows the client by. The zero Named is everybody.
func (n Named) Locate() (store.Key, *store.Digest, error) {
	if !n.Key.IsZero() || n.source == nil {
		return Stored(n.Key), nil, nil
	}
	short := fingerprintOf([]byte(n.Label))
	shown.mu.Lock()
	defer shown.mu.Unlock()
	digest := cmp.Or(shown.recent[short], shown.earlier[short])
	if digest == (store.Digest{}) {
		return store.Key{}, nil, fmt.Errorf(`this process has not shown that fingerprint lately, so it cannot look it up: write "%s" with the key itself`, n.source.pattern())
	}
	return digest.Key(n.source.Space), &digest, nil
}
