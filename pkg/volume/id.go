package volume

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	maxNameBytes     = 128 // CSI's limit for names and for ids
	maxKeyBytes      = 96
	diskIDDigits     = 16
	nonceDigits      = 8
	maxTopologyBytes = 63
)

var (
	plainName  = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
	diskIDForm = regexp.MustCompile(`^[0-9a-f]{16}$`)
	idForm     = regexp.MustCompile(`^[0-9a-f]{16}-[0-9a-f]{8}-[A-Za-z0-9][A-Za-z0-9._~-]*$`)
	notPlain   = regexp.MustCompile(`[^A-Za-z0-9-]+`)
	labelValue = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$`)
)

// DiskID is the identity that a disk carries.
type DiskID string

// NewDiskID makes a random identity.
func NewDiskID() DiskID { return DiskID(randomHex(diskIDDigits)) }

// Valid reports whether NewDiskID could have made d.
func (d DiskID) Valid() bool { return diskIDForm.MatchString(string(d)) }

// ID names one volume as DISK-NONCE-KEY, and is safe as a file name.
// The nonce keeps a late call for a deleted volume away from a new one of the same name.
type ID string

// NewID makes a fresh id for a volume of this name on this disk.
func NewID(disk DiskID, name string) ID {
	return ID(string(disk) + "-" + randomHex(nonceDigits) + "-" + Key(name))
}

// Valid reports whether NewID could have made id. Disk and Key need a valid id.
func (id ID) Valid() bool { return len(id) <= maxNameBytes && idForm.MatchString(string(id)) }

// Disk is the disk that holds the volume.
func (id ID) Disk() DiskID { return DiskID(id[:diskIDDigits]) }

// Key is the Key of the volume's name.
func (id ID) Key() string { return string(id[diskIDDigits+nonceDigits+2:]) }

// Key is a short form of a volume's name that is safe as a file name. Names made by Kubernetes are their own keys.
func Key(name string) string {
	if len(name) <= maxKeyBytes && plainName.MatchString(name) {
		return name
	}
	return stem(name, 48) + "~" + Digest(name, 32)
}

// CheckName refuses a name that could pass for a path or for terminal codes.
func CheckName(name string) error {
	switch {
	case name == "":
		return ErrInvalid.Errorf("the volume's name is missing")
	case len(name) > maxNameBytes:
		return ErrInvalid.Errorf("the volume's name has %d bytes: use at most %d", len(name), maxNameBytes)
	case name[0] == '.' || !isPathElement(name):
		return ErrInvalid.Errorf("volume name %q is not allowed: use one with no slash, "+
			"control character or leading dot", name)
	}
	return nil
}

// TopologyValue is the value of TopologyKey on a node: its name, shortened with a hash if it is no valid label value.
func TopologyValue(node string) string {
	if len(node) <= maxTopologyBytes && labelValue.MatchString(node) {
		return node
	}
	// No node's name has an underscore, so this cannot be the value of another node.
	return stem(node, 46) + "_" + Digest(node, 16)
}

func isPathElement(text string) bool {
	return utf8.ValidString(text) && !strings.Contains(text, "/") && !strings.ContainsFunc(text, unicode.IsControl)
}

// stem is a readable start of text that begins with a letter or digit.
func stem(text string, limit int) string {
	plain := strings.TrimLeft(notPlain.ReplaceAllString(text, "-"), "-")
	if plain == "" {
		return "x"
	}
	return plain[:min(len(plain), limit)]
}

// Digest gives the first hex digits of the SHA-256 of a text. Stored names depend on it.
func Digest(text string, digits int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:digits]
}

func randomHex(digits int) string {
	random := make([]byte, digits/2)
	_, _ = rand.Read(random) // documented never to fail
	return hex.EncodeToString(random)
}
