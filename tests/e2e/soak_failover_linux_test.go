//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

// These wait out real timeouts. The simulator has the same cases for each commit.
func needLong(t *testing.T) {
	t.Helper()
	if !soak.Long() {
		t.Skip("it takes minutes: run 'make soak'")
	}
}

var auto = []harness.ClaimOption{harness.Annotated("standby", "10s"), harness.Annotated("failover", "auto")}

func TestSoakFailoverOfTheControllersOwnNode(t *testing.T) {
	needLong(t)
	s := alone(t)
	node := s.AddNode(harness.NodeConfig{})
	patch := func(spec string) {
		const controller = "deployment/" + harness.ControllerName
		kubectl(s, "--namespace", harness.DriverNamespace, "patch", controller, "--type=json", "--patch", spec)
		kubectl(s, "--namespace", harness.DriverNamespace, "rollout", "status", controller)
	}
	patch(`[{"op": "add", "path": "/spec/template/spec/tolerations/0", "value": {"key": "e2e.localpath.csi/reserved",
		"operator": "Exists"}}, {"op": "add", "path": "/spec/template/spec/affinity", "value": {"nodeAffinity":
		{"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": {"matchFields":
		[{"key": "metadata.name", "operator": "In", "values": ["` + node.Name + `"]}]}}]}}}]`)
	s.Cleanup(func() {
		patch(`[{"op": "remove", "path": "/spec/template/spec/tolerations/0"},
			{"op": "remove", "path": "/spec/template/spec/affinity"}]`)
	})
	node.WaitTask(harness.DriverNamespace, harness.ControllerName, "controller")
	s.CreateClaim("data", append(auto, harness.SelectedNode(node))...)
	pod := s.RunStatefulPod("app", append(stamping("data"), harness.Tolerate(node))...)
	standby := s.WaitStandby("data")
	waitGuarded(s, node)

	node.Kill()
	killed := time.Now()
	equal(t, "the pod's node", waitSuccessor(s, pod).Spec.NodeName, standby.Node)
	t.Logf("the pod ran %s after the kill", time.Since(killed))
	foundBy(t, s, "app-0")
	soak.Survived(t, "the loss of a primary's node with the controller on it", 1)
}

func TestSoakNoFailoverForAnOutageOrAReboot(t *testing.T) {
	needLong(t)
	s := alone(t)
	node := s.AddNode(harness.NodeConfig{})
	s.CreateClaim("data", append(auto, harness.SelectedNode(node))...)
	s.RunStatefulPod("app", append(stamping("data"), harness.Tolerate(node))...)
	v := s.WaitVolume("data")
	s.WaitStandby("data")
	waitGuarded(s, node)

	s.WithoutAPIServer(func() { time.Sleep(2 * time.Minute) })
	s.WaitStandby("data")
	const longestGap = `awk 'NR > 1 && $1 - last > gap {gap = $1 - last} {last = $1} END {print int(gap)}' "$1/stamps"`
	between(t, "the longest time with no write", number(s, node.Run(longestGap, v.Path)), 0, 20)

	node.Kill()
	node.Boot()
	node.WaitDriver()
	s.WaitStandby("data")
	time.Sleep(time.Minute)
	before := v.ReadFile("stamps")
	s.Eventually("the pod to write again", func() error {
		if v.ReadFile("stamps") == before {
			return errors.New("it does not")
		}
		return nil
	})
	equal(t, "the volume", s.WaitVolume("data").PV.Spec.CSI.VolumeHandle, v.PV.Spec.CSI.VolumeHandle)
	soak.Survived(t, "an outage of the API server or a reboot, with no failover", 2)
}

func TestSoakFailoverFromADiskThatGoes(t *testing.T) {
	needLong(t)
	s := parallel(t)
	node := bootWithDisk(s, "256M")
	s.CreateClaim("data", harness.SelectedNode(node), harness.Annotated("standby", "30s"))
	pod := s.RunStatefulPod("app", append(stamping("data"), harness.Tolerate(node))...)
	standby := s.WaitStandby("data")

	node.Run(`findmnt --noheadings --output SOURCE --mountpoint "$1" | grep -q '^/dev/loop'; umount --lazy "$1"`,
		harness.DefaultDisk)

	equal(t, "the pod's node", waitSuccessor(s, pod).Spec.NodeName, standby.Node)
	foundBy(t, s, "app-0")
	if task, err := node.FindTask(s.Namespace, "app-0", "main"); err == nil {
		t.Fatalf("the old container %s still runs", task.ID)
	}
	t.Log(s.WaitEvent("data", volume.EventFailedOver))
	soak.Survived(t, "the loss of a primary's disk", 1)
}

func TestSoakFailoverOfADeletedNodeRecreatesOneReplica(t *testing.T) {
	needLong(t)
	s := parallel(t)
	node, recreate := s.AddNode(harness.NodeConfig{}), harness.Annotated("onNodeLoss", "recreate")
	s.CreateClaim("data-app-0", recreate, harness.SelectedNode(s.SharedNodes(1)[0]))
	s.CreateClaim("data-app-1", recreate, harness.SelectedNode(node))
	template := harness.NewPod("app", harness.Tolerate(node))
	template.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	_, err := s.Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "app"},
		Spec: appsv1.StatefulSetSpec{
			Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: template.Labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: template.Labels}, Spec: template.Spec,
			},
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*harness.NewClaim("data")},
		},
	}, metav1.CreateOptions{})
	s.Must(err)
	pod, claim := s.WaitRunning("app-1"), s.Claim("data-app-1").UID
	for _, name := range []string{"app-0", "app-1"} {
		s.Exec(name, "echo kept >/data/file")
	}

	node.Kill()
	kubectl(s, "delete", "node", node.Name)

	equal(t, "the pod has left", waitSuccessor(s, pod).Spec.NodeName != node.Name, true)
	equal(t, "its files", s.Exec("app-1", "ls -A /data"), "")
	equal(t, "its claim", s.Claim("data-app-1").UID, claim)
	equal(t, "the other replica's file", s.Exec("app-0", "cat /data/file"), "kept")
	soak.Survived(t, "the deletion of a replica's node", 1)
}

