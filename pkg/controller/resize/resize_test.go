package resize

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/peers"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

const id volume.ID = "0123456789abcdef-01234567-pv"

func newPV(node string, backend volume.Backend) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{}
	pv.Spec.Capacity = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("2Gi")}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeHandle: string(id), VolumeAttributes: map[string]string{
			"backend": string(backend),
		},
	}
	pv.Spec.NodeAffinity = pvinfo.Affinity(node)
	return pv
}

func pluginOn(t *testing.T, node string, handler http.Handler) corev1.Pod {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	address := netip.MustParseAddrPort(server.Listener.Addr().String())
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			OwnerReferences: []metav1.OwnerReference{
				{Kind: "DaemonSet", Name: "localpath-csi-node", Controller: new(true)},
			},
		},
		Spec: corev1.PodSpec{
			NodeName: node, Containers: []corev1.Container{
				{Ports: []corev1.ContainerPort{{Name: peers.HTTPPort, ContainerPort: int32(address.Port())}}},
			},
		},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: address.Addr().String()},
	}
}

func answering(err error) http.Handler {
	var h noderpc.Handlers
	noderpc.ReserveGrowth.Handle(&h, func(_ context.Context, asked nodeapi.Growth) (noderpc.None, error) {
		if asked != (nodeapi.Growth{ID: id, Size: 42}) {
			return noderpc.None{}, errors.New("the question was garbled")
		}
		return noderpc.None{}, err
	})
	return h.NewServer()
}

func TestCheck(t *testing.T) {
	for name, c := range map[string]struct {
		driver  http.Handler // nil for none
		backend volume.Backend
		want    error
		words   string
	}{
		"room": {answering(nil), volume.Image, nil, ""},
		"no room": {
			answering(volume.ErrNoSpace.Errorf("only 1Gi")), volume.Quota, volume.ErrOutOfRange, "only 1Gi",
		},
		"cannot grow": {
			answering(volume.ErrRefused.Errorf("not ext4")), volume.Image, volume.ErrOutOfRange, "not ext4",
		},
		"disk offline": {
			answering(volume.ErrOffline.Errorf("mount it")), volume.Image, volume.ErrOffline, "mount it",
		},
		"volume gone": {
			answering(volume.ErrNotFound.Errorf("replaced")), volume.Image, volume.ErrNotFound, "replaced",
		},
		"fault on the node":    {answering(errors.New("I/O error")), volume.Image, volume.ErrOffline, "I/O error"},
		"another server":       {http.NotFoundHandler(), volume.Image, volume.ErrOffline, "404"},
		"another's JSON":       {kubetest.Object(&corev1.Pod{}), volume.Image, volume.ErrOffline, "growth waits"},
		"no driver":            {nil, volume.Image, volume.ErrOffline, "no driver pod"},
		"soft, with no driver": {nil, volume.Dir, nil, ""},
		"backend not stated":   {answering(volume.ErrNoSpace.Errorf("only 1Gi")), "", volume.ErrOutOfRange, "only 1Gi"},
	} {
		t.Run(name, func(t *testing.T) {
			node := strings.Repeat("n", 200)
			pods := &corev1.PodList{Items: []corev1.Pod{pluginOn(t, node+"2", answering(errors.New("the wrong node")))}}
			if c.driver != nil {
				pods.Items = append(pods.Items, pluginOn(t, node, c.driver))
			}
			api := http.NewServeMux()
			api.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(newPV(node, c.backend)))
			api.HandleFunc("GET /api/v1/namespaces/system/pods", func(w http.ResponseWriter, r *http.Request) {
				selector := fields.ParseSelectorOrDie(r.URL.Query().Get("fieldSelector"))
				kubetest.Object(&corev1.PodList{Items: slices.DeleteFunc(slices.Clone(pods.Items),
					func(pod corev1.Pod) bool {
						return !selector.Matches(fields.Set{"spec.nodeName": pod.Spec.NodeName})
					})})(w, r)
			})
			err := Checker{kubetest.Client(t, api), "system"}.Check(t.Context(), id, 42)
			if !errors.Is(err, c.want) || (err != nil && !strings.Contains(err.Error(), c.words)) {
				t.Errorf("got %v, want %v with %q", err, c.want, c.words)
			}
		})
	}
}

func TestCheckFindsAPVOfAnotherName(t *testing.T) {
	api := http.NewServeMux()
	api.Handle("GET /api/v1/persistentvolumes", kubetest.Object(&corev1.PersistentVolumeList{
		Items: []corev1.PersistentVolume{{}, *newPV("node1", volume.Dir)},
	}))
	checker := Checker{kubetest.Client(t, api), "system"}
	for asked, want := range map[volume.ID]error{id: nil, id + "2": volume.ErrNotFound, "short": volume.ErrNotFound} {
		if err := checker.Check(t.Context(), asked, 42); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", asked, err, want)
		}
	}
}

func TestHastenAnnotatesOnlyThePodsOfOurWaitingClaim(t *testing.T) {
	pod := func(name, mark string, source corev1.VolumeSource) corev1.Pod {
		return corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{v1alpha1.GrowingAnnotation: mark}},
			Spec:       corev1.PodSpec{Volumes: []corev1.Volume{{Name: "data", VolumeSource: source}}},
		}
	}
	claimed := func(name string) corev1.VolumeSource {
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
	}
	pv, patched := newPV("node1", volume.Dir), []string{}
	api := http.NewServeMux()
	api.Handle("GET /api/v1/persistentvolumes/pv", kubetest.Object(pv))
	api.Handle("GET /api/v1/namespaces/shop/pods", kubetest.Object(&corev1.PodList{Items: []corev1.Pod{
		pod("user", "db-data=1Gi", claimed("db-data")), pod("woken", "db-data=2Gi", claimed("db-data")),
		pod("other", "", claimed("logs")),
		pod("db", "", corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}),
	}}))
	api.HandleFunc("PATCH /api/v1/namespaces/shop/pods/{name}/status", func(_ http.ResponseWriter, r *http.Request) {
		if patch, _ := io.ReadAll(r.Body); string(patch) !=
			`{"metadata":{"annotations":{"localpath.csi/growing":"db-data=2Gi"}}}` {
			t.Errorf("got the patch %s", patch)
		}
		patched = append(patched, r.PathValue("name"))
	})
	client := kubetest.Client(t, api)
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "shop", Name: "db-data",
		}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "pv"},
	}
	check := func(want ...string) {
		t.Helper()
		if err := wakeKubelet(t.Context(), client, claim); err != nil || !slices.Equal(patched, want) {
			t.Fatalf("patched %v (error: %v), want %v", patched, err, want)
		}
	}
	check()
	claim.Status.Conditions = []corev1.PersistentVolumeClaimCondition{
		{Type: corev1.PersistentVolumeClaimFileSystemResizePending, Status: corev1.ConditionTrue},
	}
	pv.Spec.CSI.Driver = "another.csi"
	check()
	pv.Spec.CSI.Driver = volume.DriverName
	check("user", "db")
}
