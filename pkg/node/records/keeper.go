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
	"github.com/localpath-csi/localpath-csi/pkg/kube/pvinfo"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A bound volume is looked at this often, and at once when its record, its PV or its claim changes.
	slowestLook  = time.Hour
	looksPerPoll = 100
	// A restore or an import has a record for a moment before it has a PV.
	orphanAfter = 10 * time.Second
)

// Records is the part of the engine whose records a Keeper keeps true.
type Records interface {
	List() []engine.Volume
	ClearNew(volume.ID) error
	Bind(volume.ID, volume.Claim, *volume.Binding) error
}

// Keeper copies into each volume's record what recovery needs of its PV and claim, and so learns which have none.
type Keeper struct {
	cluster Cluster
	records Records
	watch   *changeWatch
	seen    map[volume.ID]*sighting

	mu      sync.Mutex
	orphans int
	settled bool
}

// sighting is what is known of one version of a record.
type sighting struct {
	record      *volume.Volume
	next        time.Time
	pause       time.Duration
	orphanSince time.Time
	settled     bool                     // it is known whether it is an orphan
	released    *corev1.PersistentVolume // its last PV, until the record says that the claim was deleted
}

// NewKeeper makes a Keeper that has looked at nothing yet.
func NewKeeper(cluster Cluster, records Records) *Keeper {
	return &Keeper{cluster: cluster, records: records, watch: &changeWatch{cluster: cluster, pending: newChanges()}}
}

// Run keeps the records until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { k.watch.run(ctx) })
	wait.UntilWithContext(ctx, func(ctx context.Context) { k.poll(ctx, time.Now()) }, pollInterval)
}

// Orphans counts the volumes to which no PV leads. It is settled once that is known of every volume.
func (k *Keeper) Orphans() (count int, settled bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.orphans, k.settled
}

func (k *Keeper) poll(ctx context.Context, now time.Time) {
	ctx, cancel := context.WithTimeout(ctx, sendPatience)
	defer cancel()
	seen, looks, orphans, settled := map[volume.ID]*sighting{}, 0, 0, true
	changed := k.watch.take()
	for _, v := range k.records.List() {
		s := k.sight(v.Volume, changed)
		if !now.Before(s.next) && looks < looksPerPoll && ctx.Err() == nil {
			looks++
			k.look(ctx, s, now)
		}
		if s.settled && !s.orphanSince.IsZero() {
			orphans++
		}
		seen[v.ID], settled = s, settled && s.settled
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.seen, k.orphans, k.settled = seen, orphans, settled
}

// sight gives what is known of a volume, and has it looked at again if that is out of date.
func (k *Keeper) sight(v *volume.Volume, changed changes) *sighting {
	s := cmp.Or(k.seen[v.ID], &sighting{})
	if s.record != v {
		s = &sighting{record: v, released: s.released}
	}
	if changed.volumes[v.ID] {
		s.released = changed.released[v.ID]
	}
	if changed.all || changed.volumes[v.ID] || changed.claims[v.Claim] {
		s.next, s.pause = time.Time{}, 0
	}
	return s
}

func (k *Keeper) look(ctx context.Context, s *sighting, now time.Time) {
	s.pause = min(max(2*s.pause, pollInterval), slowestLook)
	pv, orphan, err := k.find(ctx, s.record)
	if last := cmp.Or(pv, s.released); err == nil && last != nil && released(last) {
		err = k.noteReleased(s.record, last)
	}
	if err == nil {
		s.released = nil
	}
	switch {
	case err != nil:
		s.pause = min(s.pause, retryInterval)
	case orphan:
		if s.orphanSince.IsZero() {
			s.orphanSince, s.pause = now, orphanAfter
		}
		s.settled = now.Sub(s.orphanSince) >= orphanAfter
	default:
		s.orphanSince, s.settled = time.Time{}, true
		if pv != nil && pv.Status.Phase == corev1.VolumeBound {
			if err = k.note(ctx, s.record.ID, pv); err == nil {
				s.pause = slowestLook
			}
		}
	}
	if s.next = now.Add(s.pause); err != nil {
		klog.V(1).InfoS("Cannot bring a record up to date yet", "volume", s.record.ID, "err", err)
	}
}

// find gives the PV that leads to a volume. One with none is no orphan while a claim waits for it, or local-path has
// it.
func (k *Keeper) find(ctx context.Context, v *volume.Volume) (_ *corev1.PersistentVolume, orphan bool, _ error) {
	pv, err := k.cluster.Client.Volumes().Get(ctx, cmp.Or(k.watch.pvName(v.ID), v.Name))
	if apierrors.IsNotFound(err) {
		wanted, err := k.cluster.claimWants(ctx, v)
		return nil, !wanted, err
	}
	if err != nil || pvinfo.ID(pv) == "" {
		return nil, false, err
	}
	if pvinfo.ID(pv) != v.ID {
		return nil, v.State != volume.Fenced, nil // a move erases its source after it has made the PV
	}
	if !k.cluster.leadsHere(pv) {
		return nil, true, nil
	}
	return pv, false, nil
}

func (k *Keeper) noteReleased(v *volume.Volume, pv *corev1.PersistentVolume) error {
	if err := k.records.ClearNew(v.ID); err != nil {
		return err
	}
	return k.records.Bind(v.ID, cmp.Or(pvinfo.Claim(pv), v.Claim),
		withVolume(ptr.Deref(v.Binding, volume.Binding{}), pv))
}

func (k *Keeper) note(ctx context.Context, id volume.ID, pv *corev1.PersistentVolume) error {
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
