package copyin

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// checkApart refuses a new volume that its pathPattern has put inside the old one, with which it would be erased. No PV
// shows that for another CSI driver, and two mounts of one export need not have one device. So it looks in the source
// for each tail of the new volume's path, and compares inodes.
func (p *pair) checkApart(hostPath string) error {
	var to, found unix.Stat_t
	if err := unix.Fstat(p.to.Fd(), &to); err != nil {
		return err
	}
	for tail := strings.Trim(hostPath, "/"); tail != ""; _, tail, _ = strings.Cut(tail, "/") {
		if unix.Fstatat(p.from.Fd(), tail, &found, unix.AT_SYMLINK_NOFOLLOW) == nil && found.Ino == to.Ino {
			return fmt.Errorf("its new volume, %s, lies inside the old one: name a class with another pathPattern",
				hostPath)
		}
	}
	return nil
}
