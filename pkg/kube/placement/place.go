package placement

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// podLayout is where pods run once the steps so far are done.
type podLayout struct {
	running schedule.Cluster
	all     schedule.Cluster // also those that workloads at rest would make, beside their data
}

// candidate is what would follow if a group went to a node.
type candidate struct {
	node     *corev1.Node
	leaving  []*corev1.PersistentVolume
	layout   podLayout
	spent    map[uint64]int64
	left     int64
	warnings []string
}

func (s *planner) node(name string) *corev1.Node {
	if i := slices.IndexFunc(s.Nodes, func(node corev1.Node) bool { return node.Name == name }); i >= 0 {
		return &s.Nodes[i]
	}
	return &corev1.Node{} // which is not ready
}

func (s *planner) candidates(to string) (names []string) {
	if to != "" {
		return []string{to}
	}
	for _, node := range s.Nodes {
		if node.Labels[volume.TopologyKey] != "" && node.Name != s.From {
			names = append(names, node.Name)
		}
	}
	return names
}

func (s *planner) currentLayout() podLayout {
	running := schedule.New(s.Nodes, s.Namespaces, s.Pods)
	all := running
	for _, u := range s.consumers {
		if node := s.idleOn(u); node != "" {
			all = all.With(u.next, node)
		}
	}
	return podLayout{running, all}
}

func (s *planner) idleOn(u *consumer) string {
	for _, name := range s.movable(u) {
		if pv := s.byName[name]; pv != nil && u.now == nil {
			if node, _ := s.index.Node(pv); node != nil {
				return node.Name
			}
		}
	}
	return ""
}

// place takes moves under way first, and then the largest groups. One that is refused is tried again after
// the others, since its pod may have an affinity to theirs.
func (s *planner) place(groups []*group) (steps []*Step) {
	size := map[*group]int64{}
	for _, g := range groups {
		size[g] = s.total(g.pvs)
	}
	slices.SortStableFunc(groups, func(a, b *group) int {
		return cmp.Or(cmp.Compare(len(b.moves), len(a.moves)), cmp.Compare(size[b], size[a]))
	})
	now := s.currentLayout()
	for {
		var refusals []*Step
		var again []*group
		for _, g := range groups {
			if made := s.placeGroup(g, &now); made[0].State == Refused {
				refusals, again = append(refusals, made...), append(again, g)
			} else {
				steps = append(steps, made...)
			}
		}
		if len(again) == len(groups) {
			return append(steps, refusals...)
		}
		groups = again
	}
}

func (s *planner) total(pvs []*corev1.PersistentVolume) (bytes int64) {
	for _, pv := range pvs {
		bytes += s.need(pv)
	}
	return bytes
}

func (s *planner) placeGroup(g *group, now *podLayout) (steps []*Step) {
	to := s.To
	for _, m := range g.moves {
		step := Of(*m)
		if to != "" && to != m.To {
			step.State, step.To = Refused, to
			step.Reasons = []string{
				fmt.Sprintf("it is on its way to %s: let that end, or run `kubectl localpath move --cancel %s`",
					m.To, m.Name),
			}
			return []*Step{step}
		}
		steps, to = append(steps, step), m.To
	}
	leaving := s.leaving(g, to)
	switch {
	case len(leaving) > 0:
	case len(steps) > 0:
		*now, _, _ = s.schedulePods(g, nil, s.node(to), *now)
		return steps
	default:
		return s.steps(g, g.pvs, Step{State: Unchanged, To: to})
	}
	best, reasons := s.choose(g, to, *now)
	if best == nil {
		return append(steps, s.steps(g, leaving, Step{State: Refused, To: to, Reasons: reasons})...)
	}
	*now, s.host(best.node.Name).spent = best.layout, best.spent
	return append(steps, s.steps(g, best.leaving,
		Step{State: Planned, To: best.node.Name, Warnings: append(best.warnings, s.warnings(g, best.leaving)...)})...)
}

func (s *planner) leaving(g *group, to string) []*corev1.PersistentVolume {
	return slices.DeleteFunc(slices.Clone(g.pvs), func(pv *corev1.PersistentVolume) bool {
		return to != "" && s.nodeOf(pv) == to
	})
}

