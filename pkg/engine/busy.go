package engine

import (
	"context"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	busyPoll = 5 * time.Millisecond
	// A record is amended just when a claim binds, which is also when its pod and the plugin call. So neither side
	// fails at once because of the other.
	amendmentWait = 2 * time.Second
)

// busySet holds the volumes and targets that a call is changing. A key's value says whether that is an amendment.
type busySet struct{ keys sync.Map }

// try waits only for an amendment, so that retries do not pile up behind a slow call.
func (b *busySet) try(kind, name string) (release func(), err error) {
	return b.take(kind, name, false)
}

// tryAmending is try for a call that only rewrites a record.
func (b *busySet) tryAmending(kind, name string) (release func(), err error) {
	return b.take(kind, name, true)
}

func (b *busySet) take(kind, name string, amending bool) (release func(), err error) {
	key := [2]string{kind, name}
	for waited := time.Duration(0); ; waited += busyPoll {
		holder, taken := b.keys.LoadOrStore(key, amending)
		if !taken {
			return func() { b.keys.Delete(key) }, nil
		}
		if holderAmends, _ := holder.(bool); !amending && !holderAmends || waited >= amendmentWait {
			return nil, volume.ErrBusy.Errorf("another call is working on %s %s: try again", kind, name)
		}
		time.Sleep(busyPoll)
	}
}

// wait is try for background work, which has no caller to retry it.
func (b *busySet) wait(ctx context.Context, kind, name string) (release func(), err error) {
	for {
		if release, err = b.try(kind, name); err == nil {
			return sync.OnceFunc(release), nil
		}
		if !sleep(ctx, busyPoll) {
			return nil, ctx.Err()
		}
	}
}

func (b *busySet) has(kind, name string) bool {
	_, taken := b.keys.Load([2]string{kind, name})
	return taken
}
