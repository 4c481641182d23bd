//go:build vm

// Package nfs tests the work on trees, and the whole driver, against the guest kernel's NFS server.
package nfs

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

// Users, each with a group whose id is one more.
const (
	alice  = 1000
	bob    = 2000
	nobody = testenv.Nobody
)

// share is a folder of an export, which a test reaches through two clients, and checks on the server's own disk.
type share struct {
	*testing.T
	disk, mount, other string
	export             *share
	squashed, xattrs   bool
}

// folder makes one at the top of the export, as the driver would.
func (s share) folder(t *testing.T) share {
	if s.export != nil {
		s = *s.export
	}
	path, err := os.MkdirTemp(s.mount, "")
	testenv.Must(t, err)
	testenv.Must(t, os.Chmod(path, 0o777))
	name := "/" + filepath.Base(path)
	return share{t, s.disk + name, path, s.other + name, &s, s.squashed, s.xattrs}
}

func (s share) must(errs ...error) {
	s.Helper()
	testenv.Must(s, errors.Join(errs...))
}

func (s share) place(path string) tree.Place {
	s.Helper()
	parent, err := linux.OpenDir(filepath.Dir(path), nil)
	s.must(err)
	defer parent.Close()
	dir, err := tree.OpenSub(parent, filepath.Base(path))
	s.must(err)
	s.Cleanup(dir.Close)
	return tree.Place{Dir: dir}
}

// plant writes, on a local disk, what pods of several users might leave.
func (s share) plant(root string) {
	s.Helper()
	const dir, file = unix.S_IFDIR, unix.S_IFREG
	entries := []struct {
		path      string
		uid, mode uint32
	}{
		{"private", alice, dir | 0o700},
		{"private/secret", alice, file | 0o600},
		{"private/sparse", alice, file | 0o600},
		{"private/bob", bob, dir | 0o2700},
		{"private/bob/setuid", bob, file | 0o6711},
		{"private/bob/fifo", alice, unix.S_IFIFO | 0o600},
		{"private/symlink", bob, unix.S_IFLNK},
		{"sticky", bob, dir | 0o1777},
		{"sticky/alice", alice, file | 0o400},
		{"sticky/root", nobody, file | 0o600},
		{"read-only", alice, dir | 0o555},
		{"read-only/file", bob, file | 0o444},
		{"closed", bob, dir},
		{"closed/closed", alice, dir},
		{"closed/closed/file", alice, file},
	}
	for _, e := range entries {
		switch path := root + "/" + e.path; e.mode & unix.S_IFMT {
		case dir:
			s.must(os.Mkdir(path, 0))
		case file:
			s.must(os.WriteFile(path, []byte(e.path), 0))
		case unix.S_IFLNK:
			s.must(os.Symlink("secret", path))
		default:
			s.must(unix.Mknod(path, e.mode, 0))
		}
	}
	s.must(treetest.Overwrite(root+"/private/sparse", []byte("middle"), 100<<10),
		os.Truncate(root+"/private/sparse", 200<<10),
		os.Link(root+"/closed/closed/file", root+"/read-only/link"),
		os.Link(root+"/private/bob/setuid", root+"/closed/link"))
	for _, e := range entries {
		path, kind := root+"/"+e.path, e.mode&unix.S_IFMT
		s.must(os.Lchown(path, int(e.uid), int(min(e.uid+1, nobody))))
		if s.xattrs && (kind == dir || kind == file) {
			s.must(unix.Setxattr(path, "user.name", []byte(e.path), 0))
		}
		if kind != unix.S_IFLNK {
			s.must(unix.Chmod(path, e.mode&^unix.S_IFMT))
		}
	}
}

// planted is a new folder with all that.
func (s share) planted(t *testing.T) share {
	f := s.folder(t)
	f.plant(f.disk)
	return f
}

// local is a new folder on a local disk, with the owner and the mode of one on the share.
func (s share) local() string {
	path := s.TempDir()
	var like unix.Stat_t
	s.must(unix.Stat(s.disk, &like))
	s.must(os.Chown(path, int(like.Uid), int(like.Gid)), os.Chmod(path, 0o777))
	return path
}

func (s share) wantHolds(path string, want []string) {
	s.Helper()
	if got := treetest.Inventory(s, path); !slices.Equal(got, want) {
		s.Fatalf("it lacks\n%s\nand has instead\n%s", without(want, got), without(got, want))
	}
}

func without(lines, others []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool {
		return slices.Contains(others, line)
	}), "\n")
}

func (s share) wantError(err error, words ...string) {
	s.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			s.Fatalf("got %v, want an error with %q", err, word)
		}
	}
}

// as acts as a pod of a user would.
func as(uid uint32, do func() error) error { return linux.As(uid, uid+1, do) }

func noReserve(int64, bool) error { return nil }
