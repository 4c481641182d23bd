//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestCopiesOutlastTheSidecarsTimeouts(t *testing.T) {
	s := parallel(t)
	node, _ := nodeWithDisk(s, harness.DefaultDisk)
	node.ChangeDriverPod(func(pod *corev1.Pod) {
		for i := range pod.Spec.Containers {
			if sidecar := &pod.Spec.Containers[i]; sidecar.Name == "provisioner" || sidecar.Name == "snapshotter" {
				sidecar.Args = append(sidecar.Args, "--timeout=4s")
			}
		}
	})
	node.Boot()
	node.WaitDriver()
	fill(s, "source", node)

	// While its disk takes no writes, a copy lasts as long as the test likes.
	thaw := sync.OnceFunc(func() { node.Run(`fsfreeze --unfreeze "$1"`, harness.DefaultDisk) })
	node.Run(`findmnt --noheadings --output SOURCE --mountpoint "$1" | grep -q '^/dev/loop'; fsfreeze --freeze "$1"`,
		harness.DefaultDisk)
	s.Cleanup(thaw)
	s.CreateSnapshot("snapshot", "source", harness.ShippedSnapshotClass)
	s.CreateClaim("clone", harness.CloneOf("source"), harness.SelectedNode(node))
	asAdmin(t, s).explains("clone", "Waiting", "is being copied")
	s.Eventually("a call for the snapshot to end unanswered", func() error {
		if message := s.SnapshotStatus("snapshot", "error.message"); !strings.Contains(message, "still copying") {
			return fmt.Errorf("its error is %q", message)
		}
		return nil
	})
	equal(t, "readyToUse meanwhile", s.SnapshotReady("snapshot"), false)
	equal(t, "the clone's phase meanwhile", s.Claim("clone").Status.Phase, corev1.ClaimPending)

	thaw()
	s.WaitSnapshot("snapshot")
	s.CreateClaim("restored", harness.FromSnapshot("snapshot"), harness.SelectedNode(node))
	for _, claim := range []string{"clone", "restored"} {
		equal(t, "the file of "+claim, s.WaitVolume(claim).ReadFile("file"), "source")
	}
}

func TestDiskFillsDuringACopy(t *testing.T) {
	s := parallel(t)
	node, _ := nodeWithDisk(s, harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	source := fill(s, "source", node)
	s.Exec("source", "for i in $(seq 14); do dd if=/dev/urandom of=/source/big$i bs=1M count=10 conv=fsync; done")
	const listDisk = `cd "$1"; find . -path './pvc-*/*' -o -print | sort`
	before := node.Run(listDisk, source.Disk())

	s.CreateSnapshot("large", "source", harness.ShippedSnapshotClass)
	t.Log(s.WaitEvent("large", "SnapshotFailed", source.Disk()))
	equal(t, "readyToUse", s.SnapshotReady("large"), false)
	s.DeleteSnapshot("large")
	s.Eventually("the disk to be as it was", func() error {
		if now := node.Run(listDisk, source.Disk()); now != before {
			return fmt.Errorf("it had:\n%s\nand has:\n%s", before, now)
		}
		return nil
	})

	s.Exec("source", "rm /source/big?")
	s.TakeSnapshot("smaller", "source")
}

func TestSnapshotFollowsItsDiskToANodeWithALongName(t *testing.T) {
	s := parallel(t)
	old := s.NewNode(harness.NodeConfig{})
	next := s.NewNode(harness.NodeConfig{Name: s.Namespace + "." + strings.Repeat("long", 15) + ".example.com"})
	s.ShareAtBoot(harness.DefaultDisk, old, next)
	old.Boot()
	old.WaitDriver()
	fill(s, "source", old)
	s.TakeSnapshot("snapshot", "source")
	s.TakeSnapshot("unwanted", "source")
	name, unwanted := nameOnDisk(s, "snapshot"), nameOnDisk(s, "unwanted")

	old.Kill()
	s.Must(s.Client.CoreV1().Nodes().Delete(s.Ctx, old.Name, metav1.DeleteOptions{}))
	s.CreateSnapshot("late", "source", harness.ShippedSnapshotClass)
	s.WaitEvent("late", "CreatingSnapshot")
	kubectl(s, "--namespace", s.Namespace, "delete", "volumesnapshot", "unwanted", "late") // neither waits for the disk
	next.Boot()
	next.WaitDriver()
	next.DriverCommand("accept-disk", harness.DefaultDisk) // the old node's PV is still there, so this may be a clone
	s.WaitNoTrace(next, harness.DefaultDisk, unwanted)
	s.CreateClaim("restored", harness.FromSnapshot("snapshot"))
	s.RunPod("restored", harness.On(next), harness.Mount("restored"))
	equal(t, "the restored file", s.Exec("restored", "cat /restored/file"), "source")

	next.RestartDriver() // the new pod has another name, which the content's label has to follow
	contains(t, "the snapshot's traces", next.Traces(harness.DefaultDisk, name), name)
	s.DeleteSnapshot("snapshot")
	s.WaitNoTrace(next, harness.DefaultDisk, name)
}

// nameOnDisk is the start of a snapshot's UID, which the names of its files hold.
func nameOnDisk(s *harness.Scenario, snapshot string) string {
	return strings.TrimPrefix(s.SnapshotStatus(snapshot, "boundVolumeSnapshotContentName"), "snapcontent-")[:18]
}
