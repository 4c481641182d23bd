//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const (
	sidecarsOnly = "only the finalizers and annotations of its sidecars"
	newOwner     = `metadata: {ownerReferences: [{apiVersion: v1, kind: ConfigMap, name: gone, uid: gone}]}`
	decoyID      = "00000000000000de-000000c0-"
)

func TestANodeSpeaksOnlyForItself(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	own, other, driver := nodes[0].AsPlugin(), nodes[1].AsPlugin(), nodes[0].DriverPod()
	value := volume.TopologyValue(nodes[0].Name)
	status := apiObject{s: s, resource: nodeStatusResource, name: nodes[0].Name}
	const key, report = `status: {transferKey: new}`, `status: {moves: {move/pv: {fenced: true}}}`
	const newStatus = `{apiVersion: localpath.csi/v1alpha1, kind: LocalPathNode, metadata: {name: a.b}}`

	capacity := apiObject{s: s, resource: capacityResource, namespace: harness.DriverNamespace}
	s.Eventually("the node's capacity", func() error {
		list, err := s.Client.StorageV1().CSIStorageCapacities(harness.DriverNamespace).List(s.Ctx,
			metav1.ListOptions{})
		s.Must(err)
		for _, found := range list.Items {
			if found.StorageClassName == harness.ShippedClass && metav1.IsControlledBy(&found, driver) {
				capacity.name = found.Name
				return nil
			}
		}
		return fmt.Errorf("%s has published none", driver.Name)
	})
	long := strings.Repeat("long.node-name", 5)
	longNamed, dotted := pluginOf(s, long), pluginOf(s, "a.b")

	checkTwins(t, s, map[string]twins{
		"another's transfer key": {
			status.patch(own, key, "status"), status.patch(other, key, "status"), "its own LocalPathNode",
		},
		"another's report on a move": {
			status.patch(own, report, "status"), status.patch(other, report, "status"), "its own LocalPathNode",
		},
		"a new status for another": {
			status.create(dotted, newStatus), status.create(own, newStatus), "its own LocalPathNode",
		},
		"new capacity for another": {
			capacity.create(own, capacityText(value)), capacity.create(other, capacityText(value)), "its own node",
		},
		"changing another's": {
			capacity.update(own, `capacity: "0"`), capacity.update(other, `capacity: "0"`), "its own node",
		},
		"deleting another's": {capacity.remove(own), capacity.remove(other), "its own node"},
		"a name that begins alike": {
			capacity.create(own, capacityText(value)), capacity.create(own, capacityText(value[:len(value)-1])),
			"its own node",
		},
		"a dot as any letter": {
			capacity.create(dotted, capacityText("a.b")), capacity.create(dotted, capacityText("a-b")), "its own node",
		},
		"another long name": {
			capacity.create(longNamed, capacityText(volume.TopologyValue(long))),
			capacity.create(longNamed, capacityText(volume.TopologyValue("x"+long))), "its own node",
		},
	})
}

func TestAKubeletCannotTakeAnotherNodesLabel(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	// The group stands in for the Node authorizer, which the lab lacks. It exempts nobody from a policy.
	kubelet := func(node string) dynamic.Interface {
		return s.As(rest.ImpersonationConfig{UserName: "system:node:" + node, Groups: []string{"system:masters"}})
	}
	label := func(node string) string {
		return fmt.Sprintf(`{%s: %q}`, harness.TopologyKey, volume.TopologyValue(node))
	}
	node, own, long := apiObject{
		s: s, resource: nodeResource, name: nodes[0].Name,
	}, kubelet(nodes[0].Name), strings.Repeat("long.node-name", 5)
	relabel := func(as string, subresource ...string) dryRun {
		return node.patch(own, `metadata: {labels: `+label(as)+`}`, subresource...)
	}
	register := func(name, as string) dryRun {
		return node.create(kubelet(name),
			fmt.Sprintf(`{apiVersion: v1, kind: Node, metadata: {name: %s, labels: %s}}`, name, label(as)))
	}
	const words = "its own node's value"
	s.Eventually("the policy to be in force", func() error { return refusedByPolicy(relabel(nodes[1].Name)(), words) })
	checkTwins(t, s, map[string]twins{
		"relabelling": {
			node.patch(own, `metadata: {labels: {localpath.csi/node: null}}`), relabel(nodes[1].Name), words,
		},
		"through the status": {relabel(nodes[0].Name, "status"), relabel(nodes[1].Name, "status"), words},
		"registering":        {register("decoy", "decoy"), register("decoy", nodes[1].Name), words},
		"with a long name":   {register(long, long), register(long, nodes[1].Name), words},
	})
}

