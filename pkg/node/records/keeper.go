// Package records keeps the records on a node's disks true to the cluster. It copies into each what recovery needs of
// its PV and claim, counts the orphans, and deletes abandoned volumes.
//
// An orphan is a volume to which no PV leads: its data is kept. An abandoned volume is one that was made, has never
// been used, and will never get a PV.
package records

import (
	"cmp"
	"context"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/kube"
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/node/lookup"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	pollInterval  = 5 * time.Second
	retryInterval = 30 * time.Second
	apiTimeout    = 10 * time.Second
	// A bound volume is synced this often, and at once when its record, its PV or its claim changes.
	maxSyncInterval = time.Hour
	syncsPerPoll    = 100
	// A restore or an import has a record for a moment before it has a PV.
	orphanDelay = 10 * time.Second
)

// Records is the part of the engine whose records a Keeper keeps true.
type Records interface {
	List() []engine.Volume
	ClearNew(volume.ID) error
	Bind(volume.ID, volume.Claim, *volume.Binding) error
}

// Keeper keeps the records of one node.
type Keeper struct {
	cluster lookup.Cluster
	records Records
	watch   *changeWatch
	sharing []kube.Follower[*corev1.PersistentVolume]
	states  map[volume.ID]*volumeState

	mu      sync.Mutex
	orphans int
	settled bool
}

// volumeState is what is known of one version of a record.
type volumeState struct {
	record      *volume.Volume
	next        time.Time
	interval    time.Duration
	orphanSince time.Time
	settled     bool                     // it is known whether it is an orphan
	released    *corev1.PersistentVolume // its last PV, until the record says that the claim was deleted
}

// NewKeeper makes a Keeper that has synced nothing yet.
func NewKeeper(cluster lookup.Cluster, records Records) *Keeper {
	watch := &changeWatch{node: cluster.Node, pending: newChanges()}
	return &Keeper{cluster: cluster, records: records, watch: watch}
}

// ClaimFollower must be served by a watch of all claims. The Keeper has none of its own, since a node needs only one.
func (k *Keeper) ClaimFollower() kube.Follower[*corev1.PersistentVolumeClaim] {
	return kube.Follower[*corev1.PersistentVolumeClaim]{Listed: k.watch.claimsListed, Changed: k.watch.claimChanged}
}

// ShareVolumes lets another follower use the Keeper's watch of all PVs. It comes before Run.
func (k *Keeper) ShareVolumes(other kube.Follower[*corev1.PersistentVolume]) {
	k.sharing = append(k.sharing, other)
}

// Run keeps the records until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	pvs := kube.Follower[*corev1.PersistentVolume]{
		Listed: func(pvs []*corev1.PersistentVolume) {
			k.watch.pvsListed(pvs)
			for _, other := range k.sharing {
				other.Listed(pvs)
			}
		},
		Changed: func(pv *corev1.PersistentVolume, deleted bool) {
			k.watch.pvChanged(pv, deleted)
			for _, other := range k.sharing {
				other.Changed(pv, deleted)
			}
		},
	}
	watching.Go(func() { k.cluster.Client.Volumes().Follow(ctx, pvs) })
	wait.UntilWithContext(ctx, func(ctx context.Context) { k.poll(ctx, time.Now()) }, pollInterval)
}

// Orphans counts the volumes to which no PV leads. It is settled once that is known of every volume.
func (k *Keeper) Orphans() (count int, settled bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.orphans, k.settled
}

func (k *Keeper) poll(ctx context.Context, now time.Time) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	states, syncs, orphans, settled := map[volume.ID]*volumeState{}, 0, 0, true
	changed := k.watch.take()
	for _, v := range k.records.List() {
		s := k.stateOf(v.Volume, changed)
		if !now.Before(s.next) && syncs < syncsPerPoll && ctx.Err() == nil {
			syncs++
			k.sync(ctx, s, now)
		}
		if s.settled && !s.orphanSince.IsZero() {
			orphans++
		}
		states[v.ID], settled = s, settled && s.settled
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.states, k.orphans, k.settled = states, orphans, settled
}

