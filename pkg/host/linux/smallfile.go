package linux

import (
	"errors"
	"io"
	"slices"

	"golang.org/x/sys/unix"
)

// Records and the mount table are read and written through bare descriptors. An os.File would add up to four system
// calls to each, to offer it to the network poller.

// readAll appends to data what is left of a file. It fails with EFBIG once data is longer than limit.
func readAll(fd int, data []byte, limit int64) ([]byte, error) {
	for int64(len(data)) <= limit {
		data = slices.Grow(data, 512)
		n, err := uninterrupted(func() (int, error) { return unix.Read(fd, data[len(data):cap(data)]) })
		if n <= 0 {
			return data, err
		}
		data = data[:len(data)+n]
	}
	return nil, unix.EFBIG
}

func writeAll(fd int, data []byte) error {
	for len(data) > 0 {
		n, err := uninterrupted(func() (int, error) { return unix.Write(fd, data) })
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrShortWrite
		}
		data = data[n:]
	}
	return nil
}

func fsync(fd int) error {
	_, err := uninterrupted(func() (int, error) { return 0, unix.Fsync(fd) })
	return err
}

func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
