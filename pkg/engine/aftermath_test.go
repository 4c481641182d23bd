package engine

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// These are of what one fault leaves for the next call, or for the next fault.

func TestAVolumeIsMountedOnlyOnceItIsDurablyConfirmed(t *testing.T) {
	testenv.NeedRoot(t)
	for _, restart := range []bool{false, true} {
		n, f := newNode(t), &fault{err: unix.EIO}
		n.options.hook, n.options.Cluster = f.hook, owners{}
		n.restart()
		v := n.create("v", claimed("v")...)
		sync := "sync " + n.options.StateDir + "/new"
		f.arm(2)
		err := n.Publish(PublishRequest{ID: v.ID, Target: n.target("t")})
		if steps := f.arm(0); err == nil || steps[1] != sync {
			t.Fatalf("the steps %q gave %v", steps, err)
		}
		if restart {
			n.restart()
		}
		n.mount(v, "t")
		if steps := f.arm(0); !slices.Contains(steps, sync) {
			t.Errorf("a power cut could bring the mark back after %q", steps)
		}
	}
}

func TestAVolumeWhoseDiskHasBeenElsewhereIsSparedAfterAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		n.options.Cluster = owners{}
		n.restart()
		v, err := n.tryCreate("v", 1, claimed("v")...)
		testenv.Must(n.t, err)
		n.stop()
		other := newNode(n.t, n.disk)
		other.options.Node = "other"
		other.restart()
		other.stop()
		during(func() { _ = n.tryRestart() })
		n.restart()
		testenv.Must(n.t, n.DeleteIfNew(v.ID))
		_, err = n.Get(v.ID)
		testenv.Must(n.t, err)
	})
}

func TestADiskRemembersItsLastNodeAfterAPowerCut(t *testing.T) {
	r := startRig(t, "ext4")
	r.options.Node = "other"
	r.restart()
	r.cutPower()
	r.powerOn()
	testenv.WantFile(t, r.disk+"/.localpath/lock", "other\n\n")
}

func TestTheFirstStartSurvivesAFaultAtEveryStep(t *testing.T) {
	atEveryStep(t, func(n *node, during func(func())) {
		n.stop()
		testenv.Must(n.t, errors.Join(os.RemoveAll(n.disk), os.RemoveAll(n.options.StateDir)))
		during(func() { _ = n.tryRestart() })
		n.restart()
		v := n.create("v")
		n.restart()
		n.wantIntact(v)
		n.wantOnly("v")
	})
}

func TestAPurgeThatWasNeverSyncedErasesNothingUntilItIs(t *testing.T) {
	n, f := newNode(t), &fault{err: unix.EIO, lasting: true}
	n.options.hook = f.hook
	n.restart()
	v := n.create("v", "archiveOnDelete", "true")
	testenv.Must(t, n.Delete(v.ID))
	f.arm(2)
	if n.Purge(v.ID) == nil {
		t.Fatal("the purge needs no sync")
	}
	n.stop()
	f.arm(0)
	n.restart()
	n.wantOnly()
	trashed := n.disk + "/.localpath/trash/" + string(v.ID)
	steps := f.arm(0)
	if !slices.Contains(steps[:slices.Index(steps, "remove "+trashed)], "sync "+trashed+".json") {
		t.Errorf("a power cut could leave half of it to be restored:\n%s", strings.Join(steps, "\n"))
	}
}

func TestRemovingAStraySurvivesAFaultAtEveryStep(t *testing.T) {
	t.Parallel() // it mostly waits for retries
	atEveryStep(t, func(n *node, during func(func())) {
		testenv.Write(n.t, n.disk+"/stray/file", "x")
		during(func() { _ = n.RemoveStray(n.disk + "/stray") })
		if listed := n.List(); len(listed) > 0 {
			n.t.Fatalf("the stray has become the volume %s", listed[0].ID)
		}
		testenv.Eventually(n.t, func() error { return n.RemoveStray(n.disk + "/stray") })
		n.wantOnly()
	})
}

func TestATargetIsRemovedWhenAPowerCutHasEmptiedItsNote(t *testing.T) {
	n := startNode(t)
	v := n.create("v")
	target, notes := n.mount(v, "t"), n.options.StateDir+"/mounts/"
	noted, err := os.ReadDir(notes)
	testenv.Must(t, err)
	testenv.Must(t, errors.Join(unix.Unmount(target, 0), os.Truncate(notes+noted[0].Name(), 0)))
	testenv.Must(t,
		errors.Join(n.Unpublish(v.ID, target), testenv.Holds(n.base, "disk", "state"), testenv.Holds(notes)))
}

// A loop device that stayed attached would keep the disk from being unmounted and repaired.
func TestPodsEndAndLetGoOfADiskThatHasFailed(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs"} {
		t.Run(fstype, func(t *testing.T) {
			r := startRig(t, fstype)
			r.options.StateDir = r.base + "/state"
			r.restart()
			tenant := r.newTenant("")
			for _, k := range []kind{softKind, rawKind, ext4Kind, xfsKind} {
				tenant.do(tenant.creating(k.name, fresh(k, false)))
				tenant.do(tenant.writing(k.name))
			}
			r.cutPower()
			for _, p := range tenant.promises {
				testenv.Must(t, r.endPod(p.id, r.podOf(p.id)))
			}
			testenv.Must(t, testenv.Holds(r.base, "state"))
			testenv.Eventually(t, func() error { return testenv.NoLoops(t, r.disk) })
			r.reboot()
			testenv.Must(t, tenant.audit())
		})
	}
}
