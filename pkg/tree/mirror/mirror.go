package mirror

import (
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// Place is a tree or a single file: Dir itself if Name is empty, else the regular file Name in Dir.
type Place struct {
	Dir  *linux.Dir
	Name string
}

// Options say how to copy. The functions may be nil, and may be called from several goroutines.
type Options struct {
	// Reflink lets the copy share blocks with its source where the filesystem can.
	Reflink bool
	// Reserve is called before the destination takes about that many more bytes: whole blocks, and a little for each
	// inode. Rewriting in place takes none, and removing gives back, as a negative count. Reflinked bytes are shared.
	// Its error ends the pass, and stays visible to errors.Is.
	Reserve func(bytes int64, shared bool) error
	// Progress hears of each stretch of the source's file data that was copied or found equal.
	Progress func(bytes int64)
	// Read hears of each file of a tree that a pass has to read.
	Read func(linux.FileID)
	// Stamping is what ProbeStamping found on the source's filesystem.
	Stamping Stamping
}

// Mode says what a pass may assume of the source's writers.
type Mode int

const (
	// Live is for a source whose writers may be running.
	Live Mode = iota
	// Held is for a source whose writers are stopped. The pass is as short as can be, and may miss a write through a
	// mapping.
	Held
	// Thorough is as Live, and compares every file by content whatever is known of it.
	Thorough
	// Idle is as Held, for a source whose writers are only believed to be absent. It syncs the source first, and so
	// sees mapped writes.
	Idle
)

func (m Mode) expectsWriters() bool { return m == Live || m == Thorough }

// Result is what a pass found.
type Result struct {
	// Exact says that the destination now equals the source at one instant. It is false in any doubt.
	Exact bool
	// Changed counts the entries that the pass had to copy or compare.
	Changed int64
	// Bytes and Entries are of the whole source: file data without holes, and hard links once.
	Bytes, Entries int64
}
