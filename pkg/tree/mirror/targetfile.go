package mirror

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// A large file is written back as it is copied, this much at a time.
	flushStep = 8 << 20
	// A large file is compared by several goroutines, this much each.
	segment = 32 << 20
)

// targetFile is a regular file of the destination.
type targetFile struct {
	*target
	fd   int
	size int64
	old  int64 // from here on it held nothing when it was opened
	// isImage keeps all its blocks, and any size beyond the source's.
	isImage bool
	// reached says that a write has given it its size.
	reached atomic.Bool
}

func (f *targetFile) close() { _ = unix.Close(f.fd) }

func (f *targetFile) finish(a *attrs) error {
	if !f.reached.Load() && f.size > f.old {
		if err := unix.Ftruncate(f.fd, f.size); err != nil {
			return err
		}
	}
	return f.describe(inode{fd: f.fd}, a)
}

func (t *target) openImage(size int64) (*targetFile, error) {
	fd, err := unix.Openat(t.to.Dir.Fd(), t.to.Name, unix.O_RDWR|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := &targetFile{target: t, fd: fd, size: size, isImage: true}
	end, err := unix.Seek(fd, 0, io.SeekEnd)
	if err == nil && end < size {
		err = unix.Ftruncate(fd, size)
	}
	if err == nil {
		err = stretches(t.ctx, fd, 0, size, size, func(offset, length int64) error {
			f.old = offset + length
			return nil
		}, skip)
	}
	if err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (t *target) image(from *content) error {
	f, err := t.openImage(from.size)
	if err != nil {
		return err
	}
	defer f.close()
	return f.compare(from)
}

func (f *targetFile) fill(from *content) error {
	if f.reflinks && from.size > 0 && unix.IoctlFileClone(f.fd, from.fd) == nil {
		var stat unix.Stat_t
		if err := unix.Fstat(f.fd, &stat); err != nil {
			return err
		}
		f.reached.Store(stat.Size == f.size)
		from.progress(min(stat.Size, stat.Blocks*512))
		return f.onGrowth(dataBytes(&stat), true)
	}
	switch {
	case f.old > 0:
		return f.compare(from)
	case from.size <= smallFile:
		return from.each(0, from.size, f.write, skip)
	}
	return stretches(from.ctx, from.fd, 0, from.size, flushStep, func(offset, length int64) error {
		return f.splice(from, offset, length)
	}, skip)
}

// splice does not use copy_file_range, which shares blocks unasked.
func (f *targetFile) splice(from *content, offset, length int64) error {
	if err := f.reserve(wholeBlocks(length)); err != nil {
		return err
	}
	if _, err := unix.Seek(f.fd, offset, io.SeekStart); err != nil {
		return err
	}
	for at, end := offset, offset+length; at < end; {
		if n, err := unix.Sendfile(f.fd, from.fd, &at, int(end-at)); err != nil || n == 0 {
			return err
		}
	}
	from.progress(length)
	f.flushUpTo(offset, length)
	return nil
}

// flushUpTo starts writing back the step that a write has completed, if any. The sync that follows a copy reports
// errors.
func (f *targetFile) flushUpTo(offset, length int64) {
	if end := (offset + length) / flushStep * flushStep; end > offset {
		_ = unix.SyncFileRange(f.fd, end-flushStep, flushStep, unix.SYNC_FILE_RANGE_WRITE)
	}
}

func (f *targetFile) compare(from *content) error {
	var group errgroup.Group
	group.SetLimit(min(runtime.GOMAXPROCS(0), 4))
	var failed atomic.Bool
	for start := int64(0); start < from.size && !failed.Load(); start += segment {
		next, err := seek(from.fd, start, unix.SEEK_DATA, from.size) // a huge hole is one step
		if err != nil {
			return errors.Join(err, group.Wait())
		}
		first, end := start, min(next+segment, from.size)
		start = end - segment
		group.Go(func() error {
			err := from.each(first, end, f.patch, f.zero)
			failed.CompareAndSwap(false, err != nil)
			return err
		})
	}
	return group.Wait()
}

// patch writes those blocks of a chunk that the file does not hold.
func (f *targetFile) patch(chunk []byte, offset int64) error {
	if offset >= f.old && !f.isImage {
		return f.write(chunk, offset)
	}
	held := getWindow()
	defer windows.Put(held)
	if offset >= f.old {
		clear(held[:len(chunk)])
	} else if err := readAt(f.fd, held[:len(chunk)], offset); err != nil {
		return err
	}
	return differing(chunk,
		func(at int, piece []byte) bool { return bytes.Equal(piece, held[at:at+len(piece)]) },
		func(at int, run []byte) error { return f.write(run, offset+int64(at)) })
}

func (f *targetFile) write(data []byte, offset int64) error {
	length := int64(len(data))
	added := wholeBlocks(offset%diskBlock + length)
	if offset < f.old {
		err := stretches(f.ctx, f.fd, offset, offset+length, length, func(_, n int64) error {
			added -= wholeBlocks(n)
			return nil
		}, skip)
		if err != nil {
			return err
		}
	}
	if err := f.reserve(max(added, 0)); err != nil {
		return err
	}
	if err := writeAt(f.fd, data, offset); err != nil {
		return err
	}
	if offset+length == f.size {
		f.reached.Store(true)
	}
	if offset >= f.old {
		f.flushUpTo(offset, length)
	}
	if !f.readBack {
		return nil
	}
	held := getWindow()
	defer windows.Put(held)
	if err := readAt(f.fd, held[:length], offset); err != nil || bytes.Equal(data, held[:length]) {
		return err
	}
	return errors.New("it reads differently from what was written: check the destination's disk")
}

// zero makes a stretch read as zeros.
func (f *targetFile) zero(offset, length int64) error {
	if offset >= f.old {
		return nil
	}
	if !f.isImage {
		return f.shrinking(func() error {
			return unix.Fallocate(f.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
		})
	}
	zeros := getWindow()
	defer windows.Put(zeros)
	clear(zeros[:])
	return stretches(f.ctx, f.fd, offset, min(offset+length, f.old), window, func(at, n int64) error {
		return f.patch(zeros[:n], at)
	}, skip)
}

// shrinking gives back the blocks that a change frees.
func (f *targetFile) shrinking(change func() error) error {
	var before, after unix.Stat_t
	if err := errors.Join(unix.Fstat(f.fd, &before), change(), unix.Fstat(f.fd, &after)); err != nil {
		return err
	}
	return f.reserve(min(dataBytes(&after)-dataBytes(&before), 0))
}
