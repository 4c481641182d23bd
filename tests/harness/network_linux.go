package harness

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// inControl calls open in the control plane's network namespace, where a socket stays once it is made.
func (l *lab) inControl(open func() error) error {
	namespace, err := os.Open("/run/netns/" + l.name + "-control")
	if err != nil {
		return err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so no other goroutine inherits the namespace
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			err = open()
		}
	}()
	<-done
	return err
}
