package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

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

// copyTo makes to equal to the origin at one instant, holding its writers for at most limit at a time.
func (o *origin) copyTo(
	ctx context.Context, to tree.Place, options mirror.Options, limit time.Duration, j *job,
) (result mirror.Result, err error) {
	err = o.open(ctx, func(ctx context.Context, o opened) error {
		c := catchUp{opened: o, limit: limit, job: j}
		options.Progress, options.Read, options.Stamping = c.progress, c.mappings.noteRead, o.stamping()
		c.stamping = options.Stamping
		c.copy = mirror.NewCopy(o.from, to, options)
		j.expected.Store(o.s.usageOf(o.v).Bytes)
		if result, err = c.run(ctx); err != nil {
			return err
		}
		klog.InfoS("Copied "+noun(o.v), "volume", o.v.ID, "passes", c.passes, "paused", time.Duration(j.paused.Load()),
			"bytes", result.Bytes)
		return o.checkSize()
	})
	return result, err
}

// catchUp repeats passes until one is exact: because nothing wrote meanwhile, or because the writers were held.
type catchUp struct {
	opened
	copy  *mirror.Copy
	limit time.Duration
	job   *job

	stamping mirror.MmapTimes
	mappings mappingWatch

	passes, pauses int
	unheld         error // why the writers cannot be held
}

func (c *catchUp) progress(bytes int64) {
	if c.passes == 1 {
		c.job.copied.Add(bytes)
	}
}

func (c *catchUp) run(ctx context.Context) (mirror.Result, error) {
	for c.passes < maxPasses && c.pauses < maxPauses {
		mode, err := c.firstMode()
		if err != nil {
			return mirror.Result{}, err
		}
		start := time.Now()
		result, err := c.freePass(ctx, mode)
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
	return mirror.Result{}, c.restless()
}

// firstMode lets a volume that no pod uses be copied in one pass.
func (c *catchUp) firstMode() (mirror.Mode, error) {
	if c.v.Snapshot {
		return mirror.Held, nil
	}
	users, err := c.users()
	if err != nil || len(users) > 0 || c.passes > 0 {
		return mirror.Live, err
	}
	return mirror.Idle, nil
}

func (c *catchUp) pass(ctx context.Context, mode mirror.Mode) (mirror.Result, error) {
	c.passes++
	if err := c.backend.Flush(c.data); err != nil {
		return mirror.Result{}, err
	}
	return c.copy.Pass(ctx, mode)
}

// freePass holds nobody. It syncs first, so where times move at the write they show a write through a mapping.
func (c *catchUp) freePass(ctx context.Context, mode mirror.Mode) (mirror.Result, error) {
	if mode != mirror.Idle || c.stamping == mirror.MmapTimesOnWrite {
		return c.pass(ctx, mode)
	}
	return c.mappings.during(c.opened, func() (mirror.Result, error) { return c.pass(ctx, mode) })
}

// worthAPause is false after the first pass, since a second may find the volume idle, and while passes still have much
// to gain.
func (c *catchUp) worthAPause(lastPass time.Duration) bool {
	if c.limit == 0 || c.unheld != nil || c.passes < 2 {
		return false
	}
	return lastPass < c.limit || (c.passes > 2 && lastPass < pauseSpeedUp*c.limit+time.Second)
}

// pausedPass gives a result that is not exact if the writers could not be held, or not for long enough.
func (c *catchUp) pausedPass(ctx context.Context) (mirror.Result, error) {
	result, err := c.mappings.during(c.opened, func() (result mirror.Result, err error) {
		err = c.hold(ctx, c.limit, c.job, func(ctx context.Context, mode mirror.Mode) (err error) {
			result, err = c.pass(ctx, mode)
			return err
		})
		return result, err
	})
	switch {
	case errors.Is(err, pause.ErrCannotHold):
		c.unheld = err
		return mirror.Result{}, nil
	case errors.Is(err, pause.ErrTooLong):
		c.pauses++
		return mirror.Result{}, nil
	case err == nil && !result.Exact:
		c.unheld = errors.New("something that is not one of its pods writes to it")
	}
	return result, err
}

// hold runs work while no pod can write to the origin, or mount it.
func (o opened) hold(
	ctx context.Context, limit time.Duration, j *job, work func(context.Context, mirror.Mode) error,
) error {
	release, err := o.exclusively(ctx)
	if err != nil {
		return err
	}
	defer release()
	users, err := o.users()
	if err != nil {
		return err
	}
	var paused time.Duration
	held := func(ctx context.Context) error { return work(ctx, mirror.Held) }
	switch pauser := o.s.engine.pauser; {
	case len(users) == 0:
		return work(ctx, mirror.Idle)
	case o.v.Backend == volume.Image && !o.v.Block:
		paused, err = pauser.Filesystem(ctx, o.from.Dir, users, limit, held)
	default:
		paused, err = pauser.Pods(ctx, users, limit, held)
	}
	j.paused.Add(int64(paused))
	return err
}

func (c *catchUp) restless() error {
	why := fmt.Sprintf("its changes cannot be caught up with in a pause of %s. Raise maxPause in the class, "+
		"or stop the writers for a moment", c.limit)
	switch {
	case c.limit == 0:
		why = "maxPause is 0. Stop the writers for a moment, or use a class with a maxPause"
	case c.unheld != nil:
		why = fmt.Sprintf("its writers cannot be paused (%s). Stop them for a moment", c.unheld)
	}
	return volume.ErrRefused.Errorf("volume %s keeps changing, so a copy would be torn: "+
		"%s. It is tried again by itself", nameOf(c.v), why)
}
