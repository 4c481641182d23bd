package bind

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
)

const (
	pollInterval = 200 * time.Millisecond
	bindTimeout  = 3 * time.Minute
	// After a lost race, and for a Lost claim, Kubernetes looks again only in up to 15 s, or when the claim changes.
	stallTimeout = 2 * time.Second
)

// Apply carries the plan out. After any failure the data is safe, and the same command finishes the work.
func (p *Plan) Apply(ctx context.Context) error {
	if p.record.Left { // only this cluster's volumes can be restored or mounted
		if err := p.assign(ctx); err != nil {
			return err
		}
	}
	if p.restore {
		if err := p.restoreVolume(ctx); err != nil {
			return err
		}
	}
	start := time.Now()
	err := wait.PollUntilContextTimeout(ctx, pollInterval, bindTimeout, true, func(ctx context.Context) (bool, error) {
		done, err := p.step(ctx, time.Since(start) > stallTimeout)
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return done, err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("claim %s did not bind within %v: see `kubectl localpath explain -n %s %s`",
			p.Claim, bindTimeout, p.Claim.Namespace, p.Claim.Name)
	}
	if err != nil {
		return fmt.Errorf("%w\nThe data is kept, in PV %s", err, p.Volume)
	}
	if err := p.assign(ctx); err != nil {
		return fmt.Errorf("claim %s is bound, but its node has not noted that: run this again\n%w", p.Claim, err)
	}
	p.Done = true
	return nil
}

func (p *Plan) assign(ctx context.Context) error {
	return p.cluster.Nodes.Run(ctx, p.record.Server(), nil, nil, "assign", string(pvinfo.ID(p.pv)), p.Claim.String())
}

// state is how far a PV and its claim are on their way to each other.
type state int

const (
	unreserved   state = iota // the PV is not yet held for the claim's name
	claimMissing              // the PV is reserved and Available, and the claim does not exist
	claimPending              // likewise, and the claim names no PV
	waiting                   // the next change is Kubernetes'
	stalled                   // that change is overdue
	bound                     // both are Bound, and only the PV's policy may be left to set
)

// stateOf takes nil for a claim that does not exist.
func (p *Plan) stateOf(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, overdue bool) state {
	ref := pv.Spec.ClaimRef
	paired := ref != nil && claim != nil && ref.UID == claim.UID
	switch {
	case paired && pv.Status.Phase == corev1.VolumeBound && claim.Status.Phase == corev1.ClaimBound:
		return bound
	case overdue && claim != nil && claim.Spec.VolumeName == p.Volume && pvinfo.Claim(pv) == p.Claim &&
		claim.Annotations[v1alpha1.ReboundToAnnotation] != string(pv.UID):
		return stalled
	case paired:
		return waiting
	case pvinfo.Claim(pv) != p.Claim || ref.UID != "" || pv.Annotations[v1alpha1.PendingPolicyAnnotation] == "":
		return unreserved
	case pv.Status.Phase != corev1.VolumeAvailable:
		return waiting // a claim that Kubernetes saw before the reservation would wait for its next sync
	case claim == nil:
		return claimMissing
	case claim.Spec.VolumeName == "":
		return claimPending
	}
	return waiting
}

// step reads the PV and the claim, checks both again, and makes the next change. Each write names the version that it
// read.
func (p *Plan) step(ctx context.Context, overdue bool) (done bool, err error) {
	core := p.cluster.Kube.CoreV1()
	pv, err := core.PersistentVolumes().Get(ctx, p.Volume, metav1.GetOptions{})
	if err != nil {
		return false, err
	}
	if pvinfo.ID(pv) != pvinfo.ID(p.pv) {
		return false, fmt.Errorf("PV %s now names another volume", p.Volume)
	}
	if err := p.checkFree(ctx, pv); err != nil {
		return false, err
	}
	claim, err := p.getClaim(ctx, p.Claim)
	if err != nil {
		return false, err
	}
	if mismatch := p.checkFit(claim); mismatch != nil {
		return false, mismatch
	}
	switch p.stateOf(pv, claim, overdue) {
	case unreserved:
		p.reserve(pv)
		_, err = core.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
	case claimMissing:
		err = p.createClaim(ctx)
	case claimPending:
		claim.Spec.VolumeName = p.Volume // which also ends its provisioning
		_, err = core.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	case waiting:
	case stalled:
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, v1alpha1.ReboundToAnnotation, string(pv.UID))
		_, err = core.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	case bound:
		if pv.Annotations[v1alpha1.PendingPolicyAnnotation] != "" {
			pv.Spec.PersistentVolumeReclaimPolicy = finalPolicy(pv)
			delete(pv.Annotations, v1alpha1.PendingPolicyAnnotation)
			_, err = core.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
		}
		return err == nil, err
	}
	return false, err
}

func (p *Plan) reserve(pv *corev1.PersistentVolume) {
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, v1alpha1.PendingPolicyAnnotation, string(finalPolicy(pv)))
	delete(pv.Annotations, "pv.kubernetes.io/bound-by-controller") // or Kubernetes may take the reservation back
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: p.Claim.Namespace, Name: p.Claim.Name,
	}
}

// restoreVolume comes before the PV, which cannot be edited and has to hold the path that the node now picks.
func (p *Plan) restoreVolume(ctx context.Context) error {
	var restored nodeapi.Volume
	err := p.cluster.Nodes.Run(ctx, p.record.Server(), nil, &restored, "restore", string(pvinfo.ID(p.pv)))
	if err != nil {
		return err
	}
	p.Path, p.pv.Spec.CSI.VolumeAttributes["path"] = restored.Path, restored.Path
	p.pv.Spec.CSI.VolumeHandle = string(restored.ID) // another one, if a standby or a failover has its name
	_, err = p.cluster.Kube.CoreV1().PersistentVolumes().Create(ctx, p.pv, metav1.CreateOptions{})
	if kube.IgnoreExists(err) != nil {
		return fmt.Errorf("volume %s is out of the trash and has no PV yet: run this again\n%w", p.Volume, err)
	}
	return nil
}
