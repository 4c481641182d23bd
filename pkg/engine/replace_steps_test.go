package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// groupRig is a rig with a second disk, on a filesystem of its own.
type groupRig struct {
	*rig
	second *testenv.Filesystem
}

func startGroupRig(t *testing.T, fstype string) *groupRig {
	second := testenv.NewFilesystemInMemory(t, "ext4", 128*mebibyte)
	r := &groupRig{startRig(t, fstype), second}
	r.disks = append(r.disks, second.Path+"/disk")
	r.restart()
	return r
}

func (r *groupRig) cutBoth() {
	if err := r.second.CutPower(); err != nil {
		r.t.Error(err)
	}
	r.cutPower()
}

func (r *groupRig) startAgain() {
	if r.off.Load() {
		r.powerOn()
		r.second.PowerOn()
	}
}

// during gives the steps that a call took, with a mishap at one of them.
func (r *groupRig) during(m mishap, step int, call func()) []string {
	r.fault.become(m.err, m.lasting, nil)
	if m.err == nil {
		r.fault.become(nil, false, r.cutBoth)
	}
	r.fault.arm(step)
	if call(); m.restart || m.err == nil {
		r.stop()
	}
	steps := r.fault.arm(0)
	r.startAgain()
	return steps
}

// replaceCase is a Replace of one volume of a kind, or of that between two directories on the other disk.
type replaceCase struct {
	kind   kind
	source string
	group  bool
	fstype string
}

var replaceCases = []replaceCase{
	{nestedKind, "backup", true, "ext4"},
	{softKind, "trash", false, "xfs"},
	{rawKind, "snapshot", true, "xfs"},
	{rawKind, "trash", false, "ext4"},
	{ext4Kind, "backup", true, "xfs"},
}

// prepare makes volumes that hold "old", and says how they get "new".
func (r *groupRig) prepare(c replaceCase) (group []Volume, replacements []Replacement) {
	names := []string{"b"}
	if c.group {
		names = []string{"a", "b", "c"}
	}
	for _, name := range names {
		k, on := softKind, r.disks[1]
		if name == "b" {
			k, on = c.kind, r.disk
		}
		k.parameters = slices.Concat(k.parameters, []string{"nodePath", on})
		v := r.holding(name, k, map[bool]string{true: "old", false: "new"}[c.source == "backup"])
		next := fromBackup(v, "new")
		switch c.source {
		case "snapshot":
			next = Replacement{ID: v.ID, Snapshot: r.snapshotOf(v, name).ID}
			r.replace(fromBackup(v, "old"))
		case "trash":
			next = Replacement{ID: v.ID, Trashed: r.replace(fromBackup(v, "old"))[0].ID}
		}
		group, replacements = append(group, v), append(replacements, next)
	}
	return group, replacements
}

// suffer gives the number of steps of the Replace. With a startStep, the start after it has the mishap too.
func (r *groupRig) suffer(c replaceCase, m mishap, step, startStep int) int {
	group, replacements := r.prepare(c)
	earlier, began := r.Trash(), time.Now().Truncate(time.Millisecond)
	var err error
	steps := r.during(m, step, func() {
		if _, err = r.Replace(r.t.Context(), replacements, func() {}); r.off.Load() {
			err = errPowerIsOff
		}
	})
	defer func() {
		if r.t.Failed() {
			r.t.Logf("%+v with %+v at steps %d and %d of %q gave %v", c, m, step, startStep, steps, err)
		}
	}()
	if step == 0 || len(steps) < step {
		testenv.Must(r.t, err)
	}
	if startStep > 0 {
		r.during(m, startStep, func() {
			if r.tryRestart() == nil {
				r.settleSwaps()
			}
		})
	}
	if r.Engine == nil {
		r.restart()
	}
	has := r.sharedContent(group)
	if m.cut { // what a pod has seen must not come undone
		r.cutBoth()
		r.startAgain()
		r.restart()
	}
	if again := r.sharedContent(group); again != has || err == nil && has != "new" {
		r.t.Fatalf("the volumes had %q, and then %q", has, again)
	}
	trashed := slices.DeleteFunc(r.Trash(), func(v Volume) bool {
		return slices.ContainsFunc(earlier, func(e Volume) bool { return e.ID == v.ID })
	})
	if len(r.Trash()) != len(trashed)+len(earlier) || has == "old" && len(trashed) > 0 {
		r.t.Fatalf("with %q in place the trash went from %v to %v", has, earlier, r.Trash())
	}
	if has == "new" {
		r.wantOldData(group, trashed, began)
	}
	r.wantEmptied()
	return len(steps)
}

