// Package bind attaches a Released PV, or a volume in the trash, to a claim.
//
// The PV is reserved by the claim's name alone and under Retain. Kubernetes itself fills in the claim's UID, and only
// when both are Bound does the PV get its final policy. So no interruption can get the data deleted.
package bind

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Plan says which volume goes to which claim. Its JSON is the plugin's output: add fields, never change them.
type Plan struct {
	Volume       string                               `json:"volume"`
	Node         string                               `json:"node"` // empty for a shared volume
	Path         string                               `json:"path"`
	Size         int64                                `json:"sizeBytes"`
	Claim        volume.Claim                         `json:"claim"`
	CreatesClaim bool                                 `json:"createsClaim"`
	Class        string                               `json:"storageClass"`
	Policy       corev1.PersistentVolumeReclaimPolicy `json:"reclaimPolicy"`
	Done         bool                                 `json:"done"`

	cluster inventory.Cluster
	pv      *corev1.PersistentVolume // as it is or, when restoring, as it will be
	restore bool                     // the PV is yet to be made
	record  inventory.Record
	// These are of a claim that has to be made.
	labels, annotations map[string]string
	request             int64 // what it first asked for, since its manifest could not lower a larger request
}

// PlanRebind checks that a PV can go to a claim, and changes nothing.
func PlanRebind(ctx context.Context, c inventory.Cluster, name string, claim volume.Claim) (*Plan, error) {
	pv, err := c.Kube.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("there is no PV %q: see `kubectl localpath volumes -A`, "+
			"and `kubectl localpath trash list -A`", name)
	}
	if err != nil {
		return nil, err
	}
	if pvinfo.ID(pv) == "" {
		return nil, fmt.Errorf("PV %s is not a volume of %s: to free it for another claim, remove its spec.claimRef",
			name, volume.DriverName)
	}
	p := &Plan{Volume: name, Claim: claim, cluster: c, pv: pv, Policy: finalPolicy(pv)}
	if err := p.checkFree(ctx, pv); err != nil {
		return nil, err
	}
	if err := p.findData(ctx); err != nil {
		return nil, err
	}
	return p, p.checkClaim(ctx)
}

func finalPolicy(pv *corev1.PersistentVolume) corev1.PersistentVolumeReclaimPolicy {
	return cmp.Or(corev1.PersistentVolumeReclaimPolicy(pv.Annotations[v1alpha1.PendingPolicyAnnotation]),
		pv.Spec.PersistentVolumeReclaimPolicy)
}

// findData makes sure that the PV's node has its files, so that no claim is bound to nothing.
func (p *Plan) findData(ctx context.Context) error {
	if pvinfo.Shared(p.pv) {
		return p.findSharedData(ctx)
	}
	all, err := p.cluster.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	node, name := pvinfo.NewIndex(all.Items).Node(p.pv)
	if node == nil {
		return fmt.Errorf("PV %s is on node %q, which is not in the cluster: see `kubectl localpath explain pv/%[1]s`",
			p.Volume, name)
	}
	p.Node, p.cluster.Node = name, name
	records, err := p.cluster.Records(ctx)
	if err != nil {
		return err
	}
	if len(records.Unreachable) > 0 {
		return fmt.Errorf("PV %s is on node %s, which is unreachable: %s", p.Volume,
			name, records.Unreachable[0].Reason)
	}
	i := slices.IndexFunc(records.Items, func(r inventory.Record) bool { return r.ID == pvinfo.ID(p.pv) })
	if i < 0 || records.Items[i].Problem != "" {
		return fmt.Errorf("node %s does not have the data of PV %s: see `kubectl localpath explain pv/%[2]s`",
			name, p.Volume)
	}
	p.record, p.Path = records.Items[i], records.Items[i].Path
	return nil
}

func (p *Plan) findSharedData(ctx context.Context) error {
	shared, err := p.cluster.Shared(ctx)
	if err != nil {
		return err
	}
	if p.record, err = shared.Find(pvinfo.ID(p.pv), pvinfo.Path(p.pv)); err == nil && p.record.Problem != "" {
		err = errors.New(p.record.Problem)
	}
	if err != nil {
		return fmt.Errorf("the data of PV %s cannot be had: %w", p.Volume, err)
	}
	p.Path = p.record.Path
	return nil
}

