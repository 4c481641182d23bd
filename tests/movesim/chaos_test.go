package movesim

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/soak"
)

type fault func(f *fleet, node string, length time.Duration)

// faults each end by themselves. They need the world's lock.
var faults = map[string]fault{
	"a killed driver":     (*fleet).kill,
	"an upgrade":          (*fleet).upgrade,
	"a reboot":            (*fleet).reboot,
	"a dead kubelet":      (*fleet).stopKubelet,
	"isolation":           (*fleet).isolate,
	"a lost disk":         (*fleet).loseDisk,
	"a killed controller": func(f *fleet, _ string, length time.Duration) { f.kill(controller, length) },
	"no API server":       func(f *fleet, _ string, length time.Duration) { f.stopAPI(length) },
	"no way to the API":   func(f *fleet, node string, length time.Duration) { f.partition(node, length, apiServer) },
	"no way to the nodes": func(f *fleet, node string, length time.Duration) {
		f.partition(node, length, f.others(node)...)
	},
	"a one-way link": func(f *fleet, node string, length time.Duration) {
		f.drop(node, f.pick(f.others(node)), length)
	},
	"a power cut and a taint": func(f *fleet, node string, length time.Duration) {
		f.condemn(node, length, f.taint)
	},
	"a power cut and a deletion": func(f *fleet, node string, length time.Duration) {
		f.condemn(node, length, f.deleteNode)
	},
	"a drain": func(f *fleet, node string, length time.Duration) {
		f.drain(node)
		f.after(length, func() { f.cordon(node, false) })
	},
	"a switch-over": func(f *fleet, _ string, _ time.Duration) { f.switchOver() },
}

// lies are told of a machine that runs.
var lies = map[string]fault{
	"a false taint": func(f *fleet, node string, length time.Duration) {
		f.taint(node)
		f.after(length, func() { f.untaint(node) })
	},
	"isolation and a false taint": func(f *fleet, node string, length time.Duration) {
		f.isolate(node, length)
		f.taint(node)
		f.after(length, func() { f.untaint(node) })
	},
	"a false deletion": func(f *fleet, node string, length time.Duration) {
		f.deleteNode(node)
		f.after(length, func() { f.machines[node].registered = false; f.kill(node, 0) })
	},
}

func (f *fleet) pick(from []string) string { return from[f.random.IntN(len(from))] }

// condemn keeps a machine off for as long as a failover may be counting on that.
func (f *fleet) condemn(node string, length time.Duration, declare func(string)) {
	f.powerOff(node)
	declare(node)
	var back func()
	back = func() {
		if slices.ContainsFunc(f.volumeMoves.sorted(), func(m *v1alpha1.VolumeMove) bool {
			return m.Spec.Failover != "" && m.Status.Phase.Undoable() && m.Spec.Plan.From == node
		}) {
			f.after(time.Second, back)
			return
		}
		f.powerOn(node)
		f.untaint(node)
	}
	f.after(length, back)
}

func (f *fleet) switchOver() {
	spec := movestore.Spec{From: f.home(), To: f.standbyNode()}
	if spec.To == "" || f.moving() {
		return
	}
	for _, pv := range f.pvs.sorted() {
		spec.Volumes = append(spec.Volumes, pv.DeepCopy())
	}
	f.goroutines.Go(func() { _, _ = f.moves.Begin(f.ctx, spec) }) // another may have begun first
}

// strike mostly hits the volumes' node or their standby's.
func (f *fleet) strike(kinds map[string]fault) {
	targets := slices.Clone(f.names)
	if pv := f.pvs[claimNames[0]]; pv != nil {
		a, _ := pvinfo.Assignment(pv)
		targets = append(targets, f.home(), f.home(), f.home(), a.Node)
	}
	kind, node := f.pick(slices.Sorted(maps.Keys(kinds))), f.pick(targets)
	if f.random.IntN(4) == 0 {
		kind, node = f.pick([]string{"isolation", "a reboot", "a power cut and a taint"}), f.home()
	}
	length := time.Duration(f.random.Int64N(int64(5 * time.Second << f.random.IntN(7))))
	if f.random.IntN(2) == 0 {
		length += time.Minute
	}
	if node != "" && !f.poweredOff[node] && f.ctx.Err() == nil {
		f.story = append(f.story, fmt.Sprintf("%s: %s on %s for %s", time.Now().Format(time.TimeOnly), kind, node,
			length.Round(time.Second)))
		kinds[kind](f, node, length)
	}
}

