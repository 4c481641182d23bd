// Package kubetest gives unit tests a client whose API server is on loopback: a Server, or a handler of their own.
package kubetest

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/localpath-csi/localpath-csi/pkg/kube"
)

// Client speaks JSON to api until the test ends.
func Client(t testing.TB, api http.Handler) *kube.Client {
	t.Helper()
	return client(t, config(t, api))
}

func config(t testing.TB, api http.Handler) *rest.Config {
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	return &rest.Config{
		Host: server.URL, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	}
}

func client(t testing.TB, config *rest.Config) *kube.Client {
	t.Helper()
	made, err := kube.New(*config)
	if err != nil {
		t.Fatal(err)
	}
	return made
}

// Object answers with an object as it is at the time of each request.
func Object(object runtime.Object) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", runtime.ContentTypeJSON)
		_ = json.NewEncoder(w).Encode(object) // the client reports a broken answer
	}
}
