package engine

import (
	"context"
	"errors"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/image"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// While a snapshot shares blocks with a hard volume, the disk owes that volume as many again.
// An image's snapshot is given blocks of its own in the background. A quota's shares them until its source goes.

// A snapshot is often restored from at once, and rewriting it would only slow that down.
const unshareDelay = 2 * time.Second

func (s *store) unshareAllLater(matches func(snapshot *volume.Volume) bool) {
	for _, found := range s.entries() {
		if v := found.volume; v.Shared > 0 && v.State == volume.Ready && matches(v) {
			s.unshareLater(v)
		}
	}
}

func (s *store) unshareLater(v *volume.Volume) {
	s.enqueue(&purgeJob{volume: v, chore: true, due: time.Now().Add(unshareDelay), run: func() error {
		if _, gone := s.get(v.Source); !errors.Is(gone, volume.ErrNotFound) && v.Backend != volume.Image {
			return nil
		}
		if v.Backend == volume.Image {
			if err := s.unshareImage(v); err != nil {
				return err
			}
		}
		return s.whileRecorded(v, func(now *volume.Volume) error {
			if now.State != volume.Ready {
				return nil
			}
			alone := *now
			alone.Shared = 0
			err := s.disk.Update(&alone)
			if err == nil {
				s.set(&alone)
			}
			return err
		})()
	}})
}

// unshareImage gives way to a deletion, and to a copy, which would take the rewriting for a change.
func (s *store) unshareImage(v *volume.Volume) error {
	gone := func() bool {
		_, err := s.readyAs(Source{ID: v.ID, Snapshot: true})
		return errors.Is(err, volume.ErrNotFound)
	}
	err := s.withData(v, func(_ backend.Backend, data backend.Data) error {
		return image.Unshare(data, func() error {
			if gone() || (v.Block && s.beingRead(v)) {
				return context.Canceled
			}
			return s.ctx.Err()
		})
	})
	if gone() {
		return nil
	}
	return err
}
