//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The pod writes seldom, so that a last pass beside it would find nothing changing.
func TestAMoveRightAfterAnAdoptionKeepsEveryWrite(t *testing.T) {
	s := parallel(t)
	p := ownLocalPath(t, s, "hostPath", "")
	from, to := p.node, s.SharedNodes(1)[0]
	m := newFaultyMoves(t, s, from, to)
	s.CreateClaim("data", harness.Class(p.class), harness.SelectedNode(from))
	m.runRecorder(from, "2")
	p.mustRun("data")

	name := m.begin(from, to, 0)
	m.await(name, "the PV to be removed", func(status movestore.Summary) bool {
		return status.Ended() || strings.Contains(status.Waiting, "to stop")
	})
	from.Run(`sleep 3; rm "$1/hold"`, m.receipts()) // for one more record
	equal(t, "why the move failed", m.awaitEnd(name).Reason, "")
	m.checkOnlyOn(to)
}

func TestAMoveWhoseDestinationDiesAfterTheCommitGoesBack(t *testing.T) {
	s := parallel(t)
	admin, from, to := asAdmin(t, s), s.SharedNodes(1)[0], s.AddNode(harness.NodeConfig{})
	m := newFaultyMoves(t, s, from, to)
	m.startRecorder(from)
	old, claim := s.WaitVolume("data"), s.Claim("data").UID

	kubectl(s, "cordon", to.Name) // so that no pod starts there before it dies
	name := m.begin(from, to, 0)
	from.Run(`rm "$1/hold"`, m.receipts())
	m.await(name, "the commit", func(status movestore.Summary) bool {
		return strings.Contains(status.Waiting, "pod to start")
	})
	to.Kill()
	kubectl(s, "delete", "volumemove", name, "--wait=false")
	contains(t, "the source's copy", old.ReadFile("records"), "1")
	m.await(name, "the move to stay and name the way out", func(status movestore.Summary) bool {
		return strings.Contains(status.Waiting, "--cancel "+name+" --force")
	})

	admin.refuses("--force", "move", "--cancel", "data", "--yes")
	contains(t, "the outcome", admin.run("move", "--cancel", "data", "--force", "--yes"), "Did not move")
	m.awaitPodOn(from)
	back := s.WaitVolume("data").PV
	equal(t, "the volume", back.Spec.CSI.VolumeHandle, old.PV.Spec.CSI.VolumeHandle)
	equal(t, "the reclaim policy", back.Spec.PersistentVolumeReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	equal(t, "the claim's UID", s.Claim("data").UID, claim)

	to.Boot()
	m.checkOnlyOn(from)
	s.Eventually("the other copy to be listed in the trash", func() error {
		if kept := admin.list("trash", "list"); len(kept) != 1 || kept[0].Node != to.Name {
			return fmt.Errorf("it has %+v", kept)
		}
		return nil
	})
}

func TestUninstallingWhileAMoveHasRemovedThePV(t *testing.T) {
	s := alone(t)
	s.NeedLab("it removes the driver from every node")
	nodes := s.SharedNodes(2)
	from, to := nodes[0], nodes[1]
	m := newFaultyMoves(t, s, from, to)
	m.startRecorder(from)
	pv := s.WaitBound("data").Name
	m.begin(from, to, 0)
	m.awaitEviction()

	install := sync.OnceFunc(func() {
		s.Must(s.Apply(s.Manifest()))
		// Kubernetes finishes the deletion of those CRDs once the controller has made the PV again.
		s.Eventually("the CRDs to be whole", func() error {
			s.Must(s.Apply(s.Manifest()))
			deleted, err := s.Kubectl("get", "crd", "volumereplacements.localpath.csi", "volumemoves.localpath.csi",
				"--output=jsonpath={.items[*].metadata.deletionTimestamp}")
			if err == nil && strings.TrimSpace(deleted) != "" {
				err = errors.New("one is being deleted")
			}
			return err
		})
		s.WaitRollout()
	})
	s.Cleanup(install)
	kubectl(s, "delete", "--filename", s.Path("deploy/install.yaml"), "--wait=false")
	kubectl(s, "wait", "--for=delete", "--timeout=3m", "namespace/"+harness.DriverNamespace,
		"crd/localpathnodes.localpath.csi")
	s.Must(harness.Gone(s.Client.CoreV1().PersistentVolumes().Get(s.Ctx, pv, metav1.GetOptions{})))
	from.Run(`rm "$1/hold"`, m.receipts())
	install()

	s.Eventually("the PV, with its policy", func() error {
		out, err := s.Kubectl("get", "pv", "--no-headers",
			"--output=custom-columns=:.metadata.name,:.spec.persistentVolumeReclaimPolicy")
		words := strings.Join(strings.Fields(out), " ")
		if err == nil && (strings.Count(words, pv) != 1 || !strings.Contains(words, pv+" Delete")) {
			err = fmt.Errorf("the PVs are:\n%s", out)
		}
		return err
	})
	m.checkOnlyOn(from)
}

func TestReplicasLeaveANodeInTurn(t *testing.T) {
	s := parallel(t)
	admin, from := asAdmin(t, s), s.AddNode(harness.NodeConfig{})
	pod := harness.NewPod("db", harness.Tolerate(from))
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{
		PeriodSeconds: 1, TimeoutSeconds: 30,
		ProbeHandler: corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{"test", "-e", "/tmp/ready"}}},
	}
	s.CreateClaim("data-db-0", harness.SelectedNode(from))
	s.CreateClaim("data-db-1", harness.SelectedNode(from))
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec}
	_, err := s.Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Replicas: new(int32(2)), PodManagementPolicy: appsv1.ParallelPodManagement,
			Selector:             &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template:             template,
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*harness.NewClaim("data")},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	makeReady := func(name string) *corev1.Pod {
		s.Eventually("a way into pod "+name, func() error {
			_, err := s.TryExec(name, "touch /tmp/ready")
			return err
		})
		return s.WaitRunning(name)
	}
	before := map[string]*corev1.Pod{"db-0": makeReady("db-0"), "db-1": makeReady("db-1")}

	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	s.Must(err)
	defer log.Close()
	args := slices.Concat([]string{"move", "--from", from.Name, "--yes"}, admin.flags)
	command, err := s.PluginCommand(t.Context(), args...)
	s.Must(err)
	command.Stdout, command.Stderr = log, log
	s.Must(command.Start())
	var said []byte
	s.Eventually("the first move to end, and what follows it", func() (err error) {
		said, err = os.ReadFile(log.Name())
		text := string(said)
		if err == nil && !strings.Contains(text, "be Ready") && strings.Count(text, "Following") < 2 {
			err = fmt.Errorf("it said:\n%s", said)
		}
		return err
	})
	equal(t, "the moves begun before a replica was Ready again", strings.Count(string(said), "Following"), 1)
	first, second := "db-0", "db-1"
	if s.Pod(first).UID == before[first].UID {
		first, second = second, first
	}
	contains(t, "its output", string(said), "pod "+s.Namespace+"/"+first+" to be Ready")
	equal(t, "the other replica", s.WaitRunning(second).UID, before[second].UID)

	makeReady(first)
	s.Must(command.Wait())
	equal(t, "the second claim has left", s.WaitVolume("data-"+second).Node.Name != from.Name, true)
}
