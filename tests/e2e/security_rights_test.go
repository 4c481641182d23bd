//go:build e2e

package e2e

import (
	"strings"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// These hold the warnings of docs/security.md. When one fails because a gap has been closed, remove its line there.

func TestWhatTheNodesTokenStillAllows(t *testing.T) {
	s := parallel(t)
	wantRights(t, s, harness.DaemonSetName, "list persistentvolumes", "list persistentvolumeclaims", "list pods",
		"get nodes", "create events")

	begins := strings.Repeat("n", 63)
	capacity := apiObject{s: s, resource: capacityResource, namespace: harness.DriverNamespace}
	s.Must(capacity.create(pluginOf(s, begins+"a"), capacityText(volume.TopologyValue(begins+"b")))())
}

func TestWhatTheControllersTokenAllows(t *testing.T) {
	wantRights(t, parallel(t), harness.ControllerName, "create persistentvolumes", "delete pods",
		"create pods/eviction")
}

// wantRights checks that an account of the driver has rights, each given as "VERB RESOURCE", in every namespace.
func wantRights(t *testing.T, s *harness.Scenario, account string, rights ...string) {
	t.Helper()
	for _, right := range rights {
		verb, resource, _ := strings.Cut(right, " ")
		resource, subresource, _ := strings.Cut(resource, "/")
		review, err := s.Client.AuthorizationV1().SubjectAccessReviews().Create(s.Ctx,
			&authorizationv1.SubjectAccessReview{
				Spec: authorizationv1.SubjectAccessReviewSpec{
					User: "system:serviceaccount:" + harness.DriverNamespace + ":" + account,
					ResourceAttributes: &authorizationv1.ResourceAttributes{
						Verb: verb, Resource: resource, Subresource: subresource,
					},
				},
			}, metav1.CreateOptions{})
		s.Must(err)
		equal(t, "the right to "+right, review.Status.Allowed, true)
	}
}
