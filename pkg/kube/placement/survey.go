package placement

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Survey answers many questions about one reading of the cluster. It asks no node, and so knows nothing of room.
type Survey struct {
	s           *planner
	consumersOf map[string][]*consumer
	layout      podLayout
}

// NewSurvey keeps pointers into the objects.
func NewSurvey(objects Objects) *Survey {
	s, _ := newPlanner(objects, Request{}) // only a request can be wrong
	return &Survey{s: s, consumersOf: s.consumersByPV(), layout: s.currentLayout()}
}

// PV gives the PV of a name, or nil.
func (v *Survey) PV(name string) *corev1.PersistentVolume { return v.s.byName[name] }

// Used reports whether a pod, or a workload at rest, has a PV's claim.
func (v *Survey) Used(pv string) bool { return len(v.consumersOf[pv]) > 0 }

// Tied gives a PV and those on its node that pods tie to it, by name. It fails while one of them is in a move or
// a copy.
func (v *Survey) Tied(name string) ([]*corev1.PersistentVolume, error) {
	s := v.s
	if s.byName[name] == nil && s.underWay(name) == nil {
		return nil, errors.New("there is no PV " + name)
	}
	g := s.gather(name, v.consumersOf, map[string]*group{})
	if len(g.moves) > 0 {
		return nil, MovingError(g.moves[0].Name)
	}
	for _, pv := range g.pvs {
		if err := pvinfo.CheckNoCopy(pv, s.claims[s.claimOf(pv)]); err != nil {
			return nil, err
		}
	}
	return slices.DeleteFunc(g.pvs, func(pv *corev1.PersistentVolume) bool {
		return s.nodeOf(pv) != s.nodeOf(s.byName[name])
	}), nil
}

// MovingError names a move that has one of the volumes.
type MovingError string

func (m MovingError) Error() string {
	return "it is in " + string(m) + ": let that end, or run `kubectl localpath move --cancel " + string(m) + "`"
}

// protection is what a PV's class and claim ask for. A PV with no claim, or an ephemeral one, gets the defaults.
func (v *Survey) protection(pv *corev1.PersistentVolume) volume.Protection {
	claim := v.s.claims[v.s.claimOf(pv)]
	if claim == nil || podOf(claim) != "" {
		return volume.ProtectionOf(nil, nil)
	}
	for i := range v.s.Classes {
		if class := &v.s.Classes[i]; class.Name == pv.Spec.StorageClassName {
			return volume.ProtectionOf(class.Parameters, claim.Annotations)
		}
	}
	return volume.ProtectionOf(nil, claim.Annotations)
}

// Obstacle says why the pods of these volumes could not run on a node, or gives "". It passes over a cordon.
func (v *Survey) Obstacle(pvs []*corev1.PersistentVolume, name string) string {
	node := v.s.node(name).DeepCopy()
	node.Spec.Unschedulable = false
	node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Key == corev1.TaintNodeUnschedulable
	})
	return v.obstacle(pvs, node)
}

func (v *Survey) obstacle(pvs []*corev1.PersistentVolume, node *corev1.Node) string {
	g := &group{pvs: pvs}
	for _, pv := range pvs {
		for _, u := range v.consumersOf[pv.Name] {
			if !slices.Contains(g.consumers, u) {
				g.consumers = append(g.consumers, u)
			}
		}
	}
	l, why := v.s.tryNode(g, node, false, v.layout)
	if why == "" && len(l.warnings) > 0 { // nobody is there to weigh a doubt
		return l.warnings[0]
	}
	return why
}

// Preference steers the choice of a node. Either function may be nil.
type Preference struct {
	Unfit   func(node string) string // why a node must not be chosen, or ""
	Compare func(a, b string) int    // the least is best; of equals, that with the fewest volumes
}

// Choose gives another node on which the pods of these volumes can run, or says what is wrong with each.
func (v *Survey) Choose(pvs []*corev1.PersistentVolume, p Preference) (string, error) {
	const maxReasons = 5
	s, volumes := v.s, map[string]int{}
	for i := range s.PVs {
		volumes[pvinfo.PinnedTo(&s.PVs[i])]++
	}
	names := slices.DeleteFunc(s.candidates(""), func(name string) bool { return name == s.nodeOf(pvs[0]) })
	slices.SortFunc(names, func(a, b string) (order int) {
		if p.Compare != nil {
			order = p.Compare(a, b)
		}
		return cmp.Or(order, volumes[volume.TopologyValue(a)]-volumes[volume.TopologyValue(b)], cmp.Compare(a, b))
	})
	var reasons []string
	for _, name := range names {
		why := ""
		if p.Unfit != nil {
			why = p.Unfit(name)
		}
		if why == "" {
			why = v.obstacle(pvs, s.node(name))
		}
		if why == "" {
			return name, nil
		}
		reasons = append(reasons, name+": "+why)
	}
	if slices.Sort(reasons); len(reasons) > maxReasons {
		reasons = append(reasons[:maxReasons], "and so on")
	}
	return "", errors.New(cmp.Or(strings.Join(reasons, "; "), "no other node runs the driver"))
}
