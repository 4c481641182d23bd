package linux

import "sync"

// sharedSync lets one sync of a directory serve all who asked before it began. Syncs are numbered from 1.
type sharedSync struct {
	mu           sync.Mutex
	next         sync.Cond // signals the end of a sync
	begun, ended uint64
	failed       uint64 // the last sync that did
	failure      error
}

func newSharedSync() *sharedSync {
	s := &sharedSync{}
	s.next.L = &s.mu
	return s
}

// last is the number of the last sync that has ended.
func (s *sharedSync) last() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ended
}

// await returns when a sync that began after the call has ended, and runs that itself if no one else does.
// It fails if any sync after number since has: the kernel reports a lost write once, perhaps to an earlier sync.
func (s *sharedSync) await(since uint64, run func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for needed := s.begun + 1; s.ended < needed; {
		if s.begun > s.ended {
			s.next.Wait()
			continue
		}
		s.begun++
		s.mu.Unlock()
		err := run()
		s.mu.Lock()
		if s.ended++; err != nil {
			s.failed, s.failure = s.ended, err
		}
		s.next.Broadcast()
	}
	if s.failed > since {
		return s.failure
	}
	return nil
}
