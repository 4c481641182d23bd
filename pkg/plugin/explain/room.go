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
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// noRoomPublished is all that is known of a node that the user may not ask.
const noRoomPublished = "has no room"

// noRoom goes through the nodes on which the claim's pod could run, and says what each one lacks.
func (in *inquiry) noRoom(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pods []*corev1.Pod) bool {
	all, _ := in.nodes()
	var names []string
	for _, node := range all {
		if _, allowed := claims.AllowedTerm(class, node); allowed && (!waitsForPod(class) || in.canRun(pods[0], node)) {
			names = append(names, node.Name)
		}
	}
	if len(names) == 0 {
		return len(all) == 0 && in.schedulerSeesNoRoom(claim, pods)
	}
	askNodes[[]nodeapi.Disk](in, "disks", where(names, func(name string) bool {
		return in.published(class, name) == nil
	})...)
	var details []string
	driverRuns, unfit, hidden := false, true, false
	for _, name := range names {
		lack, known := in.lack(claim, class, name)
		if !known {
			return in.schedulerSeesNoRoom(claim, pods)
		}
		if lack == "" {
			return false
		}
		driverRuns = driverRuns || lack != nodeexec.ErrNoDriver.Error()
		unfit, hidden = unfit && strings.Contains(lack, "is unfit for volumes"), hidden || lack == noRoomPublished
		details = append(details, name+": "+lack)
	}
	if !driverRuns {
		return in.driverDown(names[0])
	}
	if unfit {
		return in.reportUnfit(claim, details)
	}
	return hidden && in.unfitByEvents(claim) || in.reportNoRoom(claim, details)
}

// canRun reports whether a pod is allowed on a node, by the node itself and by the volumes that the pod already has.
func (in *inquiry) canRun(pod *corev1.Pod, node *corev1.Node) bool {
	if pod.Spec.NodeName != "" {
		return pod.Spec.NodeName == node.Name
	}
	for _, held := range in.heldBy(pod) {
		if !pvinfo.Allows(held.pv, node) {
			return false
		}
	}
	return len(obstacles(pod, node)) == 0
}

// published is what the scheduler knows of a node's room for a class. There is none for an Immediate class.
func (in *inquiry) published(class *storagev1.StorageClass, node string) *storagev1.CSIStorageCapacity {
	all, _ := list[*storagev1.CSIStorageCapacity](in, "the nodes' free space",
		in.Kube.StorageV1().CSIStorageCapacities(nodeexec.Namespace).List)
	for _, capacity := range all {
		if capacity.StorageClassName == class.Name && capacity.NodeTopology != nil &&
			capacity.NodeTopology.MatchLabels[volume.TopologyKey] == volume.TopologyValue(node) {
			return capacity
		}
	}
	return nil
}

// lack says why a node cannot take a claim, or nothing if it can.
func (in *inquiry) lack(
	claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, node string,
) (why string, known bool) {
	asked, published := claim.Spec.Resources.Requests.Storage().Value(), in.published(class, node)
	if published != nil {
		if largest := cmp.Or(published.MaximumVolumeSize, published.Capacity); largest != nil &&
			largest.Value() >= asked {
			return "", true
		} else if largest != nil && largest.Value() > 0 {
			return "has room for " + volume.FormatBytes(largest.Value()), true
		}
	}
	disks, err := askNode[[]nodeapi.Disk](in, "disks", node)
	switch {
	case errors.Is(err, nodeexec.ErrForbidden):
		return noRoomPublished, published != nil
	case err != nil:
		return cmp.Or(errors.Unwrap(err), err).Error(), true
	}
	parsed, _ := parseClass(claim, class) // badClass has passed it
	why = diskLack(disks, parsed, asked)
	if why == "" && published != nil {
		why = "has no disk that is configured for this class and suits it"
	}
	return why, true
}

