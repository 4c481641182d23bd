package copyin

import (
	"context"
	"net/http"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// plan fails the test if planning writes anything.
func (w *world) plan(change func(*Request), names ...string) []*Step {
	r := w.request(func(_ int, do func() *http.Response) *http.Response {
		w.t.Error("the plan has written to the cluster")
		return do()
	}, names...)
	change(r)
	steps, err := r.Plan(context.Background())
	if err != nil {
		w.t.Fatal(err)
	}
	return steps
}

type situation struct {
	*world
	*Request
	pv, otherPV *corev1.PersistentVolume
	claim       *corev1.PersistentVolumeClaim
	pod         *corev1.Pod
}

func (s situation) access(mode corev1.PersistentVolumeAccessMode) {
	s.pv.Spec.AccessModes[0], s.claim.Spec.AccessModes[0] = mode, mode
}

func (s situation) raw() {
	s.pv.Spec.VolumeMode, s.claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock), new(corev1.PersistentVolumeBlock)
}

func TestPlans(t *testing.T) {
	for want, change := range map[string]func(situation){
		"live on node1":    func(situation) {},
		"stopped on node1": func(s situation) { s.access(corev1.ReadWriteOncePod) },
		"stopped on node2": func(s situation) { s.Node, s.otherPV.Spec.NodeAffinity = "node2", nil },
		"live on node2": func(s situation) {
			s.access(corev1.ReadWriteMany)
			s.Class, s.Node, s.otherPV.Spec.NodeAffinity = "ours", "node2", nil
		},
		"stopped on node":                   func(s situation) { s.pv.Finalizers = nil }, // no attacher
		"fail Job db":                       func(s situation) { s.pod.OwnerReferences[0].Kind = "Job" },
		"PV pvc-log reaches the same files": func(s situation) { s.otherPV.Spec.CSI = s.pv.Spec.CSI },
		"name a shared class":               func(s situation) { s.access(corev1.ReadWriteMany) },
		"stopped":                           situation.raw,
		"a share holds only files": func(s situation) {
			s.raw()
			s.Class = sharedClass
		},
		"a raw device of localpath.csi is on one node": func(s situation) {
			s.raw()
			s.access(corev1.ReadWriteMany)
		},
		"nothing would make pod db-0":   func(s situation) { s.pod.OwnerReferences = nil },
		"has finalizer example.com/own": func(s situation) { s.pv.Finalizers = []string{"example.com/own"} },
		"also has claim log":            func(s situation) { s.Node = "node2" },
		"there is no node node3":        func(s situation) { s.Node = "node3" },
		"the share of its claim log is not online there": func(s situation) {
			share := volume.NewShareID()
			s.Node, s.otherPV.Spec.NodeAffinity = "node2", nil
			s.otherPV.Spec.CSI = &corev1.CSIPersistentVolumeSource{
				Driver: volume.DriverName, VolumeHandle: string(volume.SharedID(share, "log")),
			}
			s.server.Put(&v1alpha1.LocalPathNode{
				ObjectMeta: metav1.ObjectMeta{Name: "node1"},
				Status: v1alpha1.LocalPathNodeStatus{
					Shares: []v1alpha1.DiskStatus{{ID: share, State: nodeapi.DiskOnline}},
				},
			})
		},
		"cannot make a volume of class all-nodes": func(s situation) {
			s.Class, s.Node, s.withoutShare = sharedClass, "node2", "node2"
		},
		"is growing": func(s situation) {
			s.claim.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse("2Gi")
		},
		"goes with its pod": func(s situation) {
			s.claim.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Controller: new(true)}}
		},
		"other.example.com does not run there": func(s situation) {
			s.server.Put(&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "node1"}})
		},
		"PodDisruptionBudget db lets 0": func(s situation) {
			_, err := s.kube.PolicyV1().PodDisruptionBudgets("shop").Create(context.Background(),
				&policyv1.PodDisruptionBudget{
					ObjectMeta: metav1.ObjectMeta{Name: "db"},
					Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{}},
					Status:     policyv1.PodDisruptionBudgetStatus{ExpectedPods: 1, DesiredHealthy: 1},
				}, metav1.CreateOptions{})
			s.must(err)
		},
	} {
		t.Run(want, func(t *testing.T) {
			inWorld(t, []string{"data", "log"}, func(w *world) {
				step := w.plan(func(r *Request) {
					o := w.read()
					s := situation{w, r, &o.pvs[0], &o.pvs[1], &o.claims[0], &o.pods[0]}
					s.otherPV.Spec.NodeAffinity = pvinfo.Affinity("node1")
					change(s)
					w.server.Put(s.pv, s.otherPV, s.claim, s.pod)
					w.calm = true
				}, "data")[0]
				if step.Class == sharedClass && w.withoutShare == "" {
					w.t.Error("a shared class was chosen unasked")
				}
				got := step.Reason
				if step.State == Planned {
					got = map[bool]string{true: "live", false: "stopped"}[step.Live] + " on " + step.Node
				}
				if !strings.Contains(got, want) {
					w.t.Errorf("got %q", got)
				}
			})
		})
	}
}

func TestTheClaimsOfAReplicaAtRestGoToOneNode(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}
		for _, name := range []string{"data", "log"} {
			set.Spec.VolumeClaimTemplates = append(set.Spec.VolumeClaimTemplates,
				corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}})
			w.addClaim(name + "-web-0")
			w.addClaim(name + "-web-1")
		}
		w.server.Put(set)
		w.settle()
		steps := w.plan(func(*Request) {}, "data-web-0", "data-web-1", "log-web-0", "log-web-1")
		if len(steps) != 2 || steps[0].Volumes[1].Claim.Name != "log-web-0" || steps[0].Node == steps[1].Node {
			w.t.Errorf("got %d steps, of which the first is %+v", len(steps), steps[0])
		}
	})
}

func TestAClaimThatIsUsedOnTwoNodesNeedsASharedClass(t *testing.T) {
	inWorld(t, []string{"data"}, func(w *world) {
		o := w.read()
		situation{pv: &o.pvs[0], claim: &o.claims[0]}.access(corev1.ReadWriteMany)
		second := o.pods[0].DeepCopy()
		second.Name, second.UID, second.Spec.NodeName = "db-1", "second", "node2"
		w.server.Put(&o.pvs[0], &o.claims[0], second)
		r := w.request(nil, "data")
		r.Class = "ours"
		wantError(w.t, w.run(r), "is used on nodes node1 and node2")
		r.Class = sharedClass
		w.must(w.run(r))
		w.wantRunningOn(volume.DriverName)
		if pv := find(w.read().pvs, "", "pvc-data"); w.evictions != 2 || pvinfo.Pinned(pv) || !manyNodes(pv) {
			w.t.Errorf("there were %d evictions, and the claim has %v", w.evictions, pv)
		}
	})
}

func TestLongNamesStayValidAndDistinct(t *testing.T) {
	long := strings.Repeat("a.", 126)
	one, two := shorten(long+"1", "-old"), shorten(long+"2", "-old")
	if problems := validation.IsDNS1123Subdomain(one); len(problems) > 0 || one == two {
		t.Errorf("got %q and %q: %v", one, two, problems)
	}
}
