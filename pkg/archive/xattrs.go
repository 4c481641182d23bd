package archive

import (
	"archive/tar"
	"encoding/base64"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
)

const (
	gnuXattr = "SCHILY.xattr."
	bsdXattr = "LIBARCHIVE.xattr." // with a name as in a URL, and a value in base 64

	maxKnownOwners = 10000
	maxOwnerBytes  = 256
)

var (
	escapeXattr   = strings.NewReplacer("%", "%25", "=", "%3D")
	unescapeXattr = strings.NewReplacer("%25", "%", "%3D", "=")

	aclRecords = map[string]string{AccessACL: "SCHILY.acl.access", DefaultACL: "SCHILY.acl.default"}
)

func xattrRecords(xattrs map[string]string) string {
	var records strings.Builder
	for _, name := range slices.Sorted(maps.Keys(xattrs)) {
		if key := aclRecords[name]; key != "" {
			records.WriteString(record(key, aclText(xattrs[name])))
		} else {
			records.WriteString(record(gnuXattr+escapeXattr.Replace(name), xattrs[name]))
		}
	}
	return records.String()
}

func (r *Reader) xattrs(h *tar.Header) (map[string]string, error) {
	xattrs := map[string]string{}
	for key, value := range h.PAXRecords {
		name, found, err := readXattr(h.PAXRecords, key, &value)
		switch namespace, _, _ := strings.Cut(name, "."); {
		case err != nil:
			return nil, fmt.Errorf("its attribute %s is damaged: %w", Quote(key), err)
		case found &&
			(namespace == "user" || namespace == "trusted" || namespace == "security" || aclRecords[name] != ""):
			xattrs[name] = value
		case found || key == "SCHILY.acl.ace":
			r.ForeignAttributes++
		}
	}
	if len(r.owners) < maxKnownOwners && len(h.Uname)+len(h.Gname) < maxOwnerBytes {
		r.owners["user:"+h.Uname], r.owners["group:"+h.Gname] = uint32(h.Uid), uint32(h.Gid)
	}
	for name, key := range aclRecords {
		// The xattr wins, since it has numbers where the text may have names.
		if text := h.PAXRecords[key]; text != "" && xattrs[name] == "" {
			acl, err := parseACL(text, r.owners)
			if err != nil {
				return nil, err
			}
			if name == DefaultACL && len(acl) > 0 || len(acl) > aclEntriesOfMode {
				xattrs[name] = aclXattr(acl)
			}
		}
	}
	return xattrs, nil
}

// readXattr decodes a record, if it is an attribute. bsdtar writes each in both forms.
func readXattr(records map[string]string, key string, value *string) (name string, found bool, err error) {
	if name, found := strings.CutPrefix(key, gnuXattr); found {
		_, twice := records[bsdXattr+name]
		return unescapeXattr.Replace(name), !twice, nil
	}
	name, found = strings.CutPrefix(key, bsdXattr)
	if !found {
		return "", false, nil
	}
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(*value, "="))
	if err != nil {
		return "", false, err
	}
	*value = string(decoded)
	name, err = url.PathUnescape(name)
	return name, true, err
}
