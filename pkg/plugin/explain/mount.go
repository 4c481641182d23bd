package explain

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// boundClaim follows a claim to its data, and checks each link.
func (e *explainer) boundClaim(claim *corev1.PersistentVolumeClaim, pods []*corev1.Pod) {
	if slices.ContainsFunc(e.report.Volumes, func(c Chain) bool { return c.Claim == claim.Name }) {
		return
	}
	chain := Chain{
		Mounts: []Mount{}, Claim: claim.Name, Class: claims.ClassName(claim), Volume: claim.Spec.VolumeName,
		Size: claim.Status.Capacity.Storage().Value(),
	}
	for _, pod := range pods {
		chain.Mounts = append(chain.Mounts,
			Mount{pod.Name, status(pod, string(pod.Status.Phase)), mountPaths(pod, claim.Name)})
		if pod.Status.Phase == corev1.PodRunning {
			chain.Node = pod.Spec.NodeName
		}
	}
	pvs, _ := e.pvs()
	if pv := named(pvs, chain.Volume); pv != nil {
		e.follow(pv, &chain, Finding{
			Remedy: "If the node comes back under that name with its disk, all goes on. If it is gone for good, " +
				"so is the data: delete the claim and its pods to start empty.",
			Command: e.kubectl("delete pvc %s", claim.Name),
		})
	} else {
		e.beingMoved(chain.Volume) // its claim is about to be Lost
	}
	if !chain.mountable && !e.blocked() {
		if message := e.event(claim, string(DataAtRisk)); message != "" { // for a user who may not ask the node
			e.add(dataAtRisk(&chain, message))
		}
	}
	e.report.Volumes = append(e.report.Volumes, chain)
}

