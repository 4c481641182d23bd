package copyin

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

// nfsSubdirRootLabel is on the PV through which that provisioner's chart mounts the folder of all its volumes.
const nfsSubdirRootLabel = "nfs-subdir-external-provisioner"

// checkSole refuses a volume that another PV reaches too. A copy would split their data, and an undo erase the other's.
func (p *planner) checkSole(pv *corev1.PersistentVolume) error {
	for i := range p.PVs {
		other := &p.PVs[i]
		going := other.DeletionTimestamp != nil && other.Status.Phase != corev1.VolumeBound
		if other.Name != pv.Name && !going && other.Labels[nfsSubdirRootLabel] == "" && p.overlap(pv, other) {
			return fmt.Errorf("PV %s reaches the same files as PV %s: if nothing needs it, set it to Retain and "+
				"delete it, or else copy the files to a new claim in a pod", other.Name, pv.Name)
		}
	}
	return nil
}

func (p *planner) overlap(a, b *corev1.PersistentVolume) bool {
	switch {
	case a.Spec.NFS != nil && b.Spec.NFS != nil:
		return strings.EqualFold(a.Spec.NFS.Server, b.Spec.NFS.Server) &&
			pvinfo.Overlap(a.Spec.NFS.Path, b.Spec.NFS.Path)
	case nodeFolder(a) != "" && nodeFolder(b) != "":
		return pvinfo.Overlap(nodeFolder(a), nodeFolder(b)) &&
			slices.ContainsFunc(p.Objects.Nodes, func(n corev1.Node) bool {
				return pvinfo.Allows(a, &n) && pvinfo.Allows(b, &n)
			})
	}
	return sameVolume(a, b)
}

func nodeFolder(pv *corev1.PersistentVolume) string {
	switch {
	case pv.Spec.HostPath != nil:
		return pv.Spec.HostPath.Path
	case pv.Spec.Local != nil:
		return pv.Spec.Local.Path
	}
	return ""
}