func TestSoakFailoverByHandWhenOnlyAStandbyIsLeft(t *testing.T) {
	needLong(t)
	s := parallel(t)
	lost, left := s.AddNode(harness.NodeConfig{}), s.AddNode(harness.NodeConfig{})
	s.CreateClaim("data", harness.SelectedNode(lost))
	s.RunStatefulPod("app", harness.Mount("data"), harness.OnAny(lost, left))
	s.Exec("app-0", "echo kept >/data/file")
	kubectl(s, "--namespace", s.Namespace, "annotate", "pvc", "data", "localpath.csi/standby=5s")
	equal(t, "the standby's node", s.WaitStandby("data").Node, left.Name)
	v := s.WaitVolume("data")

	// What a new cluster would have: the standby's node, and no object of the claim.
	left.Kill()
	lost.Kill()
	kubectl(s, "patch", "pv", v.PV.Name, "--patch", `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`)
	kubectl(s, "--namespace", s.Namespace, "delete", "statefulset/app", "pod/app-0", "--force", "--ignore-not-found")
	s.DeleteClaim("data")
	kubectl(s, "delete", "pv/"+v.PV.Name, "node/"+lost.Name)
	left.Boot()
	left.WaitDriver()
	s.Eventually("the node to list the claim", func() error {
		if kubectl(s, "get", "localpathnode", left.Name, "--output=jsonpath={.status.keptData.claims}") == "" {
			return errors.New("it lists none")
		}
		return nil
	})

	s.CreateClaim("data")
	s.CreatePod("reader", harness.Mount("data"), harness.On(left))
	s.WaitEvent("data", "ProvisioningFailed", "kubectl localpath recover")
	said, hints, _ := s.PluginStreams("recover", "--dry-run", "--namespace", s.Namespace, "--node-timeout=30s")
	contains(t, "recover", said+hints, left.Name+":"+v.Path)
	localpath(s, "recover", left.Name+":"+v.Path, "--yes")
	s.WaitRunning("reader")
	equal(t, "the file", s.Exec("reader", "cat /data/file"), "kept")
	soak.Survived(t, "the loss of a primary's node together with its PV and claim", 1)
}

// Each line of the list names a file by its sum. The newest four must be there, and none may differ from its name.
const checkedWriter = `cd /data; touch list; rm -f new
	for sum in $(tail -n 4 list) $(ls | grep -v list); do
		[ "$(md5sum <$sum)" = "$sum  -" ] || echo "torn: $sum"
	done
	echo "found $(wc -l <list)"
	while :; do
		head -c 1048576 /dev/urandom >new; sum=$(md5sum <new); sum=${sum%% *}; sync new
		mv new $sum; sync .; echo $sum >>list; sync list
		[ $(wc -l <list) -le 8 ] || rm -f $(tail -n 9 list | head -n 1)
		sleep 0.2
	done`

func TestSoakPowerCutsOfAGuestWithAStandby(t *testing.T) {
	needLong(t)
	s, random := alone(t), rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0))
	first, guest := s.AddNode(harness.NodeConfig{}), s.NewNode(harness.NodeConfig{Guest: true})
	third := s.AddNode(harness.NodeConfig{})
	kubectl(s, "cordon", third.Name)
	guest.Boot()
	s.Slowly(guest.WaitDriver)
	s.CreateClaim("data", harness.SelectedNode(first),
		harness.Annotated("standby", "5s"), harness.Annotated("maxDataLoss", "1h"))
	pod := s.RunStatefulPod("app", harness.Mount("data"), harness.Script(checkedWriter),
		harness.OnAny(first, guest, third))
	failOver := func(from, to *harness.Node) {
		lines := number(s, s.Exec("app-0", "wc -l </data/list"))
		equal(t, "the standby's node", s.WaitStandby("data").Node, to.Name)
		cut := func(node *harness.Node) {
			time.Sleep(time.Duration(random.Int64N(int64(5 * time.Second))))
			node.Kill()
		}
		if to == guest { // both die in the middle of rounds
			cut(guest)
			from.Kill()
			guest.Boot()
		} else {
			cut(from)
		}
		from.TaintOutOfService()
		s.Slowly(func() { pod = waitSuccessor(s, pod) })
		equal(t, "the pod's node", pod.Spec.NodeName, to.Name)
		var log string
		s.Eventually("the pod's check", func() error {
			if log = kubectl(s, "--namespace", s.Namespace, "logs", "app-0"); !strings.Contains(log, "found") {
				return fmt.Errorf("it says %q", log)
			}
			return nil
		})
		if found, ok := strings.CutPrefix(log, "found "); !ok || number(s, found) < lines {
			t.Fatalf("the pod says %q, and the standby had %d lines", log, lines)
		}
	}
	failOver(first, guest)
	kubectl(s, "uncordon", third.Name)
	failOver(guest, third)
	soak.Survived(t, "a power cut of a virtual machine that has a standby or its primary", 2)
}
