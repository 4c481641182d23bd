package scan

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// entry is one record of a ledger. A directory's is followed by those of its content, and then by an empty one.
type entry struct {
	name string
	status
	device  uint64 // is no part of a version, since an image gets another loop device each time
	settled bool   // any change since would have changed its status
	symlink string
	xattrs  []tree.Xattr
	holes   [][2]int64
	blocks  []block // in order, without those that lie wholly in holes
}

// status is the version of an inode.
type status struct {
	mode, uid, gid     uint32
	inode, links, rdev uint64
	size               int64
	mtime, ctime       unix.Timespec
}

func statusOf(s *unix.Stat_t) status {
	links := uint64(s.Nlink) //nolint:unconvert // it has 32 bits on arm64
	return status{s.Mode, s.Uid, s.Gid, s.Ino, links, s.Rdev, s.Size, s.Mtim, s.Ctim}
}

type block struct {
	number      int64
	id          restic.ID
	fingerprint fingerprint
}

func (e *entry) isEnd() bool  { return e.mode == 0 }
func (e *entry) isDir() bool  { return e.mode&unix.S_IFMT == unix.S_IFDIR }
func (e *entry) isFile() bool { return e.mode&unix.S_IFMT == unix.S_IFREG }

// dataBytes is the size of a file without its holes.
func (e *entry) dataBytes() int64 {
	if !e.isFile() {
		return 0
	}
	bytes := e.size
	for _, hole := range e.holes {
		bytes -= hole[1] - hole[0]
	}
	return bytes
}

func (e *entry) encode(to []byte) []byte {
	numbers := func(all ...int64) {
		for _, number := range all {
			to = binary.AppendVarint(to, number)
		}
	}
	text := func(s string) {
		numbers(int64(len(s)))
		to = append(to, s...)
	}
	var settled int64
	if e.settled {
		settled = 1
	}
	text(e.name)
	text(e.symlink)
	numbers(int64(e.mode), int64(e.uid), int64(e.gid), int64(e.inode), int64(e.links), int64(e.rdev), e.size,
		e.mtime.Sec, e.mtime.Nsec, e.ctime.Sec, e.ctime.Nsec, int64(e.device), settled, int64(len(e.xattrs)))
	for _, x := range e.xattrs {
		text(x.Name)
		text(x.Value)
	}
	numbers(int64(len(e.holes)))
	for _, hole := range e.holes {
		numbers(hole[0], hole[1])
	}
	numbers(int64(len(e.blocks)))
	for _, b := range e.blocks {
		numbers(b.number)
		to = append(append(to, b.id[:]...), b.fingerprint[:]...)
	}
	return to
}

// decodeEntry takes a record whose CRC is right.
func decodeEntry(from []byte) *entry {
	take := func(length int) (bytes []byte) {
		bytes, from = from[:length], from[length:]
		return bytes
	}
	n := func() int64 {
		number, length := binary.Varint(from)
		take(length)
		return number
	}
	text := func() string { return string(take(int(n()))) }
	e := &entry{name: text(), symlink: text()}
	e.status = status{
		uint32(n()), uint32(n()), uint32(n()), uint64(n()), uint64(n()), uint64(n()), n(),
		unix.Timespec{Sec: n(), Nsec: n()}, unix.Timespec{Sec: n(), Nsec: n()},
	}
	e.device, e.settled = uint64(n()), n() == 1
	for range n() {
		e.xattrs = append(e.xattrs, tree.Xattr{Name: text(), Value: text()})
	}
	for range n() {
		e.holes = append(e.holes, [2]int64{n(), n()})
	}
	e.blocks = make([]block, n())
	for i := range e.blocks {
		b := &e.blocks[i]
		b.number = n()
		copy(b.id[:], take(len(b.id)))
		copy(b.fingerprint[:], take(len(b.fingerprint)))
	}
	return e
}
