// Package restore writes a snapshot that package scan has saved into an empty directory, or into a zeroed file.
// Every blob is checked before it is written, and no name in a repository leads outside the destination.
package restore

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/backup/scan"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/restic"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

// Run uses the Reserve and the Progress of options. The repository's index is loaded. It syncs nothing.
func Run(ctx context.Context, from *restic.Repository, top restic.ID, to tree.Place, options mirror.Options) error {
	group, ctx := errgroup.WithContext(ctx)
	r := &restorer{
		ctx: ctx, from: from, target: mirror.NewTarget(to, options), progress: options.Progress,
		batches: make(chan *batch), batch: &batch{}, links: map[linux.FileID]string{},
	}
	if err := r.target.Begin(ctx, mirror.Held); err != nil {
		return err
	}
	group.Go(r.writeBatches)
	group.Go(func() error {
		defer close(r.batches)
		if err := r.restoreTop(top, to.Name != ""); err != nil {
			return err
		}
		return r.send()
	})
	err := cmp.Or(group.Wait(), r.target.End())
	for _, f := range r.open {
		f.close()
	}
	return err
}

// restorer makes the entries in the order of the trees, while another goroutine fills the files of the last batch.
type restorer struct {
	ctx      context.Context
	from     *restic.Repository
	target   *mirror.Target
	progress func(int64)
	links    map[linux.FileID]string // to the path of the first name

	batches chan *batch
	batch   *batch
	open    []*file // those that may not be closed yet
}

func malformed(node *restic.Node) error {
	return fmt.Errorf("the backup is %w at %.200q", restic.ErrDamaged, node.Name)
}

func (r *restorer) restoreTop(top restic.ID, image bool) error {
	found := false
	err := r.from.EachNode(r.ctx, top, func(node *restic.Node) error {
		switch {
		case found:
		case !image && node.Name == scan.TreeName && node.Type == restic.Dir:
			found = true
			return r.restoreDir(node, "", 0)
		case image && node.Name == scan.ImageName && node.Type == restic.File:
			found = true
			to, err := r.target.OpenImage(node.Size)
			if err != nil {
				return err
			}
			return r.queue(&file{to: to, holes: node.Holes}, node)
		}
		return malformed(node)
	})
	if err == nil && !found {
		return malformed(&restic.Node{Name: "/"})
	}
	return err
}

// restoreDir fills the target's current directory.
func (r *restorer) restoreDir(node *restic.Node, at string, depth int) error {
	dir, err := r.target.OpenTargetDir()
	if err != nil {
		return err
	}
	var last restic.Name
	err = r.from.EachNode(r.ctx, *node.Subtree, func(child *restic.Node) error {
		name := string(child.Name)
		if child.Name <= last || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
			return malformed(child)
		}
		if last = child.Name; child.Type != restic.Dir {
			return r.restoreEntry(dir, child, at)
		}
		if depth >= scan.MaxDepth {
			return malformed(child)
		}
		if err := r.target.KeepDir(name, child.UID, child.GID); err != nil {
			return err
		}
		if err := r.target.Down(name); err != nil {
			return err
		}
		if err := r.restoreDir(child, path.Join(at, name), depth+1); err != nil {
			return err
		}
		return r.target.Up()
	})
	if err != nil {
		return cmp.Or(err, dir.Close(nil))
	}
	return dir.Close(attrsOf(node))
}

func (r *restorer) restoreEntry(dir *mirror.TargetDir, node *restic.Node, at string) error {
	name, attrs := string(node.Name), attrsOf(node)
	if node.Links > 1 {
		inode := linux.FileID{Device: node.DeviceID, Inode: node.Inode}
		if first, seen := r.links[inode]; seen {
			return dir.Link(name, first)
		}
		r.links[inode] = path.Join(at, name)
	}
	switch attrs.Mode & unix.S_IFMT {
	case 0:
		return malformed(node)
	case unix.S_IFREG:
		to, err := dir.Open(name, attrs)
		if err != nil {
			return err
		}
		return r.queue(&file{to: to, attrs: attrs, holes: node.Holes}, node)
	}
	return dir.Special(name, attrs)
}

func attrsOf(node *restic.Node) *mirror.Attrs {
	modified := unix.Timespec{Sec: node.Modified.Unix(), Nsec: int64(node.Modified.Nanosecond())}
	a := &mirror.Attrs{Symlink: cmp.Or(string(node.RawTarget), node.Target), InodeFields: mirror.InodeFields{
		Mode: uint32(node.Mode & fs.ModePerm), UID: node.UID, GID: node.GID, Rdev: node.Device, Size: node.Size,
		Atime: modified, Mtime: modified,
	}}
	for bits, kind := range scan.Types {
		if kind.Name == node.Type {
			a.Mode |= bits
		}
	}
	for _, bit := range scan.ModeBits {
		if node.Mode&bit.Go != 0 {
			a.Mode |= bit.Unix
		}
	}
	add := func(name string, value []byte) {
		if tree.IsPortable(name) {
			a.Xattrs = append(a.Xattrs, tree.Xattr{Name: name, Value: string(value)})
		}
	}
	for _, x := range node.Xattrs {
		add(x.Name, x.Value)
	}
	for _, x := range node.RawXattrs {
		add(string(x[0]), x[1])
	}
	return a
}
