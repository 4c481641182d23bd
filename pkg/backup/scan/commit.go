package scan

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io/fs"
	"time"
	"unicode/utf8"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/restic"
)

// A run of blocks that lie in holes is stored as blobs of zeros of at most this size.
const maxZeroBytes = 8 << 20

// Saved is what Commit has stored.
type Saved struct {
	Tree         restic.ID
	Files, Bytes int64
}

// Commit durably stores the source as the last pass has found it. The caller then saves a snapshot.
func (s *Scan) Commit() (Saved, error) {
	if s.last == nil || !s.last.result.Exact {
		return Saved{}, errors.New("the last pass was not exact")
	}
	c := &committer{pass: s.last, open: []*openDir{{}}, zeros: map[int64]restic.ID{}}
	var uploading context.Context
	c.uploads, uploading = errgroup.WithContext(s.ctx)
	c.uploads.SetLimit(restic.Workers)
	err := s.rewriteLedger(func(old *ledgerReader, next *ledgerWriter) error {
		for e := old.next(); e != nil; e = old.next() {
			if err := cmp.Or(uploading.Err(), c.readClone(e, next.records)); err != nil {
				return err
			}
			if err := cmp.Or(c.add(e), next.write(e)); err != nil {
				return err
			}
		}
		if len(c.open) != 1 || next.records != c.records {
			return errLedgerDamaged
		}
		return nil
	})
	if err = cmp.Or(c.uploads.Wait(), err); err == nil && c.records == 0 {
		err = errors.New("the volume's data is missing, or something is mounted over it")
	}
	if err == nil {
		c.saved.Tree, err = s.repository.SaveTree(s.ctx, &c.open[0].tree, &c.scratch)
	}
	if err != nil {
		return Saved{}, err
	}
	return c.saved, s.repository.Flush(s.ctx)
}

// committer turns a ledger into trees.
type committer struct {
	*pass
	saved   Saved
	open    []*openDir // the first is the snapshot's top
	uploads *errgroup.Group
	zeros   map[int64]restic.ID // by length
	scratch restic.Scratch
}

type openDir struct {
	node *restic.Node
	tree restic.TreeWriter
}

func (c *committer) readClone(e *entry, record int) error {
	held, cloned := c.held[record]
	if !cloned {
		return nil
	}
	delete(c.held, record)
	defer c.dropClone(held)
	return c.readBlocks(c.ctx, e, held.fd, true)
}

func (c *committer) add(e *entry) (err error) {
	node := nodeOf(e)
	switch {
	case e.isDir():
		c.open = append(c.open, &openDir{node: node})
		return nil
	case e.isEnd():
		dir := c.open[len(c.open)-1]
		c.open, node = c.open[:len(c.open)-1], dir.node
		id, err := c.repository.SaveTree(c.ctx, &dir.tree, &c.scratch)
		if node.Subtree = &id; err != nil {
			return err
		}
	case e.isFile():
		c.saved.Files, c.saved.Bytes = c.saved.Files+1, c.saved.Bytes+e.dataBytes()/int64(max(e.links, 1))
		if node.Content, err = c.content(e); err != nil {
			return err
		}
	}
	return c.open[len(c.open)-1].tree.Add(node)
}

// content lists a file's blobs, and uploads those that are in the spool.
func (c *committer) content(e *entry) ([]restic.ID, error) {
	ids, at := make([]restic.ID, 0, len(e.blocks)), int64(0)
	zerosUpTo := func(end int64) error {
		for ; at < end; at += min(end-at, maxZeroBytes) {
			id, err := c.zeroBlob(min(end-at, maxZeroBytes))
			if err != nil {
				return err
			}
			ids = append(ids, id)
		}
		return nil
	}
	for _, b := range e.blocks {
		if err := zerosUpTo(b.number * c.BlockBytes); err != nil {
			return nil, err
		}
		ids, at = append(ids, b.id), at+c.BlockBytes
		if !c.repository.Has(restic.DataBlob, b.id) {
			c.uploads.Go(func() error { return c.upload(b.id) })
		}
	}
	err := zerosUpTo(e.size)
	return ids, err
}

func (c *committer) upload(id restic.ID) error {
	t := <-c.tools
	defer func() { c.tools <- t }()
	data, err := c.spool.read(id, t)
	if err != nil {
		return err
	}
	c.Progress(int64(len(data)))
	return c.keep(id, data, t, true)
}

var zeros [maxZeroBytes]byte

func (c *committer) zeroBlob(length int64) (restic.ID, error) {
	if id, saved := c.zeros[length]; saved {
		return id, nil
	}
	id := sha256.Sum256(zeros[:length])
	c.zeros[length] = id
	return id, c.repository.Save(c.ctx, restic.DataBlob, id, zeros[:length], &c.scratch)
}

// Types gives restic's name and mode for each type of file.
var Types = map[uint32]struct {
	Name string
	Mode fs.FileMode
}{
	unix.S_IFREG: {restic.File, 0}, unix.S_IFDIR: {restic.Dir, fs.ModeDir},
	unix.S_IFLNK: {restic.Symlink, fs.ModeSymlink}, unix.S_IFBLK: {restic.BlockDevice, fs.ModeDevice},
	unix.S_IFCHR: {restic.CharDevice, fs.ModeDevice | fs.ModeCharDevice},
	unix.S_IFIFO: {restic.FIFO, fs.ModeNamedPipe}, unix.S_IFSOCK: {restic.Socket, fs.ModeSocket},
}

// ModeBits are the bits of a mode that Go, and so restic, numbers in its own way.
var ModeBits = [...]struct {
	Unix uint32
	Go   fs.FileMode
}{{unix.S_ISUID, fs.ModeSetuid}, {unix.S_ISGID, fs.ModeSetgid}, {unix.S_ISVTX, fs.ModeSticky}}

// JSON has only the years 0 to 9999.
const firstSecond, lastSecond = -62167219200, 253402300799

// nodeOf leaves out what differs in a copy of the volume, so that a moved or restored one has the same trees.
func nodeOf(e *entry) *restic.Node {
	kind := Types[e.mode&unix.S_IFMT]
	modified := time.Unix(min(max(e.mtime.Sec, firstSecond), lastSecond), e.mtime.Nsec).UTC()
	node := &restic.Node{
		Name: restic.Name(e.name), Type: kind.Name, Mode: kind.Mode | fs.FileMode(e.mode)&fs.ModePerm,
		Modified: modified, Accessed: modified, UID: e.uid, GID: e.gid, Device: e.rdev, Holes: e.holes,
		Target: e.symlink,
	}
	for _, bit := range ModeBits {
		if e.mode&bit.Unix != 0 {
			node.Mode |= bit.Go
		}
	}
	if e.isFile() {
		node.Size = e.size
	}
	if e.links > 1 && !e.isDir() {
		node.Inode, node.DeviceID, node.Links = e.inode, e.device, e.links
	}
	if !utf8.ValidString(e.symlink) {
		node.RawTarget = []byte(e.symlink)
	}
	for _, x := range e.xattrs {
		if utf8.ValidString(x.Name) {
			node.Xattrs = append(node.Xattrs, restic.Xattr{Name: x.Name, Value: []byte(x.Value)})
		} else {
			node.RawXattrs = append(node.RawXattrs, [2][]byte{[]byte(x.Name), []byte(x.Value)})
		}
	}
	return node
}
