// Package snapshot hands each VolumeSnapshotContent to the csi-snapshotter beside its disk, and tells the
// VolumeSnapshot of failures. The stock snapshot-controller does neither for local disks.
package snapshot

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// ownerLabel outlasts the pod, so that a content stays with its node after the node has forgotten the disk.
	ownerLabel = volume.TopologyKey

	pollInterval = 2 * time.Second
	// A node that only remembers a disk, as the clone of a machine does, lets the one that has it go first.
	takeDelay = 5 * time.Second
)

// Engine is the part of the engine that says what is on this node.
type Engine interface {
	Disks() []engine.Disk
	Replaced(volume.DiskID) bool
	Get(volume.ID) (engine.Volume, error)
	GetSnapshot(volume.ID) (engine.Volume, error)
	BindSnapshot(volume.ID, *volume.SnapshotBinding) error
}

// Router serves one node.
type Router struct {
	Client *kube.Client
	Engine Engine
	Node   string
	// Sidecar is the NODE_NAME of this node's csi-snapshotter. A node's own name may be too long for a label.
	Sidecar string
	// Keeps reports whether this node is the one to serve a shared volume or snapshot now.
	Keeps func(volume.ID) bool
}

// Run routes until ctx ends. It waits for the CRDs, and looks at every content again when a disk comes or goes.
func (r Router) Run(ctx context.Context) {
	r.Client.WaitForSnapshotCRDs(ctx)
	for ctx.Err() == nil {
		round := &round{Router: r, online: r.disks()}
		ctx, cancel := context.WithCancel(ctx)
		var running sync.WaitGroup
		running.Go(func() {
			r.Client.SnapshotContents().Run(ctx,
				kube.Reconciler[*snapshotv1.VolumeSnapshotContent]{Job: "route snapshots", Reconcile: round.reconcile})
		})
		running.Go(func() {
			r.Client.Snapshots(kube.AllNamespaces).Run(ctx, kube.Reconciler[*snapshotv1.VolumeSnapshot]{
				Job: "record snapshots", Reconcile: round.snapshotChanged,
			})
		})
		_ = wait.PollUntilContextCancel(ctx, pollInterval, false, func(context.Context) (bool, error) {
			return !maps.Equal(round.online, r.disks()), nil
		})
		cancel()
		running.Wait()
	}
}

// disks says of each of the node's disks whether it is online.
func (r Router) disks() map[volume.DiskID]bool {
	online := map[volume.DiskID]bool{}
	for _, disk := range r.Engine.Disks() {
		online[disk.ID] = online[disk.ID] || disk.Offline == nil
	}
	return online
}

// round lasts while the node's disks stay as they are.
type round struct {
	Router
	online map[volume.DiskID]bool
	// taken has the takings of contents from other nodes. Each is made once, or else two nodes with
	// copies of one disk would pass a content back and forth for ever.
	taken sync.Map
	// recorded has the UIDs of the VolumeSnapshots whose records this node keeps.
	recorded sync.Map
}

func (r *round) reconcile(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	if content.Spec.Driver != volume.DriverName {
		return nil
	}
	self, owner := volume.TopologyValue(r.Node), content.Labels[ownerLabel]
	if owner == self && content.Labels[kube.ManagedByLabel] == r.Sidecar {
		return errors.Join(r.reportFailure(ctx, content), r.record(ctx, content))
	}
	if idOf(content).Shared() {
		return r.takeShared(ctx, content)
	}
	if owner != self && !r.shouldTake(content) {
		return nil
	}
	if id := idOf(content); owner == "" && !r.online[id.Disk()] &&
		time.Since(content.CreationTimestamp.Time) < takeDelay {
		return kube.ErrWaiting
	}
	err := r.label(ctx, content)
	if kube.IsStale(err) {
		return nil // the watch brings that change
	}
	if err == nil && owner != self && owner != "" {
		r.taken.Store(taking(content), nil)
		klog.InfoS("Took over a snapshot that is here now", "content", content.Name, "from", owner)
	}
	return err
}

func (r *round) label(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	return r.Client.SnapshotContents().Label(ctx, content,
		map[string]string{ownerLabel: volume.TopologyValue(r.Node), kube.ManagedByLabel: r.Sidecar})
}

// takeShared gives a content to its keeper, which changes as pods and nodes come and go.
func (r *round) takeShared(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	if !r.Keeps(idOf(content)) {
		if content.Status != nil && ptr.Deref(content.Status.ReadyToUse, false) && content.DeletionTimestamp == nil {
			return nil
		}
		return kube.ErrWaiting
	}
	if err := r.label(ctx, content); !kube.IsStale(err) {
		return err
	}
	return nil // the watch brings that change
}

// taking tells a snapshot that has followed its volume back here from its earlier stay.
func taking(content *snapshotv1.VolumeSnapshotContent) string {
	return string(content.UID) + " " + string(idOf(content))
}

// idOf is a content's snapshot or, until that is taken, its volume.
func idOf(content *snapshotv1.VolumeSnapshotContent) volume.ID {
	return cmp.Or(kube.SnapshotHandle(content), volume.ID(ptr.Deref(content.Spec.Source.VolumeHandle, "")))
}

func (r *round) shouldTake(content *snapshotv1.VolumeSnapshotContent) bool {
	id := idOf(content)
	if !id.Valid() {
		return false
	}
	online, known := r.online[id.Disk()]
	if content.Labels[ownerLabel] == "" {
		// Even without the data, only this node can say what is wrong, and let the content be deleted.
		return known || r.Engine.Replaced(id.Disk())
	}
	if _, taken := r.taken.Load(taking(content)); taken || !online {
		return false
	}
	get := r.Engine.Get
	if kube.SnapshotHandle(content) != "" {
		get = r.Engine.GetSnapshot
	}
	_, err := get(id)
	return err == nil
}
