package restic

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"
)

const (
	program = "localpath-csi"
	// restic goes by the same times.
	renewLockEvery = 5 * time.Minute
	lockIsStale    = 30 * time.Minute
	unlockTimeout  = 20 * time.Second
)

// ErrLocked says that another program is using the repository in a way that rules this one out.
var ErrLocked = errors.New("the repository is locked")

type lockFile struct {
	Time      time.Time `json:"time"`
	Exclusive bool      `json:"exclusive"`
	Hostname  string    `json:"hostname"`
	Username  string    `json:"username"`
}

// Lock is a lock on a repository, which renews itself.
type Lock struct {
	repository *Repository
	stop       context.CancelFunc

	mu   sync.Mutex
	file lockFile
	id   ID
}

// Lock takes the repository's one Lock. It removes locks that are stale, and those of an earlier run of this owner:
// an owner does one thing at a time, and a run that has lost its lock changes no snapshot and removes nothing.
func (r *Repository) Lock(ctx context.Context, owner string, exclusive bool) (*Lock, error) {
	l := &Lock{repository: r, file: lockFile{Exclusive: exclusive, Hostname: owner, Username: program}}
	renewing, stop := context.WithCancel(ctx)
	l.stop = stop
	err := l.write(ctx)
	if err == nil {
		err = l.checkOthers(ctx)
	}
	if err != nil {
		l.Unlock()
		return nil, err
	}
	go func() {
		for ticks := time.Tick(renewLockEvery); ; {
			select {
			case <-renewing.Done():
				return
			case <-ticks:
				if l.check(renewing) == nil {
					_ = l.write(renewing) // check tells when it has failed for too long
				}
			}
		}
	}()
	r.lock = l
	return l, nil
}

// write puts a fresh file in place of the last.
func (l *Lock) write(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	file, old := l.file, l.id
	file.Time = time.Now().UTC()
	id, err := l.repository.saveJSON(ctx, locksDir, file)
	if err != nil {
		return err
	}
	if l.file, l.id = file, id; old == (ID{}) {
		return nil
	}
	return l.repository.Storage.Remove(ctx, fileName(locksDir, old))
}

func (l *Lock) checkOthers(ctx context.Context) error {
	r := l.repository
	ids, err := r.list(ctx, locksDir)
	for _, id := range ids {
		if id == l.id || err != nil {
			continue
		}
		var other lockFile
		err = r.loadJSON(ctx, locksDir, id, &other)
		own := other.Username == program && other.Hostname == l.file.Hostname
		switch {
		case errors.Is(err, fs.ErrNotExist): // it has ended, or has been renewed under another name
			return l.checkOthers(ctx)
		case err != nil && !errors.Is(err, ErrDamaged):
		case own || time.Since(other.Time) > lockIsStale:
			err = r.Storage.Remove(ctx, fileName(locksDir, id))
		case other.Exclusive || l.file.Exclusive:
			err = fmt.Errorf("%w by %q on %q. That ends by itself, at the latest %v after its program has", ErrLocked,
				other.Username, other.Hostname, lockIsStale)
		}
	}
	return err
}

// check fails if others may have taken the lock for stale, and so may have pruned.
func (l *Lock) check(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, err := l.repository.Storage.Get(ctx, fileName(locksDir, l.id), maxKeyBytes)
	if errors.Is(err, fs.ErrNotExist) || time.Since(l.file.Time) > lockIsStale-renewLockEvery {
		return errors.New("the lock on the repository was lost: try again")
	}
	return err
}

// Unlock leaves the file if it cannot remove that. The owner's next Lock does.
func (l *Lock) Unlock() {
	l.stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.id == (ID{}) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), unlockTimeout)
	defer cancel()
	_ = l.repository.Storage.Remove(ctx, fileName(locksDir, l.id))
}
