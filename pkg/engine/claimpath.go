package engine

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	mount "k8s.io/mount-utils"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// claimFreePath makes v the owner of its path, if no volume owns that and nothing lies there.
func (s *store) claimFreePath(ctx context.Context, v *volume.Volume) error {
	if err := s.checkFreePath(ctx, v); err != nil {
		return err
	}
	return s.claimPath(v)
}

// checkFreePath may ask the cluster, so the caller holds no lock that other volumes need.
func (s *store) checkFreePath(ctx context.Context, v *volume.Volume) error {
	if err := s.checkPath(v); err != nil {
		return err
	}
	occupied, err := s.disk.Exists(v.Path)
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EXDEV) {
		return volume.ErrRefused.Errorf("a link, a file or a mount lies on the way to %s: move it away, "+
			"or change the pathPattern", s.hostPath(v))
	}
	if err != nil {
		return err
	}
	if occupied {
		return s.occupied(v)
	}
	foreign, err := s.planParents(v)
	if err == nil && foreign {
		// The directory above may be a volume of local-path's that is not adopted yet.
		err = s.checkUnowned(ctx, v, nil)
	}
	return err
}

// checkPath refuses a path that is not allowed, or that overlaps another volume or another disk.
func (s *store) checkPath(v *volume.Volume) error {
	if err := v.CheckPath(); err != nil {
		return volume.ErrInvalid.Errorf("%w", err)
	}
	p := s.hostPath(v)
	for _, other := range s.engine.allSlots() {
		if strings.HasPrefix(other.path, s.disk.Path()+"/") &&
			(mount.PathWithinBase(p, other.path) || mount.PathWithinBase(other.path, p)) {
			return volume.ErrRefused.Errorf("%s overlaps disk %s: use another path", p, other.path)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.overlap(v)
}

// claimPath makes v the owner of its path, if no volume owns that.
func (s *store) claimPath(v *volume.Volume) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.overlap(v)
	if err == nil {
		s.insert(v)
	}
	return err
}

// overlap names the volume that is in v's way. The caller holds s.mu.
func (s *store) overlap(v *volume.Volume) error {
	key := s.paths.overlap(v.Path)
	if key == "" {
		return nil
	}
	owner, fix := s.volumes[key].volume, "give each claim a directory of its own"
	if owner.Path == v.Path {
		fix += `, or let a new claim take over an old one's with reuseDirectory: "true"`
	}
	return volume.ErrRefused.Errorf("%s overlaps volume %s: %s", s.hostPath(v), nameOf(owner), fix)
}

func nameOf(v *volume.Volume) string {
	if v.Claim == (volume.Claim{}) {
		return string(v.ID)
	}
	return fmt.Sprintf("%s of claim %s", v.ID, v.Claim)
}

func (s *store) occupied(v *volume.Volume) error {
	return volume.ErrRefused.Errorf(`%s exists on node %s and belongs to no volume: move it away, `+
		`or take it over with reuseDirectory: "true"`,
		s.hostPath(v), s.engine.options.Node)
}

// planParents counts the parents that are the driver's to remove: those that are missing, or that it made for another
// volume. It reports whether one of the others holds no volume of ours.
func (s *store) planParents(v *volume.Volume) (foreign bool, err error) {
	v.MadeParents = 0
	if v.FixedPath() != "" {
		return false, nil
	}
	// Else a parent could be seen on the disk, and its last volume be gone before the index is asked.
	s.parents.RLock()
	defer s.parents.RUnlock()
	for i, p := range v.Parents() {
		exists, err := s.disk.Exists(p)
		if err != nil {
			return false, err
		}
		s.mu.Lock()
		made, known := s.paths.made[p] > 0, len(s.paths.below[p]) > 0
		s.mu.Unlock()
		if (!exists || made) && v.MadeParents == i {
			v.MadeParents++
		}
		foreign = foreign || (exists && !known)
	}
	return foreign, nil
}

// checkUnowned asks the cluster whether a PV or claim still has v's directory, or the volume that is recorded there.
func (s *store) checkUnowned(ctx context.Context, v, recorded *volume.Volume) error {
	cluster := s.engine.options.Cluster
	if cluster == nil {
		return nil
	}
	owner, err := cluster.Owner(ctx, s.hostPath(v), recorded)
	if err != nil {
		return volume.ErrOffline.Errorf("cannot ask the cluster who owns %s: %w", s.hostPath(v), err)
	}
	if owner != "" {
		return volume.ErrRefused.Errorf("%s overlaps the data of %s: give each claim a directory of its own, "+
			"or bind the claim to that PV", s.hostPath(v), owner)
	}
	return nil
}

// volumeAround names the volume that a host path lies in, or gives "".
func (s *store) volumeAround(hostPath string) string {
	inside, isInside := strings.CutPrefix(hostPath, s.disk.Path()+"/")
	if !isInside {
		return ""
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range slices.Concat([]string{path.Clean(inside)}, (&volume.Volume{Path: inside}).Parents()) {
		if key := s.paths.owners[p]; key != "" {
			return nameOf(s.volumes[key].volume)
		}
	}
	return ""
}
