// Package tree copies, streams, measures and removes directory trees whose contents are hostile.
// It works from descriptors, takes any depth, follows no link and enters no other mount.
package tree

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// Ancestors deeper than this are closed on the way down and found again through "..", so that depth costs no
// descriptors.
const maxOpenDepth = 32

// ErrMoved says that a deep directory was moved while the walk was inside it.
var ErrMoved = errors.New("a directory was moved during the walk")

// visitor is what a walk does.
type visitor interface {
	// entry sees each name once, and says whether to go into it. An error ends the walk.
	entry(dirfd int, name string) (descend bool, err error)
	// left follows the last entry of a directory. If it could not be entered, cause says why.
	left(dirfd int, name string, cause error) error
}

// enteringVisitor is a visitor that also hears of each directory, once it is open and before its entries.
type enteringVisitor interface {
	entered(fd int, name string) error
}

// listingVisitor is a visitor that also hears when a directory's entries are through, before the walk goes into any.
type listingVisitor interface {
	listed(fd int) error
}

type frame struct {
	fd      int // -1 while closed
	name    string
	dev     uint64
	ino     uint64
	pending []string // subdirectories still to enter
}

type walk struct {
	visitor visitor
	stack   []frame
	buffer  []byte
}

// walkTree visits name, which is an entry of the directory parent, and all below it.
func walkTree(parent int, name string, v visitor) error {
	if descend, err := v.entry(parent, name); err != nil || !descend {
		return err
	}
	w := walk{visitor: v, stack: []frame{{fd: parent, pending: []string{name}}}, buffer: make([]byte, 32<<10)}
	defer w.close()
	for len(w.stack) > 1 || len(w.stack[0].pending) > 0 {
		step := w.up
		if len(w.top().pending) > 0 {
			step = w.down
		}
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (w *walk) top() *frame { return &w.stack[len(w.stack)-1] }

func (w *walk) down() error {
	parent := w.top()
	last := len(parent.pending) - 1
	name := parent.pending[last]
	parent.pending = parent.pending[:last]
	fd, err := openDir(parent.fd, name, unix.RESOLVE_BENEATH)
	if err != nil {
		return w.visitor.left(parent.fd, name, err)
	}
	if len(w.stack) > maxOpenDepth {
		if err := parent.suspend(); err != nil {
			_ = unix.Close(fd)
			return err
		}
	}
	w.stack = append(w.stack, frame{fd: fd, name: name})
	if v, wants := w.visitor.(enteringVisitor); wants {
		if err := v.entered(fd, name); err != nil {
			return err
		}
	}
	if err := readNames(fd, w.buffer, w.visit); err != nil {
		return err
	}
	if v, wants := w.visitor.(listingVisitor); wants {
		return v.listed(fd)
	}
	return nil
}

func (w *walk) visit(name string) error {
	dir := w.top()
	descend, err := w.visitor.entry(dir.fd, name)
	if descend {
		dir.pending = append(dir.pending, name)
	}
	return err
}

// readNames lists a directory from its descriptor's position.
func readNames(fd int, buffer []byte, each func(name string) error) error {
	var names []string
	for {
		n, err := unix.Getdents(fd, buffer)
		if n == 0 || errors.Is(err, unix.ENOENT) { // ENOENT: removed meanwhile
			return nil
		}
		if err != nil {
			return fmt.Errorf("read a directory: %w", err)
		}
		_, _, names = unix.ParseDirent(buffer[:n], -1, names[:0])
		for _, name := range names {
			if err := each(name); err != nil {
				return err
			}
		}
	}
}

func (w *walk) up() error {
	child := *w.top()
	w.stack = w.stack[:len(w.stack)-1]
	parent := w.top()
	err := parent.resume(child.fd)
	_ = unix.Close(child.fd)
	if err != nil {
		return err
	}
	return w.visitor.left(parent.fd, child.name, nil)
}

func (w *walk) close() {
	for _, dir := range w.stack[1:] { // the first is the caller's
		if dir.fd >= 0 {
			_ = unix.Close(dir.fd)
		}
	}
}

func (f *frame) suspend() error {
	var stat unix.Stat_t
	if err := unix.Fstat(f.fd, &stat); err != nil {
		return err
	}
	_ = unix.Close(f.fd)
	f.fd, f.dev, f.ino = -1, stat.Dev, stat.Ino
	return nil
}

// resume reopens a suspended directory from its child. The check keeps a moved child from leading the walk out of the
// tree.
func (f *frame) resume(child int) error {
	if f.fd >= 0 {
		return nil
	}
	fd, err := openDir(child, "..", 0)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrMoved, err)
	}
	f.fd = fd
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Dev != f.dev || stat.Ino != f.ino {
		return ErrMoved
	}
	return nil
}

func openDir(dirfd int, name string, resolve uint64) (int, error) {
	how := unix.OpenHow{
		Flags:   unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: resolve | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	for {
		if fd, err := unix.Openat2(dirfd, name, &how); !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// openDeep opens a directory by a relative path of any length, which may hold no link.
func openDeep(from int, relative string) (int, error) {
	for fd := from; ; {
		part, rest := relative, ""
		if len(relative) >= unix.PathMax {
			cut := strings.LastIndexByte(relative[:unix.PathMax], '/')
			if cut > 0 {
				part, rest = relative[:cut], relative[cut+1:]
			}
		}
		next, err := openDir(fd, part, unix.RESOLVE_BENEATH)
		if fd != from {
			_ = unix.Close(fd)
		}
		if err != nil || rest == "" {
			return next, err
		}
		fd, relative = next, rest
	}
}
