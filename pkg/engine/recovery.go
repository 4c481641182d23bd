package engine

import (
	"cmp"
	"errors"
	"path"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// recoverDisk finishes or undoes what was under way on a disk that has just been opened.
func (e *Engine) recoverDisk(s *pool.Store, drafts []string) {
	unfinished, swapDrafts := map[volume.ID]bool{}, map[volume.ID]bool{}
	for _, id := range s.Disk.LeftHistories() {
		s.EraseHistoryLater(id)
	}
	for _, found := range s.Entries() {
		v := found.Volume
		if v.Swap != nil { // the draft's own record may be damaged
			swapDrafts[v.Swap.Draft] = true
		}
		if v.State.Placed() {
			if v.Block && !v.Snapshot {
				s.DetachIfUnused(v)
			}
			continue
		}
		unfinished[v.ID] = true
		if v.State != volume.Incoming && !awaitsSwap(s, v) && e.remove(s, v) != nil {
			e.removeLater(s, v)
		}
	}
	removeDrafts(s, slices.DeleteFunc(drafts, func(name string) bool {
		return unfinished[volume.ID(name)] || swapDrafts[volume.ID(name)]
	}))
	e.unshareAllLater(s, func(*volume.Volume) bool { return true })
	trash, damage := s.Disk.Trash()
	if damage != nil {
		klog.ErrorS(damage, "Part of the trash is left alone", "disk", s.Disk.Path())
	}
	for _, v := range trash {
		// A restoration that was cut short leaves two records, and then the other one counts.
		if !unfinished[v.ID] {
			s.PurgeLater(v, catalog.Usage{})
		}
	}
}

func removeDrafts(s *pool.Store, drafts []string) {
	for _, name := range drafts {
		if !strings.HasSuffix(name, ".json") {
			s.RemoveDraftLater(volume.ID(name)) // it may be most of a large copy
		} else if err := s.Disk.RemoveDraft(s.Ctx, name); err != nil {
			klog.ErrorS(err, "Cannot remove a draft", "disk", s.Disk.Path())
		}
	}
}

// StrayPaths lists the host paths of all that lies on the disks and belongs to no volume. The driver leaves those
// alone.
func (e *Engine) StrayPaths() (hostPaths []string, err error) {
	for s := range e.pool.Stores {
		found, failure := strays(s)
		for _, p := range found {
			hostPaths = append(hostPaths, s.Disk.Path()+"/"+p)
		}
		err = cmp.Or(err, failure)
	}
	return hostPaths, err
}

func strays(s *pool.Store) ([]string, error) {
	var paths []string
	for _, found := range s.Entries() {
		paths = append(paths, found.Volume.Path)
	}
	found, err := s.Disk.Strays(paths)
	// A volume may have been made during the listing, and a disk may lie inside another.
	return slices.DeleteFunc(found, func(p string) bool {
		return errors.Is(s.CheckPath(&volume.Volume{Path: p}), volume.ErrRefused)
	}), err
}

// RemoveStray erases one directory of StrayPaths. It records that as a deleted volume, so the rules of deletion hold.
func (e *Engine) RemoveStray(hostPath string) error {
	hostPath = path.Clean(hostPath)
	base, _, err := e.baseOf(hostPath, nil)
	if err != nil {
		return err
	}
	s, err := e.pool.AcquirePath(base)
	if err != nil {
		return err
	}
	defer s.Release()
	v := &volume.Volume{Name: "stray-" + string(volume.NewDiskID()), Backend: e.options.Backends.Plain()}
	v.ID, v.Path = volume.NewID(s.Disk.ID(), v.Name), strings.TrimPrefix(hostPath, base+"/")
	if exists, err := s.Disk.Exists(v.Path); err != nil || !exists {
		return err
	}
	if found, err := strays(s); err != nil {
		return err
	} else if !slices.Contains(found, v.Path) {
		return volume.ErrRefused.Errorf("%q is not a directory without a record: `%s` lists those", hostPath,
			e.options.Command("volumes"))
	}
	if isDisk, _ := s.Disk.Exists(v.Path + "/" + volume.MetaDir); isDisk {
		return volume.ErrRefused.Errorf("%q is a disk of its own, perhaps another node's: "+
			"remove it by hand if you are sure", hostPath)
	}
	unlock, err := e.locks.Try(task.Volume, v.ID.Key())
	if err != nil {
		return err
	}
	defer unlock()
	if err := s.Detach(v); err != nil {
		return err
	}
	if err = recordDirectory(s, v, volume.Deleting); err == nil {
		err = e.remove(s, v)
	}
	if err != nil && s.Has(v.ID.Key()) {
		e.removeLater(s, v) // no caller knows its id
	}
	return err
}

// NewVolumes describes the new volumes that have had neither a PV nor a mount, on the disks that are online.
// Only such a volume, which no pod has written to, is ever deleted without being asked for.
func (e *Engine) NewVolumes() (volumes []Volume) {
	ids, _ := e.state.NewVolumes() // the next call tries again
	for _, id := range ids {
		if v, err := e.Get(id); err == nil {
			volumes = append(volumes, v)
		} else if errors.Is(err, volume.ErrNotFound) && (!id.Valid() || !e.locks.Held(task.Volume, id.Key())) {
			_ = e.state.ClearNew(id) // it is gone, and not still being made
		}
	}
	return volumes
}

// ClearNew says that a volume has its PV.
func (e *Engine) ClearNew(id volume.ID) error { return e.state.ClearNew(id) }

// DeleteIfNew deletes a volume if it is still one of NewVolumes.
func (e *Engine) DeleteIfNew(id volume.ID) error {
	return e.change(id, catalog.Mutable, func(s *pool.Store, v *volume.Volume) error {
		if unconfirmed, err := e.state.IsNew(id); err != nil || !unconfirmed {
			return err
		}
		if !s.Backend(v).Traits().File && !v.Filled && s.WithData(v, checkEmpty) != nil {
			return e.state.ClearNew(id) // someone has put files there by hand
		}
		klog.InfoS("Volume never got its PV", "volume", id, "claim", v.Claim.String())
		return e.remove(s, v)
	})
}

func checkEmpty(_ backend.Backend, data backend.Data) error {
	return data.WithDir(func(root *linux.Dir) error {
		if names, err := root.Names(); err != nil || len(names) == 0 {
			return err
		}
		return errors.New("not empty")
	})
}
