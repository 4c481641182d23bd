// Package archive is the tar format of backups: it writes ours, and reads what other programs write as well.
// It touches no files, and builds on every system. Its subpackage tartree packs and unpacks real trees.
package archive

import (
	"archive/tar"
	"strconv"
	"strings"
	"time"
)

const (
	blockBytes  = 512
	endBytes    = 2 * blockBytes // of zeros, which end an archive
	bufferBytes = 256 << 10

	maxPathBytes = 256 << 10
	// archive/tar reads no more than this of an entry's extended header, or of its map of holes.
	maxRecordBytes = 1 << 20

	// The label is a comment, since that is the one record that every tar passes over in silence.
	labelPrefix = "localpath-csi "
)

// Where a header block has the fields that this package reads or writes itself.
const (
	modeAt, uidAt, gidAt, sizeAt, timeAt, checksumAt = 100, 108, 116, 124, 136, 148
	typeAt, linkAt, magicAt, majorAt, minorAt        = 156, 157, 257, 329, 337

	nameBytes = 100
)

var zeros [endBytes]byte

// Label says what claim an archive was made of. Its JSON is a stored format: add fields, never change them.
type Label struct {
	Size  int64 `json:"sizeBytes"`
	Hard  bool  `json:"hard,omitempty"`
	Block bool  `json:"block,omitempty"` // the archive's one file is the image of a raw device
}

// Entry is one name in an archive.
type Entry struct {
	Path string // from the root, which is ".", with no empty, "." or ".." element
	Type byte   // one of archive/tar's, from TypeReg to TypeFifo
	Link string // a symlink's text, or the Path that a hard link shares

	Mode, UID, GID     uint32
	Modified, Accessed time.Time
	Major, Minor       uint32
	Xattrs             map[string]string // as Linux has them, ACLs included

	Size int64
	Data []Extent // the parts of a file that are no holes, in order

	// Companion, when reading, is the Path of the previous entry if macOS's tar made that up to describe this one.
	Companion string
}

// Extent is a range of a file.
type Extent struct{ Offset, Length int64 }

func (e *Entry) dataBytes() (bytes int64) {
	for _, extent := range e.Data {
		bytes += extent.Length
	}
	return bytes
}

// Quote gives a path for a message, without the middle of a long one.
func Quote(path string) string {
	if len(path) > 200 {
		path = path[:100] + "..." + path[len(path)-100:]
	}
	return strconv.Quote(path)
}

func padding(bytes int64) int64 { return -bytes & (blockBytes - 1) }

// number reads a header's field, which is octal or, after a high bit, binary.
func number(field []byte) (n int64) {
	if field[0]&0x80 == 0 {
		text, _, _ := strings.Cut(strings.Trim(string(field), " \x00"), "\x00")
		n, _ = strconv.ParseInt(text, 8, 64) // an empty field is 0
		return n
	}
	for _, b := range field[1:] {
		n = n<<8 | int64(b)
	}
	return n
}

func storedBytes(header []byte) int64 { return number(header[sizeAt:timeAt]) }

// describesNext reports whether a header only carries more about the one after it.
func describesNext(header []byte) bool {
	kind := header[typeAt]
	return kind == tar.TypeXHeader || kind == tar.TypeGNULongName || kind == tar.TypeGNULongLink
}
