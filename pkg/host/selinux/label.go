// Package selinux works out which label a volume needs, so that all of its pods can use it.
//
// The kubelet has the runtime relabel a CSI volume for each container that starts, unless the pod's claim is readOnly.
// The label is private to the pod, whose level is random unless its spec sets one. So a second pod takes the files from
// the first, and a reader finds them as they were left. A bind mount cannot opt out: the kubelet goes by
// the filesystem's seclabel, and passes context= only for pods that set a level.
package selinux

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// A Label is a file's user:role:type:sensitivity, and then its categories if it has any.
type Label string

// Enabled reports whether the kernel runs SELinux, be it permissive.
var Enabled = sync.OnceValue(func() bool {
	filesystems, _ := os.ReadFile("/proc/filesystems")
	return strings.Contains(string(filesystems), "\tselinuxfs\n")
})

// labelOf gives "" for a file that is gone or has no label.
func labelOf(path string) Label {
	buffer := make([]byte, 1024)
	n, _ := unix.Lgetxattr(path, "security.selinux", buffer)
	return Label(strings.TrimRight(string(buffer[:max(n, 0)]), "\x00"))
}

// first keeps that many fields.
func (l Label) first(count int) Label {
	fields := strings.Split(string(l), ":")
	return Label(strings.Join(fields[:min(count, len(fields))], ":"))
}

// shared is the label without its categories, which is open to every container.
func (l Label) shared() Label { return l.first(4) }

func (l Label) private() bool { return l != l.shared() }

var plainLevel = regexp.MustCompile(`^(s\d+):(c\d+(?:[,.]c\d+)*)$`)

// at gives the label a level from a pod's spec, in the kernel's order. Any level that it cannot read leaves it shared.
func (l Label) at(level string) Label {
	match := plainLevel.FindStringSubmatch(level)
	if match == nil {
		return l.shared()
	}
	categories := strings.Split(match[2], ",")
	slices.SortFunc(categories, func(a, b string) int { return cmp.Or(len(a)-len(b), cmp.Compare(a, b)) })
	return l.first(3) + Label(":"+match[1]+":"+strings.Join(categories, ","))
}
