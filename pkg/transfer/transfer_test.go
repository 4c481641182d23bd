package transfer

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type stream = func(context.Context, io.ReadWriteCloser) error

// cluster is a Directory of endpoints on loopback.
type cluster struct {
	t       *testing.T
	peers   sync.Map
	lookUps atomic.Int64
	served  atomic.Int64
}

func (c *cluster) Find(_ context.Context, node string) (Peer, error) {
	c.lookUps.Add(1)
	found, _ := c.peers.Load(node)
	if peer, ok := found.(Peer); ok {
		return peer, nil
	}
	return Peer{}, errors.New("no driver pod runs there")
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// stranger has a key that it has not published.
func (c *cluster) stranger(node string) *Endpoint {
	e := must(New(node, c))
	e.greetPatience = time.Hour
	e.Handle("echo", func(_ context.Context, peer string, request json.RawMessage) (any, stream, error) {
		c.served.Add(1)
		return peer + " said " + string(request), func(_ context.Context, conn io.ReadWriteCloser) error {
			_, err := io.Copy(conn, conn)
			return err
		}, nil
	})
	return e
}

func (c *cluster) serve(e *Endpoint) (peer Peer, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	listener := must(Listen(ctx, "127.0.0.1:0"))
	var running sync.WaitGroup
	running.Go(func() { e.Serve(ctx, listener) })
	stop = func() { cancel(); running.Wait() }
	c.t.Cleanup(stop)
	return Peer{Address: listener.Addr().String(), Fingerprint: e.Fingerprint()}, stop
}

func (c *cluster) join(node string) (*Endpoint, Peer) {
	e := c.stranger(node)
	peer, _ := c.serve(e)
	c.peers.Store(node, peer)
	return e, peer
}

func (c *cluster) call(from *Endpoint, to, kind string) error {
	conn, err := from.Call(c.t.Context(), to, kind, 1, nil)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

func expect(t *testing.T, err error, kind volume.Kind, words string) {
	t.Helper()
	if got, _ := errors.AsType[volume.Kind](err); err == nil || got != kind || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, of kind %q; want %q, of kind %q", err, got, words, kind)
	}
}

func TestAnswerAndStream(t *testing.T) {
	c := &cluster{t: t}
	name := strings.Repeat("n", 253)
	a, _ := c.join(name)
	c.join("b")
	ctx, cancel := context.WithCancel(t.Context())
	var answer string
	conn := must(a.Call(ctx, "b", "echo", 7, &answer))
	defer conn.Close()
	cancel() // the stream outlives it
	if answer != name+" said 7" {
		t.Errorf("the answer is %q", answer)
	}
	sent := bytes.Repeat([]byte("0123456789"), 300_000)
	go conn.Write(sent) //nolint:errcheck // the reader notices
	got := make([]byte, len(sent))
	if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("the stream differs: %v", err)
	}
}

func TestFailuresKeepTheirKind(t *testing.T) {
	c := &cluster{t: t}
	a, _ := c.join("a")
	b, _ := c.join("b")
	for kind, cause := range map[volume.Kind]error{
		"":                errors.New("it\x1b\nbroke"),
		volume.ErrNoSpace: fmt.Errorf("so %w", volume.ErrNoSpace.Errorf("it broke")),
		volume.ErrOffline: volume.ErrNotFound.Errorf("%w", volume.ErrOffline.Errorf("it broke")),
	} {
		b.Handle("fail", func(context.Context, string, json.RawMessage) (any, stream, error) { return nil, nil, cause })
		expect(t, c.call(a, "b", "fail"), kind, "it broke")
	}
	expect(t, c.call(a, "b", "unheard of"), volume.ErrRefused, "same release")
	expect(t, c.call(a, "gone", "echo"), volume.ErrOffline, "cannot reach node gone: no driver pod")
	_, err := a.Call(t.Context(), "b", "echo", strings.Repeat("x", maxFrame), nil)
	expect(t, err, volume.ErrInvalid, "the limit is")

	b.Handle("panic", func(context.Context, string, json.RawMessage) (any, stream, error) { panic("a bug") })
	expect(t, c.call(a, "b", "panic"), volume.ErrOffline, "EOF")
	if err := c.call(a, "b", "echo"); err != nil {
		t.Errorf("after a panic: %v", err)
	}
}

func TestUnknownKeysAreRefused(t *testing.T) {
	c := &cluster{t: t}
	c.join("a")
	_, b := c.join("b")
	for _, name := range []string{"a", "nobody", ""} {
		expect(t, c.call(c.stranger(name), "b", "echo"), volume.ErrOffline, errStranger.Error())
	}

	// These ask without waiting for a welcome.
	borrowed := c.stranger("a").tls.Clone()
	a, _ := c.join("a")
	borrowed.Certificates[0].Certificate = a.tls.Certificates[0].Certificate
	older := a.tls.Clone()
	older.MinVersion, older.MaxVersion = tls.VersionTLS12, tls.VersionTLS12
	for name, config := range map[string]*tls.Config{
		"no certificate": {InsecureSkipVerify: true}, "an unknown key": c.stranger("a").tls,
		"a peer's certificate without its key": borrowed, "TLS 1.2": older,
	} {
		conn := tls.Client(must(net.Dial("tcp", b.Address)), config)
		_ = frame{Kind: "echo"}.write(conn)
		if welcome, err := readFrame(conn); err == nil && welcome.err() == nil {
			t.Errorf("%s was welcome", name)
		}
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	}
	if n := c.served.Load(); n > 0 {
		t.Errorf("%d requests reached a handler", n)
	}
}

