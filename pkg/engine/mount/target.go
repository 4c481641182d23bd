// Package mount is a pod's side of a mount: its target, and the group and SELinux label that let it use the files.
//
// Lock order: a volume's task lock, then Labeler.mu.
package mount

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
	mountutils "k8s.io/mount-utils"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// kubeletNote is the file beside a target from which the kubelet learns what to unpublish.
const kubeletNote = "vol_data.json"

// Target is where a volume is mounted for a pod. Unlike a disk's path, it is a path of this process.
type Target struct{ Path string }

// NewTarget checks and cleans a path.
func NewTarget(p string) (Target, error) {
	if !path.IsAbs(p) || len(p) >= unix.PathMax || strings.ContainsRune(p, 0) {
		return Target{}, volume.ErrInvalid.Errorf("target %.200q is not allowed: use an absolute path", p)
	}
	return Target{Path: path.Clean(p)}, nil
}

// Mounted describes what is mounted at the target, or gives nil if nothing is.
func (t Target) Mounted() (*linux.Stat, error) {
	found, err := linux.StatPath(t.Path)
	if err != nil || !found.MountRoot {
		return nil, linux.IgnoreMissing(err)
	}
	return &found, nil
}

// Prepare makes the target, or checks that a mount would hide nothing there. That of a raw device is a file.
func (t Target) Prepare(block bool) (made bool, err error) {
	if block {
		err = os.NewSyscallError("make "+t.Path, unix.Mknod(t.Path, unix.S_IFREG|0o600, 0))
	} else {
		err = os.Mkdir(t.Path, 0o750)
	}
	if errors.Is(err, fs.ErrNotExist) {
		// Under a parent that we made, only this container would see the mount, and the pod would write elsewhere.
		return false, volume.ErrRefused.Errorf("the driver cannot see the parent of target %s: "+
			"check that it is installed with the kubelet's directory", t.Path)
	}
	if !errors.Is(err, fs.ErrExist) {
		return err == nil, err
	}
	if found, err := linux.StatPath(t.Path); err != nil {
		return false, err
	} else if block && found.IsFile() && found.Size == 0 {
		return false, nil
	} else if block || !found.IsDir() {
		return false, volume.ErrRefused.Errorf("something else is at target %s: remove it", t.Path)
	}
	entries, err := os.ReadDir(t.Path)
	if len(entries) > 0 {
		return false, volume.ErrRefused.Errorf("target %s holds files that a mount would hide: move them away", t.Path)
	}
	return false, err
}

// Unmount gives the volume's mount point as it was, if that can be told. A pod may have mounted over it, or inside it.
func (t Target) Unmount() (was *linux.Stat, err error) {
	for {
		// A filesystem that was shut down fails the stat, and still has to be unmounted.
		mounted, err := t.Mounted()
		if mounted == nil && !mountutils.IsCorruptedMnt(err) {
			return was, err
		}
		was, err = mounted, linux.Unmount(t.Path)
		if errors.Is(err, unix.EBUSY) {
			if inner, _ := linux.HasMountsBelow(t.Path); inner {
				return was, linux.RemoveMountPoint(t.Path)
			}
		}
		if err != nil {
			return was, err
		}
	}
}

// Remove never erases content: files in an unmounted target are someone's data.
func (t Target) Remove() error {
	if found, err := linux.StatPath(t.Path); err == nil && found.IsFile() && found.Size == 0 {
		return os.Remove(t.Path)
	}
	err := unix.Rmdir(t.Path)
	if errors.Is(err, unix.ENOTEMPTY) {
		return volume.ErrRefused.Errorf("target %s holds files although nothing is mounted there: move them away",
			t.Path)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return &fs.PathError{Op: "remove", Path: t.Path, Err: err}
	}
	return nil
}

// RetryIfLeftOver makes a failure one to retry, if the kubelet's target is left from before a reboot.
// After a final error a kubelet such as 1.34 deletes its note, still counts the volume as mounted,
// and so can never let the pod go.
func RetryIfLeftOver(targetPath string, err error) error {
	if err == nil || errors.Is(err, volume.ErrBusy) {
		return err
	}
	for _, left := range []string{targetPath, path.Join(path.Dir(targetPath), kubeletNote)} {
		if _, missing := os.Lstat(left); missing != nil {
			return err
		}
	}
	return volume.ErrOffline.Errorf("%w", err)
}