func mountPaths(pod *corev1.Pod, claim string) []string {
	paths := []string{}
	for i, v := range pod.Spec.Volumes {
		if claimOf(pod, &pod.Spec.Volumes[i]) != claim {
			continue
		}
		for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			for _, mount := range container.VolumeMounts {
				if mount.Name == v.Name {
					paths = append(paths, mount.MountPath)
				}
			}
			for _, device := range container.VolumeDevices {
				if device.Name == v.Name {
					paths = append(paths, device.DevicePath)
				}
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// follow fills in a chain from its PV on, and reports the first broken link. ifGone has the remedy for another
// provisioner's PV whose node is gone.
func (e *explainer) follow(pv *corev1.PersistentVolume, chain *Chain, ifGone Finding) (broken bool) {
	chain.Policy, chain.Path = string(pv.Spec.PersistentVolumeReclaimPolicy), pvinfo.Path(pv)
	if pvinfo.Shared(pv) {
		return e.followShared(pv, chain)
	}
	if !pvinfo.Pinned(pv) {
		return false
	}
	id, found := pvinfo.ID(pv), e.nodesOf(pv)
	_, known := e.nodes()
	moving := e.beingMoved(pv.Name)
	if moving || len(found) == 0 {
		_, chain.Node = pvinfo.NewIndex(nil).Node(pv)
	}
	switch {
	case moving:
		return true
	case len(found) == 0 && known:
		if id != "" {
			ifGone = recoverOrForget(chain.Node)
		}
		ifGone.Reason = NodeGone
		ifGone.Cause = fmt.Sprintf("The data of PV %s is on node %s, which is not in the cluster.", pv.Name, chain.Node)
		return e.diskMoved(id, chain) || e.nodeLost(pv, chain, ifGone)
	case len(found) == 1:
		chain.Node = found[0].Name
		if !schedule.InService(found[0]) {
			return e.diskMoved(id, chain) || e.nodeLost(pv, chain, notReady(found[0]))
		}
	}
	switch {
	case id == "":
		return false
	case e.driverDown(chain.Node):
		return true
	case e.dataFails(pv, chain):
		e.diskLost(pv, chain)
		return true
	}
	return false
}

// dataFails asks the node whether it can mount the volume.
func (e *explainer) dataFails(pv *corev1.PersistentVolume, chain *Chain) bool {
	id := pvinfo.ID(pv)
	held, err := askNode[nodeapi.Inventory](e, "volumes", chain.Node)
	if err != nil {
		return e.noAnswer(chain.Node, err)
	}
	if i := slices.IndexFunc(held.Volumes, func(v nodeapi.Volume) bool { return v.ID == id }); i >= 0 {
		v := held.Volumes[i]
		chain.Disk, chain.Path, chain.Backend = v.Disk, v.Path, string(v.Backend)
		switch {
		case strings.Contains(v.Problem, "is missing: put "):
			return e.add(dataMissing(chain.Node, chain.Volume, []string{"It belongs at " + v.Path}))
		case v.Problem != "":
			return e.add(Finding{
				Reason: MountFailed, Cause: fmt.Sprintf("Node %s cannot mount PV %s.", chain.Node, chain.Volume),
				Details: quoted("It", v.Problem),
				Remedy:  "Mend what that names, and its pods start.",
			})
		}
		if v.Risk != "" {
			e.add(dataAtRisk(chain, v.Risk))
		}
		e.scheduled(chain, volume.Backups, v.Backups, BackupFailed, BackupLate)
		e.scheduled(chain, volume.Snapshots, v.Snapshots, SnapshotFailed, SnapshotLate)
		e.standby(pv, chain, v.Standby)
		chain.mountable = true
		if !v.Unmeasured {
			chain.Used = &v.Used
		}
		return false
	}
	if e.diskMoved(id, chain) {
		return true
	}
	disks, err := askNode[[]nodeapi.Disk](e, "disks", chain.Node)
	if err != nil {
		return e.noAnswer(chain.Node, err)
	}
	var details []string
	for _, disk := range disks {
		if id.Valid() && disk.ID == id.Disk() || disk.ID == "" && strings.HasPrefix(chain.Path, disk.Path+"/") {
			chain.Disk = disk.Path
			if disk.State == nodeapi.DiskOffline {
				return e.add(diskOffline(chain.Node, quoted("The node", strings.Join(disk.Problems, " "))))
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
	return e.add(Finding{
		Reason: DataMissing, Cause: fmt.Sprintf("Node %s has no record of the volume of PV %s.", chain.Node,
			chain.Volume), Details: details,
		Remedy:  "Put its disk back, or delete the claim to start empty. If it was deleted, it may be in the trash:",
		Command: "kubectl localpath trash list -A",
	})
}

func (e *explainer) noAnswer(node string, err error) bool {
	if errors.Is(err, nodeexec.ErrForbidden) {
		return false
	}
	f := driverNotRunning(node, cmp.Or(errors.Unwrap(err), err).Error())
	f.Cause = fmt.Sprintf("The driver on node %s does not answer.", node)
	return e.add(f)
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
func (e *explainer) mountByEvents(pod *corev1.Pod) {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReadyToStartContainers && condition.Status == corev1.ConditionTrue {
			return // its volumes are mounted
		}
	}
	message, node := e.event(pod, "FailedMount", "FailedMapVolume"), pod.Spec.NodeName
	details := quoted("The kubelet", message)
	i := slices.IndexFunc(e.report.Volumes, func(c Chain) bool { return strings.Contains(message, `"`+c.Volume+`"`) })
	has := func(words ...string) bool {
		return i >= 0 && slices.ContainsFunc(words, func(word string) bool { return strings.Contains(message, word) })
	}
	switch {
	case message == "":
		e.waiting("Pod %s is starting on node %s.", pod.Name, node)
	case has(volume.DriverName+" not found in the list of registered", volume.DriverName+"/csi.sock"):
		e.add(driverNotRunning(node, details...))
	case i >= 0 && e.report.Volumes[i].mountable && has("is offline", "is missing"):
		e.waiting("The volume of pod %s is back, and the kubelet tries again within two minutes.", pod.Name)
	case has("is offline"):
		e.add(diskOffline(node, details))
	case has("was kept in memory"):
		e.add(Finding{
			Reason: DataMissing, Cause: fmt.Sprintf("A volume of pod %s was in memory, and is gone.", pod.Name),
			Details: details,
			Remedy:  "Delete the claim and its pod, and make them again to start empty.",
		})
	case has("is missing"):
		e.add(dataMissing(node, e.report.Volumes[i].Volume, details))
	default:
		e.add(Finding{
			Reason: MountFailed, Cause: fmt.Sprintf("A volume of pod %s does not mount.", pod.Name), Details: details,
			Remedy: "Mend what that names. The kubelet tries again within two minutes.",
		})
	}
}

func dataAtRisk(chain *Chain, why string) Finding {
	return Finding{
		Reason: DataAtRisk, Cause: fmt.Sprintf("The data of PV %s is at risk on node %s.", chain.Volume, chain.Node),
		Details: quoted("The node", why),
		Remedy: "Mend what that names. If the disk is in memory, " +
			"first save the data with `kubectl localpath export` or `move`.",
	}
}
