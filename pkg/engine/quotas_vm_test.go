//go:build vm

package engine

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func onQuotaDisks(t *testing.T, test func(t *testing.T, n *node, filesystem *testenv.Filesystem)) {
	for fstype, size := range map[string]int64{"xfs": 320 * mebibyte, "ext4": 128 * mebibyte} {
		t.Run(fstype, func(t *testing.T) {
			filesystem := testenv.NewFilesystem(t, fstype, size, "prjquota")
			test(t, startNode(t, filesystem.Path+"/disk"), filesystem)
		})
	}
}

func (n *node) createSized(name string, size int64, class ...string) Volume {
	n.t.Helper()
	v, err := n.tryCreate(name, size, class...)
	testenv.Must(n.t, err)
	return v
}

func TestVMDefaultHardVolumeHoldsAgainstChattr(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, _ *testenv.Filesystem) {
		v := n.createSized("v", 16*mebibyte, hard...)
		target := n.mount(v, "t")
		testenv.Run(t, "sh", "-c", `chattr -p 0 -P "$0" || true`, target)
		if written := testenv.Fill(t, target); written > v.Size {
			t.Errorf("a %s volume of %d bytes took %d", v.Backend, v.Size, written)
		}
		testenv.Must(t, n.Unpublish(v.ID, target))
	})
}

func TestVMSoftVolumesLeaveAQuotaItsRoom(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, _ *testenv.Filesystem) {
		before := n.mount(n.create("before"), "before")
		v := n.createSized("v", 16*mebibyte, quotaClass...)
		testenv.Must(t, n.ReserveGrowth(v.ID, n.hardCapacity().Largest))
		v, _ = n.Get(v.ID)
		after := n.mount(n.create("after"), "after")
		if written := testenv.Fill(t, before) + testenv.Fill(t, after); written < 16*mebibyte {
			t.Errorf("the soft volumes took only %d bytes", written)
		}
		if written := testenv.Fill(t, n.mount(v, "v")); written < v.Size-mebibyte {
			t.Errorf("a quota of %d bytes took %d", v.Size, written)
		}
		n.waitUnreserved(v, "")

		testenv.Must(t, errors.Join(n.Unpublish(v.ID, n.target("v")), n.Delete(v.ID)))
		if space, err := linux.SpaceAt(after); space.Total != n.Disks()[0].Size {
			t.Errorf("with no quota volume left, df shows %+v and not the disk: %v", space, err)
		}
	})
}

func TestVMAQuotaWhoseRoomIsTakenSaysSo(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, filesystem *testenv.Filesystem) {
		v := n.createSized("v", 32*mebibyte, quotaClass...)
		testenv.Run(t, "fallocate", "--length", fmt.Sprint(n.Disks()[0].Free-8*mebibyte), filesystem.Path+"/filler")
		n.waitUnreserved(v, "no longer reserved")
	})
}

func TestVMAQuotaLeavesTheTrashOnlyIfItFits(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, _ *testenv.Filesystem) {
		size := n.hardCapacity().Largest * 2 / 3
		v := n.createSized("v", size, "sizeLimit", "hard", "backend", "quota", "keepDeletedFor", "1h")
		testenv.Write(t, v.HostPath()+"/data", "v")
		testenv.Must(t, n.Delete(v.ID))
		other := n.createSized("other", size, quotaClass...)
		_, err := n.Restore(t.Context(), v.ID)
		wantError(t, err, volume.ErrNoSpace, "stays in the trash")
		testenv.Must(t, n.Delete(other.ID))
		_, err = n.Restore(t.Context(), v.ID)
		testenv.Must(t, err)
		n.wantIntact(v)
		_, err = n.tryCreate("third", size, quotaClass...)
		wantError(t, err, volume.ErrNoSpace)
	})
}

func TestVMNodesOnOneFilesystemSeeEachOthersQuotas(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, _ *node, filesystem *testenv.Filesystem) {
		raceOfNodes(t, filesystem.Path, quotaClass)
	})
}

func TestVMASlowClusterHoldsUpOnlyTheQuotaThatAsksIt(t *testing.T) {
	onQuotaDisks(t, func(_ *testing.T, n *node, _ *testenv.Filesystem) {
		cluster := slowCluster{asked: make(chan struct{}), answer: make(chan struct{})}
		n.options.Cluster = cluster
		n.restart()
		n.wantOthersToPass(cluster, quotaClass)
	})
}

func TestVMAQuotaVolumeIsNeverMountedUnlimited(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, filesystem *testenv.Filesystem) {
		v := n.createSized("v", 4*mebibyte, quotaClass...)
		testenv.Write(t, v.HostPath()+"/folder/data", "kept")
		testenv.Run(t, "chattr", "-R", "-p", "0", v.HostPath())
		device := strings.TrimSpace(testenv.Run(t, "findmnt", "-n", "-o", "SOURCE", filesystem.Path))
		attached, err := os.Open(device) // it would detach itself at the unmount
		testenv.Must(t, err)
		defer attached.Close()
		remount := func(option string) {
			n.stop()
			testenv.Run(t, "umount", filesystem.Path)
			testenv.Run(t, "mount", "-o", option, device, filesystem.Path)
			n.restart()
		}
		remount("rw")
		wantError(t, n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")}), volume.ErrRefused, "prjquota")

		remount("prjquota")
		target := n.mount(v, "t")
		testenv.Must(t, os.Rename(target+"/folder/data", target+"/data"))
		if written := testenv.Fill(t, target+"/folder"); written > v.Size {
			t.Errorf("a quota of %d bytes took %d", v.Size, written)
		}
	})
}

// Such a volume was made when a disk with quotas gave one to any hard class.
func TestVMCopiesOfADefaultQuotaKeepOne(t *testing.T) {
	onQuotaDisks(t, func(t *testing.T, n *node, filesystem *testenv.Filesystem) {
		request := n.request("v", 8*mebibyte, hard...)
		request.Class.PreferQuota = true
		v, err := n.Create(t.Context(), request)
		testenv.Must(t, err)
		testenv.Write(t, v.HostPath()+"/data", strings.Repeat("x", 7*mebibyte+mebibyte/2)) // more than an image holds
		clone, cloneErr := n.tryCopy("clone", v, 0, hard...)
		restored, restoreErr := n.tryCopy("restored", n.snapshotOf(v, "s"), 0, hard...)
		moved, moveErr := startNode(t, filesystem.Path+"/other").expect(v)
		chosen := n.createSized("chosen", 8*mebibyte, quotaClass...)
		other, otherErr := n.tryCopy("other", chosen, 0, hard...)
		testenv.Must(t, errors.Join(cloneErr, restoreErr, moveErr, otherErr))
		if got := fmt.Sprint(clone.Backend, " ", restored.Backend, " ", moved.Backend, " ",
			other.Backend); got != "quota quota quota image" {
			t.Errorf("the backends are %s", got)
		}
	})
}
