package adopt

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	provisionedByAnnotation = "pv.kubernetes.io/provisioned-by"
	originAnnotation        = v1alpha1.AdoptedFromAnnotation
)

// origin is what a PV was before its adoption. Its JSON is a stored format.
type origin struct {
	Provisioner string                        `json:"provisioner"`
	Node        string                        `json:"node"`
	Source      corev1.PersistentVolumeSource `json:"source"`
	Affinity    *corev1.VolumeNodeAffinity    `json:"nodeAffinity"`
	// These are for a shared PV, which has no Node.
	Path         string   `json:"path,omitempty"`         // as the nodes have it
	MountOptions []string `json:"mountOptions,omitempty"` // of an nfs PV
}

func isOurs(pv *corev1.PersistentVolume) bool { return pvinfo.ID(pv) != "" }

// checkSupported refuses a PV that neither provisioner would have made.
func checkSupported(pv *corev1.PersistentVolume) error {
	switch {
	case pv.Spec.HostPath == nil && pv.Spec.Local == nil && pv.Spec.NFS == nil:
		return errors.New("the PV is not hostPath, local or nfs")
	case pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode != corev1.PersistentVolumeFilesystem:
		return errors.New("the PV is a raw device")
	case pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRecycle:
		return errors.New("its reclaim policy is Recycle: set Retain or Delete")
	case pv.Spec.NFS != nil:
		return nil // it loses the options that the driver lacks
	}
	_, err := volume.ParseMountFlags(pv.Spec.MountOptions)
	return err
}

// nodeOf finds the node that has a PV's directory.
func nodeOf(pv *corev1.PersistentVolume, all []corev1.Node) (*corev1.Node, error) {
	affinity := pv.Spec.NodeAffinity
	if isShared(pv) || !pvinfo.Pinned(pv) || len(affinity.Required.NodeSelectorTerms) == 0 {
		return nil, errors.New("the PV belongs to no node")
	}
	if node := inventory.FindNode(all, pv.Annotations[pvinfo.LocalPathNode]); node != nil && !isOurs(pv) {
		return node, nil
	}
	term := affinity.Required.NodeSelectorTerms[0]
	rules := slices.Concat(term.MatchExpressions, term.MatchFields)
	if len(affinity.Required.NodeSelectorTerms) > 1 || len(rules) != 1 ||
		rules[0].Operator != corev1.NodeSelectorOpIn || len(rules[0].Values) != 1 {
		return nil, fmt.Errorf("its affinity does not name one node: annotate the PV with %s=NODE",
			pvinfo.LocalPathNode)
	}
	key, value := rules[0].Key, rules[0].Values[0]
	labelled := slices.DeleteFunc(slices.Clone(all), func(node corev1.Node) bool { return node.Labels[key] != value })
	switch {
	case len(term.MatchFields) == 0 && len(labelled) > 1:
		return nil, fmt.Errorf("%d nodes have %s=%s: annotate the PV with %s=NODE", len(labelled), key,
			value, pvinfo.LocalPathNode)
	case len(term.MatchFields) == 0 && len(labelled) == 1:
		return &labelled[0], nil
	case inventory.FindNode(all, value) == nil:
		return nil, fmt.Errorf("no node has %s=%s: bring that node back", key, value)
	}
	return inventory.FindNode(all, value), nil
}

// adopted is the PV that takes the place of another provisioner's. A shared one has no node.
func adopted(
	old *corev1.PersistentVolume, node string, recorded nodeapi.Volume, size int64,
) (*corev1.PersistentVolume, error) {
	pv := old.DeepCopy()
	from := origin{
		Provisioner: old.Annotations[provisionedByAnnotation], Node: node, Source: old.Spec.PersistentVolumeSource,
		Affinity: old.Spec.NodeAffinity,
	}
	if pv.Spec.NodeAffinity = pvinfo.Affinity(node); node == "" {
		pv.Spec.NodeAffinity, from.Path = nil, recorded.Path
	}
	if old.Spec.NFS != nil {
		from.MountOptions = old.Spec.MountOptions
		pv.Spec.MountOptions, _ = splitMountOptions(old.Spec.MountOptions)
	}
	saved, err := json.Marshal(from)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, provisionedByAnnotation, volume.DriverName)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, originAnnotation, string(saved))
	pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
		Driver:           volume.DriverName,
		VolumeHandle:     string(recorded.ID),
		VolumeAttributes: map[string]string{"path": recorded.Path, "backend": string(recorded.Backend)},
		ReadOnly:         old.Spec.NFS != nil && old.Spec.NFS.ReadOnly,
	}}
	if size > old.Spec.Capacity.Storage().Value() {
		pv.Spec.Capacity[corev1.ResourceStorage] = *resource.NewQuantity(size, resource.BinarySI)
	}
	return pv, err
}

// handedBack is the PV that gives an adopted one back. Its size, policy and claim stay as they are now. The node
// is nil for a shared one.
func handedBack(ours *corev1.PersistentVolume, node *corev1.Node) (*corev1.PersistentVolume, error) {
	var from origin
	if err := json.Unmarshal([]byte(ours.Annotations[originAnnotation]), &from); err != nil ||
		from.Path == "" && (from.Affinity == nil || from.Affinity.Required == nil) {
		return nil, fmt.Errorf("its annotation %s is damaged", originAnnotation)
	}
	pv := ours.DeepCopy()
	delete(pv.Annotations, originAnnotation)
	pv.Annotations[provisionedByAnnotation] = from.Provisioner
	pv.Spec.PersistentVolumeSource, pv.Spec.NodeAffinity = from.Source, from.Affinity
	if from.Source.NFS != nil {
		pv.Spec.MountOptions = from.MountOptions
	}
	if node == nil || from.Path != "" {
		if node != nil || from.Path != pvinfo.Path(ours) {
			return nil, fmt.Errorf("it is no longer at %s, where its old provisioner had it",
				cmp.Or(from.Path, pvinfo.Path(pv)))
		}
		return pv, nil
	}
	if from.Node != node.Name || path.Clean(pvinfo.Path(pv)) != pvinfo.Path(ours) {
		return nil, fmt.Errorf("it is no longer at %s on node %s, where local-path had it", pvinfo.Path(pv), from.Node)
	}
	if slices.ContainsFunc(from.Affinity.Required.NodeSelectorTerms, func(t corev1.NodeSelectorTerm) bool {
		return len(t.MatchFields) > 0
	}) {
		// The scheduler ignores matchFields in a PV, and would send pods to other nodes.
		pv.Spec.NodeAffinity = pinned(corev1.LabelHostname, cmp.Or(node.Labels[corev1.LabelHostname], node.Name))
	}
	return pv, nil
}

func pinned(key, value string) *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{value}},
		},
	}}}}
}

// location is where a PV has its files, as the admission policy writes it.
func location(pv *corev1.PersistentVolume) string {
	if nfs := pv.Spec.NFS; nfs != nil {
		return nfs.Server + ":" + nfs.Path
	}
	return pvinfo.Path(pv)
}
