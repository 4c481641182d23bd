package linux

import (
	"bytes"
	"io/fs"
	"math"
	"regexp"
	"runtime"
	"strconv"
	"sync"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The main thread may be one that has left for another mount namespace.
const mountTablePath = "/proc/thread-self/mountinfo"

// mountTable is the kernel's text. A node has thousands of mounts, and each delete asks about one or two of them,
// so lines are picked before they are parsed.
type mountTable struct{ text []byte }

var mountTables = sync.Pool{New: func() any { return &mountTable{make([]byte, 0, 16<<10)} }}

// readMountTable gives the table as it is now. The caller releases it.
func readMountTable() (*mountTable, error) {
	runtime.LockOSThread() // the file cannot be opened once its thread has ended
	defer runtime.UnlockOSThread()
	fd, err := openat2(unix.AT_FDCWD, mountTablePath, unix.O_RDONLY, 0, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: mountTablePath, Err: err}
	}
	defer unix.Close(fd)
	t, _ := mountTables.Get().(*mountTable)
	if t.text, err = readAll(fd, t.text[:0], math.MaxInt64); err != nil {
		return nil, &fs.PathError{Op: "read", Path: mountTablePath, Err: err}
	}
	return t, nil
}

func (t *mountTable) release() { mountTables.Put(t) }

// withID gives nil if no mount has the id.
func (t *mountTable) withID(id uint64) (*mountinfo.Info, error) {
	start := append(strconv.AppendUint(nil, id, 10), ' ')
	found, err := t.parse(func(line []byte) bool { return bytes.HasPrefix(line, start) })
	if len(found) == 0 {
		return nil, err
	}
	return found[0], err
}

var plainStart = regexp.MustCompile(`^[\w/.-]*`)

// rootedNear gives every mount whose root is at or below a path of its filesystem, and perhaps others.
func (t *mountTable) rootedNear(source string) ([]*mountinfo.Info, error) {
	// The kernel writes some characters as escapes, so only a start that can have none is looked for.
	start := []byte(" " + plainStart.FindString(source))
	return t.parse(func(line []byte) bool { return bytes.Contains(line, start) })
}

func (t *mountTable) parse(wanted func(line []byte) bool) ([]*mountinfo.Info, error) {
	var lines []byte
	for line := range bytes.Lines(t.text) {
		if wanted(line) {
			lines = append(lines, line...)
		}
	}
	if lines == nil {
		return nil, nil
	}
	return mountinfo.GetMountsFromReader(bytes.NewReader(lines), nil)
}
