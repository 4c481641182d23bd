package mount

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const podUsersTimeout = 10 * time.Second

// ImageUser stands for the user of a container that leaves that to its image.
const ImageUser = -1

// FSGroup is the group through which a pod asks to use a volume.
type FSGroup struct {
	GID                   uint32
	PodNamespace, PodName string
}

// PodCluster is what the cluster can say of a pod.
type PodCluster interface {
	// PodUsers gives the user of each of a pod's containers and sidecars that mounts a claim.
	PodUsers(ctx context.Context, namespace, name string) ([]int64, error)
}

// Apply follows a mount, under the volume's lock. The kubelet would open every file to the group at each mount,
// which a database with private folders does not survive. This hands the volume over once, when its group changes.
// The cluster may be nil.
func (group FSGroup) Apply(ctx context.Context, id volume.ID, target string, cluster PodCluster) error {
	root, err := linux.OpenDir(target, nil)
	if err == nil {
		defer root.Close()
		err = group.regroup(ctx, id, root, cluster)
	}
	if err != nil {
		// After a final error the kubelet would take the volume for unmounted.
		return volume.ErrOffline.Errorf("cannot give volume %s to fsGroup %d yet: %s", id, group.GID, err.Error())
	}
	return nil
}

func (group FSGroup) regroup(ctx context.Context, id volume.ID, root *linux.Dir, cluster PodCluster) error {
	var top unix.Stat_t
	if err := unix.Fstat(root.Fd(), &top); err != nil {
		return err
	}
	if top.Mode&unix.S_ISGID != 0 && top.Gid == group.GID {
		return nil
	}
	empty, err := holdsNothing(root)
	if err != nil {
		return err
	}
	mode := top.Mode | tree.GroupDirectoryBits
	if !empty {
		if top.Gid == group.GID && (top.Uid != 0 || top.Mode&0o077 == 0) { // its owner has set the mode since
			return nil
		}
		users, err := group.users(ctx, cluster)
		if err != nil {
			return err
		}
		refused, err := tree.Regroup(ctx, root, group.GID, users.keepsMode)
		if err != nil {
			return err
		}
		klog.InfoS("Gave a volume's files to an fsGroup", "volume", id, "gid", group.GID, "refused", refused)
		if top.Uid != 0 && users.keepsMode(&top) {
			mode = top.Mode
		}
	}
	// The top directory goes last, so that a walk which was cut short is begun again.
	if err := root.SetOwnerAndMode(-1, int(group.GID), mode&^unix.S_IFMT); err != nil {
		klog.ErrorS(err, "Cannot give a volume to its pod's fsGroup", "volume", id) // the pod may not need it
	}
	return nil
}

func holdsNothing(root *linux.Dir) (bool, error) {
	dir, err := root.Open(".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	if _, err = dir.Readdirnames(1); errors.Is(err, io.EOF) {
		return true, nil
	}
	return false, err
}

func (group FSGroup) users(ctx context.Context, cluster PodCluster) (users podUsers, err error) {
	if cluster != nil && group.PodName != "" {
		ctx, cancel := context.WithTimeout(ctx, podUsersTimeout)
		defer cancel()
		users, err = cluster.PodUsers(ctx, group.PodNamespace, group.PodName)
	}
	if len(users) == 0 {
		users = podUsers{ImageUser}
	}
	return users, err
}

type podUsers []int64

// keepsMode is true for a file that the pod can use as it is. Where the image chooses the user, a file that is closed
// to others is taken for that user's own.
func (users podUsers) keepsMode(file *unix.Stat_t) bool {
	onlyRoot := !slices.ContainsFunc(users, func(uid int64) bool { return uid != 0 })
	owned := file.Uid != 0 && slices.Contains(users, int64(file.Uid))
	return onlyRoot || owned || slices.Contains(users, ImageUser) && file.Mode&0o007 == 0
}
