package storage

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// Marker is the file that says of a folder on a local filesystem that it is meant for backups.
	Marker = ".localpath-backups"

	tempDir = "tmp"
	// No namespace, claim or file of restic's begins so, and a namespace or a claim may be called tmp.
	tempPrefix  = ".put-"
	leftoverAge = time.Hour
)

// networkFilesystems are NFS, SMB in three kinds, Ceph, FUSE with virtiofs, 9p, AFS in two kinds, Lustre, GPFS,
// BeeGFS, GFS2 and OCFS2.
var networkFilesystems = []uint32{
	unix.NFS_SUPER_MAGIC, unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC,
	unix.FUSE_SUPER_MAGIC, unix.V9FS_MAGIC, unix.AFS_SUPER_MAGIC, unix.AFS_FS_MAGIC, 0x0bd00bd0, 0x47504653,
	0x19830326, 0x01161970, unix.OCFS2_SUPER_MAGIC,
}

type folder struct {
	root       *os.Root
	label, dir string
	swept      sync.Once
	durable    sync.Map // the directories whose own entries have been synced
}

// NewFolder keeps files in a directory, which label names in messages.
func NewFolder(root *os.Root, label string) Storage { return &folder{root: root, label: label} }

func openFolder(ctx context.Context, hostRoot, name string, mayMake bool) (Storage, error) {
	// A call to an NFS server that is away cannot be interrupted, only left behind.
	var root *os.Root
	done := make(chan error, 1)
	go func() {
		var err error
		root, err = openMounted(hostRoot, name, mayMake)
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return NewFolder(root, name), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(defaultPatience.probe):
		return nil, fmt.Errorf("the backup folder %s does not answer: check the server that it is mounted from", name)
	}
}

// openMounted refuses what may be the bare directory under a mount that is absent: it would take backups that nobody
// finds again, and would say of every claim that it has none.
func openMounted(hostRoot, name string, mayMake bool) (*os.Root, error) {
	host, err := linux.OpenDir(hostRoot, nil)
	if err != nil {
		return nil, err
	}
	defer host.Close()
	dir, err := host.Resolve(name)
	if errors.Is(err, fs.ErrNotExist) && mayMake {
		if err = makeOnNetwork(host, name); err == nil {
			dir, err = host.Resolve(name)
		}
	}
	marker := path.Join(name, Marker)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the backup folder %s does not exist on this node: mount it, "+
			"or if it is not meant to be a mount, make it and run: touch %s", name, marker)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the backup folder: %w: check its mount, and %s", err, keyRepository)
	}
	defer dir.Close()
	if !onNetwork(dir) && !isMountPoint(dir) {
		marked, err := dir.Has(Marker)
		if err != nil {
			return nil, err
		}
		if !marked {
			return nil, fmt.Errorf("nothing is mounted at the backup folder %s on this node: mount it, "+
				"or if it is not meant to be a mount, run: touch %s", name, marker)
		}
	}
	return os.OpenRoot(linux.ProcPath(dir.Fd()))
}

