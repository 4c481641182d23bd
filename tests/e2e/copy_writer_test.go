//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// rounds is a claim, and a pod of the same name in which the program in ./rounds writes to it.
type rounds struct {
	t       *testing.T
	s       *harness.Scenario
	node    *harness.Node
	program harness.PodOption
	roundsKind
}

type roundsKind struct {
	name, cells string // cells is "files" or "mapped"
	claim       harness.ClaimOption
	block       bool
}

var (
	softFiles   = roundsKind{"soft-files", "files", harness.Class(harness.ShippedClass), false}
	softMapped  = roundsKind{"soft-mapped", "mapped", harness.Class(harness.ShippedClass), false}
	hardFiles   = roundsKind{"hard-files", "files", harness.Class(harness.SizedClass), false}
	hardMapped  = roundsKind{"hard-mapped", "mapped", harness.Class(harness.SizedClass), false}
	blockMapped = roundsKind{"block-mapped", "mapped", rawBlock, true}
)

func rawBlock(claim *corev1.PersistentVolumeClaim) {
	harness.Class(harness.SizedClass)(claim)
	harness.Block(claim)
}

func startRounds(t *testing.T, s *harness.Scenario, node *harness.Node, kinds ...roundsKind) (all []rounds) {
	t.Helper()
	s.NeedLab("its pods run a program from this machine")
	program := filepath.Join(t.TempDir(), "rounds")
	build := exec.Command("go", "build", "-tags=e2e", "-o", program, "./rounds")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, kind := range kinds {
		r := rounds{
			t, s, node, harness.MountSource("rounds",
				corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: program}}), kind,
		}
		r.create(r.name, harness.Script("exec /rounds write "+r.target(r.name)))
		all = append(all, r)
	}
	for _, r := range all {
		s.WaitRunning(r.name)
		r.waitPast(1)
	}
	return all
}

func (r rounds) create(name string, script harness.PodOption, options ...harness.ClaimOption) {
	r.s.CreateClaim(name, append(options, r.claim, harness.Size("64Mi"))...)
	attach := harness.Mount(name)
	if r.block {
		attach = harness.Device(name)
	}
	r.s.CreatePod(name, harness.On(r.node), r.program, attach, script)
}

// target is the program's last two arguments in a pod.
func (r rounds) target(pod string) string {
	switch {
	case r.block:
		return "mapped /dev/" + pod
	case r.cells == "mapped":
		return "mapped /" + pod + "/cells"
	default:
		return "files /" + pod
	}
}

// now is the writer's present round, or 0 before its first.
func (r rounds) now() int {
	round, _ := strconv.Atoi(r.s.Exec(r.name, "/rounds check "+r.target(r.name)+" || true")) // a live row reads as torn
	return round
}

func (r rounds) waitPast(round int) {
	r.s.Eventually(r.name+" to write on", func() error {
		if now := r.now(); now <= round {
			return fmt.Errorf("it is at round %d", now)
		}
		return nil
	})
}

// copyAs makes a claim from a source, and a pod to read it.
func (r rounds) copyAs(name string, source harness.ClaimOption) {
	r.create(name, harness.Script("exec sleep 2147483647"), source)
}

// checkCopy checks that a copy is of one instant, and of none before a round.
func (r rounds) checkCopy(name string, since int) {
	r.t.Helper()
	r.s.WaitRunning(name)
	round, err := strconv.Atoi(r.s.Exec(name, "/rounds check "+r.target(name)))
	r.s.Must(err)
	if round < since-1 {
		r.t.Fatalf("%s is of round %d, but was asked for in round %d", name, round, since)
	}
}

func TestCopiesUnderAWriterAreOfOneInstant(t *testing.T) {
	s := parallel(t)
	writers := startRounds(t, s, s.SharedNodes(1)[0], softFiles, softMapped, hardFiles, hardMapped, blockMapped)
	since := map[string]int{}
	for _, w := range writers {
		since[w.name] = w.now()
		s.CreateSnapshot(w.name, w.name, harness.ShippedSnapshotClass)
		w.copyAs(w.name+"-clone", harness.CloneOf(w.name))
	}
	for _, w := range writers {
		s.WaitSnapshot(w.name)
		w.copyAs(w.name+"-restored", harness.FromSnapshot(w.name))
	}
	for _, w := range writers {
		w.checkCopy(w.name+"-clone", since[w.name])
		w.checkCopy(w.name+"-restored", since[w.name])
		w.waitPast(w.now())
	}
	deletePods(s)
}

