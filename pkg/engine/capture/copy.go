package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	maxPasses = 6
	maxPauses = 2
	// A pass under a pause writes nothing back, so it may be this much quicker than the one before it.
	pauseSpeedUp = 4
)

// CopyTo makes to equal to the origin at one instant, holding its writers for at most limit at a time.
func (o *Origin) CopyTo(
	ctx context.Context, to tree.Place, options mirror.Options, limit time.Duration, progress *task.Progress,
) (bytes int64, err error) {
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		c := copier{opened: o, limit: limit, progress: progress, stamps: o.stamping()}
		options.Progress, options.OnRead, options.MmapTimes = c.noteCopied, c.noteRead, c.stamps
		c.copy = mirror.NewCopy(o.from, to, options)
		progress.Expected.Store(o.Store.Entry(o.Volume).Usage.Bytes)
		result, err := c.run(ctx)
		if err != nil {
			return err
		}
		bytes = result.Bytes
		o.logCopied(c.passes, bytes, progress)
		return o.checkSize()
	})
	return bytes, err
}

func (o *Origin) logCopied(passes int, bytes int64, progress *task.Progress) {
	klog.InfoS("Copied "+catalog.Noun(o.Volume), "volume", o.Volume.ID, "passes", passes,
		"paused", time.Duration(progress.Paused.Load()), "bytes", bytes)
}

// copier repeats passes until one is exact: because nothing wrote meanwhile, or because the writers were held.
type copier struct {
	opened
	copy     *mirror.Copy
	limit    time.Duration
	progress *task.Progress
	stamps   mirror.MmapTimes

	passes, pauses int
	cannotHold     error // why the writers cannot be held

	mu        sync.Mutex
	recording bool
	read      []linux.FileID // while recording
}

func (c *copier) noteCopied(bytes int64) {
	if c.passes == 1 {
		c.progress.Copied.Add(bytes)
	}
}

func (c *copier) noteRead(file linux.FileID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.recording {
		c.read = append(c.read, file)
	}
}

func (c *copier) run(ctx context.Context) (mirror.Result, error) {
	for c.passes < maxPasses && c.pauses < maxPauses {
		mode, err := c.unpausedMode()
		if err != nil {
			return mirror.Result{}, err
		}
		start := time.Now()
		result, err := c.unpausedPass(ctx, mode)
		if err != nil || result.Exact {
			return result, err
		}
		if !c.worthAPause(time.Since(start)) {
			continue
		}
		if result, err = c.pausedPass(ctx); err != nil || result.Exact {
			return result, err
		}
	}
	return mirror.Result{}, c.keepsChangingError()
}

// unpausedMode lets a volume that no pod uses be copied in one pass.
func (c *copier) unpausedMode() (mirror.Mode, error) {
	if c.Volume.Snapshot {
		return mirror.Held, nil
	}
	users, err := c.users()
	if err != nil || len(users) > 0 || c.passes > 0 {
		return mirror.Live, err
	}
	return mirror.Idle, nil
}

func (c *copier) pass(ctx context.Context, mode mirror.Mode) (mirror.Result, error) {
	c.passes++
	if err := c.backend.Flush(c.data); err != nil {
		return mirror.Result{}, err
	}
	return c.copy.Pass(ctx, mode)
}

// unpausedPass syncs first, so where times move at the write they show a write through a mapping.
func (c *copier) unpausedPass(ctx context.Context, mode mirror.Mode) (mirror.Result, error) {
	if mode != mirror.Idle || c.stamps == mirror.MmapTimesOnWrite {
		return c.pass(ctx, mode)
	}
	return c.checkMappings(func() (mirror.Result, error) { return c.pass(ctx, mode) })
}

// worthAPause waits for a second pass, which may find the volume idle, and then for passes that are short enough.
func (c *copier) worthAPause(lastPass time.Duration) bool {
	if c.limit == 0 || c.cannotHold != nil || c.passes < 2 {
		return false
	}
	return lastPass < c.limit || (c.passes > 2 && lastPass < pauseSpeedUp*c.limit+time.Second)
}

