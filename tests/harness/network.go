package harness

import (
	"context"
	"io"
	"net"
)

// controlAddress is where the lab's nodes and pods reach its control plane's network.
const controlAddress = "10.88.0.1"

func (l *lab) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = l.inControl(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Expose lets the lab's pods reach a server on this machine's loopback, at the address of the listener that it gives.
func (s *Scenario) Expose(server string) (listener net.Listener) {
	s.t.Helper()
	s.NeedLab("its pods must reach a server of the tests")
	s.Must(s.lab.inControl(func() (err error) {
		listener, err = net.Listen("tcp", net.JoinHostPort(controlAddress, "0"))
		return err
	}))
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go relay(conn, server)
		}
	}()
	return listener
}

func relay(from net.Conn, server string) {
	defer from.Close()
	to, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	go func() {
		defer to.Close()
		_, _ = io.Copy(to, from)
	}()
	_, _ = io.Copy(from, to)
}
