package engine

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// mishap is what goes wrong at a step, and what follows it.
type mishap struct {
	row     string
	err     error // nil cuts the power
	lasting bool
	restart bool // before the retry
	cut     bool // after the retry, which must not rely on what its first try left unsynced
}

var mishaps = []mishap{
	{row: crashAtStep, err: unix.EIO, lasting: true, restart: true},
	{row: ioErrorAtStep, err: unix.EIO, restart: true},
	{row: noSpaceAtStep, err: unix.ENOSPC, restart: true},
	{row: ioErrorAtStep, err: unix.EIO},
	{row: noSpaceAtStep, err: unix.ENOSPC},
	{row: "a power cut at one step of an operation"},
	{
		row: "a crash at one step, and a power cut after the retry", err: unix.EIO, lasting: true,
		restart: true, cut: true,
	},
}

// inUse makes the volume "v", with content and still mounted.
func (t *tenant) inUse(k kind, kept bool) *tenant {
	t.do(t.creating("v", fresh(k, kept)))
	t.do(t.writing("v"))
	return t
}

func (t *tenant) then(op *operation) *tenant {
	t.do(op)
	return t
}

// Each of these prepares an operation, and gives it.
var operations = map[string]func(*tenant, kind) *operation{
	"create":  func(t *tenant, k kind) *operation { return t.creating("v", fresh(k, false)) },
	"import":  func(t *tenant, k kind) *operation { return t.importing("v", fresh(k, false)) },
	"adopt":   func(t *tenant, _ kind) *operation { return t.adopting("v") },
	"move-in": func(t *tenant, k kind) *operation { return t.movingIn("v", fresh(k, false)) },

	"mount":    func(t *tenant, k kind) *operation { return t.then(t.creating("v", fresh(k, false))).writing("v") },
	"grow":     func(t *tenant, k kind) *operation { return t.inUse(k, false).growing("v") },
	"assign":   func(t *tenant, k kind) *operation { return t.inUse(k, false).assigning("v") },
	"export":   func(t *tenant, k kind) *operation { return t.inUse(k, false).exporting("v") },
	"clone":    func(t *tenant, k kind) *operation { return t.inUse(k, false).copying("v2", "v") },
	"snapshot": func(t *tenant, k kind) *operation { return t.inUse(k, false).snapshotting("v", "v") },
	"move-out": func(t *tenant, k kind) *operation { return t.inUse(k, true).movingOut("v") },
	"delete":   func(t *tenant, k kind) *operation { return t.inUse(k, false).deleting("v") },

	"restore-snapshot": func(t *tenant, k kind) *operation {
		return t.inUse(k, false).then(t.snapshotting("v", "v")).copying("v2", volume.SnapshotName("v"))
	},
	"delete-snapshot": func(t *tenant, k kind) *operation {
		return t.inUse(k, false).then(t.snapshotting("v", "v")).deleting(volume.SnapshotName("v"))
	},

	"trash": func(t *tenant, k kind) *operation { return t.inUse(k, true).deleting("v") },
	"restore-trash": func(t *tenant, k kind) *operation {
		return t.inUse(k, true).then(t.deleting("v")).restoring("v")
	},
	"purge": func(t *tenant, k kind) *operation { return t.inUse(k, true).then(t.deleting("v")).purging("v") },
}

// combination is an operation on a kind of volume, on a disk with this filesystem.
type combination struct {
	operation string
	kind      kind
	fstype    string
}

// combinations takes both filesystems where reflinks change the steps, and otherwise one by chance.
func combinations(random *rand.Rand) (all []combination) {
	for _, name := range slices.Sorted(maps.Keys(operations)) {
		kinds, fstypes := []kind{nestedKind, rawKind, ext4Kind}, []string{"ext4", "xfs"}
		switch name {
		case "adopt", "assign":
			kinds = []kind{softKind}
		case "grow", "snapshot":
			kinds = append(kinds, xfsKind)
		}
		for _, k := range kinds {
			if slices.Contains([]string{"snapshot", "restore-snapshot", "export"}, name) {
				all = append(all, combination{name, k, fstypes[0]}, combination{name, k, fstypes[1]})
			} else {
				all = append(all, combination{name, k, fstypes[random.IntN(2)]})
			}
		}
	}
	return all
}

// The short run gives each operation one mishap, at one step.
func TestEveryOperationSurvivesEveryMishapAtEveryStep(t *testing.T) {
	random := rand.New(rand.NewPCG(uint64(soak.Seed(t)), 0))
	all := combinations(random)
	if !soak.Long() {
		random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
		rigs, tried := map[string]*rig{"ext4": startRig(t, "ext4"), "xfs": startRig(t, "xfs")}, map[string]bool{}
		for _, c := range all {
			if r, m := rigs[c.fstype], mishaps[len(tried)%len(mishaps)]; !tried[c.operation] {
				tried[c.operation] = true
				if r.suffer(c, m, 1+random.IntN(max(r.suffer(c, m, 0), 1))) > 0 {
					soak.Survived(t, m.row, 1)
				}
			}
		}
		return
	}
	for _, c := range all {
		t.Run(c.operation+"/"+c.kind.name+"/"+c.fstype, func(t *testing.T) {
			t.Parallel()
			r := startRig(t, c.fstype)
			for _, m := range mishaps {
				step := 1
				for r.suffer(c, m, step) > 0 {
					step++
				}
				soak.Survived(t, m.row, step-1)
			}
		})
	}
}

// suffer runs an operation beside a bystander, with a mishap at one step or, for step 0, at none.
// It gives the number of steps taken, or 0 if the operation ended before that step.
func (r *rig) suffer(c combination, m mishap, step int) int {
	t := r.newTenant("v")
	t.do(t.importing("v-bystander", fresh(softKind, false)))
	op := operations[c.operation](t, c.kind)

	r.fault.become(m.err, m.lasting, nil)
	if m.err == nil {
		r.fault.become(nil, false, r.cutPower)
	}
	r.fault.arm(step)
	err := t.attempt(op)
	testenv.Eventually(r.t, func() error { // the erasure in the background is part of the operation
		if !r.fault.struck() && r.Disks()[0].Purges > 0 {
			return errors.New("still erasing")
		}
		return nil
	})
	if m.restart || m.err == nil {
		r.stop()
	}
	steps := r.fault.arm(0)
	defer func() {
		if r.t.Failed() {
			r.t.Logf("%s of %s on %s, with %+v at step %d of %q, gave %v", c.operation, c.kind.name, c.fstype, m,
				step, steps, err)
		}
	}()
	if (step == 0 || len(steps) < step) && !passing(err) {
		testenv.Must(r.t, err)
	}
	if r.off.Load() {
		r.powerOn()
	}
	if r.Engine == nil {
		r.restart()
	}

	testenv.Must(r.t, t.audit())
	if t.retry(); m.cut {
		r.cutPower()
		r.reboot()
	}
	testenv.Must(r.t, t.audit())
	r.wantNoLeaks()
	t.leave()
	r.wantNoLeaks()
	if len(steps) < step {
		return 0
	}
	return len(steps)
}
