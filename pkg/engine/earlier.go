package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A ClaimGuard is a Cluster that knows of data which earlier claims have left, on any node.
type ClaimGuard interface {
	// CheckNewClaim fails if a claim must wait for such data. Otherwise it asks no one.
	CheckNewClaim(context.Context, volume.Claim) error
}

// earlierData gives a claim the directory that it may reuse, or fails if it must wait for data that lies elsewhere.
// With neither, the claim is to get a new volume.
func (e *Engine) earlierData(ctx context.Context, disks survey, p plan) (reused *Volume, err error) {
	if p.Class.Reuse && !p.filled {
		if reused, err = e.reuse(ctx, disks, p); reused != nil || err != nil && !errors.Is(err, volume.ErrRefused) {
			return reused, err
		}
	}
	guard, guarded := e.options.Cluster.(ClaimGuard)
	if !guarded || p.Class.Claim == (volume.Claim{}) || p.Unclaimed != nil {
		return nil, err
	}
	return nil, cmp.Or(guard.CheckNewClaim(ctx, p.Class.Claim), err) // the guard's refusal has the command
}

// Joining reports whether the node has entered a cluster since the last call of Joined.
func (e *Engine) Joining() bool { return e.state.Joining() }

// Joined says that the node has heard from the others in its cluster.
func (e *Engine) Joined() error { return e.state.Joined() }

// FormerPeers lists the disks that SetPeers has noted on those that are online, in clusters other than this one.
func (e *Engine) FormerPeers(cluster string) (former []volume.DiskID) {
	e.eachStore(func(s *store) {
		if peers := s.disk.Peers(); peers.Cluster != cluster {
			former = append(former, peers.Disks...)
		}
	})
	slices.Sort(former)
	return slices.Compact(former)
}

// SetPeers notes on one disk which disks of the cluster have volumes.
func (e *Engine) SetPeers(on volume.DiskID, peers disk.Peers) error {
	slot := e.onlineSlot(func(f slotFacts) bool { return f.id == on })
	if slot == nil {
		return volume.ErrOffline.Errorf("disk %s is not online", on)
	}
	return slot.try(func() error {
		s, err := slot.acquire()
		if err != nil {
			return err
		}
		defer s.release()
		return s.disk.SetPeers(peers)
	})
}
