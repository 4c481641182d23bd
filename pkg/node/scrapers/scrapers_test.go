package scrapers

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/kubetest"
)

type apiServer struct {
	requests atomic.Int32
	away     atomic.Bool
}

func (api *apiServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	api.requests.Add(1)
	var review struct{ Spec struct{ Token, User string } }
	_ = json.NewDecoder(r.Body).Decode(&review) // a list has no body
	switch {
	case api.away.Load():
		w.WriteHeader(http.StatusInternalServerError)
	case strings.HasSuffix(r.URL.Path, "/tokenreviews"): // a token is USER@AUDIENCE
		user, audience, _ := strings.Cut(review.Spec.Token, "@")
		fmt.Fprintf(w, `{"status": {"authenticated": true, "user": {"username": %q}, "audiences": [%q]}}`,
			user, audience)
	case strings.HasSuffix(r.URL.Path, "/subjectaccessreviews"):
		fmt.Fprintf(w, `{"status": {"allowed": %v}}`, strings.HasSuffix(review.Spec.User, "prometheus"))
	default:
		prometheus := corev1.PodSpec{ServiceAccountName: "prometheus"}
		_, address, _ := strings.Cut(r.URL.Query().Get("fieldSelector"), "status.podIP=")
		kubetest.Object(&corev1.PodList{Items: map[string][]corev1.Pod{
			"prometheus": {{Spec: prometheus}},
			"tenant":     {{}},
			"reused":     {{Spec: prometheus}, {}},
			"ending":     {{Spec: prometheus, ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: new(metav1.Now())}}},
			"node":       {{Spec: corev1.PodSpec{ServiceAccountName: "prometheus", HostNetwork: true}}},
		}[address]})(w, r)
	}
}

// request is the first of a connection.
func request(t *testing.T, address, token string) *http.Request {
	r := httptest.NewRequestWithContext(ConnContext(t.Context(), nil), http.MethodGet, "/metrics", nil)
	r.RemoteAddr = address + ":1234"
	if token != "" {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	return r
}

func TestWhoIsAllowed(t *testing.T) {
	client := kubetest.Client(t, &apiServer{})
	for caller, want := range map[[2]string]bool{
		{"prometheus", ""}:                     true,
		{"prometheus", "prometheus@api"}:       true,
		{"node", "prometheus@" + Audience}:     true,
		{"node", "prometheus@api"}:             false,
		{"node", ""}:                           false,
		{"tenant", ""}:                         false,
		{"tenant", "someone-else@" + Audience}: false,
		{"reused", ""}:                         false,
		{"ending", ""}:                         false,
		{"unknown", ""}:                        false,
	} {
		if got := NewAuthorizer(client).Allows(request(t, caller[0], caller[1])); got != want {
			t.Errorf("%q: got %v", caller, got)
		}
	}
}

func TestAnswersAreKeptForTheirConnection(t *testing.T) {
	api := &apiServer{}
	a := NewAuthorizer(kubetest.Client(t, api))
	open := request(t, "node", "prometheus@"+Audience)
	for range 10 {
		if !a.Allows(open) || a.Allows(request(t, "tenant", "")) {
			t.Fatal("the answers have changed")
		}
	}
	if got := api.requests.Load(); got != 4 {
		t.Errorf("the API server got %d requests, want two for each caller", got)
	}
	api.away.Store(true)
	if held, ok := open.Context().Value(grantKey{}).(*grant); ok {
		held.at = time.Now().Add(-2 * grantTTL)
	}
	if !a.Allows(open) || a.Allows(request(t, "prometheus", "")) {
		t.Error("with no API server, only the open connection is to be allowed")
	}
	if open.Header.Del("Authorization"); a.Allows(open) {
		t.Error("a proxy's connection has passed its grant to a request with no token")
	}
}
