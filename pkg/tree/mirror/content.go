package mirror

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// window is the most that is read or compared at a time.
	window = 1 << 20
	// block is the least that is written again when a file differs.
	block = 32 << 10
	// A file this small costs less to copy again than to ask about or to remember.
	smallFile = 64 << 10
)

var windows = sync.Pool{New: func() any { return new([window]byte) }}

func getWindow() *[window]byte {
	buffer, _ := windows.Get().(*[window]byte)
	return buffer
}

// content is a regular file of the source, open for reading. It may be changing.
type content struct {
	ctx      context.Context
	fd       int
	size     int64
	progress func(bytes int64)
}

// stretches goes through [start, end) of a file: its holes whole, and its data at most step bytes at a time.
func stretches(ctx context.Context, fd int, start, end, step int64, data, hole func(offset, length int64) error) error {
	for at := start; at < end; {
		next, err := seek(fd, at, unix.SEEK_DATA, end)
		if err == nil && next > at {
			err = hole(at, next-at)
		}
		if at = next; err != nil || at == end {
			return err
		}
		if next, err = seek(fd, at, unix.SEEK_HOLE, end); err != nil {
			return err
		}
		for ; at < next; at += min(step, next-at) {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := data(at, min(step, next-at)); err != nil {
				return err
			}
		}
	}
	return nil
}

// seek finds the next data or hole before end. On ext4 and btrfs it also waits for a write that is under way.
func seek(fd int, from int64, whence int, end int64) (int64, error) {
	at, err := unix.Seek(fd, from, whence)
	if errors.Is(err, unix.ENXIO) {
		return end, nil
	}
	return min(at, end), err
}

func skip(int64, int64) error { return nil }

// readAt fills the buffer, with zeros past the end of the file.
func readAt(fd int, buffer []byte, offset int64) error {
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

// each reads [start, end) a window at a time.
func (c *content) each(
	start, end int64, data func(chunk []byte, offset int64) error, hole func(offset, length int64) error,
) error {
	buffer := getWindow()
	defer windows.Put(buffer)
	return stretches(c.ctx, c.fd, start, end, window, func(offset, length int64) error {
		if err := readAt(c.fd, buffer[:length], offset); err != nil {
			return err
		}
		c.progress(length)
		return data(buffer[:length], offset)
	}, hole)
}

// differing calls write for each run of the chunk's blocks that are not the same. It gives them their place in the
// chunk.
func differing(chunk []byte, same func(at int, piece []byte) bool, write func(at int, run []byte) error) error {
	start := 0
	for at := 0; at < len(chunk); at += block {
		end := min(at+block, len(chunk))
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
