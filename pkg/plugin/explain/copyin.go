package explain

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
)

// copies lists each unfinished `adopt --copy`. Like moves, it asks only for a user who may read PVs.
func (e *explainer) copies() (copies []inventory.UnfinishedCopy, known bool) {
	const key = "unfinished copies"
	_, tried := e.cache[key]
	if _, mayAsk := e.pvs(); mayAsk && !tried {
		e.cache[key] = nil
		if found, err := e.UnfinishedCopies(e.ctx); e.readable(key, err) {
			e.cache[key] = found
		}
	}
	copies, known = e.cache[key].([]inventory.UnfinishedCopy)
	return copies, known
}

// findCopy gives the copy that matches, or nil.
func (e *explainer) findCopy(matches func(inventory.UnfinishedCopy) bool) *inventory.UnfinishedCopy {
	copies, _ := e.copies()
	if i := slices.IndexFunc(copies, matches); i >= 0 {
		return &copies[i]
	}
	return nil
}

// claimInCopy also knows the claims that a copy has made for itself. It reports whether there is no more to say.
func (e *explainer) claimInCopy(claim *corev1.PersistentVolumeClaim) bool {
	found := e.findCopy(func(u inventory.UnfinishedCopy) bool {
		return claim.Namespace == v1alpha1.Namespace && claim.Labels[v1alpha1.CopyLabel] == u.Name ||
			slices.ContainsFunc(u.Claims, func(c inventory.CopiedClaim) bool {
				return c.Claim == claims.Key(claim) && c.UID == claim.UID
			})
	})
	if found == nil {
		return false
	}
	if claim.Status.Phase != corev1.ClaimLost {
		e.add(inCopy("Claim "+claim.Name, found))
		return false
	}
	f := inCopy("", found)
	f.Reason, f.Cause = StoppedForCopy, stoppedForCopy(claim)
	return e.add(f)
}

func stoppedForCopy(claim *corev1.PersistentVolumeClaim) string {
	return fmt.Sprintf("Claim %s is Lost, and its pods cannot start, while `adopt --copy` changes its volume. "+
		"No data is lost: do not delete the claim.", claim.Name)
}

// absentClaimInCopy is for a claim that was deleted in the middle of a copy.
func (e *explainer) absentClaimInCopy(name string) bool {
	found := e.findCopy(func(u inventory.UnfinishedCopy) bool {
		return slices.ContainsFunc(u.Claims, func(c inventory.CopiedClaim) bool {
			return c.Claim.Namespace == e.namespace && c.Claim.Name == name
		})
	})
	return found != nil && e.add(inCopy("Claim "+name+" was deleted. Its data is kept, and", found))
}

func (e *explainer) pvInCopy(pv *corev1.PersistentVolume) bool {
	found := e.findCopy(func(u inventory.UnfinishedCopy) bool {
		return u.HasPV(pv.Name) || pv.Annotations[v1alpha1.CopyingAnnotation] == u.Name
	})
	return found != nil && e.add(inCopy("PV "+pv.Name, found))
}

func inCopy(subject string, u *inventory.UnfinishedCopy) Finding {
	f := Finding{
		Reason: CopyUnfinished, Cause: subject + " is in an `adopt --copy` that has not finished.",
		Details: []string{"The switch has begun, so it can only be finished"},
		Remedy:  "If that command still runs, let it end. Otherwise finish it:", Command: u.Finish(),
	}
	if cancel := u.Cancel(); cancel != "" {
		f.Details = []string{"To give it up, and keep the present volume: `" + cancel + "`"}
	}
	return f
}

// stoppedByEvents is for a user who may not read the copies, and so cannot tell which way one goes.
func (e *explainer) stoppedByEvents(claim *corev1.PersistentVolumeClaim) bool {
	if _, known := e.copies(); known {
		return false
	}
	return e.event(claim, string(StoppedForCopy)) != "" && e.add(Finding{
		Reason: StoppedForCopy, Cause: stoppedForCopy(claim),
		Remedy: "If that command has died, it must be run again. " +
			"This tells the cluster's administrator how to finish or undo it:",
		Command: e.kubectl("localpath explain %s", claim.Name),
	})
}

// keptByCopy tells the PV that a finished copy has left from one whose claim was deleted.
func (e *explainer) keptByCopy(pv *corev1.PersistentVolume) bool {
	claim := pvinfo.Claim(pv)
	return pv.Labels[v1alpha1.KeptForLabel] != "" && e.add(Finding{
		Reason: Released, Cause: fmt.Sprintf("PV %s keeps the volume that claim %s left in an `adopt --copy`.",
			pv.Name, claim),
		Remedy:  "Nothing is wrong. Once you no longer need it, erase it:",
		Command: e.kubectl("localpath adopt --copy %s --release", claim.Name),
	})
}
