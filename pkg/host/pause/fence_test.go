package pause

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const shortPermit = 500 * time.Millisecond

func permit(length time.Duration, uids ...string) map[string]Permit {
	return map[string]Permit{"volume": {MountPoints: mountsOf(uids...), Until: time.Now().Add(length)}}
}

// onEachGuardedNode ends the deadman that a test leaves, before the pods are cleared away.
func onEachGuardedNode(t *testing.T, test func(t *testing.T, n *node)) {
	onEachVersion(t, func(t *testing.T, n *node) {
		t.Parallel()
		defer n.killDeadman()
		test(t, n)
	})
}

func (n *node) deadman() int {
	state, err := os.Open(n.state)
	must(n.t, err)
	defer state.Close()
	pid, err := otherDeadman(state)
	must(n.t, err)
	return pid
}

func (n *node) killDeadman() {
	if pid := n.deadman(); pid != 0 {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	n.await("the deadman's end", func() bool { return n.deadman() == 0 })
}

func (n *node) await(what string, done func() bool) {
	n.t.Helper()
	testenv.Eventually(n.t, func() error {
		if !done() {
			return errors.New("still waiting for " + what)
		}
		return nil
	})
}

// wantFrozen waits until the writer in groupA has stopped.
func (n *node) wantFrozen(w writer) {
	n.t.Helper()
	file, line := "cgroup.events", "frozen 1"
	if n.v1 {
		file, line = "freezer.state", "FROZEN"
	}
	n.await("the freeze", func() bool {
		text, _ := os.ReadFile(filepath.Join(n.cgroups, groupA, file))
		return strings.Contains(string(text), line)
	})
	w.wantStill()
}

func (n *node) wantA(frozen bool, when string) {
	n.t.Helper()
	if n.groupAFrozen() != frozen {
		n.t.Fatalf("%s: frozen is %t", when, !frozen)
	}
}

func (w writer) dead() bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", w.pid))
	return err != nil || strings.Contains(string(status), "(zombie)")
}

func TestAPodRunsOnlyWhileAllItsPermitsHold(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod, bystander, p := n.startPod(groupA), n.startPod(groupB), n.open()
		must(t, p.Guard(permit(shortPermit, uidA)))
		pod.wantRunning()
		n.wantFrozen(pod)
		bystander.wantRunning()
		n.setFrozen(groupA, false)
		n.wantFrozen(pod)

		permits := permit(ample, uidA, uidB)
		must(t, p.Guard(permits))
		n.wantA(false, "renewed")
		permits["other"] = Permit{MountPoints: mountsOf(uidA)}
		must(t, p.Guard(permits))
		n.wantA(true, "with a zero time")
		bystander.wantRunning()

		must(t, p.Guard(nil))
		if pod.wantRunning(); n.deadman() != 0 {
			t.Error("a deadman runs with no permits")
		}
	})
}

func TestAPodThatStartsWithoutAPermitIsFrozen(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		n.makeGroup("kubepods")
		must(t, n.open().Guard(permit(0, uidA)))
		n.makeGroup(groupA)
		n.await("the freeze", n.groupAFrozen)
	})
}

func TestNoPermitsNeedNothing(t *testing.T) {
	n := newNode(t)
	p := n.open()
	must(t, os.Remove(n.root)) // no deadman could start
	must(t, errors.Join(p.Guard(nil), p.Guard(permit(0))))
	if files, err := os.ReadDir(n.state); err != nil || len(files) != 1 {
		t.Errorf("the state folder has %v: %v", files, err)
	}
	if err := p.Guard(permit(0, uidA)); err == nil || !strings.Contains(err.Error(), "cannot start") {
		t.Errorf("got %v", err)
	}
}

func TestGuardLeavesAnotherProgramsFreeze(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		n.startPod(groupA)
		n.setFrozen(groupA, true)
		p := n.open()
		must(t, errors.Join(p.Guard(permit(0, uidA)), p.Guard(permit(ample, uidA)), p.Guard(nil)))
		n.wantA(true, "after the permits")
	})
}

func TestAPauseAndTheGuardKeepEachOthersFreeze(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod, p := n.startPod(groupA), n.open()
		during := func(work func() error) {
			t.Helper()
			_, err := p.Pods(t.Context(), mountsOf(uidA), ample, func(context.Context) error {
				defer pod.wantStill()
				return work()
			})
			must(t, err)
		}
		during(func() error { return p.Guard(permit(0, uidA)) })
		n.wantA(true, "after a permit ran out in a pause")
		during(func() error { return nil })
		n.wantA(true, "after a pause without a permit")
		during(func() error { return p.Guard(nil) })
		pod.wantRunning()
		during(func() error { return errors.Join(p.Guard(permit(0, uidA)), p.Guard(permit(ample, uidA))) })
		pod.wantRunning()
	})
}

