package linux

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"
)

// MountPoints lists where the directory, or anything in it, is bind-mounted, other than within itself.
func (d *Dir) MountPoints() ([]string, error) {
	table, err := readMountTable()
	if err != nil {
		return nil, err
	}
	defer table.release()
	bound, source, seenAt, err := d.bindsIn(table)
	if err != nil {
		return nil, err
	}
	near, err := table.rootedNear(source)
	elsewhere := func(m *mountinfo.Info) bool { return bound(m) && !mount.PathWithinBase(m.Mountpoint, seenAt) }
	return mountPoints(near, elsewhere), err
}

// bindsIn is Binds for a caller that has the mount table. It also gives the directory's path from the root of its
// filesystem, by which the table names a bind's source, and where the directory is seen.
func (d *Dir) bindsIn(table *mountTable) (match MountMatch, source, seenAt string, err error) {
	home, err := d.homeIn(table)
	if err != nil {
		return nil, "", "", err
	}
	if seenAt, err = os.Readlink(ProcPath(d.fd)); err != nil {
		return nil, "", "", err
	}
	source = path.Join(home.Root, strings.TrimPrefix(seenAt, home.Mountpoint))
	return func(m *mountinfo.Info) bool {
		return deviceOf(m) == deviceOf(home) && mount.PathWithinBase(m.Root, source)
	}, source, seenAt, nil
}

// MountPoints lists where the device's filesystem is mounted, and where its node is bound.
func (l *Loop) MountPoints() ([]string, error) {
	table, err := mountinfo.GetMounts(nil)
	return mountPoints(table, func(m *mountinfo.Info) bool {
		return deviceOf(m) == l.Device || strings.TrimSuffix(m.Root, "//deleted") == "/"+path.Base(l.Path())
	}), err
}

func mountPoints(table []*mountinfo.Info, match MountMatch) (points []string) {
	for _, m := range table {
		if match(m) {
			points = append(points, m.Mountpoint)
		}
	}
	return points
}

func deviceOf(m *mountinfo.Info) uint64 { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) }

// FilesystemID is the same for all directories of one filesystem. A file's device is not, in btrfs subvolumes.
func (d *Dir) FilesystemID() (uint64, error) {
	home, err := d.home()
	if err != nil {
		return 0, err
	}
	return deviceOf(home), nil
}

// home is the mount that the directory was opened through.
func (d *Dir) home() (*mountinfo.Info, error) {
	table, err := readMountTable()
	if err != nil {
		return nil, err
	}
	defer table.release()
	return d.homeIn(table)
}

func (d *Dir) homeIn(table *mountTable) (*mountinfo.Info, error) {
	self, err := d.Stat("")
	if err != nil {
		return nil, err
	}
	home, err := table.withID(self.MountID)
	if err == nil && home == nil {
		err = fmt.Errorf("the filesystem of %s is no longer mounted", d.path)
	}
	return home, err
}

// MountMatch picks mounts from a mount table.
type MountMatch func(*mountinfo.Info) bool

// MountsOfDevice matches every mount of a device's filesystem.
func MountsOfDevice(device uint64) MountMatch {
	return func(m *mountinfo.Info) bool { return deviceOf(m) == device }
}

// Binds matches the bind mounts of the directory, and of anything in it.
func (d *Dir) Binds() (MountMatch, error) {
	table, err := readMountTable()
	if err != nil {
		return nil, err
	}
	defer table.release()
	match, _, _, err := d.bindsIn(table)
	return match, err
}

// ExceptHostMounts narrows a match so that it leaves out the host's own mounts, which also show in every container that
// has the host's / mounted. d is the host's /. isPods picks out mount points that are a pod's, and so not the host's.
func (d *Dir) ExceptHostMounts(match MountMatch, isPods func(point string) bool) (MountMatch, error) {
	root, err := os.Readlink(ProcPath(d.fd))
	if err != nil {
		return nil, err
	}
	own, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !match(m) || !mount.PathWithinBase(m.Mountpoint, root) || isPods(m.Mountpoint), false
	})
	return func(m *mountinfo.Info) bool {
		return match(m) && !slices.ContainsFunc(own, func(host *mountinfo.Info) bool {
			return m.Root == host.Root && strings.HasSuffix(m.Mountpoint, path.Join("/", host.Mountpoint[len(root):]))
		})
	}, err
}

// FindMount looks for a mount in the namespace of every process of the machine whose / the directory is.
// It gives the id of a process that has one and where, or "".
func (d *Dir) FindMount(match MountMatch) (pid, point string, err error) {
	proc := "/proc"
	if own, err := d.Resolve(proc); err == nil {
		defer own.Close()
		proc = ProcPath(own.fd)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return "", "", err
	}
	pids, err := listProcesses(proc)
	if err != nil {
		return "", "", err
	}
	seen := map[[2]string]bool{}
	for _, pid := range pids {
		// A process is shown only the mounts under its root. One whose links cannot be read is looked at anyway.
		namespace, _ := os.Readlink(path.Join(proc, pid, "ns/mnt"))
		root, _ := os.Readlink(path.Join(proc, pid, "root"))
		view := [2]string{namespace, root}
		if seen[view] {
			continue
		}
		found, err := readMounts(path.Join(proc, pid, "mountinfo"), match)
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ESRCH), errors.Is(err, unix.EINVAL): // it has ended
		case err != nil:
			return "", "", err
		case len(found) > 0:
			return pid, found[0].Mountpoint, nil
		default:
			seen[view] = namespace != "" && root != ""
		}
	}
	return "", "", nil
}

func readMounts(table string, match MountMatch) ([]*mountinfo.Info, error) {
	file, err := os.Open(table)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return mountinfo.GetMountsFromReader(file, func(m *mountinfo.Info) (skip, stop bool) { return !match(m), false })
}
