package pause

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const driverGroup = "kubepods/pod" + uidB + "/driver"

// killContainer kills as a runtime does: every process in the driver's cgroup.
func (n *node) killContainer() {
	pids, err := os.ReadFile(filepath.Join(n.cgroups, driverGroup, "cgroup.procs"))
	must(n.t, err)
	for text := range strings.FieldsSeq(string(pids)) {
		pid, err := strconv.Atoi(text)
		must(n.t, err)
		must(n.t, unix.Kill(pid, unix.SIGKILL))
	}
}

func TestWritersRunAgainThoughNoDriverComesBack(t *testing.T) {
	check := func(t *testing.T, n *node, what string, w writer) {
		if said, _ := n.startDriver(what, driverGroup); said != "paused" {
			t.Fatalf("the driver said %q", said)
		}
		w.wantStill()
		start := time.Now()
		n.killContainer()
		if w.wantRunning(); time.Since(start) > ample/2 {
			t.Error("the writer was held until the limit")
		}
	}
	onEachVersion(t, func(t *testing.T, n *node) { check(t, n, uidA, n.startPod(groupA)) })
	onEachFilesystem(t, func(t *testing.T, n *node, disk image) {
		check(t, n.withCgroups(""), disk.Path, disk.startWriter())
	})
}

func TestTheWatchdogEndsThePauseOfADriverThatHangs(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		pod := n.startPod(groupA)
		h := &podHold{host: openDir(t, n.root, nil), pods: map[string]bool{uidA: true}}
		_, err := h.prepare()
		must(t, err)
		defer h.close()
		w, err := startWatchdog(h.host)
		must(t, err)
		defer w.stop()
		must(t, h.freeze(t.Context()))
		pod.wantStill()
		must(t, w.watch(h.note(), time.Millisecond))
		pod.wantRunning()
	})
}

func TestAWatchdogLivesOnlyDuringAPause(t *testing.T) {
	n := newNode(t).withCgroups("")
	n.makeGroup(groupA)
	wantWatchdogs := func(want int) {
		pids, err := os.ReadFile(filepath.Join(n.cgroups, "cgroup.procs"))
		if found := strings.Fields(string(pids)); err != nil || len(found) != want {
			t.Errorf("the root cgroup has processes %q, want %d: %v", found, want, err)
		}
	}
	p := n.open()
	wantWatchdogs(0)
	_, err := p.Pods(t.Context(), mountsOf(uidA), ample, do(func() { wantWatchdogs(1) }))
	must(t, err)
	wantWatchdogs(0)
}

// killWatchdog ends the watchdog of a driver process, if it has one, as a pod without hostPID would lose it.
func killWatchdog(t *testing.T, driver int) {
	testenv.NeedProgram(t, "pgrep")
	child, _ := exec.Command("pgrep", "--parent", strconv.Itoa(driver)).Output()
	if pid, err := strconv.Atoi(strings.TrimSpace(string(child))); err == nil {
		must(t, unix.Kill(pid, unix.SIGKILL))
	}
}
