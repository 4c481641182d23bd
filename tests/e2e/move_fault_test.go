//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// The pod notes each synced record outside the volume, on its node. Told to stop, it writes on while that node has the
// file hold.
const receiptScript = `trap 'stopping=1' TERM
touch /data/records; n=$(wc -l </data/records)
while [ -z "$stopping" ] || [ -e /receipts/hold ]; do
	n=$((n + 1)); echo $n >>/data/records; sync /data/records; echo $n >>/receipts/acknowledged; sleep $1
done`

type faultyMoves struct {
	*harness.Scenario
	t     *testing.T
	moves movestore.Store
	nodes []*harness.Node
}

func newFaultyMoves(t *testing.T, s *harness.Scenario, nodes ...*harness.Node) faultyMoves {
	return faultyMoves{s, t, movestore.New(s.API, harness.DriverNamespace), nodes}
}

func (m faultyMoves) receipts() string { return "/var/lib/receipts/" + m.Namespace }

func TestMovesOutliveKills(t *testing.T) {
	s := alone(t)
	a, b := s.NewNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{})
	m := newFaultyMoves(t, s, a, b)
	a.Boot()
	b.Boot()
	a.WaitDriver()
	b.WaitDriver()
	m.startRecorder(a)
	s.Exec("db-0", "dd if=/dev/urandom of=/data/ballast bs=1M count=16 conv=fsync")
	sum, claim := s.Exec("db-0", "md5sum /data/ballast"), s.Claim("data").UID

	t.Log("The destination dies during the copy, and the controller while the claim has no PV")
	name := m.begin(a, b, 256<<10)
	m.await(name, "some bytes to be sent", func(status movestore.Summary) bool { return status.Bytes > 0 })
	b.Kill()
	b.Boot()
	s.Must(m.moves.SetRate(s.Ctx, name, 0))
	m.awaitEviction()
	s.Must(s.Client.CoreV1().Pods(harness.DriverNamespace).DeleteCollection(s.Ctx, *metav1.NewDeleteOptions(0),
		metav1.ListOptions{LabelSelector: "app.kubernetes.io/component=controller"}))
	a.Run(`rm "$1/hold"`, m.receipts())
	equal(t, "why the first move failed", m.awaitEnd(name).Reason, "")
	m.checkOnlyOn(b)

	t.Log("The source dies while its pod is stopping")
	name = m.begin(b, a, 0)
	m.awaitEviction()
	b.Kill()
	b.Boot()
	equal(t, "why the second move failed", m.awaitEnd(name).Reason, "")
	m.checkOnlyOn(a)

	t.Log("The destination dies while the pod is stopping, and stays away until the move has been cancelled")
	name = m.begin(a, b, 0)
	m.awaitEviction()
	b.Kill()
	a.Run(`rm "$1/hold"`, m.receipts())
	s.Must(m.moves.Cancel(s.Ctx, name))
	equal(t, "why the third move failed", m.awaitEnd(name).Reason, "it was cancelled")
	m.awaitPodOn(a)
	b.Boot()
	m.checkOnlyOn(a)

	equal(t, "the ballast", s.Exec("db-0", "md5sum /data/ballast"), sum)
	equal(t, "the claim's UID", s.Claim("data").UID, claim)
	equal(t, "the reclaim policy", s.WaitBound("data").Spec.PersistentVolumeReclaimPolicy,
		corev1.PersistentVolumeReclaimDelete)
	s.WaitEvent("data", "Moved", a.Name, b.Name)
	s.WaitEvent("data", "NotMoved", "cancelled")
}

func (m faultyMoves) startRecorder(on *harness.Node) {
	m.CreateClaim("data", harness.SelectedNode(on))
	m.runRecorder(on, "0.05")
}

func (m faultyMoves) runRecorder(on *harness.Node, pauseSeconds string) {
	m.WaitBound("data")
	receipts := corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: m.receipts()}}
	pod := harness.NewPod("db", harness.Mount("data"), harness.MountSource("receipts", receipts))
	pod.Spec.Containers[0].Command = []string{"sh", "-c", receiptScript, "sh", pauseSeconds}
	pod.Spec.TerminationGracePeriodSeconds = new(int64(600))
	for _, node := range m.nodes {
		harness.Tolerate(node)(pod)
		node.Run(`mkdir -p "$1"; touch "$1/acknowledged"`, m.receipts())
	}
	_, err := m.Client.AppsV1().StatefulSets(m.Namespace).Create(m.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec},
		},
	}, metav1.CreateOptions{})
	m.Must(err)
	m.awaitPodOn(on)
}

