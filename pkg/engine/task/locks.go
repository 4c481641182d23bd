// Package task keeps the engine's calls apart, and runs the work that outlasts a call.
//
// Locks keep two calls off one volume, Jobs run copies, a Queue runs and retries a disk's clean-up, and a Pacer holds
// work to a share of the time. No work runs under any of the package's mutexes, except the body of a Queue.All loop.
package task

import (
	"context"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Kind says what the name of a lock stands for. Messages quote it.
type Kind string

const (
	Target    Kind = "target"
	Volume    Kind = "volume" // or a snapshot, by its key
	Directory Kind = "directory"
	Standby   Kind = "standby" // by its id

	lockPoll = 5 * time.Millisecond
	// UpdateTimeout is how long an update of a record and another call wait for each other. A record is updated when
	// its claim binds, which is also when its pod and the plugin call, so neither may fail at once.
	UpdateTimeout = 2 * time.Second
)

// Locks holds what calls are changing.
type Locks struct {
	held sync.Map // a kind and a name, to whether the holder only updates a record
}

// Try fails with ErrBusy if the lock is held. It waits only for an update, so retries never pile up behind a slow call.
func (l *Locks) Try(kind Kind, name string) (unlock func(), err error) {
	return l.take(kind, name, false)
}

// TryUpdate is Try for a call that only rewrites a record. It waits for any holder.
func (l *Locks) TryUpdate(kind Kind, name string) (unlock func(), err error) {
	return l.take(kind, name, true)
}

func (l *Locks) take(kind Kind, name string, updates bool) (unlock func(), err error) {
	key := [2]string{string(kind), name}
	for waited := time.Duration(0); ; waited += lockPoll {
		holder, taken := l.held.LoadOrStore(key, updates)
		if !taken {
			return func() { l.held.Delete(key) }, nil
		}
		if holderUpdates, _ := holder.(bool); !updates && !holderUpdates || waited >= UpdateTimeout {
			return nil, volume.ErrBusy.Errorf("another call is working on %s %s: try again", kind, name)
		}
		time.Sleep(lockPoll)
	}
}

// Wait is Try for background work, which has no caller to retry it. Its unlock may be called twice.
func (l *Locks) Wait(ctx context.Context, kind Kind, name string) (unlock func(), err error) {
	for {
		if unlock, err = l.Try(kind, name); err == nil {
			return sync.OnceFunc(unlock), nil
		}
		if !Sleep(ctx, lockPoll) {
			return nil, ctx.Err()
		}
	}
}

// Held reports whether a call has the lock.
func (l *Locks) Held(kind Kind, name string) bool {
	_, held := l.held.Load([2]string{string(kind), name})
	return held
}
