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
	"github.com/localpath-csi/localpath-csi/pkg/kube/claims"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvswap"
	"github.com/localpath-csi/localpath-csi/pkg/kube/schedule"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (m *Migration) planVolumes(ctx context.Context, s *clusterState, plan *Plan) error {
	plan.Volumes = append(plan.Volumes, m.selectVolumes(s)...)
	if slices.ContainsFunc(plan.Volumes, func(v *Volume) bool { return v.Shared }) {
		if err := m.readShares(ctx, s); err != nil {
			return err
		}
	}
	directories := s.directories()
	for _, v := range plan.Volumes {
		if v.Status != Planned {
			continue
		}
		if err := m.planVolume(s, v, directories); err != nil {
			v.refuse(err)
		}
	}
	if m.Undo {
		m.findRecords(ctx, plan.Volumes)
		s.findSharedRecords(plan.Volumes)
	} else {
		m.dryRun(ctx, s, plan.Volumes)
	}
	for _, v := range plan.Volumes {
		if v.Status == Planned {
			m.noteDifferences(s, v, plan)
		}
	}
	if !s.controllerRuns && slices.ContainsFunc(plan.Volumes, func(v *Volume) bool { return v.Status == Planned }) {
		plan.Notices = append(plan.Notices,
			"The driver's controller, which replaces the PVs, is not running. This command will wait for it: "+
				"see `kubectl -n "+v1alpha1.Namespace+" get pods`.")
	}
	return nil
}

