package tartree

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/decompress"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// user::rw-, user:1234:r--, group::r--, mask::r--, other::---
const sampleACL = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xd2\x04\x00\x00" +
	"\x04\x00\x04\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

const sparseBytes = 8 << 20

func TestMain(m *testing.M) {
	testenv.SeedProperties(40)
	m.Run()
}

func openPlace(t *testing.T, path string) tree.Place {
	t.Helper()
	dir, err := linux.OpenDir(path, nil)
	testenv.Must(t, err)
	t.Cleanup(dir.Close)
	return tree.Place{Dir: dir}
}

func packTar(t *testing.T, root string) []byte {
	t.Helper()
	var packed bytes.Buffer
	_, err := Pack(t.Context(), &packed, openPlace(t, root), archive.Label{Size: 1 << 30})
	testenv.Must(t, err)
	return packed.Bytes()
}

func unpackTar(t *testing.T, packed []byte, root string) (LeftOut, error) {
	t.Helper()
	testenv.Must(t, os.MkdirAll(root, 0o755))
	plain, err := decompress.Open(t.Context(), bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	return Unpack(t.Context(), plain, openPlace(t, root), func(int64, bool) error { return nil })
}

// runTar runs another tar, which must not even warn.
func runTar(t *testing.T, input []byte, program string, args ...string) []byte {
	t.Helper()
	testenv.NeedProgram(t, program)
	var complaints bytes.Buffer
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stdin, cmd.Stderr, cmd.Env = bytes.NewReader(input), &complaints, append(os.Environ(), "LC_ALL=C.UTF-8")
	output, err := cmd.Output()
	if err != nil || complaints.Len() > 0 {
		t.Fatalf("%s %q: %v\n%s", program, args, err, &complaints)
	}
	return output
}

// sampleTree makes a tree with every kind of entry, and names that are all UTF-8.
func sampleTree(t *testing.T) string {
	testenv.NeedRoot(t)
	root := testenv.TempDir(t)
	long := strings.Repeat("d", 120) + "/" + strings.Repeat("é", 100)
	for _, name := range []string{"plain", "setuid", "a b\nc\\", "shared/acl", "-rf", "._mine", long} {
		testenv.Write(t, root+"/"+name, "content of "+name)
	}
	testenv.Write(t, root+"/empty", "")
	for _, name := range []string{"sparse", "spärse"} {
		file, err := os.Create(root + "/" + name)
		testenv.Must(t, err)
		_, err = file.WriteAt([]byte("island"), sparseBytes/2)
		testenv.Must(t, err)
		testenv.Must(t, file.Truncate(sparseBytes))
		testenv.Must(t, file.Close())
	}
	for _, err := range []error{
		os.Link(root+"/plain", root+"/shared/twin"), os.Link(root+"/"+long, root+"/long-twin"),
		os.Symlink("/no/such/place", root+"/absolute"), os.Symlink(long, root+"/long-link"),
		os.Lchown(root+"/absolute", 7, 8),
		unix.Mkfifo(root+"/fifo", 0o640), os.Mkdir(root+"/void", 0o700),
		os.Chown(root+"/setuid", 3_000_000, 4_000_000), unix.Chmod(root+"/setuid", 0o6755),
		os.Chown(root, 999, 998), unix.Chmod(root, 0o2750),
		unix.Setxattr(root+"/plain", "user.binary", []byte("\x00\xff\n="), 0),
		unix.Setxattr(root+"/void", "user.note", []byte("text"), 0),
		unix.Setxattr(root+"/shared/acl", archive.AccessACL, []byte(sampleACL), 0),
		unix.Setxattr(root+"/shared", archive.DefaultACL, []byte(sampleACL), 0),
	} {
		testenv.Must(t, err)
	}
	return root
}

// formatDetail says how much of a tree a format keeps.
type formatDetail struct{ nanoseconds, xattrs bool }

var allDetails = formatDetail{true, true}

// listTree describes each entry, without the code under test.
func listTree(t *testing.T, root string, detail formatDetail) map[string]string {
	t.Helper()
	listing, firstNames, buffer := map[string]string{}, map[uint64]string{}, make([]byte, 1<<16)
	testenv.Must(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		testenv.Must(t, err)
		var stat unix.Stat_t
		testenv.Must(t, unix.Lstat(path, &stat))
		name := "." + strings.TrimPrefix(path, root)
		if firstNames[stat.Ino] == "" {
			firstNames[stat.Ino] = name
		}
		link, _ := os.Readlink(path)
		line := fmt.Sprintf("%o %d:%d %d is %q -> %q", stat.Mode, stat.Uid, stat.Gid, stat.Mtim.Sec,
			firstNames[stat.Ino], link)
		if stat.Mode&unix.S_IFMT == unix.S_IFREG {
			content, err := os.ReadFile(path)
			testenv.Must(t, err)
			line += fmt.Sprintf(" %x", sha256.Sum256(content))
		}
		if detail.nanoseconds {
			line += fmt.Sprint(" ", stat.Mtim.Nsec)
		}
		if detail.xattrs {
			n, err := unix.Llistxattr(path, buffer)
			testenv.Must(t, err)
			parts := []string{line}
			for _, xattr := range slices.Sorted(strings.FieldsFuncSeq(string(buffer[:n]),
				func(r rune) bool { return r == 0 })) {
				n, err := unix.Lgetxattr(path, xattr, buffer)
				testenv.Must(t, err)
				parts = append(parts, fmt.Sprintf("%s=%q", xattr, buffer[:n]))
			}
			line = strings.Join(parts, " ")
		}
		listing[name] = line
		return nil
	}))
	return listing
}

func diffListings(want, got map[string]string) (differences string) {
	all := maps.Clone(want)
	maps.Copy(all, got)
	for name := range all {
		if want[name] != got[name] {
			differences += fmt.Sprintf("\n%q\n  want %s\n  got  %s", name, want[name], got[name])
		}
	}
	return differences
}

func wantSameAfterTar(t *testing.T, source, copied string, detail formatDetail) {
	t.Helper()
	if differences := diffListings(listTree(t, source, detail), listTree(t, copied, detail)); differences != "" {
		t.Error(differences)
	}
}

func wantHoles(t *testing.T, path string) {
	t.Helper()
	var stat unix.Stat_t
	testenv.Must(t, unix.Stat(path, &stat))
	if stat.Blocks*512 > sparseBytes/8 {
		t.Errorf("%s takes %d bytes: its holes were filled", path, stat.Blocks*512)
	}
}

// craftTar writes entries as they are given. A file's Linkname is its content.
func craftTar(t *testing.T, headers ...tar.Header) []byte {
	t.Helper()
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	for _, h := range headers {
		content := ""
		if h.Typeflag == 0 {
			h.Typeflag, h.Size, content, h.Linkname = tar.TypeReg, int64(len(h.Linkname)), h.Linkname, ""
		}
		h.Mode |= 0o700
		testenv.Must(t, w.WriteHeader(&h))
		_, err := w.Write([]byte(content))
		testenv.Must(t, err)
	}
	testenv.Must(t, w.Close())
	return packed.Bytes()
}