// stateOf gives what is known of a volume, and has it synced again if that is out of date.
func (k *Keeper) stateOf(v *volume.Volume, changed changes) *volumeState {
	s := cmp.Or(k.states[v.ID], &volumeState{})
	if s.record != v {
		s = &volumeState{record: v, released: s.released}
	}
	if changed.volumes[v.ID] {
		s.released = changed.released[v.ID]
	}
	if changed.all || changed.volumes[v.ID] || changed.claims[v.Claim] {
		s.next, s.interval = time.Time{}, 0
	}
	return s
}

func (k *Keeper) sync(ctx context.Context, s *volumeState, now time.Time) {
	s.interval = min(max(2*s.interval, pollInterval), maxSyncInterval)
	pv, orphan, err := k.find(ctx, s.record)
	if last := cmp.Or(pv, s.released); err == nil && last != nil && released(last) {
		err = k.recordReleased(s.record, last)
	}
	if err == nil {
		s.released = nil
	}
	switch {
	case err != nil:
		s.interval = min(s.interval, retryInterval)
	case orphan:
		if s.orphanSince.IsZero() {
			s.orphanSince, s.interval = now, orphanDelay
		}
		s.settled = now.Sub(s.orphanSince) >= orphanDelay
	default:
		s.orphanSince, s.settled = time.Time{}, true
		if pv != nil && pv.Status.Phase == corev1.VolumeBound {
			if err = k.recordBound(ctx, s.record.ID, pv); err == nil {
				s.interval = maxSyncInterval
			}
		}
	}
	s.next = now.Add(s.interval)
	if err != nil {
		klog.V(1).InfoS("Cannot bring a record up to date yet", "volume", s.record.ID, "err", err)
	}
}

// find gives the PV that leads to a volume. A volume with none is no orphan while a claim waits for it, or while
// local-path has its PV.
func (k *Keeper) find(ctx context.Context, v *volume.Volume) (_ *corev1.PersistentVolume, orphan bool, _ error) {
	pv, err := k.cluster.Client.Volumes().Get(ctx, cmp.Or(k.watch.pvName(v.ID), v.Name))
	if apierrors.IsNotFound(err) {
		wanted, err := k.cluster.ClaimWants(ctx, v)
		return nil, !wanted, err
	}
	if err != nil || pvinfo.ID(pv) == "" {
		return nil, false, err
	}
	if pvinfo.ID(pv) != v.ID {
		return nil, v.State != volume.Fenced, nil // a move erases its source after it has made the PV
	}
	if !isLocal(pv, k.cluster.Node) {
		return nil, true, nil
	}
	return pv, false, nil
}

func (k *Keeper) recordReleased(v *volume.Volume, pv *corev1.PersistentVolume) error {
	if err := k.records.ClearNew(v.ID); err != nil {
		return err
	}
	return k.records.Bind(v.ID, cmp.Or(pvinfo.Claim(pv), v.Claim),
		withVolume(ptr.Deref(v.Binding, volume.Binding{}), pv))
}

func (k *Keeper) recordBound(ctx context.Context, id volume.ID, pv *corev1.PersistentVolume) error {
	if err := k.records.ClearNew(id); err != nil { // so that a volume whose record has a binding is there to stay
		return err
	}
	name := pvinfo.Claim(pv)
	claim, err := k.cluster.Client.Claims(name.Namespace).Get(ctx, name.Name)
	if err != nil || claim.UID != pv.Spec.ClaimRef.UID {
		return err
	}
	return k.records.Bind(id, name, bindingOf(pv, claim))
}

// WithPVs gives the volumes that have a PV, or nil if the PVs have yet to be listed.
func (k *Keeper) WithPVs() map[volume.ID]bool { return k.watch.withPVs() }
