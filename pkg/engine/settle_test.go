package engine

import (
	"errors"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// stuckSwap is a Replace of three directories on two disks that a lasting fault has cut short. The first is alone on
// its disk. The last has its old data in the trash and nothing at its path, and the others are untouched.
type stuckSwap struct {
	*node
	group   []Volume
	began   time.Time
	failing atomic.Bool
}

func startStuckSwap(t *testing.T) *stuckSwap {
	testenv.NeedRoot(t)
	n := &stuckSwap{node: newNode(t, testenv.TempDir(t)+"/a", testenv.TempDir(t)+"/b")}
	n.options.hook = func(op, path string) error {
		if n.failing.Load() && op == "move" && strings.Contains(path, "-replaced-") &&
			!strings.HasSuffix(path, ".json") {
			return unix.EIO
		}
		return nil
	}
	n.restart()
	var replacements []Replacement
	for i, name := range []string{"first", "middle", "last"} {
		v := n.holding(name, kind{size: mebibyte, parameters: at(name, "nodePath", n.disks[min(i, 1)])}, "old")
		n.group, replacements = append(n.group, v), append(replacements, fromBackup(v, "new"))
	}
	n.began = time.Now().Truncate(time.Millisecond)
	n.failing.Store(true)
	if _, err := n.tryReplace(replacements...); err == nil {
		t.Fatal("it has not failed")
	}
	return n
}

func (n *stuckSwap) wantNoMounts(of ...Volume) {
	n.t.Helper()
	for _, v := range of {
		if n.tryMount(v) == nil {
			n.t.Fatalf("%s was mounted", v.Name)
		}
	}
}

func (n *stuckSwap) wantFinished(group ...Volume) {
	n.t.Helper()
	n.failing.Store(false)
	n.wantAge("new", group...)
	n.wantOldData(group, n.Trash(), n.began)
	n.wantEmptied()
}

// draftOf gives the draft that a volume's Swap names.
func (n *stuckSwap) draftOf(v Volume) volume.ID {
	all := n.List()
	return all[slices.IndexFunc(all, func(found Volume) bool { return found.ID == v.ID })].Swap.Draft
}

func TestNoOtherCallTouchesAnUnfinishedSwap(t *testing.T) {
	n := startStuckSwap(t)
	n.wantNoMounts(n.group...)
	for _, v := range n.group {
		draft := n.draftOf(v)
		_, reused := n.tryCreate("heir", 1, reusing(v.Path)...)
		_, snapshot := n.trySnapshot("s", v)
		_, restored := n.Restore(t.Context(), draft)
		_, again := n.tryReplace(fromBackup(v, "other"))
		for _, err := range []error{
			reused, snapshot, restored, again, n.Delete(v.ID), n.Disown(v.ID), n.Fence(v.ID), n.DeleteIfNew(v.ID),
			n.ReserveGrowth(v.ID, 1<<30), n.SetClaim(v.ID, v.Claim), n.Delete(draft), n.DeleteIncoming(draft),
			n.Capture(t.Context(), []volume.ID{v.ID}, nil),
		} {
			wantError(t, err, volume.ErrBusy)
		}
		_, err := n.Adopt(AdoptRequest{Name: "adopted", Path: v.HostPath()})
		wantError(t, err, volume.ErrRefused)
		testenv.Must(t, n.Purge(draft))
	}
	if strays, err := n.StrayPaths(); len(strays) > 0 || err != nil {
		t.Errorf("the strays are %q: %v", strays, err)
	}
	n.wantFinished(n.group...)
}

func TestASwapWaitsForADamagedRecordToBeMended(t *testing.T) {
	for _, of := range []string{"first", "last", "draft"} {
		t.Run(of, func(t *testing.T) {
			n := startStuckSwap(t)
			record := n.disks[1] + "/.localpath/volumes/" + n.draftOf(n.group[1]).Key() + ".json"
			if of != "draft" {
				record = n.group[map[string]int{"first": 0, "last": 2}[of]].Disk + "/.localpath/volumes/" + of + ".json"
			}
			n.stop()
			n.failing.Store(false)
			whole, err := os.ReadFile(record)
			testenv.Must(t, err)
			testenv.Write(t, record, "{")
			n.restart()
			n.restart()
			n.wantNoMounts(n.group...)
			testenv.Must(t, errors.Join(os.WriteFile(n.disk+".json", whole, 0o600), os.Rename(n.disk+".json", record)))
			n.wantFinished(n.group...)
		})
	}
}

func TestASwapWaitsForADiskThatIsAway(t *testing.T) {
	for name, c := range map[string]struct {
		disk      int
		forgotten bool
	}{"first": {0, false}, "second": {1, false}, "first, forgotten": {0, true}, "second, forgotten": {1, true}} {
		t.Run(name, func(t *testing.T) {
			n := startStuckSwap(t)
			n.stop()
			n.failing.Store(false)
			away, disks := n.disks[c.disk], n.disks
			testenv.Must(t, os.Rename(away, away+".away"))
			if c.forgotten {
				n.disks, n.options.MemoryDisks = []string{disks[1-c.disk]}, nil
				testenv.Must(t, os.RemoveAll(n.options.StateDir))
			}
			n.restart()
			n.wantNoMounts(n.group...)
			testenv.Must(t, os.Rename(away+".away", away))
			if n.disks = disks; c.forgotten {
				n.restart()
			}
			n.wantFinished(n.group...)
		})
	}
}

func TestASwapThatHasBegunEndsWhenItsFirstDiskIsGivenUp(t *testing.T) {
	n := startStuckSwap(t)
	n.stop()
	testenv.Must(t, errors.Join(os.Rename(n.disk, n.disk+".away"), os.Mkdir(n.disk, 0o755)))
	n.restart()
	testenv.Must(t, n.AcceptDisk(n.disk))
	n.wantFinished(n.group[1:]...)
}

func TestASwapEndsAfterARestartWithNoCall(t *testing.T) {
	n := startStuckSwap(t)
	n.stop()
	n.failing.Store(false)
	n.restart()
	for _, v := range n.group {
		testenv.Eventually(t, func() error { return n.CheckMountable(v.ID) })
	}
	n.wantFinished(n.group...)
}
