package recovery

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func forgetting(
	t *testing.T, c inventory.Cluster, node string, contents ...snapshotv1.VolumeSnapshotContent,
) (*ForgetPlan, error) {
	w, err := readCluster(t.Context(), c)
	testenv.Must(t, err)
	return w.planForget(node, contents)
}

func TestForgetRefusesWhileTheDataCanBeHad(t *testing.T) {
	for want, set := range map[string]func(*site, *nodeapi.Volume){
		"move --from c":      func(s *site, _ *nodeapi.Volume) { s.node("c", corev1.ConditionTrue) },
		"its driver answers": func(s *site, v *nodeapi.Volume) { s.node("c", corev1.ConditionFalse); s.put("c", v) },
		"recover` first":     func(s *site, v *nodeapi.Volume) { s.put("a", v) },
		"it is in move-": func(s *site, v *nodeapi.Volume) {
			s.moving = append(s.moving, newSite(t).released(v, "c"))
		},
	} {
		s, v := newSite(t), newVolume("pv", "data")
		s.bound(v, "c")
		set(s, v)
		c, _ := s.cluster()
		if _, err := forgetting(t, c, "c"); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// stranding has a dead node c, among things that are not its own.
func stranding(t *testing.T) (*site, *nodeapi.Volume) {
	s, v := newSite(t), newVolume("bound", "data")
	s.node("c", corev1.ConditionUnknown)
	s.bound(v, "c")
	s.pod("on-it", "data", "c", corev1.PodRunning)
	s.pod("unplaced", "data", "", corev1.PodPending)
	s.pod("bare", "data", "", corev1.PodPending).OwnerReferences = nil
	s.released(newVolume("released", "remade"), "c")
	s.bound(s.put("a", newVolume("well", "remade")), "a")
	s.pod("well", "remade", "a", corev1.PodRunning)
	s.bound(newVolume("far", "far"), "another-dead")
	return s, v
}

func TestForgetListsOnlyWhatIsTheNodes(t *testing.T) {
	s, v := stranding(t)
	contents := make([]snapshotv1.VolumeSnapshotContent, 4)
	for i, owner := range []string{"c", "", "a", ""} {
		contents[i].Name, contents[i].Labels = fmt.Sprint(i), map[string]string{volume.TopologyKey: owner}
		contents[i].Spec.Source.VolumeHandle = new(string(v.ID))
	}
	contents[3].Spec.Source.VolumeHandle = new(string(newVolume("other", "other").ID))
	c, _ := s.cluster()
	f, err := forgetting(t, c, "c", contents...)
	testenv.Must(t, err)
	got := []string{fmt.Sprint(f.Pods)}
	for _, v := range f.Volumes {
		got = append(got, fmt.Sprint(v.Name, ":", v.DeletesClaim))
	}
	for _, snapshot := range f.Snapshots {
		got = append(got, snapshot.Content)
	}
	if want := "[shop/on-it shop/unplaced] bound:true released:false 0 1"; strings.Join(got, " ") != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestForgetCanStopAtAnyWriteAndLetsNothingBeErased(t *testing.T) {
	for limit, finished := 0, false; !finished; limit++ {
		s, _ := stranding(t)
		c, client := s.cluster()
		writes, core, all := limit, client.CoreV1(), metav1.ListOptions{}
		client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			if action.GetVerb() == "get" || action.GetVerb() == "list" {
				return false, nil, nil
			}
			writes--
			return writes < 0, nil, errors.New("interrupted")
		})
		apply := func() error {
			f, err := forgetting(t, c, "c")
			testenv.Must(t, err)
			return f.Apply(t.Context())
		}
		finished = apply() == nil
		_, claimGone := core.PersistentVolumeClaims("shop").Get(t.Context(), "data", metav1.GetOptions{})
		pv, pvGone := core.PersistentVolumes().Get(t.Context(), "bound", metav1.GetOptions{})
		if claimGone != nil && pvGone == nil &&
			pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
			t.Fatalf("after %d writes the claim is gone, and its PV is to be erased", limit)
		}
		writes = 1000
		testenv.Must(t, apply())
		pvs, _ := core.PersistentVolumes().List(t.Context(), all)
		claims, _ := core.PersistentVolumeClaims("shop").List(t.Context(), all)
		pods, _ := core.Pods("shop").List(t.Context(), all)
		var left []string
		for i := range min(len(pvs.Items), len(claims.Items), len(pods.Items)) {
			left = append(left, pvs.Items[i].Name, claims.Items[i].Name, pods.Items[i].Name)
		}
		if got := fmt.Sprint(len(pvs.Items), len(claims.Items), len(pods.Items),
			left); got != "2 2 2 [far far bare well remade well]" {
			t.Fatalf("stopped after %d writes and run again, it left %s", limit, got)
		}
	}
}
