package copyin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const chunkBytes = 1 << 20

// devicePair is a raw block claim's two volumes. They are open from the first check on.
type devicePair struct {
	name, fromPath, toPath string
	from, to               *device
}

type device struct {
	*os.File
	size int64
}

// openDevice goes past the page cache, which may be older than another machine's writes.
func openDevice(path string, access int) (*device, error) {
	file, err := os.OpenFile(path, access|unix.O_DIRECT|unix.O_EXCL, 0)
	if errors.Is(err, unix.EBUSY) {
		return nil, errors.New("the node has its device mounted, or multipath, LVM or RAID holds it: " +
			"unmount it, or exclude it in that tool's configuration")
	}
	if err != nil {
		return nil, err
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &device{file, size}, nil
}

// open leaves both devices open, or neither.
func (p *devicePair) open(ctx context.Context, undo bool) (err error) {
	if p.from, err = openDevice(p.fromPath, os.O_RDONLY); err == nil {
		p.to, err = openDevice(p.toPath, os.O_RDWR)
	}
	if err == nil {
		err = p.checkFits(ctx, undo)
	}
	if err != nil {
		p.close()
	}
	return err
}

func (p *devicePair) close() {
	for _, d := range []*device{p.from, p.to} {
		if d != nil {
			_ = d.Close() // copy has synced
		}
	}
	p.from, p.to = nil, nil
}

// checkFits lets an undo leave out zeros at the end, since a new volume's size is rounded up.
func (p *devicePair) checkFits(ctx context.Context, undo bool) error {
	if p.from.size <= p.to.size {
		return nil
	}
	if !undo {
		return fmt.Errorf("its device has %s, which is more than its PV says: use --size %dMi",
			volume.FormatBytes(p.from.size), (p.from.size+1<<20-1)>>20)
	}
	return eachChunk(ctx, p.to.size, p.from.size, func(offset int64, data, zeros []byte) error {
		if _, err := p.from.ReadAt(data, offset); err != nil || bytes.Equal(data, zeros) {
			return err
		}
		return fmt.Errorf("it has data past the %s of its old device: enlarge that, or use --discard-writes",
			volume.FormatBytes(p.to.size))
	})
}

func (p *devicePair) length() int64 { return min(p.from.size, p.to.size) }

func (p *devicePair) copy(ctx context.Context, read *atomic.Int64) error {
	err := eachChunk(ctx, 0, p.length(), func(offset int64, want, have []byte) error {
		if _, err := p.from.ReadAt(want, offset); err != nil {
			return err
		}
		if _, err := p.to.ReadAt(have, offset); err != nil {
			return err
		}
		read.Add(int64(len(want)))
		return writeDifferences(p.to, offset, want, have)
	})
	if err != nil {
		return err
	}
	return p.to.Sync()
}

// writeDifferences leaves equal blocks alone, so a thin volume stays thin.
func writeDifferences(to io.WriterAt, offset int64, want, have []byte) error {
	same := func(at int, block []byte) bool { return bytes.Equal(block, have[at:][:len(block)]) }
	return mirror.EachDifference(want, same, func(at int, run []byte) error {
		_, err := to.WriteAt(run, offset+int64(at))
		return err
	})
}

// eachChunk calls do in parallel, with two buffers of the chunk's length that suit direct I/O. They start as zeros.
func eachChunk(ctx context.Context, start, end int64, do func(offset int64, a, b []byte) error) error {
	buffers, err := unix.Mmap(-1, 0, workers*2*chunkBytes, unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for worker := range workers {
		own := buffers[worker*2*chunkBytes:]
		group.Go(func() error {
			for ctx.Err() == nil {
				offset := start + taken.Add(chunkBytes) - chunkBytes
				if offset >= end {
					return nil
				}
				length := min(chunkBytes, end-offset)
				if err := do(offset, own[:length], own[chunkBytes:][:length]); err != nil {
					return err
				}
			}
			return ctx.Err()
		})
	}
	return errors.Join(group.Wait(), unix.Munmap(buffers))
}
