package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// A pod's cgroup is three levels below the kubelet's cgroup root, which is itself seldom more than two deep.
	maxSearchDepth = 10
	maxSearched    = 50_000
)

// ErrNoFreezer says that no hierarchy can freeze.
var ErrNoFreezer = errors.New("the node has no cgroup freezer under " + mountPoint)

// FreezerRoot gives the path of the hierarchy that can freeze.
func FreezerRoot(host *linux.Dir) (string, error) {
	// These are of version 1, of version 2, and of version 2 beside a version 1 that has no freezer.
	for i, root := range []string{mountPoint + "/freezer", mountPoint, mountPoint + "/unified"} {
		group, err := Open(host, root)
		if IsGone(err) {
			continue
		}
		if err != nil {
			return "", err
		}
		group.Close()
		if group.v1 == (i == 0) {
			return root, nil
		}
	}
	return "", ErrNoFreezer
}

// Walk visits root and the groups below it. It opens each by its path, since kind binds some over themselves.
func Walk(host *linux.Dir, root string, visit func(name string, group *Group) (descend bool, err error)) error {
	children := func(name string) ([]string, error) {
		group, err := Open(host, name)
		if err != nil {
			return nil, err
		}
		defer group.Close()
		if descend, err := visit(name, group); err != nil || !descend {
			return nil, err
		}
		return group.children()
	}
	level, seen := []string{root}, 0
	for range maxSearchDepth + 1 {
		var next []string
		for _, name := range level {
			names, err := children(name)
			if IgnoreGone(err) != nil {
				return err
			}
			seen += len(names)
			if seen > maxSearched {
				return fmt.Errorf("%s holds more than %d cgroups", root, maxSearched)
			}
			for _, child := range names {
				next = append(next, path.Join(name, child))
			}
		}
		level = next
	}
	return nil
}

// ContainsSelf reports whether the calling process is in or below a group. The kernel numbers processes as their
// reader sees them, so the answer is right in any PID or cgroup namespace.
func ContainsSelf(host *linux.Dir, root string) (found bool, err error) {
	err = Walk(host, root, func(_ string, group *Group) (bool, error) {
		here, err := group.hasLine("cgroup.procs", strconv.Itoa(os.Getpid()))
		if errors.Is(err, unix.EOPNOTSUPP) { // a group of threads, whose processes an ancestor lists
			return !found, nil
		}
		found = found || here
		return !found, err
	})
	return found, err
}

// MoveToRoot moves a process to the root of every hierarchy, since runtimes and the kubelet differ in which they kill
// by. Where a root takes no process, it goes into a group named leaf below that.
func MoveToRoot(host *linux.Dir, pid int, leaf string) error {
	return linux.OnScratchThread(func() error {
		// Docker gives even a privileged container a cgroup namespace, out of which the kernel lets it move no process.
		if namespace, err := os.Open("/proc/1/ns/cgroup"); err == nil {
			_ = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWCGROUP) // if this was needed, the move fails
			_ = namespace.Close()
		}
		if err := move(host, mountPoint, pid, leaf); !IsGone(err) {
			return err
		}
		root, err := host.Resolve(mountPoint)
		if err != nil {
			return err
		}
		defer root.Close()
		hierarchies, err := root.Names()
		for _, name := range hierarchies {
			err = errors.Join(err, IgnoreGone(move(host, path.Join(mountPoint, name), pid, leaf)))
		}
		return err
	})
}

func move(host *linux.Dir, root string, pid int, leaf string) error {
	group, err := Open(host, root)
	if err != nil {
		return err
	}
	defer group.Close()
	if err := group.write("cgroup.procs", strconv.Itoa(pid)); !errors.Is(err, unix.EBUSY) {
		return err
	}
	// On a node that is itself a container, as in kind, version 2 allows processes only in a leaf.
	if err := group.dir.Mkdir(leaf, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return group.write(leaf+"/cgroup.procs", strconv.Itoa(pid))
}
