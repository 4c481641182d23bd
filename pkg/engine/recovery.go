package engine

import (
	"context"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// After a reboot the records are not cached, and reading several at once hides the disk's latency.
const recordReaders = 8

// openStore reads a disk's records, and finishes or undoes what was under way on it.
func openStore(e *Engine, d *disk.Disk, memory string) (*store, error) {
	keys, err := d.Keys()
	if err != nil {
		return nil, err
	}
	if d.Traveled() {
		// Pods may have written there to a volume that this node never saw in use.
		if err := e.state.ClearAllNew(string(d.ID())); err != nil {
			return nil, err
		}
	}
	if err := d.Sign(e.options.Node); err != nil && !isFull(err) { // a full disk must still open
		return nil, err
	}
	drafts, err := d.Drafts()
	if err != nil {
		return nil, err
	}
	filesystem, err := d.Root().FilesystemID()
	if err != nil {
		return nil, err
	}
	s := &store{
		engine: e, disk: d, filesystem: filesystem, memory: memory, keepFreePercent: e.keepFreePercent(filesystem),
		closed:  make(chan struct{}),
		volumes: make(map[string]*entry, len(keys)), damaged: map[string]damagedRecord{},
		paths: newPathIndex(), purges: newPurgeQueue(), canClone: sync.OnceValue(d.CanClone),
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.load(keys)
	s.resume(drafts)
	for range purgeWorkers {
		s.background.Go(s.runPurges)
	}
	return s, nil
}

func (s *store) load(keys []string) {
	var readers sync.WaitGroup
	for share := range slices.Chunk(keys, len(keys)/recordReaders+1) {
		readers.Go(func() {
			for _, key := range share {
				v, err := s.disk.Read(key)
				s.mu.Lock()
				err = s.admit(key, v, err)
				s.mu.Unlock()
				if err != nil {
					klog.ErrorS(err, "Volume is not served")
				}
			}
		})
	}
	readers.Wait()
}

func (s *store) resume(drafts []string) {
	unsettled := map[volume.ID]bool{}
	for _, found := range s.entries() {
		v := found.volume
		if v.State.InService() || v.State == volume.Arrived {
			if v.Block && !v.Snapshot {
				s.releaseIfUnused(v)
			}
			continue
		}
		unsettled[v.ID] = true
		drafts = slices.DeleteFunc(drafts, func(name string) bool { return name == string(v.ID) })
		if v.State == volume.Incoming {
			continue
		}
		if err := s.retire(v); err != nil {
			s.retireLater(v)
		}
	}
	for _, name := range drafts {
		if !strings.HasSuffix(name, ".json") {
			s.removeDraftLater(volume.ID(name)) // it may be most of a large copy
		} else if err := s.disk.RemoveDraft(s.ctx, name); err != nil {
			klog.ErrorS(err, "Cannot remove a draft", "disk", s.disk.Path())
		}
	}
	s.unshareAllLater(func(*volume.Volume) bool { return true })
	trash, damage := s.disk.Trash()
	if damage != nil {
		klog.ErrorS(damage, "Part of the trash is left alone", "disk", s.disk.Path())
	}
	for _, v := range trash {
		// A restoration that was cut short leaves two records, and then the other one counts.
		if !unsettled[v.ID] {
			s.purgeLater(v, measurement{})
		}
	}
}
