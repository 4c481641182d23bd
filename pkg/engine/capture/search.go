package capture

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/host/pause"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	maxPasses = 6
	maxPauses = 2
	// A pass under a pause writes nothing back, so it may be this much quicker than the one before it.
	pauseSpeedUp = 4
)

// A Passer makes passes over all origins of a group, as a mirror.Copy does over one.
// If it has a method PausesEarly that gives true, a pause may follow the first pass.
type Passer interface {
	Pass(context.Context, mirror.Mode) (exact bool, err error)
	// HasRead reports whether the last pass, which was not Live, has read any of these files.
	HasRead(context.Context, []linux.FileID) (bool, error)
}

// search repeats passes until one is exact: because nothing wrote meanwhile, or because the writers were held.
type search struct {
	group
	passer   Passer
	limit    time.Duration
	progress *task.Progress
	stamps   mirror.MmapTimes // the weakest of the group

	passes, pauses int
	cannotHold     error // why the writers cannot be held
}

func (s *search) run(ctx context.Context) error {
	for s.passes < maxPasses && s.pauses < maxPauses {
		mode, err := s.unpausedMode()
		if err != nil {
			return err
		}
		start := time.Now()
		if exact, err := s.unpausedPass(ctx, mode); err != nil || exact {
			return err
		}
		if !s.worthAPause(time.Since(start)) {
			continue
		}
		if exact, err := s.pausedPass(ctx); err != nil || exact {
			return err
		}
	}
	return s.keepsChangingError()
}

// unpausedMode lets a volume that no pod uses be copied in one pass.
func (s *search) unpausedMode() (mirror.Mode, error) {
	if s.group[0].Volume.Snapshot {
		return mirror.Held, nil
	}
	users, err := s.users()
	if err != nil || len(users) > 0 || s.passes > 0 {
		return mirror.Live, err
	}
	return mirror.Idle, nil
}

func (s *search) pass(ctx context.Context, mode mirror.Mode) (exact bool, _ error) {
	s.passes++
	for _, o := range s.group {
		if err := o.backend.Flush(o.data); err != nil {
			return false, err
		}
	}
	exact, err := s.passer.Pass(ctx, mode)
	if !exact || err != nil || mode == mirror.Held || len(s.group) == 1 {
		return exact, err
	}
	// A raw device may have had writes in its cache at the pass's start, which another origin's data depends on.
	if users, err := s.users(); err != nil || len(users) > 0 && s.any(func(o opened) bool { return o.Volume.Block }) {
		return false, err
	}
	return true, nil
}

// unpausedPass syncs first, so where times move at the write they show a write through a mapping.
func (s *search) unpausedPass(ctx context.Context, mode mirror.Mode) (exact bool, _ error) {
	if mode != mirror.Idle || s.stamps == mirror.MmapTimesOnWrite {
		return s.pass(ctx, mode)
	}
	return s.checkMappings(ctx, func() (bool, error) { return s.pass(ctx, mode) })
}

// worthAPause waits for a second pass, which may find the volume idle, and then for passes that are short enough.
func (s *search) worthAPause(lastPass time.Duration) bool {
	early, can := s.passer.(interface{ PausesEarly() bool })
	if s.limit == 0 || s.cannotHold != nil || s.passes < 2 && (!can || !early.PausesEarly()) {
		return false
	}
	return lastPass < s.limit || (s.passes > 2 && lastPass < pauseSpeedUp*s.limit+time.Second)
}

// pausedPass is not exact if the writers could not be held, or not for long enough.
func (s *search) pausedPass(ctx context.Context) (bool, error) {
	exact, err := s.checkMappings(ctx, func() (exact bool, err error) {
		err = s.hold(ctx, s.limit, s.progress, func(ctx context.Context, mode mirror.Mode) (err error) {
			exact, err = s.pass(ctx, mode)
			return err
		})
		return exact, err
	})
	switch {
	case errors.Is(err, pause.ErrCannotHold):
		s.cannotHold = err
		return false, nil
	case errors.Is(err, pause.ErrTooLong):
		s.pauses++
		return false, nil
	case err == nil && !exact:
		s.cannotHold = errors.New("something that is not one of its pods writes to it")
	}
	return exact, err
}

// checkMappings makes a pass inexact if it read a file that a process outside the volume's pods has mapped for writing.
// File times miss such a writer. It looks before and after the pass, and so adds nothing to a pause.
func (s *search) checkMappings(ctx context.Context, pass func() (bool, error)) (exact bool, _ error) {
	if len(s.group) == 1 && s.group[0].file { // a frozen filesystem holds every writer
		return pass()
	}
	users, err := s.users()
	if err != nil {
		return false, err
	}
	before, err := pause.MappedByOthers(users)
	if err != nil {
		return false, err
	}
	if exact, err := pass(); err != nil || !exact {
		return false, err
	}
	after, err := pause.MappedByOthers(users)
	if err != nil {
		return false, err
	}
	read, err := s.passer.HasRead(ctx, slices.AppendSeq(slices.Collect(maps.Keys(before)), maps.Keys(after)))
	return !read, err
}

func (s *search) keepsChangingError() error {
	why := fmt.Sprintf("its changes cannot be caught up with in a pause of %s. Raise maxPause in the class, "+
		"or stop the writers for a moment", s.limit)
	switch {
	case s.limit == 0:
		why = "maxPause is 0. Stop the writers for a moment, or use a class with a maxPause"
	case s.cannotHold != nil:
		why = fmt.Sprintf("its writers cannot be paused (%s). Stop them for a moment", s.cannotHold)
	}
	var names []string
	for _, o := range s.group {
		names = append(names, catalog.NameOf(o.Volume))
	}
	return volume.ErrRefused.Errorf("volume %s keeps changing, so a copy would be torn: "+
		"%s. It is tried again by itself", strings.Join(names, " or "), why)
}
