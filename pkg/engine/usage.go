package engine

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/engine/task"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Small and large volumes are measured apart, so that a huge one does not hold up the figures of small ones.
// Each kind gets this share of the time.
const (
	smallShare   = 0.004
	largeShare   = 0.011
	measureEvery = 5 * time.Second
)

// Stats says how much of a published volume is used: for a soft one, as last measured. A raw device has only a size.
func (e *Engine) Stats(id volume.ID, publishedAt string) (usage volume.Usage, err error) {
	err = e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		err := s.CheckMounted(v, publishedAt)
		switch {
		case err != nil:
		case v.Block:
			usage.Bytes.Total = v.Size
		case s.Backend(v).Traits().File:
			usage, err = filesystemStats(publishedAt)
		default:
			usage, err = directoryStats(s, v, publishedAt)
		}
		return err
	})
	return usage, err
}

func filesystemStats(publishedAt string) (volume.Usage, error) {
	f, err := linux.SpaceAt(publishedAt)
	return volume.Usage{
		Bytes:  volume.Amount{Total: f.Total, Used: f.Total - f.Free, Available: f.Available},
		Inodes: volume.Amount{Total: f.Inodes, Used: f.Inodes - f.FreeInodes, Available: f.FreeInodes},
	}, err
}

func directoryStats(s *pool.Store, v *volume.Volume, publishedAt string) (volume.Usage, error) {
	if last := s.Entry(v).Usage; v.Hard() || (!last.Known && !last.Large) {
		s.Measure(v, catalog.SmallOnly)
	}
	used := s.Entry(v).Usage
	if !used.Known {
		return volume.Usage{}, volume.ErrOffline.Errorf("volume %s is still being measured since the driver started: "+
			"try again later", v.ID)
	}
	f, err := linux.SpaceAt(publishedAt) // under a quota it gives the project's figures
	size := cmp.Or(v.Size, f.Total)
	return volume.Usage{
		Bytes:  volume.Amount{Total: size, Used: used.Bytes, Available: min(max(size-used.Bytes, 0), f.Available)},
		Inodes: volume.Amount{Total: used.Inodes + f.FreeInodes, Used: used.Inodes, Available: f.FreeInodes},
	}, err
}

// measurer measures the small volumes of one disk, or the large ones.
type measurer struct {
	task.Pacer
	large   bool
	running atomic.Bool
}

// measureDisks splits a share among the disks. Each has its own measurer, so that one which hangs stops no other.
func (e *Engine) measureDisks(share float64, large bool) {
	measurers := map[*pool.Slot]*measurer{}
	for wait := time.Second; task.Sleep(e.ctx, wait); wait = measureEvery {
		slots := e.pool.Slots()
		maps.DeleteFunc(measurers, func(s *pool.Slot, _ *measurer) bool { return !slices.Contains(slots, s) })
		for _, slot := range slots {
			m := cmp.Or(measurers[slot], &measurer{large: large})
			measurers[slot] = m
			if m.running.Swap(true) {
				continue
			}
			e.background.Go(func() {
				defer m.running.Store(false)
				if s, err := slot.Acquire(); err == nil {
					defer s.Release()
					m.Resume(share / float64(len(slots)))
					m.measureAll(e.ctx, s)
				}
			})
		}
	}
}

func (m *measurer) measureAll(ctx context.Context, s *pool.Store) {
	ctx, cancel := s.WhileOnline(ctx)
	defer cancel()
	var synced time.Time
	syncQuotas := func() {
		if !m.large && time.Since(synced) >= measureEvery { // a pass over many volumes takes minutes
			s.Space.SyncQuotas()
			synced = time.Now()
		}
	}
	pace := func(entries int) error {
		if err := catalog.SmallOnly(entries); err != nil && !m.large {
			return err
		}
		return m.Pace(ctx)
	}
	syncQuotas()
	for _, found := range s.Entries() {
		syncQuotas()
		v := found.Volume
		if v.State == volume.Ready && !v.Snapshot && found.Usage.Large == m.large && m.Pace(ctx) == nil {
			s.Measure(v, pace)
		}
	}
	if m.large {
		s.MeasureTrash(pace)
	}
	_ = m.Pace(ctx)
}
