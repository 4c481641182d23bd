package provision

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

// world is one node with one disk of 100 bytes, and the claims that were sent to it. A size of 0 is a soft claim.
type world struct {
	*Gate
	claims   corev1.PersistentVolumeClaimList
	pods     corev1.PodList
	podLists atomic.Int32

	pv           corev1.PersistentVolume // named media
	shareProblem error

	mu   sync.Mutex
	made map[string]int64
	old  []engine.Volume
}

func (w *world) List() []engine.Volume { return w.old }

func (w *world) Fit(needs []engine.PendingVolume) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	var total int64
	for _, size := range w.made {
		total += size
	}
	for _, need := range needs {
		if _, made := w.made[need.Name]; !made {
			total += need.Size
		}
	}
	return total <= 100
}

// pod adds a pod with the claims NAME0, NAME1 and so on.
func (w *world) pod(name string, sizes ...int64) *world {
	var pod corev1.Pod
	for i, size := range sizes {
		claim := corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: fmt.Sprint(name, i), UID: types.UID(fmt.Sprint(name, i)),
			Annotations: map[string]string{pvinfo.SelectedNode: "here"},
		}}
		claim.Spec.StorageClassName = new(map[bool]string{true: "hard", false: "soft"}[size > 0])
		claim.Spec.Resources.Requests = corev1.ResourceList{"storage": *resource.NewQuantity(size, resource.BinarySI)}
		w.claims.Items = append(w.claims.Items, claim)
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
		}})
	}
	w.pods.Items = append(w.pods.Items, pod)
	return w
}

func (w *world) start(t *testing.T) *world {
	lists := map[string]runtime.Object{
		"persistentvolumeclaims": &w.claims, "pods": &w.pods, "nodes": &corev1.NodeList{},
		"storageclasses": &storagev1.StorageClassList{Items: []storagev1.StorageClass{{
			ObjectMeta: metav1.ObjectMeta{Name: "hard"}, Provisioner: volume.DriverName,
			Parameters: map[string]string{"sizeLimit": "hard"},
		}, {ObjectMeta: metav1.ObjectMeta{Name: "nfs"}, Provisioner: volume.DriverName}}},
		"media": &w.pv,
	}
	for i, claim := range w.claims.Items {
		lists[claim.Name] = &w.claims.Items[i]
	}
	client := kubetest.Client(t, http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		kind := r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:]
		switch query := r.URL.Query(); {
		case lists[kind] == nil || query.Get("sendInitialEvents") != "":
			out.WriteHeader(http.StatusBadRequest)
		case query.Get("watch") != "":
			<-r.Context().Done()
		default:
			if kind == "pods" {
				w.podLists.Add(1)
			}
			kubetest.Object(lists[kind])(out, r)
		}
	}))
	w.Gate, w.made = NewGate(client, w, w, "here"), map[string]int64{}
	go w.Run(t.Context())
	cache.WaitForCacheSync(t.Context().Done(), w.pending.HasSynced, w.classes.HasSynced)
	return w
}

func (w *world) create(ctx context.Context, claim string) codes.Code {
	request := &csi.CreateVolumeRequest{Name: "pvc-" + claim, Parameters: map[string]string{
		"csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pvc/name": claim,
	}}
	_, err := w.CheckCreate(ctx, request, nil, func(context.Context, any) (any, error) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.made[request.GetName()] = w.pending.Get("shop", claim).Spec.Resources.Requests.Storage().Value()
		return nil, nil
	})
	return status.Code(err)
}

func (w *world) want(t *testing.T, code codes.Code, claims ...string) {
	t.Helper()
	for _, claim := range claims {
		if got := w.create(t.Context(), claim); got != code {
			t.Errorf("claim %s: got %v, want %v", claim, got, code)
		}
	}
}

func TestAPodGetsAllItsVolumesOrNone(t *testing.T) {
	w := new(world).pod("large", 0, 60, 60).pod("small", 0, 30, 30).pod("lone", 30).pod("soft", 0).start(t)
	w.want(t, codes.ResourceExhausted, "large0", "large1", "large2")
	w.want(t, codes.OK, "small1", "soft0", "lone0", "small0", "small2")
}

func TestAPodThatHasBegunKeepsItsRoom(t *testing.T) {
	w := new(world).pod("first", 10, 70).pod("lone", 50).start(t)
	w.want(t, codes.OK, "first0")
	w.want(t, codes.ResourceExhausted, "lone0")
	w.want(t, codes.OK, "first1")
}

func TestRacingPodsAreNeverHalfServed(t *testing.T) {
	w := new(world)
	for i := range 10 {
		w.pod(fmt.Sprint("p", i, "-"), 20, 20)
	}
	w.start(t)
	var calls sync.WaitGroup
	for _, claim := range w.claims.Items {
		calls.Go(func() { w.create(t.Context(), claim.Name) })
	}
	calls.Wait()
	for name := range w.made {
		if pod := name[:len(name)-1]; w.made[pod+"0"]+w.made[pod+"1"] != 40 {
			t.Errorf("%s is its pod's only volume", name)
		}
	}
	if len(w.made) != 4 {
		t.Errorf("got %v, want the volumes of two pods", w.made)
	}
}

func TestWithRoomForAllTheAPIServerIsNotAsked(t *testing.T) {
	w := new(world).pod("a", 0, 20, 20).pod("b", 50).start(t)
	w.want(t, codes.OK, "a0", "b0", "a1", "a2")
	if lists := w.podLists.Load(); lists != 0 {
		t.Errorf("pods were listed %d times", lists)
	}
}

func TestAClaimIsNotSentAwayFromItsOldData(t *testing.T) {
	w := new(world).pod("db", 60, 60).start(t)
	w.old = []engine.Volume{
		{Volume: &volume.Volume{Name: "pvc-old", Claim: volume.Claim{Namespace: "shop", Name: "db1"}}},
	}
	w.want(t, codes.OK, "db0")
}

func TestADroppedSourceIsRefused(t *testing.T) {
	w := new(world).pod("copy", 0, 0, 0)
	applied := func(spec string) string { return `{"spec": {` + spec + `}}` }
	for i, spec := range []string{
		`"dataSourceRef": {"name": "db", "namespace": "production"}`,
		`"dataSourceRef": null`,
		`"dataSource": {"name": "db"}`, // as a restore by Velero leaves it
	} {
		w.claims.Items[i].Annotations[corev1.LastAppliedConfigAnnotation] = applied(spec)
	}
	w.start(t).want(t, codes.InvalidArgument, "copy0")
	w.want(t, codes.OK, "copy1", "copy2")
	if len(w.made) != 2 {
		t.Errorf("got the volumes %v", w.made)
	}
}
