package engine

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// target is where a volume is mounted for a pod. Unlike a disk's path, it is a path of this process.
type target struct{ path string }

func newTarget(p string) (target, error) {
	if !path.IsAbs(p) || len(p) >= unix.PathMax || strings.ContainsRune(p, 0) {
		return target{}, volume.ErrInvalid.Errorf("target %.200q is not allowed: use an absolute path", p)
	}
	return target{path: path.Clean(p)}, nil
}

// mounted describes what is mounted at the target, or gives nil if nothing is.
func (t target) mounted() (*linux.Stat, error) {
	found, err := linux.StatPath(t.path)
	if err != nil || !found.MountRoot {
		return nil, linux.IgnoreMissing(err)
	}
	return &found, nil
}

// prepare makes the target, or checks that a mount would hide nothing there. That of a raw device is a file.
func (t target) prepare(block bool) (made bool, err error) {
	if block {
		err = os.NewSyscallError("make "+t.path, unix.Mknod(t.path, unix.S_IFREG|0o600, 0))
	} else {
		err = os.Mkdir(t.path, 0o750)
	}
	if errors.Is(err, fs.ErrNotExist) {
		// Making the parent would mount the volume where only this container sees it, and the pod would write
		// elsewhere.
		return false, volume.ErrRefused.Errorf("the driver cannot see the parent of target %s: "+
			"check that it is installed with the kubelet's directory", t.path)
	}
	if !errors.Is(err, fs.ErrExist) {
		return err == nil, err
	}
	if found, err := linux.StatPath(t.path); err != nil {
		return false, err
	} else if block && found.IsFile() && found.Size == 0 {
		return false, nil
	} else if block || !found.IsDir() {
		return false, volume.ErrRefused.Errorf("something else is at target %s: remove it", t.path)
	}
	entries, err := os.ReadDir(t.path)
	if len(entries) > 0 {
		return false, volume.ErrRefused.Errorf("target %s holds files that a mount would hide: move them away", t.path)
	}
	return false, err
}

// unmount gives the volume's mount point as it was, if that can be told. A pod may have mounted over it, or inside it.
func (t target) unmount() (was *linux.Stat, err error) {
	for {
		// A filesystem that was shut down fails the stat, and still has to be unmounted.
		mounted, err := t.mounted()
		if mounted == nil && !mount.IsCorruptedMnt(err) {
			return was, err
		}
		was, err = mounted, linux.Unmount(t.path)
		if errors.Is(err, unix.EBUSY) {
			if inner, _ := linux.HasMountsBelow(t.path); inner {
				return was, linux.RemoveMountPoint(t.path)
			}
		}
		if err != nil {
			return was, err
		}
	}
}

// remove never erases content: files in an unmounted target are someone's data.
func (t target) remove() error {
	if found, err := linux.StatPath(t.path); err == nil && found.IsFile() && found.Size == 0 {
		return os.Remove(t.path)
	}
	err := unix.Rmdir(t.path)
	if errors.Is(err, unix.ENOTEMPTY) {
		return volume.ErrRefused.Errorf("target %s holds files although nothing is mounted there: move them away",
			t.path)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return &fs.PathError{Op: "remove", Path: t.path, Err: err}
	}
	return nil
}
