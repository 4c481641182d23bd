package engine

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Volumes are measured in two lanes, so that a huge one does not hold up the figures of small ones.
// Each lane works for a share of the time, which bounds both its CPU and its I/O.
const (
	smallLaneShare = 0.004
	largeLaneShare = 0.011
	largeEntries   = 8192
	measureEvery   = 5 * time.Second
	// A step that takes longer was stalled, and must not cost the lane hours.
	longestStep = 250 * time.Millisecond
	// A lane may run this far ahead of its share, so that a few modest volumes are measured at once.
	laneCredit = 15 * time.Second
)

var errTooLarge = errors.New("too large for this lane")

type measurement struct {
	backend.Use
	large bool
	known bool // false from the driver's start until the first measurement ends
}

// Stats says how much of a published volume is used. For a soft volume that is its last measurement; a raw device has
// only a size.
func (e *Engine) Stats(id volume.ID, publishedAt string) (usage volume.Usage, err error) {
	err = e.inspect(id, func(s *store, v *volume.Volume) error {
		if err := s.publishedAt(v, publishedAt); err != nil {
			return err
		}
		if v.Block {
			usage.Bytes.Total = v.Size
			return nil
		}
		if v.Backend == volume.Image {
			space, err := linux.SpaceAt(publishedAt)
			usage.Bytes = volume.Amount{Total: space.Total, Used: space.Total - space.Free, Available: space.Available}
			usage.Inodes = volume.Amount{
				Total: space.Inodes, Used: space.Inodes - space.FreeInodes, Available: space.FreeInodes,
			}
			return err
		}
		if last := s.usageOf(v); v.Hard() || (!last.known && !last.large) {
			s.measure(v, withinSmallLane)
		}
		if !s.usageOf(v).known {
			return volume.ErrOffline.Errorf("volume %s is still being measured since the driver started: "+
				"try again later", v.ID)
		}
		space, err := linux.SpaceAt(publishedAt) // under a quota it gives the project's figures
		used, size := s.usageOf(v), v.Size
		if size == 0 {
			size = space.Total
		}
		usage.Bytes = volume.Amount{
			Total: size, Used: used.Bytes, Available: min(max(size-used.Bytes, 0), space.Available),
		}
		usage.Inodes = volume.Amount{
			Total: used.Inodes + space.FreeInodes, Used: used.Inodes, Available: space.FreeInodes,
		}
		return err
	})
	return usage, err
}

func (s *store) usageOf(v *volume.Volume) measurement {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.volumes[v.ID.Key()]; found != nil && found.volume.ID == v.ID {
		return found.usage
	}
	return measurement{}
}

func (e *Engine) measureSmall(ctx context.Context) { e.runLanes(ctx, smallLaneShare, false) }

func (e *Engine) measureLarge(ctx context.Context) { e.runLanes(ctx, largeLaneShare, true) }

// runLanes splits a share among the disks. Each has a lane of its own, so that one which hangs stops no other.
func (e *Engine) runLanes(ctx context.Context, share float64, large bool) {
	lanes := map[*slot]*lane{}
	for wait := time.Second; sleep(ctx, wait); wait = measureEvery {
		slots := e.allSlots()
		maps.DeleteFunc(lanes, func(s *slot, _ *lane) bool { return !slices.Contains(slots, s) })
		for _, slot := range slots {
			l := cmp.Or(lanes[slot], &lane{large: large})
			if lanes[slot] = l; !l.running.CompareAndSwap(false, true) {
				continue
			}
			l.share = share / float64(len(slots))
			e.background.Go(func() {
				defer l.running.Store(false)
				if s, err := slot.tryAcquire(); err == nil {
					defer s.release()
					s.measureAll(ctx, l)
				}
			})
		}
	}
}

func (s *store) measureAll(ctx context.Context, l *lane) {
	ctx, cancel := s.whileOnline(ctx)
	defer cancel()
	l.working = time.Now()
	var tended time.Time
	tend := func() {
		if !l.large && time.Since(tended) >= measureEvery { // a pass over many volumes takes minutes
			s.tendQuotas()
			tended = time.Now()
		}
	}
	tend()
	for _, found := range s.entries() {
		tend()
		if found.volume.State == volume.Ready && !found.volume.Snapshot && found.usage.large == l.large &&
			l.pace(ctx) == nil {
			s.measure(found.volume, func(entries int) error {
				if err := withinSmallLane(entries); err != nil && !l.large {
					return err
				}
				return l.pace(ctx)
			})
		}
	}
	if l.large {
		s.measureTrash(func(int) error { return l.pace(ctx) })
	}
	_ = l.pace(ctx)
}

func withinSmallLane(entries int) error {
	if entries > largeEntries {
		return errTooLarge
	}
	return nil
}

// remeasure brings a hard volume's figures up to date, unless that takes a walk.
func (s *store) remeasure(v *volume.Volume) {
	if v.Hard() {
		s.measure(v, func(int) error { return errTooLarge })
	}
}

func (s *store) measure(v *volume.Volume, pace func(entries int) error) {
	var use backend.Use
	walked := 0
	err := s.withData(v, func(b backend.Backend, data backend.Data) (err error) {
		use, err = b.Measure(data, func(entries int) error {
			walked = entries
			return pace(entries)
		})
		return err
	})
	switch {
	case errors.Is(err, errTooLarge):
		s.update(v, func(e *entry) { e.usage.large = true })
	case err != nil:
		klog.V(2).InfoS("Cannot measure a volume", "volume", v.ID, "err", err)
	default:
		s.update(v, func(e *entry) {
			if e.volume.Size == v.Size { // else it was measured before it grew
				e.usage = measurement{Use: use, large: walked > largeEntries, known: true}
			}
		})
	}
}

// measureTrash measures each kept volume once, since nothing writes to it.
func (s *store) measureTrash(pace func(entries int) error) {
	s.mu.Lock()
	jobs := slices.DeleteFunc(slices.Clone(s.purges.jobs), func(job *purgeJob) bool {
		return !job.restorable() || job.measured
	})
	s.mu.Unlock()
	for _, job := range jobs {
		b := backends[job.volume.Backend]
		if b == nil || pace(0) != nil {
			continue
		}
		parent, name := s.disk.Trashed(job.volume)
		use, err := b.Measure(backend.Data{Parent: parent, Name: name, Volume: job.volume}, pace)
		s.mu.Lock()
		if job.measured = true; err == nil {
			job.usage.Use, job.usage.known = use, true
		}
		s.mu.Unlock()
	}
}

// lane paces background work.
type lane struct {
	share   float64
	large   bool
	running atomic.Bool
	working time.Time // since when it has worked without a pause
	paid    time.Time // when the work done so far will be within its share
}

// pace sleeps for as long as the lane is ahead of its share.
func (l *lane) pace(ctx context.Context) error {
	now := time.Now()
	if l.paid.Before(now) {
		l.paid = now
	}
	l.paid = l.paid.Add(time.Duration(float64(min(now.Sub(l.working), longestStep)) / l.share))
	// Waking has a cost too, so short debts are left to add up.
	if debt := l.paid.Sub(now) - laneCredit; debt > time.Second {
		sleep(ctx, debt)
	}
	l.working = time.Now()
	return ctx.Err()
}
