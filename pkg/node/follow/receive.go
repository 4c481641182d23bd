package follow

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/tree/stream"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// draftsDir is in a volume's history folder. Each draft is named for the id that it is a copy of.
	draftsDir = "arriving"
	// A draft may be erased at any time, since its source is not. It is kept so long for a sender to come back.
	draftsStay = time.Hour
)

// drafts is what memory knows of one volume's.
type drafts struct {
	sync.Mutex
	whole map[string]bool
	used  time.Time
}

func (s *Service) draftsOf(id volume.ID) *drafts {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.arriving[id] == nil {
		s.arriving[id] = &drafts{whole: map[string]bool{}, used: time.Now()}
	}
	return s.arriving[id]
}

func (a arrival) draft() string {
	if a.Snapshot != nil {
		return string(a.Snapshot.ID)
	}
	return string(a.Source)
}

type draftsFunc func(ctx context.Context, d *drafts, history, all *linux.Dir) error

func (s *Service) withDrafts(ctx context.Context, id volume.ID, use draftsFunc) error {
	d := s.draftsOf(id)
	d.Lock()
	defer d.Unlock()
	defer func() { d.used = time.Now() }()
	return s.Engine.InHistory(ctx, id, true, func(ctx context.Context, history *linux.Dir) error {
		all, err := history.EnsureSub(draftsDir, 0o700)
		if err != nil {
			return err
		}
		defer all.Close()
		return use(ctx, d, history, all)
	})
}

// Expect prepares for a follower.
func (s *Service) Expect(ctx context.Context, caller string, f nodeapi.Follower) error {
	_, err := s.admit(ctx, caller, f)
	return err
}

// Receive gives the function that fills a follower's draft, if there is room for it.
func (s *Service) Receive(
	ctx context.Context, caller string, f nodeapi.Follower,
) (func(context.Context, io.ReadWriteCloser) error, error) {
	a, err := s.admit(ctx, caller, f)
	if err != nil {
		return nil, err
	}
	err = s.withDrafts(ctx, a.to.ID, func(ctx context.Context, d *drafts, _, all *linux.Dir) error {
		has, _ := tree.Measure(all, a.draft(), func(int) error { return ctx.Err() }) // it may not exist
		err := s.Engine.WithRoomBeside(a.to.ID, func(reserve func(int64, bool) error) error {
			return reserve(max(a.Bytes-has.Bytes, 0)+a.Spare, false)
		})
		return d.dropIfFull(ctx, all, a.draft(), err)
	})
	return func(ctx context.Context, conn io.ReadWriteCloser) error {
		defer conn.Close()
		return s.withDrafts(ctx, a.to.ID, func(ctx context.Context, d *drafts, _, all *linux.Dir) error {
			delete(d.whole, a.draft())
			err := s.Engine.WithRoomBeside(a.to.ID, func(reserve func(int64, bool) error) error {
				return a.fill(ctx, conn, all, reserve)
			})
			// A repository may change until the commit.
			d.whole[a.draft()] = err == nil && (a.Snapshot != nil || a.bound && !a.Early)
			return d.dropIfFull(ctx, all, a.draft(), err)
		})
	}, err
}

// dropIfFull gives err back.
func (d *drafts) dropIfFull(ctx context.Context, all *linux.Dir, draft string, err error) error {
	if errors.Is(err, volume.ErrNoSpace) || disk.IsFull(err) {
		delete(d.whole, draft)
		_ = tree.Remove(context.WithoutCancel(ctx), all, draft) // a sweep takes what is left
	}
	return err
}

func (a arrival) fill(
	ctx context.Context, conn io.ReadWriteCloser, all *linux.Dir, reserve func(int64, bool) error,
) error {
	to := tree.Place{Dir: all, Name: a.draft()}
	if a.Snapshot != nil && a.Snapshot.Block {
		file, err := all.Open(to.Name, os.O_WRONLY|os.O_CREATE)
		if err != nil {
			return err
		}
		if err := errors.Join(file.Truncate(a.Snapshot.Size), file.Close()); err != nil {
			return err
		}
	} else {
		dir, err := all.EnsureSub(to.Name, 0o700)
		if err != nil {
			return err
		}
		defer dir.Close()
		to = tree.Place{Dir: dir}
	}
	return stream.Receive(ctx, conn, to, mirror.Options{Reserve: reserve})
}

