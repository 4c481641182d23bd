//go:build e2e && linux

package main

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

var staged sync.Map // a staging path, to its *linux.Loop

func stagedAt(staging string) *linux.Loop {
	found, _ := staged.Load(staging)
	loop, _ := found.(*linux.Loop)
	return loop
}

func makeImage(folder string, size int64) error {
	image, err := os.OpenFile(filepath.Join(folder, "image"), os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(image.Truncate(size), image.Close())
}

func stageDevice(folder, staging string) error {
	if stagedAt(staging) != nil {
		return nil
	}
	image, err := os.OpenFile(filepath.Join(folder, "image"), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer image.Close()
	loop, err := linux.AttachLoop(image, linux.LoopOptions{})
	if err == nil {
		staged.Store(staging, loop)
	}
	return err
}

// unstageDevice takes its time, as a logout from a storage server does.
func unstageDevice(staging string) {
	if loop := stagedAt(staging); loop != nil {
		staged.Delete(staging)
		time.Sleep(2 * time.Second)
		loop.Close()
	}
}

func publishDevice(staging, target string) error {
	loop := stagedAt(staging)
	if loop == nil {
		return errors.New("nothing is staged at " + staging)
	}
	if err := unix.Mknod(target, unix.S_IFBLK|0o660, int(loop.Device)); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}
