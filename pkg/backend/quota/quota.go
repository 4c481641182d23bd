// Package quota keeps a volume as a directory under an XFS or ext4 project quota.
// The project's id is the one in the volume's record, never the one on the directory, which its owner can change.
package quota

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/dir"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// Lower ids are left to administrators, the kubelet and container runtimes.
	firstProject = 1 << 24
	projectCount = 1<<31 - firstProject
	// Empty files take no blocks, so without a limit of inodes one volume could use up those of the disk.
	bytesPerInode = 4096
	minInodes     = 1024
	// maxRounding is the largest block of any filesystem, in inodes of a limit.
	maxRounding = 64 << 10 / bytesPerInode

	noQuotas    = "its disk is mounted without project quotas. Unmount the disk, and mount it with the option prjquota"
	leftProject = "its directory has left its project. Stop all of its pods, and the next mount puts it back"
)

// Counting keeps this process's ids apart, and the random start keeps them from another node's on the filesystem.
var (
	projectStart = rand.Uint32N(projectCount)
	projectsSeen atomic.Uint32
)

// Backend implements backend.Backend and backend.ProjectQuotas.
type Backend struct{ dir.Backend }

var _ backend.ProjectQuotas = Backend{}

func (Backend) Traits() backend.Traits { return backend.Traits{Name: volume.Quota} }

// Accepts takes only a class that asks for a quota, since the owner of a file can take it out of one.
func (b Backend) Accepts(disk *linux.Dir, class volume.Class) (bool, error) {
	required := class.Backend == volume.Quota
	wanted := required || (class.Backend == "" && class.PreferQuota)
	accepted := wanted && b.Works(disk) && (class.FSType == "" || class.FSType == disk.FilesystemType())
	if required && !accepted {
		return false, errors.New("has no project quotas for this class (mount it with prjquota, " +
			"or remove the class's backend)")
	}
	return accepted, nil
}

func (Backend) Works(disk *linux.Dir) bool {
	// A directory cannot be renamed into a folder that belongs to another project.
	project, err := disk.Project()
	return err == nil && project == 0 && disk.EnforcesProjectQuotas()
}

func (Backend) Limits(*volume.Volume) backend.Limits { return backend.Limits{MinSize: 1 << 20} }

// Prepare picks a project that has neither a file nor a limit.
func (Backend) Prepare(disk *linux.Dir, v *volume.Volume) error {
	for {
		v.Project = firstProject + (projectStart+projectsSeen.Add(1))%projectCount
		if found, err := disk.Quota(v.Project); err != nil || found == (linux.Quota{}) {
			return err
		}
	}
}

func (Backend) Make(_ context.Context, data backend.Data) error {
	if err := data.Parent.Mkdir(data.Name, 0o700); err != nil {
		return err
	}
	v := data.Volume
	return data.WithDir(func(root *linux.Dir) error {
		if err := root.SetProject(v.Project); err != nil {
			return err
		}
		if found, err := root.Quota(v.Project); err != nil {
			return err
		} else if found.Inodes != 1 {
			return fmt.Errorf("another process took project %d at the same moment: try again", v.Project)
		}
		if err := limit(root, v.Project, v.Size); err != nil {
			return err
		}
		return backend.InitRoot(root, v.Root)
	})
}

func (Backend) Forget(disk *linux.Dir, v *volume.Volume) error {
	if v.Project == 0 || !disk.EnforcesProjectQuotas() {
		return nil
	}
	return disk.SetQuota(v.Project, 0, 0)
}

// Mount never serves a volume without its limit. It sets that anew, since a repair of the filesystem can drop it.
func (b Backend) Mount(data backend.Data, target string, flags volume.MountFlags) error {
	err := b.Grow(data, data.Volume.Size)
	if errors.Is(err, volume.ErrRefused) {
		if err = rejoin(data); err == nil {
			err = b.Grow(data, data.Volume.Size)
		}
	}
	if err != nil && !errors.Is(err, unix.EROFS) { // a read-only disk needs no limit
		return err
	}
	return b.Backend.Mount(data, target, flags)
}

// rejoin puts a volume back in its project if its top directory has left that, as in a disk that was copied file by
// file. A rename between projects fails, so it leaves a volume in use alone.
func rejoin(data backend.Data) error {
	return data.WithDir(func(root *linux.Dir) error {
		v := data.Volume
		if !root.EnforcesProjectQuotas() || v.Project == 0 {
			return nil // Grow says so
		}
		if project, err := root.Project(); err != nil || project == v.Project {
			return err
		}
		if users, err := root.MountPoints(); err != nil || len(users) > 0 {
			return err
		}
		klog.InfoS("Putting a volume back in its project", "volume", v.ID, "project", v.Project)
		return tree.SetProject(root, v.Project)
	})
}

func (b Backend) Measure(data backend.Data, pace func(entries int) error) (use backend.Use, err error) {
	if !data.Parent.EnforcesProjectQuotas() {
		use, err = b.Backend.Measure(data, pace)
		use.Unreserved = noQuotas
		return use, err
	}
	err = data.WithDir(func(root *linux.Dir) error {
		found, err := root.Quota(data.Volume.Project)
		use = backend.Use{Size: tree.Size{Bytes: found.Bytes, Inodes: found.Inodes}, Taken: found.Bytes}
		if project, err := root.Project(); err == nil && project != data.Volume.Project {
			use.Unreserved = leftProject
		}
		return err
	})
	return use, err
}

func (Backend) Grow(data backend.Data, size int64) error {
	return data.WithDir(func(root *linux.Dir) error {
		v := data.Volume
		if !root.EnforcesProjectQuotas() {
			return volume.ErrRefused.Errorf("volume %s cannot be held to its size: %s", v.ID, noQuotas)
		}
		if project, err := root.Project(); err != nil {
			return err
		} else if project != v.Project || project == 0 {
			return volume.ErrRefused.Errorf("volume %s cannot be held to its size: %s", v.ID, leftProject)
		}
		return limit(root, v.Project, size)
	})
}

func limit(root *linux.Dir, project uint32, size int64) error {
	return root.SetQuota(project, size, maxInodes(size))
}

func maxInodes(size int64) int64 { return max(size/bytesPerInode, minInodes) }

func (Backend) SoftProject() uint32 { return firstProject - 1 }

func (b Backend) JoinSoft(data backend.Data) error {
	// The journal keeps changes in order, so the sync that puts the volume in place covers this one.
	return data.WithDir(func(root *linux.Dir) error { return root.SetProject(b.SoftProject()) })
}

func (Backend) Debts(disk *linux.Dir) (map[uint32]int64, error) {
	debts := map[uint32]int64{}
	err := disk.EachQuota(firstProject, func(project uint32, q linux.Quota) {
		// Other programs' limits promise no room. Ours are known by their ratio, up to the rounding to blocks.
		off := maxInodes(q.MaxBytes) - q.MaxInodes
		if q.Inodes > 0 && q.MaxBytes > 0 && off >= 0 && off <= maxRounding {
			debts[project] = max(q.MaxBytes-q.Bytes, 0)
		}
	})
	return debts, err
}
