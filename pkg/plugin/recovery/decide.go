package recovery

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/bind"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// recoveredFrom, on a PV, lets a second run find the pods that are stuck on its old node.
const recoveredFrom = volume.DriverName + "/recovered-from"

func (item *Item) skip(format string, args ...any) *Item {
	item.Action, item.Reason, item.Pods = Skip, fmt.Sprintf(format, args...), nil
	return item
}

func (item *Item) run(format string, args ...any) *Item {
	item.Commands = append(item.Commands, "kubectl "+fmt.Sprintf(format, args...))
	return item
}

func (item *Item) byName() { item.run("localpath recover %s", quote(item.Name)) }

// quote is for a path, which a pathPattern may have filled from a tenant's labels.
func quote(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/"
	if strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// decide gives an item its action, or none if the volume works.
func (w *world) decide(item *Item) {
	if why := w.busy[item.Volume]; why != "" {
		item.skip("It is left alone while %s.", why)
		return
	}
	if item.pv == nil {
		w.decideWithoutPV(item)
	} else if home, name := w.index.Node(item.pv); name != item.Node && pvinfo.Pinned(item.pv) {
		item.From = name
		w.decideElsewhere(item, home)
	} else if bind.Unfinished(item.pv) && item.Claim == item.record.Claim {
		w.decideClaim(item)
	} else if retained(item.pv) && item.record.Moving == "" {
		w.decideRetained(item)
	} else if w.addStuckPods(item, item.pv.Annotations[recoveredFrom]); len(item.Pods) > 0 || item.record.Moving != "" {
		item.Action = Finish
	}
	if item.Action != "" && item.Action != Skip && item.record.Moving != "" && !item.chosen {
		item.skip("It is %s, from a move that the cluster does not know of. Its other end may have newer data. "+
			"If this is the copy to use:", item.record.Moving).byName()
	}
}

func retained(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased &&
		pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

// wantedBack reports whether a new claim waits for a volume that it would have found at its own path.
func (w *world) wantedBack(r inventory.Record) bool {
	claim := w.claims[r.Claim]
	return claim != nil && claim.Spec.VolumeName == "" && volume.StablePath(r.Name, r.Path)
}

// givenUp reports whether a volume's claim was deleted on purpose, and no other waits for it.
func (w *world) givenUp(r inventory.Record) bool {
	pv := w.byID[r.ID]
	return (pv == nil && r.Binding.IsReleased() || pv != nil && retained(pv)) && !w.wantedBack(r)
}

// seeksClaim reports whether a volume would go to the claim that its record names, if it had no rival.
func (w *world) seeksClaim(r inventory.Record) bool {
	pv := w.byID[r.ID]
	return (pv == nil || retained(pv)) && !w.givenUp(r)
}

// decideRetained is for a volume that its Released PV keeps.
func (w *world) decideRetained(item *Item) {
	claim := w.claims[item.Claim]
	if !item.chosen && !w.wantedBack(item.record) || claim != nil && claim.Spec.VolumeName != "" {
		return
	}
	rivals := w.rivals(item, func(r inventory.Record) bool { return r.Claim == item.Claim && w.seeksClaim(r) })
	plan, err := bind.ForReleased(w.cluster, item.record, item.pv, claim)
	switch {
	case item.record.Problem != "":
		item.skip("It cannot be mounted: %s.", item.record.Problem)
	case len(rivals) > 0 && !item.chosen:
		item.skipAsOneOf(rivals)
	default:
		item.bindBy(plan, err)
	}
}

// decideElsewhere is for a volume whose PV names another node. Its id proves that this is that node's disk, or a copy
// of it.
func (w *world) decideElsewhere(item *Item, home *corev1.Node) {
	claim := w.claimOf(item.pv)
	kept := item.pv.DeepCopy()
	if claim == nil {
		kept.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	}
	rivals := w.rivals(item, func(r inventory.Record) bool { return r.ID == item.ID })
	if w.addStuckPods(item, item.From); claim == nil && item.pv.Spec.ClaimRef != nil {
		item.Reason = "It has no claim, so its PV is kept under Retain."
	}
	running := slices.IndexFunc(item.Pods, func(p Pod) bool { return p.object.Status.Phase == corev1.PodRunning })
	switch obstacle := pvswap.Check(kept, claim); {
	case slices.ContainsFunc(rivals, func(r inventory.Record) bool { return r.Node == item.From }):
		item.skip("It is on a copy of a disk that node %s still serves.", item.From)
	case schedule.Ready(home) && w.silent(home.Name):
		item.skip("Its PV names node %s, which is Ready and does not answer, "+
			"so this may be a copy of a disk that works there.", item.From)
	case schedule.Ready(home) && running >= 0:
		item.skip("Pod %s runs with it on node %s, so this may be a copy. Stop that pod first.",
			item.Pods[running], item.From)
	case obstacle != nil && !errors.Is(obstacle, pvswap.ErrGrowing):
		item.skip("Its PV cannot be replaced: %v.", obstacle)
	case len(rivals) > 0 && !item.chosen:
		item.skipAsOneOf(rivals)
	case !item.chosen && !item.nodeChosen && !item.acceptedFromHome():
		item.skip("Its PV names node %s, and no one has said that this is that node's disk and not a copy of it. "+
			"If it is:", item.From).
			run("localpath recover --node %s", item.Node)
	default:
		item.Action = Rebind
	}
}

func (item *Item) acceptedFromHome() bool {
	from := item.record.AcceptedFrom
	return from != "" && (from == item.From || volume.TopologyValue(from) == item.From)
}

func (w *world) addStuckPods(item *Item, node string) {
	if node == "" || node == item.Node || w.claimOf(item.pv) == nil {
		return
	}
	for _, pod := range w.users[item.Claim] {
		if at := pod.Spec.NodeName; (at == node || volume.TopologyValue(at) == node) &&
			(!schedule.Finished(pod) || pod.DeletionTimestamp != nil) {
			item.Pods = addPod(item.Pods, pod)
		}
	}
}

func (w *world) decideWithoutPV(item *Item) {
	v, claim, namesake := item.record, w.claims[item.Claim], w.byName[item.Volume]
	rivals := w.rivals(item, func(r inventory.Record) bool {
		return r.PVName() == v.PVName() || r.Claim == v.Claim && w.seeksClaim(r)
	})
	switch foreign := w.foreignPV(v); {
	case foreign != "":
		item.skip("PV %s, which is not the driver's, leads to its directory.", foreign)
	case namesake != nil:
		_, node := w.index.Node(namesake)
		item.skip("PV %s leads to another copy, on node %s. "+
			"If that node is gone for good, `forget` it and run this again. If this copy is not needed:",
			namesake.Name, node).
			run("localpath volumes --orphans --remove %s", quote(item.Name))
	// its PV is on its way
	case claim != nil && claim.Spec.VolumeName == "" && strings.HasSuffix(v.Name, "-"+string(claim.UID)):
	case v.Problem != "" && v.Moving == "":
		item.skip("It cannot be mounted: %s.", v.Problem)
	case v.Claim == volume.Claim{}:
		item.skip("It had no claim. To give it one:").run("localpath trash restore %s CLAIM", v.ID)
	case w.givenUp(v) && !item.chosen:
		item.skip("Its claim was deleted, and its data was kept. " +
			"To have it again, run the first command. To erase it, run the second:").byName()
		item.run("localpath volumes --orphans --remove %s", quote(item.Name))
	case v.Binding != nil && v.Binding.Ephemeral && !item.chosen:
		item.skip("It was a pod's ephemeral volume, and a claim of its name would block the next such pod. " +
			"To have it all the same:").byName()
	default:
		if w.decideClaim(item); item.Action == Create && len(rivals) > 0 && !item.chosen {
			item.skipAsOneOf(rivals)
		}
		for _, r := range rivals {
			if item.Action == Create && r.Moving == volume.Arrived && r.Source == v.ID {
				item.Reason = "Node " + r.Node + " then puts in the trash a move's copy of it, " +
					"which was never in service."
			}
		}
	}
}

// decideClaim is for a volume that needs its claim.
func (w *world) decideClaim(item *Item) {
	claim, namespace := w.claims[item.Claim], item.Claim.Namespace
	if claim != nil && claim.Spec.VolumeName != "" && claim.Spec.VolumeName != item.Volume {
		item.skip("Its claim was made again, and has another volume. For the old files beside it, "+
			"run the first command. "+
			"To swap them in, stop the claim's pods and run the others, which give up the new volume:").
			run("localpath trash restore %s %s-old -n %s", item.ID, item.Claim.Name, namespace).
			run("delete pvc %s -n %s", item.Claim.Name, namespace).byName()
		return
	}
	for i := range w.pvs {
		if pv := &w.pvs[i]; pv != item.pv && pvinfo.Claim(pv) == item.Claim && pv.Spec.ClaimRef.UID == "" {
			item.skip("PV %s is reserved for its claim.", pv.Name)
			return
		}
	}
	item.bindBy(bind.ForRecord(w.cluster, item.record, claim, w.classes))
}

// bindBy takes a plan for the item's claim, or the reason why that claim does not fit.
func (item *Item) bindBy(plan *bind.Plan, err error) {
	if err != nil {
		why, _, _ := strings.Cut(err.Error(), ": name a new claim")
		item.skip("Its %s. Run this again when that claim is gone, and it is made to fit.", why)
		return
	}
	item.Action, item.CreatesClaim, item.create = Create, plan.CreatesClaim, plan
}

func (w *world) rivals(item *Item, competes func(inventory.Record) bool) (rivals []inventory.Record) {
	for i := range w.records {
		if r := &w.records[i]; competes(*r) && (r.Node != item.Node || r.ID != item.ID) {
			rivals = append(rivals, *r)
		}
	}
	return rivals
}

func (item *Item) skipAsOneOf(rivals []inventory.Record) {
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
	item.skip("It is one of %d candidates. This one is %s. To choose it:", len(rivals)+1, about).byName()
}

// foreignPV finds a hostPath or local PV of a volume's directory, as an adoption that was undone halfway leaves.
func (w *world) foreignPV(v inventory.Record) string {
	node := w.node(v.Node)
	for i := range w.pvs {
		pv := &w.pvs[i]
		if pvinfo.ID(pv) == "" && pvinfo.Path(pv) == v.Path && (node == nil || pvinfo.MayBeOn(pv, node)) {
			return pv.Name
		}
	}
	return ""
}