func TestPermitsOutliveTheDriverUntilTheNextTakesOver(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod := n.startPod(groupA)
		if said, _ := n.startDriver("guard "+uidA, driverGroup); said != "<nil>" {
			t.Fatalf("the driver said %q", said)
		}
		n.killContainer()
		n.wantFrozen(pod)

		first, size, p := n.deadman(), pod.size(), n.open()
		must(t, p.Guard(permit(0, uidA)))
		if pod.wantStill(); pod.size() != size || n.deadman() == first {
			t.Fatal("the pod ran, or the first deadman still does")
		}
		must(t, p.Guard(permit(shortPermit, uidA)))
		p.Close()
		wantError(t, p.Guard(nil), context.Canceled, "")
		p = n.open()
		n.wantFrozen(pod)
		must(t, p.Guard(nil))
		if pod.wantRunning(); n.deadman() != 0 {
			t.Error("a deadman is left")
		}
	})
}

func TestADeadmanThatIsKilledIsReplaced(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod, p := n.startPod(groupA), n.open()
		must(t, p.Guard(permit(ample, uidA)))
		n.killDeadman()
		must(t, p.Guard(permit(0, uidA)))
		n.wantFrozen(pod)
		p.Close()
		n.killDeadman()
		must(t, n.open().Guard(nil))
		pod.wantRunning()
	})
}

func TestAFrozenPodCanBeDeletedWithNoDriverAndTheDeadmanThenEnds(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod, second, p := n.startPod(groupA), n.startPod(groupA), n.open()
		must(t, p.Guard(permit(0, uidA)))
		p.Close()
		n.wantFrozen(pod)
		size := second.size()
		for _, w := range []writer{pod, second} {
			must(t, unix.Kill(-w.pid, unix.SIGKILL))
			n.await("the writer's end", w.dead)
		}
		if second.size() != size {
			t.Error("the second writer ran")
		}
		for _, name := range []string{groupA + "/container", groupA} {
			testenv.Eventually(t, func() error { return os.Remove(filepath.Join(n.cgroups, name)) })
		}
		n.await("the deadman's end", func() bool { return n.deadman() == 0 })
	})
}

func TestGuardSaysWhatItCannotEnforce(t *testing.T) {
	refused := func(t *testing.T, err error, why string) {
		t.Helper()
		if err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("got %v, want %q", err, why)
		}
	}
	plain := newNode(t)
	defer plain.killDeadman()
	refused(t, plain.open().Guard(permit(ample, uidA)), "no cgroup freezer")
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		pod, p := n.startPod(groupA), n.open()
		must(t, unix.Mount("", n.cgroups, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
		refused(t, p.Guard(permit(ample, uidA)), "cannot leave")
		must(t, unix.Mount("", n.cgroups, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
		must(t, p.Guard(permit(ample, uidA)))
		points := append([]string{"/mnt"}, mountsOf(uidA)...)
		refused(t, p.Guard(map[string]Permit{"volume": {MountPoints: points}}), "no pod's")
		n.wantFrozen(pod)
	})
}

func TestTheDriversOwnPodIsNeverFenced(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		for _, what := range []string{"kill ", "guard "} {
			if said, _ := n.startDriver(what+uidA, groupA+"/driver"); said != errOwnPod.Error() || n.deadman() != 0 {
				t.Errorf("%sgave %q", what, said)
			}
		}
	})
}

func TestKillEndsEveryProcessOfThePods(t *testing.T) {
	onEachGuardedNode(t, func(t *testing.T, n *node) {
		deep := groupA + strings.Repeat("/d", 12)
		pod, nested, bystander, p := n.startPod(groupA), n.startPod(deep), n.startPod(groupB), n.open()
		n.setFrozen(deep, true)
		must(t, p.Guard(permit(0, uidA)))
		n.wantFrozen(pod)
		size := pod.size() + nested.size()
		for range 2 {
			must(t, p.Kill(mountsOf(uidA, uidC)))
			for _, name := range []string{groupA, deep} {
				if pids, err := os.ReadFile(filepath.Join(n.cgroups, name, "container/cgroup.procs")); len(pids) > 0 {
					t.Fatalf("%s still has %q: %v", name, pids, err)
				}
			}
		}
		if pod.size()+nested.size() != size {
			t.Error("a frozen writer ran before it died")
		}
		n.await("the freeze", n.groupAFrozen)

		bystander.wantRunning()
		if p.Kill(append(mountsOf(uidB), "/mnt")) == nil {
			t.Error("a mount point that is no pod's gave no error")
		}
		n.await("the writer's end", bystander.dead)
	})
}

func TestKillFailsWhileAProcessCannotEnd(t *testing.T) {
	t.Parallel()
	n, disk := newNode(t).withCgroups(""), newImage(t, "ext4")
	pod, p := n.startPodOn(groupA, disk.Path), n.open()
	disk.freeze()
	testenv.Eventually(t, pod.blocked)
	err := p.Kill(mountsOf(uidA))
	disk.thaw()
	if err == nil || !strings.Contains(err.Error(), "not ended") {
		t.Errorf("got %v", err)
	}
	must(t, p.Kill(mountsOf(uidA)))
}
