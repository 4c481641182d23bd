package mirror

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const (
	// A large file is written back as it is copied, this much at a time.
	writebackStep = 8 << 20
	// A large file is compared by several goroutines, this much each.
	segment = 32 << 20
)

// TargetFile is an open regular file of a Target.
type TargetFile struct {
	Size    int64 // that it is to have
	OldSize int64 // from here on it held nothing when it was opened

	target      *Target
	fd          int
	isImage     bool        // it keeps all its blocks, and any size beyond the source's
	getsChanges bool        // only, and so needs no comparing
	cachedFrom  int64       // for dropFromCache
	hasFullSize atomic.Bool // a write has reached Size
}

func (f *TargetFile) Close() { _ = unix.Close(f.fd) }

// Finish gives a file that is no image its size and its attributes.
func (f *TargetFile) Finish(a *Attrs) error {
	if !f.hasFullSize.Load() && f.Size > f.OldSize {
		if err := unix.Ftruncate(f.fd, f.Size); err != nil {
			return err
		}
	}
	if f.target.owners.NFS { // which tells only now of a write that has failed, and would send the data anyway
		if err := unix.Fdatasync(f.fd); err != nil {
			return err
		}
	}
	return f.target.setAttrs(tree.Inode{Fd: f.fd}, a)
}

