package plugin

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// share makes claim data a shared one, which node b keeps. The share's trash has one volume.
func (f *fixture) share() volume.ID {
	pvs, share := f.client.CoreV1().PersistentVolumes(), volume.NewShareID()
	id := volume.SharedID(share, "pv-data")
	pv, err := pvs.Get(f.t.Context(), "pv-data", metav1.GetOptions{})
	if err == nil {
		pv.Spec.CSI.VolumeHandle, pv.Spec.NodeAffinity = string(id), nil
		_, err = pvs.Update(f.t.Context(), pv, metav1.UpdateOptions{})
	}
	if err != nil {
		f.t.Fatal(err)
	}
	f.shared = nodeapi.Shared{
		Shares:  []nodeapi.Share{{Disk: nodeapi.Disk{Path: "/nfs", State: nodeapi.DiskOnline}}},
		Volumes: []nodeapi.SharedVolume{{Volume: nodeapi.Volume{ID: id, Path: "/nfs/data"}, Keeper: "b"}},
		Trash:   []nodeapi.Trashed{{Volume: nodeapi.Volume{ID: volume.SharedID(share, "old"), Claim: shop("old")}}},
	}
	return id
}

func TestWhatLiesOnAShareIsListedOnceAndUnderNoNode(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.share()
	f.expect(f.listVolumes(ctx), "data", "Bound ", "(shared)", "/nfs/data", success)
	for node, want := range map[string]int{"": 1, "a": 0} { // so that emptying a node's trash spares the share's
		f.cluster.Node = node
		if trash, err := f.cluster.Trash(ctx, ""); err != nil || len(trash.Items) != want {
			t.Errorf("with --node=%s the trash has %+v, %v", node, trash, err)
		}
	}
}

func TestASharedVolumeThatAnNFSPVLeadsToIsNoOrphan(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.share()
	f.deleteClaim("data")
	if orphan, err := f.cluster.FindOrphan(ctx, "/nfs/data"); err != nil || orphan.Node != "" {
		t.Errorf("got %+v, %v", orphan, err)
	}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "theirs"}}
	pv.Spec.NFS = &corev1.NFSVolumeSource{Server: "nas", Path: "/srv/data"}
	f.add(pv)
	f.expect(f.removeOrphans(ctx, []string{"/nfs/data"}), "not an orphan: PV theirs")
}

func TestARestoreOfASharedClaimStopsItsPodsOnAllNodes(t *testing.T) {
	f := newFixture(t)
	id := f.share()
	f.addPod("db-1", "a", true)
	f.addPod("unscheduled", "", false)
	f.expect(f.restoreData("2h", "", history.Request{}), "goes back only by itself", "--only")
	f.expect(f.restoreData("latest", "", history.Request{Only: true}), "on its share", "shop/db-0 was deleted",
		"shop/db-1 was deleted", success)
	f.expectReplaced(nodeapi.Replacement{Volume: id, Backup: point("data", 3).ID})
	if slices.Contains(f.asked, "a") || f.pods() != "unscheduled" {
		t.Errorf("it asked %v, and left the pods %s", f.asked, f.pods())
	}
	f.expect(f.capture(t.Context(), volume.Snapshots, shop("data"), false), "is shared", "VolumeSnapshot")
}
