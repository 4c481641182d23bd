package engine

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// How long a call waits for a disk while others could serve it, and for one that is being opened.
	hangTimeout = 3 * time.Second
	openTimeout = 10 * time.Second
	// With one disk, giving up early gains nothing.
	loneDiskTimeout = 20 * time.Second
)

// watchdog bounds the wait for work on one disk. A system call cannot be cancelled, so late work is left running.
type watchdog struct{ overdue atomic.Int32 }

// hung reports whether late work is still running.
func (w *watchdog) hung() bool { return w.overdue.Load() > 0 }

// await reports whether work ended in time. If it ends later, undo follows it.
func (w *watchdog) await(timeout time.Duration, work, undo func()) bool {
	done, abandoned := make(chan struct{}), make(chan struct{})
	go func() {
		work()
		select {
		case done <- struct{}{}:
		case <-abandoned:
			undo()
			w.overdue.Add(-1)
		}
	}()
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case <-done:
		return true
	case <-timer.C:
		w.overdue.Add(1)
		close(abandoned)
		return false
	}
}

// openingLock lets one disk be opened at a time. A disk that hangs loses it after openTimeout.
type openingLock struct {
	mu   sync.Mutex
	last <-chan struct{} // closed when the last in line is done
}

func (l *openingLock) lock() (unlock func()) {
	done := make(chan struct{})
	l.mu.Lock()
	previous := l.last
	l.last = done
	l.mu.Unlock()
	if previous != nil {
		<-previous
	}
	pass := sync.OnceFunc(func() { close(done) })
	timer := time.AfterFunc(openTimeout, pass)
	return func() {
		timer.Stop()
		pass()
	}
}
