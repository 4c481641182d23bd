package pause

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	freezePoll  = time.Millisecond
	firstRethaw = 250 * time.Millisecond
)

// Pods freezes the cgroups of the pods that own these mount points, runs work, and thaws. One pause runs at a time.
// At the limit work's context ends and the pods run again, even if work is stuck. The error is then ErrTooLong,
// whatever work gave, and comes once work has returned. The duration is how long writers were held.
//
// ErrCannotHold comes instead of work if a mount point is no pod's or there is no freezer, and after work if a pod
// was thawed or started meanwhile. What the pods have handed to the kernel, such as dirty pages, is not held.
func (p *Pauser) Pods(
	ctx context.Context, mountPoints []string, limit time.Duration, work func(context.Context) error,
) (time.Duration, error) {
	pods, err := podsOf(mountPoints)
	if err != nil {
		return 0, cannotHold(err)
	}
	h := &podHold{host: p.host, pods: pods}
	held, err := p.run(ctx, limit, h.prepare, work)
	if err == nil {
		err = cannotHold(h.checkNoneStarted())
	}
	return held, err
}

type podHold struct {
	host   *linux.Dir
	pods   map[string]bool
	found  []string
	groups []podGroup
}

type podGroup struct {
	*cgroup.Group
	noted cgroupNote
	// ours is false for a group that someone else has frozen, and is to thaw.
	ours bool
}

type cgroupNote struct {
	Path  string `json:"path"`
	Inode uint64 `json:"inode"`
}

func (h *podHold) prepare() (_ hold, err error) {
	if len(h.pods) == 0 {
		return h, nil
	}
	if h.found, err = findCgroups(h.host, h.pods); err != nil {
		return nil, err
	}
	for _, name := range h.found {
		if err := h.add(name); cgroup.IgnoreGone(err) != nil {
			h.close()
			return nil, err
		}
	}
	return h, nil
}

func (h *podHold) add(name string) error {
	if err := refuseOwnPod(h.host, name); err != nil {
		return err
	}
	group, err := cgroup.Open(h.host, name)
	if err != nil {
		return err
	}
	inode, statErr := group.Inode()
	requested, err := group.FreezeRequested()
	if err := errors.Join(statErr, err); err != nil {
		group.Close()
		return err
	}
	noted := cgroupNote{Path: name, Inode: inode}
	h.groups = append(h.groups, podGroup{Group: group, noted: noted, ours: !requested})
	return nil
}

func (h *podHold) note() (n note) {
	for _, group := range h.groups {
		if group.ours {
			n.Cgroups = append(n.Cgroups, group.noted)
		}
	}
	return n
}

// freeze repeats its request, since version 1 misses a process that was not ready to stop. Version 1 also hangs on a
// process that waits for another which is frozen already, so from time to time it thaws for a moment.
func (h *podHold) freeze(ctx context.Context) error {
	if end, ok := ctx.Deadline(); ok {
		for _, group := range h.groups {
			if group.ours || guarded(group.Group) {
				markPaused(group.Group, end.Add(watchdogMargin))
			}
		}
	}
	start, rethawAt := time.Now(), firstRethaw
	for unfrozen := h.groups; len(unfrozen) > 0; {
		rethaw := time.Since(start) > rethawAt
		if rethaw {
			rethawAt *= 2
		}
		for _, group := range unfrozen {
			if err := group.requestFreeze(rethaw); cgroup.IgnoreGone(err) != nil {
				return err
			}
		}
		var err error
		if unfrozen, err = h.unfrozen(); err != nil || len(unfrozen) == 0 {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(freezePoll + time.Since(start)/50):
		}
	}
	return nil
}

func (g podGroup) requestFreeze(rethaw bool) error {
	if !g.ours {
		if requested, err := g.FreezeRequested(); err != nil || requested {
			return err
		}
		return fmt.Errorf("another program is freezing and thawing %s", g.noted.Path)
	}
	if rethaw && g.V1() && !guarded(g.Group) {
		if err := g.SetFrozen(false); err != nil {
			return err
		}
		time.Sleep(5 * freezePoll)
	}
	return g.SetFrozen(true)
}

// unfrozen gives the groups in which a process may be running.
func (h *podHold) unfrozen() (unfrozen []podGroup, err error) {
	for _, group := range h.groups {
		frozen, err := group.Frozen()
		if cgroup.IgnoreGone(err) != nil {
			return nil, err
		}
		if err == nil && !frozen {
			unfrozen = append(unfrozen, group)
		}
	}
	return unfrozen, nil
}

func (h *podHold) thaw() (broken, err error) {
	// Not Frozen: that is false for a moment whenever a process joins, though it stops before it runs.
	for _, group := range h.groups {
		unmarkPaused(group.Group)
		requested, readErr := group.FreezeRequested()
		if readErr == nil && !requested {
			broken = fmt.Errorf("another program thawed %s", group.noted.Path)
			continue
		}
		broken = errors.Join(broken, cgroup.IgnoreGone(readErr))
		if group.ours && !guarded(group.Group) {
			err = errors.Join(err, cgroup.IgnoreGone(group.SetFrozen(false)))
		}
	}
	return broken, err
}

func (h *podHold) close() {
	for _, group := range h.groups {
		group.Close()
	}
}

// checkNoneStarted reports a cgroup that was not there to be frozen.
func (h *podHold) checkNoneStarted() error {
	if len(h.pods) == 0 {
		return nil
	}
	now, err := findCgroups(h.host, h.pods)
	for _, name := range now {
		if !slices.Contains(h.found, name) {
			return fmt.Errorf("a pod started during the pause, in %s", name)
		}
	}
	return err
}

// thaw thaws the noted group, unless another has taken its name or the deadman holds it.
func (n cgroupNote) thaw(host *linux.Dir) error {
	group, err := cgroup.Open(host, n.Path)
	if cgroup.IsGone(err) {
		_, err = cgroup.FreezerRoot(host) // without the hierarchy, the group may only be out of sight
		return err
	}
	if err != nil {
		return err
	}
	defer group.Close()
	if inode, err := group.Inode(); err != nil || inode != n.Inode {
		return cgroup.IgnoreGone(err)
	}
	unmarkPaused(group)
	if requested, err := group.FreezeRequested(); err == nil && !requested || guarded(group) {
		return nil
	}
	return cgroup.IgnoreGone(group.SetFrozen(false))
}
