package store

import (
	"crypto/sha256"
	"encoding/binary"
)

// Digest is all that stores need of a key's text, which it does not give away.
type Digest struct {
	local  uint64
	shared [sha256.Size]byte
}

// DigestOf returns the digest of a key that has this text.
func DigestOf(text string) Digest {
	return Digest{HashText(text), sharedDigest(Key{Text: text})}
}

// Key returns a key that hashes as the original does in this process. A request
// with it must have the digest too.
func (d Digest) Key(space uint64) Key { return Key{Space: space, Number: d.local} }

// SharedDigest identifies the request's key, but for its Space, in every process.
func (r *BucketRequest) SharedDigest() [sha256.Size]byte {
	if r.Digest != nil {
		return r.Digest.shared
	}
	return sharedDigest(r.Key)
}

func sharedDigest(k Key) [sha256.Size]byte {
	if k.Text != "" { // its hash differs from process to process
		k.Number = 0
	}
	return sha256.Sum256(append(binary.BigEndian.AppendUint64(make([]byte, 0, 256), k.Number), k.Text...))
}
