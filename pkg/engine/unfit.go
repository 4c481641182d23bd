package engine

import (
	"fmt"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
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

// unfit gives an UnfitError with every cause that holds for a disk, or nil. memory is as from linux.Dir.Memory.
func (e *Engine) unfit(diskPath, memory string) error {
	var causes []string
	if e.options.Unfit != nil {
		causes = append(causes, e.options.Unfit.Error())
	}
	onPurpose := memory != "" && e.isMemoryDisk(diskPath)
	if memory != "" && !onPurpose {
		causes = append(causes, fmt.Sprintf("it is kept in memory (%s), so a reboot erases it. Set the chart's disks "+
			"(--data-dir, or config.json's paths) to a folder on persistent storage or, "+
			"if you want volumes in memory, "+
			"list this one in memoryDisks (--memory-disk)", memory))
	}
	// A memory disk has nothing that the state folder must remember past a reboot.
	if e.stateMemory != "" && !onPurpose {
		causes = append(causes, fmt.Sprintf("the node's state folder is kept in memory (%s), so after a reboot a disk "+
			"that is not mounted would pass for a new one. Copy its files to a folder on persistent storage, "+
			"and set the chart's stateDir (--state-dir) to that", e.stateMemory))
	}
	if causes == nil {
		return nil
	}
	return &UnfitError{Disk: diskPath, Node: e.options.Node, Cause: strings.Join(causes, ". Also, ")}
}

func (s *store) unfit() error { return s.engine.unfit(s.disk.Path(), s.memory) }

// refuseUnfit makes the answer to a call that could use no other disk.
func refuseUnfit(unfit error) error {
	if unfit == nil {
		return nil
	}
	return volume.ErrRefused.Errorf("%w", unfit)
}

// UnfitFor gives the UnfitError of one of a class's disks, unless another of them could take a volume.
func (e *Engine) UnfitFor(class volume.Class, className string) error {
	p, err := e.planClass(class, className)
	if err != nil {
		return nil // Create reports a bad class
	}
	disks := e.survey()
	defer disks.release()
	if offers, _ := disks.offers(p); len(offers) > 0 {
		return nil
	}
	for _, d := range disks {
		if d.unfit != nil && p.allows(d.path) {
			return d.unfit
		}
	}
	return nil
}
