package harness

import (
	"crypto/sha256"
	"encoding/hex"
)

// ClaimDigest is how one node names a claim to the others, which may run another release.
func ClaimDigest(namespace, name string) string {
	sum := sha256.Sum256([]byte(namespace + "/" + name))
	return hex.EncodeToString(sum[:6])
}
