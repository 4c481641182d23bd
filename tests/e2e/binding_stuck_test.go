//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestPodGoesToANodeThatFitsAllItsClaims(t *testing.T) {
	s := parallel(t)
	small, large := bootWithDisk(s, "256M"), s.SharedNodes(1)[0]
	size := shareOf(s, small, harness.DefaultDisk, 55)
	start := func(pod string, where harness.PodOption) {
		s.CreateClaim(pod + "-soft")
		s.CreateClaim(pod+"-data", sized, size)
		s.CreateClaim(pod+"-log", sized, size)
		s.CreatePod(pod, harness.Mount(pod+"-soft"), harness.Mount(pod+"-data"), harness.Mount(pod+"-log"), where)
	}
	start("free", preferring(small, large))
	equal(t, "the pod's node", s.WaitRunning("free").Spec.NodeName, large.Name)

	start("tied", harness.On(small))
	asAdmin(t, s).explains("tied-data", "NoRoom", "tied-data", "tied-log", "together")
	equal(t, "the PVs, which are the first pod's", len(s.PVs()), 3)
	waitDriverMetric(s, small, "localpath_disk_volumes", 0)
}

func TestAllowedTopologiesMayNameAnyLabel(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	const tier = "example.com/tier"
	on := func(key, value string) harness.ClassOption {
		return func(class *storagev1.StorageClass) {
			class.AllowedTopologies = []corev1.TopologySelectorTerm{{
				MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: key, Values: []string{value}}},
			}}
		}
	}
	kubectl(s, "label", "node", node.Name, tier+"="+s.Namespace)
	classes := map[string]string{
		"hostname": s.CreateClass(on(corev1.LabelHostname, node.Hostname)),
		"label":    s.CreateClass(on(tier, s.Namespace)),
	}
	for name, class := range classes {
		s.CreateClaim(name, harness.Class(class))
		s.CreatePod(name, harness.Mount(name), harness.Tolerate(node))
	}
	immediate := func(class *storagev1.StorageClass) { class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate) }
	s.CreateClaim("immediate", harness.Class(s.CreateClass(on(tier, s.Namespace), immediate)))
	s.CreateClaim("nowhere", harness.Class(s.CreateClass(on(tier, "none"), immediate)))
	for name := range classes {
		equal(t, "the node of pod "+name, s.WaitRunning(name).Spec.NodeName, node.Name)
	}
	equal(t, "the node of the claim with no pod", s.WaitVolume("immediate").Node.Name, node.Name)
	asAdmin(t, s).explains("nowhere", "BadClass", "allowedTopologies")

	// A volume outlives the label, and so does the node's room for other classes.
	volume := s.WaitVolume("label")
	kubectl(s, "label", "node", node.Name, tier+"-")
	erase(s, "label", volume)
	fill(s, "plain", node)
}

func TestClaimLeavesANodeThatCannotServeIt(t *testing.T) {
	s := parallel(t)
	bare := decoyObject(s, nodeResource, fmt.Sprintf(`{apiVersion: v1, kind: Node, metadata: {name: %s}}`, s.Namespace))
	// A driver that has stopped leaves its room published, which would draw the pod back.
	capacity := apiObject{s: s, resource: capacityResource, namespace: harness.DriverNamespace}
	capacities := s.Client.StorageV1().CSIStorageCapacities(harness.DriverNamespace)
	made, err := capacity.through(s.As(asAdministrator)).
		Create(s.Ctx, capacity.parse(capacityText(bare.name)), metav1.CreateOptions{})
	s.Must(err)

	s.CreateClaim("by-hand", harness.SelectedNode(&harness.Node{Name: "yet-to-join"}))
	for claim, node := range map[string]string{"removed": "removed", "bare": bare.name} {
		s.CreateClaim(claim, harness.SelectedNode(&harness.Node{Name: node}))
	}
	admin := asAdmin(t, s)
	admin.explains("removed", "NodeGone", "node removed", "by itself")
	admin.explains("bare", "NodeNotReady", bare.name, "by itself")
	for _, name := range []string{"removed", "bare"} {
		s.CreatePod(name, harness.Mount(name))
	}
	for _, name := range []string{"removed", "bare"} {
		s.WaitRunning(name)
		s.WaitEvent(name, "Rescheduled")
	}
	s.Must(harness.Gone(capacities.Get(s.Ctx, made.GetName(), metav1.GetOptions{})))
	equal(t, "the node of a claim with no pod", s.Claim("by-hand").Annotations[pvinfo.SelectedNode], "yet-to-join")
}

func TestSourceInAnotherNamespaceGivesNoEmptyVolume(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("created", harness.SelectedNode(node), func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.DataSourceRef = &corev1.TypedObjectReference{
			Kind: "PersistentVolumeClaim", Name: "db", Namespace: new("production"),
		}
	})
	if s.Claim("created").Spec.DataSourceRef != nil {
		t.Skip("needs a cluster without the feature gate CrossNamespaceVolumeDataSource")
	}
	admin := asAdmin(t, s)
	for name, flag := range map[string]string{"applied": "--server-side=false", "server-side": "--server-side"} {
		admin.shell(`echo "$1" | kubectl apply "$2" --filename -`, fmt.Sprintf(`{"apiVersion": "v1",
			"kind": "PersistentVolumeClaim", "metadata": {"namespace": %q, "name": %q, "annotations": {%q: %q}},
			"spec": {"storageClassName": "localpath", "accessModes": ["ReadWriteOnce"],
			"resources": {"requests": {"storage": "1Mi"}},
			"dataSourceRef": {"kind": "PersistentVolumeClaim", "name": "db", "namespace": "production"}}}`,
			s.Namespace, name, pvinfo.SelectedNode, node.Name), flag)
	}
	for _, name := range []string{"created", "applied", "server-side"} {
		s.Eventually("claim "+name+" to get its answer", func() error {
			equal(t, "the PV of claim "+name, s.Claim(name).Spec.VolumeName, "")
			if kubectl(s, "get", "events", "--namespace", s.Namespace, "--output=name",
				"--field-selector=reason=ProvisioningFailed,involvedObject.name="+name) == "" {
				return errors.New("it has no event")
			}
			return nil
		})
		s.WaitEvent(name, "ProvisioningFailed", "dataSourceRef", "CrossNamespaceVolumeDataSource")
	}
	asTenant(t, s).explains("applied", "SourceMissing", "CrossNamespaceVolumeDataSource")
}
