//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"strings"
	"sync"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The upgrade's new pods are also the ones that a ResourceQuota must admit.
func TestUpgradeUnderAWritingPodAndAQuota(t *testing.T) {
	s := alone(t)
	s.NeedLab("it changes the driver on every node")
	nodes := s.SharedNodes(2)
	writer := startWriter(s, "writer", nodes[0])
	createQuota(s, harness.DriverNamespace, map[corev1.ResourceName]string{
		"requests.cpu": "1", "requests.memory": "1Gi", "limits.cpu": "16", "limits.memory": "16Gi",
	})

	image := nodes[0].DriverPod().Spec.Containers[0].Image
	for _, node := range nodes {
		node.Run(`ctr -n k8s.io images tag --force "$1" "$1-next"`, image)
	}
	s.Reinstall(strings.ReplaceAll(s.Manifest(), image, image+"-next"))
	s.WaitRollout()
	for _, node := range nodes {
		equal(t, "the image on "+node.Name, node.DriverPod().Spec.Containers[0].Image, image+"-next")
	}

	writer.checkUndisturbed(t)
	erase(s, "writer", writer.volume) // the new driver undoes the old one's work
	fill(s, "after", nodes[0])
}

func TestAnotherKubeletDirectoryIsOneSetting(t *testing.T) {
	s := alone(t)
	const usual, k0s = "/var/lib/kubelet", "/var/lib/k0s/kubelet"
	equal(t, "mentions of "+usual+" in the manifest", strings.Count(s.Manifest(), usual), 1)
	s.Reinstall(strings.Replace(s.Manifest(), usual, k0s, 1))

	node := s.AddNode(harness.NodeConfig{KubeletDir: k0s})
	volume := fill(s, "data", node)
	equal(t, "the file on the node", volume.ReadFile("file"), "data")
	equal(t, "the file under the kubelet's directory",
		node.Run(`cat "$1"/pods/*/volumes/*/"$2"/mount/file`, k0s, volume.PV.Name), "data")
	erase(s, "data", volume)
}

func TestAnotherDiskTakesNewVolumesWhileTheOldOneServesItsOwn(t *testing.T) {
	s := alone(t)
	s.NeedLab("it changes the driver on every node")
	node := s.SharedNodes(1)[0]
	old := fill(s, "old", node)
	s.DeletePod("old")

	s.Reinstall(strings.Replace(s.Manifest(), "--data-dir="+harness.DefaultDisk, "--data-dir=/srv/volumes", 1))
	s.WaitRollout()
	s.CreatePod("old", harness.Mount("old"))
	added := fill(s, "new", node)
	equal(t, "the new volume's disk", path.Dir(added.Path), "/srv/volumes")
	waitFilled(t, s, "old")
	erase(s, "old", old)
	erase(s, "new", added)
}

func TestUninstallingErasesNothing(t *testing.T) {
	s := alone(t)
	s.NeedLab("it removes the driver from every node")
	node := s.SharedNodes(1)[0]
	writer := startWriter(s, "writer", node)

	install := sync.OnceFunc(func() {
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.Cleanup(install)
	kubectl(s, "delete", "--filename", s.Path("deploy/install.yaml"))
	kubectl(s, "label", "nodes", "--all", harness.TopologyKey+"-")
	writer.checkUndisturbed(t)

	install()
	s.RunPod("reader", harness.Mount("writer"))
	equal(t, "the first line, in a new pod", s.Exec("reader", "head -n 1 /writer/lines"), "1")
}

// Other tests have pods on that node, so the drain is a dry run and keeps to the driver's own.
func TestDrainNeedsNoFlagForTheController(t *testing.T) {
	s := parallel(t)
	node := kubectl(s, "get", "pods", "--namespace", harness.DriverNamespace,
		"--selector=app.kubernetes.io/component=controller", "--output=jsonpath={.items[0].spec.nodeName}")
	out := kubectl(s, "drain", node, "--ignore-daemonsets", "--dry-run=server",
		"--pod-selector=app.kubernetes.io/name=localpath-csi")
	contains(t, "the drain", out, "evicting pod "+harness.DriverNamespace+"/"+harness.ControllerName)
}

func TestDriverHasNoRightsBeyondItsJob(t *testing.T) {
	const backups = "localpath-backup"
	s := parallel(t)
	for action, want := range map[authorizationv1.ResourceAttributes]bool{
		{Verb: "create", Resource: "persistentvolumes"}:                                            true,
		{Verb: "get", Resource: "secrets", Namespace: harness.DriverNamespace}:                     false,
		{Verb: "get", Resource: "secrets", Namespace: harness.DriverNamespace, Name: backups}:      true,
		{Verb: "list", Resource: "secrets", Namespace: harness.DriverNamespace, Name: backups}:     false,
		{Verb: "update", Resource: "secrets", Namespace: harness.DriverNamespace, Name: backups}:   false,
		{Verb: "get", Resource: "secrets", Namespace: s.Namespace, Name: backups}:                  false,
		{Verb: "create", Resource: "pods", Namespace: harness.DriverNamespace}:                     false,
		{Verb: "patch", Resource: "nodes"}:                                                         false,
		{Verb: "delete", Resource: "persistentvolumeclaims", Namespace: s.Namespace}:               false,
		{Verb: "create", Group: "storage.k8s.io", Resource: "storageclasses"}:                      false,
		{Verb: "create", Resource: "pods", Subresource: "exec", Namespace: metav1.NamespaceSystem}: false,
	} {
		review, err := s.Client.AuthorizationV1().SubjectAccessReviews().Create(s.Ctx,
			&authorizationv1.SubjectAccessReview{
				Spec: authorizationv1.SubjectAccessReviewSpec{
					User: "system:serviceaccount:" + harness.DriverNamespace + ":" +
						harness.DaemonSetName,
					ResourceAttributes: &action,
				},
			}, metav1.CreateOptions{})
		s.Must(err)
		equal(t, fmt.Sprintf("the right to %s %s", action.Verb, action.Resource), review.Status.Allowed, want)
	}
}
