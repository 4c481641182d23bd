// Package scan saves one instant of a tree, or of one file, to a restic repository, while it may be in use.
//
// It works in passes, as package mirror does. Each pass walks the source in the order of its names, beside the ledger
// of the pass before, and writes the next ledger. A ledger is a file with each entry's attributes and blobs, and the
// last one stays for the next Scan. It is only a cache: a blob that the repository lacks is read again.
//
// A file is cut into blocks of one size, so that a write in place changes few blobs. A pass that is Direct uploads
// them. Any other keeps them on the disk, in the spool or in a reflink of their file, and so never waits for the
// network. Commit turns the ledger of an exact pass into trees.
package scan

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// The one entry of a snapshot's top tree.
const (
	TreeName  = "data"
	ImageName = "disk.img"
)

// MaxDepth is how deep directories may lie.
const MaxDepth = 2048

// Options describe a Scan. The functions are called from several goroutines.
type Options struct {
	From      tree.Place
	MmapTimes mirror.MmapTimes
	// Work is a directory on the disk, for the spool and for the file Ledger.
	Work   *linux.Dir
	Ledger string
	// BlockBytes is a power of two, from 64 KiB to 4 MiB.
	BlockBytes int64
	Reserve    func(bytes int64, shared bool) error // as in mirror.Options
	Progress   func(bytes int64)                    // of files that were read or found unchanged
}

// Scan saves one source. Its methods are called one at a time.
type Scan struct {
	Options
	repository *restic.Repository
	ctx        context.Context // of the uploads, which outlast a pass
	header     ledgerHeader
	canClone   bool
	tools      chan *tools
	spool      *spool

	// trustLedger is false for a ledger from before a reboot: a power cut can keep a write, and lose its file's times.
	trustLedger bool
	checked     bool // the ledger names only blobs that the repository or the spool has
	last        *pass
}

// New prepares a Scan, which lasts as long as ctx. The repository's index is loaded.
func New(ctx context.Context, repository *restic.Repository, options Options) (*Scan, error) {
	s := &Scan{Options: options, repository: repository, ctx: ctx, tools: make(chan *tools, restic.Workers)}
	if s.MmapTimes == mirror.MmapTimesOnFlush { // a pass here does not sync each file
		s.MmapTimes = mirror.MmapTimesUnknown
	}
	var err error
	if s.header, s.trustLedger, err = nextHeader(s.Work, s.Ledger, s.BlockBytes); err != nil {
		return nil, err
	}
	for range restic.Workers {
		s.tools <- newTools(s.header.Key)
	}
	s.canClone = s.Work.CanClone()
	s.spool, err = newSpool(s.Work, s.Ledger+".spool", s.Reserve)
	return s, err
}

// Close frees the spool and the reflinks.
func (s *Scan) Close() {
	s.spool.close()
	s.last.dropClones()
}

// Pass says how to make a pass.
type Pass struct {
	Mode   mirror.Mode
	Start  time.Time // as for mirror.StartDetector
	Direct bool
}

// Result is what a pass has found.
type Result struct {
	Exact   bool
	QuietAt time.Time // as mirror.QuietAt gives it for the latest change
	New     int64     // bytes that the repository lacked
	Mounts  int64     // inside the source. They are left out.
}

// Pass reads what has changed since the pass before. One that failed may be followed by another.
func (s *Scan) Pass(ctx context.Context, how Pass) (Result, error) {
	s.last.dropClones()
	p := &pass{Scan: s, how: how, clones: map[*entry]clone{}, held: map[int]clone{}}
	s.last = p
	var err error
	if p.detector, err = mirror.StartDetector(s.From.Dir, how.Mode, s.MmapTimes, how.Start); err != nil {
		return Result{}, err
	}
	p.result.Exact = true
	if err := s.rewriteLedger(func(old *ledgerReader, next *ledgerWriter) error {
		defer func() { p.records = next.records }()
		return p.run(ctx, old, next)
	}); err != nil {
		p.result.Exact = false
		return Result{}, err
	}
	s.checked, s.trustLedger = true, !p.detector.ClockWentBack()
	p.result.Exact = p.result.Exact && s.trustLedger
	return p.result, nil
}

// HasRead reports whether the last pass, which was not Live, has read any of these files.
func (s *Scan) HasRead(files map[linux.FileID]bool) bool {
	return s.last != nil && slices.ContainsFunc(s.last.read, func(file linux.FileID) bool { return files[file] })
}

// rewriteLedger puts the next ledger in place of the old, if write succeeds.
func (s *Scan) rewriteLedger(write func(old *ledgerReader, next *ledgerWriter) error) error {
	old := openLedger(s.Work, s.Ledger, s.header)
	defer old.close()
	draft := s.Ledger + ".new"
	file, err := s.Work.Open(draft, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	if err != nil {
		return err
	}
	next := newLedgerWriter(file, s.header, s.Reserve)
	if err = write(old, next); err == nil {
		err = next.flush()
	}
	if err = cmp.Or(err, file.Close()); err != nil {
		return errors.Join(err, s.Work.Unlink(draft), s.Reserve(-next.bytes, false))
	}
	// Without the old file, ext4 does not write the new one out at the rename, which may be in a pause.
	if err := linux.IgnoreMissing(s.Work.Unlink(s.Ledger)); err != nil {
		return err
	}
	return errors.Join(s.Work.Replace(draft, s.Work, s.Ledger), s.Reserve(-old.bytes, false))
}

// pass is one walk of the source.
type pass struct {
	*Scan
	how      Pass
	detector mirror.Detector
	records  int // in its ledger

	mu       sync.Mutex
	result   Result
	read     []linux.FileID
	apparent int64
	clones   map[*entry]clone // until their entries are in the ledger
	held     map[int]clone    // by the number of their record
}

func (p *pass) note(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func (p *pass) noteChange() { p.note(func() { p.result.Exact = false }) }

// checkUnchanged makes the pass inexact if an inode that was read has changed. It reports whether the ledger may
// trust that version.
func (p *pass) checkUnchanged(fd int, before *unix.Stat_t) (settled bool, _ error) {
	var after unix.Stat_t
	if err := tree.Fstat(fd, &after); err != nil {
		return false, err
	}
	if statusOf(before) == statusOf(&after) && p.detector.IsUnchanged(&after) {
		return p.how.Mode != mirror.Held && p.detector.IsSettled(&after), nil
	}
	p.note(func() {
		if p.result.Exact = false; mirror.QuietAt(&after).After(p.result.QuietAt) {
			p.result.QuietAt = mirror.QuietAt(&after)
		}
	})
	return false, nil
}
