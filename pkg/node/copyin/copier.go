package copyin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	workers = 8 // most sources are across a network
	// A copy leaves this part of a shared disk free, and looks at that each time it has written so much.
	freeShare, roomStep = 20, 32 << 20
	// A file server whose clock is a little ahead makes the app's last write look like a later one.
	lastPassTries, lastPassDelay = 3, time.Second
)

// Copier keeps some folders and devices equal to others.
type Copier struct {
	pairs       []*pair
	devices     []*devicePair
	read, total atomic.Int64
}

type pair struct {
	name     string
	from, to *linux.Dir
	copy     *mirror.Copy // nil before the first pass
	local    bool         // no other machine writes to the source
	keepFree bool
	undo     bool
	written  atomic.Int64
}

// Open pairs the folders or devices of these names in from and to.
func Open(from, to string, names []string) (*Copier, error) {
	c := &Copier{}
	for _, name := range names {
		fromPath, toPath := filepath.Join(from, name), filepath.Join(to, name)
		source, err := os.Stat(fromPath)
		if err != nil {
			return nil, err
		}
		if source.Mode().Type() == fs.ModeDevice {
			c.devices = append(c.devices, &devicePair{name: name, fromPath: fromPath, toPath: toPath})
			continue
		}
		p := &pair{name: name}
		if p.from, err = linux.OpenDir(fromPath, nil); err != nil {
			return nil, err
		}
		if p.to, err = linux.OpenDir(toPath, nil); err != nil {
			return nil, err
		}
		magic, err := p.from.FilesystemMagic()
		if err != nil {
			return nil, err
		}
		p.local = slices.Contains([]uint32{
			unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC,
		}, magic)
		c.pairs = append(c.pairs, p)
	}
	return c, nil
}

// Close lets go of the volumes.
func (c *Copier) Close() {
	for _, p := range c.pairs {
		p.from.Close()
		p.to.Close()
	}
	for _, d := range c.devices {
		d.close()
	}
}

func (c *Copier) report() nodeapi.CopyReport {
	return nodeapi.CopyReport{Read: c.read.Load(), Total: c.total.Load()}
}

// Pass brings every copy up to date. The first one refuses a source that does not fit.
func (c *Copier) Pass(ctx context.Context, order nodeapi.CopyOrder) error {
	c.read.Store(0)
	if err := c.check(ctx, order); err != nil || order.Pass == nodeapi.CheckPass {
		return err
	}
	for _, p := range c.pairs {
		var err error
		if order.Pass == nodeapi.LastPass {
			err = c.lastPass(ctx, p)
		} else if _, err = p.copy.Pass(ctx, mirror.Live); ignoreStale(err) == nil {
			err = p.to.SyncFilesystem() // or the last pass would have to, while the app is stopped
		}
		if err != nil {
			return p.explain(err)
		}
	}
	for _, d := range c.devices {
		if err := d.copy(ctx, &c.read); err != nil {
			return fmt.Errorf("claim %s: %w", d.name, err)
		}
	}
	return nil
}

// check looks at the volumes that no pass has seen.
func (c *Copier) check(ctx context.Context, order nodeapi.CopyOrder) error {
	for _, p := range c.pairs {
		if p.keepFree, p.undo = order.KeepFree, order.Undo; p.copy == nil {
			if err := p.checkApart(order.Paths[p.name]); err != nil {
				return p.explain(err)
			}
			size, err := p.checkFits(ctx)
			if err != nil {
				return p.explain(err)
			}
			c.total.Add(size)
			c.begin(p)
		}
	}
	for _, d := range c.devices {
		if d.to == nil {
			if err := d.open(ctx, order.Undo); err != nil {
				return fmt.Errorf("claim %s: %w", d.name, err)
			}
			c.total.Add(d.length())
		}
	}
	return nil
}

// ignoreStale passes over a file that another machine has just removed. The last pass does what that left undone.
func ignoreStale(err error) error {
	if errors.Is(err, unix.ESTALE) {
		return nil
	}
	return err
}