// steps makes one like the model for each node that the volumes are on. There are several only if a pod's claims lie
// apart.
func (s *planner) steps(g *group, pvs []*corev1.PersistentVolume, model Step) (steps []*Step) {
	for _, pv := range pvs {
		i := slices.IndexFunc(steps, func(step *Step) bool { return step.From == s.nodeOf(pv) })
		if i < 0 {
			step := model
			step.From, step.force, model.Warnings = s.nodeOf(pv), s.Force, nil
			i, steps = len(steps), append(steps, &step)
		}
		steps[i].pvs, steps[i].Volumes = append(steps[i].pvs, pv), append(steps[i].Volumes, s.describe(pv))
	}
	for _, step := range steps {
		for _, u := range g.consumers {
			if step.State == Planned && s.evicts(u, step.pvs) {
				step.Pods = append(step.Pods, u.now.Namespace+"/"+u.now.Name)
			}
		}
	}
	return steps
}

// choose prefers the node with the fewest doubts, then the least to copy, then the most room left.
func (s *planner) choose(g *group, to string, now podLayout) (best *candidate, reasons []string) {
	if reasons = s.blockers(g, s.leaving(g, to)); len(reasons) > 0 {
		return nil, reasons
	}
	for _, name := range s.candidates(to) {
		if to == "" && slices.ContainsFunc(g.asked, func(pv string) bool { return s.nodeOf(s.byName[pv]) == name }) {
			continue
		}
		l, why := s.tryNode(g, s.node(name), to != "", now)
		switch {
		case why != "":
			reasons = append(reasons, name+": "+why)
		case best == nil || cmp.Or(
			cmp.Compare(len(l.warnings), len(best.warnings)), cmp.Compare(len(l.leaving), len(best.leaving)),
			cmp.Compare(best.left, l.left),
		) < 0:
			best = l
		}
	}
	if len(reasons) == 0 {
		reasons = []string{"no other node runs the driver"}
	}
	return best, reasons
}

func (s *planner) tryNode(g *group, node *corev1.Node, named bool, now podLayout) (l *candidate, why string) {
	l = &candidate{node: node, leaving: s.leaving(g, node.Name)}
	if why = s.nodeBlocker(node, l.leaving); why != "" {
		return nil, why
	}
	if l.layout, l.warnings, why = s.schedulePods(g, l.leaving, node, now); why != "" {
		return nil, why
	}
	// A claim with no pod gets one some day, so only the user sends it to a node that takes none.
	if barred := schedule.NodeObstacle(&corev1.Pod{}, node); barred != "" &&
		(len(g.consumers) == 0 || node.Spec.Unschedulable) {
		if !named {
			return nil, "it is closed to new pods, by a cordon or a taint"
		}
		l.warnings = append(l.warnings, node.Name+" is closed to new pods, by a cordon or a taint")
	}
	l.spent, l.left, why = s.reserve(s.host(node.Name), slices.Concat(l.leaving, s.ephemeralVolumes(g)))
	return l, why
}

// schedulePods puts a group's pods on a node. One that will not be made again at once gets a warning, and no refusal.
func (s *planner) schedulePods(
	g *group, leaving []*corev1.PersistentVolume, node *corev1.Node, now podLayout,
) (then podLayout, warnings []string, why string) {
	then = now
	for _, u := range g.consumers {
		gone := *u.next
		if gone.Spec.NodeName = s.idleOn(u); u.now != nil {
			gone.Spec.NodeName = u.now.Spec.NodeName
			then.running = then.running.Without(&gone)
		}
		then.all = then.all.Without(&gone)
	}
	var waiting, later []*consumer
	for _, u := range g.consumers {
		if u.now == nil || u.controller() == "" && s.evicts(u, leaving) {
			later = append(later, u)
		} else {
			waiting = append(waiting, u)
		}
	}
	for count := 0; len(waiting) != count; { // a pod may have an affinity to another of the group
		count = len(waiting)
		waiting = slices.DeleteFunc(waiting, func(u *consumer) bool {
			if obstacle := cmp.Or(s.pinningClaim(u, node), then.running.Obstacle(u.next, node)); obstacle != "" {
				why = u.name + " cannot run there: " + obstacle
				return false
			}
			then = podLayout{then.running.With(u.next, node.Name), then.all.With(u.next, node.Name)}
			return true
		})
	}
	if len(waiting) > 0 {
		return now, nil, why
	}
	for _, u := range later {
		if pin := s.pinningClaim(u, node); pin != "" {
			return now, nil, u.name + " could never run there: " + pin
		}
		if obstacle := then.all.Obstacle(u.next, node); obstacle != "" {
			warnings = append(warnings,
				fmt.Sprintf("%s could not start on %s as it is: %s", u.name, node.Name, obstacle))
		}
		if u.now == nil {
			then.all = then.all.With(u.next, node.Name)
		}
	}
	return then, warnings, ""
}
