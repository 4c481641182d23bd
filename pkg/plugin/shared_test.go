package plugin

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/history"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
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

func TestTheAccessModesOfANewClaim(t *testing.T) {
	for _, c := range []struct{ class, flag, recorded, want string }{
		{"plain", "", "", "[ReadWriteOnce]"},
		{"nfs", "", "", "[ReadWriteMany]"},
		{"nfs", "", "ReadWriteOncePod", "[ReadWriteOncePod]"},
		{"plain", "", "ReadOnlyMany ReadWriteMany", "[ReadWriteMany ReadOnlyMany]"},
		{"nfs", "ReadWriteOnce", "ReadWriteMany", "[ReadWriteOnce]"},
	} {
		f := newFixture(t)
		f.share()
		f.add(&storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: c.class}, Provisioner: volume.DriverName})
		f.add(&corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: v1alpha1.Namespace, Name: inventory.ConfigMapName},
			Data: map[string]string{
				inventory.ConfigKey: `{"nodePathMap": [],
					"storageClassConfigs": {"nfs": {"sharedFileSystemPath": "/nfs"}}}`,
			},
		})
		f.dryRun, f.points["data"][2].AccessModes = true, strings.Fields(c.recorded)
		f.expect(f.restore(t.Context(), restoreFlags{
			at: "3", to: "new", Request: &history.Request{Claim: shop("data")}, claimFlags: &claimFlags{access: c.flag},
		}), success)
		// The fake keeps what a dry run makes.
		claim, err := f.client.CoreV1().PersistentVolumeClaims("shop").Get(t.Context(), "new", metav1.GetOptions{})
		if err != nil || fmt.Sprint(claim.Spec.AccessModes) != c.want {
			t.Errorf("%+v: got %v, %v", c, claim, err)
		}
	}
}
