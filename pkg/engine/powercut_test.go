package engine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

const (
	loadTenants    = 4
	namesPerTenant = 3 // and as many of snapshots: few, so that a name is soon used again
	maxStepsToCut  = 200
	stepsOfAStart  = 12
)

// The cut comes at a step that one of the callers takes, so it finds the others anywhere in theirs.
func TestPowerCutsUnderLoadLoseNothingThatWasAcknowledged(t *testing.T) {
	seed, disks, cuts := soak.Seed(t), 2, 4
	if soak.Long() {
		disks, cuts = 20, 50
	}
	for i := range disks {
		fstype := []string{"ext4", "xfs"}[i%2]
		t.Run(fmt.Sprint(fstype, "-", i), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(seed), uint64(i)))
			r := startRig(t, fstype)
			r.fault.become(nil, false, r.cutPower)
			var tenants []*tenant
			for i := range loadTenants {
				tenants = append(tenants, r.newTenant(fmt.Sprint("t", i, "-")))
			}
			acknowledged, atStart := 0, 0
			for range cuts {
				acknowledged += r.loadUntilTheCut(tenants, random)
				if r.powerOn(); random.IntN(4) == 0 && r.cutWhileStarting(1+random.IntN(stepsOfAStart)) {
					atStart++
				}
				r.restart()
				r.wantPromisesKept(tenants)
			}
			for _, tenant := range tenants {
				tenant.leave()
			}
			r.wantNoLeaks()
			r.wantNoImages()
			t.Logf("%d operations were acknowledged", acknowledged)
			soak.Survived(t, "a power cut of "+fstype+" under load", cuts)
			soak.Survived(t, "a second power cut while the driver recovers", atStart)
		})
	}
}

func (r *rig) loadUntilTheCut(tenants []*tenant, random *rand.Rand) int {
	r.fault.arm(1 + random.IntN(maxStepsToCut))
	var callers sync.WaitGroup
	var acknowledged atomic.Int32
	for _, t := range tenants {
		random := rand.New(rand.NewPCG(random.Uint64(), 0))
		callers.Go(func() {
			for !r.off.Load() {
				op := t.pending
				if op == nil {
					op = t.choose(random)
				}
				switch err := t.attempt(op); {
				case err == nil:
					acknowledged.Add(1)
				case r.off.Load(), passing(err):
				case errors.Is(err, volume.ErrRefused): // as when a pause reaches its limit on a busy machine
					r.t.Log(err)
					return
				default:
					r.t.Error(err)
					return
				}
			}
		})
	}
	callers.Wait()
	if r.fault.arm(0); !r.off.Load() {
		r.cutPower()
	}
	return int(acknowledged.Load())
}

// choose gives an operation that the promises allow.
func (t *tenant) choose(random *rand.Rand) *operation {
	anyName := func() string { return fmt.Sprint(t.prefix, random.IntN(namesPerTenant)) }
	name, other := anyName(), anyName()
	snapshot, p := volume.SnapshotName(other), t.promises[name]
	exists := func(name string) bool { return t.promises[name].where == inService }
	k := []kind{
		softKind, softKind, nestedKind, nestedKind, rawKind, rawKind, ext4Kind, ext4Kind, xfsKind,
	}[random.IntN(9)]

	var choices []func() *operation
	offer := func(weight int, possible bool, choice func() *operation) {
		for ; possible && weight > 0; weight-- {
			choices = append(choices, choice)
		}
	}
	on := func(op func(string) *operation) func() *operation { return func() *operation { return op(name) } }
	free, served := p.where == absent, p.where == inService
	offer(3, free, func() *operation { return t.creating(name, fresh(k, random.IntN(2) == 0)) })
	offer(1, free, func() *operation { return t.importing(name, fresh(k, false)) })
	offer(1, free, func() *operation { return t.movingIn(name, fresh(k, true)) })
	offer(1, free, on(t.adopting))
	offer(2, free && exists(other), func() *operation { return t.copying(name, other) })
	offer(3, free && exists(snapshot), func() *operation { return t.copying(name, snapshot) })
	offer(6, served && len(p.content) < maxContent, on(t.writing))
	offer(2, served && p.size < p.kind.size+4*p.kind.step, on(t.growing))
	offer(1, served, on(t.unmounting))
	offer(1, served, on(t.assigning))
	offer(1, served, on(t.exporting))
	offer(1, served, on(t.movingOut))
	offer(3, served, on(t.deleting))
	offer(3, served && !exists(snapshot), func() *operation { return t.snapshotting(other, name) })
	offer(2, exists(snapshot), func() *operation { return t.deleting(snapshot) })
	offer(2, p.where == inTrash, on(t.restoring))
	offer(1, p.where == inTrash, on(t.purging))
	return choices[random.IntN(len(choices))]()
}

// cutWhileStarting reports whether the start got as far as that step.
func (r *rig) cutWhileStarting(step int) bool {
	r.fault.arm(step)
	err := r.tryRestart()
	r.stop()
	if r.fault.arm(0); !r.off.Load() {
		testenv.Must(r.t, err)
		return false
	}
	r.powerOn()
	return true
}

func (r *rig) wantPromisesKept(tenants []*tenant) {
	for _, t := range tenants {
		testenv.Must(r.t, t.audit())
	}
	for _, t := range tenants {
		t.retry() // the next audit, or the leaving, checks what this has promised
	}
	r.wantNoLeaks()
}

// On ext4 any fsync commits the whole journal, and on XFS its whole log so far. So the syncs taken out are those
// that no later one stands in for: of a file's content, and the last of an operation.
func TestThePowerCutTestNoticesAMissingSync(t *testing.T) {
	for _, fstype := range []string{"ext4", "xfs"} {
		for _, c := range []struct{ operation, op, path string }{
			{"create", "sync", "/volumes/v.json"},
			{"import", "syncfs", "-v"},
			{"grow", "sync", "/volumes"},
		} {
			t.Run(fstype+"/"+c.operation, func(t *testing.T) {
				t.Parallel()
				// Another program's sync of the whole machine can stand in for ours, but hardly ten times.
				for range 10 {
					if err := auditWithout(t, fstype, c.operation, c.op, c.path); err != nil {
						if t.Log(err); !errors.Is(err, errBrokenPromise) {
							t.Fail()
						}
						return
					}
				}
				t.Errorf("the cut lost nothing without the %s of %s", c.op, c.path)
			})
		}
	}
}

func auditWithout(t *testing.T, fstype, operation, op, pathEnd string) error {
	r := startRig(t, fstype)
	var skipping atomic.Bool
	r.options.hook = func(step, path string) error {
		if skipping.Load() && step == op && strings.HasSuffix(path, pathEnd) {
			return linux.ErrSkipStep
		}
		return nil
	}
	r.restart()
	tenant := r.newTenant("v")
	prepared := operations[operation](tenant, softKind)
	skipping.Store(true)
	tenant.do(prepared)
	skipping.Store(false)
	r.cutPower()
	r.reboot()
	return tenant.audit()
}

func TestPowerIsCutOnlyOnTheTestsOwnFilesystem(t *testing.T) {
	own, decoy := testenv.NewFilesystemInMemory(t, "ext4", 64*mebibyte), testenv.NewFilesystemInMemory(t, "ext4",
		64*mebibyte)
	own.Path = decoy.Path
	if err := own.CutPower(); err == nil {
		t.Error("it shut down another filesystem")
	}
	testenv.Write(t, decoy.Path+"/file", "it still takes writes")
}
