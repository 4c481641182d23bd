package mirror

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// pair is a source and a destination, with a decoy beside them that no copy may read or write.
type pair struct {
	base, source, destination string
	from, to                  Place
}

func newPair(t testing.TB, parent string) *pair {
	base, err := os.MkdirTemp(parent, "")
	testenv.Must(t, err)
	testenv.Write(t, base+"/decoy/secret", "precious")
	p := &pair{base: base, source: base + "/source", destination: base + "/destination"}
	for path, place := range map[string]*Place{p.source: &p.from, p.destination: &p.to} {
		testenv.Must(t, os.Mkdir(path, 0o755))
		place.Dir, err = linux.OpenDir(path, nil)
		testenv.Must(t, err)
		t.Cleanup(place.Dir.Close)
	}
	return p
}

func ownFilesystem(t testing.TB, fstype string) string {
	return testenv.NewFilesystem(t, fstype, 1<<30).Path
}

type passer interface {
	Pass(ctx context.Context, mode Mode) (Result, error)
}

// ways makes a copy on this machine or over a stream. Its stop gives the receiver's error.
var ways = map[string]func(p *pair, options Options) (c passer, stop func() error){
	"local": func(p *pair, options Options) (passer, func() error) {
		return NewCopy(p.from, p.to, options), func() error { return nil }
	},
	"stream": func(p *pair, options Options) (passer, func() error) { return stream(p, options) },
}

func stream(p *pair, options Options) (send *Send, stop func() error) {
	near, far := net.Pipe()
	received := make(chan error, 1)
	go func() {
		defer far.Close()
		received <- Receive(context.Background(), far, p.to, options)
	}()
	send = NewSend(p.from, near, Options{})
	return send, sync.OnceValue(func() error {
		_ = send.Finish(context.Background())
		send.Close()
		return <-received
	})
}

func settle() { time.Sleep(2 * landing) }

func mustPass(t testing.TB, c passer, mode Mode) Result {
	t.Helper()
	result, err := c.Pass(context.Background(), mode)
	testenv.Must(t, err)
	return result
}

// inventory says all that a copy must keep of a tree, without the code under test.
func inventory(t testing.TB, root string) []string {
	var lines []string
	firstNames := map[uint64]string{}
	testenv.Must(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		var s unix.Stat_t
		if err != nil || unix.Lstat(path, &s) != nil {
			return fmt.Errorf("cannot look at %q: %w", path, err)
		}
		name := strings.TrimPrefix(path, root)
		if _, seen := firstNames[s.Ino]; !seen {
			firstNames[s.Ino] = name
		}
		line := fmt.Sprintf("%q %o %d:%d %v is %q rdev %d", name, s.Mode, s.Uid, s.Gid, s.Mtim,
			firstNames[s.Ino], s.Rdev)
		if isFile(&s) {
			content, err := os.ReadFile(path)
			testenv.Must(t, err)
			line += fmt.Sprintf(" %d bytes %x", len(content), sha256.Sum256(content))
		}
		target, _ := os.Readlink(path)
		parts, buffer := []string{line, target}, make([]byte, 4096)
		n, _ := unix.Llistxattr(path, buffer)
		for _, name := range slices.Sorted(strings.SplitSeq(string(buffer[:n]), "\x00")) {
			if n, err := unix.Lgetxattr(path, name, buffer); err == nil && !strings.HasPrefix(name, "trusted.SGI") {
				parts = append(parts, fmt.Sprintf("%s=%q", name, buffer[:n]))
			}
		}
		lines = append(lines, strings.Join(parts, " "))
		return nil
	}))
	return lines
}

func (p *pair) difference(t testing.TB) string {
	want, got := inventory(t, p.source), inventory(t, p.destination)
	for i := range max(len(want), len(got)) {
		if i >= len(want) || i >= len(got) || want[i] != got[i] {
			return fmt.Sprintf("the source has\n%q\nand the copy\n%q", want[min(i, len(want)):min(i+1, len(want))],
				got[min(i, len(got)):min(i+1, len(got))])
		}
	}
	return ""
}

func (p *pair) wantEqual(t testing.TB) {
	t.Helper()
	if difference := p.difference(t); difference != "" {
		t.Fatal(difference)
	}
}

func blocksOf(t testing.TB, path string) int64 {
	info, err := os.Lstat(path)
	testenv.Must(t, err)
	stat, _ := info.Sys().(*syscall.Stat_t)
	return stat.Blocks * 512
}

func overwrite(path string, data []byte, offset int64) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return writeAt(fd, data, offset)
}

func openDescriptors(t testing.TB) int {
	names, err := os.ReadDir("/proc/self/fd")
	testenv.Must(t, err)
	return len(names)
}

// userACL lets user 1234 read, beside the owner.
const userACL = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xd2\x04\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
