package follow

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// arrival is a follower that the cluster's objects lead here.
type arrival struct {
	nodeapi.Follower
	to    engine.Volume
	bound bool // the PV leads to that volume
	moved bool // a VolumeMove says that it comes from the caller
}

// admit fails unless the volume is moving or has moved here, and the follower is the caller's to send.
func (s *Service) admit(ctx context.Context, caller string, f nodeapi.Follower) (a arrival, err error) {
	if err := checkFollower(f); err != nil {
		return a, err
	}
	a.Follower = f
	if err := s.findVolume(ctx, caller, &a); err != nil {
		return a, err
	}
	if f.Repository != nil {
		return a, s.admitRepository(ctx, a)
	}
	if s.Sidecar == "" {
		return a, volume.ErrRefused.Errorf("VolumeSnapshots are off on node %s", s.Node)
	}
	content, err := get(ctx, s.Client.SnapshotContents().Get, f.Snapshot.SnapshotBinding.Content)
	switch {
	case err != nil:
		return a, err
	case !isLive(content) || kube.StatusHandle(content) != f.Snapshot.ID ||
		content.Labels[volume.TopologyKey] != volume.TopologyValue(caller):
		return a, volume.ErrBusy.Errorf("content %s does not name this snapshot of node %s", content.Name, caller)
	}
	return a, a.to.CheckMode(f.Snapshot.Block)
}

func checkFollower(f nodeapi.Follower) error {
	isName := func(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }
	switch v := f.Snapshot; {
	case !f.Source.Valid() || !isName(f.PV) || min(f.Bytes, f.Spare) < 0 || (v == nil) == (f.Repository == nil):
	case v == nil:
		return checkRepository(f.Repository)
	case isOf(v, f.Source) && v.ID.Valid() && v.ID.Key() == volume.Key(v.Name) && volume.IsSnapshotName(v.Name) &&
		min(v.Size, v.Used, v.Requested) >= 0 && v.SnapshotBinding != nil && isName(v.SnapshotBinding.Content):
		return v.Claim.Check()
	}
	return volume.ErrInvalid.Errorf("that is no snapshot of volume %.140q", f.Source)
}

// isOf reports whether a snapshot is of a volume, under the id that it has now or had on an earlier stay.
func isOf(snapshot *volume.Volume, id volume.ID) bool {
	return snapshot.Source.Valid() && snapshot.Source.Key() == id.Key()
}

func (s *Service) findVolume(ctx context.Context, caller string, a *arrival) error {
	moves, err := s.moves(ctx)
	if err != nil {
		return err
	}
	var key string // of a move that is under way
	for i := range moves {
		m := &moves[i]
		at := slices.IndexFunc(m.Status.Volumes, func(v v1alpha1.MoveVolume) bool { return v.Source == a.Source })
		if at < 0 || m.Status.From != caller || m.Spec.To != s.Node || isTurnedBack(m) {
			continue
		}
		if m.Status.Active() {
			key = m.Key(m.Status.Volumes[at])
		}
		a.moved = a.moved || m.Status.Active() || m.Status.Committed()
	}
	pv, err := get(ctx, s.Client.Volumes().Get, a.PV)
	if kube.IgnoreNotFound(err) != nil {
		return err
	}
	a.bound = err == nil && pvinfo.Succeeds(pv, a.Source) && pvinfo.PinnedTo(pv) == volume.TopologyValue(s.Node)
	for _, v := range s.Engine.Namesakes(a.Source) {
		if a.bound && v.ID == pvinfo.ID(pv) && v.State == volume.Ready ||
			!a.bound && key != "" && (v.Move == key || v.State == volume.Standby) {
			a.to = v
			return nil
		}
	}
	return volume.ErrBusy.Errorf("node %s has not got this volume from node %s", s.Node, caller)
}

// admitRepository gives the volume an empty repository like the one that is to come, before it can begin another.
func (s *Service) admitRepository(ctx context.Context, a arrival) error {
	return s.Engine.InHistory(ctx, a.to.ID, true, func(ctx context.Context, history *linux.Dir) error {
		if has, err := hasRepository(history, a.Repository); has || err != nil {
			return err
		}
		if !a.moved {
			return volume.ErrRefused.Errorf("node %s has no record of their move any more", s.Node)
		}
		return s.WhileIdle(ctx, a.to.ID, func() error {
			if has, err := hasRepository(history, a.Repository); has || err != nil {
				return err
			}
			all, err := history.EnsureSub(draftsDir, 0o700) // by which a sweep finds it
			if err != nil {
				return err
			}
			all.Close()
			return seed(history, a.Repository)
		})
	})
}