// checkFree refuses a PV that is another claim's, or is on its way out.
func (p *Plan) checkFree(ctx context.Context, pv *corev1.PersistentVolume) error {
	holder, ref := pvinfo.Claim(pv), pv.Spec.ClaimRef
	switch copying := pvinfo.CheckNoCopy(pv, nil); {
	case copying != nil:
		return copying
	case pv.DeletionTimestamp != nil:
		return fmt.Errorf("PV %s is being deleted: see `kubectl localpath explain pv/%[1]s`", pv.Name)
	case ref == nil:
		return nil
	case ref.UID == "" && holder != p.Claim && pv.Annotations[v1alpha1.PendingPolicyAnnotation] == "":
		return fmt.Errorf("PV %s is reserved for claim %s: remove its spec.claimRef to lift that", pv.Name, holder)
	case ref.UID == "":
		return nil
	}
	claim, err := p.getClaim(ctx, holder)
	if err != nil {
		return err
	}
	held := claim != nil && claim.UID == ref.UID && (claim.Spec.VolumeName == "" || claim.Spec.VolumeName == pv.Name)
	switch {
	case held && holder != p.Claim:
		return fmt.Errorf("PV %s is bound to claim %s: only a volume whose claim is gone can be given to another",
			pv.Name, holder)
	case !held && pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return fmt.Errorf("PV %s is released under policy %s, so its data may be erased at any moment. "+
			"To save what is there, first run\n"+
			`  kubectl patch pv %[1]s -p '{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}'`, pv.Name,
			pv.Spec.PersistentVolumeReclaimPolicy)
	}
	return nil
}

// getClaim gives nil for a claim that does not exist.
func (p *Plan) getClaim(ctx context.Context, name volume.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := p.cluster.Kube.CoreV1().PersistentVolumeClaims(name.Namespace).Get(ctx, name.Name,
		metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return claim, err
}

// checkClaim tries a new claim on the API server, so that a bad name, a missing namespace or a quota stops us before
// any change.
func (p *Plan) checkClaim(ctx context.Context) error {
	p.Size, p.Class = p.pv.Spec.Capacity.Storage().Value(), p.pv.Spec.StorageClassName
	claim, err := p.getClaim(ctx, p.Claim)
	if err != nil {
		return err
	}
	if claim != nil {
		p.Class = ptr.Deref(claim.Spec.StorageClassName, "")
		if mismatch := p.checkFit(claim); mismatch != nil {
			return mismatch
		}
		return nil
	}
	p.CreatesClaim = true
	return p.createClaim(ctx, metav1.DryRunAll)
}

// checkFit checks that the claim matches the PV, which Kubernetes skips in part for a PV that is reserved for it.
func (p *Plan) checkFit(claim *corev1.PersistentVolumeClaim) *MismatchError {
	if claim == nil {
		return nil // it is made to fit
	}
	pv, asked := p.pv.Spec, claim.Spec
	mode := ptr.Deref(pv.VolumeMode, corev1.PersistentVolumeFilesystem)
	var why string
	switch {
	case claim.DeletionTimestamp != nil:
		why = "is being deleted"
	case asked.VolumeName != "" && asked.VolumeName != p.Volume:
		why = "already has PV " + asked.VolumeName
	case claim.Status.Phase == corev1.ClaimBound:
		return nil
	case claim.Status.Phase == corev1.ClaimLost && pv.ClaimRef != nil && pv.ClaimRef.UID == claim.UID:
		return nil
	case claim.Status.Phase == corev1.ClaimLost:
		why = "is Lost, and Kubernetes binds only a new claim by its name"
	case asked.Resources.Requests.Storage().Cmp(*pv.Capacity.Storage()) > 0:
		why = fmt.Sprintf("asks for %s, and the volume has %s", asked.Resources.Requests.Storage(),
			pv.Capacity.Storage())
	case ptr.Deref(asked.VolumeMode, corev1.PersistentVolumeFilesystem) != mode:
		why = fmt.Sprintf("does not have the volume's volumeMode, %s", mode)
	case slices.ContainsFunc(asked.AccessModes, func(m corev1.PersistentVolumeAccessMode) bool {
		return !slices.Contains(pv.AccessModes, m)
	}):
		why = fmt.Sprintf("asks for %v, and the volume has %v", asked.AccessModes, pv.AccessModes)
	default:
		return nil
	}
	return &MismatchError{p.Claim, why}
}

// MismatchError says why an existing claim cannot take a volume.
type MismatchError struct {
	Claim volume.Claim
	Why   string // follows the claim's name in a sentence
}

func (e *MismatchError) Error() string {
	return fmt.Sprintf("claim %s %s: name a new claim, or run this again when that one is gone", e.Claim, e.Why)
}

func (p *Plan) createClaim(ctx context.Context, dryRun ...string) error {
	requests := p.pv.Spec.Capacity
	if p.request > 0 {
		requests = storage(p.request)
	}
	_, err := p.cluster.Kube.CoreV1().PersistentVolumeClaims(p.Claim.Namespace).Create(ctx,
		&corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: p.Claim.Name, Labels: p.labels, Annotations: p.annotations},
			Spec: corev1.PersistentVolumeClaimSpec{
				VolumeName: p.Volume, StorageClassName: &p.pv.Spec.StorageClassName,
				AccessModes: p.pv.Spec.AccessModes, VolumeMode: p.pv.Spec.VolumeMode,
				Resources: corev1.VolumeResourceRequirements{Requests: requests},
			},
		}, metav1.CreateOptions{DryRun: dryRun})
	if err != nil {
		return fmt.Errorf("claim %s cannot be made: %w", p.Claim, err)
	}
	return nil
}
