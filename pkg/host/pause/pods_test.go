package pause

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	groupA = "kubepods/burstable/pod" + uidA
	groupB = "kubepods/pod" + uidB
)

func TestOnlyTheVolumesPodsAreHeldInEveryLayout(t *testing.T) {
	layouts := map[string]string{
		"cgroupfs":           "kubepods/besteffort/podUID",
		"guaranteed":         "kubepods/podUID",
		"cgroupfs in a root": "docker/0123/kubelet/kubepods/burstable/podUID",
		"systemd":            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_D.slice",
		"systemd guaranteed": "kubepods.slice/kubepods-podU_D.slice",
		"kind": "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/" +
			"kubelet-kubepods-besteffort-podU_D.slice",
		"mixed drivers": "system.slice/containerd.service/kubepods-burstable-podU_D.slice:cri-containerd:0123",
	}
	for name, layout := range layouts {
		t.Run(name, func(t *testing.T) {
			onEachVersion(t, func(t *testing.T, n *node) {
				if name == "mixed drivers" {
					n.makeGroup("kubepods.slice")
				}
				start := func(uid string) writer {
					return n.startPod(strings.NewReplacer("UID", uid, "U_D", strings.ReplaceAll(uid, "-", "_")).
						Replace(layout))
				}
				first, bystander, static := start(uidA), start(uidB), start(uidC)
				top := filepath.Join(n.cgroups, strings.Split(layout, "/")[0])
				must(t, unix.Mount(top, top, "", unix.MS_BIND, "")) // as kind does

				var worked time.Duration
				held, err := n.open().Pods(t.Context(), mountsOf(uidA, uidC), ample, do(func() {
					start := time.Now()
					first.wantStill()
					static.wantStill()
					bystander.wantRunning()
					worked = time.Since(start)
				}))
				if err != nil || worked == 0 || held < worked || n.noted() {
					t.Fatalf("held for %s around work of %s, noted %t: %v", held, worked, n.noted(), err)
				}
				first.wantRunning()
				static.wantRunning()
			})
		})
	}
}

func TestVersion2ServesWhereVersion1HasNoFreezer(t *testing.T) {
	n := newNode(t).withCgroups("unified")
	pod := n.startPod(groupA)
	_, err := n.open().Pods(t.Context(), mountsOf(uidA), ample, do(pod.wantStill))
	must(t, err)
}

func TestAPodCannotPoseAsAnother(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		impostor := n.startPod(groupB + "/container/" + groupA)
		held, err := n.open().Pods(t.Context(), mountsOf(uidA), ample, do(impostor.wantRunning))
		if held != 0 || err != nil {
			t.Fatalf("held for %s: %v", held, err)
		}
	})
}

func TestWritersThatCannotBeFoundAreNotTakenForHeld(t *testing.T) {
	refused := func(t *testing.T, n *node, points []string, limit time.Duration, why string) {
		t.Helper()
		_, err := n.open().Pods(t.Context(), points, limit, never(t))
		wantError(t, err, ErrCannotHold, why)
	}
	plain := newNode(t)
	testenv.Write(t, filepath.Join(plain.root, "sys/fs/cgroup/freezer", groupA, "freezer.state"), "FROZEN\n")
	refused(t, plain, mountsOf(uidA), ample, "no cgroup freezer")
	onEachVersion(t, func(t *testing.T, n *node) {
		refused(t, n, mountsOf(uidA), ample, "no kubepods cgroup")
		pod := n.startPod(groupA)
		refused(t, n, append(mountsOf(uidA), "/mnt/backup"), ample, `"/mnt/backup", which is no pod's`)
		refused(t, n, mountsOf(uidA), 0, "no pause is allowed")
		must(t, unix.Mount("", n.cgroups, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
		refused(t, n, mountsOf(uidA), ample, "read-only")
		if n.noted() {
			t.Error("a pod that was never frozen is still noted")
		}
		must(t, unix.Mount("", n.cgroups, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
		pod.wantRunning()
	})
}

func TestTheDriversOwnPodIsNeverFrozen(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		if said, _ := n.startDriver(uidA, groupA+"/driver"); !strings.Contains(said, "the driver's own pod") {
			t.Fatalf("the driver said %q", said)
		}
	})
}

func TestAPodThatStartsOrIsThawedMeanwhileSpoilsThePause(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		n.startPod(groupA)
		p := n.open()
		_, err := p.Pods(t.Context(), mountsOf(uidA), ample, do(func() { n.setFrozen(groupA, false) }))
		wantError(t, err, ErrCannotHold, "another program thawed")
		_, err = p.Pods(t.Context(), mountsOf(uidA, uidB), ample, do(func() { n.startPod(groupB) }))
		wantError(t, err, ErrCannotHold, "a pod started")
	})
}

func TestAPodMayEndDuringThePause(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		group := n.makeGroup(groupA)
		_, err := n.open().Pods(t.Context(), mountsOf(uidA), ample, func(context.Context) error {
			return os.Remove(group)
		})
		if err != nil || n.noted() {
			t.Fatalf("noted %t: %v", n.noted(), err)
		}
	})
}

func TestAnotherProgramsFreezeIsKept(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		n.makeGroup(groupA)
		ours := n.startPod(groupB)
		n.setFrozen(groupA, true)
		_, err := n.open().Pods(t.Context(), mountsOf(uidA, uidB), ample, do(ours.wantStill))
		must(t, err)
		ours.wantRunning()

		_, kill := n.startDriver(uidA, "")
		kill()
		n.open()
		if !n.groupAFrozen() {
			t.Fatal("the pod was thawed")
		}
	})
}

// A process that waits in the kernel, here for a frozen filesystem, is not frozen under version 2.
func TestWorkWaitsForTheLastProcessToStop(t *testing.T) {
	n, disk := newNode(t).withCgroups(""), newImage(t, "ext4")
	pod := n.startPodOn(groupA, disk.Path)
	disk.freeze()
	testenv.Eventually(t, pod.blocked)
	_, err := n.open().Pods(t.Context(), mountsOf(uidA), 100*time.Millisecond, never(t))
	wantError(t, err, ErrTooLong, "100ms")
	disk.thaw()
	pod.wantRunning()
}

func TestPodsOfAKilledDriverRunAgain(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		pod := n.startPod(groupA)
		said, kill := n.startDriver(uidA, "")
		if kill(); said != "paused" {
			t.Fatalf("the driver said %q", said)
		}
		pod.wantStill()
		n.open()
		if n.groupAFrozen() || n.noted() {
			t.Fatalf("after Open: frozen %t, noted %t", n.groupAFrozen(), n.noted())
		}
		pod.wantRunning()
	})
}

func TestANoteDoesNotThawALaterCgroupOfTheSameName(t *testing.T) {
	onEachVersion(t, func(t *testing.T, n *node) {
		group := n.makeGroup(groupA)
		_, kill := n.startDriver(uidA, "")
		kill()
		must(t, os.Remove(group))
		n.makeGroup(groupA)
		n.setFrozen(groupA, true)
		n.open()
		if !n.groupAFrozen() || n.noted() {
			t.Fatalf("after Open: frozen %t, noted %t", n.groupAFrozen(), n.noted())
		}
	})
}
