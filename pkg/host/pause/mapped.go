package pause

import (
	"strings"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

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
