package reschedule

import (
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func readyNode(name string) corev1.Node {
	node := corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	return node
}

func TestNodesWithRoom(t *testing.T) {
	var nodes []corev1.Node
	var capacities []storagev1.CSIStorageCapacity
	add := func(name string, total, largest int64) {
		nodes = append(nodes, readyNode(name))
		for _, class := range []string{"a", "b"} {
			capacities = append(capacities, storagev1.CSIStorageCapacity{
				StorageClassName:  class,
				NodeTopology:      &metav1.LabelSelector{MatchLabels: map[string]string{volume.TopologyKey: name}},
				Capacity:          resource.NewQuantity(total, resource.BinarySI),
				MaximumVolumeSize: resource.NewQuantity(largest, resource.BinarySI),
			})
		}
	}
	want := func(names string) {
		t.Helper()
		demands := map[string]demand{
			"a": {&storagev1.StorageClass{}, 100, 60}, "b": {&storagev1.StorageClass{}, 50, 50},
		}
		if got := strings.Join(nodesWithRoom(&corev1.Pod{}, demands, nodes, capacities), " "); got != names {
			t.Errorf("got %q, want %q", got, names)
		}
	}
	add("small", 90, 90)
	add("many-small-disks", 500, 50)
	add("cordoned", 500, 500)
	nodes[2].Spec.Unschedulable = true
	want("")
	add("if-not-shared", 100, 100)
	want("if-not-shared")
	add("large", 150, 150)
	want("large")
}

func TestOutageOfAReadyNode(t *testing.T) {
	plugin := func(provisionerRuns bool) []corev1.Pod {
		owner := metav1.OwnerReference{Kind: "DaemonSet", Name: "localpath-csi-node", Controller: new(true)}
		return []corev1.Pod{{
			ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{owner}},
			Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
				{Name: "driver", Ready: true}, {Name: "provisioner", Ready: provisionerRuns},
			}},
		}}
	}
	for want, pods := range map[string][]corev1.Pod{
		"": plugin(true), "has no running provisioner": plugin(false), "has no driver": nil,
	} {
		api := http.NewServeMux()
		api.Handle("/api/v1/nodes/n", kubetest.Object(new(readyNode("n"))))
		api.Handle("/api/v1/namespaces/system/pods", kubetest.Object(&corev1.PodList{Items: pods}))
		got, err := releaser{client: kubetest.Client(t, api), namespace: "system"}.outage(t.Context(), "n")
		if got != want || err != nil {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
}

func TestAPodWithASoftClaimIsNominatedToANodeWithItsShare(t *testing.T) {
	share := volume.NewShareID()
	pv := &corev1.PersistentVolume{}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeHandle: string(volume.SharedID(share, "media")),
	}
	var nodes []corev1.Node
	var drivers []v1alpha1.LocalPathNode
	add := func(name string, shares ...v1alpha1.DiskStatus) {
		nodes = append(nodes, readyNode(name))
		drivers = append(drivers, v1alpha1.LocalPathNode{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Status: v1alpha1.LocalPathNodeStatus{Shares: shares},
		})
	}
	want := func(names string) {
		t.Helper()
		soft := map[string]demand{"soft": {class: &storagev1.StorageClass{}}}
		candidates := nodesWithRoom(&corev1.Pod{}, soft, nodes, nil)
		got := nodesWithShares(candidates, []*corev1.PersistentVolume{pv}, nodes, drivers)
		if strings.Join(got, " ") != names {
			t.Errorf("got %q, want %q", got, names)
		}
	}
	online, unmounted := v1alpha1.DiskStatus{ID: share, State: nodeapi.DiskOnline},
		v1alpha1.DiskStatus{State: nodeapi.DiskOffline}
	add("without", unmounted)
	add("without-another", online, unmounted)
	want("without-another")
	add("with-all", online)
	want("with-all")
}
