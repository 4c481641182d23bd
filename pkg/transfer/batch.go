package transfer

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/credentials"
)

// batchBytes is the most that gRPC writes at a time.
const batchBytes = 256 << 10

// batchedTLS sends all the records of one write with one system call. crypto/tls makes a call for each 16 KiB, and
// those cost more than the encryption.
type batchedTLS struct {
	credentials.TransportCredentials
}

func (b batchedTLS) ClientHandshake(
	ctx context.Context, authority string, raw net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	records := &recordConn{Conn: raw}
	conn, info, err := b.TransportCredentials.ClientHandshake(ctx, authority, records)
	if err != nil {
		return nil, nil, err
	}
	return plainConn{conn, records}, info, nil
}

func (b batchedTLS) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	records := &recordConn{Conn: raw}
	conn, info, err := b.TransportCredentials.ServerHandshake(records)
	if err != nil {
		return nil, nil, err
	}
	return plainConn{conn, records}, info, nil
}

func (b batchedTLS) Clone() credentials.TransportCredentials {
	return batchedTLS{b.TransportCredentials.Clone()}
}

// plainConn is above TLS. gRPC writes to it from one goroutine at a time.
type plainConn struct {
	net.Conn
	records *recordConn
}

func (c plainConn) Write(p []byte) (int, error) {
	c.records.awaited.Store(int64(len(p)))
	return c.Conn.Write(p)
}

// recordConn is below TLS, which writes to it under a lock. It holds records until they are as long as the plain
// text. Records are longer than their text, so none is held once a write has returned.
type recordConn struct {
	net.Conn
	awaited atomic.Int64
	held    *bytes.Buffer // nil between writes
}

var batches = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c *recordConn) Write(record []byte) (int, error) {
	complete := c.awaited.Add(-int64(len(record))) <= 0
	if c.held == nil {
		if complete {
			return c.Conn.Write(record)
		}
		c.held, _ = batches.Get().(*bytes.Buffer)
	}
	if c.held.Write(record); !complete {
		return len(record), nil
	}
	_, err := c.Conn.Write(c.held.Bytes())
	c.held.Reset()
	batches.Put(c.held)
	c.held = nil
	return len(record), err
}
