package peers

import (
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/transfer"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

const podsPath = "/api/v1/namespaces/ours/pods"

func driver(name string, created int64, change func(*corev1.Pod)) corev1.Pod {
	pod := corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, CreationTimestamp: metav1.Unix(created, 0),
			OwnerReferences: []metav1.OwnerReference{{Kind: "DaemonSet", Name: daemonSet, Controller: new(true)}},
		},
		Spec: corev1.PodSpec{NodeName: "a", Containers: []corev1.Container{{
			Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 1}, {Name: transferPort, ContainerPort: 2}},
		}}},
		Status: corev1.PodStatus{PodIP: "::1"},
	}
	if change != nil {
		change(&pod)
	}
	return pod
}

func directory(t *testing.T, fieldSelector string, pods ...corev1.Pod) Directory {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+podsPath, func(w http.ResponseWriter, r *http.Request) {
		if query := r.URL.Query(); query.Get("labelSelector") != v1alpha1.NodePluginSelector ||
			query.Get("fieldSelector") != fieldSelector {
			t.Errorf("it asked for %s", query)
		}
		kubetest.Object(&corev1.PodList{Items: pods})(w, r)
	})
	published := &v1alpha1.LocalPathNode{Status: v1alpha1.LocalPathNodeStatus{Pod: "new", TransferKey: "new"}}
	mux.Handle("GET /apis/localpath.csi/v1alpha1/localpathnodes/a", kubetest.Object(published))
	return Directory{Client: kubetest.Client(t, mux), Namespace: "ours"}
}

func TestOnlyTheNewestPluginCounts(t *testing.T) {
	others := []corev1.Pod{
		driver("bare", 9, func(p *corev1.Pod) { p.OwnerReferences = nil }),
		driver("another set's", 9, func(p *corev1.Pod) { p.OwnerReferences[0].Name = "other" }),
		driver("a job's", 9, func(p *corev1.Pod) { p.OwnerReferences[0].Kind = "Job" }),
		driver("evicted", 9, func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed }),
	}
	peer, err := directory(t, "spec.nodeName=a", append(others, driver("new", 2, nil), driver("old", 1, nil))...).
		Find(t.Context(), "a")
	if err != nil || peer != (transfer.Peer{Address: "[::1]:2", Fingerprint: "new"}) {
		t.Errorf("got %+v, %v", peer, err)
	}
	for want, pods := range map[string][]corev1.Pod{
		"no driver pod":     others,
		"has not published": {driver("new", 1, nil), driver("newer", 2, nil)},
		"has no port":       {driver("new", 1, func(p *corev1.Pod) { p.Spec.Containers = nil })},
	} {
		if _, err := directory(t, "spec.nodeName=a", pods...).Find(t.Context(), "a"); err == nil ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for _, name := range []string{"", "a,spec.nodeName!=b", "a_b"} {
		if _, err := directory(t, "nothing", driver("key", 1, nil)).Find(t.Context(), name); err == nil {
			t.Errorf("found a node named %q", name)
		}
	}
}

func TestLongNodeName(t *testing.T) {
	long := strings.Repeat("n", 100)
	d := directory(t, "", driver("key", 1, nil), driver("key", 1, func(p *corev1.Pod) { p.Spec.NodeName = long }))
	if name, err := d.NodeName(t.Context(), volume.TopologyValue(long)); name != long || err != nil {
		t.Errorf("got %q, %v", name, err)
	}
}
