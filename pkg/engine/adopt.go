package engine

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// AdoptRequest asks for a directory that another provisioner made to become a soft volume, where it is and as it is.
type AdoptRequest struct {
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

// Adopt records a directory as a volume. It can be repeated. After a dry run only one that was adopted has an id.
func (e *Engine) Adopt(a AdoptRequest) (Volume, error) {
	if err := errors.Join(volume.CheckName(a.Name), SizeRange{Required: a.Size}.Check()); err != nil {
		return Volume{}, err
	}
	unlock, err := e.locks.Try(task.Volume, volume.Key(a.Name))
	if err != nil {
		return Volume{}, err
	}
	defer unlock()
	base, isDisk, err := e.baseOf(a.Path, a.Bases)
	if err != nil {
		return Volume{}, err
	}
	// A base that is refused must not become a disk, and an unfit kernel may not get as far as opening it.
	if !isDisk || e.options.Unfit != nil {
		if err := e.pool.UnfitAt(base); err != nil {
			return Volume{}, volume.ErrRefused.Errorf("%w", err)
		}
	}
	v := &volume.Volume{
		Name: a.Name, Path: strings.TrimPrefix(path.Clean(a.Path), base+"/"), Size: a.Size, Claim: a.Claim,
		Backend: e.options.Backends.Plain(), MixedAccess: a.MixedAccess, Adopted: true, IgnoreFSGroup: a.IgnoreFSGroup,
	}
	if a.Archive {
		v.KeepSeconds, v.Parameters = volume.Forever, map[string]string{"archiveOnDelete": "true"}
	}
	// A refusal or a dry run must not make the base a disk. One that is a disk says itself what is wrong.
	v.OwnFilesystem, err = e.isMountPoint(base, v)
	if !isDisk && (err != nil || a.DryRun) {
		return Volume{Volume: v, Disk: base}, err
	}
	s, err := e.pool.AcquirePath(base)
	if err != nil {
		return Volume{}, err
	}
	defer s.Release()
	return adopt(s, v, a.DryRun)
}

// baseOf finds the disk that a directory is on, or else the one of bases that is to become its disk.
func (e *Engine) baseOf(hostPath string, bases []string) (base string, isDisk bool, err error) {
	var disks []string
	for _, slot := range e.pool.Slots() {
		disks = append(disks, slot.Path)
	}
	for _, paths := range [][]string{disks, bases} {
		for _, p := range paths {
			p = path.Clean(p)
			if path.IsAbs(p) && strings.HasPrefix(path.Clean(hostPath), p+"/") && len(p) > len(base) {
				base = p
			}
		}
		// Cleaning a ".." away would not give the path that the kernel takes.
		if base != "" && !slices.Contains(strings.Split(hostPath, "/"), "..") {
			return base, slices.Contains(disks, base), nil
		}
	}
	return "", false, volume.ErrRefused.Errorf("%q is under no configured path of node %s (%s): add its folder to "+
		"the configuration", hostPath, e.options.Node, strings.Join(slices.Concat(bases, disks), ", "))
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

func adopt(s *pool.Store, v *volume.Volume, dryRun bool) (Volume, error) {
	switch old, err := s.Lookup(volume.Key(v.Name)); {
	case err != nil:
		return Volume{}, err
	case old != nil && (old.Path != v.Path || old.State != volume.Ready):
		return Volume{}, volume.ErrRefused.Errorf("volume %s has that name already, at %s", old.ID, s.HostPath(old))
	case old != nil:
		err := s.CheckData(old)
		if err == nil && !dryRun {
			err = s.Disk.SetState(old)
		}
		return describe(s, old), err
	case s.Unfit() != nil:
		return Volume{}, volume.ErrRefused.Errorf("%w", s.Unfit())
	case dryRun:
		return Volume{Volume: v, Disk: s.Disk.Path()}, checkDirectory(s, v)
	}
	v.ID = volume.NewID(s.Disk.ID(), v.Name)
	if err := recordDirectory(s, v, volume.Ready); err != nil {
		return Volume{}, err
	}
	klog.InfoS("Adopted volume", "volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v))
	return describe(s, v), nil
}

// Disown drops an adopted volume's record and leaves its directory. It succeeds if that has been done.
func (e *Engine) Disown(id volume.ID) error {
	err := e.change(id, catalog.Mutable, func(s *pool.Store, v *volume.Volume) error {
		if !v.Adopted {
			return volume.ErrRefused.Errorf("volume %s was not adopted, so there is no one to hand it back to", id)
		}
		e.interruptCaptures(id)
		if err := s.Drop(v); err != nil {
			return err
		}
		klog.InfoS("Handed a volume back", "volume", id, "path", s.HostPath(v))
		return nil
	})
	if errors.Is(err, volume.ErrNotFound) && id.Valid() && !errors.Is(err, pool.ErrOtherDisk) {
		return nil
	}
	return err
}

// reuse takes over the request's directory, if one of the class's disks has it. Otherwise it gives no volume.
func (e *Engine) reuse(ctx context.Context, disks pool.Candidates, p plan) (_ Volume, offline error) {
	for _, d := range p.allowed(disks) {
		if d.Store == nil {
			offline = d.Offline // the files may be there, and the claim must not start without them
			continue
		}
		if !mayReuse(d.Store, p.directory) {
			continue
		}
		if d.Unfit != nil { // on another disk the claim would start without these files
			return Volume{}, volume.ErrRefused.Errorf("%w", d.Unfit)
		}
		v := p.volume(d.Store, volume.Volume{Backend: e.options.Backends.Plain()}, p.Size.Required)
		if err := e.takeOver(ctx, d.Store, v); err != nil {
			return Volume{}, err
		}
		return describe(d.Store, v), nil
	}
	return Volume{}, offline
}

// mayReuse also reports a directory that a swap has taken from its path for now.
func mayReuse(s *pool.Store, directory string) bool {
	exists := func() bool {
		found, err := s.Disk.Exists(directory)
		return err == nil && found // making it will say what is wrong
	}
	if exists() {
		return true
	}
	key := s.Owner(directory)
	if key == "" {
		return false
	}
	owner, _ := s.Lookup(key)
	return owner != nil && owner.Swap != nil || exists() // the swap may have ended just now
}

// takeOver makes an existing directory v's. The old record goes first, since a directory with none is safe.
func (e *Engine) takeOver(ctx context.Context, s *pool.Store, v *volume.Volume) error {
	unlock, err := e.locks.Try(task.Directory, s.HostPath(v))
	if err != nil {
		return err
	}
	defer unlock()
	var old *volume.Volume
	if key := s.Owner(v.Path); key != "" {
		unlock, err := e.locks.Try(task.Volume, key)
		if err != nil {
			return err
		}
		defer unlock()
		if old, err = s.Lookup(key); err == nil && old != nil {
			err = checkNoSwap(old)
		}
		if err != nil {
			return err
		}
	}
	if old != nil && (old.State != volume.Ready || old.Path != v.Path || old.Hard()) {
		return s.CheckPath(v)
	}
	if err := e.checkUnowned(ctx, s.HostPath(v), old); err != nil {
		return err
	}
	if err := s.Detach(v); err != nil {
		return err
	}
	if _, err := s.PlanParents(v); err != nil {
		return err
	}
	if old != nil {
		e.interruptCaptures(old.ID)
		if err := s.Drop(old); err != nil {
			return err
		}
	}
	if err := recordDirectory(s, v, volume.Ready); err != nil {
		return err
	}
	klog.InfoS("Reused a directory", "volume", v.ID, "claim", v.Claim.String(), "path", s.HostPath(v))
	return nil
}

// checkDirectory refuses a path at which an existing directory cannot become a volume.
func checkDirectory(s *pool.Store, v *volume.Volume) error {
	if err := s.CheckPath(v); err != nil {
		return err
	}
	if damage := s.Damage(); len(damage) > 0 {
		return volume.ErrRefused.Errorf("%s may belong to a volume whose record cannot be read: %s",
			s.HostPath(v), damage[0])
	}
	err := s.CheckData(v)
	if errors.Is(err, volume.ErrNotFound) {
		return volume.ErrRefused.Errorf("%s is missing on node %s, or is not a directory", s.HostPath(v), s.Node.Name)
	}
	return err
}

// recordDirectory makes an existing directory a volume, in one step and without touching it.
func recordDirectory(s *pool.Store, v *volume.Volume, state volume.State) error {
	*v = *catalog.WithState(v, state)
	if err := checkDirectory(s, v); err != nil {
		return err
	}
	if err := s.Claim(v); err != nil {
		return err
	}
	err := s.Disk.Add(v)
	// If the record may still be there, memory keeps it too, and a retry syncs it.
	if err != nil && s.Disk.Drop(v) == nil {
		s.Forget(v)
	}
	return err
}
