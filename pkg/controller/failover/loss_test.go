package failover

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
)

const (
	atOnce = 300 * time.Millisecond
	long   = 15 * time.Minute
)

var quiet = v1alpha1.StandbyReport{Whole: true, Quiet: true, LossSeconds: 20}

func TestFailoverToAStandby(t *testing.T) {
	run(t, "tainted", "abc", func(w *world) {
		w.protect()
		w.taint("a")
		w.wantMoves(5 * time.Second)
		w.report("data", quiet)
		w.wantMoves(atOnce, "Tainted b data=Standby")
		if m := w.moves.get("move-0"); *m.Spec.MaxLossSeconds != 600 ||
			m.Spec.Plan.Volumes[0].Token != w.assignment("data").Token {
			w.Errorf("the move is %+v", m.Spec)
		}
	})
	run(t, "tainted and still heard", "abc", func(w *world) {
		w.protect()
		w.taint("a")
		w.wantMoves(hearingTimeout+2*time.Second, "b data")
		w.wantMoves(time.Minute, "b data")
	})
	run(t, "with a cache beside it", "abc", func(w *world) {
		w.protect()
		w.addVolume("cache", "a", "onNodeLoss=recreate")
		w.addPod("db-0", "a", "data", "cache")
		w.report("data", quiet)
		w.nodes.remove("a")
		w.wantMoves(deletedTimeout+2*time.Second, "Deleted b cache=Empty data=Standby")
	})
	run(t, "not before each claim of the pod has a whole one", "abc", func(w *world) {
		w.protect()
		w.addPod("db-0", "a", "data", "log")
		w.addVolume("log", "a")
		w.wantStandby("log", "b")
		w.report("data", quiet)
		w.report("log", v1alpha1.StandbyReport{Quiet: true})
		w.taint("a")
		w.wantMoves(time.Minute)
		w.wantEvent("data NotFailedOver", "shop/log has no whole standby")
		w.report("log", quiet)
		w.wantMoves(atOnce, "Tainted b data=Standby log=Standby")
	})
	run(t, "not for NotReady", "abc", func(w *world) {
		w.protect("onNodeLoss=restore", "nodeLossAfter=1m")
		w.setReady("a", false)
		w.report("data", quiet)
		w.wantMoves(long)
		w.wantEvent("NotFailedOver", "may still be running")
	})
	run(t, "auto, once the permit has run out", "abc", func(w *world) {
		w.protect("failover=auto")
		w.setReady("a", false)
		w.report("data", quiet)
		w.wantMoves(long)
		w.report("data", v1alpha1.StandbyReport{Whole: true, Quiet: true, Expired: true})
		w.wantMoves(atOnce, "Silent b data=Standby")
	})
	for setting, command := range map[string]string{
		"failover=manual": "failover data -n shop`", "maxDataLoss=10s": "failover data -n shop --force`",
	} {
		run(t, setting, "abc", func(w *world) {
			w.protect(setting, "onNodeLoss=recreate")
			w.report("data", quiet)
			w.taint("a")
			w.wantMoves(long)
			w.wantEvent("NotFailedOver", command)
		})
	}
	run(t, "a lost disk, until it is back", "abc", func(w *world) {
		w.protect()
		w.report("data", quiet)
		w.setDisk("a", diskOf("a"), nodeapi.DiskOffline)
		w.wantMoves(diskTimeout - time.Second)
		w.wantMoves(3*time.Second, "DiskLost b data=Standby")
		w.setDisk("a", diskOf("a"), nodeapi.DiskOnline)
		w.wantMoves(atOnce)
	})
	run(t, "not for a disk that another node has", "abc", func(w *world) {
		w.protect()
		w.report("data", quiet)
		w.nodes.remove("a")
		w.setDisk("c", diskOf("a"), nodeapi.DiskOnline)
		w.wantMoves(long)
		w.wantEvent("NotFailedOver", "recover")
	})
	run(t, "in place of a move that has lost its source", "abc", func(w *world) {
		w.protect()
		_, _ = w.Begin(w.Context(), movestore.Spec{
			From: "a", To: "c", Volumes: []*corev1.PersistentVolume{w.pvs.get("data")},
		})
		w.wantMoves(silenceTimeout, "c data")
		w.report("data", quiet)
		w.taint("a")
		w.wantMoves(time.Second, "Tainted b data=Standby")
	})
}

