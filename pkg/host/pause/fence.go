package pause

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// Permit lets the pods at some mount points run until a time, which has a monotonic reading.
type Permit struct {
	MountPoints []string
	Until       time.Time
}

// Guard replaces all permits, also those of an earlier driver. A pod with a permit that has run out is frozen within a
// second and kept so, whatever becomes of the driver, until a later call renews or drops that permit. Guard returns
// once it has asked for the freezes and thaws that are due, and does not wait for a pause.
//
// An error says that some permit may not be enforced. The others still are.
func (p *Pauser) Guard(permits map[string]Permit) error {
	f := &p.fence
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := p.ctx.Err(); err != nil {
		return err
	}
	pods, err := f.deadlinesOf(permits)
	err = errors.Join(err, f.dropOwnPod(pods))
	if len(pods) == 0 && f.deadman == nil && (f.clean || !f.leftBehind()) {
		f.clean = true
		return err
	}
	return errors.Join(err, f.enforce(pods))
}

// fence is the driver's side of the permits.
type fence struct {
	host     *linux.Dir
	stateDir string

	mu      sync.Mutex
	deadman *deadman
	// clean says that no deadman runs and that none has left a pod frozen.
	clean bool
	// ends keeps each Until as it was first put on bootClock, since a monotonic reading stands still in a suspend.
	ends map[time.Time]time.Duration
	// checked has the pods, if all are known not to be the driver's own.
	checked deadlines
}

// deadlines says by bootClock until when each pod may run.
type deadlines map[string]time.Duration

func (f *fence) deadlinesOf(permits map[string]Permit) (pods deadlines, err error) {
	pods, ends := deadlines{}, map[time.Time]time.Duration{}
	for key, permit := range permits {
		end, known := f.ends[permit.Until]
		if !known {
			end = onBootClock(permit.Until)
		}
		ends[permit.Until] = end
		uids, refused := podsOf(permit.MountPoints)
		if refused != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", key, refused))
		}
		for uid := range uids {
			if other, ok := pods[uid]; !ok || end < other {
				pods[uid] = end
			}
		}
	}
	f.ends = ends
	return pods, err
}

// dropOwnPod also finds out whether the node can freeze pods. It looks only if the pods have changed.
func (f *fence) dropOwnPod(pods deadlines) error {
	if len(pods) == 0 || maps.EqualFunc(pods, f.checked, func(_, _ time.Duration) bool { return true }) {
		return nil
	}
	names, err := podCgroups(f.host)
	for _, name := range names {
		uid := podIn(podCgroup, name)
		if _, ok := pods[uid]; !ok {
			continue
		}
		refused := refuseOwnPod(f.host, name)
		if errors.Is(refused, errOwnPod) {
			delete(pods, uid)
		}
		err = errors.Join(err, refused)
	}
	if err == nil {
		f.checked = pods
	}
	return err
}

// leftBehind reports whether an earlier driver may have left a deadman or a frozen pod.
func (f *fence) leftBehind() bool {
	state, err := os.Open(f.stateDir)
	if err != nil {
		return true
	}
	defer state.Close()
	if pid, err := otherDeadman(state); pid != 0 || err != nil {
		return true
	}
	names, err := podCgroups(f.host)
	for _, name := range names {
		if group, err := cgroup.Open(f.host, name); err == nil {
			found := guarded(group)
			if group.Close(); found {
				return true
			}
		}
	}
	return err != nil && !noPodsAtAll(err)
}

// enforce hands the deadlines to the deadman, or to a new one if that does not answer.
func (f *fence) enforce(pods deadlines) (err error) {
	f.clean = false
	var answer deadmanAnswer
	if f.deadman != nil {
		answer, err = f.deadman.order(pods)
	}
	if f.deadman == nil || err != nil {
		var next *deadman
		if next, answer, err = startDeadman(f.host, f.stateDir, pods); err != nil {
			f.abandon() // one that is only slow is better than none
			return fmt.Errorf("the process that enforces permits cannot start: %w", err)
		}
		f.deadman.stop()
		f.deadman = next
	}
	if answer.Error != "" {
		err = errors.New(answer.Error)
	}
	if len(pods) == 0 && !answer.Busy {
		f.deadman.stop()
		f.deadman, f.clean = nil, true
		return err
	}
	return errors.Join(err, f.deadman.leave(f.host))
}

func (f *fence) abandon() {
	f.deadman.abandon()
	f.deadman = nil
}

func (f *fence) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.abandon()
}
