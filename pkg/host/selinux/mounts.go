package selinux

import (
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// Mount is a CSI volume, mounted for a pod, that the runtime may relabel.
type Mount struct {
	Target   string
	ReadOnly bool

	podDir, pv string
}

var kubeletTarget = regexp.MustCompile(`^(.*/pods/[^/]+)/volumes/kubernetes\.io~csi/([^/]+)/mount$`)

// Mounts lists the mounts of all CSI drivers on filesystems that have labels.
func Mounts() ([]Mount, error) {
	table, err := mountinfo.GetMounts(nil)
	var mounts []Mount
	for _, m := range table {
		match := kubeletTarget.FindStringSubmatch(m.Mountpoint)
		if match != nil && hasOption(m.VFSOptions, "seclabel") {
			readOnly := hasOption(m.Options, "ro")
			mounts = append(mounts, Mount{Target: m.Mountpoint, ReadOnly: readOnly, podDir: match[1], pv: match[2]})
		}
	}
	return mounts, err
}

func hasOption(options, name string) bool { return slices.Contains(strings.Split(options, ","), name) }

// Pod is the UID of the mount's pod.
func (m Mount) Pod() string { return path.Base(m.podDir) }

func entries(dirs ...string) (paths []string) {
	for _, dir := range dirs {
		found, _ := os.ReadDir(dir)
		for _, entry := range found {
			paths = append(paths, path.Join(dir, entry.Name()))
		}
	}
	return paths
}

// podLabels are the private labels of a pod's containers, random ones too, and none before its first is made.
// The runtime puts them on the pod's hosts file and termination logs, where no other pod takes them away.
func podLabels(podDir string) (labels []Label) {
	for _, file := range append(entries(entries(podDir+"/containers")...), podDir+"/etc-hosts") {
		if label := labelOf(file); label.private() {
			labels = append(labels, label)
		}
	}
	return labels
}

// subPaths are the parts of the volume that containers mount. The runtime relabels only those for them.
func (m Mount) subPaths() []string {
	return entries(entries(m.podDir + "/volume-subpaths/" + m.pv)...)
}
