package linux

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// OnScratchThread runs work on a thread that ends with it, so that work may change the thread's namespaces.
func OnScratchThread(work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread never ends, and /proc/self shows its mounts. While it is held here, another is chosen.
			defer runtime.UnlockOSThread()
			done <- OnScratchThread(work)
			return
		}
		done <- work()
	}()
	return <-done
}

// inScratchNamespace runs work in a copy of the mount namespace from which no mount propagates.
func inScratchNamespace(work func() error) error {
	return OnScratchThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return err
		}
		// Slave and not private, so that an unmount elsewhere takes its copy here along.
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
			return err
		}
		return work()
	})
}

// inEmptyNamespace runs work in a mount namespace that has no mounts.
func inEmptyNamespace(work func() error) error {
	return inScratchNamespace(func() error {
		if err := unix.Unmount("/", unix.MNT_DETACH); err != nil {
			return os.NewSyscallError("empty a scratch mount namespace", err)
		}
		return work()
	})
}
