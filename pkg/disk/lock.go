package disk

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/linux"
)

const lockFile = "lock"

// HeldError says that another driver has the disk.
type HeldError struct {
	Node string
	Idle bool // the node runs, but its driver does not have the disk open now
}

func (e *HeldError) Error() string {
	return fmt.Sprintf("it is in use by the driver of node %q, and two cannot share a disk: "+
		"use a folder for each node (with kind, a hostPath for each node's extraMounts)", e.Node)
}

// takeLock locks the disk, and reads from the lock file which node had it last.
func (d *Disk) takeLock(options Options) (err error) {
	if d.lock, err = d.meta.Open(lockFile, os.O_RDWR|os.O_CREATE); err != nil {
		return err
	}
	err = linux.Lock(d.lock, options.Patience)
	written, _ := d.meta.ReadFile(lockFile, maxRecordBytes)
	holder, _, _ := strings.Cut(string(written), "\n")
	if errors.Is(err, linux.ErrLocked) {
		return &HeldError{Node: holder}
	}
	if err != nil || holder == options.Node {
		return err
	}
	if holder != "" && !options.Accept && options.NodeRunning != nil && options.NodeRunning(holder) {
		return &HeldError{Node: holder, Idle: true}
	}
	d.traveled = holder != ""
	return nil
}

// Sign durably leaves the node's name in the lock file, for the next driver that tries.
// The next Open then finds that the disk has not traveled, so act on that first.
func (d *Disk) Sign(node string) error { return d.meta.Overwrite(lockFile, []byte(node+"\n")) }

// Traveled reports whether another node was the last to use the disk.
func (d *Disk) Traveled() bool { return d.traveled }
