package transfer

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/credentials"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

type countingConn struct {
	net.Conn
	writes atomic.Int64
}

func (c *countingConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

// connectBatched gives a batched connection, what lies below it, and its far end, which has plain TLS.
func connectBatched(t *testing.T) (near net.Conn, below *countingConn, far net.Conn) {
	plain := credentials.NewTLS(must(New("a", nil)).tls)
	one, other := net.Pipe()
	t.Cleanup(func() { _, _ = one.Close(), other.Close() })
	below = &countingConn{Conn: one}
	accepted := make(chan error, 1)
	go func() {
		var err error
		far, _, err = plain.ServerHandshake(other)
		accepted <- err
	}()
	near, _, err := batchedTLS{plain}.ClientHandshake(t.Context(), "a", below)
	testenv.Must(t, err)
	testenv.Must(t, <-accepted)
	return near, below, far
}

func TestAWriteLeavesWholeInAtMostTwoCalls(t *testing.T) {
	testenv.SeedProperties(100)
	near, below, far := connectBatched(t)
	noise := rand.NewChaCha8([32]byte{})
	rapid.Check(t, func(r *rapid.T) {
		const record = 16 << 10
		size := rapid.IntRange(0, batchBytes/record).Draw(r, "records") * record
		size += rapid.IntRange(-400, 400).Draw(r, "more")
		sent, got := make([]byte, max(size, 1)), make([]byte, max(size, 1))
		_, _ = noise.Read(sent)
		read := make(chan error, 1)
		go func() {
			_, err := io.ReadFull(far, got)
			read <- err
		}()
		below.writes.Store(0)
		if n, err := near.Write(sent); n != len(sent) || err != nil {
			r.Fatalf("wrote %d of %d bytes: %v", n, len(sent), err)
		}
		if err := <-read; err != nil || !bytes.Equal(sent, got) || below.writes.Load() > 2 {
			r.Fatalf("%d bytes took %d calls, or arrived changed: %v", len(sent), below.writes.Load(), err)
		}
	})
}

func TestClosingFailsABatchThatNobodyReads(t *testing.T) {
	near, below, _ := connectBatched(t)
	below.writes.Store(0)
	written := make(chan error, 1)
	go func() {
		_, err := near.Write(make([]byte, batchBytes))
		written <- err
	}()
	for below.writes.Load() == 0 {
		runtime.Gosched()
	}
	testenv.Must(t, near.Close())
	expect(t, <-written, "closed")
}
