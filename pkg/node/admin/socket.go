// Package admin is a node's admin socket: JSON over HTTP, on a Unix socket that only the driver's user can open.
package admin

import (
	"net"
	"os"
	"path"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const socketName = "admin.sock"

// Listen opens the socket in the state folder, whose lock the caller holds.
func Listen(stateDir string) (listener *net.UnixListener, err error) {
	err = withSocket(stateDir, func(socket string) error {
		if err := linux.IgnoreMissing(os.Remove(socket)); err != nil {
			return err
		}
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: socket}); err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false) // by then the short path leads nowhere
		return os.Chmod(socket, 0o600)
	})
	return listener, err
}

// withSocket gives a short path to the socket, since an address holds only 108 bytes.
func withSocket(stateDir string, use func(socket string) error) error {
	dir, err := linux.OpenDir(stateDir, nil)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(path.Join(linux.ProcPath(dir.Fd()), socketName))
}
