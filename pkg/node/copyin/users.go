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

var volumeMount = regexp.MustCompile(`/pods/([^/]+)/volumes/[^/]+/([^/]+)(?:/mount)?$`)

// Users gives the UIDs of the pods that may still write. A pod's object can go before its processes do, and a file
// server has all of its writes only once it is unmounted. proc must show the host's processes and the kubelet's mounts.
func Users(proc string, query nodeapi.UsersQuery) ([]string, error) {
	table, err := os.Open(filepath.Join(proc, "self/mountinfo"))
	if err != nil {
		return nil, err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, nil)
	if err != nil {
		return nil, err
	}
	users := []string{}
	for _, mount := range mounts {
		if match := volumeMount.FindStringSubmatch(mount.Mountpoint); match != nil &&
			slices.Contains(query.PVs, match[2]) {
			users = append(users, match[1])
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
