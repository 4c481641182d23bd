//go:build bench

package bench

import (
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// bareDisk is the floor for a create and a delete: the driver's changes and syncs, in its order, and nothing else.
// It follows Engine.Create and Engine.Delete, and must change when they do.
type bareDisk struct {
	root, tmp, records, trash int

	purgers chan struct{} // as many as the driver has
	purges  sync.WaitGroup
}

var bareRecord = make([]byte, 512)

func openBareDisk(root string) (d *bareDisk, err error) {
	open := func(name string) int {
		made := os.MkdirAll(filepath.Join(root, name), 0o700)
		fd, opened := unix.Open(filepath.Join(root, name), unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		err = errors.Join(err, made, opened)
		return fd
	}
	d = &bareDisk{
		root: open("."), tmp: open(".localpath/tmp"), records: open(".localpath/volumes"),
		trash: open(".localpath/trash"), purgers: make(chan struct{}, 2),
	}
	return d, err
}

func (d *bareDisk) close() error {
	d.purges.Wait()
	return errors.Join(unix.Close(d.root), unix.Close(d.tmp), unix.Close(d.records), unix.Close(d.trash))
}

// create makes five syncs.
func (d *bareDisk) create(name string) (id string, _ error) {
	record := name + ".json"
	return name, errors.Join(
		syncAfter(d.tmp, record, unix.O_WRONLY|unix.O_CREAT, write(bareRecord)),
		unix.Renameat(d.tmp, record, d.records, record),
		unix.Fsync(d.records),
		unix.Mkdirat(d.tmp, name, 0o700),
		syncAfter(d.tmp, name, unix.O_DIRECTORY, func(fd int) error { return unix.Fchmod(fd, 0o777) }),
		unix.Renameat(d.tmp, name, d.root, name),
		unix.Fsync(d.root),
		syncAfter(d.records, record, unix.O_WRONLY, write(bareRecord[:64])),
	)
}

// delete makes five syncs, and leaves the purge with its one to the background.
func (d *bareDisk) delete(id string) error {
	record := id + ".json"
	err := errors.Join(
		syncAfter(d.records, record, unix.O_WRONLY, write(bareRecord[:64])),
		unix.Renameat(d.root, id, d.trash, id),
		unix.Fsync(d.trash),
		unix.Fsync(d.root),
		unix.Renameat(d.records, record, d.trash, record),
		unix.Fsync(d.trash),
		unix.Fsync(d.records),
	)
	d.purges.Go(func() {
		d.purgers <- struct{}{}
		defer func() { <-d.purgers }()
		if err := errors.Join(unix.Unlinkat(d.trash, id, unix.AT_REMOVEDIR), unix.Fsync(d.trash),
			unix.Unlinkat(d.trash, record, 0)); err != nil {
			panic(err)
		}
	})
	return err
}

func syncAfter(dir int, name string, flags int, change func(fd int) error) error {
	fd, err := unix.Openat(dir, name, flags|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(change(fd), unix.Fsync(fd), unix.Close(fd))
}

func write(data []byte) func(int) error {
	return func(fd int) error {
		_, err := unix.Write(fd, data)
		return err
	}
}
