package restic

import (
	"encoding/json"
	"io/fs"
	"strconv"
	"time"
)

// The types of a Node.
const (
	File        = "file"
	Dir         = "dir"
	Symlink     = "symlink"
	BlockDevice = "dev"
	CharDevice  = "chardev"
	FIFO        = "fifo"
	Socket      = "socket"
)

// Node is one entry of a tree.
type Node struct {
	Name     Name        `json:"name"`
	Type     string      `json:"type"`
	Mode     fs.FileMode `json:"mode,omitempty"`
	Modified time.Time   `json:"mtime"`
	Accessed time.Time   `json:"atime"`
	UID      uint32      `json:"uid"`
	GID      uint32      `json:"gid"`
	// Inode and DeviceID tell which nodes are one file, if Links is over 1.
	Inode    uint64 `json:"inode,omitempty"`
	DeviceID uint64 `json:"device_id,omitempty"`
	Links    uint64 `json:"links,omitempty"`
	Size     int64  `json:"size,omitempty"`
	// A link's text is in RawTarget if it is not UTF-8.
	Target    string  `json:"linktarget,omitempty"`
	RawTarget []byte  `json:"linktarget_raw,omitempty"`
	Xattrs    []Xattr `json:"extended_attributes,omitempty"`
	Device    uint64  `json:"device,omitempty"`
	Content   []ID    `json:"content"` // of a file, where it must not be nil
	Subtree   *ID     `json:"subtree,omitempty"`

	// restic ignores these. Holes has the start and end of each, in order; Content has zeros there.
	Holes [][2]int64 `json:"holes,omitempty"`
	// RawXattrs are those whose names are not UTF-8.
	RawXattrs [][2][]byte `json:"extended_attributes_raw,omitempty"`
}

// Xattr is an extended attribute.
type Xattr struct {
	Name  string `json:"name"`
	Value []byte `json:"value"`
}

// Name is a file's name, of any bytes. It is stored with Go's escapes.
type Name string

func (n Name) MarshalText() ([]byte, error) {
	quoted := strconv.AppendQuote(nil, string(n))
	return quoted[1 : len(quoted)-1], nil
}

func (n *Name) UnmarshalJSON(text []byte) error {
	var escaped string
	if err := json.Unmarshal(text, &escaped); err != nil {
		return err
	}
	name, err := strconv.Unquote(`"` + escaped + `"`)
	*n = Name(name)
	return err
}
