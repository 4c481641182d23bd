package engine

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kubernetes lets a refused request be lowered only to just above the present size. So that much always succeeds.
const tinyGrowth = 1 << 20

// CheckGrowth says why a volume could not grow to size now, or gives nil. It reserves nothing.
func (e *Engine) CheckGrowth(id volume.ID, size int64) error {
	return e.pool.With(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		if s.Entry(v).GrowingTo > 0 { // it would count against itself
			return volume.ErrBusy.Errorf("volume %s is growing: try again", id)
		}
		return checkGrowth(s, v, size, s.Space.SpareBytes())
	})
}

func checkGrowth(s *pool.Store, v *volume.Volume, size, freed int64) error {
	if !v.Hard() || size-v.Size <= tinyGrowth {
		return nil
	}
	if err := s.Backend(v).CanGrow(v); err != nil {
		return err
	}
	room := s.Space.HardRoom(freed)
	// An interrupted call may have taken the blocks already.
	room += max(s.Entry(v).Usage.Taken-s.Node.Backends.Footprint(v, v.Size), 0)
	if size-v.Size > room {
		return volume.ErrNoSpace.Errorf("disk %s on node %s has room for the volume to reach %s, not %s%s: "+
			"lower the claim's request, or free space there",
			s.Disk.Path(), s.Node.Name, volume.FormatBytes(v.Size+room), volume.FormatBytes(size),
			volume.KeptFreeNote(s.Space.KeptFree(true)))
	}
	return nil
}

// ReserveGrowth grows a hard volume ahead of the kubelet, mounted or not, so that Grow can no longer lack the room.
func (e *Engine) ReserveGrowth(id volume.ID, size int64) error {
	return e.change(id, catalog.InService, func(s *pool.Store, v *volume.Volume) error {
		switch {
		case !v.Hard() || size-v.Size <= tinyGrowth:
			return nil
		case v.State == volume.Fenced:
			return volume.ErrBusy.Errorf("%s", catalog.MovingError(v).Error())
		}
		return grow(s, v, size)
	})
}

// Grow raises the size of a volume that is mounted at publishedAt, and gives its size afterwards. It never shrinks one.
// A failure of the growth itself is ErrRefused, the only kind after which the kubelet still lets pods mount.
func (e *Engine) Grow(id volume.ID, publishedAt string, size SizeRange) (grown int64, err error) {
	if err := size.Check(); err != nil {
		return 0, err
	}
	err = e.change(id, catalog.Mutable, func(s *pool.Store, v *volume.Volume) error {
		if err := s.CheckMounted(v, publishedAt); err != nil {
			return err
		}
		grown = max(v.Size, size.Required)
		if grown == v.Size {
			return s.Disk.SetState(v) // the driver that grew it may have been killed before its last sync
		}
		if err := grow(s, v, grown); err != nil {
			return volume.ErrRefused.Errorf("volume %s keeps its size: %s", id, err.Error())
		}
		return nil
	})
	return grown, err
}

func grow(s *pool.Store, v *volume.Volume, size int64) error {
	done, err := s.Space.ReserveSize(v, size, func(freed int64) error { return checkGrowth(s, v, size, freed) })
	if err != nil {
		return err
	}
	defer done()
	defer s.Space.SyncQuotas()
	defer s.Update(v, func(e *catalog.Entry) { e.GrowingTo = 0 })
	// A filesystem that cannot grow got past the check only with a tiny step, which is then just recorded.
	if s.Backend(v).CanGrow(v) == nil {
		err = s.WithData(v, func(b backend.Backend, data backend.Data) error {
			// The kernel refuses an image the blocks that another node has taken, but grants any quota.
			if err := b.Grow(data, size); err != nil || !s.Node.Backends.HasQuota(v) || size-v.Size <= tinyGrowth {
				return err
			}
			if err := s.Space.Confirm(); err != nil {
				return errors.Join(err, b.Grow(data, v.Size))
			}
			return nil
		})
		s.Remeasure(v)
	}
	if err != nil {
		return err
	}
	grown := *v
	grown.Size, grown.Requested = size, 0
	if err := s.Save(&grown); err != nil {
		return err
	}
	klog.InfoS("Grew volume", "volume", v.ID, "claim", v.Claim.String(), "size", volume.FormatBytes(size))
	return nil
}
