// Package kubetest gives unit tests a client whose API server is a handler of their own, on loopback.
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
	server := httptest.NewServer(api)
	t.Cleanup(server.Close)
	client, err := kube.New(rest.Config{
		Host: server.URL, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

// Object answers with an object as it is at the time of each request.
func Object(object runtime.Object) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", runtime.ContentTypeJSON)
		_ = json.NewEncoder(w).Encode(object) // the client reports a broken answer
	}
}
