package transfer

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestBothEndsWatchForSilence(t *testing.T) {
	check := func(side string, conn io.ReadWriteCloser) {
		//nolint:errcheck // a panic fails the test
		socket := must(conn.(*tls.Conn).NetConn().(syscall.Conn).SyscallConn())
		_ = socket.Control(func(fd uintptr) {
			tcp := func(option int) int { return must(unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, option)) }
			probing := must(unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE))
			idle, unanswered := tcp(unix.TCP_KEEPIDLE)+
				tcp(unix.TCP_KEEPINTVL)*tcp(unix.TCP_KEEPCNT), tcp(unix.TCP_USER_TIMEOUT)
			if probing != 1 || idle != 30 || unanswered != 30_000 {
				t.Errorf("the %s has keepalive %d, and gives up after %d s idle or %d ms unanswered", side, probing,
					idle, unanswered)
			}
		})
	}
	c := &cluster{t: t}
	a, _ := c.join("a")
	b, _ := c.join("b")
	b.Handle("check", func(context.Context, string, json.RawMessage) (any, stream, error) {
		return nil, func(_ context.Context, conn io.ReadWriteCloser) error {
			check("server", conn)
			_, err := io.WriteString(conn, "checked")
			return err
		}, nil
	})
	conn := must(a.Call(t.Context(), "b", "check", nil, nil))
	defer conn.Close()
	check("caller", conn)
	if said := string(must(io.ReadAll(conn))); said != "checked" {
		t.Errorf("the server said %q", said)
	}
}
