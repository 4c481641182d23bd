package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A search of every process's mounts is repeated no sooner than this.
const searchEvery = 500 * time.Millisecond

// stopped reports whether a fenced volume has no writer left, and can get none.
func (d *departure) stopped(ctx context.Context) (bool, error) {
	if users, err := d.users(); err != nil || len(users) > 0 {
		return false, err
	}
	// A pod from before an adoption gets past the fence: its next container mounts the directory without the driver.
	if d.v.Adopted && d.watcher.PodsStopped != nil && !d.watcher.PodsStopped() {
		return false, nil
	}
	if time.Since(d.searched) < searchEvery {
		return false, nil
	}
	holder, err := d.holder(ctx)
	if d.searched = time.Now(); d.watcher.Holder != nil {
		d.watcher.Holder(holder)
	}
	return holder == "" && err == nil, err
}

// holder describes a user that the driver's own mounts do not show, such as a container that has outlived its pod.
func (o opened) holder(ctx context.Context) (string, error) {
	if o.v.Block {
		return o.deviceHolder(ctx)
	}
	match, err := o.mounts()
	if err != nil {
		return "", err
	}
	pid, point, err := o.s.engine.host.FindMount(match)
	if pid != "" {
		return fmt.Sprintf("process %s has it mounted at %q", pid, point), nil
	}
	if err != nil || o.v.Backend == volume.Image {
		return "", err
	}
	// The host's processes, and pods with a hostPath above the directory, need no mount of it.
	pid, file, err := o.from.Dir.FindWriter()
	if pid == "" {
		return "", err
	}
	return fmt.Sprintf("process %s has %q open for writing", pid, file), nil
}

func (o opened) mounts() (linux.MountMatch, error) {
	if o.v.Backend == volume.Image {
		root, err := o.from.Dir.Stat("")
		return linux.MountsOfDevice(root.Device), err
	}
	binds, err := o.from.Dir.Binds()
	if err != nil || !o.v.OwnFilesystem {
		return binds, err
	}
	return o.s.engine.host.BeyondHost(binds, pause.IsPodMount)
}

// deviceHolder detaches a raw device, which the kernel does only once nothing has it open.
func (o opened) deviceHolder(ctx context.Context) (string, error) {
	release, err := o.exclusively(ctx)
	if err != nil {
		return "", err
	}
	defer release()
	if err = o.backend.Release(o.data); errors.Is(err, volume.ErrRefused) {
		return err.Error(), nil
	}
	return "", err
}
