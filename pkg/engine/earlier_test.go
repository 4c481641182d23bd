package engine

import (
	"context"
	"slices"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

type holdsEveryClaim struct{ owners }

func (holdsEveryClaim) CheckNewClaim(context.Context, volume.Claim) error {
	return volume.ErrRefused.Errorf("its data is elsewhere")
}

func TestAHeldClaimGetsNoVolumeButItsOwnDirectory(t *testing.T) {
	n := newNode(t)
	n.options.Cluster = holdsEveryClaim{}
	n.restart()
	parameters := at("a", "csi.storage.k8s.io/pvc/name", "a", "reuseDirectory", "true")
	_, err := n.tryCreate("a", 1, parameters...)
	wantError(t, err, volume.ErrRefused, "elsewhere")
	n.wantOnly()
	testenv.Write(t, n.disk+"/a/data", "a")
	v, err := n.tryCreate("a", 1, parameters...)
	testenv.Must(t, err)
	n.wantIntact(v)
}

func TestADiskRemembersItsPeersAndFromWhomItWasAccepted(t *testing.T) {
	first := startNode(t)
	id, peers := first.create("v").ID.Disk(), []volume.DiskID{volume.NewDiskID()}
	testenv.Must(t, first.SetPeers(id, disk.Peers{Cluster: "old", Disks: peers}))
	first.stop()
	second := newNode(t, first.disk)
	second.options.Node, second.options.NodeRunning = "node2", func(string) bool { return true }
	second.restart()
	testenv.Must(t, second.AcceptDisk(second.disk))
	second.restart()
	if from := second.AcceptedFrom(id); from != "node1" || !slices.Equal(second.FormerPeers("new"), peers) {
		t.Errorf("it is from %q, with the peers %v", from, second.FormerPeers("new"))
	}
	if former := second.FormerPeers("old"); len(former) > 0 {
		t.Errorf("in its own cluster it waits for %v", former)
	}
	second.stop()
	first.restart()
	first.restart()
	if from := first.AcceptedFrom(id); from != "" {
		t.Errorf("no one accepted it this time, and it is from %q", from)
	}
}

func TestANodeIsJoiningFromANewMembershipUntilItHasJoined(t *testing.T) {
	n := startNode(t)
	for _, step := range []struct {
		membership    string
		joining, join bool
	}{{"first", true, false}, {"first", true, true}, {"first", false, false}, {"second", true, false}} {
		n.restart()
		if testenv.Must(t, n.SetMembership(step.membership)); n.Joining() != step.joining {
			t.Fatalf("wrong at %+v", step)
		}
		if step.join {
			testenv.Must(t, n.Joined())
		}
	}
}