// pausedPass gives a result that is not exact if the writers could not be held, or not for long enough.
func (c *copier) pausedPass(ctx context.Context) (mirror.Result, error) {
	result, err := c.checkMappings(func() (result mirror.Result, err error) {
		err = c.hold(ctx, c.limit, c.progress, func(ctx context.Context, mode mirror.Mode) (err error) {
			result, err = c.pass(ctx, mode)
			return err
		})
		return result, err
	})
	switch {
	case errors.Is(err, pause.ErrCannotHold):
		c.cannotHold = err
		return mirror.Result{}, nil
	case errors.Is(err, pause.ErrTooLong):
		c.pauses++
		return mirror.Result{}, nil
	case err == nil && !result.Exact:
		c.cannotHold = errors.New("something that is not one of its pods writes to it")
	}
	return result, err
}

// checkMappings makes a pass inexact if it read a file that a process outside the volume's pods has mapped for writing.
// File times miss such a writer. It looks before and after the pass, and so adds nothing to a pause.
func (c *copier) checkMappings(pass func() (mirror.Result, error)) (mirror.Result, error) {
	if c.file { // a frozen filesystem holds every writer
		return pass()
	}
	users, err := c.users()
	if err != nil {
		return mirror.Result{}, err
	}
	before, err := pause.MappedByOthers(users)
	if err != nil {
		return mirror.Result{}, err
	}
	c.recording, c.read = true, nil
	result, err := pass()
	c.recording = false
	if err != nil || !result.Exact {
		return result, err
	}
	after, err := pause.MappedByOthers(users)
	result.Exact = !slices.ContainsFunc(c.read, func(file linux.FileID) bool { return before[file] || after[file] })
	return result, err
}

func (c *copier) keepsChangingError() error {
	why := fmt.Sprintf("its changes cannot be caught up with in a pause of %s. Raise maxPause in the class, "+
		"or stop the writers for a moment", c.limit)
	switch {
	case c.limit == 0:
		why = "maxPause is 0. Stop the writers for a moment, or use a class with a maxPause"
	case c.cannotHold != nil:
		why = fmt.Sprintf("its writers cannot be paused (%s). Stop them for a moment", c.cannotHold)
	}
	return volume.ErrRefused.Errorf("volume %s keeps changing, so a copy would be torn: "+
		"%s. It is tried again by itself", catalog.NameOf(c.Volume), why)
}

// Reflink makes the grant's draft a reflink of the origin's whole file. That is one instant even if the writers cannot
// be held: it is then what a power cut would have left.
func (o *Origin) Reflink(
	ctx context.Context, r backend.Reflinker, g *space.Grant, limit time.Duration, progress *task.Progress,
) (bytes int64, err error) {
	draft := o.Store.Draft(g.Draft)
	reserveFor := func(data backend.Data) (err error) {
		if bytes, err = r.Written(data); err != nil || bytes <= g.Shared() {
			return err
		}
		return g.Reserve(bytes-g.Shared(), true)
	}
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		share := func() error {
			if err := o.backend.Flush(o.data); err != nil {
				return err
			}
			return r.Share(o.data, draft)
		}
		if !o.Volume.Block {
			if err := o.from.Dir.SyncFilesystem(); err != nil {
				return err
			}
		}
		if err := reserveFor(o.data); err != nil {
			return err
		}
		err := pause.ErrCannotHold
		if limit > 0 {
			err = o.hold(ctx, limit, progress, func(context.Context, mirror.Mode) error { return share() })
		}
		if errors.Is(err, pause.ErrCannotHold) || errors.Is(err, pause.ErrTooLong) {
			err = share()
		}
		return cmp.Or(err, o.checkSize())
	})
	if err == nil {
		err = r.Settle(draft)
	}
	if err != nil {
		return 0, err
	}
	o.logCopied(1, bytes, progress)
	err = reserveFor(draft)
	return bytes, err
}
