//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// stamping appends the time to /CLAIM/stamps ten times a second, and logs each line once it is synced.
func stamping(claim string) []harness.PodOption {
	return []harness.PodOption{harness.Mount(claim), harness.Script(`cd /` + claim + `
		touch stamps; cp stamps /tmp/found; cut -d' ' -f1 /proc/uptime >/tmp/began
		while :; do now=$(cut -d' ' -f1 /proc/uptime); echo $now >>stamps; sync stamps; echo $now; sleep 0.1; done`)}
}

func lastStamp(t *testing.T, stamps string) float64 {
	t.Helper()
	last, err := strconv.ParseFloat(stamps[strings.LastIndex(stamps, "\n")+1:], 64)
	if err != nil {
		t.Fatal(err)
	}
	return last
}

// foundBy gives the last stamp that a pod has found at its start, and when that was.
func foundBy(t *testing.T, s *harness.Scenario, pod string) (last, began float64) {
	t.Helper()
	began = lastStamp(t, s.Exec(pod, "until [ -s /tmp/began ]; do sleep 0.1; done; cat /tmp/began"))
	return lastStamp(t, s.Exec(pod, "cat /tmp/found")), began
}

func waitGuarded(s *harness.Scenario, node *harness.Node) {
	s.Eventually("the node's promise to stop its pods", func() error {
		if kubectl(s, "get", "localpathnode", node.Name, "--output=jsonpath={.status.guarded}") == "" {
			return errors.New("it has made none")
		}
		return nil
	})
}

func TestATaintedNodeGivesWayToStandbysAndBackups(t *testing.T) {
	s := parallel(t)
	useBucket(t, s)
	node := s.AddNode(harness.NodeConfig{})
	here := harness.SelectedNode(node)
	class := s.CreateClass(harness.Parameters(map[string]string{"standby": "5s", "maxDataLoss": "1h"}))
	s.CreateClaim("data", here, harness.Class(class), harness.Size("256Mi"))
	s.CreateClaim("log", here, harness.Class(harness.SizedClass), harness.Size("320Mi"))
	s.CreateClaim("backed", here, harness.Annotated("onNodeLoss", "restore"))
	s.CreateClaim("plain", here)
	oldDB := s.RunStatefulPod("db", s.PostgresOn("data"), harness.LogOn("log"), harness.Tolerate(node))
	oldApp := s.RunStatefulPod("app", harness.Mount("backed"), harness.Tolerate(node))
	s.Exec("app-0", "echo kept >/backed/file")
	localpath(s, "backup", "backed")
	claims := fmt.Sprint(s.Claim("data").UID, s.Claim("log").UID, s.Claim("backed").UID)

	db := s.WaitPostgres("db-0")
	db.Rest = 20 * time.Millisecond
	commits := db.StartCommitting()
	safe := commits.WaitMore(100)
	standby := s.WaitStandby("data")
	equal(t, "the standby of the pod's other claim", s.WaitStandby("log").Node, standby.Node)
	contains(t, "the volumes", localpath(s, "volumes"), "STANDBY")
	old := s.WaitVolume("data")
	node.KillDuringCopies()
	commits.Stop()
	s.Must(os.WriteFile(node.File(old.Path+"/only-here"), []byte("written last"), 0o644))
	tainted := time.Now()
	untaint := node.TaintOutOfService()

	equal(t, "the database's node", waitSuccessor(s, oldDB).Spec.NodeName, standby.Node)
	t.Logf("the pod ran %s after the taint", time.Since(tainted))
	rows := s.WaitPostgres("db-0").Check(safe)
	t.Log(s.WaitEvent("data", volume.EventFailedOver, "standby"))
	equal(t, "the application has left", waitSuccessor(s, oldApp).Spec.NodeName != node.Name, true)
	equal(t, "its file", s.Exec("app-0", "cat /backed/file"), "kept")
	equal(t, "the claims", fmt.Sprint(s.Claim("data").UID, s.Claim("log").UID, s.Claim("backed").UID), claims)
	equal(t, "the node of a claim that asks for nothing", s.WaitVolume("plain").Node.Name, node.Name)
	explained, _, _ := s.PluginStreams("explain", "plain", "--namespace", s.Namespace, "--node-timeout=5s")
	contains(t, "explain", explained, "onNodeLoss")

	node.Boot()
	untaint()
	_, command, _ := strings.Cut(s.WaitEvent("data", volume.EventOldCopyKept), "kubectl localpath ")
	s.Eventually("the command of the event", func() error { // the driver's pod may still look as it did
		_, err := s.Plugin(append(strings.Fields(command), "--yes", "--node-timeout=30s")...)
		return err
	})
	s.RunPod("reader", harness.Mount("data-old"), harness.Tolerate(node))
	equal(t, "what only the old node had", s.Exec("reader", "cat /data-old/only-here"), "written last")

	next, before := s.WaitStandby("data"), s.Pod("db-0")
	t.Log(localpath(s, "failover", "data"))
	equal(t, "the node after a switch-over", waitSuccessor(s, before).Spec.NodeName, next.Node)
	s.WaitPostgres("db-0").Check(rows)
}

