package linux

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

var parentLine = regexp.MustCompile(`(?m)^PPid:\s*([1-9][0-9]*)$`)

// Process is a process's folder in a mount of procfs.
type Process string

// Parent finds the caller's parent in the procfs at proc, which may be that of an outer PID namespace.
func Parent(proc string) (Process, error) {
	status, err := os.ReadFile(filepath.Join(proc, "self", "status"))
	if err != nil {
		return "", err
	}
	parent := parentLine.FindSubmatch(status)
	if parent == nil {
		return "", fmt.Errorf("%s does not show this process's parent", proc)
	}
	return Process(filepath.Join(proc, string(parent[1]))), nil
}

// RootIsShared reports whether the process's / passes mounts and unmounts on to its copies.
func (p Process) RootIsShared() (bool, error) {
	isRoot := func(m *mountinfo.Info) bool { return m.Mountpoint == "/" }
	roots, err := readMounts(filepath.Join(string(p), "mountinfo"), isRoot)
	if err != nil {
		return false, err
	}
	if len(roots) == 0 {
		return false, errors.New("its / is no mount point")
	}
	return strings.Contains(roots[len(roots)-1].Optional, "shared:"), nil
}

// ShareMounts does `mount --make-rshared /` as the process would.
func (p Process) ShareMounts() error {
	namespace, err := os.Open(filepath.Join(string(p), "ns", "mnt"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	// A process in a chroot has another / than its namespace.
	root, err := os.Open(filepath.Join(string(p), "root"))
	if err != nil {
		return err
	}
	defer root.Close()
	return OnScratchThread(func() error { return shareIn(namespace, root) })
}

func shareIn(namespace, root *os.File) error {
	// A thread can enter a mount namespace only once its root and working directory are its own.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("setns", err)
	}
	if err := root.Chdir(); err != nil {
		return err
	}
	return os.NewSyscallError("mount", unix.Mount("", ".", "", unix.MS_REC|unix.MS_SHARED, ""))
}
