//go:build e2e

package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestAdoptADirectoryThatIsItsOwnFilesystem(t *testing.T) {
	s := parallel(t)
	p := ownLocalPath(t, s, "hostPath", "")
	directories := map[string]string{}
	for _, name := range []string{"kept", "moved"} {
		s.CreateClaim(name, harness.Class(p.class), harness.SelectedNode(p.node))
	}
	for _, name := range []string{"kept", "moved"} {
		_, directories[name] = p.wantTheirs(name)
		p.node.NewDisk("ext4", "16M").Mount(directories[name])
		p.node.Run(`echo "$2" >"$1/file"`, directories[name], name)
	}
	plan, _ := p.mustRun("--all")
	p.wantOutcome(plan, "kept", adopt.Done, "")

	s.RunPod("kept", harness.Mount("kept"), harness.On(p.node))
	waitFilled(t, s, "kept")
	s.CreateSnapshot("snapshot", "kept", harness.ShippedSnapshotClass)
	s.CreateClaim("restored", harness.FromSnapshot("snapshot"), harness.SelectedNode(p.node))
	equal(t, "the restored file", s.WaitVolume("restored").ReadFile("file"), "kept")

	_, err := s.Plugin("move", "--namespace", s.Namespace, "moved", "--to", s.SharedNodes(1)[0].Name, "--yes")
	s.Must(err)
	s.RunPod("moved", harness.Mount("moved"))
	waitFilled(t, s, "moved")

	pv := s.Claim("kept").Spec.VolumeName
	s.DeletePod("kept")
	s.DeleteClaim("kept")
	kubectl(s, "wait", "--for=delete", "--timeout=3m", "pv/"+pv)
	equal(t, "the file on the filesystem", p.node.Run(`cat "$1/file"`, directories["kept"]), "kept")
}

func TestPodsEndAfterAnUndo(t *testing.T) {
	s := parallel(t)
	p := ownLocalPath(t, s, "local", "")
	kinds := map[string]string{"local": "local", "host": "hostPath"}
	for name, kind := range kinds {
		s.CreateClaim(name, harness.Class(p.class), func(claim *corev1.PersistentVolumeClaim) {
			claim.Annotations = map[string]string{"volumeType": kind}
		})
		s.CreatePod(name, harness.Mount(name), harness.On(p.node))
	}
	for name := range kinds {
		s.WaitRunning(name)
	}
	p.mustRun("--all")
	for name := range kinds {
		p.waitMount(name, "csi")
	}

	p.mustRun("--all", "--undo")

	// The kubelet comes back to two mounts of one PV name, and to a pod that no longer wants either.
	p.node.Run("touch /run/kubelet.off")
	p.node.RestartKubelet()
	kubectl(s, "delete", "--namespace", s.Namespace, "pod", "local", "host", "--wait=false")
	p.node.Run("rm /run/kubelet.off")
	kubectl(s, "wait", "--namespace", s.Namespace, "--for=delete", "--timeout=2m", "pod/local", "pod/host")
}
