package image

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backend"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const unshareStep = 4 << 20

func (Backend) Written(data backend.Data) (bytes int64, err error) {
	file, err := data.Parent.Open(data.Name, os.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	err = eachWritten(file, func(start, end int64) error { bytes += end - start; return nil })
	return bytes, err
}

// Share gives one instant because the kernel keeps writes out of a file while it is reflinked.
func (Backend) Share(from, to backend.Data) error {
	source, err := from.Parent.Open(from.Name, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer source.Close()
	return to.Parent.Change("clone", to.Name, func() error {
		file, err := to.Parent.Open(to.Name, os.O_WRONLY)
		if err != nil {
			return err
		}
		defer file.Close()
		linux.OverwriteInPlace(file) // btrfs shares only between files that agree on this
		// btrfs reports never-written ranges as data unless the file has been preallocated once.
		if err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 1); err != nil {
			return err
		}
		return linux.Clone(file, source)
	})
}

// Settle replays the journal, which a read-only mount could not do.
func (Backend) Settle(data backend.Data) error {
	if !data.Volume.Block {
		writable := *data.Volume
		writable.Snapshot = false
		if err := withRoot(backend.Data{Parent: data.Parent, Name: data.Name, Volume: &writable},
			(*linux.Dir).SyncFilesystem); err != nil {
			return err
		}
	}
	file, err := lock(data) // free once the filesystem is unmounted
	if err != nil {
		return err
	}
	defer linux.Unlock(file)
	return data.Parent.Change("sync", data.Name, file.Sync)
}

// Unshare writes the file's bytes over themselves. Until then a write to the source needs a new block, which a full
// disk would refuse although the source was allocated in advance.
func (Backend) Unshare(data backend.Data, proceed func() error) error {
	file, err := data.Parent.Open(data.Name, os.O_RDWR)
	if err != nil {
		return err
	}
	defer file.Close()
	buffer, reached := make([]byte, unshareStep), int64(0)
	// btrfs shares allocated ranges that were never written, too.
	dropUpTo := func(end int64) error {
		if end <= reached {
			return nil
		}
		return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, reached, end-reached)
	}
	err = eachWritten(file, func(start, end int64) error {
		err := dropUpTo(start)
		for reached = start; reached < end && err == nil; reached = min(reached+unshareStep, end) {
			if err = proceed(); err == nil {
				err = rewrite(file, buffer[:min(unshareStep, end-reached)], reached)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	length, err := file.Seek(0, io.SeekEnd)
	return errors.Join(err, dropUpTo(length), file.Sync())
}

// rewrite waits for the disk, so that it neither floods the page cache nor runs far ahead of a cancellation.
func rewrite(file *os.File, buffer []byte, offset int64) error {
	if _, err := file.ReadAt(buffer, offset); err != nil {
		return err
	}
	if _, err := file.WriteAt(buffer, offset); err != nil {
		return err
	}
	fd, length := int(file.Fd()), int64(len(buffer))
	return errors.Join(unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT),
		unix.Fadvise(fd, offset, length, unix.FADV_DONTNEED))
}

func eachWritten(file *os.File, visit func(start, end int64) error) error {
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = visit(start, end)
		}
		if err != nil {
			return err
		}
	}
}
