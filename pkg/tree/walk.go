package tree

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const maxOpenDepth = 32

// ErrMoved says that a deep directory was moved while the walk was inside it.
var ErrMoved = errors.New("a directory was moved during the walk")

// Visitor is what a walk does. Only Entry is required, and any error ends the walk. For each directory the calls are:
// Entered, Entry for each name, Listed, the same for the subdirectories from the last to the first, and Left.
type Visitor struct {
	Entered func(fd int, name string) error
	Entry   func(dirfd int, name string) (descend bool, err error)
	Listed  func(fd int) error
	// Left gets a cause if the directory could not be entered. Without Left, a cause that IsChanged is ignored.
	Left func(dirfd int, name string, cause error) error

	// takesStale goes on past a directory that another node removes while it is listed.
	takesStale bool
}

// Walk visits name, which is an entry of the directory parent, and all below it.
func Walk(parent int, name string, v Visitor) error {
	if descend, err := v.Entry(parent, name); err != nil || !descend {
		return err
	}
	if v.Left == nil {
		v.Left = func(_ int, _ string, cause error) error { return ignoreChanged(cause) }
	}
	w := walker{Visitor: v, stack: Stack{{fd: parent, pending: []string{name}}}, buffer: make([]byte, 32<<10)}
	defer w.stack.Close()
	for len(w.stack) > 1 || len(w.stack[0].pending) > 0 {
		step := w.up
		if len(w.stack.top().pending) > 0 {
			step = w.down
		}
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// WalkInodes calls visit with each inode of a place, as OpenPath gives it. filter sees each error of visit or of
// opening an entry, and returns nil to go on.
func WalkInodes(
	ctx context.Context, top Place, filter func(error) error, visit func(fd int, name string, s *unix.Stat_t) error,
) error {
	var stat unix.Stat_t
	return Walk(top.Dir.Fd(), cmp.Or(top.Name, "."), Visitor{
		Entry: func(dirfd int, name string) (bool, error) {
			fd, err := OpenPath(dirfd, name, &stat)
			if err != nil {
				return false, filter(err)
			}
			defer unix.Close(fd)
			if err := ctx.Err(); err != nil {
				return false, err
			}
			return IsDir(&stat), filter(visit(fd, name, &stat))
		},
		Left: func(_ int, _ string, cause error) error { return filter(cause) },
	})
}

type walker struct {
	Visitor
	stack  Stack
	buffer []byte
}

func (w *walker) down() error {
	parent := w.stack.top()
	last := len(parent.pending) - 1
	name := parent.pending[last]
	parent.pending = parent.pending[:last]
	fd, err := OpenDir(parent.fd, name)
	if err != nil {
		return w.Left(parent.fd, name, err)
	}
	if err := w.stack.Push(fd); err != nil {
		return err
	}
	dir := w.stack.top()
	dir.name = name
	if w.Entered != nil {
		if err := w.Entered(fd, name); err != nil {
			return err
		}
	}
	err = ReadNames(fd, w.buffer, func(name string) error {
		descend, err := w.Entry(fd, name)
		if descend {
			dir.pending = append(dir.pending, name)
		}
		return err
	})
	if w.takesStale && errors.Is(err, unix.ESTALE) {
		return nil
	}
	if err != nil || w.Listed == nil {
		return err
	}
	return w.Listed(fd)
}

func (w *walker) up() error {
	name := w.stack.top().name
	if err := w.stack.Pop(); err != nil {
		return err
	}
	return w.Left(w.stack.Fd(), name, nil)
}

// ReadNames lists a directory from its descriptor's position.
func ReadNames(fd int, buffer []byte, each func(name string) error) error {
	var names []string
	for {
		var n int
		err := asOwner(fd, mayRead, func() (err error) {
			n, err = unix.Getdents(fd, buffer)
			return err
		})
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

// Stack is a chain of directories, each inside the one before. The first stays the caller's to close. Ancestors deeper
// than maxOpenDepth are closed on the way down and reopened through "..", so that depth costs no descriptors.
type Stack []frame

type frame struct {
	fd       int // -1 while closed
	dev, ino uint64
	name     string   // of a walk only
	pending  []string // subdirectories that a walk has yet to enter
}

func (s Stack) top() *frame { return &s[len(s)-1] }

// Fd is the descriptor of the innermost directory.
func (s Stack) Fd() int { return s.top().fd }

// Push adds a directory. Even after an error it is on the stack.
func (s *Stack) Push(fd int) error {
	*s = append(*s, frame{fd: fd})
	if len(*s) <= maxOpenDepth+1 {
		return nil
	}
	parent := &(*s)[len(*s)-2]
	var stat unix.Stat_t
	if err := unix.Fstat(parent.fd, &stat); err != nil {
		return err
	}
	_ = unix.Close(parent.fd)
	parent.fd, parent.dev, parent.ino = -1, stat.Dev, stat.Ino
	return nil
}

// Pop closes the innermost directory. If that was moved, its ".." may be outside the tree, and Pop gives ErrMoved.
func (s *Stack) Pop() error {
	child := s.Fd()
	defer unix.Close(child)
	*s = (*s)[:len(*s)-1]
	parent := s.top()
	if parent.fd >= 0 {
		return nil
	}
	fd, err := openDir(child, "..", 0)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrMoved, err)
	}
	parent.fd = fd
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Dev != parent.dev || stat.Ino != parent.ino {
		return ErrMoved
	}
	return nil
}

// Close closes all directories but the first, which is then the innermost.
func (s *Stack) Close() {
	for ; len(*s) > 1; *s = (*s)[:len(*s)-1] {
		if s.Fd() >= 0 {
			_ = unix.Close(s.Fd())
		}
	}
}
