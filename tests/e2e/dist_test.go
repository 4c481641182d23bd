//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

func TestReleaseFilesWorkOutsideTheCheckout(t *testing.T) {
	s := parallel(t)
	s.NeedLab("it uses the lab's Helm")
	dist := filepath.Join(t.TempDir(), "a release")
	run := func(dir string, command ...string) string {
		t.Helper()
		cmd := s.Command(s.Ctx, command[0], command[1:]...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v: %s", command, err, out)
		}
		return strings.TrimSpace(string(out))
	}
	// With what it compiles in Go's cache, the release only links.
	_, err := s.PluginPath()
	s.Must(err)
	platform := runtime.GOOS + "_" + runtime.GOARCH
	if out, err := exec.Command("make", "-C", s.Path("."), "dist", "DIST="+dist, "PLATFORMS="+platform).
		CombinedOutput(); err != nil {
		t.Fatalf("make dist: %v: %s", err, out)
	}

	node := s.SharedNodes(1)[0]
	_, version, _ := strings.Cut(node.DriverPod().Spec.Containers[0].Image, ":")
	archive, chart := "kubectl-localpath_"+platform+".tar.gz", "localpath-csi-"+strings.TrimPrefix(version, "v")+".tgz"
	checked := run(dist, "sha256sum", "--check", "SHA256SUMS")
	for _, file := range []string{archive, chart, "install.yaml", "install-snapshots.yaml", "localpath.yaml"} {
		contains(t, "the checksums", checked, file+": OK")
	}
	sum, _, _ := strings.Cut(run(dist, "sha256sum", archive), " ")
	contains(t, "the krew manifest", run(dist, "cat", "localpath.yaml"),
		version+"/"+archive+"\n      sha256: \""+sum+`"`)
	equal(t, "what the packaged chart installs",
		s.Helm("template", "localpath-csi", filepath.Join(dist, chart)), s.Helm("template", "localpath-csi",
			s.Path("deploy/chart")))

	run(dist, "tar", "-xzf", archive)
	contains(t, "the plugin's version", run(dist, "./kubectl-localpath", "--version"), version)
	volume := fill(s, "data", node)
	s.Eventually("the plugin to list the volume", func() error {
		if listed := run(dist, "./kubectl-localpath", "volumes", "--namespace", s.Namespace, "--node",
			node.Name); !strings.Contains(listed, volume.Path) {
			return fmt.Errorf("it lists %q", listed)
		}
		return nil
	})
}
