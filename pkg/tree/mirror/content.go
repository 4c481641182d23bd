package mirror

import (
	"bytes"
	"context"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const (
	// ChunkBytes is the most that is read or compared at a time.
	ChunkBytes = 1 << 20
	// BlockBytes is the least that is written again when a file differs.
	BlockBytes = 32 << 10
	// SmallFile is the size up to which a file costs less to copy again than to ask about or to remember.
	SmallFile = 64 << 10
)

var chunks = sync.Pool{New: func() any { return new([ChunkBytes]byte) }}

func getChunk() *[ChunkBytes]byte {
	buffer, _ := chunks.Get().(*[ChunkBytes]byte)
	return buffer
}

// Content is a regular file of the source, open for reading. It may be changing.
type Content struct {
	Size       int64
	ctx        context.Context
	fd         int
	progress   func(bytes int64)
	inOnlyPass bool // no write to it is under way, and no later pass should compare it with its copy
	delta
}

// ReadAt fills the buffer, with zeros past the end of the file.
func ReadAt(fd int, buffer []byte, offset int64) error {
	for len(buffer) > 0 {
		n, err := unix.Pread(fd, buffer, offset)
		if err != nil || n == 0 {
			clear(buffer)
			return err
		}
		buffer, offset = buffer[n:], offset+int64(n)
	}
	return nil
}

func writeAt(fd int, data []byte, offset int64) error {
	for len(data) > 0 {
		n, err := unix.Pwrite(fd, data, offset)
		if err != nil {
			return err
		}
		data, offset = data[n:], offset+int64(n)
	}
	return nil
}

// Each reads the data in [start, end) a chunk at a time. hole may be nil.
func (c *Content) Each(start, end int64, data func(chunk []byte, offset int64) error, hole tree.ExtentFunc) error {
	buffer := getChunk()
	defer chunks.Put(buffer)
	return tree.EachExtent(c.ctx, c.fd, start, end, ChunkBytes, func(offset, length int64) error {
		if err := ReadAt(c.fd, buffer[:length], offset); err != nil {
			return err
		}
		c.progress(length)
		return data(buffer[:length], offset)
	}, hole)
}

// eachSmall is Each for a whole file. One block that is not all zeros has no hole, which saves looking for any.
func (c *Content) eachSmall(data func(chunk []byte, offset int64) error) error {
	if c.inOnlyPass && c.Size <= diskBlock {
		buffer := getChunk()
		defer chunks.Put(buffer)
		block := buffer[:c.Size]
		if err := ReadAt(c.fd, block, 0); err != nil {
			return err
		}
		if !bytes.Equal(block, zeroChunk[:c.Size]) {
			c.progress(c.Size)
			return data(block, 0)
		}
	}
	return c.Each(0, c.Size, data, nil)
}

// EachDifference calls write for each run of the chunk's blocks that are not the same. at is within the chunk.
func EachDifference(chunk []byte, same func(at int, piece []byte) bool, write func(at int, run []byte) error) error {
	start := 0
	for at := 0; at < len(chunk); at += BlockBytes {
		end := min(at+BlockBytes, len(chunk))
		if !same(at, chunk[at:end]) {
			continue
		}
		if start < at {
			if err := write(start, chunk[start:at]); err != nil {
				return err
			}
		}
		start = end
	}
	if start < len(chunk) {
		return write(start, chunk[start:])
	}
	return nil
}