// recovers checks that all is in order soon after the last fault, and stays so.
func (f *fleet) recovers() {
	f.t.Helper()
	f.do(func() { f.lossy, f.afterWrite = false, func() {} })
	f.within(30*time.Minute, "the faults to end", func() bool { return f.faults == 0 })
	f.within(10*time.Minute, "the pod to run with a standby, and nothing else to be left", func() bool {
		var states []volume.State
		for _, v := range f.data {
			if !f.poweredOff[v.node] {
				states = append(states, v.State)
			}
		}
		return f.writesOn(f.home()) && f.standbyNode() != "" && !f.moving() && len(f.replacements) == 0 &&
			len(states) == 2*len(claimNames) && len(f.mounts) == 1
	})
}

func TestStandbysAmongRandomFaults(t *testing.T) {
	t.Parallel()
	stories, failovers := uint64(12), 0
	if soak.Long() {
		stories = 500
	}
	first := uint64(soak.Seed(t)-1) * stories
	for seed := first; seed-first < stories; seed++ {
		kinds := maps.Clone(faults)
		if seed%4 == 3 {
			maps.Copy(kinds, lies)
		}
		s := setup{nodes: "abc", settings: []string{auto, fenced, "standby=10s failover=auto"}[seed%3], seed: seed}
		if seed%5 == 4 {
			s.nodes = "ab"
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			s.run(t, func(f *fleet) {
				f.rage(kinds)
				f.recovers()
				f.do(func() { failovers += f.failovers })
				if len(f.names) > 2 && seed%2 == 0 {
					f.dieForGood(strings.Contains(s.settings, "auto"))
				}
			})
		})
	}
	t.Logf("%d failovers", failovers)
	soak.Survived(t, "a simulated standby among random partitions, power cuts, taints and drains", int(stories))
}

// rage strikes at random times, and also right after a write while a move is under way.
func (f *fleet) rage(kinds map[string]fault) {
	f.protected(10 * time.Second)
	f.do(func() {
		left := 4
		f.lossy, f.afterWrite = true, func() {
			if left > 0 && f.random.IntN(40) == 0 && f.moving() {
				left--
				f.strike(kinds)
			}
		}
	})
	for range 8 {
		var calm time.Duration
		f.do(func() {
			f.strike(kinds)
			calm = time.Duration(f.random.Int64N(int64(10 * time.Second << f.random.IntN(5))))
		})
		time.Sleep(calm)
	}
}

// dieForGood shows that the standby which the faults have left is of use.
func (f *fleet) dieForGood(guarded bool) {
	time.Sleep(20 * time.Second)
	heir := f.protected(time.Minute)
	f.do(func() {
		if f.powerOff(f.home()); !guarded {
			f.taint(f.home())
		}
	})
	f.runsWithin(6*time.Minute, heir) // after a failover that was undone, the next one waits
	f.recovers()
}

// TestAFailoverOutlastsAnOutageAtAnyStep has its fault right after one write, to the API server or to a disk.
func TestAFailoverOutlastsAnOutageAtAnyStep(t *testing.T) {
	stride, struck := 7, 0
	if soak.Long() {
		stride = 1
	}
	for name, begin := range map[string]func(*fleet){
		"silence":     func(f *fleet) { f.isolate("a", 2*time.Minute) },
		"taint":       func(f *fleet) { f.condemn("a", time.Minute, f.taint) },
		"switch-over": (*fleet).switchOver,
	} {
		for i, party := range parties {
			for step, reached := 1+2*i%stride, true; reached; step += stride {
				t.Run(fmt.Sprintf("%s, %s, %d", name, party, step), func(t *testing.T) {
					reached = outageAt(t, begin, party, step)
				})
				if struck++; t.Failed() {
					return
				}
			}
		}
	}
	soak.Survived(t, "an outage at one step of a simulated failover or switch-over", struck)
}

func outageAt(t *testing.T, begin func(*fleet), party string, step int) (reached bool) {
	setup{nodes: "ab", settings: auto, seed: uint64(step)}.run(t, func(f *fleet) {
		f.protected(10 * time.Second)
		time.Sleep(5 * time.Second)
		f.do(func() {
			steps := 0
			f.afterWrite = func() {
				if !f.moving() {
					return
				}
				if steps++; steps == step && !f.poweredOff[party] {
					reached = true
					f.kill(party, 3*time.Second)
				}
			}
			begin(f)
		})
		f.within(4*time.Minute, "the pod to write on b", func() bool { return f.writesOn("b") && !f.moving() })
		f.recovers()
	})
	return reached
}
