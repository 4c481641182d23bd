package pause

import (
	"errors"
	"fmt"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
)

const (
	killPoll    = 10 * time.Millisecond
	killTimeout = 3 * time.Second
)

// Kill ends every process of the pods that own these mount points, frozen or not, and gives nil only once none is
// left. A pod may have no cgroup. It is an error if a mount point is no pod's or is the driver's own pod's, and the
// other pods are still killed. It is also one if the node does not keep its pods in cgroups that can be found.
func (p *Pauser) Kill(mountPoints []string) error {
	pods, refused := podsOf(mountPoints)
	if len(pods) == 0 {
		return refused
	}
	for start := time.Now(); ; time.Sleep(killPoll + time.Since(start)/20) {
		names, err := findCgroups(p.host, pods)
		var left []string
		for _, name := range names {
			empty, killErr := p.kill(name)
			if killErr == nil && !empty {
				left = append(left, name)
			}
			err = errors.Join(err, cgroup.IgnoreGone(killErr))
		}
		if len(left) == 0 {
			return errors.Join(refused, err)
		}
		if time.Since(start) > killTimeout {
			return errors.Join(refused, err, fmt.Errorf("killed processes in %q have not ended yet", left))
		}
	}
}

func (p *Pauser) kill(name string) (empty bool, err error) {
	if err := refuseOwnPod(p.host, name); err != nil {
		return false, err
	}
	group, err := cgroup.Open(p.host, name)
	if err != nil {
		return false, err
	}
	defer group.Close()
	return group.Kill()
}
