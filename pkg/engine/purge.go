package engine

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	purgeWorkers    = 2 // so that one huge tree does not hold up the rest
	firstPurgeRetry = time.Second
	lastPurgeRetry  = 5 * time.Minute
)

var never = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// purgeQueue is a disk's background clean-up. Each job follows from a record, so a restart finds it again.
type purgeQueue struct {
	jobs []*purgeJob
	wake chan struct{}
}

type purgeJob struct {
	volume  *volume.Volume
	run     func() error
	due     time.Time
	backoff time.Duration
	running bool
	chore   bool // it erases nothing

	kept     bool // until it is due, and can be restored until then
	usage    measurement
	measured bool
}

func newPurgeQueue() purgeQueue { return purgeQueue{wake: make(chan struct{}, purgeWorkers)} }

// purgeLater erases a volume that is in the trash, once its time there is over.
func (s *store) purgeLater(v *volume.Volume, usage measurement) {
	job := &purgeJob{volume: v, usage: usage, kept: v.KeepSeconds != 0 && v.State != volume.Purging}
	if job.kept {
		job.due = cmp.Or(v.Expires(), never)
	}
	// A state that was read as purging may be one that a killed driver never synced.
	marked := v.KeepSeconds == 0
	job.run = func() error {
		// Else a crash, and a clock that is set back, could get half of it restored.
		if !marked {
			// A full btrfs refuses the write, and must not keep what is past restoring already.
			if err := s.disk.SetTrashState(withState(v, volume.Purging)); err != nil &&
				(v.State != volume.Purging || !isFull(err)) {
				return err
			}
			marked = true
		}
		if err := s.forgetBackend(v); err != nil {
			return err
		}
		return s.purge(v)
	}
	s.enqueue(job)
}

// purge also ends the mounts that a pod or the host has left inside the volume.
func (s *store) purge(v *volume.Volume) error {
	if err := s.disk.Purge(s.ctx, v); !errors.Is(err, tree.ErrMounted) {
		return err
	}
	trash, name := s.disk.Trashed(v)
	if err := tree.RemoveBeneathMounts(s.ctx, trash, name); err != nil {
		return err
	}
	klog.InfoS("Detached the mounts inside a deleted volume, and left their files alone", "volume", v.ID)
	return s.disk.Purge(s.ctx, v)
}

// retireLater tries again to end a creation or deletion that was cut short.
func (s *store) retireLater(v *volume.Volume) {
	s.enqueue(&purgeJob{volume: v, due: time.Now().Add(firstPurgeRetry), run: s.whileRecorded(v, s.retire)})
}

func (s *store) removeDraftLater(id volume.ID) {
	s.enqueue(&purgeJob{volume: &volume.Volume{ID: id}, run: func() error {
		return s.disk.RemoveDraft(s.ctx, string(id))
	}})
}

func (s *store) eraseInPlaceLater(v *volume.Volume) {
	s.enqueue(&purgeJob{volume: v, run: s.whileRecorded(v, func(v *volume.Volume) error {
		if err := s.forgetBackend(v); err != nil {
			return err
		}
		err := s.disk.EraseInPlace(s.ctx, v)
		if err == nil {
			s.forget(v)
		}
		return err
	})})
}

// whileRecorded makes a job that has the volume to itself, and does nothing if a call has ended it meanwhile.
// A caller cannot foresee background work, so its call waits for the job as for an amendment.
func (s *store) whileRecorded(v *volume.Volume, work func(*volume.Volume) error) func() error {
	return func() error {
		release, err := s.engine.busy.tryAmending("volume", v.ID.Key())
		if err != nil {
			return err
		}
		defer release()
		now, err := s.named(v.ID.Key())
		if err != nil || now == nil || now.ID != v.ID {
			return err
		}
		return work(now)
	}
}

func (s *store) enqueue(job *purgeJob) {
	s.mu.Lock()
	s.purges.jobs = append(s.purges.jobs, job)
	s.mu.Unlock()
	select {
	case s.purges.wake <- struct{}{}:
	default:
	}
}

func (s *store) runPurges() {
	for s.ctx.Err() == nil {
		job, wait := s.nextPurge()
		if job != nil {
			s.finishPurge(job, job.run())
			continue
		}
		select {
		case <-s.ctx.Done():
		case <-s.purges.wake:
		case <-time.After(wait):
		}
	}
}

// nextPurge takes a job that is due, or says how long it is until one is.
func (s *store) nextPurge() (*purgeJob, time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wait, now := lastPurgeRetry, time.Now()
	for _, job := range s.purges.jobs {
		if job.running {
			continue
		}
		if !job.due.After(now) {
			job.running, job.kept = true, false
			return job, 0
		}
		wait = min(wait, job.due.Sub(now))
	}
	return nil, wait
}

func (s *store) finishPurge(job *purgeJob, err error) {
	switch {
	case job.chore:
		klog.V(1).InfoS("Tried to give a snapshot blocks of its own", "snapshot", job.volume.ID, "err", err)
	case err == nil:
		klog.V(1).InfoS("Erased volume", "volume", job.volume.ID)
	case s.ctx.Err() == nil:
		klog.ErrorS(err, "Cannot erase a volume yet", "volume", job.volume.ID)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.purges.jobs = slices.DeleteFunc(s.purges.jobs, func(other *purgeJob) bool { return other == job })
		return
	}
	job.backoff = min(max(2*job.backoff, firstPurgeRetry), lastPurgeRetry)
	job.due, job.running = time.Now().Add(job.backoff), false
}
