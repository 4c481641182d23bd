//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestDefaultClassServesAClaimThatNamesNone(t *testing.T) {
	s := alone(t)
	s.NeedLab("it changes the cluster's default class")
	const mark = "storageclass.kubernetes.io/is-default-class"
	kubectl(s, "annotate", "storageclass", harness.ShippedClass, mark+"=true")
	s.Cleanup(func() { kubectl(s, "annotate", "storageclass", harness.ShippedClass, mark+"-") })

	volume := fill(s, "data", s.SharedNodes(1)[0], func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.StorageClassName = nil
	})
	equal(t, "the PV's class", volume.PV.Spec.StorageClassName, harness.ShippedClass)
	equal(t, "the file on the node", volume.ReadFile("file"), "data")
}

func TestQuotaRefusesAClaimOverIt(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	createQuota(s, s.Namespace, map[corev1.ResourceName]string{
		"localpath.storageclass.storage.k8s.io/requests.storage": "1Gi",
	})

	over := harness.NewClaim("over", harness.Size("2Gi"), harness.SelectedNode(node))
	_, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Create(s.Ctx, over, metav1.CreateOptions{})
	contains(t, "the answer to a claim over the quota", fmt.Sprint(err), "exceeded quota")

	s.CreateClaim("within", harness.Size("1Gi"), harness.SelectedNode(node))
	within := s.WaitVolume("within")
	equal(t, "the namespace's directories", node.Traces(harness.DefaultDisk, s.Namespace), within.Path)
	equal(t, "the namespace's PVs", len(s.PVs()), 1)
}

func TestBadClassIsExplainedOnTheClaim(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		option harness.ClassOption
		words  []string
	}{
		"unknown parameter": {
			harness.Parameters(map[string]string{"moed": "0770"}), []string{`"moed"`, " mode,", " nodePath,"},
		},
		"malformed parameter":  {harness.Parameters(map[string]string{"mode": "rwx"}), []string{`"rwx"`, "octal"}},
		"unknown mount option": {mountOptions("nosuch"), []string{`"nosuch"`, "noatime"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := parallel(t)
			node := s.SharedNodes(1)[0]
			claim := s.CreateClaim("data", harness.Class(s.CreateClass(c.option)))
			s.CreatePod("app", harness.Mount("data"), harness.On(node))

			s.WaitEvent("data", "ProvisioningFailed", append(c.words, "InvalidArgument")...)
			equal(t, "the claim's phase", s.Claim("data").Status.Phase, corev1.ClaimPending)
			equal(t, "traces on the disk", node.Traces(harness.DefaultDisk, "pvc-"+string(claim.UID)), "")
		})
	}
}

// createQuota makes a ResourceQuota and waits until it is in force. The result deletes it, as the test's end does.
func createQuota(s *harness.Scenario, namespace string, limits map[corev1.ResourceName]string) (lift func()) {
	quotas := s.Client.CoreV1().ResourceQuotas(namespace)
	quota := &corev1.ResourceQuota{
		ObjectMeta: metav1.ObjectMeta{Name: s.Namespace},
		Spec:       corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{}},
	}
	for name, limit := range limits {
		quota.Spec.Hard[name] = resource.MustParse(limit)
	}
	_, err := quotas.Create(s.Ctx, quota, metav1.CreateOptions{})
	s.Must(err)
	lift = sync.OnceFunc(func() { s.Must(quotas.Delete(s.Ctx, quota.Name, metav1.DeleteOptions{})) })
	s.Cleanup(lift)
	s.Eventually("the quota to be in force", func() error {
		quota, err := quotas.Get(s.Ctx, quota.Name, metav1.GetOptions{})
		if err == nil && len(quota.Status.Used) < len(limits) {
			return errors.New("its use is not counted yet")
		}
		return err
	})
	return lift
}

func kubectl(s *harness.Scenario, args ...string) string {
	out, err := s.Kubectl(args...)
	s.Must(err)
	return out
}
