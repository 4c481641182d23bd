package testenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// Filesystem is a real filesystem on a loop device of the test's own, which it may fill or unmount.
type Filesystem struct {
	Path string

	t       testing.TB
	image   string
	options string
}

// NewFilesystem makes and mounts a filesystem. Ext4 keeps no blocks for root.
func NewFilesystem(t testing.TB, fstype string, bytes int64, mountOptions ...string) *Filesystem {
	t.Helper()
	NeedRoot(t)
	return newFilesystem(t, TempDir(t), fstype, bytes, mountOptions)
}

// NewFilesystemInMemory is NewFilesystem with its image on a tmpfs, so that its syncs wait for no disk.
func NewFilesystemInMemory(t testing.TB, fstype string, bytes int64) *Filesystem {
	t.Helper()
	NeedRoot(t)
	dir := TempDir(t)
	Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("mode=0700,size=", bytes)))
	return newFilesystem(t, dir, fstype, bytes, nil)
}

// NewImageOnIt is NewFilesystem with its image on this one, which can then fail under it.
func (f *Filesystem) NewImageOnIt(fstype string, bytes int64) *Filesystem {
	f.t.Helper()
	dir := TempDir(f.t)
	Must(f.t, os.Symlink(f.Path+"/image", dir+"/image"))
	return newFilesystem(f.t, dir, fstype, bytes, nil)
}

func newFilesystem(t testing.TB, dir, fstype string, bytes int64, mountOptions []string) *Filesystem {
	t.Helper()
	NeedProgram(t, "mkfs."+fstype)
	f := &Filesystem{
		Path: filepath.Join(dir, "mnt"), image: filepath.Join(dir, "image"),
		t: t, options: strings.Join(append(mountOptions, "loop"), ","),
	}
	Must(t, os.Mkdir(f.Path, 0o755))
	Must(t, os.WriteFile(f.image, nil, 0o600))
	Must(t, os.Truncate(f.image, bytes))
	args := []string{"-q", f.image}
	if fstype == "ext4" {
		args = append(args, "-m0", "-b4096", "-I256")
		if slices.Contains(mountOptions, "prjquota") {
			args = append(args, "-O", "quota,project")
		}
	}
	Run(t, "mkfs."+fstype, args...)
	f.Mount()
	return f
}

// Mount mounts the filesystem again after Unmount.
func (f *Filesystem) Mount() {
	f.t.Helper()
	Run(f.t, "mount", "-o", f.options, f.image, f.Path)
}

// Unmount takes the filesystem away even if it is in use, and returns at once.
func (f *Filesystem) Unmount() {
	f.t.Helper()
	Must(f.t, unix.Unmount(f.Path, unix.MNT_DETACH))
}

// Fill writes files into dir until not a byte more fits. It refuses any filesystem that is not on a loop device.
func Fill(t testing.TB, dir string) (written int64) {
	t.Helper()
	if source := Run(t, "findmnt", "-n", "-o", "SOURCE", "-T", dir); !strings.HasPrefix(source, "/dev/loop") {
		t.Fatalf("%s is not on a loop device, so it is not the test's to fill", dir)
	}
	done := make(chan error)
	go func() {
		// ext4 does not hold CAP_SYS_RESOURCE to a quota, and pods lack it. The thread ends with this goroutine.
		runtime.LockOSThread()
		header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		err := unix.Capget(&header, &sets[0])
		sets[0].Effective &^= 1 << unix.CAP_SYS_RESOURCE
		if err = errors.Join(err, unix.Capset(&header, &sets[0])); err == nil {
			written, err = fill(dir)
		}
		done <- err
	}()
	Must(t, <-done)
	return written
}

func fill(dir string) (written int64, err error) {
	for _, chunk := range []int{1 << 20, 4096} {
		var file *os.File
		file, err = os.CreateTemp(dir, "fill")
		for block := make([]byte, chunk); err == nil; {
			var n int
			n, err = file.Write(block)
			written += int64(n)
		}
		if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
			return written, err
		}
		if file != nil {
			if err := errors.Join(file.Sync(), file.Close()); err != nil {
				return written, err
			}
		}
	}
	return written, nil
}
