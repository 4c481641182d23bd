package archive

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// The attributes in which Linux keeps ACLs.
const (
	AccessACL  = "system.posix_acl_access"
	DefaultACL = "system.posix_acl_default"
)

const (
	aclVersion       = "\x02\x00\x00\x00"
	aclEntryBytes    = 8
	aclEntriesOfMode = 3 // an ACL with no more says only what the mode does

	aclNamedUser, aclNamedGroup = 2, 8 // twice the tag of the file's own
)

var aclTags = map[uint16]string{
	1: "user", aclNamedUser: "user", 4: "group", aclNamedGroup: "group", 16: "mask", 32: "other",
}

// aclEntry has the kernel's layout.
type aclEntry struct {
	Tag, Permissions uint16
	ID               uint32
}

// aclText spells out an attribute that the kernel gave.
func aclText(xattr string) string {
	acl := make([]aclEntry, len(xattr)/aclEntryBytes)
	_, _ = binary.Decode([]byte(strings.TrimPrefix(xattr, aclVersion)), binary.LittleEndian, acl) // it is long enough
	var entries []string
	for _, entry := range acl {
		who, permissions := "", []byte("rwx")
		if entry.Tag == aclNamedUser || entry.Tag == aclNamedGroup {
			who = strconv.FormatUint(uint64(entry.ID), 10)
		}
		for i := range permissions {
			if entry.Permissions&(4>>i) == 0 {
				permissions[i] = '-'
			}
		}
		entries = append(entries, aclTags[entry.Tag]+":"+who+":"+string(permissions))
	}
	return strings.Join(entries, ",")
}

func aclXattr(acl []aclEntry) string {
	slices.SortFunc(acl, func(a, b aclEntry) int { return cmp.Or(cmp.Compare(a.Tag, b.Tag), cmp.Compare(a.ID, b.ID)) })
	xattr, _ := binary.Append([]byte(aclVersion), binary.LittleEndian, acl) // of a fixed size
	return string(xattr)
}

// parseACL reads entries of the form TAG:WHO:PERMISSIONS, to which bsdtar adds :ID.
func parseACL(text string, owners map[string]uint32) (acl []aclEntry, err error) {
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		line, _, _ = strings.Cut(line, "#")
		fields := strings.Split(strings.TrimSpace(line), ":")
		entry := aclEntry{
			Tag: map[string]uint16{"user": 1, "group": 4, "mask": 16, "other": 32}[fields[0]], ID: math.MaxUint32,
		}
		if entry.Tag == 0 || len(fields) < 3 || strings.Trim(fields[2], "rwx-") != "" ||
			fields[1] != "" && entry.Tag > aclNamedGroup {
			return nil, fmt.Errorf("its ACL has the invalid entry %s: pack the archive again without --acls",
				Quote(line))
		}
		for i, letter := range "rwx" {
			if strings.ContainsRune(fields[2], letter) {
				entry.Permissions |= 4 >> i
			}
		}
		if who := fields[1]; who != "" {
			if len(fields) > 3 {
				who = fields[3]
			}
			id, known := owners[fields[0]+":"+who]
			if n, err := strconv.ParseUint(who, 10, 32); err == nil {
				id = uint32(n)
			} else if !known {
				return nil, fmt.Errorf("its ACL names %s %s, whose number the archive does not give: "+
					"pack it again with --xattrs as well", fields[0], Quote(who))
			}
			entry.Tag, entry.ID = 2*entry.Tag, id
		}
		acl = append(acl, entry)
	}
	return acl, nil
}
