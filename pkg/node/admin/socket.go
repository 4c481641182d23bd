// Package admin serves the node's gRPC service to the driver's subcommands, on a Unix socket that only the driver's
// user can open.
package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const socketName = "admin.sock"

var errNoDriver = errors.New("no driver answers")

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

// Target is the socket of the driver that uses stateDir.
func Target(stateDir string) noderpc.Target {
	dial := func(ctx context.Context, _ string) (conn net.Conn, err error) {
		err = withSocket(stateDir, func(socket string) (err error) {
			conn, err = new(net.Dialer).DialContext(ctx, "unix", socket)
			return err
		})
		return conn, err
	}
	return noderpc.Target{
		Dial: func(context.Context) (*grpc.ClientConn, error) {
			return grpc.NewClient("passthrough:///admin", grpc.WithContextDialer(dial),
				grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageBytes)))
		},
		Unreachable: func(cause string) error {
			return fmt.Errorf("%w in %s (%s): check that it runs, that --state-dir is its own, and that you are root",
				errNoDriver, stateDir, cause)
		},
	}
}
