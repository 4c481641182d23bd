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
