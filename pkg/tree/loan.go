package tree

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// A program that makes a file with mode 0 soon gives it another, which the end of a loan must not undo.
	settleTime = time.Second
	// Past this many all are forgotten, which costs a copy one more pass.
	maxLoans = 1 << 16
)

// A loan adds bits to a mode for one system call. That moves the inode's change time, which must not pass for a
// pod's change: no copy would ever be exact.
type loan struct {
	mode, widened uint32
	ctime, mtime  unix.Timespec // from before the first of a run of loans
	last          unix.Timespec // the change time that the latest has left
	open          bool
}

var (
	loansMu sync.Mutex
	loans   = map[linux.FileID]loan{}
	// modeLocks has a lock for each mount's device, so that a hung server holds up no other.
	modeLocks sync.Map
)

// lockModes keeps a loan apart from any other change of a mode by this process.
func lockModes(device uint64) (unlock func()) {
	found, _ := modeLocks.LoadOrStore(device, new(sync.Mutex))
	mu, _ := found.(*sync.Mutex)
	mu.Lock()
	return mu.Unlock
}

// lend runs call, which must not lend, while the mode of fd has these bits.
func lend(fd int, bits uint32, call func(*unix.Stat_t) error) error {
	var was, now unix.Stat_t
	if err := freshStat(fd, &was); err != nil {
		return err
	}
	if _, ours := loanOf(&was); !ours && bits&mayWrite == 0 && was.Mode&bits != bits {
		time.Sleep(min(time.Until(time.Unix(was.Ctim.Unix()).Add(settleTime)), settleTime))
	}
	defer lockModes(was.Dev)()
	if err := freshStat(fd, &was); err != nil {
		return err
	}
	if was.Mode&bits == bits {
		return call(&was)
	}
	l, ours := loanOf(&was)
	if !ours {
		l = loan{mode: was.Mode, ctime: was.Ctim, mtime: was.Mtim, last: was.Ctim}
	}
	l.widened, l.open = l.widened|was.Mode|bits, true
	noteLoan(&was, l)
	defer func() { l.open = false; noteLoan(&was, l) }()
	if err := chmodAsOwner(fd, &was, was.Mode|bits); err != nil {
		return err
	}
	err := call(&was)
	if freshStat(fd, &now) == nil && now.Mode != was.Mode|bits { // a pod has chosen another mode
		return err
	}
	if failure := chmodAsOwner(fd, &was, was.Mode); failure != nil {
		return errors.Join(err, fmt.Errorf("give it back its mode %04o: %w", was.Mode&^unix.S_IFMT, failure))
	}
	if freshStat(fd, &now) == nil {
		l.last = now.Ctim
	}
	return err
}

// chmodAsOwner acts in the inode's group too, or the server would clear its setgid bit.
func chmodAsOwner(fd int, s *unix.Stat_t, mode uint32) error {
	return linux.As(s.Uid, s.Gid, func() error { return unix.Chmod(linux.ProcPath(fd), mode&^unix.S_IFMT) })
}

func noteLoan(s *unix.Stat_t, l loan) {
	loansMu.Lock()
	defer loansMu.Unlock()
	if len(loans) >= maxLoans {
		clear(loans)
	}
	loans[linux.FileID{Device: s.Dev, Inode: s.Ino}] = l
}

// loanOf reports whether nothing but loans has changed an inode, since the first of them.
func loanOf(s *unix.Stat_t) (l loan, ours bool) {
	loansMu.Lock()
	defer loansMu.Unlock()
	l, found := loans[linux.FileID{Device: s.Dev, Inode: s.Ino}]
	return l, found && s.Mtim == l.mtime && s.Mode&l.mode == l.mode && s.Mode&^l.widened == 0 &&
		s.Ctim.Nano() >= l.ctime.Nano() && (l.open || s.Ctim.Nano() <= l.last.Nano())
}

// hideLoans makes a status what it would be without them.
func hideLoans(s *unix.Stat_t) {
	if isOnDevice(s) {
		return
	}
	if l, ours := loanOf(s); ours {
		s.Mode, s.Ctim = l.mode, l.ctime
	}
}

// NeedsLoan reports whether even its owner may not read an inode. Where root is squashed, reading it then moves its
// change time, as other processes see that.
func NeedsLoan(s *unix.Stat_t) bool { return s.Mode&mayRead == 0 || IsDir(s) && s.Mode&maySearch == 0 }
