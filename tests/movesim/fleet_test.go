package movesim

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	fleetTick = 250 * time.Millisecond
	forever   = 1000 * time.Hour
)

// fleet is a world with standbys: machines with kubelets and clocks of their own, and a network that can be cut.
//
// All code in it reads one fake clock. So a machine's skew shifts the times that it tells the API server, and its
// drift makes its permits last longer than the other nodes count.
type fleet struct {
	*world
	names    []string
	machines map[string]*machine
	nodes    table[*corev1.Node]
	classes  table[*storagev1.StorageClass]

	selector   map[string]string
	scaledDown bool
	apiBack    time.Time
	faults     int // that have yet to end

	audit
}

// setup is a fleet whose pod runs on a.
type setup struct {
	nodes    string // a letter for each
	settings string // of both claims, as KEY=VALUE with spaces between
	seed     uint64
	before   func(*fleet) // runs with the world's lock
}

func (s setup) run(t *testing.T, story func(*fleet)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		f := &fleet{
			world: newWorld(ctx, t, s.seed), names: strings.Split(s.nodes, ""), machines: map[string]*machine{},
			nodes: table[*corev1.Node]{}, classes: table[*storagev1.StorageClass]{}, audit: newAudit(),
		}
		defer f.goroutines.Wait()
		defer cancel()
		f.do(func() { f.build(s) })
		f.goroutines.Go(func() {
			for sleep(ctx, fleetTick) {
				f.do(f.tick)
			}
		})
		f.goroutines.Go(f.checkAges)
		f.runsWithin(5*time.Second, "a")
		story(f)
		f.do(f.checkOldData)
	})
}

func (f *fleet) build(s setup) {
	f.check = f.checkCommits
	for _, name := range claimNames {
		f.provision(name)
	}
	f.set(s.settings)
	for _, name := range f.names {
		if f.disks[name] == "" {
			f.disks[name] = volume.NewDiskID()
		}
		f.machines[name] = &machine{
			name: name, pods: map[types.UID]*container{}, permits: map[string]time.Time{},
			offset:  time.Duration(f.random.IntN(7200)-3600) * time.Second,
			overrun: time.Duration(f.random.Int64N(int64(v1alpha1.PermitLength / 4))),
		}
		f.heartbeat(f.machines[name])
	}
	if s.before != nil {
		s.before(f)
	}
	for _, name := range f.names {
		f.startDriver(f.machines[name])
	}
	f.startController()
}

func (f *fleet) tick() {
	f.controlPlane()
	for _, name := range f.names {
		f.kubelet(f.machines[name])
	}
	f.writeRecord()
}

// The methods from here to drain need the world's lock.

func (f *fleet) set(settings string) {
	for _, claim := range f.claims {
		for setting := range strings.FieldsSeq(settings) {
			key, value, _ := strings.Cut(setting, "=")
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, volume.DriverName+"/"+key, value)
		}
		f.claims.put(f.world, claim)
	}
}

// after ends a fault.
func (f *fleet) after(length time.Duration, end func()) {
	if length >= forever {
		return
	}
	f.faults++
	f.goroutines.Go(func() {
		if sleep(f.ctx, length) {
			f.do(func() {
				f.faults--
				end()
				f.changed.send()
			})
		}
	})
}

func (f *fleet) revive(name string) {
	switch {
	case f.up(name) || f.poweredOff[name]:
	case name == controller:
		f.startController()
	default:
		f.startDriver(f.machines[name])
	}
}

func (f *fleet) kill(name string, length time.Duration) {
	f.running[name].kill()
	f.after(length, func() { f.revive(name) })
}

func (f *fleet) upgrade(name string, length time.Duration) {
	f.machines[name].driver.retire()
	f.after(length, func() { f.kill(name, 0) })
}

func (f *fleet) powerOff(name string) {
	m := f.machines[name]
	f.running[name].kill()
	for uid := range m.pods {
		delete(f.mounts, uid)
	}
	clear(m.pods)
	clear(m.permits)
	f.poweredOff[name], m.registered = true, false
}

