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

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pollInterval = 200 * time.Millisecond
	bindPatience = 3 * time.Minute
	// After a lost race, and for a Lost claim, Kubernetes looks again only in up to 15 s, or when the claim changes.
	nudgeAfter = 2 * time.Second
	nudgeMark  = volume.DriverName + "/rebound-to"
)

// Apply carries the plan out. After any failure the data is safe, and the same command finishes the work.
func (p *Plan) Apply(ctx context.Context) error {
	if p.restore {
		if err := p.restoreVolume(ctx); err != nil {
			return err
		}
	}
	start := time.Now()
	err := wait.PollUntilContextTimeout(ctx, pollInterval, bindPatience, true, func(ctx context.Context) (bool, error) {
		done, err := p.step(ctx, time.Since(start) > nudgeAfter)
		if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return done, err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("claim %s did not bind within %v: see `kubectl localpath explain -n %s %s`",
			p.Claim, bindPatience, p.Claim.Namespace, p.Claim.Name)
	}
	if err != nil {
		return fmt.Errorf("%w\nThe data is kept, in PV %s", err, p.Volume)
	}
	if err := p.cluster.Nodes.Run(ctx, p.Node, nil, nil, "assign", string(pvinfo.ID(p.pv)),
		p.Claim.String()); err != nil {
		return fmt.Errorf("claim %s is bound, but its node has not noted that: run this again\n%w", p.Claim, err)
	}
	p.Done = true
	return nil
}

// step reads the PV and the claim, checks both anew, and makes the next change. Each write names the version that it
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
	if err == nil && claim != nil {
		err = p.checkFit(claim)
	}
	if err != nil {
		return false, err
	}
	ref := pv.Spec.ClaimRef
	paired := ref != nil && claim != nil && ref.UID == claim.UID
	switch {
	case paired && pv.Status.Phase == corev1.VolumeBound && claim.Status.Phase == corev1.ClaimBound:
		if pv.Annotations[pendingPolicy] != "" {
			pv.Spec.PersistentVolumeReclaimPolicy = lastingPolicy(pv)
			delete(pv.Annotations, pendingPolicy)
			_, err = core.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
		}
		return err == nil, err
	case overdue && claim != nil && claim.Spec.VolumeName == p.Volume && pvinfo.Claim(pv) == p.Claim &&
		claim.Annotations[nudgeMark] != string(pv.UID):
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, nudgeMark, string(pv.UID))
		_, err = core.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	case paired:
	case pvinfo.Claim(pv) != p.Claim || ref.UID != "" || pv.Annotations[pendingPolicy] == "":
		p.reserve(pv)
		_, err = core.PersistentVolumes().Update(ctx, pv, metav1.UpdateOptions{})
	// a claim that Kubernetes sees before the reservation waits for its next round
	case pv.Status.Phase != corev1.VolumeAvailable:
	case claim == nil:
		err = p.createClaim(ctx)
	case claim.Spec.VolumeName == "":
		claim.Spec.VolumeName = p.Volume // which also ends its provisioning
		_, err = core.PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{})
	}
	return false, err
}

func (p *Plan) reserve(pv *corev1.PersistentVolume) {
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, pendingPolicy, string(lastingPolicy(pv)))
	delete(pv.Annotations, "pv.kubernetes.io/bound-by-controller") // or Kubernetes may take the reservation back
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	pv.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: p.Claim.Namespace, Name: p.Claim.Name,
	}
}
