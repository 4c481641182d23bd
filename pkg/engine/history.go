package engine

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// FindInstant is how a CaptureFunc gets one instant of its volumes.
type FindInstant = capture.FindInstant

// Captured is one volume of a Capture.
type Captured struct {
	Volume
	capture.Content
	// History is the volume's own folder beside its data. Reserve, as in mirror.Options, comes before a write there.
	History *linux.Dir
	Reserve func(bytes int64, shared bool) error
}

// CaptureFunc is given the volumes in the order in which they were named.
type CaptureFunc func(context.Context, []Captured, FindInstant) error

type runningCapture struct {
	ids       []volume.ID
	interrupt context.CancelCauseFunc
}

// Capture lets work read volumes that pods may be using. It gives way with ErrBusy to the deletion, the move or the
// replacement of any of them.
func (e *Engine) Capture(ctx context.Context, ids []volume.ID, work CaptureFunc) error {
	if len(ids) == 0 || sets.New(ids...).Len() < len(ids) {
		return volume.ErrInvalid.Errorf("cannot capture %q: name at least one volume, and each only once", ids)
	}
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	running := &runningCapture{ids, interrupt}
	e.capturing.Store(running, nil)
	defer e.capturing.Delete(running)
	err := e.pinAndCapture(ctx, ids, work)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, volume.ErrBusy) {
		return cause
	}
	return err
}

func (e *Engine) pinAndCapture(ctx context.Context, ids []volume.ID, work CaptureFunc) error {
	origins, captured := make([]*capture.Origin, len(ids)), make([]Captured, len(ids))
	for i, id := range ids {
		o, err := e.captures.Pin(ctx, Source{ID: id})
		if err != nil {
			return err
		}
		defer o.Unpin()
		if o.Volume.State == volume.Fenced || e.isHeld(id) {
			return givesWayError(id)
		}
		history, err := o.Store.Disk.EnsureHistory(id)
		if err != nil {
			return err
		}
		defer history.Close()
		grant, end, err := grantBeside(o.Store, o.Volume)
		if err != nil {
			return err
		}
		defer end()
		origins[i], captured[i] = o, Captured{Volume: describe(o.Store, o.Volume), History: history, Reserve: grant}
	}
	return capture.OpenTogether(ctx, origins, func(ctx context.Context, all []capture.Content, find FindInstant) error {
		for i, content := range all {
			captured[i].Content = content
		}
		return work(ctx, captured, find)
	})
}

func givesWayError(id volume.ID) error {
	return volume.ErrBusy.Errorf("volume %s is being deleted, moved or replaced: try again after that", id)
}

func (e *Engine) capturesOf(id volume.ID) (all []*runningCapture) {
	for key := range e.capturing.Range {
		if running, ok := key.(*runningCapture); ok && slices.Contains(running.ids, id) {
			all = append(all, running)
		}
	}
	return all
}

func (e *Engine) interruptCaptures(id volume.ID) {
	for _, running := range e.capturesOf(id) {
		running.interrupt(givesWayError(id))
	}
}

// grantBeside gives room as to a snapshot of v, which is only in memory.
func grantBeside(s *pool.Store, v *volume.Volume) (reserve func(int64, bool) error, end func(), _ error) {
	name := volume.SnapshotName("history-" + string(volume.NewDiskID()))
	draft := &volume.Volume{
		State: volume.Creating, ID: volume.NewID(s.Disk.ID(), name), Name: name, Backend: s.Node.Backends.Plain(),
		Snapshot: true,
	}
	draft.Path = draft.FixedPath()
	g := &space.Grant{Account: s.Space, Draft: draft, OwesShared: v.Hard()}
	return func(bytes int64, shared bool) error {
		if err := g.Reserve(bytes, shared); err != nil {
			return volume.ErrNoSpace.Errorf("it needs at least %s more, and %w", volume.FormatBytes(bytes), err)
		}
		return nil
	}, func() { s.Forget(draft) }, s.Claim(draft)
}

// WithHistory calls use with the folder that Capture has made for a volume. Without one the error is ErrNotFound.
func (e *Engine) WithHistory(id volume.ID, use func(*linux.Dir) error) error {
	return e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		history, err := s.Disk.History(id)
		if errors.Is(err, fs.ErrNotExist) {
			return volume.ErrNotFound.Errorf("volume %s has no scheduled snapshots", catalog.NameOf(v))
		}
		if err != nil {
			return err
		}
		defer history.Close()
		return use(history)
	})
}

// NoteRun records a volume's last good run.
func (e *Engine) NoteRun(id volume.ID, keeping volume.Keeping, run volume.Run) error {
	return e.update(id, catalog.Mutable, func(v *volume.Volume) { *v.History.Last(keeping) = run })
}
