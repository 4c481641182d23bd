package scan

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

const (
	// One goroutine reads this much of a file, so that its blobs lie together in a pack.
	segmentBytes = 4 << 20
	// Any further holes of a file count as data.
	maxHoles = 1 << 18
)

// A fingerprint tells whether a block is what it was, several times faster than SHA-256 does. It is a GMAC whose key
// and values never leave the ledger, so nobody can make two blocks that have the same.
type fingerprint [16]byte

// tools are what one goroutine needs to read blocks.
type tools struct {
	gmac    cipher.AEAD
	nonce   []byte
	buffer  []byte
	scratch restic.Scratch
}

func newTools(key [16]byte) *tools {
	block, _ := aes.NewCipher(key[:]) // it has a valid length
	gmac, _ := cipher.NewGCM(block)
	return &tools{gmac: gmac, nonce: make([]byte, gmac.NonceSize())}
}

func (t *tools) sized(length int64) []byte {
	t.buffer = slices.Grow(t.buffer[:0], int(length))
	return t.buffer[:length]
}

func (s *Scan) has(id restic.ID) bool {
	return s.repository.Has(restic.DataBlob, id) || s.spool.has(id)
}

// readFile gives an entry its holes and its blocks, unless it holds a reflink from which Commit is to read them.
// The entry then has its old blocks, to compare with.
func (p *pass) readFile(ctx context.Context, e, old *entry, fd int) (cloned bool, _ error) {
	if p.how.Mode != mirror.Live {
		p.note(func() { p.read = append(p.read, linux.FileID{Device: e.device, Inode: e.inode}) })
	}
	if old != nil {
		e.blocks = old.blocks
	}
	if !p.how.Direct && p.tryClone(e, fd) {
		return true, nil
	}
	return false, p.readBlocks(ctx, e, fd, p.how.Direct)
}

// readBlocks replaces an entry's blocks with those that the file has now.
func (p *pass) readBlocks(ctx context.Context, e *entry, fd int, direct bool) error {
	old := e.blocks
	if err := e.layOut(ctx, fd, p.BlockBytes); err != nil {
		return err
	}
	read := func(ctx context.Context, blocks []block) error {
		t := <-p.tools
		defer func() { p.tools <- t }()
		return p.readSegment(ctx, t, segment{fd, e.size, blocks, old, direct})
	}
	perSegment := int(segmentBytes / p.BlockBytes)
	if len(e.blocks) <= perSegment {
		return read(ctx, e.blocks)
	}
	group, reading := errgroup.WithContext(ctx)
	group.SetLimit(restic.Workers)
	for blocks := range slices.Chunk(e.blocks, perSegment) {
		if reading.Err() == nil {
			group.Go(func() error { return read(reading, blocks) })
		}
	}
	return cmp.Or(group.Wait(), ctx.Err())
}

// layOut finds a file's holes, and numbers the blocks that have data.
func (e *entry) layOut(ctx context.Context, fd int, blockBytes int64) error {
	e.holes, e.blocks = nil, make([]block, 0, len(e.blocks))
	data := tree.ExtentFunc(func(offset, length int64) error {
		for number := offset / blockBytes; number*blockBytes < offset+length; number++ {
			if last := len(e.blocks) - 1; last < 0 || e.blocks[last].number < number {
				e.blocks = append(e.blocks, block{number: number})
			}
		}
		return nil
	})
	return tree.EachExtent(ctx, fd, 0, e.size, e.size, data, func(offset, length int64) error {
		if len(e.holes) >= maxHoles && length < blockBytes {
			return data(offset, length)
		}
		e.holes = append(e.holes, [2]int64{offset, offset + length})
		return nil
	})
}

// segment is some blocks of a file.
type segment struct {
	fd          int
	size        int64
	blocks, old []block
	direct      bool
}

func (p *pass) readSegment(ctx context.Context, t *tools, s segment) error {
	var read, added int64
	for i := range s.blocks {
		b := &s.blocks[i]
		offset := b.number * p.BlockBytes
		data := t.sized(min(p.BlockBytes, s.size-offset))
		if err := cmp.Or(ctx.Err(), mirror.ReadAt(s.fd, data, offset)); err != nil {
			return err
		}
		read += int64(len(data))
		t.gmac.Seal(b.fingerprint[:0], t.nonce, nil, data)
		at, found := slices.BinarySearchFunc(s.old, b.number, func(old block, number int64) int {
			return cmp.Compare(old.number, number)
		})
		if found && s.old[at].fingerprint == b.fingerprint {
			b.id = s.old[at].id
		} else {
			b.id = sha256.Sum256(data)
		}
		if p.has(b.id) {
			continue
		}
		added += int64(len(data))
		if err := p.keep(b.id, data, t, s.direct); err != nil {
			return err
		}
	}
	p.Progress(read)
	p.note(func() { p.result.New += added })
	return nil
}

func (p *pass) keep(id restic.ID, data []byte, t *tools, direct bool) error {
	if direct {
		return p.repository.Save(p.ctx, restic.DataBlob, id, data, &t.scratch)
	}
	return p.spool.add(id, data)
}

const (
	// A smaller file is read about as quickly as it is reflinked.
	minCloneBytes = 8 << 20
	maxClones     = 4096
)

// clone is a reflink of a file, which has no name.
type clone struct {
	fd    int
	bytes int64
}

// tryClone keeps a large file's content as it is now, without reading it.
func (p *pass) tryClone(e *entry, fd int) bool {
	p.mu.Lock()
	wanted := p.canClone && e.size >= minCloneBytes && len(p.clones)+len(p.held) < maxClones
	p.mu.Unlock()
	if !wanted || p.Reserve(e.size, true) != nil {
		return false
	}
	to, err := unix.Openat(p.Work.Fd(), ".", unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	c := clone{to, e.size}
	if err != nil || unix.IoctlFileClone(to, fd) != nil {
		p.dropClone(c)
		return false
	}
	p.note(func() { p.clones[e] = c })
	return true
}

func (p *pass) dropClone(c clone) {
	_, _ = unix.Close(c.fd), p.Reserve(-c.bytes, true)
}

func (p *pass) dropClones() {
	if p == nil {
		return
	}
	for _, c := range p.clones {
		p.dropClone(c)
	}
	for _, c := range p.held {
		p.dropClone(c)
	}
	p.clones, p.held = nil, nil
}
