package copyin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

const maxReasons = 5

// pickNode takes the node of the pods if it will do, and otherwise the one with the most room.
func (p *planner) pickNode(ctx context.Context, r *record, pods []*corev1.Pod) (string, error) {
	present := nodesOf(pods)
	var fit, reasons []string
	for i := range p.Objects.Nodes {
		node := &p.Objects.Nodes[i]
		if p.Node != "" && node.Name != p.Node {
			continue
		}
		if why := cmp.Or(p.volumeObstacle(r, node, present), p.podObstacle(r, node, len(present) > 1)); why != "" {
			reasons = append(reasons, node.Name+": "+why)
		} else {
			fit = append(fit, node.Name)
		}
	}
	if len(fit) == 0 {
		if len(reasons) > maxReasons {
			reasons = append(reasons[:maxReasons], "and so on")
		}
		return "", errors.New("no node can take it: " + cmp.Or(strings.Join(reasons, "; "), "there is no node "+p.Node))
	}
	near := slices.DeleteFunc(slices.Clone(fit), func(node string) bool { return !slices.Contains(present, node) })
	if len(near) > 0 {
		fit = near
	}
	best := fit[0]
	if len(fit) > 1 {
		p.askRoom(ctx, fit)
		best = slices.MaxFunc(fit, func(a, b string) int { return cmp.Compare(p.free[a], p.free[b]) })
	}
	for _, e := range r.Entries {
		if _, asked := p.free[best]; asked {
			p.free[best] -= e.Size
		}
	}
	for _, u := range p.usersOf(r.Entries) {
		if u.Now != nil {
			p.layout = p.layout.Without(u.Now)
		}
		p.layout = p.layout.With(u.Next, best)
	}
	return best, nil
}

func (p *planner) askRoom(ctx context.Context, nodes []string) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node string) bool {
		_, asked := p.free[node]
		return asked
	})
	for _, answer := range nodeexec.Ask[[]nodeapi.Disk](ctx, p.Request.Nodes, nodes, nodeTimeout, "disks") {
		p.free[answer.Node] = 0
		for _, disk := range answer.Value {
			if disk.State == nodeapi.DiskOnline {
				p.free[answer.Node] = max(p.free[answer.Node], disk.Room)
			}
		}
	}
}

// volumeObstacle says why a node cannot have both volumes of each claim, or gives "".
func (p *planner) volumeObstacle(r *record, node *corev1.Node, present []string) string {
	if !schedule.InService(node) || !nodeexec.IsRunning(p.drivers[node.Name]) {
		return nodeexec.ErrNoDriver.Error()
	}
	if p.class != nil {
		if _, allowed := claims.AllowedTerm(p.class, node); !allowed {
			return "class " + p.class.Name + " does not allow it"
		}
	}
	if why := p.classShareObstacle(node.Name); why != "" {
		return why
	}
	for _, e := range r.Entries {
		foreign := e.Old
		if p.Undo {
			foreign = p.survey.PV(e.Target)
		}
		switch {
		case r.Action == CopyBack && !pvinfo.Allows(e.Old, node):
			return "the volume of claim " + e.Claim.Name + " is not there"
		case r.Action == CopyBack && p.shares.Obstacle(e.Old, node.Name) != "":
			return p.shares.Obstacle(e.Old, node.Name)
		case !pvinfo.Allows(foreign, node):
			return "PV " + foreign.Name + " cannot be mounted there"
		case foreign.Spec.CSI != nil && !p.hasDriver(node.Name, foreign.Spec.CSI.Driver):
			return foreign.Spec.CSI.Driver + " does not run there"
		case !isLooseFolder(foreign):
		case p.Undo:
			home := foreign.Annotations[v1alpha1.CopiedOnAnnotation]
			if node.Name != home || len(present) > 0 && !slices.Contains(present, home) {
				return "the folder of PV " + foreign.Name + " is on node " + home + ": move claim " + e.Claim.Name +
					" and its pods there first"
			}
		case !slices.Contains(present, node.Name) && (len(present) > 0 || p.Node == ""):
			return "PV " + foreign.Name + " does not say which node has its folder: name that with --node"
		}
	}
	return ""
}

// classShareObstacle says why a node could not make a volume of a shared class, or gives "".
func (p *planner) classShareObstacle(node string) string {
	if p.share == "" {
		return ""
	}
	if why := p.sharers.Refusal(node, p.share); why != "" {
		return "it cannot make a volume of class " + p.class.Name + ": " + why
	}
	return ""
}

// isLooseFolder reports whether a PV is a path of whatever node. On another the same path may hold something else.
func isLooseFolder(pv *corev1.PersistentVolume) bool {
	return pv.Spec.HostPath != nil && !pvinfo.Pinned(pv)
}

func (p *planner) hasDriver(node, driver string) bool {
	return slices.ContainsFunc(p.csiNodes, func(n storagev1.CSINode) bool {
		return n.Name == node &&
			slices.ContainsFunc(n.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
	})
}

// podObstacle says why the claims' pods could not all run on a node, or gives "". Pods that are spread need a shared
// class, and so stay where they are. In an undo they go by the old volume, if that says where it is.
func (p *planner) podObstacle(r *record, node *corev1.Node, spread bool) string {
	users := p.usersOf(r.Entries)
	loose := func(e *entry) bool { return isLooseFolder(p.survey.PV(e.Target)) }
	pinned := func(e *entry) bool { return pvinfo.Pinned(p.survey.PV(e.Target)) }
	if spread || p.Undo && !slices.ContainsFunc(r.Entries, loose) && !slices.ContainsFunc(r.Entries, pinned) {
		return ""
	}
	for _, u := range users {
		if why := p.survey.ShareObstacleOf(u, node.Name); why != "" {
			return u.Name + " could not run there: " + why
		}
	}
	if p.Undo && !slices.ContainsFunc(r.Entries, loose) {
		return ""
	}
	if len(users) == 0 && p.Node == "" {
		return schedule.NodeObstacle(&corev1.Pod{}, node)
	}
	layout := p.layout
	for _, u := range users {
		if u.Now != nil {
			layout = layout.Without(u.Now)
		}
	}
	for _, u := range users {
		if why := layout.Obstacle(u.Next, node); why != "" {
			return u.Name + " could not run there: " + why
		}
		layout = layout.With(u.Next, node.Name)
		for _, name := range u.Claims {
			if claim := p.claim(name); claim != nil && !r.has(name) {
				if pv := p.survey.PV(claim.Spec.VolumeName); pv != nil && !pvinfo.Allows(pv, node) {
					return u.Name + " also has claim " + name.Name + ", whose volume is not there"
				}
			}
		}
	}
	return ""
}

// checkNodesAnswer finds a node that could not tell when its pods have ended, as one with an older driver.
func (p *planner) checkNodesAnswer(ctx context.Context, r *record, nodes []string) error {
	var query nodeapi.UsersQuery
	for _, e := range r.Entries {
		if pvinfo.IsBlock(e.Old) {
			query.StagedDevices = append(query.StagedDevices, e.Old.Name)
		}
	}
	slices.Sort(nodes)
	for _, node := range slices.Compact(nodes) {
		if _, err := p.Request.users(ctx, node, query); err != nil {
			return fmt.Errorf("a copy needs this version of the driver on the nodes of its pods: %w", err)
		}
	}
	return nil
}
