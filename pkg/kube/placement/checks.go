package placement

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (s *planner) describe(pv *corev1.PersistentVolume) Volume {
	v := Volume{Name: pv.Name, Claim: s.claimOf(pv)}
	if record := s.record(pv); record != nil && !record.Unmeasured {
		v.Used = &record.Used
	}
	return v
}

// evicts reports whether moving these volumes evicts a consumer.
func (s *planner) evicts(u *consumer, leaving []*corev1.PersistentVolume) bool {
	return u.now != nil && slices.ContainsFunc(leaving, func(pv *corev1.PersistentVolume) bool {
		return s.nodeOf(pv) == u.now.Spec.NodeName && slices.Contains(u.claims, s.claimOf(pv))
	})
}

// blockers says what keeps volumes where they are, whatever the destination.
func (s *planner) blockers(g *group, leaving []*corev1.PersistentVolume) (reasons []string) {
	if len(leaving) > movestore.MaxVolumes {
		return []string{
			fmt.Sprintf("pods tie %d volumes together, and at most %d can move at once", len(leaving),
				movestore.MaxVolumes),
		}
	}
	for _, pv := range leaving {
		if why := s.volumeBlocker(pv); why != "" && !slices.Contains(reasons, why) {
			reasons = append(reasons, why)
		}
	}
	for _, u := range g.consumers {
		switch {
		case !s.evicts(u, leaving):
		case u.controller() == "DaemonSet":
			reasons = append(reasons, u.name+" belongs to a DaemonSet, and so to its node")
		case u.controller() == "" && !s.Force:
			reasons = append(reasons,
				"nothing would make "+u.name+" again once it is stopped: delete it first, or pass --force")
		}
	}
	return reasons
}

func (s *planner) volumeBlocker(pv *corev1.PersistentVolume) string {
	node, name := s.index.Node(pv)
	record, claim := s.record(pv), s.claims[s.claimOf(pv)]
	switch copying := pvinfo.CheckNoCopy(pv, claim); {
	case copying != nil:
		return copying.Error()
	case node == nil:
		return fmt.Sprintf("its node %s is not in the cluster: see `kubectl localpath recover` and `forget`", name)
	case s.host(name).unreachable != nil:
		return fmt.Sprintf("node %s must send the data, and is unreachable: %s", name, s.host(name).whyUnreachable())
	case record == nil && s.hosts != nil:
		return fmt.Sprintf("no online disk of node %s has %s", name, s.describe(pv))
	case record != nil && record.Problem != "":
		return record.Problem
	case pv.DeletionTimestamp != nil || claim != nil && claim.DeletionTimestamp != nil:
		return fmt.Sprintf("%s is being deleted", s.describe(pv))
	}
	return ""
}

// nodeBlocker says why a node takes none of these volumes, apart from room and pods.
func (s *planner) nodeBlocker(node *corev1.Node, leaving []*corev1.PersistentVolume) string {
	h := s.host(node.Name)
	switch {
	case !schedule.Ready(node):
		return "the node is not ready"
	case h.unreachable != nil:
		return h.whyUnreachable()
	}
	for _, pv := range leaving {
		for i := range s.Classes {
			class := &s.Classes[i]
			if _, allowed := claims.AllowedTerm(class, node); class.Name == pv.Spec.StorageClassName && !allowed {
				return "the allowedTopologies of class " + class.Name + " exclude the node"
			}
		}
		if slices.ContainsFunc(h.Volumes, func(v nodeapi.Volume) bool {
			return v.Name == s.record(pv).Name && v.Moving == ""
		}) {
			return fmt.Sprintf("the node has another volume named %s: see `kubectl localpath volumes --orphans`",
				s.record(pv).Name)
		}
	}
	return ""
}

