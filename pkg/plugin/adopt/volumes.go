package adopt

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/v1alpha1"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (m *Migration) planVolumes(ctx context.Context, s *survey, plan *Plan) {
	plan.Volumes = append(plan.Volumes, m.selectVolumes(s)...)
	places := s.places()
	for _, v := range plan.Volumes {
		if v.Status != Planned {
			continue
		}
		if err := m.planVolume(s, v, places); err != nil {
			v.refuse(err)
		}
	}
	if m.Undo {
		m.findRecords(ctx, plan.Volumes)
	} else {
		m.rehearse(ctx, plan.Volumes)
	}
	for _, v := range plan.Volumes {
		if v.Status == Planned {
			m.noteDifferences(s, v, plan)
		}
	}
	if !s.controllerRuns && slices.ContainsFunc(plan.Volumes, func(v *Volume) bool { return v.Status == Planned }) {
		plan.Notices = append(plan.Notices,
			"The driver's controller, which replaces the PVs, is not running. This command will wait for it: "+
				"see `kubectl -n "+nodeexec.Namespace+" get pods`.")
	}
}

func (m *Migration) selectVolumes(s *survey) (selected []*Volume) {
	known := maps.Clone(s.pvs)
	for name, j := range s.journals {
		known[name] = j.Spec.Old
	}
	names := slices.Clone(m.PVs)
	for _, name := range m.Claims {
		key := volume.Claim{Namespace: m.Namespace, Name: name}
		switch claim := s.claims[key]; {
		case claim == nil:
			selected = append(selected, &Volume{
				Claim: key.String(), Outcome: Outcome{Refused, "there is no such claim: check its name, and -n"},
			})
		case claim.Spec.VolumeName == "":
			selected = append(selected, &Volume{
				Claim: key.String(), Outcome: Outcome{Refused, "the claim has no volume yet"},
			})
		default:
			names = append(names, claim.Spec.VolumeName)
		}
	}
	for name, pv := range known {
		relevant := m.isPeer(pv.Annotations[provisionedByAnnotation]) || pv.Annotations[originAnnotation] != ""
		if m.All && relevant && (m.Namespace == "" || m.Namespace == pvinfo.Claim(pv).Namespace) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		v := &Volume{PV: name, Outcome: Outcome{Refused, "there is no such PV"}}
		if pv := known[name]; pv != nil {
			v.Claim, v.Path, v.old, v.journal = pvinfo.Claim(pv).String(), pvinfo.Path(pv), pv, s.journals[name]
			v.Outcome = Outcome{Status: Planned}
		}
		selected = append(selected, v)
	}
	slices.SortStableFunc(selected, func(a, b *Volume) int { return strings.Compare(a.Name(), b.Name()) })
	return selected
}

func (m *Migration) operation() v1alpha1.Operation {
	if m.Undo {
		return v1alpha1.OperationUndo
	}
	return v1alpha1.OperationAdopt
}

func (m *Migration) planVolume(s *survey, v *Volume, places []place) error {
	provisioner := v.old.Annotations[provisionedByAnnotation]
	if !isOurs(v.old) && !m.isPeer(provisioner) {
		return fmt.Errorf("its provisioner is %q: if that is local-path under another name, pass it with --provisioner",
			provisioner)
	}
	node, err := nodeOf(v.old, s.nodes)
	if node != nil {
		v.Node = node.Name
	}
	if m.Undo && isOurs(v.old) {
		v.disown = volume.ID(v.old.Spec.CSI.VolumeHandle)
	}
	switch {
	case v.journal != nil && v.journal.Spec.Operation != m.operation():
		return fmt.Errorf("its %s is under way: try again when that is done", v.journal.Spec.Operation)
	case v.journal != nil:
		v.Reason = "begun by an earlier run"
		return nil
	case m.Undo != isOurs(v.old):
		v.Status = Unchanged
		return nil
	case m.Undo && v.old.Annotations[originAnnotation] == "":
		return errors.New("it was not adopted, so there is no one to hand it back to")
	case err != nil:
		return err
	}
	if err := pvswap.Check(v.old, s.claims[pvinfo.Claim(v.old)]); err != nil {
		return err
	}
	if m.Undo {
		v.handedBack, err = handedBack(v.old, node)
		return err
	}
	if err := checkAdoptable(s, v, node, places); err != nil {
		return err
	}
	v.adoption = m.adoption(s, v)
	return nil
}

