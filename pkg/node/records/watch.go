package records

import (
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// changes are what has happened to PVs and claims since a Keeper last asked.
type changes struct {
	all     bool // some may have been missed
	volumes map[volume.ID]bool
	claims  map[volume.Claim]bool
	// released has the PVs that were last seen without their claims. They may have been deleted since.
	released map[volume.ID]*corev1.PersistentVolume
}

func newChanges() changes {
	return changes{
		volumes: map[volume.ID]bool{}, claims: map[volume.Claim]bool{},
		released: map[volume.ID]*corev1.PersistentVolume{},
	}
}

// knownPV is a PV that leads to one of this node's volumes.
type knownPV struct {
	name     string
	reserved bool // for a claim that Kubernetes has yet to bind
}

func knownAs(pv *corev1.PersistentVolume) knownPV {
	return knownPV{name: pv.Name, reserved: pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == ""}
}

// changeWatch hears of the cluster's PVs and claims. Of them it keeps only the names of this node's PVs.
type changeWatch struct {
	node string

	mu      sync.Mutex
	pvs     map[volume.ID]knownPV // nil until the PVs have been listed
	pending changes
}

// isLocal reports whether a PV is the driver's, and names this node or none.
func isLocal(pv *corev1.PersistentVolume, node string) bool {
	pinned := pvinfo.PinnedTo(pv)
	return pvinfo.ID(pv) != "" && (pinned == "" || pinned == volume.TopologyValue(node))
}

func (w *changeWatch) pvsListed(pvs []*corev1.PersistentVolume) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pvs, w.pending.all = map[volume.ID]knownPV{}, true
	for _, pv := range pvs {
		if isLocal(pv, w.node) {
			w.pvs[pvinfo.ID(pv)] = knownAs(pv)
		}
	}
}

func (w *changeWatch) pvChanged(pv *corev1.PersistentVolume, deleted bool) {
	if !isLocal(pv, w.node) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	id := pvinfo.ID(pv)
	w.pending.volumes[id] = true
	if !deleted {
		w.pvs[id] = knownAs(pv)
	} else if w.pvs[id].name == pv.Name {
		delete(w.pvs, id)
	}
	if released(pv) {
		w.pending.released[id] = pv
	} else {
		delete(w.pending.released, id)
	}
}

func (w *changeWatch) claimsListed([]*corev1.PersistentVolumeClaim) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending.all = true
}

func (w *changeWatch) claimChanged(claim *corev1.PersistentVolumeClaim, _ bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending.claims[claims.Key(claim)] = true
}

// take gives the changes since the last call.
func (w *changeWatch) take() changes {
	w.mu.Lock()
	defer w.mu.Unlock()
	taken := w.pending
	w.pending = newChanges()
	return taken
}

// pvName is the name of the PV that leads to a volume, or empty. A data mover may have made it under a name of its own.
func (w *changeWatch) pvName(id volume.ID) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.pvs[id].name
}

// withPVs gives the volumes that have a PV, or nil if the PVs have yet to be listed. A reserved PV does not count,
// so that its claim is not provisioned meanwhile. A released one counts until its volume's record can tell of it.
func (w *changeWatch) withPVs() map[volume.ID]bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.pvs == nil {
		return nil
	}
	found := make(map[volume.ID]bool, len(w.pvs))
	for id, pv := range w.pvs {
		found[id] = !pv.reserved
	}
	for id := range w.pending.released {
		found[id] = true
	}
	return found
}
