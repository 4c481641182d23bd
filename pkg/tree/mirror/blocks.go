package mirror

import (
	"bytes"
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
)

const sumBytes = 12

// block is file data within one multiple of the Recipe's size. Its sum is a GMAC, which is several times faster than
// SHA-256. No pod sees the key or a sum, so none can make two blocks that have the same.
type block struct {
	Offset int64
	Length int32
	Sum    [sumBytes]byte
}

// fileBlocks is what a file of the destination holds: these blocks, in order, and zeros.
type fileBlocks struct {
	linked uint64 // the source's inode, if the file may have other names in the destination
	blocks []block
}

type summer struct {
	gmac       cipher.AEAD
	blockBytes int64
	// Zeros count as holes in an image, since what is only allocated passes for data once it has been read ahead.
	image bool
}

var zeroChunk [ChunkBytes]byte

func newSummer(r Recipe, of tree.Place) *summer {
	aesBlock, _ := aes.NewCipher(r.Key[:]) // these lengths are valid
	gmac, _ := cipher.NewGCMWithTagSize(aesBlock, sumBytes)
	return &summer{gmac, r.BlockBytes, of.Name != ""}
}

// eachBlock reads a file's data. The blocks are cut alike wherever an extent begins.
func (s *summer) eachBlock(c *Content, use func(block, []byte) error, hole tree.ExtentFunc) error {
	buffer := getChunk()
	defer chunks.Put(buffer)
	var nonce [12]byte
	sum := make([]byte, 0, sumBytes)
	each := func(data []byte, at int64) error {
		if s.image && bytes.Equal(data, zeroChunk[:len(data)]) {
			return hole(at, int64(len(data)))
		}
		return use(block{at, int32(len(data)), [sumBytes]byte(s.gmac.Seal(sum, nonce[:], nil, data))}, data)
	}
	// A read that fits the processor's cache is summed faster.
	step := max(s.blockBytes, 256<<10)
	return tree.EachExtent(c.ctx, c.fd, 0, c.Size, c.Size, func(at, length int64) error {
		for end := at + length; at < end; {
			chunk := buffer[:min(end-at, step-at%step)]
			if err := cmp.Or(c.ctx.Err(), ReadAt(c.fd, chunk, at)); err != nil {
				return err
			}
			c.progress(int64(len(chunk)))
			for len(chunk) > 0 {
				data := chunk[:min(int64(len(chunk)), s.blockBytes-at%s.blockBytes)]
				if err := each(data, at); err != nil {
					return err
				}
				chunk, at = chunk[len(data):], at+int64(len(data))
			}
		}
		return nil
	}, hole)
}

// delta is what a pass of Contents knows of a file in the destination.
type delta struct {
	summer *summer
	base   *fileBlocks // nil if the name may hold anything
	next   *fileBlocks // EachChange fills it; nil for a file that is too small to remember
}

func (l *ledger) deltaOf(key pathKey, s *unix.Stat_t) delta {
	d := delta{summer: l.summer}
	// A patch would also reach the file's other names, which may stand for another file now.
	if base := l.oldFiles[key]; base != nil && (base.linked == 0 || base.linked == s.Ino) {
		d.base = base
	}
	if s.Size > SmallFile {
		if d.next = (&fileBlocks{}); hasLinks(s) {
			d.next.linked = s.Ino
		}
		l.setBlocks(key, d.next)
	}
	return d
}

// postpones leaves a file as the destination has it, if the pass could not be exact anyway.
func (p *pass) postpones(key pathKey, s *unix.Stat_t) bool {
	base, from := p.ledger.oldFiles[key], p.options.PostponeFrom
	if p.mode != Live || base == nil || from == 0 || s.Size < from || p.detector.IsUnchanged(s) {
		return false
	}
	p.checkUnchanged(s, s)
	p.ledger.setBlocks(key, base)
	return true
}

// HasBase reports whether EachChange builds on the file that has this name in the destination.
func (c *Content) HasBase() bool { return c.base != nil }

// EachChange gives the data and the holes that the destination lacks, in a pass of Contents. The sink must call it once
// before the next pass.
func (c *Content) EachChange(write func(data []byte, offset int64) error, zero tree.ExtentFunc) error {
	var old []block
	if c.base != nil {
		old = c.base.blocks
	}
	skipTo := func(offset int64) {
		for len(old) > 0 && old[0].Offset+int64(old[0].Length) <= offset {
			old = old[1:]
		}
	}
	now := make([]block, 0, len(old))
	buffer := getChunk()
	defer chunks.Put(buffer)
	changed := run{data: buffer[:0:max(c.summer.blockBytes, 128<<10)], write: write}
	err := c.summer.eachBlock(c, func(b block, data []byte) error {
		now = append(now, b)
		if skipTo(b.Offset); len(old) > 0 && old[0] == b {
			return nil
		}
		return changed.add(data, b.Offset)
	}, func(offset, length int64) error {
		if skipTo(offset); c.base != nil && (len(old) == 0 || old[0].Offset >= offset+length) {
			return nil
		}
		return zero(offset, length)
	})
	if c.next != nil {
		c.next.blocks = slices.Clip(now)
	}
	if err != nil {
		return err
	}
	return changed.flush()
}

// run joins blocks that follow each other into one write.
type run struct {
	data   []byte
	offset int64
	write  func(data []byte, offset int64) error
}

func (r *run) add(data []byte, offset int64) error {
	if offset != r.offset+int64(len(r.data)) || len(r.data)+len(data) > cap(r.data) {
		if err := r.flush(); err != nil {
			return err
		}
		r.offset = offset
	}
	r.data = append(r.data, data...)
	return nil
}

func (r *run) flush() error {
	data := r.data
	if r.data = r.data[:0]; len(data) == 0 {
		return nil
	}
	return r.write(data, r.offset)
}

// Reflink keeps the file as it is now in a nameless file of a directory, until release. It gives nil if it cannot.
func (c *Content) Reflink(ctx context.Context, in *linux.Dir) (kept *Content, release func()) {
	fd, err := unix.Openat(in.Fd(), ".", unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, nil
	}
	if release = func() { _ = unix.Close(fd) }; unix.IoctlFileClone(fd, c.fd) != nil {
		release()
		return nil, nil
	}
	kept = new(*c)
	kept.ctx, kept.fd = ctx, fd
	return kept, release
}