func (f *fleet) powerOn(name string) {
	f.poweredOff[name] = false
	f.revive(name)
}

func (f *fleet) reboot(name string, length time.Duration) {
	f.powerOff(name)
	f.after(length, func() { f.powerOn(name) })
}

func (f *fleet) stopAPI(length time.Duration) {
	f.poweredOff[apiServer] = true
	f.after(length, func() { f.poweredOff[apiServer] = false })
}

func (f *fleet) stopKubelet(name string, length time.Duration) {
	f.machines[name].kubeletDead = true
	f.after(length, func() { f.machines[name].kubeletDead, f.machines[name].registered = false, false })
}

// drop cuts one direction.
func (f *fleet) drop(from, to string, length time.Duration) {
	f.cut[[2]string{from, to}]++
	f.after(length, func() { f.cut[[2]string{from, to}]-- })
}

func (f *fleet) partition(name string, length time.Duration, from ...string) {
	for _, other := range from {
		f.drop(name, other, length)
		f.drop(other, name, length)
	}
}

func (f *fleet) isolate(name string, length time.Duration) {
	f.partition(name, length, append(f.others(name), apiServer)...)
}

func (f *fleet) others(name string) []string {
	return slices.DeleteFunc(slices.Clone(f.names), func(other string) bool { return other == name })
}

func (f *fleet) editNode(name string, change func(*corev1.NodeSpec)) {
	if node := f.nodes[name]; node != nil {
		change(&node.Spec)
		f.nodes.put(f.world, node)
	}
}

func (f *fleet) taint(name string) {
	f.lied = f.lied || !f.poweredOff[name]
	f.editNode(name, func(spec *corev1.NodeSpec) {
		spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}}
	})
}

func (f *fleet) untaint(name string) {
	f.editNode(name, func(spec *corev1.NodeSpec) { spec.Taints = nil })
}

func (f *fleet) cordon(name string, on bool) {
	f.editNode(name, func(spec *corev1.NodeSpec) { spec.Unschedulable = on })
}

func (f *fleet) deleteNode(name string) {
	f.lied = f.lied || !f.poweredOff[name]
	delete(f.nodes, name)
	delete(f.statuses, name)
	f.changed.send()
}

func (f *fleet) loseDisk(name string, length time.Duration) {
	disk, republish := f.disks[name], func() { f.machines[name].driver.publish(func(*v1alpha1.LocalPathNodeStatus) {}) }
	f.offline[disk] = true
	republish()
	f.after(length, func() {
		f.offline[disk] = false
		republish()
	})
}

// replaceMachine gives the name of a machine that is off to a new one.
func (f *fleet) replaceMachine(name string) {
	for _, v := range f.data {
		if v.node == name {
			v.node = "scrapped"
		}
	}
	f.disks[name] = volume.NewDiskID()
	f.powerOn(name)
}

func (f *fleet) home() string {
	if pv := f.pvs[claimNames[0]]; pv != nil {
		return pvinfo.PinnedTo(pv)
	}
	return ""
}

// standbyNode names the node that has a whole copy of each volume in use, no older than is asked for.
func (f *fleet) standbyNode() (node string) {
	for _, name := range claimNames {
		if f.pvs[name] == nil {
			return ""
		}
		a, current := pvinfo.Assignment(f.pvs[name])
		v, status := f.standbyOn(a.Node, a.Volume), f.statuses[a.Node]
		if !current || len(a.Group) != len(claimNames) {
			return ""
		}
		if v == nil || v.Standby.Whole == nil || v.Standby.Whole.Token != a.Token ||
			time.Since(v.Standby.Whole.Time) > a.Age() || status == nil || !status.Status.Standbys[name].Whole {
			return ""
		}
		node = a.Node
	}
	return node
}

func (f *fleet) standbyOn(node string, source volume.ID) *stored {
	for _, v := range f.data {
		if v.node == node && v.Source == source && v.State == volume.Standby {
			return v
		}
	}
	return nil
}

