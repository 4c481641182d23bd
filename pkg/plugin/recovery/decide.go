package recovery

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (item *Item) skip(format string, args ...any) *Item {
	item.Action, item.Reason, item.Pods = Skip, fmt.Sprintf(format, args...), nil
	return item
}

func (item *Item) suggest(format string, args ...any) *Item {
	item.Commands = append(item.Commands, "kubectl "+fmt.Sprintf(format, args...))
	return item
}

func (item *Item) suggestByName() { item.suggest("localpath recover %s", inventory.Quote(item.Name)) }

func (item *Item) suggestRemoval() {
	item.suggest("localpath volumes --orphans --remove %s", inventory.Quote(item.Name))
}

// situation is how a volume on a disk stands to the cluster's PVs.
type situation int

const (
	inOperation situation = iota // a move or a replacement has its PV
	inCopy                       // an `adopt --copy` has it
	standby                      // it is a copy of another node's volume
	unclaimed                    // it is another cluster's, on a share, and no person has named it
	withoutPV                    // no PV has its id
	pvElsewhere                  // its PV names another node
	halfBound                    // an interrupted recovery made its PV
	released                     // its claim is gone, and its PV keeps it under Retain
	inPlace                      // its PV leads to it
)

func (s *clusterState) situationOf(item *Item) situation {
	switch {
	case s.busy[item.Volume] != "":
		return inOperation
	case s.copyOf(item.Volume, item.ID) != nil:
		return inCopy
	case item.isStandby():
		return standby
	case item.record.Left && !item.chosen:
		return unclaimed
	case item.pv == nil:
		return withoutPV
	}
	switch _, node := s.index.Node(item.pv); {
	case node != item.Node && pvinfo.Pinned(item.pv):
		return pvElsewhere
	case bind.Unfinished(item.pv) && item.Claim == item.record.Claim:
		return halfBound
	case isRetained(item.pv) && item.record.Moving == "":
		return released
	}
	return inPlace
}

// decide gives an item its action, or none if the volume works.
func (s *clusterState) decide(item *Item) {
	switch s.situationOf(item) {
	case inOperation:
		item.skip("It is left alone while %s.", s.busy[item.Volume])
	case inCopy:
		item.skip("It is in an `adopt --copy` that has not finished. If that no longer runs, finish it:")
		item.Commands = []string{s.copyOf(item.Volume, item.ID).Finish()}
	case standby:
		s.decideStandby(item)
	case unclaimed:
		item.skip("It is another cluster's, which has gone silent and may only be switched off. " +
			"If that cluster is gone for good:").suggestByName()
	case withoutPV:
		s.decideWithoutPV(item)
	case pvElsewhere:
		s.decideElsewhere(item)
	case halfBound:
		s.decideClaim(item)
	case released:
		s.decideRetained(item)
	case inPlace:
		s.addStuckPods(item, item.pv.Annotations[v1alpha1.RecoveredFromAnnotation])
		if len(item.Pods) > 0 || item.record.Moving != "" || item.record.Left {
			item.Action = Finish
		}
	}
	if item.Action != "" && item.Action != Skip && item.record.Moving != "" && !item.chosen {
		item.skip("It is %s, from a move that the cluster does not know of. Its other end may have newer data. "+
			"If this is the copy to use:", item.record.Moving).suggestByName()
	}
}