func (m *Migration) selectVolumes(s *clusterState) (selected []*Volume) {
	known := maps.Clone(s.PVByName)
	for name, r := range s.replacements {
		known[name] = r.Spec.Old
	}
	names := slices.Clone(m.PVs)
	for _, name := range m.Claims {
		key := volume.Claim{Namespace: m.Namespace, Name: name}
		refuse := func(why string) {
			selected = append(selected, &Volume{Claim: key.String(), Outcome: Outcome{Refused, why}})
		}
		switch claim := s.Claims[key]; {
		case claim == nil:
			refuse("there is no such claim: check its name, and -n")
		case claim.Spec.VolumeName == "":
			refuse("the claim has no volume yet")
		default:
			names = append(names, claim.Spec.VolumeName)
		}
	}
	for name, pv := range known {
		relevant := m.isSource(pv.Annotations[provisionedByAnnotation]) || pv.Annotations[originAnnotation] != ""
		if m.All && relevant && (m.Namespace == "" || m.Namespace == pvinfo.Claim(pv).Namespace) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		v := &Volume{PV: name, Outcome: Outcome{Refused, "there is no such PV"}}
		if pv := known[name]; pv != nil {
			v.Claim, v.Path, v.Outcome = pvinfo.Claim(pv).String(), location(pv), Outcome{Status: Planned}
			v.old, v.replacement = pv, s.replacements[name]
			v.Shared = isShared(pv) && (isOurs(pv) || m.isSource(pv.Annotations[provisionedByAnnotation]))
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

func (m *Migration) planVolume(s *clusterState, v *Volume, directories []pvDirectory) error {
	provisioner := v.old.Annotations[provisionedByAnnotation]
	if !isOurs(v.old) && !m.isSource(provisioner) {
		return fmt.Errorf("its provisioner is %q: if that is local-path or nfs-subdir under another name, "+
			"pass it with --provisioner", provisioner)
	}
	node, err := nodeOf(v.old, s.Nodes)
	if node != nil {
		v.Node, v.via = node.Name, node.Name
	}
	if v.Shared {
		v.via, err = s.serverOf(v.Path), nil
	}
	if r := v.replacement; v.Shared && r != nil && isOurs(r.Spec.New) {
		v.via = s.serverOf(pvinfo.Path(r.Spec.New))
	}
	if m.Undo && isOurs(v.old) {
		v.disown = volume.ID(v.old.Spec.CSI.VolumeHandle)
	}
	switch {
	case v.replacement != nil && v.replacement.Spec.Operation != m.operation():
		return fmt.Errorf("its %s is under way: try again when that is done", v.replacement.Spec.Operation)
	case v.replacement != nil:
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
	if err := pvswap.Check(v.old, s.Claims[pvinfo.Claim(v.old)]); err != nil {
		return err
	}
	if m.Undo {
		v.handedBack, err = handedBack(v.old, node)
		return err
	}
	if v.Shared {
		return m.planShared(s, v, directories)
	}
	if err := checkAdoptable(s, v, node, directories); err != nil {
		return err
	}
	v.adoption = m.adoption(s, v)
	return nil
}

func checkAdoptable(s *clusterState, v *Volume, node *corev1.Node, directories []pvDirectory) error {
	if err := checkSupported(v.old); err != nil {
		return err
	}
	if node.Labels[volume.TopologyKey] != volume.TopologyValue(node.Name) {
		return fmt.Errorf("the driver is not registered on node %s: see `kubectl -n %s get pods -o wide`", node.Name,
			v1alpha1.Namespace)
	}
	for _, pod := range s.usersOf(v.old) {
		if !schedule.Finished(pod) && pod.Spec.NodeName != "" && pod.Spec.NodeName != node.Name {
			return fmt.Errorf("pod %s runs on node %s, and so writes to another directory than the PV's on %s: "+
				"stop it, and copy what you need to %[3]s", pod.Name, pod.Spec.NodeName, node.Name)
		}
	}
	return checkOverlap(v, node.Name, directories)
}

// checkOverlap takes no node for a shared volume.
func checkOverlap(v *Volume, node string, directories []pvDirectory) error {
	for _, other := range directories {
		directory := v.Path
		if other.onServer && v.old.Spec.NFS != nil {
			directory = remoteOf(v.old.Spec.NFS).path
		} else if other.onServer {
			continue
		}
		if other.pv == v.PV || node != "" && other.node != "" && other.node != node {
			continue
		}
		if pvinfo.Within(other.path, directory) || other.owned && pvinfo.Within(directory, other.path) {
			return fmt.Errorf("PV %s names %s too, and deleting one would erase the other's files: "+
				"set the one that you do not need to Retain, and only then delete it", other.pv, other.path)
		}
	}
	return nil
}

// pvDirectory is the directory that some PV names.
type pvDirectory struct {
	pv, path string
	node     string // empty if it may be on any
	owned    bool   // a provisioner erases it with its PV
	// onServer is set for the path of an nfs PV that no node has mounted. Its server may be any under another name.
	onServer bool
}

func (s *clusterState) directories() (directories []pvDirectory) {
	for _, name := range slices.Sorted(maps.Keys(s.PVByName)) {
		pv := s.PVByName[name]
		owned := pv.Annotations[provisionedByAnnotation] != "" || isOurs(pv)
		if pv.Spec.NFS != nil {
			directories = append(directories,
				s.nfsDirectories(pvDirectory{pv: name, owned: owned}, remoteOf(pv.Spec.NFS))...)
		} else if directory := pvinfo.Path(pv); directory != "" {
			p := pvDirectory{pv: name, path: path.Clean(directory), owned: owned}
			if node, err := nodeOf(pv, s.Nodes); err == nil {
				p.node = node.Name
			}
			directories = append(directories, p)
		}
	}
	return directories
}

func (m *Migration) adoption(s *clusterState, v *Volume) nodeapi.Adoption {
	modes := v.old.Spec.AccessModes
	a := nodeapi.Adoption{
		Name: v.PV, Claim: pvinfo.Claim(v.old), Size: v.old.Spec.Capacity.Storage().Value(), Path: v.Path,
		Bases:         m.Bases,
		MixedAccess:   len(modes) > 1 && slices.Contains(modes, corev1.ReadOnlyMany),
		IgnoreFSGroup: v.old.Spec.HostPath != nil,
	}
	if s.source != nil {
		a.Bases = slices.Concat(s.source.paths.Paths(v.Node), m.Bases)
		a.Archive = s.source.mayKeepData()
	}
	// local-path never answers a request to grow. The size is soft, so the new PV can simply grant it.
	if claim := s.Claims[a.Claim]; claim != nil && claim.Spec.VolumeName == v.PV {
		a.Size = max(a.Size, claims.Size(claim))
	}
	return a
}

func (m *Migration) noteDifferences(s *clusterState, v *Volume, plan *Plan) {
	if m.Undo {
		plan.addDifference("Only its old provisioner, while that runs, erases a volume that was handed back, " +
			"and nothing grows one.")
		return
	}
	if v.old.Spec.HostPath != nil {
		plan.addDifference("Kubernetes ignores SELinux labels on a hostPath PV, and applies them to an adopted one.")
	}
	plan.addDifference("A directory that goes missing is an error, and is never made again empty.")
	plan.addDifference("Each claim is Lost for a moment, and may get an event that says its data is lost. It is not.")
	if v.old.Spec.NFS != nil {
		noteNFSDifferences(v, plan)
	} else if s.source != nil {
		s.source.noteScripts(plan)
	}
	for _, class := range s.Classes {
		if class.Name == v.old.Spec.StorageClassName && !m.Classes && m.isSource(class.Provisioner) {
			plan.addDifference(fmt.Sprintf("Class %s stays with %s, and so do its new claims. "+
				"--classes changes that, and lets its claims grow.", class.Name, class.Provisioner))
		}
	}
}
