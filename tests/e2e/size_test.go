//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

const mebibyte = 1 << 20

var sized = harness.Class(harness.SizedClass)

// The kubelet asks for a volume's use about once a minute.
func TestKubeletReportsEachVolumesOwnUse(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("busy", harness.Size("1Gi"))
	s.CreateClaim("idle", harness.Size("1Gi"))
	s.RunPod("app", harness.Mount("busy"), harness.Mount("idle"), harness.On(node))
	s.Exec("app", "dd if=/dev/zero of=/busy/file bs=1M count=100")

	stat := func(name, claim string) func() (float64, error) {
		return func() (float64, error) {
			return node.KubeletMetric("kubelet_volume_stats_"+name, label("namespace", s.Namespace),
				label("persistentvolumeclaim", claim))
		}
	}
	waitBetween(s, "the busy volume's bytes", stat("used_bytes", "busy"), 100*mebibyte, 102*mebibyte)
	waitBetween(s, "the busy volume's inodes", stat("inodes_used", "busy"), 2, 2)
	waitBetween(s, "the busy volume's size", stat("capacity_bytes", "busy"), 1024*mebibyte, 1024*mebibyte)
	waitBetween(s, "the idle volume's bytes", stat("used_bytes", "idle"), 0, mebibyte)
}

func TestHardVolumeKeepsToItsSizeAndKeepsItsSpace(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	node.HideLoopDevices()
	for _, claim := range []string{"full", "neighbour"} {
		s.CreateClaim(claim, sized, harness.Size("48Mi"))
	}
	s.RunPod("app", harness.Mount("full"), harness.Mount("neighbour"), harness.On(node))
	full, neighbour := s.WaitVolume("full"), s.WaitVolume("neighbour")
	equal(t, "the backend", full.PV.Spec.CSI.VolumeAttributes["backend"], "image")
	equal(t, "entries in a new volume", s.Exec("app", "ls -A /full"), "")
	between(t, "the size that df shows", dfSize(s, "app", "/full"), 40*mebibyte, 48*mebibyte)

	refused(t, s, "app", "dd if=/dev/zero of=/full/file bs=1M count=49 conv=fsync", "No space left on device")
	held := number(s, s.Exec("app", "stat -c %s /full/file"))
	between(t, "the bytes that fit", held, 38*mebibyte, 48*mebibyte)
	s.Exec("app", "dd if=/dev/zero of=/neighbour/file bs=1M count=8 conv=fsync")

	// Whether the trim works or is refused, it must give nothing back to the disk.
	s.Exec("app", "rm /full/file; sync /full")
	t.Log("fstrim: ", node.Run(`PATH=$PATH:/usr/sbin:/sbin; mount=$(echo /var/lib/kubelet/pods/*/volumes/*/"$1"/mount)
		mountpoint -q "$mount"; command -v fstrim >/dev/null; fstrim -v "$mount" 2>&1 || true`, full.PV.Name))
	fillDisk(t, node)
	s.Exec("app", `dd if=/dev/urandom of=/full/file bs=1M count="$1" conv=fsync`, fmt.Sprint(held/mebibyte-1))

	s.DeletePod("app")
	for claim, volume := range map[string]harness.Volume{"full": full, "neighbour": neighbour} {
		s.DeleteClaim(claim)
		s.WaitErased(volume)
	}
	waitNoLoops(s, node)
}

func TestImageVolumeSurvivesACrash(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	volume := fill(s, "data", node, sized, harness.Size("48Mi"))

	node.Kill()
	node.Boot()
	waitFilled(t, s, "data")
	s.Exec("data", "echo more | dd of=/data/more conv=fsync")
	equal(t, "loop devices of the disk", node.Loops(harness.DefaultDisk), 1)
	erase(s, "data", volume)
	waitNoLoops(s, node)
}

func TestRawBlockVolume(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	s.CreateClaim("raw", sized, harness.Block, harness.Size("32Mi"))
	s.RunPod("raw", harness.Device("raw"), harness.On(node))
	// Only a running kubelet lets go of the loop device that it holds on a raw volume.
	s.Cleanup(func() { kubectl(s, "delete", "--namespace", s.Namespace, "pod", "raw", "--ignore-not-found") })
	volume := s.WaitVolume("raw")
	size := func() int64 { return number(s, s.Exec("raw", "blockdev --getsize64 /dev/raw")) }
	equal(t, "the device's size", size(), 32*mebibyte)
	s.Exec("raw", "printf first | dd of=/dev/raw conv=fsync")
	refused(t, s, "raw", "printf past | dd of=/dev/raw bs=1M seek=32 conv=fsync", "No space left on device")

	s.DeletePod("raw")
	s.RunPod("raw", harness.Device("raw"), harness.Tolerate(node))
	equal(t, "the device's start in a new pod", s.Exec("raw", "head -c 5 /dev/raw"), "first")

	grow(t, s, "raw", "64Mi")
	equal(t, "the grown device's size", size(), 64*mebibyte)
	s.Exec("raw", "printf second | dd of=/dev/raw bs=1M seek=63 conv=fsync")
	equal(t, "the grown device's data", s.Exec("raw", "head -c 5 /dev/raw; dd if=/dev/raw bs=1M skip=63 | head -c 6"),
		"firstsecond")
	erase(s, "raw", volume)
	waitNoLoops(s, node)
}

// bootWithDisk gives a test a running node whose default disk is a filesystem of its own.
func bootWithDisk(s *harness.Scenario, size string) *harness.Node {
	node := s.NewNode(harness.NodeConfig{})
	node.NewDisk("ext4", size).MountAtBoot(harness.DefaultDisk)
	node.Boot()
	node.WaitDriver()
	return node
}

// fillDisk leaves no space on the disk that bootWithDisk made, and refuses any other.
func fillDisk(t *testing.T, node *harness.Node) {
	t.Helper()
	contains(t, "filling the disk",
		node.Run(`findmnt --noheadings --output SOURCE --mountpoint "$1" | grep -q '^/dev/loop'
		LC_ALL=C dd if=/dev/zero of="$1/filler" bs=64k count=8192 2>&1 || true`, harness.DefaultDisk),
		"No space left on device")
}

func waitNoLoops(s *harness.Scenario, node *harness.Node) {
	waitBetween(s, "loop devices of the disk", func() (float64, error) {
		return float64(node.Loops(harness.DefaultDisk)), nil
	}, 0, 0)
}

func dfSize(s *harness.Scenario, pod, path string) int64 {
	return number(s, s.Exec(pod, `df -Pk "$1" | awk 'NR == 2 {print $2}'`, path)) << 10
}

func number(s *harness.Scenario, text string) int64 {
	value, err := strconv.ParseInt(text, 10, 64)
	s.Must(err)
	return value
}

func label(name, value string) string { return fmt.Sprintf("%s=%q", name, value) }

func between(t *testing.T, what string, got, least, most int64) {
	t.Helper()
	if got < least || got > most {
		t.Fatalf("%s: got %d, want %d to %d", what, got, least, most)
	}
}

func waitBetween(s *harness.Scenario, what string, read func() (float64, error), least, most float64) {
	s.Eventually(fmt.Sprintf("%s to be %.0f to %.0f", what, least, most), func() error {
		got, err := read()
		if err == nil && (got < least || got > most) {
			return fmt.Errorf("it is %.0f", got)
		}
		return err
	})
}
