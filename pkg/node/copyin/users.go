package copyin

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

var (
	volumeMount = regexp.MustCompile(`/pods/([^/]+)/volumes/[^/]+/([^/]+)(?:/mount)?$`)
	// The folder after volumeDevices is named for the PV, except with iSCSI and Fibre Channel.
	deviceMount = regexp.MustCompile(`/volumeDevices/(?:publish/)?([^/]+)/(?:[^/]+/)?([^/]+)$`)
)

// Users gives the UIDs of the pods that may still write. A pod's object can go before its processes do, and a file
// server has all of its writes only once it is unmounted. proc must show the host's processes and the kubelet's mounts.
func Users(proc, kubeletDir string, query nodeapi.UsersQuery) ([]string, error) {
	table, err := os.Open(filepath.Join(proc, "self/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	if err != nil {
		return nil, err
	}
	users, err := stagedDevices(kubeletDir, query.StagedDevices)
	if err != nil {
		return nil, err
	}
	for _, mount := range mounts {
		if match := volumeMount.FindStringSubmatch(mount.Mountpoint); match != nil &&
			slices.Contains(query.PVs, match[2]) {
			users = append(users, match[1])
		}
		if match := deviceMount.FindStringSubmatch(mount.Mountpoint); match != nil &&
			(slices.Contains(query.PVs, match[1]) || slices.Contains(query.Pods, match[2])) {
			users = append(users, match[2])
		}
		for _, folder := range query.Staged {
			if strings.HasSuffix(mount.Mountpoint, "/"+folder+"/globalmount") {
				users = append(users, folder)
			}
		}
	}
	processes, err := filepath.Glob(filepath.Join(proc, "[0-9]*"))
	if err != nil {
		return nil, err
	}
	for _, process := range processes {
		text, err := os.ReadFile(filepath.Join(process, "cgroup"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH) {
			return nil, err
		}
		cgroups := strings.ReplaceAll(string(text), "_", "-") // as systemd writes a UID
		for _, pod := range query.Pods {
			if strings.Contains(cgroups, "pod"+pod) {
				users = append(users, pod)
			}
		}
	}
	slices.Sort(users)
	return slices.Compact(users), nil
}

// stagedDevices goes by the kubelet's folders, since a driver may stage a device with no mount.
func stagedDevices(kubeletDir string, pvs []string) ([]string, error) {
	if len(pvs) > 0 && kubeletDir == "" {
		return nil, errors.New("the driver's container lacks KUBELET_DIR: apply this version's manifest")
	}
	staged := []string{}
	for _, pv := range pvs {
		folder := filepath.Join(kubeletDir, "plugins/kubernetes.io/csi/volumeDevices/staging", pv)
		if _, err := os.Lstat(folder); err == nil {
			staged = append(staged, folder)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return staged, nil
}
