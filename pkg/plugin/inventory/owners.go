package inventory

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// owners is all in the cluster that can lay claim to data on a disk. In doubt, it does.
type owners struct {
	pvs          []corev1.PersistentVolume
	byID         map[volume.ID]string // the names of our PVs
	claims       []corev1.PersistentVolumeClaim
	moves        []movestore.Summary
	replacements map[string]*pvswap.Replacement
	nodes        []corev1.Node
	contents     []Content
}

// readOwners reads the PVs both first and last. Data passes from a claim or an operation to a PV and back,
// and so cannot slip between the lists.
func (c Cluster) readOwners(ctx context.Context, of ...Orphan) (_ *owners, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("cannot tell which data is in use: %w", err)
		}
	}()
	core, all := c.Kube.CoreV1(), metav1.ListOptions{}
	before, err := core.PersistentVolumes().List(ctx, all)
	if err != nil {
		return nil, err
	}
	claims, err := core.PersistentVolumeClaims(metav1.NamespaceAll).List(ctx, all)
	if err != nil {
		return nil, err
	}
	moves, err := c.Moves().List(ctx)
	if err != nil {
		return nil, err
	}
	replacements, err := c.Swaps().Active(ctx)
	if err != nil {
		return nil, err
	}
	cluster, err := core.Nodes().List(ctx, all)
	if err != nil {
		return nil, err
	}
	after, err := core.PersistentVolumes().List(ctx, all)
	if err != nil {
		return nil, err
	}
	o := &owners{
		pvs: append(before.Items, after.Items...), byID: map[volume.ID]string{},
		claims: claims.Items, moves: moves, replacements: replacements, nodes: cluster.Items,
	}
	for i := range o.pvs {
		if id := pvinfo.ID(&o.pvs[i]); id != "" {
			o.byID[id] = o.pvs[i].Name
		}
	}
	if slices.ContainsFunc(of, func(data Orphan) bool { return data.Kind == OrphanSnapshot }) {
		o.contents, err = c.Contents(ctx)
	}
	return o, err
}

// of says what owns the data, or nothing for an orphan.
func (o *owners) of(data Orphan) string {
	if name := o.byID[data.ID]; name != "" {
		return "it is the volume of PV " + name
	}
	for i := range o.contents {
		// Until the snapshot is taken, only the UID in its name leads to it.
		content := &o.contents[i]
		if data.Kind == OrphanSnapshot &&
			(content.ID() == data.ID || strings.HasSuffix(data.Volume, "-"+string(content.Spec.Snapshot.UID))) {
			return "it is the snapshot of VolumeSnapshotContent " + content.Name
		}
	}
	for i := range o.pvs {
		pv := &o.pvs[i]
		where := pvinfo.Path(pv)
		// The name finds a directory that a foreign PV reaches through a link.
		if where != "" && (pvinfo.Overlap(where, data.Path) || pvinfo.ID(pv) == "" && data.namedFor(pv.Name)) &&
			o.mayBeOn(pv, data.Node) {
			return fmt.Sprintf("PV %s names %s", pv.Name, where)
		}
	}
	for i := range o.claims {
		if why := claimed(&o.claims[i], data); why != "" {
			return fmt.Sprintf("claim %s/%s %s", o.claims[i].Namespace, o.claims[i].Name, why)
		}
	}
	return o.operationOf(data)
}

func (o *owners) operationOf(data Orphan) string {
	for _, m := range o.moves {
		if m.Includes(data.ID) {
			return "it is in " + m.Name + ": see `kubectl localpath move --list`"
		}
	}
	for name, r := range o.replacements {
		hasData := func(pv *corev1.PersistentVolume) bool {
			return pv != nil && pvinfo.Overlap(pvinfo.Path(pv), data.Path)
		}
		if name == data.Volume || data.namedFor(name) || hasData(r.Spec.Old) || hasData(r.Spec.New) {
			return "VolumeReplacement " + name + " names it, as for an adoption that is under way"
		}
	}
	return ""
}

func claimed(claim *corev1.PersistentVolumeClaim, data Orphan) string {
	if pv := claim.Spec.VolumeName; pv != "" {
		// A bound claim is left to its PV, which tells its data from what a first attempt left on another node.
		if claim.Status.Phase != corev1.ClaimBound && data.namedFor(pv) {
			return "waits for its PV " + pv
		}
		return ""
	}
	// Under a pathPattern, another provisioner's new directory shows only these names.
	patterned := data.Kind == OrphanDirectory && claim.Annotations[pvinfo.SelectedNode] == data.Node &&
		claim.Annotations["volume.kubernetes.io/storage-provisioner"] != volume.DriverName &&
		(strings.Contains(path.Base(data.Path), claim.Namespace) || strings.Contains(path.Base(data.Path), claim.Name))
	if patterned || data.namedFor("pvc-"+string(claim.UID)) {
		return "is still being provisioned"
	}
	return ""
}

// namedFor reports whether the data bears a PV's name, in its record or as both provisioners name directories.
func (o Orphan) namedFor(pv string) bool {
	base := path.Base(o.Path)
	return o.Volume == pv || base == pv || strings.HasPrefix(base, pv+"_")
}

// mayBeOn is false only for a PV that is known to be on other nodes.
func (o *owners) mayBeOn(pv *corev1.PersistentVolume, name string) bool {
	if pvinfo.Names(pv, name) {
		return true
	}
	known, elsewhere := false, false
	for i := range o.nodes {
		allowed := pvinfo.Allows(pv, &o.nodes[i])
		if o.nodes[i].Name == name {
			if allowed {
				return true
			}
			known = true
		}
		elsewhere = elsewhere || allowed
	}
	return !known || !elsewhere // its node may have been renamed
}
