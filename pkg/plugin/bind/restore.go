package bind

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Restore asks for a volume back.
type Restore struct {
	Namespace, Name string       // as inventory.Called takes them
	To              volume.Claim // an empty field is as the volume had it

	// These are for a claim that has to be made. By default they are as the volume had them.
	Class      string
	AccessMode corev1.PersistentVolumeAccessMode

	mayBeOrphan bool // and so may have been under Retain
}

// PlanRestore checks that a volume in the trash can go to a claim, and changes nothing.
func PlanRestore(ctx context.Context, c inventory.Cluster, r Restore) (*Plan, error) {
	trash, err := c.Trash(ctx, metav1.NamespaceAll)
	if err != nil {
		return nil, err
	}
	t, err := inventory.Pick(trash, r.Namespace, r.Name)
	if _, missing := errors.AsType[*inventory.NotInTrashError](err); missing {
		return planResume(ctx, c, r, err)
	}
	if err != nil {
		return nil, err
	}
	// While the old PV stands, the provisioner may repeat its delete.
	v := inventory.Record{Node: t.Node, Volume: t.Record}
	name, _, err := findPV(ctx, c, v)
	if !apierrors.IsNotFound(err) {
		return nil, cmp.Or(err, fmt.Errorf("PV %s still exists: try again when it is gone, "+
			"or see `kubectl localpath explain pv/%[1]s`", name))
	}
	v.Name = name
	var kept time.Duration
	if !t.Expires.IsZero() {
		kept = t.Expires.Sub(t.Deleted)
	}
	return planNewPV(ctx, c, r, v, kept)
}

// findPV reads the PV that a volume has, or would have. The copy that a move leaves has its successor's name,
// so its PV needs another.
func findPV(ctx context.Context, c inventory.Cluster, v inventory.Record) (string, *corev1.PersistentVolume, error) {
	// the id's nonce
	pvs, otherName := c.Kube.CoreV1().PersistentVolumes(), v.Name+"-"+strings.Split(string(v.ID), "-")[1]
	other, otherErr := pvs.Get(ctx, otherName, metav1.GetOptions{})
	if !apierrors.IsNotFound(otherErr) {
		return otherName, other, otherErr
	}
	pv, err := pvs.Get(ctx, v.Name, metav1.GetOptions{})
	if err == nil && pvinfo.ID(pv) != "" && pvinfo.ID(pv) != v.ID {
		return otherName, nil, otherErr
	}
	return v.Name, pv, err
}

// planResume takes up a restore that got as far as emptying the trash. An orphaned record looks the same, and is served
// too.
func planResume(ctx context.Context, c inventory.Cluster, r Restore, notFound error) (*Plan, error) {
	records, err := c.Records(ctx)
	if err != nil {
		return nil, err
	}
	found := slices.DeleteFunc(records.Items, func(v inventory.Record) bool {
		return !inventory.Called(v.Volume, r.Namespace, r.Name)
	})
	if len(found) == 0 {
		return nil, notFound
	}
	if len(found) > 1 {
		return nil, fmt.Errorf("%w\nTo finish a restore, name its volume's id, "+
			"from `kubectl localpath volumes --orphans -o wide`", notFound)
	}
	v := found[0]
	name, pv, err := findPV(ctx, c, v)
	switch {
	case apierrors.IsNotFound(err):
		if err := c.CheckUnowned(ctx, v); err != nil {
			return nil, err
		}
		r.mayBeOrphan, v.Name = true, name
		return planNewPV(ctx, c, r, v, 0)
	case err != nil:
		return nil, err
	case pvinfo.ID(pv) != v.ID || pv.Annotations[restoredMark] == "":
		return nil, fmt.Errorf("%q is not in the trash: PV %s exists, and is %s", r.Name, pv.Name, pv.Status.Phase)
	}
	return PlanRebind(ctx, c, pv.Name, r.target(v.Claim))
}

func (r Restore) target(old volume.Claim) volume.Claim {
	return volume.Claim{
		Namespace: cmp.Or(r.To.Namespace, old.Namespace, r.Namespace), Name: cmp.Or(r.To.Name, old.Name),
	}
}

func planNewPV(
	ctx context.Context, c inventory.Cluster, r Restore, v inventory.Record, kept time.Duration,
) (*Plan, error) {
	p := &Plan{Volume: v.Name, Node: v.Node, Path: v.Path, Claim: r.target(v.Claim), cluster: c, restore: true}
	if p.Claim.Name == "" {
		return nil, fmt.Errorf("volume %s had no claim: name one after it", v.Name)
	}
	claim, err := p.getClaim(ctx, p.Claim)
	if err != nil {
		return nil, err
	}
	classes, err := c.Kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	ours := slices.DeleteFunc(classes.Items, func(class storagev1.StorageClass) bool {
		return class.Provisioner != volume.DriverName
	})
	p.pv = newPV(v, corev1.ReadWriteOnce)
	p.pv.Spec.StorageClassName = likeliestClass(ours, v.Volume, kept)
	p.asRecorded(v)
	if p.pv.Spec.StorageClassName = cmp.Or(r.Class, p.pv.Spec.StorageClassName); r.AccessMode != "" {
		p.pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{r.AccessMode}
	}
	if claim != nil {
		p.pv.Spec.StorageClassName, p.pv.Spec.AccessModes = ptr.Deref(claim.Spec.StorageClassName,
			""), writersFirst(claim.Spec.AccessModes)
	}
	if i := slices.IndexFunc(ours, func(class storagev1.StorageClass) bool {
		return class.Name == p.pv.Spec.StorageClassName
	}); i >= 0 {
		p.pv.Spec.MountOptions = ours[i].MountOptions
		if !r.mayBeOrphan || r.Class != "" {
			p.pv.Spec.PersistentVolumeReclaimPolicy = ptr.Deref(ours[i].ReclaimPolicy,
				corev1.PersistentVolumeReclaimDelete)
		}
	} else if r.Class != "" {
		return nil, fmt.Errorf("%s has no class %q: see `kubectl get storageclass`", volume.DriverName, r.Class)
	}
	p.Policy = p.pv.Spec.PersistentVolumeReclaimPolicy
	p.reserve(p.pv)
	if err := p.checkClaim(ctx); err != nil {
		return nil, err
	}
	if _, err := c.Kube.CoreV1().PersistentVolumes().Create(ctx,
		p.pv, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}); err != nil {
		return nil, fmt.Errorf("PV %s cannot be made: %w", p.Volume, err)
	}
	return p, nil
}

