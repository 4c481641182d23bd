package pause

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	maxSyncs = 3
	// A freeze of XFS waits for its metadata, and cannot be killed. On a failed disk it would keep the driver from
	// ever stopping.
	xfsRetrySeconds, retryForEver = 5, -1
)

// Filesystem is as Pods, but freezes root's filesystem, which must be an ext4 or XFS on a loop device. Its image is
// clean while work runs. The kernel cannot cut a freeze short: one that outlasts the limit is undone at once.
// mountPoints are only noted, for a person who has to thaw by hand.
func (p *Pauser) Filesystem(
	ctx context.Context, root *linux.Dir, mountPoints []string, limit time.Duration, work func(context.Context) error,
) (time.Duration, error) {
	loop, err := root.LoopBehind()
	if err != nil {
		return 0, cannotHold(err)
	}
	defer loop.Close()
	if loop == nil || root.FilesystemType() == "" {
		return 0, cannotHold(fmt.Errorf("%s is no ext4 or XFS on a loop device", root.Path("")))
	}
	h := &filesystemHold{root: root, loop: loop, noted: &filesystemNote{
		Loop: loop.Number, ImageDevice: loop.Backing().Device, ImageInode: loop.Backing().Inode,
		Type: root.FilesystemType(), MountPoints: mountPoints,
	}}
	return p.run(ctx, limit, func() (hold, error) { return h, h.prepare(ctx, limit) }, work)
}

func (h *filesystemHold) prepare(ctx context.Context, limit time.Duration) error {
	if err := flush(ctx, h.root, limit/10); err != nil || h.root.FilesystemType() != "xfs" {
		return err
	}
	h.limitsRetries = true
	return h.loop.LimitXFSRetries(xfsRetrySeconds)
}

// flush writes out beforehand what the freeze would have to, until little is left.
func flush(ctx context.Context, root *linux.Dir, quick time.Duration) error {
	for range maxSyncs {
		start := time.Now()
		if err := root.SyncFilesystem(); err != nil || time.Since(start) < quick || ctx.Err() != nil {
			return err
		}
	}
	return nil
}

type filesystemHold struct {
	root          *linux.Dir
	loop          *linux.Loop
	limitsRetries bool
	// noted is nil once it is known that the filesystem was not frozen by this hold.
	noted *filesystemNote
}

type filesystemNote struct {
	Loop        int      `json:"loop"`
	ImageDevice uint64   `json:"imageDevice"`
	ImageInode  uint64   `json:"imageInode"`
	Type        string   `json:"type"`
	MountPoints []string `json:"mountPoints,omitempty"`
}

func (h *filesystemHold) note() note { return note{Filesystem: h.noted} }

func (h *filesystemHold) freeze(ctx context.Context) error {
	err := ctx.Err()
	if err == nil {
		err = h.root.FreezeFilesystem()
	}
	if err != nil {
		h.noted = nil
	}
	if errors.Is(err, unix.EBUSY) {
		return errors.New("another program has frozen its filesystem, and may thaw it at any time")
	}
	return err
}

func (h *filesystemHold) thaw() (broken, err error) {
	if h.noted == nil {
		return nil, nil
	}
	wasFrozen, err := h.root.ThawFilesystem()
	if err == nil && !wasFrozen {
		broken = errors.New("another program thawed its filesystem")
	}
	return broken, err
}

func (h *filesystemHold) close() {
	if h.limitsRetries {
		_ = h.loop.LimitXFSRetries(retryForEver) // the limit does no harm on a disk that works
	}
}

// thaw reaches the filesystem through its device, since a frozen one outlives its mounts.
// It leaves alone a device that has been given another image since.
func (n *filesystemNote) thaw() error {
	loop, err := linux.OpenLoop(n.Loop)
	if loop == nil {
		return err
	}
	defer loop.Close()
	if loop.Backing() != (linux.FileID{Device: n.ImageDevice, Inode: n.ImageInode}) {
		return nil
	}
	if claimed, err := loop.Claimed(); !claimed {
		return err
	}
	filesystem, err := linux.OpenFilesystem(n.Type, loop.Path())
	if errors.Is(err, unix.EBUSY) { // a second mount has to be read-only if the first is
		filesystem, err = linux.OpenFilesystem(n.Type, loop.Path(), "ro")
	}
	if err != nil {
		return err
	}
	defer filesystem.Close()
	root, err := filesystem.Root()
	if err != nil {
		return err
	}
	defer root.Close()
	_, err = root.ThawFilesystem()
	return err
}
