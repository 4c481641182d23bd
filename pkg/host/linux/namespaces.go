package linux

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"
)

// MountMatch picks mounts from a mount table.
type MountMatch func(*mountinfo.Info) bool

// MountsOfDevice matches every mount of a device's filesystem.
func MountsOfDevice(device uint64) MountMatch {
	return func(m *mountinfo.Info) bool { return unix.Mkdev(uint32(m.Major), uint32(m.Minor)) == device }
}

// Binds matches the bind mounts of the directory, and of anything in it.
func (d *Dir) Binds() (MountMatch, error) {
	_, home, err := d.mountTable()
	if err != nil {
		return nil, err
	}
	match, _, err := d.bindsFrom(home)
	return match, err
}

// BeyondHost narrows a match to the mounts that the host, whose / the directory is, does not have for itself.
// Those show at their own paths wherever its / is in view. isPods tells which of its mounts are not its own.
func (d *Dir) BeyondHost(match MountMatch, isPods func(point string) bool) (MountMatch, error) {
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
	entries, err := os.ReadDir(proc)
	if err != nil {
		return "", "", err
	}
	seen := map[[2]string]bool{}
	for _, entry := range entries {
		if pid = entry.Name(); strings.Trim(pid, "0123456789") != "" {
			continue
		}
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
