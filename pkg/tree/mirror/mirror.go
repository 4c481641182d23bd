// Package mirror keeps a copy of a tree, or of one file, up to date while the source may be in use.
//
// A Copy works in passes. In each, a scanner walks the source and looks every path up in the ledger, which knows the
// version that the destination holds. Workers write what differs to a Sink: a Target on this machine, or a stream to
// another node. A pass is exact if nothing in the source changed while it ran, which the change times tell.
//
// The locks of the ledger and of a pass's hard links are never held together.
package mirror

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

// Options say how to copy. The functions may be nil, and may be called from several goroutines.
type Options struct {
	// Reflink lets the copy share blocks with its source where the filesystem can.
	Reflink bool
	// Reserve is called before the destination takes about that many more bytes: whole blocks, and a little for each
	// inode. Rewriting in place takes none, and removing gives back, as a negative count. Reflinked bytes are shared.
	// Its error ends the pass, and stays visible to errors.Is.
	Reserve func(bytes int64, shared bool) error
	// Progress is called for each range of the source's file data that was copied or found equal.
	Progress func(bytes int64)
	// OnRead is called for each file of a tree that a pass has to read.
	OnRead func(linux.FileID)
	// MmapTimes is what ProbeMmapTimes found on the source's filesystem.
	MmapTimes MmapTimes
	// Start, if set, is as for StartDetector. It is for a single pass.
	Start time.Time
	// PostponeFrom, if set, has a Live pass of Contents leave files of this size unread while they are being written.
	PostponeFrom int64
}

// Mode says what a pass may assume of the source's writers. Streams carry its number.
type Mode int

const (
	// Live is for a source whose writers may be running.
	Live Mode = iota
	// Held is for a source whose writers are paused. The pass is as short as can be, and may miss a mapped write.
	Held
	// Thorough is as Live, and compares every file by content, whatever the ledger says.
	Thorough
	// Idle is as Held, for writers that are only believed to be absent. It syncs first, and so sees mapped writes.
	Idle
)

// ExpectsWriters reports whether the source may be in use during a pass.
func (m Mode) ExpectsWriters() bool { return m == Live || m == Thorough }

// Result is what a pass found.
type Result struct {
	// Exact says that the destination now equals the source at one instant. It is false in any doubt.
	Exact bool
	// Changed counts the entries that the pass had to copy or compare.
	Changed int64
	// ChangedBytes is the size of the files among them.
	ChangedBytes int64
	// Bytes and Entries are of the whole source: file data without holes, and hard links once.
	Bytes, Entries int64
}

// Sink is the destination of a copy. It has a current directory, which one goroutine moves with Down and Up.
type Sink interface {
	Begin(ctx context.Context, mode Mode) error
	Down(name string) error
	Up() error
	// List, a Keep for each name in the source's directory, and Prune remove all other names. Keep makes directories.
	List() error
	Keep(name string, isDir bool) error
	Prune() error
	// OpenDir gives the current directory in a form that other goroutines can use.
	OpenDir() (SinkDir, error)
	// Image is for a Place that is one file.
	Image(from *Content) error
	// End follows every Begin that succeeded, once all directories are closed.
	End() error
}

// SinkDir is an open directory of a Sink.
type SinkDir interface {
	File(name string, a *Attrs, from *Content) error
	// Special makes a symlink, a FIFO, a socket or a device node.
	Special(name string, a *Attrs) error
	// Link makes name a hard link to the file at a path from the root.
	Link(name, path string) error
	// Close gives the directory its attributes, unless they are nil.
	Close(a *Attrs) error
}

// Attrs is all of an inode but its data.
type Attrs struct {
	InodeFields
	Symlink string // its text, if it is one
	Xattrs  []tree.Xattr
}

// InodeFields is part of the format of streams, which carry it field by field.
type InodeFields struct {
	Mode, UID, GID uint32
	Rdev           uint64
	Size           int64
	Atime, Mtime   unix.Timespec
	Linked         linux.FileID // the source's inode, if that has several names
}

// ReadAttrs describes an inode whose status is s.
func ReadAttrs(s *unix.Stat_t, in tree.Inode) (a *Attrs, err error) {
	a = &Attrs{InodeFields: InodeFields{
		Mode: s.Mode, UID: s.Uid, GID: s.Gid, Rdev: s.Rdev, Size: s.Size, Atime: s.Atim, Mtime: s.Mtim,
	}}
	if hasLinks(s) {
		a.Linked = fileID(s)
	}
	if a.Xattrs, err = in.XattrsOf(s); err != nil || s.Mode&unix.S_IFMT != unix.S_IFLNK {
		return a, err
	}
	buffer := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(in.Fd, "", buffer)
	a.Symlink = string(buffer[:max(n, 0)])
	return a, err
}

func hasLinks(s *unix.Stat_t) bool       { return s.Nlink > 1 && !tree.IsDir(s) }
func fileID(s *unix.Stat_t) linux.FileID { return linux.FileID{Device: s.Dev, Inode: s.Ino} }
func duplicate(fd int) (int, error)      { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }
