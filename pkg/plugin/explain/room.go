package explain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// shortage says why a node cannot take a claim. With no text, the node can.
type shortage struct {
	text  string
	unfit bool  // one of its disks is unfit for volumes
	err   error // of asking the node
}

// noRoom goes through the nodes on which the claim's pod could run, and says what each one lacks.
func (e *explainer) noRoom(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod,
) bool {
	all, _ := e.nodes()
	var names []string
	for _, node := range all {
		if _, allowed := claims.AllowedTerm(class, node); allowed && (!waitsForPod(class) || e.canRun(pods[0], node)) {
			names = append(names, node.Name)
		}
	}
	if len(names) == 0 {
		return len(all) == 0 && e.schedulerSeesNoRoom(claim, pods)
	}
	unpublished := where(names, func(name string) bool { return e.published(class, name) == nil })
	askNodes[[]nodeapi.Disk](e, "disks", unpublished...)
	var details []string
	driverRuns, unfit, hidden := false, true, false
	for _, name := range names {
		s, known := e.shortageOf(claim, class, name)
		if !known {
			return e.schedulerSeesNoRoom(claim, pods)
		}
		if s.text == "" {
			return false
		}
		driverRuns = driverRuns || !errors.Is(s.err, nodeexec.ErrNoDriver)
		unfit, hidden = unfit && s.unfit, hidden || errors.Is(s.err, nodeexec.ErrForbidden)
		details = append(details, name+": "+s.text)
	}
	if !driverRuns {
		return e.driverDown(names[0])
	}
	if unfit {
		return e.reportUnfit(claim, details)
	}
	return hidden && e.unfitByEvents(claim) || e.reportNoRoom(claim, details)
}

// canRun reports whether a pod is allowed on a node, by the node itself and by the volumes that the pod already has.
func (e *explainer) canRun(pod *corev1.Pod, node *corev1.Node) bool {
	if pod.Spec.NodeName != "" {
		return pod.Spec.NodeName == node.Name
	}
	for _, held := range e.pinnedClaims(pod) {
		if !pvinfo.Allows(held.pv, node) {
			return false
		}
	}
	return len(obstacles(pod, node)) == 0
}

// published is what the scheduler knows of a node's room for a class. There is none for an Immediate class.
func (e *explainer) published(class *storagev1.StorageClass, node string) *storagev1.CSIStorageCapacity {
	all, _ := list[*storagev1.CSIStorageCapacity](e, "the nodes' free space",
		e.Kube.StorageV1().CSIStorageCapacities(v1alpha1.Namespace).List)
	for _, capacity := range all {
		if capacity.StorageClassName == class.Name && capacity.NodeTopology != nil &&
			capacity.NodeTopology.MatchLabels[volume.TopologyKey] == volume.TopologyValue(node) {
			return capacity
		}
	}
	return nil
}

func (e *explainer) shortageOf(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, node string,
) (s shortage, known bool) {
	published := e.published(class, node)
	if published != nil {
		switch largest := cmp.Or(published.MaximumVolumeSize, published.Capacity); {
		case largest != nil && largest.Value() >= claims.Size(claim):
			return shortage{}, true
		case largest != nil && largest.Value() > 0:
			return shortage{text: "has room for " + volume.FormatBytes(largest.Value())}, true
		}
	}
	disks, err := askNode[[]nodeapi.Disk](e, "disks", node)
	switch {
	case errors.Is(err, nodeexec.ErrForbidden):
		return shortage{text: "has no room", err: err}, published != nil
	case err != nil:
		return shortage{text: cmp.Or(errors.Unwrap(err), err).Error(), err: err}, true
	}
	parsed, _ := parseClass(claim, class) // badClass has passed it
	s = diskShortage(disks, parsed, claims.Size(claim))
	if s.text == "" && published != nil {
		s.text = "has no disk that is configured for this class and suits it"
	}
	return s, true
}

func diskShortage(disks []nodeapi.Disk, class volume.Class, asked int64) shortage {
	var lacks []string
	unfit := false
	for _, disk := range disks {
		switch {
		case class.NodePath != "" && class.NodePath != disk.Path:
		case disk.Unfit != "":
			lacks, unfit = append(lacks, disk.Unfit), true
		case disk.State != nodeapi.DiskOnline:
			lacks = append(lacks, fmt.Sprintf("disk %s is %s", disk.Path, disk.State))
		case class.Hard && disk.Room < asked:
			lacks = append(lacks, fmt.Sprintf("disk %s has room for %s%s", disk.Path, volume.FormatBytes(disk.Room),
				volume.KeptFreeNote(disk.KeptFree)))
		case disk.Free == 0:
			lacks = append(lacks, fmt.Sprintf("disk %s is full", disk.Path))
		default:
			return shortage{}
		}
	}
	if len(lacks) == 0 && class.NodePath != "" {
		return shortage{text: "has no disk at the class's nodePath, " + class.NodePath}
	}
	return shortage{text: cmp.Or(strings.Join(lacks, "; "), "has no disk configured"), unfit: unfit}
}

func (e *explainer) schedulerSeesNoRoom(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) bool {
	if e.unfitByEvents(claim) {
		return true
	}
	for _, pod := range pods {
		if message := schedulerMessage(pod); strings.Contains(message, "enough free storage") {
			return e.reportNoRoom(claim, quoted("The scheduler", message))
		}
	}
	return false
}

// noRoomTogether finds a node's refusal of a pod whose claims would each fit alone.
func (e *explainer) noRoomTogether(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) bool {
	refused := func(pod *corev1.Pod) bool { return strings.Contains(schedulerMessage(pod), "binding volumes") }
	if !slices.ContainsFunc(pods, refused) {
		return false
	}
	message := e.event(claim, "ProvisioningFailed")
	return strings.Contains(message, claims.NoRoomTogether) && e.add(Finding{
		Reason:  NoRoom,
		Cause:   fmt.Sprintf("No node has yet had room for all the claims of the pod that uses %s.", claim.Name),
		Details: quoted("The provisioner", message),
		Remedy:  "The pod goes by itself to a node that has. If none does, make the claims smaller or add room:",
		Command: "kubectl localpath disks",
	})
}

func (e *explainer) reportNoRoom(claim *corev1.PersistentVolumeClaim, details []string) bool {
	return e.add(Finding{
		Reason: NoRoom,
		Cause: fmt.Sprintf("No node that could serve claim %s has room for its %s.", claim.Name,
			claim.Spec.Resources.Requests.Storage()),
		Details: details,
		Remedy:  "Make the claim again with a smaller size, free some space, or add a disk. See what there is:",
		Command: "kubectl localpath disks",
	})
}

func (e *explainer) reportUnfit(claim *corev1.PersistentVolumeClaim, details []string) bool {
	return e.add(Finding{
		Reason: DiskUnfit, Cause: fmt.Sprintf("No node that could serve claim %s has a disk that is fit for it.",
			claim.Name),
		Details: details, Remedy: "Mend what that names, and the claim binds by itself. See all the disks:",
		Command: "kubectl localpath disks",
	})
}

// unfitByEvents is for a user who may not ask the nodes.
func (e *explainer) unfitByEvents(claim *corev1.PersistentVolumeClaim) bool {
	message := e.event(claim, string(DiskUnfit))
	return message != "" && e.reportUnfit(claim, quoted("A node", message))
}