// OpenImage opens a Target that is one file, and grows it to size if it is smaller.
func (t *Target) OpenImage(size int64) (*TargetFile, error) {
	fd, err := unix.Openat(t.to.Dir.Fd(), t.to.Name, unix.O_RDWR|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := &TargetFile{target: t, fd: fd, Size: size, isImage: true}
	end, err := unix.Seek(fd, 0, io.SeekEnd)
	if err == nil && end < size {
		err = unix.Ftruncate(fd, size)
	}
	if err == nil {
		err = tree.EachExtent(t.ctx, fd, 0, size, size, func(offset, length int64) error {
			f.OldSize = offset + length
			return nil
		}, nil)
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (t *Target) Image(from *Content) error {
	f, err := t.OpenImage(from.Size)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.compare(from)
}

func (f *TargetFile) fill(from *Content) error {
	if f.target.reflinks && from.Size > 0 && unix.IoctlFileClone(f.fd, from.fd) == nil {
		var stat unix.Stat_t
		if err := unix.Fstat(f.fd, &stat); err != nil {
			return err
		}
		f.hasFullSize.Store(stat.Size == f.Size)
		from.progress(min(stat.Size, stat.Blocks*512))
		return f.target.onReserve(dataBytes(&stat), true)
	}
	switch {
	case f.OldSize > 0:
		return f.compare(from)
	case from.Size <= SmallFile:
		return from.eachSmall(f.write)
	}
	return tree.EachExtent(from.ctx, from.fd, 0, from.Size, writebackStep, func(offset, length int64) error {
		return f.splice(from, offset, length)
	}, nil)
}

// splice does not use copy_file_range, which shares blocks unasked.
func (f *TargetFile) splice(from *Content, offset, length int64) error {
	if err := f.target.reserve(wholeBlocks(length)); err != nil {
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
	f.startWriteback(offset, length)
	if from.inOnlyPass {
		return f.dropFromCache(offset/writebackStep*writebackStep - 2*writebackStep)
	}
	return nil
}

// dropFromCache waits until a step is written, and frees its pages for the next. That is quicker than taking fresh
// ones, and leaves the pods what they have cached.
func (f *TargetFile) dropFromCache(offset int64) error {
	if offset < f.cachedFrom {
		return nil
	}
	f.cachedFrom = offset + writebackStep
	if err := unix.SyncFileRange(f.fd, offset, writebackStep, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT); err != nil {
		return err
	}
	return unix.Fadvise(f.fd, offset, writebackStep, unix.FADV_DONTNEED)
}

// startWriteback is for the step that a write has completed, if any. The sync that follows a copy reports errors.
func (f *TargetFile) startWriteback(offset, length int64) {
	if end := (offset + length) / writebackStep * writebackStep; end > offset {
		_ = unix.SyncFileRange(f.fd, end-writebackStep, writebackStep, unix.SYNC_FILE_RANGE_WRITE)
	}
}

func (f *TargetFile) compare(from *Content) error {
	var group errgroup.Group
	group.SetLimit(min(runtime.GOMAXPROCS(0), 4))
	var failed atomic.Bool
	for start := int64(0); start < from.Size && !failed.Load(); start += segment {
		next, err := tree.Seek(from.fd, start, unix.SEEK_DATA, from.Size) // a huge hole is one step
		if err != nil {
			return errors.Join(err, group.Wait())
		}
		first, end := start, min(next+segment, from.Size)
		start = end - segment
		group.Go(func() error {
			err := from.Each(first, end, f.Patch, f.Zero)
			failed.CompareAndSwap(false, err != nil)
			return err
		})
	}
	return group.Wait()
}

// Patch writes those blocks of a chunk that the file does not hold.
func (f *TargetFile) Patch(chunk []byte, offset int64) error {
	if f.getsChanges || offset >= f.OldSize && !f.isImage {
		return f.write(chunk, offset)
	}
	old := getChunk()
	defer chunks.Put(old)
	if offset >= f.OldSize {
		clear(old[:len(chunk)])
	} else if err := ReadAt(f.fd, old[:len(chunk)], offset); err != nil {
		return err
	}
	return EachDifference(chunk,
		func(at int, piece []byte) bool { return bytes.Equal(piece, old[at:at+len(piece)]) },
		func(at int, run []byte) error { return f.write(run, offset+int64(at)) })
}

func (f *TargetFile) write(data []byte, offset int64) error {
	length := int64(len(data))
	added := wholeBlocks(offset%diskBlock + length)
	if offset < f.OldSize {
		err := tree.EachExtent(f.target.ctx, f.fd, offset, offset+length, length, func(_, n int64) error {
			added -= wholeBlocks(n)
			return nil
		}, nil)
		if err != nil {
			return err
		}
	}
	if err := f.target.reserve(max(added, 0)); err != nil {
		return err
	}
	if err := writeAt(f.fd, data, offset); err != nil {
		return err
	}
	if offset+length == f.Size {
		f.hasFullSize.Store(true)
	}
	if offset >= f.OldSize {
		f.startWriteback(offset, length)
	}
	if !f.target.ReadBack {
		return nil
	}
	return f.Read(offset, length, func(found []byte) error {
		if !bytes.Equal(data, found) {
			return errors.New("it reads differently from what was written: check the destination's disk")
		}
		return nil
	})
}

// Read calls use with a range of the file, of at most ChunkBytes.
func (f *TargetFile) Read(offset, length int64, use func(data []byte) error) error {
	buffer := getChunk()
	defer chunks.Put(buffer)
	if err := ReadAt(f.fd, buffer[:length], offset); err != nil {
		return err
	}
	return use(buffer[:length])
}

// Zero makes a range read as zeros.
func (f *TargetFile) Zero(offset, length int64) error {
	if offset >= f.OldSize {
		return nil
	}
	if !f.isImage && !f.target.owners.NFS { // NFS before 4.2 cannot make a hole
		return f.shrink(func() error {
			return unix.Fallocate(f.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
		})
	}
	zeros := getChunk()
	defer chunks.Put(zeros)
	clear(zeros[:])
	return tree.EachExtent(f.target.ctx, f.fd, offset, min(offset+length, f.OldSize), ChunkBytes,
		func(at, n int64) error {
			return f.Patch(zeros[:n], at)
		}, nil)
}

// shrink makes a change, and gives back the blocks that it frees.
func (f *TargetFile) shrink(change func() error) error {
	var before, after unix.Stat_t
	if err := errors.Join(unix.Fstat(f.fd, &before), change(), unix.Fstat(f.fd, &after)); err != nil {
		return err
	}
	return f.target.reserve(min(dataBytes(&after)-dataBytes(&before), 0))
}
