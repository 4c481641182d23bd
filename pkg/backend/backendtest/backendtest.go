// Package backendtest is the one suite that every backend passes, on real filesystems with real mounts.
package backendtest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const mebibyte = 1 << 20

// Subject is a backend to test.
type Subject struct {
	Backend backend.Backend
	// Like has the fields that the engine sets before Prepare: Backend, Size, Block and FSType.
	Like volume.Volume
	// Disk is a folder on a filesystem of the test's own, with room for five such volumes.
	Disk string
}

// Run runs the suite.
func Run(t *testing.T, s Subject) {
	for name, test := range map[string]func(*testing.T, Subject){
		"keeps data across mounts": keepsData,
		"knows its mounts":         knowsItsMounts,
		"read-only refuses writes": readOnly,
		"never makes missing data": missingData,
		"starts empty, as asked":   startsEmpty,
		"measures its own data":    measures,
		"keeps to its size, grows": keepsToItsSize,
		"opens what pods see":      opensContent,
		"make replaces nothing":    makeReplacesNothing,
	} {
		t.Run(name, func(t *testing.T) { test(t, s) })
	}
}

// Volume is one made by a Subject.
type Volume struct {
	backend.Data
	backend backend.Backend
	t       *testing.T
}

// New makes a volume, and removes it when the test ends.
func (s Subject) New(t *testing.T) *Volume {
	t.Helper()
	disk, err := linux.OpenDir(s.Disk, nil)
	testenv.Must(t, err)
	v := s.Like
	v.ID, v.Root = volume.NewID(volume.NewDiskID(), "v"), volume.Root{Mode: 0o2750, UID: new(12), GID: new(34)}
	testenv.Must(t, s.Backend.Prepare(disk, &v))
	made := &Volume{Data: backend.Data{Parent: disk, Name: string(v.ID), Volume: &v}, backend: s.Backend, t: t}
	t.Cleanup(func() {
		defer disk.Close()
		testenv.Must(t, errors.Join(linux.IgnoreMissing(s.Backend.Release(made.Data)), s.Backend.Forget(disk, &v),
			os.RemoveAll(made.Path())))
	})
	testenv.Must(t, s.Backend.Make(t.Context(), made.Data))
	return made
}

// Path is that of the volume's data.
func (v *Volume) Path() string { return v.Parent.Path(v.Name) }

// Mount mounts the volume at a new target until the test ends.
func (v *Volume) Mount(flags volume.MountFlags) string {
	v.t.Helper()
	target := v.newTarget()
	testenv.Must(v.t, v.backend.Mount(v.Data, target, flags))
	v.t.Cleanup(func() { v.Unmount(target) })
	return target
}

func (v *Volume) newTarget() string {
	target := testenv.TempDir(v.t) + "/target"
	if v.Volume.Block {
		testenv.Write(v.t, target, "")
	} else {
		testenv.Must(v.t, os.Mkdir(target, 0o755))
	}
	return target
}

// Unmount undoes Mount, as the engine does.
func (v *Volume) Unmount(target string) {
	v.t.Helper()
	if was := stat(v.t, target); was.MountRoot {
		testenv.Must(v.t, errors.Join(linux.Unmount(target), v.backend.Unmounted(was)))
	}
}

// file is where a test keeps bytes in a mounted volume.
func (v *Volume) file(target string) string {
	if v.Volume.Block {
		return target
	}
	return target + "/file"
}