func TestANodeMakesOnlyPVsOfItsOwnNewVolumes(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	own, pvs := nodes[0].AsPlugin(), apiObject{s: s, resource: pvResource}
	term := func(node *harness.Node) string {
		return fmt.Sprintf(`{matchExpressions: [{key: %s, operator: In, values: [%q]}]}`, harness.TopologyKey,
			volume.TopologyValue(node.Name))
	}
	source := `csi: {driver: localpath.csi, volumeHandle: ` + decoyID + `pvc-decoy}`
	affinity := `nodeAffinity: {required: {nodeSelectorTerms: [` + term(nodes[0]) + `]}}`
	genuine := `{apiVersion: v1, kind: PersistentVolume,
		metadata: {name: pvc-decoy, annotations: {pv.kubernetes.io/provisioned-by: localpath.csi}},
		spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce],
		claimRef: {namespace: decoy, name: decoy, uid: decoy}, ` + source + `, ` + affinity + `}}`
	but := func(old, changed, words string) twins {
		return twins{pvs.create(own, genuine), pvs.create(own, strings.Replace(genuine, old, changed, 1)), words}
	}
	secret := func(field string) twins {
		return but("csi: {", "csi: {"+field+": {namespace: decoy, name: decoy}, ", "node Secret")
	}
	sharedID := string(volume.SharedID(volume.NewShareID(), "pvc-decoy"))
	shared := strings.NewReplacer(decoyID+"pvc-decoy", sharedID, ", "+affinity, "").Replace(genuine)
	sharedBut := func(old, changed, words string) twins {
		return twins{pvs.create(own, shared), pvs.create(own, strings.Replace(shared, old, changed, 1)), words}
	}
	elsewhere := strings.Replace(affinity, term(nodes[0]), term(nodes[1]), 1)
	checkTwins(t, s, map[string]twins{
		"a shared one elsewhere": sharedBut("csi: {", elsewhere+", csi: {", "only for its own node"),
		"another shared volume":  sharedBut(sharedID, sharedID+"x", "named after the claim"),
		"a hostPath":             but(source, `hostPath: {path: /var/lib/decoy}`, "only PVs of the driver"),
		"another driver":         but("driver: localpath.csi", "driver: decoy.example", "only PVs of the driver"),
		"another node":           but(term(nodes[0]), term(nodes[1]), "only for its own node"),
		"a second term":          but(term(nodes[0]), term(nodes[0])+", "+term(nodes[1]), "only for its own node"),
		"a second value":         but("values: [", "values: [decoy, ", "only for its own node"),
		"every other node":       but("operator: In", "operator: NotIn", "only for its own node"),
		"no node":                but(", "+affinity, "", "only for its own node"),
		"another volume's id":    but(decoyID+"pvc-decoy", decoyID+"pvc-other", "named after the claim"),
		"another claim":          but("uid: decoy", "uid: other", "named after the claim"),
		"any claim":              but(", uid: decoy", "", "named after the claim"),
		"a Secret to publish":    secret("nodePublishSecretRef"),
		"a Secret to stage":      secret("nodeStageSecretRef"),
		"a Secret to grow":       secret("nodeExpandSecretRef"),
		"the result of a move": but("annotations: {", "annotations: {localpath.csi/moved-from: decoy, ",
			"an annotation of localpath.csi"),
	})
}

