package engine

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/engine/pool"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Cluster answers the engine's questions about claims, and about who owns a directory.
// It may also be a ClaimGuard, a PodCluster and a SELinuxCluster.
type Cluster interface {
	Claims
	// Owner names what in the cluster still has a directory of this node, or the volume recorded there (which may be
	// nil). It gives "" if nothing does.
	Owner(ctx context.Context, hostPath string, recorded *volume.Volume) (string, error)
}

// Claims reads a claim and its class.
type Claims interface {
	Claim(ctx context.Context, claim volume.Claim) (volume.ClaimDetails, error)
}

// A ClaimGuard is a Cluster that knows of data which earlier claims have left, on any node.
type ClaimGuard interface {
	// CheckNewClaim fails if a claim must wait for such data. A claim with none costs no API request.
	CheckNewClaim(context.Context, volume.Claim) error
}

// Details gives what CSI does not pass on of the request's claim. The cluster may be nil.
func (r Request) Details(ctx context.Context, cluster Claims) (volume.ClaimDetails, error) {
	if r.Unclaimed != nil {
		return *r.Unclaimed, nil
	}
	if cluster == nil || r.Class.Claim == (volume.Claim{}) {
		return volume.ClaimDetails{}, volume.ErrInvalid.Errorf("a claim's class, labels, " +
			"annotations and UID are known only in a cluster")
	}
	found, err := cluster.Claim(ctx, r.Class.Claim)
	if err != nil && !errors.Is(err, volume.ErrNotFound) {
		return found, volume.ErrOffline.Errorf("cannot read claim %s: %w", r.Class.Claim, err)
	}
	return found, err
}

// checkUnowned fails if a PV or claim still has a directory, or the volume that is recorded there.
func (e *Engine) checkUnowned(ctx context.Context, hostPath string, recorded *volume.Volume) error {
	if e.options.Cluster == nil {
		return nil
	}
	owner, err := e.options.Cluster.Owner(ctx, hostPath, recorded)
	if err != nil {
		return volume.ErrOffline.Errorf("cannot ask the cluster who owns %s: %w", hostPath, err)
	}
	if owner != "" {
		return volume.ErrRefused.Errorf("%s overlaps the data of %s: give each claim a directory of its own, "+
			"or bind the claim to that PV", hostPath, owner)
	}
	return nil
}

// SetClaim notes which claim a volume is for now.
func (e *Engine) SetClaim(id volume.ID, claim volume.Claim) error {
	if err := claim.Check(); err != nil {
		return err
	}
	return e.update(id, catalog.Mutable, func(v *volume.Volume) { v.AssignTo(claim) })
}

// Bind is SetClaim with all else that the cluster knows. If the record says so already, it does not lock the volume.
func (e *Engine) Bind(id volume.ID, claim volume.Claim, binding *volume.Binding) error {
	if v, err := e.Get(id); err != nil || v.Claim == claim && reflect.DeepEqual(v.Binding, binding) {
		return err
	}
	if err := claim.Check(); err != nil {
		return err
	}
	return e.update(id, catalog.Mutable, func(v *volume.Volume) { v.Claim, v.Binding = claim, binding })
}

// BindSnapshot is Bind for a snapshot.
func (e *Engine) BindSnapshot(id volume.ID, binding *volume.SnapshotBinding) error {
	if v, err := e.GetSnapshot(id); err != nil || reflect.DeepEqual(v.SnapshotBinding, binding) {
		return err
	}
	return e.update(id, catalog.Snapshot, func(v *volume.Volume) { v.SnapshotBinding = binding })
}

// update durably rewrites a record as edit leaves it.
func (e *Engine) update(id volume.ID, filter catalog.Filter, edit func(*volume.Volume)) error {
	return e.locked(id, e.locks.TryUpdate, func(s *pool.Store) error {
		v, err := s.Get(id, filter)
		if err != nil {
			return err
		}
		updated := *v
		edit(&updated)
		if err = s.Save(&updated); err == nil && updated.Claim != v.Claim {
			klog.InfoS("Assigned volume", "volume", id, "claim", updated.Claim.String())
		}
		return err
	})
}

// SetMembership notes which Node of which cluster this is. A change clears the marks of new volumes, since a missing
// PV then proves nothing.
func (e *Engine) SetMembership(membership string) error { return e.state.SetMembership(membership) }

// Joining reports whether the node has entered a cluster since the last call of Joined.
func (e *Engine) Joining() bool { return e.state.Joining() }

// Joined says that the node has heard from the others in its cluster.
func (e *Engine) Joined() error { return e.state.Joined() }

// SetPeers notes on one disk which disks of the cluster have volumes.
func (e *Engine) SetPeers(on volume.DiskID, peers disk.Peers) error {
	return e.pool.SetPeers(on, peers)
}

// FormerPeers lists the disks that SetPeers has noted on those that are online, in clusters other than this one.
func (e *Engine) FormerPeers(cluster string) (former []volume.DiskID) {
	for s := range e.pool.Stores {
		if peers := s.Disk.Peers(); peers.Cluster != cluster {
			former = append(former, peers.Disks...)
		}
	}
	slices.Sort(former)
	return slices.Compact(former)
}

// Replaced reports whether a disk was this node's until another was accepted in its place.
func (e *Engine) Replaced(id volume.DiskID) bool { return e.state.Replaced(id) }

// AcceptedFrom names the node from which a person has said that a disk came, or is empty.
func (e *Engine) AcceptedFrom(id volume.DiskID) string { return e.pool.AcceptedFrom(id) }
