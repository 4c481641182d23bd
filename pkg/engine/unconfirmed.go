package engine

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// In a cluster, a new volume is unconfirmed until its PV is seen or it is first mounted.
// Only such a volume, which no pod has written to, is ever deleted without being asked for.

// Unconfirmed describes the unconfirmed volumes of the disks that are online.
func (e *Engine) Unconfirmed() (volumes []Volume) {
	ids, _ := e.state.NewVolumes() // the next look tries again
	for _, id := range ids {
		if v, err := e.Get(id); err == nil {
			volumes = append(volumes, v)
		} else if errors.Is(err, volume.ErrNotFound) && (!id.Valid() || !e.busy.has("volume", id.Key())) {
			_ = e.state.ClearNew(id) // it is gone, and not still being made
		}
	}
	return volumes
}

// Confirm says that a volume has its PV.
func (e *Engine) Confirm(id volume.ID) error { return e.state.ClearNew(id) }

// SetMembership confirms every volume when the node's place in a cluster has changed: a missing PV then says nothing of
// a volume's worth.
func (e *Engine) SetMembership(membership string) error { return e.state.SetMembership(membership) }

// Abandon deletes a volume if it is still unconfirmed.
func (e *Engine) Abandon(id volume.ID) error {
	return e.change(id, func(s *store) error {
		v, err := s.staying(id)
		if err != nil {
			return err
		}
		if unconfirmed, err := e.state.IsNew(id); err != nil || !unconfirmed {
			return err
		}
		if v.Backend != volume.Image && !v.Filled && s.withData(v, isEmpty) != nil {
			return e.state.ClearNew(id) // someone has put files there by hand
		}
		klog.InfoS("Volume never got its PV", "volume", id, "claim", v.Claim.String())
		return s.retire(v)
	})
}

func isEmpty(_ backend.Backend, data backend.Data) error {
	return data.WithDir(func(root *linux.Dir) error {
		if names, err := root.Names(); err != nil || len(names) == 0 {
			return err
		}
		return errors.New("not empty")
	})
}
