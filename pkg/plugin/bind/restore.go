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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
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
	if t.Replaced != nil && r.To.Name == "" && r.Name != string(t.ID) {
		return nil, fmt.Errorf("the trash has what a revert or a restore took from claim %s at %s: to put it back in "+
			"place, run `kubectl localpath revert -n %s %s --undo`, or else name a new claim after it", t.Claim,
			t.Deleted.Format(time.RFC3339), t.Claim.Namespace, t.Claim.Name)
	}
	if t.Diverged && r.To.Name == "" && r.Name != string(t.ID) {
		return nil, fmt.Errorf("the trash has the copy that a failover of claim %s left on node %s, which lacks all "+
			"later writes: to have it beside that claim, run `kubectl localpath trash restore -n %s %s %s-old`",
			t.Claim, t.Node, t.Claim.Namespace, t.ID, t.Claim.Name)
	}
	// While the old PV stands, the provisioner may repeat its delete.
	v := t.Record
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

// findPV reads the PV that a volume has, or would have. The copy that a move or a failover leaves has its
// successor's name, so its PV needs another.
func findPV(ctx context.Context, c inventory.Cluster, v inventory.Record) (string, *corev1.PersistentVolume, error) {
	nonce := strings.Split(string(v.ID), "-")[1]
	pvs, otherName := c.Kube.CoreV1().PersistentVolumes(), v.Name+"-"+nonce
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
		return !inventory.IsNamed(v.Volume, r.Namespace, r.Name) || v.Left && r.Name != string(v.ID)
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
	case pvinfo.ID(pv) != v.ID || pv.Annotations[v1alpha1.RestoredAnnotation] == "":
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
	p := &Plan{
		Volume: v.Name, Node: v.Node, Path: v.Path, Claim: r.target(v.Claim), cluster: c, restore: true, record: v,
	}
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
	p.pv = newPV(v)
	spec := &p.pv.Spec
	spec.StorageClassName = likeliestClass(ours, v.Volume, kept)
	p.asRecorded(v)
	spec.StorageClassName = cmp.Or(r.Class, spec.StorageClassName)
	if claim != nil {
		spec.StorageClassName = ptr.Deref(claim.Spec.StorageClassName, "")
		spec.AccessModes = writersFirst(claim.Spec.AccessModes)
	} else if r.AccessMode != "" {
		spec.AccessModes = []corev1.PersistentVolumeAccessMode{r.AccessMode}
	}
	i := slices.IndexFunc(ours, func(class storagev1.StorageClass) bool { return class.Name == spec.StorageClassName })
	if i >= 0 {
		spec.MountOptions = ours[i].MountOptions
		if !r.mayBeOrphan || r.Class != "" {
			spec.PersistentVolumeReclaimPolicy = policyOf(&ours[i])
		}
	} else if r.Class != "" {
		return nil, fmt.Errorf("%s has no class %q: see `kubectl get storageclass`", volume.DriverName, r.Class)
	}
	p.Policy = p.pv.Spec.PersistentVolumeReclaimPolicy
	p.reserve(p.pv)
	if err := p.checkClaim(ctx); err != nil {
		return nil, err
	}
	return p, p.createPV(ctx, metav1.DryRunAll)
}

// likeliestClass picks the class that most resembles the one that made a volume, which the trash kept for `kept`
// (0 is for good). A wrong pick costs no data: the volume's own record holds its kind of size and its time to keep.
func likeliestClass(classes []storagev1.StorageClass, v nodeapi.Volume, kept time.Duration) (name string) {
	best := -1
	for _, class := range classes {
		parsed, err := volume.ParseClass(class.Parameters)
		if err != nil {
			continue
		}
		score := Score(
			parsed.KeepSeconds != 0,
			v.Block || parsed.Hard == (v.Backend != volume.Dir && v.Backend != volume.Shared),
			max(parsed.KeepSeconds, 0) == int64(kept.Round(time.Second).Seconds()),
			parsed.NodePath == "" || parsed.NodePath == v.Disk,
			policyOf(&class) == corev1.PersistentVolumeReclaimDelete,
		)
		if score > best {
			best, name = score, class.Name
		}
	}
	return name
}

// Score ranks a class by the criteria that it meets. Each outweighs all those after it.
func Score(met ...bool) (score int) {
	for i, yes := range met {
		if yes {
			score += 1 << (len(met) - i)
		}
	}
	return score
}