func TestRestartedPeer(t *testing.T) {
	c := &cluster{t: t}
	a, _ := c.join("a")
	old, before := c.join("b")
	restarted := c.stranger("b")
	after, _ := c.serve(restarted)

	c.peers.Store("b", Peer{Address: after.Address, Fingerprint: before.Fingerprint})
	expect(t, c.call(a, "b", "echo"), volume.ErrOffline, "is not the one that its driver published")
	if c.served.Load() > 0 {
		t.Error("a request went to a key that is not the pinned one")
	}

	c.peers.Store("b", after)
	if err := errors.Join(c.call(a, "b", "echo"), c.call(restarted, "a", "echo")); err != nil {
		t.Errorf("with the new key published: %v", err)
	}
	expect(t, c.call(old, "a", "echo"), volume.ErrOffline, errStranger.Error())
}

func TestSilentCallerIsDropped(t *testing.T) {
	c := &cluster{t: t}
	e := c.stranger("a")
	e.greetPatience = 10 * time.Millisecond
	peer, _ := c.serve(e)
	conn := must(net.Dial("tcp", peer.Address))
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.ReadAll(conn); err != nil || c.lookUps.Load() > 0 {
		t.Errorf("got %v and %d look-ups", err, c.lookUps.Load())
	}
}

func TestLobbyIsBounded(t *testing.T) {
	l := newLobby()
	host := func(n int) net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, byte(n))} }
	var leave func()
	for i := range maxUnknown {
		leave = must(l.enter(host(i / maxUnknownPerHost)))
		if i == maxUnknownPerHost-1 {
			if _, err := l.enter(host(0)); err == nil {
				t.Error("one host got more than its share")
			}
		}
	}
	if _, err := l.enter(host(200)); err == nil {
		t.Error("a full lobby took one more")
	}
	leave()
	must(l.enter(host(200)))
}

func TestStrangersCauseFewLookUps(t *testing.T) {
	c := &cluster{t: t}
	start := time.Now()
	_, b := c.join("b")
	config := c.stranger("nobody").tls
	const callers = 2 * lookUpsPerSecond
	for range callers {
		conn := tls.Client(must(net.Dial("tcp", b.Address)), config)
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	}
	// A slow machine only raises the allowance.
	if n, allowed := c.lookUps.Load(), lookUpsPerSecond*(1+time.Since(start).Seconds()); n != callers ||
		float64(n) > allowed {
		t.Errorf("%d look-ups, where %.0f are allowed", n, allowed)
	}
}

func TestEndingEitherSide(t *testing.T) {
	c := &cluster{t: t}
	a, _ := c.join("a")
	b := c.stranger("b")
	peer, stop := c.serve(b)
	c.peers.Store("b", peer)

	ctx, cancel := context.WithCancel(t.Context())
	b.Handle("slow", func(ctx context.Context, _ string, _ json.RawMessage) (any, stream, error) {
		cancel()
		<-ctx.Done()
		return nil, nil, ctx.Err()
	})
	if _, err := a.Call(ctx, "b", "slow", nil, nil); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled call gave %v", err)
	}

	conn := must(a.Call(t.Context(), "b", "echo", nil, nil))
	defer conn.Close()
	stop()
	if _, err := conn.Read(make([]byte, 1)); err == nil {
		t.Error("a stream outlived its server")
	}
}

// FuzzRequest feeds the reader what an authenticated peer may send.
func FuzzRequest(f *testing.F) {
	f.Add(append(must(frame{Kind: "echo", Body: []byte(`{"id":"x"}`)}.encode()), "stream"...))
	f.Add(must(failed(volume.ErrBusy.Errorf("\x1b[2J")).encode()))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	e := new(cluster).stranger("b")
	f.Fuzz(func(t *testing.T, data []byte) {
		from := bytes.NewReader(data)
		reply, _, err := e.decide(t.Context(), from, "a")
		if read := len(data) - from.Len(); read > 4+maxFrame ||
			(err == nil && read != 4+int(binary.BigEndian.Uint32(data))) {
			t.Fatalf("it read %d bytes", read)
		}
		if err != nil {
			reply = must(failed(err).encode())
		}
		if answer := must(readFrame(bytes.NewReader(reply))); (answer.err() == nil) != (err == nil) {
			t.Fatalf("%v became %v", err, answer.err())
		}
		if asAnswer, _ := readFrame(bytes.NewReader(data)); asAnswer.err() != nil &&
			strings.ContainsAny(asAnswer.err().Error(), "\x1b\n\r") {
			t.Fatalf("control characters in %q", asAnswer.err())
		}
	})
}
