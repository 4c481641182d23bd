package nodeexec

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func driverPod(name, node string, running bool) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: name}}
	pod.Labels, _ = labels.ConvertSelectorToLabelsMap(v1alpha1.NodePluginSelector)
	pod.Spec.NodeName = node
	up := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "sidecar", State: up}, {Name: Container}}
	if running {
		pod.Status.ContainerStatuses[1].State = up
	}
	return pod
}

// newClient sends each exec to a handler, and all else to api.
func newClient(t *testing.T, api http.Handler, exec http.HandlerFunc) *Client {
	mux := http.NewServeMux()
	mux.Handle("/", api)
	mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{pod}/exec", exec)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	config := &rest.Config{Host: server.URL}
	return New(config, kubernetes.NewForConfigOrDie(config))
}

func forbid(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusForbidden)
	fmt.Fprint(w, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Forbidden", "code": 403}`)
}

func TestOfANodesPodsTheOneThatRunsAndStaysIsTaken(t *testing.T) {
	leaving := driverPod("3-leaving", "a", true)
	leaving.DeletionTimestamp = new(metav1.Now())
	api := kubetest.NewServer(t, driverPod("1-down", "a", false), driverPod("2-up", "a", true), leaving,
		driverPod("4-down", "a", false), driverPod("unscheduled", "", false))
	drivers, err := newClient(t, api, forbid).Drivers(t.Context())
	if err != nil || len(drivers) != 1 || drivers["a"].Name != "2-up" {
		t.Errorf("got %v, %v", drivers, err)
	}
}

func TestASecondCallFindsThePodThatHasComeSince(t *testing.T) {
	api := kubetest.NewServer(t, driverPod("old", "a", false))
	asked := make(chan string, 2) // by WebSocket, and then by SPDY
	c := newClient(t, api, func(w http.ResponseWriter, r *http.Request) {
		asked <- r.PathValue("pod") + ": " + strings.Join(r.URL.Query()["command"], " ")
		forbid(w, r)
	})
	err := c.Run(t.Context(), "a", nil, nil, "purge", "id")
	if !errors.Is(err, ErrNoDriver) || !strings.HasPrefix(err.Error(), "node a: ") {
		t.Fatalf("with no driver running: %v", err)
	}
	api.Put(driverPod("new", "a", true))
	if err := c.Run(t.Context(), "a", nil, nil, "purge", "id"); !errors.Is(err, ErrForbidden) {
		t.Fatalf("with no right to exec: %v", err)
	}
	if got := <-asked; got != "new: localpath-csi purge --output=json id" {
		t.Errorf("it ran %q", got)
	}
}

func TestAUserWhoMayNotListPodsIsForbidden(t *testing.T) {
	err := newClient(t, http.HandlerFunc(forbid), forbid).Run(t.Context(), "a", nil, nil, "disks")
	if !errors.Is(err, ErrForbidden) {
		t.Errorf("got %v", err)
	}
}

func TestAnInterruptEndsACallThatWaitsForADeadNode(t *testing.T) {
	ctx, interrupt := context.WithCancelCause(t.Context())
	cause := errors.New("interrupted")
	c := newClient(t, kubetest.NewServer(t, driverPod("pod", "a", true)), func(http.ResponseWriter, *http.Request) {
		interrupt(cause)
		<-t.Context().Done()
	})
	if err := c.Run(ctx, "a", nil, nil, "disks"); !errors.Is(err, cause) {
		t.Errorf("got %v", err)
	}
}

// slowNodes answer with their names, each after its own delay.
type slowNodes map[string]time.Duration

func (s slowNodes) Run(ctx context.Context, node string, _, answer any, _ ...string) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(s[node]):
		_, err := fmt.Sscan(node, answer)
		return err
	}
}

func TestNodesAreAskedAtOnceAndADeadOneCostsOneTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, nodes := time.Now(), slowNodes{"a": 4 * time.Second, "b": time.Hour, "c": time.Second}
		got := fmt.Sprint(Ask[string](t.Context(), nodes, []string{"a", "b", "c"}, 5*time.Second, "disks"))
		if got != "[{a a <nil>} {b  no answer within 5s} {c c <nil>}]" || time.Since(start) != 5*time.Second {
			t.Errorf("got %s after %v", got, time.Since(start))
		}
	})
}

func TestOnlyTheAPIServersFailureToDialIsShortened(t *testing.T) {
	const dial = "dial tcp 127.0.0.1:10250: connection refused"
	far := errors.New(`Internal error occurred: error sending request: Post "/exec/x": ` + dial)
	if got := shortenDialError(far).Error(); got !=
		"the API server cannot reach its kubelet at 127.0.0.1:10250: connection refused" {
		t.Errorf("got %s", got)
	}
	for _, err := range []error{nil, errors.New(dial)} {
		if got := shortenDialError(err); !errors.Is(got, err) {
			t.Errorf("%v became %v", err, got)
		}
	}
}
