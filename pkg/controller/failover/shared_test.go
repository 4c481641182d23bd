package failover

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

var share = volume.NewShareID()

// setShare has each of these nodes report the share.
func (w *world) setShare(nodes, state string) {
	for _, node := range nodes {
		w.drivers.edit(string(node), func(d *v1alpha1.LocalPathNode) {
			d.Status.Shares = []v1alpha1.DiskStatus{{Path: "/nfs", ID: share, State: state}}
		})
	}
}

// addSharingPod makes a pod on a with the local claim "data", and a shared claim that these nodes can mount.
func (w *world) addSharingPod(nodes string, settings ...string) {
	w.setShare(nodes, nodeapi.DiskOnline)
	w.addVolume("media", "a")
	w.pvs.edit("media", func(pv *corev1.PersistentVolume) {
		pv.Spec.CSI.VolumeHandle, pv.Spec.NodeAffinity = string(volume.SharedID(share, "media")), nil
	})
	w.addPod("db-0", "a", "data", "media")
	w.addVolume("data", "a", settings...)
}

func TestAStandbyStaysWithThePodsShare(t *testing.T) {
	run(t, "it passes over a node without it, and leaves one that loses it", "abcd", func(w *world) {
		w.addSharingPod("acd", "standby=1m")
		w.wantStandby("data", "c")
		w.report("data", v1alpha1.StandbyReport{Whole: true})
		w.setShare("c", nodeapi.DiskOffline)
		w.wantStandby("data", "c")
		time.Sleep(barredTimeout + reviewInterval)
		w.wantStandby("data", "d")
	})
	run(t, "it has none until another node has it", "ab", func(w *world) {
		w.addSharingPod("a", "standby=1m")
		w.wantStandby("data", "")
		w.wantEvent("Unprotected", "claim media", "mount it at /nfs")
		time.Sleep(time.Hour)
		w.setShare("b", nodeapi.DiskOnline)
		w.wantStandby("data", "b")
	})
	run(t, "it sits out an outage of the server, though it is not whole", "abc", func(w *world) {
		w.addSharingPod("abc", "standby=1m")
		w.wantStandby("data", "b")
		w.report("data", v1alpha1.StandbyReport{})
		token := w.assignment("data").Token
		for _, step := range [][2]string{
			{"b", nodeapi.DiskOffline}, {"ac", nodeapi.DiskOffline}, {"", ""}, {"c", nodeapi.DiskOnline},
			{"ab", nodeapi.DiskOnline},
		} {
			if w.setShare(step[0], step[1]); step[0] == "" {
				time.Sleep(time.Hour)
			}
			time.Sleep(30 * time.Second)
		}
		if a := w.assignment("data"); a.Token != token {
			w.Errorf("the standby was made again: %+v", a)
		}
	})
}

func TestAFailoverGoesWhereThePodsShareIs(t *testing.T) {
	for want, report := range map[string]v1alpha1.StandbyReport{
		"Tainted b data=Standby": quiet, "b data": {Whole: true},
	} {
		run(t, "waiting for the standby's node to have it: "+want, "abc", func(w *world) {
			w.addSharingPod("abc", "standby=1m")
			w.wantStandby("data", "b")
			w.report("data", report)
			w.setShare("b", nodeapi.DiskOffline)
			w.taint("a")
			w.wantMoves(long)
			w.wantEvent("NotFailedOver", "standby is on node b", "mount it at /nfs")
			w.setShare("b", nodeapi.DiskOnline)
			w.wantMoves(slowestRetry+busyPoll, want)
		})
	}
	run(t, "not waiting for a server that went with the node", "abc", func(w *world) {
		w.addSharingPod("abc", "standby=1m")
		w.wantStandby("data", "b")
		w.report("data", quiet)
		w.setShare("bc", nodeapi.DiskOffline)
		w.taint("a")
		w.wantMoves(atOnce, "Tainted b data=Standby")
	})
	for _, state := range []string{nodeapi.DiskOnline, nodeapi.DiskOffline} {
		run(t, "with no standby, to the node that has had it: "+state, "abc", func(w *world) {
			w.addSharingPod("a", "onNodeLoss=restore")
			w.setShare("c", state)
			w.taint("a")
			w.wantMoves(time.Second, "Tainted c data=Backup")
		})
	}
	run(t, "in a drain", "abc", func(w *world) {
		w.addSharingPod("ac", "onDrain=move")
		w.cordon("a")
		w.evict("db-0")
		w.wantMoves(5*time.Second, "c data")
	})
}
