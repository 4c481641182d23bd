//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

var dryRunCreate = metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}

func TestSystemPrioritiesAreAdmittedUnderGKEsLimit(t *testing.T) {
	s := parallel(t)
	for _, class := range []string{"system-node-critical", "system-cluster-critical"} {
		pod := harness.NewPod("critical", func(pod *corev1.Pod) { pod.Spec.PriorityClassName = class })
		_, err := s.Client.CoreV1().Pods(s.Namespace).Create(s.Ctx, pod, dryRunCreate)
		if err == nil {
			t.Skip("needs an API server that limits the system priority classes")
		}
		contains(t, "the refusal in another namespace", err.Error(), "insufficient quota to match these scopes")
		_, err = s.Client.CoreV1().Pods(harness.DriverNamespace).Create(s.Ctx, pod, dryRunCreate)
		s.Must(err)
	}
}

// OpenShift admits a pod under an SCC that its service account may use, which it asks of RBAC as this test does.
func TestEachAccountMayUseItsOwnSCC(t *testing.T) {
	s := parallel(t)
	for use, want := range map[[2]string]bool{
		{harness.DaemonSetName, "privileged"}:  true,
		{harness.ControllerName, "nonroot-v2"}: true,
		{harness.ControllerName, "privileged"}: false,
	} {
		review, err := s.Client.AuthorizationV1().SubjectAccessReviews().Create(s.Ctx,
			&authorizationv1.SubjectAccessReview{
				Spec: authorizationv1.SubjectAccessReviewSpec{
					User: "system:serviceaccount:" + harness.DriverNamespace + ":" + use[0],
					ResourceAttributes: &authorizationv1.ResourceAttributes{
						Verb: "use", Group: "security.openshift.io", Resource: "securitycontextconstraints",
						Name: use[1], Namespace: harness.DriverNamespace,
					},
				},
			}, metav1.CreateOptions{})
		s.Must(err)
		equal(t, fmt.Sprint("the right of ", use), review.Status.Allowed, want)
	}

	// Pod Security's level "restricted" asks of a pod what nonroot-v2 does.
	kubectl(s, "label", "--overwrite", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce=restricted")
	controller, err := s.Client.AppsV1().Deployments(harness.DriverNamespace).Get(s.Ctx, harness.ControllerName,
		metav1.GetOptions{})
	s.Must(err)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "controller"}, Spec: controller.Spec.Template.Spec}
	pod.Spec.ServiceAccountName, pod.Spec.DeprecatedServiceAccount, pod.Spec.PriorityClassName = "", "", ""
	_, err = s.Client.CoreV1().Pods(s.Namespace).Create(s.Ctx, pod, dryRunCreate)
	s.Must(err)
}

func TestPodWithAnAssignedUserIDWritesToEachKindOfVolume(t *testing.T) {
	s := parallel(t)
	const assigned int64 = 1000680000
	s.CreateClaim("soft")
	s.CreateClaim("hard", sized)
	s.RunPod("app", harness.Mount("soft"), harness.Mount("hard"), func(pod *corev1.Pod) {
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(assigned), FSGroup: new(assigned)}
	})
	owners := s.Exec("app", "touch /soft/file /hard/file; stat -c %u:%g /soft/file /hard/file | uniq")
	equal(t, "the files' owner", owners, fmt.Sprintf("%d:%[1]d", assigned))
}
