package engine

import (
	"reflect"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Assign notes which claim a volume is for now.
func (e *Engine) Assign(id volume.ID, claim volume.Claim) error {
	return e.amend(id, claim, func(v *volume.Volume) {
		if v.Binding == nil {
			return
		}
		v.Binding = new(*v.Binding)
		v.Binding.Released = false
		if v.Claim != claim { // these were the old claim's
			v.Binding.Labels, v.Binding.Annotations, v.Binding.Ephemeral = nil, nil, false
		}
	})
}

// Bind is Assign with all else that the cluster knows. It leaves a record that says so already, and its volume,
// undisturbed.
func (e *Engine) Bind(id volume.ID, claim volume.Claim, binding *volume.Binding) error {
	if v, err := e.Get(id); err != nil || v.Claim == claim && reflect.DeepEqual(v.Binding, binding) {
		return err
	}
	return e.amend(id, claim, func(v *volume.Volume) { v.Binding = binding })
}

// BindSnapshot is Bind for a snapshot.
func (e *Engine) BindSnapshot(id volume.ID, binding *volume.SnapshotBinding) error {
	if v, err := e.GetSnapshot(id); err != nil || reflect.DeepEqual(v.SnapshotBinding, binding) {
		return err
	}
	return e.holding(id, e.busy.tryAmending, func(s *store) error {
		v, err := s.readyAs(Source{ID: id, Snapshot: true})
		if err != nil {
			return err
		}
		amended := *v
		amended.SnapshotBinding = binding
		if err := s.disk.Update(&amended); err != nil {
			return err
		}
		s.set(&amended)
		return nil
	})
}

func (e *Engine) amend(id volume.ID, claim volume.Claim, change func(*volume.Volume)) error {
	if err := claim.Check(); err != nil {
		return err
	}
	return e.holding(id, e.busy.tryAmending, func(s *store) error {
		v, err := s.staying(id)
		if err != nil {
			return err
		}
		amended := *v
		change(&amended)
		amended.Claim = claim
		if err := s.disk.Update(&amended); err != nil {
			return err
		}
		s.set(&amended)
		if v.Claim != claim {
			klog.InfoS("Assigned volume", "volume", id, "claim", claim.String())
		}
		return nil
	})
}
