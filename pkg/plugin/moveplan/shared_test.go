package moveplan

import (
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestASharedClaimNeitherMovesNorTiesPodsTogether(t *testing.T) {
	w, share := newWorld(t), volume.NewShareID()
	_, pv := w.claim("media", "a", 1)
	w.held["a"].Volumes, pv.Spec.NodeAffinity = nil, nil
	pv.Spec.CSI.VolumeHandle = string(volume.SharedID(share, pv.Name))
	w.shares = map[string][]nodeapi.Share{
		"b": {{Disk: nodeapi.Disk{ID: share, State: nodeapi.DiskOffline}}},
		"c": {{Disk: nodeapi.Disk{ID: share, State: nodeapi.DiskOnline}}},
	}
	w.pod("one", "x", "media")
	w.pod("two", "y", "media")
	w.wants(toNode("c", "media"), "error", "claim shop/media is shared")
	w.wants(toNode("", "x"), "planned a>c x", "[shop/one]")
	w.wants(toNode("b", "x"), "refused a>b x", "the share of its claim media is not online there")
	w.wants(placement.Request{From: "a"}, "planned a>c x; planned a>c y")
}
