//go:build bench

package bench

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// bareDisk is the floor for a create: the driver's changes and its five syncs, in its order, and nothing else.
// It follows store.create in pkg/engine, and must change when that does.
type bareDisk struct{ root, tmp, records int }

var bareRecord = make([]byte, 512)

func newBareDisk(b *testing.B) bareDisk {
	root := scratch(b)
	open := func(name string) int {
		check(b, os.MkdirAll(filepath.Join(root, name), 0o700))
		fd, err := unix.Open(filepath.Join(root, name), unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		check(b, err)
		b.Cleanup(func() { check(b, unix.Close(fd)) })
		return fd
	}
	return bareDisk{open("."), open("meta/tmp"), open("meta/records")}
}

func (d bareDisk) create(name string) error {
	record := name + ".json"
	return errors.Join(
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
