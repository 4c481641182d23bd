package engine

import (
	"context"
	"errors"
	"io/fs"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Namesakes describes the volumes or snapshots that have the name of an id, in any state.
func (e *Engine) Namesakes(id volume.ID) []Volume {
	return e.list(func(v *volume.Volume) bool { return v.ID.Key() == id.Key() })
}

// HistoriesWith lists the volumes whose history folders have an entry of this name. They may have no record any more.
func (e *Engine) HistoriesWith(entry string) (ids []volume.ID) {
	for s := range e.pool.Stores {
		ids = append(ids, s.Disk.HistoriesWith(entry)...)
	}
	return ids
}

// A HistoryFunc is given a volume's history folder, and a context that also ends when the disk goes offline.
type HistoryFunc func(ctx context.Context, history *linux.Dir) error

// InHistory is WithHistory whatever has become of the volume. It makes the folder if asked to, and otherwise does
// nothing without one.
func (e *Engine) InHistory(ctx context.Context, id volume.ID, create bool, use HistoryFunc) error {
	s, err := e.pool.Acquire(id)
	if err != nil {
		return err
	}
	defer s.Release()
	open := s.Disk.History
	if create {
		open = s.Disk.EnsureHistory
	}
	history, err := open(id)
	if !create && errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer history.Close()
	ctx, cancel := s.WhileOnline(ctx)
	defer cancel()
	return use(ctx, history)
}

// WithRoomBeside calls use with a mirror.Options.Reserve that gives room as to a snapshot of a volume in any state.
func (e *Engine) WithRoomBeside(id volume.ID, use func(reserve func(int64, bool) error) error) error {
	return e.pool.With(id, catalog.Any, func(s *pool.Store, v *volume.Volume) error {
		reserve, end, err := grantBeside(s, v)
		if err != nil {
			return err
		}
		defer end()
		return use(reserve)
	})
}

// EraseLeftHistory erases the history folder of a volume that has no record, not even in the trash.
func (e *Engine) EraseLeftHistory(id volume.ID) error {
	return e.locked(id, e.locks.TryUpdate, func(s *pool.Store) error { // so that no restoration is moving its record
		if slices.Contains(s.Disk.LeftHistories(), id) {
			s.EraseHistoryLater(id)
		}
		return nil
	})
}

// KeepSnapshot durably makes a snapshot of a volume from an entry of a folder on its disk, which is a whole and synced
// copy of like, another node's snapshot. The new one has the same name and time, and no binding.
func (e *Engine) KeepSnapshot(
	ctx context.Context, of volume.ID, like *volume.Volume, from *linux.Dir, entry string,
) (kept Volume, _ error) {
	unlock, err := e.locks.Try(task.Volume, volume.Key(like.Name))
	if err != nil {
		return kept, err
	}
	defer unlock()
	disks := e.pool.Candidates()
	_, err = e.findExisting(disks, like.Name, func(v *volume.Volume) error {
		return volume.ErrExists.Errorf("node %s has %s already", e.options.Node, v.Name)
	})
	disks.Release()
	if err != nil {
		return kept, err
	}
	err = e.pool.With(of, catalog.Mutable, func(s *pool.Store, source *volume.Volume) error {
		v := snapshotLike(s, like, source)
		if err := s.CheckBackend(v); err != nil {
			return err
		}
		if err := s.Claim(v); err != nil {
			return err
		}
		err := s.Disk.Add(v)
		if draft := s.Draft(v); err == nil {
			err = errors.Join(from.Move(entry, draft.Parent, draft.Name), from.Sync(), draft.Parent.Sync())
		}
		if err != nil {
			return e.abort(ctx, s, v, err)
		}
		if kept, err = e.finish(ctx, s, v); err != nil {
			return err
		}
		dated := *kept.Volume
		dated.Since, kept.Volume = like.Since, &dated
		return s.SaveState(&dated)
	})
	return kept, err
}

// snapshotLike is the record for a copy of a snapshot. A stream carries the files of an image with a filesystem.
func snapshotLike(s *pool.Store, like, source *volume.Volume) *volume.Volume {
	v := catalog.WithState(&volume.Volume{
		ID: volume.FollowingID(s.Disk.ID(), like.ID), Name: like.Name, Size: like.Size, Requested: like.Requested,
		Claim: like.Claim, Backend: s.Node.Backends.Plain(), Snapshot: true, Filled: true, Source: source.ID,
		Used: like.Used,
	}, volume.Creating)
	if source.Block {
		v.Backend, v.Block = source.Backend, true
	}
	if source.HasDefaultQuota() {
		v.Project = source.Project
	}
	v.Path = v.FixedPath()
	return v
}
