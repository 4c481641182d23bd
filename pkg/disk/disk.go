// Package disk is one folder that holds volumes: its identity, its records and its trash.
// It knows where data lies, and nothing of what is in it.
package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	metaDir    = volume.MetaDir
	volumesDir = "volumes"
	tmpDir     = "tmp"
	trashDir   = "trash"
)

// Disk is an open disk, locked against other drivers. Calls for different volumes may run in parallel.
type Disk struct {
	id   volume.DiskID
	path string
	host *linux.Dir

	root, meta, volumes, tmp, trash *linux.Dir

	parents sync.RWMutex // keeps an empty parent from going just as a volume moves into it

	lock         *os.File
	traveled     bool
	acceptedFrom string
	identity     linux.Stat // of the identity file, when the disk was opened
}

// Options say which disk is expected at a path, and who opens it.
type Options struct {
	// Want is the identity that the path had before. If it is empty, the path becomes a disk unless it is one.
	Want volume.DiskID
	// Accept takes whatever is at the path in place of Want, and mends a lost identity file.
	Accept bool
	Node   string
	// NodeRunning, if set, says whether the disk's last user still counts as holding it.
	NodeRunning func(name string) bool
	// LockTimeout is how long to wait for another driver to let go of the disk.
	LockTimeout time.Duration
}

// Open opens the disk at an absolute path of the host. It writes nothing under a path that has lost its identity.
func Open(host *linux.Dir, hostPath string, options Options) (*Disk, error) {
	d := &Disk{path: hostPath, host: host}
	if err := d.open(options); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Disk) open(options Options) (err error) {
	anyIdentity := options.Want == "" || options.Accept
	if anyIdentity {
		if d.root, err = ensurePath(d.host, d.path, 0o700); err == nil {
			d.meta, err = d.root.EnsureSub(metaDir, 0o700)
		}
	} else {
		err = d.openAs(options.Want)
	}
	if err != nil {
		return err
	}
	if err := d.takeLock(options); err != nil {
		return err
	}
	if anyIdentity {
		if err := d.establishIdentity(options.Accept); err != nil {
			return err
		}
	}
	if d.identity, err = d.meta.Stat(identityFile); err != nil {
		return err
	}
	return d.openFolders()
}

func (d *Disk) openFolders() (err error) {
	if d.volumes, err = d.meta.EnsureSub(volumesDir, 0o700); err != nil {
		return err
	}
	if d.tmp, err = d.meta.EnsureSub(tmpDir, 0o700); err != nil {
		return err
	}
	if d.trash, err = d.meta.EnsureSub(trashDir, 0o700); err != nil {
		return err
	}
	for _, name := range []string{volume.ImagesDir, volume.SnapshotsDir} {
		folder, err := d.meta.EnsureSub(name, 0o700)
		if err != nil {
			return err
		}
		folder.Close()
	}
	for _, busy := range []*linux.Dir{d.root, d.volumes, d.trash} { // each create or delete syncs these
		busy.ShareSyncs()
	}
	// A driver that was killed may have left changes that can be seen but are not yet durable.
	return errors.Join(d.root.Sync(), d.meta.Sync(), d.volumes.Sync(), d.trash.Sync())
}

// ensurePath opens a directory of the host, making it and its parents where they are missing.
// A link that leads nowhere is left alone: its target is likely a disk that is not mounted.
func ensurePath(host *linux.Dir, hostPath string, mode uint32) (*linux.Dir, error) {
	dir, err := host.Resolve(hostPath)
	if !errors.Is(err, fs.ErrNotExist) {
		return dir, err
	}
	parent, err := ensurePath(host, path.Dir(hostPath), 0o755)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	if dangling, _ := parent.Has(path.Base(hostPath)); dangling {
		return nil, fmt.Errorf("%s is a link to nothing: mount or make its target", hostPath)
	}
	return parent.EnsureSub(path.Base(hostPath), mode)
}

// Close unlocks the disk. No call may be running.
func (d *Disk) Close() {
	for _, dir := range []*linux.Dir{d.root, d.meta, d.volumes, d.tmp, d.trash} {
		if dir != nil {
			dir.Close()
		}
	}
	linux.Unlock(d.lock)
}

// ID is the disk's identity.
func (d *Disk) ID() volume.DiskID { return d.id }

// Path is where the host has the disk.
func (d *Disk) Path() string { return d.path }

// Root is the disk's folder, for questions about its filesystem.
func (d *Disk) Root() *linux.Dir { return d.root }

// Memory names what keeps the disk in memory, or is empty.
func (d *Disk) Memory() string { return d.tmp.MemoryKind() }

// Present reports whether the disk's path still leads to this disk, through the same mount.
func (d *Disk) Present() bool {
	now, err := d.host.ResolveStat(path.Join(d.path, metaDir, identityFile))
	return err == nil && now.FileID == d.identity.FileID && now.MountID == d.identity.MountID
}
