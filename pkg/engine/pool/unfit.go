package pool

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"k8s.io/klog/v2"
)

// UnfitError says why a disk must not be trusted with data, and how to mend that. Such a disk gets no volume,
// snapshot, adoption or move. It serves the volumes that it has, so that they can be taken away.
type UnfitError struct {
	Disk, Node string
	Cause      string // the same on all nodes that are set up alike
}

func (u *UnfitError) Error() string {
	return fmt.Sprintf("disk %s on node %s is unfit for volumes: %s", u.Disk, u.Node, u.Cause)
}

// Unfit gives the disk's UnfitError, or nil.
func (s *Store) Unfit() error { return s.pool.unfit(s.Disk.Path(), s.memory) }

// UnfitAt is Store.Unfit for a path that need not be a disk yet.
func (p *Pool) UnfitAt(hostPath string) error { return p.unfit(hostPath, p.memoryAt(hostPath)) }

// unfit names every cause that holds for a disk. memory is as from linux.Dir.Memory.
func (p *Pool) unfit(diskPath, memory string) error {
	var causes []string
	if p.options.Unfit != nil {
		causes = append(causes, p.options.Unfit.Error())
	}
	onPurpose := memory != "" && p.isMemoryDisk(diskPath)
	if memory != "" && !onPurpose {
		causes = append(causes, fmt.Sprintf("it is kept in memory (%s), so a reboot erases it. Set the chart's disks "+
			"(--data-dir, or config.json's paths) to a folder on persistent storage or, if you want volumes in "+
			"memory, list this one in memoryDisks (--memory-disk)", memory))
	}
	// A memory disk has nothing that the state folder must remember past a reboot.
	if p.options.StateMemory != "" && !onPurpose {
		causes = append(causes, fmt.Sprintf("the node's state folder is kept in memory (%s), so after a reboot a disk "+
			"that is not mounted would pass for a new one. Copy its files to a folder on persistent storage, "+
			"and set the chart's stateDir (--state-dir) to that", p.options.StateMemory))
	}
	if causes == nil {
		return nil
	}
	return &UnfitError{Disk: diskPath, Node: p.node.Name, Cause: strings.Join(causes, ". Also, ")}
}

// isMemoryDisk reports whether the operator has said that a path may lie in memory.
func (p *Pool) isMemoryDisk(diskPath string) bool {
	return slices.Contains(p.options.MemoryDisks, diskPath) || p.Config().IsMemoryDisk(diskPath)
}

// memoryAt is linux.Dir.Memory for a path of the host, or for where it would be made.
func (p *Pool) memoryAt(hostPath string) string {
	dir, err := p.options.Host.Resolve(hostPath)
	if errors.Is(err, fs.ErrNotExist) && hostPath != "/" {
		return p.memoryAt(path.Dir(hostPath))
	}
	if err != nil {
		return ""
	}
	defer dir.Close()
	return dir.MemoryKind()
}

// noteDisposable remembers whether the disk may vanish with no person's consent. One in memory may, if the operator
// has said so, or if it holds nothing: the fix for an unfit one is often to mount a real disk over it.
func (s *Store) noteDisposable() {
	if s.memory == "" {
		return
	}
	if err := s.Node.State.SetDisposable(s.Disk.ID(), s.pool.isMemoryDisk(s.Disk.Path()) || s.Empty()); err != nil {
		klog.ErrorS(err, "Cannot note whether a disk may vanish at a reboot", "path", s.Disk.Path())
	}
}

// mayStartAfresh reports whether what is at the path can take the place of a disk that is gone.
func (s *Slot) mayStartAfresh() bool {
	p := s.pool
	// A memory disk whose tmpfs is not mounted yet must not be made on the filesystem beneath.
	return p.node.State.Disposable(s.status().id) && (!p.isMemoryDisk(s.Path) || p.memoryAt(s.Path) != "")
}

// ForgetsAtReboot reports whether the node has only memory disks, and no lasting record of earlier ones.
func (p *Pool) ForgetsAtReboot() bool {
	slots := p.Slots()
	return p.options.StateMemory != "" && len(slots) > 0 && !slices.ContainsFunc(slots, func(slot *Slot) bool {
		s := slot.status().online
		return s == nil || s.memory == "" || !p.isMemoryDisk(slot.Path)
	})
}