// begin starts with no knowledge of what the copy holds.
func (c *Copier) begin(p *pair) {
	options := mirror.Options{Reserve: p.reserve, Progress: func(bytes int64) { c.read.Add(bytes) }}
	target := mirror.NewTarget(tree.Place{Dir: p.to}, options)
	p.copy = mirror.NewCopyTo(tree.Place{Dir: p.from}, withoutServerACLs{target}, workers, options)
}

func (c *Copier) lastPass(ctx context.Context, p *pair) error {
	for range lastPassTries {
		if !p.local { // its times cannot be trusted
			c.begin(p)
		}
		result, err := p.copy.Pass(ctx, mirror.Idle)
		if err != nil {
			return err
		}
		if result.Exact {
			return p.to.SyncFilesystem()
		}
		time.Sleep(lastPassDelay)
	}
	return errors.New("something other than the claim's pods still writes to it: stop that, and try again")
}

// checkFits gives the size of the source.
func (p *pair) checkFits(ctx context.Context) (int64, error) {
	unlessStopped := func(int) error { return ctx.Err() }
	source, err := tree.Measure(p.from, ".", unlessStopped)
	if err != nil {
		return 0, err
	}
	copied, err := tree.Measure(p.to, ".", unlessStopped)
	if err != nil {
		return 0, err
	}
	room, err := p.room()
	if room += copied.Bytes; err == nil && source.Bytes > room {
		err = fmt.Errorf("it holds %s, and there is room for %s: %w",
			volume.FormatBytes(source.Bytes), volume.FormatBytes(max(room, 0)), unix.ENOSPC)
	}
	return source.Bytes, err
}

func (p *pair) room() (int64, error) {
	space, err := p.to.Space()
	if p.keepFree {
		return space.Available - space.Total/freeShare, err
	}
	return space.Free, err
}

// reserve catches what checkFits cannot: a source that is compressed or grows, and others who fill the disk.
func (p *pair) reserve(bytes int64, _ bool) error {
	if !p.keepFree || bytes <= 0 {
		return nil
	}
	if written := p.written.Add(bytes); written/roomStep == (written-bytes)/roomStep {
		return nil
	}
	room, err := p.room()
	if err == nil && room < bytes {
		return unix.ENOSPC
	}
	return err
}

func (p *pair) explain(err error) error {
	switch full := errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT); {
	case full && p.undo:
		return fmt.Errorf("claim %s does not fit its old volume (%w): enlarge that, or delete files", p.name, err)
	case full:
		return fmt.Errorf("claim %s does not fit (%w): make room, or choose another --size, --class or --node",
			p.name, err)
	case linux.IsRefused(err) && !strings.Contains(err.Error(), "no_root_squash"):
		return fmt.Errorf("claim %s: %w: on NFS, export with no_root_squash until the copy is done", p.name, err)
	}
	return fmt.Errorf("claim %s: %w", p.name, err)
}

// withoutServerACLs drops the ACLs of NFSv4. No local filesystem takes them.
type withoutServerACLs struct{ *mirror.Target }

var _ mirror.DirKeeper = withoutServerACLs{}

func (s withoutServerACLs) OpenDir() (mirror.SinkDir, error) {
	dir, err := s.Target.OpenDir()
	return dirWithoutServerACLs{dir}, err
}

type dirWithoutServerACLs struct{ mirror.SinkDir }

func (d dirWithoutServerACLs) File(name string, a *mirror.Attrs, from *mirror.Content) error {
	return d.SinkDir.File(name, dropServerACLs(a), from)
}

func (d dirWithoutServerACLs) Special(name string, a *mirror.Attrs) error {
	return d.SinkDir.Special(name, dropServerACLs(a))
}

func (d dirWithoutServerACLs) Close(a *mirror.Attrs) error { return d.SinkDir.Close(dropServerACLs(a)) }

func dropServerACLs(a *mirror.Attrs) *mirror.Attrs {
	if a != nil {
		a.Xattrs = slices.DeleteFunc(a.Xattrs, func(x tree.Xattr) bool {
			return strings.HasPrefix(x.Name, "system.nfs4_")
		})
	}
	return a
}