func TestANodeCannotRedirectOrEraseOthersVolumes(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	own, other := nodes[0].AsPlugin(), nodes[1].AsPlugin()
	s.CreateClaim("bound", harness.SelectedNode(nodes[0]), harness.Class(s.CreateClass(harness.Retain)))
	waiting := func(name, provisioner string) apiObject {
		s.CreateClaim(name, func(claim *corev1.PersistentVolumeClaim) {
			claim.Annotations = map[string]string{"volume.kubernetes.io/storage-provisioner": provisioner}
		})
		return apiObject{s, claimResource, s.Namespace, name}
	}
	// No provisioner acts on these, since none has that name.
	released := func(name, policy, source string) apiObject {
		pv := decoyObject(s, pvResource, fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume,
			metadata: {name: %[1]s-%[2]s, annotations: {pv.kubernetes.io/provisioned-by: decoy.example}},
			spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce],
			claimRef: {namespace: %[1]s, name: %[2]s, uid: gone},
			persistentVolumeReclaimPolicy: %[3]s, csi: {driver: %[4]s, volumeHandle: %[5]s%[2]s}}}`, s.Namespace,
			name, policy, source, decoyID))
		s.WaitPV(pv.name, corev1.VolumeReleased)
		return pv
	}
	ours, foreign := waiting("ours", harness.DriverName), waiting("foreign", "decoy.example")
	pv, claim := apiObject{
		s: s, resource: pvResource, name: s.WaitBound("bound").Name,
	}, apiObject{s, claimResource, s.Namespace, "bound"}
	unpinned, retained := released("unpinned", "Delete", harness.DriverName), released("retained", "Retain",
		harness.DriverName)
	foreignPV := released("foreign", "Delete", "decoy.example")

	const pvFinalizers = `metadata: {finalizers: [kubernetes.io/pv-protection, ` +
		`external-provisioner.volume.kubernetes.io/finalizer]}`
	protect := pv.patch(other, pvFinalizers)
	clone := claim.update(other,
		`metadata: {finalizers: [kubernetes.io/pvc-protection, provisioner.storage.kubernetes.io/cloning-protection]}`)
	selects := func(node string) string {
		return `metadata: {annotations: {volume.kubernetes.io/selected-node: ` + node + `}}`
	}
	takes := ours.update(own, selects(nodes[0].Name))
	checkTwins(t, s, map[string]twins{
		"deleting another's PV":        {pv.remove(own), pv.remove(other), "only the PVs of its own node"},
		"deleting a retained PV":       {unpinned.remove(own), retained.remove(own), "only the PVs of its own node"},
		"deleting another driver's PV": {unpinned.remove(own), foreignPV.remove(own), "only PVs of the driver"},
		"holding another driver's PV": {
			unpinned.patch(own, pvFinalizers), foreignPV.patch(own, pvFinalizers), "only PVs of the driver",
		},
		"a PV's reclaim policy": {
			protect, pv.patch(other, `spec: {persistentVolumeReclaimPolicy: Delete}`), sidecarsOnly,
		},
		"a PV's claim":      {protect, pv.patch(other, `spec: {claimRef: {uid: other}}`), sidecarsOnly},
		"a PV's owner":      {protect, pv.patch(other, newOwner), sidecarsOnly},
		"a PV's protection": {protect, pv.patch(other, `metadata: {finalizers: null}`), sidecarsOnly},
		"a PV's provisioner": {
			protect, pv.patch(other, `metadata: {annotations: {pv.kubernetes.io/provisioned-by: null}}`), sidecarsOnly,
		},
		"a PV's history of moves": {
			pv.patch(other, `metadata: {labels: {by: webhook}, annotations: {example.com/by: webhook}}`),
			pv.patch(other, `metadata: {annotations: {localpath.csi/moved-from: decoy}}`), sidecarsOnly,
		},
		"a claim's owner": {clone, claim.update(other, newOwner), sidecarsOnly},
		"a claim's size": {
			clone, claim.update(other, `spec: {resources: {requests: {storage: 1Gi}}}`), sidecarsOnly,
		},
		"a claim's protection":   {clone, claim.update(other, `metadata: {finalizers: null}`), sidecarsOnly},
		"a claim's PV":           {takes, ours.update(own, `spec: {volumeName: `+pv.name+`}`), sidecarsOnly},
		"selecting another node": {takes, ours.update(own, selects(nodes[1].Name)), "select only its own node"},
		"a foreign claim":        {takes, foreign.update(own, selects(nodes[0].Name)), "select only its own node"},
		"taking another's claim": {takes, claim.update(other, selects(nodes[1].Name)), "select only its own node"},
		"giving up another's": {
			claim.update(own, selects("null")), claim.update(other, selects("null")), "select only its own node",
		},
	})
}

func TestANodeCannotRedirectOrEraseOthersSnapshots(t *testing.T) {
	s := parallel(t)
	nodes := s.SharedNodes(2)
	own, other := nodes[0].AsPlugin(), nodes[1].AsPlugin()
	s.CreateClaim("data", harness.SelectedNode(nodes[0]))
	s.WaitBound("data")
	s.TakeSnapshot("snapshot", "data")
	snapshot := apiObject{s, snapshotResource, s.Namespace, "snapshot"}
	content := apiObject{
		s: s, resource: contentResource, name: s.SnapshotStatus("snapshot", "boundVolumeSnapshotContentName"),
	}

	labels := func(node, pod string) string {
		return fmt.Sprintf(`labels: {%s: %q, snapshot.storage.kubernetes.io/managed-by: %s}`, harness.TopologyKey,
			volume.TopologyValue(node), pod)
	}
	labelled := func(node, pod *harness.Node) string {
		return `metadata: {` + labels(node.Name, pod.DriverPod().Name) + `}`
	}
	// These belong to a node that does not exist, so that no sidecar gives them an id.
	const uid = "de000000-0000-4000-8000-0000000000c0"
	absent := pluginOf(s, "decoy")
	idFor := func(uid string) string { return decoyID + volume.Key(volume.SnapshotName("snapshot-"+uid)) }
	unmade := func(name, driver, source string) apiObject {
		return decoyObject(s, contentResource,
			fmt.Sprintf(`{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent,
			metadata: {name: %[1]s-%[2]s, %[3]s}, spec: {driver: %[4]s, deletionPolicy: Retain, source: {%[5]s: decoy},
			volumeSnapshotRef: {namespace: %[1]s, name: %[2]s, uid: %[6]s}}}`, s.Namespace, name, labels("decoy",
				"decoy"), driver, source, uid))
	}
	fresh, static := unmade("fresh", harness.DriverName, "volumeHandle"), unmade("static", harness.DriverName,
		"snapshotHandle")
	foreign := unmade("foreign", "decoy.example", "volumeHandle")
	gives := func(client dynamic.Interface, to apiObject, id string) dryRun {
		return to.patch(client, `status: {snapshotHandle: `+id+`}`, "status")
	}

	const unready, onlyOwn, onlyItsID = `status: {readyToUse: false}`, "labelled as its own", "the id of its " +
		"own snapshot"
	begins := content.patch(own,
		`metadata: {annotations: {snapshot.storage.kubernetes.io/volumesnapshot-being-created: "yes"}}`)
	fails, follows := content.patch(own, unready, "status"), content.patch(other, labelled(nodes[1], nodes[1]))
	// The snapshot-controller changes the other finalizers meanwhile.
	restores := func() error {
		object, err := snapshot.through(other).Get(s.Ctx, snapshot.name, metav1.GetOptions{})
		s.Must(err)
		object.SetFinalizers(append(object.GetFinalizers(),
			"provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"))
		_, err = snapshot.through(other).Update(s.Ctx, object, metav1.UpdateOptions{DryRun: onlyTry})
		return err
	}
	checkTwins(t, s, map[string]twins{
		"another's status": {fails, content.patch(other, unready, "status"), onlyOwn},
		"another's finalizer": {
			content.patch(own, `metadata: {finalizers: null}`),
			content.patch(other, `metadata: {finalizers: null}`), onlyOwn,
		},
		"labelling for a pod":  {follows, content.patch(other, labelled(nodes[1], nodes[0])), onlyOwn},
		"labelling for a node": {follows, content.patch(other, labelled(nodes[0], nodes[1])), onlyOwn},
		"another driver's content": {
			fresh.patch(absent, unready, "status"), foreign.patch(absent, unready, "status"), onlyOwn,
		},
		"a deletion policy": {begins, content.patch(own, `spec: {deletionPolicy: Retain}`), sidecarsOnly},
		"a content's snapshot": {
			begins, content.patch(own, `spec: {volumeSnapshotRef: {resourceVersion: "1"}}`), sidecarsOnly,
		},
		"a content's owner": {begins, content.patch(own, newOwner), sidecarsOnly},
		"leave to delete": {
			begins, content.patch(own, `metadata: {annotations: `+
				`{snapshot.storage.kubernetes.io/volumesnapshot-being-deleted: "yes"}}`), sidecarsOnly,
		},
		"changing an id": {fails, gives(own, content, idFor(uid)), onlyItsID},
		"clearing an id": {fails, gives(own, content, "null"), onlyItsID},
		"another snapshot's id": {
			gives(absent, fresh, idFor(uid)), gives(absent, fresh, idFor("a"+uid[1:])), onlyItsID,
		},
		"not the id in its spec":  {gives(absent, static, "decoy"), gives(absent, static, idFor(uid)), onlyItsID},
		"a snapshot's owner":      {restores, snapshot.update(other, newOwner), sidecarsOnly},
		"a snapshot's protection": {restores, snapshot.update(other, `metadata: {finalizers: null}`), sidecarsOnly},
	})
}
