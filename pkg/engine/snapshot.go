package engine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/capture"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/space"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A snapshot is often restored from at once, and rewriting it would only slow that down.
const unshareDelay = 2 * time.Second

// CreateSnapshot keeps one instant of a volume on its disk, and is otherwise as Create with a Source.
// A lack of room is ErrRefused: after ErrNoSpace the snapshotter would not let the snapshot be deleted.
func (e *Engine) CreateSnapshot(
	ctx context.Context, name string, source volume.ID, class volume.SnapshotClass,
) (Volume, error) {
	if err := volume.CheckName(name); err != nil {
		return Volume{}, err
	}
	name = volume.SnapshotName(name)
	work := func(ctx context.Context, p *task.Progress) (Volume, error) {
		return e.snapshot(ctx, name, source, class, p)
	}
	made, err := e.jobs.Await(ctx, volume.Key(name), source, work)
	if errors.Is(err, volume.ErrNoSpace) || disk.IsFull(err) {
		return Volume{}, volume.ErrRefused.Errorf("%s", err.Error())
	}
	return made, err
}

func (e *Engine) snapshot(
	ctx context.Context, name string, source volume.ID, class volume.SnapshotClass, progress *task.Progress,
) (Volume, error) {
	unlock, err := e.locks.Try(task.Volume, volume.Key(name))
	if err != nil {
		return Volume{}, err
	}
	defer unlock()
	disks := e.pool.Candidates()
	made, err := e.findExisting(disks, name, func(v *volume.Volume) error {
		if v.Source != source {
			return volume.ErrExists.Errorf("%s is of volume %s: use another name", v.Name, v.Source)
		}
		return nil
	})
	disks.Release()
	if err != nil || made.Volume != nil {
		return made, err
	}
	o, err := e.captures.Pin(ctx, Source{ID: source})
	if err != nil {
		return Volume{}, err
	}
	defer o.Unpin()
	if err := o.Store.Unfit(); err != nil {
		return Volume{}, volume.ErrRefused.Errorf("%w", err)
	}
	v, err := e.draftSnapshot(ctx, o, name, *cmp.Or(class.MaxPause, new(o.Volume.MaxPause())), progress)
	if err != nil {
		return Volume{}, err
	}
	made, err = e.finish(ctx, o.Store, v)
	if _, reflinked := o.Store.Backend(v).(backend.Reflinker); err == nil && reflinked && v.Shared > 0 {
		e.unshareLater(o.Store, made.Volume)
	}
	return made, err
}

// draftSnapshot durably makes a snapshot's record and its draft. If it fails, nothing is left.
// An image with a filesystem is kept whole only as a reflink. Otherwise its files are copied: a pause is too short to
// compare all its blocks.
func (e *Engine) draftSnapshot(
	ctx context.Context, o *capture.Origin, name string, limit time.Duration, progress *task.Progress,
) (*volume.Volume, error) {
	s, source := o.Store, o.Volume
	reflinker, reflinked := s.Backend(source).(backend.Reflinker)
	reflinked = reflinked && s.CanClone()
	v := catalog.WithState(&volume.Volume{
		ID: volume.NewID(s.Disk.ID(), name), Name: name, Size: source.Size, Claim: source.Claim,
		Backend: s.Node.Backends.Plain(), Snapshot: true, Filled: true, Source: source.ID, Requested: source.Requested,
	}, volume.Creating)
	if v.Requested == 0 && source.Hard() && source.Size == s.Backend(source).Limits(source).MinSize {
		v.Requested = 1 // its record does not say which smaller request was rounded up to that
	}
	if source.HasDefaultQuota() {
		v.Project = source.Project
	}
	v.Path = v.FixedPath()
	if reflinked || source.Block {
		v.Backend, v.Block, v.FSType = source.Backend, source.Block, source.FSType
	}
	if err := s.Claim(v); err != nil {
		return nil, err
	}
	g := &space.Grant{Account: s.Space, Draft: v, OwesShared: source.Hard()}
	defer g.End()
	whole := *v
	err := s.Disk.Add(v)
	if err == nil {
		err = makeEmpty(s.Draft(v), s.Backend(v).Traits().File)
	}
	switch {
	case err != nil:
	case reflinked:
		whole.Used, err = o.Reflink(ctx, reflinker, g, limit, progress)
	default:
		err = s.FillDraft(v, func(to tree.Place) (err error) {
			whole.Used, err = o.CopyTo(ctx, to, mirror.Options{Reflink: true, Reserve: g.Reserve}, limit, progress)
			return err
		})
	}
	if err != nil {
		return nil, e.abort(ctx, s, v, g.Explain(err))
	}
	whole.Shared = min(max(g.Shared(), 0), whole.Used)
	s.Update(v, func(e *catalog.Entry) { e.Volume, e.Usage = &whole, catalog.SnapshotUsage(&whole) })
	return &whole, nil
}

func makeEmpty(data backend.Data, file bool) error {
	if !file {
		return data.Parent.Mkdir(data.Name, 0o700)
	}
	return data.Parent.Change("create", data.Name, func() error {
		file, err := data.Parent.Open(data.Name, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		if err != nil {
			return err
		}
		return file.Close()
	})
}

// unshareAllLater is unshareLater for each snapshot that shares blocks and matches.
func (e *Engine) unshareAllLater(s *pool.Store, matches func(snapshot *volume.Volume) bool) {
	for _, found := range s.Entries() {
		if v := found.Volume; v.Shared > 0 && v.State == volume.Ready && matches(v) {
			e.unshareLater(s, v)
		}
	}
}

func (e *Engine) unshareLater(s *pool.Store, v *volume.Volume) {
	run := func() error {
		err := e.unshare(s, v)
		klog.V(1).InfoS("Tried to give a snapshot blocks of its own", "snapshot", v.ID, "err", err)
		return err
	}
	s.Cleanups.Add(&catalog.Job{Value: catalog.Cleanup{Volume: v}, Due: time.Now().Add(unshareDelay), Run: run})
}

// unshare ends a debt: while a snapshot shares blocks with a hard volume, the disk owes that volume as many again.
// A reflinked file is rewritten. A tree shares its blocks until its source is deleted.
func (e *Engine) unshare(s *pool.Store, v *volume.Volume) error {
	if reflinker, reflinked := s.Backend(v).(backend.Reflinker); reflinked {
		if err := rewrite(s, v, reflinker); err != nil {
			return err
		}
	} else if _, err := s.Get(v.Source, catalog.Any); !errors.Is(err, volume.ErrNotFound) {
		return nil
	}
	return e.changeInBackground(s, v.ID, func(s *pool.Store, now *volume.Volume) error {
		if now.State != volume.Ready {
			return nil
		}
		unshared := *now
		unshared.Shared = 0
		return s.Save(&unshared)
	})
}

// rewrite gives way to a deletion, and to a copy of a raw device, which would take the rewriting for a change.
func rewrite(s *pool.Store, v *volume.Volume, reflinker backend.Reflinker) error {
	deleted := func() bool {
		_, err := s.Get(v.ID, catalog.Snapshot)
		return errors.Is(err, volume.ErrNotFound)
	}
	err := s.WithData(v, func(_ backend.Backend, data backend.Data) error {
		return reflinker.Unshare(data, func() error {
			if deleted() || (v.Block && s.Entry(v).Readers > 0) {
				return context.Canceled
			}
			return s.Ctx.Err()
		})
	})
	if deleted() {
		return nil
	}
	return err
}
