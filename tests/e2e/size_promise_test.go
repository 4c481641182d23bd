//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestOddSizesAreClonedAndRestoredAtTheSameSize(t *testing.T) {
	s := parallel(t)
	s.NeedSnapshots()
	here := harness.SelectedNode(s.SharedNodes(1)[0])
	claims := map[string][]harness.ClaimOption{}
	for _, class := range []string{harness.ShippedClass, harness.SizedClass} {
		for i, size := range []string{"50M", "0.1Gi", "5Mi"} {
			name := fmt.Sprint(class, i)
			claims[name] = []harness.ClaimOption{harness.Class(class), harness.Size(size), here}
			s.CreateClaim(name, claims[name]...)
		}
	}
	for name, options := range claims {
		s.WaitBound(name)
		s.CreateSnapshot(name, name, harness.ShippedSnapshotClass)
		s.CreateClaim(name+"-clone", append(options, harness.CloneOf(name))...)
	}
	for name, options := range claims {
		s.WaitSnapshot(name)
		s.CreateClaim(name+"-restored", append(options, harness.FromSnapshot(name))...)
	}
	for name := range claims {
		s.WaitBound(name + "-clone")
		s.WaitBound(name + "-restored")
	}
}

func TestTwoIdleVolumesGrowIntoRoomForOne(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	claims := []string{"one", "two"}
	for _, claim := range claims {
		s.CreateClaim(claim, sized, harness.Block, harness.SelectedNode(node))
	}
	for _, claim := range claims {
		s.WaitBound(claim)
	}
	for _, claim := range claims {
		s.Request(claim, "120Mi")
	}
	var behind []string
	s.Eventually("a PV to grow", func() error {
		behind = nil
		for _, claim := range claims {
			if s.WaitBound(claim).Spec.Capacity.Storage().String() != "120Mi" {
				behind = append(behind, claim)
			}
		}
		if len(behind) == len(claims) {
			return fmt.Errorf("%q have their old size", behind)
		}
		return nil
	})
	equal(t, "claims whose PV has kept its size", len(behind), 1)
	waitDriverMetric(s, node, "localpath_disk_reserved_bytes", (120+16)*mebibyte)
	s.WaitEvent(behind[0], "VolumeResizeFailed", "OutOfRange", "not 120Mi")
}

func TestImageThatHasLostItsRoomSaysSo(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "64M")
	s.CreateClaim("data", sized, harness.Block, harness.SelectedNode(node))
	image := s.WaitVolume("data").Path
	node.SignalDriver("STOP") // else it fills the hole at once
	node.Run(`fallocate --punch-hole --length 8M "$1"`, image)
	fillDisk(t, node)
	node.SignalDriver("CONT")

	s.WaitEvent("data", "RoomNotReserved", "no longer reserved", harness.DefaultDisk)
	listing, err := s.Plugin("volumes", "--namespace", s.Namespace)
	s.Must(err)
	contains(t, "the listing", listing, "unreserved")

	node.Run(`rm "$1/filler"`, harness.DefaultDisk)
	s.Eventually("the room to be reserved again", func() error {
		listing, err := s.Plugin("volumes", "--namespace", s.Namespace)
		if strings.Contains(listing, "unreserved") {
			return fmt.Errorf("the listing is:\n%s", listing)
		}
		return err
	})
}

// The lab's kernel may have no project quotas, so a record is made to say that its disk once had them.
func TestQuotaVolumeIsNotMountedWithoutQuotas(t *testing.T) {
	s := parallel(t)
	node := bootWithDisk(s, "64M")
	s.CreateClaim("data", harness.SelectedNode(node))
	record := harness.DefaultDisk + "/.localpath/volumes/" + s.WaitBound("data").Name + ".json"
	s.Eventually("the record to name the claim's class, which is its last change", func() error {
		_, err := node.TryRun(`grep -q storageClass "$1"`, record)
		return err
	})
	node.Run(`sed -i 's/"backend": *"dir"/"backend": "quota", "project": 16777216/' "$1"; grep -q quota "$1"`, record)
	node.RestartDriver()

	s.CreatePod("app", harness.Mount("data"), harness.Tolerate(node))
	s.WaitEvent("app", "FailedMount", "prjquota")
}

func TestFrozenDiskHoldsUpNothingOnTheOther(t *testing.T) {
	s := parallel(t)
	node := s.NewNode(harness.NodeConfig{})
	node.NewDisk("ext4", "256M").MountAtBoot("/srv/frozen") // with most room, so new volumes would go there
	node.NewDisk("ext4", "128M").MountAtBoot("/srv/other")
	node.SetDiskFlags("--data-dir=/srv/frozen", "--data-dir=/srv/other")
	node.Boot()
	node.WaitDriver()
	const fsfreeze = `PATH=$PATH:/usr/sbin:/sbin
		findmnt --noheadings --output SOURCE --mountpoint /srv/frozen | grep -q '^/dev/loop'; fsfreeze "$1" /srv/frozen`
	node.Run(fsfreeze, "--freeze")
	s.Cleanup(func() { node.Run(fsfreeze, "--unfreeze") })

	volume := fill(s, "data", node, sized)
	equal(t, "the volume's disk", volume.Disk(), "/srv/other")
	waitDriverMetric(s, node, "localpath_disk_state", 1, label("disk", "/srv/frozen"), label("state", "offline"))
	erase(s, "data", volume)
}
