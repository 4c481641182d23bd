package harness

import (
	"context"
	"net"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// dial connects from the control plane's network namespace, where a socket stays once it is made.
func (l *lab) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	namespace, err := os.Open("/run/netns/" + l.name + "-control")
	if err != nil {
		return nil, err
	}
	defer namespace.Close()

	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so no other goroutine inherits the namespace
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
		}
	}()
	<-done
	return conn, err
}
