package explain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// boundClaim follows a claim to its data, and checks each link.
func (in *inquiry) boundClaim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if slices.ContainsFunc(in.report.Volumes, func(c Chain) bool { return c.Claim == claim.Name }) {
		return
	}
	chain := Chain{
		Mounts: []Mount{}, Claim: claim.Name, Class: className(claim), Volume: claim.Spec.VolumeName,
		Size: claim.Status.Capacity.Storage().Value(),
	}
	for _, pod := range pods {
		chain.Mounts = append(chain.Mounts,
			Mount{pod.Name, status(pod, string(pod.Status.Phase)), mountPaths(pod, claim.Name)})
		if pod.Status.Phase == corev1.PodRunning {
			chain.Node = pod.Spec.NodeName
		}
	}
	pvs, _ := in.pvs()
	if pv := named(pvs, chain.Volume); pv != nil {
		in.follow(pv, &chain, Finding{
			Remedy: "If the node comes back under that name with its disk, all goes on. If it is gone for good, " +
				"so is the data: delete the claim and its pods to start empty.",
			Command: in.kubectl("delete pvc %s", claim.Name),
		})
	} else {
		in.beingMoved(chain.Volume) // its claim is about to be Lost
	}
	if !chain.sound && !in.blocked() {
		in.riskByEvents(claim, &chain)
	}
	in.report.Volumes = append(in.report.Volumes, chain)
}

