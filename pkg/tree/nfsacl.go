package tree

import (
	"encoding/binary"
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// NFS 4 lists this xattr for every file, also one that has only a mode.
const nfs4ACL = "system.nfs4_acl"

// saysOnlyMode reports whether an ACL, as getxattr gave it, names nobody but the owner, the group and everyone, and
// passes nothing down. It is a count, and for each entry a type, flags, a mask and a name (RFC 8881, section 6.2.1).
func saysOnlyMode(acl string, err error) bool {
	const headerBytes, inheritFlags = 16, 0xf
	if err != nil || len(acl) < 4 {
		return errors.Is(err, unix.ENOTSUP)
	}
	for rest := []byte(acl[4:]); len(rest) > 0; {
		if len(rest) < headerBytes {
			return false
		}
		flags, length := binary.BigEndian.Uint32(rest[4:]), int(binary.BigEndian.Uint32(rest[12:]))
		padded := (length + 3) &^ 3
		if rest = rest[headerBytes:]; flags&inheritFlags != 0 || padded > len(rest) ||
			!slices.Contains([]string{"OWNER@", "GROUP@", "EVERYONE@"}, string(rest[:length])) {
			return false
		}
		rest = rest[padded:]
	}
	return true
}
