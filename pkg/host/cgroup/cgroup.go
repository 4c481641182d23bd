// Package cgroup finds, freezes, marks, kills and joins control groups of version 1 and 2, by their paths on the host.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	mountPoint   = "/sys/fs/cgroup"
	maxFileBytes = 64 << 20 // enough to list every process that Linux can have
)

// Group is an open control group, of version 1 or 2.
type Group struct {
	dir *linux.Dir
	v1  bool
}

// Open opens a control group by its path on the host, whose / is given.
func Open(host *linux.Dir, absolute string) (*Group, error) {
	dir, err := host.Resolve(absolute)
	if err != nil {
		return nil, err
	}
	magic, err := dir.FilesystemMagic()
	if err != nil || magic != unix.CGROUP_SUPER_MAGIC && magic != unix.CGROUP2_SUPER_MAGIC {
		dir.Close()
		return nil, fmt.Errorf("%s is no cgroup: %w", absolute, fs.ErrNotExist)
	}
	return &Group{dir: dir, v1: magic == unix.CGROUP_SUPER_MAGIC}, nil
}

// IsGone reports whether an error says that the control group does not exist, or no longer does.
func IsGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) }

// IgnoreGone drops the error of a group that was removed, which it can be only once its processes have ended.
func IgnoreGone(err error) error {
	if IsGone(err) {
		return nil
	}
	return err
}

// Close releases the descriptor.
func (g *Group) Close() { g.dir.Close() }

// V1 reports whether the group is of version 1.
func (g *Group) V1() bool { return g.v1 }

// Inode tells the group from a later one of the same name.
func (g *Group) Inode() (uint64, error) {
	self, err := g.dir.Stat("")
	return self.Inode, err
}

func (g *Group) children() (names []string, err error) {
	file, err := g.dir.Open(".", unix.O_RDONLY|unix.O_DIRECTORY)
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

// SetFrozen asks for the group and all below it to be frozen or thawed. Frozen says when a freeze is complete.
func (g *Group) SetFrozen(frozen bool) error {
	name, values := "cgroup.freeze", map[bool]string{true: "1", false: "0"}
	if g.v1 {
		name, values = "freezer.state", map[bool]string{true: "FROZEN", false: "THAWED"}
	}
	return g.dir.Change("write", name, func() error { return g.write(name, values[frozen]) })
}

func (g *Group) write(name, value string) error {
	file, err := g.dir.Open(name, unix.O_WRONLY)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// FreezeRequested reports whether a freeze is set on this very group.
func (g *Group) FreezeRequested() (bool, error) {
	if g.v1 {
		return g.hasLine("freezer.self_freezing", "1")
	}
	return g.hasLine("cgroup.freeze", "1")
}

// Frozen reports whether every process in and below the group has stopped.
func (g *Group) Frozen() (bool, error) {
	if g.v1 {
		return g.hasLine("freezer.state", "FROZEN")
	}
	return g.hasLine("cgroup.events", "frozen 1")
}

func (g *Group) hasLine(name, line string) (bool, error) {
	text, err := g.dir.ReadFile(name, maxFileBytes)
	return slices.Contains(strings.Split(string(text), "\n"), line), err
}
