package node

import (
	"net/http"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/cluster/kube/kubetest"
	"github.com/localpath-csi/localpath-csi/pkg/config"
)

func TestAStartWithoutTheAPIServerKeepsTheLastDisks(t *testing.T) {
	fallback, err := config.Everywhere([]string{"/flag"})
	if err != nil {
		t.Fatal(err)
	}
	away := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }
	listed := kubetest.Object(&corev1.ConfigMap{Data: map[string]string{configKey: `{"nodePathMap": [{"node": "node1", "paths": ["/listed"]}]}`}})
	stateDir := t.TempDir()
	for i, start := range []struct {
		api  http.HandlerFunc
		want []string
	}{
		{away, nil},
		{http.NotFound, []string{"/flag"}},
		{away, []string{"/flag"}},
		{listed, []string{"/listed"}},
		{away, []string{"/listed"}},
		{http.NotFound, []string{"/flag"}},
		{away, []string{"/flag"}},
	} {
		source := ConfigMap{Client: kubetest.Client(t, start.api), Namespace: "system", Name: "config", StateDir: stateDir, Fallback: fallback}
		if got := source.Load(t.Context()).Paths("node1"); !slices.Equal(got, start.want) {
			t.Fatalf("start %d has the disks %q, want %q", i+1, got, start.want)
		}
	}
}