func mountPaths(pod *corev1.Pod, claim string) []string {
	paths := []string{}
	for i, v := range pod.Spec.Volumes {
		if claimOf(pod, &pod.Spec.Volumes[i]) != claim {
			continue
		}
		for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			for _, mount := range where(container.VolumeMounts, func(m corev1.VolumeMount) bool {
				return m.Name == v.Name
			}) {
				paths = append(paths, mount.MountPath)
			}
			for _, device := range where(container.VolumeDevices, func(d corev1.VolumeDevice) bool {
				return d.Name == v.Name
			}) {
				paths = append(paths, device.DevicePath)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// follow fills in a chain from its PV on, and reports the first broken link. ifGone has the remedy for another
// provisioner's PV whose node is gone.
func (in *inquiry) follow(pv *corev1.PersistentVolume, chain *Chain, ifGone Finding) (broken bool) {
	chain.Policy, chain.Path = string(pv.Spec.PersistentVolumeReclaimPolicy), pvinfo.Path(pv)
	if !pvinfo.Pinned(pv) {
		return false
	}
	found := in.nodesOf(pv)
	if in.beingMoved(pv.Name) {
		_, chain.Node = pvinfo.NewIndex(nil).Node(pv)
		return true
	}
	if _, known := in.nodes(); len(found) == 0 {
		_, chain.Node = pvinfo.NewIndex(nil).Node(pv)
		if known && in.diskMoved(pvinfo.ID(pv), chain) {
			return true
		}
		if known {
			if pvinfo.ID(pv) != "" {
				ifGone = recoverOrForget(chain.Node)
			}
			ifGone.Reason, ifGone.Cause = NodeGone,
				fmt.Sprintf("The data of PV %s is on node %s, which is not in the cluster.", pv.Name, chain.Node)
			return in.add(ifGone)
		}
	} else if len(found) == 1 {
		chain.Node = found[0].Name
		if !schedule.Ready(found[0]) && in.diskMoved(pvinfo.ID(pv), chain) || in.nodeDown(found[0]) {
			return true
		}
	}
	return pvinfo.ID(pv) != "" && (in.driverDown(chain.Node) || in.dataFails(pvinfo.ID(pv), chain))
}

// dataFails asks the node itself.
func (in *inquiry) dataFails(id volume.ID, chain *Chain) bool {
	held, err := askNode[nodeapi.Inventory](in, "volumes", chain.Node)
	if err != nil {
		return in.noAnswer(chain.Node, err)
	}
	if i := slices.IndexFunc(held.Volumes, func(v nodeapi.Volume) bool { return v.ID == id }); i >= 0 {
		v := held.Volumes[i]
		chain.Disk, chain.Path, chain.Backend = v.Disk, v.Path, string(v.Backend)
		switch {
		case strings.Contains(v.Problem, "is missing: put "):
			return in.add(dataMissing(chain.Node, chain.Volume, []string{"It belongs at " + v.Path}))
		case v.Problem != "":
			return in.add(Finding{
				Reason: MountFailed, Cause: fmt.Sprintf("Node %s cannot mount PV %s.", chain.Node, chain.Volume),
				Details: quoted("It", v.Problem),
				Remedy:  "Mend what that names, and its pods start.",
			})
		}
		if v.Risk != "" {
			in.add(dataAtRisk(chain, v.Risk))
		}
		if chain.sound = true; !v.Unmeasured {
			chain.Used = &v.Used
		}
		return false
	}
	if in.diskMoved(id, chain) {
		return true
	}
	disks, err := askNode[[]nodeapi.Disk](in, "disks", chain.Node)
	if err != nil {
		return in.noAnswer(chain.Node, err)
	}
	var details []string
	for _, disk := range disks {
		if id.Valid() && disk.ID == id.Disk() || disk.ID == "" && strings.HasPrefix(chain.Path, disk.Path+"/") {
			chain.Disk = disk.Path
			if disk.State == nodeapi.DiskOffline {
				return in.add(diskOffline(chain.Node, quoted("The node", strings.Join(disk.Problems, " "))))
			}
			details = where(disk.Problems, func(problem string) bool {
				return id.Valid() && strings.Contains(problem, id.Key())
			})
		}
	}
	if chain.Disk == "" {
		details = []string{
			"The disk that held it has been replaced, was in memory before a reboot, or is no longer one of the node's",
		}
	}
	return in.add(Finding{
		Reason: DataMissing, Cause: fmt.Sprintf("Node %s has no record of the volume of PV %s.", chain.Node,
			chain.Volume), Details: details,
		Remedy:  "Put its disk back, or delete the claim to start empty. If it was deleted, it may be in the trash:",
		Command: "kubectl localpath trash list -A",
	})
}

func (in *inquiry) noAnswer(node string, err error) bool {
	if errors.Is(err, nodeexec.ErrForbidden) {
		return false
	}
	f := driverNotRunning(node, cmp.Or(errors.Unwrap(err), err).Error())
	f.Cause = fmt.Sprintf("The driver on node %s does not answer.", node)
	return in.add(f)
}

func dataMissing(node, pv string, details []string) Finding {
	return Finding{
		Reason: DataMissing, Cause: fmt.Sprintf("The data of PV %s is missing on node %s.", pv, node), Details: details,
		Remedy: "Put it back, and its pods start. To start empty instead, delete the claim and make it again.",
	}
}

func diskOffline(node string, details []string) Finding {
	return Finding{
		Reason: DiskOffline, Cause: fmt.Sprintf("The volume's disk on node %s is offline.", node), Details: details,
		Remedy: "Mount the disk again, and all goes on by itself.",
	}
}

// mountByEvents reads the kubelet's last complaint, which is all that a user who may not exec has.
func (in *inquiry) mountByEvents(pod *corev1.Pod) {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReadyToStartContainers && condition.Status == corev1.ConditionTrue {
			return // its volumes are mounted
		}
	}
	message, node := in.event(pod, "FailedMount", "FailedMapVolume"), pod.Spec.NodeName
	details := quoted("The kubelet", message)
	i := slices.IndexFunc(in.report.Volumes, func(c Chain) bool { return strings.Contains(message, `"`+c.Volume+`"`) })
	has := func(words ...string) bool {
		return i >= 0 && slices.ContainsFunc(words, func(word string) bool { return strings.Contains(message, word) })
	}
	switch {
	case message == "":
		in.waiting("Pod %s is starting on node %s.", pod.Name, node)
	case has(volume.DriverName+" not found in the list of registered", volume.DriverName+"/csi.sock"):
		in.add(driverNotRunning(node, details...))
	case i >= 0 && in.report.Volumes[i].sound && has("is offline", "is missing"):
		in.waiting("The volume of pod %s is back, and the kubelet tries again within two minutes.", pod.Name)
	case has("is offline"):
		in.add(diskOffline(node, details))
	case has("was kept in memory"):
		in.add(Finding{
			Reason: DataMissing, Cause: fmt.Sprintf("A volume of pod %s was in memory, and is gone.", pod.Name),
			Details: details,
			Remedy:  "Delete the claim and its pod, and make them again to start empty.",
		})
	case has("is missing"):
		in.add(dataMissing(node, in.report.Volumes[i].Volume, details))
	default:
		in.add(Finding{
			Reason: MountFailed, Cause: fmt.Sprintf("A volume of pod %s does not mount.", pod.Name), Details: details,
			Remedy: "Mend what that names. The kubelet tries again within two minutes.",
		})
	}
}