func (f *fleet) moving() bool {
	return slices.ContainsFunc(f.volumeMoves.sorted(), func(m *v1alpha1.VolumeMove) bool {
		return m.Status.Phase != v1alpha1.MoveEnded
	})
}

func (f *fleet) writesOn(node string) bool {
	last := f.ledger[len(f.ledger)-1]
	return last.node == node && time.Since(last.at) <= fleetTick && f.podRunsOn(node)
}

func (f *fleet) told(parts ...string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(f.events)), func(event string) bool {
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(event, part) })
	})
}

// drain begins what `kubectl drain` does, which is over once the pod has gone.
func (f *fleet) drain(name string) (over func() bool) {
	f.cordon(name, true)
	pod := f.pods[podName]
	if pod != nil && pod.Spec.NodeName == name {
		f.evict(pod)
	}
	return func() bool { return f.pods[podName] != pod }
}

func (f *fleet) within(limit time.Duration, what string, holds func() bool) {
	f.t.Helper()
	for start, done := time.Now(), false; ; time.Sleep(fleetTick) {
		if f.do(func() { done = holds() }); done {
			return
		}
		if time.Since(start) >= limit {
			var state string
			f.do(func() { state = f.describe() })
			f.t.Fatalf("waited %s in vain for %s\n%s", limit, what, state)
		}
	}
}

func (f *fleet) runsWithin(limit time.Duration, node string) {
	f.t.Helper()
	f.within(limit, "the pod to write on "+node, func() bool { return f.writesOn(node) })
}

func (f *fleet) hears(parts ...string) {
	f.t.Helper()
	f.within(2*time.Minute, fmt.Sprintf("an event with %q", parts), func() bool { return f.told(parts...) })
}

// protected gives the standby's node.
func (f *fleet) protected(limit time.Duration) (node string) {
	f.t.Helper()
	f.within(limit, "a standby", func() bool {
		node = f.standbyNode()
		return node != "" && !f.moving()
	})
	return node
}

// undisturbed checks that nothing fails over or moves for a while, and gives the longest time without a write.
func (f *fleet) undisturbed(length time.Duration) (gap time.Duration) {
	f.t.Helper()
	var first, moves int
	f.do(func() { first, moves = len(f.ledger)-1, len(f.volumeMoves) })
	time.Sleep(length)
	f.do(func() {
		if len(f.volumeMoves) > moves {
			f.t.Errorf("a move has begun\n%s", f.describe())
		}
		gap = f.longestGap(first)
	})
	return gap
}

func (f *fleet) neverStops(length time.Duration) {
	f.t.Helper()
	if gap := f.undisturbed(length); gap > fleetTick {
		f.t.Errorf("the pod stood still for %s", gap)
	}
}

func (f *fleet) describe() string {
	lines := slices.Clone(f.story)
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	say("now %s; off: %v", time.Now().Format(time.TimeOnly), f.poweredOff)
	for _, m := range f.volumeMoves.sorted() {
		s := m.Status
		say("move %s (%s) from %s to %s, %s to %s: %s %s%s", m.Name, m.Spec.Failover, s.From, m.Spec.To,
			m.CreationTimestamp.Format(time.TimeOnly), s.Since.Format(time.TimeOnly), s.Phase, s.Waiting, s.Reason)
	}
	for _, pv := range f.pvs.sorted() {
		say("PV of %s on %s: %s", pvinfo.ID(pv), pvinfo.PinnedTo(pv), pv.Annotations[v1alpha1.StandbyAnnotation])
	}
	for _, v := range f.data {
		say("%s has %s: %s, record %d", v.node, v.ID, v.State, v.records)
	}
	for _, node := range f.statuses.sorted() {
		text, _ := json.Marshal(node.Status)
		say("%s says %s", node.Name, text)
	}
	if pod := f.pods[podName]; pod != nil {
		say("the pod is %s on %q, deleted at %v", pod.Status.Phase, pod.Spec.NodeName, pod.DeletionTimestamp)
	}
	return strings.Join(append(lines, slices.Compact(slices.Sorted(maps.Values(f.events)))...), "\n")
}
