package transfer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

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
	e.handshakeTimeout = time.Hour
	return e
}

const whoAmI = noderpc.Method[string, string]("WhoAmI")

func (c *cluster) serve(e *Endpoint) Peer {
	var h noderpc.Handlers
	whoAmI.Handle(&h, func(ctx context.Context, _ string) (string, error) {
		c.served.Add(1)
		return Caller(ctx), nil
	})
	listener, server := must(net.Listen("tcp", "127.0.0.1:0")), h.NewServer(e.ServerOptions()...)
	go server.Serve(listener) //nolint:errcheck // the callers notice
	c.t.Cleanup(server.Stop)
	return Peer{Address: listener.Addr().String(), Fingerprint: e.Fingerprint()}
}

func (c *cluster) join(node string) (*Endpoint, Peer) {
	e := c.stranger(node)
	peer := c.serve(e)
	c.peers.Store(node, peer)
	return e, peer
}

func (c *cluster) ask(from *Endpoint, to, request string) (string, error) {
	return whoAmI.Call(c.t.Context(), noderpc.Target{
		Dial:        func(ctx context.Context) (*grpc.ClientConn, error) { return from.Dial(ctx, to) },
		Unreachable: errors.New,
	}, request)
}

func (c *cluster) call(from *Endpoint, to string) error {
	_, err := c.ask(from, to, "")
	return err
}

func expect(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want %q", err, words)
	}
}

func TestAServerKnowsItsCaller(t *testing.T) {
	c, name := &cluster{t: t}, strings.Repeat("n", 253)
	a, _ := c.join(name)
	c.join("b")
	if caller, err := c.ask(a, "b", ""); caller != name || err != nil {
		t.Errorf("got %q, %v", caller, err)
	}
	expect(t, c.call(a, "gone"), "no driver pod")
	_, err := c.ask(a, "b", strings.Repeat("x", maxMessageBytes))
	expect(t, err, "larger than max")
}

func TestAStreamWhoseReaderTakesNothingIsClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, _ := net.Pipe()
		start := time.Now()
		if _, err := LimitStalls(near).Write([]byte("x")); err == nil || time.Since(start) != maxSilence {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}

func TestUnknownKeysAreRefused(t *testing.T) {
	c := &cluster{t: t}
	c.join("a")
	_, b := c.join("b")
	for _, name := range []string{"a", "nobody", ""} {
		expect(t, c.call(c.stranger(name), "b"), "")
	}

	// These ask with no help from Dial.
	borrowed := c.stranger("a").tls.Clone()
	a, _ := c.join("a")
	borrowed.Certificates[0].Certificate = a.tls.Certificates[0].Certificate
	older := a.tls.Clone()
	older.MinVersion, older.MaxVersion = tls.VersionTLS12, tls.VersionTLS12
	for name, config := range map[string]*tls.Config{
		"no certificate": {InsecureSkipVerify: true}, "an unknown key": c.stranger("a").tls,
		"a peer's certificate without its key": borrowed, "TLS 1.2": older,
	} {
		if _, err := whoAmI.Call(t.Context(), noderpc.Target{
			Dial: func(context.Context) (*grpc.ClientConn, error) {
				return grpc.NewClient(b.Address, grpc.WithTransportCredentials(credentials.NewTLS(config)))
			},
			Unreachable: errors.New,
		}, ""); err == nil {
			t.Errorf("%s was served", name)
		}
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
	after := c.serve(restarted)

	c.peers.Store("b", Peer{Address: after.Address, Fingerprint: before.Fingerprint})
	expect(t, c.call(a, "b"), "is not the one that its driver published")
	if c.served.Load() > 0 {
		t.Error("a request went to a key that is not the pinned one")
	}

	c.peers.Store("b", after)
	if err := errors.Join(c.call(a, "b"), c.call(restarted, "a")); err != nil {
		t.Errorf("with the new key published: %v", err)
	}
	expect(t, c.call(old, "a"), "")
}

func TestSilentCallerIsDropped(t *testing.T) {
	c := &cluster{t: t}
	e := c.stranger("a")
	e.handshakeTimeout = 10 * time.Millisecond
	peer := c.serve(e)
	conn := must(net.Dial("tcp", peer.Address))
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	if _, err := io.ReadAll(conn); err != nil || c.lookUps.Load() > 0 {
		t.Errorf("got %v and %d look-ups", err, c.lookUps.Load())
	}
}

func TestHandshakesAreBounded(t *testing.T) {
	a := new(cluster).stranger("a").newAuthenticator()
	for i := range maxHandshakes {
		if !a.admit(fmt.Sprint(i / maxHandshakesPerHost)) {
			t.Fatalf("handshake %d was refused", i)
		}
		if i == maxHandshakesPerHost-1 && a.admit("0") {
			t.Error("one host got more than its share")
		}
	}
	if a.admit("another") {
		t.Error("one too many was admitted")
	}
	if a.release("0"); !a.admit("another") {
		t.Error("a place that was freed stayed closed")
	}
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
