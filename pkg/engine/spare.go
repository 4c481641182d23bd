package engine

import (
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A call that needs room waits this long for spare copies to be erased, and is otherwise tried again later.
const (
	spareTimeout = 10 * time.Second
	sparePoll    = 20 * time.Millisecond
)

// Supersede puts a Fenced or Arrived volume in the trash, as a spare copy. The caller has proof that the other end
// of its move is in service.
func (e *Engine) Supersede(id volume.ID) error {
	return e.giveUp(id, func(v *volume.Volume) bool {
		if v.Spare = true; v.KeepSeconds != volume.Forever {
			v.KeepSeconds = max(v.KeepSeconds, volume.SpareSeconds)
		}
		return v.State == volume.Fenced || v.State == volume.Arrived
	})
}

// Forfeit puts a copy in the trash that was in service when its move was turned back. It may hold writes that no
// other has, so it stays there until someone purges it.
func (e *Engine) Forfeit(id volume.ID) error {
	return e.giveUp(id, func(v *volume.Volume) bool {
		v.KeepSeconds = volume.Forever
		return v.State == volume.Ready && v.Move != ""
	})
}

// giveUp deletes a volume that mark accepts, with the record as mark leaves it.
func (e *Engine) giveUp(id volume.ID, mark func(*volume.Volume) bool) error {
	return unlessGone(e.change(id, func(s *store) error {
		v, err := s.get(id)
		if err != nil {
			return err
		}
		if v.State == volume.Deleting {
			return s.retire(v)
		}
		marked := *v
		if !mark(&marked) {
			return volume.ErrRefused.Errorf("%s %s is %s, so it is kept", noun(v), id, v.State)
		}
		if err := s.undisputed(v); err != nil {
			return err
		}
		if err := s.unused(v); err != nil {
			return err
		}
		marked.Move = "" // once restored, it is no move's copy
		deleting := withState(&marked, volume.Deleting)
		if err := s.disk.Update(deleting); isFull(err) && marked.Spare {
			return s.retire(v) // on a full disk it would give way at once
		} else if err != nil {
			return err
		}
		s.set(deleting)
		return s.retire(deleting)
	}))
}

// MovedIn describes the volumes in service that a move has brought.
func (e *Engine) MovedIn() []Volume {
	return e.list(func(v *volume.Volume) bool { return v.State == volume.Ready && v.Move != "" })
}

// TrimSpares erases the spare copies of each disk that is down to the share that is kept free.
// Soft volumes ask for no room before they take it.
func (e *Engine) TrimSpares() {
	e.eachStore(func(s *store) {
		if len(s.spares()) == 0 {
			return
		}
		space, err := s.disk.Root().Space()
		if err == nil && space.Available < max(space.Total/100*s.keepFreePercent, space.Total/20) {
			s.purgeSpares()
		}
	})
}

func (s *store) spares() (found []*purgeJob) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, job := range s.purges.jobs {
		if job.volume.Spare {
			found = append(found, new(*job))
		}
	}
	return found
}

func (s *store) purgeSpares() {
	for _, spare := range s.spares() {
		if job := s.takeFromTrash(spare.volume.ID); job != nil {
			klog.InfoS("Erasing the copy that a move has left, since its room is needed", "volume", job.volume.ID)
			s.purgeLater(withState(job.volume, volume.Purging), job.usage)
		}
	}
}

// spareBytes is what the spare copies on the store's filesystem take. That counts as room in all that is reported.
func (s *store) spareBytes() (bytes int64) {
	for _, n := range s.neighbours() {
		for _, job := range n.spares() {
			bytes += job.usage.Taken
		}
	}
	return bytes
}

// makeRoom erases the spare copies on the store's filesystem if a check of room fails now, and passes with their
// bytes freed. The caller holds none of the roomLocks.
func (s *store) makeRoom(check func(freed int64) error) {
	spare := s.spareBytes()
	if spare == 0 || !errors.Is(check(0), volume.ErrNoSpace) || check(spare) != nil {
		return
	}
	stores := s.neighbours()
	for _, n := range stores {
		if n.retain() {
			n.purgeSpares()
			n.release()
		}
	}
	hasSpares := func(n *store) bool { return len(n.spares()) > 0 }
	for start := time.Now(); slices.ContainsFunc(stores, hasSpares) && time.Since(start) < spareTimeout; {
		time.Sleep(sparePoll)
	}
}
