package engine

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/disk"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// A driver that was just stopped may hold its disks a little longer.
	startPatience = 2 * time.Second
	closePatience = time.Second
)

// slot is a path where a disk should be. The disk may come and go.
type slot struct {
	engine *Engine
	path   string

	facts slotFacts // guarded by engine.mu, so that a hung disk does not hold up calls for others

	watchdog watchdog

	mu      sync.Mutex
	store   *store // nil while offline
	leaving *store // the last store, while calls still use it
	offline error
	closed  bool
}

type slotFacts struct {
	id         volume.DiskID // empty until a disk has been seen here
	configured bool          // if not, it only serves the volumes that it has
	wanted     int           // by calls that are about to put a volume there
	last       *store        // the memory of the disk as it was last online
	root       linux.FileID
	served     *store // while online; only its memory may be used without acquire
}

func (s *slot) describe() slotFacts {
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	return s.facts
}

// acquire checks that the disk is there, opening it if it has come back. The caller releases the store.
func (s *slot) acquire() (*store, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refresh(disk.Options{}); err != nil {
		return nil, err
	}
	s.store.users.RLock()
	return s.store, nil
}

func (s *slot) start() error { return s.lockAndRefresh(disk.Options{Patience: startPatience}) }

func (s *slot) lockAndRefresh(options disk.Options) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refresh(options)
}

func (s *slot) refresh(options disk.Options) error {
	if s.closed {
		return volume.ErrOffline.Errorf("disk %s is no longer served", s.path)
	}
	if s.store != nil {
		if s.store.disk.Present() && s.successor() == nil {
			s.store.noteDisposable()
			return nil
		}
		s.detach()
	}
	cause := s.attach(options)
	if cause == nil {
		s.offline = nil
		klog.InfoS("Disk is online", "path", s.path, "disk", s.store.disk.ID(), "volumes", s.store.count())
		s.store.noteDisposable()
		if err := s.store.unfit(); err != nil {
			klog.ErrorS(err, "Disk gets no new volumes", "path", s.path)
		}
		return nil
	}
	if err := s.explain(cause); s.offline == nil || s.offline.Error() != err.Error() {
		s.offline = err
		klog.ErrorS(err, "Disk is offline", "path", s.path)
	}
	return s.offline
}

func (s *slot) explain(cause error) error {
	options := s.engine.options
	if held, ok := errors.AsType[*disk.HeldError](cause); ok && held.Idle {
		cause = fmt.Errorf("%w. To start afresh in place of a copy, first move all that is in it elsewhere. "+
			"Then, or if the disk has moved here for good, run `%s`", cause, options.Command("accept-disk", s.path))
	} else if errors.Is(cause, disk.ErrIdentity) {
		cause = fmt.Errorf("%w. Mount it and it comes back by itself; to go on with what is there now, run `%s`",
			cause, options.Command("accept-disk", s.path))
	}
	return volume.ErrOffline.Errorf("disk %s on node %s is offline: %w", s.path, options.Node, cause)
}

func (s *slot) attach(options disk.Options) error {
	if s.leaving != nil {
		select {
		case <-s.leaving.closed:
			s.leaving = nil
		case <-time.After(closePatience):
			return errors.New("it went away under calls that have not yet ended")
		}
	}
	e := s.engine
	defer e.openings.lock()()
	if err := s.checkPlace(); err != nil {
		return err
	}
	options.Want, options.Node, options.NodeRunning = s.describe().id, e.options.Node, e.options.NodeRunning
	d, err := disk.Open(e.host, s.path, options)
	if errors.Is(err, disk.ErrIdentity) && s.mayStartAfresh() {
		options.Want = ""
		d, err = disk.Open(e.host, s.path, options)
	}
	if err != nil {
		return err
	}
	if err := s.serve(d, options.Accept); err != nil {
		d.Close()
		return err
	}
	return nil
}

func (s *slot) serve(d *disk.Disk, accepted bool) error {
	e := s.engine
	if err := s.checkNotACopy(d.ID(), accepted); err != nil {
		return err
	}
	root, err := d.Root().Stat("")
	if err != nil {
		return err
	}
	if err := e.state.Remember(s.path, d.ID()); err != nil {
		return err
	}
	memory := d.Memory()
	if memory == "" { // it may have been copied out of memory
		if err := e.state.SetDisposable(d.ID(), false); err != nil {
			return err
		}
	}
	s.store, err = openStore(e, d, memory)
	e.mu.Lock()
	defer e.mu.Unlock()
	s.facts.id, s.facts.root, s.facts.served, s.facts.last = d.ID(), root.FileID, s.store, nil
	return err
}

// detach hands out the store no more. It closes when its last user is done.
func (s *slot) detach() {
	s.engine.mu.Lock()
	s.facts.served, s.facts.last = nil, s.store
	s.engine.mu.Unlock()
	s.store.stop()
	s.leaving, s.store = s.store, nil
	go s.leaving.close()
}

func (s *slot) close() {
	s.mu.Lock()
	s.closed = true
	if s.store != nil {
		s.detach()
	}
	leaving := s.leaving
	s.mu.Unlock()
	if leaving != nil {
		<-leaving.closed
	}
}
