package pause

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	enforceInterval = 200 * time.Millisecond
	// orphanInterval is how often a deadman with no driver and nothing frozen looks whether its pods are gone.
	orphanInterval = time.Second
)

// An enforcer is the deadman from inside.
type enforcer struct {
	host  *linux.Dir
	owner string
	pods  deadlines
	// What the last look found: a pod that it holds or an error, and a cgroup of one of its pods.
	looked        time.Time
	busy, present bool
	err           error
}

// runDeadman is the deadman's main function. It never waits for the driver, once it has its first order.
func runDeadman(hostRoot string) error {
	signal.Ignore(unix.SIGPIPE) // the driver may die before it has its answer
	state := os.NewFile(3, "state folder")
	defer state.Close()
	host, hostErr := linux.OpenDir(hostRoot, nil)
	owner, ownerErr := ownerName(state.Fd())
	lockErr := unix.FcntlFlock(state.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
	if err := errors.Join(hostErr, ownerErr, lockErr); err != nil {
		return err
	}
	orders, answers := make(chan deadlines), make(chan deadmanAnswer)
	go talkToDriver(orders, answers)
	pods, ok := <-orders
	if !ok {
		return nil
	}
	if err := endOtherDeadmen(state); err != nil {
		return err
	}
	e := &enforcer{host: host, owner: owner, pods: pods}
	e.look()
	answers <- e.answer()
	for tick := time.Tick(enforceInterval); orders != nil || e.present || e.busy; {
		select {
		case pods, ok := <-orders:
			if !ok {
				orders = nil
				e.look()
				continue
			}
			e.pods = pods
			e.lookIfDue()
			answers <- e.answer()
		case <-tick:
			if e.lookIfDue(); orders == nil && time.Since(e.looked) > orphanInterval {
				e.look()
			}
		}
	}
	return nil
}

// talkToDriver says that the deadman is ready, and then answers each order. It closes orders when the driver is gone.
func talkToDriver(orders chan<- deadlines, answers <-chan deadmanAnswer) {
	defer close(orders)
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for answer := (deadmanAnswer{}); ; answer = <-answers {
		_ = out.Encode(answer)
		var pods deadlines
		if in.Decode(&pods) != nil {
			return
		}
		orders <- pods
	}
}

// endOtherDeadmen may kill one at any point, since a mark is set before a freeze and removed after a thaw.
// It does not wait long for one that is stuck in the kernel, which will do no more.
func endOtherDeadmen(state *os.File) error {
	for start := time.Now(); time.Since(start) < enforceInterval; time.Sleep(freezePoll) {
		pid, err := otherDeadman(state)
		if pid == 0 {
			return err
		}
		if err := unix.Kill(pid, unix.SIGKILL); err != nil && !errors.Is(err, unix.ESRCH) {
			return err
		}
	}
	return nil
}

func (e *enforcer) answer() deadmanAnswer {
	if e.err != nil {
		return deadmanAnswer{Busy: e.busy, Error: e.err.Error()}
	}
	return deadmanAnswer{Busy: e.busy}
}

// lookIfDue leaves the cgroups unread while all permits hold.
func (e *enforcer) lookIfDue() {
	due, now := e.busy, bootClock()
	for _, end := range e.pods {
		due = due || end <= now
	}
	if due {
		e.look()
	}
}

// look brings every pod into line with its permits, or with having none.
func (e *enforcer) look() {
	names, err := podCgroups(e.host)
	if noPodsAtAll(err) { // the driver reports that
		err = nil
	}
	e.looked, e.busy, e.present = time.Now(), false, false
	for _, name := range names {
		end, listed := e.pods[podIn(podCgroup, name)]
		e.present = e.present || listed
		if failed := e.settle(name, listed && end <= bootClock()); cgroup.IgnoreGone(failed) != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", name, failed))
		}
	}
	e.busy, e.err = e.busy || err != nil, err
}

func (e *enforcer) settle(name string, expired bool) error {
	group, err := cgroup.Open(e.host, name)
	if err != nil {
		return err
	}
	defer group.Close()
	owner, err := group.Mark(guardMark)
	ours := owner == e.owner
	switch {
	case expired:
		e.busy = true
		return errors.Join(err, e.freeze(group, ours))
	case !ours:
		return err
	case paused(group):
		e.busy = true
		return nil
	}
	if err := group.SetFrozen(false); err != nil {
		return err
	}
	return group.SetMark(guardMark, "")
}

// freeze takes over a pause's freeze, and leaves another program's to that program.
func (e *enforcer) freeze(group *cgroup.Group, ours bool) (err error) {
	requested, err := group.FreezeRequested()
	if err != nil {
		return err
	}
	if !ours && (!requested || paused(group)) {
		ours, err = true, group.SetMark(guardMark, e.owner) // it has to stop even without the mark
	}
	if frozen, _ := group.Frozen(); frozen && requested {
		// Without this a kubelet could not delete the pod, and there may be no driver left to thaw it.
		return errors.Join(err, group.LetKilledDie(e.host))
	}
	if ours { // also again, since version 1 misses a process that was not ready to stop
		err = errors.Join(err, group.SetFrozen(true))
	}
	return err
}
