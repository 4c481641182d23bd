package linux

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"
)

// ProcPath is a path that leads to whatever the descriptor refers to.
func ProcPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// MountPoints lists where the directory, or anything in it, is bind-mounted, other than within itself.
func (d *Dir) MountPoints() ([]string, error) {
	table, home, err := d.mountTable()
	if err != nil {
		return nil, err
	}
	bound, seenAt, err := d.bindsFrom(home)
	if err != nil {
		return nil, err
	}
	var points []string
	for _, m := range table {
		if bound(m) && !mount.PathWithinBase(m.Mountpoint, seenAt) {
			points = append(points, m.Mountpoint)
		}
	}
	return points, nil
}

// bindsFrom is Binds for a caller that has the directory's own mount. It also gives where the directory is seen.
func (d *Dir) bindsFrom(home *mountinfo.Info) (match MountMatch, seenAt string, err error) {
	if seenAt, err = os.Readlink(ProcPath(d.fd)); err != nil {
		return nil, "", err
	}
	// The table names a bind's source by its path from the root of its filesystem.
	source := path.Join(home.Root, strings.TrimPrefix(seenAt, home.Mountpoint))
	return func(m *mountinfo.Info) bool {
		return m.Major == home.Major && m.Minor == home.Minor && mount.PathWithinBase(m.Root, source)
	}, seenAt, nil
}

// MountPoints lists where the device's filesystem is mounted, and where its node is bound.
func (l *Loop) MountPoints() ([]string, error) {
	table, err := mountinfo.GetMounts(nil)
	var points []string
	for _, m := range table {
		bound := strings.TrimSuffix(m.Root, "//deleted") == "/"+path.Base(l.Path())
		if bound || unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == l.Device {
			points = append(points, m.Mountpoint)
		}
	}
	return points, err
}

// FilesystemID is the same for all directories of one filesystem. A file's device is not, in btrfs subvolumes.
func (d *Dir) FilesystemID() (uint64, error) {
	_, home, err := d.mountTable()
	if err != nil {
		return 0, err
	}
	return unix.Mkdev(uint32(home.Major), uint32(home.Minor)), nil
}

// mountTable reads the mount table, and finds in it the mount that the directory was opened through.
func (d *Dir) mountTable() (table []*mountinfo.Info, home *mountinfo.Info, err error) {
	self, err := d.Stat("")
	if err != nil {
		return nil, nil, err
	}
	if table, err = mountinfo.GetMounts(nil); err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(table, func(m *mountinfo.Info) bool { return uint64(m.ID) == self.MountID })
	if i < 0 {
		return nil, nil, fmt.Errorf("the filesystem of %s is no longer mounted", d.path)
	}
	return table, table[i], nil
}
