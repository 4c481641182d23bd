//go:build e2e

package e2e

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The autoscaler runs the scheduler's filters on a Node that it keeps to itself. The real scheduler needs that Node in
// the API, where the controller takes it for a real one. So the test puts back what was published before it came.
func TestAutoscalersTemplateHasRoomAndRealNodesDoNot(t *testing.T) {
	for _, kind := range []string{"copied", "from-zero"} {
		t.Run(kind, func(t *testing.T) {
			s := alone(t)
			s.NeedLab("it adds a Node that no machine is behind")
			class := s.CreateClass(harness.Parameters(map[string]string{"sizeLimit": "hard"}))
			s.CreateClaim("data", harness.Class(class), harness.Size("1Pi"))
			s.CreatePod("app", harness.Mount("data"), func(pod *corev1.Pod) {
				for _, taint := range []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable} {
					pod.Spec.Tolerations = append(pod.Spec.Tolerations,
						corev1.Toleration{Key: taint, Operator: "Exists"})
				}
			})
			s.WaitEvent("app", "FailedScheduling", notEnoughStorage)

			template, realNodes := templateNode(s, kind == "copied"), len(s.SharedNodes(1))
			published := waitTemplateCapacity(s, class, template, true)
			equal(t, "the node of a claim that fits no real one", selectedNode(s, "data"), "")

			nodes := s.Client.CoreV1().Nodes()
			_, err := nodes.Create(s.Ctx, template, metav1.CreateOptions{})
			s.Must(err)
			s.Cleanup(func() {
				s.Must(s.Client.CoreV1().Pods(s.Namespace).Delete(s.Ctx, "app", *metav1.NewDeleteOptions(0)))
				s.Must(nodes.Delete(s.Ctx, template.Name, metav1.DeleteOptions{}))
			})
			waitTemplateCapacity(s, class, template, false)
			kubectl(s, "uncordon", template.Name)
			s.WaitEvent("app", "FailedScheduling", fmt.Sprint(realNodes+1, " node(s) ", notEnoughStorage))

			for _, capacity := range published {
				capacity.ObjectMeta = metav1.ObjectMeta{Name: capacity.Name}
				_, err := s.Client.StorageV1().CSIStorageCapacities(s.Namespace).Create(s.Ctx, &capacity,
					metav1.CreateOptions{})
				s.Must(err)
			}
			s.Eventually("the scheduler to choose the template", func() error {
				if got := selectedNode(s, "data"); got != template.Name {
					return fmt.Errorf("it has chosen %q", got)
				}
				return nil
			})
			s.Eventually("the capacity to go, now that no claim waits", func() error {
				if left := templateCapacities(s, class); len(left) > 0 {
					return fmt.Errorf("%d objects are left", len(left))
				}
				return nil
			})
		})
	}
}

// templateNode has a made-up name and hostname. One that is copied from a real node keeps its other labels.
func templateNode(s *harness.Scenario, copied bool) *corev1.Node {
	name, set := "template-node-for-"+s.Namespace[len(s.Namespace)-5:], labels.Set{}
	if copied {
		sample, err := s.Client.CoreV1().Nodes().Get(s.Ctx, s.SharedNodes(1)[0].Name, metav1.GetOptions{})
		s.Must(err)
		set = maps.Clone(sample.Labels)
		// The DaemonSet would make a pod that never runs.
		delete(set, corev1.LabelOSStable)
		delete(set, "beta."+corev1.LabelOSStable)
	}
	set[corev1.LabelHostname], set[corev1.LabelInstanceTypeStable] = name, name
	room := corev1.ResourceList{corev1.ResourcePods: resource.MustParse("10")}
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: set},
		Spec:       corev1.NodeSpec{Unschedulable: true},
		Status:     corev1.NodeStatus{Capacity: room, Allocatable: room},
	}
}

func selectedNode(s *harness.Scenario, claim string) string {
	return s.Claim(claim).Annotations["volume.kubernetes.io/selected-node"]
}

func templateCapacities(s *harness.Scenario, class string) []storagev1.CSIStorageCapacity {
	list, err := s.Client.StorageV1().CSIStorageCapacities(harness.DriverNamespace).
		List(s.Ctx, metav1.ListOptions{LabelSelector: v1alpha1.TemplateLabel})
	s.Must(err)
	return slices.DeleteFunc(list.Items, func(c storagev1.CSIStorageCapacity) bool {
		return c.StorageClassName != class
	})
}

// waitTemplateCapacity waits until the controller has published for a class, and has or has not taken in a node.
func waitTemplateCapacity(
	s *harness.Scenario, class string, node *corev1.Node, want bool,
) (all []storagev1.CSIStorageCapacity) {
	s.Eventually(fmt.Sprintf("capacity that selects %s: %t", node.Name, want), func() error {
		all = templateCapacities(s, class)
		got := slices.ContainsFunc(all, func(c storagev1.CSIStorageCapacity) bool {
			selector, err := metav1.LabelSelectorAsSelector(c.NodeTopology)
			s.Must(err)
			return selector.Matches(labels.Set(node.Labels))
		})
		if len(all) == 0 || got != want {
			return fmt.Errorf("there is %v", all)
		}
		return nil
	})
	return all
}
