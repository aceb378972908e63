package redisstore

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"

	"github.com/grpclimit/grpclimit/internal/store"
)

const (
	// formatVersion covers key names and stored values.
	formatVersion = "v1"
	// tagCount is the number of Cluster slots used: enough to spread over a large
	// cluster, and few enough that concurrent calls share scripts.
	tagCount = 256
)

// bucketName is a key in Redis: NAMESPACE:v1:{TAG}:DIGEST.
type bucketName struct {
	// tag depends only on the client's key, so that all of one client's limits
	// are in one slot, and all global limits in another.
	tag    byte
	digest [16]byte
}

func nameOf(c *store.BucketRequest) bucketName {
	buffer, client := make([]byte, 0, 256), c.SharedDigest()
	buffer = append(binary.BigEndian.AppendUint64(buffer, c.Key.Space), client[:]...)
	whole := sha256.Sum256(append(buffer, c.Limit.Spec.ID...))
	return bucketName{client[0], [16]byte(whole[:16])}
}

func (s *backend) keyLength() int {
	return len(s.prefix) + len("{00}:") + base64.RawURLEncoding.EncodedLen(16)
}

func (s *backend) appendKey(key []byte, name bucketName) []byte {
	key = append(hex.AppendEncode(append(append(key, s.prefix...), '{'), []byte{name.tag}), "}:"...)
	return base64.RawURLEncoding.AppendEncode(key, name.digest[:])
}
