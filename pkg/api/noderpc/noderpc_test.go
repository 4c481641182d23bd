package noderpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errUnreachable = errors.New("unreachable")

const (
	double = Method[int, int]("Double")
	echo   = Stream[string, int64]("Echo")
)

func serve(t *testing.T, h *Handlers) (Target, *grpc.Server) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	server := h.NewServer()
	go server.Serve(listener) //nolint:errcheck // the callers notice
	t.Cleanup(server.Stop)
	return Target{
		Peer: "b",
		Dial: func(context.Context) (*grpc.ClientConn, error) {
			return grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
		},
		Unreachable: func(cause string) error { return fmt.Errorf("%w: %s", errUnreachable, cause) },
	}, server
}

func serveStream(t *testing.T, stream StreamFunc[int64]) (Target, *grpc.Server) {
	var h Handlers
	echo.Handle(&h, func(_ context.Context, request string) (StreamFunc[int64], error) {
		if request != "" {
			return nil, volume.ErrBusy.Errorf("%s", request)
		}
		return stream, nil
	})
	return serve(t, &h)
}

func open(t *testing.T, to Target) *ClientConn[int64] {
	conn, err := echo.Open(t.Context(), to, "")
	testenv.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func expect(t *testing.T, err error, kind volume.Kind, words string) {
	t.Helper()
	if got, _ := errors.AsType[volume.Kind](err); err == nil || got != kind || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, of kind %q; want %q, of kind %q", err, got, words, kind)
	}
}

func TestFailuresKeepTheirKind(t *testing.T) {
	var h Handlers
	causes := []error{
		errors.New("it\x1b\nbroke"), fmt.Errorf("it %w", volume.ErrNoSpace.Errorf("broke")),
		volume.ErrNotFound.Errorf("%w", volume.ErrOffline.Errorf("it broke")),
	}
	double.Handle(&h, func(_ context.Context, n int) (int, error) {
		if n < 0 {
			return 0, causes[-n-1]
		}
		return 2 * n, nil
	})
	to, server := serve(t, &h)
	for i, kind := range []volume.Kind{"", volume.ErrNoSpace, volume.ErrOffline} {
		_, err := double.Call(t.Context(), to, -i-1)
		expect(t, err, kind, "node b: it broke")
	}
	_, err := double.Call(t.Context(), to, -100)
	expect(t, err, "", "the driver has a bug")
	_, err = Method[string, int](double).Call(t.Context(), to, "text")
	expect(t, err, "", "unreachable")
	_, err = Method[int, int]("Unknown").Call(t.Context(), to, 1)
	expect(t, err, "", "same release")
	if got, err := double.Call(t.Context(), to, 21); got != 42 || err != nil {
		t.Errorf("after those, got %d, %v", got, err)
	}
	server.Stop()
	if _, err := double.Call(t.Context(), to, 1); !errors.Is(err, errUnreachable) {
		t.Errorf("with no server, got %v", err)
	}
}

func TestAStreamCarriesBytesBothWaysAndThenItsResult(t *testing.T) {
	to, _ := serveStream(t, func(_ context.Context, conn io.ReadWriteCloser) (int64, error) {
		return io.Copy(conn, conn)
	})
	_, err := echo.Open(t.Context(), to, "not now")
	expect(t, err, volume.ErrBusy, "not now")

	conn, sent := open(t, to), bytes.Repeat([]byte("0123456789"), 300_000)
	go func() {
		_, _ = conn.Write(sent) // the reader notices
		_ = conn.CloseWrite()
	}()
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("the stream differs: %v", err)
	}
	if count, err := conn.Result(); count != int64(len(sent)) || err != nil {
		t.Errorf("the result is %d, %v", count, err)
	}
}

func TestAStreamThatFailsDoesNotEndLikeAWholeOne(t *testing.T) {
	to, _ := serveStream(t, func(_ context.Context, conn io.ReadWriteCloser) (int64, error) {
		_, _ = io.WriteString(conn, "half")
		return 0, volume.ErrRefused.Errorf("a pod came")
	})
	conn := open(t, to)
	if got, err := io.ReadAll(conn); string(got) != "half" || !errors.Is(err, ErrBrokeOff) {
		t.Errorf("got %q, %v", got, err)
	}
	_, err := conn.Result()
	expect(t, err, volume.ErrRefused, "a pod came")
}

func TestClosingEitherEndInterruptsBoth(t *testing.T) {
	for _, closer := range []string{"caller", "handler", "server"} {
		conns, ended := make(chan io.Closer, 1), make(chan error, 2)
		to, server := serveStream(t, func(_ context.Context, conn io.ReadWriteCloser) (int64, error) {
			conns <- conn
			go func() { _, err := conn.Read(make([]byte, 1)); ended <- err }()
			_, err := conn.Write(make([]byte, 64<<20)) // more than any window
			ended <- err
			return 0, err
		})
		conn := open(t, to)
		switch far := <-conns; closer {
		case "caller":
			_ = conn.Close()
		case "handler":
			_ = far.Close()
		default:
			server.Stop()
		}
		for range 2 {
			if err := <-ended; !errors.Is(err, ErrBrokeOff) {
				t.Errorf("closed by the %s, the handler got %v", closer, err)
			}
		}
		if _, err := conn.Result(); !errors.Is(err, errUnreachable) {
			t.Errorf("closed by the %s, the result is %v", closer, err)
		}
	}
}

func TestACancelledCallSaysSo(t *testing.T) {
	var h Handlers
	ctx, cancel := context.WithCancel(t.Context())
	double.Handle(&h, func(ctx context.Context, _ int) (int, error) {
		cancel()
		<-ctx.Done()
		return 0, nil
	})
	to, _ := serve(t, &h)
	if _, err := double.Call(ctx, to, 1); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestAHandlerThatHangsIsGivenUp(t *testing.T) {
	var h Handlers
	double.Handle(&h, func(ctx context.Context, _ int) (int, error) { <-ctx.Done(); return 0, nil })
	echo.Handle(&h, func(ctx context.Context, _ string) (StreamFunc[int64], error) {
		<-ctx.Done()
		return nil, ctx.Err()
	})
	to, _ := serve(t, &h)
	to.AnswerTimeout = 50 * time.Millisecond
	_, err := double.Call(t.Context(), to, 1)
	expect(t, err, "", "unreachable: it has not answered in 50ms")
	_, err = echo.Open(t.Context(), to, "")
	expect(t, err, "", "unreachable: it has not answered in 50ms")
}
