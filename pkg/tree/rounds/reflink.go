package rounds

import "time"

// reflinks reports whether a pause is to take a member's large files as reflinks, and not read them.
func (r *Round) reflinks(member int) bool {
	m, s := r.members[member], r.sources[member]
	if !m.tooSlow && m.busyBytes < s.ReflinkFrom {
		return false
	}
	from, fromErr := s.From.Dir.Stat("")
	scratch, scratchErr := s.Scratch.Stat("")
	return fromErr == nil && scratchErr == nil && from.Device == scratch.Device && s.Scratch.CanClone()
}

// flushForReflinks writes out now what a reflink would have to in the pause.
func (r *Round) flushForReflinks() error {
	const quick, maxSyncs = 100 * time.Millisecond, 3
	for i, source := range r.sources {
		for syncs, slow := 0, r.reflinks(i); slow && syncs < maxSyncs; syncs++ {
			start := time.Now()
			if err := source.From.Dir.SyncFilesystem(); err != nil {
				return err
			}
			slow = time.Since(start) > quick
		}
	}
	return nil
}
