// Package treetest is what the tests of pkg/tree and its subpackages share.
package treetest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/selinux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Passer is a mirror.Copy or a stream.Sender.
type Passer interface {
	Pass(ctx context.Context, mode mirror.Mode) (mirror.Result, error)
}

// Pair is a source and a destination, with a decoy beside them that no copy may read or write.
type Pair struct {
	Base, Source, Destination string
	From, To                  tree.Place
}

// NewPair makes an empty pair in a new folder of parent.
func NewPair(t testing.TB, parent string) *Pair {
	base, err := os.MkdirTemp(parent, "")
	testenv.Must(t, err)
	testenv.Write(t, base+"/decoy/secret", "precious")
	p := &Pair{Base: base, Source: base + "/source", Destination: base + "/destination"}
	for path, place := range map[string]*tree.Place{p.Source: &p.From, p.Destination: &p.To} {
		testenv.Must(t, os.Mkdir(path, 0o755))
		place.Dir, err = linux.OpenDir(path, nil)
		testenv.Must(t, err)
		t.Cleanup(place.Dir.Close)
	}
	return p
}

// OwnFilesystem mounts a new filesystem, so that a pass syncs nobody else's writes.
func OwnFilesystem(t testing.TB, fstype string) string {
	return testenv.NewFilesystem(t, fstype, 1<<30).Path
}

// MustPass runs a pass that must not fail.
func MustPass(t testing.TB, c Passer, mode mirror.Mode) mirror.Result {
	t.Helper()
	result, err := c.Pass(context.Background(), mode)
	testenv.Must(t, err)
	return result
}

// Inventory says all that a copy must keep of a tree, without the code under test.
func Inventory(t testing.TB, root string) []string {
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
		if s.Mode&unix.S_IFMT == unix.S_IFREG {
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

// Difference describes the first entry in which the two trees differ, or is empty.
func (p *Pair) Difference(t testing.TB) string {
	want, got := Inventory(t, p.Source), Inventory(t, p.Destination)
	for i := range max(len(want), len(got)) {
		if i >= len(want) || i >= len(got) || want[i] != got[i] {
			return fmt.Sprintf("the source has\n%q\nand the copy\n%q", want[min(i, len(want)):min(i+1, len(want))],
				got[min(i, len(got)):min(i+1, len(got))])
		}
	}
	return ""
}

// WantEqual ends the test if the two trees differ.
func (p *Pair) WantEqual(t testing.TB) {
	t.Helper()
	if difference := p.Difference(t); difference != "" {
		t.Fatal(difference)
	}
}

// Overwrite writes into a file, which it makes if need be.
func Overwrite(path string, data []byte, offset int64) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// OpenDescriptors counts those of this process.
func OpenDescriptors(t testing.TB) int {
	names, err := os.ReadDir("/proc/self/fd")
	testenv.Must(t, err)
	return len(names)
}

// SomeLabel is an SELinux label.
const SomeLabel = "system_u:object_r:container_file_t:s0"

// HasSomeLabel reports whether a file has it.
func HasSomeLabel(path string) bool {
	buffer := make([]byte, 256)
	n, err := unix.Lgetxattr(path, "security.selinux", buffer)
	return err == nil && string(buffer[:n]) == SomeLabel
}

// LabelledPair has one file to label. Without SELinux a label is an attribute like any other.
func LabelledPair(t *testing.T) *Pair {
	if selinux.Enabled() {
		t.Skip("this machine's policy decides on labels")
	}
	p := NewPair(t, OwnFilesystem(t, "ext4"))
	testenv.Write(t, p.Source+"/directory/file", "data")
	return p
}