// Keep durably puts a whole draft to use, once the PV leads to its volume.
func (s *Service) Keep(ctx context.Context, caller string, f nodeapi.Follower) (kept nodeapi.Kept, _ error) {
	a, err := s.admit(ctx, caller, f)
	if err == nil && !a.bound {
		err = volume.ErrBusy.Errorf("PV %s does not lead to node %s yet", f.PV, s.Node)
	}
	if err != nil {
		return kept, err
	}
	err = s.withDrafts(ctx, a.to.ID, func(ctx context.Context, d *drafts, history, all *linux.Dir) (err error) {
		switch whole := d.whole[a.draft()]; {
		case a.Snapshot != nil:
			delete(d.whole, a.draft()) // a failure may take the draft
			kept.Snapshot, err = s.keepSnapshot(ctx, a, all, whole)
			kept.Whole = kept.Snapshot != ""
		case whole:
			kept.Whole, err = true, s.keepRepository(ctx, a, history)
		}
		if err != nil || !kept.Whole {
			return err
		}
		delete(d.whole, a.draft())
		return tree.Remove(ctx, all, a.draft())
	})
	return kept, err
}

func (s *Service) keepSnapshot(ctx context.Context, a arrival, all *linux.Dir, whole bool) (volume.ID, error) {
	for _, v := range s.Engine.Namesakes(a.Snapshot.ID) {
		if v.State != volume.Ready {
			continue
		}
		if v.SnapshotBinding != nil { // it is about to be given up, or to be taken back
			return "", volume.ErrBusy.Errorf("node %s still has this snapshot from an earlier stay", s.Node)
		}
		_, err := s.Engine.Describe(engine.Source{ID: v.ID, Snapshot: true})
		return v.ID, err
	}
	if !whole {
		return "", nil
	}
	kept, err := s.Engine.KeepSnapshot(ctx, a.to.ID, a.Snapshot, all, a.draft())
	if err != nil {
		return "", err
	}
	return kept.ID, nil
}

func (s *Service) keepRepository(ctx context.Context, a arrival, history *linux.Dir) error {
	return s.WhileIdle(ctx, a.to.ID, func() error {
		if has, err := hasRepository(history, a.Repository); err != nil || !has {
			return cmp.Or(err, volume.ErrBusy.Errorf("the volume's scheduled snapshots have just been erased"))
		}
		return merge(history, path.Join(draftsDir, a.draft()))
	})
}

// InUse reports whether this node has a snapshot's data, and has recorded that its content names it.
func (s *Service) InUse(id volume.ID) bool {
	v, err := s.Engine.Describe(engine.Source{ID: id, Snapshot: true})
	return err == nil && v.SnapshotBinding != nil
}

// sweepDrafts erases what has come for a volume that will not, and what no sender has come back for.
func (s *Service) sweepDrafts(ctx context.Context, now time.Time) {
	s.mu.Lock()
	undone := s.undone
	s.undone = map[string]bool{}
	s.mu.Unlock()
	for _, id := range s.Engine.HistoriesWith(draftsDir) {
		if err := s.sweepVolume(ctx, id, undone[id.Key()], now); err != nil && ctx.Err() == nil {
			klog.ErrorS(err, "Cannot erase the drafts of snapshots yet", "volume", id)
		}
	}
}

func (s *Service) sweepVolume(ctx context.Context, id volume.ID, undone bool, now time.Time) error {
	d := s.draftsOf(id)
	if undone {
		d.Lock() // its sender is ending the stream
	} else if !d.TryLock() {
		return nil
	}
	defer d.Unlock()
	var state volume.State
	for _, v := range s.Engine.Namesakes(id) {
		if v.ID == id {
			state = v.State
		}
	}
	if state != "" && !undone && now.Sub(d.used) < draftsStay {
		return nil
	}
	if state != "" && !state.InService() {
		if arriving, err := s.isArriving(ctx, id); err != nil || arriving {
			return err
		}
	}
	clear(d.whole)
	err := s.Engine.InHistory(ctx, id, false, func(ctx context.Context, history *linux.Dir) error {
		if !state.InService() {
			if err := unseed(ctx, history); err != nil {
				return err
			}
		}
		if state == volume.Incoming { // the folder goes once the record has
			return emptyDrafts(ctx, history)
		}
		return tree.Remove(ctx, history, draftsDir)
	})
	if err != nil || state != "" {
		return err
	}
	return s.Engine.EraseLeftHistory(id)
}

func emptyDrafts(ctx context.Context, history *linux.Dir) error {
	if err := tree.Remove(ctx, history, draftsDir); err != nil {
		return err
	}
	return history.Mkdir(draftsDir, 0o700)
}

// isArriving reports whether a move is bringing a volume here.
func (s *Service) isArriving(ctx context.Context, id volume.ID) (bool, error) {
	moves, err := s.moves(ctx)
	return slices.ContainsFunc(moves, func(m v1alpha1.VolumeMove) bool {
		return m.Spec.To == s.Node && m.Status.Active() && !isTurnedBack(&m) && hasNamesake(&m, id)
	}), err
}

func hasNamesake(m *v1alpha1.VolumeMove, id volume.ID) bool {
	return slices.ContainsFunc(m.Status.Volumes, func(v v1alpha1.MoveVolume) bool {
		return v.Source.Valid() && v.Source.Key() == id.Key()
	})
}
