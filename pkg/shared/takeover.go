package shared

import (
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/shared/store"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// SetClaim notes which claim a volume is for now. It takes a volume or a snapshot over from a cluster that has gone
// silent, and with a volume what that cluster has in the trash for its claim.
func (v *Volumes) SetClaim(id volume.ID, claim volume.Claim) error {
	if err := claim.Check(); err != nil {
		return err
	}
	// The trash goes first, so that a retry still knows whose to take.
	if _, err := with(v, id, func(s session) (struct{}, error) { return struct{}{}, s.takeTrashOf(id) }); err != nil {
		return err
	}
	return v.change(id, func(s session, tx *store.Tx, r *store.Record) error {
		if err := s.takeOver(r); err != nil {
			return err
		}
		r.AssignTo(claim)
		return tx.Save(r)
	})
}

// takeOver leaves the old cluster's mounts noted, since it may only be cut off.
func (s session) takeOver(r *store.Record) error {
	if r.Cluster == s.self.Cluster {
		return nil
	}
	if !s.members.isSilent(r.Cluster) {
		return volume.ErrRefused.Errorf("volume %s belongs to another cluster, which still runs: stop that first", r.ID)
	}
	klog.InfoS("Taking shared data over from another cluster", "volume", r.ID)
	r.Cluster = s.self.Cluster
	return nil
}

func (s session) takeTrashOf(id volume.ID) error {
	found, err := s.find(engine.Source{ID: id})
	live := found.record
	if err != nil || !s.isLeft(live) || live.Claim == (volume.Claim{}) {
		return nil //nolint:nilerr // it is a snapshot, or the change that follows fails too
	}
	isItsTrash := func(r *store.Record) bool {
		return r != nil && r.State == volume.Deleting && r.Cluster == live.Cluster && r.Claim == live.Claim
	}
	if err := s.rereadAll(); err != nil {
		return err
	}
	for _, e := range s.entries(s.id) {
		if !isItsTrash(e.record) {
			continue
		}
		if err := s.locked(func(tx *store.Tx) error {
			defer s.reread(e.record.Key())
			r, err := tx.Get(e.record.Key())
			if err != nil || !isItsTrash(r) {
				return err
			}
			if err := s.takeOver(r); err != nil {
				return err
			}
			return tx.Save(r)
		}); err != nil {
			return err
		}
	}
	return nil
}

// isLeft reports whether a record is of another cluster, which has gone silent.
func (s session) isLeft(r *store.Record) bool {
	return r.Cluster != s.self.Cluster && s.members.isSilent(r.Cluster)
}
