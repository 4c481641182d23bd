package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const maxCgroupFileBytes = 64 << 20 // enough to list every process that Linux can have

// Cgroup is an open control group, of version 1 or 2.
type Cgroup struct {
	dir *Dir
	v1  bool
}

// OpenCgroup opens a control group by a path as for Resolve.
func (d *Dir) OpenCgroup(absolute string) (*Cgroup, error) {
	dir, err := d.Resolve(absolute)
	if err != nil {
		return nil, err
	}
	var s unix.Statfs_t
	if err := unix.Fstatfs(dir.fd, &s); err != nil ||
		s.Type != unix.CGROUP_SUPER_MAGIC && s.Type != unix.CGROUP2_SUPER_MAGIC {
		dir.Close()
		return nil, fmt.Errorf("%s is no cgroup: %w", absolute, fs.ErrNotExist)
	}
	return &Cgroup{dir: dir, v1: s.Type == unix.CGROUP_SUPER_MAGIC}, nil
}

// CgroupGone reports whether an error says that the control group does not exist, or no longer does.
func CgroupGone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV)
}

// Close releases the descriptor.
func (c *Cgroup) Close() { c.dir.Close() }

// V1 reports whether the group is of version 1.
func (c *Cgroup) V1() bool { return c.v1 }

// Inode tells the group from a later one of the same name.
func (c *Cgroup) Inode() (uint64, error) {
	self, err := c.dir.Stat("")
	return self.Inode, err
}

// Children names the groups directly below.
func (c *Cgroup) Children() (names []string, err error) {
	file, err := c.dir.Open(".", dirFlags)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	entries, err := file.ReadDir(-1)
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// HoldsThisProcess reports whether the caller is directly in the group. The kernel numbers processes as their
// reader sees them, so the answer holds in any PID or cgroup namespace.
func (c *Cgroup) HoldsThisProcess() (bool, error) {
	held, err := c.hasLine("cgroup.procs", strconv.Itoa(os.Getpid()))
	if errors.Is(err, unix.EOPNOTSUPP) { // a group of threads, whose processes an ancestor lists
		return false, nil
	}
	return held, err
}

// EnsureChild opens a group directly below, which it makes if need be.
func (c *Cgroup) EnsureChild(name string) (*Cgroup, error) {
	if err := c.dir.Mkdir(name, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	dir, err := c.dir.Sub(name)
	if err != nil {
		return nil, err
	}
	return &Cgroup{dir: dir, v1: c.v1}, nil
}

// Add moves a process into the group.
func (c *Cgroup) Add(pid int) error { return c.write("cgroup.procs", strconv.Itoa(pid)) }

// SetFrozen asks for the group and all below it to be frozen or thawed. Frozen says when a freeze is complete.
func (c *Cgroup) SetFrozen(frozen bool) error {
	name, values := "cgroup.freeze", map[bool]string{true: "1", false: "0"}
	if c.v1 {
		name, values = "freezer.state", map[bool]string{true: "FROZEN", false: "THAWED"}
	}
	return c.dir.Change("write", name, func() error { return c.write(name, values[frozen]) })
}

func (c *Cgroup) write(name, value string) error {
	file, err := c.dir.Open(name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// FreezeAsked reports whether a freeze is set on this very group.
func (c *Cgroup) FreezeAsked() (bool, error) {
	if c.v1 {
		return c.hasLine("freezer.self_freezing", "1")
	}
	return c.hasLine("cgroup.freeze", "1")
}

// Frozen reports whether every process in and below the group has stopped.
func (c *Cgroup) Frozen() (bool, error) {
	if c.v1 {
		return c.hasLine("freezer.state", "FROZEN")
	}
	return c.hasLine("cgroup.events", "frozen 1")
}

func (c *Cgroup) hasLine(name, line string) (bool, error) {
	text, err := c.dir.ReadFile(name, maxCgroupFileBytes)
	return slices.Contains(strings.Split(string(text), "\n"), line), err
}