func TestAPlainDrainTakesVolumesAlong(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	here := harness.SelectedNode(node)
	s.CreateClaim("standby", here, harness.Annotated("standby", "1h"))
	s.CreateClaim("moved", here, harness.Annotated("onDrain", "move"), harness.Class(harness.SizedClass))
	s.CreateClaim("stays", here)
	pods, volumes := map[string]*corev1.Pod{}, map[string]harness.Volume{}
	for _, name := range []string{"standby", "moved", "stays"} {
		pods[name] = s.RunStatefulPod(name, append(stamping(name), harness.Tolerate(node))...)
		volumes[name] = s.WaitVolume(name)
	}
	s.WaitEvent("standby", volume.EventProtected)
	logs := map[string]func() string{"standby": s.FollowLog("standby-0"), "moved": s.FollowLog("moved-0")}

	kubectl(s, "drain", node.Name, "--ignore-daemonsets")
	node.Kill()

	for name, log := range logs {
		equal(t, name+" has left", waitSuccessor(s, pods[name]).Spec.NodeName != node.Name, true)
		found, began := foundBy(t, s, name+"-0")
		if acknowledged := lastStamp(t, log()); found < acknowledged {
			t.Errorf("%s has its writes up to %v, and had acknowledged %v", name, found, acknowledged)
		}
		t.Logf("%s wrote nothing for %.1f s", name, began-found)
	}
	equal(t, "the node of the claim that asks for nothing", s.WaitVolume("stays").Node.Name, node.Name)

	moved, standby := s.WaitVolume("standby"), s.Node(s.WaitStandbyOf("standby", time.Time{}).Node)
	kubectl(s, "--namespace", s.Namespace, "delete", "statefulset", "standby")
	s.DeleteClaim("standby")
	s.WaitErased(moved)
	s.WaitNoTrace(standby, harness.DefaultDisk, moved.PV.Name)
}

func TestANodeThatIsCutOffStopsItsPodsBeforeTheStandbyServes(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{})
	s.CreateClaim("data", harness.SelectedNode(node),
		harness.Annotated("standby", "10s"), harness.Annotated("failover", "auto"))
	pod := s.RunStatefulPod("app", append(stamping("data"), harness.Tolerate(node))...)
	old := s.WaitVolume("data")
	waitGuarded(s, node)
	node.DeleteDriverPod()
	node.WaitDriver()
	standby := s.WaitStandby("data")
	waitGuarded(s, node)

	driver := node.WaitTask(harness.DriverNamespace, "localpath-csi-node", "driver")
	cut := lastStamp(t, old.ReadFile("stamps"))
	heal := node.CutOff()
	driver.Signal("STOP") // the promise holds without the driver

	equal(t, "the pod's node", waitSuccessor(s, pod).Spec.NodeName, standby.Node)
	found, began := foundBy(t, s, "app-0")
	stopped := lastStamp(t, old.ReadFile("stamps"))
	t.Logf("after the cut the old pod wrote for %.0f s, and the new one began at %.0f s", stopped-cut, began-cut)
	if stopped <= cut || stopped >= began || found > stopped {
		t.Fatalf("cut at %v, the old pod wrote until %v; the new one began at %v with %v", cut, stopped, began, found)
	}
	t.Log(s.WaitEvent("data", volume.EventFailedOver))

	driver.Signal("CONT")
	heal()
	s.WaitEvent("data", volume.EventOldCopyKept)
	kept := node.Run(`tail -n 1 "$1/.localpath/trash/$2/stamps"`, old.Disk(), old.PV.Spec.CSI.VolumeHandle)
	equal(t, "the last write of the old copy", lastStamp(t, kept), stopped)
}
