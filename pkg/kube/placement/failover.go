package placement

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// defaultLossFactor gives the default maxDataLoss from a standby's age.
const defaultLossFactor = 10

// FailoverRequest asks for a claim, and the other claims of its pods, to be served from another node.
type FailoverRequest struct {
	Claim volume.Claim
	Cause v1alpha1.FailoverCause
	// Fallback is for volumes without a whole standby, in place of their onNodeLoss. It may be empty.
	Fallback v1alpha1.Content
	// Standbys gives what a node reports of a PV's standby.
	Standbys func(node, pv string) (v1alpha1.StandbyReport, bool)
	// WithoutShares lets a standby take over though its node lacks a share of the pods.
	WithoutShares bool
	// Preference steers the choice of a destination, where no standby settles that.
	Preference
}

// Failover picks the contents and the destination of a failover, or says why there can be none. The Spec has the
// strictest maxDataLoss of the claims, which the standby's node enforces. Whether the source is lost is not checked.
func Failover(objects Objects, r FailoverRequest) (movestore.Spec, error) {
	return NewSurvey(objects).Failover(r)
}

// Failover is the function of that name.
func (v *Survey) Failover(r FailoverRequest) (movestore.Spec, error) {
	if err := v.s.checkClaim(r.Claim); err != nil {
		return movestore.Spec{}, err
	}
	pvs, err := v.Together(v.s.claims[r.Claim].Spec.VolumeName)
	if err != nil {
		return movestore.Spec{}, err
	}
	spec := movestore.Spec{
		From: v.s.nodeOf(pvs[0]), Volumes: pvs, Failover: r.Cause, Contents: map[string]v1alpha1.Content{},
	}
	for _, pv := range pvs {
		if err := v.addContent(&spec, pv, r); err != nil {
			return movestore.Spec{}, err
		}
	}
	for _, pv := range pvs { // the claims may have ceased to ask for the standby that they still have
		a, _ := pvinfo.Assignment(pv)
		if spec.MaxLossSeconds == nil && spec.Contents[pv.Name] == v1alpha1.ContentStandby {
			spec.MaxLossSeconds = new(defaultLossFactor * a.AgeSeconds)
		}
	}
	if spec.To == "" {
		if spec.To, err = v.Choose(pvs, r.Preference); err != nil {
			return movestore.Spec{}, fmt.Errorf("no node can take it: %w", err)
		}
	} else if why := v.ShareObstacle(pvs, spec.To); why != "" && !r.WithoutShares {
		return movestore.Spec{}, StandbyLacksShareError{spec.To, why}
	}
	_, err = spec.Plan()
	return spec, err
}

// Together is Tied with the volumes that share a standby's instants, since the pod that tied those may have gone.
func (v *Survey) Together(name string) (all []*corev1.PersistentVolume, err error) {
	for queue := []string{name}; len(queue) > 0; queue = queue[1:] {
		if slices.Contains(all, v.PV(queue[0])) {
			continue
		}
		tied, err := v.Tied(queue[0])
		if err != nil {
			return nil, err
		}
		all = append(all, tied...)
		for _, pv := range tied {
			queue = append(queue, v.sharing(pv)...)
		}
	}
	slices.SortFunc(all, func(a, b *corev1.PersistentVolume) int { return cmp.Compare(a.Name, b.Name) })
	return all, nil
}

// sharing names the PVs of a standby's group that are still in it, and in use.
func (v *Survey) sharing(pv *corev1.PersistentVolume) []string {
	a, current := pvinfo.Assignment(pv)
	return slices.DeleteFunc(a.Group, func(name string) bool {
		other := v.PV(name)
		if !current || other == nil || v.s.nodeOf(other) != v.s.nodeOf(pv) {
			return true
		}
		theirs, _ := pvinfo.Assignment(other)
		claim := v.s.claims[v.s.claimOf(other)]
		return theirs.Token != a.Token || claim == nil || claim.DeletionTimestamp != nil
	})
}

func (v *Survey) addContent(spec *movestore.Spec, pv *corev1.PersistentVolume, r FailoverRequest) error {
	p, name := v.protection(pv), v.s.describe(pv)
	if claim := v.s.claims[name.Claim]; pv.DeletionTimestamp != nil || claim != nil && claim.DeletionTimestamp != nil {
		return fmt.Errorf("%s is being deleted", name)
	}
	if r.Cause == v1alpha1.CauseDrained {
		if p.OnDrain != volume.Recreate {
			return fmt.Errorf("%s would have to go along, and its onDrain is %s", name, p.OnDrain)
		}
		spec.Contents[pv.Name] = v1alpha1.ContentEmpty
		return nil
	}
	a, whole := v.wholeStandby(pv, r)
	switch ready := schedule.Ready(v.s.node(a.Node)); {
	case whole && !ready && r.Fallback == "":
		return fmt.Errorf("the standby of %s is on node %s, which is not ready", name, a.Node)
	case whole && ready && spec.To != "" && spec.To != a.Node:
		return fmt.Errorf("the standbys of its pod's claims are on both %s and %s", spec.To, a.Node)
	case whole && ready:
		spec.To, spec.Contents[pv.Name] = a.Node, v1alpha1.ContentStandby
		if p.Standby == 0 && p.MaxDataLoss == 0 { // it only goes along
			return nil
		}
		if limit := int64(p.MaxDataLoss / time.Second); spec.MaxLossSeconds == nil || limit < *spec.MaxLossSeconds {
			spec.MaxLossSeconds = &limit
		}
	case r.Fallback != "":
		spec.Contents[pv.Name] = r.Fallback
	case p.OnNodeLoss == volume.Restore:
		spec.Contents[pv.Name] = v1alpha1.ContentBackup
	case p.OnNodeLoss == volume.Recreate:
		spec.Contents[pv.Name] = v1alpha1.ContentEmpty
	default:
		return NoContentError{name}
	}
	return nil
}

// NoContentError says that nothing may take the place of a volume.
type NoContentError struct{ Volume Volume }

func (e NoContentError) Error() string {
	return fmt.Sprintf("%s has no whole standby, and its onNodeLoss is wait", e.Volume)
}

// StandbyLacksShareError says that a failover would give up the last writes, and still not start the pods.
type StandbyLacksShareError struct{ Node, Why string }

func (e StandbyLacksShareError) Error() string {
	return fmt.Sprintf("its standby is on node %s, and %s", e.Node, e.Why)
}

// wholeStandby does not count one whose node is known to be gone.
func (v *Survey) wholeStandby(pv *corev1.PersistentVolume, r FailoverRequest) (a v1alpha1.Assignment, whole bool) {
	a, current := pvinfo.Assignment(pv)
	if node := v.s.node(a.Node); !current || node.Name == "" || schedule.OutOfService(node) || r.Standbys == nil {
		return a, false
	}
	report, _ := r.Standbys(a.Node, pv.Name)
	return a, report.Whole && report.Source == a.Volume && report.Token == a.Token
}
