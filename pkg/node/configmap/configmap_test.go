package configmap

import (
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

func TestAStartKeepsTheLastDisksUnlessTheirConfigMapWasDeletedOnPurpose(t *testing.T) {
	const away, terminating = "away", "terminating"
	stateDir := t.TempDir()
	for i, start := range []struct {
		namespace  string // its UID
		listed     bool
		flag, want string
	}{
		{away, false, "/flag", ""},
		{"first", false, "/flag", "/flag"},
		{away, false, "/flag", "/flag"},
		{"first", true, "/flag", "/listed"},
		{away, false, "/flag", "/listed"},
		{"first", false, "/flag", "/flag"},
		{away, false, "/flag", "/flag"},
		{"first", true, "/flag", "/listed"},
		{terminating, false, "/flag", "/listed"},
		{"second", false, "/flag", "/listed"},
		{"second", false, "/flag", "/listed"},
		{"second", false, "/another-flag", "/another-flag"},
	} {
		namespace, api := &corev1.Namespace{}, http.NewServeMux()
		if namespace.UID = types.UID(start.namespace); start.namespace == terminating {
			namespace.UID, namespace.DeletionTimestamp = "first", new(metav1.Now())
		}
		api.Handle("GET /api/v1/namespaces/system", kubetest.Object(namespace))
		if start.listed {
			data := map[string]string{configKey: `{"nodePathMap": [{"node": "node1", "paths": ["/listed"]}]}`}
			api.Handle("GET /api/v1/namespaces/system/configmaps/config",
				kubetest.Object(&corev1.ConfigMap{Data: data}))
		} else if start.namespace == away {
			api.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(http.StatusServiceUnavailable)
			})
		}
		fallback, err := config.Everywhere([]string{start.flag})
		if err != nil {
			t.Fatal(err)
		}
		source := Source{
			Client: kubetest.Client(t, api), Namespace: "system", Name: "config", Node: "node1", StateDir: stateDir,
			Fallback: fallback,
		}
		if got := strings.Join(source.Load(t.Context()).Paths("node1"), " "); got != start.want {
			t.Fatalf("start %d has the disks %q, want %q", i+1, got, start.want)
		}
	}
}
