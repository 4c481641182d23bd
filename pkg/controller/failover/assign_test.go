package failover

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
)

func TestWhereAStandbyGoes(t *testing.T) {
	run(t, "the claims of a pod share a node and the strictest age", "abc", func(w *world) {
		w.addPod("db-0", "a", "data", "log", "plain", "never", "cache")
		w.addVolume("data", "a", "standby=1m", "failover=auto")
		w.wantStandby("data", "b")
		token := w.assignment("data").Token
		w.addVolume("log", "a", "standby=10s")
		w.addVolume("plain", "a")
		w.addVolume("never", "a", "standby=never")
		w.addVolume("cache", "a", "onNodeLoss=recreate")
		w.wantStandby("never", "")
		w.wantStandby("cache", "")
		for _, pv := range []string{"data", "log", "plain"} {
			if a := w.assignment(pv); a.Node != "b" || a.Token != token || a.AgeSeconds != 10 || !a.Auto ||
				a.Volume != idOn("a", pv) || !slices.Equal(a.Group, []string{"data", "log", "plain"}) {
				w.Errorf("%s has %+v", pv, a)
			}
		}
	})
	run(t, "by selector and anti-affinity", "abcd", func(w *world) {
		for _, node := range []string{"a", "b", "d"} {
			w.nodes.edit(node, func(n *corev1.Node) { n.Labels["fast"] = "yes" })
		}
		w.addPod("db-1", "b")
		w.addPod("db-0", "a", "data")
		w.pods.edit("db-0", func(pod *corev1.Pod) {
			pod.Spec.NodeSelector = map[string]string{"fast": "yes"}
			pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{
				RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{{
					TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: pod.Labels},
				}},
			}}
		})
		w.addVolume("data", "a", "standby=1m")
		w.wantStandby("data", "d")
		w.report("data", v1alpha1.StandbyReport{Whole: true})
		w.addPod("db-1", "d")
		time.Sleep(2 * (reviewInterval + assignPoll))
		w.wantStandby("data", "b")
	})
	run(t, "spread", "abc", func(w *world) {
		w.protect()
		w.addVolume("other", "a", "standby=1m")
		w.wantStandby("other", "c")
	})
	run(t, "after a move, to the node that it came from", "abcd", func(w *world) {
		w.addVolume("data", "d")
		name, _ := w.Begin(w.Context(), movestore.Spec{
			From: "d", To: "a", Volumes: []*corev1.PersistentVolume{w.pvs.get("data")},
		})
		w.set("data", "standby=1m")
		w.wantStandby("data", "")
		w.end(name, "")
		w.wantStandby("data", "d")
	})
	run(t, "nowhere until a second node comes", "a", func(w *world) {
		w.addVolume("data", "a", "standby=1m")
		w.wantStandby("data", "")
		w.wantEvent("data Unprotected", "no other node")
		w.addNode("b")
		w.wantStandby("data", "b")
		w.report("data", v1alpha1.StandbyReport{Whole: true})
		time.Sleep(time.Hour)
		if told := w.told("data Protected"); len(told) != 1 {
			w.Errorf("the claim was told %q", told)
		}
	})
	run(t, "past nodes with no room, and back later", "abc", func(w *world) {
		w.addVolume("data", "a", "standby=1m")
		for _, node := range []string{"b", "c"} {
			w.wantStandby("data", node)
			w.report("data", v1alpha1.StandbyReport{Refusal: "no room"})
		}
		w.wantStandby("data", "")
		w.wantEvent("Unprotected", "b: no room; c: no room")
		time.Sleep(refusalTimeout + assignPoll)
		w.wantStandby("data", "b")
	})
}

func TestWhenAStandbyIsGivenUp(t *testing.T) {
	run(t, "at once with its Node", "abc", func(w *world) {
		w.protect()
		token := w.assignment("data").Token
		w.nodes.remove("b")
		if w.wantStandby("data", "c"); w.assignment("data").Token == token {
			w.Error("the token is the old one")
		}
	})
	run(t, "at once with a taint", "abc", func(w *world) {
		w.protect()
		w.taint("b")
		w.wantStandby("data", "c")
	})
	run(t, "after five minutes of NotReady, if there is another node", "ab", func(w *world) {
		w.protect()
		w.setReady("b", false)
		time.Sleep(2 * awayTimeout)
		w.wantStandby("data", "b")
		w.wantEvent("Unprotected", "away")
		w.addNode("c")
		w.wantStandby("data", "c")
	})
	run(t, "not for a reboot or a cordon", "abc", func(w *world) {
		w.protect()
		w.cordon("b")
		w.setReady("b", false)
		time.Sleep(awayTimeout - time.Minute)
		w.setReady("b", true)
		time.Sleep(4 * reviewInterval)
		w.wantStandby("data", "b")
	})
	for name, lose := range map[string]func(*world){
		"not while the primary is down": func(w *world) { w.setReady("a", false) },
		"not while its disk is lost":    func(w *world) { w.setDisk("a", diskOf("a"), nodeapi.DiskOffline) },
	} {
		run(t, name, "abc", func(w *world) {
			w.protect()
			lose(w)
			w.set("data", "standby=never")
			time.Sleep(2 * reviewInterval)
			w.wantStandby("data", "b")
		})
	}
	run(t, "not while the primary may have died unnoticed", "ab", func(w *world) {
		w.protect()
		w.report("data", quiet)
		w.set("data", "standby=never")
		w.wantStandby("data", "b")
		time.Sleep(noticeTime + assignPoll)
		w.wantStandby("data", "")
	})
	run(t, "for never, and not for a typing mistake", "ab", func(w *world) {
		w.protect()
		w.set("data", "standby=1mm")
		w.wantStandby("data", "b")
		w.wantEvent("InvalidProtection", "1mm")
		w.set("data", "standby=never")
		w.wantStandby("data", "")
	})
}

func TestTheAutoscalersMark(t *testing.T) {
	run(t, "is on nodes with data, and only ours is removed", "abcd", func(w *world) {
		want := func(marks string) {
			w.Helper()
			time.Sleep(2 * time.Second)
			var got []string
			for _, node := range w.nodes.all() {
				if node.Annotations[scaleDownDisabled] == "true" {
					got = append(got, node.Name)
				}
			}
			if strings.Join(got, "") != marks {
				w.Fatalf("marked %q, want %q", got, marks)
			}
		}
		w.nodes.edit("d", func(n *corev1.Node) { n.Annotations = map[string]string{scaleDownDisabled: "true"} })
		w.addVolume("plain", "d")
		if want("d"); w.reads > 0 {
			w.Error("the cluster was read, though no claim asks for anything")
		}
		w.protect()
		want("abd")
		w.pvs.remove("data")
		w.pvs.remove("plain")
		want("d")
	})
}
