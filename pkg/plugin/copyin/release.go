package copyin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// PlanRelease gives a Step for each volume that the claims have left, also if a claim has gone since.
func (r *Request) PlanRelease(ctx context.Context) (steps []*Step, _ error) {
	records, err := r.unfinished(ctx)
	if err != nil {
		return nil, err
	}
	pvs, err := r.API.Volumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, claim := range r.Claims {
		if slices.ContainsFunc(records, func(found record) bool { return found.has(claim) }) {
			steps = append(steps, alone(Release, claim, Refused, "a copy of it is unfinished: run that command again"))
			continue
		}
		before := len(steps)
		for i := range pvs.Items {
			if pv := &pvs.Items[i]; isReleasable(pv, claim) {
				steps = append(steps, planRelease(pv, claim, pvs.Items))
			}
		}
		if len(steps) == before {
			steps = append(steps, alone(Release, claim, Unchanged, "no old volume is kept for it"))
		}
	}
	return steps, nil
}

// isReleasable is false for a kept PV that someone has given to a claim since.
func isReleasable(pv *corev1.PersistentVolume, claim volume.Claim) bool {
	uid := pv.Labels[v1alpha1.KeptForLabel]
	return uid != "" && pvinfo.Claim(pv) == claim && string(pv.Spec.ClaimRef.UID) == "kept-"+uid
}

func planRelease(pv *corev1.PersistentVolume, claim volume.Claim, all []corev1.PersistentVolume) *Step {
	v := Volume{Claim: claim, Driver: driverOf(pv), Kept: pv.Name, Erases: pv.Annotations[provisionedBy] != ""}
	step := &Step{Action: Release, State: Planned, Volumes: []Volume{v}}
	for i := range all {
		if other := &all[i]; v.Erases && other.Name != pv.Name && sameVolume(pv, other) {
			step.State, step.Reason = Refused, fmt.Sprintf("PV %s names the same volume, and would lose it", other.Name)
		}
	}
	return step
}

// release hands a kept volume to its own driver, as the deletion of its claim would have.
func (r *Request) release(ctx context.Context, step *Step, report func(Progress)) error {
	v := step.Volumes[0]
	report(Progress{Doing: "waiting for PV " + v.Kept + " to go"})
	return await(ctx, driverPatience, func(ctx context.Context) error {
		pv, err := r.pv(ctx, v.Kept)
		switch {
		case pv == nil:
			return err
		case !isReleasable(pv, v.Claim):
			return finalf("PV %s was given to a claim meanwhile", pv.Name)
		case !v.Erases:
			err = r.deletePV(ctx, pv)
		case pv.Spec.PersistentVolumeReclaimPolicy != erase:
			pv.Spec.PersistentVolumeReclaimPolicy = erase
			err = r.API.Volumes().Update(ctx, pv)
		}
		return cmp.Or(err, fmt.Errorf("%s has not removed PV %s: see `kubectl describe pv %[2]s`", v.Driver, pv.Name))
	})
}
