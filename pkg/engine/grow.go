package engine

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kubernetes lets a refused request be lowered only to just above the present size. So that much always succeeds.
const tinyGrowth = 1 << 20

// CheckGrowth says why a volume could not grow to size now, or gives nil. It reserves nothing.
func (e *Engine) CheckGrowth(id volume.ID, size int64) error {
	return e.inspect(id, func(s *store, v *volume.Volume) error {
		growing := false
		if s.update(v, func(e *entry) { growing = e.growingTo > 0 }); growing { // it would count against itself
			return volume.ErrBusy.Errorf("volume %s is growing: try again", id)
		}
		return s.checkGrowth(v, size, s.spareBytes())
	})
}

// ReserveGrowth grows a hard volume ahead of the kubelet, mounted or not, so that Grow can no longer lack the room.
func (e *Engine) ReserveGrowth(id volume.ID, size int64) error {
	return e.change(id, func(s *store) error {
		v, err := s.ready(id)
		switch {
		case err != nil || !v.Hard() || size-v.Size <= tinyGrowth:
			return err
		case v.State == volume.Fenced:
			return volume.ErrBusy.Errorf("%s", beingMoved(v).Error())
		}
		return s.grow(v, size)
	})
}

func (s *store) checkGrowth(v *volume.Volume, size, freed int64) error {
	if !v.Hard() || size-v.Size <= tinyGrowth {
		return nil
	}
	if err := backends[v.Backend].CanGrow(v); err != nil {
		return err
	}
	room, _ := s.roomWith(freed) // a full disk has none
	// An interrupted call may have taken the blocks already.
	if spare := max(s.usageOf(v).Taken-footprint(v, v.Size), 0); size-v.Size > room.hard+spare {
		return volume.ErrNoSpace.Errorf("disk %s on node %s has room for the volume to reach %s, not %s: "+
			"lower the claim's request, or free space there",
			s.disk.Path(), s.engine.options.Node, volume.FormatBytes(v.Size+room.hard+spare), volume.FormatBytes(size))
	}
	return nil
}

// Grow raises the size of a volume that is mounted at publishedAt, and gives its size afterwards. It never shrinks one.
// Any failure of the growth itself is ErrRefused, the only kind after which the kubelet still lets pods mount the
// volume.
func (e *Engine) Grow(id volume.ID, publishedAt string, size SizeRange) (grown int64, err error) {
	if err := size.check(); err != nil {
		return 0, err
	}
	err = e.change(id, func(s *store) error {
		v, err := s.staying(id)
		if err != nil {
			return err
		}
		if err := s.publishedAt(v, publishedAt); err != nil {
			return err
		}
		if grown = max(v.Size, size.Required); grown == v.Size {
			return s.disk.SetState(v) // the driver that grew it may have been killed before its last sync
		}
		if err := s.grow(v, grown); err != nil {
			return volume.ErrRefused.Errorf("volume %s keeps its size: %s", id, err.Error())
		}
		return nil
	})
	return grown, err
}

func (s *store) grow(v *volume.Volume, size int64) error {
	s.tendQuotas() // for what other nodes have reserved
	s.remeasureQuotas()
	s.makeRoom(func(freed int64) error { return s.checkGrowth(v, size, freed) })
	done, err := s.reserve(func() error {
		err := s.checkGrowth(v, size, 0)
		if err == nil {
			s.update(v, func(e *entry) { e.growingTo = size })
		}
		return err
	})
	if err != nil {
		return err
	}
	defer done()
	defer s.tendQuotas()
	defer s.update(v, func(e *entry) { e.growingTo = 0 })
	// A filesystem that cannot grow got past the check only with a tiny step, which is then just recorded.
	if backends[v.Backend].CanGrow(v) == nil {
		err = s.withData(v, func(b backend.Backend, data backend.Data) error {
			// The kernel refuses an image the blocks that another node has taken, but grants any quota.
			if err := b.Grow(data, size); err != nil || v.Backend != volume.Quota || size-v.Size <= tinyGrowth {
				return err
			}
			if err := s.confirmRoom(); err != nil {
				return errors.Join(err, b.Grow(data, v.Size))
			}
			return nil
		})
		s.remeasure(v)
	}
	if err != nil {
		return err
	}
	grown := *v
	grown.Size, grown.Requested = size, 0
	if err := s.disk.Update(&grown); err != nil {
		return err
	}
	s.set(&grown)
	klog.InfoS("Grew volume", "volume", v.ID, "claim", v.Claim.String(), "size", volume.FormatBytes(size))
	return nil
}
