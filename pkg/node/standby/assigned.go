package standby

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A move removes a PV for a moment, and may be seen later than that.
const keepGoneFor = 10 * time.Second

// assigned is a PV whose volume or standby is on this node. It never changes.
type assigned struct {
	v1alpha1.Assignment
	current bool
	primary string // the topology value of the volume's node
	claim   corev1.ObjectReference
	gone    time.Time // when the PV was deleted
}

// moving is a move that has a PV's standby, on either node.
type moving struct {
	id       string
	handover *Handover // on the source
	closed   bool      // on the destination: the copy takes no session
}

// VolumeFollower must be served by a watch of all PVs.
func (s *Service) VolumeFollower() kube.Follower[*corev1.PersistentVolume] {
	return kube.Follower[*corev1.PersistentVolume]{
		Listed: func(pvs []*corev1.PersistentVolume) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.superseded = map[volume.ID]bool{}; s.assigned == nil {
				s.assigned = map[string]*assigned{}
			}
			for name := range s.assigned {
				s.markGone(name)
			}
			for _, pv := range pvs {
				s.take(pv)
			}
			s.wakeAll()
		},
		Changed: func(pv *corev1.PersistentVolume, deleted bool) {
			s.mu.Lock()
			defer s.mu.Unlock()
			before := s.assigned[pv.Name]
			if deleted {
				s.markGone(pv.Name)
				for _, id := range pvinfo.FailedOverFrom(pv) {
					delete(s.superseded, id)
				}
			} else {
				s.take(pv)
			}
			if before != s.assigned[pv.Name] {
				s.wakeAll()
			}
		},
	}
}

func (s *Service) wakeAll() {
	s.wakePrimaries.send()
	s.wakeCopies.send()
}

// markGone needs s.mu, as do the next two.
func (s *Service) markGone(pv string) {
	if a := s.assigned[pv]; a != nil && a.gone.IsZero() {
		a = new(*a)
		a.gone, s.assigned[pv] = time.Now(), a
	}
}

func (s *Service) take(pv *corev1.PersistentVolume) {
	for _, id := range pvinfo.FailedOverFrom(pv) {
		if !s.superseded[id] {
			s.superseded[id] = true
			s.wakeSweep.send()
		}
	}
	a := &assigned{primary: pvinfo.PinnedTo(pv)}
	if a.Assignment, a.current = pvinfo.Assignment(pv); a.Node != s.Node && !s.isPrimary(a) {
		delete(s.assigned, pv.Name)
		return
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		a.claim = kube.ClaimRef(ref.Namespace, ref.Name, ref.UID)
	}
	if s.assigned[pv.Name] = a; a.Node == s.Node && a.Volume.Valid() {
		s.everHere[a.Volume.Key()] = true
	}
}

func (s *Service) forgetGone() {
	maps.DeleteFunc(s.assigned, func(pv string, a *assigned) bool {
		return !a.gone.IsZero() && time.Since(a.gone) > keepGoneFor && s.moving[pv] == nil
	})
}

func (s *Service) isPrimary(a *assigned) bool {
	return a.current && a.primary == volume.TopologyValue(s.Node)
}

func (s *Service) isStandby(a *assigned) bool {
	return a != nil && a.current && a.Node == s.Node && !s.isPrimary(a)
}

// enterMove notes that a move has a PV. A driver that starts while a switch-over has removed the PV learns the
// assignment from the move. It needs s.mu.
func (s *Service) enterMove(m *v1alpha1.VolumeMove, v v1alpha1.MoveVolume) *moving {
	if known := s.moving[v.PV]; known == nil || known.id != m.ID() {
		s.moving[v.PV] = &moving{id: m.ID()}
	}
	if m.Spec.Failover == "" && v.Content == v1alpha1.ContentStandby && s.assigned != nil && s.assigned[v.PV] == nil {
		a := &assigned{current: true, primary: volume.TopologyValue(m.Status.From), gone: time.Now()}
		a.Volume, a.Node, a.Token, a.AgeSeconds = v.Source, m.Spec.To, v.Token, int64(time.Minute.Seconds())
		a.claim = kube.ClaimRef(v.Claim.Namespace, v.Claim.Name, v.ClaimUID)
		for _, other := range m.Status.Volumes {
			if other.Content == v.Content && other.Token == v.Token {
				a.Group = append(a.Group, other.PV)
			}
		}
		slices.Sort(a.Group)
		s.assigned[v.PV] = a
		s.wakeAll()
	}
	return s.moving[v.PV]
}

// Release undoes Promote's and Yield's hold on a PV's standby.
func (s *Service) Release(move, pv string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if known := s.moving[pv]; known != nil && known.id == move {
		delete(s.moving, pv)
	}
}

// groupOf gives an assignment's group in its order, or nil unless all its PVs agree. It needs s.mu.
func (s *Service) groupOf(a *assigned) (group []*assigned) {
	for _, pv := range a.Group {
		other := s.assigned[pv]
		if other == nil || !other.current || other.primary != a.primary || other.Node != a.Node ||
			other.Token != a.Token || !slices.Equal(other.Group, a.Group) {
			return nil
		}
		group = append(group, other)
	}
	return group
}
