package engine

import (
	"context"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// busySet holds the volumes and targets that a call is changing.
type busySet struct{ keys sync.Map }

// try never waits, so that retries do not pile up behind a slow call.
func (b *busySet) try(kind, name string) (release func(), err error) {
	key := [2]string{kind, name}
	if _, taken := b.keys.LoadOrStore(key, nil); taken {
		return nil, volume.ErrBusy.Errorf("another call is working on %s %s: try again", kind, name)
	}
	return func() { b.keys.Delete(key) }, nil
}

// wait is try for background work, which has no caller to retry it.
func (b *busySet) wait(ctx context.Context, kind, name string) (release func(), err error) {
	for {
		if release, err = b.try(kind, name); err == nil {
			return sync.OnceFunc(release), nil
		}
		if !sleep(ctx, 5*time.Millisecond) {
			return nil, ctx.Err()
		}
	}
}

func (b *busySet) has(kind, name string) bool {
	_, taken := b.keys.Load([2]string{kind, name})
	return taken
}
