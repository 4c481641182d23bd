//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var (
	configMapResource = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}

	asAdministrator = rest.ImpersonationConfig{}
	asController    = rest.ImpersonationConfig{
		UserName: "system:serviceaccount:" + harness.DriverNamespace + ":" + harness.ControllerName,
	}
)

func TestTheControllerWritesOnlyPVsOfItsJob(t *testing.T) {
	s := parallel(t)
	controller, pvs := s.As(asController), apiObject{s: s, resource: pvResource}
	const source = `csi: {driver: localpath.csi, volumeHandle: ` + decoyID + `decoy}`
	const hostPath, nfs = `hostPath: {path: /var/lib/decoy}`, `nfs: {server: decoy.invalid, path: /decoy}`
	const otherDriver = `csi: {driver: decoy.example, volumeHandle: decoy}`
	// No provisioner acts on these, since none has that name.
	text := func(name, policy, source string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume,
			metadata: {name: %[1]s-%[2]s, annotations: {pv.kubernetes.io/provisioned-by: decoy.example}},
			spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], persistentVolumeReclaimPolicy: %[3]s,
			claimRef: {namespace: %[1]s, name: %[2]s, uid: gone}, %[4]s}}`, s.Namespace, name, policy, source)
	}
	released := func(name, policy, source string) apiObject {
		pv := decoyObject(s, pvResource, text(name, policy, source))
		s.WaitPV(pv.name, corev1.VolumeReleased)
		return pv
	}
	ours, erasing := released("ours", "Retain", source), released("erasing", "Delete", source)
	adoptable, foreign := released("adoptable", "Retain", hostPath), released("foreign", "Retain", otherDriver)

	// What `adopt --undo` grants.
	s.Must(s.Apply(fmt.Sprintf(`{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
		"metadata": {"name": %q}, "rules": [{"apiGroups": ["localpath.csi"], "verbs": ["create"],
		"resources": ["handbacks"], "resourceNames": ["%[1]s-granted:gone:/var/lib/decoy",
		"%[1]s-granted:gone:decoy.invalid:/decoy"]}]}`, s.Namespace)))
	kubectl(s, "create", "clusterrolebinding", s.Namespace, "--clusterrole", s.Namespace, "--user",
		asController.UserName)
	s.Cleanup(func() { kubectl(s, "delete", "clusterrole,clusterrolebinding", s.Namespace) })
	granted := text("granted", "Retain", hostPath)
	s.Eventually("the grant to count", pvs.create(controller, granted))

	const onlyGranted, onlyOwn, erases = "adopt --undo", "hostPath, local and nfs", "erased"
	creates := func(policy, source string) dryRun { return pvs.create(controller, text("new", policy, source)) }
	grantedBut := func(old, changed string) twins {
		other := strings.Replace(granted, old, changed, 1)
		return twins{pvs.create(controller, granted), pvs.create(controller, other), onlyGranted}
	}
	const hold = `{metadata: {annotations: {localpath.csi/retained-for: it}}, spec: {persistentVolumeReclaimPolicy: ` +
		`Retain}}`
	const grow = `spec: {capacity: {storage: 2Mi}}`
	const growing = `metadata: {annotations: {volume.alpha.kubernetes.io/pre-resize-capacity: 1Mi}}`
	const foreignMark = `metadata: {annotations: {pv.kubernetes.io/provisioned-by: other.example}}`
	moves, holds := creates("Retain", source), ours.patch(controller, hold)
	secret := strings.Replace(source, "{", "{nodePublishSecretRef: {namespace: decoy, name: decoy}, ", 1)
	checkTwins(t, s, map[string]twins{
		"a hostPath PV":            {moves, creates("Retain", hostPath), onlyGranted},
		"another path":             grantedBut("/var/lib/decoy", "/var/lib/other-decoy"),
		"another claim's hostPath": grantedBut("uid: gone", "uid: other"),
		"a foreign PV":             {moves, creates("Retain", otherDriver), onlyOwn},
		"an nfs PV":                {moves, creates("Retain", nfs), onlyGranted},
		"another server": {
			pvs.create(controller, text("granted", "Retain", nfs)),
			pvs.create(controller, text("granted", "Retain", strings.Replace(nfs, "decoy.", "other.", 1))), onlyGranted,
		},
		"a PV with a Secret":   {moves, creates("Retain", secret), "Secret"},
		"a new PV that erases": {moves, creates("Delete", source), erases},
		"erasing a released PV": {
			holds, ours.patch(controller, `spec: {persistentVolumeReclaimPolicy: Delete}`), erases,
		},
		"deleting one that erases": {ours.remove(controller), erasing.remove(controller), erases},
		"deleting a foreign PV":    {adoptable.remove(controller), foreign.remove(controller), onlyOwn},
		"changing a foreign PV":    {adoptable.patch(controller, hold), foreign.patch(controller, hold), onlyOwn},
		"growing a hostPath PV":    {ours.patch(controller, grow), adoptable.patch(controller, grow), "spec"},
		"a PV's annotations": {
			ours.patch(controller, growing), ours.patch(controller, foreignMark), "annotations",
		},
		"a PV's claim": {holds, ours.patch(controller, `spec: {claimRef: {uid: other}}`), "spec"},
		"a PV's owner": {holds, ours.patch(controller, newOwner), "owner"},
	})
}

func TestTheControllerLeavesOtherObjectsAlone(t *testing.T) {
	s := parallel(t)
	controller := s.As(asController)
	s.CreateClaim("bound", harness.SelectedNode(s.SharedNodes(1)[0]))
	s.CreateClaim("pending")
	nowhere := func(pod *corev1.Pod) { pod.Spec.SchedulerName = "nobody" }
	s.CreatePod("user", harness.Mount("pending"), nowhere)
	s.CreatePod("bystander", nowhere)
	s.WaitBound("bound")
	s.TakeSnapshot("snapshot", "bound")
	object := func(resource schema.GroupVersionResource, name string) apiObject {
		return apiObject{s, resource, s.Namespace, name}
	}
	user, bystander := object(podResource, "user"), object(podResource, "bystander")
	bound, pending := object(claimResource, "bound"), object(claimResource, "pending")
	snapshot := object(snapshotResource, "snapshot")
	content := apiObject{
		s: s, resource: contentResource, name: s.SnapshotStatus("snapshot", "boundVolumeSnapshotContentName"),
	}
	undo := func(name, operation string) dryRun {
		return decoyObject(s, replacementResource, replacementText(s.Namespace+name, operation)).
			update(controller, `metadata: {finalizers: [localpath.csi/in-progress]}`)
	}
	configMap := apiObject{s, configMapResource, harness.DriverNamespace, "kube-root-ca.crt"}

	const mark = `metadata: {annotations: {localpath.csi/growing: now}}`
	const selects = `metadata: {annotations: {volume.kubernetes.io/selected-node: decoy}}`
	const unprotect, withClaims, status = `metadata: {finalizers: null}`, "pods that have a claim", "pod's status"
	wakes, marks := user.patch(controller, mark, "status"), bound.update(controller, mark)
	node := apiObject{s: s, resource: corev1.SchemeGroupVersion.WithResource("nodes"), name: s.SharedNodes(1)[0].Name}
	keeps := node.update(controller, `metadata: {annotations: {localpath.csi/keeps-node: "true",
		cluster-autoscaler.kubernetes.io/scale-down-disabled: "true"}}`)
	nominates := user.patch(controller, `status: {nominatedNodeName: decoy}`, "status")
	checkTwins(t, s, map[string]twins{
		"deleting a pod with no claim": {user.remove(controller), bystander.remove(controller), withClaims},
		"marking a pod with no claim":  {wakes, bystander.patch(controller, mark, "status"), withClaims},
		"a pod's phase": {
			nominates, user.patch(controller, `status: {phase: Failed}`, "status"), status,
		},
		"a pod's address": {wakes, user.patch(controller, `status: {podIP: 127.0.0.9}`, "status"), status},
		"a pod's labels":  {wakes, user.patch(controller, `metadata: {labels: {a: b}}`, "status"), status},
		"a pod's other annotations": {
			wakes, user.patch(controller, `metadata: {annotations: {a: b}}`, "status"), status,
		},
		"a claim's PV":         {marks, pending.update(controller, `spec: {volumeName: decoy}`), "spec"},
		"a claim's owner":      {marks, bound.update(controller, newOwner), "owner"},
		"a claim's protection": {marks, bound.update(controller, unprotect), "finalizers"},
		"a bound claim's node": {
			pending.update(controller, selects), bound.update(controller, selects), "annotations",
		},
		"a claim's phase": {marks, bound.patch(controller, `status: {phase: Lost}`, "status"), "phase"},
		"another ConfigMap": {
			marks, configMap.update(controller, `metadata: {labels: {localpath.csi/move: ""}}`), "no ConfigMap",
		},
		"a Node's spec":          {keeps, node.update(controller, `spec: {unschedulable: true}`), "spec"},
		"a Node's labels":        {keeps, node.update(controller, `metadata: {labels: {a: b}}`), "Node"},
		"a Node's annotations":   {keeps, node.update(controller, `metadata: {annotations: {a: b}}`), "Node"},
		"an undo with no grant":  {undo("-adopt", "adopt"), undo("-undo", "undo"), "adopt --undo"},
		"a snapshot that is due": {marks, snapshot.patch(controller, unprotect), "being deleted"},
		"a content's policy":     {marks, content.patch(controller, `spec: {deletionPolicy: Retain}`), "spec"},
	})
}