func makeOnNetwork(host *linux.Dir, name string) error {
	parent, err := host.Resolve(path.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()
	if !onNetwork(parent) {
		return fs.ErrNotExist
	}
	if err := parent.Mkdir(path.Base(name), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return ignoreUnsupported(unix.Fsync(parent.Fd()))
}

func onNetwork(dir *linux.Dir) bool {
	magic, err := dir.FilesystemMagic()
	return err == nil && slices.Contains(networkFilesystems, magic)
}

func isMountPoint(dir *linux.Dir) bool {
	var stat unix.Statx_t
	magic, err := dir.FilesystemMagic()
	return err == nil && magic != unix.AUTOFS_SUPER_MAGIC && // which only stands in for a mount
		unix.Statx(dir.Fd(), "", unix.AT_EMPTY_PATH, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

func (f *folder) String() string { return path.Join(f.label, f.dir) }

func (f *folder) Sub(dir string) Storage {
	return &folder{root: f.root, label: f.label, dir: subDir(f.dir, dir)}
}

// on runs one operation with the name's path in the root, and words its error.
func (f *folder) on(ctx context.Context, verb, name string, operation func(full string) error) error {
	full, err := below(f.dir, name)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	if err = operation(cmp.Or(full, ".")); err == nil {
		return nil
	}
	if inner, ok := errors.AsType[*fs.PathError](err); ok {
		err = inner.Err // its path is one in /proc
	}
	return fmt.Errorf("cannot %s %s: %w", verb, path.Join(f.label, full), err)
}

// open opens for reading, and tells a missing file from a folder that has been removed as a whole.
func (f *folder) open(full string) (*os.File, error) {
	file, err := f.root.OpenFile(full, os.O_RDONLY|unix.O_NONBLOCK, 0) // a FIFO must not hang the caller
	if !errors.Is(err, fs.ErrNotExist) {
		return file, err
	}
	if top, topErr := f.root.Open("."); topErr == nil {
		_, topErr = top.Readdirnames(1) // fails in a directory that is removed
		if _ = top.Close(); topErr == nil || errors.Is(topErr, io.EOF) {
			return nil, err
		}
	}
	return nil, fmt.Errorf("the backup folder %s has gone: mount it again", f.label)
}

func (f *folder) Put(ctx context.Context, name string, data []byte) error {
	return notMissing(f.on(ctx, "write", name, func(full string) error {
		f.swept.Do(f.sweep)
		err := f.put(name, full, data)
		if errors.Is(err, fs.ErrNotExist) { // someone has removed a directory that was empty
			f.durable.Clear()
			err = f.put(name, full, data)
		}
		return err
	}))
}

func (f *folder) put(name, full string, data []byte) error {
	dirs := []string{tempDir, path.Dir(name)}
	if name == "config" {
		dirs = append(dirs, "data", "index", "keys", "locks", "snapshots")
	}
	for _, dir := range dirs {
		if err := f.makeDir(path.Join(f.dir, dir)); err != nil {
			return err
		}
	}
	temp := path.Join(f.dir, tempDir, tempPrefix+rand.Text())
	file, err := f.root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.Write(data); err == nil {
		err = file.Sync()
	}
	if err = cmp.Or(err, file.Close()); err == nil {
		err = f.root.Rename(temp, full)
	}
	if err != nil {
		_ = f.root.Remove(temp)
		return err
	}
	return f.syncDir(path.Dir(full))
}

// makeDir also syncs the entry of a directory that exists: whoever made it may not have got that far.
func (f *folder) makeDir(dir string) error {
	if _, done := f.durable.Load(dir); done || dir == "." {
		return nil
	}
	if err := f.makeDir(path.Dir(dir)); err != nil {
		return err
	}
	if err := f.root.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := f.syncDir(path.Dir(dir)); err != nil {
		return err
	}
	f.durable.Store(dir, true)
	return nil
}

func (f *folder) syncDir(name string) error {
	dir, err := f.root.Open(name)
	if err != nil {
		return err
	}
	return cmp.Or(ignoreUnsupported(dir.Sync()), dir.Close())
}

// ignoreUnsupported is for the sync of a directory, which SMB and some FUSE filesystems neither have nor need.
func ignoreUnsupported(err error) error {
	if errors.Is(err, unix.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// sweep removes what writers that died have left. What it cannot remove only takes room.
func (f *folder) sweep() {
	dir := path.Join(f.dir, tempDir)
	entries, _ := f.entries(dir)
	for _, entry := range entries {
		if isTemp(entry) && time.Since(entry.ModTime()) > leftoverAge {
			_ = f.root.Remove(path.Join(dir, entry.Name()))
		}
	}
}

func isTemp(entry fs.FileInfo) bool { return strings.HasPrefix(entry.Name(), tempPrefix) }

// entries lists a directory by name. A missing one is empty.
func (f *folder) entries(full string) ([]fs.FileInfo, error) {
	dir, err := f.open(full)
	if err != nil {
		return nil, linux.IgnoreMissing(err)
	}
	defer func() { _ = dir.Close() }()
	entries, err := dir.Readdir(-1)
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return cmp.Compare(a.Name(), b.Name()) })
	return entries, notMissing(err)
}

func (f *folder) Get(ctx context.Context, name string, limit int64) (data []byte, err error) {
	err = f.on(ctx, "read", name, func(full string) error {
		file, err := f.open(full)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		info, err := file.Stat()
		if err != nil {
			return notMissing(err)
		}
		if info.Size() > limit {
			return tooLarge(limit)
		}
		data = make([]byte, info.Size())
		return readFull(file, data, 0)
	})
	if err != nil {
		return nil, err
	}
	return data, nil
}

func (f *folder) ReadAt(ctx context.Context, name string, into []byte, offset int64) error {
	return f.on(ctx, "read", name, func(full string) error {
		file, err := f.open(full)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return readFull(file, into, offset)
	})
}

func readFull(file *os.File, into []byte, offset int64) error {
	_, err := file.ReadAt(into, offset)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (f *folder) list(ctx context.Context, dir string) (entries []fs.FileInfo, err error) {
	err = f.on(ctx, "list", dir, func(full string) (err error) {
		entries, err = f.entries(full)
		return err
	})
	return entries, err
}

func (f *folder) List(ctx context.Context, dir string, each func(name string, size int64) error) error {
	entries, err := f.list(ctx, dir)
	for i := 0; err == nil && i < len(entries); i++ {
		switch entry, name := entries[i], path.Join(dir, entries[i].Name()); {
		case entry.IsDir():
			err = f.List(ctx, name, each)
		case entry.Mode().IsRegular() && !isTemp(entry) && entry.Name() != Marker:
			err = each(name, entry.Size())
		}
	}
	return err
}

func (f *folder) Dirs(ctx context.Context, dir string) ([]string, error) {
	entries, err := f.list(ctx, dir)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		if entry.Name() == tempDir { // ours, unless it has more than temporary files
			inside, err := f.list(ctx, path.Join(dir, tempDir))
			if err != nil {
				return nil, err
			}
			if len(slices.DeleteFunc(inside, isTemp)) == 0 {
				continue
			}
		}
		names = append(names, entry.Name())
	}
	return names, nil
}

func (f *folder) Remove(ctx context.Context, name string) error {
	return f.on(ctx, "remove", name, func(full string) error {
		if err := linux.IgnoreMissing(f.root.Remove(full)); err != nil {
			return err
		}
		return linux.IgnoreMissing(f.syncDir(path.Dir(full)))
	})
}
