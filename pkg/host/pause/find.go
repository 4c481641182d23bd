package pause

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// A pod's UID is a UUID, and a static pod's is a hash.
const uidPattern = `([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})`

var (
	// The leftmost match counts, since what follows the kubelet's part of a path may be a pod's choice.
	podMount = regexp.MustCompile(`/pods/` + uidPattern + `/(?:volumes|volume-subpaths|volumeDevices)/` +
		`|/volumeDevices/(?:publish/[^/]+|[^/]+/dev)/` + uidPattern + `(?:/|$)`)
	// The cgroupfs layout, and systemd's. A runtime that uses cgroupfs under a kubelet that uses systemd puts each
	// container outside its pod's slice, in a group named SLICE:RUNTIME:ID.
	podCgroup = regexp.MustCompile(`/kubepods(?:/burstable|/besteffort)?/pod` + uidPattern + `$` +
		`|[/-]kubepods(?:-burstable|-besteffort)?-pod` + uidPattern + `\.slice(?::[^/]+)?$`)
	allPodsCgroup = regexp.MustCompile(`/kubepods$|[/-]kubepods\.slice$`)
)

var (
	errNoKubepods = errors.New("the node has no kubepods cgroup")
	errOwnPod     = errors.New("the driver's own pod uses it")
)

// podIn gives the UID that podMount or podCgroup finds in a path, or "".
func podIn(pattern *regexp.Regexp, name string) string {
	match := pattern.FindStringSubmatch(name)
	if match == nil {
		return ""
	}
	return strings.ReplaceAll(match[1]+match[2], "_", "-")
}

// IsPodMount reports whether a mount point is one that a kubelet has made for a pod.
func IsPodMount(point string) bool { return podMount.MatchString(point) }

// podsOf gives the pods that it can tell, also with an error.
func podsOf(mountPoints []string) (pods map[string]bool, err error) {
	pods = map[string]bool{}
	for _, point := range mountPoints {
		uid := podIn(podMount, point)
		if uid != "" {
			pods[uid] = true
		} else if err == nil {
			err = fmt.Errorf("it is mounted at %q, which is no pod's", point)
		}
	}
	return pods, err
}

// findCgroups gives the paths of the pods' cgroups on the host. A pod that is not running may have none.
func findCgroups(host *linux.Dir, pods map[string]bool) ([]string, error) {
	all, err := podCgroups(host)
	return slices.DeleteFunc(all, func(name string) bool { return !pods[podIn(podCgroup, name)] }), err
}

// podCgroups gives the paths of the cgroups of all pods.
func podCgroups(host *linux.Dir) (found []string, err error) {
	root, err := cgroup.FreezerRoot(host)
	if err != nil {
		return nil, err
	}
	var sawPods bool
	err = cgroup.Walk(host, root, func(name string, _ *cgroup.Group) (descend bool, _ error) {
		sawPods = sawPods || allPodsCgroup.MatchString(name)
		uid := podIn(podCgroup, name)
		if uid != "" {
			found = append(found, name)
		}
		return uid == "", nil // the names below a pod's cgroup may be the pod's choice
	})
	if err == nil && !sawPods {
		err = fmt.Errorf("%w under %s: its kubelet needs cgroupsPerQOS", errNoKubepods, root)
	}
	return found, err
}

// noPodsAtAll reports whether an error of podCgroups leaves no cgroup unseen.
func noPodsAtAll(err error) bool {
	return errors.Is(err, errNoKubepods) || errors.Is(err, cgroup.ErrNoFreezer)
}

func refuseOwnPod(host *linux.Dir, name string) error {
	own, err := cgroup.ContainsSelf(host, name)
	if own {
		return errOwnPod
	}
	return err
}

// MappedByOthers lists the files that processes outside the pods of these mount points have mapped for writing.
// Pausing the pods does not stop those, and a write to a page that is already dirty moves no time.
func MappedByOthers(mountPoints []string) (map[linux.FileID]bool, error) {
	return linux.WritablyMapped(func(cgroups string) bool {
		cgroups = strings.ReplaceAll(cgroups, "_", "-") // as systemd writes a UID
		for _, point := range mountPoints {
			if uid := podIn(podMount, point); uid != "" && strings.Contains(cgroups, "pod"+uid) {
				return true
			}
		}
		return false
	})
}
