//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestUpgradeFromTheLastReleaseDuringAMove(t *testing.T) {
	release := os.Getenv("E2E_RELEASE")
	if release == "" {
		t.Skip("it builds and installs the last release: run 'make upgrade-test'")
	}
	s := alone(t)
	s.NeedLab("it changes the driver on every node")
	upgrade := sync.OnceFunc(func() {
		s.Must(s.Apply(s.Manifest()))
		s.WaitRollout()
	})
	s.Cleanup(upgrade)
	uninstall := s.Command(s.Ctx, "kubectl", "delete", "--filename=-")
	uninstall.Stdin = strings.NewReader(s.Manifest())
	s.Must(uninstall.Run())

	// On new nodes, all that is on the disks is the release's own work.
	from, to := s.NewNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})
	from.Boot()
	to.Boot()
	s.Must(s.LoadImages(filepath.Join(release, "bin/image.tar")))
	manifest, err := os.ReadFile(filepath.Join(release, "deploy/install.yaml"))
	s.Must(err)
	s.Must(s.Apply(withSidecarsOf(s.Manifest(), string(manifest))))
	for object := range strings.SplitSeq(s.Manifest(), "\n---\n") {
		if strings.Contains(object, "\nkind: ResourceQuota\n") { // the lab has GKE's rule for priority classes
			s.Must(s.Apply(object))
		}
	}
	from.WaitDriver()
	to.WaitDriver()
	oldImage := from.DriverPod().Spec.Containers[0].Image

	m := newFaultyMoves(t, s, from, to)
	m.startRecorder(from)
	sum := s.Exec("db-0", "head -c 67108864 /dev/urandom >/data/ballast; md5sum /data/ballast")
	claim := s.Claim("data").UID
	soft := fill(s, "soft", from)
	hard := fill(s, "hard", to, harness.Class(harness.SizedClass), harness.Size("16Mi"))

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	var said bytes.Buffer
	command := s.Command(ctx, filepath.Join(release, "bin/kubectl-localpath"),
		"move", "data", "--to", to.Name, "--rate=64Ki", "--yes", "--namespace", s.Namespace, "--node-timeout=1m")
	command.Stdout, command.Stderr = &said, &said
	s.Must(command.Start())
	name := asAdmin(t, s).awaitMove("the copy to begin", func(m moveStep) bool { return m.CopiedBytes > 0 }).Move

	upgrade()
	equal(t, "the driver is still the old one", from.DriverPod().Spec.Containers[0].Image == oldImage, false)
	status, err := m.moves.Status(s.Ctx, name)
	s.Must(err)
	equal(t, "the phase after the upgrade", status.Phase, movestore.Copying)
	s.Must(m.moves.SetRate(s.Ctx, name, 0))
	err = command.Wait()
	t.Log(&said)
	s.Must(err)

	m.checkOnlyOn(to)
	equal(t, "the ballast", s.Exec("db-0", "md5sum /data/ballast"), sum)
	equal(t, "the claim's UID", s.Claim("data").UID, claim)
	policy := s.WaitBound("data").Spec.PersistentVolumeReclaimPolicy
	equal(t, "the reclaim policy", policy, corev1.PersistentVolumeReclaimDelete)
	for name, volume := range map[string]harness.Volume{"soft": soft, "hard": hard} {
		s.DeletePod(name)
		s.RunPod(name, harness.Mount(name), harness.On(volume.Node))
		waitFilled(t, s, name)
		erase(s, name, volume)
	}
}

// withSidecarsOf gives an earlier manifest today's sidecars, which are the only ones that the lab has.
func withSidecarsOf(today, earlier string) string {
	for _, image := range regexp.MustCompile(`(/sig-storage/[a-z-]+:)\S+`).FindAllStringSubmatch(today, -1) {
		earlier = regexp.MustCompile(image[1]+`\S+`).ReplaceAllLiteralString(earlier, image[0])
	}
	return earlier
}