func (v *Volume) write(target, text string) error {
	file, err := os.OpenFile(v.file(target), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	return errors.Join(err, file.Sync(), file.Close())
}

func (v *Volume) wantText(target, text string) {
	v.t.Helper()
	file, err := os.Open(v.file(target))
	testenv.Must(v.t, err)
	defer file.Close()
	found := make([]byte, len(text))
	if _, err := file.ReadAt(found, 0); err != nil || string(found) != text {
		v.t.Fatalf("read %q (%v), want %q", found, err, text)
	}
}

func stat(t *testing.T, path string) linux.Stat {
	t.Helper()
	found, err := linux.StatPath(path)
	testenv.Must(t, err)
	return found
}

func keepsData(t *testing.T, s Subject) {
	v, neighbour := s.New(t), s.New(t)
	first, second := v.Mount(0), v.Mount(0)
	testenv.Must(t, errors.Join(v.write(first, "mine"), neighbour.write(neighbour.Mount(0), "ours")))
	v.Unmount(first)
	v.wantText(second, "mine")
	v.Unmount(second)
	testenv.Must(t, s.Backend.Release(v.Data))
	v.wantText(v.Mount(0), "mine")
}

func knowsItsMounts(t *testing.T, s Subject) {
	v, neighbour := s.New(t), s.New(t)
	target := v.Mount(0)
	for at, want := range map[string]bool{target: true, neighbour.Mount(0): false, s.Disk: false} {
		if serves, err := s.Backend.Serves(v.Data, stat(t, at)); serves != want || err != nil {
			t.Errorf("Serves(%s) = %t, %v", at, serves, err)
		}
	}
	if users, err := s.Backend.Users(v.Data); len(users) != 1 || users[0] != target {
		t.Errorf("its users are %q, %v", users, err)
	}
	v.Unmount(target)
	if users, err := s.Backend.Users(v.Data); len(users) != 0 || err != nil {
		t.Errorf("its users are still %q, %v", users, err)
	}
	testenv.Eventually(t, func() error { return testenv.NoLoops(t, v.Path()) })
}

func readOnly(t *testing.T, s Subject) {
	v := s.New(t)
	target := v.Mount(0)
	testenv.Must(t, v.write(target, "kept"))
	v.Unmount(target)
	target = v.Mount(volume.ReadOnly)
	if v.write(target, "lost") == nil {
		t.Error("a write went through")
	}
	v.wantText(target, "kept")
}

func missingData(t *testing.T, s Subject) {
	v := s.New(t)
	testenv.Must(t, os.RemoveAll(v.Path()))
	_, measureErr := s.Backend.Measure(v.Data, func(int) error { return nil })
	_, usersErr := s.Backend.Users(v.Data)
	for i, err := range []error{measureErr, usersErr, s.Backend.Mount(v.Data, v.newTarget(), 0)} {
		if !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("call %d: %v", i, err)
		}
	}
	if s.Backend.Grow(v.Data, 2*v.Volume.Size) == nil {
		t.Error("it grew")
	}
	if _, err := os.Lstat(v.Path()); err == nil {
		t.Error("it was made again")
	}
}

func makeReplacesNothing(t *testing.T, s Subject) {
	v := s.New(t)
	target := v.Mount(0)
	testenv.Must(t, v.write(target, "kept"))
	v.Unmount(target)
	if err := s.Backend.Make(t.Context(), v.Data); !errors.Is(err, fs.ErrExist) {
		t.Errorf("got %v", err)
	}
	v.wantText(v.Mount(0), "kept")
}

func startsEmpty(t *testing.T, s Subject) {
	v := s.New(t)
	target := v.Mount(0)
	if v.Volume.Block {
		v.wantText(target, string(make([]byte, mebibyte)))
		return
	}
	testenv.Must(t, testenv.Holds(target))
	var root unix.Stat_t
	testenv.Must(t, unix.Stat(target, &root))
	if got := fmt.Sprintf("%o %d %d", root.Mode&0o7777, root.Uid, root.Gid); got != "2750 12 34" {
		t.Errorf("its root has %s", got)
	}
}

func measures(t *testing.T, s Subject) {
	v, neighbour := s.New(t), s.New(t)
	used := func(v *Volume) int64 {
		use, err := s.Backend.Measure(v.Data, func(int) error { return nil })
		testenv.Must(t, err)
		return use.Bytes
	}
	target := v.Mount(0)
	before, neighbourBefore := used(v), used(neighbour)
	testenv.Must(t, v.write(target, string(make([]byte, 8*mebibyte))))
	want := int64(8 * mebibyte)
	if v.Volume.Block {
		want = 0 // it always counts as full
	}
	if rise := used(v) - before; rise < want || rise > want+mebibyte || used(neighbour) != neighbourBefore {
		t.Errorf("its use rose by %d, and its neighbour's by %d", rise, used(neighbour)-neighbourBefore)
	}
	v.Unmount(target)
	if unmounted := used(v); unmounted < want || unmounted > before+want+mebibyte {
		t.Errorf("unmounted, it uses %d", unmounted)
	}
}

func opensContent(t *testing.T, s Subject) {
	v := s.New(t)
	withFile := func(use func(*os.File) error) {
		testenv.Must(t, s.Backend.Open(v.Data, func(place tree.Place) error {
			file, err := place.Dir.Open(cmp.Or(place.Name, "file"), os.O_RDWR|os.O_CREATE)
			if err != nil {
				return err
			}
			defer file.Close()
			return use(file)
		}))
	}
	withFile(func(file *os.File) error { _, err := file.WriteString("ours"); return err })
	target := v.Mount(0)
	v.wantText(target, "ours")
	testenv.Must(t, v.write(target, "pods"))
	testenv.Must(t, s.Backend.Flush(v.Data))
	found := make([]byte, 4)
	withFile(func(file *os.File) error { _, err := file.Read(found); return err })
	if string(found) != "pods" {
		t.Errorf("read %q while it is mounted", found)
	}
}
