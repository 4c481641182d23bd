package linux

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// onScratchThread runs work on a thread that ends with it, so that work may change the thread's namespaces.
func onScratchThread(work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread never ends, and /proc/self shows its mounts. While it is held here, another is chosen.
			defer runtime.UnlockOSThread()
			done <- onScratchThread(work)
			return
		}
		done <- work()
	}()
	return <-done
}

// inScratchNamespace runs work in a copy of the mount namespace from which no mount propagates.
func inScratchNamespace(work func() error) error {
	return onScratchThread(func() error {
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

// InCgroupNamespaceOfInit runs work in the cgroup namespace of process 1. Docker gives even a privileged container
// its own, out of which the kernel lets it move no process.
func InCgroupNamespaceOfInit(work func() error) error {
	return onScratchThread(func() error {
		if namespace, err := os.Open("/proc/1/ns/cgroup"); err == nil {
			_ = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWCGROUP) // work says so if this was needed
			_ = namespace.Close()
		}
		return work()
	})
}