func isRetained(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased &&
		pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

// claimWaitsFor reports whether a new claim waits for a volume that it would have found at its own path.
func (s *clusterState) claimWaitsFor(r inventory.Record) bool {
	claim := s.Claims[r.Claim]
	return claim != nil && claim.Spec.VolumeName == "" && volume.StablePath(r.Name, r.Path)
}

// isAbandoned reports whether a volume's claim was deleted on purpose, and no other waits for it.
func (s *clusterState) isAbandoned(r inventory.Record) bool {
	pv := s.byID[r.ID]
	return (pv == nil && r.Binding.IsReleased() || pv != nil && isRetained(pv)) && !s.claimWaitsFor(r)
}

// needsClaim reports whether a volume would go to the claim that its record names, if it had no competitor.
func (s *clusterState) needsClaim(r inventory.Record) bool {
	pv := s.byID[r.ID]
	return (pv == nil || isRetained(pv)) && !s.isAbandoned(r)
}

// decideRetained is for a volume that its Released PV keeps.
func (s *clusterState) decideRetained(item *Item) {
	claim := s.Claims[item.Claim]
	if !item.chosen && !s.claimWaitsFor(item.record) || claim != nil && claim.Spec.VolumeName != "" {
		return
	}
	competitors := s.competitors(item, func(r inventory.Record) bool {
		return r.Claim == item.Claim && s.needsClaim(r)
	})
	switch {
	case item.record.Problem != "":
		item.skip("It cannot be mounted: %s.", item.record.Problem)
	case len(competitors) > 0 && !item.chosen:
		item.skipAsOneOf(competitors)
	default:
		item.bindBy(bind.ForReleased(s.cluster, item.record, item.pv, claim))
	}
}

// decideElsewhere is for a volume whose PV names another node. Its id proves that this is that node's disk, or a copy
// of it.
func (s *clusterState) decideElsewhere(item *Item) {
	pvNode, from := s.index.Node(item.pv)
	item.From = from
	claim := s.claimOf(item.pv)
	kept := item.pv.DeepCopy()
	if claim == nil {
		kept.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	}
	competitors := s.competitors(item, func(r inventory.Record) bool { return r.ID == item.ID })
	s.addStuckPods(item, item.From)
	if claim == nil && item.pv.Spec.ClaimRef != nil {
		item.Reason = "It has no claim, so its PV is kept under Retain."
	}
	running := slices.IndexFunc(item.Pods, func(p Pod) bool { return p.object.Status.Phase == corev1.PodRunning })
	switch obstacle := pvswap.Check(kept, claim); {
	case slices.ContainsFunc(competitors, func(r inventory.Record) bool { return r.Node == item.From }):
		item.skip("It is on a copy of a disk that node %s still serves.", item.From)
	case schedule.Ready(pvNode) && s.isUnreachable(pvNode.Name):
		item.skip("Its PV names node %s, which is Ready and does not answer, "+
			"so this may be a copy of a disk that works there.", item.From)
	case schedule.Ready(pvNode) && running >= 0:
		item.skip("Pod %s runs with it on node %s, so this may be a copy. Stop that pod first.",
			item.Pods[running], item.From)
	case obstacle != nil && !errors.Is(obstacle, pvswap.ErrGrowing):
		item.skip("Its PV cannot be replaced: %v.", obstacle)
	case len(competitors) > 0 && !item.chosen:
		item.skipAsOneOf(competitors)
	case !item.chosen && !item.nodeChosen && !item.isTakenOver():
		item.skip("Its PV names node %s, and no one has said that this is that node's disk and not a copy of it. "+
			"If it is:", item.From).
			suggest("localpath recover --node %s", item.Node)
	default:
		item.Action = Rebind
	}
}

// isTakenOver reports whether the node was told to take over the disk from the node that the PV names.
func (item *Item) isTakenOver() bool {
	from := item.record.AcceptedFrom
	return from != "" && (from == item.From || volume.TopologyValue(from) == item.From)
}

func (s *clusterState) addStuckPods(item *Item, node string) {
	if node == "" || node == item.Node || s.claimOf(item.pv) == nil {
		return
	}
	for _, pod := range s.Users[item.Claim] {
		if at := pod.Spec.NodeName; (at == node || volume.TopologyValue(at) == node) &&
			(!schedule.Finished(pod) || pod.DeletionTimestamp != nil) {
			item.Pods = addPod(item.Pods, pod)
		}
	}
}

func (s *clusterState) decideWithoutPV(item *Item) {
	v, claim, sameName := item.record, s.Claims[item.Claim], s.PVByName[item.Volume]
	competitors := s.competitors(item, func(r inventory.Record) bool {
		return r.PVName() == v.PVName() || r.Claim == v.Claim && s.needsClaim(r)
	})
	switch foreign := s.foreignPV(v); {
	case foreign != "":
		item.skip("PV %s, which is not the driver's, leads to its directory.", foreign)
	case sameName != nil && pvinfo.Shared(sameName):
		item.skip("PV %s leads to another copy, on a share. If this copy is not needed:", sameName.Name).
			suggestRemoval()
	case sameName != nil:
		_, node := s.index.Node(sameName)
		item.skip("PV %s leads to another copy, on node %s. "+
			"If that node is gone for good, `forget` it and run this again. If this copy is not needed:",
			sameName.Name, node).suggestRemoval()
	case claim != nil && claim.Spec.VolumeName == "" && strings.HasSuffix(v.Name, "-"+string(claim.UID)):
		// It is being provisioned, and its PV is on its way.
	case v.Problem != "" && v.Moving == "":
		item.skip("It cannot be mounted: %s.", v.Problem)
	case v.Claim == volume.Claim{}:
		item.skip("It had no claim. To give it one:").suggest("localpath trash restore %s CLAIM", v.ID)
	case s.isAbandoned(v) && !item.chosen:
		item.skip("Its claim was deleted, and its data was kept. " +
			"To have it again, run the first command. To erase it, run the second:").suggestByName()
		item.suggestRemoval()
	case v.Binding != nil && v.Binding.Ephemeral && !item.chosen:
		item.skip("It was a pod's ephemeral volume, and a claim of its name would block the next such pod. " +
			"To have it all the same:").suggestByName()
	default:
		s.decideClaim(item)
		if item.Action == Create && len(competitors) > 0 && !item.chosen {
			item.skipAsOneOf(competitors)
		}
		for _, r := range competitors {
			if item.Action == Create && r.Moving == volume.Arrived && r.Source == v.ID {
				item.Reason = "Node " + r.Node + " then puts in the trash a move's copy of it, " +
					"which was never in service."
			}
		}
	}
}

// decideClaim is for a volume that needs its claim.
func (s *clusterState) decideClaim(item *Item) {
	claim, namespace := s.Claims[item.Claim], item.Claim.Namespace
	if claim != nil && claim.Spec.VolumeName != "" && claim.Spec.VolumeName != item.Volume {
		item.skip("Its claim was made again, and has another volume. For the old files beside it, "+
			"run the first command. "+
			"To swap them in, stop the claim's pods and run the others, which give up the new volume:").
			suggest("localpath trash restore %s %s-old -n %s", item.ID, item.Claim.Name, namespace).
			suggest("delete pvc %s -n %s", item.Claim.Name, namespace).suggestByName()
		return
	}
	for i := range s.PVs {
		if pv := &s.PVs[i]; pv != item.pv && pvinfo.Claim(pv) == item.Claim && pv.Spec.ClaimRef.UID == "" {
			item.skip("PV %s is reserved for its claim.", pv.Name)
			return
		}
	}
	item.bindBy(bind.ForRecord(s.cluster, item.record, claim, s.Classes))
}

// bindBy takes a plan for the item's claim, or the reason why that claim does not fit.
func (item *Item) bindBy(plan *bind.Plan, mismatch *bind.MismatchError) {
	if mismatch != nil {
		item.skip("Its claim %s %s. Run this again when that claim is gone, and it is made to fit.",
			mismatch.Claim, mismatch.Why)
		return
	}
	item.Action, item.CreatesClaim, item.create = Create, plan.CreatesClaim, plan
}

// competitors lists the other volumes that could take the same PV or claim. Of several, only a person may choose.
func (s *clusterState) competitors(item *Item, competes func(inventory.Record) bool) (competitors []inventory.Record) {
	for _, r := range s.records {
		if competes(r) && (r.Node != item.Node || r.ID != item.ID) {
			competitors = append(competitors, r)
		}
	}
	return competitors
}

func (item *Item) skipAsOneOf(competitors []inventory.Record) {
	v := item.record
	about := "in service"
	if v.Moving != "" {
		about = string(v.Moving)
	}
	about += " since " + v.Since.UTC().Format(time.RFC3339)
	if !v.Unmeasured {
		about += ", and holds " + volume.FormatBytes(v.Used)
	}
	item.CreatesClaim = false
	item.skip("It is one of %d candidates. This one is %s. To choose it:", len(competitors)+1, about).suggestByName()
}

// foreignPV finds a hostPath, local or nfs PV of a volume's directory, as an adoption that was undone halfway leaves.
func (s *clusterState) foreignPV(v inventory.Record) string {
	node := s.node(v.Node)
	for i := range s.PVs {
		pv := &s.PVs[i]
		if pvinfo.ID(pv) == "" && pvinfo.Path(pv) == v.Path && (node == nil || pvinfo.MayBeOn(pv, node)) ||
			v.ID.Shared() && inventory.MayExport(pv, v.Name, v.Path) {
			return pv.Name
		}
	}
	return ""
}
