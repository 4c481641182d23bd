package engine

import (
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/backend/quota"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A quota sets no blocks aside. So on a filesystem with quota volumes, the soft ones share one project whose limit
// leaves alone what is owed to those. Writes on either side do not move that limit: only reservations, snapshots and
// other programs do.

// quotaTotals are what guardQuotas last found on a store's filesystem.
type quotaTotals struct {
	owedByOthers atomic.Int64 // to the quota volumes of other nodes
	margin       atomic.Int64 // that soft volumes must leave beyond what is owed
	short        atomic.Bool  // less is free than is owed
	absent       atomic.Bool  // the filesystem has no project quotas
}

func (s *store) quotasWork() bool {
	works := quota.Works(s.disk.Root())
	s.quotas.absent.Store(!works)
	return works
}

// joinSoftProject asks a disk that had no quotas only at its next measurement: each create would pay for the question.
func (s *store) joinSoftProject(data backend.Data) error {
	if s.quotas.absent.Load() || !s.quotasWork() {
		return nil
	}
	return quota.JoinSoft(data)
}

// tendQuotas is guardQuotas for callers that go on regardless. The next measurement tries again.
func (s *store) tendQuotas() {
	if _, _, err := s.guardQuotas(); err != nil {
		klog.V(1).InfoS("Cannot keep soft volumes from the room of quota volumes", "disk", s.disk.Path(), "err", err)
	}
}

// guardQuotas sets the soft volumes' limit. It gives the filesystem's size, and what is left beside all that quota
// volumes are owed. It asks the kernel, which knows those of every node.
func (s *store) guardQuotas() (left, total int64, err error) {
	root := s.disk.Root()
	if !s.quotasWork() {
		space, err := root.Space()
		return space.Available, space.Total, err
	}
	locks := s.locks()
	locks.limiting.Lock()
	defer locks.limiting.Unlock()
	debts, err := quota.Debts(root)
	if err != nil {
		return 0, 0, err
	}
	soft, err := root.Quota(quota.SoftProject)
	if err != nil {
		return 0, 0, err
	}
	space, err := root.Space() // last, so that a write in between counts twice and not never
	if err != nil {
		return 0, 0, err
	}
	ours, shared := s.projects()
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
	if left = space.Available - owed; margin > 0 {
		margin += owed / 128
		limit = max(soft.Bytes+left-shared-margin, 1) // 0 would be no limit
	}
	s.quotas.owedByOthers.Store(byOthers)
	s.quotas.margin.Store(margin)
	s.quotas.short.Store(left < -metadataMargin)
	// A small drift is not worth waking an idle disk for.
	if drift := limit - soft.MaxBytes; max(drift, -drift) > 1<<20 || (limit == 0) != (soft.MaxBytes == 0) {
		err = root.SetQuota(quota.SoftProject, limit, 0)
	}
	return left, space.Total, err
}

// projects says of each project that this node has on the filesystem whether it is outside the trash.
// It also sums the blocks that snapshots share with hard volumes.
func (s *store) projects() (live map[uint32]bool, shared int64) {
	live = map[uint32]bool{}
	for _, n := range s.neighbours() {
		n.mu.Lock()
		for _, job := range n.purges.jobs {
			if v := job.volume; v.Backend == volume.Quota {
				live[v.Project] = false
			}
		}
		for _, found := range n.volumes {
			if shared += found.volume.Shared; found.volume.Backend == volume.Quota {
				live[found.volume.Project] = found.volume.State != volume.Deleting || found.growingTo > 0
			}
		}
		n.mu.Unlock()
	}
	return live, shared
}

// unreserved says why the disk no longer keeps a hard volume's room, or gives "".
func (s *store) unreserved(found entry) string {
	cause := found.usage.Unreserved
	if cause == "" && found.volume.Backend == volume.Quota && s.quotas.short.Load() {
		cause = "files outside the quotas have taken it. Free space on the disk"
	}
	if cause == "" {
		return ""
	}
	return "the volume's room on disk " + s.disk.Path() + " is no longer reserved: " + cause
}
