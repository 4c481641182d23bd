package engine

import (
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Adoption asks for a directory that another provisioner made to become a soft volume, where it is and as it is.
type Adoption struct {
	Name          string
	Claim         volume.Claim
	Size          int64
	MixedAccess   bool
	Path          string   // of the host
	Bases         []string // the other provisioner's paths; the one above Path becomes a disk, unless Path is on one
	Archive       bool     // as the class parameter archiveOnDelete
	IgnoreFSGroup bool
	DryRun        bool
}

// Adopt records a directory as a volume. It can be repeated. After a dry run the volume has no id, unless it was
// adopted before.
func (e *Engine) Adopt(a Adoption) (Volume, error) {
	if err := errors.Join(volume.CheckName(a.Name), SizeRange{Required: a.Size}.check()); err != nil {
		return Volume{}, err
	}
	release, err := e.busy.try("volume", volume.Key(a.Name))
	if err != nil {
		return Volume{}, err
	}
	defer release()
	base, known, err := e.baseOf(a)
	if err != nil {
		return Volume{}, err
	}
	// A base that is refused must not become a disk, and an unfit kernel may not get as far as opening it.
	if !known || e.options.Unfit != nil {
		if err := e.unfit(base, e.memoryAt(base)); err != nil {
			return Volume{}, refuseUnfit(err)
		}
	}
	v := &volume.Volume{
		Name: a.Name, Path: strings.TrimPrefix(path.Clean(a.Path), base+"/"), Size: a.Size,
		Backend: volume.Dir, Claim: a.Claim, MixedAccess: a.MixedAccess, Adopted: true, IgnoreFSGroup: a.IgnoreFSGroup,
	}
	if a.Archive {
		v.KeepSeconds, v.Parameters = volume.Forever, map[string]string{"archiveOnDelete": "true"}
	}
	// A refusal or a dry run must not make the base a disk. One that is a disk says itself what is wrong.
	v.OwnFilesystem, err = e.isMountPoint(base, v)
	if !known && (err != nil || a.DryRun) {
		return Volume{Volume: v, Disk: base}, err
	}
	s, err := e.acquirePath(base)
	if err != nil {
		return Volume{}, err
	}
	defer s.release()
	return s.adopt(v, a.DryRun)
}

// baseOf finds the disk that an adoption's directory is on, or else the base that is to become one.
func (e *Engine) baseOf(a Adoption) (base string, known bool, err error) {
	var disks []string
	for _, slot := range e.allSlots() {
		disks = append(disks, slot.path)
	}
	for _, candidates := range [][]string{disks, a.Bases} {
		for _, candidate := range candidates {
			candidate = path.Clean(candidate)
			if path.IsAbs(candidate) && strings.HasPrefix(path.Clean(a.Path), candidate+"/") &&
				len(candidate) > len(base) {
				base = candidate
			}
		}
		// Cleaning a ".." away would not give the path that the kernel takes.
		if base != "" && !slices.Contains(strings.Split(a.Path, "/"), "..") {
			return base, slices.Contains(disks, base), nil
		}
	}
	return "", false, volume.ErrRefused.Errorf("%q is under no configured path of node %s (%s): "+
		"add its folder to the configuration",
		a.Path, e.options.Node, strings.Join(slices.Concat(a.Bases, disks), ", "))
}

// isMountPoint looks at a directory below a base that need not be a disk, as strictly as at a volume's.
func (e *Engine) isMountPoint(base string, v *volume.Volume) (bool, error) {
	if err := v.CheckPath(); err != nil {
		return false, volume.ErrRefused.Errorf("%w", err)
	}
	found, err := e.statBelow(base, v.Path)
	if err == nil && !found.IsDir() {
		err = unix.ENOTDIR
	}
	if err != nil {
		return false, volume.ErrRefused.Errorf("%s/%s is missing on node %s, or is not a plain directory (%s)",
			base, v.Path, e.options.Node, err.Error())
	}
	return found.MountRoot, nil
}

func (e *Engine) statBelow(base, relative string) (linux.Stat, error) {
	root, err := e.host.Resolve(base)
	if err != nil {
		return linux.Stat{}, err
	}
	defer root.Close()
	parent, err := root.Sub(path.Dir(relative))
	if err != nil {
		return linux.Stat{}, err
	}
	defer parent.Close()
	return parent.Stat(path.Base(relative))
}

func (s *store) adopt(v *volume.Volume, dryRun bool) (Volume, error) {
	before, err := s.named(volume.Key(v.Name))
	switch {
	case err != nil:
		return Volume{}, err
	case before != nil && (before.Path != v.Path || before.State != volume.Ready):
		return Volume{}, volume.ErrRefused.Errorf("volume %s has that name already, at %s", before.ID,
			s.hostPath(before))
	case before != nil:
		err := s.checkData(before)
		if err == nil && !dryRun {
			err = s.disk.SetState(before)
		}
		return s.describe(before), err
	case s.unfit() != nil:
		return Volume{}, refuseUnfit(s.unfit())
	case dryRun:
		return Volume{Volume: v, Disk: s.disk.Path()}, s.checkDirectory(v)
	}
	v.ID = volume.NewID(s.disk.ID(), v.Name)
	if err := s.record(v, volume.Ready); err != nil {
		return Volume{}, err
	}
	klog.InfoS("Adopted volume", "volume", v.ID, "claim", v.Claim.String(), "path", s.hostPath(v))
	return s.describe(v), nil
}

// Disown drops an adopted volume's record and leaves its directory. It succeeds if that has been done.
func (e *Engine) Disown(id volume.ID) error {
	err := e.change(id, func(s *store) error {
		v, err := s.staying(id)
		if err != nil {
			return err
		}
		if !v.Adopted {
			return volume.ErrRefused.Errorf("volume %s was not adopted, so there is no one to hand it back to", id)
		}
		if err := s.drop(v); err != nil {
			return err
		}
		klog.InfoS("Handed a volume back", "volume", id, "path", s.hostPath(v))
		return nil
	})
	if errors.Is(err, volume.ErrNotFound) && id.Valid() && !errors.Is(err, errOtherDisk) {
		return nil
	}
	return err
}