func TestNodeLossWithoutAStandby(t *testing.T) {
	run(t, "the default waits", "ab", func(w *world) {
		w.addVolume("data", "a")
		w.nodes.remove("a")
		w.wantMoves(long)
	})
	run(t, "restore, and elsewhere after a failure", "abc", func(w *world) {
		w.addVolume("data", "a", "onNodeLoss=restore")
		w.nodes.remove("a")
		w.wantMoves(deletedTimeout - time.Second)
		w.wantMoves(3*time.Second, "Deleted b data=Backup")
		w.end("move-0", "no room")
		w.wantMoves(firstPause - time.Second)
		w.wantMoves(3*time.Second, "Deleted c data=Backup")
	})
	run(t, "a Node that registers again", "ab", func(w *world) {
		w.addVolume("data", "a", "onNodeLoss=restore")
		w.nodes.remove("a")
		time.Sleep(deletedTimeout / 2)
		w.addNode("a")
		w.wantMoves(long)
	})
	run(t, "an offline disk is not recreated, and a new machine's is", "ab", func(w *world) {
		w.addPod("cache-0", "a", "data")
		w.addVolume("data", "a", "onNodeLoss=recreate")
		w.setDisk("a", "", nodeapi.DiskOffline)
		w.wantMoves(long)
		w.setDisk("a", diskOf("f"), nodeapi.DiskOnline)
		w.wantMoves(2*time.Second, "DiskLost b data=Empty")
	})
	run(t, "nodeLossAfter outlasts a reboot and outages of the API server", "abc", func(w *world) {
		w.addVolume("data", "a", "onNodeLoss=restore", "nodeLossAfter=5m")
		for _, ready := range []bool{false, true} {
			for _, node := range []string{"a", "b", "c"} {
				w.setReady(node, ready)
				w.wantMoves(10 * time.Second)
			}
			w.wantMoves(long)
		}
		w.setReady("a", false)
		w.wantMoves(time.Minute)
		w.setAway(true)
		time.Sleep(10 * time.Minute)
		w.setAway(false)
		w.wantMoves(calmAfter - 2*probeInterval)
		w.wantMoves(3*probeInterval, "NotReady b data=Backup")
	})
}

func TestRecreate(t *testing.T) {
	replicas := func(w *world, pods ...string) {
		for i, node := range []string{"a", "b", "c"} {
			w.addPod(pods[i], node, "data-"+node)
			w.addVolume("data-"+node, node, "onNodeLoss=recreate")
		}
	}
	run(t, "one replica at a time", "abcde", func(w *world) {
		replicas(w, "db-0", "db-1", "db-2")
		w.nodes.remove("a")
		w.nodes.remove("b")
		w.wantMoves(long, "Deleted d data-a=Empty")
		w.addPod("db-0", "", "data-a")
		w.end("move-0", "")
		w.wantMoves(long)
		w.addPod("db-0", "d", "data-a")
		w.wantMoves(slowestRetry+time.Second, "Deleted e data-b=Empty")
	})
	for name, pods := range map[string][]string{
		"all replicas lost": {"db-0", "db-1", "db-2"}, "each with its own workload": {"x-0", "y-0", "z-0"},
	} {
		run(t, name, "abcdef", func(w *world) {
			replicas(w, pods...)
			w.taint("a") // before Kubernetes has noticed any of them
			for _, node := range []string{"a", "b", "c"} {
				w.wantMoves(5 * time.Second)
				w.setReady(node, false)
			}
			w.wantMoves(long)
			w.wantEvent("data-a NotFailedOver", "kubectl localpath failover data-a")
		})
	}
}

func TestDrain(t *testing.T) {
	run(t, "a cordon moves nothing, and an eviction switches over", "abc", func(w *world) {
		w.protect()
		w.addVolume("other", "b") // which makes c the emptier node
		if w.pods.follower != nil {
			w.Error("pods are watched with no cordon")
		}
		w.cordon("a")
		w.wantMoves(long)
		w.evict("db-0")
		w.wantMoves(atOnce, "b data")
	})
	run(t, "past a cordoned standby, to where the pod can run", "abcd", func(w *world) {
		w.protect()
		w.pods.edit("db-0", func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{"fast": "yes"} })
		w.cordon("b")
		w.cordon("a")
		w.evict("db-0")
		w.wantMoves(time.Second)
		w.wantEvent("NotDrained", "nodeSelector")
		w.nodes.edit("d", func(n *corev1.Node) { n.Labels["fast"] = "yes" })
		w.wantMoves(5*time.Second, "d data")
	})
	run(t, "the default stays, and so does a claim that is being deleted", "ab", func(w *world) {
		w.addVolume("data", "a")
		w.addVolume("old", "a", "onDrain=move")
		w.claims.edit("old", func(c *corev1.PersistentVolumeClaim) { c.DeletionTimestamp = new(metav1.Now()) })
		w.cordon("a")
		w.addPod("db-0", "", "data")
		w.addPod("web-0", "", "old")
		w.wantMoves(long)
	})
	run(t, "recreate waits for a pod that cannot be scheduled", "ab", func(w *world) {
		w.addPod("cache-0", "a", "data")
		w.addVolume("data", "a", "onDrain=recreate")
		w.cordon("a")
		w.evict("cache-0")
		w.wantMoves(time.Minute)
		w.addPod("cache-0", "", "data")
		w.wantMoves(atOnce, "Drained b data=Empty")
		w.nodes.edit("a", func(n *corev1.Node) { n.Spec.Unschedulable = false })
		w.wantMoves(atOnce)
	})
}

func TestAnUnfinishedCopyKeepsItsVolume(t *testing.T) {
	run(t, "whatever onNodeLoss says", "ab", func(w *world) {
		w.addVolume("data", "a", "onNodeLoss=recreate")
		w.pvs.edit("data", func(pv *corev1.PersistentVolume) {
			pv.Annotations = map[string]string{v1alpha1.CopyingAnnotation: "copy-1"}
		})
		w.taint("a")
		w.wantMoves(long)
		w.wantEvent("NotFailedOver", "adopt --copy")
	})
}
