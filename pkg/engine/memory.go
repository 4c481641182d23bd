package engine

import (
	"errors"
	"io/fs"
	"path"
	"slices"

	"k8s.io/klog/v2"
)

// isMemoryDisk reports whether the operator has said that a path may lie in memory.
func (e *Engine) isMemoryDisk(diskPath string) bool {
	return slices.Contains(e.options.MemoryDisks, diskPath) || e.config.Load().IsMemoryDisk(diskPath)
}

// memoryAt is linux.Dir.Memory for a path of the host, or for where it would be made.
func (e *Engine) memoryAt(hostPath string) string {
	dir, err := e.host.Resolve(hostPath)
	if errors.Is(err, fs.ErrNotExist) && hostPath != "/" {
		return e.memoryAt(path.Dir(hostPath))
	}
	if err != nil {
		return ""
	}
	defer dir.Close()
	return dir.Memory()
}

// checkStateFolder notes a state folder that a reboot erases.
func (e *Engine) checkStateFolder() {
	memory := e.state.Memory()
	if !e.options.StateDirIsDefault {
		e.stateMemory = memory
	} else if memory != "" {
		klog.InfoS("The state folder is in memory, so after a reboot an unmounted disk would pass for a new one: "+
			"set --state-dir",
			"folder", e.options.StateDir)
	}
}

// noteDisposable remembers whether the disk may vanish with no person's consent. One in memory may, if the operator
// has said so, or if it holds nothing: the fix for an unfit one is often to mount a real disk over it.
func (s *store) noteDisposable() {
	if s.memory == "" {
		return
	}
	if err := s.engine.state.SetDisposable(s.disk.ID(), s.engine.isMemoryDisk(s.disk.Path()) || s.empty()); err != nil {
		klog.ErrorS(err, "Cannot note whether a disk may vanish at a reboot", "path", s.disk.Path())
	}
}

// mayStartAfresh reports whether what is at the path can take the place of a disk that is gone.
func (s *slot) mayStartAfresh() bool {
	e := s.engine
	// A memory disk whose tmpfs is not mounted yet must not be made on the filesystem beneath.
	return e.state.Disposable(s.describe().id) && (!e.isMemoryDisk(s.path) || e.memoryAt(s.path) != "")
}

// forgetsAtReboot reports whether the node has only memory disks, and no lasting record of earlier ones.
func (e *Engine) forgetsAtReboot() bool {
	slots := e.allSlots()
	return e.stateMemory != "" && len(slots) > 0 && !slices.ContainsFunc(slots, func(slot *slot) bool {
		s := slot.describe().served
		return s == nil || s.memory == "" || !e.isMemoryDisk(slot.path)
	})
}