// deletePods frees the loop devices of raw block volumes, which would outlive the lab.
func deletePods(s *harness.Scenario) {
	kubectl(s, "--namespace", s.Namespace, "delete", "pods", "--all")
}

func TestSnapshotThatMayNotPauseWaitsForItsWriterToStop(t *testing.T) {
	s := parallel(t)
	w := startRounds(t, s, s.SharedNodes(2)[1], softFiles)[0]
	s.CreateSnapshot("patient", w.name, s.CreateSnapshotClass("0", "Delete"))

	t.Log(s.WaitEvent("patient", "SnapshotFailed", "maxPause"))
	equal(t, "readyToUse under the writer", s.SnapshotReady("patient"), false)

	last := w.now()
	s.DeletePod(w.name)
	s.WaitSnapshot("patient")
	w.copyAs("restored", harness.FromSnapshot("patient"))
	w.checkCopy("restored", last)
}

// killDuringPause stops the driver again and again while it has a pause noted. Once the writer is seen to stand still,
// it kills every process of the driver's pod, and keeps the kubelet from starting another until the writer goes on.
// It prints "killed" then, "frozen" if the writer does not go on, and "missed" if the pause ends first.
const killDuringPause = `pid() { ctr -n k8s.io tasks list | awk -v id="${1#containerd://}" '$1 == id {print $2}'; }
	driver=$(pid "$1") cell=/proc/$(pid "$2")/root${3#* }
	noted() { [ "$(head -c 2 /var/lib/localpath-state/pause.json 2>/dev/null)" = '{"' ]; }
	round() { od -An -N8 -tu8 "$cell"; }
	kubelet=$(cat /run/kubelet.pid)
	trap 'kill -CONT $kubelet $driver 2>/dev/null || true' EXIT
	kill_pod() {
		kill -STOP $kubelet
		kill -KILL $(find /sys/fs/cgroup -path "*/pod$1/*" -name cgroup.procs -exec cat {} + | sort -u) || true
		for _ in $(seq 200); do [ "$(round)" = "$before" ] || { echo killed; exit; }; sleep 0.1; done
		echo frozen; exit
	}
	touch /run/watching
	until noted || [ -e /run/give-up ]; do :; done
	while kill -STOP $driver && noted; do
		before=$(round); sleep 0.1
		if [ "$(round)" = "$before" ] && sleep 1 && [ "$(round)" = "$before" ]; then kill_pod "$4"; fi
		kill -CONT $driver; sleep 0.002
	done
	echo missed`

func TestDriverKilledDuringAPause(t *testing.T) {
	s := parallel(t)
	node := s.AddNode(harness.NodeConfig{NoBackOff: true})
	class := s.CreateSnapshotClass("5m", "Delete")
	// The first has its pod frozen, and the second its filesystem.
	for _, w := range startRounds(t, s, node, softMapped, hardMapped) {
		var snapshot, outcome string
		since := w.now()
		for attempt := 0; outcome != "killed"; attempt++ {
			if attempt == 30 {
				t.Fatalf("no pause of %s was caught", w.name)
			}
			snapshot = fmt.Sprintf("%s-%d", w.name, attempt)
			if outcome = snapshotUnderKiller(s, w, snapshot, class); outcome == "frozen" {
				t.Fatalf("%s stayed frozen until the driver was back", w.name)
			}
		}
		w.waitPast(w.now())
		w.copyAs(snapshot, harness.FromSnapshot(snapshot))
		w.checkCopy(snapshot, since)
		equal(t, "restarts of "+w.name, harness.Container(s.Pod(w.name), "main").RestartCount, 0)
	}
}

func snapshotUnderKiller(s *harness.Scenario, w rounds, snapshot, class string) string {
	w.node.Run("rm -f /run/watching /run/give-up")
	w.node.WaitDriver()
	pod := w.node.DriverPod()
	driver, writer := harness.Container(pod, "driver"), harness.Container(s.Pod(w.name), "main")
	outcome := make(chan string, 1)
	go func() {
		out, err := w.node.TryRun(killDuringPause, driver.ContainerID, writer.ContainerID, w.target(w.name),
			string(pod.UID))
		if err != nil {
			out = err.Error()
		}
		outcome <- out
	}()
	w.node.Run("until [ -e /run/watching ]; do sleep 0.05; done")
	s.CreateSnapshot(snapshot, w.name, class)
	s.WaitSnapshot(snapshot)
	w.node.Run("touch /run/give-up")
	out := strings.TrimSpace(<-outcome)
	w.t.Logf("%s: %s", snapshot, out)
	return out
}
