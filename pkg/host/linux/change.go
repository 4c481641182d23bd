package linux

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Change runs one step that alters the entry name, after the hook has allowed it.
func (d *Dir) Change(op, name string, step func() error) error {
	if d.hook != nil {
		if err := d.hook(op, d.Path(name)); errors.Is(err, ErrSkipStep) {
			return nil
		} else if err != nil {
			return d.failed(op, name, err)
		}
	}
	err := step()
	if named, ok := errors.AsType[*fs.PathError](err); ok {
		err = named.Err
	}
	return d.failed(op, name, err)
}

// Mkdir makes a directory. The umask applies.
func (d *Dir) Mkdir(name string, mode uint32) error {
	return d.Change("mkdir", name, func() error { return unix.Mkdirat(d.fd, name, mode) })
}

// EnsureSub opens a directory as Sub does, after making it durably if it is missing.
func (d *Dir) EnsureSub(name string, mode uint32) (*Dir, error) {
	sub, err := d.Sub(name)
	if !errors.Is(err, fs.ErrNotExist) {
		return sub, err
	}
	if err := d.Mkdir(name, mode); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	if err := d.Sync(); err != nil {
		return nil, err
	}
	return d.Sub(name)
}

// SetOwnerAndMode changes the directory itself.
func (d *Dir) SetOwnerAndMode(uid, gid int, mode uint32) error {
	if err := d.Change("chown", "", func() error { return unix.Fchown(d.fd, uid, gid) }); err != nil {
		return err
	}
	return d.Change("chmod", "", func() error { return unix.Fchmod(d.fd, mode) })
}

// Move renames an entry, and fails with fs.ErrExist where the new name is taken.
func (d *Dir) Move(name string, to *Dir, newName string) error {
	return d.Change("move", name, func() error {
		err := unix.Renameat2(d.fd, name, to.fd, newName, unix.RENAME_NOREPLACE)
		if !errors.Is(err, unix.EINVAL) {
			return err
		}
		// ZFS before 2.2 and some FUSE filesystems lack the flag.
		if taken, err := to.Has(newName); err != nil {
			return err
		} else if taken {
			return unix.EEXIST
		}
		return unix.Renameat(d.fd, name, to.fd, newName)
	})
}

// Replace renames an entry over whatever has the new name.
func (d *Dir) Replace(name string, to *Dir, newName string) error {
	return d.Change("replace", name, func() error { return unix.Renameat(d.fd, name, to.fd, newName) })
}

// Unlink removes an entry that is no directory.
func (d *Dir) Unlink(name string) error {
	return d.Change("unlink", name, func() error { return unix.Unlinkat(d.fd, name, 0) })
}

// Rmdir removes an empty directory.
func (d *Dir) Rmdir(name string) error {
	return d.Change("rmdir", name, func() error { return unix.Unlinkat(d.fd, name, unix.AT_REMOVEDIR) })
}

// Sync makes the directory's entries, owner and mode durable.
func (d *Dir) Sync() error {
	return d.Change("sync", "", func() error {
		run := func() error { return fsync(d.fd) }
		switch {
		case d.syncs == nil:
			return run()
		case d.openedAt != nil: // as with a descriptor of its own, it hears of each failure since it was opened
			return d.syncs.await(*d.openedAt, run)
		}
		return d.syncs.await(d.syncs.last(), run)
	})
}

// ShareSyncs lets parallel calls of Sync share the kernel's work, also with the directories that Sub(".") gives.
// Each still waits for a sync that began after it. Call it before the directory is used in parallel.
func (d *Dir) ShareSyncs() { d.syncs = newSharedSync() }

// WriteFile makes or empties a file, writes data and syncs it. Its directory entry is not synced.
func (d *Dir) WriteFile(name string, data []byte) error {
	return d.write(name, unix.O_CREAT|unix.O_TRUNC, data)
}

// Overwrite writes data over the start of an existing file and syncs it. It needs no new block.
func (d *Dir) Overwrite(name string, data []byte) error { return d.write(name, 0, data) }

// ReplaceFile gives name new content, durably and in one step.
func (d *Dir) ReplaceFile(name string, data []byte) error {
	draft := name + ".new"
	if err := d.WriteFile(draft, data); err != nil {
		return err
	}
	if err := d.Replace(draft, d, name); err != nil {
		return err
	}
	return d.Sync()
}

func (d *Dir) write(name string, flags int, data []byte) error {
	fd := -1
	err := d.Change("write", name, func() (err error) {
		if fd, err = d.open(name, unix.O_WRONLY|flags|d.wholeFileFlags); err != nil {
			return err
		}
		return writeAll(fd, data)
	})
	if fd >= 0 {
		defer unix.Close(fd) // after the sync, closing has nothing to report
	}
	if err != nil {
		return err
	}
	return d.Change("sync", name, func() error { return fsync(fd) })
}
