package placement

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// group is volumes that must end on one node, because pods tie them together.
type group struct {
	pvs       []*corev1.PersistentVolume // by name, without those that are moving
	moves     []*movestore.Summary       // that are under way, or ended unseen
	consumers []*consumer
	asked     []string // the PVs that the request names
}

// groups starts from each PV that is asked for, and follows pods to their other claims.
func (s *planner) groups() ([]*group, error) {
	asked, err := s.asked()
	if err != nil {
		return nil, err
	}
	consumersOf := s.consumersByPV()
	var groups []*group
	groupOf := map[string]*group{}
	for _, first := range asked {
		if groupOf[first] == nil {
			groups = append(groups, s.gather(first, consumersOf, groupOf))
		}
		groupOf[first].asked = append(groupOf[first].asked, first)
	}
	for _, g := range groups {
		s.findEndedMove(g)
	}
	return groups, nil
}

func (s *planner) consumersByPV() map[string][]*consumer {
	consumersOf := map[string][]*consumer{}
	for _, u := range s.consumers {
		for _, pv := range s.movable(u) {
			consumersOf[pv] = append(consumersOf[pv], u)
		}
	}
	return consumersOf
}

func (s *planner) gather(first string, consumersOf map[string][]*consumer, groupOf map[string]*group) *group {
	g := &group{}
	var names []string
	for queue := []string{first}; len(queue) > 0; queue = queue[1:] {
		pv := queue[0]
		if groupOf[pv] != nil {
			continue
		}
		groupOf[pv] = g
		if m := s.underWay(pv); m == nil {
			names = append(names, pv)
		} else if !slices.Contains(g.moves, m) {
			g.moves, queue = append(g.moves, m), append(queue, m.PVs...)
		}
		for _, u := range consumersOf[pv] {
			if !slices.Contains(g.consumers, u) {
				g.consumers, queue = append(g.consumers, u), append(queue, s.movable(u)...)
			}
		}
	}
	slices.Sort(names)
	for _, name := range names {
		g.pvs = append(g.pvs, s.byName[name])
	}
	return g
}

// findEndedMove keeps a command that is run again, and names no destination, from moving its claims a second time.
func (s *planner) findEndedMove(g *group) {
	if len(g.moves) > 0 || len(s.Claims) == 0 {
		return
	}
	m := s.lastMove(g.asked[0])
	if m == nil || !m.Moved || m.Requested != nil || s.To != "" && s.To != m.To {
		return
	}
	if !slices.ContainsFunc(g.pvs, func(pv *corev1.PersistentVolume) bool { return s.nodeOf(pv) != m.To }) {
		g.moves, g.pvs = []*movestore.Summary{m}, nil
	}
}

// movable names a consumer's PVs that this driver can move.
func (s *planner) movable(u *consumer) (pvs []string) {
	for _, name := range u.claims {
		if s.checkClaim(name) == nil {
			pvs = append(pvs, s.claims[name].Spec.VolumeName)
		}
	}
	return pvs
}

func (s *planner) checkClaim(name volume.Claim) error {
	claim, pv := s.claims[name], s.pvOf(name)
	switch {
	case claim == nil:
		return fmt.Errorf("there is no claim %q in namespace %s", name.Name, name.Namespace)
	case s.underWay(claim.Spec.VolumeName) != nil:
		return nil
	case pv == nil:
		return fmt.Errorf("claim %s has no volume to move: see `kubectl localpath explain %s -n %s`", name, name.Name,
			name.Namespace)
	case pvinfo.ID(pv) == "":
		return fmt.Errorf("claim %s is not a volume of %s%s", name, volume.DriverName, adoptHint(pv))
	case pvinfo.Shared(pv):
		return SharedError("claim " + name.String())
	case podOf(claim) != "":
		return fmt.Errorf("claim %s is ephemeral: it is erased with pod %s, which a move would stop",
			name, podOf(claim))
	}
	return nil
}

func adoptHint(pv *corev1.PersistentVolume) string {
	if pv.Annotations[pvinfo.LocalPathNode] != "" ||
		pv.Annotations["pv.kubernetes.io/provisioned-by"] == "rancher.io/local-path" {
		return " (`kubectl localpath adopt` makes it one)"
	}
	return ""
}

// asked names the PVs of a request. Each exists or is moving.
func (s *planner) asked() (pvs []string, err error) {
	for _, name := range s.Claims {
		if err := s.checkClaim(name); err != nil {
			return nil, err
		}
		pvs = append(pvs, s.claims[name].Spec.VolumeName)
	}
	for _, name := range s.pvNames {
		if pv := s.byName[name]; pv != nil && pvinfo.ID(pv) != "" || s.underWay(name) != nil {
			pvs = append(pvs, name)
		}
	}
	if s.From == "" {
		return pvs, nil
	}
	for _, m := range s.Moves {
		if m.From == s.From && !m.Ended() {
			pvs = append(pvs, m.PVs...)
		}
	}
	for i := range s.PVs {
		if pv := &s.PVs[i]; pvinfo.ID(pv) != "" && s.nodeOf(pv) == s.From && s.underWay(pv.Name) == nil &&
			!s.willBeErased(pv) {
			pvs = append(pvs, pv.Name)
		}
	}
	return pvs, nil
}

// willBeErased reports whether a volume is being erased, or will be with its pod.
func (s *planner) willBeErased(pv *corev1.PersistentVolume) bool {
	return podOf(s.claims[s.claimOf(pv)]) != "" ||
		pv.Status.Phase == corev1.VolumeReleased &&
			pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}
