package pause

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

const (
	// A pod's cgroup is three levels below the kubelet's cgroup root, which is itself seldom more than two deep.
	maxSearchDepth = 10
	maxSearched    = 50_000

	// A pod's UID is a UUID, and a static pod's is a hash.
	uidPattern = `([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})`
)

var (
	// The leftmost match counts, since what follows the kubelet's part of a path may be a pod's choice.
	podMount = regexp.MustCompile(`/pods/` + uidPattern + `/(?:volumes|volume-subpaths|volumeDevices)/` +
		`|/volumeDevices/(?:publish/[^/]+|[^/]+/dev)/` + uidPattern + `(?:/|$)`)
	// The cgroupfs layout, and systemd's. A runtime that uses cgroupfs under a kubelet that uses systemd puts each
	// container outside its pod's slice, in a group named SLICE:RUNTIME:ID.
	podCgroup = regexp.MustCompile(`/kubepods(?:/burstable|/besteffort)?/pod` + uidPattern + `$` +
		`|[/-]kubepods(?:-burstable|-besteffort)?-pod` + uidPattern + `\.slice(?::[^/]+)?$`)
	allPodsCgroup = regexp.MustCompile(`/kubepods$|[/-]kubepods\.slice$`)

	// Where a freezer can be: version 1, version 2, and version 2 beside a version 1 that has none.
	freezerRoots = []string{"/sys/fs/cgroup/freezer", "/sys/fs/cgroup", "/sys/fs/cgroup/unified"}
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

func podsOf(mountPoints []string) (map[string]bool, error) {
	pods := map[string]bool{}
	for _, point := range mountPoints {
		uid := podIn(podMount, point)
		if uid == "" {
			return nil, fmt.Errorf("it is mounted at %q, which is no pod's", point)
		}
		pods[uid] = true
	}
	return pods, nil
}

// findCgroups gives the paths of the pods' cgroups on the host. A pod that is not running may have none.
func findCgroups(host *linux.Dir, pods map[string]bool) (found []string, err error) {
	root, err := freezerRoot(host)
	if err != nil {
		return nil, err
	}
	var sawPods bool
	err = walkCgroups(host, root, func(name string, _ *linux.Cgroup) (descend bool, _ error) {
		sawPods = sawPods || allPodsCgroup.MatchString(name)
		uid := podIn(podCgroup, name)
		if pods[uid] {
			found = append(found, name)
		}
		return uid == "", nil // the names below a pod's cgroup may be the pod's choice
	})
	if err == nil && !sawPods {
		err = fmt.Errorf("the node has no kubepods cgroup under %s: its kubelet needs cgroupsPerQOS", root)
	}
	return found, err
}

func freezerRoot(host *linux.Dir) (string, error) {
	for i, root := range freezerRoots {
		group, err := host.OpenCgroup(root)
		if linux.CgroupGone(err) {
			continue
		}
		if err != nil {
			return "", err
		}
		group.Close()
		if group.V1() == (i == 0) {
			return root, nil
		}
	}
	return "", errors.New("the node has no cgroup freezer under /sys/fs/cgroup")
}

// holdsThisProcess reports whether freezing a cgroup would freeze the driver.
func holdsThisProcess(host *linux.Dir, root string) (holds bool, err error) {
	err = walkCgroups(host, root, func(_ string, group *linux.Cgroup) (bool, error) {
		here, err := group.HoldsThisProcess()
		holds = holds || here
		return !holds, err
	})
	return holds, err
}

// walkCgroups visits root and the groups below it. It opens each by its path, since kind binds some over themselves.
func walkCgroups(
	host *linux.Dir, root string, visit func(name string, group *linux.Cgroup) (descend bool, err error),
) error {
	children := func(name string) ([]string, error) {
		group, err := host.OpenCgroup(name)
		if err != nil {
			return nil, err
		}
		defer group.Close()
		if descend, err := visit(name, group); err != nil || !descend {
			return nil, err
		}
		return group.Children()
	}
	level, seen := []string{root}, 0
	for range maxSearchDepth + 1 {
		var next []string
		for _, name := range level {
			names, err := children(name)
			if err != nil && !linux.CgroupGone(err) {
				return err
			}
			if seen += len(names); seen > maxSearched {
				return fmt.Errorf("%s holds more than %d cgroups", root, maxSearched)
			}
			for _, child := range names {
				next = append(next, path.Join(name, child))
			}
		}
		level = next
	}
	return nil
}