// CreatePV gives a PV of a class to a volume that its node has just made, and reserves it for the claim that the volume
// names. PlanRebind takes it from there. A dry run tries the claim as well.
func CreatePV(ctx context.Context, c inventory.Cluster, v inventory.Record, class *storagev1.StorageClass,
	access corev1.PersistentVolumeAccessMode, dryRun ...string,
) error {
	p := &Plan{Volume: v.Name, Claim: v.Claim, cluster: c, pv: newPV(v, access)}
	delete(p.pv.Annotations, restoredMark)
	p.pv.Spec.StorageClassName, p.pv.Spec.MountOptions = class.Name, class.MountOptions
	p.pv.Spec.PersistentVolumeReclaimPolicy = ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	p.reserve(p.pv)
	if len(dryRun) > 0 {
		if err := p.createClaim(ctx, dryRun...); err != nil {
			return err
		}
	}
	if _, err := c.Kube.CoreV1().PersistentVolumes().Create(ctx,
		p.pv, metav1.CreateOptions{DryRun: dryRun}); err != nil {
		return fmt.Errorf("PV %s cannot be made: %w", p.Volume, err)
	}
	return nil
}

func newPV(v inventory.Record, access corev1.PersistentVolumeAccessMode) *corev1.PersistentVolume {
	mode := corev1.PersistentVolumeFilesystem
	if v.Block {
		mode = corev1.PersistentVolumeBlock
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name:        v.Name,
			Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": volume.DriverName, restoredMark: "true"},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: corev1.ResourceList{
				corev1.ResourceStorage: *resource.NewQuantity(v.Size, resource.BinarySI),
			},
			AccessModes:                   []corev1.PersistentVolumeAccessMode{access},
			VolumeMode:                    &mode,
			NodeAffinity:                  pvinfo.Affinity(v.Node),
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: volume.DriverName, VolumeHandle: string(v.ID),
				VolumeAttributes: map[string]string{"path": v.Path, "backend": string(v.Backend)},
			}},
		},
	}
}

// writersFirst keeps a volume writable: the kubelet mounts by a PV's first access mode.
func writersFirst(modes []corev1.PersistentVolumeAccessMode) []corev1.PersistentVolumeAccessMode {
	ordered := slices.DeleteFunc(slices.Clone(modes), func(m corev1.PersistentVolumeAccessMode) bool {
		return m == corev1.ReadOnlyMany
	})
	if len(ordered) < len(modes) {
		ordered = append(ordered, corev1.ReadOnlyMany)
	}
	return ordered
}

// likeliestClass picks the class that most resembles the one that made a volume, which was kept for so long, or for
// good if 0. A wrong pick costs no data: the volume's own record says how it is sized and how long it is kept.
func likeliestClass(classes []storagev1.StorageClass, v nodeapi.Volume, kept time.Duration) (name string) {
	best := -1
	for _, class := range classes {
		parsed, err := volume.ParseClass(class.Parameters)
		if err != nil {
			continue
		}
		score := 0
		for _, alike := range []bool{ // the weightiest first
			parsed.KeepSeconds != 0,
			v.Block || parsed.Hard == (v.Backend != volume.Dir),
			max(parsed.KeepSeconds, 0) == int64(kept.Round(time.Second).Seconds()),
			parsed.NodePath == "" || parsed.NodePath == v.Disk,
			ptr.Deref(class.ReclaimPolicy,
				corev1.PersistentVolumeReclaimDelete) == corev1.PersistentVolumeReclaimDelete,
		} {
			if score *= 2; alike {
				score++
			}
		}
		if score > best {
			best, name = score, class.Name
		}
	}
	return name
}

// restoreVolume comes before the PV, which cannot be edited and has to hold the path that the node now picks.
func (p *Plan) restoreVolume(ctx context.Context) error {
	var restored nodeapi.Volume
	if err := p.cluster.Nodes.Run(ctx, p.Node, nil, &restored, "restore", string(pvinfo.ID(p.pv))); err != nil {
		return err
	}
	p.Path, p.pv.Spec.CSI.VolumeAttributes["path"] = restored.Path, restored.Path
	_, err := p.cluster.Kube.CoreV1().PersistentVolumes().Create(ctx, p.pv, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("volume %s is out of the trash and has no PV yet: run this again\n%w", p.Volume, err)
	}
	return nil
}
