package copyin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// unguarded reports whether a PV may be a disk that nothing keeps two nodes from mounting, which would ruin it.
func unguarded(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pvinfo.ID(pv) == "" && !manyNodes(pv) && !pvinfo.Pinned(pv) &&
		!slices.ContainsFunc(pv.Finalizers, isAttachers)
}

// checkUnstaged fails while a node has such a disk mounted. That outlasts the last pod's own mount.
func (r *run) checkUnstaged(ctx context.Context, node string, pv *corev1.PersistentVolume) error {
	if pv != nil && pvinfo.IsBlock(pv) {
		return r.checkDeviceUnstaged(ctx, node, pv)
	}
	if pv == nil || !unguarded(pv) {
		return nil
	}
	folder := fmt.Sprintf("%s/%x", pv.Spec.CSI.Driver, sha256.Sum256([]byte(pv.Spec.CSI.VolumeHandle)))
	staged, err := r.usersUnlessGone(ctx, node, nodeapi.UsersQuery{Staged: []string{folder}})
	if err == nil && len(staged) > 0 {
		return fmt.Errorf("%s has not unmounted PV %s on node %s", pv.Spec.CSI.Driver, pv.Name, node)
	}
	return err
}

// checkDeviceUnstaged keeps two PVs of one device from being on a node together. The kubelet stages a device once for
// both, but looks for it under each PV's own name.
func (r *run) checkDeviceUnstaged(ctx context.Context, node string, pv *corev1.PersistentVolume) error {
	staged, err := r.usersUnlessGone(ctx, node, nodeapi.UsersQuery{StagedDevices: []string{pv.Name}})
	if err == nil && len(staged) > 0 {
		return fmt.Errorf("%s has not let go of PV %s on node %s, which still has %s: "+
			"if nothing there uses the device, remove that folder", driverOf(pv), pv.Name, node, staged[0])
	}
	return err
}

// letKubeletForgetDevices follows their unstaging. The kubelet remembers a device's last PV for a moment longer.
func (r *run) letKubeletForgetDevices() {
	if slices.ContainsFunc(r.Entries, func(e *entry) bool { return pvinfo.IsBlock(e.Old) }) {
		time.Sleep(time.Second)
	}
}

// awaitCopierUnstaged is for a roll-back. A device that stays staged with no pod harms no data, so it holds the app up
// only for a while.
func (r *run) awaitCopierUnstaged(ctx context.Context) error {
	for _, e := range r.Entries {
		check := func(ctx context.Context) error { return r.checkCopierUnstaged(ctx, e) }
		if !pvinfo.IsBlock(e.Old) {
			if err := await(ctx, driverPatience, check); err != nil {
				return err
			}
		} else if r.Action == Copy { // after an undo the app has another device
			if err := await(ctx, apiPatience, check); err != nil {
				r.doing("going on, although %v", err)
			}
		}
	}
	r.letKubeletForgetDevices()
	return nil
}

// checkCopierUnstaged comes before the app, which may start on any node, gets a volume that the copier had alone.
func (r *run) checkCopierUnstaged(ctx context.Context, e *entry) error {
	pv, pvErr := r.oldPV(ctx, e)
	pods, err := r.pods(ctx, isPlaced)
	if err = cmp.Or(pvErr, err); err != nil || pv == nil || !r.isFenced(e, pv) {
		return err
	}
	switch appIsThere := slices.Contains(nodesOf(podsOf(pods, e.Claim)), r.record.Node); {
	case appIsThere && !pvinfo.IsBlock(pv): // the mount is its own
		return nil
	case r.Action != Copy:
		pv, err = r.pv(ctx, e.Target)
	case pvinfo.IsBlock(pv):
		pv = r.secondPV(e)
	}
	return cmp.Or(err, r.checkUnstaged(ctx, r.record.Node, pv))
}
