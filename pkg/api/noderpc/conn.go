package noderpc

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
)

const maxChunkBytes = 256 << 10

// gRPC's own pool would clear a whole MiB for each chunk of more than 32 KiB.
var chunkBuffers = mem.NewTieredBufferPool(4<<10, 32<<10, maxChunkBytes/2, maxChunkBytes)

// ErrBrokeOff is the failure of a Conn's read or write.
var ErrBrokeOff = errors.New("the stream broke off")

// A chunk is a message of raw bytes. An empty one ends the server's bytes, and its result follows.
type chunk []byte

// codec sends chunks as they are, and all else as JSON.
type codec struct{}

func (codec) Name() string { return "json" }

func (codec) Marshal(message any) (mem.BufferSlice, error) {
	if data, ok := message.(chunk); ok { // gRPC sends it after the Write has returned
		return mem.BufferSlice{mem.Copy(data, chunkBuffers)}, nil
	}
	text, err := json.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(text)}, err
}

func (codec) Unmarshal(data mem.BufferSlice, message any) error {
	if unread, ok := message.(*mem.Reader); ok {
		unread.Reset(data)
		return nil
	}
	return json.Unmarshal(data.Materialize(), message)
}

// Conn is the bytes of a Stream. One goroutine may read while another writes, and any may close it.
type Conn struct {
	stream interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	close func()

	unread  mem.Reader
	ended   bool
	failure error // of the read that ended it
}

func (c *Conn) Read(p []byte) (int, error) {
	if c.unread.Remaining() == 0 && !c.ended {
		c.failure = c.stream.RecvMsg(&c.unread)
		c.ended = c.unread.Remaining() == 0
	}
	switch {
	case !c.ended:
		return c.unread.Read(p)
	case c.failure == nil || errors.Is(c.failure, io.EOF):
		return 0, io.EOF
	}
	return 0, broken(c.failure)
}

func (c *Conn) Write(p []byte) (written int, _ error) {
	for data := range slices.Chunk(p, maxChunkBytes) {
		if err := c.stream.SendMsg(chunk(data)); err != nil {
			return written, broken(err)
		}
		written += len(data)
	}
	return written, nil
}

// Ended reports whether a Read has met the end of the bytes, or a failure.
func (c *Conn) Ended() bool { return c.ended }

// Close interrupts a Read or a Write.
func (c *Conn) Close() error {
	c.close()
	return nil
}

// broken hides the cause from errors.Is: an EOF here is no end of the data.
func broken(cause error) error {
	return fmt.Errorf("%w: %q", ErrBrokeOff, status.Convert(cause).Message())
}
