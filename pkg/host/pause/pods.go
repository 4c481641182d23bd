package pause

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	freezePoll = time.Millisecond
	firstNudge = 250 * time.Millisecond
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
		err = cannotHold(h.noneStarted())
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
	*linux.Cgroup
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
		if err := h.add(name); unlessGone(err) != nil {
			h.close()
			return nil, err
		}
	}
	return h, nil
}

func (h *podHold) add(name string) error {
	if own, err := holdsThisProcess(h.host, name); err != nil {
		return err
	} else if own {
		return errors.New("the driver's own pod uses it")
	}
	group, err := h.host.OpenCgroup(name)
	if err != nil {
		return err
	}
	inode, statErr := group.Inode()
	asked, err := group.FreezeAsked()
	if err := errors.Join(statErr, err); err != nil {
		group.Close()
		return err
	}
	h.groups = append(h.groups, podGroup{Cgroup: group, noted: cgroupNote{Path: name, Inode: inode}, ours: !asked})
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

// freeze asks again and again, since version 1 misses a process that was not ready to stop. It can also stick for
// good, on one that waits for another which is frozen already; only a moment's thaw helps then.
func (h *podHold) freeze(ctx context.Context) error {
	start, nudgeAt := time.Now(), firstNudge
	for moving := h.groups; len(moving) > 0; {
		nudge := time.Since(start) > nudgeAt
		if nudge {
			nudgeAt *= 2
		}
		for _, group := range moving {
			if err := group.ask(nudge); unlessGone(err) != nil {
				return err
			}
		}
		var err error
		if moving, err = h.moving(); err != nil || len(moving) == 0 {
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

func (g podGroup) ask(nudge bool) error {
	if !g.ours {
		if asked, err := g.FreezeAsked(); err != nil || asked {
			return err
		}
		return fmt.Errorf("another program is freezing and thawing %s", g.noted.Path)
	}
	if nudge && g.V1() {
		if err := g.SetFrozen(false); err != nil {
			return err
		}
		time.Sleep(5 * freezePoll)
	}
	return g.SetFrozen(true)
}

// moving gives the groups in which a process may be running.
func (h *podHold) moving() (moving []podGroup, err error) {
	for _, group := range h.groups {
		frozen, err := group.Frozen()
		if unlessGone(err) != nil {
			return nil, err
		}
		if err == nil && !frozen {
			moving = append(moving, group)
		}
	}
	return moving, nil
}

func (h *podHold) thaw() (broken, err error) {
	// Not Frozen: that is false for a moment whenever a process joins, though it stops before it runs.
	for _, group := range h.groups {
		asked, readErr := group.FreezeAsked()
		if readErr == nil && !asked {
			broken = fmt.Errorf("another program thawed %s", group.noted.Path)
			continue
		}
		broken = errors.Join(broken, unlessGone(readErr))
		if group.ours {
			err = errors.Join(err, unlessGone(group.SetFrozen(false)))
		}
	}
	return broken, err
}

func (h *podHold) close() {
	for _, group := range h.groups {
		group.Close()
	}
}

// noneStarted reports a cgroup that was not there to be frozen.
func (h *podHold) noneStarted() error {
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

// thaw thaws the noted group, unless another has taken its name.
func (n cgroupNote) thaw(host *linux.Dir) error {
	group, err := host.OpenCgroup(n.Path)
	if linux.CgroupGone(err) {
		_, err = freezerRoot(host) // out of sight is not gone
		return err
	}
	if err != nil {
		return err
	}
	defer group.Close()
	if inode, err := group.Inode(); err != nil || inode != n.Inode {
		return unlessGone(err)
	}
	if asked, err := group.FreezeAsked(); err == nil && !asked {
		return nil
	}
	return unlessGone(group.SetFrozen(false))
}

// unlessGone drops the error of a cgroup that was removed, which it can be only once its processes have ended.
func unlessGone(err error) error {
	if linux.CgroupGone(err) {
		return nil
	}
	return err
}