// pinningClaim says which of a consumer's claims stays behind and keeps it off a node.
func (s *planner) pinningClaim(u *consumer, node *corev1.Node) string {
	for _, name := range u.claims {
		claim, pv := s.claims[name], s.pvOf(name)
		switch {
		case claim == nil || s.checkClaim(name) == nil:
		case pv == nil:
			if selected := claim.Annotations[pvinfo.SelectedNode]; selected != "" && selected != node.Name {
				return fmt.Sprintf("its claim %s is being provisioned on %s", name.Name, selected)
			}
		case pvinfo.Allows(pv, node):
		case pvinfo.ID(pv) != "":
			return fmt.Sprintf("its claim %s is an ephemeral one of pod %s, and cannot move", name.Name, podOf(claim))
		default:
			return fmt.Sprintf("its claim %s cannot follow, since it is not a volume of %s%s", name.Name,
				volume.DriverName, adoptHint(pv))
		}
	}
	return s.shareObstacle(u, node.Name)
}

// warnings tells what does not come along.
func (s *planner) warnings(g *group, leaving []*corev1.PersistentVolume) (warnings []string) {
	for _, pv := range leaving {
		count := 0
		for _, snapshot := range s.host(s.nodeOf(pv)).Snapshots {
			if snapshot.Source.Valid() && snapshot.Source.Key() == pvinfo.ID(pv).Key() {
				count++
			}
		}
		if count > 0 {
			warnings = append(warnings,
				fmt.Sprintf("the snapshots of %s (%d) stay on %s", s.describe(pv), count, s.nodeOf(pv)))
		}
	}
	for _, u := range g.consumers {
		if s.evicts(u, leaving) {
			warnings = append(warnings, s.podWarnings(u)...)
		}
	}
	return warnings
}

func (s *planner) podWarnings(u *consumer) (warnings []string) {
	switch u.controller() {
	case "":
		warnings = append(warnings, u.name+" is deleted, and nothing makes it again")
	case "Job":
		warnings = append(warnings, u.name+" is stopped halfway, which counts against its Job's backoffLimit")
	}
	for _, name := range u.ephemeral {
		warnings = append(warnings, fmt.Sprintf("ephemeral claim %s is erased with %s", name.Name, u.name))
	}
	for _, v := range u.now.Spec.Volumes {
		if v.HostPath != nil {
			warnings = append(warnings, fmt.Sprintf("the hostPath %s of %s is not copied", v.HostPath.Path, u.name))
		}
	}
	for _, name := range u.claims {
		if pv := s.pvOf(name); pv != nil && pv.Spec.HostPath != nil {
			warnings = append(warnings,
				fmt.Sprintf("claim %s of %s is a hostPath, and is not copied", name.Name, u.name))
		}
	}
	return warnings
}

// notes tells what a node still has once its volumes have left.
func (s *planner) notes() (notes []string) {
	if s.From == "" {
		return nil
	}
	if count := len(s.host(s.From).Snapshots); count > 0 {
		notes = append(notes, fmt.Sprintf("Snapshots do not move: %d stay on %s, "+
			"and can be restored only while it is up.", count, s.From))
	}
	for i := range s.PVs {
		pv := &s.PVs[i]
		switch claim := s.claimOf(pv); {
		case pvinfo.ID(pv) != "" && s.nodeOf(pv) == s.From && podOf(s.claims[claim]) != "":
			notes = append(notes, fmt.Sprintf("Claim %s is ephemeral, and is erased with its pod.", claim))
		case pvinfo.ID(pv) == "" && pvinfo.Path(pv) != "" && pvinfo.Names(pv, s.From):
			notes = append(notes,
				fmt.Sprintf("%s stays: it is not a volume of %s%s.", s.describe(pv), volume.DriverName, adoptHint(pv)))
		}
	}
	for _, m := range s.Moves {
		if m.To == s.From && !m.Ended() {
			notes = append(notes, fmt.Sprintf("%s is bringing volumes to %s: cancel it, "+
				"or run this again once it has ended.", m.Name, s.From))
		}
	}
	if !s.node(s.From).Spec.Unschedulable {
		notes = append(notes, fmt.Sprintf("Node %s is not cordoned, so it can get new volumes: kubectl cordon %s",
			s.From, s.From))
	}
	return notes
}