// begin starts a move that will wait for the pod to stop.
func (m faultyMoves) begin(from, to *harness.Node, rate int64) string {
	from.Run(`touch "$1/hold"`, m.receipts())
	name, err := m.moves.Begin(m.Ctx, movestore.Spec{
		From: from.Name, To: to.Name, Volumes: []*corev1.PersistentVolume{m.WaitBound("data")}, BytesPerSecond: rate,
	})
	m.Must(err)
	return name
}

func (m faultyMoves) await(name, what string, holds func(movestore.Summary) bool) (status movestore.Summary) {
	m.t.Helper()
	m.Eventually(what, func() (err error) {
		if status, err = m.moves.Get(m.Ctx, name); err == nil && !holds(status) {
			err = fmt.Errorf("the move is at %+v", status)
		}
		return err
	})
	return status
}

func (m faultyMoves) awaitEnd(name string) movestore.Summary {
	m.t.Helper()
	status := m.await(name, "the move to end", func(status movestore.Summary) bool {
		return status.Ended()
	})
	m.t.Logf("%+v", status)
	m.Must(m.moves.DeleteEnded(m.Ctx, name))
	return status
}

func (m faultyMoves) awaitEviction() {
	m.t.Helper()
	m.Eventually("the pod to be evicted", func() error {
		if m.Pod("db-0").DeletionTimestamp != nil {
			return nil
		}
		all, err := m.moves.List(m.Ctx)
		m.Must(err)
		return fmt.Errorf("the moves are at %+v", all)
	})
}

func (m faultyMoves) awaitPodOn(node *harness.Node) {
	m.t.Helper()
	m.Eventually("the pod to run on "+node.Name, func() error {
		if pod := m.WaitRunning("db-0"); pod.Spec.NodeName != node.Name || pod.DeletionTimestamp != nil {
			return fmt.Errorf("it is on %s, and deleted at %v", pod.Spec.NodeName, pod.DeletionTimestamp)
		}
		return nil
	})
}

// checkOnlyOn checks that the one copy has every acknowledged record. The number of a lost one would have been
// acknowledged twice.
func (m faultyMoves) checkOnlyOn(home *harness.Node) {
	m.t.Helper()
	m.awaitPodOn(home)
	volume := m.WaitVolume("data")
	equal(m.t, "the volume's node", volume.Node.Name, home.Name)
	before := m.Exec("db-0", "cat /receipts/acknowledged | wc -l")
	m.Eventually("a new record", func() error {
		if m.Exec("db-0", "cat /receipts/acknowledged | wc -l") == before {
			return fmt.Errorf("there are still %s", before)
		}
		return nil
	})
	var acknowledged []string
	for _, node := range m.nodes {
		if node != home {
			waitOnlyInTrash(m.Scenario, node, volume.PV.Name)
		}
		acknowledged = append(acknowledged, strings.Fields(node.Run(`cat "$1/acknowledged"`, m.receipts()))...)
	}
	records := strings.Fields(volume.ReadFile("records"))
	for i, record := range records {
		equal(m.t, "a record", record, strconv.Itoa(i+1))
	}
	for i, number := range acknowledged {
		if !slices.Contains(records, number) || slices.Contains(acknowledged[:i], number) {
			m.t.Fatalf("record %s was acknowledged and lost", number)
		}
	}
}

// waitOnlyInTrash waits until a node has nothing of a PV but what is in its trash.
func waitOnlyInTrash(s *harness.Scenario, node *harness.Node, pv string) {
	s.Eventually("the copy of "+pv+" on "+node.Name+" to be given up", func() error {
		for trace := range strings.Lines(node.Traces(harness.DefaultDisk, pv)) {
			if !strings.Contains(trace, "/.localpath/trash/") {
				return fmt.Errorf("it still has %s", trace)
			}
		}
		return nil
	})
}