func checkAdoptable(s *survey, v *Volume, node *corev1.Node, places []place) error {
	if err := checkShape(v.old); err != nil {
		return err
	}
	if node.Labels[volume.TopologyKey] != volume.TopologyValue(node.Name) {
		return fmt.Errorf("the driver is not registered on node %s: see `kubectl -n %s get pods -o wide`", node.Name,
			nodeexec.Namespace)
	}
	for _, pod := range s.usersOf(v.old) {
		if pod.Spec.NodeName != "" && pod.Spec.NodeName != node.Name {
			return fmt.Errorf("pod %s runs on node %s, and so writes to another directory than the PV's on %s: "+
				"stop it, and copy what you need to %[3]s", pod.Name, pod.Spec.NodeName, node.Name)
		}
	}
	directory := path.Clean(v.Path)
	for _, other := range places {
		if other.pv == v.PV || other.node != "" && other.node != node.Name {
			continue
		}
		if within(other.path, directory) || other.owned && within(directory, other.path) {
			return fmt.Errorf("PV %s names %s too, and deleting one would erase the other's files: "+
				"set the one that you do not need to Retain, and only then delete it", other.pv, other.path)
		}
	}
	return nil
}

// place is the directory that some PV names.
type place struct {
	pv, path string
	node     string // empty if it may be on any
	owned    bool   // a provisioner erases it with its PV
}

func (s *survey) places() (places []place) {
	for _, name := range slices.Sorted(maps.Keys(s.pvs)) {
		pv := s.pvs[name]
		if directory := pvinfo.Path(pv); directory != "" {
			p := place{
				pv: name, path: path.Clean(directory), owned: pv.Annotations[provisionedByAnnotation] != "" ||
					isOurs(pv),
			}
			if node, err := nodeOf(pv, s.nodes); err == nil {
				p.node = node.Name
			}
			places = append(places, p)
		}
	}
	return places
}

func (m *Migration) adoption(s *survey, v *Volume) nodeapi.Adoption {
	modes := v.old.Spec.AccessModes
	a := nodeapi.Adoption{
		Name: v.PV, Claim: pvinfo.Claim(v.old), Size: v.old.Spec.Capacity.Storage().Value(), Path: v.Path,
		Bases:         m.Bases,
		MixedAccess:   len(modes) > 1 && slices.Contains(modes, corev1.ReadOnlyMany),
		IgnoreFSGroup: v.old.Spec.HostPath != nil,
	}
	if s.peer != nil {
		a.Bases = slices.Concat(s.peer.paths.Paths(v.Node), m.Bases)
		a.Archive = s.peer.mayKeepData()
	}
	// local-path never answers a request to grow. The size is soft, so the new PV can simply grant it.
	if claim := s.claims[a.Claim]; claim != nil && claim.Spec.VolumeName == v.PV {
		a.Size = max(a.Size, claim.Spec.Resources.Requests.Storage().Value())
	}
	return a
}

func (m *Migration) noteDifferences(s *survey, v *Volume, plan *Plan) {
	if m.Undo {
		plan.differs("Only a running local-path-provisioner erases a volume that it was handed back, " +
			"and nothing grows one.")
		return
	}
	if v.old.Spec.HostPath != nil {
		plan.differs("Kubernetes ignores SELinux labels on a hostPath PV, and applies them to an adopted one.")
	}
	plan.differs("A directory that goes missing is an error, and is never made again empty.")
	plan.differs("Each claim is Lost for a moment, and may get an event that says its data is lost. It is not.")
	if s.peer != nil {
		s.peer.noteScripts(plan)
	}
	for _, class := range s.classes {
		if class.Name == v.old.Spec.StorageClassName && !m.Classes && m.isPeer(class.Provisioner) {
			plan.differs(fmt.Sprintf("Class %s stays local-path's, and so do its new claims. --classes changes that, "+
				"and lets its claims grow.", class.Name))
		}
	}
}
