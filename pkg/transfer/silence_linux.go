package transfer

import (
	"cmp"
	"syscall"

	"golang.org/x/sys/unix"
)

// limitSilence on a listener is inherited by its connections.
func limitSilence(_, _ string, socket syscall.RawConn) error {
	var err error
	controlErr := socket.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(maxSilence.Milliseconds()))
	})
	return cmp.Or(controlErr, err)
}