func diskLack(disks []nodeapi.Disk, class volume.Class, asked int64) string {
	var lacks []string
	for _, disk := range disks {
		switch {
		case class.NodePath != "" && class.NodePath != disk.Path:
		case disk.Unfit != "":
			lacks = append(lacks, disk.Unfit)
		case disk.State != nodeapi.DiskOnline:
			lacks = append(lacks, fmt.Sprintf("disk %s is %s", disk.Path, disk.State))
		case class.Hard && disk.Room < asked:
			lacks = append(lacks, fmt.Sprintf("disk %s has room for %s", disk.Path, volume.FormatBytes(disk.Room)))
		case disk.Free == 0:
			lacks = append(lacks, fmt.Sprintf("disk %s is full", disk.Path))
		default:
			return ""
		}
	}
	if len(lacks) == 0 && class.NodePath != "" {
		return "has no disk at the class's nodePath, " + class.NodePath
	}
	return cmp.Or(strings.Join(lacks, "; "), "has no disk configured")
}

func (in *inquiry) schedulerSeesNoRoom(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) bool {
	if in.unfitByEvents(claim) {
		return true
	}
	for _, pod := range pods {
		if message := schedulerMessage(pod); strings.Contains(message, "enough free storage") {
			return in.reportNoRoom(claim, quoted("The scheduler", message))
		}
	}
	return false
}

// noRoomTogether finds a node's refusal of a pod whose claims would each fit alone.
func (in *inquiry) noRoomTogether(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) bool {
	refused := func(pod *corev1.Pod) bool { return strings.Contains(schedulerMessage(pod), "binding volumes") }
	if !slices.ContainsFunc(pods, refused) {
		return false
	}
	message := in.event(claim, "ProvisioningFailed")
	return strings.Contains(message, claims.NoRoomTogether) && in.add(Finding{
		Reason:  NoRoom,
		Cause:   fmt.Sprintf("No node has yet had room for all the claims of the pod that uses %s.", claim.Name),
		Details: quoted("The provisioner", message),
		Remedy:  "The pod goes by itself to a node that has. If none does, make the claims smaller or add room:",
		Command: "kubectl localpath disks",
	})
}

func (in *inquiry) reportNoRoom(claim *corev1.PersistentVolumeClaim, details []string) bool {
	return in.add(Finding{
		Reason: NoRoom,
		Cause: fmt.Sprintf("No node that could serve claim %s has room for its %s.", claim.Name,
			claim.Spec.Resources.Requests.Storage()),
		Details: details,
		Remedy:  "Make the claim again with a smaller size, free some space, or add a disk. See what there is:",
		Command: "kubectl localpath disks",
	})
}

func (in *inquiry) reportUnfit(claim *corev1.PersistentVolumeClaim, details []string) bool {
	return in.add(Finding{
		Reason: DiskUnfit, Cause: fmt.Sprintf("No node that could serve claim %s has a disk that is fit for it.",
			claim.Name),
		Details: details, Remedy: "Mend what that names, and the claim binds by itself. See all the disks:",
		Command: "kubectl localpath disks",
	})
}

// unfitByEvents is for a user who may not ask the nodes.
func (in *inquiry) unfitByEvents(claim *corev1.PersistentVolumeClaim) bool {
	message := in.event(claim, string(DiskUnfit))
	return message != "" && in.reportUnfit(claim, quoted("A node", message))
}

func dataAtRisk(chain *Chain, why string) Finding {
	return Finding{
		Reason: DataAtRisk, Cause: fmt.Sprintf("The data of PV %s is at risk on node %s.", chain.Volume, chain.Node),
		Details: quoted("The node", why),
		Remedy: "Mend what that names. If the disk is in memory, " +
			"first save the data with `kubectl localpath export` or `move`.",
	}
}

// riskByEvents is for a user who may not ask the node.
func (in *inquiry) riskByEvents(claim *corev1.PersistentVolumeClaim, chain *Chain) {
	if message := in.event(claim, string(DataAtRisk)); message != "" {
		in.add(dataAtRisk(chain, message))
	}
}

// blocked reports whether something has been found that keeps a pod from running.
func (in *inquiry) blocked() bool {
	return slices.ContainsFunc(in.report.Findings, func(f Finding) bool { return f.Reason != DataAtRisk })
}
