package disk

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// The lock file's first line is the node that had the disk last. The second may say from whom a person accepted it.
const (
	lockFile       = "lock"
	acceptedPrefix = "accepted from "
)

// HeldError says that the disk is another node's.
type HeldError struct {
	Node string
	Idle bool // that node is in the cluster, but its driver does not have this very folder open
}

func (e *HeldError) Error() string {
	if e.Idle {
		return fmt.Sprintf("node %q used it last, and the cluster still has that node or its PVs. So it may be "+
			"a copy, as in a cloned machine, or be shared with that node: use a folder for each node", e.Node)
	}
	return fmt.Sprintf("it is in use by the driver of node %q, and two cannot share a disk: "+
		"use a folder for each node (with kind, a hostPath for each node's extraMounts)", e.Node)
}

// takeLock locks the disk, and reads from the lock file which node had it last.
func (d *Disk) takeLock(options Options) (err error) {
	if d.lock, err = d.meta.Open(lockFile, os.O_RDWR|os.O_CREATE); err != nil {
		return err
	}
	err = linux.Lock(d.lock, options.LockTimeout)
	written, _ := d.meta.ReadFile(lockFile, maxRecordBytes)
	holder, rest, _ := strings.Cut(string(written), "\n")
	if errors.Is(err, linux.ErrLocked) {
		return &HeldError{Node: holder}
	}
	if err != nil || holder == options.Node {
		second, _, _ := strings.Cut(rest, "\n")
		if from, accepted := strings.CutPrefix(second, acceptedPrefix); accepted {
			d.acceptedFrom = from
		}
		return err
	}
	if holder != "" && !options.Accept && options.NodeRunning != nil && options.NodeRunning(holder) {
		return &HeldError{Node: holder, Idle: true}
	}
	d.traveled = holder != ""
	if options.Accept {
		d.acceptedFrom = holder
	}
	return nil
}

// Sign durably leaves the node's name in the lock file, for the next driver that tries.
// The next Open then finds that the disk has not traveled, so act on that first.
func (d *Disk) Sign(node string) error {
	second := ""
	if d.acceptedFrom != "" {
		second = acceptedPrefix + d.acceptedFrom
	}
	return d.meta.Overwrite(lockFile, []byte(node+"\n"+second+"\n"))
}

// AcceptedFrom names the node whose disk a person has said that this one is, or is empty.
func (d *Disk) AcceptedFrom() string { return d.acceptedFrom }

// Traveled reports whether another node was the last to use the disk.
func (d *Disk) Traveled() bool { return d.traveled }
