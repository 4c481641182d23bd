package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pollInterval   = 200 * time.Millisecond
	deletePatience = 2 * time.Minute
)

// ourFinalizers wait for the node's provisioner, or for a claim that has gone by then. Kubernetes would take its own
// off too, but at 20 writes a second.
var ourFinalizers = []string{"external-provisioner.volume.kubernetes.io/finalizer", "kubernetes.io/pv-protection"}

// Apply frees all of it. Every PV is Retain before any claim goes, so a node that returns at any moment erases nothing.
// The PVs go last, because they are how a second run finds the rest.
func (f *Forgetting) Apply(ctx context.Context) error {
	placed := slices.DeleteFunc(slices.Clone(f.Pods), func(p Pod) bool { return p.object.Spec.NodeName == "" })
	for _, step := range []func() error{
		func() error { return f.markNode(ctx) },
		func() error { return each(ctx, f.Volumes, f.retain) },
		func() error { return each(ctx, f.Snapshots, f.dropSnapshot) },
		func() error { return each(ctx, f.Waiting, f.unselect) },
		func() error { return each(ctx, f.Volumes, f.deleteClaim) },
		func() error { return each(ctx, placed, f.world.deletePod) },
		func() error { return each(ctx, f.Volumes, f.awaitClaim) },
		func() error { return each(ctx, f.Pods, f.world.deletePod) },
		func() error { return each(ctx, f.Volumes, f.dropPV) },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("%w\nNo data was erased. Run this again to finish", err)
		}
	}
	f.Done = true
	return nil
}

// markNode looks once more, since a user may have been long in confirming.
func (f *Forgetting) markNode(ctx context.Context) error {
	members := f.world.cluster.Kube.CoreV1().Nodes()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := members.Get(ctx, f.Node, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		if err = cmp.Or(err, f.checkGone(node)); err != nil {
			return err
		}
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, v1alpha1.ForgottenAnnotation,
			time.Now().UTC().Format(time.RFC3339))
		_, err = members.Update(ctx, node, metav1.UpdateOptions{})
		return err
	})
}

// changePV edits the very PV that was planned for. It reports whether that still exists.
func (f *Forgetting) changePV(
	ctx context.Context, s Stranded, edit func(*corev1.PersistentVolume),
) (exists bool, err error) {
	pvs := f.world.cluster.Kube.CoreV1().PersistentVolumes()
	err = retry.RetryOnConflict(wait.Backoff{Steps: 20}, func() error {
		pv, err := pvs.Get(ctx, s.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if pv.UID != s.pv.UID {
			return fmt.Errorf("PV %s was replaced meanwhile", s.Name)
		}
		edit(pv)
		_, err = pvs.Update(ctx, pv, metav1.UpdateOptions{})
		return err
	})
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return true, err
}

func (f *Forgetting) retain(ctx context.Context, s Stranded) error {
	exists, err := f.changePV(ctx, s, func(pv *corev1.PersistentVolume) {
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	})
	if !exists && s.claim != nil {
		return fmt.Errorf("PV %s was deleted meanwhile, or is being replaced", s.Name)
	}
	return err
}

func (f *Forgetting) dropSnapshot(ctx context.Context, s Snapshot) error {
	if err := f.world.cluster.AbandonContent(ctx, s.content); err != nil {
		return fmt.Errorf("free snapshot %s/%s: %w", s.Namespace, s.Name, err)
	}
	return nil
}

func (f *Forgetting) unselect(ctx context.Context, name volume.Claim) error {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: null}}}`, pvinfo.SelectedNode)
	_, err := f.world.cluster.Kube.CoreV1().PersistentVolumeClaims(name.Namespace).Patch(ctx, name.Name,
		types.MergePatchType, patch, metav1.PatchOptions{})
	return unlessGone(err)
}

func (f *Forgetting) deleteClaim(ctx context.Context, s Stranded) error {
	if s.claim == nil {
		return nil
	}
	return unlessGone(f.world.cluster.Kube.CoreV1().PersistentVolumeClaims(s.Claim.Namespace).Delete(ctx, s.Claim.Name,
		sameObject(s.claim)))
}

func (f *Forgetting) awaitClaim(ctx context.Context, s Stranded) error {
	if s.claim == nil {
		return nil
	}
	err := wait.PollUntilContextTimeout(ctx, pollInterval, deletePatience,
		true, func(ctx context.Context) (bool, error) {
			claim, err := f.world.cluster.Kube.CoreV1().PersistentVolumeClaims(s.Claim.Namespace).Get(ctx, s.Claim.Name,
				metav1.GetOptions{})
			return err != nil || claim.UID != s.claim.UID, unlessGone(err)
		})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("claim %s has not gone within %v: see `kubectl localpath explain -n %s %s`", s.Claim,
			deletePatience, s.Claim.Namespace, s.Claim.Name)
	}
	return err
}

// dropPV leaves a finalizer that is someone else's to its owner.
func (f *Forgetting) dropPV(ctx context.Context, s Stranded) error {
	if err := unlessGone(f.world.cluster.Kube.CoreV1().PersistentVolumes().Delete(ctx, s.Name,
		sameObject(s.pv))); err != nil {
		return err
	}
	_, err := f.changePV(ctx, s, func(pv *corev1.PersistentVolume) {
		pv.Finalizers = slices.DeleteFunc(pv.Finalizers, func(name string) bool {
			return slices.Contains(ourFinalizers, name)
		})
	})
	return err
}