// sharedContent mounts each volume, and gives the "old" or the "new" that all of them hold.
func (n *node) sharedContent(group []Volume) string {
	n.t.Helper()
	var contents []string
	for _, v := range group {
		content, err := n.contentOf(v)
		testenv.Must(n.t, err)
		contents = append(contents, content)
	}
	for _, age := range []string{"old", "new"} {
		if slices.EqualFunc(group, contents, func(v Volume, content string) bool { return content == age+v.Name }) {
			return age
		}
	}
	n.t.Fatalf("the volumes hold %q", contents)
	return ""
}

// wantOldData takes what a Replace has left out of the trash.
func (n *node) wantOldData(group, trashed []Volume, began time.Time) {
	n.t.Helper()
	if len(trashed) != len(group) {
		n.t.Fatalf("the trash has got %d volumes", len(trashed))
	}
	for _, old := range trashed {
		v := group[slices.IndexFunc(group, func(v Volume) bool { return v.ID == old.Replaced.Volume })]
		if old.Claim != v.Claim || old.Since.Before(began) || old.Expires().Sub(old.Since) < 7*24*time.Hour ||
			old.Replaced.Token == "" || old.Replaced.Token != trashed[0].Replaced.Token {
			n.t.Fatalf("the trash has %+v, with %+v", old.Volume, old.Replaced)
		}
		restored, err := n.Restore(n.t.Context(), old.ID)
		testenv.Must(n.t, err)
		if content, err := n.contentOf(restored); content != "old"+v.Name {
			n.t.Fatalf("the old data of %s is %q: %v", v.Name, content, err)
		}
	}
}

// wantEmptied deletes all that the node lists, and waits until its disks hold nothing.
func (n *node) wantEmptied() {
	n.t.Helper()
	for _, v := range append(n.Snapshots(), n.List()...) {
		testenv.Must(n.t, n.patiently(func() error { return n.delete(v.ID, v.Snapshot) }))
	}
	for _, v := range n.Trash() {
		testenv.Must(n.t, n.Purge(v.ID))
	}
	testenv.Eventually(n.t, func() (err error) {
		for _, disk := range n.disks {
			err = errors.Join(err, testenv.Holds(disk, volume.MetaDir), testenv.NoLoops(n.t, disk))
			for _, folder := range []string{"volumes", "tmp", "trash", "images", "snapshots", "history"} {
				if left, _ := os.ReadDir(disk + "/.localpath/" + folder); len(left) > 0 {
					err = errors.Join(err, fmt.Errorf("%s has %v", folder, left))
				}
			}
		}
		for s := range n.pool.Stores {
			if !s.Empty() || s.Reservation() != (catalog.Reservation{}) {
				err = errors.Join(err, fmt.Errorf("memory has %+v and %+v", s.Entries(), s.Reservation()))
			}
		}
		return err
	})
}

// The short run gives each case every other mishap, at one of the later steps, where the swap is.
func TestAReplaceIsAllOrNothingAfterAMishapAtEveryStep(t *testing.T) {
	seed := uint64(soak.Seed(t))
	for i, c := range replaceCases {
		t.Run(c.kind.name+"/"+c.source, func(t *testing.T) {
			t.Parallel()
			r, random := startGroupRig(t, c.fstype), rand.New(rand.NewPCG(seed, uint64(i)))
			steps := r.suffer(c, mishaps[0], 0, 0)
			for j, m := range mishaps {
				if !soak.Long() && (i+j)%2 == 0 {
					continue
				}
				first, last := 1, steps
				if !soak.Long() {
					first = steps - random.IntN(steps*2/3)
					last = first
				}
				for step := first; step <= last; step++ {
					r.suffer(c, m, step, 0)
				}
				soak.Survived(t, m.row, last-first+1)
			}
		})
	}
}

func TestAReplaceIsAllOrNothingAfterAnotherMishapWhileTheDriverRecovers(t *testing.T) {
	r, c := startGroupRig(t, "ext4"), replaceCases[0]
	random := rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0))
	steps := r.suffer(c, mishaps[0], 0, 0)
	tries := 4
	if soak.Long() {
		tries = 100
	}
	for _, m := range []mishap{{}, {err: unix.EIO, lasting: true, restart: true, cut: true}} {
		for range tries {
			left := random.IntN(steps * 2 / 3)
			r.suffer(c, m, steps-left, 1+random.IntN(left+stepsOfAStart))
		}
	}
}
