package provision

import (
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/config"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var share = volume.NewShareID()

func (w *world) Config() *config.Config {
	c, _, _ := config.Parse([]byte(`{"nodePathMap": [], "storageClassConfigs": {
		"nfs": {"sharedFileSystemPath": "/nfs"}}}`))
	return c
}

func (w *world) Disks() []engine.Disk {
	return []engine.Disk{{Path: "/nfs", ID: share, Offline: w.shareProblem}}
}

// sharing has pods whose first claim is local. The second is bound on the share, is to be made there, or is local too.
func sharing() *world {
	w := new(world).pod("bound", 0, 0).pod("pending", 0, 0).pod("plain", 0, 0)
	w.claims.Items[1].Spec.VolumeName, w.claims.Items[3].Spec.StorageClassName = "media", new("nfs")
	w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: volume.DriverName, VolumeHandle: string(volume.SharedID(share, "media")),
	}
	return w
}

func TestALocalVolumeTiesNoPodToANodeWithoutItsShare(t *testing.T) {
	w := sharing()
	w.shareProblem = errors.New("it is not mounted")
	w.start(t).want(t, codes.ResourceExhausted, "bound0", "pending0")
	w.want(t, codes.OK, "plain0", "plain1")

	w.old = []engine.Volume{{Volume: &volume.Volume{Claim: volume.Claim{Namespace: "shop", Name: "bound0"}}}}
	w.want(t, codes.OK, "bound0")
}

func TestANodeWithItsSharesListsNoPods(t *testing.T) {
	w := sharing().start(t)
	if w.want(t, codes.OK, "bound0", "pending0"); w.podLists.Load() > 0 {
		t.Error("the pods were listed")
	}
}
