package space

import (
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/engine/catalog"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A quota sets no blocks aside. So on a filesystem with quota volumes, the soft ones share one project whose limit
// leaves alone what is owed to those. Writes on either side do not move that limit: only reservations, snapshots and
// other programs do.

// quotaState is what limitSoftVolumes last found on a disk's filesystem.
type quotaState struct {
	backend      backend.ProjectQuotas // nil if the node has none
	owedByOthers atomic.Int64          // to the quota volumes of other nodes
	margin       atomic.Int64          // that soft volumes must leave beyond what is owed
	short        atomic.Bool           // less is free than is owed
	absent       atomic.Bool           // the filesystem has no project quotas
}

func (a *Account) quotasWork() bool {
	works := a.quotas.backend != nil && a.quotas.backend.Works(a.disk.Root())
	a.quotas.absent.Store(!works)
	return works
}

// JoinSoftProject puts a new soft volume under the common limit. So that creating stays fast, a disk that had no
// quotas is asked again only by SyncQuotas.
func (a *Account) JoinSoftProject(data backend.Data) error {
	if a.quotas.absent.Load() || !a.quotasWork() {
		return nil
	}
	return a.quotas.backend.JoinSoft(data)
}

// SyncQuotas updates the soft volumes' limit. A failure is only logged, since the next measurement tries again.
func (a *Account) SyncQuotas() {
	if _, _, err := a.limitSoftVolumes(); err != nil {
		klog.V(1).InfoS("Cannot keep soft volumes from the room of quota volumes", "disk", a.disk.Path(), "err", err)
	}
}

// limitSoftVolumes also gives the filesystem's size, and what is left beside all that quota volumes are owed.
// It asks the kernel, which knows those of every node.
func (a *Account) limitSoftVolumes() (left, total int64, err error) {
	root, quotas := a.disk.Root(), a.quotas.backend
	if !a.quotasWork() {
		space, err := root.Space()
		return space.Available, space.Total, err
	}
	a.filesystem.limiting.Lock()
	defer a.filesystem.limiting.Unlock()
	debts, err := quotas.Debts(root)
	if err != nil {
		return 0, 0, err
	}
	soft, err := root.Quota(quotas.SoftProject())
	if err != nil {
		return 0, 0, err
	}
	space, err := root.Space() // last, so that a write in between counts twice instead of not at all
	if err != nil {
		return 0, 0, err
	}
	ours, shared := a.projects()
	var owed, byOthers, margin, limit int64
	for project, debt := range debts {
		live, known := ours[project]
		if !known {
			byOthers += debt
		}
		if live || !known {
			owed, margin = owed+debt, metadataMargin
		}
	}
	left = space.Available - owed
	if margin > 0 {
		margin += owed / 128
		limit = max(soft.Bytes+left-shared-margin, 1) // 0 would be no limit
	}
	a.quotas.owedByOthers.Store(byOthers)
	a.quotas.margin.Store(margin)
	a.quotas.short.Store(left < -metadataMargin)
	// A small drift is not worth waking an idle disk for.
	if drift := limit - soft.MaxBytes; max(drift, -drift) > 1<<20 || (limit == 0) != (soft.MaxBytes == 0) {
		err = root.SetQuota(quotas.SoftProject(), limit, 0)
	}
	return left, space.Total, err
}

// projects says of each project that this node has on the filesystem whether it is outside the trash.
// It also sums the blocks that snapshots share with hard volumes.
func (a *Account) projects() (live map[uint32]bool, shared int64) {
	live = map[uint32]bool{}
	for _, c := range a.catalogs() {
		c.Visit(func(job *catalog.Job) {
			if v := job.Value.Volume; a.backends.HasQuota(v) {
				live[v.Project] = false
			}
		}, func(e *catalog.Entry) {
			shared += e.Volume.Shared
			if a.backends.HasQuota(e.Volume) {
				live[e.Volume.Project] = e.Volume.State != volume.Deleting || e.GrowingTo > 0
			}
		})
	}
	return live, shared
}

// remeasureQuotas keeps a quota volume's latest writes from counting twice, and what it freed from being given away.
func (a *Account) remeasureQuotas() {
	for _, c := range a.catalogs() {
		if !c.TryRetain() {
			continue
		}
		for _, found := range c.Entries() {
			if v := found.Volume; a.backends.HasQuota(v) && v.State == volume.Ready {
				c.Remeasure(v)
			}
		}
		c.Release()
	}
}

// Unreserved says why the disk no longer keeps a hard volume's room, or gives "".
func (a *Account) Unreserved(v *volume.Volume, usage catalog.Usage) string {
	cause := usage.Unreserved
	if cause == "" && a.quotas.short.Load() && a.backends.HasQuota(v) {
		cause = "files outside the quotas have taken it. Free space on the disk"
	}
	if cause == "" {
		return ""
	}
	return "the volume's room on disk " + a.disk.Path() + " is no longer reserved: " + cause
}
