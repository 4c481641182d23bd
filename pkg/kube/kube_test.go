package kube_test

import (
	"context"
	"errors"
	"net/http"
	"os/exec"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestTheDaemonLinksNoClientset(t *testing.T) {
	linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../../cmd/localpath-csi").Output()
	if err != nil {
		t.Fatal(err)
	}
	heavy := regexp.MustCompile(`(?m)^k8s.io/client-go/(kubernetes|informers|listers|discovery|gentype)\b.*`)
	if found := heavy.Find(linked); found != nil {
		t.Errorf("localpath-csi links %s, which costs memory on every node: use package kube", found)
	}
}

func TestAFailedReconcileRunsAgain(t *testing.T) {
	client := kubetest.Client(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch query := r.URL.Query(); {
		case query.Get("labelSelector") != "a=b" || query.Get("sendInitialEvents") != "":
			w.WriteHeader(http.StatusBadRequest)
		case query.Get("watch") != "":
			<-r.Context().Done()
		default:
			kubetest.Object(&corev1.PodList{
				Items: []corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "db"}}},
			})(w, r)
		}
	}))
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	var tries atomic.Int32
	client.Pods(kube.AllNamespaces).Run(ctx,
		kube.Reconciler[*corev1.Pod]{Labels: "a=b", Reconcile: func(_ context.Context, pod *corev1.Pod) error {
			if pod.Name != "db" || tries.Add(1) < 3 {
				return errors.New("not yet")
			}
			stop()
			return nil
		}})
	if tries.Load() != 3 {
		t.Errorf("got %d tries, want 3", tries.Load())
	}
}

func TestACacheKeepsSomeObjectsAndTellsItsFollowersOfAll(t *testing.T) {
	pod := func(name string, phase corev1.PodPhase) *corev1.Pod {
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
			Spec:       corev1.PodSpec{NodeName: "node1"}, Status: corev1.PodStatus{Phase: phase},
		}
	}
	server := kubetest.NewServer(t, pod("a", corev1.PodPending), pod("b", corev1.PodRunning))
	var added atomic.Int32
	pending := server.Client.Pods(kube.AllNamespaces).Cache(kube.CacheOptions[*corev1.Pod]{
		Keep:  func(p *corev1.Pod) bool { return p.Status.Phase == corev1.PodPending },
		Trim:  func(p *corev1.Pod) *corev1.Pod { return &corev1.Pod{ObjectMeta: p.ObjectMeta, Status: p.Status} },
		Added: func() { added.Add(1) },
	})
	heard := make(chan string, 8)
	go pending.Run(t.Context(), kube.OnEach(func(p *corev1.Pod) { heard <- p.Name }))
	expect := func(name string, kept int, adds int32) {
		t.Helper()
		select {
		case got := <-heard:
			if got != name || len(pending.List()) != kept || added.Load() != adds {
				t.Fatalf("heard of %s, with %d kept and %d adds", got, len(pending.List()), added.Load())
			}
		case <-time.After(time.Minute):
			t.Fatalf("did not hear of %s", name)
		}
	}
	expect("a", 1, 1)
	expect("b", 1, 1)
	server.Put(pod("c", corev1.PodPending))
	expect("c", 2, 2)
	server.Put(pod("c", corev1.PodPending))
	expect("c", 2, 2)
	if pending.Get("shop", "a").Spec.NodeName != "" || pending.Get("shop", "c").Spec.NodeName != "" {
		t.Error("an object was kept whole")
	}
	server.Put(pod("a", corev1.PodRunning))
	expect("a", 1, 2)
}

// Nodes of two releases must agree on the name, or an upgrade would raise each warning again.
func TestAWarningIsNamedForItsIdentityAndRaisedOnce(t *testing.T) {
	client := kubetest.NewServer(t).Client
	for range 2 {
		if err := client.Raise(t.Context(),
			kube.NewWarning(kube.NodeRef("node1"), "Why", "text", "a", "bc")); err != nil {
			t.Fatal(err)
		}
	}
	events, err := client.Events(metav1.NamespaceDefault).List(t.Context(), metav1.ListOptions{})
	if err != nil || len(events.Items) != 1 || events.Items[0].Name != "localpath.csi.ba7816bf8f01cfea414140de" {
		t.Errorf("got %v and %v", events, err)
	}
}
